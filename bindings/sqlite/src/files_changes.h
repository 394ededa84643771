/* What a transaction has done to `rescind_files`, kept until its commit.
 *
 * The files change only then, under SQLite's exclusive lock, so other connections never see them
 * early. Until then the changes are rows of a temporary database, which follows the savepoints. */
#pragma once

#include "files_disk.h"

typedef struct changes changes;
typedef enum { UNCHANGED, WRITTEN, REMOVED } change_kind;

changes *new_changes(database *db);
void free_changes(changes *self);

int begin_changes(changes *self);
/* Levels are those that SQLite gives a virtual table. -1 is the start of the transaction. */
int set_savepoint(changes *self, int level);
int release_savepoint(changes *self, int level);
int roll_back_changes(changes *self, int level);
void discard_changes(changes *self);

/* Null `bytes` removes the file. */
int put_change(changes *self, const char *path, const void *bytes, size_t size_bytes);
/* Either of `size_bytes` and `contents` may be null. They are set for a written file. */
int find_change(changes *self, const char *path, change_kind *kind, sqlite3_int64 *size_bytes,
                sqlite3_context *contents);
/* Adds up to `most` written files beneath a directory, whose path is empty or ends in a slash. */
int list_written(changes *self, const char *directory, size_t most, path_list *list);

/* SQLite's locks do not keep out another database that has the same directory. So a transaction
 * notes the version of each file before it relies on it, and cannot commit a change to one that has
 * changed since. */
int note_version(changes *self, const char *path);

/* Keeps the directory's other databases from doing so until `release_files`, even if it fails. */
int apply_changes(changes *self, rescind_transaction *handle);
void release_files(changes *self);

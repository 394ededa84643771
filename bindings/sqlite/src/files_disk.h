/* The committed files of `rescind_files`. Paths are from its directory, and no link is followed. */
#pragma once

#include "database.h"

typedef enum { ENTRY_MISSING, ENTRY_FILE, ENTRY_DIRECTORY, ENTRY_OTHER } entry_kind;

typedef struct {
    char **paths;
    size_t count, capacity;
} path_list;

/* Null if the path is plain: relative, and with no part that is empty, `.`, `..` or the store's. */
const char *path_fault(const char *path, size_t size_bytes);
/* A plain path from `root` to the directory that a user named, to be freed. Null if there is none. */
char *subdirectory(const char *root, const char *given);
/* Writes the path from the root into `whole`, which has PATH_MAX bytes. */
int path_from_root(const database *db, const char *path, char *whole);

/* Undoes what is pending at a path, above it and beneath it. */
int settle_path(database *db, const char *path);
/* What is at a settled path from the root. `size_bytes` may be null. */
int look_at(const database *db, const char *whole, entry_kind *kind, sqlite3_int64 *size_bytes);
/* A number that changes when the file at a path from the root does. 0 if there is none. */
uint64_t version_at(const database *db, const char *whole);
/* Refuses a path whose nearest directory may not be changed, while there is a way to say so. */
int check_writable(const database *db, const char *path);
/* `bytes` is to be freed. */
int read_file(const database *db, const char *path, int most_bytes, char **bytes, size_t *size_bytes);
/* Adds the files beneath a settled directory, whose path is empty or ends in a slash. */
int list_files(const database *db, const char *directory, path_list *list);

int add_path(path_list *list, const char *path);
void clear_paths(path_list *list);

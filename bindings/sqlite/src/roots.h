/* What a process's connections share: a store for each directory, and a paged file for each
 * database. A connection takes its share when it first needs the store, and keeps it until it closes. */
#pragma once

#include "cause.h"

#ifndef DEFAULT_DURABILITY
#define DEFAULT_DURABILITY RESCIND_DURABILITY_POWER
#endif
enum { ANY_DURABILITY = -1 };
/* The guard covers the header's read version, which stops a new connection, and its change counter,
 * which stops one that has page 1 cached. The format keeps zeros at the spare place. */
enum { GUARD_OFFSET = 19, SPARE_OFFSET = 72, GUARD_BYTES = 20 };

typedef struct shared_file shared_file;

/* `path` is absolute, with no links. The directory is to be freed. */
char *directory_of(const char *path);
bool has_store(const char *directory);

int share_file(const char *path, shared_file **file);
shared_file *share_again(shared_file *file);
void unshare_file(shared_file *file);
/* Its open of the store has failed for good, or `.rescind` has gone. A new share opens it afresh. */
bool is_retired(shared_file *file);
/* As `store_result`, for a call on the file's store. */
int file_result(shared_file *file, rescind_status status);

/* `durability` is one of RESCIND_DURABILITY_*, or ANY_DURABILITY. */
int open_store(shared_file *file, int durability, bool may_create, rescind_store **store);
/* The store is open. */
int open_pages(shared_file *file, rescind_pages **pages);
/* Takes the pages of the transactions that have ended out of the log, as deleting a journal does. The
 * store is open. A failure changes no outcome, and the next call or the last close makes it good. */
void erase_log(shared_file *file);
/* Undoes and erases what is pending on it, at the other durability if the store is in use at that. */
int settle_file(shared_file *file, int durability);

/* For a forked child, which opens stores of its own. */
void forget_roots(void);

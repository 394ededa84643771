/* Reads the file as the last commit left it: straight from the disk, or through the store while the
 * guard is up. */
#pragma once

#include "database.h"

/* These two may give SQLITE_IOERR_SHORT_READ. Any view but the committed one is the store's. */
int read_view(database *db, uint64_t view, void *into, int size_bytes, sqlite3_int64 offset);
int size_in_view(database *db, uint64_t view, sqlite3_int64 *size_bytes);
/* The 16 bytes by which SQLite, at the start of each transaction, tells whether its cache is good. */
int read_counter(database *db, unsigned char *into);
/* Learns where reads must go. */
int find_guard(database *db);

int check_unmoved(database *db);
/* Opens the store if need be. */
int reach_store(database *db, bool may_create, rescind_store **store);
int reach_pages(database *db, bool may_create);
/* The store closes when no one in the process has a use for it. */
void leave_store(database *db);

/* A connection's databases in one directory write in one transaction. It commits through the store
 * if it is large, or has several databases or files, and otherwise under a journal. */
#pragma once

#include "database.h"

void note_writer(database *db);

/* These begin one if there is none. A failure rolls it back. */
int write_database(database *db, const void *bytes, int size_bytes, sqlite3_int64 offset);
int resize_database(database *db, sqlite3_int64 size_bytes);
/* These see the database's own writes. */
int read_database(database *db, void *into, int size_bytes, sqlite3_int64 offset);
int size_of_database(database *db, sqlite3_int64 *size_bytes);

/* The database has written all that it will commit. Refuses a commit that could not be atomic. */
int make_ready(database *db);
int refuse_other_vfs(void);
/* Commits the connection's transaction, with the database's file changes. A failure rolls it back. */
int commit_transaction(database *db);
/* Rolls back, if the database has written. */
void abort_transaction(database *db);

/* For a forked child. */
void forget_transactions(void);

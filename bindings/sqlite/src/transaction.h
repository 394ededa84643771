/* A connection's databases in one directory write in one transaction of the store. */
#pragma once

#include "database.h"

/* Begins one if there is none. `size_bytes` is how much the database is about to write. */
int join_transaction(database *db, size_t size_bytes, rescind_transaction **handle);
/* What the database's own reads should see. */
uint64_t own_view(const database *db);
/* The database has written all that it will commit. Refuses a commit that could not be atomic. */
int make_ready(database *db);
/* Commits the connection's transaction, with the database's file changes. A failure rolls it back. */
int commit_transaction(database *db);
/* Rolls back, if the database has written. */
void abort_transaction(database *db);
int report_lost_writes(database *db);
void forget_transactions(void);

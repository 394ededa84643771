/* A database file, as SQLite calls it. */
#pragma once

#include "database.h"

int open_database(const char *path, sqlite3_file *file, int flags, int *out_flags);
/* Null if it does not use this VFS. */
database *main_database(sqlite3 *connection);
/* Refuses what will never work: bad parameters, and WAL mode. */
int check_database(database *db);
/* Gives a forked child's copy locks of its own, and none of the parent's work. */
void inherit_database(database *db);

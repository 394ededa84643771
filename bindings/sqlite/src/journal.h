/* The journal that SQLite writes, which never reaches the disk.
 *
 * SQLite reads its journal to undo a statement or a savepoint. Each page in it is as the last commit
 * left it, which the file or the store can give,
 * so only page numbers are kept. */
#pragma once

#include "database.h"

extern const int journal_bytes;

int open_journal(const char *path, sqlite3_file *file, int flags, int *out_flags);

/* Methods for a file that is not on the disk. */
int no_control(sqlite3_file *file, int operation, void *argument);
int is_sequential(sqlite3_file *file);

/* Journals that never reach the disk.
 *
 * SQLite reads its journal to undo a statement or a savepoint. Each page in it is as the last commit
 * left it, which the store can give, so only page numbers are kept. */
#pragma once

#include "database.h"

extern const int journal_bytes;

int open_journal(const char *path, sqlite3_file *file, int flags, int *out_flags);

/* SQLite commits several databases by deleting a super-journal that lists them. */
void open_super_journal(const char *path, sqlite3_file *file);
bool is_own_super_journal(const char *path);
int delete_super_journal(bool commits);
int refuse_other_vfs(void);

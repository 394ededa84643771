/* SQLite commits several databases by deleting a super-journal that lists them. Here that commits
 * their transaction, and the super-journal never reaches the disk. */
#pragma once

#include "database.h"

void open_super_journal(const char *path, sqlite3_file *file);
bool is_own_super_journal(const char *path);
int delete_super_journal(bool commits);

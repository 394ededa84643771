/* Commits a buffer with no store, under a rollback journal that any SQLite can play back.
 *
 * At `power` the journal is synced under another name and then renamed, so no one finds a part of
 * one. Its removal is the commit, and is synced too. */
#pragma once

#include "database.h"

/* Writes the journal, and then the buffer's pages. */
int write_under_journal(database *db);
/* Commits what has been written under the journal, and then gives the file a size, unless that is -1. */
int remove_journal(database *db, sqlite3_int64 size_bytes);
/* Plays the journal back, if `has_hot_journal`. That is left to SQLite wherever it will do it. */
int play_journal_back(database *db);

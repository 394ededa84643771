/* The databases that this process has open, for the calls in which SQLite gives only a name. */
#pragma once

#include "database.h"

/* SQLite's own "unix" VFS. */
extern sqlite3_vfs *real_vfs;

void register_database(database *db);
void unregister_database(database *db);
/* The database whose name, or whose journal's, is at this very address. Null if there is none. */
database *database_named(const char *name);
/* Visits each until one visit returns true, and says whether one did. None closes meanwhile. */
bool any_database(bool (*visit)(database *each, void *context), void *context);

/* Held across a fork. */
void lock_registry(void);
void unlock_registry(void);

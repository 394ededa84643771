/* What the VFS can learn by asking a database's connection, from within one of its calls. */
#pragma once

#include "database.h"

/* Whether anything that outlives the ROLLBACK could still need the cache. */
bool has_readers(const database *db);
/* Marks the start of a transaction that writes, for `has_readers`. */
void forget_rtree_writes(const database *db);
bool is_vacuuming(const database *db);

/* SQLite can tell these two from 3.39. Before that they are false. */
bool has_left_transaction(const database *db);
bool writes_through_other_vfs(const database *db);
/* Whether SQLite may have rolled its writes back with no sign, and cannot be asked. */
bool may_hide_rollback(const database *db);

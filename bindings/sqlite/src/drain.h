/* Sees a drain through for one connection. The store's worker puts the pages back. A thread here
 * keeps the store open and a gate shut meanwhile, and then takes the sign down. */
#pragma once

#include "database.h"

/* False if there is no memory. */
bool new_drain(database *db);
/* Starts the thread, unless it is running. Any thread may call it. */
void watch_drain(database *db);
/* For a close. Waits while the drain makes progress, unless another connection here can take over. */
void finish_drain(database *db);

#pragma once

#include "base/server.h"

/* Every call of the store that may have waited is followed by `end_wait`, which `succeeded` calls.
 * It raises the error that ended the wait. */
extern bool is_inside_store;
void set_wait_for_owner(void (*wait)(uint64 store_xid));
void install_interrupt(void);
void end_wait(void);

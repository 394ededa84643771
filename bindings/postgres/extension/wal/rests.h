#pragma once

#include "base/server.h"

/* A transaction calls this before it begins in the store. */
void hold_off_pauses(void);
/* Waits for the transactions that change files, and gives the position that the root then has. */
XLogRecPtr begin_pause(void (*finish_undo)(void));
void end_pause(void);
/* Around whatever changes files without WAL. */
void begin_unlogged_change(void);
void end_unlogged_change(bool has_changed);
void watch_for_emptiness(void);

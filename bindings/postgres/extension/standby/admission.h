#pragma once

#include "base/server.h"
#include "wal/standing.h"

/* The postmaster calls this before each recovery. */
void admit_root(void);
bool follow_from_rest(uint64 epoch, WalPoint notice);

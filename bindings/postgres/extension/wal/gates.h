#pragma once

#include "base/server.h"
#include "wal/standing.h"

#define AHEAD "the root is ahead of replay, so its files cannot be read yet"

Standing look_at_standing(void);
/* A standby's read waits until the files are no older than any row that it can see. */
void await_replay(void);
/* After recovery, until the follower has applied all that it will. */
bool await_queue(int level);

#pragma once

#include "base/server.h"
#include "wal/spool.h"

/* The first three give false and errno. */
bool make_spares(void);
bool clear_spares(void);
/* At the end of recovery, which must not wait for a large file's blocks to be freed. */
bool leave_to_follower(Entry stream);
bool keep_as_spare(Entry decision);
void offer_spares(void);
void start_from_spare(TransactionId xid);
/* False if there was none. */
bool drop_spare(void);

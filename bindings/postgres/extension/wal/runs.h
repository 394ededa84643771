#pragma once

#include "base/server.h"

void install_runs(void);
bool begin_run(int level);
uint64 current_run(void);
void extend_run(XLogRecPtr flushed, bool must_sync);
/* Before the store takes a commit. It raises nothing, and the worker syncs it soon after. */
void note_commit(void);
void sync_last_commit(void);
bool is_root_ahead(void);
bool descends_from(uint64 run, XLogRecPtr position);
bool may_predate_run(FullTransactionId xid);

#pragma once

#include "base/server.h"

void install_shared_memory(void);
void publish_owner(uint64 store_xid, FullTransactionId xid);
FullTransactionId published_owner(uint64 store_xid);
LWLock *rollback_lock(void);
void publish_worker(void);
void wake_worker(void);

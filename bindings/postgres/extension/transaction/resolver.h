#pragma once

#include "base/server.h"

void install_utility_hook(void);
void decide(const rescind_unfinished *transaction, bool commit, int level);
void commit_lazily(const rescind_unfinished *transaction);
void resolve_all(int level);
void wait_for_owner(uint64 store_xid);

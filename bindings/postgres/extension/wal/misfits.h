#pragma once

#include "base/server.h"
#include "wal/standing.h"

const char *cause_of(Misfit misfit);
const char *remedy_for(Misfit misfit, bool is_standby);
bool refuse_misfit(int level, Misfit misfit, bool is_standby);
/* For a root that was admitted, and is now found not to fit. It stays so through restarts. */
void mark_misfit(Misfit misfit);

#pragma once

#include "base/server.h"

void register_worker(void);
bool drain_step(void);
void drain_all(void);

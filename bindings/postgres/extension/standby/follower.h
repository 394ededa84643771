#pragma once

#include "base/server.h"

void register_follower(void);
void finish_interrupted_batch(XLogRecPtr applied);

#pragma once

#include "base/server.h"

void install_redo_hooks(void);
void end_redo(void);

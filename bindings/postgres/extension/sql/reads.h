#pragma once

#include "base/server.h"

void settle(const char *path);
char *name_of(int descriptor);

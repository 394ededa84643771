#pragma once

#include "base/server.h"

int root_descriptor(void);
char *canonical_path(const char *path, bool follows);

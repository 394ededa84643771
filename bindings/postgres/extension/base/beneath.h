#pragma once

#include "base/server.h"

/* As openat with O_PATH, but EXDEV for a path or link that would leave the root. */
int open_beneath_root(const char *path, bool follows);

#pragma once

#include "base/server.h"

/* Whether the root is ahead of a restored server, until rescind.adopt_root(). */
bool must_be_adopted(int level);
bool open_store(int level);

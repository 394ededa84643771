#pragma once

#include "base/server.h"

bool is_bound_to_another(void);
/* Gives false and errno. */
bool bind_afresh(void);
/* Gives only the handle. A primary's work needs `open_store`. */
bool attach_store(int level);

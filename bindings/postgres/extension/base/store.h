#pragma once

#include "base/server.h"

extern rescind_store *store;
/* The array is valid until the next call. */
bool try_list_unfinished(const rescind_unfinished **transactions, size_t *count, int level);
size_t list_unfinished(const rescind_unfinished **transactions, int level);

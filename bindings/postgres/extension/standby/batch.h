#pragma once

#include "base/server.h"
#include "wal/spool.h"

/* All but the last raise their failures. */
void add_to_batch(Entry entry, uint64 stream_bytes);
void prepare_batch(const char *gid);
void drop_batch(void);

#pragma once

#include "base/server.h"
#include "wal/records.h"

/* A transaction's stream of changes. */
void apply_and_publish(rescind_transaction *transaction, const rescind_file_operation *operation);
uint64 stream_position(void);
void rewind_stream(uint64 position);
void end_stream(void);
void forget_stream(void);

XLogRecPtr log_record(RecordHeader header, const char *bytes, size_t size_bytes);

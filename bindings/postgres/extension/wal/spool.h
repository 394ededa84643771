#pragma once

#include "base/server.h"
#include "wal/standing.h"

typedef struct {
    /* Set by the last piece. */
    uint64 size_bytes, xid;
    /* The PREPARE record, or zeros. */
    WalPoint prepared;
} StreamHeader;

typedef enum { ENTRY_STREAM = 0, ENTRY_COMMIT = 'c', ENTRY_ABORT = 'a' } EntryKind;

typedef struct {
    WalPoint point;
    TransactionId xid;
    EntryKind kind;
} Entry;

char *entry_path(Entry entry);
#define STREAM_OF(which) ((Entry){.xid = (which)})
/* Streams first, and then decisions in WAL order. The rest give false and errno. */
bool list_spool(Entry **entries, size_t *count);
bool write_stream(TransactionId xid, const void *bytes, size_t size_bytes, off_t offset);
bool read_stream_header(Entry entry, StreamHeader *header, bool *is_decided);
bool queue_decision(Entry decision);
bool remove_entry(Entry entry);
/* Removes the decisions after a position. From 0 it removes the streams too. */
bool trim_spool(XLogRecPtr after);
bool make_spool(void);
bool sync_spool(void);
bool sync_spool_names(void);
bool sync_whole_root(void);
int64 weight_in_backlog(uint64 stream_bytes);

#pragma once

#include "base/server.h"

typedef struct {
    TimeLineID timeline;
    unsigned long long xid, system, run, position;
    bool names_cluster;
} Origin;

void write_gid(rescind_unfinished *transaction, FullTransactionId xid, TimeLineID timeline, uint64 run,
               XLogRecPtr position);
/* False, and invalid, unless this extension prepared the transaction. */
bool parse_gid(const rescind_unfinished *transaction, Origin *origin);
TransactionId named_xid(const rescind_unfinished *transaction);

bool note_doubt(const rescind_unfinished *transaction, int level);
bool is_doubted(const rescind_unfinished *transaction);
void forget_doubt(const rescind_unfinished *transaction);
bool doubt_those_of_no_cluster(int level);

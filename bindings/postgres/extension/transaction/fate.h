#pragma once

#include "base/server.h"

typedef enum { FATE_FOREIGN, FATE_RUNNING, FATE_COMMITTED, FATE_ABORTED, FATE_IN_DOUBT } Fate;
void name_prepared(rescind_unfinished *transaction, FullTransactionId xid, XLogRecPtr position);
void name_replayed(rescind_unfinished *transaction, FullTransactionId xid, TimeLineID timeline,
                   XLogRecPtr position);
/* During replay, for one that the server does not hold as prepared, of a run that ended at `fork`. */
Fate inherited_fate(const rescind_unfinished *transaction, XLogRecPtr fork);
Fate fate_of(const rescind_unfinished *transaction, FullTransactionId *xid);

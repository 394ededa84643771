/* What the server has decided about a prepared store transaction.
 * An xid is believed only by a data directory that descends from the WAL that its GID names. Any
 * other may have issued the same xid to another transaction.
 * A root that replication has found to fit vouches for the timelines that the server descends from. */
#include "transaction/fate.h"

#include "access/timeline.h"
#include "access/xlog.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"

#include "base/gids.h"
#include "wal/leader.h"
#include "wal/runs.h"

#if PG_VERSION_NUM < 170000
#define TransamVariables ShmemVariableCache
#endif

/* In place of a run. */
#define REPLAYED 0

void name_prepared(rescind_unfinished *transaction, FullTransactionId xid, XLogRecPtr position) {
    write_gid(transaction, xid, GetWALInsertionTimeLine(), current_run(), position);
}

void name_replayed(rescind_unfinished *transaction, FullTransactionId xid, TimeLineID timeline,
                   XLogRecPtr position) {
    write_gid(transaction, xid, timeline, REPLAYED, position);
}

static bool is_in_our_history(const Origin *origin) {
    List *history = readTimeLineHistory(GetWALInsertionTimeLine());
    bool is_ours = origin->system == GetSystemIdentifier() && origin->position > 0 &&
                   origin->position <= GetFlushRecPtr(NULL) &&
                   tliOfPointInHistory(origin->position - 1, history) == origin->timeline;

    list_free_deep(history);
    return is_ours;
}

static bool is_our_xid(const Origin *origin) {
    if (is_leading() && origin->names_cluster &&
        (origin->run == REPLAYED || origin->timeline != GetWALInsertionTimeLine()))
        return is_in_our_history(origin);
    if (origin->timeline != GetWALInsertionTimeLine()) return false;
    if (!origin->names_cluster) return may_predate_run(FullTransactionIdFromU64(origin->xid));
    return origin->system == GetSystemIdentifier() && descends_from(origin->run, origin->position);
}

static Fate recorded_fate(FullTransactionId full) {
    uint64 next = U64FromFullTransactionId(ReadNextFullTransactionId());
    TransactionId xid = XidFromFullTransactionId(full);
    Fate fate = FATE_IN_DOUBT;

    if (!TransactionIdIsNormal(xid) || full.value >= next || next - full.value > PG_INT32_MAX)
        return FATE_IN_DOUBT;
    /* The next call trusts the last snapshot's horizon, which may have wrapped while we idled. */
    GetLatestSnapshot();
    /* In this order: a transaction that commits between the two questions must not look aborted. */
    if (TransactionIdIsInProgress(xid)) return FATE_RUNNING;
    LWLockAcquire(XactTruncationLock, LW_SHARED);
    if (!TransactionIdPrecedes(xid, TransamVariables->oldestClogXid))
        fate = TransactionIdDidCommit(xid) ? FATE_COMMITTED : FATE_ABORTED;
    LWLockRelease(XactTruncationLock);
    return fate;
}

Fate inherited_fate(const rescind_unfinished *transaction, XLogRecPtr fork) {
    Origin origin;

    if (!parse_gid(transaction, &origin) || !origin.names_cluster || is_doubted(transaction))
        return FATE_IN_DOUBT;
    /* An xid that was logged after the fork may have been issued again. */
    return origin.position <= fork && TransactionIdDidCommit(origin.xid) ? FATE_COMMITTED : FATE_ABORTED;
}

Fate fate_of(const rescind_unfinished *transaction, FullTransactionId *xid) {
    Origin origin;

    if (!parse_gid(transaction, &origin)) return FATE_FOREIGN;
    *xid = FullTransactionIdFromU64(origin.xid);
    if (is_doubted(transaction)) return FATE_IN_DOUBT;
    Fate fate = is_our_xid(&origin) ? recorded_fate(*xid) : FATE_IN_DOUBT;
    if (fate == FATE_IN_DOUBT) note_doubt(transaction, WARNING);
    return fate;
}

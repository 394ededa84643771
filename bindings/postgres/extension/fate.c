/* What the server has decided about a prepared store transaction.
 * 1. The GID is "postgres:TIMELINE:XID:SYSTEM:RUN:POSITION": the last three say which cluster, in
 *    which of its runs, flushed the xid to WAL, and where. Release 0.1 wrote only the first three.
 * 2. An xid is believed only by a data directory that descends from that WAL. Any other may have
 *    issued the same xid to another transaction.
 *    A root that replication has found to fit vouches for the timelines that the server descends from.
 * 3. Doubt is noted in the store's directory, and lasts until someone resolves it. */
#include "extension.h"

#include <unistd.h>

#include "access/timeline.h"
#include "access/xlog.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"

#if PG_VERSION_NUM < 170000
#define TransamVariables ShmemVariableCache
#endif

/* In place of a run. */
#define REPLAYED 0

typedef struct {
    TimeLineID timeline;
    unsigned long long xid, system, run, position;
    bool names_cluster;
} Origin;

static void name(rescind_unfinished *transaction, FullTransactionId xid, TimeLineID timeline, uint64 run,
                 XLogRecPtr position) {
    transaction->gid_bytes =
        snprintf(transaction->gid, sizeof transaction->gid, "postgres:%u:%llu:%llu:%llx:%llx", timeline,
                 (unsigned long long)U64FromFullTransactionId(xid), (unsigned long long)GetSystemIdentifier(),
                 (unsigned long long)run, (unsigned long long)position);
}

void name_prepared(rescind_unfinished *transaction, FullTransactionId xid, XLogRecPtr position) {
    name(transaction, xid, GetWALInsertionTimeLine(), current_run(), position);
}

void name_replayed(rescind_unfinished *transaction, FullTransactionId xid, TimeLineID timeline,
                   XLogRecPtr position) {
    name(transaction, xid, timeline, REPLAYED, position);
}

/* False unless this extension prepared the transaction. */
static bool parse_gid(const rescind_unfinished *transaction, Origin *origin) {
    int end = -1;

    if (transaction->phase != RESCIND_PHASE_PREPARED) return false;
    origin->names_cluster =
        sscanf(transaction->gid, "postgres:%u:%llu%n:%llu:%llx:%llx%n", &origin->timeline,
               &origin->xid, &end, &origin->system, &origin->run, &origin->position, &end) == 5;
    return end == (int)transaction->gid_bytes;
}

TransactionId named_xid(const rescind_unfinished *transaction) {
    Origin origin;

    return parse_gid(transaction, &origin) ? (TransactionId)origin.xid : InvalidTransactionId;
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

/* The note is a symbolic link, so that it appears whole or not at all. */
static char *doubt_note(const rescind_unfinished *transaction) {
    return psprintf("%s/.rescind/postgres-doubt-%s", real_root, transaction->gid);
}

static bool note_doubt(const rescind_unfinished *transaction, int level) {
    char *note = doubt_note(transaction);

    if (symlink("in doubt", note) != 0 && errno != EEXIST) return refuse_file(level, note);
    return sync_directory(psprintf("%s/.rescind", real_root), level);
}

static bool is_doubted(const rescind_unfinished *transaction) {
    char *note = doubt_note(transaction), first;
    bool is_noted = readlink(note, &first, 1) >= 0 || errno != ENOENT;

    pfree(note);
    return is_noted;
}

void forget_doubt(const rescind_unfinished *transaction) {
    char *note = doubt_note(transaction);

    if (unlink(note) != 0 && errno != ENOENT) refuse_file(WARNING, note);
}

/* For a root that is about to be bound afresh: only the old binding said whose these were. */
bool doubt_those_of_no_cluster(int level) {
    const rescind_unfinished *transactions;
    size_t count;
    Origin origin;

    if (!try_list_unfinished(&transactions, &count, level)) return false;
    for (const rescind_unfinished *each = transactions; each < transactions + count; each++)
        if (parse_gid(each, &origin) && !origin.names_cluster && !note_doubt(each, level))
            return false;
    return true;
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

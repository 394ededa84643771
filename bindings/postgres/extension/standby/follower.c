/* The follower: the background worker that takes the spool's queue into the root.
 * 1. A batch is prepared, then the root's position passes it, and then it commits. After a crash the
 *    position says which way it goes, so each transaction is applied exactly once.
 * 2. The server's minimum recovery point passes a record before the root does.
 * 3. A prepared transaction stays in the spool, unless it lasts: then the store prepares it too, so
 *    that a promotion finds its work done and its files taken.
 * 4. What fails is tried again, and nothing after it is applied meanwhile. */
#include "standby/follower.h"

#include <unistd.h>

#include "access/xlog.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/binding.h"
#include "base/gids.h"
#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"
#include "base/store.h"
#include "wal/misfits.h"
#include "wal/spares.h"
#include "wal/spool.h"
#include "wal/standing.h"
#include "transaction/fate.h"
#include "transaction/worker.h"
#include "standby/batch.h"
#include "standby/redo.h"

#define BATCH_PREFIX "postgres-batch:"
#define BATCH_TRANSACTIONS 2048
#define BATCH_BYTES (64 << 20)
#define IDLE_MILLISECONDS 1000

/* After a failure, transactions go one at a time up to here, so that all before the bad one arrive. */
static XLogRecPtr careful_until;
static bool is_failing;

/* The store's prepared transactions that stand for one of the server's, sorted by xid. */
typedef struct {
    TransactionId xid;
    const rescind_unfinished *transaction;
} Held;

static Held held[RESCIND_STORE_MAX_TRANSACTIONS];
static size_t held_count;

static int compare_held(const void *left, const void *right) {
    TransactionId first = ((const Held *)left)->xid, second = ((const Held *)right)->xid;

    return (first > second) - (first < second);
}

static void list_held(void) {
    const rescind_unfinished *transactions;
    size_t count = list_unfinished(&transactions, ERROR);

    held_count = 0;
    for (const rescind_unfinished *each = transactions; each < transactions + count; each++)
        if (TransactionIdIsValid(named_xid(each))) held[held_count++] = (Held){named_xid(each), each};
    qsort(held, held_count, sizeof *held, compare_held);
}

static const rescind_unfinished *held_for(TransactionId xid) {
    const Held *found = bsearch(&(Held){.xid = xid}, held, held_count, sizeof *held, compare_held);

    return found ? found->transaction : NULL;
}

static void finish(const char *gid, bool commit) {
    succeeded(commit ? RENEWING(rescind_store_commit_prepared(store, gid, strlen(gid)))
                     : RENEWING(rescind_store_rollback_prepared(store, gid, strlen(gid), false)),
              ERROR);
}

void finish_interrupted_batch(XLogRecPtr applied) {
    const rescind_unfinished *transactions;
    size_t count = list_unfinished(&transactions, ERROR);
    unsigned long long end;

    for (const rescind_unfinished *each = transactions; each < transactions + count; each++)
        if (each->phase == RESCIND_PHASE_PREPARED && sscanf(each->gid, BATCH_PREFIX "%llX", &end) == 1)
            finish(each->gid, end <= applied);
}

static void reach(WalPoint point, bool is_applied) {
    XLogFlush(point.lsn);
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    RootState root = standing->root;
    if (is_applied) root.applied = Max(root.applied, point.lsn);
    if (point.lsn > root.reached.lsn) root.reached = point;
    if (!save_root_state(root, true)) refuse_file(ERROR, STATE_FILE);
    LWLockRelease(standing->lock);
}

static void report_progress(XLogRecPtr done, int64 weight_bytes) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    standing->done = Max(standing->done, done);
    /* What an earlier run left in the spool was never counted. */
    standing->backlog_bytes =
        done >= standing->queued ? 0 : Max(standing->backlog_bytes - weight_bytes, 0);
    LWLockRelease(standing->lock);
    ConditionVariableBroadcast(&standing->progress);
}

static void stop_failing(void) {
    if (is_failing || *standing->follower_trouble.text) set_trouble(&standing->follower_trouble, "");
    is_failing = false;
}

static StreamHeader header_of(Entry entry) {
    StreamHeader header;

    if (!read_stream_header(entry, &header, NULL)) refuse_file(ERROR, entry_path(entry));
    return header;
}

/* A prepared stream that outlived its decision's name would be taken for undecided. */
static void remove_decided(const Entry *decisions, size_t count, bool has_prepared) {
    bool is_removed = true;

    for (size_t at = 0; at < count; at++) is_removed = is_removed && remove_entry(STREAM_OF(decisions[at].xid));
    is_removed = is_removed && (!has_prepared || sync_spool_names());
    for (size_t at = 0; at < count && is_removed; at++)
        is_removed = (!has_prepared && keep_as_spare(decisions[at])) || remove_entry(decisions[at]);
    if (!is_removed) refuse_file(ERROR, entry_path(*decisions));
    offer_spares();
}

/* Applies the first of the decisions, and as many after it as one batch takes. Returns how many. */
static size_t apply_some(const Entry *decisions, size_t available) {
    const rescind_unfinished *prepared = held_for(decisions->xid);
    size_t most = decisions->point.lsn <= careful_until || prepared ? 1 : BATCH_TRANSACTIONS, count = 0;
    bool has_work = false, has_prepared = false;
    int64 weight_bytes = 0;

    do {
        const Entry *each = &decisions[count++];
        StreamHeader header = header_of(*each);

        weight_bytes += weight_in_backlog(header.size_bytes);
        has_prepared |= header.prepared.lsn != 0;
        if (prepared || each->kind != ENTRY_COMMIT || each->point.lsn <= standing->root.applied) continue;
        add_to_batch(*each, header.size_bytes);
        has_work = true;
    } while (count < Min(most, available) && weight_bytes < BATCH_BYTES && !held_for(decisions[count].xid));

    WalPoint end = decisions[count - 1].point;
    const char *gid = prepared ? prepared->gid : psprintf(BATCH_PREFIX "%llX", (unsigned long long)end.lsn);
    if (has_work) prepare_batch(gid);
    if (end.lsn > standing->root.applied) reach(end, true);
    if (has_work || prepared) finish(gid, has_work || decisions->kind == ENTRY_COMMIT);
    if (has_work) stop_failing();
    report_progress(end.lsn, weight_bytes);
    remove_decided(decisions, count, has_prepared);
    return count;
}

static void prepare_in_store(Entry stream, XLogRecPtr done) {
    rescind_unfinished named;
    StreamHeader header;
    bool is_decided;

    if (!read_stream_header(stream, &header, &is_decided)) {
        if (errno != ENOENT) refuse_file(ERROR, entry_path(stream));
        return;
    }
    if (is_decided || header.size_bytes == 0 || header.prepared.lsn == 0 || header.prepared.lsn > done)
        return;
    reach(header.prepared, false);
    name_replayed(&named, FullTransactionIdFromU64(header.xid), header.prepared.timeline, header.prepared.lsn);
    add_to_batch(stream, header.size_bytes);
    prepare_batch(named.gid);
}

/* What this root held as prepared when its server stepped down, and that server did not. */
static void decide_inherited(void) {
    for (const Held *each = held; each < held + held_count; each++) {
        if (access(entry_path(STREAM_OF(each->xid)), F_OK) == 0 || errno != ENOENT) continue;
        Fate fate = inherited_fate(each->transaction, standing->root.applied);
        if (fate == FATE_IN_DOUBT)
            mark_misfit(MISFIT_OTHER_HISTORY);
        else
            finish(each->transaction->gid, fate == FATE_COMMITTED);
    }
}

static void obey_signals(void) {
    CHECK_FOR_INTERRUPTS();
    if (ConfigReloadPending) {
        ConfigReloadPending = false;
        ProcessConfigFile(PGC_SIGHUP);
    }
    if (tables_only_setting && !standing->is_queue_finished && is_following())
        mark_misfit(MISFIT_TABLES_ONLY);
}

/* Takes the root as far as `target`. The spool is complete up to there. */
static void catch_up(XLogRecPtr target, bool is_verified, bool prepares) {
    static bool has_decided_inherited;
    Entry *entries;
    size_t count, streams = 0;

    attach_store(ERROR);
    finish_interrupted_batch(standing->root.applied);
    list_held();
    if (is_verified && !has_decided_inherited) {
        decide_inherited();
        has_decided_inherited = true;
        list_held();
    }
    if (!list_spool(&entries, &count)) refuse_file(ERROR, in_root(".rescind"));
    while (streams < count && entries[streams].kind == ENTRY_STREAM) streams++;
    while (count > streams && entries[count - 1].point.lsn > target) count--;

    for (size_t at = streams; at < count;) {
        obey_signals();
        if (!is_following()) return;
        at += apply_some(entries + at, count - at);
    }
    report_progress(target, 0);
    for (size_t at = 0; prepares && is_verified && at < streams && is_following(); at++)
        if (!held_for(entries[at].xid)) prepare_in_store(entries[at], target);
}

/* The first failure is tried again at once, a transaction at a time, to find the one that causes it. */
static void take_failure(const char *message, XLogRecPtr target) {
    if (strncmp(message, "rescind: ", strlen("rescind: ")) == 0) message += strlen("rescind: ");
    if (is_failing) {
        set_trouble(&standing->follower_trouble, message);
    } else {
        REPORT(LOG, errmsg("rescind: replay failed in a batch, and will try again: %s", message));
        SetLatch(MyLatch);
    }
    careful_until = Max(careful_until, target);
    is_failing = true;
}

static void try_to_catch_up(XLogRecPtr target, bool is_verified, bool prepares) {
    MemoryContext context = CurrentMemoryContext;

    PG_TRY();
    {
        catch_up(target, is_verified, prepares);
        stop_failing();
    }
    PG_CATCH();
    {
        MemoryContextSwitchTo(context);
        const char *message = CopyErrorData()->message;
        FlushErrorState();
        LWLockReleaseAll();
        AtEOXact_Files(false);
        drop_batch();
        take_failure(message, target);
    }
    PG_END_TRY();
}

/* One turn of the follower's work. Returns whether there is more to do at once. */
static bool take_turn(void) {
    static TimestampTz looked_for_prepared;
    static bool has_emptied_spool;

    if (!standing->is_redo_over && !RecoveryInProgress()) end_redo();
    LWLockAcquire(standing->lock, LW_SHARED);
    XLogRecPtr target = standing->queued;
    bool is_last = standing->is_redo_over, is_verified = standing->is_verified;
    bool is_marked = standing->root.misfit != FITS;
    LWLockRelease(standing->lock);

    if (is_following()) {
        TimestampTz now = GetCurrentTimestamp();
        bool prepares = is_last || TimestampDifferenceExceeds(looked_for_prepared, now, IDLE_MILLISECONDS);

        if (prepares) looked_for_prepared = now;
        try_to_catch_up(target, is_verified, prepares);
        while (is_failing && store && drain_step()) continue;
        if (is_failing) return false;
    } else {
        stop_failing();
        /* It will never be applied, and may be what filled the disk. */
        if (is_marked && !has_emptied_spool) has_emptied_spool = trim_spool(0);
    }
    if (!is_last) return store && drain_step();
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    standing->is_queue_finished = true;
    LWLockRelease(standing->lock);
    ConditionVariableBroadcast(&standing->progress);
    /* A root that was never admitted may be another server's. */
    if (standing->root.stamp.version != 0) clear_spares();
    return false;
}

/* Stops as soon as there is other work. */
static void drop_spares(XLogRecPtr queued) {
    while (standing->queued == queued && !standing->is_redo_over && drop_spare()) CHECK_FOR_INTERRUPTS();
}

static void withdraw(int code, Datum unused) {
    standing->follower = NULL;
}

PGDLLEXPORT void rescind_files_follower(Datum unused);

/* It outlives its work, since the postmaster would not start it again for the recovery from a crash. */
void rescind_files_follower(Datum unused) {
    MemoryContext turn = AllocSetContextCreate(TopMemoryContext, "rescind_files turn", ALLOCSET_DEFAULT_SIZES);

    pqsignal(SIGHUP, SignalHandlerForConfigReload);
    pqsignal(SIGTERM, die);
    BackgroundWorkerUnblockSignals();
    before_shmem_exit(withdraw, 0);
    standing->follower = MyLatch;
    MemoryContextSwitchTo(turn);
    for (;;) {
        ResetLatch(MyLatch);
        obey_signals();
        XLogRecPtr queued = standing->queued;
        bool has_more = !standing->is_queue_finished && take_turn();
        bool is_in_trouble = *standing->follower_trouble.text;

        MemoryContextReset(turn);
        /* A wait inside the turn may have taken the latch's signal. */
        if (has_more || (!is_in_trouble && queued != standing->queued)) continue;
        /* Each commit sets the latch, which must not hurry the next try. */
        if (is_in_trouble) pg_usleep(IDLE_MILLISECONDS * 1000L);
        while (is_in_trouble && drop_spare()) CHECK_FOR_INTERRUPTS();
        long timeout = is_in_trouble ? 1 : (standing->is_queue_finished ? 60 : 1) * IDLE_MILLISECONDS;
        int events = WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH;
        if (WaitLatch(MyLatch, events, timeout, PG_WAIT_EXTENSION) & WL_TIMEOUT) drop_spares(queued);
    }
}

void register_follower(void) {
    BackgroundWorker worker = {
        .bgw_name = "rescind_files follower",
        .bgw_type = "rescind_files follower",
        .bgw_flags = BGWORKER_SHMEM_ACCESS,
        .bgw_start_time = BgWorkerStart_PostmasterStart,
        .bgw_restart_time = 1,
        .bgw_library_name = "rescind_files",
        .bgw_function_name = "rescind_files_follower",
    };

    RegisterBackgroundWorker(&worker);
}

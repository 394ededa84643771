/* The store's transaction follows the server's.
 * 1. The store prepares only under an xid that flushed WAL carries, so no crash reissues it.
 * 2. The server commits only after the store has prepared, and the store only after the server's
 *    commit is flushed.
 * 3. Without replication the store's prepare and commit make no sync of their own. Its first record
 *    has the GID, so a power cut that takes them leaves a transaction for the server to decide.
 * 4. Once the server has decided, nothing here raises: what fails is left to the resolver. */
#include "transaction/transaction.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "replication/message.h"
#include "tcop/utility.h"
#include "utils/memutils.h"

#include "base/messages.h"
#include "base/settings.h"
#include "base/shared.h"
#include "base/store.h"
#include "base/waits.h"
#include "wal/publish.h"
#include "wal/rests.h"
#include "wal/runs.h"
#include "transaction/fate.h"
#include "transaction/opening.h"
#include "transaction/resolver.h"

/* Where to go back to if the subtransaction at `level` aborts. Only a level that has changed
 * files has one, so other exception blocks cost nothing. */
typedef struct Savepoint {
    struct Savepoint *outer;
    int level;
    uint64_t position, stream_position;
} Savepoint;

static Savepoint *innermost;
/* Has a GID from the moment that the store may have prepared. */
static rescind_unfinished prepared;
static bool is_published, is_ending;
/* Logged early, so that by the commit another backend may have flushed it. */
static XLogRecPtr xid_logged;
/* The commit waits for its flush, which the session's setting would not. */
static bool is_flush_forced;

static int savepoint_level(const Savepoint *savepoint) {
    return savepoint ? savepoint->level : 1;
}

static XLogRecPtr log_xid(void) {
#if PG_VERSION_NUM < 170000
    return LogLogicalMessage("rescind_files", "", 0, true);
#else
    return LogLogicalMessage("rescind_files", "", 0, true, false);
#endif
}

static bool shares_syncs(void) {
    return durability_setting == RESCIND_DURABILITY_POWER && !is_replicating();
}

/* From here on a power cut can leave the transaction prepared, so rule 1 applies already. */
static void declare_gid(FullTransactionId xid) {
    rescind_unfinished named;

    XLogFlush(xid_logged);
    extend_run(xid_logged, false);
    name_prepared(&named, xid, xid_logged);
    succeeded(rescind_transaction_declare_gid(open_transaction, named.gid), ERROR);
}

static void begin(void) {
    FullTransactionId xid = GetTopFullTransactionId();
    uint64_t store_xid;

    if (is_replicating()) hold_off_pauses();
    xid_logged = log_xid();
    succeeded(RENEWING(rescind_store_begin(store, &open_transaction, &store_xid)), ERROR);
    publish_owner(store_xid, xid);
    is_published = true;
    /* The server's own timeouts end a wait. */
    succeeded(rescind_transaction_set_timeout(open_transaction, UINT64_MAX), ERROR);
    if (shares_syncs()) declare_gid(xid);
}

static void mark_savepoint(int level) {
    Savepoint *savepoint = MemoryContextAlloc(TopTransactionContext, sizeof *savepoint);

    *savepoint = (Savepoint){.outer = innermost, .level = level, .stream_position = stream_position()};
    succeeded(rescind_transaction_savepoint(open_transaction, &savepoint->position), ERROR);
    innermost = savepoint;
}

void apply_in_transaction(const rescind_file_operation *operation) {
    int level = GetCurrentTransactionNestLevel();

    open_store(ERROR);
    PreventCommandIfReadOnly("a file operation");
    PreventCommandIfParallelMode("a file operation");
    if (is_ending)
        ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
                errmsg("rescind: files cannot change once the commit has begun"));
    if (!open_transaction) begin();
    if (level > savepoint_level(innermost)) mark_savepoint(level);
    if (is_replicating())
        apply_and_publish(open_transaction, operation);
    else
        succeeded(rescind_transaction_apply(open_transaction, operation, 1), ERROR);
}

bool has_changed_files(void) {
    return is_published;
}

static void on_subtransaction(SubXactEvent event, SubTransactionId id, SubTransactionId parent,
                              void *unused) {
    Savepoint *savepoint = innermost;

    if (is_inside_store || !savepoint || savepoint->level != GetCurrentTransactionNestLevel()) return;
    if (event == SUBXACT_EVENT_ABORT_SUB) {
        /* After a failure the store refuses to prepare, so the transaction cannot commit. */
        succeeded(rescind_transaction_rollback_to(open_transaction, savepoint->position), WARNING);
        rewind_stream(savepoint->stream_position);
    } else if (event != SUBXACT_EVENT_COMMIT_SUB) {
        return;
    } else if (--savepoint->level > savepoint_level(savepoint->outer)) {
        return;
    }
    innermost = savepoint->outer;
    pfree(savepoint);
}

static void roll_back(void) {
    rescind_transaction *ending = open_transaction;
    uint64_t records = UINT64_MAX;

    open_transaction = NULL;
    rescind_transaction_records(ending, &records);
    bool is_inline = records <= (uint64_t)inline_undo_records_setting;
    rescind_status status = rescind_transaction_rollback(ending, is_inline);
    succeeded(status, WARNING);
    /* Closing a handle that has failed frees what it could not undo. */
    if (has_renewed_store(status) || !is_inline) wake_worker();
}

/* ForceSyncCommit would also make each standby sync its control file. */
static void force_flush(void) {
    is_flush_forced = synchronous_commit == SYNCHRONOUS_COMMIT_OFF;
    if (is_flush_forced) synchronous_commit = SYNCHRONOUS_COMMIT_LOCAL_FLUSH;
}

static void prepare(bool may_last) {
    end_stream();
    succeeded(rescind_transaction_records(open_transaction, &prepared.records), ERROR);
    if (prepared.records == 0) {
        roll_back();
        return;
    }
    XLogFlush(xid_logged);
    extend_run(xid_logged, may_last);
    force_flush();
    name_prepared(&prepared, GetTopFullTransactionId(), xid_logged);
    succeeded(rescind_transaction_prepare(open_transaction, prepared.gid, prepared.gid_bytes), ERROR);
    open_transaction = NULL;
}

static void on_transaction(XactEvent event, void *unused) {
    if (is_inside_store) return;
    switch (event) {
    case XACT_EVENT_PRE_COMMIT:
    case XACT_EVENT_PRE_PREPARE:
        is_ending = true;
        if (event == XACT_EVENT_PRE_PREPARE) end_pause();
        if (open_transaction) prepare(event == XACT_EVENT_PRE_PREPARE);
        return;
    case XACT_EVENT_COMMIT:
        if (prepared.gid_bytes && shares_syncs())
            commit_lazily(&prepared);
        else if (prepared.gid_bytes)
            decide(&prepared, true, WARNING);
        break;
    case XACT_EVENT_ABORT:
        /* A serialization failure, for one, comes after the store has prepared. */
        if (open_transaction) roll_back();
        if (prepared.gid_bytes) decide(&prepared, false, WARNING);
        break;
    case XACT_EVENT_PREPARE: break;
    default: return;
    }
    if (is_published) publish_owner(0, InvalidFullTransactionId);
    if (is_flush_forced) synchronous_commit = SYNCHRONOUS_COMMIT_OFF;
    forget_stream();
    end_pause();
    innermost = NULL;
    prepared.gid_bytes = 0;
    is_published = is_ending = is_flush_forced = false;
}

void install_transaction_callbacks(void) {
    RegisterXactCallback(on_transaction, NULL);
    RegisterSubXactCallback(on_subtransaction, NULL);
}

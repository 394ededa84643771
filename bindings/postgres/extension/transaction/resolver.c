/* A prepared store transaction takes the decision that the server has recorded for its xid.
 * Any process may resolve any transaction: all reach the same answer, and the first one acts. */
#include "transaction/resolver.h"

#include "storage/lmgr.h"
#include "tcop/utility.h"

#include "base/messages.h"
#include "base/settings.h"
#include "base/shared.h"
#include "base/store.h"
#include "wal/leader.h"
#include "wal/runs.h"
#include "transaction/fate.h"
#include "transaction/opening.h"

static ProcessUtility_hook_type next_utility_hook;

static rescind_status roll_back(const rescind_unfinished *transaction) {
    bool is_inline = transaction->records <= (uint64_t)inline_undo_records_setting;

    /* Whoever loses the race waits here until the winner's inline undo is over. */
    LWLockAcquire(rollback_lock(), LW_EXCLUSIVE);
    rescind_status status = RENEWING(
        rescind_store_rollback_prepared(store, transaction->gid, transaction->gid_bytes, is_inline));
    LWLockRelease(rollback_lock());
    if (!is_inline) wake_worker();
    return status;
}

void decide(const rescind_unfinished *transaction, bool commit, int level) {
    if (commit && !is_replicating()) note_commit();
    note_decision();
    rescind_status status =
        commit ? RENEWING(rescind_store_commit_prepared(store, transaction->gid, transaction->gid_bytes))
               : roll_back(transaction);

    /* Undo that fails stays pending, and is an error only for those who touch its path. */
    succeeded(status == RESCIND_ERR_NOT_FOUND ? RESCIND_OK : status,
              status == RESCIND_ERR_UNRESTORED ? WARNING : level);
}

/* The worker's next step syncs it, if no other commit does so first. */
void commit_lazily(const rescind_unfinished *transaction) {
    note_commit();
    note_decision();
    rescind_status status =
        RENEWING(rescind_store_commit_prepared_lazily(store, transaction->gid, transaction->gid_bytes));

    succeeded(status == RESCIND_ERR_NOT_FOUND ? RESCIND_OK : status, WARNING);
}

static Fate resolve(const rescind_unfinished *transaction, FullTransactionId *xid, int level) {
    Fate fate = fate_of(transaction, xid);

    if (fate == FATE_COMMITTED || fate == FATE_ABORTED)
        decide(transaction, fate == FATE_COMMITTED, level);
    return fate;
}

void resolve_all(int level) {
    const rescind_unfinished *transactions;
    size_t count = list_unfinished(&transactions, level);
    FullTransactionId xid;

    for (size_t at = 0; at < count; at++) resolve(&transactions[at], &xid, level);
}

/* The xid to wait for, of an owner that no backend is running. Invalid if it has let go. */
static FullTransactionId resolve_owner(uint64 store_xid) {
    const rescind_unfinished *transactions;
    size_t count = list_unfinished(&transactions, ERROR);
    FullTransactionId xid;

    for (const rescind_unfinished *owner = transactions; owner < transactions + count; owner++) {
        if (owner->xid != store_xid || owner->phase == RESCIND_PHASE_ABORTED) continue;
        Fate fate = resolve(owner, &xid, ERROR);
        if (fate == FATE_RUNNING) return xid;
        if (fate == FATE_IN_DOUBT)
            ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
                    errmsg("rescind: the file belongs to transaction " UINT64_FORMAT
                           ", which is in doubt",
                           U64FromFullTransactionId(xid)),
                    errhint("Decide it with rescind.resolve(xid, commit)."));
        if (fate == FATE_FOREIGN)
            ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
                    errmsg("rescind: the file belongs to another program's transaction"),
                    errdetail("Its store_xid is " UINT64_FORMAT ".", store_xid));
    }
    return InvalidFullTransactionId;
}

/* Waits as for a row lock, so that cancelling, lock_timeout and deadlock detection all work. */
void wait_for_owner(uint64 store_xid) {
    FullTransactionId xid = published_owner(store_xid);

    if (!FullTransactionIdIsValid(xid)) xid = resolve_owner(store_xid);
    if (FullTransactionIdIsValid(xid))
        XactLockTableWait(XidFromFullTransactionId(xid), NULL, NULL, XLTW_None);
}

/* COMMIT PREPARED and ROLLBACK PREPARED run no callback for the transaction that they finish. */
static void on_utility(PlannedStmt *statement, const char *text, bool is_read_only,
                       ProcessUtilityContext context, ParamListInfo parameters,
                       QueryEnvironment *environment, DestReceiver *receiver,
                       QueryCompletion *completion) {
    TransactionStmt *control = (TransactionStmt *)statement->utilityStmt;
    bool is_control = IsA(control, TransactionStmt);
    bool commits = is_control && control->kind == TRANS_STMT_COMMIT_PREPARED;
    bool rolls_back = is_control && control->kind == TRANS_STMT_ROLLBACK_PREPARED;

    (next_utility_hook ? next_utility_hook : standard_ProcessUtility)(
        statement, text, is_read_only, context, parameters, environment, receiver, completion);
    if (!(commits || rolls_back) || !open_store(WARNING)) return;
    resolve_all(WARNING);
    /* Another process may have got there first, and still be undoing. */
    if (rolls_back) {
        LWLockAcquire(rollback_lock(), LW_SHARED);
        LWLockRelease(rollback_lock());
    }
}

void install_utility_hook(void) {
    next_utility_hook = ProcessUtility_hook;
    ProcessUtility_hook = on_utility;
}

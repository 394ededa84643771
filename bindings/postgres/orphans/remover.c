#include "remover.h"

#include "access/xact.h"
#include "storage/shmem.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"

#include "catalogs.h"

typedef struct {
    LWLock *lock;
    /* Names the hand-over, since a remover may outlive the worker that started it. */
    uint32 serial;
    int count;
    Suspect suspects[MOST_SUSPECTS];
} Shared;

static Shared *shared;

void request_remover_memory(void) {
    RequestAddinShmemSpace(sizeof *shared);
    RequestNamedLWLockTranche("rescind_orphans remover", 1);
}

void start_remover_memory(void) {
    bool found;

    shared = ShmemInitStruct("rescind_orphans remover", sizeof *shared, &found);
    shared->lock = &GetNamedLWLockTranche("rescind_orphans remover")->lock;
}

BackgroundWorker describe_worker(const char *name, const char *function) {
    BackgroundWorker worker = {.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
                               .bgw_start_time = BgWorkerStart_RecoveryFinished,
                               .bgw_restart_time = BGW_NEVER_RESTART,
                               .bgw_library_name = "rescind_orphans"};

    strlcpy(worker.bgw_name, name, BGW_MAXLEN);
    strlcpy(worker.bgw_type, name, BGW_MAXLEN);
    strlcpy(worker.bgw_function_name, function, BGW_MAXLEN);
    return worker;
}

/* An empty file may be waiting for the checkpointer to unlink it. A second request would outlast the
 * first, and take any file that had been given the number in between. */
static bool may_be_issued_soon(const Storage *storage) {
    return storage->size_bytes == 0 && storage->locator.relNumber - TransamVariables->nextOid < 1u << 30;
}

static Verdict judge(Suspect *suspect, Named named) {
    Storage now = look_at(suspect->storage.locator);

    if (!is_same_storage(&suspect->storage, &now)) return GONE;
    suspect->storage = now;
    if (is_named(named, now.locator)) return KEPT_NAMED;
    if (!suspect->is_aborted || may_be_issued_soon(&now)) return KEPT_IN_DOUBT;
    remove_at_commit(now.locator);
    return REMOVED;
}

PGDLLEXPORT void rescind_orphans_remover(Datum serial);

void rescind_orphans_remover(Datum serial) {
    Suspect *suspects = palloc(sizeof shared->suspects);

    pqsignal(SIGTERM, die);
    BackgroundWorkerUnblockSignals();
    LWLockAcquire(shared->lock, LW_SHARED);
    int count = shared->serial == DatumGetUInt32(serial) ? shared->count : 0;
    memcpy(suspects, shared->suspects, count * sizeof *suspects);
    LWLockRelease(shared->lock);
    if (count == 0) return;

    BackgroundWorkerInitializeConnectionByOid(suspects->storage.locator.dbOid, InvalidOid, BGWORKER_BYPASS_ALLOWCONN);
    /* The database's own settings must not stop this, nor make it wait for a standby. */
    SetConfigOption("synchronous_commit", "local", PGC_USERSET, PGC_S_OVERRIDE);
    SetConfigOption("default_transaction_isolation", "read committed", PGC_USERSET, PGC_S_OVERRIDE);
    StartTransactionCommand();
    become_sole_remover();
    Named named = read_catalog();
    for (int at = 0; at < count; at++) suspects[at].verdict = judge(&suspects[at], named);
    CommitTransactionCommand();

    LWLockAcquire(shared->lock, LW_EXCLUSIVE);
    if (shared->serial == DatumGetUInt32(serial)) memcpy(shared->suspects, suspects, count * sizeof *suspects);
    LWLockRelease(shared->lock);
}

void judge_and_remove(Suspect *suspects, int count) {
    BackgroundWorker remover = describe_worker("rescind_orphans remover", "rescind_orphans_remover");
    BackgroundWorkerHandle *handle;

    LWLockAcquire(shared->lock, LW_EXCLUSIVE);
    remover.bgw_main_arg = UInt32GetDatum(++shared->serial);
    shared->count = count;
    memcpy(shared->suspects, suspects, count * sizeof *suspects);
    LWLockRelease(shared->lock);

    remover.bgw_notify_pid = MyProcPid;
    if (!RegisterDynamicBackgroundWorker(&remover, &handle)) {
        ereport(WARNING, errmsg("rescind_orphans: no worker is free to remove orphaned files, so that must wait"),
                errhint("Raise max_worker_processes."));
        return;
    }
    WaitForBackgroundWorkerShutdown(handle);
    pfree(handle);
    LWLockAcquire(shared->lock, LW_SHARED);
    memcpy(suspects, shared->suspects, count * sizeof *suspects);
    LWLockRelease(shared->lock);
}

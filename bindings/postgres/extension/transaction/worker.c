/* The background worker: it resolves and drains, beside the backends, once recovery is over. */
#include "transaction/worker.h"

#include "access/xact.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/messages.h"
#include "base/shared.h"
#include "base/store.h"
#include "base/waits.h"
#include "wal/leader.h"
#include "wal/rests.h"
#include "wal/runs.h"
#include "transaction/opening.h"
#include "transaction/resolver.h"

#define STEP_RECORDS 1024
#define IDLE_MILLISECONDS 1000
#define RETRY_SECONDS 10

static void nap(long milliseconds) {
    WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds,
              PG_WAIT_EXTENSION);
    ResetLatch(MyLatch);
}

static uint64 applied_records(void) {
    rescind_counters counters = {.size_bytes = sizeof counters};

    succeeded(rescind_store_counters(store, &counters), ERROR);
    return counters.applied_records;
}

/* Undoes a few records, and says whether to call again. */
bool drain_step(void) {
    uint64 before = applied_records();
    bool more;

    succeeded(RENEWING(rescind_store_step(store, STEP_RECORDS, &more)), ERROR);
    /* Another process holds what is left. */
    if (more && applied_records() == before) nap(1);
    CHECK_FOR_INTERRUPTS();
    return more;
}

void drain_all(void) {
    resolve_all(ERROR);
    while (drain_step()) continue;
    succeeded(RENEWING(rescind_store_drain(store)), ERROR);
}

/* Tries failed undo again, and logs a cause once, however long it lasts. */
static void retry_stuck(void) {
    static char logged[MAXPGPATH];
    static TimestampTz tried;
    const rescind_unfinished *transactions;
    size_t count = list_unfinished(&transactions, ERROR);
    bool is_stuck = false;

    for (size_t at = 0; at < count; at++) is_stuck |= transactions[at].is_stuck;
    if (!is_stuck) {
        logged[0] = '\0';
        return;
    }
    if (!TimestampDifferenceExceeds(tried, GetCurrentTimestamp(), RETRY_SECONDS * 1000)) return;
    rescind_status status = RENEWING(rescind_store_drain(store));
    end_wait();
    tried = GetCurrentTimestamp();
    if (status != RESCIND_OK && strncmp(logged, rescind_last_error()->message, MAXPGPATH - 1)) {
        strlcpy(logged, rescind_last_error()->message, sizeof logged);
        succeeded(status, WARNING);
    }
}

PGDLLEXPORT void rescind_files_worker(Datum unused);

/* An error ends the process, and the postmaster starts another. */
void rescind_files_worker(Datum unused) {
    pqsignal(SIGHUP, SignalHandlerForConfigReload);
    pqsignal(SIGTERM, die);
    BackgroundWorkerUnblockSignals();
    BackgroundWorkerInitializeConnection(NULL, NULL, 0);
    publish_worker();
    /* Only rescind.adopt_root() changes either. */
    for (bool has_warned = false; is_root_refused() || must_be_adopted(ERROR); has_warned = true) {
        if (!has_warned && !is_root_refused()) open_store(WARNING);
        nap(IDLE_MILLISECONDS);
        CHECK_FOR_INTERRUPTS();
    }
    open_store(ERROR);
    for (;;) {
        if (ConfigReloadPending) {
            ConfigReloadPending = false;
            ProcessConfigFile(PGC_SIGHUP);
        }
        StartTransactionCommand();
        resolve_all(ERROR);
        watch_for_emptiness();
        sync_last_commit();
        CommitTransactionCommand();
        if (drain_step()) continue;
        retry_stuck();
        nap(IDLE_MILLISECONDS);
    }
}

void register_worker(void) {
    BackgroundWorker worker = {
        .bgw_name = "rescind_files worker",
        .bgw_type = "rescind_files worker",
        .bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
        .bgw_start_time = BgWorkerStart_RecoveryFinished,
        .bgw_restart_time = RETRY_SECONDS,
        .bgw_library_name = "rescind_files",
        .bgw_function_name = "rescind_files_worker",
    };

    RegisterBackgroundWorker(&worker);
}

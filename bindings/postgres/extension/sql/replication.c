/* The SQL functions of replication. */
#include "base/server.h"

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "funcapi.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/pg_lsn.h"

#include "base/binding.h"
#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"
#include "base/shared.h"
#include "wal/gates.h"
#include "wal/leader.h"
#include "wal/misfits.h"
#include "wal/rests.h"
#include "wal/standing.h"
#include "transaction/opening.h"
#include "transaction/transaction.h"
#include "transaction/worker.h"
#include "standby/follower.h"
#include "sql/arguments.h"

typedef struct {
    const char *state;
    XLogRecPtr position;
    const char *problem, *remedy;
} Status;

static Status status_of(const Standing *seen, bool is_standby, XLogRecPtr replayed) {
    const char *trouble = *seen->redo_trouble.text ? seen->redo_trouble.text : seen->follower_trouble.text;

    if (!is_replicating()) return (Status){.state = "off"};
    if (seen->misfit != FITS && (is_standby || !is_first_root()))
        return (Status){seen->misfit >= MISFIT_BEHIND ? "stale" : "refused", seen->root.applied,
                        cause_of(seen->misfit), remedy_for(seen->misfit, is_standby)};
    if (!is_standby && (!seen->root.follows || seen->is_queue_finished))
        return (Status){.state = "leading", .position = GetFlushRecPtr(NULL)};
    if (!seen->root.follows || !seen->is_verified)
        return (Status){"ahead", seen->root.reached.lsn, AHEAD, "Let replay go on."};
    XLogRecPtr position = seen->done >= seen->queued ? replayed : Max(seen->done, seen->root.applied);
    if (*trouble) return (Status){"waiting", position, trouble, WAITING_REMEDY};
    return (Status){.state = "following", .position = position};
}

static Datum text_or_nothing(const char *text) {
    return text ? CStringGetTextDatum(printable(text).text) : (Datum)0;
}

SQL_FUNCTION(replication) {
    /* In this order: whatever was replayed by then had been queued. */
    bool is_standby = RecoveryInProgress();
    XLogRecPtr replayed = GetXLogReplayRecPtr(NULL);
    Standing seen = look_at_standing();
    Status status = status_of(&seen, is_standby, replayed);
    Datum values[] = {text_or_nothing(status.state), LSNGetDatum(status.position),
                      text_or_nothing(status.problem), text_or_nothing(status.remedy)};
    bool nulls[] = {false, status.position == 0, !status.problem, !status.remedy};
    TupleDesc columns;

    get_call_result_type(fcinfo, NULL, &columns);
    PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(columns), values, nulls)));
}

SQL_FUNCTION(adopt_root) {
    RootState old;

    PreventCommandDuringRecovery("rescind.adopt_root()");
    PreventCommandIfReadOnly("rescind.adopt_root()");
    if (must_be_adopted(ERROR)) {
        forget_last_commit(ERROR);
        wake_worker();
        PG_RETURN_VOID();
    }
    if (!is_replicating() || may_lead(DEBUG1) || !is_root_refused()) {
        open_store(ERROR);
        refuse(ERROR, "the root fits this server, so there is nothing to adopt");
    }
    await_queue(ERROR);
    attach_store(ERROR);
    /* Its failure leaves zeros. */
    load_root_state(&old);
    finish_interrupted_batch(old.applied);
    lead_afresh();
    wake_worker();
    PG_RETURN_VOID();
}

SQL_FUNCTION(pause_changes) {
    PreventCommandDuringRecovery("rescind.pause_changes()");
    if (!is_replicating()) refuse(ERROR, "rescind_files.replicate is off");
    open_store(ERROR);
    if (has_changed_files())
        ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
                errmsg("rescind: a transaction that has changed files cannot pause changes"));
    PG_RETURN_LSN(begin_pause(drain_all));
}

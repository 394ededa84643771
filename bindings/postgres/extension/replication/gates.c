/* What a backend waits for before it uses a root that follows, and the view of how far that has come. */
#include "replication.h"

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

/* For a follower that is not running, and for any wait in a transaction's end. */
#define PATIENCE_MILLISECONDS 5000
#define AHEAD "the root is ahead of replay, so its files cannot be read yet"

static Standing look(void) {
    LWLockAcquire(standing->lock, LW_SHARED);
    Standing seen = *standing;
    LWLockRelease(standing->lock);
    return seen;
}

/* Sleeps until the follower has come further, or refuses if it cannot. */
static bool wait_for_follower(const Standing *seen, TimestampTz since, int level) {
    bool is_late = TimestampDifferenceExceeds(since, GetCurrentTimestamp(), PATIENCE_MILLISECONDS);

    if (*seen->follower_trouble.text) {
        REPORT(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
               errmsg("rescind: the replay of files is waiting: %s", printable(seen->follower_trouble.text).text),
               errhint(WAITING_REMEDY));
        return false;
    }
    if (is_late && !seen->follower)
        return refuse(level, "the follower is not running; max_worker_processes may be too low");
    if (is_late && level < ERROR) return refuse(level, "the files are still being replayed");
    wake_follower();
    if (level < ERROR) HOLD_INTERRUPTS();
    ConditionVariableTimedSleep(&standing->progress, 100, PG_WAIT_EXTENSION);
    if (level < ERROR) RESUME_INTERRUPTS();
    return true;
}

/* Every commit that a snapshot taken by now can see has been queued. */
void await_replay(void) {
    TimestampTz since = GetCurrentTimestamp();
    Standing seen = look();

    for (XLogRecPtr target = seen.queued; !seen.is_leading; seen = look()) {
        if (seen.misfit != FITS) refuse_misfit(ERROR, seen.misfit, true);
        if (!seen.root.follows || !seen.is_verified) refuse(ERROR, AHEAD);
        if (seen.done >= target) break;
        wait_for_follower(&seen, since, ERROR);
    }
    ConditionVariableCancelSleep();
}

bool await_queue(int level) {
    TimestampTz since = GetCurrentTimestamp();
    bool goes_on = true;

    for (Standing seen = look(); goes_on && seen.root.follows && !seen.is_queue_finished; seen = look())
        goes_on = wait_for_follower(&seen, since, level);
    ConditionVariableCancelSleep();
    return goes_on;
}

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
    Standing seen = look();
    Status status = status_of(&seen, is_standby, replayed);
    Datum values[] = {text_or_nothing(status.state), LSNGetDatum(status.position),
                      text_or_nothing(status.problem), text_or_nothing(status.remedy)};
    bool nulls[] = {false, status.position == 0, !status.problem, !status.remedy};
    TupleDesc columns;

    get_call_result_type(fcinfo, NULL, &columns);
    PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(columns), values, nulls)));
}

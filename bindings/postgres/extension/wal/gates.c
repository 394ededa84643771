/* What a backend waits for before it uses a root that follows. */
#include "wal/gates.h"

#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "base/messages.h"
#include "wal/misfits.h"
#include "wal/standing.h"

/* For a follower that is not running, and for any wait in a transaction's end. */
#define PATIENCE_MILLISECONDS 5000

Standing look_at_standing(void) {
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
    Standing seen = look_at_standing();

    for (XLogRecPtr target = seen.queued; !seen.is_leading; seen = look_at_standing()) {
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

    for (Standing seen = look_at_standing(); goes_on && seen.root.follows && !seen.is_queue_finished; seen = look_at_standing())
        goes_on = wait_for_follower(&seen, since, level);
    ConditionVariableCancelSleep();
    return goes_on;
}

/* The store's waits are the server's: they obey cancels and timeouts, and show a wait event.
 * 1. A wait for a key is a wait for its owner's xid, as for a row lock, so the server sees circles
 *    that also pass through its own locks. The store meanwhile keeps this backend's place in line.
 * 2. No error may jump through the store. One is caught here, and raised once the call has returned.
 * 3. A FATAL error does not return. The store then takes the exit for this process's death. */
#include "base/waits.h"

#include "storage/proc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

/* In a commit or an abort nothing can be cancelled, so a wait there is left to the worker. */
#define HELD_OFF_MILLISECONDS 1000

bool is_inside_store;
static void (*await_owner)(uint64 store_xid);
static ErrorData *caught;
/* When the current call began to wait for a lock, or 0. */
static TimestampTz since;

static bool has_waited(int milliseconds) {
    return TimestampDifferenceExceeds(since, GetCurrentTimestamp(), milliseconds);
}

static void wait_for(uint64 blocker) {
    CHECK_FOR_INTERRUPTS();
    if (blocker) {
        await_owner(blocker);
        since = 0;
    } else if (LockTimeout > 0 && has_waited(LockTimeout)) {
        ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
                errmsg("canceling statement due to lock timeout"),
                errdetail("Another process holds one of rescind's locks, and may be stopped."));
    }
}

static bool interrupt(void *unused, uint64_t blocker) {
    MemoryContext context = CurrentMemoryContext;
    bool was_inside = is_inside_store;

    if (since == 0) since = GetCurrentTimestamp();
    if (INTERRUPTS_CAN_BE_PROCESSED() && !caught) {
        is_inside_store = true;
        PG_TRY();
        {
            wait_for(blocker);
        }
        PG_CATCH();
        {
            MemoryContextSwitchTo(TopTransactionContext ? TopTransactionContext : context);
            caught = CopyErrorData();
            FlushErrorState();
            MemoryContextSwitchTo(context);
        }
        PG_END_TRY();
        is_inside_store = was_inside;
    }
    if (since == 0) since = GetCurrentTimestamp();
    pgstat_report_wait_start(PG_WAIT_EXTENSION);
    return caught || (!INTERRUPTS_CAN_BE_PROCESSED() && has_waited(HELD_OFF_MILLISECONDS));
}

void set_wait_for_owner(void (*wait)(uint64 store_xid)) {
    await_owner = wait;
}

void install_interrupt(void) {
    rescind_set_interrupt(interrupt, NULL);
}

void end_wait(void) {
    ErrorData *error = caught;

    if (since == 0) return;
    pgstat_report_wait_end();
    since = 0;
    caught = NULL;
    if (error) ReThrowError(error);
}

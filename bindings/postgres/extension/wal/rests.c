/* A rest is a stretch of WAL in which no file changes. A copy of the root from a rest can seed a
 * standby, and so can an empty directory if the root was empty.
 * 1. A transaction that changes files shares one lock of the server's until it ends, also when it is
 *    prepared. A rest begins under that lock, with nothing unfinished in the store.
 * 2. The data directory's note has the rest's end, durably, before the next change is logged.
 * 3. The root is marked as paused only while that lock is held. */
#include "wal/rests.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "storage/lock.h"
#include "utils/resowner.h"

#include "base/messages.h"
#include "wal/leader.h"
#include "wal/records.h"
#include "wal/standing.h"

static bool is_pausing;

/* The transaction keeps it, whatever becomes of a savepoint. */
static bool lock_changes(LOCKMODE mode, bool waits) {
    ResourceOwner owner = CurrentResourceOwner;
    LOCKTAG tag;

    /* No advisory lock that SQL takes is without a database. */
    SET_LOCKTAG_ADVISORY(tag, InvalidOid, 0x72657363, 0x696e64, 1);
    CurrentResourceOwner = TopTransactionResourceOwner;
    bool is_locked = LockAcquire(&tag, mode, false, !waits) != LOCKACQUIRE_NOT_AVAIL;
    CurrentResourceOwner = owner;
    return is_locked;
}

static bool mark_paused(bool is_paused) {
    RootState root = standing->root;

    if (is_paused) root.reached = standing->note.notice;
    root.is_paused = is_paused;
    return save_root_state(root, true);
}

static void end_rest(void) {
    /* Neither can become true while the lock is held. */
    if (!is_resting(&standing->note) && !standing->root.is_paused) return;
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    Note note = standing->note;
    if (standing->root.is_paused && !mark_paused(false)) refuse_file(ERROR, STATE_FILE);
    if (is_resting(&note)) {
        note.rest_end = GetXLogInsertRecPtr();
        if (!save_note(note, true)) refuse_file(ERROR, NOTE_FILE);
    }
    LWLockRelease(standing->lock);
}

void hold_off_pauses(void) {
    if (is_pausing)
        ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
                errmsg("rescind: this transaction has paused changes to files"));
    lock_changes(RowExclusiveLock, true);
    end_rest();
}

void end_pause(void) {
    if (!is_pausing) return;
    is_pausing = false;
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    if (!mark_paused(false)) refuse_file(WARNING, STATE_FILE);
    LWLockRelease(standing->lock);
}

XLogRecPtr begin_pause(void (*finish_undo)(void)) {
    lock_changes(ExclusiveLock, true);
    finish_undo();
    if (has_unfinished(ERROR))
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("rescind: the root has unfinished transactions"),
                errhint("Finish those in rescind.unfinished first."));
    is_pausing = true;
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    give_notice(NOTICE_RESTS | (is_root_empty() ? NOTICE_IS_EMPTY : 0), ERROR);
    if (!mark_paused(true)) refuse_file(ERROR, STATE_FILE);
    XLogRecPtr position = standing->root.reached.lsn;
    LWLockRelease(standing->lock);
    return position;
}

/* If the process dies between these two, the next term begins the epoch. */
void begin_unlogged_change(void) {
    if (!standing->is_leading) return;
    hold_off_pauses();
    count_break(1, false);
}

void end_unlogged_change(bool has_changed) {
    if (!standing->is_leading) return;
    count_break(-1, has_changed);
    if (has_changed) REPORT(WARNING, errmsg("rescind: the roots of all standbys are now stale"));
}

/* The worker calls this about once a second, in a transaction. It also sees another program fill a
 * root that was empty. */
void watch_for_emptiness(void) {
    if (!standing->is_leading) return;
    bool was_empty = is_resting(&standing->note) && (standing->note.flags & NOTICE_IS_EMPTY);

    if (was_empty == is_root_empty() || !lock_changes(ExclusiveLock, false)) return;
    if (was_empty) {
        LWLockAcquire(standing->lock, LW_EXCLUSIVE);
        give_notice(0, ERROR);
        LWLockRelease(standing->lock);
    } else if (!has_unfinished(ERROR) && is_root_empty()) {
        LWLockAcquire(standing->lock, LW_EXCLUSIVE);
        give_notice(NOTICE_RESTS | NOTICE_IS_EMPTY, ERROR);
        LWLockRelease(standing->lock);
    }
}

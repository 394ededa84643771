/* A primary's root leads.
 * 1. A term is one run's lead. The root and the data directory both hold its id, so neither can be
 *    swapped for an older self unnoticed.
 * 2. An epoch is a stretch in which every change is in the WAL. Whatever changes files without WAL
 *    begins a new one, and a root of another epoch is stale.
 * 3. The root's position passes a decision before the store takes it. */
#include "wal/leader.h"

#include <unistd.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"

#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"
#include "base/store.h"
#include "wal/gates.h"
#include "wal/misfits.h"
#include "wal/publish.h"
#include "wal/records.h"
#include "wal/spool.h"
#include "wal/standing.h"

static uint64 new_id(void) {
    uint64 id = 0;

    while (id == 0)
        if (!pg_strong_random(&id, sizeof id)) elog(ERROR, "rescind: there are no random numbers");
    return id;
}

static WalPoint flushed_point(void) {
    return (WalPoint){GetFlushRecPtr(NULL), GetWALInsertionTimeLine()};
}

static WalPoint log_notice(uint64 epoch, uint64 term, uint32 flags) {
    XLogRecPtr end = log_record((RecordHeader){.kind = RECORD_NOTICE, .flags = flags, .epoch = epoch, .subject = term},
                                NULL, 0);

    XLogFlush(end);
    return (WalPoint){end, GetWALInsertionTimeLine()};
}

bool give_notice(uint32 flags, int level) {
    RootState *root = &standing->root;
    Note note = {standing->note.stamp, root->epoch, root->term, .decided = standing->note.decided,
                 .notice = log_notice(root->epoch, root->term, flags), .flags = flags};

    return save_note(note, true) || refuse_file(level, NOTE_FILE);
}

bool has_unfinished(int level) {
    const rescind_unfinished *transactions;
    size_t count;

    return !try_list_unfinished(&transactions, &count, level) || count > 0;
}

/* No file can change yet. The caller holds the lock. */
static bool begin_term(bool is_new_epoch, int level) {
    RootState root = {.system = GetSystemIdentifier(),
                      .epoch = is_new_epoch || standing->root.breaks > 0 ? new_id() : standing->root.epoch,
                      .term = new_id(),
                      .reached = flushed_point()};
    Note note = standing->note;

    note.earlier_term = standing->root.term;
    note.term = root.term;
    note.decided = 0;
    if (!save_note(note, true)) return refuse_file(level, NOTE_FILE);
    if (!save_root_state(root, true)) return refuse_file(level, STATE_FILE);
    standing->misfit = FITS;
    trim_spool(0);
    bool is_empty = is_root_empty() && !has_unfinished(level);
    return standing->is_leading = give_notice(is_empty ? NOTICE_RESTS | NOTICE_IS_EMPTY : 0, level);
}

/* A copy of the data directory, put back in its place, has the term and lacks the WAL. */
static void refuse_if_ahead(void) {
    Note note = standing->note;

    if (standing->misfit != FITS || standing->root.follows || standing->root.term != note.term ||
        standing->root.reached.lsn <= Max(GetXLogReplayRecPtr(NULL), standing->wal_end))
        return;
    standing->misfit = MISFIT_AHEAD;
    /* It will soon have as much WAL of its own. */
    note.term = note.earlier_term = UINT64_MAX;
    if (!save_note(note, true)) refuse_file(LOG, NOTE_FILE);
}

bool may_lead(int level) {
    if (!await_queue(level)) return false;
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    if (!standing->has_judged_wal_end) refuse_if_ahead();
    standing->has_judged_wal_end = true;
    Misfit misfit = is_first_root() ? FITS : standing->misfit;
    LWLockRelease(standing->lock);
    return misfit == FITS || refuse_misfit(level, misfit, false);
}

bool lead(int level) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    bool is_leading = standing->is_leading || begin_term(is_first_root(), level);
    LWLockRelease(standing->lock);
    return is_leading;
}

void lead_afresh(void) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    if (!standing->is_leading) begin_term(true, ERROR);
    LWLockRelease(standing->lock);
}

bool is_root_refused(void) {
    return is_replicating() && standing->misfit != FITS && !is_first_root();
}

bool is_leading(void) {
    return standing->is_leading;
}

/* Neither write is synced, and a lost one only weakens a later check. */
void note_decision(void) {
    if (!standing->is_leading) return;
    WalPoint flushed = flushed_point();

    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    RootState root = standing->root;
    Note note = standing->note;
    if (flushed.lsn > root.reached.lsn) {
        root.reached = flushed;
        note.decided = flushed.lsn;
        if (!save_root_state(root, false) || !save_note(note, false)) refuse_file(LOG, STATE_FILE);
    }
    LWLockRelease(standing->lock);
}

void count_break(int step, bool is_new_epoch) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    RootState root = standing->root;
    root.breaks += step;
    if (is_new_epoch) root.epoch = new_id();
    if (!save_root_state(root, true)) refuse_file(ERROR, STATE_FILE);
    if (is_new_epoch) give_notice(0, ERROR);
    LWLockRelease(standing->lock);
}

/* With the setting off, nothing more is logged, and the standbys must know. */
bool stop_leading(int level) {
    RootState root;
    char *path = in_root(STATE_FILE);

    if (access(NOTE_FILE, F_OK) != 0 && access(path, F_OK) != 0) return true;
    if (load_root_state(&root) && (root.follows || root.misfit != FITS)) {
        REPORT(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
               errmsg("rescind: the root is a standby's, and may not agree with the tables"),
               errhint("Turn rescind_files.replicate on, and restart."));
        return false;
    }
    log_notice(0, 0, 0);
    if (unlink(path) != 0 && errno != ENOENT) return refuse_file(level, path);
    if (unlink(NOTE_FILE) != 0 && errno != ENOENT) return refuse_file(level, NOTE_FILE);
    return sync_directory(in_root(".rescind"), level) && sync_directory(DataDir, level);
}

/* Whether the root fits the data directory, as far as can be told before replay.
 * The postmaster runs this alone, so it takes no lock, and it never raises: a root that is refused
 * is left as it was, and the server goes on with its tables. */
#include "standby/admission.h"

#include <sys/stat.h>
#include <unistd.h>

#include "access/xlog.h"
#include "common/controldata_utils.h"
#include "storage/fd.h"
#include "storage/ipc.h"

#include "base/binding.h"
#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"
#include "wal/misfits.h"
#include "wal/records.h"
#include "wal/spares.h"
#include "wal/spool.h"
#include "wal/standing.h"

/* How the server is about to start. */
typedef struct {
    WalPoint redo;
    /* From a base backup, or after pg_rewind. */
    bool is_restored;
    /* As a standby, or towards a recovery target. */
    bool is_signalled;
    bool was_shut_down;
} Start;

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

static void read_backup_label(Start *start) {
    FILE *label = fopen(BACKUP_LABEL_FILE, "r");
    uint32 high, low, timeline;

    if (!label) return;
    start->is_restored = true;
    if (fscanf(label, "START WAL LOCATION: %X/%X (file %8X", &high, &low, &timeline) == 3)
        start->redo = (WalPoint){(uint64)high << 32 | low, timeline};
    fclose(label);
}

static Start read_start(void) {
    bool is_whole;
    ControlFileData *control = get_controlfile(DataDir, &is_whole);
    Start start = {
        .redo = {control->checkPointCopy.redo, control->checkPointCopy.ThisTimeLineID},
        .is_signalled = exists(STANDBY_SIGNAL_FILE) || exists(RECOVERY_SIGNAL_FILE),
        .was_shut_down = control->state == DB_SHUTDOWNED,
    };

    read_backup_label(&start);
    standing->wal_end = start.was_shut_down ? control->checkPoint : 0;
    standing->queued = standing->redo = start.redo.lsn;
    pfree(control);
    return start;
}

static bool make_store_directory(void) {
    if (mkdir(in_root(".rescind"), S_IRWXU) != 0 && errno != EEXIST) return false;
    return sync_directory(real_root, LOG);
}

/* For a root that holds just what the primary's did at a notice. */
bool follow_from_rest(uint64 epoch, WalPoint notice) {
    RootState root = {.system = GetSystemIdentifier(),
                      .epoch = epoch,
                      .reached = notice,
                      .applied = notice.lsn,
                      .received = notice.lsn,
                      .follows = true};

    return make_store_directory() && make_spares() && make_spool() && trim_spool(0) && sync_spool_names() &&
           bind_afresh() && save_root_state(root, true);
}

/* Whether no file changed from a notice until replay's start. */
static bool has_rested_since(const Start *start, uint64 epoch, WalPoint notice) {
    const Note *note = &standing->note;

    return (note->flags & NOTICE_RESTS) && note->epoch == epoch && note->notice.lsn == notice.lsn &&
           note->notice.timeline == notice.timeline &&
           (note->rest_end == 0 || note->rest_end >= start->redo.lsn);
}

static Misfit admit_at_rest(const Start *start, uint64 epoch, WalPoint notice) {
    if (notice.lsn <= start->redo.lsn) {
        if (!has_rested_since(start, epoch, notice)) return MISFIT_BEHIND;
        notice = start->redo;
        standing->is_verified = true;
    }
    return follow_from_rest(epoch, notice) ? FITS : MISFIT_UNUSABLE;
}

static Misfit admit_blank(const Start *start) {
    const Note *note = &standing->note;

    if (!(note->flags & NOTICE_IS_EMPTY) || !is_root_blank()) return MISFIT_UNSEEDED;
    Misfit misfit = admit_at_rest(start, note->epoch, note->notice);
    return misfit == MISFIT_BEHIND ? MISFIT_UNSEEDED : misfit;
}

static Misfit admit_follower(const Start *start, RootState root, bool is_copy) {
    /* It was promoted and then stopped, before any file could change. */
    bool is_complete =
        root.has_seen_recovery_end && !start->is_signalled && !start->is_restored && !is_copy;

    if (is_copy && !root.is_paused) return MISFIT_UNSTOPPED;
    if (root.received < start->redo.lsn && !is_complete) return MISFIT_BEHIND;
    if (root.reached.lsn == start->redo.lsn && root.reached.timeline != start->redo.timeline &&
        !is_complete)
        return MISFIT_OTHER_HISTORY;
    standing->is_verified = root.reached.lsn <= start->redo.lsn;
    root.has_seen_recovery_end = is_complete;
    root.is_paused = false;
    if (is_copy) root.identity = 0;
    /* What comes after is replayed again, if it is still this history's. */
    bool is_ready = make_spares() && make_spool() && trim_spool(start->redo.lsn) && sync_spool_names() &&
                    (!is_copy || bind_afresh()) && save_root_state(root, true);
    return is_ready ? FITS : MISFIT_UNUSABLE;
}

/* Whether this data directory led the root last, and both are as they were then. */
static bool is_own(const Start *start, const RootState *root, bool is_copy) {
    const Note *note = &standing->note;

    if (start->is_restored || (root->term != note->term && root->term != note->earlier_term))
        return false;
    /* Copies of a running server are of two moments, and its timeline goes on without them. */
    return !is_copy || (root->reached.lsn >= note->decided && !root->is_paused &&
                        (start->was_shut_down || !start->is_signalled));
}

static Misfit admit_leader(const Start *start, RootState root, bool is_copy) {
    if (!is_own(start, &root, is_copy))
        return root.is_paused ? admit_at_rest(start, root.epoch, root.reached) : MISFIT_UNPAUSED;
    if (start->redo.timeline > root.reached.timeline) return MISFIT_BEHIND;
    root.is_paused = false;
    if (is_copy) root.identity = 0;
    return (!is_copy || bind_afresh()) && save_root_state(root, true) ? FITS : MISFIT_UNUSABLE;
}

static Misfit judge(const Start *start) {
    RootState root;

    if (!locate_root(LOG)) return MISFIT_UNUSABLE;
    if (!load_root_state(&root)) {
        if (errno != ENOENT) return MISFIT_UNUSABLE;
        return is_bound_to_another() ? MISFIT_OTHER_SERVER : admit_blank(start);
    }
    bool is_copy = root.identity != state_file_identity();
    if (root.system != GetSystemIdentifier()) return MISFIT_OTHER_CLUSTER;
    if (!is_copy && is_bound_to_another()) return MISFIT_OTHER_SERVER;
    if (root.misfit != FITS) return root.misfit;
    /* Copying programs seldom sync. */
    if (is_copy && !sync_whole_root()) return MISFIT_UNUSABLE;
    return (root.follows ? admit_follower : admit_leader)(start, root, is_copy);
}

/* After a shutdown no other process is left. One that was killed may have saved a newer state than
 * shared memory holds. */
static void mark_stopped(int code, Datum unused) {
    RootState root;

    if (code != 0 || standing->misfit != FITS || !load_root_state(&root) || !root.follows) return;
    root.is_paused = true;
    if (!save_root_state(root, true)) refuse_file(LOG, STATE_FILE);
}

void admit_root(void) {
    Note *note = &standing->note;

    /* A backup may have read it in the middle of a write. It then vouches for no root. */
    if (!load_note(note) && errno != ENOENT) note->epoch = UINT64_MAX;
    if (!is_replicating()) {
        /* Nothing will now see the end of its rest. */
        note->flags = 0;
        if (note->epoch != 0 && !save_note(*note, true)) refuse_file(FATAL, NOTE_FILE);
        return;
    }
    Start start = read_start();
    standing->misfit = judge(&start);
    on_shmem_exit(mark_stopped, 0);
    if (standing->misfit == MISFIT_UNUSABLE) refuse_file(LOG, root_setting);
    if (standing->misfit != FITS && (start.is_signalled || !is_first_root()))
        refuse_misfit(WARNING, standing->misfit, start.is_signalled);
}

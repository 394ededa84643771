/* Which WAL this data directory descends from. A restored backup keeps its system identifier and
 * its timeline, so neither can say.
 *
 * A run is the server's life from one recovery to the next stop or crash, and has a random id. A
 * file in the data directory, which backups therefore carry, lists the runs.
 * 1. A run's position is never ahead of the WAL that it has flushed. So a directory, or any copy of
 *    it, descends from all that each listed run wrote up to its position.
 * 2. The position passes a transaction before the store prepares it.
 * 3. The position is synced only once after each checkpoint, and for PREPARE TRANSACTION. What a
 *    power cut takes from it, the next run restores from the WAL that recovery replayed.
 * 4. A position that is lost all the same gives doubt, and never a wrong decision.
 *
 * The root notes the run and position of its last commit. A data directory that does not descend from
 * those is older than the root, and its tables may disagree with the files. */
#include "wal/runs.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "common/controldata_utils.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/memutils.h"

#include "base/messages.h"
#include "base/root.h"

#define RUNS_FILE "rescind_files.runs"
#define RUNS_NAME "rescind_files runs"

typedef struct {
    uint64 id;
    XLogRecPtr position;
} Run;

typedef struct {
    LWLock *lock;
    /* Of the last checkpoint before recovery. */
    XLogRecPtr old_redo;
    /* The rest is set when the run begins. Until then its id is 0. */
    Run run;
    off_t offset;
    XLogRecPtr synced;
    bool has_unsynced_commit;
    FullTransactionId checkpoint_xid;
} Current;

static Current *current;
/* This process's copy of the runs before the current one, which no longer change. */
static Run *earlier;
static size_t earlier_count;
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

/* A damaged control file gives the values that vouch for nothing. */
static CheckPoint last_checkpoint(void) {
    bool is_whole;
    ControlFileData *control = get_controlfile(DataDir, &is_whole);
    CheckPoint checkpoint = is_whole ? control->checkPointCopy : (CheckPoint){.redo = UINT64_MAX};

    pfree(control);
    return checkpoint;
}

static void request(void) {
    if (next_request_hook) next_request_hook();
    RequestAddinShmemSpace(sizeof *current);
    RequestNamedLWLockTranche(RUNS_NAME, 1);
}

/* The postmaster runs this alone, before each recovery. */
static void start_up(void) {
    bool found;

    if (next_startup_hook) next_startup_hook();
    current = ShmemInitStruct(RUNS_NAME, sizeof *current, &found);
    *current = (Current){.lock = &GetNamedLWLockTranche(RUNS_NAME)->lock,
                         .old_redo = last_checkpoint().redo};
}

void install_runs(void) {
    next_request_hook = shmem_request_hook;
    shmem_request_hook = request;
    next_startup_hook = shmem_startup_hook;
    shmem_startup_hook = start_up;
}

static bool write_run(int file, Run run, off_t offset) {
    /* A short write sets no errno. */
    errno = ENOSPC;
    return pwrite(file, &run, sizeof run, offset) == sizeof run;
}

/* Any run since the last listed one, even without this extension, follows a checkpoint at or past
 * its position. If there was none, all that recovery replayed was the listed run's. */
static bool complete_last_run(int file, off_t offset) {
    XLogRecPtr replayed = GetXLogReplayRecPtr(NULL);
    Run last;

    errno = EIO;
    if (pread(file, &last, sizeof last, offset) != sizeof last) return false;
    if (current->old_redo >= last.position || replayed <= last.position) return true;
    return write_run(file, (Run){last.id, replayed}, offset);
}

static bool append_run(int file) {
    off_t size_bytes = lseek(file, 0, SEEK_END), end = size_bytes - size_bytes % sizeof(Run);
    Run run = {.position = GetFlushRecPtr(NULL)};

    if (size_bytes < 0 || (end > 0 && !complete_last_run(file, end - sizeof(Run)))) return false;
    while (run.id == 0)
        if (!pg_strong_random(&run.id, sizeof run.id)) return false;
    if (!write_run(file, run, end) || pg_fsync(file) != 0) return false;
    if (!sync_directory(DataDir, LOG)) return false;

    LWLockAcquire(ControlFileLock, LW_SHARED);
    current->checkpoint_xid = last_checkpoint().nextXid;
    LWLockRelease(ControlFileLock);
    current->offset = end;
    current->synced = run.position;
    current->run = run;
    return true;
}

static bool read_earlier_runs(int file) {
    if (!earlier) earlier = MemoryContextAlloc(TopMemoryContext, current->offset);
    earlier_count = current->offset / sizeof(Run);
    errno = EIO;
    return pread(file, earlier, current->offset, 0) == current->offset;
}

/* Every process calls this before the functions below. The first one lists the run. */
bool begin_run(int level) {
    static bool is_ready;

    if (is_ready) return true;
    int file = OpenTransientFile(RUNS_FILE, O_RDWR | O_CREAT);
    if (file < 0) return refuse_file(level, RUNS_FILE);
    LWLockAcquire(current->lock, LW_EXCLUSIVE);
    is_ready = (current->run.id != 0 || append_run(file)) && read_earlier_runs(file);
    int cause = errno;
    LWLockRelease(current->lock);
    CloseTransientFile(file);
    errno = cause;
    return is_ready || refuse_file(level, RUNS_FILE);
}

uint64 current_run(void) {
    return current->run.id;
}

static bool write_run_to(const char *path, Run run, off_t offset) {
    int file = BasicOpenFile(path, O_WRONLY | O_CREAT | O_CLOEXEC);

    return close_after(file, file >= 0 && write_run(file, run, offset));
}

static bool sync_file(const char *path) {
    int file = BasicOpenFile(path, O_WRONLY | O_CLOEXEC);

    return close_after(file, file >= 0 && pg_fdatasync(file) == 0);
}

/* The caller holds the lock. */
static bool move_position(XLogRecPtr flushed) {
    Run run = {current->run.id, Max(current->run.position, flushed)};

    if (!write_run_to(RUNS_FILE, run, current->offset)) return false;
    current->run.position = run.position;
    return true;
}

static void sync_position(XLogRecPtr position, int level) {
    if (!sync_file(RUNS_FILE)) {
        refuse_file(level, RUNS_FILE);
        return;
    }
    LWLockAcquire(current->lock, LW_EXCLUSIVE);
    current->synced = Max(current->synced, position);
    LWLockRelease(current->lock);
}

/* An error releases the lock. */
void extend_run(XLogRecPtr flushed, bool must_sync) {
    XLogRecPtr redo = GetRedoRecPtr();

    LWLockAcquire(current->lock, LW_EXCLUSIVE);
    if (!move_position(flushed)) refuse_file(ERROR, RUNS_FILE);
    XLogRecPtr position = current->run.position;
    must_sync = current->synced < flushed && (must_sync || current->synced <= redo);
    LWLockRelease(current->lock);
    if (must_sync) sync_position(position, ERROR);
}

void note_commit(void) {
    XLogRecPtr flushed = GetFlushRecPtr(NULL);
    char *note = in_root(LAST_COMMIT);

    LWLockAcquire(current->lock, LW_EXCLUSIVE);
    if (!move_position(flushed)) refuse_file(LOG, RUNS_FILE);
    else if (!write_run_to(note, current->run, 0)) refuse_file(LOG, note);
    current->has_unsynced_commit = true;
    LWLockRelease(current->lock);
    pfree(note);
}

/* In this order, so that a power cut seldom makes the root look ahead. */
void sync_last_commit(void) {
    LWLockAcquire(current->lock, LW_EXCLUSIVE);
    XLogRecPtr position = current->run.position;
    bool is_needed = current->has_unsynced_commit;
    current->has_unsynced_commit = false;
    LWLockRelease(current->lock);

    if (!is_needed) return;
    sync_position(position, LOG);
    if (!sync_file(in_root(LAST_COMMIT))) refuse_file(LOG, in_root(LAST_COMMIT));
}

/* A note that a power cut left empty says nothing. */
bool is_root_ahead(void) {
    char *note = in_root(LAST_COMMIT);
    int file = BasicOpenFile(note, O_RDONLY | O_CLOEXEC);
    Run last;

    pfree(note);
    LWLockAcquire(current->lock, LW_SHARED);
    bool is_noted = close_after(file, file >= 0 && read(file, &last, sizeof last) == sizeof last);
    LWLockRelease(current->lock);
    return is_noted && last.id != 0 && !descends_from(last.id, last.position);
}

bool descends_from(uint64 id, XLogRecPtr position) {
    if (id == current->run.id) return true;
    for (size_t at = earlier_count; at-- > 0;)
        if (earlier[at].id == id) return position <= earlier[at].position;
    return false;
}

/* Recovery ends in a checkpoint, so an xid that the last one does not cover is this run's own. */
bool may_predate_run(FullTransactionId xid) {
    return FullTransactionIdPrecedes(xid, current->checkpoint_xid);
}

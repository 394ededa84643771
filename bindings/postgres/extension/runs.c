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
 * 4. A position that is lost all the same gives doubt, and never a wrong decision. */
#include "extension.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "common/controldata_utils.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "utils/memutils.h"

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
    int file = OpenTransientFile(RUNS_FILE, O_RDWR | O_CREAT);

    if (file < 0) return refuse_file(level, RUNS_FILE);
    LWLockAcquire(current->lock, LW_EXCLUSIVE);
    bool is_ready = (current->run.id != 0 || append_run(file)) && read_earlier_runs(file);
    int cause = errno;
    LWLockRelease(current->lock);
    CloseTransientFile(file);
    errno = cause;
    return is_ready || refuse_file(level, RUNS_FILE);
}

uint64 current_run(void) {
    return current->run.id;
}

/* An error releases the lock and the file. */
void extend_run(XLogRecPtr flushed, bool must_sync) {
    XLogRecPtr redo = GetRedoRecPtr();
    int file = OpenTransientFile(RUNS_FILE, O_WRONLY);

    if (file < 0) refuse_file(ERROR, RUNS_FILE);
    LWLockAcquire(current->lock, LW_EXCLUSIVE);
    Run run = {current->run.id, Max(current->run.position, flushed)};
    if (!write_run(file, run, current->offset)) refuse_file(ERROR, RUNS_FILE);
    current->run.position = run.position;
    must_sync = current->synced < flushed && (must_sync || current->synced <= redo);
    LWLockRelease(current->lock);

    if (must_sync) {
        if (pg_fdatasync(file) != 0) refuse_file(ERROR, RUNS_FILE);
        LWLockAcquire(current->lock, LW_EXCLUSIVE);
        current->synced = Max(current->synced, run.position);
        LWLockRelease(current->lock);
    }
    CloseTransientFile(file);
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

/* How the root stands towards the WAL: one small file in the root, one in the data directory, and
 * their copies in shared memory. Each file is rewritten in place, within one sector, so a full disk
 * does not stop that and a power cut keeps one whole version. */
#include "wal/standing.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/hashfn.h"
#include "port/pg_crc32c.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/shmem.h"

#include "base/messages.h"
#include "base/root.h"
#include "wal/records.h"

#define STANDING_NAME "rescind_files standing"
#define FILE_VERSION 1

StaticAssertDecl(sizeof(RootState) == 80 && sizeof(Note) == 72, "the files have no padding");

Standing *standing;
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;
static void (*before_recovery)(void);

static void request(void) {
    if (next_request_hook) next_request_hook();
    RequestAddinShmemSpace(sizeof *standing);
    RequestNamedLWLockTranche(STANDING_NAME, 1);
}

/* The postmaster runs this alone, before each recovery. */
static void start_up(void) {
    bool found;

    if (next_startup_hook) next_startup_hook();
    standing = ShmemInitStruct(STANDING_NAME, sizeof *standing, &found);
    *standing = (Standing){.lock = &GetNamedLWLockTranche(STANDING_NAME)->lock};
    ConditionVariableInit(&standing->progress);
    before_recovery();
}

void install_standing(void (*before_each_recovery)(void)) {
    before_recovery = before_each_recovery;
    next_request_hook = shmem_request_hook;
    shmem_request_hook = request;
    next_startup_hook = shmem_startup_hook;
    shmem_startup_hook = start_up;
}

/* It allocates nothing, since a commit that has been decided comes here. */
static const char *state_path(void) {
    static char path[PATH_MAX + sizeof STATE_FILE];

    snprintf(path, sizeof path, "%s/" STATE_FILE, real_root);
    return path;
}

static uint32 checksum_of(const Stamp *stamp, size_t size_bytes) {
    pg_crc32c checksum;

    INIT_CRC32C(checksum);
    COMP_CRC32C(checksum, &stamp->version, size_bytes - sizeof stamp->checksum);
    FIN_CRC32C(checksum);
    return checksum;
}

static bool load(const char *path, Stamp *stamp, size_t size_bytes) {
    int file = BasicOpenFile(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = file < 0 ? -1 : read(file, stamp, size_bytes);
    int cause = errno;

    if (file >= 0) close(file);
    if (got == (ssize_t)size_bytes && stamp->version == FILE_VERSION &&
        stamp->checksum == checksum_of(stamp, size_bytes))
        return true;
    memset(stamp, 0, size_bytes);
    /* An empty file is one whose making was cut short. */
    errno = got < 0 ? cause : got == 0 ? ENOENT : EBADMSG;
    return false;
}

bool load_root_state(RootState *root) {
    return load(state_path(), &root->stamp, sizeof *root);
}

bool load_note(Note *note) {
    return load(NOTE_FILE, &note->stamp, sizeof *note);
}

static bool save(const char *path, Stamp *stamp, size_t size_bytes, bool must_sync) {
    int file = BasicOpenFile(path, O_WRONLY | O_CREAT | O_CLOEXEC);

    if (file < 0) return false;
    stamp->version = FILE_VERSION;
    stamp->checksum = checksum_of(stamp, size_bytes);
    /* A short write sets no errno. */
    errno = ENOSPC;
    return close_after(file, write(file, stamp, size_bytes) == (ssize_t)size_bytes &&
                                 (!must_sync || pg_fdatasync(file) == 0));
}

/* The file is made if it is missing. 0 if that fails. */
uint64 state_file_identity(void) {
    int file = BasicOpenFile(state_path(), O_RDONLY | O_CREAT | O_CLOEXEC);
    struct statx status = {0};

    if (file < 0) return 0;
    statx(file, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status);
    close(file);
    return hash_combine64(status.stx_ino,
                          status.stx_btime.tv_sec * UINT64CONST(1000000000) + status.stx_btime.tv_nsec);
}

bool save_root_state(RootState root, bool must_sync) {
    bool is_new = root.identity == 0;

    if (is_new) root.identity = state_file_identity();
    if (!save(state_path(), &root.stamp, sizeof root, must_sync)) return false;
    if (is_new && !sync_directory(in_root(".rescind"), LOG)) return false;
    standing->root = root;
    return true;
}

bool save_note(Note note, bool must_sync) {
    bool is_new = note.stamp.version == 0;

    if (!save(NOTE_FILE, &note.stamp, sizeof note, must_sync)) return false;
    if (is_new && !sync_directory(DataDir, LOG)) return false;
    standing->note = note;
    return true;
}

bool is_root_empty(void) {
    DIR *directory = opendir(real_root);
    struct dirent *entry;

    if (!directory) return false;
    do {
        errno = 0;
        entry = readdir(directory);
    } while (entry && is_no_users_name(entry->d_name));
    bool is_empty = !entry && errno == 0;
    closedir(directory);
    return is_empty;
}

bool is_resting(const Note *note) {
    return (note->flags & NOTICE_RESTS) && note->rest_end == 0;
}

bool is_following(void) {
    LWLockAcquire(standing->lock, LW_SHARED);
    bool follows = standing->misfit == FITS && standing->root.follows;
    LWLockRelease(standing->lock);
    return follows;
}

void wake_follower(void) {
    Latch *follower = *(Latch *volatile *)&standing->follower;

    if (follower) SetLatch(follower);
}

/* The empty text ends a trouble. Each is logged once, however long it lasts. */
void set_trouble(Trouble *trouble, const char *text) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    bool is_news = strncmp(trouble->text, text, sizeof trouble->text - 1) != 0;
    strlcpy(trouble->text, text, sizeof trouble->text);
    LWLockRelease(standing->lock);
    if (!is_news) return;
    if (*text)
        REPORT(WARNING, errmsg("rescind: the replay of files is waiting: %s", text),
               errhint(WAITING_REMEDY));
    else
        REPORT(LOG, errmsg("rescind: the replay of files no longer waits"));
    ConditionVariableBroadcast(&standing->progress);
}

/* With a store, it may have undo pending. */
bool is_root_blank(void) {
    return is_root_empty() && access(in_root(".rescind/log"), F_OK) != 0;
}

/* Replication has yet to begin in this cluster, so a primary takes its root as it finds it. */
bool is_first_root(void) {
    return standing->misfit == MISFIT_UNSEEDED && standing->note.epoch == 0;
}

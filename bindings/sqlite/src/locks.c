#include "locks.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

/* From the pending byte. */
enum { PENDING, RESERVED, SHARED, WRITERS_GATE, DRAINS_GATES, GATES = 16 };

static bool set(int fd, short type, off_t start, off_t length) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

/* Whether no one else has a write lock there. Otherwise errno is as from `set`. */
static bool is_free(int fd, off_t start, off_t length) {
    struct flock range = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
    if (fcntl(fd, F_OFD_GETLK, &range) != 0) return false;
    errno = EAGAIN;
    return range.l_type == F_UNLCK;
}

static bool set_byte(database *db, short type, int which) {
    return set(db->fd, type, db->pending_byte + which, 1);
}

static int lock_failure(database *db) {
    if (errno == EAGAIN || errno == EACCES) return SQLITE_BUSY;
    return refuse(SQLITE_IOERR_LOCK, "locking %s: %m", db->path);
}

/* A stock reader does not look for the sign while someone has the reserved lock. */
static bool reserve(database *db) {
    if (db->guard != GUARD_UP) return set_byte(db, F_WRLCK, RESERVED);
    if (!set_byte(db, F_WRLCK, WRITERS_GATE)) return false;
    return set_byte(db, F_WRLCK, RESERVED) || (set_byte(db, F_UNLCK, WRITERS_GATE), false);
}

int raise_lock(database *db, int lock) {
    if (db->lock >= lock) return SQLITE_OK;
    if (lock == SQLITE_LOCK_EXCLUSIVE && db->lock < SQLITE_LOCK_PENDING) {
        if (!set_byte(db, F_WRLCK, PENDING)) return lock_failure(db);
        db->lock = SQLITE_LOCK_PENDING;
    }
    bool has_it = lock == SQLITE_LOCK_EXCLUSIVE  ? set_byte(db, F_WRLCK, SHARED)
                  : lock == SQLITE_LOCK_RESERVED ? reserve(db)
                                                 : is_free(db->fd, db->pending_byte + PENDING, 1) &&
                                                       set_byte(db, F_RDLCK, SHARED);
    if (!has_it) return lock_failure(db);
    db->lock = lock;
    return SQLITE_OK;
}

int lower_lock(database *db, int lock) {
    if (db->lock <= lock) return SQLITE_OK;
    bool is_done = lock == SQLITE_LOCK_NONE
                       ? set(db->fd, F_UNLCK, db->pending_byte, DRAINS_GATES)
                       : set_byte(db, F_RDLCK, SHARED) && set(db->fd, F_UNLCK, db->pending_byte, SHARED) &&
                             (db->guard == GUARD_DOWN || set_byte(db, F_UNLCK, WRITERS_GATE));
    db->lock = lock;
    return is_done ? SQLITE_OK : lock_failure(db);
}

int check_reserved(database *db, int *is_reserved) {
    *is_reserved = db->lock > SQLITE_LOCK_SHARED || !is_free(db->fd, db->pending_byte + RESERVED, 1);
    return !*is_reserved || db->lock > SQLITE_LOCK_SHARED || errno == EAGAIN ? SQLITE_OK : lock_failure(db);
}

int insist_on_lock(database *db) {
    int code = raise_lock(db, SQLITE_LOCK_EXCLUSIVE);
    for (int waited_ms = 0; code == SQLITE_BUSY && waited_ms < TIMEOUT_MS; waited_ms++) {
        usleep(1000);
        code = raise_lock(db, SQLITE_LOCK_EXCLUSIVE);
    }
    /* Others who take no locks then know that the journal is not hot. */
    if (code == SQLITE_OK) set_byte(db, F_WRLCK, RESERVED);
    if (code == SQLITE_BUSY) return refuse(SQLITE_IOERR, "another connection is using %s", db->path);
    /* A file system with no locks is what `nolock=1` is for. */
    if (code != SQLITE_OK && db->skips_locks) return take_cause(), SQLITE_OK;
    return code;
}

bool shut_gate(int fd, off_t pending_byte) {
    for (int gate = 0; gate < GATES; gate++)
        if (set(fd, F_WRLCK, pending_byte + DRAINS_GATES + gate, 1)) return true;
    return false;
}

void open_gate(int fd, off_t pending_byte) { set(fd, F_UNLCK, pending_byte + DRAINS_GATES, GATES); }

bool has_other_gate(int fd, off_t pending_byte) { return !is_free(fd, pending_byte + DRAINS_GATES, GATES); }

bool take_flock(int fd, bool waits) {
    for (int waited_ms = 0; flock(fd, LOCK_EX | LOCK_NB) != 0; waited_ms++) {
        if (errno != EWOULDBLOCK || !waits || waited_ms == TIMEOUT_MS) return false;
        usleep(1000);
    }
    return true;
}

/* A forked child may have a copy of the descriptor. */
void drop_flock(int fd) {
    flock(fd, LOCK_UN);
    close(fd);
}

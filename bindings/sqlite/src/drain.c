#include "drain.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "header.h"
#include "locks.h"
#include "registry.h"
#include "sign.h"

enum { POLL_MS = 5, STALLED_MS = 1000 };
/* How long a close waits with no progress: if another connection will finish the drain when its
 * process runs again, and otherwise. */
enum { SHARED_PATIENCE_MS = 1000, PATIENCE_MS = 10000 };

typedef struct drain {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    /* Null once the connection has closed. The thread then frees this. */
    database *db;
    shared_file *shared;
    bool is_running, is_asked_again, is_hurried, has_gate;
} drain;

bool new_drain(database *db) {
    if (!(db->drain = calloc(1, sizeof(drain)))) return false;
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&db->drain->changed, &clock);
    pthread_mutex_init(&db->drain->mutex, NULL);
    db->drain->db = db;
    return true;
}

static void pause_briefly(drain *self) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_nsec += POLL_MS * 1000000;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(&self->changed, &self->mutex, &until);
}

/* Progress is judged by the file's time, since a stopped process may hold any lock of the store. */
typedef struct {
    struct timespec modified;
    int still_ms;
} progress;

static int still_ms(progress *seen, int fd) {
    struct stat status = {0};
    fstat(fd, &status);
    bool is_same = memcmp(&status.st_mtim, &seen->modified, sizeof seen->modified) == 0;
    *seen = (progress){status.st_mtim, is_same ? seen->still_ms + POLL_MS : 0};
    return seen->still_ms;
}

static void keep_gate(drain *self) {
    self->has_gate = self->has_gate || shut_gate(self->db->fd, self->db->pending_byte);
}

/* It lets go of the mutex meanwhile. */
static bool settle(drain *self) {
    int durability = self->db->durability;
    pthread_mutex_unlock(&self->mutex);
    int code = settle_file(self->shared, durability);
    pthread_mutex_lock(&self->mutex);
    return code == SQLITE_OK;
}

/* Settling takes the work over, which is needless while the worker is at it and no one waits. */
static void see_through(drain *self) {
    for (progress seen = {0}; self->db; pause_briefly(self)) {
        database *db = self->db;
        keep_gate(self);
        if (!self->is_hurried && is_guarded(db->fd) && still_ms(&seen, db->fd) < STALLED_MS) continue;
        seen.still_ms = 0;
        /* A writer that holds the sign has a gate too, and sees to both when it ends. */
        if (is_sign_held(db->journal_path) || !settle(self) || !self->db) return;
        take_down_sign(db->journal_path, db->directory, db->fd, db->syncs);
        return;
    }
}

static void *run(void *argument) {
    drain *self = argument;
    pthread_mutex_lock(&self->mutex);
    while (self->db && self->is_asked_again) {
        self->is_asked_again = false;
        see_through(self);
        if (self->is_asked_again) continue;
        if (self->db) open_gate(self->db->fd, self->db->pending_byte);
        self->has_gate = false;
        /* A close waits for the store's too. */
        shared_file *shared = self->shared;
        self->shared = NULL;
        pthread_mutex_unlock(&self->mutex);
        unshare_file(shared);
        pthread_mutex_lock(&self->mutex);
    }
    shared_file *left = self->shared;
    bool is_abandoned = !self->db;
    self->shared = NULL;
    self->is_running = false;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    if (left) unshare_file(left);
    if (is_abandoned) free(self);
    return NULL;
}

/* The program's signals are for its own threads. */
static bool start_thread(drain *self) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = pthread_create(&thread, NULL, run, self) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started) pthread_detach(thread);
    return has_started;
}

/* If it cannot start, the sign stays, and the next transaction or the close tries again. */
void watch_drain(database *db) {
    drain *self = db->drain;
    if (!self) return;
    pthread_mutex_lock(&self->mutex);
    if (self->shared || share_file(db->path, &self->shared) == SQLITE_OK) {
        self->is_asked_again = true;
        self->is_running = self->is_running || start_thread(self);
        if (self->is_running) keep_gate(self);
    }
    pthread_mutex_unlock(&self->mutex);
}

static bool take_over(database *other, void *closing) {
    database *db = closing;
    if (other->device != db->device || other->inode != db->inode || other->refusal ||
        strcmp(other->path, db->path) != 0)
        return false;
    watch_drain(other);
    return true;
}

void finish_drain(database *db) {
    drain *self = db->drain;
    bool is_pending = !db->refusal && (has_sign(db->journal_path) || is_guarded(db->fd)) &&
                      has_store(db->directory) && !is_sign_held(db->journal_path);
    bool waits = !(is_pending && any_database(take_over, db));
    if (is_pending && waits) watch_drain(db);

    pthread_mutex_lock(&self->mutex);
    self->is_hurried = true;
    pthread_cond_broadcast(&self->changed);
    for (progress seen = {0}; waits && self->is_running; pause_briefly(self))
        if (still_ms(&seen, db->fd) >
            (has_other_gate(db->fd, db->pending_byte) ? SHARED_PATIENCE_MS : PATIENCE_MS))
            break;
    if (self->has_gate) open_gate(db->fd, db->pending_byte);
    self->db = NULL;
    bool is_running = self->is_running;
    pthread_mutex_unlock(&self->mutex);
    if (is_running) return;
    if (self->shared) unshare_file(self->shared);
    free(self);
}

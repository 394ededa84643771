#include "roots.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>

/* Whatever SQLite's page size, which VACUUM and a backup can change within a transaction. */
enum { PAGE_BYTES = 4096 };

typedef struct root root;

struct shared_file {
    LIST_ENTRY(shared_file) link;
    root *root;
    int users;
    rescind_pages *pages;
    char name[];
};

struct root {
    LIST_ENTRY(root) link;
    int users;
    dev_t device;
    ino_t inode;
    atomic_bool is_retired;
    /* That of `.rescind`, once the store is open. */
    _Atomic ino_t home;
    /* Guards the fields below and the files' own, and is held while the store opens. */
    pthread_mutex_t mutex;
    LIST_HEAD(, shared_file) files;
    rescind_store *store;
    int durability;
    char path[];
};

static pthread_mutex_t roots_mutex = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, root) roots;

void forget_roots(void) {
    pthread_mutex_init(&roots_mutex, NULL);
    LIST_INIT(&roots);
}

static ino_t home_in(const char *directory) {
    char path[PATH_MAX];
    struct stat status;
    snprintf(path, sizeof path, "%s/.rescind", directory);
    return stat(path, &status) == 0 ? status.st_ino : errno == ENOENT ? 0 : (ino_t)-1;
}

bool has_store(const char *directory) { return home_in(directory) != 0; }

static bool has_retired(root *root) {
    if (root->home && root->home != home_in(root->path)) root->is_retired = true;
    return root->is_retired;
}

bool is_retired(shared_file *file) { return has_retired(file->root); }

static void note_status(shared_file *file, rescind_status status) {
    if (status == RESCIND_ERR_REOPEN_NEEDED || status == RESCIND_ERR_OUTCOME_UNKNOWN ||
        (status == RESCIND_ERR_IO && rescind_last_error()->system_error == EIO))
        file->root->is_retired = true;
}

int file_result(shared_file *file, rescind_status status) {
    note_status(file, status);
    return store_result(status);
}

void erase_log(shared_file *file) {
    rescind_status status = rescind_store_erase(file->root->store);
    note_status(file, status);
    if (status != RESCIND_OK) sqlite3_log(SQLITE_IOERR, "rescind: erasing the log: %s", rescind_last_error()->message);
}

static root *share_root(const char *path, const struct stat *status) {
    root *found;
    pthread_mutex_lock(&roots_mutex);
    LIST_FOREACH(found, &roots, link)
        if (found->device == status->st_dev && found->inode == status->st_ino &&
            strcmp(found->path, path) == 0 && !has_retired(found))
            break;
    if (!found && (found = calloc(1, sizeof *found + strlen(path) + 1))) {
        found->device = status->st_dev;
        found->inode = status->st_ino;
        strcpy(found->path, path);
        pthread_mutex_init(&found->mutex, NULL);
        LIST_INSERT_HEAD(&roots, found, link);
    }
    if (found) found->users++;
    pthread_mutex_unlock(&roots_mutex);
    return found;
}

static void unshare_root(root *root) {
    pthread_mutex_lock(&roots_mutex);
    bool is_last = --root->users == 0;
    if (is_last) LIST_REMOVE(root, link);
    pthread_mutex_unlock(&roots_mutex);
    if (!is_last) return;
    if (root->store) rescind_store_close(root->store);
    pthread_mutex_destroy(&root->mutex);
    free(root);
}

char *directory_of(const char *path) {
    size_t length = strrchr(path, '/') - path;
    return strndup(path, length > 0 ? length : 1);
}

int share_file(const char *path, shared_file **file) {
    const char *name = strrchr(path, '/') + 1;
    char *directory = directory_of(path);
    struct stat status;
    if (!directory || stat(directory, &status) != 0) return free(directory), system_failure("finding", path);
    root *root = share_root(directory, &status);
    free(directory);
    if (!root) return SQLITE_IOERR_NOMEM;

    shared_file *found;
    pthread_mutex_lock(&root->mutex);
    LIST_FOREACH(found, &root->files, link)
        if (strcmp(found->name, name) == 0) break;
    if (!found && (found = calloc(1, sizeof *found + strlen(name) + 1))) {
        found->root = root;
        strcpy(found->name, name);
        LIST_INSERT_HEAD(&root->files, found, link);
    }
    if (found) found->users++;
    pthread_mutex_unlock(&root->mutex);
    if (!found) unshare_root(root);
    *file = found;
    return found ? SQLITE_OK : SQLITE_IOERR_NOMEM;
}

shared_file *share_again(shared_file *file) {
    pthread_mutex_lock(&roots_mutex);
    file->root->users++;
    pthread_mutex_unlock(&roots_mutex);
    pthread_mutex_lock(&file->root->mutex);
    file->users++;
    pthread_mutex_unlock(&file->root->mutex);
    return file;
}

void unshare_file(shared_file *file) {
    root *root = file->root;
    pthread_mutex_lock(&root->mutex);
    if (--file->users == 0) {
        LIST_REMOVE(file, link);
        if (file->pages) rescind_pages_close(file->pages);
        free(file);
    }
    pthread_mutex_unlock(&root->mutex);
    unshare_root(root);
}

static rescind_status open_with(root *root, uint32_t flags, rescind_store **store) {
    rescind_store_options options = {sizeof options, (uint32_t)root->durability, flags};
    return rescind_store_open(root->path, &options, store);
}

static bool has_nothing_to_undo(root *root) {
    rescind_store *store;
    size_t count = 1;
    if (open_with(root, RESCIND_OPEN_INSPECT, &store) != RESCIND_OK) return false;
    rescind_store_unfinished(store, NULL, 0, &count);
    rescind_store_close(store);
    return count == 0;
}

static int refuse_half_changed(const shared_file *file, const char *lack) {
    return refuse(SQLITE_CANTOPEN,
                  "%s/%s is half changed, and %s: it is a copy of a database that was in use, or was "
                  "parted from its .rescind before `rescind recover` had run. If that cannot be put "
                  "back, salvage=1 opens it read-only as it is, which may hold half a transaction",
                  file->root->path, file->name, lack);
}

/* As SQLite gives root's journal to the database's owner, who can then recover if root is killed. If
 * that user cannot make the directory, the store is root's, and goes when root has closed it. */
static void make_home_for_owner(const shared_file *file) {
    char path[PATH_MAX];
    struct stat status;
    snprintf(path, sizeof path, "%s/%s", file->root->path, file->name);
    if (geteuid() != 0 || stat(path, &status) != 0 || status.st_uid == 0) return;
    snprintf(path, sizeof path, "%s/.rescind", file->root->path);
    int group = setfsgid(status.st_gid), user = setfsuid(status.st_uid);
    mkdir(path, 0700);
    setfsuid(user);
    setfsgid(group);
}

static int open_unopened(shared_file *file, int durability, bool may_create) {
    root *root = file->root;
    if (!may_create && !has_store(root->path)) return refuse_half_changed(file, "no .rescind is beside it");
    if (may_create) make_home_for_owner(file);
    root->durability = durability == ANY_DURABILITY ? DEFAULT_DURABILITY : durability;
    rescind_status status = open_with(root, 0, &root->store);
    if (status == RESCIND_ERR_STATE && durability == ANY_DURABILITY) {
        root->durability = RESCIND_DURABILITY_POWER + RESCIND_DURABILITY_PROCESS - root->durability;
        status = open_with(root, 0, &root->store);
    }
    /* After a restart at `process` durability, only undo is in doubt. */
    if (status == RESCIND_ERR_UNVOUCHED)
        status = open_with(root, has_nothing_to_undo(root) ? RESCIND_OPEN_ACCEPT_UNVOUCHED : 0,
                           &root->store);
    int number = status == RESCIND_ERR_IO ? rescind_last_error()->system_error : 0;
    if (number == EACCES || number == EPERM || number == EROFS)
        return refuse(SQLITE_READONLY,
                      "only the owner of %s/.rescind can recover a database there, or make a large change: %s",
                      root->path, rescind_last_error()->message);
    if (status == RESCIND_OK) root->home = home_in(root->path);
    return store_result(status);
}

int open_store(shared_file *file, int durability, bool may_create, rescind_store **store) {
    root *root = file->root;
    pthread_mutex_lock(&root->mutex);
    int code = root->store ? SQLITE_OK : open_unopened(file, durability, may_create);
    if (code == SQLITE_OK && durability != ANY_DURABILITY && durability != root->durability)
        code = refuse(SQLITE_IOERR, "the databases in %s are in use at the other durability",
                      root->path);
    *store = root->store;
    pthread_mutex_unlock(&root->mutex);
    return code;
}

int open_pages(shared_file *file, rescind_pages **pages) {
    static const rescind_guard guard = {GUARD_OFFSET, SPARE_OFFSET};
    rescind_status status = RESCIND_OK;
    pthread_mutex_lock(&file->root->mutex);
    if (!file->pages) status = rescind_store_pages(file->root->store, file->name, PAGE_BYTES, &guard, &file->pages);
    *pages = file->pages;
    pthread_mutex_unlock(&file->root->mutex);
    return status == RESCIND_ERR_UNRESTORED ? refuse_half_changed(file, "the .rescind beside it cannot undo that")
                                            : file_result(file, status);
}

int settle_file(shared_file *file, int durability) {
    rescind_store *store;
    int code = open_store(file, durability, false, &store);
    if (code != SQLITE_OK) code = open_store(file, ANY_DURABILITY, false, &store);
    if (code == SQLITE_OK) code = file_result(file, rescind_store_settle(store, file->name));
    if (code == SQLITE_OK) erase_log(file);
    return code;
}

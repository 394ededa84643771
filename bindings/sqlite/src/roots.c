#include "roots.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef DEFAULT_DURABILITY
#define DEFAULT_DURABILITY RESCIND_DURABILITY_POWER
#endif
/* Whatever SQLite's page size, which VACUUM and a backup can change within a transaction. */
enum { PAGE_BYTES = 4096 };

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

static root *share_root(const char *path, const struct stat *status) {
    root *found;
    pthread_mutex_lock(&roots_mutex);
    LIST_FOREACH(found, &roots, link)
        if (found->device == status->st_dev && found->inode == status->st_ino &&
            strcmp(found->path, path) == 0)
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
    if (root->store) store_result(rescind_store_close(root->store));
    pthread_mutex_destroy(&root->mutex);
    free(root);
}

int share_file(const char *path, shared_file **file) {
    const char *name = strrchr(path, '/') + 1;
    char directory[PATH_MAX];
    snprintf(directory, sizeof directory, "%.*s", name - path > 1 ? (int)(name - path - 1) : 1, path);
    struct stat status;
    if (stat(directory, &status) != 0) return refuse(SQLITE_CANTOPEN, "%s: %m", directory);
    root *root = share_root(directory, &status);
    if (!root) return SQLITE_NOMEM;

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
    return found ? SQLITE_OK : SQLITE_NOMEM;
}

void unshare_file(shared_file *file, bool settles) {
    root *root = file->root;
    pthread_mutex_lock(&root->mutex);
    while (settles && file->users == 1) {
        /* The directory's other databases need not wait for this. */
        pthread_mutex_unlock(&root->mutex);
        rescind_store *store;
        if (open_store(root, ANY_DURABILITY, false, &store) == SQLITE_OK)
            store_result(rescind_store_settle(store, file->name));
        settles = false;
        pthread_mutex_lock(&root->mutex);
    }
    if (--file->users == 0) {
        LIST_REMOVE(file, link);
        if (file->pages) rescind_pages_close(file->pages);
        free(file);
    }
    pthread_mutex_unlock(&root->mutex);
    unshare_root(root);
}

root *root_of(const shared_file *file) { return file->root; }

const char *root_path(const root *root) { return root->path; }

bool has_store(const root *root) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/.rescind", root->path);
    return access(path, F_OK) == 0 || errno != ENOENT;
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

static int open_unopened(root *root, int durability, bool may_create) {
    if (!may_create && !has_store(root))
        return refuse(SQLITE_CANTOPEN,
                      "a database in %s is half changed, and no .rescind is beside it: it is a copy "
                      "of one that was in use, or was moved before `rescind recover` had run",
                      root->path);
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
                      "only the owner of %s/.rescind can change or recover a database there: %s",
                      root->path, rescind_last_error()->message);
    return store_result(status);
}

int open_store(root *root, int durability, bool may_create, rescind_store **store) {
    pthread_mutex_lock(&root->mutex);
    int code = root->store ? SQLITE_OK : open_unopened(root, durability, may_create);
    if (code == SQLITE_OK && durability != ANY_DURABILITY && durability != root->durability)
        code = refuse(SQLITE_IOERR, "the databases in %s are in use at the other durability",
                      root->path);
    *store = root->store;
    pthread_mutex_unlock(&root->mutex);
    return code;
}

int open_pages(shared_file *file, int durability, bool may_create, rescind_pages **pages) {
    static const rescind_guard guard = {GUARD_OFFSET, SPARE_OFFSET};
    rescind_store *store;
    int code = open_store(file->root, durability, may_create, &store);
    if (code != SQLITE_OK) return code;
    pthread_mutex_lock(&file->root->mutex);
    if (!file->pages)
        code = store_result(rescind_store_pages(store, file->name, PAGE_BYTES, &guard, &file->pages));
    *pages = file->pages;
    pthread_mutex_unlock(&file->root->mutex);
    return code;
}

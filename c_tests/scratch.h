/* Temporary roots and plain file calls, for the C tests, the demo and the benchmarks. */
#ifndef RESCIND_SCRATCH_H
#define RESCIND_SCRATCH_H

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

/* As CHECK_OK, with the store's own account of the failure. */
#define CHECK_STORE(call)                                                                          \
    do {                                                                                           \
        if ((call) != RESCIND_OK) {                                                                \
            fprintf(stderr, "%s:%d: %s: %s\n", __FILE__, __LINE__, #call,                          \
                    rescind_last_error()->message);                                                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

static inline int remove_entry(const char *path, const struct stat *s, int type, struct FTW *at) {
    (void)s, (void)type, (void)at;
    return remove(path);
}

static inline void remove_tree(const char *path) {
    CHECK(nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0);
}

/* Makes a new directory under TMPDIR the working directory. `leave_scratch` removes it. */
static inline char *enter_scratch(void) {
    const char *parent = getenv("TMPDIR");
    char *path = NULL;
    CHECK(asprintf(&path, "%s/rescind-XXXXXX", parent ? parent : "/tmp") > 0);
    CHECK(mkdtemp(path) && chdir(path) == 0);
    return path;
}

static inline void leave_scratch(char *path) {
    CHECK(chdir("/") == 0);
    remove_tree(path);
    free(path);
}

static inline void put_file(const char *path, const void *data, size_t size_bytes) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    CHECK(fd >= 0 && write(fd, data, size_bytes) == (ssize_t)size_bytes && close(fd) == 0);
}

static inline bool file_holds(const char *path, const char *text) {
    char found[256];
    int fd = open(path, O_RDONLY);
    if (fd < 0) return false;
    ssize_t size = read(fd, found, sizeof found);
    close(fd);
    return size == (ssize_t)strlen(text) && memcmp(found, text, (size_t)size) == 0;
}

static inline unsigned mode_of(const char *path) {
    struct stat found;
    CHECK(stat(path, &found) == 0);
    return found.st_mode & 07777;
}

/* The store of the working directory. */
static inline rescind_store *open_store(uint32_t durability, uint32_t flags) {
    rescind_store_options options = {sizeof options, durability, flags};
    rescind_store *store;
    CHECK_STORE(rescind_store_open(".", &options, &store));
    return store;
}

static inline rescind_counters counters_of(const rescind_store *store) {
    rescind_counters counters = {.size_bytes = sizeof counters};
    CHECK_STORE(rescind_store_counters(store, &counters));
    return counters;
}

/* Waits for a child that was to end by `raise(SIGKILL)`. */
static inline void await_kill(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

#endif

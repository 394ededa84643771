#include "files_disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reading.h"

static bool is_part(const char *part, size_t size_bytes, const char *name) {
    return size_bytes == strlen(name) && memcmp(part, name, size_bytes) == 0;
}

const char *path_fault(const char *path, size_t size_bytes) {
    if (strlen(path) != size_bytes) return "has a zero byte";
    if (*path == '/') return "must be relative";
    for (const char *part = path; part <= path + size_bytes;) {
        size_t length = strcspn(part, "/");
        if (length == 0) return "has an empty part";
        if (length > NAME_MAX) return "has a part of more than 255 bytes";
        if (is_part(part, length, ".") || is_part(part, length, "..")) return "has a . or .. in it";
        if (is_part(part, length, ".rescind")) return "leads into a store";
        part += length + 1;
    }
    return NULL;
}

char *subdirectory(const char *root, const char *given) {
    size_t root_bytes = strlen(root);
    if (strncmp(given, root, root_bytes) == 0 && given[root_bytes] == '/') given += root_bytes + 1;
    while (strncmp(given, "./", 2) == 0) given += 2;
    size_t length = strlen(given);
    while (length > 0 && given[length - 1] == '/') length--;
    char *path = strndup(given, length);
    if (path && !path_fault(path, length)) return path;
    free(path);
    return NULL;
}

int path_from_root(const database *db, const char *path, char *whole) {
    if (snprintf(whole, PATH_MAX, "%s%s%s", db->files_directory, *path ? "/" : "", path) < PATH_MAX)
        return SQLITE_OK;
    return refuse(SQLITE_TOOBIG, "a path has more than %d bytes", PATH_MAX - 1);
}

int settle_path(database *db, const char *path) {
    char whole[PATH_MAX];
    int code = path_from_root(db, path, whole);
    if (code != SQLITE_OK || !has_store(db->directory)) return code;
    rescind_store *store;
    if ((code = reach_store(db, false, &store)) != SQLITE_OK) return code;
    rescind_status status = rescind_store_settle(store, whole);
    /* Those come of links, which lead to no row. */
    bool is_link = status == RESCIND_ERR_OUTSIDE_ROOT ||
                   (status == RESCIND_ERR_IO && rescind_last_error()->system_error == ELOOP);
    return is_link ? SQLITE_OK : file_result(db->shared, status);
}

/* Like open, one part at a time. */
static int open_beneath(const database *db, const char *whole, int flags) {
    char parts[PATH_MAX], *rest;
    snprintf(parts, sizeof parts, "%s", whole);
    int fd = open(db->directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    for (char *part = strtok_r(parts, "/", &rest), *next; part && fd >= 0; part = next) {
        next = strtok_r(NULL, "/", &rest);
        int parent = fd;
        fd = openat(parent, part, (next ? O_PATH | O_DIRECTORY : flags) | O_NOFOLLOW | O_CLOEXEC);
        int number = errno;
        close(parent);
        errno = number;
    }
    return fd;
}

static bool is_absent(void) { return errno == ENOENT || errno == ENOTDIR || errno == ELOOP; }

static int unreadable(const char *whole) { return refuse(SQLITE_ERROR, "%s: %m", whole); }

int look_at(const database *db, const char *whole, entry_kind *kind, sqlite3_int64 *size_bytes) {
    *kind = ENTRY_MISSING;
    int fd = open_beneath(db, whole, O_PATH);
    if (fd < 0) return is_absent() ? SQLITE_OK : unreadable(whole);
    struct stat status = {0};
    int code = fstat(fd, &status) == 0 ? SQLITE_OK : unreadable(whole);
    close(fd);
    *kind = S_ISREG(status.st_mode) ? ENTRY_FILE : S_ISDIR(status.st_mode) ? ENTRY_DIRECTORY : ENTRY_OTHER;
    if (size_bytes) *size_bytes = status.st_size;
    return code;
}

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001b3 + (hash >> 32); }

/* An inode's number can come back within one tick of the clock, but not its handle. */
uint64_t version_at(const database *db, const char *whole) {
    int fd = open_beneath(db, whole, O_PATH), mount;
    if (fd < 0) return 0;
    struct stat status = {0};
    union {
        struct file_handle handle;
        uint64_t words[1 + MAX_HANDLE_SZ / 8];
    } name = {.words = {0}};
    name.handle.handle_bytes = MAX_HANDLE_SZ;
    fstat(fd, &status);
    name_to_handle_at(fd, "", &name.handle, &mount, AT_EMPTY_PATH);
    close(fd);
    uint64_t hash = mix(mix(mix(status.st_ino, status.st_size), status.st_mtim.tv_sec), status.st_mtim.tv_nsec);
    for (size_t at = 0; at < sizeof name.words / 8; at++) hash = mix(hash, name.words[at]);
    return hash;
}

int check_writable(const database *db, const char *path) {
    char whole[PATH_MAX];
    int code = path_from_root(db, path, whole), fd = -1;
    for (char *slash; code == SQLITE_OK && fd < 0 && (slash = strrchr(whole, '/'));) {
        *slash = 0;
        fd = open_beneath(db, whole, O_PATH | O_DIRECTORY);
    }
    if (fd < 0) return code;
    if (faccessat(fd, ".", W_OK, AT_EACCESS) != 0) code = refuse(SQLITE_ERROR, "changing %s/%s: %m", db->directory, whole);
    close(fd);
    return code;
}

int read_file(const database *db, const char *path, int most_bytes, char **bytes, size_t *size_bytes) {
    char whole[PATH_MAX];
    int code = path_from_root(db, path, whole);
    if (code != SQLITE_OK) return code;
    int fd = open_beneath(db, whole, O_RDONLY | O_NONBLOCK);
    if (fd < 0) return unreadable(whole);
    struct stat status;
    *bytes = NULL;
    *size_bytes = 0;
    if (fstat(fd, &status) != 0)
        code = unreadable(whole);
    else if (status.st_size > most_bytes)
        code = refuse(SQLITE_TOOBIG, "%s has more than the %d bytes of a blob", whole, most_bytes);
    else if (!(*bytes = malloc(status.st_size + 1)))
        code = SQLITE_NOMEM;
    while (code == SQLITE_OK && *size_bytes < (size_t)status.st_size) {
        ssize_t count = read(fd, *bytes + *size_bytes, status.st_size - *size_bytes);
        if (count == 0) break;
        if (count > 0) *size_bytes += count;
        else if (errno != EINTR) code = unreadable(whole);
    }
    close(fd);
    if (code != SQLITE_OK) free(*bytes);
    return code;
}

int add_path(path_list *list, const char *path) {
    if (list->count == list->capacity) {
        char **paths = reallocarray(list->paths, 2 * list->count + 4, sizeof *paths);
        if (!paths) return SQLITE_NOMEM;
        list->paths = paths;
        list->capacity = 2 * list->count + 4;
    }
    if (!(list->paths[list->count] = strdup(path))) return SQLITE_NOMEM;
    list->count++;
    return SQLITE_OK;
}

void clear_paths(path_list *list) {
    while (list->count > 0) free(list->paths[--list->count]);
    free(list->paths);
    *list = (path_list){0};
}

static int list_directory(const database *db, const char *directory, path_list *files,
                          path_list *directories) {
    char whole[PATH_MAX], path[PATH_MAX + NAME_MAX + 2];
    int code = path_from_root(db, directory, whole);
    if (code != SQLITE_OK) return code;
    int fd = open_beneath(db, whole, O_RDONLY | O_DIRECTORY);
    if (fd < 0) return is_absent() ? SQLITE_OK : unreadable(whole);
    DIR *stream = fdopendir(fd);
    if (!stream) return close(fd), SQLITE_NOMEM;
    for (struct dirent *entry; code == SQLITE_OK && (errno = 0, entry = readdir(stream));) {
        struct stat status = {.st_mode = DTTOIF(entry->d_type)};
        if (entry->d_type == DT_UNKNOWN) fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW);
        bool is_directory = S_ISDIR(status.st_mode);
        if (path_fault(entry->d_name, strlen(entry->d_name)) || !(is_directory || S_ISREG(status.st_mode)))
            continue;
        snprintf(path, sizeof path, "%s%s%s", directory, entry->d_name, is_directory ? "/" : "");
        code = add_path(is_directory ? directories : files, path);
    }
    if (code == SQLITE_OK && errno) code = unreadable(whole);
    closedir(stream);
    return code;
}

int list_files(const database *db, const char *directory, path_list *list) {
    path_list directories = {0};
    int code = add_path(&directories, directory);
    for (size_t at = 0; code == SQLITE_OK && at < directories.count; at++)
        code = list_directory(db, directories.paths[at], list, &directories);
    clear_paths(&directories);
    return code;
}

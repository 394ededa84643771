#include "header.h"

#include <limits.h>
#include <string.h>

#include "disk.h"

enum { WAL_VERSION = 2, PAGES_OFFSET = 28 };

bool read_header(int fd, unsigned char *header, guard_state *guard) {
    static const char zeros[GUARD_BYTES];
    /* A read may catch another process's drain halfway through lifting the guard. */
    for (int tries = 0; tries < 100; tries++) {
        if (!read_at(fd, header, HEADER_BYTES, 0)) return false;
        *guard = memcmp(header + GUARD_OFFSET, "rscd", 4) == 0 ? GUARD_UP : GUARD_DOWN;
        if (*guard == GUARD_UP || memcmp(header + SPARE_OFFSET, zeros, GUARD_BYTES) == 0) break;
    }
    /* A power cut may leave an empty database's guard as zeros. */
    struct stat status;
    if (memcmp(header, zeros, GUARD_BYTES) == 0 && fstat(fd, &status) == 0 &&
        status.st_size == SPARE_OFFSET + GUARD_BYTES)
        *guard = GUARD_UP;
    return true;
}

bool is_guarded(int fd) {
    unsigned char header[HEADER_BYTES];
    guard_state guard;
    return !read_header(fd, header, &guard) || guard == GUARD_UP;
}

void salvage_header(unsigned char *header) {
    memcpy(header + GUARD_OFFSET, header + SPARE_OFFSET, GUARD_BYTES);
    memset(header + SPARE_OFFSET, 0, GUARD_BYTES);
    memset(header + PAGES_OFFSET, 0, 4);
}

bool is_wal(const unsigned char *header) {
    return memcmp(header, "SQLite format 3", 16) == 0 && header[VERSIONS_OFFSET + 1] == WAL_VERSION;
}

int refuse_wal(const char *path, int path_bytes) {
    char quoted[PATH_MAX], *end = quoted;
    for (int at = 0; at < path_bytes && end < quoted + sizeof quoted - 5; at++)
        end = path[at] == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, path + at, 1);
    *end = 0;
    return refuse(SQLITE_CANTOPEN,
                  "a database in WAL mode cannot use rescind. Close its connections, and convert it "
                  "with: sqlite3 '%s' 'PRAGMA journal_mode=DELETE'", quoted);
}

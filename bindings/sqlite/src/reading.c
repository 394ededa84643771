#include "reading.h"

#include <string.h>

#include "drain.h"
#include "header.h"
#include "sign.h"

/* The journal and the store go by its path, so that must still lead to the file that is locked. */
int check_unmoved(database *db) {
    int has_moved = 0;
    REAL(db, xFileControl, SQLITE_FCNTL_HAS_MOVED, &has_moved);
    if (!has_moved) return SQLITE_OK;
    return refuse(SQLITE_IOERR, "%s has been moved or replaced while it was open", db->path);
}

void leave_store(database *db) {
    if (db->shared) unshare_file(db->shared);
    db->shared = NULL;
    db->pages = NULL;
    if (db->guard == GUARD_UP) db->guard = GUARD_UNKNOWN;
}

int reach_store(database *db, bool may_create, rescind_store **store) {
    if (db->shared && db->route != TO_STORE && is_retired(db->shared)) leave_store(db);
    int code = db->shared ? SQLITE_OK : share_file(db->path, &db->shared);
    return code == SQLITE_OK ? open_store(db->shared, db->durability, may_create, store) : code;
}

int reach_pages(database *db, bool may_create) {
    rescind_store *store;
    int code = check_unmoved(db);
    if (code == SQLITE_OK) code = reach_store(db, may_create, &store);
    return code == SQLITE_OK ? open_pages(db->shared, &db->pages) : code;
}

static int look(database *db, unsigned char *header) {
    guard_state guard;
    if (!read_header(db->fd, header, &guard)) return system_failure("reading", db->path);
    int code = guard == GUARD_UP ? reach_pages(db, false) : SQLITE_OK;
    if (code != SQLITE_OK && !db->salvages) return code;
    if (code != SQLITE_OK) {
        take_cause();
        guard = GUARD_IGNORED;
    }
    if (guard == GUARD_UP) put_up_sign(db), watch_drain(db);
    if (is_wal(header) && !db->is_recovering) return refuse_wal(db->path, (int)strlen(db->path));
    db->guard = guard;
    return SQLITE_OK;
}

int find_guard(database *db) {
    unsigned char header[HEADER_BYTES];
    return look(db, header);
}

static int know_guard(database *db) {
    bool is_known = db->guard != GUARD_UNKNOWN && (db->lock != SQLITE_LOCK_NONE || db->skips_locks);
    return is_known || db->route == TO_STORE ? SQLITE_OK : find_guard(db);
}

static bool is_on_disk(const database *db) { return db->route != TO_STORE && db->guard != GUARD_UP; }

static int read_salvaged(database *db, char *into, int size_bytes, sqlite3_int64 offset) {
    unsigned char header[HEADER_BYTES];
    int code = REAL(db, xRead, into, size_bytes, offset);
    if (code != SQLITE_OK || offset >= HEADER_BYTES) return code;
    if ((code = REAL(db, xRead, header, HEADER_BYTES, 0)) != SQLITE_OK) return code;
    salvage_header(header);
    memcpy(into, header + offset, size_bytes < HEADER_BYTES - offset ? size_bytes : HEADER_BYTES - offset);
    return SQLITE_OK;
}

int read_view(database *db, uint64_t view, void *into, int size_bytes, sqlite3_int64 offset) {
    int code = know_guard(db);
    if (code != SQLITE_OK) return code;
    if (db->guard == GUARD_IGNORED) return read_salvaged(db, into, size_bytes, offset);
    if (is_on_disk(db)) return REAL(db, xRead, into, size_bytes, offset);
    size_t count;
    code = file_result(db->shared, rescind_pages_read(db->pages, view, offset, into, size_bytes, &count));
    if (code != SQLITE_OK || count == (size_t)size_bytes) return code;
    memset((char *)into + count, 0, size_bytes - count);
    return SQLITE_IOERR_SHORT_READ;
}

int size_in_view(database *db, uint64_t view, sqlite3_int64 *size_bytes) {
    int code = know_guard(db);
    if (code != SQLITE_OK) return code;
    if (is_on_disk(db)) return REAL(db, xFileSize, size_bytes);
    uint64_t found = 0;
    code = file_result(db->shared, rescind_pages_size(db->pages, view, &found));
    *size_bytes = (sqlite3_int64)found;
    return code;
}

/* Looking for the guard costs no read of its own. */
int read_counter(database *db, unsigned char *into) {
    unsigned char header[HEADER_BYTES];
    int code = look(db, header);
    if (code != SQLITE_OK) return code;
    if (db->guard == GUARD_DOWN) memcpy(into, header + COUNTER_OFFSET, 16);
    else code = read_view(db, RESCIND_VIEW_COMMITTED, into, 16, COUNTER_OFFSET);
    if (db->is_cache_wrong) into[0] = ~into[0];
    db->is_cache_wrong = false;
    return code;
}

#include "database.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "files_disk.h"
#include "journal.h"
#include "transaction.h"

#define REAL(db, method, ...) ((db)->real->pMethods->method((db)->real, ##__VA_ARGS__))

enum { HEADER_BYTES = 100, VERSIONS_OFFSET = 18, WAL_VERSION = 2, COUNTER_OFFSET = 24 };
/* A file control of our own. */
enum { GET_DATABASE = 0x72736364 };

static pthread_mutex_t databases_mutex = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, database) databases;

void forget_databases(void) {
    pthread_mutex_init(&databases_mutex, NULL);
    LIST_INIT(&databases);
}

database *database_of_journal(const char *journal_path) {
    database *found;
    pthread_mutex_lock(&databases_mutex);
    LIST_FOREACH(found, &databases, link)
        if (sqlite3_filename_journal(found->path) == journal_path) break;
    pthread_mutex_unlock(&databases_mutex);
    return found;
}

database *main_database(sqlite3 *connection) {
    database *db = NULL;
    sqlite3_file_control(connection, "main", GET_DATABASE, &db);
    return db;
}

void note_writer(database *db) {
    if (!db->transaction && db->user) db->writer = *db->user;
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

static bool is_wal(const unsigned char *header) {
    return memcmp(header, "SQLite format 3", 16) == 0 && header[VERSIONS_OFFSET + 1] == WAL_VERSION;
}

/* Reads the header as it is on the disk, and says whether the guard is up. */
static int read_header(database *db, unsigned char *header, guard_state *guard) {
    static const char zeros[GUARD_BYTES];
    int code;
    /* A read may catch another process's drain halfway through lifting the guard. */
    for (int tries = 0; tries < 100; tries++) {
        code = REAL(db, xRead, header, HEADER_BYTES, 0);
        *guard = memcmp(header + GUARD_OFFSET, "rscd", 4) == 0 ? GUARD_UP : GUARD_DOWN;
        if (*guard == GUARD_UP || memcmp(header + SPARE_OFFSET, zeros, GUARD_BYTES) == 0) break;
    }
    /* A power cut may leave an empty database's guard as zeros. */
    sqlite3_int64 size_bytes;
    if (code == SQLITE_IOERR_SHORT_READ && memcmp(header, zeros, GUARD_BYTES) == 0 &&
        REAL(db, xFileSize, &size_bytes) == SQLITE_OK && size_bytes == SPARE_OFFSET + GUARD_BYTES)
        *guard = GUARD_UP;
    return code;
}

int check_database(database *db) {
    if (db->refusal) return refuse(SQLITE_CANTOPEN, "%s", db->refusal);
    unsigned char header[HEADER_BYTES];
    guard_state guard;
    if (read_header(db, header, &guard) == SQLITE_OK && is_wal(header))
        return refuse_wal(db->path, (int)strlen(db->path));
    return SQLITE_OK;
}

/* The paged file goes by its path, so that must still lead to the file that SQLite has locked. */
static int reach_pages(database *db, bool to_write) {
    int has_moved = 0;
    REAL(db, xFileControl, SQLITE_FCNTL_HAS_MOVED, &has_moved);
    if (has_moved)
        return refuse(SQLITE_IOERR, "%s has been moved or replaced while it was open", db->path);
    if (db->pages) return SQLITE_OK;
    return open_pages(db->shared, db->durability, to_write, &db->pages);
}

/* Learns where reads must go. With the guard down, returns the result of reading `header`. */
static int find_guard(database *db, unsigned char *header) {
    guard_state guard;
    int code = read_header(db, header, &guard);
    if (code != SQLITE_OK && code != SQLITE_IOERR_SHORT_READ) return code;
    if (guard == GUARD_UP && (code = reach_pages(db, false)) != SQLITE_OK) return code;
    if (is_wal(header) && !db->is_recovering) return refuse_wal(db->path, (int)strlen(db->path));
    db->guard = guard;
    return code;
}

static int know_guard(database *db) {
    unsigned char header[HEADER_BYTES];
    if (db->transaction || (db->guard != GUARD_UNKNOWN && db->lock != SQLITE_LOCK_NONE))
        return SQLITE_OK;
    int code = find_guard(db, header);
    return code == SQLITE_IOERR_SHORT_READ ? SQLITE_OK : code;
}

static bool is_whole(const database *db) { return !db->transaction && db->guard == GUARD_DOWN; }

static int read_in(database *db, uint64_t view, char *into, int size_bytes, sqlite3_int64 offset) {
    int code = know_guard(db);
    if (code != SQLITE_OK) return code;
    if (is_whole(db)) return REAL(db, xRead, into, size_bytes, offset);
    size_t count;
    code = store_result(rescind_pages_read(db->pages, view, offset, into, size_bytes, &count));
    if (code != SQLITE_OK || count == (size_t)size_bytes) return code;
    memset(into + count, 0, size_bytes - count);
    return SQLITE_IOERR_SHORT_READ;
}

int read_committed(database *db, void *into, int size_bytes, sqlite3_int64 offset) {
    int code = read_in(db, RESCIND_VIEW_COMMITTED, into, size_bytes, offset);
    return code == SQLITE_IOERR_SHORT_READ ? SQLITE_OK : code;
}

/* SQLite starts each transaction with this read, so looking for the guard costs no other. */
static int read_counter(database *db, char *into, int size_bytes) {
    unsigned char header[HEADER_BYTES];
    int code = find_guard(db, header);
    if (code == SQLITE_OK && is_whole(db))
        memcpy(into, header + COUNTER_OFFSET, size_bytes);
    else
        code = read_in(db, RESCIND_VIEW_COMMITTED, into, size_bytes, COUNTER_OFFSET);
    if (db->is_cache_wrong) into[0] = (char)~into[0];
    db->is_cache_wrong = false;
    return code;
}

static int database_read(sqlite3_file *file, void *into, int size_bytes, sqlite3_int64 offset) {
    database *db = (database *)file;
    if (db->has_lost_writes) return report_lost_writes(db);
    if (offset == 0 && size_bytes == HEADER_BYTES && db->lock == SQLITE_LOCK_NONE) {
        /* At open SQLite takes only hints from the header, and does without. */
        guard_state guard;
        int code = read_header(db, into, &guard);
        if (guard == GUARD_UP) memset(into, 0, HEADER_BYTES);
        return code;
    }
    if (offset == COUNTER_OFFSET && size_bytes == 16 && !db->transaction)
        return read_counter(db, into, size_bytes);
    return read_in(db, own_view(db), into, size_bytes, offset);
}

static int database_size(sqlite3_file *file, sqlite3_int64 *size_bytes) {
    database *db = (database *)file;
    int code = know_guard(db);
    if (code != SQLITE_OK) return code;
    if (is_whole(db)) return REAL(db, xFileSize, size_bytes);
    uint64_t found = 0;
    code = store_result(rescind_pages_size(db->pages, own_view(db), &found));
    *size_bytes = (sqlite3_int64)found;
    return code;
}

static int begin_change(database *db, size_t size_bytes, rescind_transaction **handle) {
    if (db->has_lost_writes) return report_lost_writes(db);
    int code = db->transaction ? SQLITE_OK : reach_pages(db, true);
    return code == SQLITE_OK ? join_transaction(db, size_bytes, handle) : code;
}

static int database_write(sqlite3_file *file, const void *bytes, int size_bytes, sqlite3_int64 offset) {
    database *db = (database *)file;
    if (db->is_playing_back) return SQLITE_OK;
    if (db->is_recovering) return REAL(db, xWrite, bytes, size_bytes, offset);
    rescind_transaction *handle;
    int code = begin_change(db, size_bytes, &handle);
    if (code == SQLITE_OK)
        code = store_result(rescind_pages_write(db->pages, handle, offset, bytes, size_bytes));
    if (code != SQLITE_OK || offset != 0 || size_bytes < HEADER_BYTES || !is_wal(bytes)) return code;
    /* The backup API copies its source's WAL mode along with page 1. */
    db->is_cache_wrong = true;
    return store_result(rescind_pages_write(db->pages, handle, VERSIONS_OFFSET, "\1\1", 2));
}

static int database_truncate(sqlite3_file *file, sqlite3_int64 size_bytes) {
    database *db = (database *)file;
    if (db->is_playing_back) return SQLITE_OK;
    if (db->is_recovering) return REAL(db, xTruncate, size_bytes);
    rescind_transaction *handle;
    int code = begin_change(db, 0, &handle);
    return code == SQLITE_OK ? store_result(rescind_pages_resize(db->pages, handle, size_bytes)) : code;
}

static int database_sync(sqlite3_file *file, int flags) {
    database *db = (database *)file;
    return db->is_recovering ? REAL(db, xSync, flags) : SQLITE_OK;
}

static int database_lock(sqlite3_file *file, int lock) {
    database *db = (database *)file;
    if (db->refusal) return check_database(db);
    int code = REAL(db, xLock, lock);
    if (code != SQLITE_OK) return code;
    if (db->lock == SQLITE_LOCK_NONE) db->guard = GUARD_UNKNOWN;
    if (lock == SQLITE_LOCK_RESERVED) note_writer(db);
    if (lock > db->lock) db->lock = lock;
    return SQLITE_OK;
}

/* Writes that are uncommitted when the lock goes are those of a rollback or a failure. */
static int database_unlock(sqlite3_file *file, int lock) {
    database *db = (database *)file;
    abort_transaction(db);
    if (lock < db->lock) db->lock = lock;
    return REAL(db, xUnlock, lock);
}

static int database_is_reserved(sqlite3_file *file, int *is_reserved) {
    return REAL((database *)file, xCheckReservedLock, is_reserved);
}

/* SQLite takes any start of a journal mode's name. */
static bool abbreviates(const char *value, const char *word) {
    return value && *value && strncasecmp(value, word, strlen(value)) == 0;
}

static int watch_pragma(database *db, char **words) {
    const char *name = words[1], *value = words[2];
    if (strcasecmp(name, "locking_mode") == 0 && value)
        db->is_exclusive = strcasecmp(value, "exclusive") == 0;
    if (strcasecmp(name, "journal_mode") != 0 || !value) return SQLITE_NOTFOUND;
    if (abbreviates(value, "wal")) {
        words[0] = sqlite3_mprintf("a database that uses rescind cannot be in WAL mode");
        return SQLITE_ERROR;
    }
    db->has_persistent_journal = abbreviates(value, "persist");
    return SQLITE_NOTFOUND;
}

static int database_control(sqlite3_file *file, int operation, void *argument) {
    database *db = (database *)file;
    switch (operation) {
    case GET_DATABASE:
        *(database **)argument = db;
        return SQLITE_OK;
    case SQLITE_FCNTL_PDB:
        db->user = argument;
        note_writer(db);
        return SQLITE_OK;
    case SQLITE_FCNTL_VFSNAME:
        *(char **)argument = sqlite3_mprintf("rescind");
        return SQLITE_OK;
    /* They would change the file's size with no undo. */
    case SQLITE_FCNTL_SIZE_HINT:
    case SQLITE_FCNTL_CHUNK_SIZE:
        return SQLITE_OK;
    case SQLITE_FCNTL_PRAGMA:
        return watch_pragma(db, argument);
    case SQLITE_FCNTL_SYNC:
        if (db->is_playing_back || db->is_recovering) return SQLITE_OK;
        return argument && !is_own_super_journal(argument) ? refuse_other_vfs() : make_ready(db);
    case SQLITE_FCNTL_COMMIT_PHASETWO:
        return db->transaction || db->file_changes || db->has_lost_writes ? commit_transaction(db)
                                                                          : SQLITE_OK;
    default:
        return REAL(db, xFileControl, operation, argument);
    }
}

static int database_sector_bytes(sqlite3_file *file) { return REAL((database *)file, xSectorSize); }

/* With these, SQLite writes a journal as one header and one run of pages. */
static int database_characteristics(sqlite3_file *file) {
    (void)file;
    return SQLITE_IOCAP_SAFE_APPEND | SQLITE_IOCAP_SEQUENTIAL | SQLITE_IOCAP_POWERSAFE_OVERWRITE;
}

static int database_close(sqlite3_file *file) {
    database *db = (database *)file;
    if (db->process == getpid()) {
        abort_transaction(db);
        pthread_mutex_lock(&databases_mutex);
        LIST_REMOVE(db, link);
        pthread_mutex_unlock(&databases_mutex);
        unsigned char header[HEADER_BYTES];
        guard_state guard;
        read_header(db, header, &guard);
        unshare_file(db->shared, guard == GUARD_UP && has_store(root_of(db->shared)));
    }
    free(db->files_directory);
    return REAL(db, xClose);
}

/* The first version, which has no shared memory for WAL and no mapping of the file. */
static const sqlite3_io_methods methods = {
    .iVersion = 1, .xClose = database_close, .xRead = database_read, .xWrite = database_write,
    .xTruncate = database_truncate, .xSync = database_sync, .xFileSize = database_size,
    .xLock = database_lock, .xUnlock = database_unlock, .xCheckReservedLock = database_is_reserved,
    .xFileControl = database_control, .xSectorSize = database_sector_bytes,
    .xDeviceCharacteristics = database_characteristics,
};

/* Returns what is wrong with them, or null. */
static const char *read_parameters(database *db) {
    const char *durability = sqlite3_uri_parameter(db->path, "durability");
    const char *cache = sqlite3_uri_parameter(db->path, "cache");
    const char *files = sqlite3_uri_parameter(db->path, "files");
    db->has_shared_cache = cache && strcmp(cache, "shared") == 0;
    db->durability = !durability                               ? ANY_DURABILITY
                     : strcasecmp(durability, "process") == 0 ? RESCIND_DURABILITY_PROCESS
                                                               : RESCIND_DURABILITY_POWER;
    if (db->durability == RESCIND_DURABILITY_POWER && strcasecmp(durability, "power") != 0)
        return "durability must be power or process";
    if (files && !(db->files_directory = subdirectory(root_path(root_of(db->shared)), files)))
        return "files must name a directory beneath the database's own, such as files=media";
    return NULL;
}

int open_database(const char *path, sqlite3_file *file, int flags, int *out_flags) {
    database *db = (database *)file;
    *db = (database){.path = path, .process = getpid()};
    int code = real_vfs->xOpen(real_vfs, path, db->real, flags, out_flags);
    if (code == SQLITE_OK && (code = share_file(path, &db->shared)) != SQLITE_OK) REAL(db, xClose);
    if (code != SQLITE_OK) return code;
    db->refusal = read_parameters(db);
    /* Other programs read those files too. If this fails, so will `rescind_files`, with the cause. */
    if (db->files_directory && flags & SQLITE_OPEN_READWRITE && settle_path(db, "") != SQLITE_OK)
        take_cause();
    pthread_mutex_lock(&databases_mutex);
    LIST_INSERT_HEAD(&databases, db, link);
    pthread_mutex_unlock(&databases_mutex);
    db->base.pMethods = &methods;
    return SQLITE_OK;
}

#include "vfs_file.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "drain.h"
#include "files_disk.h"
#include "header.h"
#include "locks.h"
#include "reading.h"
#include "registry.h"
#include "small_commit.h"
#include "super_journal.h"
#include "transaction.h"

/* A file control of our own. */
enum { GET_DATABASE = 0x72736364 };
enum { USUAL_PENDING_BYTE = 0x40000000 };

database *main_database(sqlite3 *connection) {
    database *db = NULL;
    sqlite3_file_control(connection, "main", GET_DATABASE, &db);
    return db;
}

int check_database(database *db) {
    if (db->refusal) return refuse(SQLITE_CANTOPEN, "%s", db->refusal);
    unsigned char header[HEADER_BYTES];
    guard_state guard;
    if (read_header(db->fd, header, &guard) && is_wal(header)) return refuse_wal(db->path, (int)strlen(db->path));
    return SQLITE_OK;
}

static int refuse_use(const database *db) { return refuse(SQLITE_IOERR, "%s", db->refusal); }

/* SQLite reads the counter only as it starts afresh, so whatever it wrote before is not to be kept. */
static int start_afresh(database *db, void *counter) {
    abort_transaction(db);
    db->is_playing_back = db->has_failed = false;
    db->endings++;
    int code = play_journal_back(db);
    return code == SQLITE_OK ? read_counter(db, counter) : code;
}

static int database_read(sqlite3_file *file, void *into, int size_bytes, sqlite3_int64 offset) {
    database *db = (database *)file;
    if (offset == 0 && size_bytes == HEADER_BYTES && db->lock == SQLITE_LOCK_NONE) {
        /* At open SQLite takes only hints from the header, and does without. */
        guard_state guard;
        if (!read_header(db->fd, into, &guard)) return system_failure("reading", db->path);
        if (guard == GUARD_UP) memset(into, 0, HEADER_BYTES);
        return SQLITE_OK;
    }
    if (db->refusal) return refuse_use(db);
    if (offset == COUNTER_OFFSET && size_bytes == 16) return start_afresh(db, into);
    int code = db->transaction || db->is_recovering ? SQLITE_OK : play_journal_back(db);
    return code == SQLITE_OK ? read_database(db, into, size_bytes, offset) : code;
}

static int database_size(sqlite3_file *file, sqlite3_int64 *size_bytes) {
    database *db = (database *)file;
    return db->refusal ? refuse_use(db) : size_of_database(db, size_bytes);
}

static int database_write(sqlite3_file *file, const void *bytes, int size_bytes, sqlite3_int64 offset) {
    database *db = (database *)file;
    if (db->refusal) return refuse_use(db);
    if (db->is_playing_back) return SQLITE_OK;
    if (db->is_recovering) return REAL(db, xWrite, bytes, size_bytes, offset);
    int code = write_database(db, bytes, size_bytes, offset);
    if (code != SQLITE_OK || offset != 0 || size_bytes < HEADER_BYTES || !is_wal(bytes)) return code;
    /* The backup API copies its source's WAL mode along with page 1. */
    db->is_cache_wrong = true;
    return write_database(db, "\1\1", 2, VERSIONS_OFFSET);
}

static int database_truncate(sqlite3_file *file, sqlite3_int64 size_bytes) {
    database *db = (database *)file;
    if (db->refusal) return refuse_use(db);
    if (db->is_playing_back) return SQLITE_OK;
    return db->is_recovering ? REAL(db, xTruncate, size_bytes) : resize_database(db, size_bytes);
}

/* `durability` decides, and not `synchronous`. */
static int database_sync(sqlite3_file *file, int flags) {
    (void)file, (void)flags;
    return SQLITE_OK;
}

static int database_lock(sqlite3_file *file, int lock) {
    database *db = (database *)file;
    if (db->refusal) return check_database(db);
    if (db->lock == SQLITE_LOCK_NONE) db->guard = GUARD_UNKNOWN;
    int code = raise_lock(db, lock);
    if (code == SQLITE_OK && lock == SQLITE_LOCK_RESERVED) note_writer(db);
    return code;
}

/* Writes that are uncommitted when the lock goes are those of a rollback or a failure. */
static int database_unlock(sqlite3_file *file, int lock) {
    database *db = (database *)file;
    abort_transaction(db);
    int code = lower_lock(db, lock);
    if (lock != SQLITE_LOCK_NONE) return code;
    /* From here on anyone may play a journal back, or write a new one. */
    db->has_hot_journal = false;
    return code;
}

static int database_is_reserved(sqlite3_file *file, int *is_reserved) {
    return check_reserved((database *)file, is_reserved);
}

/* SQLite takes any start of a journal mode's name. */
static bool abbreviates(const char *value, const char *word) {
    return value && *value && strncasecmp(value, word, strlen(value)) == 0;
}

static int watch_pragma(database *db, char **words) {
    const char *name = words[1], *value = words[2];
    /* Unlike a function, it needs no schema, which may be just what cannot be read. */
    if (strcasecmp(name, "rescind_error") == 0) {
        const char *cause = take_cause();
        return cause && (words[0] = sqlite3_mprintf("%s", cause)) ? SQLITE_OK : SQLITE_NOTFOUND;
    }
    if (strcasecmp(name, "locking_mode") == 0 && value)
        db->is_exclusive = strcasecmp(value, "exclusive") == 0;
    db->was_exclusive |= db->is_exclusive;
    if (strcasecmp(name, "journal_mode") != 0 || !value) return SQLITE_NOTFOUND;
    if (abbreviates(value, "wal")) {
        words[0] = sqlite3_mprintf("a database that uses rescind cannot be in WAL mode");
        return SQLITE_ERROR;
    }
    db->was_unjournalled |= abbreviates(value, "off");
    db->has_persistent_journal = abbreviates(value, "persist");
    return SQLITE_NOTFOUND;
}

static int database_control(sqlite3_file *file, int operation, void *argument) {
    database *db = (database *)file;
    switch (operation) {
    case GET_DATABASE:
        *(database **)argument = db;
        return SQLITE_OK;
    case SQLITE_FCNTL_LOCKSTATE:
        *(int *)argument = db->lock;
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
        if (db->is_recovering && db->syncs && fdatasync(db->fd) != 0) return system_failure("syncing", db->path);
        if (db->is_playing_back || db->is_recovering) return SQLITE_OK;
        return argument && !is_own_super_journal(argument) ? refuse_other_vfs() : make_ready(db);
    case SQLITE_FCNTL_COMMIT_PHASETWO:
        if (db->refusal) return refuse_use(db);
        return db->transaction || db->file_changes || db->has_lost_writes ? commit_transaction(db)
                                                                          : SQLITE_OK;
    default:
        return REAL(db, xFileControl, operation, argument);
    }
}

static int database_sector_bytes(sqlite3_file *file) { return REAL((database *)file, xSectorSize); }

/* With the first two, SQLite writes a journal as one header and one run of pages. */
static int database_characteristics(sqlite3_file *file) {
    (void)file;
    return SQLITE_IOCAP_SAFE_APPEND | SQLITE_IOCAP_SEQUENTIAL | SQLITE_IOCAP_POWERSAFE_OVERWRITE |
           SQLITE_IOCAP_SUBPAGE_READ;
}

static int database_close(sqlite3_file *file) {
    database *db = (database *)file;
    abort_transaction(db);
    lower_lock(db, SQLITE_LOCK_NONE);
    unregister_database(db);
    /* The drain's thread takes its share first, or the store would close and open again. */
    if (db->guard == GUARD_UP) watch_drain(db);
    leave_store(db);
    if (db->drain) finish_drain(db);
    free(db->files_directory);
    free(db->directory);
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
    db->skips_locks = sqlite3_uri_boolean(db->path, "nolock", false);
    db->durability = !durability                               ? ANY_DURABILITY
                     : strcasecmp(durability, "process") == 0 ? RESCIND_DURABILITY_PROCESS
                                                               : RESCIND_DURABILITY_POWER;
    if (db->durability == RESCIND_DURABILITY_POWER && strcasecmp(durability, "power") != 0)
        return "durability must be power or process";
    if (files && !(db->files_directory = subdirectory(db->directory, files)))
        return "files must name a directory beneath the database's own, such as files=media";
    return NULL;
}

static bool lend_durability(database *other, void *borrower) {
    database *db = borrower;
    if (other->durability == ANY_DURABILITY || strcmp(other->directory, db->directory) != 0) return false;
    db->durability = other->durability;
    return true;
}

/* Closing a descriptor of our own would drop the locks of the process's stock connections. SQLite
 * knows when it may close its own, which has been the fourth field of its file since 3.7. */
static int borrow_descriptor(database *db) {
    struct { void *methods, *vfs, *inode; int fd; } start;
    struct stat opened, named;
    memcpy(&start, db->real, sizeof start);
    if (fstat(start.fd, &opened) != 0 || stat(db->path, &named) != 0 || opened.st_dev != named.st_dev ||
        opened.st_ino != named.st_ino)
        return refuse(SQLITE_CANTOPEN, "%s was replaced as it opened, or this SQLite is unknown", db->path);
    db->fd = start.fd;
    db->device = opened.st_dev;
    db->inode = opened.st_ino;
    return SQLITE_OK;
}

int open_database(const char *path, sqlite3_file *file, int flags, int *out_flags) {
    database *db = (database *)file;
    int pending_byte = sqlite3_test_control(SQLITE_TESTCTRL_PENDING_BYTE, 0);
    *db = (database){.path = path, .journal_path = sqlite3_filename_journal(path), .sign_fd = -1,
                     .pending_byte = pending_byte ? pending_byte : USUAL_PENDING_BYTE,
                     .salvages = sqlite3_uri_boolean(path, "salvage", false)};
    if (db->salvages) flags = (flags & ~(SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE)) | SQLITE_OPEN_READONLY;
    int code = real_vfs->xOpen(real_vfs, path, db->real, flags, out_flags);
    if (code != SQLITE_OK) return code;
    code = borrow_descriptor(db);
    if (code == SQLITE_OK && !((db->directory = directory_of(path)) && new_drain(db))) code = SQLITE_NOMEM;
    if (code != SQLITE_OK) return free(db->directory), REAL(db, xClose), code;

    db->refusal = read_parameters(db);
    if (db->durability == ANY_DURABILITY) any_database(lend_durability, db);
    db->syncs = (db->durability == ANY_DURABILITY ? DEFAULT_DURABILITY : db->durability) == RESCIND_DURABILITY_POWER;
    /* Other programs read those files too. If this fails, so will `rescind_files`, with the cause. */
    if (db->files_directory && flags & SQLITE_OPEN_READWRITE && settle_path(db, "") != SQLITE_OK)
        take_cause();
    register_database(db);
    db->base.pMethods = &methods;
    return SQLITE_OK;
}

/* With the parent's file description, the child would share its locks and keep them past its death. */
void inherit_database(database *db) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", db->fd);
    int fd = open(path, (fcntl(db->fd, F_GETFL) & O_ACCMODE) | O_CLOEXEC);
    if (fd < 0 || db->lock != SQLITE_LOCK_NONE || db->transaction || !new_drain(db)) {
        db->refusal = "a connection that was in use at a fork cannot be used by the child";
        db->drain = NULL;
    }
    if (fd < 0) fd = open("/", O_PATH | O_CLOEXEC);
    dup3(fd, db->fd, O_CLOEXEC);
    close(fd);
    if (db->sign_fd >= 0) close(db->sign_fd);
    db->sign_fd = -1;
    db->lock = SQLITE_LOCK_NONE;
    db->guard = GUARD_UNKNOWN;
    db->route = TO_NOWHERE;
    db->has_hot_journal = false;
    db->shared = NULL;
    db->pages = NULL;
    db->transaction = NULL;
}

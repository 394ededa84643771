/* The extension's entry point, and the VFS, which is SQLite's "unix" but for three calls. */

#include <pthread.h>
#include <string.h>

#include "drain.h"
#include "files_table.h"
#include "header.h"
#include "journal.h"
#include "registry.h"
#include "sign.h"
#include "super_journal.h"
#include "transaction.h"
#include "vfs_file.h"

enum { OLDEST_SQLITE = 3031000 };

static int vfs_open(sqlite3_vfs *vfs, const char *path, sqlite3_file *file, int flags, int *out_flags) {
    (void)vfs;
    file->pMethods = NULL;
    if (path && !(flags & SQLITE_OPEN_DELETEONCLOSE)) {
        if (flags & SQLITE_OPEN_MAIN_DB) return open_database(path, file, flags, out_flags);
        if (flags & SQLITE_OPEN_MAIN_JOURNAL) return open_journal(path, file, flags, out_flags);
        if (flags & SQLITE_OPEN_WAL) return refuse_wal(path, (int)(strlen(path) - strlen("-wal")));
        if (flags & SQLITE_OPEN_SUPER_JOURNAL && flags & SQLITE_OPEN_CREATE) {
            open_super_journal(path, file);
            return SQLITE_OK;
        }
    }
    return real_vfs->xOpen(real_vfs, path, file, flags, out_flags);
}

static int vfs_delete(sqlite3_vfs *vfs, const char *path, int is_durable) {
    (void)vfs;
    if (is_own_super_journal(path)) return delete_super_journal(is_durable);
    database *db = database_named(path);
    if (db && (db->has_closed_journal || has_sign(path))) return db->has_closed_journal = false, SQLITE_OK;
    int code = real_vfs->xDelete(real_vfs, path, is_durable);
    return code == SQLITE_IOERR_DELETE_NOENT ? SQLITE_OK : code;
}

/* The sign is for stock connections. One that a crash left may have outlived the guard. */
static bool passes_sign(const char *path) {
    database *db = database_named(path);
    if (db) db->has_closed_journal = false;
    if (!db || !has_sign(path)) return false;
    if (has_store(db->directory)) watch_drain(db);
    else take_down_sign(path, db->directory, db->fd, db->syncs);
    return true;
}

/* A log beside a database may hold commits, whatever the header says. SQLite will refuse it. */
static int vfs_access(sqlite3_vfs *vfs, const char *path, int flags, int *is_so) {
    (void)vfs;
    int code = real_vfs->xAccess(real_vfs, path, flags, is_so);
    const char *suffix = code == SQLITE_OK && *is_so ? strrchr(path, '-') : NULL;
    if (suffix && strcmp(suffix, "-wal") == 0) refuse_wal(path, (int)(suffix - path));
    else if (suffix && passes_sign(path)) *is_so = false;
    return code;
}

static bool inherit(database *db, void *unused) {
    (void)unused;
    inherit_database(db);
    return false;
}

static void forget_parent(void) {
    forget_roots();
    forget_transactions();
    unlock_registry();
    any_database(inherit, NULL);
}

static sqlite3_vfs vfs;

static void make_vfs(void) {
    real_vfs = sqlite3_vfs_find("unix");
    vfs = *real_vfs;
    vfs.iVersion = vfs.iVersion < 3 ? vfs.iVersion : 3;
    vfs.szOsFile += (int)sizeof(database) > journal_bytes ? (int)sizeof(database) : journal_bytes;
    vfs.zName = "rescind";
    vfs.xOpen = vfs_open;
    vfs.xDelete = vfs_delete;
    vfs.xAccess = vfs_access;
    pthread_atfork(lock_registry, unlock_registry, forget_parent);
}

static void last_cause(sqlite3_context *context, int count, sqlite3_value **arguments) {
    (void)count, (void)arguments;
    sqlite3_result_text(context, take_cause(), -1, SQLITE_TRANSIENT);
}

/* Runs for each new connection. Unlike a VFS, it can say in words why one cannot open. */
static int join_connection(sqlite3 *connection, char **error, const sqlite3_api_routines *api) {
    (void)api;
    database *db = main_database(connection);
    int code = db ? check_database(db) : SQLITE_OK;
    if (code != SQLITE_OK) {
        *error = sqlite3_mprintf("%s", take_cause());
        return code;
    }
    code = sqlite3_create_function(connection, "rescind_error", 0, SQLITE_UTF8 | SQLITE_DIRECTONLY,
                                   NULL, last_cause, NULL, NULL);
    return code == SQLITE_OK ? add_files_table(connection) : code;
}

/* The message must come from that SQLite's own allocator. */
static int refuse_second_sqlite(char **error, const sqlite3_api_routines *sqlite3_api) {
    *error = sqlite3_mprintf("rescind is already loaded into another copy of SQLite in this process, "
                             "and can serve only one");
    return SQLITE_ERROR;
}

/* The library is linked so that it is never unloaded. */
__attribute__((visibility("default"))) int sqlite3_extension_init(sqlite3 *connection, char **error,
                                                                   const sqlite3_api_routines *api) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (sqlite3_api && sqlite3_api != api) return refuse_second_sqlite(error, api);
    sqlite3_api = api;
    if (sqlite3_libversion_number() < OLDEST_SQLITE) {
        *error = sqlite3_mprintf("rescind needs SQLite 3.31 or later");
        return SQLITE_ERROR;
    }
    pthread_once(&once, make_vfs);
    int code = sqlite3_vfs_find(vfs.zName) ? SQLITE_OK : sqlite3_vfs_register(&vfs, false);
    if (code == SQLITE_OK) code = sqlite3_auto_extension((void (*)(void))join_connection);
    return code == SQLITE_OK ? join_connection(connection, error, api) : code;
}

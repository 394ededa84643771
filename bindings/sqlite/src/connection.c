#include "connection.h"

#include <string.h>

#include "registry.h"

enum { NAMES_ITS_DATABASES = 3039000 };

/* Counts the R-trees that have written a node since the last call, by their own statements. */
static int count_rtree_writes(sqlite3 *connection) {
    static const char start[] = "INSERT OR REPLACE INTO '", end[] = "_node' VALUES(?1, ?2)";
    int count = 0;
    for (sqlite3_stmt *each = NULL; (each = sqlite3_next_stmt(connection, each));) {
        const char *text = sqlite3_sql(each);
        if (text && strncmp(text, start, sizeof start - 1) == 0 && strstr(text, end))
            count += sqlite3_stmt_status(each, SQLITE_STMTSTATUS_RUN, true) > 0;
    }
    return count;
}

void forget_rtree_writes(const database *db) {
    if (db->user && !db->has_shared_cache) count_rtree_writes(*db->user);
}

/* A blob handle is a statement with no text. An R-tree that has been written to keeps one open, and
 * closes it within the ROLLBACK. */
bool has_readers(const database *db) {
    if (db->has_shared_cache || !db->user) return true;
    int statements = 0, blobs = 0;
    for (sqlite3_stmt *each = NULL; (each = sqlite3_next_stmt(*db->user, each));)
        if (sqlite3_stmt_busy(each)) sqlite3_sql(each) ? statements++ : blobs++;
    return statements > 1 || (blobs > 0 && blobs > count_rtree_writes(*db->user));
}

static const char *first_word(const char *text) {
    for (;;) {
        text += strspn(text, " \t\n\f\r;");
        const char *closer = strncmp(text, "--", 2) == 0 ? "\n" : strncmp(text, "/*", 2) == 0 ? "*/" : NULL;
        const char *end = closer ? strstr(text + 2, closer) : NULL;
        if (!end) return text;
        text = end + strlen(closer);
    }
}

bool is_vacuuming(const database *db) {
    for (sqlite3_stmt *each = NULL; db->writer && (each = sqlite3_next_stmt(db->writer, each));) {
        const char *text = sqlite3_stmt_busy(each) ? sqlite3_sql(each) : NULL;
        if (text && strncasecmp(first_word(text), "vacuum", strlen("vacuum")) == 0) return true;
    }
    return false;
}

static bool can_list(const database *db) {
    return db->writer && sqlite3_libversion_number() >= NAMES_ITS_DATABASES;
}

bool has_left_transaction(const database *db) {
    const char *name;
    for (int at = 0; can_list(db) && (name = sqlite3_db_name(db->writer, at)); at++)
        if (sqlite3_db_filename(db->writer, name) == db->path)
            return sqlite3_txn_state(db->writer, name) != SQLITE_TXN_WRITE;
    return false;
}

typedef struct {
    sqlite3 *connection;
    bool is_exclusive, is_unjournalled;
} modes;

static bool gather_modes(database *each, void *context) {
    modes *found = context;
    if (!each->user || *each->user != found->connection) return false;
    found->is_exclusive |= each->was_exclusive;
    found->is_unjournalled |= each->was_unjournalled;
    return false;
}

bool may_hide_rollback(const database *db) {
    if (can_list(db)) return false;
    modes found = {db->writer, db->skips_locks, false};
    any_database(gather_modes, &found);
    return found.is_exclusive && found.is_unjournalled;
}

bool writes_through_other_vfs(const database *db) {
    const char *name;
    for (int at = 0; can_list(db) && (name = sqlite3_db_name(db->writer, at)); at++) {
        const char *path = sqlite3_db_filename(db->writer, name);
        if (path && *path && path != db->path && sqlite3_txn_state(db->writer, name) == SQLITE_TXN_WRITE &&
            !database_named(path))
            return true;
    }
    return false;
}

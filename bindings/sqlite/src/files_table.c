#include "files_table.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "files_changes.h"
#include "transaction.h"
#include "vfs_file.h"

enum { PATH, DATA, SIZE };
enum { EVERY_PATH, ONE_PATH, BETWEEN_PATHS };

typedef struct {
    sqlite3_vtab base;
    sqlite3 *connection;
    database *db;
    changes *changes;
} table;

typedef struct {
    sqlite3_vtab_cursor base;
    path_list found;
    size_t at;
} cursor;

/* Unlike a VFS, a table can give SQLite the words. */
static int explained(table *self, int code) {
    const char *cause = code == SQLITE_OK ? NULL : take_cause();
    if (cause) self->base.zErrMsg = sqlite3_mprintf("rescind_files: %s", cause);
    return code;
}

static int table_connect(sqlite3 *connection, void *context, int count, const char *const *words,
                         sqlite3_vtab **made, char **error) {
    (void)context, (void)count, (void)words;
    database *db = main_database(connection);
    if (!db || !db->files_directory) {
        *error = sqlite3_mprintf("rescind_files is off: open the database with vfs=rescind, and name "
                                 "a directory beside it, as in files=media");
        return SQLITE_ERROR;
    }
    int code = sqlite3_declare_vtab(
        connection, "CREATE TABLE x (path TEXT PRIMARY KEY, data BLOB, size INTEGER HIDDEN) WITHOUT ROWID");
    if (code != SQLITE_OK) return code;
    sqlite3_vtab_config(connection, SQLITE_VTAB_DIRECTONLY);
    sqlite3_vtab_config(connection, SQLITE_VTAB_CONSTRAINT_SUPPORT, 1);
    table *self = malloc(sizeof *self);
    if (self) *self = (table){.connection = connection, .db = db, .changes = new_changes(db)};
    if (!self || !self->changes) return free(self), SQLITE_NOMEM;
    *made = &self->base;
    return SQLITE_OK;
}

static int table_disconnect(sqlite3_vtab *base) {
    free_changes(((table *)base)->changes);
    free(base);
    return SQLITE_OK;
}

/* SQLite checks each row against the constraints again, so they need only narrow the search. */
static int table_plan(sqlite3_vtab *base, sqlite3_index_info *info) {
    (void)base;
    int equal = -1, lower = -1, upper = -1;
    for (int at = 0; at < info->nConstraint; at++) {
        int operator = info->aConstraint[at].op;
        if (!info->aConstraint[at].usable || info->aConstraint[at].iColumn != PATH ||
            strcasecmp(sqlite3_vtab_collation(info, at), "BINARY") != 0)
            continue;
        if (operator == SQLITE_INDEX_CONSTRAINT_EQ) equal = at;
        if (operator == SQLITE_INDEX_CONSTRAINT_GE || operator == SQLITE_INDEX_CONSTRAINT_GT) lower = at;
        if (operator == SQLITE_INDEX_CONSTRAINT_LE || operator == SQLITE_INDEX_CONSTRAINT_LT) upper = at;
    }
    info->idxNum = equal >= 0 ? ONE_PATH : lower >= 0 && upper >= 0 ? BETWEEN_PATHS : EVERY_PATH;
    if (info->idxNum == ONE_PATH) info->aConstraintUsage[equal].argvIndex = 1;
    if (info->idxNum == BETWEEN_PATHS) {
        info->aConstraintUsage[lower].argvIndex = 1;
        info->aConstraintUsage[upper].argvIndex = 2;
    }
    info->estimatedRows = info->idxNum == ONE_PATH ? 1 : info->idxNum == BETWEEN_PATHS ? 1000 : 1000000;
    info->estimatedCost = 10.0 * (double)info->estimatedRows;
    return SQLITE_OK;
}

/* What the transaction would leave at a settled path. A directory that it implies is not seen. */
static int kind_at(table *self, const char *path, entry_kind *kind, sqlite3_int64 *size_bytes) {
    char whole[PATH_MAX];
    change_kind change;
    int code = find_change(self->changes, path, &change, size_bytes, NULL);
    *kind = change == WRITTEN ? ENTRY_FILE : ENTRY_MISSING;
    if (code != SQLITE_OK || change != UNCHANGED) return code;
    code = path_from_root(self->db, path, whole);
    return code == SQLITE_OK ? look_at(self->db, whole, kind, size_bytes) : code;
}

/* A statement that only reads, outside a transaction, leaves nothing to rely on it. */
static int rely_on(table *self, const char *path) {
    bool is_alone = !self->db->file_changes && sqlite3_get_autocommit(self->connection);
    return is_alone ? SQLITE_OK : note_version(self->changes, path);
}

static int find_one(table *self, sqlite3_value *given, path_list *found) {
    const char *path = (const char *)sqlite3_value_text(given);
    if (!path || path_fault(path, sqlite3_value_bytes(given))) return SQLITE_OK;
    entry_kind kind;
    int code = settle_path(self->db, path);
    if (code == SQLITE_OK) code = rely_on(self, path);
    if (code == SQLITE_OK) code = kind_at(self, path, &kind, NULL);
    return code == SQLITE_OK && kind == ENTRY_FILE ? add_path(found, path) : code;
}

static int by_bytes(const void *one, const void *other) {
    return strcmp(*(char *const *)one, *(char *const *)other);
}

static int find_beneath(table *self, const char *directory, path_list *found) {
    path_list committed = {0};
    int code = settle_path(self->db, directory);
    if (code == SQLITE_OK) code = list_files(self->db, directory, &committed);
    for (size_t at = 0; code == SQLITE_OK && at < committed.count; at++) {
        change_kind change;
        code = find_change(self->changes, committed.paths[at], &change, NULL, NULL);
        if (code == SQLITE_OK && change == UNCHANGED) code = add_path(found, committed.paths[at]);
    }
    clear_paths(&committed);
    if (code == SQLITE_OK) code = list_written(self->changes, directory, SIZE_MAX, found);
    if (found->count > 0) qsort(found->paths, found->count, sizeof *found->paths, by_bytes);
    return code;
}

/* The deepest directory that holds every path between two bounds. '0' is the byte after '/'. */
static void enclose(sqlite3_value *lower_bound, sqlite3_value *upper_bound, char *directory) {
    if (sqlite3_value_type(upper_bound) == SQLITE_BLOB) return;
    const char *lower = (const char *)sqlite3_value_text(lower_bound);
    const char *upper = (const char *)sqlite3_value_text(upper_bound);
    size_t length = 0;
    for (size_t at = 0; lower && upper && lower[at] && at < PATH_MAX / 2; at++) {
        bool is_next = lower[at] == '/' && strcmp(upper + at, "0") == 0;
        if (lower[at] != upper[at] && !is_next) break;
        if (lower[at] == '/') length = at + 1;
        if (is_next) break;
    }
    if (length == 0) return;
    snprintf(directory, length, "%s", lower);
    strcpy(directory + (path_fault(directory, length - 1) ? 0 : length - 1),
           path_fault(directory, length - 1) ? "" : "/");
}

static int cursor_filter(sqlite3_vtab_cursor *base, int plan, const char *name, int count,
                         sqlite3_value **values) {
    (void)name, (void)count;
    cursor *self = (cursor *)base;
    table *files = (table *)base->pVtab;
    clear_paths(&self->found);
    self->at = 0;
    if (plan == ONE_PATH) return explained(files, find_one(files, values[0], &self->found));
    char directory[PATH_MAX] = "";
    int code = SQLITE_OK;
    if (plan == BETWEEN_PATHS) enclose(values[0], values[1], directory);
    /* `path <= 'a0'` admits one file outside of `a/`. */
    if (*directory && strncmp((const char *)sqlite3_value_text(values[1]), directory, strlen(directory)))
        code = find_one(files, values[1], &self->found);
    return explained(files, code == SQLITE_OK ? find_beneath(files, directory, &self->found) : code);
}

static int give_contents(table *self, const char *path, sqlite3_context *result) {
    change_kind change;
    int code = find_change(self->changes, path, &change, NULL, result);
    if (code != SQLITE_OK || change != UNCHANGED) return code;
    char *bytes;
    size_t size_bytes;
    code = read_file(self->db, path, sqlite3_limit(self->connection, SQLITE_LIMIT_LENGTH, -1), &bytes,
                     &size_bytes);
    if (code == SQLITE_OK) sqlite3_result_blob64(result, bytes, size_bytes, free);
    return code;
}

static int cursor_column(sqlite3_vtab_cursor *base, sqlite3_context *result, int column) {
    table *files = (table *)base->pVtab;
    const char *path = ((cursor *)base)->found.paths[((cursor *)base)->at];
    int code = column == PATH ? SQLITE_OK : rely_on(files, path);
    if (code != SQLITE_OK) return explained(files, code);
    if (column == DATA) return explained(files, give_contents(files, path, result));
    if (column == PATH) return sqlite3_result_text(result, path, -1, SQLITE_TRANSIENT), SQLITE_OK;
    entry_kind kind;
    sqlite3_int64 size_bytes;
    code = kind_at(files, path, &kind, &size_bytes);
    if (code == SQLITE_OK && kind == ENTRY_FILE) sqlite3_result_int64(result, size_bytes);
    return explained(files, code);
}

static int cursor_open(sqlite3_vtab *base, sqlite3_vtab_cursor **made) {
    (void)base;
    return (*made = calloc(1, sizeof(cursor))) ? SQLITE_OK : SQLITE_NOMEM;
}

static int cursor_close(sqlite3_vtab_cursor *base) {
    clear_paths(&((cursor *)base)->found);
    free(base);
    return SQLITE_OK;
}

static int cursor_next(sqlite3_vtab_cursor *base) { return ((cursor *)base)->at++, SQLITE_OK; }

static int cursor_is_done(sqlite3_vtab_cursor *base) {
    return ((cursor *)base)->at >= ((cursor *)base)->found.count;
}

/* `leaving` is a file that the same change removes, or null. */
static int check_parents(table *self, const char *path, const char *leaving) {
    char whole[PATH_MAX];
    int code = path_from_root(self->db, path, whole);
    char *within = whole + strlen(self->db->files_directory) + 1;
    for (char *slash = whole; code == SQLITE_OK && (slash = strchr(slash + 1, '/'));) {
        entry_kind kind = ENTRY_MISSING;
        *slash = 0;
        if (slash < within) code = look_at(self->db, whole, &kind, NULL);
        else if (!leaving || strcmp(within, leaving) != 0) code = kind_at(self, within, &kind, NULL);
        if (kind == ENTRY_FILE || kind == ENTRY_OTHER)
            code = refuse(SQLITE_ERROR, "%s is not a directory, and links are not followed", whole);
        *slash = '/';
    }
    return code;
}

static int check_place(table *self, const char *path, const char *leaving) {
    char directory[PATH_MAX + 1];
    path_list beneath = {0};
    entry_kind kind;
    bool replaces = sqlite3_vtab_on_conflict(self->connection) == SQLITE_REPLACE;
    int code = settle_path(self->db, path);
    if (code == SQLITE_OK) code = check_parents(self, path, leaving);
    if (code == SQLITE_OK) code = check_writable(self->db, path);
    if (code == SQLITE_OK && !replaces) code = rely_on(self, path);
    if (code == SQLITE_OK) code = kind_at(self, path, &kind, NULL);
    snprintf(directory, sizeof directory, "%s/", path);
    if (code == SQLITE_OK) code = list_written(self->changes, directory, 1, &beneath);
    if (beneath.count > 0) kind = ENTRY_DIRECTORY;
    clear_paths(&beneath);
    if (code != SQLITE_OK) return code;
    if (kind == ENTRY_DIRECTORY) return refuse(SQLITE_ERROR, "%s is a directory", path);
    if (kind == ENTRY_OTHER) return refuse(SQLITE_ERROR, "%s is a link or a device", path);
    bool may_replace = replaces || (leaving && strcmp(path, leaving) == 0);
    if (kind == ENTRY_FILE && !may_replace) return refuse(SQLITE_CONSTRAINT, "%s exists", path);
    return SQLITE_OK;
}

static int put_row(table *self, const char *old_path, sqlite3_value **row) {
    const char *path = (const char *)sqlite3_value_text(row[PATH]);
    if (!path || sqlite3_value_type(row[DATA]) == SQLITE_NULL)
        return refuse(SQLITE_CONSTRAINT, "neither path nor data may be NULL");
    const char *fault = path_fault(path, sqlite3_value_bytes(row[PATH]));
    if (fault) return refuse(SQLITE_ERROR, "the path \"%.300s\" %s", path, fault);
    int code = check_place(self, path, old_path);
    if (code == SQLITE_OK && old_path) code = put_change(self->changes, old_path, NULL, 0);
    if (code != SQLITE_OK) return code;
    const void *bytes = sqlite3_value_type(row[DATA]) == SQLITE_BLOB ? sqlite3_value_blob(row[DATA])
                                                                     : sqlite3_value_text(row[DATA]);
    size_t size_bytes = sqlite3_value_bytes(row[DATA]);
    if (!bytes && size_bytes > 0) return SQLITE_NOMEM;
    return put_change(self->changes, path, bytes ? bytes : "", size_bytes);
}

/* The values are the old row's key, and unless it is deleted, the new key and the new row. */
static int table_update(sqlite3_vtab *base, int count, sqlite3_value **values, sqlite3_int64 *rowid) {
    (void)rowid;
    table *self = (table *)base;
    const char *old_path = (const char *)sqlite3_value_text(values[0]);
    if (!old_path && sqlite3_value_type(values[0]) != SQLITE_NULL) return SQLITE_NOMEM;
    int code = old_path ? check_writable(self->db, old_path) : SQLITE_OK;
    if (code != SQLITE_OK) return explained(self, code);
    return explained(self, count == 1 ? put_change(self->changes, old_path, NULL, 0)
                                      : put_row(self, old_path, values + 2));
}

static int table_begin(sqlite3_vtab *base) {
    table *self = (table *)base;
    /* In that pair of modes SQLite may commit without a word to the VFS. */
    int code = self->db->is_exclusive && self->db->has_persistent_journal
                   ? refuse(SQLITE_ERROR, "it cannot be changed with both locking_mode=EXCLUSIVE and "
                                          "journal_mode=PERSIST")
                   : begin_changes(self->changes);
    if (code == SQLITE_OK) self->db->file_changes = self->changes;
    return explained(self, code);
}

static int table_end(sqlite3_vtab *base) {
    table *self = (table *)base;
    self->db->file_changes = NULL;
    discard_changes(self->changes);
    return SQLITE_OK;
}

/* The VFS has committed the changes with the pages, unless SQLite was built to start in those modes. */
static int table_commit(sqlite3_vtab *base) {
    database *db = ((table *)base)->db;
    if (db->file_changes) commit_transaction(db);
    return table_end(base);
}

static int table_savepoint(sqlite3_vtab *base, int level) {
    return explained((table *)base, set_savepoint(((table *)base)->changes, level));
}

static int table_release(sqlite3_vtab *base, int level) {
    return explained((table *)base, release_savepoint(((table *)base)->changes, level));
}

static int table_roll_back_to(sqlite3_vtab *base, int level) {
    return explained((table *)base, roll_back_changes(((table *)base)->changes, level));
}

int add_files_table(sqlite3 *connection) {
    /* With no xCreate, a database's own schema cannot make one. */
    static const sqlite3_module module = {
        .iVersion = 2, .xConnect = table_connect, .xBestIndex = table_plan,
        .xDisconnect = table_disconnect, .xOpen = cursor_open, .xClose = cursor_close,
        .xFilter = cursor_filter, .xNext = cursor_next, .xEof = cursor_is_done,
        .xColumn = cursor_column, .xUpdate = table_update, .xBegin = table_begin,
        .xCommit = table_commit, .xRollback = table_end, .xSavepoint = table_savepoint,
        .xRelease = table_release, .xRollbackTo = table_roll_back_to,
    };
    return sqlite3_create_module_v2(connection, "rescind_files", &module, NULL, NULL);
}

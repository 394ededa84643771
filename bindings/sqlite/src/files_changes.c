#include "files_changes.h"

#include <fcntl.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "locks.h"
#include "registry.h"

enum { BATCH_OPERATIONS = 512, BATCH_BYTES = 8 << 20 };
enum { PUT, SIZE, READ, LIST, EACH_REMOVED, EACH_WRITTEN, STATEMENTS };

static const char *const texts[STATEMENTS] = {
    [PUT] = "REPLACE INTO changes VALUES (?1, ?2)",
    [SIZE] = "SELECT length(data) FROM changes WHERE path = ?1",
    [READ] = "SELECT length(data), data FROM changes WHERE path = ?1",
    [LIST] = "SELECT path, typeof(data) = 'blob' FROM changes WHERE path >= ?1 ORDER BY path",
    [EACH_REMOVED] = "SELECT path FROM changes WHERE typeof(data) = 'null'",
    [EACH_WRITTEN] = "SELECT path, data FROM changes WHERE typeof(data) = 'blob' ORDER BY path",
};

struct changes {
    database *db;
    /* Null until the first transaction. */
    sqlite3 *rows;
    sqlite3_stmt *statements[STATEMENTS];
    /* How many savepoints are open, the start of the transaction among them. */
    int depth;
    /* A tree of `version`, and the database's count of endings when it was begun. */
    void *versions;
    uint64_t endings;
    /* Has an flock on the database's directory during a commit, and is otherwise -1. */
    int directory_fd;
};

typedef struct {
    uint64_t number;
    const char *whole;
} version;

changes *new_changes(database *db) {
    changes *self = calloc(1, sizeof *self);
    if (self) *self = (changes){.db = db, .directory_fd = -1};
    return self;
}

static void close_rows(changes *self) {
    for (int at = 0; at < STATEMENTS; at++) sqlite3_finalize(self->statements[at]);
    sqlite3_close(self->rows);
    tdestroy(self->versions, free);
    *self = (changes){.db = self->db, .directory_fd = -1};
}

void free_changes(changes *self) {
    close_rows(self);
    free(self);
}

/* The rows may have been rolled back, so the user's transaction must be too: an I/O error does that. */
static int checked(changes *self, int code) {
    if (code == SQLITE_OK || code == SQLITE_DONE) return SQLITE_OK;
    return refuse(SQLITE_IOERR, "keeping file changes until the commit: %s", sqlite3_errmsg(self->rows));
}

static int open_rows(changes *self) {
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    int code = sqlite3_open_v2("", &self->rows, flags, real_vfs->zName);
    if (code == SQLITE_OK)
        code = sqlite3_exec(self->rows, "CREATE TABLE changes (path UNIQUE, data)", NULL, NULL, NULL);
    for (int at = 0; code == SQLITE_OK && at < STATEMENTS; at++)
        code = sqlite3_prepare_v2(self->rows, texts[at], -1, &self->statements[at], NULL);
    if ((code = checked(self, code)) != SQLITE_OK) close_rows(self);
    return code;
}

static int on_savepoint(changes *self, const char *verb, int level) {
    char text[48];
    snprintf(text, sizeof text, "%s s%d", verb, level + 1);
    return checked(self, sqlite3_exec(self->rows, text, NULL, NULL, NULL));
}

int begin_changes(changes *self) {
    int code = self->rows ? SQLITE_OK : open_rows(self);
    return code == SQLITE_OK ? set_savepoint(self, -1) : code;
}

int set_savepoint(changes *self, int level) {
    int code = release_savepoint(self, level);
    /* The table may have joined a transaction that had savepoints already. */
    for (; code == SQLITE_OK && self->depth <= level + 1; self->depth++)
        code = on_savepoint(self, "SAVEPOINT", self->depth - 1);
    return code;
}

int release_savepoint(changes *self, int level) {
    if (level < 0 || level + 1 >= self->depth) return SQLITE_OK;
    self->depth = level + 1;
    return on_savepoint(self, "RELEASE", level);
}

int roll_back_changes(changes *self, int level) {
    if (level + 1 >= self->depth) return SQLITE_OK;
    self->depth = level + 2;
    return on_savepoint(self, "ROLLBACK TO", level);
}

void discard_changes(changes *self) {
    self->db->endings++;
    if (self->depth > 0 && sqlite3_exec(self->rows, "ROLLBACK", NULL, NULL, NULL) != SQLITE_OK)
        close_rows(self);
    self->depth = 0;
}

static sqlite3_stmt *with_path(changes *self, int which, const char *path) {
    sqlite3_bind_blob64(self->statements[which], 1, path, strlen(path), SQLITE_STATIC);
    return self->statements[which];
}

int put_change(changes *self, const char *path, const void *bytes, size_t size_bytes) {
    sqlite3_stmt *put = with_path(self, PUT, path);
    int code = sqlite3_bind_blob64(put, 2, bytes, size_bytes, SQLITE_STATIC);
    if (code == SQLITE_OK) sqlite3_step(put);
    return checked(self, code == SQLITE_OK ? sqlite3_reset(put) : code);
}

int find_change(changes *self, const char *path, change_kind *kind, sqlite3_int64 *size_bytes,
                sqlite3_context *contents) {
    *kind = UNCHANGED;
    if (self->depth == 0) return SQLITE_OK;
    sqlite3_stmt *find = with_path(self, contents ? READ : SIZE, path);
    if (sqlite3_step(find) == SQLITE_ROW)
        *kind = sqlite3_column_type(find, 0) == SQLITE_NULL ? REMOVED : WRITTEN;
    if (*kind == WRITTEN && size_bytes) *size_bytes = sqlite3_column_int64(find, 0);
    if (*kind == WRITTEN && contents) sqlite3_result_value(contents, sqlite3_column_value(find, 1));
    return checked(self, sqlite3_reset(find));
}

int list_written(changes *self, const char *directory, size_t most, path_list *list) {
    if (self->depth == 0) return SQLITE_OK;
    sqlite3_stmt *each = with_path(self, LIST, directory);
    int code = SQLITE_OK;
    for (size_t first = list->count;
         code == SQLITE_OK && list->count - first < most && sqlite3_step(each) == SQLITE_ROW;) {
        const char *path = (const char *)sqlite3_column_text(each, 0);
        if (path && strncmp(path, directory, strlen(directory)) != 0) break;
        if (sqlite3_column_int64(each, 1)) code = path ? add_path(list, path) : SQLITE_NOMEM;
    }
    int ended = checked(self, sqlite3_reset(each));
    return code == SQLITE_OK ? ended : code;
}

static int by_path(const void *one, const void *other) {
    return strcmp(((const version *)one)->whole, ((const version *)other)->whole);
}

static const version *noted_version(changes *self, const char *whole) {
    if (self->endings != self->db->endings) {
        tdestroy(self->versions, free);
        self->versions = NULL;
        self->endings = self->db->endings;
    }
    version **found = tfind(&(version){.whole = whole}, &self->versions, by_path);
    return found ? *found : NULL;
}

int note_version(changes *self, const char *path) {
    char whole[PATH_MAX];
    int code = path_from_root(self->db, path, whole);
    if (code != SQLITE_OK || noted_version(self, whole)) return code;
    version *new = malloc(sizeof *new + strlen(whole) + 1);
    if (new) *new = (version){version_at(self->db, whole), strcpy((char *)(new + 1), whole)};
    return new && tsearch(new, &self->versions, by_path) ? SQLITE_OK : (free(new), SQLITE_NOMEM);
}

static int check_version(changes *self, const char *whole) {
    const version *noted = noted_version(self, whole);
    if (!noted || noted->number == version_at(self->db, whole)) return SQLITE_OK;
    return refuse(SQLITE_IOERR, "another database or program has changed %s during this transaction, "
                                "which has been rolled back and can be tried again", whole);
}

/* Operations that share their syncs. Each owns its path and its data. */
typedef struct {
    shared_file *shared;
    rescind_transaction *handle;
    rescind_file_operation operations[BATCH_OPERATIONS];
    size_t count, size_bytes;
} batch;

static int flush(batch *self, int code) {
    if (code == SQLITE_OK && self->count > 0)
        code = file_result(self->shared, rescind_transaction_apply(self->handle, self->operations, self->count));
    while (self->count > 0) free((char *)self->operations[--self->count].path);
    self->size_bytes = 0;
    return code;
}

static int add(batch *self, uint32_t kind, const char *whole, const void *bytes, size_t size_bytes) {
    char *path = malloc(strlen(whole) + 1 + size_bytes);
    if (!path) return SQLITE_IOERR_NOMEM;
    char *data = stpcpy(path, whole) + 1;
    if (size_bytes > 0) memcpy(data, bytes, size_bytes);
    self->operations[self->count++] = (rescind_file_operation){
        .kind = kind, .mode = kind == RESCIND_FILE_MKDIR ? 0777 : 0, .path = path,
        .data = size_bytes > 0 ? data : NULL, .data_bytes = size_bytes};
    bool is_full = self->count == BATCH_OPERATIONS || (self->size_bytes += size_bytes) >= BATCH_BYTES;
    return is_full ? flush(self, SQLITE_OK) : SQLITE_OK;
}

/* Paths come in order, so a directory has been seen to if it is above the last path. A link in the
 * place of one makes its `mkdir` fail. */
static int add_parents(changes *self, batch *batch, char *whole, const char *last) {
    int code = SQLITE_OK;
    for (char *slash = whole; code == SQLITE_OK && (slash = strchr(slash + 1, '/'));) {
        if (strncmp(whole, last, slash - whole + 1) == 0) continue;
        entry_kind kind;
        *slash = 0;
        code = look_at(self->db, whole, &kind, NULL);
        if (code == SQLITE_OK && kind != ENTRY_DIRECTORY)
            code = add(batch, RESCIND_FILE_MKDIR, whole, NULL, 0);
        *slash = '/';
    }
    return code;
}

static int add_each(changes *self, batch *batch, int which) {
    sqlite3_stmt *each = self->statements[which];
    char whole[PATH_MAX], last[PATH_MAX] = "";
    int code = SQLITE_OK;
    while (code == SQLITE_OK && sqlite3_step(each) == SQLITE_ROW) {
        const char *path = (const char *)sqlite3_column_text(each, 0);
        entry_kind kind;
        code = path ? path_from_root(self->db, path, whole) : SQLITE_NOMEM;
        if (code == SQLITE_OK) code = check_version(self, whole);
        if (code == SQLITE_OK) code = look_at(self->db, whole, &kind, NULL);
        if (code != SQLITE_OK) break;
        if (which == EACH_REMOVED) {
            if (kind == ENTRY_FILE) code = add(batch, RESCIND_FILE_UNLINK, whole, NULL, 0);
        } else if (kind == ENTRY_OTHER) {
            code = refuse(SQLITE_IOERR, "another program has put a link or a device at %s", whole);
        } else if (kind == ENTRY_FILE || (code = add_parents(self, batch, whole, last)) == SQLITE_OK) {
            const void *bytes = sqlite3_column_blob(each, 1);
            size_t size_bytes = sqlite3_column_bytes(each, 1);
            code = bytes || size_bytes == 0 ? add(batch, RESCIND_FILE_REPLACE, whole, bytes, size_bytes)
                                            : SQLITE_NOMEM;
            strcpy(last, whole);
        }
    }
    int ended = checked(self, sqlite3_reset(each));
    return code == SQLITE_OK ? ended : code;
}

int apply_changes(changes *self, rescind_transaction *handle) {
    self->directory_fd = open(self->db->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (self->directory_fd < 0 || !take_flock(self->directory_fd, true))
        return system_failure("waiting for another commit of files in", self->db->directory);
    batch *operations = malloc(sizeof *operations);
    if (!operations) return SQLITE_IOERR_NOMEM;
    operations->shared = self->db->shared;
    operations->handle = handle;
    operations->count = operations->size_bytes = 0;
    int code = add_each(self, operations, EACH_REMOVED);
    code = flush(operations, code == SQLITE_OK ? add_each(self, operations, EACH_WRITTEN) : code);
    free(operations);
    return code;
}

void release_files(changes *self) {
    if (self->directory_fd >= 0) drop_flock(self->directory_fd);
    self->directory_fd = -1;
}

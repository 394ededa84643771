#include "super_journal.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "journal.h"
#include "registry.h"
#include "transaction.h"

/* A commit makes, fills and deletes its super-journal without leaving its thread. */
static _Thread_local struct {
    char path[PATH_MAX];
    database *first;
} super;

static int list_journal(sqlite3_file *file, const void *path, int size_bytes, sqlite3_int64 offset) {
    (void)file, (void)size_bytes;
    database *db = database_named(path);
    if (offset == 0) super.first = db;
    return db ? SQLITE_OK : refuse_other_vfs();
}

static int close_super_journal(sqlite3_file *file) {
    (void)file;
    return SQLITE_OK;
}

void open_super_journal(const char *path, sqlite3_file *file) {
    static const sqlite3_io_methods methods = {
        .iVersion = 1, .xClose = close_super_journal, .xWrite = list_journal,
        .xFileControl = no_control, .xDeviceCharacteristics = is_sequential,
    };
    snprintf(super.path, sizeof super.path, "%s", path);
    file->pMethods = &methods;
}

bool is_own_super_journal(const char *path) { return strcmp(path, super.path) == 0; }

int delete_super_journal(bool commits) {
    super.path[0] = 0;
    return commits ? commit_transaction(super.first) : SQLITE_OK;
}

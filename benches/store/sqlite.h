/* SQLite with its default cache, with a rollback journal and with a write-ahead log. */
#include <pthread.h>
#include <sqlite3.h>

#include "values.h"

static struct {
    sqlite3 *database;
    sqlite3_stmt *update, *select;
} sqlite;

static void sqlite_run(const char *statement) {
    CHECK(sqlite3_exec(sqlite.database, statement, NULL, NULL, NULL) == SQLITE_OK);
}

static sqlite3_stmt *sqlite_prepare(const char *text) {
    sqlite3_stmt *statement;
    CHECK(sqlite3_prepare_v2(sqlite.database, text, -1, &statement, NULL) == SQLITE_OK);
    return statement;
}

static void sqlite_open(bool syncs) {
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX;
    CHECK(sqlite3_open_v2("database", &sqlite.database, flags, NULL) == SQLITE_OK);
    sqlite_run(syncs ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = OFF");
    sqlite.update = sqlite_prepare("UPDATE pairs SET value = ?2 WHERE key = ?1");
    sqlite.select = sqlite_prepare("SELECT value FROM pairs WHERE key = ?1");
}

static void sqlite_close(void) {
    sqlite3_finalize(sqlite.update), sqlite3_finalize(sqlite.select);
    sqlite.update = sqlite.select = NULL;
    CHECK(sqlite3_close(sqlite.database) == SQLITE_OK);
}

static void sqlite_put(uint64_t key, uint64_t version) {
    unsigned char value[VALUE_BYTES];
    make_value(value, key, version);
    sqlite3_bind_int64(sqlite.update, 1, (sqlite3_int64)key);
    sqlite3_bind_blob(sqlite.update, 2, value, VALUE_BYTES, SQLITE_STATIC);
    CHECK(sqlite3_step(sqlite.update) == SQLITE_DONE && sqlite3_reset(sqlite.update) == SQLITE_OK);
}

static void sqlite_fill(size_t keys, const char *journal_mode) {
    CHECK(sqlite3_open("database", &sqlite.database) == SQLITE_OK);
    sqlite_run(journal_mode);
    sqlite_run("BEGIN; CREATE TABLE pairs (key INTEGER PRIMARY KEY, value BLOB)");
    sqlite.update = sqlite_prepare("INSERT INTO pairs VALUES (?1, ?2)");
    for (size_t key = 0; key < keys; key++) sqlite_put(key, 0);
    sqlite_run("COMMIT");
    sqlite_close();
}

static void journal_fill(size_t keys) { sqlite_fill(keys, "PRAGMA journal_mode = DELETE"); }

static void wal_fill(size_t keys) { sqlite_fill(keys, "PRAGMA journal_mode = WAL"); }

static void sqlite_change(size_t count, size_t keys) {
    sqlite_run("BEGIN");
    for (size_t i = 0; i < count; i++) sqlite_put(i % keys, i + 1);
}

static void sqlite_rollback(void) { sqlite_run("ROLLBACK"); }

static void sqlite_expect(size_t key, uint64_t version) {
    sqlite3_bind_int64(sqlite.select, 1, (sqlite3_int64)key);
    CHECK(sqlite3_step(sqlite.select) == SQLITE_ROW);
    const void *value = sqlite3_column_blob(sqlite.select, 0);
    check_value(value, (size_t)sqlite3_column_bytes(sqlite.select, 0), key, version);
    sqlite3_reset(sqlite.select);
}

static void sqlite_read(size_t key) { sqlite_expect(key, 0); }

/* SQLite has one writer at a time, and a mutex hands over faster than its busy handler. */
static void sqlite_commit_each(uint64_t key, uint64_t count) {
    static pthread_mutex_t writer = PTHREAD_MUTEX_INITIALIZER;
    for (uint64_t version = 1; version <= count; version++) {
        pthread_mutex_lock(&writer);
        sqlite_put(key, version);
        pthread_mutex_unlock(&writer);
    }
}

static const engine JOURNAL = {"SQLite journal", journal_fill, sqlite_open, sqlite_change,
                               sqlite_rollback,  sqlite_read,  NULL,        sqlite_close};
static const engine WAL = {"SQLite WAL",    wal_fill,    sqlite_open, sqlite_change,
                           sqlite_rollback, sqlite_read, NULL,        sqlite_close};
static const committer JOURNAL_COMMITS = {&JOURNAL, sqlite_commit_each, sqlite_expect};
static const committer WAL_COMMITS = {&WAL, sqlite_commit_each, sqlite_expect};

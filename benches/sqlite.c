/* The VFS beside the same SQLite with a rollback journal and with WAL. An argument picks one part:
 * update, rtree, commits, reads or wait. */
#include <sqlite3.h>
#include <sys/mman.h>

#include "scratch.h"
#include "timing.h"

enum { JOURNAL, WAL, RESCIND, MODES };
enum { ROUNDS = 5 };

static const char *const names[MODES] = {"journal", "wal", "rescind"};
static bool is_power;

static void run(sqlite3 *db, const char *sql) {
    if (sqlite3_exec(db, sql, NULL, NULL, NULL) == SQLITE_OK) return;
    fprintf(stderr, "%s: %s\n", sql, sqlite3_errmsg(db));
    exit(1);
}

static int64_t number(sqlite3 *db, const char *sql) {
    sqlite3_stmt *statement;
    CHECK(sqlite3_prepare_v2(db, sql, -1, &statement, NULL) == SQLITE_OK);
    CHECK(sqlite3_step(statement) == SQLITE_ROW);
    int64_t value = sqlite3_column_int64(statement, 0);
    CHECK(sqlite3_finalize(statement) == SQLITE_OK);
    return value;
}

static int64_t first_read(sqlite3 *db) { return number(db, "SELECT n FROM t WHERE id = 777"); }

static sqlite3 *connect_to(int mode) {
    char uri[100];
    sprintf(uri, "file:%s.db?vfs=%s&durability=%s", names[mode], mode == RESCIND ? "rescind" : "unix",
            is_power ? "power" : "process");
    sqlite3 *db;
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_URI;
    CHECK(sqlite3_open_v2(uri, &db, flags, NULL) == SQLITE_OK);
    sqlite3_busy_timeout(db, 600000);
    run(db, is_power ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = OFF");
    return db;
}

static void disconnect(sqlite3 *db) { CHECK(sqlite3_close(db) == SQLITE_OK); }

static void make_tables(int rows) {
    char sql[300];
    sprintf(sql,
            "CREATE TABLE t (id INTEGER PRIMARY KEY, n, pad);"
            "WITH RECURSIVE s(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM s WHERE id < %d)"
            "INSERT INTO t SELECT id, 1000, printf('%%100d', id) FROM s", rows);
    for (int mode = 0; mode < MODES; mode++) {
        sqlite3 *db = connect_to(mode);
        run(db, sql);
        if (mode == WAL) run(db, "PRAGMA journal_mode = WAL");
        disconnect(db);
    }
}

static void heading(const char *title) {
    printf("\n%-52s %12s %12s %12s %10s %9s\n", title, "journal", "WAL", "rescind", "x journal", "x WAL");
}

static void row(const char *work, double rounds[MODES][ROUNDS]) {
    double middle[MODES];
    printf("%-52s", work);
    for (int mode = 0; mode < MODES; mode++) print_duration(middle[mode] = median(rounds[mode], ROUNDS));
    printf(" %9.2fx %8.2fx\n", middle[JOURNAL] / middle[RESCIND], middle[WAL] / middle[RESCIND]);
    fflush(stdout);
}

static const char update[] = "BEGIN; UPDATE t SET n = n + 1";

static void be_killed_in_an_update(int mode) {
    pid_t child = fork();
    if (child == 0) run(connect_to(mode), update), raise(SIGKILL);
    await_kill(child);
}

static void time_updates(int rows) {
    enum { FORWARD, ROLLBACK, ROLLBACK_ALL, RECOVERY, RECOVERY_ALL, COMMIT, FIGURES };
    double seconds[FIGURES][MODES][ROUNDS];
    make_tables(rows);
    for (int round = 0; round < ROUNDS; round++)
        for (int mode = 0; mode < MODES; mode++) {
            int64_t value = 1000 + round;
            sync();
            sqlite3 *db = connect_to(mode);
            double start = now_seconds();
            run(db, update);
            seconds[FORWARD][mode][round] = now_seconds() - start;
            start = now_seconds();
            run(db, "ROLLBACK");
            CHECK(first_read(db) == value);
            seconds[ROLLBACK][mode][round] = now_seconds() - start;
            disconnect(db);
            seconds[ROLLBACK_ALL][mode][round] = now_seconds() - start;

            be_killed_in_an_update(mode);
            start = now_seconds();
            CHECK(first_read(db = connect_to(mode)) == value);
            seconds[RECOVERY][mode][round] = now_seconds() - start;
            disconnect(db);
            seconds[RECOVERY_ALL][mode][round] = now_seconds() - start;

            sync();
            /* A connection that is in use has its schema, and in WAL mode its log, already. */
            run(db = connect_to(mode), "UPDATE t SET n = 0 WHERE id = 1");
            start = now_seconds();
            run(db, update), run(db, "COMMIT");
            seconds[COMMIT][mode][round] = now_seconds() - start;
            CHECK(number(db, "SELECT sum(n) FROM t") == (value + 1) * (rows - 1) + 1);
            disconnect(db);
        }
    char title[100];
    sprintf(title, "UPDATE of %d rows, %s", rows, is_power ? "power" : "process");
    heading(title);
    row("the UPDATE", seconds[FORWARD]);
    row("ROLLBACK and the first read", seconds[ROLLBACK]);
    row("  to the end of the drain and the close", seconds[ROLLBACK_ALL]);
    row("open after a kill and the first read", seconds[RECOVERY]);
    row("  to the end of the drain and the close", seconds[RECOVERY_ALL]);
    row("the UPDATE and its COMMIT", seconds[COMMIT]);
}

/* An R-tree that has been written to keeps a blob handle open until the transaction ends. */
static void time_rtree_rollbacks(int rows) {
    double seconds[MODES][ROUNDS];
    make_tables(rows);
    for (int round = 0; round < ROUNDS; round++)
        for (int mode = 0; mode < MODES; mode++) {
            sqlite3 *db = connect_to(mode);
            run(db, "CREATE VIRTUAL TABLE IF NOT EXISTS boxes USING rtree (id, low, high)");
            sync();
            run(db, update), run(db, "INSERT INTO boxes VALUES (1, 2, 3)");
            double start = now_seconds();
            run(db, "ROLLBACK");
            CHECK(first_read(db) == 1000);
            seconds[mode][round] = now_seconds() - start;
            CHECK(number(db, "SELECT count(*) FROM boxes") == 0);
            disconnect(db);
        }
    row("ROLLBACK after a write to an R-tree too, process", seconds);
}

/* Runs a statement with each of `count` ids, and gives the time of one and the sum of the rows. */
static double time_each(sqlite3 *db, const char *sql, int count, int rows, int64_t *sum) {
    sqlite3_stmt *statement;
    CHECK(sqlite3_prepare_v2(db, sql, -1, &statement, NULL) == SQLITE_OK);
    double start = now_seconds();
    *sum = 0;
    for (int64_t at = 0; at < count; at++) {
        sqlite3_bind_int64(statement, 1, 1 + at * 7919 % rows);
        if (sqlite3_step(statement) == SQLITE_ROW) *sum += sqlite3_column_int64(statement, 0);
        CHECK(sqlite3_reset(statement) == SQLITE_OK);
    }
    double seconds = now_seconds() - start;
    sqlite3_finalize(statement);
    return seconds / count;
}

static void time_commits(int rows) {
    int count = smoke_run() ? 20 : is_power ? 400 : 10000;
    double seconds[MODES][ROUNDS];
    make_tables(rows);
    for (int round = 0; round < ROUNDS; round++)
        for (int mode = 0; mode < MODES; mode++) {
            int64_t unused;
            sync();
            sqlite3 *db = connect_to(mode);
            seconds[mode][round] = time_each(db, "UPDATE t SET n = n + 1 WHERE id = ?", count, rows, &unused);
            CHECK(number(db, "SELECT sum(n - 1000) FROM t") == (round + 1) * count);
            disconnect(db);
        }
    row(is_power ? "a one-row commit, power" : "a one-row commit, process", seconds);
}

static void time_reads(int rows) {
    int count = rows / 5;
    double point[MODES][ROUNDS], scan[MODES][ROUNDS];
    make_tables(rows);
    for (int round = 0; round < ROUNDS; round++)
        for (int mode = 0; mode < MODES; mode++) {
            int64_t sum;
            sqlite3 *db = connect_to(mode);
            point[mode][round] = time_each(db, "SELECT n FROM t WHERE id = ?", count, rows, &sum);
            CHECK(sum == 1000LL * count);
            scan[mode][round] = time_each(db, "SELECT sum(n) FROM t WHERE ?", 3, rows, &sum);
            CHECK(sum == 3000LL * rows);
            disconnect(db);
        }
    row("reading one row, with nothing pending", point);
    row("reading every row", scan);
}

static void time_a_readers_wait(int rows) {
    double seconds[MODES][ROUNDS];
    volatile double *longest = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    make_tables(rows);
    for (int round = 0; round < ROUNDS; round++)
        for (int mode = 0; mode < MODES; mode++) {
            *longest = 0;
            pid_t reader = fork();
            for (sqlite3 *db = reader ? NULL : connect_to(mode); db; usleep(1000)) {
                double start = now_seconds();
                bool has_changed = first_read(db) > 1000 + round;
                if (now_seconds() - start > *longest) *longest = now_seconds() - start;
                if (has_changed) raise(SIGKILL);
            }
            while (*longest == 0) usleep(1000);
            sqlite3 *db = connect_to(mode);
            run(db, update), run(db, "COMMIT");
            await_kill(reader);
            seconds[mode][round] = *longest;
            disconnect(db);
        }
    row(is_power ? "a reader's longest wait in an UPDATE, power" : "the same, process", seconds);
}

static void in_scratch(void (*work)(int), int rows, bool power) {
    char *root = enter_scratch();
    is_power = power;
    work(smoke_run() ? 10000 : rows);
    leave_scratch(root);
}

int main(int count, char **arguments) {
    const char *parts = count > 1 ? arguments[1] : "update rtree commits reads wait";
    sqlite3 *db;
    CHECK(sqlite3_open(":memory:", &db) == SQLITE_OK && sqlite3_enable_load_extension(db, 1) == SQLITE_OK);
    CHECK(sqlite3_load_extension(db, "build/lib/rescind_sqlite.so", NULL, NULL) == SQLITE_OK);
    disconnect(db);

    int sizes[] = {10000, count > 2 ? atoi(arguments[2]) : (int)scaled(4000000)};
    for (int at = 0; at < 4 && strstr(parts, "update"); at++) in_scratch(time_updates, sizes[at % 2], at / 2);
    heading("1,000,000 rows");
    if (strstr(parts, "rtree")) in_scratch(time_rtree_rollbacks, 1000000, false);
    for (int power = 1; power >= 0 && strstr(parts, "commits"); power--) in_scratch(time_commits, 1000000, power);
    if (strstr(parts, "reads")) in_scratch(time_reads, 1000000, false);
    for (int power = 1; power >= 0 && strstr(parts, "wait"); power--) in_scratch(time_a_readers_wait, 1000000, power);
    return 0;
}

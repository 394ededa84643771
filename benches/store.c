/* The store beside Berkeley DB and SQLite. An argument picks one part: flat, peers or commits. */
#include "store/berkeley.h"
#include "store/host.h"
#include "store/sqlite.h"

static const engine *const ENGINES[] = {&HOST, &BERKELEY, &JOURNAL, &WAL};

static void curves(void) {
    size_t sizes[] = {200, 2000, 16000, 128000, scaled(1000000)}, size_count = smoke_run() ? 2 : 5;
    fill_engines(ENGINES, 1, sizes[size_count - 1]);
    print_point_heading("store: rollback and recovery");
    for (int variant = 0; variant < 4; variant++)
        for (ending ending = ROLLBACK; ending <= POWER_CUT; ending++) {
            workload work = {.one_key = variant & 1, .syncs = variant & 2, .ending = ending};
            if (ending == POWER_CUT && (work.one_key || !work.syncs)) continue;
            size_t first = ending == ROLLBACK ? 0 : 1;
            point points[5];
            for (size_t at = first; at < size_count; at++)
                work.count = sizes[at], measure(ENGINES, 1, work, &points[at]);
            if (ending != POWER_CUT) report_flat(&points[first], &points[size_count - 1]);
        }
}

static void peers(void) {
    size_t sizes[] = {2000, 16000, 128000};
    point points[2][4];
    print_point_heading("store: beside its peers");
    for (size_t at = 0; at < (smoke_run() ? 1 : 3); at++) {
        fill_engines(ENGINES, 4, sizes[at]);
        for (ending ending = ROLLBACK; ending <= KILL; ending++)
            measure(ENGINES, 4, (workload){.count = sizes[at], .ending = ending}, points[ending]);
    }
    report_heading("store: the largest of those");
    for (int peer = 1; peer < 4; peer++) {
        char row[100];
        bool is_wal = ENGINES[peer] == &WAL;
        snprintf(row, sizeof row, "rollback and first read / %s", ENGINES[peer]->name);
        report(row, points[ROLLBACK][peer].first_read, points[ROLLBACK][0].first_read,
               is_wal ? 1 : 100);
        snprintf(row, sizeof row, "open after a kill and first read / %s", ENGINES[peer]->name);
        report(row, points[KILL][peer].first_read, points[KILL][0].first_read, is_wal ? 10 : 100);
        snprintf(row, sizeof row, "forward work and the whole drain / %s", ENGINES[peer]->name);
        report(row, points[ROLLBACK][peer].total, points[ROLLBACK][0].total, is_wal ? 1.5 : 2);
    }
}

/* Far enough apart that no two writers share a page in any engine. */
enum { MOST_WRITERS = 8, KEY_SPACING = 200 };

typedef struct {
    const committer *committer;
    uint64_t key, count;
    pthread_t thread;
} writer;

static void *write_all(void *argument) {
    writer *self = argument;
    self->committer->commit_each(self->key, self->count);
    return NULL;
}

/* Seconds a commit. */
static double time_commits(const committer *committer, bool syncs, size_t writer_count,
                           size_t commits, double *syncs_each) {
    writer writers[MOST_WRITERS];
    CHECK(chdir(committer->engine->name) == 0);
    committer->engine->open(syncs);
    uint64_t syncs_before = store ? counters_of(store).syncs : 0;
    double start = now_seconds();
    for (size_t i = 0; i < writer_count; i++) {
        writers[i] = (writer){committer, i * KEY_SPACING, commits / writer_count, 0};
        CHECK(pthread_create(&writers[i].thread, NULL, write_all, &writers[i]) == 0);
    }
    for (size_t i = 0; i < writer_count; i++) CHECK(pthread_join(writers[i].thread, NULL) == 0);
    double seconds = now_seconds() - start;
    if (store) *syncs_each = (double)(counters_of(store).syncs - syncs_before) / (double)commits;
    for (size_t i = 0; i < writer_count; i++) committer->expect(writers[i].key, writers[i].count);
    committer->engine->close();
    CHECK(chdir("..") == 0);
    return seconds / (double)commits;
}

static void small_commits(void) {
    fill_engines(ENGINES, 4, MOST_WRITERS * KEY_SPACING);
    report_heading("store: a commit of one value");
    for (int syncs = 0; syncs < 2; syncs++)
        for (size_t writers = 1; writers <= MOST_WRITERS; writers *= MOST_WRITERS) {
            const committer *peers[] = {syncs ? &JOURNAL_COMMITS : &BERKELEY_COMMITS, &WAL_COMMITS};
            size_t commits = smoke_run() ? 16 : scaled(syncs ? 800 : 100000);
            double theirs[2][CURVE_ROUNDS], ours[CURVE_ROUNDS], syncs_each = 0;
            for (int round = 0; round < CURVE_ROUNDS; round++) {
                for (int at = 0; at < 2; at++)
                    theirs[at][round] = time_commits(peers[at], syncs, writers, commits, &syncs_each);
                ours[round] = time_commits(&HOST_COMMITS, syncs, writers, commits, &syncs_each);
            }
            for (int at = 0; at < 2; at++) {
                char row[100];
                snprintf(row, sizeof row, "%s, %zu writing, %.2f log syncs each / %s",
                         syncs ? "power" : "process", writers, syncs_each, peers[at]->engine->name);
                report(row, median(theirs[at], CURVE_ROUNDS), median(ours, CURVE_ROUNDS), !at);
            }
        }
}

int main(int count, char **arguments) {
    char *scratch = enter_scratch();
    if (count < 2 || strcmp(arguments[1], "flat") == 0) curves();
    if (count < 2 || strcmp(arguments[1], "peers") == 0) peers();
    if (count < 2 || strcmp(arguments[1], "commits") == 0) small_commits();
    leave_scratch(scratch);
    return 0;
}

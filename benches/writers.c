/* Many users of one store at once. An argument picks one part: pulls, replace, processes or drain. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "baselines/files.h"
#include "scratch.h"
#include "timing.h"

enum { ROUNDS = 5, MOST_PROCESSES = 8, FILE_BYTES = 1024 };

static rescind_store *store;

static rescind_transaction *log_pages(uint64_t first, uint64_t count) {
    static const char page[100];
    rescind_transaction *transaction;
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
    for (uint64_t key = first, position; key < first + count; key++) {
        rescind_undo_new_record image = {&key, 1, page, sizeof page, 0, RESCIND_KIND_PAGE_IMAGE, 0};
        CHECK_STORE(rescind_transaction_append(transaction, &image, &position));
        if (count == 1) CHECK_STORE(rescind_store_flush(store, position));
    }
    return transaction;
}

static void *pull_nothing(void *count) {
    rescind_batch batch;
    for (uint64_t key = 0; key < *(uint64_t *)count; key++) {
        CHECK_STORE(rescind_store_pull(store, RESCIND_SCOPE_KEY, key, 1, &batch));
        CHECK(batch.count == 0);
    }
    return NULL;
}

static void pulls(void) {
    uint64_t count = smoke_run() ? 1000 : 10000000;
    store = open_store(RESCIND_DURABILITY_PROCESS, 0);
    report_heading("writers: a pull that finds nothing, beside 15 ns");
    for (int is_busy = 0; is_busy < 2; is_busy++) {
        rescind_transaction *other = log_pages(count, is_busy ? 100 : 0);
        for (size_t thread_count = 1; thread_count <= 2; thread_count++) {
            double rounds[ROUNDS];
            for (int round = 0; round < ROUNDS; round++) {
                pthread_t threads[2];
                double start = now_seconds();
                for (size_t i = 0; i < thread_count; i++)
                    CHECK(pthread_create(&threads[i], NULL, pull_nothing, &count) == 0);
                for (size_t i = 0; i < thread_count; i++) CHECK(pthread_join(threads[i], NULL) == 0);
                rounds[round] = (now_seconds() - start) / (double)count;
            }
            char row[100];
            snprintf(row, sizeof row, "%zu pulling, %s", thread_count,
                     is_busy ? "100 other keys taken" : "idle store");
            report(row, 15e-9, median(rounds, ROUNDS), 1);
        }
        CHECK_STORE(rescind_transaction_commit(other));
    }
    CHECK_STORE(rescind_store_close(store));
}

/* How each process changes its own file. A kind of 0 is write, fsync, rename, fsync. */
typedef struct {
    uint32_t kind, durability;
    size_t count;
} job;

static void change_own_file(job job, int number, atomic_int *ready, int processes) {
    char directory[16], data[FILE_BYTES] = "", found[FILE_BYTES];
    file_name name;
    snprintf(directory, sizeof directory, "%d", number);
    snprintf(name, sizeof name, "%d/file", number);
    store = open_store(job.durability, 0);
    for (++*ready; *ready <= processes;) sched_yield();
    for (size_t i = 1; i <= job.count; i++) {
        rescind_file_operation change = {.kind = job.kind, .path = name, .data = data, .data_bytes = sizeof data};
        rescind_transaction *transaction;
        memcpy(data, &i, sizeof i);
        if (job.kind == 0) {
            CHECK(replace_each_o2(directory, &name, 1, data, sizeof data) == 0);
            continue;
        }
        CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
        CHECK_STORE(rescind_transaction_apply(transaction, &change, 1));
        CHECK_STORE(rescind_transaction_commit(transaction));
    }
    int file = open(name, O_RDONLY);
    CHECK(read(file, found, sizeof found) == sizeof found && memcmp(found, data, sizeof data) == 0);
    _exit(0);
}

/* Seconds for each change, with so many processes at work. */
static double time_changes(job job, int processes, double *syncs_each) {
    atomic_int *ready = mmap(NULL, sizeof *ready, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    rescind_store *watcher = open_store(job.durability, RESCIND_OPEN_NO_WORKER);
    for (int number = 0; number < processes; number++)
        if (fork() == 0) change_own_file(job, number, ready, processes);
    while (*ready < processes) usleep(100);
    double changes = (double)job.count * processes, syncs = (double)counters_of(watcher).syncs;
    double start = now_seconds();
    ++*ready;
    for (int status, number = 0; number < processes; number++) CHECK(wait(&status) > 0 && status == 0);
    double seconds = now_seconds() - start;
    if (syncs_each) *syncs_each = ((double)counters_of(watcher).syncs - syncs) / changes;
    CHECK_STORE(rescind_store_close(watcher));
    CHECK(munmap(ready, sizeof *ready) == 0);
    return seconds / changes;
}

static void replace(void) {
    job ours = {RESCIND_FILE_REPLACE, RESCIND_DURABILITY_POWER, smoke_run() ? 5 : 400}, plain = ours;
    double times[2][2][ROUNDS], syncs[2];
    plain.kind = 0;
    for (int round = 0; round < ROUNDS; round++)
        for (int many = 0; many < 2; many++) {
            times[many][0][round] = time_changes(plain, many ? MOST_PROCESSES : 1, NULL);
            times[many][1][round] = time_changes(ours, many ? MOST_PROCESSES : 1, &syncs[many]);
        }
    report_heading("writers: durably replace a 1 KB file");
    for (int many = 0; many < 2; many++) {
        char row[100];
        snprintf(row, sizeof row, "%s, %.2f syncs each / write, fsync, rename, fsync", many ? "eight" : "one", syncs[many]);
        report(row, median(times[many][0], ROUNDS), median(times[many][1], ROUNDS), many ? 0 : 1 / 1.7);
    }
    report("eight processes / one", median(times[0][1], ROUNDS), median(times[1][1], ROUNDS), 3);
}

static void processes(void) {
    report_heading("writers: two processes / one, at process durability");
    for (int replaces = 0; replaces < 2; replaces++) {
        job job = {replaces ? RESCIND_FILE_REPLACE : RESCIND_FILE_WRITE, RESCIND_DURABILITY_PROCESS,
                   smoke_run() ? 20 : replaces ? 5000 : 50000};
        double one[ROUNDS], two[ROUNDS];
        for (int round = 0; round < ROUNDS; round++)
            one[round] = time_changes(job, 1, NULL), two[round] = time_changes(job, 2, NULL);
        report(replaces ? "replace and commit" : "write and commit", median(one, ROUNDS), median(two, ROUNDS), 1.6);
    }
}

static atomic_bool is_drained;

static void *drain_all(void *count) {
    rescind_batch batch;
    do {
        CHECK_STORE(rescind_store_pull(store, RESCIND_SCOPE_ANY, 0, 1024, &batch));
        *(uint64_t *)count += batch.count;
    } while (batch.count != 0 && rescind_batch_confirm(&batch, batch.count) == RESCIND_OK);
    is_drained = true;
    return NULL;
}

/* Of up to `*count` commits, which ends as the number that there was time for. */
static double commit_percentile(size_t *count, bool until_drained) {
    double *times = malloc(*count * sizeof *times);
    size_t done = 0;
    do {
        double start = now_seconds();
        CHECK_STORE(rescind_transaction_commit(log_pages(UINT64_MAX - 1, 1)));
        times[done++] = now_seconds() - start;
    } while (done < *count && !(until_drained && is_drained));
    qsort(times, *count = done, sizeof *times, compare_seconds);
    double percentile = times[done * 99 / 100];
    free(times);
    return percentile;
}

static void drain(void) {
    uint64_t records = smoke_run() ? 2000 : scaled(1000000);
    report_heading("writers: a commit's 99th percentile, idle / during a drain");
    for (int syncs = 0; syncs < 2; syncs++) {
        double idle[ROUNDS], busy[ROUNDS];
        store = open_store(syncs ? RESCIND_DURABILITY_POWER : RESCIND_DURABILITY_PROCESS, 0);
        for (int round = 0; round < ROUNDS; round++) {
            size_t commits = records;
            uint64_t drained = 0;
            pthread_t drainer;
            CHECK_STORE(rescind_transaction_rollback(log_pages(0, records), false));
            is_drained = false;
            CHECK(pthread_create(&drainer, NULL, drain_all, &drained) == 0);
            busy[round] = commit_percentile(&commits, true);
            CHECK(pthread_join(drainer, NULL) == 0 && drained == records);
            idle[round] = commit_percentile(&commits, false);
        }
        report(syncs ? "power" : "process", median(idle, ROUNDS), median(busy, ROUNDS), 1 / 3.0);
        CHECK_STORE(rescind_store_close(store));
    }
}

int main(int count, char **arguments) {
    char *scratch = enter_scratch(), name[16], data[FILE_BYTES] = "";
    for (int number = 0; number < MOST_PROCESSES; number++) {
        snprintf(name, sizeof name, "%d", number);
        CHECK(mkdir(name, 0755) == 0);
        put_file(strcat(name, "/file"), data, sizeof data);
    }
    if (count < 2 || strcmp(arguments[1], "pulls") == 0) pulls();
    if (count < 2 || strcmp(arguments[1], "replace") == 0) replace();
    if (count < 2 || strcmp(arguments[1], "processes") == 0) processes();
    if (count < 2 || strcmp(arguments[1], "drain") == 0) drain();
    leave_scratch(scratch);
    return 0;
}

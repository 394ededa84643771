/* Time and peak memory of each piece at its benchmark's size, and at ten times that. There is no
 * baseline, and each job runs once, in a process of its own. */
#include <sys/resource.h>

#include "skewed_pool.h"
#include "store/host.h"

static double start;

static void time_from_here(void) { start = now_seconds(); }

static void lap(const char *what) {
    printf("  %s", what);
    print_duration(now_seconds() - start);
    time_from_here();
}

static void pool(size_t count) {
    skewed_pool p = new_pool((uint32_t)count);
    truncation cut = {id_of(add_relations(&p, 1, 8)), {0, 0, 0}};
    fill_and_scatter(&p);
    time_from_here();
    CHECK(ask_truncate(&p, NULL, &cut, p.expected, NULL) == 8);
    lap("scan");
    rescind_pool_index *index = new_index(&p);
    lap("build the index");
    size_t found = ask_truncate(&p, index, &cut, p.found, NULL);
    lap("ask it");
    check_same(p.expected, 8, p.found, found);
}

static void undo(size_t count) {
    unsigned char value[VALUE_BYTES];
    rescind_undo_walk walks[8] = {{0}};
    rescind_undo_record step[32];
    rescind_undo_log *log;
    size_t size_bytes, found, applied, total = 0;
    CHECK_OK(rescind_undo_log_size(count, count * VALUE_BYTES, &size_bytes));
    CHECK_OK(rescind_undo_log_init(aligned_memory(size_bytes), size_bytes, &log));
    time_from_here();
    for (uint64_t key = 0; key < count; key++) {
        rescind_undo_new_record image = {&key, 1, value, VALUE_BYTES, 0, RESCIND_KIND_PAGE_IMAGE,
                                         0};
        make_value(value, key, 0);
        CHECK_OK(rescind_undo_log_append(log, walks[key % 8].xid = key % 8, &image,
                                         &walks[key % 8].head));
    }
    lap("append");
    for (int chain = 0; chain < 8; chain++) do {
            CHECK_OK(rescind_undo_walk_next(log, &walks[chain], step, 32, &found, NULL));
            for (size_t at = 0; at < found; at++, total++) {
                CHECK_OK(rescind_undo_apply_page(step + at, 1, value, VALUE_BYTES, &applied));
                check_value(value, VALUE_BYTES, step[at].keys[0], 0);
            }
        } while (found);
    lap("apply");
    CHECK(total == count);
}

static void prepared(size_t open) {
    rescind_prepared *table;
    rescind_prepared_removed removed;
    size_t size_bytes;
    CHECK_OK(rescind_prepared_size(open + 1, &size_bytes));
    CHECK_OK(rescind_prepared_init(aligned_memory(size_bytes), size_bytes, open + 1, 1, &table));
    time_from_here();
    for (uint64_t xid = 1; xid <= 31 * open; xid++) {
        CHECK_OK(rescind_prepared_replay(table, xid, &xid, 8, xid, xid, 0,
                                         RESCIND_PREPARED_LOGGED));
        if (xid <= open) continue;
        CHECK_OK(rescind_prepared_remove(table, xid - open, &removed));
        CHECK(removed.start == xid - open);
    }
    lap("replay 30 pairs for each");
}

static void pages(size_t count) {
    HOST.fill(count);
    point found = run_once(&HOST, (workload){.count = count, .ending = KILL});
    printf("  forward"), print_duration(found.forward);
    printf("  open and first read"), print_duration(found.first_read);
    printf("  drain"), print_duration(found.drained);
    printf("  heap %.0f KB", found.heap_bytes / 1024);
}

static void files(size_t count) {
    char name[24];
    rescind_file_operation change = {.kind = RESCIND_FILE_CHMOD, .path = name, .mode = 0600};
    rescind_transaction *transaction;
    umask(022);
    for (size_t i = 0; i < count; i++) sprintf(name, "%zu", i), put_file(name, "", 0);
    store = open_store(RESCIND_DURABILITY_PROCESS, 0);
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
    time_from_here();
    for (size_t i = 0; i < count; i++) {
        sprintf(name, "%zu", i);
        CHECK_STORE(rescind_transaction_apply(transaction, &change, 1));
    }
    lap("forward");
    CHECK_STORE(rescind_transaction_rollback(transaction, false));
    CHECK_STORE(rescind_store_settle(store, "0"));
    CHECK(mode_of("0") == 0644);
    lap("rollback and first read");
    CHECK_STORE(rescind_store_drain(store));
    lap("drain");
    printf("  heap %.0f KB", heap_bytes() / 1024);
    for (size_t i = 0; i < count; i++) {
        sprintf(name, "%zu", i);
        CHECK(mode_of(name) == 0644);
    }
}

int main(void) {
    const struct {
        const char *name;
        void (*run)(size_t);
        size_t size;
    } jobs[] = {{"descriptors", pool, 3145728},
                {"page images", undo, 1000000},
                {"prepared and open", prepared, 50000},
                {"keys in a store", pages, 1000000},
                {"files", files, 128000}};
    printf("\nscale: the peak counts the caller's memory and mapped files\n");
    for (size_t job = 0; job < sizeof jobs / sizeof *jobs; job++)
        for (size_t times = 1; times <= 10; times *= 10) {
            size_t size = jobs[job].size * times / (smoke_run() ? 1000 : 1);
            char *scratch = enter_scratch();
            struct rusage usage;
            int status;
            printf("%8zu %-17s", size, jobs[job].name), fflush(stdout);
            pid_t child = fork();
            if (child == 0) jobs[job].run(size), exit(0);
            CHECK(wait4(child, &status, 0, &usage) == child && status == 0);
            printf("  peak %ld MB\n", usage.ru_maxrss / 1024);
            leave_scratch(scratch);
        }
    return 0;
}

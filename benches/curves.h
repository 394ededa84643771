/* Rollback and recovery against the size of the transaction, for any engine. */
#ifndef RESCIND_CURVES_H
#define RESCIND_CURVES_H

#include <malloc.h>
#include <sys/mman.h>

#include "scratch.h"
#include "timing.h"

enum { CURVE_ROUNDS = 5 };

/* Each works in the working directory. */
typedef struct {
    const char *name;
    /* Makes `keys` keys with their first values, and leaves the engine closed. */
    void (*fill)(size_t keys);
    void (*open)(bool syncs);
    /* Begins a transaction, and makes `count` changes, going round `keys` keys. */
    void (*change)(size_t count, size_t keys);
    void (*rollback)(void);
    /* Reads a key, and checks that it has its first value. */
    void (*read)(size_t key);
    /* Null if rollback leaves nothing to do. */
    void (*drain)(void);
    void (*close)(void);
} engine;

typedef enum { ROLLBACK, KILL, POWER_CUT } ending;

static const char *const ENDINGS[] = {"rollback", "kill", "power cut"};

/* The last three times count from the start of the rollback, or of the open. */
typedef struct {
    double forward, returned, first_read, drained, total, records_read, syncs, heap_bytes;
} point;

typedef struct {
    size_t count;
    bool one_key, syncs;
    ending ending;
} workload;

/* The store, while one of rescind's engines is open. */
static rescind_store *store;

static inline double heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (double)(heap.uordblks + heap.hblkhd);
}

static inline void go_forward(const engine *engine, workload work, point *found) {
    double heap_before = heap_bytes();
    engine->open(work.syncs);
    double start = now_seconds();
    engine->change(work.count, work.one_key ? 1 : work.count);
    found->forward = now_seconds() - start;
    found->heap_bytes = heap_bytes() - heap_before;
}

static inline point run_once(const engine *engine, workload work) {
    point *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    rescind_counters before = {0};
    CHECK(shared != MAP_FAILED && fflush(NULL) == 0);
    if (work.ending == ROLLBACK) {
        go_forward(engine, work, shared);
        if (store) before = counters_of(store);
    } else {
        pid_t child = fork();
        if (child == 0) go_forward(engine, work, shared), raise(SIGKILL);
        await_kill(child);
        /* Without its hint the store trusts only what it had synced, as on another boot. */
        if (work.ending == POWER_CUT) CHECK(unlink(".rescind/hint") == 0);
    }
    point found = *shared;
    munmap(shared, sizeof *shared);

    double start = now_seconds();
    work.ending == ROLLBACK ? engine->rollback() : engine->open(work.syncs);
    found.returned = now_seconds() - start;
    engine->read(0);
    found.first_read = now_seconds() - start;
    if (store) {
        rescind_counters after = counters_of(store);
        found.records_read = (double)(after.read_records - before.read_records);
        found.syncs = (double)(after.syncs - before.syncs);
    }
    if (engine->drain) engine->drain();
    found.drained = now_seconds() - start;
    found.total = found.forward + found.drained;

    if (store) CHECK(counters_of(store).pending_records == 0);
    for (size_t key = 0; key < (work.one_key ? 1 : work.count); key++) engine->read(key);
    engine->close();
    return found;
}

static inline void print_point_heading(const char *title) {
    printf("\n%-52s %12s %12s %12s %12s %7s %5s %8s\n", title, "forward", "returns", "first read",
           "drained", "records", "syncs", "heap KB");
}

static inline void print_point(const engine *engine, workload work, const point *at) {
    const char *keys = work.one_key ? "one key" : "N keys",
               *syncs = work.syncs ? "power" : "process";
    char row[100];
    snprintf(row, sizeof row, "%s, %s, %s, %s, %zu", engine->name, ENDINGS[work.ending], keys,
             syncs, work.count);
    printf("%-52s", row);
    print_duration(at->forward), print_duration(at->returned);
    print_duration(at->first_read), print_duration(at->drained);
    printf(" %7.0f %5.0f %8.0f\n", at->records_read, at->syncs, at->heap_bytes / 1024);
}

/* Makes each engine a directory, holding `keys` keys. */
static inline void fill_engines(const engine *const *engines, size_t count, size_t keys) {
    for (size_t i = 0; i < count; i++) {
        if (access(engines[i]->name, F_OK) == 0) remove_tree(engines[i]->name);
        CHECK(mkdir(engines[i]->name, 0755) == 0 && chdir(engines[i]->name) == 0);
        engines[i]->fill(keys);
        CHECK(chdir("..") == 0);
    }
    sync();
}

/* Runs up to four engines in turn, and gives the median of each one's figures. */
static inline void measure(const engine *const *engines, size_t count, workload work,
                           point *medians) {
    enum { FIGURES = sizeof(point) / sizeof(double) };
    double rounds[4][FIGURES][CURVE_ROUNDS], figures[FIGURES];
    for (int round = 0; round < CURVE_ROUNDS; round++)
        for (size_t i = 0; i < count; i++) {
            CHECK(chdir(engines[i]->name) == 0);
            point found = run_once(engines[i], work);
            memcpy(figures, &found, sizeof figures);
            for (int figure = 0; figure < FIGURES; figure++)
                rounds[i][figure][round] = figures[figure];
            CHECK(chdir("..") == 0);
        }
    for (size_t i = 0; i < count; i++) {
        for (int figure = 0; figure < FIGURES; figure++)
            figures[figure] = median(rounds[i][figure], CURVE_ROUNDS);
        memcpy(&medians[i], figures, sizeof figures);
        print_point(engines[i], work, &medians[i]);
    }
}

/* Flat: within 3x of the smallest transaction's time, or under a thousandth of the forward work. */
static inline void report_flat(const point *smallest, const point *largest) {
    double growth = largest->first_read / smallest->first_read,
           share = largest->first_read / largest->forward;
    printf("  first read: %.1fx that at the smallest N, 1/%.0f of the forward work: %s\n", growth,
           1 / share, growth <= 3 || share < 1e-3 ? "flat" : "not flat, MISSED");
}

#endif

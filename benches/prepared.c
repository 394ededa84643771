/* Replay of two-phase commit, and spilling, beside plain C.
 *
 * A pair prepares one transaction and commits another, chosen at random, so that the number open
 * stays the same. Files go under build/, so that a sync reaches a real disk. */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "baselines/prepared.h"
#include "check.h"
#include "timing.h"

enum { ROUNDS = 5, GID_BYTES = 24, STATE_BYTES = 256, CHECKPOINT_EVERY = 100000, BATCH = 64 };

static const uint64_t FIRST_XID = UINT32_MAX - 500000;
static const char STATE[STATE_BYTES] = "locks, subtransactions and files to drop";

/* Transaction n has xid FIRST_XID + n, and starts at log position n + 1. */
typedef struct {
    size_t open, pairs;
    bool in_replay;
    char (*gids)[GID_BYTES];
    uint32_t *commits;
} workload;

/* Each commit picks among `window` of the open transactions, and the new one takes its place. */
static workload new_workload(size_t open, size_t window, size_t pairs, bool in_replay) {
    workload w = {open, pairs, in_replay, malloc((open + pairs) * GID_BYTES), malloc(pairs * 4)};
    uint32_t *candidates = malloc(window * sizeof *candidates);
    uint64_t random = 1;
    for (size_t n = 0; n < open + pairs; n++) {
        char gid[GID_BYTES + 1];
        snprintf(gid, sizeof gid, "payment-%016" PRIx64, next_random(&random));
        memcpy(w.gids[n], gid, GID_BYTES);
    }
    for (size_t i = 0; i < window; i++) candidates[i] = (uint32_t)(open - 1 - i);
    for (size_t pair = 0; pair < pairs; pair++) {
        uint32_t *chosen = &candidates[next_random(&random) % window];
        w.commits[pair] = *chosen;
        *chosen = (uint32_t)(open + pair);
    }
    free(candidates);
    return w;
}

typedef struct {
    double seconds_per_pair;
    uint64_t spilled_xids; /* their sum */
} outcome;

static outcome replay_baseline(const prepared_baseline *b, const workload *w, size_t pairs) {
    void *table = b->create(w->open + 1);
    outcome result = {0};
    for (size_t n = 0; n < w->open; n++)
        CHECK(b->add(table, FIRST_XID + n, w->gids[n], GID_BYTES, n + 1, n + 2, true));
    double start = now_seconds();
    for (size_t pair = 0, n = w->open; pair < pairs; pair++, n++) {
        CHECK(b->add(table, FIRST_XID + n, w->gids[n], GID_BYTES, n + 1, n + 2, w->in_replay));
        CHECK(b->remove(table, FIRST_XID + w->commits[pair]) == w->commits[pair] + 1);
        if ((pair + 1) % CHECKPOINT_EVERY == 0) result.spilled_xids += b->checkpoint(table, n);
    }
    result.seconds_per_pair = (now_seconds() - start) / (double)pairs;
    b->destroy(table);
    return result;
}

static rescind_prepared *filled_table(const workload *w) {
    size_t size;
    rescind_prepared *table;
    CHECK_OK(rescind_prepared_size(w->open + 1, &size));
    CHECK_OK(rescind_prepared_init(aligned_memory(size), size, w->open + 1, 0x5EED, &table));
    for (size_t n = 0; n < w->open; n++)
        CHECK_OK(rescind_prepared_add(table, FIRST_XID + n, w->gids[n], GID_BYTES, n + 1, n + 2, 0,
                                      RESCIND_PREPARED_LOGGED));
    return table;
}

/* A host's spill files. With no folder, a checkpoint only marks its entries, as the baselines in
 * memory do. */
typedef struct {
    int folder;
    char *file, *previous;
    size_t capacity, previous_size;
} spill_files;

static spill_files new_spill_files(int folder, size_t entries) {
    size_t record = RESCIND_SPILL_RECORD_BYTES + GID_BYTES + STATE_BYTES;
    size_t capacity = RESCIND_SPILL_HEADER_BYTES + entries * record;
    return (spill_files){folder, malloc(capacity), malloc(capacity), capacity, 0};
}

static void write_spill_file(spill_files *files) {
    size_t size;
    char *written = files->file;
    CHECK_OK(rescind_spill_finish(written, files->capacity, &size));
    int file = openat(files->folder, "spill.new", O_WRONLY | O_CREAT | O_EXCL, 0600);
    CHECK(write(file, written, size) == (ssize_t)size && fdatasync(file) == 0 && close(file) == 0);
    CHECK(renameat(files->folder, "spill.new", files->folder, "spill") == 0);
    CHECK(fsync(files->folder) == 0);
    files->file = files->previous;
    files->previous = written;
    files->previous_size = size;
}

static void remove_spill_files(spill_files *files) {
    CHECK(unlinkat(files->folder, "spill", 0) == 0);
    free(files->file);
    free(files->previous);
}

static uint64_t checkpoint(rescind_prepared *table, uint64_t redo, spill_files *files) {
    rescind_prepared_checkpoint progress;
    rescind_prepared_entry entries[BATCH];
    uint64_t sum = 0;
    size_t count;
    CHECK_OK(rescind_prepared_checkpoint_begin(table, redo, &progress));
    if (files)
        CHECK_OK(rescind_spill_begin(files->file, files->capacity, redo, table, files->previous,
                                     files->previous_size, NULL));
    do {
        CHECK_OK(rescind_prepared_checkpoint_next(table, &progress, entries, BATCH, &count));
        for (size_t i = 0; i < count; i++) {
            sum += entries[i].xid;
            if (!files) continue;
            CHECK_OK(rescind_spill_append(files->file, files->capacity, &entries[i], STATE,
                                          STATE_BYTES));
        }
    } while (count == BATCH);
    if (files) write_spill_file(files);
    CHECK_OK(rescind_prepared_checkpoint_confirm(table, &progress, NULL));
    return sum;
}

static outcome replay_rescind(const workload *w, spill_files *files) {
    rescind_prepared *table = filled_table(w);
    __typeof__(rescind_prepared_add) *add =
        w->in_replay ? rescind_prepared_replay : rescind_prepared_add;
    rescind_prepared_removed removed;
    outcome result = {0};
    double start = now_seconds();
    for (size_t pair = 0, n = w->open; pair < w->pairs; pair++, n++) {
        CHECK_OK(add(table, FIRST_XID + n, w->gids[n], GID_BYTES, n + 1, n + 2, 0,
                     RESCIND_PREPARED_LOGGED));
        CHECK_OK(rescind_prepared_remove(table, FIRST_XID + w->commits[pair], &removed));
        CHECK(removed.start == w->commits[pair] + 1);
        if ((pair + 1) % CHECKPOINT_EVERY == 0) result.spilled_xids += checkpoint(table, n, files);
    }
    result.seconds_per_pair = (now_seconds() - start) / (double)w->pairs;
    free(table);
    return result;
}

/* The baseline runs only the first `sample` pairs. */
static void compare_tables(const char *work, workload w, const prepared_baseline *o2,
                           const prepared_baseline *native, size_t sample, double target) {
    double times[3][ROUNDS];
    uint64_t spilled_xids = replay_baseline(&hash_table_o2, &w, w.pairs).spilled_xids;
    for (int round = 0; round < ROUNDS; round++) {
        outcome all[] = {replay_baseline(o2, &w, sample), replay_baseline(native, &w, sample),
                         replay_rescind(&w, NULL)};
        for (int i = 0; i < 3; i++) {
            CHECK(all[i].spilled_xids == spilled_xids || (i < 2 && sample < w.pairs));
            times[i][round] = all[i].seconds_per_pair;
        }
    }
    report(work, faster(median(times[0], ROUNDS), median(times[1], ROUNDS)),
           median(times[2], ROUNDS), target);
    free(w.gids);
    free(w.commits);
}

/* Unsynced, which flatters it: a real host would also sync the open files at each checkpoint. */
static double replay_files(const state_files *files, int folder, size_t pairs) {
    char state[STATE_BYTES];
    double start = now_seconds();
    for (size_t n = 0; n < pairs; n++) {
        files->write(folder, n, STATE, STATE_BYTES, false);
        CHECK(files->consume(folder, n, state, sizeof state) == STATE_BYTES);
    }
    return (now_seconds() - start) / (double)pairs;
}

static void compare_with_files(workload w, int folder, size_t sample) {
    double times[3][ROUNDS];
    uint64_t spilled_xids = replay_baseline(&hash_table_o2, &w, w.pairs).spilled_xids;
    for (int round = 0; round < ROUNDS; round++) {
        times[0][round] = replay_files(&state_files_o2, folder, sample);
        times[1][round] = replay_files(&state_files_native, folder, sample);
        spill_files files = new_spill_files(folder, w.open);
        outcome found = replay_rescind(&w, &files);
        CHECK(found.spilled_xids == spilled_xids);
        times[2][round] = found.seconds_per_pair;
        remove_spill_files(&files);
    }
    report("replay with synced checkpoints; a file per transaction",
           faster(median(times[0], ROUNDS), median(times[1], ROUNDS)), median(times[2], ROUNDS),
           100);
    free(w.gids);
    free(w.commits);
}

static double spill_to_files(const state_files *files, int folder, size_t entries) {
    char state[STATE_BYTES];
    double start = now_seconds();
    for (size_t n = 0; n < entries; n++) files->write(folder, n, STATE, STATE_BYTES, true);
    CHECK(fsync(folder) == 0);
    double seconds = now_seconds() - start;
    for (size_t n = 0; n < entries; n++)
        CHECK(files->consume(folder, n, state, sizeof state) == STATE_BYTES);
    CHECK(fsync(folder) == 0);
    return seconds;
}

static double spill_with_rescind(const workload *w, int folder) {
    rescind_prepared *table = filled_table(w);
    spill_files files = new_spill_files(folder, w->open);
    double start = now_seconds();
    checkpoint(table, UINT64_MAX, &files);
    double seconds = now_seconds() - start;

    rescind_prepared_summary summary;
    int file = openat(folder, "spill", O_RDONLY);
    ssize_t size = read(file, files.file, files.capacity);
    CHECK(size > 0 && close(file) == 0);
    for (size_t n = 0; n < w->open; n++)
        CHECK_OK(rescind_prepared_remove(table, FIRST_XID + n, NULL));
    CHECK_OK(rescind_prepared_load(table, files.file, (size_t)size, NULL, NULL));
    CHECK_OK(rescind_prepared_summarize(table, &summary));
    CHECK(summary.spilled == w->open && summary.oldest_xid == FIRST_XID);
    remove_spill_files(&files);
    free(table);
    return seconds;
}

static void compare_spills(workload w, int folder) {
    double times[3][ROUNDS];
    char work[80];
    for (int round = 0; round < ROUNDS; round++) {
        times[0][round] = spill_to_files(&state_files_o2, folder, w.open);
        times[1][round] = spill_to_files(&state_files_native, folder, w.open);
        times[2][round] = spill_with_rescind(&w, folder);
    }
    snprintf(work, sizeof work, "spill %zu entries, in all; a synced file each", w.open);
    report(work, faster(median(times[0], ROUNDS), median(times[1], ROUNDS)),
           median(times[2], ROUNDS), 50);
    free(w.gids);
    free(w.commits);
}

int main(void) {
    size_t pairs = smoke_run() ? CHECKPOINT_EVERY : scaled(1500000);
    size_t many = smoke_run() ? 500 : 50000, sample = smoke_run() ? 100 : 5000;
    char path[] = "build/prepared-XXXXXX", title[80];
    CHECK(mkdtemp(path));
    int folder = open(path, O_RDONLY | O_DIRECTORY);
    const prepared_baseline *array = &linear_array_o2, *array_native = &linear_array_native;
    const prepared_baseline *hash = &hash_table_o2, *hash_native = &hash_table_native;

    snprintf(title, sizeof title, "prepared: each of %zu pairs (many = %zu)", pairs, many);
    report_heading(title);
    compare_with_files(new_workload(8, 8, pairs, true), folder, 4 * sample);
    compare_tables("replay, many open; a linear array", new_workload(many, many, pairs, true),
                   array, array_native, sample, 100);
    compare_tables("replay, 8 open; a linear array", new_workload(8, 8, pairs, true), array,
                   array_native, pairs, 0.5);
    compare_tables("replay, many open, any commits; a hash table",
                   new_workload(many, many, pairs, true), hash, hash_native, pairs, 1);
    compare_tables("replay, many open, 8 of them active; a hash table",
                   new_workload(many, 8, pairs, true), hash, hash_native, pairs, 1);
    compare_tables("refusing repeated GIDs, 8 open; a linear array",
                   new_workload(8, 8, pairs, false), array, array_native, pairs, 0.5);
    compare_tables("refusing repeated GIDs, many open; a hash table",
                   new_workload(many, many, pairs, false), hash, hash_native, pairs, 1);
    compare_spills(new_workload(smoke_run() ? 10 : 10000, 1, 1, true), folder);
    CHECK(rmdir(path) == 0);
    return 0;
}

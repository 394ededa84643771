/* Replays three prepares and a commit, spills at a checkpoint, and starts again from the file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rescind.h>

enum { CAPACITY = 100 };

static void must(rescind_status status) {
    if (status == RESCIND_OK) return;
    fprintf(stderr, "rescind: %s\n", rescind_strerror(status));
    exit(1);
}

static rescind_prepared *new_table(void) {
    size_t size_bytes;
    uint64_t seed;
    rescind_prepared *table;
    if (getentropy(&seed, sizeof seed) != 0) exit(1);
    must(rescind_prepared_size(CAPACITY, &size_bytes));
    void *memory = aligned_alloc(RESCIND_ALIGNMENT, size_bytes);
    must(rescind_prepared_init(memory, size_bytes, CAPACITY, seed, &table));
    return table;
}

static void replay_prepare(rescind_prepared *table, uint64_t xid, const char *gid, uint64_t start) {
    must(rescind_prepared_replay(table, xid, gid, strlen(gid), start, start + 100, 0,
                                 RESCIND_PREPARED_LOGGED));
}

/* Packs `file`, and returns its size. */
static size_t checkpoint(rescind_prepared *table, uint64_t redo, char *file, size_t capacity) {
    rescind_prepared_checkpoint progress;
    rescind_prepared_entry entry;
    size_t count, size_bytes;
    must(rescind_prepared_checkpoint_begin(table, redo, &progress));
    /* The first checkpoint has no previous file. */
    must(rescind_spill_begin(file, capacity, redo, table, NULL, 0, NULL));
    for (;;) {
        must(rescind_prepared_checkpoint_next(table, &progress, &entry, 1, &count));
        if (count == 0) break;
        const char state[] = "what the log holds from entry.start to entry.end";
        must(rescind_spill_append(file, capacity, &entry, state, sizeof state));
    }
    must(rescind_spill_finish(file, capacity, &size_bytes));
    /* A real host writes the file and syncs it here. */
    must(rescind_prepared_checkpoint_confirm(table, &progress, NULL));
    return size_bytes;
}

int main(void) {
    char file[4096], line[RESCIND_PREPARED_LINE_BYTES];

    rescind_prepared *table = new_table();
    replay_prepare(table, 7, "order-17", 1000);
    replay_prepare(table, 8, "order-18", 1100);
    must(rescind_prepared_remove(table, 7, NULL)); /* committed: never written anywhere */
    replay_prepare(table, 9, "order-19", 1300);
    size_t size_bytes = checkpoint(table, 1300, file, sizeof file);
    free(table);

    /* After a crash: load the file, then replay from its redo point. */
    table = new_table();
    must(rescind_prepared_load(table, file, size_bytes, NULL, NULL));
    replay_prepare(table, 9, "order-19", 1300);

    rescind_prepared_summary summary;
    must(rescind_prepared_summarize(table, &summary));
    must(rescind_prepared_format_summary(&summary, line, sizeof line));
    puts(line);
    free(table);
    return strcmp(line, "2 prepared transactions: 1 spilled, 1 in the log") != 0;
}

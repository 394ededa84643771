/* The index, beside the one-pass C loop, a hash probe per block, and a hash table's upkeep. */
#include <pthread.h>

#include "skewed_pool.h"
#include "timing.h"

enum { ROUNDS = 9, MAX_BATCH = 64 };

static tag_table *new_table(const skewed_pool *p) {
    tag_table *table = memset(aligned_memory(sizeof *table), 0, sizeof *table);
    while (table->mask < p->count - 1) table->mask = table->mask * 2 + 1;
    CHECK((table->heads = calloc(table->mask + 1ul, sizeof *table->heads)) != NULL);
    table->entries = aligned_memory(p->count * sizeof *table->entries);
    for (uint32_t i = 0; i < p->count; i++) tag_insert_o2(table, &p->descriptors[i].tag, i, false);
    return table;
}

static void free_table(tag_table *table) { free(table->heads), free(table->entries), free(table); }

/* Every query names a relation that none has named before, and each batch follows a pass, which
 * empties the caches of a large pool. Uses `batch` * ROUNDS relations from `first` on. */
static void find_relations(skewed_pool *p, const rescind_pool_index *index, const tag_table *table,
                           uint32_t first, uint32_t batch, double target) {
    const uint32_t pages = p->pages[first], sizes[3] = {pages - 2, 1, 1};
    double pass[2][ROUNDS], probe[2][ROUNDS], indexed[ROUNDS];
    uint64_t lines = 0;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        truncation cuts[MAX_BATCH];
        size_t passed, probed, found = 0;
        for (uint32_t i = 0; i < batch; i++) cuts[i] = (truncation){id_of(first++), {0, 0, 0}};
        for (int native = 0; native < 2; native++) {
            probed = 0;
            TIMED(probe[native][round], for (uint32_t i = 0; i < batch; i++) probed +=
                                        (native ? probe_blocks_native : probe_blocks_o2)(
                                            table, &cuts[i], sizes, p->expected + probed));
            TIMED(pass[native][round], passed = (native ? one_pass_native : one_pass_o2)(
                                           p->descriptors, p->count, &cuts[0], p->found));
            check_same(p->expected, pages, p->found, passed);
        }
        (void)one_pass_o2(p->descriptors, p->count, &cuts[0], p->found);
        TIMED(indexed[round], for (uint32_t i = 0; i < batch; i++) found +=
                              ask_truncate(p, index, &cuts[i], p->found + found, &lines));
        check_same(p->expected, probed, p->found, found);
    }
    char row[100];
    double each = median(indexed, ROUNDS) / batch;
    snprintf(row, sizeof row, "%u pages, %u in a row, %.0f lines each / one pass", pages, batch,
             (double)lines / ROUNDS / batch);
    report(row, faster(median(pass[0], ROUNDS), median(pass[1], ROUNDS)), each, target);
    report("  the same / a hash probe per block",
           faster(median(probe[0], ROUNDS), median(probe[1], ROUNDS)) / batch, each, 1);
}

static void beside_the_scan(skewed_pool *p, const rescind_pool_index *index, const char *work,
                            const rescind_pool_target *targets, size_t count) {
    size_t scratch_bytes, expected, found;
    CHECK_OK(rescind_pool_query_size(count, &scratch_bytes));
    void *scratch = aligned_memory(scratch_bytes);
    double scanned[ROUNDS], indexed[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        TIMED(scanned[round],
              expected = ask(p, NULL, scratch, scratch_bytes, targets, count, p->expected, NULL));
        TIMED(indexed[round],
              found = ask(p, index, scratch, scratch_bytes, targets, count, p->found, NULL));
        check_same(p->expected, expected, p->found, found);
    }
    report(work, median(scanned, ROUNDS), median(indexed, ROUNDS), 0.91);
    free(scratch);
}

/* The index is at its worst around the sizes where it gives way to the pass. */
static void worst_cases(uint32_t count) {
    for (uint32_t share = 1; share <= 16; share += (share + 3) / 4) {
        skewed_pool p = new_pool(count);
        add_relations(&p, 1, count / share);
        fill_and_scatter(&p);
        rescind_pool_index *index = new_index(&p);
        rescind_pool_target last = drop_target(id_of(0));
        last.kind = RESCIND_POOL_TRUNCATE, last.first_block = count / share - 3;
        char row[100];
        snprintf(row, sizeof row, "last block of a relation in 1/%u of the pool / the plain scan",
                 share);
        beside_the_scan(&p, index, row, &last, 1);
        free(index), free_pool(&p);
    }
}

/* The most relations that the index will weigh, and only the last ones make it choose the pass. */
static void wasted_planning(skewed_pool *p, const rescind_pool_index *index, uint32_t largest) {
    size_t count = p->count / 400;
    rescind_pool_target *targets = aligned_memory(count * sizeof *targets);
    for (uint32_t i = 0; i < count; i++)
        targets[i] =
            drop_target(id_of(i + 20 < count ? p->relations - 1 - i : largest + count - 1 - i));
    beside_the_scan(p, index, "many small relations, then the 20 largest / the plain scan", targets,
                    count);
    beside_the_scan(p, index, "the small ones alone / the plain scan", targets, count - 20);
    free(targets);
}

typedef enum { HASH_O2, HASH_NATIVE, INDEX } upkeep;

typedef struct {
    skewed_pool *p;
    rescind_pool_index *index;
    tag_table *table;
    upkeep kind;
    bool shared;
    uint32_t count;
    const uint32_t *victims;
    const buffer_tag *tags;
} evictions;

static void *evict(void *argument) {
    const evictions e = *(evictions *)argument;
    for (uint32_t i = 0; i < e.count; i++) {
        uint32_t buffer = e.victims[i];
        buffer_tag *tag = &e.p->descriptors[buffer].tag, old = *tag;
        *tag = EMPTY_TAG;
        if (e.kind == INDEX) CHECK_OK(rescind_pool_index_update(e.index, &e.p->pool, buffer));
        else (e.kind == HASH_O2 ? tag_delete_o2 : tag_delete_native)(e.table, &old, e.shared);
        *tag = e.tags[i];
        if (e.kind == INDEX) CHECK_OK(rescind_pool_index_update(e.index, &e.p->pool, buffer));
        else
            (e.kind == HASH_O2 ? tag_insert_o2 : tag_insert_native)(e.table, tag, buffer, e.shared);
    }
    return NULL;
}

/* Returns the seconds for one eviction. New pages follow the pool's own skew, or all belong to
 * `hot`. Each core takes alternate stretches of 64 buffers. */
static double time_evictions(evictions e, uint32_t cores, bool by_clock, const relation_id *hot) {
    static uint64_t seed = 7;
    static uint32_t fresh_block = 1u << 30, hand;
    uint32_t *victims = aligned_memory(cores * e.count * sizeof *victims);
    buffer_tag *tags = aligned_memory(cores * e.count * sizeof *tags);
    evictions work[2] = {e, e};
    for (uint32_t core = 0; core < cores; core++) {
        for (uint32_t i = 0, at = core * e.count; i < e.count; i++, at++) {
            uint32_t turn = (by_clock ? hand + i : next_random(&seed)) % (e.p->count / cores);
            victims[at] = (turn / 64 * cores + core) * 64 + turn % 64;
            relation_id id = hot ? *hot : e.p->descriptors[next_random(&seed) % e.p->count].tag.id;
            tags[at] = (buffer_tag){id, 0, fresh_block++};
        }
        work[core].victims = victims + core * e.count, work[core].tags = tags + core * e.count;
        work[core].shared = cores > 1;
    }
    hand += e.count;
    pthread_t other;
    double start = now_seconds();
    if (cores > 1) CHECK(pthread_create(&other, NULL, evict, &work[1]) == 0);
    evict(&work[0]);
    if (cores > 1) CHECK(pthread_join(other, NULL) == 0);
    double seconds = now_seconds() - start;
    free(victims), free(tags);
    return seconds / e.count;
}

static void eviction_costs(uint32_t count) {
    skewed_pool hashed = new_pool(count), indexed = new_pool(count);
    fill_and_scatter(&hashed), fill_and_scatter(&indexed);
    evictions by_table = {.p = &hashed, .table = new_table(&hashed), .count = count / 16};
    evictions by_index = {
        .p = &indexed, .index = new_index(&indexed), .kind = INDEX, .count = count / 16};
    const char *const patterns[] = {"clock sweep", "random victims", "one hot relation"};
    const relation_id largest = id_of(0);
    for (int pattern = 0; pattern < 3; pattern++)
        for (uint32_t cores = 1; cores <= 2; cores++) {
            double seconds[3][ROUNDS];
            for (int round = 0; round < ROUNDS; round++)
                for (upkeep kind = HASH_O2; kind <= INDEX; kind++) {
                    by_table.kind = kind;
                    seconds[kind][round] =
                        time_evictions(kind == INDEX ? by_index : by_table, cores, pattern != 1,
                                       pattern == 2 ? &largest : NULL);
                }
            CHECK_OK(rescind_pool_index_verify(by_index.index, &indexed.pool, NULL));
            char row[100];
            snprintf(row, sizeof row, "evict: %s, %s / hash delete, insert", patterns[pattern],
                     cores == 1 ? "one core" : "two cores");
            report(row,
                   faster(median(seconds[HASH_O2], ROUNDS), median(seconds[HASH_NATIVE], ROUNDS)),
                   median(seconds[INDEX], ROUNDS), 1);
        }
    free_table(by_table.table), free(by_index.index), free_pool(&hashed), free_pool(&indexed);
}

int main(void) {
    const uint32_t sizes[] = {16384, smoke_run() ? 393216 : (uint32_t)scaled(3145728)};
    for (int full = 0; full < 2; full++) {
        char title[100];
        snprintf(title, sizeof title, "index: %u descriptors", sizes[full]);
        report_heading(title);
        skewed_pool p = new_pool(sizes[full]);
        uint32_t small = add_relations(&p, ROUNDS * (MAX_BATCH + 1), 8);
        enum { KINDS = 6 };
        const uint32_t pages[KINDS] = {32, 100, 300, 1000, 3000, 10000};
        const uint32_t batches[KINDS] = {MAX_BATCH, MAX_BATCH, 8, 1, 1, 1};
        uint32_t firsts[KINDS];
        for (int kind = 0; kind < KINDS; kind++)
            firsts[kind] = add_relations(&p, full ? ROUNDS * batches[kind] : 0, pages[kind]);
        uint32_t largest = fill_and_scatter(&p);
        rescind_pool_index *index = new_index(&p);
        tag_table *table = new_table(&p);
        find_relations(&p, index, table, small, MAX_BATCH, full ? 5000 : 0);
        find_relations(&p, index, table, small + ROUNDS * MAX_BATCH, 1, 0);
        if (full) {
            for (int kind = 0; kind < KINDS; kind++)
                find_relations(&p, index, table, firsts[kind], batches[kind], 20);
            wasted_planning(&p, index, largest);
        }
        free_table(table), free(index), free_pool(&p);
    }
    worst_cases(sizes[1]);
    eviction_costs(sizes[1]);
    return 0;
}

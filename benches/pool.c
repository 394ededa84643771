/* The pass, beside plain C and beside the machine's rate for reading the same lines. */
#include "skewed_pool.h"
#include "timing.h"

enum { ROUNDS = 21, DROP_ROUNDS = 7 };

typedef size_t truncate_baseline(const descriptor *, uint32_t, const truncation *, uint32_t *);

/* Each round cuts the second half off another relation, from `first` on. */
static void truncate_three_forks(skewed_pool *p, const char *work, uint32_t first,
                                 uint32_t rotation, double per_fork_target,
                                 double one_pass_target) {
    truncate_baseline *const baselines[] = {pass_per_fork_o2, pass_per_fork_native, one_pass_o2,
                                            one_pass_native};
    double seconds[5][ROUNDS];
    for (uint32_t round = 0; round < ROUNDS; round++) {
        uint32_t relation = first + round % rotation;
        truncation cut = {id_of(relation), {p->pages[relation] / 2, 0, 0}};
        size_t expected = one_pass_o2(p->descriptors, p->count, &cut, p->expected), found;
        for (int i = 0; i < 5; i++) {
            if (i < 4)
                TIMED(seconds[i][round],
                      found = baselines[i](p->descriptors, p->count, &cut, p->found));
            else TIMED(seconds[i][round], found = ask_truncate(p, NULL, &cut, p->found, NULL));
            check_same(p->expected, expected, p->found, found);
        }
    }
    double m[5];
    char row[100];
    for (int i = 0; i < 5; i++) m[i] = median(seconds[i], ROUNDS);
    snprintf(row, sizeof row, "%s / a pass per fork", work);
    report(row, faster(m[0], m[1]), m[4], per_fork_target);
    snprintf(row, sizeof row, "%s / one pass", work);
    report(row, faster(m[2], m[3]), m[4], one_pass_target);
}

/* Each round drops another even sample of all relations. */
static void drop_relations(skewed_pool *p, uint32_t count, double target) {
    if (count > p->relations) return;
    size_t scratch_bytes, expected, found;
    CHECK_OK(rescind_pool_query_size(count, &scratch_bytes));
    void *scratch = aligned_memory(scratch_bytes);
    relation_id *ids = aligned_memory(count * sizeof *ids);
    rescind_pool_target *targets = aligned_memory(count * sizeof *targets);
    double seconds[3][DROP_ROUNDS];
    for (uint32_t round = 0; round < DROP_ROUNDS; round++) {
        for (uint32_t i = 0; i < count; i++)
            targets[i] = drop_target(id_of((i * (p->relations / count) + round) % p->relations));
        TIMED(seconds[2][round],
              found = ask(p, NULL, scratch, scratch_bytes, targets, count, p->found, NULL));
        for (int native = 0; native < 2; native++) {
            for (uint32_t i = 0; i < count; i++)
                ids[i] =
                    (relation_id){targets[i].tablespace, targets[i].database, targets[i].relation};
            TIMED(seconds[native][round], expected = (native ? drop_pass_native : drop_pass_o2)(
                                              p->descriptors, p->count, ids, count, p->expected));
            check_same(p->expected, expected, p->found, found);
        }
    }
    char row[100];
    snprintf(row, sizeof row, "drop %u relations / one pass, %s", count,
             count > 20 ? "binary search" : "a linear list");
    report(row, faster(median(seconds[0], DROP_ROUNDS), median(seconds[1], DROP_ROUNDS)),
           median(seconds[2], DROP_ROUNDS), target);
    free(scratch), free(ids), free(targets);
}

static void report_limit(const skewed_pool *p) {
    double best = INFINITY, seconds[ROUNDS];
    uint32_t expected = 0, sum, best_streams = 0;
    for (uint32_t i = 0; i < p->count; i++) expected += p->descriptors[i].tag.id.relation;
    for (uint32_t streams = 1; streams <= 16; streams *= 2)
        for (int native = 0; native < 2; native++) {
            for (int round = 0; round < ROUNDS; round++) {
                TIMED(seconds[round], sum = (native ? read_lines_native : read_lines_o2)(
                                          p->descriptors, p->count, streams));
                CHECK(sum == expected);
            }
            if (median(seconds, ROUNDS) < best)
                best = median(seconds, ROUNDS), best_streams = streams;
        }
    printf("%-77s", "limit: only reading the same cache lines");
    print_duration(best);
    printf("  %.1f GB/s, in %u streams\n", p->count * 64.0 / best / 1e9, best_streams);
}

int main(void) {
    const uint32_t sizes[] = {16384, smoke_run() ? 32768 : 1048576,
                              smoke_run() ? 131072 : (uint32_t)scaled(3145728)};
    for (int i = 0; i < 3; i++) {
        char title[100];
        snprintf(title, sizeof title, "pool: %u descriptors", sizes[i]);
        report_heading(title);
        skewed_pool p = new_pool(sizes[i]);
        uint32_t tables = add_relations(&p, ROUNDS, 100), largest = fill_and_scatter(&p);
        bool full = i == 2;
        truncate_three_forks(&p, "truncate three forks", tables, ROUNDS, full ? 3.5 : 0,
                             full ? 1.3 : 1);
        truncate_three_forks(&p, "the same, of the largest relations", largest, 3, 0, 1);
        drop_relations(&p, 10, 0);
        drop_relations(&p, 1000, 0);
        drop_relations(&p, 10000, full ? 3 : 0);
        drop_relations(&p, 100000, 0);
        report_limit(&p);
        free_pool(&p);
    }
    return 0;
}

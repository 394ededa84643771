/* Rollback and recovery of page images, beside C that makes the same checks, and beside the limit:
 * only copying the same bytes in the same order. */
#include <pthread.h>

#include "undo_work.h"

typedef struct {
    unsigned char *to;
    const void *from;
} copy;

typedef struct {
    /* Chain by chain, and in the log's order. */
    copy *by_chain, *by_position;
    uint64_t *bits;
} scratch;

static int later_first(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const copy *)left)->from, b = (uintptr_t)((const copy *)right)->from;
    return (a < b) - (a > b);
}

static scratch new_scratch(const undo_work *w) {
    scratch s = {aligned_memory(w->records * sizeof(copy)), aligned_memory(w->records * sizeof(copy)),
                 calloc(w->end / 512 + 1, 8)};
    copy *next = s.by_chain;
    for (size_t chain = 0; chain < w->chain_count; chain++)
        for (uint64_t at = w->chains[chain].walk.head; at != 0;) {
            rescind_undo_record image;
            CHECK_OK(rescind_undo_log_read(w->log, at, &image));
            *next++ = (copy){w->pages.bytes + image.keys[0] * PAGE_BYTES + image.offset, image.payload};
            at = image.previous;
        }
    qsort(memcpy(s.by_position, s.by_chain, w->records * sizeof(copy)), w->records, sizeof(copy),
          later_first);
    return s;
}

static long only_copy(const undo_work *w, const copy *copies) {
    for (size_t i = 0; i < w->records; i++) memcpy(copies[i].to, copies[i].from, w->image_bytes);
    return (long)w->records;
}

static long copy_by_chain(undo_work *w) { return only_copy(w, ((scratch *)w->scratch)->by_chain); }
static long copy_by_position(undo_work *w) {
    return only_copy(w, ((scratch *)w->scratch)->by_position);
}

static long one_pass(undo_work *w, __typeof__(backward_pass_o2) *backward_pass) {
    uint64_t heads[MOST_CHAINS];
    for (size_t chain = 0; chain < w->chain_count; chain++) heads[chain] = w->chains[chain].walk.head;
    return backward_pass((unsigned char *)w->log, w->end, heads, w->chain_count,
                         ((scratch *)w->scratch)->bits, &w->pages);
}

static long one_pass_o2(undo_work *w) { return one_pass(w, backward_pass_o2); }
static long one_pass_native(undo_work *w) { return one_pass(w, backward_pass_native); }

static void *recover_first_half(void *w) {
    return (void *)recover_part(w, 0, ((undo_work *)w)->chain_count / 2);
}

static long recover_in_two_threads(undo_work *w) {
    pthread_t other;
    void *others;
    CHECK(pthread_create(&other, NULL, recover_first_half, w) == 0);
    long applied = recover_part(w, w->chain_count / 2, w->chain_count - w->chain_count / 2);
    CHECK(pthread_join(other, &others) == 0);
    return applied + (long)others;
}

/* Times finding the chains, as a list or into a tracker. */
static void report_finding(undo_work *w, bool with_tracker) {
    rescind_tracker *tracker = NULL;
    rescind_tracker_summary summary;
    size_t size_bytes, count;
    double seconds[UNDO_ROUNDS];
    CHECK_OK(rescind_tracker_size(w->chain_count, w->records, &size_bytes));
    if (with_tracker)
        CHECK_OK(rescind_tracker_init(aligned_memory(size_bytes), size_bytes, w->chain_count,
                                      w->records, 1, &tracker));
    for (int round = 0; round < UNDO_ROUNDS; round++) {
        rescind_undo_chain found[MOST_CHAINS];
        double start = now_seconds();
        CHECK_OK(rescind_undo_find_unfinished(w->log, tracker, found, MOST_CHAINS, &count, NULL));
        seconds[round] = now_seconds() - start;
        size_t expected = 0;
        for (size_t chain = 0; chain < w->chain_count; chain++)
            if (w->chains[chain].walk.head != 0 && (expected++, !tracker))
                CHECK(found[expected - 1].walk.head == w->chains[chain].walk.head);
        CHECK(count == expected);
        if (tracker) CHECK_OK(rescind_tracker_summarize(tracker, &summary));
        CHECK(!tracker || summary.pending_records == w->records);
    }
    printf("%-77s", tracker ? "  finding the chains, and filling a tracker" : "  finding the chains");
    print_duration(median(seconds, UNDO_ROUNDS));
    printf("\n");
    free(tracker);
}

/* `target` is for rollback. Recovery has its targets on small images and random pages. */
static void compare(size_t records, size_t image_bytes, uint32_t run, size_t chains, double target) {
    contender *const contenders[] = {chain_by_chain_o2, chain_by_chain_native, roll_back_each,
                                     copy_by_chain,     one_pass_o2,           one_pass_native,
                                     recover_all,       copy_by_position,      recover_in_two_threads};
    undo_work w = new_work(records, image_bytes, run, chains);
    scratch s = new_scratch(&w);
    w.scratch = &s;
    double m[9], has_targets = image_bytes < PAGE_BYTES && run == 1;
    time_contenders(&w, contenders, chains == 1 ? 4 : 9, m);

    char title[100];
    snprintf(title, sizeof title, "%zu images of %zu bytes in %zu chains, %s", records, image_bytes,
             chains, run > 1 ? "8 a page" : chains == 1 ? "in cache" : "random pages");
    report_heading(title);
    report("  rollback / C, chain by chain", faster(m[0], m[1]), m[2], target);
    report("  rollback / only the copies", m[3], m[2], 0);
    if (chains > 1) {
        report("  recovery / C, chain by chain", faster(m[0], m[1]), m[6], 1.4 * has_targets);
        report("  recovery / C, one backward pass", faster(m[4], m[5]), m[6], has_targets);
        report("  recovery / only the copies", faster(m[3], m[7]), m[6], 0);
        report("  recovery with two threads / one", m[6], m[8], 1.5 * has_targets);
        report_finding(&w, false);
        report_finding(&w, true);
    }
    free(s.by_chain), free(s.by_position), free(s.bits), free_work(&w);
}

int main(void) {
    size_t records = smoke_run() ? 10000 : scaled(1000000);
    compare(records, 100, 1, 8, 1.2);
    compare(records, 100, 8, 8, 1.1);
    compare(records / 20, PAGE_BYTES, 1, 8, 1.1);
    compare(10, 100, 1, 1, 1);
    compare(records, 100, 1, MOST_CHAINS, 0);
    return 0;
}

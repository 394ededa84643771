/* Interleaved transactions that have changed a file of pages, and the ways to undo them. */
#ifndef RESCIND_UNDO_WORK_H
#define RESCIND_UNDO_WORK_H

#include <string.h>

#include "baselines/undo.h"
#include "check.h"
#include "timing.h"

enum { PAGE_BYTES = 8192, MOST_CHAINS = 1000, UNDO_ROUNDS = 7, MOST_CONTENDERS = 10 };

typedef struct {
    size_t records, image_bytes, chain_count;
    page_file pages;
    unsigned char *before, *after;
    rescind_undo_log *log;
    uint64_t end;
    /* The chain of xid N is at N - 1. */
    rescind_undo_chain chains[MOST_CHAINS];
    rescind_undo_host host;
    void *scratch;
} undo_work;

/* Undoes all of the work, and returns how many images it applied. */
typedef long contender(undo_work *);

static const void *locate_callback(void *pages, uint64_t page) {
    return (void *)((uintptr_t)((page_file *)pages)->bytes + page * ((page_file *)pages)->page_bytes);
}

static void *lock_callback(void *context, uint64_t page, size_t *page_bytes) {
    const page_file *pages = context;
    *page_bytes = pages->page_bytes;
    return page < pages->count ? lock_page(pages, page) : NULL;
}

static void unlock_callback(void *pages, uint64_t page) { unlock_page(pages, page); }

/* Each transaction owns every `chains`-th page, and changes one about `run` times before moving on.
 */
static inline undo_work new_work(size_t records, size_t image_bytes, uint32_t run, size_t chains) {
    undo_work w = {.records = records, .image_bytes = image_bytes, .chain_count = chains};
    w.pages = (page_file){.count = records <= 10000 ? 1024 : 16384, .page_bytes = PAGE_BYTES};
    size_t file_bytes = w.pages.count * PAGE_BYTES, log_bytes;
    uint64_t seed = 1, transactions[MOST_CHAINS] = {0}, current[MOST_CHAINS];
    w.before = aligned_memory(file_bytes), w.after = aligned_memory(file_bytes);
    w.pages.bytes = aligned_memory(file_bytes);
    CHECK((w.pages.locks = calloc(w.pages.count, sizeof *w.pages.locks)) != NULL);
    for (size_t i = 0; i < file_bytes / 8; i++) ((uint64_t *)w.before)[i] = next_random(&seed);
    memcpy(w.after, w.before, file_bytes);

    CHECK_OK(rescind_undo_log_size_recoverable(chains, records, records * image_bytes, &log_bytes));
    CHECK_OK(rescind_undo_log_init_recoverable(aligned_memory(log_bytes), log_bytes, chains, &w.log));
    for (size_t chain = 0; chain < chains; chain++) {
        CHECK_OK(rescind_undo_begin(w.log, NULL, chain + 1, &transactions[chain]));
        current[chain] = UINT64_MAX;
    }
    for (size_t i = 0; i < records; i++) {
        uint64_t chain = next_random(&seed) % chains;
        if (current[chain] == UINT64_MAX || next_random(&seed) % run == 0)
            current[chain] = next_random(&seed) % (w.pages.count / chains) * chains + chain;
        uint32_t offset = (uint32_t)(next_random(&seed) % (PAGE_BYTES - image_bytes + 1));
        unsigned char *changed = w.after + current[chain] * PAGE_BYTES + offset;
        rescind_undo_new_record image = {&current[chain],         1, changed, image_bytes, offset,
                                         RESCIND_KIND_PAGE_IMAGE, 0};
        CHECK_OK(rescind_undo_write(w.log, NULL, transactions[chain], &image));
        memset(changed, (int)i, image_bytes);
    }
    for (size_t chain = 0; chain < chains; chain++)
        CHECK_OK(rescind_undo_chain_of(w.log, transactions[chain], 0, &w.chains[chain]));
    CHECK_OK(rescind_undo_log_end(w.log, &w.end));
    w.host = (rescind_undo_host){NULL, locate_callback, lock_callback, unlock_callback, NULL};
    return w;
}

static inline void free_work(undo_work *w) {
    free(w->before), free(w->after), free(w->pages.bytes), free(w->pages.locks), free(w->log);
}

static inline long chain_by_chain(undo_work *w, __typeof__(walk_chain_o2) *walk_chain) {
    long applied = 0;
    for (size_t chain = 0; chain < w->chain_count; chain++)
        applied += walk_chain((unsigned char *)w->log, w->end, chain + 1,
                              w->chains[chain].walk.head, &w->pages);
    return applied;
}

static long chain_by_chain_o2(undo_work *w) { return chain_by_chain(w, walk_chain_o2); }
static long chain_by_chain_native(undo_work *w) { return chain_by_chain(w, walk_chain_native); }

static long roll_back_each(undo_work *w) {
    long applied = 0;
    for (size_t chain = 0; chain < w->chain_count; chain++) {
        rescind_undo_walk walk = w->chains[chain].walk;
        rescind_undo_progress progress;
        CHECK_OK(rescind_undo_rollback(w->log, &walk, &w->host, SIZE_MAX, &progress));
        applied += (long)progress.applied;
    }
    return applied;
}

static inline long recover_part(undo_work *w, size_t first, size_t count) {
    rescind_undo_chain chains[MOST_CHAINS];
    rescind_undo_progress progress;
    memcpy(chains, w->chains + first, count * sizeof *chains);
    CHECK_OK(rescind_undo_recover(w->log, chains, count, &w->host, SIZE_MAX, &progress));
    return (long)progress.applied;
}

static long recover_all(undo_work *w) { return recover_part(w, 0, w->chain_count); }

/* Writes each contender's median time. Work that is small is repeated, and so is in the cache. */
static inline void time_contenders(undo_work *w, contender *const *contenders, int count,
                                   double *medians) {
    double seconds[MOST_CONTENDERS][UNDO_ROUNDS];
    size_t file_bytes = w->pages.count * PAGE_BYTES;
    long repeats = w->records < 100 && !smoke_run() ? 200000 : 1;
    w->host.context = &w->pages;
    for (int round = 0; round < UNDO_ROUNDS; round++)
        for (int who = 0; who < count; who++) {
            long applied = 0;
            memcpy(w->pages.bytes, w->after, file_bytes);
            double start = now_seconds();
            for (long repeat = 0; repeat < repeats; repeat++) applied += contenders[who](w);
            seconds[who][round] = (now_seconds() - start) / (double)repeats;
            CHECK(applied == (long)w->records * repeats);
            CHECK(memcmp(w->pages.bytes, w->before, file_bytes) == 0);
        }
    for (int who = 0; who < count; who++) medians[who] = median(seconds[who], UNDO_ROUNDS);
}

#endif

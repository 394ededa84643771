/* Applying page images from interleaved chains, beside a C walker with the same checks. */
#include <string.h>

#include "baselines/undo.h"
#include "check.h"
#include "timing.h"

enum { ROUNDS = 7, CHAINS = 8, PAGE_BYTES = 8192, STEP_RECORDS = 32 };

static long roll_back(const rescind_undo_log *log, uint64_t xid, uint64_t head,
                      const page_file *pages) {
    rescind_undo_walk walk = {.xid = xid, .head = head};
    rescind_undo_record step[STEP_RECORDS];
    size_t count, applied;
    for (long total = 0;; total += count) {
        CHECK_OK(rescind_undo_walk_next(log, &walk, step, STEP_RECORDS, &count, NULL));
        if (count == 0) return total;
        CHECK_OK(rescind_undo_group_by_page(step, count));
        /* A step names its pages before any is locked, so a host can start fetching them. */
        for (size_t at = 0; at < count; at++) {
            uintptr_t first =
                (uintptr_t)pages->bytes + step[at].keys[0] * PAGE_BYTES + step[at].offset;
            __builtin_prefetch((void *)first, 1), __builtin_prefetch((void *)(first + 64), 1);
        }
        for (size_t at = 0; at < count; at += applied) {
            uint64_t page = step[at].keys[0];
            CHECK(page < pages->count);
            CHECK_OK(rescind_undo_apply_page(step + at, count - at, lock_page(pages, page),
                                             PAGE_BYTES, &applied));
            unlock_page(pages, page);
        }
    }
}

/* Each transaction owns every CHAINS-th page, and changes one about `run` times before moving on.
 */
static void apply_images(const char *work, size_t records, size_t image_bytes, uint32_t run,
                         double target) {
    page_file pages = {.count = smoke_run() ? 256 : 16384, .page_bytes = PAGE_BYTES};
    size_t file_bytes = pages.count * PAGE_BYTES, log_bytes;
    unsigned char *before = aligned_memory(file_bytes), *after = aligned_memory(file_bytes);
    uint64_t seed = 1, heads[CHAINS] = {0}, current[CHAINS], end;
    pages.bytes = aligned_memory(file_bytes);
    CHECK((pages.locks = calloc(pages.count, sizeof *pages.locks)) != NULL);
    for (size_t i = 0; i < file_bytes / 8; i++) ((uint64_t *)before)[i] = next_random(&seed);
    memcpy(after, before, file_bytes);

    rescind_undo_log *log;
    CHECK_OK(rescind_undo_log_size(records, records * image_bytes, &log_bytes));
    unsigned char *memory = aligned_memory(log_bytes);
    CHECK_OK(rescind_undo_log_init(memory, log_bytes, &log));
    for (size_t i = 0; i < records; i++) {
        uint64_t chain = next_random(&seed) % CHAINS;
        if (heads[chain] == 0 || next_random(&seed) % run == 0)
            current[chain] = next_random(&seed) % (pages.count / CHAINS) * CHAINS + chain;
        uint32_t offset = (uint32_t)(next_random(&seed) % (PAGE_BYTES - image_bytes + 1));
        unsigned char *changed = after + current[chain] * PAGE_BYTES + offset;
        rescind_undo_new_record image = {&current[chain],         1, changed, image_bytes, offset,
                                         RESCIND_KIND_PAGE_IMAGE, 0};
        CHECK_OK(rescind_undo_log_append(log, chain + 1, &image, &heads[chain]));
        memset(changed, (int)i, image_bytes);
    }
    CHECK_OK(rescind_undo_log_end(log, &end));

    double seconds[3][ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        for (int who = 0; who < 3; who++) {
            long applied = 0;
            memcpy(pages.bytes, after, file_bytes);
            double start = now_seconds();
            for (uint64_t chain = 0; chain < CHAINS; chain++)
                applied += who == 2 ? roll_back(log, chain + 1, heads[chain], &pages)
                                    : (who ? walk_chain_native : walk_chain_o2)(
                                          memory, end, chain + 1, heads[chain], &pages);
            seconds[who][round] = now_seconds() - start;
            CHECK(applied == (long)records && memcmp(pages.bytes, before, file_bytes) == 0);
        }
    char row[100];
    snprintf(row, sizeof row, "%zu images of %zu bytes, %s", records, image_bytes, work);
    report(row, faster(median(seconds[0], ROUNDS), median(seconds[1], ROUNDS)),
           median(seconds[2], ROUNDS), target);
    free(before), free(after), free(pages.bytes), free(pages.locks), free(memory);
}

int main(void) {
    size_t records = smoke_run() ? 10000 : scaled(1000000);
    report_heading("undo: 8 interleaved chains / a C walker with the same checks");
    apply_images("random pages", records, 100, 1, 1.2);
    apply_images("about 8 a page in a row", records, 100, 8, 1.2);
    apply_images("random pages", records / 20, PAGE_BYTES, 1, 1);
    return 0;
}

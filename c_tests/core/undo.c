/* An engine with its own log and cells gets constant-time abort from the tracker alone; and the
 * log refuses damage. The library has no allocator. */
#include "check.h"

enum { CELLS = 1000, BUDGET = 16 };

static rescind_tracker *tracker;
static int cells[CELLS];
static struct {
    uint64_t key;
    int before;
} own_log[2 * CELLS];
static size_t log_end, undone;

static bool apply(const rescind_tracker_batch *batch, const uint64_t *positions) {
    if (batch->transaction == 0) return false;
    for (size_t i = 0; i < batch->count; i++, undone++)
        cells[own_log[positions[i]].key] = own_log[positions[i]].before;
    CHECK_OK(rescind_tracker_confirm(tracker, batch->transaction, batch->count));
    return true;
}

static void settle(uint64_t key) {
    uint64_t positions[BUDGET];
    rescind_tracker_batch batch;
    do CHECK_OK(rescind_tracker_settle(tracker, key, positions, BUDGET, &batch));
    while (apply(&batch, positions));
}

static rescind_status set(uint64_t transaction, uint64_t key, int value) {
    bool needed;
    rescind_status status =
        rescind_tracker_track(tracker, transaction, log_end, &key, 1, 1, &needed);
    if (status != RESCIND_OK) return status;
    if (needed) own_log[log_end].key = key, own_log[log_end++].before = cells[key];
    cells[key] = value;
    return RESCIND_OK;
}

static void abort_returns_before_anything_is_undone(void) {
    size_t size_bytes;
    uint64_t a, b, owner, positions[BUDGET];
    bool deferred;
    rescind_tracker_batch batch;
    rescind_tracker_summary summary;
    CHECK_OK(rescind_tracker_size(2, CELLS + 1, &size_bytes));
    CHECK_OK(
        rescind_tracker_init(aligned_memory(size_bytes), size_bytes, 2, CELLS + 1, 0, &tracker));
    CHECK_OK(rescind_tracker_begin(tracker, 10, &a));
    CHECK_OK(rescind_tracker_begin(tracker, 11, &b));
    for (int i = 0; i < 3 * CELLS; i++) CHECK_OK(set(a, i % CELLS, i + 1));
    CHECK(log_end == CELLS);
    CHECK_STATUS(set(b, 5, -1), RESCIND_ERR_CONFLICT);
    CHECK_OK(rescind_tracker_owner(tracker, 5, &owner));
    CHECK(owner == 10);

    CHECK_OK(rescind_tracker_abort(tracker, a, 100, &deferred));
    CHECK_OK(rescind_tracker_summarize(tracker, &summary));
    CHECK(deferred && summary.pending_records == CELLS && summary.aborted_transactions == 1);
    CHECK_STATUS(set(b, 5, -1), RESCIND_ERR_UNDO_PENDING);
    settle(5);
    CHECK(cells[5] == 0 && undone == 1);
    CHECK_OK(set(b, 5, -1));
    CHECK_OK(rescind_tracker_commit(tracker, b));
    CHECK_STATUS(rescind_tracker_commit(tracker, b), RESCIND_ERR_STATE);

    do CHECK_OK(rescind_tracker_drain(tracker, positions, BUDGET, &batch));
    while (apply(&batch, positions));
    for (int i = 0; i < CELLS; i++) CHECK(cells[i] == (i == 5 ? -1 : 0));
    CHECK_OK(rescind_tracker_summarize(tracker, &summary));
    CHECK(undone == CELLS && summary.aborted_transactions == 0 &&
          summary.oldest_position == UINT64_MAX);
    free(tracker);
}

static void damage_is_reported_with_its_offset(void) {
    enum { SIZE = 1024 };
    char *memory = aligned_memory(SIZE), page[4];
    uint64_t key = 3, head = 0, first, damaged_at = 0;
    rescind_undo_log *log;
    rescind_undo_new_record image = {&key, 1, "8 bytes.", 8, 0, RESCIND_KIND_PAGE_IMAGE, 0};
    rescind_undo_record step[4];
    size_t count, applied;
    CHECK_STATUS(rescind_undo_log_init(memory + 8, SIZE - 8, &log), RESCIND_ERR_MISALIGNED);
    CHECK_OK(rescind_undo_log_init(memory, SIZE, &log));
    CHECK_STATUS(rescind_undo_log_append(log, 1, NULL, &head), RESCIND_ERR_ARGUMENT);
    CHECK_OK(rescind_undo_log_append(log, 1, &image, &head));
    first = head;
    CHECK_OK(rescind_undo_log_append(log, 1, &image, &head));
    memory[first + 50] ^= 1;

    rescind_undo_walk walk = {.xid = 1, .head = head};
    CHECK_OK(rescind_undo_walk_next(log, &walk, step, 4, &count, &damaged_at));
    CHECK(count == 1 && step[0].position == head && step[0].previous == first &&
          step[0].keys[0] == 3);
    CHECK_STATUS(rescind_undo_apply_page(step, 1, page, sizeof page, &applied),
                 RESCIND_ERR_TOO_SMALL);
    CHECK_STATUS(rescind_undo_walk_next(log, &walk, step, 4, &count, &damaged_at),
                 RESCIND_ERR_DAMAGED);
    CHECK(damaged_at == first);
    free(memory);
}

int main(void) {
    abort_returns_before_anything_is_undone();
    damage_is_reported_with_its_offset();
    return 0;
}

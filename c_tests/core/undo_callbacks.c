/* The callbacks of a rollback as C sees them, and a rollback beside another thread's appends. */
#include <pthread.h>
#include <setjmp.h>
#include <string.h>

#include "check.h"

enum { LOG_BYTES = 1 << 22, COUNTER = RESCIND_FIRST_HOST_KIND, CHANGES = 2000 };

typedef struct {
    unsigned char pages[4][8];
    int counter, locks_held, patience;
} host_state;

static void *lock_page(void *context, uint64_t page, size_t *page_bytes) {
    host_state *state = context;
    if (state->patience-- <= 0) return NULL;
    CHECK(state->locks_held++ == 0);
    *page_bytes = sizeof state->pages[page];
    return state->pages[page];
}

static void unlock_page(void *state, uint64_t page) {
    CHECK(page < 4 && --((host_state *)state)->locks_held == 0);
}

/* As a PostgreSQL callback must: its own error jumps no further than its own frame. */
static bool undo_counter(void *context, const rescind_undo_record *record) {
    host_state *state = context;
    jmp_buf on_error;
    if (setjmp(on_error)) return false;
    CHECK(record->kind == COUNTER && state->locks_held == 0);
    if (state->patience-- <= 0) longjmp(on_error, 1);
    state->counter -= *(const unsigned char *)record->payload;
    return true;
}

static uint64_t change(rescind_undo_log *log, uint64_t xid, host_state *state) {
    uint64_t head = 0, seed = xid;
    for (int i = 0; i < CHANGES; i++) {
        uint64_t page = next_random(&seed) % 4;
        unsigned char step = (unsigned char)next_random(&seed), *byte = &state->pages[page][i % 8];
        bool counts = i % 5 == 0;
        rescind_undo_new_record record = {&page, 1, counts ? &step : byte, 1, counts ? 0 : i % 8,
                                          counts ? COUNTER : RESCIND_KIND_PAGE_IMAGE, 0};
        CHECK_OK(rescind_undo_log_append(log, xid, &record, &head));
        if (counts) state->counter += step;
        else *byte = step;
    }
    return head;
}

static void check_restored(const host_state *state, const rescind_undo_walk *walk) {
    static const unsigned char zeros[sizeof state->pages];
    CHECK(walk->head == 0 && state->counter == 0 && state->locks_held == 0);
    CHECK(memcmp(state->pages, zeros, sizeof zeros) == 0);
}

static void stops_at_each_failure_and_resumes(rescind_undo_log *log) {
    host_state state = {0};
    rescind_undo_walk walk = {.xid = 1, .head = change(log, 1, &state)};
    rescind_undo_host host = {&state, NULL, lock_page, unlock_page, undo_counter};
    size_t applied = 0;
    for (rescind_undo_progress progress = {0}; !progress.done; applied += progress.applied) {
        state.patience = 1 + applied % 3;
        rescind_status status = rescind_undo_rollback(log, &walk, &host, SIZE_MAX, &progress);
        CHECK_STATUS(status, progress.done ? RESCIND_OK : RESCIND_ERR_HOST);
        CHECK(progress.stopped_at == walk.head && progress.applied > 0);
    }
    CHECK(applied == CHANGES);
    check_restored(&state, &walk);
}

static void leaves_the_hosts_records_to_it(rescind_undo_log *log) {
    host_state state = {.patience = CHANGES};
    rescind_undo_walk walk = {.xid = 2, .head = change(log, 2, &state)};
    rescind_undo_host host = {&state, NULL, lock_page, unlock_page, NULL}, without_lock = {0};
    CHECK_STATUS(rescind_undo_rollback(log, &walk, &without_lock, 9, NULL), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_undo_rollback(log, &walk, NULL, 9, NULL), RESCIND_ERR_ARGUMENT);
    while (rescind_undo_rollback(log, &walk, &host, SIZE_MAX, NULL) == RESCIND_ERR_UNDO_PENDING) {
        rescind_undo_record record;
        size_t count;
        CHECK_OK(rescind_undo_walk_next(log, &walk, &record, 1, &count, NULL));
        CHECK(count == 1 && undo_counter(&state, &record));
    }
    check_restored(&state, &walk);
}

static void *keep_appending(void *log) {
    for (uint64_t xid = 10; xid < 40; xid++) change(log, xid, &(host_state){0});
    return NULL;
}

static void runs_beside_appends(rescind_undo_log *log) {
    host_state changed = {.patience = CHANGES};
    uint64_t head = change(log, 3, &changed);
    pthread_t appender;
    CHECK(pthread_create(&appender, NULL, keep_appending, log) == 0);
    for (int round = 0; round < 200; round++) {
        host_state state = changed;
        rescind_undo_walk walk = {.xid = 3, .head = head};
        rescind_undo_host host = {&state, NULL, lock_page, unlock_page, undo_counter};
        CHECK_OK(rescind_undo_rollback(log, &walk, &host, SIZE_MAX, NULL));
        check_restored(&state, &walk);
    }
    CHECK(pthread_join(appender, NULL) == 0);
}

int main(void) {
    rescind_undo_log *log;
    CHECK_OK(rescind_undo_log_init(aligned_memory(LOG_BYTES), LOG_BYTES, &log));
    stops_at_each_failure_and_resumes(log);
    leaves_the_hosts_records_to_it(log);
    runs_beside_appends(log);
    free(log);
    return 0;
}

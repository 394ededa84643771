/* Waiting, savepoints and memory, as C meets them. */
#include <errno.h>
#include <sys/resource.h>

#include "scratch.h"

static const rescind_file_operation LOCK_X = {.kind = RESCIND_FILE_LOCK, .path = "x"};
static const rescind_file_operation CREATE_X = {.kind = RESCIND_FILE_CREATE, .path = "x"};
static const uint64_t KEYS[] = {1, 2};

static rescind_store *store;

static rescind_transaction *begin(uint64_t timeout_ms, uint64_t *xid) {
    rescind_transaction *transaction;
    CHECK_STORE(rescind_store_begin(store, &transaction, xid));
    CHECK_STORE(rescind_transaction_set_timeout(transaction, timeout_ms));
    return transaction;
}

static rescind_status await(rescind_task *task) {
    for (bool done;; usleep(100)) {
        rescind_status status = rescind_task_poll(task, &done);
        if (done) return status;
    }
}

static rescind_status append(rescind_transaction *transaction, const uint64_t *key) {
    rescind_undo_new_record image = {key, 1, "old", 3, 0, RESCIND_KIND_PAGE_IMAGE, 0};
    uint64_t position;
    return rescind_transaction_append(transaction, &image, &position);
}

static bool note_blocker(void *seen, uint64_t blocker) {
    *(uint64_t *)seen = blocker;
    return true;
}

static bool commit_owner(void *owner, uint64_t blocker) {
    CHECK(blocker != 0);
    CHECK_STORE(rescind_transaction_commit(owner));
    return false;
}

static void a_wait_ends_by_a_timeout_an_interrupt_or_its_owner(void) {
    uint64_t xid, seen = 0;
    rescind_transaction *owner = begin(0, &xid), *other = begin(5, NULL);
    CHECK_STORE(rescind_transaction_apply(owner, &LOCK_X, 1));
    CHECK_STATUS(rescind_transaction_apply(other, &CREATE_X, 1), RESCIND_ERR_CONFLICT);

    CHECK_STORE(rescind_transaction_set_timeout(other, UINT64_MAX));
    rescind_set_interrupt(note_blocker, &seen);
    CHECK_STATUS(rescind_transaction_apply(other, &CREATE_X, 1), RESCIND_ERR_INTERRUPTED);
    CHECK(seen == xid);
    rescind_task *task;
    CHECK_STORE(rescind_transaction_apply_async(other, &CREATE_X, 1, &task));
    CHECK_STORE(rescind_task_interrupt(task));
    CHECK_STATUS(await(task), RESCIND_ERR_INTERRUPTED);

    rescind_set_interrupt(commit_owner, owner);
    CHECK_STORE(rescind_transaction_apply(other, &CREATE_X, 1));
    rescind_set_interrupt(NULL, NULL);
    CHECK_STORE(rescind_transaction_rollback(other, true));
}

static void a_host_waits_for_a_key_and_for_its_undo(void) {
    rescind_transaction *owner = begin(0, NULL), *next = begin(UINT64_MAX, NULL);
    rescind_task *reserving, *pulling;
    rescind_batch first, second;
    for (int at = 0; at < 2; at++) CHECK_STORE(append(owner, &KEYS[at]));
    CHECK_STORE(rescind_transaction_reserve_async(next, KEYS[0], &reserving));
    CHECK_STORE(rescind_transaction_rollback(owner, false));
    CHECK_STORE(await(reserving));

    CHECK_STORE(rescind_store_pull(store, RESCIND_SCOPE_KEY, KEYS[1], 1, &first));
    CHECK_STATUS(rescind_store_pull_within(store, RESCIND_SCOPE_KEY, KEYS[0], 1, 5, &second),
                 RESCIND_ERR_NOT_READY);
    CHECK_STORE(rescind_store_pull_async(store, RESCIND_SCOPE_KEY, KEYS[0], 1, UINT64_MAX, &second,
                                         &pulling));
    CHECK_STORE(rescind_batch_confirm(&first, 1));
    CHECK_STORE(await(pulling));
    CHECK(second.count == 1 && second.records[0].keys[0] == KEYS[0]);
    CHECK_STORE(rescind_batch_confirm(&second, 1));
    CHECK_STORE(append(next, &KEYS[0]));
    CHECK_STORE(rescind_transaction_reserve(next, KEYS[1]));
    CHECK_STORE(rescind_transaction_commit(next));
}

static void a_savepoint_serves_only_its_own_transaction(void) {
    rescind_transaction *first = begin(0, NULL), *second = begin(0, NULL);
    uint64_t theirs, own;
    rescind_task *task;
    CHECK_STORE(rescind_transaction_savepoint(first, &theirs));
    CHECK_STORE(rescind_transaction_savepoint(second, &own));
    CHECK_STORE(rescind_transaction_apply(second, &CREATE_X, 1));
    CHECK_STATUS(rescind_transaction_rollback_to(second, theirs), RESCIND_ERR_ARGUMENT);
    CHECK_STORE(rescind_transaction_rollback_to_async(second, theirs, &task));
    CHECK_STATUS(await(task), RESCIND_ERR_ARGUMENT);
    CHECK(access("x", F_OK) == 0);
    CHECK_STORE(rescind_transaction_rollback_to(second, own));
    CHECK(access("x", F_OK) != 0);
    CHECK_STORE(rescind_transaction_commit(first));
    CHECK_STORE(rescind_transaction_commit(second));
}

static size_t address_space_bytes(void) {
    size_t pages = 0;
    FILE *numbers = fopen("/proc/self/statm", "r");
    CHECK(numbers && fscanf(numbers, "%zu", &pages) == 1 && fclose(numbers) == 0);
    return pages * (size_t)getpagesize();
}

static void running_out_of_memory_is_an_error(void) {
    enum { COUNT = 8000 };
    static char names[COUNT][8];
    static rescind_file_operation creates[COUNT];
    for (int at = 0; at < COUNT; at++) {
        snprintf(names[at], sizeof names[at], "%d", at);
        creates[at] = (rescind_file_operation){.kind = RESCIND_FILE_CREATE, .path = names[at]};
    }
    rescind_transaction *transaction = begin(0, NULL);
    struct rlimit before;
    CHECK(getrlimit(RLIMIT_AS, &before) == 0);
    int refusals = 0;
    for (rescind_status status = RESCIND_ERR_IO; status != RESCIND_OK; refusals++) {
        struct rlimit tight = {address_space_bytes() + (size_t)refusals * 800000, before.rlim_max};
        CHECK(setrlimit(RLIMIT_AS, &tight) == 0);
        status = rescind_transaction_apply(transaction, creates, COUNT);
        CHECK(setrlimit(RLIMIT_AS, &before) == 0);
        CHECK(status == RESCIND_OK || (rescind_last_error()->system_error == ENOMEM && access("0", F_OK)));
    }
    CHECK(refusals > 2 && access("7999", F_OK) == 0);
    CHECK_STORE(rescind_transaction_commit(transaction));
}

int main(void) {
    char *root = enter_scratch();
    store = open_store(RESCIND_DURABILITY_PROCESS, 0);
    /* First, while there is one heap. The sanitizer's allocator does not return failures. */
#ifdef __SANITIZE_ADDRESS__
    (void)running_out_of_memory_is_an_error;
#else
    running_out_of_memory_is_an_error();
#endif
    a_wait_ends_by_a_timeout_an_interrupt_or_its_owner();
    a_host_waits_for_a_key_and_for_its_undo();
    a_savepoint_serves_only_its_own_transaction();
    CHECK_STORE(rescind_store_close(store));
    leave_scratch(root);
    return 0;
}

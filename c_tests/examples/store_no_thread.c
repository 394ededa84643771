/* A host with its own pages and no threads. The store moves only when it is stepped. */
#include "scratch.h"

static char pages[4][16] = {"zero", "one", "two", "three"};

static void finish(rescind_store *store, rescind_task *task) {
    for (bool done = false, more; !done;) {
        CHECK_STORE(rescind_store_step(store, 64, &more));
        CHECK_STORE(rescind_task_poll(task, &done));
    }
}

/* Applies what is pending on one key, or with RESCIND_SCOPE_ANY on all. */
static void undo(rescind_store *store, uint32_t scope, uint64_t key) {
    for (;;) {
        rescind_batch batch;
        CHECK_STORE(rescind_store_pull(store, scope, key, 64, &batch));
        if (batch.count == 0) return;
        for (size_t at = 0, applied; at < batch.count; at += applied) {
            char *page = pages[batch.records[at].keys[0]];
            CHECK_OK(
                rescind_undo_apply_page(batch.records + at, batch.count - at, page, 16, &applied));
        }
        /* A real host makes its pages durable here. */
        CHECK_STORE(rescind_batch_confirm(&batch, batch.count));
    }
}

int main(void) {
    char *root = enter_scratch();
    rescind_store *store = open_store(RESCIND_DURABILITY_POWER, RESCIND_OPEN_NO_WORKER);
    rescind_transaction *transaction;
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));

    /* Log every before-image, flush once, and only then let the changes reach the disk. */
    uint64_t position = 0;
    for (uint64_t key = 0; key < 4; key++) {
        rescind_undo_new_record image = {.kind = RESCIND_KIND_PAGE_IMAGE,
                                         .keys = &key,
                                         .key_count = 1,
                                         .payload = pages[key],
                                         .payload_bytes = 16};
        CHECK_STORE(rescind_transaction_append(transaction, &image, &position));
    }
    rescind_task *flush;
    CHECK_STORE(rescind_store_flush_async(store, position, &flush));
    finish(store, flush);
    memset(pages, 0, sizeof pages);

    CHECK_STORE(rescind_transaction_rollback(transaction, false));
    undo(store, RESCIND_SCOPE_KEY, 2);
    CHECK(strcmp(pages[2], "two") == 0 && pages[3][0] == 0);
    undo(store, RESCIND_SCOPE_ANY, 0);
    CHECK(strcmp(pages[0], "zero") == 0 && strcmp(pages[3], "three") == 0);

    CHECK_STORE(rescind_store_close(store));
    leave_scratch(root);
    return 0;
}

/* Upgrading a tree, and taking it back after a health check has written into it. */
#include <limits.h>

#include "scratch.h"

static void publish(rescind_transaction *transaction, const char *staged) {
    rescind_file_operation operation = {.kind = RESCIND_FILE_PUBLISH, .path = staged};
    CHECK_STORE(rescind_transaction_apply(transaction, &operation, 1));
}

int main(void) {
    char *root = enter_scratch(), staged[PATH_MAX], file[PATH_MAX + 8];
    CHECK(mkdir("app", 0755) == 0);
    put_file("app/main", "v1", 2);

    rescind_store *store;
    rescind_transaction *transaction;
    uint64_t xid;
    CHECK_STORE(rescind_store_open(root, NULL, &store));
    CHECK_STORE(rescind_store_begin(store, &transaction, &xid));
    CHECK_STORE(rescind_transaction_set_label(transaction, "deploy v2"));

    /* Any program may fill what is staged. */
    CHECK_STORE(rescind_transaction_stage(transaction, "app", staged, sizeof staged));
    snprintf(file, sizeof file, "%s/main", staged);
    put_file(file, "v2", 2);
    publish(transaction, staged);
    CHECK_STORE(rescind_transaction_stage_file(transaction, "image", staged, sizeof staged));
    put_file(staged, "streamed", 8);
    publish(transaction, staged);
    CHECK(file_holds("app/main", "v2") && file_holds("image", "streamed"));

    rescind_details details = {.size_bytes = sizeof details};
    CHECK_STORE(rescind_store_details(store, xid, &details));
    CHECK(strcmp(details.label, "deploy v2") == 0 && details.process == (uint64_t)getpid());

    /* The health check leaves a file behind, and fails. */
    put_file("app/cache", "theirs", 6);
    CHECK_STORE(rescind_transaction_rollback(transaction, true));
    CHECK(file_holds("app/main", "v1") && access("image", F_OK) != 0);

    rescind_kept *kept;
    size_t count;
    CHECK_STORE(rescind_store_kept(store, &kept, &count));
    CHECK(count == 1 && strcmp(kept->path, "app/cache") == 0);
    CHECK_STORE(rescind_store_put_back(store, kept->location));
    CHECK(file_holds("app/cache", "theirs"));
    rescind_list_free(kept);

    /* Outside a staged tree, such a file is moved only when you say so. */
    rescind_file_operation removal = {.kind = RESCIND_FILE_RMTREE, .path = "app"};
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
    CHECK_STORE(rescind_transaction_apply(transaction, &removal, 1));
    put_file("app", "theirs", 6);
    CHECK_STATUS(rescind_transaction_rollback(transaction, true), RESCIND_ERR_UNRESTORED);

    rescind_stuck *stuck;
    CHECK_STORE(rescind_store_stuck(store, &stuck, &count));
    CHECK(count == 1 && strcmp(stuck->path, "app") == 0);
    CHECK(stuck->remedy == RESCIND_REMEDY_SET_ASIDE);
    rescind_list_free(stuck);
    CHECK_STORE(rescind_store_set_aside(store));
    CHECK(file_holds("app/main", "v1"));

    CHECK_STORE(rescind_store_close(store));
    leave_scratch(root);
    return 0;
}

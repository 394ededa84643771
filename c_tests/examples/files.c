/* File operations that roll back. Any directory will do as the root. */
#include "scratch.h"

int main(void) {
    char *root = enter_scratch();
    put_file("config", "old", 3);

    rescind_store *store;
    rescind_transaction *transaction;
    CHECK_STORE(rescind_store_open(root, NULL, &store));
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
    rescind_file_operation upgrade[] = {
        {.kind = RESCIND_FILE_MKDIR, .path = "bin", .mode = 0755},
        {.kind = RESCIND_FILE_CREATE,
         .path = "bin/tool",
         .data = "v2",
         .data_bytes = 2,
         .mode = 0755},
        {.kind = RESCIND_FILE_REPLACE, .path = "config", .data = "new", .data_bytes = 3},
    };
    CHECK_STORE(rescind_transaction_apply(transaction, upgrade, 3));
    CHECK(file_holds("config", "new"));

    /* This returns at once. Each path is right when it has been settled, and all after the drain.
     */
    CHECK_STORE(rescind_transaction_rollback(transaction, false));
    CHECK_STORE(rescind_store_settle(store, "config"));
    CHECK(file_holds("config", "old"));
    CHECK_STORE(rescind_store_drain(store));
    CHECK(access("bin", F_OK) != 0);

    CHECK_STORE(rescind_store_close(store));
    leave_scratch(root);
    return 0;
}

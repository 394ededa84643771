/* An event loop that never blocks on the disk: the store's worker does, and signals a descriptor.
 */
#include <poll.h>

#include "scratch.h"

enum { CLIENTS = 8 };

int main(void) {
    char *root = enter_scratch();
    rescind_store *store = open_store(RESCIND_DURABILITY_POWER, 0);
    struct pollfd ready = {.events = POLLIN};
    CHECK_STORE(rescind_store_descriptor(store, &ready.fd));

    /* Each client creates a file, and commits when that has succeeded. */
    struct {
        rescind_transaction *transaction;
        rescind_task *task;
    } clients[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        char name[] = {(char)('a' + i), 0};
        rescind_file_operation create = {
            .kind = RESCIND_FILE_CREATE, .path = name, .data = name, .data_bytes = 1, .mode = 0644};
        CHECK_STORE(rescind_store_begin(store, &clients[i].transaction, NULL));
        CHECK_STORE(
            rescind_transaction_apply_async(clients[i].transaction, &create, 1, &clients[i].task));
    }

    for (int committed = 0; committed < CLIENTS;) {
        uint64_t signals;
        CHECK(poll(&ready, 1, -1) == 1 && read(ready.fd, &signals, sizeof signals) > 0);
        for (int i = 0; i < CLIENTS; i++) {
            bool done = false;
            if (clients[i].task) CHECK_STORE(rescind_task_poll(clients[i].task, &done));
            if (done && clients[i].transaction) {
                CHECK_STORE(
                    rescind_transaction_commit_async(clients[i].transaction, &clients[i].task));
                clients[i].transaction = NULL;
            } else if (done) {
                clients[i].task = NULL;
                committed++;
            }
        }
    }

    CHECK_STORE(rescind_store_close(store));
    CHECK(file_holds("a", "a") && file_holds("h", "h"));
    leave_scratch(root);
    return 0;
}

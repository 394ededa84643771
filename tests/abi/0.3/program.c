/* Written against version 0.3, and never edited: it must run with every later library.
 * It covers what 0.3 added. Its argument is an empty directory. */
#include "rescind.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__))
#define OK(call) EXPECT((call) == RESCIND_OK)

static char pages[4][8];
static int locks, own_records;
static rescind_undo_log *undo_log;

static void fail(int line) {
    fprintf(stderr, "the 0.3 program failed at line %d\n", line);
    exit(1);
}

static void *aligned(size_t size_bytes) {
    char *memory = malloc(size_bytes + RESCIND_ALIGNMENT);
    EXPECT(memory);
    return memory + (RESCIND_ALIGNMENT - (uintptr_t)memory % RESCIND_ALIGNMENT);
}

static const void *locate(void *context, uint64_t page) {
    return (char *)context + page * sizeof pages[0];
}

/* The last page cannot be locked. */
static void *lock(void *context, uint64_t page, size_t *page_bytes) {
    if (page == 3) return NULL;
    locks++;
    *page_bytes = sizeof pages[0];
    return (char *)context + page * sizeof pages[0];
}

static void unlock(void *context, uint64_t page) {
    EXPECT(context == pages && page < 3 && locks-- == 1);
}

static bool undo(void *context, const rescind_undo_record *record) {
    own_records++;
    return context == pages && record->kind == 300;
}

static const rescind_undo_host host = {
    .context = pages, .locate = locate, .lock = lock, .unlock = unlock, .undo = undo};

static void change(rescind_tracker *tracker, uint64_t transaction, uint64_t page, char byte) {
    rescind_undo_new_record image = {.kind = RESCIND_KIND_PAGE_IMAGE, .keys = &page, .key_count = 1,
                                     .payload = pages[page], .payload_bytes = 1};
    OK(rescind_undo_write(undo_log, tracker, transaction, &image));
    pages[page][0] = byte;
}

static void rolling_back(void) {
    uint64_t transaction, savepoint, key = 9;
    rescind_undo_new_record own = {.kind = 300, .keys = &key, .key_count = 1};
    rescind_undo_chain chain;
    rescind_undo_progress progress;
    OK(rescind_undo_begin(undo_log, NULL, 1, &transaction));
    change(NULL, transaction, 0, 'a');
    OK(rescind_undo_savepoint(undo_log, NULL, transaction, &savepoint));
    change(NULL, transaction, 0, 'b');
    OK(rescind_undo_write(undo_log, NULL, transaction, &own));
    OK(rescind_undo_chain_of(undo_log, transaction, savepoint, &chain));
    OK(rescind_undo_rollback(undo_log, &chain.walk, &host, 1, &progress));
    EXPECT(progress.applied == 1 && !progress.done && own_records == 1 && pages[0][0] == 'b');
    OK(rescind_undo_rollback(undo_log, &chain.walk, &host, SIZE_MAX, &progress));
    EXPECT(progress.applied == 1 && progress.done && pages[0][0] == 'a');
    OK(rescind_undo_rolled_back(undo_log, NULL, &chain, 1));

    change(NULL, transaction, 3, 'c');
    OK(rescind_undo_chain_of(undo_log, transaction, 0, &chain));
    EXPECT(rescind_undo_rollback(undo_log, &chain.walk, &host, 9, &progress) == RESCIND_ERR_HOST);
    EXPECT(progress.applied == 0 && progress.stopped_at == chain.walk.head);
    OK(rescind_undo_commit(undo_log, NULL, transaction));
}

static void recovering(void *memory, size_t size_bytes) {
    uint64_t transaction, damaged_at;
    rescind_undo_chain chains[4];
    size_t count;
    for (uint64_t page = 0; page < 2; page++) {
        OK(rescind_undo_begin(undo_log, NULL, 10 + page, &transaction));
        change(NULL, transaction, page, 'x');
    }
    OK(rescind_undo_log_attach(memory, size_bytes, &undo_log));
    OK(rescind_undo_find_unfinished(undo_log, NULL, chains, 4, &count, &damaged_at));
    EXPECT(count == 2 && chains[0].walk.xid + chains[1].walk.xid == 21 && chains[0].transaction);
    OK(rescind_undo_recover(undo_log, chains, count, &host, SIZE_MAX, NULL));
    OK(rescind_undo_rolled_back(undo_log, NULL, chains, count));
    EXPECT(pages[0][0] == 'a' && pages[1][0] == 0);
}

static void aborting(void) {
    uint64_t transaction, positions[4];
    rescind_tracker *tracker;
    rescind_tracker_batch batch;
    rescind_undo_progress progress;
    size_t size_bytes, count;
    OK(rescind_tracker_size(4, 16, &size_bytes));
    OK(rescind_tracker_init(aligned(size_bytes), size_bytes, 4, 16, 0, &tracker));
    OK(rescind_undo_find_unfinished(undo_log, tracker, NULL, 0, &count, NULL));
    EXPECT(count == 0);
    OK(rescind_undo_begin(undo_log, tracker, 20, &transaction));
    change(tracker, transaction, 2, 'y');
    OK(rescind_undo_abort(undo_log, tracker, transaction));
    OK(rescind_tracker_settle(tracker, 2, positions, 4, &batch));
    OK(rescind_undo_apply(undo_log, batch.transaction, positions, batch.count, &host, &progress));
    OK(rescind_undo_confirm(undo_log, tracker, batch.transaction, progress.applied));
    EXPECT(progress.applied == 1 && pages[2][0] == 0 && locks == 0);
}

static void in_a_store(const char *root) {
    rescind_file_operation create = {.kind = RESCIND_FILE_CREATE, .mode = 0644, .path = "new"};
    rescind_details details = {.size_bytes = sizeof details};
    rescind_store *store;
    rescind_transaction *transaction;
    const char **placed;
    uint64_t xid;
    size_t count;
    OK(rescind_store_open(root, NULL, &store));
    OK(rescind_store_begin(store, &transaction, &xid));
    OK(rescind_transaction_declare_gid(transaction, "gid"));
    OK(rescind_transaction_own_new_files(transaction));
    OK(rescind_transaction_apply(transaction, &create, 1));
    OK(rescind_store_placed(store, xid, &placed, &count));
    EXPECT(count == 1 && strcmp(placed[0], "new") == 0);
    rescind_list_free(placed);
    OK(rescind_store_details(store, xid, &details));
    EXPECT(details.log_bytes > 0 && strcmp(details.label, "gid") == 0);
    OK(rescind_transaction_prepare(transaction, "gid", 3));
    OK(rescind_store_commit_prepared_lazily(store, "gid", 3));
    EXPECT(rescind_store_commit_prepared(store, "gid", 3) == RESCIND_ERR_NOT_FOUND);
    OK(rescind_store_erase(store));
    OK(rescind_store_close(store));
}

int main(int count, char **arguments) {
    size_t size_bytes;
    EXPECT(count == 2 && RESCIND_UNDO_MAX_TRANSACTIONS >= 65000);
    OK(rescind_undo_log_size_recoverable(4, 16, 64, &size_bytes));
    void *memory = aligned(size_bytes);
    OK(rescind_undo_log_init_recoverable(memory, size_bytes, 4, &undo_log));
    rolling_back();
    recovering(memory, size_bytes);
    aborting();
    in_a_store(arguments[1]);
    return 0;
}

/* Written against version 0.1, and never edited: it must run with every later library.
 * Its argument is an empty directory. */
#include "rescind.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__))
#define OK(call) EXPECT((call) == RESCIND_OK)

static void fail(int line) {
    fprintf(stderr, "the 0.1 program failed at line %d\n", line);
    exit(1);
}

/* Sizes are asked for, since a later library may need more. */
static void *memory_of(size_t size_bytes) {
    char *memory = malloc(size_bytes + RESCIND_ALIGNMENT);
    EXPECT(memory);
    return memory + (RESCIND_ALIGNMENT - (uintptr_t)memory % RESCIND_ALIGNMENT);
}

static void pool(void) {
    uint32_t descriptors[3][2] = {{7, 0}, {8, 0}, {7, 5}}, found[3];
    rescind_pool pool = {
        descriptors, 3, {8, RESCIND_POOL_ABSENT, RESCIND_POOL_ABSENT, 0, RESCIND_POOL_ABSENT, 4}};
    rescind_pool_target target = {RESCIND_POOL_TRUNCATE, 0, 0, 7, 0, 1};
    rescind_pool_query *query;
    rescind_pool_index *index;
    rescind_pool_cursor cursor;
    size_t size = RESCIND_POOL_SMALL_QUERY_BYTES, count;
    OK(rescind_pool_query_init(memory_of(size), size, &pool.layout, &target, 1, &query));
    OK(rescind_pool_cursor_init(&cursor, 0, 3));
    OK(rescind_pool_scan(&pool, query, &cursor, found, 3, &count));
    EXPECT(count == 1 && found[0] == 2);
    OK(rescind_pool_index_size(3, &size));
    OK(rescind_pool_index_init(memory_of(size), size, &pool, &index));
    descriptors[1][0] = 7, descriptors[1][1] = 9;
    OK(rescind_pool_index_update(index, &pool, 1));
    OK(rescind_pool_cursor_init(&cursor, 0, 3));
    OK(rescind_pool_index_scan(index, &pool, query, &cursor, found, 3, &count));
    EXPECT(count == 2 && found[0] + found[1] == 3);
}

static uint64_t page_number = 4;
static const rescind_undo_new_record IMAGE = {
    &page_number, 1, "old", 3, 1, RESCIND_KIND_PAGE_IMAGE, 0};

static void expect_image(const rescind_undo_record *record) {
    char page[] = "[new]";
    size_t applied;
    OK(rescind_undo_apply_page(record, 1, page, sizeof page, &applied));
    EXPECT(record->keys[0] == page_number && applied == 1 && strcmp(page, "[old]") == 0);
}

static void undo(void) {
    rescind_undo_log *log;
    rescind_undo_walk walk = {9, 0, 0, 0};
    rescind_undo_record record;
    size_t size, count;
    OK(rescind_undo_log_size(1, 3, &size));
    OK(rescind_undo_log_init(memory_of(size), size, &log));
    OK(rescind_undo_log_append(log, 9, &IMAGE, &walk.head));
    OK(rescind_undo_walk_next(log, &walk, &record, 1, &count, NULL));
    expect_image(&record);

    rescind_tracker *tracker;
    rescind_tracker_batch batch;
    uint64_t transaction, position;
    bool needed, deferred;
    OK(rescind_tracker_size(1, 1, &size));
    OK(rescind_tracker_init(memory_of(size), size, 1, 1, 0, &tracker));
    OK(rescind_tracker_begin(tracker, 9, &transaction));
    OK(rescind_tracker_track(tracker, transaction, 77, &page_number, 1, 0, &needed));
    OK(rescind_tracker_abort(tracker, transaction, 0, &deferred));
    OK(rescind_tracker_settle(tracker, page_number, &position, 1, &batch));
    EXPECT(needed && deferred && batch.count == 1 && position == 77);
    OK(rescind_tracker_confirm(tracker, batch.transaction, 1));
}

static void prepared(void) {
    rescind_prepared *table;
    rescind_prepared_entry entry;
    rescind_prepared_removed removed;
    size_t size;
    OK(rescind_prepared_size(2, &size));
    OK(rescind_prepared_init(memory_of(size), size, 2, 0, &table));
    OK(rescind_prepared_add(table, 7, "a", 1, 10, 20, 5, RESCIND_PREPARED_LOGGED));
    EXPECT(rescind_prepared_add(table, 8, "a", 1, 20, 30, 0, RESCIND_PREPARED_LOGGED) ==
           RESCIND_ERR_DUPLICATE_GID);
    OK(rescind_prepared_find_gid(table, "a", 1, &entry));
    OK(rescind_prepared_remove(table, entry.xid, &removed));
    EXPECT(entry.xid == 7 && removed.end == 20 && removed.host_word == 5);
}

static void store(const char *root) {
    rescind_store_options options = {sizeof options, RESCIND_DURABILITY_POWER,
                                     RESCIND_OPEN_NO_WORKER};
    rescind_file_operation create = {RESCIND_FILE_CREATE, 0644, "x", NULL, "data", 4, 0, 0, 0};
    rescind_counters counters = {sizeof counters, 0, 0, 0, 0, 0, 0, 0};
    rescind_store *store;
    rescind_transaction *transaction;
    rescind_unfinished unfinished;
    rescind_batch batch;
    rescind_task *task;
    uint64_t position;
    size_t count;
    bool more, done;
    OK(rescind_store_open(root, &options, &store));
    OK(rescind_store_begin(store, &transaction, NULL));
    OK(rescind_transaction_append(transaction, &IMAGE, &position));
    OK(rescind_transaction_apply(transaction, &create, 1));
    EXPECT(rescind_transaction_apply(transaction, &create, 1) == RESCIND_ERR_IO);
    EXPECT(rescind_last_error()->system_error == EEXIST && rescind_last_error()->operation == 0);
    OK(rescind_transaction_prepare(transaction, "gid", 3));
    OK(rescind_store_unfinished(store, &unfinished, 1, &count));
    EXPECT(count == 1 && unfinished.phase == RESCIND_PHASE_PREPARED && unfinished.gid[2] == 'd');
    OK(rescind_store_rollback_prepared(store, "gid", 3, false));
    OK(rescind_store_pull(store, RESCIND_SCOPE_KEY, page_number, 1, &batch));
    expect_image(batch.records);
    OK(rescind_batch_confirm(&batch, 1));

    OK(rescind_store_begin(store, &transaction, NULL));
    OK(rescind_transaction_apply(transaction, &create, 1));
    OK(rescind_transaction_commit_async(transaction, &task));
    OK(rescind_store_step(store, 8, &more));
    OK(rescind_task_poll(task, &done));
    OK(rescind_store_counters(store, &counters));
    EXPECT(done && counters.pending_records == 0 && counters.applied_records == 2);
    OK(rescind_store_close(store));
}

int main(int count, char **arguments) {
    EXPECT(count == 2 && *rescind_version() && *rescind_strerror(RESCIND_ERR_FULL));
    pool();
    undo();
    prepared();
    store(arguments[1]);
    return 0;
}

/* Calls the C ABI in any order, with any numbers, keeping only its rules of ownership. */
#include <rescind.h>
#include <stdlib.h>
#include <string.h>

static const uint8_t *input, *input_end;

static uint8_t byte(void) { return input < input_end ? *input++ : 0; }

/* Mostly small, and sometimes at an edge. */
static uint64_t number(void) {
    uint8_t drawn = byte();
    return drawn < 224   ? drawn % 8
           : drawn < 240 ? UINT64_MAX - drawn % 4
                         : (uint64_t)1 << byte() % 64;
}

/* A panic is caught at the boundary, and nothing here damages memory. */
static bool ok(rescind_status status) {
    if (status == RESCIND_ERR_INTERNAL || status == RESCIND_ERR_DAMAGED) abort();
    return status == RESCIND_OK;
}

static _Alignas(64) char memory[4][16384];

static void call_pool(void) {
    static uint32_t descriptors[64][5];
    rescind_pool pool = {descriptors, 64, {20, 0, 4, 8, 12, 16}};
    rescind_pool_index *index;
    memset(descriptors, 0, sizeof descriptors);
    if (!ok(rescind_pool_index_init(memory[0], sizeof memory[0], &pool, &index))) abort();
    while (input < input_end) {
        uint32_t buffer = byte() % 64, found[8];
        for (int field = 0; field < 5; field++) descriptors[buffer][field] = (uint32_t)number();
        ok(rescind_pool_index_update(index, &pool, buffer));
        rescind_pool_target targets[3];
        for (int i = 0; i < 3; i++)
            targets[i] =
                (rescind_pool_target){byte() % 4, number(), number(), number(), number(), number()};
        rescind_pool_query *query;
        rescind_pool_cursor cursor;
        size_t totals[2] = {0}, count;
        if (!ok(rescind_pool_query_init(memory[1], sizeof memory[1], &pool.layout, targets,
                                        byte() % 4, &query)))
            continue;
        uint32_t first = number(), end = 64 - number();
        for (int indexed = 0; indexed < 2; indexed++) {
            if (!ok(rescind_pool_cursor_init(&cursor, first, end))) break;
            while (ok(indexed
                          ? rescind_pool_index_scan(index, &pool, query, &cursor, found, 8, &count)
                          : rescind_pool_scan(&pool, query, &cursor, found, 8, &count)) &&
                   count)
                totals[indexed] += count;
        }
        if (totals[0] != totals[1]) abort();
    }
}

static void call_prepared(void) {
    rescind_prepared *table;
    rescind_prepared_checkpoint checkpoint = {0};
    rescind_prepared_entry entries[2];
    rescind_prepared_removed removed;
    rescind_prepared_summary summary;
    uint64_t xids[4];
    size_t count;
    if (!ok(rescind_prepared_init(memory[0], sizeof memory[0], number(), number(), &table))) return;
    const char *gid = memset(memory[1], 'g', 256);
    while (input < input_end) switch (byte() % 10) {
        case 0:
            ok(rescind_prepared_add(table, number(), gid, byte(), number(), number(), 0, number()));
            break;
        case 1:
            ok(rescind_prepared_replay(table, number(), gid, byte(), number(), number(), 0,
                                       number()));
            break;
        case 2:
            ok(rescind_prepared_remove(table, number(), &removed));
            break;
        case 3:
            ok(rescind_prepared_find_gid(table, gid, byte(), entries));
            break;
        case 4:
            ok(rescind_prepared_set_positions(table, number(), number(), number()));
            break;
        case 5:
            ok(rescind_prepared_checkpoint_begin(table, number(), &checkpoint));
            break;
        case 6:
            ok(rescind_prepared_checkpoint_next(table, &checkpoint, entries, byte() % 3, &count));
            break;
        case 7:
            ok(rescind_prepared_checkpoint_confirm(table, &checkpoint, &count));
            break;
        case 8:
            ok(rescind_prepared_list(table, xids, byte() % 5, &count));
            break;
        default:
            ok(rescind_prepared_summarize(table, &summary));
        }
}

static void call_tracker(void) {
    rescind_tracker *tracker;
    rescind_tracker_batch batch;
    uint64_t transactions[4] = {0}, savepoint = 0, positions[4];
    bool flag;
    if (!ok(rescind_tracker_init(memory[0], sizeof memory[0], number(), byte() % 32, 0, &tracker)))
        return;
    while (input < input_end) {
        uint64_t *transaction = &transactions[byte() % 4], keys[3] = {number(), number(), number()};
        switch (byte() % 9) {
        case 0:
            ok(rescind_tracker_begin(tracker, number(), transaction));
            break;
        case 1:
            ok(rescind_tracker_track(tracker, *transaction, number(), keys, byte() % 4, number(),
                                     &flag));
            break;
        case 2:
            ok(rescind_tracker_savepoint(tracker, *transaction, &savepoint));
            break;
        case 3:
            ok(rescind_tracker_commit(tracker, *transaction));
            break;
        case 4:
            ok(rescind_tracker_abort(tracker, *transaction, number(), &flag));
            break;
        case 5:
            ok(rescind_tracker_settle(tracker, keys[0], positions, byte() % 5, &batch));
            break;
        case 6:
            ok(rescind_tracker_unwind(tracker, *transaction, byte() % 2 ? savepoint : number(),
                                      positions, byte() % 5, &batch));
            break;
        case 7:
            ok(rescind_tracker_drain(tracker, positions, byte() % 5, &batch));
            break;
        default:
            ok(rescind_tracker_confirm(tracker, *transaction, number()));
        }
    }
}

static const char *path(void) {
    static const char *const PATHS[] = {"a",   "b",     "c",        "a/a",    "a/b",
                                        "b/a", "a/a/a", "a/",       "a/..",   "./b//",
                                        ".",   "",      ".rescind", "user.a", NULL};
    return PATHS[byte() % (sizeof PATHS / sizeof *PATHS)];
}

static void call_transaction(rescind_store *store, rescind_transaction **held, uint64_t *savepoint,
                             rescind_batch *batch) {
    uint64_t keys[2] = {number(), number()}, position;
    rescind_file_operation operations[3];
    if (!*held) ok(rescind_store_begin(store, held, NULL));
    switch (byte() % 8) {
    case 0:
        ok(rescind_transaction_append(*held,
                                      &(rescind_undo_new_record){keys, byte() % 3, memory, byte(),
                                                                 number(), byte() % 2 ? 1 : 256,
                                                                 byte() % 2},
                                      &position));
        break;
    case 1:
        ok(rescind_transaction_savepoint(*held, savepoint));
        break;
    case 2:
        ok(rescind_transaction_rollback_to(*held, byte() % 4 ? *savepoint : number()));
        break;
    case 3:
        if (!batch->count) ok(rescind_transaction_pull(*held, number(), batch));
        break;
    case 4:
        ok(rescind_transaction_rollback(*held, byte() % 2)), *held = NULL;
        break;
    case 5:
        if (ok(rescind_transaction_prepare(*held, "ggg", byte() % 4))) *held = NULL;
        break;
    default:
        for (int i = 0; i < 3; i++)
            operations[i] = (rescind_file_operation){
                byte() % 16, 0700 | byte() % 64, path(),     path(),    memory,
                byte(),      number(),           UINT32_MAX, UINT32_MAX};
        ok(rescind_transaction_apply(*held, operations, byte() % 4));
    }
}

/* Never commits, so that the caller can check that nothing is left. */
static void call_store(const char *root) {
    rescind_store_options options = {sizeof options, byte() % 2, RESCIND_OPEN_NO_WORKER};
    rescind_store *store;
    rescind_transaction *transactions[2] = {0};
    rescind_batch batch = {0};
    uint64_t savepoints[2] = {0};
    bool more;
    if (!ok(rescind_store_open(root, &options, &store))) abort();
    while (input < input_end) {
        uint8_t drawn = byte();
        switch (drawn % 12) {
        case 0:
            if (!batch.count) ok(rescind_store_pull(store, byte() % 4, number(), number(), &batch));
            break;
        case 1:
            ok(rescind_batch_confirm(&batch, number()));
            break;
        case 2:
            ok(rescind_store_rollback_prepared(store, "ggg", byte() % 4, byte() % 2));
            break;
        case 3:
            ok(rescind_store_step(store, number(), &more));
            break;
        case 4:
            ok(rescind_store_settle(store, path()));
            break;
        case 5:
            ok(rescind_store_flush(store, number())), ok(rescind_store_verify(store));
            break;
        default:
            call_transaction(store, &transactions[drawn % 2], &savepoints[drawn % 2], &batch);
        }
    }
    ok(rescind_batch_confirm(&batch, 0));
    for (int i = 0; i < 2; i++) ok(rescind_transaction_rollback(transactions[i], false));
    for (size_t i = 0; i < 4; i++) ok(rescind_store_rollback_prepared(store, "ggg", i, false));
    if (rescind_store_drain(store) == RESCIND_ERR_UNRESTORED || !ok(rescind_store_close(store)))
        abort();
}

void make_calls(const char *root, const uint8_t *bytes, size_t size_bytes) {
    input = bytes, input_end = bytes + size_bytes;
    switch (byte() % 5) {
    case 0:
        call_pool();
        break;
    case 1:
        call_prepared();
        break;
    case 2:
        call_tracker();
        break;
    default:
        call_store(root);
    }
}

/* A toy host around the fragments of docs/adoption.md, which the build cuts out as fragment_N.h. */
#include <string.h>

#include "check.h"

enum { WHOLE_PAGE = 1, PREPARE, COMMIT_PREPARED, buffer_count = 1000 };

typedef struct {
    uint32_t relation, block;
} Descriptor;

static Descriptor descriptors[buffer_count];
static void *shared;
static uint64_t deleted_xid, settled_page, records_written;

static Descriptor *lock_buffer(uint32_t buffer) { return &descriptors[buffer]; }
static void unlock_buffer(Descriptor *descriptor) { (void)descriptor; }
static void evict(Descriptor *descriptor) { descriptor->block = RESCIND_POOL_EMPTY_BLOCK; }
static void delete_state_if_present(uint64_t xid) { deleted_xid = xid; }
static void settle(uint64_t page) { settled_page = page; }
static uint64_t reserve_undo_record(void) { return 77; }
static void write_undo_record(uint64_t page) { records_written += page == settled_page; }

static void *shared_memory(size_t size) {
    free(shared);
    return shared = aligned_memory(size);
}

static void adopt_pool(void) {
    uint32_t relation = 1, buffer = 4, block = 9;
    rescind_pool_index *index;
    size_t size;
    for (uint32_t i = 0; i < buffer_count; i++) descriptors[i] = (Descriptor){i % 2, i};
#include "fragment_1.h"
#include "fragment_2.h"
    for (uint32_t i = 0; i < buffer_count; i++)
        CHECK(descriptors[i].block == (i % 2 ? RESCIND_POOL_EMPTY_BLOCK : i));
#include "fragment_3.h"
#include "fragment_4.h"
    CHECK_OK(rescind_pool_cursor_init(&cursor, 0, buffer_count));
    CHECK_OK(rescind_pool_index_scan(index, &pool, query, &cursor, found, 256, &count));
    CHECK(count == 1 && found[0] == buffer);
}

static void replay(rescind_prepared *table, int record, uint64_t xid) {
    const char *gid = "gid";
    uint64_t gid_bytes = 3, start = 10, end = 20;
    rescind_prepared_removed removed;
    switch (record) {
#include "fragment_6.h"
    }
}

static void adopt_prepared(void) {
    size_t size, max_prepared = 2, seed = 1;
    rescind_prepared *table;
    rescind_prepared_entry entry;
#include "fragment_5.h"
    CHECK_OK(rescind_prepared_replay(table, 6, "old", 3, 0, 0, 0, RESCIND_PREPARED_SPILLED));
    replay(table, PREPARE, 7);
    CHECK_OK(rescind_prepared_find_gid(table, "gid", 3, &entry));
    replay(table, COMMIT_PREPARED, 6);
    replay(table, COMMIT_PREPARED, entry.xid);
    CHECK(deleted_xid == 6 && rescind_prepared_find_xid(table, 7, &entry) == RESCIND_ERR_NOT_FOUND);
}

static void adopt_undo(void) {
    uint64_t xid = 7, page = 3, threshold_records = 0, transaction, position;
    rescind_tracker *tracker;
    rescind_tracker_batch batch;
    bool needed, deferred;
    CHECK_OK(rescind_tracker_init(shared_memory(1 << 16), 1 << 16, 1, 1, 0, &tracker));
#include "fragment_7.h"
    CHECK_OK(rescind_tracker_settle(tracker, page, &position, 1, &batch));
    CHECK(deferred && records_written == 1 && batch.count == 1 && position == reserve_undo_record());
}

int main(void) {
    adopt_pool();
    adopt_prepared();
    adopt_undo();
    return 0;
}

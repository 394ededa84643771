/* Finds the buffers of a drop or a flush. The server rechecks each under its header lock. */
#include "postgres.h"

#include "rescind/glue.h"
#include "storage/buf_internals.h"
#include "storage/shmem.h"

int RescindBufferDropSetting = RESCIND_DROP_INDEX;

static rescind_pool pool;
static rescind_pool_index *pool_index;

Size RescindBufferShmemSize(void) {
    size_t size = 0;

    if (RescindBufferDropSetting == RESCIND_DROP_INDEX)
        RescindMust(rescind_pool_index_size(NBuffers, &size), "size the buffer index");
    return size;
}

/* Runs at start-up and again after each crash, when the pool has just been emptied. */
void RescindBufferShmemInit(void) {
    Size size = RescindBufferShmemSize();
    bool exists;
    void *memory;

    pool.descriptors = BufferDescriptors;
    pool.buffer_count = NBuffers;
    pool.layout = (rescind_pool_layout){
        .stride = sizeof(BufferDescPadded),
        .tablespace = offsetof(BufferDesc, tag.RESCIND_TAG_TABLESPACE),
        .database = offsetof(BufferDesc, tag.RESCIND_TAG_DATABASE),
        .relation = offsetof(BufferDesc, tag.RESCIND_TAG_RELATION),
        .fork = offsetof(BufferDesc, tag.forkNum),
        .block = offsetof(BufferDesc, tag.blockNum),
    };
    if (size == 0) return;
    memory = ShmemInitStruct("rescind buffer index", size, &exists);
    RescindMust(exists ? rescind_pool_index_attach(memory, size, &pool_index)
                       : rescind_pool_index_init(memory, size, &pool, &pool_index),
                "set up the buffer index");
}

void RescindBufferRetagged(int buffer) {
    if (pool_index == NULL) return;
    RescindMust(rescind_pool_index_update(pool_index, &pool, buffer), "update the buffer index");
}

/* Makes room for the targets. If it returns false, the pass visits every buffer: a drop comes
 * after the commit point, so it may not fail for lack of memory. */
static bool begin_pass(RescindPass *pass, RescindPurpose purpose, int target_count) {
    size_t query_size;

    pass->query = NULL;
    pass->allocation = NULL;
    pass->next = pass->count = pass->total_found = 0;
    pass->purpose = purpose;
    pass->targets = pass->small_targets;
    pass->target_count = target_count;
    if (RescindBufferDropSetting == RESCIND_DROP_OFF) return false;
    if (target_count <= RESCIND_POOL_SMALL_QUERY_TARGETS) return true;

    if (rescind_pool_query_size(target_count, &query_size) == RESCIND_OK)
        pass->targets = pass->allocation =
            palloc_extended(target_count * sizeof *pass->targets + RESCIND_ALIGNMENT + query_size,
                            MCXT_ALLOC_HUGE | MCXT_ALLOC_NO_OOM);
    if (pass->allocation == NULL) RescindCount(RESCIND_FULL_PASSES, 1);
    return pass->allocation != NULL;
}

static void scan_more(RescindPass *pass) {
    size_t room = lengthof(pass->found);

    RescindMust(pool_index != NULL
                    ? rescind_pool_index_scan(pool_index, &pool, pass->query, &pass->cursor,
                                              pass->found, room, &pass->count)
                    : rescind_pool_scan(&pool, pass->query, &pass->cursor, pass->found, room,
                                        &pass->count),
                "scan the buffer pool");
    pass->next = 0;
    pass->total_found += pass->count;
}

static void start_query(RescindPass *pass) {
    void *memory = pass->small_query;
    size_t size = sizeof pass->small_query;

    if (pass->allocation != NULL) {
        memory = (void *)TYPEALIGN(RESCIND_ALIGNMENT, pass->targets + pass->target_count);
        RescindMust(rescind_pool_query_size(pass->target_count, &size), "size a query");
    }
    RescindMust(rescind_pool_query_init(memory, size, &pool.layout, pass->targets,
                                        pass->target_count, &pass->query),
                "build a query");
    RescindMust(rescind_pool_cursor_init(&pass->cursor, 0, NBuffers), "start a scan");
    scan_more(pass);
}

static rescind_pool_target target_of(uint32_t kind, RescindFile file) {
    return (rescind_pool_target){kind, file.tablespace, file.database, file.relation, 0, 0};
}

void RescindPassTruncate(RescindPass *pass, RescindFile file, const ForkNumber *forks,
                         const BlockNumber *first_blocks, int fork_count) {
    StaticAssertStmt(MAX_FORKNUM < RESCIND_POOL_SMALL_QUERY_TARGETS, "this must not allocate");
    if (!begin_pass(pass, RESCIND_TO_DROP, fork_count)) return;
    for (int i = 0; i < fork_count; i++) {
        pass->targets[i] = target_of(RESCIND_POOL_TRUNCATE, file);
        pass->targets[i].fork = forks[i];
        pass->targets[i].first_block = first_blocks[i];
    }
    start_query(pass);
}

void RescindPassRelation(RescindPass *pass, RescindPurpose purpose, RescindFile file) {
    if (!begin_pass(pass, purpose, 1)) return;
    pass->targets[0] = target_of(RESCIND_POOL_DROP_RELATION, file);
    start_query(pass);
}

void RescindPassRelations(RescindPass *pass, RescindPurpose purpose, const SMgrRelation *relations,
                          int count) {
    if (!begin_pass(pass, purpose, count)) return;
    for (int i = 0; i < count; i++)
        pass->targets[i] = target_of(RESCIND_POOL_DROP_RELATION, RescindFileOfStorage(relations[i]));
    start_query(pass);
}

void RescindPassDatabase(RescindPass *pass, RescindPurpose purpose, Oid database) {
    if (!begin_pass(pass, purpose, 1)) return;
    pass->targets[0] = target_of(RESCIND_POOL_DROP_DATABASE, (RescindFile){.database = database});
    start_query(pass);
}

#ifdef USE_ASSERT_CHECKING
static bool is_doomed(const RescindPass *pass, const BufferTag *tag) {
    for (int i = 0; i < pass->target_count && tag->blockNum != InvalidBlockNumber; i++) {
        const rescind_pool_target *target = &pass->targets[i];

        if (target->database != tag->RESCIND_TAG_DATABASE) continue;
        if (target->kind == RESCIND_POOL_DROP_DATABASE) return true;
        if (target->tablespace != tag->RESCIND_TAG_TABLESPACE ||
            target->relation != tag->RESCIND_TAG_RELATION)
            continue;
        if (target->kind == RESCIND_POOL_DROP_RELATION) return true;
        if (target->fork == (uint32)tag->forkNum && tag->blockNum >= target->first_block)
            return true;
    }
    return false;
}

/* Nobody may read a page that is being dropped, so any that a full pass finds now was missed. */
static void check_against_full_pass(const RescindPass *pass) {
    for (int buffer = 0; buffer < NBuffers; buffer++) {
        BufferDesc *descriptor = GetBufferDescriptor(buffer);
        uint32 state = LockBufHdr(descriptor);
        BufferTag tag = descriptor->tag;

        UnlockBufHdr(descriptor, state);
        if (is_doomed(pass, &tag))
            elog(PANIC, "rescind missed buffer %d: block %u of fork %d of relation %u/%u/%u",
                 buffer, tag.blockNum, tag.forkNum, tag.RESCIND_TAG_TABLESPACE,
                 tag.RESCIND_TAG_DATABASE, tag.RESCIND_TAG_RELATION);
    }
    elog(DEBUG1, "rescind checked a drop against a full pass");
}
#endif

static void report(const RescindPass *pass) {
    static const char *const verbs[] = {
        [RESCIND_TO_DROP] = "drop", [RESCIND_TO_FLUSH] = "flush", [RESCIND_TO_EVICT] = "evict"};
    uint64 lines = pass->cursor.lines_read;

    RescindCount(pass->purpose == RESCIND_TO_DROP ? RESCIND_DROPS_SERVED : RESCIND_FLUSHES_SERVED,
                 1);
    RescindCount(RESCIND_BUFFERS_FOUND, pass->total_found);
    /* The index makes a pass where that is cheaper, and a pass reads a line for each buffer. */
    if (pool_index == NULL || lines >= (uint64)NBuffers) RescindCount(RESCIND_FULL_PASSES, 1);
    elog(DEBUG2,
         "rescind pass to %s: targets %d, buffers " UINT64_FORMAT ", cache lines " UINT64_FORMAT,
         verbs[pass->purpose], pass->target_count, pass->total_found, lines);
}

bool RescindPassRefill(RescindPass *pass) {
    if (pass->count == lengthof(pass->found)) {
        scan_more(pass);
        if (pass->count > 0) return true;
    }
    report(pass);
#ifdef USE_ASSERT_CHECKING
    if (pass->purpose == RESCIND_TO_DROP) check_against_full_pass(pass);
#endif
    if (pass->allocation != NULL) pfree(pass->allocation);
    return false;
}

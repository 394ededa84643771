/* Keeps an index beside a pool, and drops a relation without reading the pool. */
#include <stdio.h>
#include <stdlib.h>

#include <rescind.h>

enum { BUFFERS = 100000 };
static struct descriptor { uint32_t table, page; } descriptors[BUFFERS];

int main(void) {
    const uint32_t absent = RESCIND_POOL_ABSENT;
    rescind_pool pool = {descriptors, BUFFERS, {sizeof *descriptors, absent, absent, 0, absent, 4}};
    for (uint32_t i = 0; i < BUFFERS; i++) descriptors[i] = (struct descriptor){i / 1000, i % 1000};

    size_t size_bytes;
    rescind_pool_index *index;
    if (rescind_pool_index_size(BUFFERS, &size_bytes)) return 1;
    void *memory = aligned_alloc(RESCIND_ALIGNMENT, size_bytes); /* or shared memory */
    if (rescind_pool_index_init(memory, size_bytes, &pool, &index)) return 1;

    /* An eviction: change the tag and tell the index, both under that buffer's lock. */
    descriptors[4242] = (struct descriptor){500, 0};
    if (rescind_pool_index_update(index, &pool, 4242)) return 1;

    rescind_pool_target drop = {.kind = RESCIND_POOL_DROP_RELATION, .relation = 500};
    _Alignas(RESCIND_ALIGNMENT) char scratch[RESCIND_POOL_SMALL_QUERY_BYTES];
    rescind_pool_query *query;
    rescind_pool_cursor cursor;
    uint32_t buffers[64];
    size_t count;
    if (rescind_pool_query_init(scratch, sizeof scratch, &pool.layout, &drop, 1, &query)) return 1;
    if (rescind_pool_cursor_init(&cursor, 0, BUFFERS)) return 1;
    if (rescind_pool_index_scan(index, &pool, query, &cursor, buffers, 64, &count)) return 1;
    free(memory);
    if (count != 1 || buffers[0] != 4242) return 1;
    printf("found buffer %u in %lu cache lines\n", buffers[0], (unsigned long)cursor.lines_read);
    return 0;
}

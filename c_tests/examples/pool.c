/* Finds the buffers to discard when a relation is truncated. */
#include <stddef.h>
#include <stdio.h>

#include <rescind.h>

struct descriptor {
    uint32_t table, fork, page, pins;
}; /* the host's own */

int main(void) {
    struct descriptor descriptors[] = {
        {7, 0, 0, 0}, {9, 0, 5, 0}, {7, 0, 5, 0}, {7, 1, 0, 0}, {0, 0, RESCIND_POOL_EMPTY_BLOCK, 0},
    };
    rescind_pool pool = {descriptors,
                         5,
                         {
                             .stride = sizeof(struct descriptor),
                             .tablespace = RESCIND_POOL_ABSENT,
                             .database = RESCIND_POOL_ABSENT,
                             .relation = offsetof(struct descriptor, table),
                             .fork = offsetof(struct descriptor, fork),
                             .block = offsetof(struct descriptor, page),
                         }};
    rescind_pool_target targets[] = {
        {.kind = RESCIND_POOL_TRUNCATE, .relation = 7, .fork = 0, .first_block = 3},
        {.kind = RESCIND_POOL_TRUNCATE, .relation = 7, .fork = 1, .first_block = 0},
    };

    _Alignas(RESCIND_ALIGNMENT) char scratch[RESCIND_POOL_SMALL_QUERY_BYTES];
    rescind_pool_query *query;
    rescind_pool_cursor cursor;
    if (rescind_pool_query_init(scratch, sizeof scratch, &pool.layout, targets, 2, &query))
        return 1;
    if (rescind_pool_cursor_init(&cursor, 0, pool.buffer_count)) return 1;

    uint32_t buffers[64];
    size_t count, total = 0;
    do {
        if (rescind_pool_scan(&pool, query, &cursor, buffers, 64, &count)) return 1;
        /* A real host locks each buffer here, and checks its tag again. */
        for (size_t i = 0; i < count; i++) printf("discard buffer %u\n", buffers[i]);
        total += count;
    } while (count == 64);
    return total == 2 ? 0 : 1;
}

/* The scan and the index through the C ABI, with no allocator in the library. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

#define ABSENT RESCIND_POOL_ABSENT
enum { MAX_BUFFERS = 30011 };

static _Alignas(RESCIND_ALIGNMENT) char scratch[RESCIND_POOL_SMALL_QUERY_BYTES];
static uint32_t found[MAX_BUFFERS + 5];

/* Five at a time, so that the cursor has to resume. */
static size_t find(const rescind_pool *pool, const rescind_pool_index *index,
                   const rescind_pool_target *targets, size_t target_count) {
    rescind_pool_query *query;
    rescind_pool_cursor cursor;
    size_t total = 0, count;
    CHECK_OK(rescind_pool_query_init(scratch, sizeof scratch, &pool->layout, targets, target_count,
                                     &query));
    CHECK_OK(rescind_pool_cursor_init(&cursor, 0, UINT32_MAX));
    do {
        CHECK_OK(
            index ? rescind_pool_index_scan(index, pool, query, &cursor, found + total, 5, &count)
                  : rescind_pool_scan(pool, query, &cursor, found + total, 5, &count));
        total += count;
    } while (count == 5);
    return total;
}

/* The pool is read-only, and the byte after the last field of its last descriptor faults. */
static void nothing_is_read_past_the_last_field(uint32_t stride, uint32_t count) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), used = (size_t)(count - 1) * stride + 12;
    size_t mapped = (used + page - 1) / page * page;
    char *pages =
        mmap(NULL, mapped + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + mapped, page, PROT_NONE) == 0);
    char *descriptors = pages + mapped - used;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t age = count - 1 - i, tag[3] = {age, age % 2, age % 100};
        memcpy(descriptors + (size_t)i * stride, tag, sizeof tag);
    }
    CHECK(mprotect(pages, mapped, PROT_READ) == 0);

    rescind_pool pool = {descriptors, count, {stride, ABSENT, 4, 8, ABSENT, 0}};
    size_t size_bytes;
    rescind_pool_index *index;
    CHECK_OK(rescind_pool_index_size(count, &size_bytes));
    CHECK_OK(rescind_pool_index_init(aligned_memory(size_bytes), size_bytes, &pool, &index));
    CHECK_OK(rescind_pool_index_verify(index, &pool, NULL));
    const rescind_pool_target targets[] = {
        {.kind = RESCIND_POOL_TRUNCATE, .relation = 0},
        {.kind = RESCIND_POOL_DROP_RELATION, .relation = 50},
        {.kind = RESCIND_POOL_DROP_DATABASE, .database = 0},
    };
    const uint32_t one_in[] = {100, 50, 2};
    for (size_t n = 1; n <= 3; n++) {
        size_t expected = (count + one_in[n - 1] - 1) / one_in[n - 1];
        CHECK(find(&pool, index, targets, n) == expected);
        CHECK(find(&pool, NULL, targets, n) == expected);
        for (size_t i = 0; i < expected; i++)
            CHECK(found[i] == count - 1 - (expected - 1 - i) * one_in[n - 1]);
    }
    free(index);
    CHECK(munmap(pages, mapped + page) == 0);
}

static void bad_arguments_are_refused(void) {
    uint32_t descriptors[2][2] = {{7, 0}, {7, 1}}, buffer = 0;
    rescind_pool pool = {descriptors, 2, {8, ABSENT, ABSENT, 0, ABSENT, 4}}, bad = pool;
    rescind_pool_target drop = {.kind = RESCIND_POOL_DROP_RELATION, .relation = 7}, unknown = {0};
    rescind_pool_query *query;
    rescind_pool_cursor cursor = {0};
    size_t size, count;

    CHECK_STATUS(rescind_pool_query_size(SIZE_MAX, &size), RESCIND_ERR_LIMIT);
    CHECK_STATUS(rescind_pool_query_size(1, NULL), RESCIND_ERR_ARGUMENT);
    CHECK_OK(rescind_pool_query_size(1, &size));
    CHECK_OK(rescind_pool_query_init(scratch, size, &pool.layout, &drop, 1, &query));
    CHECK_STATUS(rescind_pool_query_init(scratch, size - 1, &pool.layout, &drop, 1, &query),
                 RESCIND_ERR_TOO_SMALL);
    CHECK_STATUS(rescind_pool_query_init(scratch + 8, size, &pool.layout, &drop, 1, &query),
                 RESCIND_ERR_MISALIGNED);
    CHECK_STATUS(rescind_pool_query_init(scratch, size, &pool.layout, NULL, 1, &query),
                 RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_pool_query_init(scratch, size, &pool.layout, &unknown, 1, &query),
                 RESCIND_ERR_ARGUMENT);
    bad.layout.relation = ABSENT;
    CHECK_STATUS(rescind_pool_query_init(scratch, size, &bad.layout, &drop, 1, &query),
                 RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_pool_query_attach(scratch, size - 1, &query), RESCIND_ERR_TOO_SMALL);
    CHECK_OK(rescind_pool_query_attach(scratch, size, &query));

    CHECK_STATUS(rescind_pool_scan(&pool, query, &cursor, found, 5, &count), RESCIND_ERR_STATE);
    CHECK_STATUS(rescind_pool_cursor_init(&cursor, 2, 1), RESCIND_ERR_ARGUMENT);
    CHECK_OK(rescind_pool_cursor_init(&cursor, 1, 9));
    CHECK_STATUS(rescind_pool_scan(&bad, query, &cursor, found, 5, &count), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_pool_scan(&pool, NULL, &cursor, found, 5, &count), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_pool_scan(&pool, query, &cursor, found, 0, &count), RESCIND_ERR_ARGUMENT);
    /* None of the refusals harmed the query or the cursor. */
    CHECK_OK(rescind_pool_scan(&pool, query, &cursor, found, 5, &count));
    CHECK(count == 1 && found[0] == 1);

    rescind_pool_index *index;
    CHECK_STATUS(rescind_pool_index_size(UINT32_MAX, &size), RESCIND_ERR_LIMIT);
    CHECK_OK(rescind_pool_index_size(2, &size));
    void *memory = aligned_memory(size);
    CHECK_STATUS(rescind_pool_index_init(memory, size - 1, &pool, &index), RESCIND_ERR_TOO_SMALL);
    CHECK_OK(rescind_pool_index_init(memory, size, &pool, &index));
    CHECK_STATUS(rescind_pool_index_update(index, &pool, 2), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_pool_index_update((void *)query, &pool, 0), RESCIND_ERR_MAGIC);
    CHECK_STATUS(rescind_pool_scan(&pool, memory, &cursor, found, 5, &count), RESCIND_ERR_MAGIC);
    descriptors[1][0] = 8;
    CHECK_STATUS(rescind_pool_index_verify(index, &pool, &buffer), RESCIND_ERR_MISMATCH);
    CHECK(buffer == 1);
    ((char *)memory)[8]++;
    CHECK_STATUS(rescind_pool_index_attach(memory, size, &index), RESCIND_ERR_VERSION);
    free(memory);
}

int main(void) {
    const uint32_t strides[] = {12, 16, 40, 64};
    for (int i = 0; i < 4; i++) {
        for (uint32_t count = 1; count <= 200; count++)
            nothing_is_read_past_the_last_field(strides[i], count);
        nothing_is_read_past_the_last_field(strides[i], MAX_BUFFERS);
    }
    bad_arguments_are_refused();
    return 0;
}

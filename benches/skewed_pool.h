/* A full pool whose relations have skewed sizes and lie scattered, and how to ask about it. */
#ifndef RESCIND_SKEWED_POOL_H
#define RESCIND_SKEWED_POOL_H

#include <math.h>
#include <string.h>

#include "baselines/pool.h"
#include "check.h"

typedef struct {
    descriptor *descriptors;
    rescind_pool pool;
    uint32_t count;
    uint32_t *pages; /* by relation, in the order added */
    uint32_t relations, used;
    uint32_t *expected, *found; /* room for any answer */
} skewed_pool;

/* Consecutive numbers, dealt to four databases. */
static inline relation_id id_of(uint32_t relation) {
    return (relation_id){1663, 16384 + relation % 4, 20000 + relation / 4};
}

/* A relation's second page is its free-space map, and its third its visibility map. */
static inline buffer_tag tag_of(uint32_t relation, uint32_t page) {
    return (buffer_tag){id_of(relation), page < 3 ? page : 0, page < 3 ? 0 : page - 2};
}

static inline skewed_pool new_pool(uint32_t count) {
    skewed_pool p = {.count = count};
    p.descriptors = aligned_memory(count * sizeof(descriptor));
    p.pool = (rescind_pool){p.descriptors, count, DESCRIPTOR_LAYOUT};
    p.pages = aligned_memory(count * sizeof(uint32_t));
    p.expected =
        memset(aligned_memory((count + 1) * sizeof(uint32_t)), 1, count * sizeof(uint32_t));
    p.found = memset(aligned_memory((count + 1) * sizeof(uint32_t)), 1, count * sizeof(uint32_t));
    return p;
}

static inline void free_pool(skewed_pool *p) {
    free(p->descriptors), free(p->pages), free(p->expected), free(p->found);
}

/* Returns the first of the relations added. */
static inline uint32_t add_relations(skewed_pool *p, uint32_t relations, uint32_t pages) {
    CHECK((uint64_t)relations * pages <= p->count - p->used);
    for (uint32_t i = 0; i < relations; i++) {
        for (uint32_t page = 0; page < pages; page++)
            p->descriptors[p->used++] = (descriptor){tag_of(p->relations, page), {0}};
        p->pages[p->relations++] = pages;
    }
    return p->relations - relations;
}

/* Fills the rest by Zipf's law, and shuffles. Returns the largest relation; smaller ones follow. */
static inline uint32_t fill_and_scatter(skewed_pool *p) {
    uint32_t first = p->relations, room = p->count - p->used;
    uint32_t largest = room ? (uint32_t)(room / log(room + 2.0)) : 0;
    for (uint32_t rank = 1; p->used < p->count; rank++) {
        uint32_t pages = largest / rank ? largest / rank : 1, left = p->count - p->used;
        add_relations(p, 1, pages < left ? pages : left);
    }
    uint64_t seed = 1;
    for (uint32_t i = p->count - 1; i > 0; i--) {
        buffer_tag *other = &p->descriptors[next_random(&seed) % (i + 1)].tag, tag = *other;
        *other = p->descriptors[i].tag;
        p->descriptors[i].tag = tag;
    }
    return first;
}

static inline rescind_pool_index *new_index(const skewed_pool *p) {
    size_t size_bytes;
    rescind_pool_index *index;
    CHECK_OK(rescind_pool_index_size(p->count, &size_bytes));
    CHECK_OK(rescind_pool_index_init(aligned_memory(size_bytes), size_bytes, &p->pool, &index));
    return index;
}

/* All that a host does for one statement: builds the query, and scans to the end. Without an
 * `index`, makes the pass. */
static inline size_t ask(skewed_pool *p, const rescind_pool_index *index, void *scratch,
                         size_t scratch_bytes, const rescind_pool_target *targets,
                         size_t target_count, uint32_t *out, uint64_t *lines_read) {
    rescind_pool_query *query;
    rescind_pool_cursor cursor;
    size_t count, room = p->count + 1;
    CHECK_OK(rescind_pool_query_init(scratch, scratch_bytes, &p->pool.layout, targets, target_count,
                                     &query));
    CHECK_OK(rescind_pool_cursor_init(&cursor, 0, p->count));
    CHECK_OK(index ? rescind_pool_index_scan(index, &p->pool, query, &cursor, out, room, &count)
                   : rescind_pool_scan(&p->pool, query, &cursor, out, room, &count));
    if (lines_read) *lines_read += cursor.lines_read;
    return count;
}

static inline size_t ask_truncate(skewed_pool *p, const rescind_pool_index *index,
                                  const truncation *cut, uint32_t *out, uint64_t *lines_read) {
    _Alignas(RESCIND_ALIGNMENT) char scratch[RESCIND_POOL_SMALL_QUERY_BYTES];
    rescind_pool_target targets[3];
    for (uint32_t fork = 0; fork < 3; fork++)
        targets[fork] = (rescind_pool_target){
            RESCIND_POOL_TRUNCATE,  cut->id.tablespace, cut->id.database, cut->id.relation, fork,
            cut->first_blocks[fork]};
    return ask(p, index, scratch, sizeof scratch, targets, 3, out, lines_read);
}

static inline rescind_pool_target drop_target(relation_id id) {
    return (rescind_pool_target){
        RESCIND_POOL_DROP_RELATION, id.tablespace, id.database, id.relation, 0, 0};
}

static inline int compare_buffers(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

/* Sorts both. */
static inline void check_same(uint32_t *a, size_t a_count, uint32_t *b, size_t b_count) {
    CHECK(a_count == b_count && a_count > 0);
    qsort(a, a_count, sizeof *a, compare_buffers);
    qsort(b, b_count, sizeof *b, compare_buffers);
    CHECK(memcmp(a, b, a_count * sizeof *a) == 0);
}

#define TIMED(seconds, statement)           \
    do {                                    \
        double start_ = now_seconds();      \
        statement;                          \
        (seconds) = now_seconds() - start_; \
    } while (0)

#endif

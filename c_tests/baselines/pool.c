#include "pool.h"

#include <stdlib.h>
#include <string.h>

#include "variant.h"

/* The relation number differs most often, so it is compared first. */
static inline bool same_relation(const relation_id *a, const relation_id *b) {
    return a->relation == b->relation && a->database == b->database &&
           a->tablespace == b->tablespace;
}

size_t VARIANT(pass_per_fork)(const descriptor *pool, uint32_t count, const truncation *cut,
                              uint32_t *out) {
    const truncation t = *cut;
    size_t found = 0;
    for (uint32_t fork = 0; fork < 3; fork++)
        for (uint32_t i = 0; i < count; i++) {
            const buffer_tag *tag = &pool[i].tag;
            if (same_relation(&tag->id, &t.id) && tag->fork == fork &&
                tag->block >= t.first_blocks[fork])
                out[found++] = i;
        }
    return found;
}

size_t VARIANT(one_pass)(const descriptor *pool, uint32_t count, const truncation *cut,
                         uint32_t *out) {
    const truncation t = *cut;
    size_t found = 0;
    for (uint32_t i = 0; i < count; i++) {
        const buffer_tag *tag = &pool[i].tag;
        if (same_relation(&tag->id, &t.id) && tag->fork < 3 &&
            tag->block >= t.first_blocks[tag->fork])
            out[found++] = i;
    }
    return found;
}

static inline int compare_relations(const void *left, const void *right) {
    const relation_id *a = left, *b = right;
    if (a->relation != b->relation) return a->relation < b->relation ? -1 : 1;
    if (a->database != b->database) return a->database < b->database ? -1 : 1;
    return (a->tablespace > b->tablespace) - (a->tablespace < b->tablespace);
}

/* A linear list up to 20 relations. Beyond that it sorts `dropped`, and searches by halves. */
size_t VARIANT(drop_pass)(const descriptor *pool, uint32_t count, relation_id *dropped,
                          size_t dropped_count, uint32_t *out) {
    size_t found = 0;
    if (dropped_count <= 20) {
        for (uint32_t i = 0; i < count; i++)
            for (size_t j = 0; j < dropped_count; j++)
                if (same_relation(&pool[i].tag.id, &dropped[j])) {
                    out[found++] = i;
                    break;
                }
        return found;
    }
    qsort(dropped, dropped_count, sizeof *dropped, compare_relations);
    for (uint32_t i = 0; i < count; i++)
        if (bsearch(&pool[i].tag.id, dropped, dropped_count, sizeof *dropped, compare_relations))
            out[found++] = i;
    return found;
}

/* The limit on any pass: sums one word of each line. `count` is a multiple of `streams`. */
uint32_t VARIANT(read_lines)(const descriptor *pool, uint32_t count, uint32_t streams) {
    uint32_t sum = 0, length = count / streams;
#define READ(n)                                                                     \
    case n:                                                                         \
        for (size_t i = 0; i < length; i++)                                         \
            _Pragma("GCC unroll 16") for (size_t s = 0; s < n; s++)                 \
                sum += pool[s * length + i].tag.id.relation;                        \
        break;
    switch (streams) { READ(1) READ(2) READ(4) READ(8) READ(16) }
    return sum;
}

static inline uint32_t chain_of(const tag_table *table, const buffer_tag *tag) {
    uint64_t hash = ((uint64_t)tag->id.relation << 32 | tag->block) * 0x9E3779B97F4A7C15u;
    hash ^= hash >> 32 ^ ((uint64_t)tag->id.database << 32 | (tag->id.tablespace + tag->fork));
    return (uint32_t)(hash * 0xBF58476D1CE4E5B9u >> 32) & table->mask;
}

static inline uint32_t *link_to(const tag_table *table, uint32_t chain, const buffer_tag *tag) {
    uint32_t *link = &table->heads[chain];
    while (*link && memcmp(&table->entries[*link - 1].tag, tag, sizeof *tag) != 0)
        link = &table->entries[*link - 1].next;
    return link;
}

size_t VARIANT(probe_blocks)(const tag_table *table, const truncation *cut, const uint32_t sizes[3],
                             uint32_t *out) {
    size_t found = 0;
    for (uint32_t fork = 0; fork < 3; fork++)
        for (uint32_t block = cut->first_blocks[fork]; block < sizes[fork]; block++) {
            buffer_tag tag = {cut->id, fork, block};
            uint32_t link = *link_to(table, chain_of(table, &tag), &tag);
            if (link) out[found++] = link - 1;
        }
    return found;
}

/* A table that one core has to itself takes no lock. */
static inline void lock(tag_table *table, uint32_t chain, bool shared) {
    int *held = &table->locks[chain % TAG_PARTITIONS].held;
    while (shared && __atomic_exchange_n(held, 1, __ATOMIC_ACQUIRE))
        while (__atomic_load_n(held, __ATOMIC_RELAXED)) continue;
}

static inline void unlock(tag_table *table, uint32_t chain, bool shared) {
    if (shared) __atomic_store_n(&table->locks[chain % TAG_PARTITIONS].held, 0, __ATOMIC_RELEASE);
}

/* Like any buffer table, it must first see that no other buffer holds the page. */
void VARIANT(tag_insert)(tag_table *table, const buffer_tag *tag, uint32_t buffer, bool shared) {
    uint32_t chain = chain_of(table, tag);
    lock(table, chain, shared);
    uint32_t *link = link_to(table, chain, tag);
    if (*link) abort();
    table->entries[buffer] = (tag_entry){*tag, 0};
    *link = buffer + 1;
    unlock(table, chain, shared);
}

void VARIANT(tag_delete)(tag_table *table, const buffer_tag *tag, bool shared) {
    uint32_t chain = chain_of(table, tag);
    lock(table, chain, shared);
    uint32_t *link = link_to(table, chain, tag);
    if (!*link) abort();
    *link = table->entries[*link - 1].next;
    unlock(table, chain, shared);
}

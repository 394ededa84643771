/* What a database does today to find buffers, in plain C. */
#ifndef RESCIND_BASELINE_POOL_H
#define RESCIND_BASELINE_POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t tablespace, database, relation;
} relation_id;

typedef struct {
    relation_id id;
    uint32_t fork, block;
} buffer_tag;

typedef struct {
    buffer_tag tag;
    uint32_t state[11];
} descriptor;

#define DESCRIPTOR_LAYOUT ((rescind_pool_layout){sizeof(descriptor), 0, 4, 8, 12, 16})
#define EMPTY_TAG ((buffer_tag){{0, 0, 0}, UINT32_MAX, UINT32_MAX})

/* Forks 0 to 2 of a relation, from these blocks on. */
typedef struct {
    relation_id id;
    uint32_t first_blocks[3];
} truncation;

/* A chained hash table from tag to buffer. Links are buffer numbers plus 1. */
#define TAG_PARTITIONS 128
typedef struct {
    buffer_tag tag;
    uint32_t next;
} tag_entry;
typedef struct {
    uint32_t *heads, mask;
    tag_entry *entries; /* by buffer */
    struct {
        _Alignas(64) int held;
    } locks[TAG_PARTITIONS];
} tag_table;

/* Those that search write buffers to `out` and return how many. */
#define DECLARE_POOL_BASELINES(v)                                                               \
    size_t pass_per_fork_##v(const descriptor *, uint32_t count, const truncation *,            \
                             uint32_t *out);                                                    \
    size_t one_pass_##v(const descriptor *, uint32_t count, const truncation *, uint32_t *out); \
    size_t drop_pass_##v(const descriptor *, uint32_t count, relation_id *, size_t,             \
                         uint32_t *out);                                                        \
    uint32_t read_lines_##v(const descriptor *, uint32_t count, uint32_t streams);              \
    size_t probe_blocks_##v(const tag_table *, const truncation *, const uint32_t sizes[3],     \
                            uint32_t *out);                                                     \
    void tag_insert_##v(tag_table *, const buffer_tag *, uint32_t buffer, bool shared);         \
    void tag_delete_##v(tag_table *, const buffer_tag *, bool shared);
DECLARE_POOL_BASELINES(o2)
DECLARE_POOL_BASELINES(native)

#endif

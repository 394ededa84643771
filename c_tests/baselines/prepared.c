#include "baselines/prepared.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "baselines/variant.h"
#include "check.h"

typedef struct entry {
    uint64_t xid, start, end;
    struct entry *next_by_xid, *next_by_gid; /* the first also links the free entries */
    uint32_t gid_hash;
    uint8_t gid_bytes;
    bool is_used, is_spilled;
    char gid[200];
} entry;

typedef struct {
    entry *entries, *first_free;
    size_t capacity, count, mask;
    entry **open;            /* the array */
    entry **by_xid, **by_gid; /* the hash table */
} table;

static void *create(size_t capacity) {
    table *t = calloc(1, sizeof *t);
    size_t buckets = 4;
    while (buckets < 2 * capacity) buckets *= 2;
    t->capacity = capacity;
    t->mask = buckets - 1;
    t->entries = calloc(capacity, sizeof(entry));
    t->open = calloc(capacity, sizeof(entry *));
    t->by_xid = calloc(buckets, sizeof(entry *));
    t->by_gid = calloc(buckets, sizeof(entry *));
    for (size_t i = capacity; i-- > 0;) {
        t->entries[i].next_by_xid = t->first_free;
        t->first_free = &t->entries[i];
    }
    return t;
}

static void destroy(void *opaque) {
    table *t = opaque;
    free(t->entries);
    free(t->open);
    free(t->by_xid);
    free(t->by_gid);
    free(t);
}

static inline entry *take_entry(table *t, uint64_t xid, const char *gid, size_t gid_bytes,
                                uint64_t start, uint64_t end) {
    entry *e = t->first_free;
    if (!e || gid_bytes > sizeof e->gid) return NULL;
    t->first_free = e->next_by_xid;
    e->xid = xid;
    e->start = start;
    e->end = end;
    e->gid_bytes = (uint8_t)gid_bytes;
    e->is_used = true;
    e->is_spilled = false;
    /* Hides the size's bound, from which GCC would choose `rep movs`: slow for a short GID. */
    __asm__("" : "+r"(gid_bytes));
    memcpy(e->gid, gid, gid_bytes);
    return e;
}

static inline uint64_t release_entry(table *t, entry *e) {
    e->is_used = false;
    e->next_by_xid = t->first_free;
    t->first_free = e;
    return e->start;
}

static inline bool has_gid(const entry *e, const char *gid, size_t gid_bytes) {
    return e->gid_bytes == gid_bytes && memcmp(e->gid, gid, gid_bytes) == 0;
}

static inline uint64_t spill_if_due(entry *e, uint64_t redo) {
    if (!e->is_used || e->is_spilled || e->end > redo) return 0;
    e->is_spilled = true;
    return e->xid;
}

static bool array_add(void *opaque, uint64_t xid, const char *gid, size_t gid_bytes, uint64_t start,
                      uint64_t end, bool in_replay) {
    table *t = opaque;
    for (size_t i = 0; i < t->count; i++)
        if (t->open[i]->xid == xid) return false;
    for (size_t i = 0; !in_replay && i < t->count; i++)
        if (has_gid(t->open[i], gid, gid_bytes)) return false;
    entry *e = take_entry(t, xid, gid, gid_bytes, start, end);
    if (e) t->open[t->count++] = e;
    return e != NULL;
}

static uint64_t array_remove(void *opaque, uint64_t xid) {
    table *t = opaque;
    for (size_t i = 0; i < t->count; i++) {
        entry *e = t->open[i];
        if (e->xid != xid) continue;
        t->open[i] = t->open[--t->count];
        return release_entry(t, e);
    }
    return 0;
}

static uint64_t array_checkpoint(void *opaque, uint64_t redo) {
    table *t = opaque;
    uint64_t sum = 0;
    for (size_t i = 0; i < t->count; i++) sum += spill_if_due(t->open[i], redo);
    return sum;
}

const prepared_baseline VARIANT(linear_array) = {create, destroy, array_add, array_remove,
                                                 array_checkpoint};

static inline entry **xid_chain(table *t, uint64_t xid) {
    return &t->by_xid[(xid * 0x9E3779B97F4A7C15u >> 32) & t->mask];
}

static bool hash_add(void *opaque, uint64_t xid, const char *gid, size_t gid_bytes, uint64_t start,
                     uint64_t end, bool in_replay) {
    table *t = opaque;
    uint32_t hash = (uint32_t)XXH3_64bits_withSeed(gid, gid_bytes, (uintptr_t)t);
    entry **by_xid = xid_chain(t, xid), **by_gid = &t->by_gid[hash & t->mask];
    for (entry *e = *by_xid; e; e = e->next_by_xid)
        if (e->xid == xid) return false;
    for (entry *e = in_replay ? NULL : *by_gid; e; e = e->next_by_gid)
        if (e->gid_hash == hash && has_gid(e, gid, gid_bytes)) return false;
    entry *e = take_entry(t, xid, gid, gid_bytes, start, end);
    if (!e) return false;
    e->gid_hash = hash;
    e->next_by_xid = *by_xid;
    e->next_by_gid = *by_gid;
    *by_xid = *by_gid = e;
    return true;
}

static uint64_t hash_remove(void *opaque, uint64_t xid) {
    table *t = opaque;
    entry **link = xid_chain(t, xid);
    while (*link && (*link)->xid != xid) link = &(*link)->next_by_xid;
    entry *e = *link;
    if (!e) return 0;
    *link = e->next_by_xid;
    for (link = &t->by_gid[e->gid_hash & t->mask]; *link != e;) link = &(*link)->next_by_gid;
    *link = e->next_by_gid;
    return release_entry(t, e);
}

static uint64_t hash_checkpoint(void *opaque, uint64_t redo) {
    table *t = opaque;
    uint64_t sum = 0;
    for (size_t i = 0; i < t->capacity; i++) sum += spill_if_due(&t->entries[i], redo);
    return sum;
}

const prepared_baseline VARIANT(hash_table) = {create, destroy, hash_add, hash_remove,
                                               hash_checkpoint};

static void write_state_file(int folder, uint64_t xid, const void *state, size_t size, bool sync) {
    char name[20];
    uint64_t checksum = XXH3_64bits(state, size);
    struct iovec parts[] = {{&checksum, sizeof checksum}, {(void *)state, size}};
    snprintf(name, sizeof name, "%016" PRIX64, xid);
    int file = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL, 0600);
    CHECK(writev(file, parts, 2) == (ssize_t)(sizeof checksum + size));
    CHECK((!sync || fdatasync(file) == 0) && close(file) == 0);
}

static size_t consume_state_file(int folder, uint64_t xid, void *state, size_t capacity) {
    char name[20];
    uint64_t checksum;
    struct iovec parts[] = {{&checksum, sizeof checksum}, {state, capacity}};
    snprintf(name, sizeof name, "%016" PRIX64, xid);
    int file = openat(folder, name, O_RDONLY);
    ssize_t size = readv(file, parts, 2) - (ssize_t)sizeof checksum;
    CHECK(size >= 0 && XXH3_64bits(state, (size_t)size) == checksum);
    CHECK(close(file) == 0 && unlinkat(folder, name, 0) == 0);
    return (size_t)size;
}

const state_files VARIANT(state_files) = {write_state_file, consume_state_file};

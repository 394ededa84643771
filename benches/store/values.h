/* The values that every engine stores, and the part of an engine that makes small commits. */
#ifndef RESCIND_VALUES_H
#define RESCIND_VALUES_H

#include "../curves.h"

enum { VALUE_BYTES = 100 };

/* Version 0 is a key's first value. */
static inline void make_value(unsigned char *value, uint64_t key, uint64_t version) {
    memset(value, (int)version, VALUE_BYTES);
    memcpy(value, (uint64_t[]){key, version}, 16);
}

static inline void check_value(const void *found, size_t size_bytes, uint64_t key,
                               uint64_t version) {
    unsigned char expected[VALUE_BYTES];
    make_value(expected, key, version);
    CHECK(size_bytes == VALUE_BYTES && memcmp(found, expected, VALUE_BYTES) == 0);
}

typedef struct {
    const engine *engine;
    /* Commits versions 1 to `count` of one key, a transaction each. Several threads call it. */
    void (*commit_each)(uint64_t key, uint64_t count);
    void (*expect)(size_t key, uint64_t version);
} committer;

#endif

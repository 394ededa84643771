/* Checks that stay on in every build, and a seeded generator, for the C tests and benchmarks. */
#ifndef RESCIND_CHECK_H
#define RESCIND_CHECK_H

#include <stdio.h>
#include <stdlib.h>

#include "rescind.h"

#define CHECK(condition)                                                            \
    do {                                                                            \
        if (!(condition)) {                                                         \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                                \
        }                                                                           \
    } while (0)

#define CHECK_STATUS(call, expected)                                                \
    do {                                                                            \
        rescind_status found_ = (call);                                             \
        if (found_ != (expected)) {                                                 \
            fprintf(stderr, "%s:%d: %s: got \"%s\", expected \"%s\"\n", __FILE__,   \
                    __LINE__, #call, rescind_strerror(found_),                      \
                    rescind_strerror(expected));                                    \
            exit(1);                                                                \
        }                                                                           \
    } while (0)

#define CHECK_OK(call) CHECK_STATUS(call, RESCIND_OK)

/* Exactly `size_bytes`, so that AddressSanitizer sees a read past the end. */
static inline void *aligned_memory(size_t size_bytes) {
    void *memory = NULL;
    CHECK(posix_memalign(&memory, RESCIND_ALIGNMENT, size_bytes) == 0);
    return memory;
}

/* SplitMix64. */
static inline uint64_t next_random(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

#endif

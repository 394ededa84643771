/* Plain C ways to keep prepared transactions. The array and the hash table keep one contract:
 * a repeated xid is refused, and so is a repeated GID outside replay. */
#ifndef RESCIND_BASELINES_PREPARED_H
#define RESCIND_BASELINES_PREPARED_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    void *(*create)(size_t capacity);
    void (*destroy)(void *table);
    bool (*add)(void *table, uint64_t xid, const char *gid, size_t gid_bytes, uint64_t start,
                uint64_t end, bool in_replay);
    /* Returns the entry's start, or 0 if the xid is unknown. */
    uint64_t (*remove)(void *table, uint64_t xid);
    /* Marks the entries behind `redo` as spilled, and returns the sum of their xids. */
    uint64_t (*checkpoint)(void *table, uint64_t redo);
} prepared_baseline;

extern const prepared_baseline linear_array_o2, linear_array_native;
extern const prepared_baseline hash_table_o2, hash_table_native;

/* A checksummed file per transaction, in the folder open as `folder`. */
typedef struct {
    void (*write)(int folder, uint64_t xid, const void *state, size_t size, bool sync);
    /* Reads and checks the file, and unlinks it. Returns the state's size. */
    size_t (*consume)(int folder, uint64_t xid, void *state, size_t capacity);
} state_files;

extern const state_files state_files_o2, state_files_native;

#endif

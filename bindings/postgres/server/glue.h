/* What the inserted lines call. */
#ifndef RESCIND_GLUE_H
#define RESCIND_GLUE_H

#include "miscadmin.h"
#include "rescind.h"
#include "rescind/versions.h"

/* Settings, which settings.h declares to the server. */

typedef enum { RESCIND_DROP_OFF, RESCIND_DROP_SCAN, RESCIND_DROP_INDEX } RescindBufferDrop;

extern int RescindBufferDropSetting;
extern bool RescindPreparedSetting;

/* Counters. */

typedef enum {
    RESCIND_DROPS_SERVED,
    RESCIND_FLUSHES_SERVED,
    RESCIND_BUFFERS_FOUND,
    RESCIND_FULL_PASSES,
    RESCIND_COUNTERS
} RescindCounter;

extern Size RescindCountersShmemSize(void);
extern void RescindCountersShmemInit(void);
extern void RescindCount(RescindCounter counter, uint64 amount);
extern const char *RescindShowDropsServed(void);
extern const char *RescindShowFlushesServed(void);
extern const char *RescindShowBuffersFound(void);
extern const char *RescindShowFullPasses(void);

/* Buffers. */

typedef enum { RESCIND_TO_DROP, RESCIND_TO_FLUSH, RESCIND_TO_EVICT } RescindPurpose;

/* One pass over the pool. It lives on the stack: truncation runs in a critical section. */
typedef struct {
    char small_query[RESCIND_POOL_SMALL_QUERY_BYTES] pg_attribute_aligned(RESCIND_ALIGNMENT);
    rescind_pool_target small_targets[RESCIND_POOL_SMALL_QUERY_TARGETS];
    void *allocation; /* holds the targets and the query, if they are not small */
    rescind_pool_target *targets;
    int target_count;
    RescindPurpose purpose;

    rescind_pool_query *query; /* NULL visits every buffer, as a stock server does */
    rescind_pool_cursor cursor;
    uint32_t found[256];
    size_t next, count;
    uint64 total_found;
} RescindPass;

extern Size RescindBufferShmemSize(void);
extern void RescindBufferShmemInit(void);
extern void RescindBufferRetagged(int buffer);

extern void RescindPassTruncate(RescindPass *pass, RescindFile file, const ForkNumber *forks,
                                const BlockNumber *first_blocks, int fork_count);
extern void RescindPassRelation(RescindPass *pass, RescindPurpose purpose, RescindFile file);
extern void RescindPassRelations(RescindPass *pass, RescindPurpose purpose,
                                 const SMgrRelation *relations, int count);
extern void RescindPassDatabase(RescindPass *pass, RescindPurpose purpose, Oid database);
extern bool RescindPassRefill(RescindPass *pass);

/* Gives the next buffer to visit. At the end it gives NBuffers, which ends the server's loop. */
static inline bool RescindPassNext(RescindPass *pass, int *buffer) {
    if (pass->query == NULL) {
        *buffer = (int)pass->next++;
        return *buffer < NBuffers;
    }
    if (pass->next == pass->count && !RescindPassRefill(pass)) {
        *buffer = NBuffers;
        return false;
    }
    *buffer = (int)pass->found[pass->next++];
    return true;
}

/* The same, for a loop that numbers the buffers from 1. */
static inline bool RescindPassNextFromOne(RescindPass *pass, int *number) {
    bool is_found = RescindPassNext(pass, number);

    ++*number;
    return is_found;
}

/* Prepared transactions. The rest is private to twophase_glue.c. */

extern Size RescindPreparedShmemSize(void);
extern void RescindPreparedShmemInit(void);
extern int RescindLastProcBelow(const int *procs, int index, int count, int proc);

/* No call that the glue makes can fail unless shared memory is damaged. */
static inline void RescindMust(rescind_status status, const char *job) {
    if (unlikely(status != RESCIND_OK))
        elog(PANIC, "rescind could not %s: %s", job, rescind_strerror(status));
}

#endif

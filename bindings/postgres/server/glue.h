/* What the lines of insertions.txt call. */
#ifndef RESCIND_GLUE_H
#define RESCIND_GLUE_H

#include "miscadmin.h"
#include "rescind.h"
#include "storage/smgr.h"

/* Settings. Their names have a dot, so a stock server accepts the same configuration file. */

typedef enum { RESCIND_DROP_OFF, RESCIND_DROP_SCAN, RESCIND_DROP_INDEX } RescindBufferDrop;

extern int RescindBufferDropSetting;
extern bool RescindPreparedSetting;

#define RESCIND_BUFFER_DROP_CHOICES                                    \
    static const struct config_enum_entry RescindBufferDropChoices[] = \
        {{"off", RESCIND_DROP_OFF, false},                             \
         {"scan", RESCIND_DROP_SCAN, false},                           \
         {"index", RESCIND_DROP_INDEX, false},                         \
         {NULL, 0, false}}

#define RESCIND_BUFFER_DROP_SETTING                                                          \
    {"rescind.buffer_drop", PGC_POSTMASTER, RESOURCES_MEM,                                   \
     "Sets how the buffers of truncated, dropped and flushed relations are found.", NULL,    \
     GUC_NOT_IN_SAMPLE},                                                                     \
    &RescindBufferDropSetting, RESCIND_DROP_INDEX, RescindBufferDropChoices, NULL, NULL, NULL

#define RESCIND_PREPARED_SETTING                                                       \
    {"rescind.prepared_table", PGC_POSTMASTER, RESOURCES_MEM,                          \
     "Finds prepared transactions through a hash table.", NULL, GUC_NOT_IN_SAMPLE},    \
    &RescindPreparedSetting, true, NULL, NULL, NULL

/* Buffers. */

typedef enum { RESCIND_TO_DROP, RESCIND_TO_FLUSH } RescindPurpose;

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

extern void RescindPassTruncate(RescindPass *pass, const RelFileNode *node, const ForkNumber *forks,
                                const BlockNumber *first_blocks, int fork_count);
extern void RescindPassRelation(RescindPass *pass, RescindPurpose purpose, const RelFileNode *node);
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

/* Counts what rescind has done since shared memory was made, for an operator to read. */
#include "postgres.h"

#include "port/atomics.h"
#include "rescind/glue.h"
#include "storage/shmem.h"

static pg_atomic_uint64 *counters;

Size RescindCountersShmemSize(void) { return RESCIND_COUNTERS * sizeof *counters; }

void RescindCountersShmemInit(void) {
    bool exists;

    counters = ShmemInitStruct("rescind counters", RescindCountersShmemSize(), &exists);
    if (exists) return;
    for (int i = 0; i < RESCIND_COUNTERS; i++) pg_atomic_init_u64(&counters[i], 0);
}

void RescindCount(RescindCounter counter, uint64 amount) {
    pg_atomic_fetch_add_u64(&counters[counter], amount);
}

static const char *show(RescindCounter counter) {
    static char text[sizeof "18446744073709551615"];

    snprintf(text, sizeof text, UINT64_FORMAT, pg_atomic_read_u64(&counters[counter]));
    return text;
}

const char *RescindShowDropsServed(void) { return show(RESCIND_DROPS_SERVED); }
const char *RescindShowFlushesServed(void) { return show(RESCIND_FLUSHES_SERVED); }
const char *RescindShowBuffersFound(void) { return show(RESCIND_BUFFERS_FOUND); }
const char *RescindShowFullPasses(void) { return show(RESCIND_FULL_PASSES); }

/* Forked writers retag buffers while this process compares the index with the plain scan. Every
 * process maps the memory at its own address. */
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { BUFFERS = 65536, WRITERS = 3, RELATIONS = 4096, QUERIES = 400, RETAGS = 300000 };

/* `version` is odd during a retag, and is the buffer's lock. */
typedef struct {
    uint32_t relation, block, version, padding[13];
} descriptor;

typedef struct {
    descriptor descriptors[BUFFERS];
    _Alignas(64) uint32_t stop, retags;
    _Alignas(64) char index[];
} shared;

typedef struct {
    shared *memory;
    rescind_pool pool;
    rescind_pool_index *index;
} view;

static int file;
static size_t index_bytes;

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)

static view map(void) {
    const uint32_t absent = RESCIND_POOL_ABSENT;
    shared *memory =
        mmap(NULL, sizeof(shared) + index_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(memory != MAP_FAILED);
    return (view){memory, {memory->descriptors, BUFFERS, {64, absent, absent, 0, absent, 4}}, NULL};
}

/* From a page or two up to thousands, so that every kind of place is in use. */
static uint32_t skewed_relation(uint64_t *seed) {
    return (uint32_t)(next_random(seed) % (RELATIONS >> next_random(seed) % 12));
}

static void retag(view *v, uint32_t buffer, uint64_t *seed) {
    descriptor *d = &v->memory->descriptors[buffer];
    uint32_t version = LOAD(d->version) & ~1u;
    if (!__atomic_compare_exchange_n(&d->version, &version, version + 1, false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST))
        return;
    if (next_random(seed) % 2) {
        STORE(d->block, RESCIND_POOL_EMPTY_BLOCK);
        CHECK_OK(rescind_pool_index_update(v->index, &v->pool, buffer));
    }
    STORE(d->relation, skewed_relation(seed));
    STORE(d->block, buffer);
    CHECK_OK(rescind_pool_index_update(v->index, &v->pool, buffer));
    STORE(d->version, version + 2);
}

static pid_t start_writer(uint64_t seed) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0) return child;
    CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    view v = map();
    CHECK_OK(rescind_pool_index_attach(v.memory->index, index_bytes, &v.index));
    while (!LOAD(v.memory->stop)) {
        /* A quarter of the buffers stay put, so that every query has some that it must find. */
        uint32_t buffer = (uint32_t)(next_random(&seed) % BUFFERS);
        if (buffer % 4) retag(&v, buffer, &seed);
        __atomic_fetch_add(&v.memory->retags, 1, __ATOMIC_RELAXED);
    }
    _exit(0);
}

static void count_reports(view *v, bool indexed, const rescind_pool_query *query,
                          uint8_t *reports) {
    rescind_pool_cursor cursor;
    uint32_t buffers[17];
    size_t count;
    memset(reports, 0, BUFFERS);
    CHECK_OK(rescind_pool_cursor_init(&cursor, 0, BUFFERS));
    do {
        CHECK_OK(indexed ? rescind_pool_index_scan(v->index, &v->pool, query, &cursor, buffers, 17,
                                                   &count)
                         : rescind_pool_scan(&v->pool, query, &cursor, buffers, 17, &count));
        for (size_t i = 0; i < count; i++) reports[buffers[i]]++;
    } while (count == 17);
}

/* Returns how many buffers matched throughout. */
static size_t compare(view *v, uint32_t relation) {
    static uint32_t versions[BUFFERS];
    static uint8_t by_scan[BUFFERS], by_index[BUFFERS];
    _Alignas(RESCIND_ALIGNMENT) char scratch[RESCIND_POOL_SMALL_QUERY_BYTES];
    rescind_pool_target drop = {.kind = RESCIND_POOL_DROP_RELATION, .relation = relation};
    rescind_pool_query *query;
    descriptor *descriptors = v->memory->descriptors;
    CHECK_OK(rescind_pool_query_init(scratch, sizeof scratch, &v->pool.layout, &drop, 1, &query));
    for (uint32_t i = 0; i < BUFFERS; i++) versions[i] = LOAD(descriptors[i].version);
    count_reports(v, true, query, by_index);
    count_reports(v, false, query, by_scan);
    size_t steady = 0;
    for (uint32_t i = 0; i < BUFFERS; i++) {
        bool matches = LOAD(descriptors[i].relation) == relation;
        if (versions[i] % 2 || versions[i] != LOAD(descriptors[i].version)) continue;
        CHECK(by_scan[i] == matches && by_index[i] == matches);
        steady += matches;
    }
    return steady;
}

int main(void) {
    uint64_t seed = 1;
    CHECK_OK(rescind_pool_index_size(BUFFERS, &index_bytes));
    CHECK((file = memfd_create("pool", 0)) >= 0 &&
          ftruncate(file, sizeof(shared) + index_bytes) == 0);
    view v = map();
    for (uint32_t i = 0; i < BUFFERS; i++)
        v.memory->descriptors[i].relation = skewed_relation(&seed);
    CHECK_OK(rescind_pool_index_init(v.memory->index, index_bytes, &v.pool, &v.index));

    pid_t writers[WRITERS];
    size_t steady = 0;
    int status;
    for (int i = 0; i < WRITERS; i++) writers[i] = start_writer(100 + i);
    for (int i = 0; i < QUERIES || LOAD(v.memory->retags) < RETAGS; i++) {
        steady += compare(&v, skewed_relation(&seed));
        CHECK(waitpid(-1, &status, WNOHANG) == 0);
    }
    STORE(v.memory->stop, 1);
    for (int i = 0; i < WRITERS; i++) CHECK(waitpid(writers[i], &status, 0) > 0 && status == 0);
    CHECK(steady > QUERIES);
    CHECK_OK(rescind_pool_index_verify(v.index, &v.pool, NULL));

    /* A writer killed anywhere holds nobody up, and harms no buffer but its own, which stays
     * locked. */
    STORE(v.memory->stop, 0);
    for (int death = 0; death < 40; death++) {
        uint32_t before = LOAD(v.memory->retags);
        pid_t writer = start_writer(200 + death);
        while (LOAD(v.memory->retags) - before < 1000)
            CHECK(usleep(100) == 0 && waitpid(writer, &status, WNOHANG) == 0);
        CHECK(kill(writer, SIGKILL) == 0 && waitpid(writer, &status, 0) == writer);
        for (int i = 0; i < 5; i++) compare(&v, skewed_relation(&seed));
    }
    return 0;
}

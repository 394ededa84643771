/* Kills the example engine at random, also as it recovers, and compares its pages with a model. */
#define main example_main
#include "examples/engine.c"
#undef main

#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "check.h"

enum { WRITERS = 4, LEAST_KILLS = 100, MOST_LIVES = 100000 };
enum phase { FINDING, RECOVERING, WORKING, PHASES };

typedef unsigned char page_set[PAGES][PAGE_BYTES];

/* Shared with each child. `states[commits % 2]` is what has committed. While `in_doubt` is one
 * more than `commits`, the other state may have. */
static volatile struct {
    uint64_t commits, in_doubt, xid;
    enum phase phase;
    page_set states[2];
} *model;

static unsigned char (*state(uint64_t commits))[PAGE_BYTES] {
    return (void *)model->states[commits % 2];
}

static bool holds(engine *e, uint64_t commits) {
    return memcmp(e->pages, state(commits), sizeof(page_set)) == 0;
}

static void check_all_pages(engine *e) {
    CHECK_OK(engine_settle(e, NULL));
    if (model->in_doubt > model->commits && holds(e, model->in_doubt))
        model->commits = model->in_doubt;
    model->in_doubt = 0;
    CHECK(holds(e, model->commits));
}

typedef struct {
    engine *e;
    rescind_undo_chain *chains;
    size_t count;
} share;

static void *recover_share(void *argument) {
    static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
    share *s = argument;
    rescind_undo_host host = {.context = s->e, .lock = lock_page};
    for (rescind_undo_progress progress = {0}; !progress.done;) {
        CHECK_OK(rescind_undo_recover(s->e->log, s->chains, s->count, &host, 20, &progress));
        pthread_mutex_lock(&log_lock);
        CHECK_OK(rescind_undo_rolled_back(s->e->log, NULL, s->chains, s->count));
        pthread_mutex_unlock(&log_lock);
    }
    return NULL;
}

/* The other way to recover: with no tracker, before any new work, in two threads. */
static void recover_at_once(engine *e) {
    rescind_undo_chain chains[TRANSACTIONS];
    size_t count;
    pthread_t other;
    CHECK_OK(rescind_undo_find_unfinished(e->log, NULL, chains, TRANSACTIONS, &count, NULL));
    share halves[] = {{e, chains, count / 2}, {e, chains + count / 2, count - count / 2}};
    CHECK(pthread_create(&other, NULL, recover_share, &halves[0]) == 0);
    recover_share(&halves[1]);
    CHECK(pthread_join(other, NULL) == 0);
    CHECK_OK(rescind_undo_find_unfinished(e->log, e->tracker, NULL, 0, &count, NULL));
    CHECK(count == 0);
}

static void work_for_ever(engine *e, uint64_t *seed) {
    static page_set seen;
    uint64_t open[WRITERS] = {0}, owners[PAGES] = {0};
    memcpy(seen, state(model->commits), sizeof seen);
    for (;;) {
        uint64_t *transaction = &open[next_random(seed) % WRITERS], page = next_random(seed) % PAGES;
        if (*transaction == 0) CHECK_OK(engine_begin(e, ++model->xid, transaction));
        const unsigned char *found;
        CHECK_OK(engine_read(e, page, &found));
        CHECK(memcmp(found, seen[page], PAGE_BYTES) == 0);

        unsigned char bytes[100];
        uint32_t count = next_random(seed) % sizeof bytes, offset = next_random(seed) % 4 * 50;
        memset(bytes, (int)next_random(seed), sizeof bytes);
        rescind_status status = engine_write(e, *transaction, page, offset, bytes, count);
        if (owners[page] != 0 && owners[page] != *transaction) CHECK(status == RESCIND_ERR_CONFLICT);
        else if (status != RESCIND_ERR_FULL) CHECK_OK(status);
        if (!status) owners[page] = *transaction, memcpy(seen[page] + offset, bytes, count);
        if (status != RESCIND_ERR_FULL && next_random(seed) % 150 != 0) continue;

        bool commit = next_random(seed) % 2;
        uint64_t now = model->commits;
        if (commit) memcpy(state(now + 1), state(now), sizeof seen);
        for (page = 0; page < PAGES; page++) {
            if (owners[page] != *transaction) continue;
            if (commit) memcpy(state(now + 1)[page], seen[page], PAGE_BYTES);
            else memcpy(seen[page], state(now)[page], PAGE_BYTES);
            owners[page] = 0;
        }
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
        model->in_doubt = now + commit;
        CHECK_OK(engine_end(e, *transaction, commit));
        model->commits = now + commit;
        *transaction = 0;
    }
}

static void die(int unused) { (void)unused, raise(SIGKILL); }

/* Its own timer kills it, so the moment does not depend on when the parent gets to run. */
static void die_within(uint64_t microseconds, uint64_t *seed) {
    struct itimerval timer = {.it_value.tv_usec = 1 + next_random(seed) % microseconds};
    signal(SIGALRM, die);
    CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

static void live(uint64_t seed) {
    engine e;
    model->phase = FINDING;
    enum phase last = next_random(&seed) % PHASES;
    if (last == FINDING) die_within(300, &seed);
    CHECK_OK(engine_open(&e));
    model->phase = RECOVERING;
    if (last == RECOVERING) die_within(150, &seed);
    if (next_random(&seed) % 3 == 0) recover_at_once(&e);
    /* Otherwise new work starts beside what the crash left. */
    if (model->in_doubt > model->commits || next_random(&seed) % 2) check_all_pages(&e);
    model->phase = WORKING;
    if (last == WORKING) die_within(5000, &seed);
    work_for_ever(&e, &seed);
}

int main(void) {
    char directory[] = "/tmp/rescind-kills-XXXXXX";
    CHECK(mkdtemp(directory) && chdir(directory) == 0);
    model = map("model", sizeof *model);
    int kills[PHASES] = {0}, status;
    for (uint64_t life = 0; kills[FINDING] < LEAST_KILLS || kills[RECOVERING] < LEAST_KILLS ||
                            kills[WORKING] < LEAST_KILLS || model->commits < 500;
         life++) {
        CHECK(life < MOST_LIVES);
        pid_t child = fork();
        if (child == 0) live(life);
        CHECK(waitpid(child, &status, 0) == child);
        CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        kills[model->phase]++;
    }
    engine e;
    uint64_t end;
    CHECK_OK(engine_open(&e));
    check_all_pages(&e);
    CHECK_OK(rescind_undo_log_end(e.log, &end));
    CHECK(end > 2 * LOG_BYTES);
    return unlink("pages") || unlink("log") || unlink("model") || rmdir(directory);
}

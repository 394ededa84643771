/* A whole small engine on the core alone: pages and log in mapped files, commit, abort in constant
 * time, and recovery. It has one thread, and survives a kill at any point. To survive a power cut
 * too, it would write and sync its files in the order that rescind.h gives. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rescind.h>

enum { PAGES = 256, PAGE_BYTES = 512, LOG_BYTES = 1 << 18, TRANSACTIONS = 16, KEYS = 4096 };
enum { BATCH_RECORDS = 64 };

#define TRY(call)                          \
    do {                                   \
        rescind_status status_ = (call);   \
        if (status_) return status_;       \
    } while (0)

typedef struct {
    unsigned char (*pages)[PAGE_BYTES];
    rescind_undo_log *log;
    rescind_tracker *tracker;
    size_t tracker_bytes;
} engine;

/* With no path, the memory is private. */
static void *map(const char *path, size_t size_bytes) {
    int file = path ? open(path, O_RDWR | O_CREAT, 0600) : -1;
    if (path && (file < 0 || posix_fallocate(file, 0, (off_t)size_bytes))) perror(path), exit(1);
    int flags = path ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
    void *memory = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, flags, file, 0);
    if (memory == MAP_FAILED) perror("mmap"), exit(1);
    if (path) close(file);
    return memory;
}

/* Recovery is the last call: what a crash left unfinished becomes aborted, and is undone later. */
static rescind_status engine_open(engine *e) {
    e->pages = map("pages", PAGES * PAGE_BYTES);
    void *memory = map("log", LOG_BYTES);
    if (*(uint64_t *)memory == 0) /* a log is stamped last */
        TRY(rescind_undo_log_init_recoverable(memory, LOG_BYTES, TRANSACTIONS, &e->log));
    TRY(rescind_undo_log_attach(memory, LOG_BYTES, &e->log));
    TRY(rescind_tracker_size(TRANSACTIONS, KEYS, &e->tracker_bytes));
    TRY(rescind_tracker_init(map(NULL, e->tracker_bytes), e->tracker_bytes, TRANSACTIONS, KEYS, 0,
                             &e->tracker));
    size_t unfinished;
    return rescind_undo_find_unfinished(e->log, e->tracker, NULL, 0, &unfinished, NULL);
}

static void engine_close(engine *e) {
    munmap(e->pages, PAGES * PAGE_BYTES), munmap(e->log, LOG_BYTES);
    munmap(e->tracker, e->tracker_bytes);
}

/* An engine with threads would latch the page here, and give `unlock` too. */
static void *lock_page(void *e, uint64_t page, size_t *page_bytes) {
    *page_bytes = PAGE_BYTES;
    return page < PAGES ? ((engine *)e)->pages[page] : NULL;
}

/* Undoes what aborted transactions did to `*page`, or with no page, to all of them. */
static rescind_status engine_settle(engine *e, const uint64_t *page) {
    rescind_undo_host host = {.context = e, .lock = lock_page};
    for (;;) {
        uint64_t positions[BATCH_RECORDS];
        rescind_tracker_batch batch;
        rescind_undo_progress progress;
        TRY(page ? rescind_tracker_settle(e->tracker, *page, positions, BATCH_RECORDS, &batch)
                 : rescind_tracker_drain(e->tracker, positions, BATCH_RECORDS, &batch));
        if (batch.transaction == 0) return RESCIND_OK;
        rescind_status applied =
            rescind_undo_apply(e->log, batch.transaction, positions, batch.count, &host, &progress);
        TRY(rescind_undo_confirm(e->log, e->tracker, batch.transaction, progress.applied));
        TRY(applied);
    }
}

/* Frees all the room that open transactions do not hold. */
static rescind_status engine_tidy(engine *e) {
    uint64_t end;
    TRY(engine_settle(e, NULL));
    TRY(rescind_undo_log_end(e->log, &end));
    return rescind_undo_log_discard(e->log, end);
}

static rescind_status engine_begin(engine *e, uint64_t xid, uint64_t *transaction) {
    rescind_status status = rescind_undo_begin(e->log, e->tracker, xid, transaction);
    if (status != RESCIND_ERR_FULL) return status;
    TRY(engine_tidy(e));
    return rescind_undo_begin(e->log, e->tracker, xid, transaction);
}

static rescind_status engine_read(engine *e, uint64_t page, const unsigned char **bytes) {
    if (page >= PAGES) return RESCIND_ERR_ARGUMENT;
    *bytes = e->pages[page];
    return engine_settle(e, &page);
}

/* RESCIND_ERR_CONFLICT means that another open transaction has changed the page. */
static rescind_status engine_write(engine *e, uint64_t transaction, uint64_t page, uint32_t offset,
                                   const void *bytes, size_t count) {
    if (page >= PAGES || offset > PAGE_BYTES || count > PAGE_BYTES - offset)
        return RESCIND_ERR_ARGUMENT;
    TRY(engine_settle(e, &page));
    rescind_undo_new_record image = {.kind = RESCIND_KIND_PAGE_IMAGE, .keys = &page, .key_count = 1,
                                     .offset = offset, .payload = e->pages[page] + offset,
                                     .payload_bytes = count};
    rescind_status status = rescind_undo_write(e->log, e->tracker, transaction, &image);
    if (status == RESCIND_ERR_FULL) {
        TRY(engine_tidy(e));
        status = rescind_undo_write(e->log, e->tracker, transaction, &image);
    }
    if (status == RESCIND_OK) memcpy(e->pages[page] + offset, bytes, count);
    return status;
}

static rescind_status engine_end(engine *e, uint64_t transaction, bool commit) {
    return (commit ? rescind_undo_commit : rescind_undo_abort)(e->log, e->tracker, transaction);
}

/* Commits one balance, aborts a second, and leaves a third unfinished, as a crash would. */
static rescind_status show(void) {
    const char *balances[] = {"balance: 100", "balance: 200", "balance: 300"};
    const unsigned char *page;
    engine e;
    TRY(engine_open(&e));
    for (uint64_t xid = 1, transaction; xid <= 3; xid++) {
        TRY(engine_begin(&e, xid, &transaction));
        TRY(engine_write(&e, transaction, 7, 0, balances[xid - 1], 13));
        if (xid < 3) TRY(engine_end(&e, transaction, xid == 1));
    }
    engine_close(&e);
    TRY(engine_open(&e));
    TRY(engine_read(&e, 7, &page));
    puts((const char *)page);
    return strcmp((const char *)page, balances[0]) ? RESCIND_ERR_MISMATCH : RESCIND_OK;
}

int main(void) {
    char directory[] = "/tmp/rescind-engine-XXXXXX";
    if (!mkdtemp(directory) || chdir(directory)) return perror(directory), 1;
    rescind_status status = show();
    if (status) fprintf(stderr, "%s\n", rescind_strerror(status));
    return unlink("pages") || unlink("log") || rmdir(directory) || status;
}

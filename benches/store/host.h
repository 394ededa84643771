/* A small host over rescind: an array of values in a mapped file, each value its own key. */
#include "values.h"

/* The changes that share one flush, and the records that share one sync of the pages. */
enum { HOST_BATCH = 1024, HOST_DRAIN_BATCH = 4096 };

static struct {
    int fd;
    bool syncs;
    size_t size_bytes;
    unsigned char (*values)[VALUE_BYTES];
    rescind_transaction *transaction;
} host;

static inline void host_map(void) {
    host.size_bytes = (size_t)lseek(host.fd, 0, SEEK_END);
    host.values = mmap(NULL, host.size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, host.fd, 0);
    CHECK(host.values != MAP_FAILED);
}

static inline void host_close(void) {
    CHECK_STORE(rescind_store_close(store));
    store = NULL;
    CHECK(munmap(host.values, host.size_bytes) == 0 && close(host.fd) == 0);
}

static inline void host_open(bool syncs) {
    store = open_store(syncs ? RESCIND_DURABILITY_POWER : RESCIND_DURABILITY_PROCESS, 0);
    host.syncs = syncs;
    CHECK((host.fd = open("pages", O_RDWR)) >= 0);
    host_map();
}

static inline void host_fill(size_t keys) {
    CHECK((host.fd = open("pages", O_RDWR | O_CREAT, 0644)) >= 0);
    CHECK(ftruncate(host.fd, (off_t)(keys * VALUE_BYTES)) == 0);
    host_map();
    for (size_t key = 0; key < keys; key++) make_value(host.values[key], key, 0);
    store = open_store(RESCIND_DURABILITY_POWER, 0);
    host_close();
}

static inline uint64_t host_log(rescind_transaction *transaction, uint64_t key) {
    rescind_undo_new_record image = {
        &key, 1, host.values[key], VALUE_BYTES, 0, RESCIND_KIND_PAGE_IMAGE, 0};
    uint64_t position;
    CHECK_STORE(rescind_transaction_append(transaction, &image, &position));
    return position;
}

static inline void host_change(size_t count, size_t keys) {
    CHECK_STORE(rescind_store_begin(store, &host.transaction, NULL));
    for (size_t first = 0; first < count; first += HOST_BATCH) {
        size_t end = first + HOST_BATCH < count ? first + HOST_BATCH : count;
        uint64_t position = 0;
        for (size_t i = first; i < end; i++) position = host_log(host.transaction, i % keys);
        CHECK_STORE(rescind_store_flush(store, position));
        for (size_t i = first; i < end; i++) make_value(host.values[i % keys], i % keys, i + 1);
    }
}

static inline void host_rollback(void) {
    CHECK_STORE(rescind_transaction_rollback(host.transaction, false));
}

/* Syncs the pages between two values, and leaves the rest of the file alone. */
static inline void host_sync(uint64_t lowest, uint64_t highest) {
    uintptr_t start = (uintptr_t)host.values[lowest] & ~(uintptr_t)(getpagesize() - 1);
    if (host.syncs)
        CHECK(msync((void *)start, (uintptr_t)host.values[highest + 1] - start, MS_SYNC) == 0);
}

static inline void host_undo(uint32_t scope, uint64_t which) {
    for (;;) {
        rescind_batch batch;
        uint64_t lowest = UINT64_MAX, highest = 0;
        CHECK_STORE(rescind_store_pull(store, scope, which, HOST_DRAIN_BATCH, &batch));
        if (batch.count == 0) return;
        for (size_t at = 0, applied; at < batch.count; at += applied) {
            uint64_t key = batch.records[at].keys[0];
            CHECK_OK(rescind_undo_apply_page(batch.records + at, batch.count - at, host.values[key],
                                             VALUE_BYTES, &applied));
            lowest = key < lowest ? key : lowest, highest = key > highest ? key : highest;
        }
        host_sync(lowest, highest);
        CHECK_STORE(rescind_batch_confirm(&batch, batch.count));
    }
}

static inline void host_expect(size_t key, uint64_t version) {
    host_undo(RESCIND_SCOPE_KEY, key);
    check_value(host.values[key], VALUE_BYTES, key, version);
}

static inline void host_read(size_t key) { host_expect(key, 0); }

static inline void host_drain(void) { host_undo(RESCIND_SCOPE_ANY, 0); }

static inline void host_commit_each(uint64_t key, uint64_t count) {
    for (uint64_t version = 1; version <= count; version++) {
        rescind_transaction *transaction;
        CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
        CHECK_STORE(rescind_store_flush(store, host_log(transaction, key)));
        make_value(host.values[key], key, version);
        host_sync(key, key);
        CHECK_STORE(rescind_transaction_commit(transaction));
    }
}

static const engine HOST = {"rescind",     host_fill, host_open,  host_change,
                            host_rollback, host_read, host_drain, host_close};
static const committer HOST_COMMITS = {&HOST, host_commit_each, host_expect};

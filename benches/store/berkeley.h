/* Berkeley DB: a B-tree in a transactional environment, with a cache that holds all of it. */
#include <db.h>
#include <endian.h>

#include "values.h"

static struct {
    DB_ENV *environment;
    DB *tree;
    DB_TXN *transaction;
} berkeley;

static void berkeley_open(bool syncs) {
    CHECK(db_env_create(&berkeley.environment, 0) == 0);
    DB_ENV *environment = berkeley.environment;
    CHECK(environment->set_cachesize(environment, 0, 64 << 20, 1) == 0);
    CHECK(environment->set_lk_max_locks(environment, 200000) == 0);
    CHECK(environment->set_lk_max_objects(environment, 200000) == 0);
    /* A commit is written, and so survives the process, as at rescind's `process` durability. */
    CHECK(environment->set_flags(environment, DB_TXN_WRITE_NOSYNC, !syncs) == 0);
    CHECK(environment->log_set_config(environment, DB_LOG_AUTO_REMOVE, 1) == 0);
    uint32_t flags = DB_CREATE | DB_RECOVER | DB_PRIVATE | DB_THREAD;
    flags |= DB_INIT_TXN | DB_INIT_LOG | DB_INIT_LOCK | DB_INIT_MPOOL;
    CHECK(environment->open(environment, ".", flags, 0644) == 0);
    CHECK(db_create(&berkeley.tree, environment, 0) == 0);
    flags = DB_CREATE | DB_AUTO_COMMIT | DB_THREAD;
    CHECK(berkeley.tree->open(berkeley.tree, NULL, "tree", NULL, DB_BTREE, flags, 0644) == 0);
}

static void berkeley_close(void) {
    CHECK(berkeley.tree->close(berkeley.tree, 0) == 0);
    /* Twice, since recovery starts from the checkpoint before the last. */
    for (int i = 0; i < 2; i++)
        CHECK(berkeley.environment->txn_checkpoint(berkeley.environment, 0, 0, DB_FORCE) == 0);
    CHECK(berkeley.environment->close(berkeley.environment, 0) == 0);
}

static DB_TXN *berkeley_begin(void) {
    DB_TXN *transaction;
    CHECK(berkeley.environment->txn_begin(berkeley.environment, NULL, &transaction, 0) == 0);
    return transaction;
}

static void berkeley_put(DB_TXN *transaction, uint64_t key, uint64_t version) {
    unsigned char value[VALUE_BYTES];
    uint64_t sortable = htobe64(key);
    DBT name = {.data = &sortable, .size = 8}, data = {.data = value, .size = VALUE_BYTES};
    make_value(value, key, version);
    CHECK(berkeley.tree->put(berkeley.tree, transaction, &name, &data, 0) == 0);
}

static void berkeley_fill(size_t keys) {
    berkeley_open(false);
    DB_TXN *transaction = berkeley_begin();
    for (size_t key = 0; key < keys; key++) berkeley_put(transaction, key, 0);
    CHECK(transaction->commit(transaction, 0) == 0);
    berkeley_close();
}

static void berkeley_change(size_t count, size_t keys) {
    berkeley.transaction = berkeley_begin();
    for (size_t i = 0; i < count; i++) berkeley_put(berkeley.transaction, i % keys, i + 1);
}

static void berkeley_rollback(void) {
    CHECK(berkeley.transaction->abort(berkeley.transaction) == 0);
}

static void berkeley_expect(size_t key, uint64_t version) {
    unsigned char value[VALUE_BYTES];
    uint64_t sortable = htobe64(key);
    DBT name = {.data = &sortable, .size = 8};
    DBT data = {.data = value, .ulen = VALUE_BYTES, .flags = DB_DBT_USERMEM};
    CHECK(berkeley.tree->get(berkeley.tree, NULL, &name, &data, 0) == 0);
    check_value(value, data.size, key, version);
}

static void berkeley_read(size_t key) { berkeley_expect(key, 0); }

static void berkeley_commit_each(uint64_t key, uint64_t count) {
    for (uint64_t version = 1; version <= count; version++) {
        DB_TXN *transaction = berkeley_begin();
        berkeley_put(transaction, key, version);
        CHECK(transaction->commit(transaction, 0) == 0);
    }
}

static const engine BERKELEY = {"Berkeley DB",     berkeley_fill, berkeley_open, berkeley_change,
                                berkeley_rollback, berkeley_read, NULL,          berkeley_close};
static const committer BERKELEY_COMMITS = {&BERKELEY, berkeley_commit_each, berkeley_expect};

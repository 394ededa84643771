#include "transaction.h"

#include <pthread.h>
#include <stdlib.h>

#include "files_changes.h"

/* A rollback of up to this much is finished before it returns, so that the guard is down. */
#ifndef WAITED_FOR_BYTES
#define WAITED_FOR_BYTES (512 << 10)
#endif
/* SQLite's locks keep other connections away, so this is a wait for some other program. */
enum { TIMEOUT_MS = 5000 };

struct transaction {
    LIST_ENTRY(transaction) link;
    sqlite3 *connection;
    root *root;
    /* The fields below are the connection's own. */
    rescind_transaction *handle;
    uint64_t xid, written_bytes;
    database *members;
};

static pthread_mutex_t transactions_mutex = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, transaction) transactions;

void forget_transactions(void) {
    pthread_mutex_init(&transactions_mutex, NULL);
    LIST_INIT(&transactions);
}

/* The transaction of the database's connection in its directory, or in another. */
static transaction *find(const database *db, bool is_here) {
    transaction *found;
    pthread_mutex_lock(&transactions_mutex);
    LIST_FOREACH(found, &transactions, link)
        if (found->connection == db->writer && (found->root == root_of(db->shared)) == is_here) break;
    pthread_mutex_unlock(&transactions_mutex);
    return db->writer ? found : NULL;
}

static int begin(database *db, transaction **begun) {
    rescind_store *store;
    int code = open_store(root_of(db->shared), db->durability, true, &store);
    if (code != SQLITE_OK) return code;
    transaction *new = *begun = malloc(sizeof *new);
    if (!new) return SQLITE_IOERR_NOMEM;
    *new = (transaction){.connection = db->writer, .root = root_of(db->shared)};
    if ((code = store_result(rescind_store_begin(store, &new->handle, &new->xid))) != SQLITE_OK) {
        free(new);
        return code;
    }
    rescind_transaction_set_timeout(new->handle, TIMEOUT_MS);
    pthread_mutex_lock(&transactions_mutex);
    LIST_INSERT_HEAD(&transactions, new, link);
    pthread_mutex_unlock(&transactions_mutex);
    return SQLITE_OK;
}

static void end(transaction *ended, bool has_committed) {
    for (database *member = ended->members; member; member = member->next_member) {
        member->transaction = NULL;
        member->guard = GUARD_UNKNOWN;
        member->has_lost_writes = !has_committed;
    }
    pthread_mutex_lock(&transactions_mutex);
    LIST_REMOVE(ended, link);
    pthread_mutex_unlock(&transactions_mutex);
    free(ended);
}

static void roll_back(transaction *open) {
    store_result(rescind_transaction_rollback(open->handle, open->written_bytes <= WAITED_FOR_BYTES));
    end(open, false);
}

int join_transaction(database *db, size_t size_bytes, rescind_transaction **handle) {
    if (!db->transaction) {
        transaction *joined = find(db, true);
        int code = joined ? SQLITE_OK : begin(db, &joined);
        if (code != SQLITE_OK) return code;
        db->transaction = joined;
        db->next_member = joined->members;
        joined->members = db;
    }
    db->is_ready = false;
    db->transaction->written_bytes += size_bytes;
    *handle = db->transaction->handle;
    return SQLITE_OK;
}

uint64_t own_view(const database *db) {
    return db->transaction ? db->transaction->xid : RESCIND_VIEW_COMMITTED;
}

int report_lost_writes(database *db) {
    db->has_lost_writes = false;
    return refuse(SQLITE_IOERR, "%s was rolled back with another of its connection's databases",
                  db->path);
}

int make_ready(database *db) {
    if (db->has_lost_writes) return report_lost_writes(db);
    transaction *other = db->transaction ? find(db, false) : NULL;
    if (other)
        return refuse(SQLITE_IOERR, "a transaction cannot commit in two directories: %s and %s",
                      root_path(other->root), root_path(root_of(db->shared)));
    db->is_ready = true;
    return SQLITE_OK;
}

int commit_transaction(database *db) {
    int code = db->has_lost_writes ? report_lost_writes(db) : SQLITE_OK;
    struct changes *changes = db->file_changes;
    db->file_changes = NULL;
    rescind_transaction *handle;
    if (code == SQLITE_OK && changes && (code = join_transaction(db, 0, &handle)) == SQLITE_OK &&
        (code = make_ready(db)) == SQLITE_OK)
        code = apply_changes(changes, handle);

    transaction *open = db->transaction ? db->transaction : find(db, true);
    if (!open && !(open = find(db, false))) return code;
    for (database *member = open->members; member && code == SQLITE_OK; member = member->next_member)
        if (member != db && !member->is_ready)
            code = refuse(SQLITE_IOERR, "%s cannot commit while its connection is changing %s",
                          db->path, member->path);
    if (code == SQLITE_OK) {
        code = store_result(rescind_transaction_commit(open->handle));
        end(open, code == SQLITE_OK);
    } else {
        roll_back(open);
    }
    db->has_lost_writes = false;
    return code;
}

void abort_transaction(database *db) {
    if (db->transaction) roll_back(db->transaction);
    db->has_lost_writes = false;
}

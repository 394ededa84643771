#include "transaction.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "buffer.h"
#include "connection.h"
#include "disk.h"
#include "drain.h"
#include "files_changes.h"
#include "locks.h"
#include "reading.h"
#include "sign.h"
#include "small_commit.h"

/* A rollback of up to this much is finished before it returns, so that the guard is down. */
#ifndef WAITED_FOR_BYTES
#define WAITED_FOR_BYTES (512 << 10)
#endif

typedef struct transaction {
    LIST_ENTRY(transaction) link;
    sqlite3 *connection;
    /* The fields below are the connection's own. */
    database *members;
    /* Null until it needs the store. `shared` keeps that open. */
    rescind_transaction *handle;
    shared_file *shared;
    uint64_t xid, written_bytes;
} transaction;

static pthread_mutex_t transactions_mutex = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, transaction) transactions;

void forget_transactions(void) {
    pthread_mutex_init(&transactions_mutex, NULL);
    LIST_INIT(&transactions);
}

void note_writer(database *db) {
    if (!db->transaction && db->user) db->writer = *db->user;
}

/* The transaction of the database's connection in its directory, or in another. */
static transaction *find(const database *db, bool is_here) {
    transaction *found;
    pthread_mutex_lock(&transactions_mutex);
    LIST_FOREACH(found, &transactions, link)
        if (db->writer && found->connection == db->writer &&
            (strcmp(found->members->directory, db->directory) == 0) == is_here)
            break;
    pthread_mutex_unlock(&transactions_mutex);
    return found;
}

/* A gate is shut before the lock goes, so a stock connection finds no gap between the two. */
static void leave(database *db, bool is_settled) {
    if (db->sign_fd >= 0) {
        let_go_of_sign(db);
        if (!is_settled || take_down_sign(db->journal_path, db->directory, db->fd, db->syncs) != SIGN_GONE)
            watch_drain(db);
        db->guard = GUARD_UNKNOWN;
    }
    free_buffer(db->buffer);
    db->buffer = NULL;
    db->transaction = NULL;
    db->route = TO_NOWHERE;
    db->endings++;
    if (db->skips_locks) lower_lock(db, SQLITE_LOCK_NONE);
}

/* The log is erased while the sign is still up, so that after a kill the next writer does it. */
static void end(transaction *ended, bool is_settled, bool has_lost_writes) {
    if (ended->shared && is_settled) erase_log(ended->shared);
    for (database *member = ended->members; member; member = member->next_member) {
        leave(member, is_settled);
        member->has_lost_writes = has_lost_writes;
    }
    pthread_mutex_lock(&transactions_mutex);
    LIST_REMOVE(ended, link);
    pthread_mutex_unlock(&transactions_mutex);
    if (ended->shared) unshare_file(ended->shared);
    free(ended);
}

/* The user is told why the transaction failed, and not what its rollback then met. */
static void roll_back(transaction *open, bool has_lost_writes) {
    bool is_settled = open->written_bytes <= WAITED_FOR_BYTES;
    keep_cause(true);
    if (open->handle && file_result(open->shared, rescind_transaction_rollback(open->handle, is_settled)))
        is_settled = false;
    for (database *member = open->members; member; member = member->next_member) play_journal_back(member);
    end(open, is_settled, has_lost_writes);
    keep_cause(false);
}

/* With neither a journal nor an unlock, a rollback shows only when that database is next used. */
static void drop_abandoned(const database *db) {
    for (int is_here = 0; is_here < 2; is_here++)
        for (transaction *open; (open = find(db, is_here)) && has_left_transaction(open->members);)
            roll_back(open, false);
}

static int join(database *db) {
    if (db->transaction) return SQLITE_OK;
    drop_abandoned(db);
    transaction *joined = find(db, true);
    if (!joined) {
        if (!(joined = calloc(1, sizeof *joined))) return SQLITE_IOERR_NOMEM;
        joined->connection = db->writer;
        pthread_mutex_lock(&transactions_mutex);
        LIST_INSERT_HEAD(&transactions, joined, link);
        pthread_mutex_unlock(&transactions_mutex);
    }
    db->transaction = joined;
    db->next_member = joined->members;
    joined->members = db;
    return SQLITE_OK;
}

/* The transaction's databases must all use one open of the store. */
static int begin_in_store(database *db) {
    transaction *open = db->transaction;
    rescind_store *store;
    int code = reach_store(db, true, &store);
    if (code != SQLITE_OK || open->handle) return code;
    if ((code = file_result(db->shared, rescind_store_begin(store, &open->handle, &open->xid))) != SQLITE_OK)
        return open->handle = NULL, code;
    open->shared = share_again(db->shared);
    rescind_transaction_set_timeout(open->handle, TIMEOUT_MS);
    return SQLITE_OK;
}

static int store_write(database *db, const void *bytes, int size_bytes, sqlite3_int64 offset) {
    transaction *open = db->transaction;
    open->written_bytes += size_bytes;
    return file_result(db->shared, rescind_pages_write(db->pages, open->handle, offset, bytes, size_bytes));
}

static int store_resize(database *db, sqlite3_int64 size_bytes) {
    return file_result(db->shared, rescind_pages_resize(db->pages, db->transaction->handle, size_bytes));
}

static int move_to_store(database *db) {
    int code = begin_in_store(db);
    if (code == SQLITE_OK) code = reach_pages(db, true);
    if (code == SQLITE_OK) code = hold_sign(db);
    if (code != SQLITE_OK) return code;
    db->route = TO_STORE;
    buffer *writes = db->buffer;
    if (!writes) return SQLITE_OK;
    if (writes->least_bytes < writes->base.st_size) {
        db->transaction->written_bytes += writes->base.st_size - writes->least_bytes;
        code = store_resize(db, writes->least_bytes);
    }
    sqlite3_int64 end = writes->least_bytes;
    for (size_t at = 0; code == SQLITE_OK && at < writes->count; at++) {
        const buffered_page *page = &writes->pages[at];
        sqlite3_int64 offset = page->number * writes->page_bytes, length = buffered_bytes(writes, page);
        code = store_write(db, page->bytes, (int)length, offset);
        if (offset + length > end) end = offset + length;
    }
    if (code == SQLITE_OK && end != writes->size_bytes) code = store_resize(db, writes->size_bytes);
    free_buffer(writes);
    db->buffer = NULL;
    return code;
}

/* While the sign is up the store may have undo for the file, which only its own writes respect. */
static int choose_route(database *db) {
    int code = db->skips_locks ? insist_on_lock(db) : SQLITE_OK;
    if (code == SQLITE_OK) code = check_unmoved(db);
    if (code == SQLITE_OK && (db->guard != GUARD_DOWN || db->skips_locks)) code = find_guard(db);
    if (code != SQLITE_OK) return code;
    if (db->guard == GUARD_UP || has_sign(db->journal_path)) return move_to_store(db);
    if (!(db->buffer = new_buffer(db->fd))) return system_failure("reading", db->path);
    db->route = TO_BUFFER;
    return SQLITE_OK;
}

/* A VACUUM changes one database and no files, so its transaction will never need the store. */
static int outgrow_buffer(database *db) {
    bool is_alone = db->transaction->members == db && !db->next_member;
    if (db->buffer->base.st_size > 0 || !is_alone || !is_vacuuming(db)) return move_to_store(db);
    int code = write_under_journal(db);
    db->route = TO_FILE;
    return code;
}

static int report_lost_writes(database *db) {
    db->has_lost_writes = false;
    db->has_failed = true;
    return has_cause() ? SQLITE_IOERR
                       : refuse(SQLITE_IOERR, "the transaction in %s has been rolled back", db->path);
}

/* With no `bytes`, it sets the size to `offset`. */
static int change(database *db, const void *bytes, int size_bytes, sqlite3_int64 offset) {
    if (db->has_lost_writes) return report_lost_writes(db);
    int code = join(db);
    if (code != SQLITE_OK) return code;
    db->is_ready = false;
    if (db->route == TO_NOWHERE) code = choose_route(db);
    if (code == SQLITE_OK && db->route == TO_BUFFER && !buffer_has_room(db->buffer, size_bytes, offset + size_bytes))
        code = outgrow_buffer(db);

    bool is_done = true;
    if (code == SQLITE_OK && db->route == TO_STORE)
        code = bytes ? store_write(db, bytes, size_bytes, offset) : store_resize(db, offset);
    else if (code == SQLITE_OK && db->route == TO_FILE)
        is_done = bytes ? write_at(db->fd, bytes, size_bytes, offset) : ftruncate(db->fd, offset) == 0;
    else if (code == SQLITE_OK)
        is_done = bytes ? buffer_write(db->buffer, bytes, size_bytes, offset) : (buffer_resize(db->buffer, offset), true);
    if (!is_done) code = system_failure("writing", db->path);
    if (code == SQLITE_OK) return code;
    roll_back(db->transaction, true);
    db->has_lost_writes = false;
    db->has_failed = true;
    /* After any other code SQLite would go on with the transaction. */
    return code == SQLITE_FULL ? code : SQLITE_IOERR;
}

static bool is_committed(database *db, const void *bytes, int size_bytes, sqlite3_int64 offset) {
    void *found = malloc(size_bytes);
    bool is_same = found && read_view(db, RESCIND_VIEW_COMMITTED, found, size_bytes, offset) == SQLITE_OK &&
                   memcmp(found, bytes, size_bytes) == 0;
    free(found);
    return is_same;
}

int write_database(database *db, const void *bytes, int size_bytes, sqlite3_int64 offset) {
    /* With journal_mode=MEMORY, SQLite now puts back what is back already. That must need no room. */
    if (db->has_failed && !db->transaction && is_committed(db, bytes, size_bytes, offset)) return SQLITE_OK;
    return change(db, bytes, size_bytes, offset);
}

int resize_database(database *db, sqlite3_int64 size_bytes) { return change(db, NULL, 0, size_bytes); }

static uint64_t own_view(const database *db) {
    return db->route == TO_STORE ? db->transaction->xid : RESCIND_VIEW_COMMITTED;
}

int read_database(database *db, void *into, int size_bytes, sqlite3_int64 offset) {
    if (db->has_lost_writes) return report_lost_writes(db);
    if (db->route != TO_BUFFER) return read_view(db, own_view(db), into, size_bytes, offset);
    if (!buffer_read(db->buffer, into, size_bytes, offset)) return system_failure("reading", db->path);
    return offset + size_bytes > db->buffer->size_bytes ? SQLITE_IOERR_SHORT_READ : SQLITE_OK;
}

int size_of_database(database *db, sqlite3_int64 *size_bytes) {
    if (db->route != TO_BUFFER) return size_in_view(db, own_view(db), size_bytes);
    *size_bytes = db->buffer->size_bytes;
    return SQLITE_OK;
}

int refuse_other_vfs(void) {
    return refuse(SQLITE_IOERR,
                  "a transaction cannot commit in one database that uses rescind and one that does not");
}

int make_ready(database *db) {
    if (db->has_lost_writes) return report_lost_writes(db);
    transaction *other = db->transaction ? find(db, false) : NULL;
    if (other)
        return refuse(SQLITE_IOERR, "a transaction cannot commit in two directories: %s and %s",
                      other->members->directory, db->directory);
    if (db->transaction && writes_through_other_vfs(db)) return refuse_other_vfs();
    db->is_ready = true;
    return SQLITE_OK;
}

static int commit_under_journal(database *db) {
    if (db->route == TO_FILE) return remove_journal(db, -1);
    const buffer *writes = db->buffer;
    int64_t end = writes->base.st_size;
    if (writes->count > 0) {
        const buffered_page *last = &writes->pages[writes->count - 1];
        int64_t last_end = last->number * writes->page_bytes + buffered_bytes(writes, last);
        if (last_end > end) end = last_end;
    }
    int code = check_unmoved(db);
    if (code == SQLITE_OK) code = write_under_journal(db);
    return code == SQLITE_OK ? remove_journal(db, end == writes->size_bytes ? -1 : writes->size_bytes) : code;
}

static int commit_in_store(transaction *open, database *db, struct changes *changes) {
    int code = changes ? begin_in_store(db) : SQLITE_OK;
    for (database *member = open->members; member && code == SQLITE_OK; member = member->next_member)
        if (member->route == TO_BUFFER) code = move_to_store(member);
    if (code == SQLITE_OK && changes) code = apply_changes(changes, open->handle);
    if (code == SQLITE_OK && open->handle) {
        code = file_result(open->shared, rescind_transaction_commit(open->handle));
        open->handle = NULL;
        /* If the commit failed, its undo may be pending. */
        open->written_bytes = UINT64_MAX;
    }
    if (changes) release_files(changes);
    return code;
}

int commit_transaction(database *db) {
    int code = db->has_lost_writes ? report_lost_writes(db) : SQLITE_OK;
    struct changes *changes = db->file_changes;
    db->file_changes = NULL;
    if (code == SQLITE_OK && changes && (code = join(db)) == SQLITE_OK) code = make_ready(db);
    if (!db->transaction) drop_abandoned(db);

    transaction *open = db->transaction ? db->transaction : find(db, true);
    if (!open && !(open = find(db, false))) return code;
    database *first = open->members;
    for (database *member = first; member && code == SQLITE_OK; member = member->next_member)
        if (member != db && !member->is_ready)
            code = refuse(SQLITE_IOERR, "%s cannot commit while its connection is changing %s",
                          db->path, member->path);
        else if (member != db && may_hide_rollback(member))
            code = refuse(SQLITE_IOERR,
                          "before SQLite 3.39, several databases cannot commit together with journal_mode=OFF "
                          "and either locking_mode=EXCLUSIVE or nolock=1: a rollback in %s cannot be seen",
                          member->path);
    if (code == SQLITE_OK)
        code = changes || open->handle || first->next_member ? commit_in_store(open, db, changes)
                                                             : commit_under_journal(first);
    db->has_failed = code != SQLITE_OK;
    if (code == SQLITE_OK) end(open, true, false);
    else roll_back(open, true);
    db->has_lost_writes = false;
    /* Any other code would leave the uncommitted pages in SQLite's cache. */
    return code == SQLITE_OK || code == SQLITE_FULL ? code : SQLITE_IOERR;
}

void abort_transaction(database *db) {
    if (db->transaction) roll_back(db->transaction, true);
    db->has_lost_writes = false;
}

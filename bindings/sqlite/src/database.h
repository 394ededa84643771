/* One connection's database file: the state that the VFS's parts share.
 *
 * 1. The file changes only under the exclusive lock, and only while something at `DATABASE-journal`
 *    stops a stock SQLite from believing it: a journal that it can play back, or the sign.
 * 2. A transaction's writes wait in memory until it commits or outgrows it. So the choice between
 *    the journal and the store is made while the file is untouched.
 * 3. Writes that SQLite has not committed are dropped when it unlocks the file, rolls its journal
 *    back, or starts again with an empty cache. Every mode shows one of the three. */
#pragma once

#include <sys/queue.h>
#include <sys/types.h>

#include "roots.h"

#define REAL(file, method, ...) ((file)->real->pMethods->method((file)->real, ##__VA_ARGS__))

typedef enum {
    GUARD_UNKNOWN,
    /* It cannot go up while this connection has a lock. */
    GUARD_DOWN,
    GUARD_UP,
    /* It is up, there is no undo, and the user has asked for the file as it is. */
    GUARD_IGNORED,
} guard_state;

/* Where a transaction's writes go. */
typedef enum {
    TO_NOWHERE,
    TO_BUFFER,
    TO_STORE,
    /* The target of VACUUM INTO was empty, so a journal with no pages can undo any write. */
    TO_FILE,
} route;

typedef struct database {
    sqlite3_file base;
    LIST_ENTRY(database) link;
    const char *path, *journal_path;
    char *directory;
    /* That of `real`. */
    int fd;
    dev_t device;
    ino_t inode;

    /* From the URI. `refusal` says why it cannot be used, if it cannot. */
    int durability;
    char *files_directory;
    const char *refusal;
    bool syncs, has_shared_cache, skips_locks, salvages;
    /* Where SQLite keeps the connection that is using the file, and the one that began to write. */
    sqlite3 **user, *writer;

    int lock;
    off_t pending_byte;
    guard_state guard;
    /* Null until it has a use for the store. */
    shared_file *shared;
    rescind_pages *pages;
    struct drain *drain;
    /* Holds the sign up while the store has its writes, and is otherwise -1. */
    int sign_fd;

    bool is_cache_wrong, is_exclusive, has_persistent_journal;
    /* Such a pragma has come to this file. If it named no database, it has set the others too. */
    bool was_exclusive, was_unjournalled;
    /* SQLite is about to delete a journal that was never on the disk. */
    bool has_closed_journal;
    /* A journal on the disk has to be played back before the file is read. */
    bool has_hot_journal;
    /* SQLite has that journal open, and it protects the writes that play it back. */
    bool is_recovering;
    /* The transaction has been dropped already, so the writes of SQLite's own rollback are needless. */
    bool is_playing_back;

    /* Null until it writes. */
    struct transaction *transaction;
    struct database *next_member;
    route route;
    struct buffer *buffer;
    /* It has written all that it means to commit. */
    bool is_ready;
    /* SQLite has been told that a write failed, and may not have finished rolling back. */
    bool has_failed;
    /* Another database's failure or rollback took its writes, and SQLite has not been told. */
    bool has_lost_writes;
    /* What `rescind_files` will do at the commit, or null. */
    struct changes *file_changes;
    /* Counts the transactions that have ended, whether they read or wrote. */
    uint64_t endings;

    sqlite3_file real[];
} database;

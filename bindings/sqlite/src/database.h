/* One connection's database file. Locks, and reads of a whole file, go to SQLite's own "unix" VFS.
 * Writes go to a paged file, in a transaction of the store. */
#pragma once

#include <sys/queue.h>
#include <sys/types.h>

#include "roots.h"

typedef struct transaction transaction;

typedef enum {
    GUARD_UNKNOWN,
    /* It cannot go up while this connection has a lock. */
    GUARD_DOWN,
    GUARD_UP,
} guard_state;

typedef struct database {
    sqlite3_file base;
    LIST_ENTRY(database) link;
    pid_t process;
    const char *path;
    shared_file *shared;
    /* From the URI. `refusal` says what is wrong with it, if anything. */
    int durability;
    char *files_directory;
    const char *refusal;
    bool has_shared_cache;
    /* Where SQLite keeps the connection that is using the file, and the one that began to write. */
    sqlite3 **user, *writer;

    int lock;
    guard_state guard;
    /* Null until it is needed. */
    rescind_pages *pages;
    bool is_cache_wrong, is_exclusive, has_persistent_journal;
    /* A stock SQLite's hot journal is open, and protects the writes that play it back. */
    bool is_recovering;
    /* The store has rolled back already, so the writes of SQLite's own rollback are needless. */
    bool is_playing_back;

    /* Null until it writes. */
    transaction *transaction;
    struct database *next_member;
    /* It has written all that it means to commit. */
    bool is_ready;
    /* Another database's rollback took its writes too, and SQLite has not been told. */
    bool has_lost_writes;
    /* What `rescind_files` will do at the commit, or null. */
    struct changes *file_changes;

    sqlite3_file real[];
} database;

extern sqlite3_vfs *real_vfs;

int open_database(const char *path, sqlite3_file *file, int flags, int *out_flags);
/* The open database whose journal has this name, at this very address, or null. */
database *database_of_journal(const char *journal_path);
/* Null if it does not use this VFS. */
database *main_database(sqlite3 *connection);
/* Refuses what will never work: bad parameters, and WAL mode. */
int check_database(database *db);
int refuse_wal(const char *path, int path_bytes);
/* Fills with zeros beyond the end. */
int read_committed(database *db, void *into, int size_bytes, sqlite3_int64 offset);
void note_writer(database *db);
void forget_databases(void);

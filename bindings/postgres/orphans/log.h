/* The undo log, in shared memory: a chain for each transaction that has made relation files.
 * It is loaded from its pages on first use, which is never during recovery. */
#ifndef RESCIND_ORPHANS_LOG_H
#define RESCIND_ORPHANS_LOG_H

#include "versions.h"

#include "nodes/pg_list.h"

/* The numbers are stored. */
typedef enum {
    /* The transaction made this file. */
    RECORD_FILE = 256,
    /* It is about to copy relations into this tablespace, under this number or later ones. */
    RECORD_MOVING,
    /* Meanwhile another transaction made this file there. */
    RECORD_NOT_OURS,
    /* The copying has ended, and its files have their own records. */
    RECORD_MOVED,
} RecordKind;

typedef struct {
    RecordKind kind;
    RelFileLocator file;
} Record;

typedef struct {
    FullTransactionId xid;
    /* False if the server no longer knows how the xid ended. */
    bool is_aborted;
    /* Of Record, newest first. */
    List *records;
} Leftover;

void request_log_memory(void);
void start_log_memory(void);

/* Adds to the current transaction's chain. A log that is full drops the record, and says so once. */
void write_record(RecordKind kind, RelFileLocator file);
/* It cannot fail, so it may follow the commit. */
void forget_transaction(FullTransactionId xid);
/* Forgets what has committed, and what has aborted and removed its own files. */
void sweep_log(void);
/* The transactions that were running before recovery and never committed, as a list of Leftover. */
List *find_leftovers(void);

#endif

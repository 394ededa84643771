#include "log.h"

#include "access/xact.h"
#include "storage/procarray.h"
#include "storage/shmem.h"

#include "files.h"
#include "pages.h"
#include "rescind.h"

/* These two are stored. With 8 KB pages, there is room for about 130,000 files. */
#define TRANSACTIONS 512
#define LOG_BYTES ((size_t)8 * 1024 * 1024 / BLCKSZ * BYTES_PER_PAGE)
#define LINE_BYTES 64
#define FRONT_BYTES (64 + 128 * TRANSACTIONS)
#define STEP_RECORDS 256

typedef struct {
    FullTransactionId xid;
    uint64 transaction;
    /* From before recovery, and not seen running since. */
    bool is_inherited;
    /* After RECORD_MOVING, where to. */
    Oid tablespace, database;
} Unfinished;

typedef struct {
    char memory[LOG_BYTES];
    /* What the pages hold. */
    char saved_front[FRONT_BYTES];
    uint64 saved_end;
    LWLock *lock;
    rescind_undo_log *log;
    bool has_records, has_said_full;
    int count;
    Unfinished unfinished[TRANSACTIONS];
} Shared;

typedef enum { RUNNING, COMMITTED, ABORTED, UNKNOWN } Fate;

static Shared *shared;

void request_log_memory(void) {
    RequestAddinShmemSpace(sizeof *shared);
    RequestNamedLWLockTranche("rescind_orphans", 1);
}

/* The postmaster runs this alone, on fresh zeros, at start-up and again after each crash. */
void start_log_memory(void) {
    bool found;

    shared = ShmemInitStruct("rescind_orphans", sizeof *shared, &found);
    shared->lock = &GetNamedLWLockTranche("rescind_orphans")->lock;
}

static void require(rescind_status status) {
    if (status != RESCIND_OK) elog(ERROR, "rescind_orphans: the undo log failed: %s", rescind_strerror(status));
}

static size_t offset_of(uint64 position) {
    return FRONT_BYTES + (position - FRONT_BYTES) % (LOG_BYTES - FRONT_BYTES);
}

static bool is_saved(size_t from, size_t count) {
    return memcmp(shared->memory + from, shared->saved_front + from, count) == 0;
}

/* Replay may end between any two pages. So the records go first, and the log's stamp last. */
static void save(void) {
    uint64 end;

    if (!shared->has_records) return;
    require(rescind_undo_log_end(shared->log, &end));
    while (shared->saved_end < end) {
        size_t from = offset_of(shared->saved_end), count = Min(end - shared->saved_end, LOG_BYTES - from);

        save_bytes(shared->memory, from, from + count);
        shared->saved_end += count;
    }
    for (int page = (FRONT_BYTES - 1) / BYTES_PER_PAGE; page >= 0; page--) {
        size_t from = (size_t)page * BYTES_PER_PAGE, to = Min(from + BYTES_PER_PAGE, FRONT_BYTES);

        if (is_saved(from, to - from)) continue;
        while (is_saved(from, LINE_BYTES)) from += LINE_BYTES;
        while (is_saved(to - LINE_BYTES, LINE_BYTES)) to -= LINE_BYTES;
        save_bytes(shared->memory, from, to);
        memcpy(shared->saved_front + from, shared->memory + from, to - from);
    }
}

static void load(void) {
    rescind_undo_chain *chains = palloc(TRANSACTIONS * sizeof *chains);
    rescind_undo_log *log;
    size_t count = 0;

    load_pages(shared->memory, LOG_BYTES);
    memcpy(shared->saved_front, shared->memory, FRONT_BYTES);
    rescind_status status = rescind_undo_log_attach(shared->memory, LOG_BYTES, &log);
    if (status == RESCIND_OK) status = rescind_undo_find_unfinished(log, NULL, chains, TRANSACTIONS, &count, NULL);
    if (status != RESCIND_OK) {
        if (*(uint64 *)shared->memory != 0)
            ereport(LOG, errmsg("rescind_orphans: starting a new undo log: %s", rescind_strerror(status)),
                    errhint("rescind_orphans() lists any files that the old one would have removed."));
        require(rescind_undo_log_init_recoverable(shared->memory, LOG_BYTES, TRANSACTIONS, &log));
    }
    shared->has_records = *(uint64 *)shared->saved_front != 0;
    for (shared->count = 0; shared->count < (int)count; shared->count++) {
        rescind_undo_chain *chain = &chains[shared->count];

        shared->unfinished[shared->count] = (Unfinished){
            .xid = FullTransactionIdFromU64(chain->walk.xid), .transaction = chain->transaction, .is_inherited = true};
    }
    require(rescind_undo_log_end(log, &shared->saved_end));
    shared->log = log;
    pfree(chains);
}

static void lock_log(void) {
    LWLockAcquire(shared->lock, LW_EXCLUSIVE);
    if (!shared->log) load();
}

static void unlock_log(void) {
    save();
    LWLockRelease(shared->lock);
}

static Fate fate_of(FullTransactionId full) {
    TransactionId xid = XidFromFullTransactionId(full);
    uint64 age = U64FromFullTransactionId(ReadNextFullTransactionId()) - U64FromFullTransactionId(full);
    Fate fate = UNKNOWN;

    LWLockAcquire(XactTruncationLock, LW_SHARED);
    /* A prepared transaction is in progress. One that crashed is neither committed nor marked aborted. */
    if (age > 0 && age < PG_INT32_MAX && !TransactionIdPrecedes(xid, TransamVariables->oldestClogXid))
        fate = TransactionIdIsInProgress(xid) ? RUNNING : TransactionIdDidCommit(xid) ? COMMITTED : ABORTED;
    LWLockRelease(XactTruncationLock);
    return fate;
}

/* It must not raise an error, so it only copies. */
static bool copy_record(void *next, const rescind_undo_record *found) {
    if (found->payload_bytes != sizeof(RelFileLocator)) return false;
    Record *record = (*(Record **)next)++;
    record->kind = found->kind;
    memcpy(&record->file, found->payload, sizeof record->file);
    return true;
}

/* Damage ends the list early, which can only leak files. */
static List *records_of(const Unfinished *unfinished) {
    rescind_undo_progress progress = {0};
    rescind_undo_chain chain;
    rescind_status status = rescind_undo_chain_of(shared->log, unfinished->transaction, 0, &chain);
    List *records = NIL;

    while (status == RESCIND_OK && !progress.done) {
        Record step[STEP_RECORDS], *next = step;
        rescind_undo_host host = {.context = &next, .undo = copy_record};

        status = rescind_undo_rollback(shared->log, &chain.walk, &host, STEP_RECORDS, &progress);
        for (Record *record = step; record < next; record++)
            records = lappend(records, memcpy(palloc(sizeof *record), record, sizeof *record));
    }
    if (status != RESCIND_OK)
        ereport(LOG, errmsg("rescind_orphans: cannot read the record at " UINT64_FORMAT ": %s",
                            progress.stopped_at, rescind_strerror(status)));
    return records;
}

/* Nothing is left to undo, which to the log is a commit. */
static void forget(Unfinished *unfinished) {
    rescind_undo_commit(shared->log, NULL, unfinished->transaction);
    *unfinished = shared->unfinished[--shared->count];
}

/* An abort is logged before its files go, and a checkpoint may come between the two. */
static bool has_bytes_left(const Unfinished *unfinished) {
    List *records = records_of(unfinished);
    bool has_bytes = false;
    ListCell *cell;

    foreach (cell, records) {
        Record *record = lfirst(cell);

        has_bytes = has_bytes || (record->kind == RECORD_FILE && look_at(record->file).size_bytes > 0);
    }
    list_free_deep(records);
    return has_bytes;
}

static void sweep(void) {
    uint64 end;

    for (int at = shared->count - 1; at >= 0; at--) {
        Unfinished *unfinished = &shared->unfinished[at];
        Fate fate = fate_of(unfinished->xid);

        if (fate == RUNNING) unfinished->is_inherited = false;
        else if (fate == COMMITTED || (!unfinished->is_inherited && !has_bytes_left(unfinished))) forget(unfinished);
    }
    save();
    require(rescind_undo_log_end(shared->log, &end));
    require(rescind_undo_log_discard(shared->log, end));
}

static Unfinished *find(FullTransactionId xid) {
    for (int at = shared->count - 1; at >= 0; at--)
        if (FullTransactionIdEquals(shared->unfinished[at].xid, xid)) return &shared->unfinished[at];
    return NULL;
}

static rescind_status append(Unfinished *to, RecordKind kind, RelFileLocator file) {
    uint64 key = file.relNumber;
    rescind_undo_new_record record = {
        .kind = kind, .keys = &key, .key_count = 1, .payload = &file, .payload_bytes = sizeof file};

    return rescind_undo_write(shared->log, NULL, to->transaction, &record);
}

static rescind_status try_write(FullTransactionId xid, RecordKind kind, RelFileLocator file) {
    Unfinished *ours = find(xid);
    uint64 transaction;

    if (!ours) {
        rescind_status status = rescind_undo_begin(shared->log, NULL, U64FromFullTransactionId(xid), &transaction);

        if (status != RESCIND_OK) return status;
        ours = &shared->unfinished[shared->count++];
        *ours = (Unfinished){.xid = xid, .transaction = transaction};
    }
    if (kind != RECORD_FILE) {
        ours->tablespace = kind == RECORD_MOVING ? file.spcOid : InvalidOid;
        ours->database = file.dbOid;
    }
    for (Unfinished *other = shared->unfinished; other < shared->unfinished + shared->count; other++)
        if (kind == RECORD_FILE && other != ours && other->tablespace == file.spcOid && other->database == file.dbOid)
            append(other, RECORD_NOT_OURS, file);
    return append(ours, kind, file);
}

void write_record(RecordKind kind, RelFileLocator file) {
    /* The WAL then carries an xid that is at least ours, so a crash cannot issue ours again. */
    GetCurrentTransactionId();
    FullTransactionId xid = GetTopFullTransactionId();

    lock_log();
    shared->has_records = true;
    rescind_status status = try_write(xid, kind, file);
    if (status == RESCIND_ERR_FULL) {
        /* A sweep reads every aborted chain, so a log that stays full leaves it to the worker. */
        if (!shared->has_said_full) sweep();
        status = try_write(xid, kind, file);
    }
    bool must_say = status != RESCIND_OK && !shared->has_said_full;
    shared->has_said_full = status != RESCIND_OK;
    unlock_log();
    if (must_say)
        ereport(LOG, errmsg("rescind_orphans: new files get no undo record: %s", rescind_strerror(status)),
                errhint("A long or prepared transaction that made files holds the log. After a crash, "
                        "rescind_orphans() lists what was left."));
}

/* The next save carries it. Until then, the xid's status says the same. */
void forget_transaction(FullTransactionId xid) {
    LWLockAcquire(shared->lock, LW_EXCLUSIVE);
    Unfinished *unfinished = find(xid);
    if (unfinished) forget(unfinished);
    LWLockRelease(shared->lock);
}

void sweep_log(void) {
    lock_log();
    sweep();
    unlock_log();
}

List *find_leftovers(void) {
    List *leftovers = NIL;

    lock_log();
    sweep();
    for (Unfinished *each = shared->unfinished; each < shared->unfinished + shared->count; each++) {
        if (!each->is_inherited) continue;
        Leftover *leftover = palloc(sizeof *leftover);
        *leftover = (Leftover){each->xid, fate_of(each->xid) == ABORTED, records_of(each)};
        leftovers = lappend(leftovers, leftover);
    }
    unlock_log();
    return leftovers;
}

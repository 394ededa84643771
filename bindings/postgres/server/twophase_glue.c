/* Keeps a rescind table beside the server's array of prepared transactions. Each entry's host
 * word is its position in that array, and TwoPhaseStateLock guards both.
 *
 * twophase.c includes this file, because the array's types are private to it.
 */
#include "rescind/glue.h"

bool RescindPreparedSetting = true;

static rescind_prepared *prepared_table;

Size RescindPreparedShmemSize(void) {
    size_t size = 0;

    if (RescindPreparedSetting && max_prepared_xacts > 0)
        RescindMust(rescind_prepared_size(max_prepared_xacts, &size), "size the prepared table");
    return size;
}

void RescindPreparedShmemInit(void) {
    Size size = RescindPreparedShmemSize();
    uint64 seed;
    bool exists;
    void *memory;

    if (size == 0) return;
    if (!pg_strong_random(&seed, sizeof seed)) elog(FATAL, "could not seed the prepared table");
    memory = ShmemInitStruct("rescind prepared table", size, &exists);
    RescindMust(exists ? rescind_prepared_attach(memory, size, &prepared_table)
                       : rescind_prepared_init(memory, size, max_prepared_xacts, seed,
                                               &prepared_table),
                "set up the prepared table");
}

/* An open xid is within 2^31 of the next one, on either side of it during start-up. */
static uint64 widen(TransactionId xid) {
    uint64 next = U64FromFullTransactionId(ReadNextFullTransactionId());

    return next + (int32)(xid - (TransactionId)next);
}

static bool skip_to(rescind_status status, const rescind_prepared_entry *entry, int *position) {
    if (status == RESCIND_ERR_NOT_FOUND || status == RESCIND_ERR_GID_TOO_LONG) {
        *position = TwoPhaseState->numPrepXacts;
        return false;
    }
    RescindMust(status, "find a prepared transaction");
    *position = (int)entry->host_word;
    return true;
}

/* These two cut a linear search short: its first round moves to the only candidate, and a second
 * round ends it. They return whether the loop's body should run. */

static bool RescindSkipToXid(TransactionId xid, int *position) {
    rescind_prepared_entry entry;

    if (prepared_table == NULL) return true;
    if (*position > 0) return skip_to(RESCIND_ERR_NOT_FOUND, NULL, position);
    return skip_to(rescind_prepared_find_xid(prepared_table, widen(xid), &entry), &entry, position);
}

static bool RescindSkipToGid(const char *gid, int *position) {
    rescind_prepared_entry entry;

    if (prepared_table == NULL) return true;
    if (*position > 0) return skip_to(RESCIND_ERR_NOT_FOUND, NULL, position);
    return skip_to(rescind_prepared_find_gid(prepared_table, gid, strlen(gid), &entry), &entry,
                   position);
}

/* The server has checked the GID and found room, and will append the transaction to its array. */
static void RescindPreparedReserve(TransactionId xid, const char *gid) {
    if (prepared_table == NULL) return;
    RescindMust(rescind_prepared_add(prepared_table, widen(xid), gid, strlen(gid), 0, 0,
                                     TwoPhaseState->numPrepXacts, RESCIND_PREPARED_RESERVED),
                "reserve a GID");
}

static void RescindPreparedLogged(GlobalTransaction gxact) {
    if (prepared_table == NULL) return;
    RescindMust(rescind_prepared_set_positions(prepared_table, widen(gxact->xid),
                                               gxact->prepare_start_lsn, gxact->prepare_end_lsn),
                "record where a transaction was prepared");
}

/* As RescindPreparedReserve, in recovery. A transaction read from pg_twophase has no positions. */
static void RescindPreparedReplay(TransactionId xid, const char *gid, XLogRecPtr start,
                                  XLogRecPtr end) {
    uint32_t stage =
        XLogRecPtrIsInvalid(start) ? RESCIND_PREPARED_SPILLED : RESCIND_PREPARED_LOGGED;

    if (prepared_table == NULL) return;
    RescindMust(rescind_prepared_replay(prepared_table, widen(xid), gid, strlen(gid), start, end,
                                        TwoPhaseState->numPrepXacts, stage),
                "replay a prepared transaction");
}

static void record_position(int position) {
    uint64 xid = widen(TwoPhaseState->prepXacts[position]->xid);

    RescindMust(rescind_prepared_set_host_word(prepared_table, xid, position),
                "move a prepared transaction");
}

/* The server has just moved its last transaction into `hole`. */
static void RescindPreparedRemove(GlobalTransaction gxact, int hole) {
    if (prepared_table == NULL) return;
    RescindMust(rescind_prepared_remove(prepared_table, widen(gxact->xid), NULL),
                "remove a prepared transaction");
    if (hole < TwoPhaseState->numPrepXacts) record_position(hole);
}

/* The server keeps its own files in pg_twophase, and has just synced those behind `redo`. */
static void RescindPreparedSpilled(XLogRecPtr redo) {
    rescind_prepared_checkpoint checkpoint;
    rescind_prepared_entry entries[16];
    size_t count;

    if (prepared_table == NULL) return;
    LWLockAcquire(TwoPhaseStateLock, LW_EXCLUSIVE);
    RescindMust(rescind_prepared_checkpoint_begin(prepared_table, redo, &checkpoint),
                "begin a checkpoint");
    do {
        RescindMust(rescind_prepared_checkpoint_next(prepared_table, &checkpoint, entries,
                                                     lengthof(entries), &count),
                    "go on with a checkpoint");
    } while (count > 0);
    RescindMust(rescind_prepared_checkpoint_confirm(prepared_table, &checkpoint, NULL),
                "confirm a checkpoint");
    LWLockRelease(TwoPhaseStateLock);
}

/* Recovery then reads the WAL forward. */
static void put_in_log_order(size_t count) {
    uint64_t *xids = palloc(count * sizeof *xids);
    GlobalTransaction *before = palloc(count * sizeof *before);
    rescind_prepared_entry entry;

    memcpy(before, TwoPhaseState->prepXacts, count * sizeof *before);
    RescindMust(rescind_prepared_list(prepared_table, xids, count, &count), "list the table");
    for (size_t position = 0; position < count; position++) {
        RescindMust(rescind_prepared_find_xid(prepared_table, xids[position], &entry),
                    "find a prepared transaction");
        TwoPhaseState->prepXacts[position] = before[entry.host_word];
        record_position(position);
    }
    pfree(before);
    pfree(xids);
}

/* The server makes a WAL reader, and opens a segment, for each transaction that it reads back.
 * While recovery reads them all in log order, one reader serves. */
static struct {
    bool is_on;
    XLogReaderState *kept;
    int records, readers;
} reading;

static void RescindPreparedBeginReading(void) {
    if (prepared_table == NULL || TwoPhaseState->numPrepXacts == 0) return;
    put_in_log_order(TwoPhaseState->numPrepXacts);
    reading.is_on = true;
    reading.records = reading.readers = 0;
}

static void free_kept_reader(void) {
    if (reading.kept != NULL) XLogReaderFree(reading.kept);
    reading.kept = NULL;
}

/* Returns whether it gave a reader. One follows a change of timeline only when going forward. */
static bool RescindTakeReader(XLogRecPtr position, XLogReaderState **reader) {
    if (reading.kept != NULL && position < reading.kept->EndRecPtr) free_kept_reader();
    *reader = reading.kept;
    reading.kept = NULL;
    if (reading.is_on && *reader == NULL) reading.readers++;
    return *reader != NULL;
}

/* Returns whether it kept the reader, which the server must then not free. */
static bool RescindKeepReader(XLogReaderState *reader) {
    if (!reading.is_on) return false;
    reading.kept = reader;
    reading.records++;
    return true;
}

static void RescindPreparedEndReading(void) {
    if (!reading.is_on) return;
    free_kept_reader();
    reading.is_on = false;
    elog(DEBUG1, "rescind read prepared transactions from the log: records %d, readers %d",
         reading.records, reading.readers);
}

static int compare_procs(const void *left, const void *right) {
    return *(const int *)left - *(const int *)right;
}

/* The proc array is sorted, so a PGPROC that is added below others moves them all. Those of the
 * replayed transactions are not in use yet, and can be dealt out again in ascending order. */
static void deal_procs_in_order(size_t count) {
    int *procs = palloc(count * sizeof *procs);

    for (size_t i = 0; i < count; i++) {
        Assert(TwoPhaseState->prepXacts[i]->inredo);
        procs[i] = TwoPhaseState->prepXacts[i]->pgprocno;
    }
    qsort(procs, count, sizeof *procs, compare_procs);
    for (size_t i = 0; i < count; i++) TwoPhaseState->prepXacts[i]->pgprocno = procs[i];
    pfree(procs);
}

static void RescindPreparedPromote(void) {
    rescind_prepared_summary summary;
    char line[RESCIND_PREPARED_LINE_BYTES];

    if (prepared_table == NULL || TwoPhaseState->numPrepXacts == 0) return;
    RescindMust(rescind_prepared_summarize(prepared_table, &summary), "sum up the table");
    Assert(summary.count == (uint64)TwoPhaseState->numPrepXacts);
    RescindMust(rescind_prepared_format_summary(&summary, line, sizeof line), "format a summary");
    elog(LOG, "recovering %s", line);
    RescindPreparedBeginReading();
    deal_procs_in_order(summary.count);
}

/* Returns whether the server should leave out its own line about this transaction. */
static bool RescindPreparedLogDetail(TransactionId xid) {
    rescind_prepared_entry entry;
    char line[RESCIND_PREPARED_LINE_BYTES];

    if (prepared_table == NULL) return false;
    if (message_level_is_interesting(DEBUG1)) {
        RescindMust(rescind_prepared_find_xid(prepared_table, widen(xid), &entry),
                    "find a prepared transaction");
        RescindMust(rescind_prepared_format_entry(&entry, line, sizeof line), "format an entry");
        elog(DEBUG1, "recovering %s", line);
    }
    return true;
}

/* `procs` is sorted, and procs[index] is below `proc`. Returns the last index of which that holds,
 * so that the server's search for the place of `proc` ends in its next round. */
int RescindLastProcBelow(const int *procs, int index, int count, int proc) {
    int above = count;

    if (prepared_table == NULL) return index;
    while (above - index > 1) {
        int middle = index + (above - index) / 2;

        if (procs[middle] < proc) index = middle;
        else above = middle;
    }
    return index;
}

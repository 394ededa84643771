#include "remover.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/heapam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_database.h"
#include "common/relpath.h"
#include "lib/qunique.h"
#include "postmaster/interrupt.h"
#include "storage/fd.h"
#include "storage/latch.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/wait_event.h"

#include "catalogs.h"
#include "log.h"
#include "worker.h"

#define SWEEP_SECONDS 10
#define MOST_RETRY_SECONDS 640
/* Connecting to a database after recovery writes a cache file, and is fatal if the disk is full. */
#define RESERVE "rescind_orphans.reserve"
#define RESERVE_BYTES (2 << 20)

typedef struct {
    Suspect *all;
    int count;
} Suspects;

/* With a context, what is allocated outlasts the transaction. The snapshot tells
 * TransactionIdIsInProgress which xids are recent. */
static void begin(MemoryContext context) {
    StartTransactionCommand();
    GetTransactionSnapshot();
    if (context) MemoryContextSwitchTo(context);
}

static void rest(int seconds) {
    for (; seconds > 0; seconds -= SWEEP_SECONDS) {
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, Min(seconds, SWEEP_SECONDS) * 1000,
                  PG_WAIT_EXTENSION);
        ResetLatch(MyLatch);
        CHECK_FOR_INTERRUPTS();
        if (ConfigReloadPending) ConfigReloadPending = false, ProcessConfigFile(PGC_SIGHUP);
        begin(NULL);
        sweep_log();
        CommitTransactionCommand();
    }
}

static int by_database_and_file(const void *left, const void *right) {
    const RelFileLocator *a = &((const Suspect *)left)->storage.locator, *b = &((const Suspect *)right)->storage.locator;

    if (a->dbOid != b->dbOid) return a->dbOid < b->dbOid ? -1 : 1;
    return memcmp(a, b, sizeof *a);
}

/* The file that SET TABLESPACE was still copying: the first made there since, that has no record. */
static RelFileLocator unfinished_copy(RelFileLocator from, List *newer_records, Oid next_oid) {
    List *recorded = NIL;
    ListCell *cell;
    Oid first = next_oid;

    foreach (cell, newer_records) recorded = lappend_oid(recorded, ((Record *)lfirst(cell))->file.relNumber);
    foreach (cell, list_file_numbers(from.spcOid, from.dbOid))
        if (lfirst_oid(cell) - from.relNumber < first - from.relNumber && !list_member_oid(recorded, lfirst_oid(cell)))
            first = lfirst_oid(cell);
    from.relNumber = first == next_oid ? InvalidOid : first;
    return from;
}

static Suspects look_at_files(List *leftovers) {
    Oid next_oid = TransamVariables->nextOid;
    ListCell *outer, *cell;
    int most = 1;

    foreach (outer, leftovers) most += list_length(((Leftover *)lfirst(outer))->records);
    Suspects suspects = {palloc(most * sizeof(Suspect)), 0};
    foreach (outer, leftovers) {
        Leftover *leftover = lfirst(outer);
        bool is_last_move = true;

        foreach (cell, leftover->records) {
            Record record = *(Record *)lfirst(cell);

            if (record.kind == RECORD_MOVING && is_last_move) {
                List *newer = list_truncate(list_copy(leftover->records), foreach_current_index(cell));

                record = (Record){RECORD_FILE, unfinished_copy(record.file, newer, next_oid)};
                is_last_move = false;
            }
            if (record.kind == RECORD_MOVED) is_last_move = false;
            if (record.kind != RECORD_FILE) continue;
            Suspect suspect = {look_at(record.file), leftover->is_aborted, UNJUDGED};
            if (suspect.storage.file_count > 0) suspects.all[suspects.count++] = suspect;
        }
    }
    /* The server cannot drop one file twice in a transaction. */
    qsort(suspects.all, suspects.count, sizeof(Suspect), by_database_and_file);
    suspects.count = qunique(suspects.all, suspects.count, sizeof(Suspect), by_database_and_file);
    return suspects;
}

/* Fills `usable` with those whose DROP DATABASE has not begun. */
static List *read_databases(List **usable) {
    Relation catalog = table_open(DatabaseRelationId, AccessShareLock);
    Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
    TableScanDesc scan = table_beginscan(catalog, snapshot, 0, NULL);
    List *all = NIL;

    for (HeapTuple row; (row = heap_getnext(scan, ForwardScanDirection));) {
        Form_pg_database database = (Form_pg_database)GETSTRUCT(row);

        all = lappend_oid(all, database->oid);
        if (database->datconnlimit >= -1) *usable = lappend_oid(*usable, database->oid);
    }
    table_endscan(scan);
    UnregisterSnapshot(snapshot);
    table_close(catalog, AccessShareLock);
    return all;
}

/* A CREATE DATABASE that was cut short leaves its directory. */
static List *find_stray_directories(void) {
    List *usable = NIL, *databases = read_databases(&usable), *paths = NIL;
    ListCell *tablespace, *database;

    foreach (tablespace, list_tablespaces())
        foreach (database, list_difference_oid(list_databases(lfirst_oid(tablespace)), databases))
            paths = lappend(paths, makeString(GetDatabasePath(lfirst_oid(database), lfirst_oid(tablespace))));
    return paths;
}

/* Returns whether every suspect now has a verdict. */
static bool judge_all(Suspects suspects, MemoryContext context) {
    bool is_done = true;

    begin(context);
    List *usable = list_make1_oid(InvalidOid);
    read_databases(&usable);
    CommitTransactionCommand();
    for (int first = 0, end; first < suspects.count; first = end) {
        Suspect *batch = &suspects.all[first];
        Oid database = batch->storage.locator.dbOid;

        for (end = first + 1; end < Min(suspects.count, first + MOST_SUSPECTS); end++)
            if (suspects.all[end].storage.locator.dbOid != database) break;
        if (batch->verdict != UNJUDGED) continue;
        if (list_member_oid(usable, database)) judge_and_remove(batch, end - first);
        else
            for (int at = 0; at < end - first; at++)
                batch[at].verdict = look_at(batch[at].storage.locator).file_count ? KEPT_IN_DOUBT : GONE;
        is_done = is_done && batch->verdict != UNJUDGED;
    }
    return is_done;
}

static void report(Suspects suspects) {
    int removed = 0, files = 0, kept = 0;
    int64 bytes = 0;

    for (Suspect *each = suspects.all; each < suspects.all + suspects.count; each++) {
        if (each->verdict == REMOVED) {
            removed++, files += each->storage.file_count, bytes += each->storage.size_bytes;
        } else if (each->verdict == KEPT_IN_DOUBT) {
            kept++;
            ereport(WARNING, errmsg("rescind_orphans: kept \"%s\", which may be an orphan", path_of(each->storage.locator)),
                    errhint("rescind_orphans() lists it if it is one, and is not empty."));
        } else if (each->verdict == KEPT_NAMED && each->is_aborted) {
            kept++;
            ereport(LOG, errmsg("rescind_orphans: kept \"%s\", since the catalogs name it", path_of(each->storage.locator)));
        }
    }
    if (removed + kept > 0)
        ereport(LOG, errmsg("rescind_orphans: removed %d orphaned relations (%d files, " INT64_FORMAT " bytes), and kept %d",
                            removed, files, bytes, kept));
}

static void keep_reserve(void) {
    int file = BasicOpenFile(RESERVE, O_WRONLY | O_CREAT | O_CLOEXEC);

    if (file < 0) return;
    if (posix_fallocate(file, 0, RESERVE_BYTES) != 0) unlink(RESERVE);
    close(file);
}

static void clean_up(MemoryContext context) {
    ListCell *cell;

    begin(context);
    List *leftovers = find_leftovers(), *strays = find_stray_directories();
    Suspects suspects = look_at_files(leftovers);
    CommitTransactionCommand();

    /* With no snapshot yet, so that the wait does not hold back VACUUM. */
    StartTransactionCommand();
    if (suspects.count > 0 || strays) wait_out_transactions(true);
    foreach (cell, find_stray_directories())
        if (list_member(strays, lfirst(cell)))
            ereport(WARNING, errmsg("rescind_orphans: no database owns the directory \"%s\"", strVal(lfirst(cell))),
                    errhint("A CREATE DATABASE that was cut short leaves one. It is never removed automatically."));
    CommitTransactionCommand();

    if (suspects.count > 0) unlink(RESERVE);
    for (int seconds = SWEEP_SECONDS; !judge_all(suspects, context); seconds = Min(2 * seconds, MOST_RETRY_SECONDS))
        rest(seconds);
    foreach (cell, leftovers) forget_transaction(((Leftover *)lfirst(cell))->xid);
    begin(context);
    sweep_log();
    report(suspects);
    keep_reserve();
    CommitTransactionCommand();
}

PGDLLEXPORT void rescind_orphans_worker(Datum unused);

/* It never returns: the postmaster would forget it, and not start it after the next crash. */
void rescind_orphans_worker(Datum unused) {
    pqsignal(SIGTERM, die);
    pqsignal(SIGHUP, SignalHandlerForConfigReload);
    BackgroundWorkerUnblockSignals();
    BackgroundWorkerInitializeConnection(NULL, NULL, 0);
    SetConfigOption("default_transaction_isolation", "read committed", PGC_USERSET, PGC_S_OVERRIDE);

    MemoryContext context = AllocSetContextCreate(TopMemoryContext, "rescind_orphans", ALLOCSET_DEFAULT_SIZES);
    clean_up(context);
    MemoryContextSwitchTo(TopMemoryContext);
    MemoryContextDelete(context);
    for (;;) rest(SWEEP_SECONDS);
}

void register_worker(void) {
    BackgroundWorker worker = describe_worker("rescind_orphans worker", "rescind_orphans_worker");

    worker.bgw_restart_time = SWEEP_SECONDS;
    RegisterBackgroundWorker(&worker);
}

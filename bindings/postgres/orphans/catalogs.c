#include "catalogs.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "access/xlogutils.h"
#include "catalog/pg_class.h"
#include "catalog/pg_tablespace_d.h"
#include "catalog/storage.h"
#include "storage/bufmgr.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "storage/sinvaladt.h"
#include "utils/builtins.h"
#include "utils/relmapper.h"
#include "utils/snapmgr.h"

#include "pages.h"

/* A prepared transaction keeps its virtual xid, and may last for ever. Its rows are written by now. */
static bool is_in_a_backend(VirtualTransactionId transaction) {
    PGPROC *backend = ProcNumberGetProc(transaction.procNumber);

    return backend && local_xid_of(backend) == transaction.localTransactionId;
}

void wait_out_transactions(bool of_all_databases) {
    int count;
    VirtualTransactionId *running =
        GetCurrentVirtualXIDs(InvalidTransactionId, false, of_all_databases, PROC_IS_AUTOVACUUM, &count);

    for (int at = 0; at < count; at++)
        if (is_in_a_backend(running[at])) VirtualXactLock(running[at], true);
    pfree(running);
}

/* The snapshot cannot see the rows of prepared transactions, nor those that ours has deleted. */
static bool may_matter(HeapTuple row, Snapshot snapshot, Buffer buffer) {
    LockBuffer(buffer, BUFFER_LOCK_SHARE);
    TransactionId inserter = HeapTupleHeaderGetRawXmin(row->t_data);
    bool matters = HeapTupleSatisfiesVisibility(row, snapshot, buffer) || XidInMVCCSnapshot(inserter, snapshot) ||
                   TransactionIdIsCurrentTransactionId(inserter) ||
                   TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetUpdateXid(row->t_data));
    LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
    return matters;
}

Named read_catalog(void) {
    size_t capacity = 1024;
    Named named = {palloc(capacity * sizeof(Oid)), 0};

    if (OidIsValid(MyDatabaseId)) {
        Relation classes = table_open(RelationRelationId, AccessShareLock);
        /* It also keeps the rows that it sees from being pruned during the scan. */
        Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
        TableScanDesc scan = table_beginscan(classes, SnapshotAny, 0, NULL);

        for (HeapTuple row; (row = heap_getnext(scan, ForwardScanDirection));) {
            if (!may_matter(row, snapshot, ((HeapScanDesc)scan)->rs_cbuf)) continue;
            if (named.count == capacity) named.numbers = repalloc(named.numbers, (capacity *= 2) * sizeof(Oid));
            named.numbers[named.count++] = ((Form_pg_class)GETSTRUCT(row))->relfilenode;
        }
        table_endscan(scan);
        UnregisterSnapshot(snapshot);
        table_close(classes, AccessShareLock);
    }
    qsort(named.numbers, named.count, sizeof(Oid), oid_cmp);
    RelationMapInvalidateAll();
    return named;
}

/* A number counts in every tablespace, which errs towards keeping. A mapped catalog's new file is
 * live once the map is written, even if its transaction never commits. */
bool is_named(Named named, RelFileLocator file) {
    bool is_shared = file.spcOid == GLOBALTABLESPACE_OID;

    return (is_shared ? file.relNumber == LOG_FILE_NUMBER : file.dbOid != MyDatabaseId) ||
           OidIsValid(RelationMapFilenumberToOid(file.relNumber, is_shared)) ||
           bsearch(&file.relNumber, named.numbers, named.count, sizeof(Oid), oid_cmp);
}

void become_sole_remover(void) {
    LOCKTAG tag;

    /* SQL's advisory locks end in 1 or 2, so none of them is this one. */
    SET_LOCKTAG_ADVISORY(tag, InvalidOid, 0, 0, LOG_FILE_NUMBER);
    LockAcquire(&tag, ExclusiveLock, false, false);
}

void remove_at_commit(RelFileLocator file) {
    Relation relation = CreateFakeRelcacheEntry(file);

    /* Only a transaction with an xid writes a commit record, and that lists the files. */
    GetCurrentTransactionId();
    RelationDropStorage(relation);
    FreeFakeRelcacheEntry(relation);
}

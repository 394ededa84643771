/* The server has no hook for a new file, so there are three ways to learn of one:
 * 1. A new relation is announced, and its file is numbered as its OID.
 * 2. A relation that gets another file is invalidated, and that file is then on the server's list of
 *    what to delete at abort.
 * 3. SET TABLESPACE says nothing until it has copied the file, so its record says where to look. */
#include "log.h"

#include "access/xact.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_class.h"
#include "catalog/storage.h"
#include "commands/tablespace.h"
#include "storage/lock.h"
#include "tcop/utility.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "watch.h"

/* Reading the server's list takes time in proportion to it. After this many hints in a transaction,
 * ever fewer are followed, so that the total stays linear. */
#define HINTS_ALWAYS_FOLLOWED 4096

/* These are the transaction's. */
static HTAB *recorded;
static uint64 hints;
static bool is_moving;
static FullTransactionId chain_xid;

static object_access_hook_type next_access_hook;
static ProcessUtility_hook_type next_utility_hook;

static void write_ours(RecordKind kind, RelFileLocator file) {
    chain_xid = GetTopFullTransactionId();
    write_record(kind, file);
}

static void record_file(RelFileLocator file) {
    HASHCTL shape = {.keysize = sizeof file, .entrysize = sizeof file, .hcxt = TopTransactionContext};

    if (!recorded) recorded = hash_create("rescind_orphans", 16, &shape, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
    if (hash_search(recorded, &file, HASH_FIND, NULL)) return;
    write_ours(RECORD_FILE, file);
    hash_search(recorded, &file, HASH_ENTER, NULL);
}

static void record_listed_files(void) {
    RelFileLocator *files;
    int count = smgrGetPendingDeletes(false, &files);

    for (int at = 0; at < count; at++) record_file(files[at]);
    if (count > 0) pfree(files);
}

static bool may_have_made_files(void) {
    return IsTransactionState() && TransactionIdIsValid(GetTopTransactionIdIfAny()) && !IsInParallelMode() &&
           CritSectionCount == 0;
}

static void take_hint(void) {
    hints++;
    if (is_moving || hints % (1 + hints / HINTS_ALWAYS_FOLLOWED) == 0) record_listed_files();
}

static void on_invalidation(Datum unused, Oid relation) {
    LOCKTAG local, shared;

    SET_LOCKTAG_RELATION(local, MyDatabaseId, relation);
    SET_LOCKTAG_RELATION(shared, InvalidOid, relation);
    if (!may_have_made_files()) return;
    /* A sequence gets another file under the weaker lock. */
    if (is_lock_held(&local, AccessExclusiveLock) || is_lock_held(&shared, AccessExclusiveLock) ||
        is_lock_held(&local, ShareRowExclusiveLock))
        take_hint();
}

static void record_new_relation(Oid oid) {
    Relation relation = RelationIdGetRelation(oid);

    if (!RelationIsValid(relation)) return;
    /* Under another number, it is an index that has taken over an older one's live file. */
    if (RELKIND_HAS_STORAGE(relation->rd_rel->relkind) && !RelationUsesLocalBuffers(relation) &&
        relation->rd_createSubid != InvalidSubTransactionId && relation->rd_locator.relNumber == oid)
        record_file(relation->rd_locator);
    RelationClose(relation);
}

static void on_access(ObjectAccessType access, Oid class, Oid object, int column, void *argument) {
    if (next_access_hook) next_access_hook(access, class, object, column, argument);
    if (class != RelationRelationId || column != 0 || !may_have_made_files()) return;
    if (access == OAT_POST_CREATE) record_new_relation(object);
    if (access == OAT_POST_ALTER) take_hint();
}

static Oid destination_of(Node *statement) {
    ListCell *cell;

    if (IsA(statement, AlterTableMoveAllStmt))
        return get_tablespace_oid(((AlterTableMoveAllStmt *)statement)->new_tablespacename, true);
    foreach (cell, IsA(statement, AlterTableStmt) ? ((AlterTableStmt *)statement)->cmds : NIL) {
        AlterTableCmd *command = lfirst(cell);

        if (command->subtype == AT_SetTableSpace) return get_tablespace_oid(command->name, true);
    }
    return InvalidOid;
}

static void end_moving(void) {
    if (is_moving) write_ours(RECORD_MOVED, (RelFileLocator){0});
    is_moving = false;
}

static void on_utility(PlannedStmt *plan, const char *text, bool is_read_only_tree, ProcessUtilityContext context,
                       ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *receiver,
                       QueryCompletion *completion) {
    Oid tablespace = XactReadOnly || IsInParallelMode() ? InvalidOid : destination_of(plan->utilityStmt);

    if (OidIsValid(tablespace)) {
        write_ours(RECORD_MOVING, (RelFileLocator){tablespace, MyDatabaseId, TransamVariables->nextOid});
        is_moving = true;
    }
    (next_utility_hook ? next_utility_hook : standard_ProcessUtility)(
        plan, text, is_read_only_tree, context, parameters, environment, receiver, completion);
    if (OidIsValid(tablespace)) end_moving();
}

static void on_transaction(XactEvent event, void *unused) {
    if (event == XACT_EVENT_PRE_PREPARE) {
        record_listed_files();
        end_moving();
    }
    if (event == XACT_EVENT_COMMIT && FullTransactionIdIsValid(chain_xid)) forget_transaction(chain_xid);
    if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE) {
        recorded = NULL, hints = 0, is_moving = false;
        chain_xid = InvalidFullTransactionId;
    }
}

void install_watch(void) {
    next_access_hook = object_access_hook;
    object_access_hook = on_access;
    next_utility_hook = ProcessUtility_hook;
    ProcessUtility_hook = on_utility;
    CacheRegisterRelcacheCallback(on_invalidation, 0);
    RegisterXactCallback(on_transaction, NULL);
}

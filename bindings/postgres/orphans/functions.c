/* rescind_orphans() and rescind_remove_orphans(), whose only witness is the catalogs. */
#include "catalogs.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_tablespace_d.h"
#include "funcapi.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

static void add_row(void *result, const char *path, int64 size_bytes, time_t modified) {
    Datum values[] = {CStringGetTextDatum(path), Int64GetDatum(size_bytes),
                      TimestampTzGetDatum(time_t_to_timestamptz(modified))};
    bool nulls[lengthof(values)] = {0};

    tuplestore_putvalues(((ReturnSetInfo *)result)->setResult, ((ReturnSetInfo *)result)->setDesc, values, nulls);
}

/* An empty file is what DROP leaves until the next checkpoint, so none counts. */
static List *find_unnamed(bool *has_shared) {
    Named named = read_catalog();
    List *unnamed = NIL;
    ListCell *tablespace, *number;

    foreach (tablespace, lappend_oid(list_tablespaces(), GLOBALTABLESPACE_OID)) {
        bool is_shared = lfirst_oid(tablespace) == GLOBALTABLESPACE_OID;
        Oid database = is_shared ? InvalidOid : MyDatabaseId;

        foreach (number, list_file_numbers(lfirst_oid(tablespace), database)) {
            RelFileLocator file = {lfirst_oid(tablespace), database, lfirst_oid(number)};

            CHECK_FOR_INTERRUPTS();
            if (is_named(named, file)) continue;
            Storage storage = look_at(file);
            if (storage.size_bytes == 0) continue;
            unnamed = lappend(unnamed, memcpy(palloc(sizeof storage), &storage, sizeof storage));
            *has_shared |= is_shared;
        }
    }
    return unnamed;
}

static Datum list_orphans(FunctionCallInfo fcinfo, const char *name, bool removes) {
    bool has_shared = false;
    ListCell *cell;

    if (!superuser())
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("only a superuser may call %s", name));
    /* A standby cannot wait for the primary's transactions. */
    PreventCommandDuringRecovery(name);
    if (removes) PreventCommandIfReadOnly(name);
    /* The server cannot drop one file twice in a transaction. */
    if (removes && TransactionIdIsValid(GetTopTransactionIdIfAny()))
        ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
                errmsg("%s must be the first change that its transaction makes", name));
    InitMaterializedSRF(fcinfo, 0);

    List *unnamed = find_unnamed(&has_shared);
    if (!unnamed) return (Datum)0;
    wait_out_transactions(has_shared);
    if (removes) become_sole_remover();
    Named named = read_catalog();
    foreach (cell, unnamed) {
        Storage *earlier = lfirst(cell), now = look_at(earlier->locator);

        CHECK_FOR_INTERRUPTS();
        if (is_named(named, now.locator) || !is_same_storage(earlier, &now) || now.size_bytes == 0) continue;
        visit_files(now.locator, add_row, fcinfo->resultinfo);
        if (removes) remove_at_commit(now.locator);
    }
    return (Datum)0;
}

PG_FUNCTION_INFO_V1(rescind_orphans_list);
Datum rescind_orphans_list(PG_FUNCTION_ARGS) {
    return list_orphans(fcinfo, "rescind_orphans()", false);
}

PG_FUNCTION_INFO_V1(rescind_orphans_remove);
Datum rescind_orphans_remove(PG_FUNCTION_ARGS) {
    return list_orphans(fcinfo, "rescind_remove_orphans()", true);
}

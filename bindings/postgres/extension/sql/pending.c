/* The SQL functions that show pending undo, and finish what the server cannot finish alone. */
#include "base/server.h"

#include "funcapi.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/xid8.h"

#include "base/gids.h"
#include "base/messages.h"
#include "base/shared.h"
#include "base/store.h"
#include "wal/rests.h"
#include "transaction/fate.h"
#include "transaction/opening.h"
#include "transaction/resolver.h"
#include "transaction/worker.h"
#include "sql/arguments.h"

static const char *phase_of(const rescind_unfinished *transaction, Fate fate) {
    switch (transaction->phase) {
    case RESCIND_PHASE_OPEN: return "open";
    case RESCIND_PHASE_PREPARED: return fate == FATE_IN_DOUBT ? "in doubt" : "prepared";
    default: return transaction->is_stuck ? "stuck" : "aborted";
    }
}

SQL_FUNCTION(unfinished) {
    ReturnSetInfo *result = (ReturnSetInfo *)fcinfo->resultinfo;
    const rescind_unfinished *transactions;

    open_store(ERROR);
    InitMaterializedSRF(fcinfo, 0);
    size_t count = list_unfinished(&transactions, ERROR);
    for (const rescind_unfinished *each = transactions; each < transactions + count; each++) {
        FullTransactionId xid = published_owner(each->xid);
        Fate fate = fate_of(each, &xid);
        Datum values[] = {Int64GetDatum(each->xid), FullTransactionIdGetDatum(xid),
                          CStringGetTextDatum(phase_of(each, fate)), Int64GetDatum(each->records)};
        bool nulls[] = {false, !FullTransactionIdIsValid(xid), false, false};

        tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
    }
    return (Datum)0;
}

SQL_FUNCTION(drain) {
    open_store(ERROR);
    drain_all();
    PG_RETURN_VOID();
}

SQL_FUNCTION(resolve) {
    FullTransactionId wanted = DatumGetFullTransactionId(required_argument(fcinfo, 0)), xid;
    bool commit = DatumGetBool(required_argument(fcinfo, 1));
    const rescind_unfinished *transactions;

    open_store(ERROR);
    PreventCommandIfReadOnly("rescind.resolve()");
    size_t count = list_unfinished(&transactions, ERROR);
    for (const rescind_unfinished *each = transactions; each < transactions + count; each++) {
        if (fate_of(each, &xid) == FATE_IN_DOUBT && FullTransactionIdEquals(xid, wanted)) {
            begin_unlogged_change();
            decide(each, commit, ERROR);
            end_unlogged_change(true);
            forget_doubt(each);
            PG_RETURN_VOID();
        }
    }
    ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
            errmsg("rescind: transaction " UINT64_FORMAT " is not in doubt",
                   U64FromFullTransactionId(wanted)));
}

SQL_FUNCTION(abandon) {
    char *path = path_argument(fcinfo, 0);

    open_store(ERROR);
    PreventCommandIfReadOnly("rescind.abandon()");
    begin_unlogged_change();
    rescind_status status = RENEWING(rescind_store_abandon(store, path));
    end_unlogged_change(status != RESCIND_ERR_NOT_FOUND && status != RESCIND_ERR_OUTSIDE_ROOT);
    succeeded(status, ERROR);
    PG_RETURN_VOID();
}

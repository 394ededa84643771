/* What a primary's process does before it first uses the root. */
#include "transaction/opening.h"

#include "access/xlog.h"

#include "base/binding.h"
#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"
#include "wal/leader.h"
#include "wal/runs.h"
#include "wal/standing.h"

/* A root that has been replicated keeps its own account of where it stands. */
bool must_be_adopted(int level) {
    if (is_replicating() && !is_first_root()) return false;
    if (!attach_store(level) || !begin_run(level)) return false;
    return is_root_ahead();
}

static bool fits_tables(int level) {
    if (!must_be_adopted(level)) return true;
    REPORT(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
           errmsg("rescind: the root \"%s\" has commits that this server does not", printable(real_root).text),
           errdetail("The server was restored to an earlier moment, so its rows and the files may disagree."),
           errhint("Restore the root to the same moment, or call rescind.adopt_root() to take it as it is."));
    return false;
}

bool open_store(int level) {
    static bool is_open;

    if (is_open) return true;
    if (RecoveryInProgress()) return refuse(level, "files cannot be used during recovery");
    if (is_replicating())
        is_open = may_lead(level) && attach_store(level) && begin_run(level) && fits_tables(level) &&
                  forget_last_commit(level) && lead(level);
    else
        is_open = attach_store(level) && begin_run(level) && fits_tables(level) && stop_leading(level);
    return is_open;
}

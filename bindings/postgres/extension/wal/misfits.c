/* Why a root does not fit its data directory, and what to do about it. */
#include "wal/misfits.h"

#include "access/xlog.h"

#include "base/messages.h"
#include "base/root.h"
#include "wal/standing.h"

#define SEED "Stop the server, and seed its root from the primary during rescind.pause_changes()."
#define ADOPT \
    "Start the server with the root that belongs to it, or accept this one with rescind.adopt_root()."

const char *cause_of(Misfit misfit) {
    switch (misfit) {
    case MISFIT_UNUSABLE: return "the root cannot be read or written";
    case MISFIT_OTHER_SERVER: return "the root belongs to another data directory";
    case MISFIT_OTHER_CLUSTER: return "the root belongs to another cluster";
    case MISFIT_UNSEEDED: return "the root was not seeded, and the primary's is not known to have been empty";
    case MISFIT_UNPAUSED:
        return "the root is a primary's, and was neither copied during a pause nor kept in step with "
               "this data directory";
    case MISFIT_UNSTOPPED: return "the root was copied from a standby that had not been shut down";
    case MISFIT_AHEAD: return "the root has changes from beyond the end of this server's WAL";
    case MISFIT_OTHER_HISTORY: return "the root has changes from another timeline";
    case MISFIT_BEHIND: return "the root is stale: it lacks WAL that this server will not replay again";
    case MISFIT_OTHER_EPOCH: return "the root is stale: the primary has changed files without logging them";
    case MISFIT_TABLES_ONLY: return "the root is stale: replay went on with tables only";
    default: return "the root was refused by a later release";
    }
}

const char *remedy_for(Misfit misfit, bool is_standby) {
    switch (misfit) {
    case MISFIT_UNUSABLE: return "The server's log names the cause. Remove it, and restart.";
    case MISFIT_OTHER_SERVER:
        return "Give this server its own rescind_files.root. If the other is gone for good, remove "
               "\"" BINDING "\" from the root, and restart.";
    case MISFIT_AHEAD:
        return "Recover again, to a later target or with an earlier copy of the root, or accept this "
               "one with rescind.adopt_root().";
    case MISFIT_TABLES_ONLY: return is_standby ? "Reset rescind_files.tables_only. " SEED : ADOPT;
    default: return is_standby ? SEED : ADOPT;
    }
}

bool refuse_misfit(int level, Misfit misfit, bool is_standby) {
    REPORT(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
           errmsg("rescind: %s", cause_of(misfit)), errhint("%s", remedy_for(misfit, is_standby)));
    return false;
}

/* If the mark cannot be written, the root is later found to be behind. */
void mark_misfit(Misfit misfit) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    bool is_news = standing->misfit == FITS;
    if (is_news) {
        RootState root = standing->root;

        root.misfit = standing->misfit = misfit;
        /* A disk that has failed may come back, with a root that is only behind. */
        if (misfit != MISFIT_UNUSABLE && !save_root_state(root, true)) refuse_file(LOG, STATE_FILE);
    }
    LWLockRelease(standing->lock);
    if (is_news) refuse_misfit(WARNING, misfit, RecoveryInProgress());
    wake_follower();
    ConditionVariableBroadcast(&standing->progress);
}

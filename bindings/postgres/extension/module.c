/* Loading: the settings and the hooks. This runs in the postmaster, which never opens the store,
 * because a lock that its children inherited would make the dead look alive. */
#include "base/server.h"

#include "base/settings.h"
#include "base/shared.h"
#include "base/waits.h"
#include "wal/runs.h"
#include "wal/standing.h"
#include "transaction/resolver.h"
#include "transaction/transaction.h"
#include "transaction/worker.h"
#include "standby/admission.h"
#include "standby/follower.h"
#include "standby/redo.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

void _PG_init(void) {
    if (!process_shared_preload_libraries_in_progress)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("rescind_files must be in shared_preload_libraries"));

    define_settings();
    install_standing(admit_root);
    if (is_replicating()) {
        install_redo_hooks();
        register_follower();
    }
    if (*root_setting == '\0') return;

    set_wait_for_owner(wait_for_owner);
    install_shared_memory();
    install_runs();
    install_transaction_callbacks();
    install_utility_hook();
    register_worker();
}

/* Each process opens the store on first use, and keeps it until it exits. */
#include "extension.h"

#include "access/xlog.h"
#include "storage/fd.h"
#include "storage/ipc.h"

/* The store's, an open transaction's, and one for a read. */
#define DESCRIPTORS (8 + 14 + 1)

rescind_store *store;

static bool reserve_descriptors(void) {
    static int reserved;

    while (reserved < DESCRIPTORS && AcquireExternalFD()) reserved++;
    return reserved == DESCRIPTORS;
}

/* Runs after the server has aborted any open transaction. */
static void close_store(int code, Datum unused) {
    if (!is_inside_store) succeeded(rescind_store_close(store), LOG);
}

bool attach_store(int level) {
    if (store) return true;
    if (!locate_root(level)) return false;
    if (!reserve_descriptors()) return refuse(level, "max_files_per_process is too low");

    rescind_store_options options = {sizeof options, durability_setting, RESCIND_OPEN_NO_WORKER};
    rescind_store *opened;
    install_interrupt();
    if (!succeeded(rescind_store_open(root_setting, &options, &opened), level)) return false;
    volatile bool is_ours = false;
    store = opened;
    PG_TRY();
    {
        is_ours = bind_root(level);
    }
    PG_FINALLY();
    {
        if (is_ours) {
            on_proc_exit(close_store, 0);
        } else {
            rescind_store_close(store);
            store = NULL;
        }
    }
    PG_END_TRY();
    return store != NULL;
}

bool open_store(int level) {
    static bool is_open;

    if (is_open) return true;
    if (RecoveryInProgress()) return refuse(level, "files cannot be used during recovery");
    if (is_replicating())
        is_open = may_lead(level) && attach_store(level) && begin_run(level) && lead(level);
    else
        is_open = attach_store(level) && begin_run(level) && stop_leading(level);
    return is_open;
}

bool try_list_unfinished(const rescind_unfinished **transactions, size_t *count, int level) {
    static rescind_unfinished listed[RESCIND_STORE_MAX_TRANSACTIONS];

    *transactions = listed;
    return succeeded(rescind_store_unfinished(store, listed, lengthof(listed), count), level);
}

size_t list_unfinished(const rescind_unfinished **transactions, int level) {
    size_t count;

    return try_list_unfinished(transactions, &count, level) ? count : 0;
}

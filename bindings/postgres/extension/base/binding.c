/* Each process attaches the store on first use, and keeps it until it exits.
 * A root serves one data directory: a copy of the server has other ideas of what committed. The
 * binding is a symbolic link's text, so that it appears whole or not at all. */
#include "base/binding.h"

#include <unistd.h>

#include "access/xlog.h"
#include "storage/fd.h"
#include "storage/ipc.h"

#include "base/gids.h"
#include "base/messages.h"
#include "base/root.h"
#include "base/store.h"
#include "base/waits.h"

/* The store's, an open transaction's, and one for a read. */
#define DESCRIPTORS (9 + 14 + 1)

static char *our_binding(void) {
    return psprintf(UINT64_FORMAT ":%s", GetSystemIdentifier(), real_data_directory);
}

bool is_bound_to_another(void) {
    char theirs[PATH_MAX] = "";

    return readlink(in_root(BINDING), theirs, sizeof theirs - 1) >= 0 && strcmp(theirs, our_binding()) != 0;
}

bool bind_afresh(void) {
    char *path = in_root(BINDING);

    return (unlink(path) == 0 || errno == ENOENT) && symlink(our_binding(), path) == 0 &&
           sync_directory(in_root(".rescind"), LOG);
}

static bool bind_root(int level) {
    char *path = in_root(BINDING), *ours = our_binding(), theirs[PATH_MAX] = "";

    if (readlink(path, theirs, sizeof theirs - 1) < 0) {
        if (errno != ENOENT) return refuse_file(level, path);
        if (!doubt_those_of_no_cluster(level) || !forget_last_commit(level)) return false;
        if (symlink(ours, path) == 0) return sync_directory(in_root(".rescind"), level);
        if (errno != EEXIST || readlink(path, theirs, sizeof theirs - 1) < 0)
            return refuse_file(level, path);
    }
    if (strcmp(ours, theirs) == 0) return true;
    REPORT(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
           errmsg("rescind: the root belongs to another data directory"),
           errdetail("It is bound to %s, and this server is %s.", printable(theirs).text,
                     printable(ours).text),
           errhint("If the other server is gone for good, remove \"%s\".", printable(path).text));
    return false;
}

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

    rescind_store *opened;
    install_interrupt();
    if (!succeeded(open_handle(&opened), level)) return false;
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

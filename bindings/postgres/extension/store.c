/* Each process opens the store on first use, outside recovery, and keeps it until it exits.
 * A store serves one data directory: a copy of the server has other ideas of what committed. */
#include "extension.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xlog.h"
#include "storage/fd.h"
#include "storage/ipc.h"

/* The store's, an open transaction's, and one for a read. */
#define DESCRIPTORS (8 + 14 + 1)
#define BINDING ".rescind/postgres"

rescind_store *store;
char *real_root;

bool sync_directory(const char *path, int level) {
    int directory = OpenTransientFile(path, O_RDONLY | O_DIRECTORY);
    bool is_synced = directory >= 0 && pg_fsync(directory) == 0;
    int cause = errno;

    if (directory >= 0) CloseTransientFile(directory);
    errno = cause;
    return is_synced || refuse_file(level, path);
}

/* The binding is a symbolic link's text, so that it appears whole or not at all. */
static bool bind_to(const char *data_directory, int level) {
    char *path = psprintf("%s/" BINDING, real_root);
    char *ours = psprintf(UINT64_FORMAT ":%s", GetSystemIdentifier(), data_directory);
    char theirs[PATH_MAX] = "";

    if (readlink(path, theirs, sizeof theirs - 1) < 0) {
        if (errno != ENOENT) return refuse_file(level, path);
        if (!doubt_those_of_no_cluster(level)) return false;
        if (symlink(ours, path) == 0)
            return sync_directory(psprintf("%s/.rescind", real_root), level);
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

bool open_store(int level) {
    static char root[PATH_MAX];
    char data_directory[PATH_MAX];

    if (store) return true;
    if (RecoveryInProgress()) return refuse(level, "files cannot be used during recovery");
    if (*root_setting == '\0') return refuse(level, "rescind_files.root is not set");
    if (!(real_root = realpath(root_setting, root))) return refuse_file(level, root_setting);
    if (!realpath(DataDir, data_directory)) return refuse_file(level, DataDir);
    if (strcmp(root, "/") == 0 || path_is_prefix_of_path(root, data_directory) ||
        path_is_prefix_of_path(data_directory, root))
        return refuse(level, "the root may neither hold the data directory nor lie inside it");
    if (!reserve_descriptors()) return refuse(level, "max_files_per_process is too low");

    rescind_store_options options = {sizeof options, durability_setting, RESCIND_OPEN_NO_WORKER};
    rescind_store *opened;
    install_interrupt();
    if (!succeeded(rescind_store_open(root_setting, &options, &opened), level)) return false;
    volatile bool is_ours = false;
    store = opened;
    PG_TRY();
    {
        is_ours = bind_to(data_directory, level) && begin_run(level);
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

bool try_list_unfinished(const rescind_unfinished **transactions, size_t *count, int level) {
    static rescind_unfinished listed[RESCIND_STORE_MAX_TRANSACTIONS];

    *transactions = listed;
    return succeeded(rescind_store_unfinished(store, listed, lengthof(listed), count), level);
}

size_t list_unfinished(const rescind_unfinished **transactions, int level) {
    size_t count;

    return try_list_unfinished(transactions, &count, level) ? count : 0;
}

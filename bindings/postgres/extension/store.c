/* Each process opens the store on first use, outside recovery, and keeps it until it exits.
 * A store serves one data directory: a copy of the server has other ideas of what committed. */
#include "extension.h"

#include <unistd.h>

#include "access/xlog.h"
#include "mb/pg_wchar.h"
#include "storage/fd.h"
#include "storage/ipc.h"

/* The store's, an open transaction's, and one for a read. */
#define DESCRIPTORS (7 + 14 + 1)
#define BINDING ".rescind/postgres"

rescind_store *store;
char *real_root;

static int sqlstate_of(const rescind_error *error) {
    switch (error->status) {
    case RESCIND_ERR_ARGUMENT: return errcode(ERRCODE_INVALID_PARAMETER_VALUE);
    case RESCIND_ERR_LIMIT:
    case RESCIND_ERR_FULL: return errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED);
    case RESCIND_ERR_DAMAGED: return errcode(ERRCODE_DATA_CORRUPTED);
    case RESCIND_ERR_NOT_FOUND: return errcode(ERRCODE_UNDEFINED_OBJECT);
    case RESCIND_ERR_OUTSIDE_ROOT:
    case RESCIND_ERR_IRREVERSIBLE: return errcode(ERRCODE_INSUFFICIENT_PRIVILEGE);
    case RESCIND_ERR_UNRESTORED: return errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE);
    case RESCIND_ERR_IO: return errcode_for_file_access();
    default: return errcode(ERRCODE_SYSTEM_ERROR);
    }
}

static int hint_for(rescind_status status) {
    if (status == RESCIND_ERR_UNRESTORED)
        return errhint("Remove the cause and call rescind.drain(), or call rescind.abandon(path).");
    if (status == RESCIND_ERR_OUTCOME_UNKNOWN || status == RESCIND_ERR_REOPEN_NEEDED)
        return errhint("Restart the server.");
    return 0;
}

bool succeeded(rescind_status status, int level) {
    if (status == RESCIND_OK) return true;
    const rescind_error *error = rescind_last_error();
    size_t length = strlen(error->message);
    char message[2 * MAXPGPATH];
    bool is_cut = length >= sizeof message;

    /* The cause follows the path, so a long message loses its middle. */
    if (is_cut)
        snprintf(message, sizeof message, "%.200s...%s", error->message,
                 error->message + length - 200);
    else
        strcpy(message, error->message);
    /* The message is UTF-8, and a failure to convert it would raise where nothing may. */
    if (is_cut || GetDatabaseEncoding() != PG_UTF8)
        for (char *at = message; *at; at++)
            if (IS_HIGHBIT_SET(*at)) *at = '?';
    errno = error->system_error;
    ereport(level, sqlstate_of(error), errmsg("rescind: %s", message), hint_for(status));
    return false;
}

static bool refuse(int level, const char *reason) {
    ereport(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("rescind: %s", reason));
    return false;
}

static bool refuse_file(int level, const char *path) {
    ereport(level, errcode_for_file_access(), errmsg("rescind: cannot use \"%s\": %m", path));
    return false;
}

/* The binding is a symbolic link's text, so that it appears whole or not at all. */
static bool bind_to(const char *data_directory, int level) {
    char *path = psprintf("%s/" BINDING, real_root);
    char *ours = psprintf(UINT64_FORMAT ":%s", GetSystemIdentifier(), data_directory);
    char theirs[PATH_MAX] = "";

    if (symlink(ours, path) == 0)
        return fsync_fname_ext(psprintf("%s/.rescind", real_root), true, false, level) == 0;
    if (errno != EEXIST || readlink(path, theirs, sizeof theirs - 1) < 0)
        return refuse_file(level, path);
    if (strcmp(ours, theirs) == 0) return true;
    ereport(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
            errmsg("rescind: the root belongs to another data directory"),
            errdetail("It is bound to %s, and this server is %s.", theirs, ours),
            errhint("If the other server is gone for good, remove \"%s\".", path));
    return false;
}

static bool reserve_descriptors(void) {
    static int reserved;

    while (reserved < DESCRIPTORS && AcquireExternalFD()) reserved++;
    return reserved == DESCRIPTORS;
}

/* Runs after the server has aborted any open transaction. */
static void close_store(int code, Datum unused) {
    succeeded(rescind_store_close(store), LOG);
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
    if (!succeeded(rescind_store_open(root_setting, &options, &opened), level)) return false;
    PG_TRY();
    {
        if (bind_to(data_directory, level)) store = opened;
    }
    PG_FINALLY();
    {
        if (store)
            on_proc_exit(close_store, 0);
        else
            rescind_store_close(opened);
    }
    PG_END_TRY();
    return store != NULL;
}

size_t list_unfinished(const rescind_unfinished **transactions, int level) {
    static rescind_unfinished listed[RESCIND_STORE_MAX_TRANSACTIONS];
    size_t count = 0;

    *transactions = listed;
    succeeded(rescind_store_unfinished(store, listed, lengthof(listed), &count), level);
    return count;
}

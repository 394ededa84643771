/* The root. It serves one data directory: a copy of the server has other ideas of what committed.
 * The binding is a symbolic link's text, so that it appears whole or not at all. */
#include "extension.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xlog.h"
#include "storage/fd.h"

char *real_root;
static char data_directory[PATH_MAX];

bool locate_root(int level) {
    static char root[PATH_MAX];

    if (*root_setting == '\0') return refuse(level, "rescind_files.root is not set");
    if (!(real_root = realpath(root_setting, root))) return refuse_file(level, root_setting);
    if (!realpath(DataDir, data_directory)) return refuse_file(level, DataDir);
    if (strcmp(root, "/") == 0 || path_is_prefix_of_path(root, data_directory) ||
        path_is_prefix_of_path(data_directory, root))
        return refuse(level, "the root may neither hold the data directory nor lie inside it");
    return true;
}

char *in_root(const char *path) {
    return psprintf("%s/%s", real_root, path);
}

bool is_no_users_name(const char *name) {
    return !strcmp(name, ".") || !strcmp(name, "..") || !strcmp(name, ".rescind") ||
           !strcmp(name, "lost+found");
}

/* The postmaster comes here too, and may have no transient files. */
bool sync_directory(const char *path, int level) {
    int directory = BasicOpenFile(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_synced = directory >= 0 && pg_fsync(directory) == 0;
    int cause = errno;

    if (directory >= 0) close(directory);
    errno = cause;
    return is_synced || refuse_file(level, path);
}

static char *our_binding(void) {
    return psprintf(UINT64_FORMAT ":%s", GetSystemIdentifier(), data_directory);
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

bool bind_root(int level) {
    char *path = in_root(BINDING), *ours = our_binding(), theirs[PATH_MAX] = "";

    if (readlink(path, theirs, sizeof theirs - 1) < 0) {
        if (errno != ENOENT) return refuse_file(level, path);
        if (!doubt_those_of_no_cluster(level)) return false;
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

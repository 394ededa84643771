/* Where the root is. */
#include "base/root.h"

#include <fcntl.h>
#include <unistd.h>

#include "storage/fd.h"

#include "base/messages.h"
#include "base/settings.h"

char *real_root;
char real_data_directory[PATH_MAX];

bool locate_root(int level) {
    static char root[PATH_MAX];

    if (*root_setting == '\0') return refuse(level, "rescind_files.root is not set");
    if (!(real_root = realpath(root_setting, root))) return refuse_file(level, root_setting);
    if (!realpath(DataDir, real_data_directory)) return refuse_file(level, DataDir);
    if (strcmp(root, "/") == 0 || path_is_prefix_of_path(root, real_data_directory) ||
        path_is_prefix_of_path(real_data_directory, root))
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

bool close_after(int file, bool has_succeeded) {
    int cause = errno;

    if (file >= 0) close(file);
    errno = cause;
    return has_succeeded;
}

/* The postmaster comes here too, and may have no transient files. */
bool sync_directory(const char *path, int level) {
    int directory = BasicOpenFile(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    return close_after(directory, directory >= 0 && pg_fsync(directory) == 0) || refuse_file(level, path);
}

bool forget_last_commit(int level) {
    char *note = in_root(LAST_COMMIT);

    if (unlink(note) != 0) return errno == ENOENT || refuse_file(level, note);
    return sync_directory(in_root(".rescind"), level);
}

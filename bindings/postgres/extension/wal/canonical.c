/* Paths with no links and no dots. A transaction holds the directories above its work, but not the
 * links that led there, so only such a path still means the same file when the transaction commits. */
#include "wal/canonical.h"

#include <fcntl.h>
#include <unistd.h>

#include "lib/stringinfo.h"
#include "storage/fd.h"

#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"

#define MOST_LINKS 40

int root_descriptor(void) {
    static int root = -1;

    if (root >= 0) return root;
    if ((root = BasicOpenFile(real_root, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0)
        refuse_file(ERROR, real_root);
    ReserveExternalFD();
    return root;
}

/* The store follows an absolute link if it leads beneath the root, by either of the root's names. */
static const char *from_root(char *target) {
    char *given = pstrdup(root_setting);

    canonicalize_path(given);
    for (const char *const *root = (const char *[]){real_root, given, NULL}; *root; root++) {
        const char *wanted = *root, *rest = target;

        while (*wanted && *wanted == *rest) {
            /* Slashes and dots between the names mean nothing. */
            while (*rest == '/' && (rest[1] == '/' || (rest[1] == '.' && rest[2] == '/')))
                rest += rest[1] == '/' ? 1 : 2;
            wanted++, rest++;
        }
        if (!*wanted && (!*rest || *rest == '/')) return rest;
    }
    return target;
}

/* What is missing is taken to be a directory. If the store refuses the path, the result is not used. */
char *canonical_path(const char *path, bool follows) {
    char target[PATH_MAX];
    StringInfoData reached;
    int links = 0;

    initStringInfo(&reached);
    while (*(path += strspn(path, "/")) && reached.len < PATH_MAX) {
        int length = strcspn(path, "/"), parent_length = reached.len;
        const char *name = path;

        path += length;
        if (length <= 2 && (int)strspn(name, ".") == length) {
            char *slash = strrchr(reached.data, '/');

            if (length == 2) reached.data[reached.len = slash ? slash - reached.data : 0] = '\0';
            continue;
        }
        if (reached.len > 0) appendStringInfoChar(&reached, '/');
        appendBinaryStringInfo(&reached, name, length);
        if (!follows && !path[strspn(path, "/")]) break;
        ssize_t got = readlinkat(root_descriptor(), reached.data, target, sizeof target - 1);
        if (got < 0) continue;
        if (++links > MOST_LINKS) break;
        target[got] = '\0';
        reached.data[reached.len = *target == '/' ? 0 : parent_length] = '\0';
        path = psprintf("%s%s", *target == '/' ? from_root(target) : target, path);
    }
    return reached.data;
}

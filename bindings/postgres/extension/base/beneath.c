/* Following a path a name at a time, so that it cannot leave the root. The kernel's own way, openat2,
 * is refused under systemd's RestrictSUIDSGID. */
#include "base/beneath.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "storage/fd.h"

#include "base/root.h"

#define MOST_LINKS 40

typedef struct {
    int at;
    /* The path from the root to `at`, with no links in it, and what is still to follow. */
    char *reached, *rest;
    int links;
} Walk;

static bool fail_with(int cause) {
    errno = cause;
    return false;
}

/* The descriptor is the server's, so an error closes it. */
static int open_in(int directory, const char *name) {
    return OpenTransientFile(psprintf("/proc/self/fd/%d/%s", directory, name), O_PATH | O_NOFOLLOW);
}

static bool start_again(Walk *walk, char *rest) {
    if (walk->at >= 0) CloseTransientFile(walk->at);
    walk->reached = "";
    walk->rest = rest;
    return (walk->at = OpenTransientFile(real_root, O_PATH | O_DIRECTORY)) >= 0;
}

/* The kernel's ".." of a directory that has just been moved may be anywhere. */
static bool go_up(Walk *walk) {
    char *slash = strrchr(walk->reached, '/');
    int itself = open_in(walk->at, ".");

    if (itself < 0) return false;
    CloseTransientFile(itself);
    if (!slash) return fail_with(EXDEV);
    return start_again(walk, psprintf("%.*s/%s", (int)(slash - walk->reached), walk->reached, walk->rest));
}

static bool follow_link(Walk *walk, int link) {
    char target[PATH_MAX] = "";
    int cause = readlinkat(link, "", target, sizeof target - 1) < 0 ? errno : 0;

    CloseTransientFile(link);
    if (cause || target[0] == '/') return fail_with(cause ? cause : EXDEV);
    walk->rest = psprintf("%s%s", target, walk->rest);
    return ++walk->links <= MOST_LINKS || fail_with(ELOOP);
}

static bool step(Walk *walk, bool follows) {
    walk->rest += strspn(walk->rest, "/");
    size_t length = strcspn(walk->rest, "/");
    /* After a trailing slash this is the directory itself, which must be one. */
    char *name = length ? pnstrdup(walk->rest, length) : ".";
    struct stat status;

    walk->rest += length;
    if (strcmp(name, "..") == 0) return go_up(walk);
    int next = open_in(walk->at, name);
    if (next < 0) return false;
    if ((follows || *walk->rest) && fstat(next, &status) == 0 && S_ISLNK(status.st_mode))
        return follow_link(walk, next);
    CloseTransientFile(walk->at);
    walk->at = next;
    if (strcmp(name, ".") != 0) walk->reached = psprintf("%s/%s", walk->reached, name);
    return true;
}

int open_beneath_root(const char *path, bool follows) {
    Walk walk = {.at = -1};
    bool is_found = *path ? start_again(&walk, pstrdup(path)) : fail_with(ENOENT);

    while (is_found && *walk.rest) {
        CHECK_FOR_INTERRUPTS();
        is_found = step(&walk, follows);
    }
    if (is_found) return walk.at;
    int cause = errno;
    if (walk.at >= 0) CloseTransientFile(walk.at);
    errno = cause;
    return -1;
}

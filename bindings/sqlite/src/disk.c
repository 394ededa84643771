#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

bool read_at(int fd, void *into, size_t size_bytes, off_t offset) {
    for (size_t done = 0; done < size_bytes;) {
        ssize_t count = pread(fd, (char *)into + done, size_bytes - done, offset + done);
        if (count == 0) return memset((char *)into + done, 0, size_bytes - done), true;
        if (count > 0) done += count;
        else if (errno != EINTR) return false;
    }
    return true;
}

bool write_at(int fd, const void *bytes, size_t size_bytes, off_t offset) {
    for (size_t done = 0; done < size_bytes;) {
        ssize_t count = pwrite(fd, (const char *)bytes + done, size_bytes - done, offset + done);
        if (count == 0) return errno = ENOSPC, false;
        if (count > 0) done += count;
        else if (errno != EINTR) return false;
    }
    return true;
}

/* What one call leaves undone is done piece by piece. */
static bool finish_run(int fd, const struct iovec *pieces, int count, off_t offset, ssize_t done, bool writes) {
    if (done < 0 && errno != EINTR) return false;
    for (const struct iovec *piece = pieces; piece < pieces + count; offset += piece++->iov_len)
        if ((done -= piece->iov_len) < 0 && !(writes ? write_at(fd, piece->iov_base, piece->iov_len, offset)
                                                     : read_at(fd, piece->iov_base, piece->iov_len, offset)))
            return false;
    return true;
}

bool read_run(int fd, const struct iovec *pieces, int count, off_t offset) {
    return finish_run(fd, pieces, count, offset, preadv(fd, pieces, count, offset), false);
}

bool write_run(int fd, const struct iovec *pieces, int count, off_t offset) {
    return finish_run(fd, pieces, count, offset, pwritev(fd, pieces, count, offset), true);
}

/* A directory that may not be read cannot be synced, and some file systems sync none. */
bool sync_directory(const char *path) {
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return errno == EACCES;
    bool is_synced = fdatasync(fd) == 0 || errno == EINVAL;
    int number = errno;
    close(fd);
    errno = number;
    return is_synced;
}

void match_access(int fd, const struct stat *database, bool is_directory) {
    mode_t mode = database->st_mode & 0666;
    fchmod(fd, is_directory ? mode | (mode & 0444) >> 2 : mode);
    /* Only root can give it away, and anyone else may still share the group. */
    if (fchown(fd, database->st_uid, database->st_gid) != 0 && fchown(fd, -1, database->st_gid) != 0) return;
}

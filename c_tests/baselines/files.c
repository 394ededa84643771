#include "files.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "variant.h"

int VARIANT(chmod_each)(const file_name *names, size_t count, unsigned mode) {
    while (count-- > 0)
        if (chmod(names[count], mode) != 0) return -1;
    return 0;
}

int VARIANT(rename_each)(const file_name *from, const file_name *to, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (rename(from[i], to[i]) != 0) return -1;
    return 0;
}

int VARIANT(overwrite_each)(const file_name *names, size_t count, const void *data,
                            size_t size_bytes) {
    for (size_t i = 0; i < count; i++) {
        int fd = open(names[i], O_WRONLY);
        if (pwrite(fd, data, size_bytes, 0) != (ssize_t)size_bytes || close(fd) != 0) return -1;
    }
    return 0;
}

int VARIANT(replace_each)(const char *directory, const file_name *names, size_t count,
                          const void *data, size_t size_bytes) {
    char draft[64];
    int parent = open(directory, O_RDONLY | O_DIRECTORY);
    snprintf(draft, sizeof draft, "%s/draft", directory);
    for (size_t i = 0; i < count; i++) {
        int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL, 0644);
        if (write(fd, data, size_bytes) != (ssize_t)size_bytes || fsync(fd) || close(fd)) return -1;
        if (rename(draft, names[i]) || fsync(parent)) return -1;
    }
    return close(parent);
}

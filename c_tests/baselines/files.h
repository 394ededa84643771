/* File operations done directly, with nothing to roll back from but memory. */
#ifndef RESCIND_BASELINE_FILES_H
#define RESCIND_BASELINE_FILES_H

#include <stddef.h>

typedef char file_name[24];

/* Each returns 0, or -1 at the first call that fails. */
#define FILE_BASELINES(suffix)                                                                     \
    int chmod_each_##suffix(const file_name *names, size_t count, unsigned mode);                  \
    int rename_each_##suffix(const file_name *from, const file_name *to, size_t count);            \
    int overwrite_each_##suffix(const file_name *names, size_t count, const void *data,            \
                                size_t size_bytes);                                                \
    int replace_each_##suffix(const char *directory, const file_name *names, size_t count,         \
                              const void *data, size_t size_bytes);
FILE_BASELINES(o2)
FILE_BASELINES(native)

#endif

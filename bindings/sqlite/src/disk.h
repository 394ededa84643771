/* System calls that several parts need. Each returns false, with errno, if it fails. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/uio.h>

/* Fills with zeros beyond the end. */
bool read_at(int fd, void *into, size_t size_bytes, off_t offset);
bool write_at(int fd, const void *bytes, size_t size_bytes, off_t offset);
/* As those two, for pieces that follow each other in the file. */
bool read_run(int fd, const struct iovec *pieces, int count, off_t offset);
bool write_run(int fd, const struct iovec *pieces, int count, off_t offset);
bool sync_directory(const char *path);
/* Gives what has been made beside a database to whoever may use that, as far as it can. */
void match_access(int fd, const struct stat *database, bool is_directory);

/* A database's first 100 bytes, as they are on the disk. */
#pragma once

#include "database.h"

enum { HEADER_BYTES = 100, PAGE_BYTES_OFFSET = 16, VERSIONS_OFFSET = 18, COUNTER_OFFSET = 24 };

/* Fills with zeros beyond the end. False, with errno, if it fails. */
bool read_header(int fd, unsigned char *header, guard_state *guard);
/* True too if it cannot be read. */
bool is_guarded(int fd);
/* Makes a guarded header that of a database as large as its file. */
void salvage_header(unsigned char *header);

bool is_wal(const unsigned char *header);
int refuse_wal(const char *path, int path_bytes);

/* The undo log's durable copy: a relation file in `global` that no catalog names. Its pages go through
 * the buffer pool and generic WAL, so checkpoints, base backups and standbys carry it with no help. */
#ifndef RESCIND_ORPHANS_PAGES_H
#define RESCIND_ORPHANS_PAGES_H

#include "versions.h"

/* In the range that PostgreSQL leaves to forks, so it is never assigned. Stored. */
#define LOG_FILE_NUMBER 9782
/* How many of the log's bytes each page holds, after its header. Stored. */
#define BYTES_PER_PAGE (BLCKSZ - 64)

/* Each caller holds the log's lock. What was never written, or is unreadable, loads as zeros. */
void load_pages(char *memory, size_t size_bytes);
/* Saves the bytes from `from` up to `to`, first page first. It does not wait for the WAL's flush. */
void save_bytes(const char *memory, size_t from, size_t to);

#endif

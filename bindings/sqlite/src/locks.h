/* SQLite's locks, on the bytes that a stock SQLite uses, with two differences.
 *
 * They belong to the open file description, so the program cannot drop them by closing some other
 * descriptor of the database.
 *
 * Of the 510 bytes that a stock reader must lock, they use only the first. A write lock on any other
 * is a *gate*: stock connections get SQLITE_BUSY, and the VFS's own go on. */
#pragma once

#include "database.h"

/* How long to wait for what SQLite's busy handler does not cover. */
enum { TIMEOUT_MS = 5000 };

int raise_lock(database *db, int lock);
int lower_lock(database *db, int lock);
int check_reserved(database *db, int *is_reserved);
/* Takes the exclusive lock where SQLite has not, as under `nolock=1`. */
int insist_on_lock(database *db);

/* False if a stock connection is reading, or the descriptor may only read. */
bool shut_gate(int fd, off_t pending_byte);
void open_gate(int fd, off_t pending_byte);
bool has_other_gate(int fd, off_t pending_byte);

/* An exclusive flock, which may wait for TIMEOUT_MS. False, with errno, if it fails. */
bool take_flock(int fd, bool waits);
/* Also closes it. */
void drop_flock(int fd);

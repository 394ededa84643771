/* The *sign* is a directory named DATABASE-journal, with a note in it. It stands from before the
 * guard goes up until after it is down. A stock SQLite tries to read it before it reads the header,
 * and so reports an I/O error where it would have said that the file is no database.
 *
 * A writer has an flock on it for as long as the store has its writes. Whoever takes it down has
 * that flock, and sees the guard down. */
#pragma once

#include "database.h"

typedef enum { SIGN_GONE, SIGN_HELD, SIGN_NEEDED } sign_state;

bool has_sign(const char *journal_path);
/* Puts it up, durably, and holds it in `sign_fd`. The caller has the exclusive lock. */
int hold_sign(database *db);
void let_go_of_sign(database *db);
/* For a file that was found guarded without one. */
void put_up_sign(database *db);
bool is_sign_held(const char *journal_path);
/* Unless a writer holds it, or the guard is up in `fd`. */
sign_state take_down_sign(const char *journal_path, const char *directory, int fd, bool syncs);

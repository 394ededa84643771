#include "sign.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "disk.h"
#include "header.h"
#include "locks.h"

static const char note_name[] = "README.rescind";
static const char note[] =
    "The database beside this directory is being changed through rescind, or was when its program\n"
    "died. It is not damaged. Its undo is in .rescind, so do not delete or separate the three.\n"
    "\n"
    "To open it with any SQLite again, run this in the database's directory:\n"
    "\n"
    "    rescind recover .\n"
    "\n"
    "Opening it with vfs=rescind and closing it does the same.\n";

static int open_sign(const char *journal_path) {
    return open(journal_path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

bool has_sign(const char *journal_path) {
    struct stat status;
    return lstat(journal_path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* The note is only a help, so a disk with no room for it stops nothing. */
static void furnish(const database *db, int sign) {
    struct stat status;
    if (fstat(db->fd, &status) != 0) return;
    int fd = openat(sign, note_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    match_access(sign, &status, true);
    if (fd < 0) return;
    match_access(fd, &status, false);
    write_at(fd, note, sizeof note - 1, 0);
    close(fd);
}

/* A file in its place is a journal that SQLite has found to be cold. */
static int make_sign(const database *db) {
    bool is_new = mkdir(db->journal_path, 0755) == 0;
    if (!is_new && errno != EEXIST) return -1;
    int sign = open_sign(db->journal_path);
    if (sign >= 0 && is_new) furnish(db, sign);
    if (sign >= 0) return sign;
    bool is_gone = errno == ENOENT || ((errno == ENOTDIR || errno == ELOOP) && unlink(db->journal_path) == 0);
    return is_gone ? make_sign(db) : -1;
}

/* It may have been taken down between the open and the flock. */
static bool is_standing(int sign, const char *journal_path) {
    struct stat held, named;
    return fstat(sign, &held) == 0 && lstat(journal_path, &named) == 0 && held.st_ino == named.st_ino;
}

int hold_sign(database *db) {
    while ((db->sign_fd = make_sign(db)) >= 0 && take_flock(db->sign_fd, true)) {
        if (!is_standing(db->sign_fd, db->journal_path)) let_go_of_sign(db);
        else if (!db->syncs || sync_directory(db->directory)) return SQLITE_OK;
        else break;
    }
    return system_failure("making", db->journal_path);
}

void let_go_of_sign(database *db) {
    if (db->sign_fd >= 0) drop_flock(db->sign_fd);
    db->sign_fd = -1;
}

void put_up_sign(database *db) {
    int sign = mkdir(db->journal_path, 0755) == 0 ? open_sign(db->journal_path) : -1;
    if (sign < 0) return;
    furnish(db, sign);
    close(sign);
}

bool is_sign_held(const char *journal_path) {
    int sign = open_sign(journal_path);
    if (sign < 0) return false;
    bool is_held = flock(sign, LOCK_SH | LOCK_NB) != 0;
    drop_flock(sign);
    return is_held;
}

sign_state take_down_sign(const char *journal_path, const char *directory, int fd, bool syncs) {
    int sign = open_sign(journal_path);
    if (sign < 0) return is_guarded(fd) ? SIGN_NEEDED : SIGN_GONE;
    sign_state state = !take_flock(sign, false)             ? SIGN_HELD
                       : is_guarded(fd)                     ? SIGN_NEEDED
                       : syncs && fdatasync(fd) != 0        ? SIGN_NEEDED
                                                            : SIGN_GONE;
    if (state == SIGN_GONE && is_standing(sign, journal_path)) {
        unlinkat(sign, note_name, 0);
        if (rmdir(journal_path) == 0 && syncs) sync_directory(directory);
    }
    drop_flock(sign);
    return state;
}

/* Linked into SQLite's own test programs, to give them the VFS with no change to their source. */

#include <sqlite3.h>

int sqlite3_extension_init(sqlite3 *, char **, const sqlite3_api_routines *);

/* The Tcl suite's SQLite calls this each time it starts, and gets the VFS as its default. */
int register_rescind(const char *unused) {
    (void)unused;
    sqlite3 *connection;
    sqlite3_auto_extension((void (*)(void))sqlite3_extension_init);
    int code = sqlite3_open(":memory:", &connection);
    sqlite3_close(connection);
    sqlite3_cancel_auto_extension((void (*)(void))sqlite3_extension_init);
#ifdef SQLITE_TEST
    if (code == SQLITE_OK) code = sqlite3_vfs_register(sqlite3_vfs_find("rescind"), 1);
#endif
    return code;
}

#ifndef SQLITE_TEST
__attribute__((constructor)) static void before_main(void) { register_rescind(0); }
#endif

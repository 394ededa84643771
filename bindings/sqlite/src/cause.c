#include "cause.h"

#include <errno.h>
#include <stdio.h>

const sqlite3_api_routines *sqlite3_api;

static _Thread_local char cause[1536];
static _Thread_local bool is_fresh, is_kept;

int refuse(int code, const char *format, ...) {
    if (is_kept && is_fresh) return code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    is_fresh = true;
    sqlite3_log(code, "rescind: %s", cause);
    return code;
}

/* Only these two kinds of code make SQLite roll back and drop its cache. */
static int code_for(int number) { return number == ENOSPC || number == EDQUOT ? SQLITE_FULL : SQLITE_IOERR; }

int system_failure(const char *action, const char *path) {
    return refuse(code_for(errno), "%s %s: %m", action, path);
}

int store_result(rescind_status status) {
    if (status == RESCIND_OK) return SQLITE_OK;
    return refuse(code_for(status == RESCIND_ERR_IO ? rescind_last_error()->system_error : 0), "%s",
                  rescind_last_error()->message);
}

void keep_cause(bool keeps) { is_kept = keeps; }

bool has_cause(void) { return is_fresh; }

const char *take_cause(void) {
    bool was_fresh = is_fresh;
    is_fresh = false;
    return was_fresh ? cause : NULL;
}

#include "cause.h"

#include <errno.h>
#include <stdio.h>

static _Thread_local char cause[1536];
static _Thread_local bool has_cause;

int refuse(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    has_cause = true;
    sqlite3_log(code, "rescind: %s", cause);
    return code;
}

/* Only these two kinds of code make SQLite roll back and drop its cache. */
int store_result(rescind_status status) {
    if (status == RESCIND_OK) return SQLITE_OK;
    int number = rescind_last_error()->system_error;
    bool is_full = status == RESCIND_ERR_IO && (number == ENOSPC || number == EDQUOT);
    return refuse(is_full ? SQLITE_FULL : SQLITE_IOERR, "%s", rescind_last_error()->message);
}

const char *take_cause(void) {
    bool had_cause = has_cause;
    has_cause = false;
    return had_cause ? cause : NULL;
}

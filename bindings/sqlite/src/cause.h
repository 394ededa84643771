/* A VFS can give SQLite only a number. The words go to its log, and wait for `rescind_error`. */
#pragma once

#include "rescind.h"
#include "sqlite_abi.h"

/* Each returns a code for SQLite. */
__attribute__((format(printf, 2, 3))) int refuse(int code, const char *format, ...);
/* From errno. */
int system_failure(const char *action, const char *path);
int store_result(rescind_status status);

/* While it keeps, a cause that has not been taken is not replaced. */
void keep_cause(bool keeps);
bool has_cause(void);
/* This thread's last cause, once. Null if there is none. */
const char *take_cause(void);

/* A VFS can give SQLite only a number. The words go to its log, and wait for `rescind_error()`. */
#pragma once

#include "rescind.h"
#include "sqlite_abi.h"

/* Each returns a code for SQLite. */
__attribute__((format(printf, 2, 3))) int refuse(int code, const char *format, ...);
int store_result(rescind_status status);

/* This thread's last cause, once. Null if there is none. */
const char *take_cause(void);

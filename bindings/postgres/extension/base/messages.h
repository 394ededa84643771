#pragma once

#include "base/server.h"

/* Here and in every other file, a function that is given a level under ERROR reports and returns. */
typedef struct {
    char text[2 * MAXPGPATH];
} Printable;
/* Any bytes, as text that needs no conversion for the client. Every path in a message takes this. */
Printable printable(const char *bytes);
bool succeeded(rescind_status status, int level);
/* These two return false. The second reports errno. */
bool refuse(int level, const char *reason);
bool refuse_file(int level, const char *path);

/* As ereport, but a warning has no context: that quotes statements, which may not convert. */
#define REPORT(level, ...)                                   \
    do {                                                     \
        ErrorContextCallback *context = error_context_stack; \
        if ((level) < ERROR) error_context_stack = NULL;     \
        ereport(level, __VA_ARGS__);                         \
        error_context_stack = context;                       \
    } while (0)

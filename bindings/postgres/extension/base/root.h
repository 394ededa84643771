#pragma once

#include "base/server.h"

#define BINDING ".rescind/postgres"
/* The last commit that the root has taken. */
#define LAST_COMMIT ".rescind/postgres.commit"

extern char *real_root, real_data_directory[];
bool locate_root(int level);
char *in_root(const char *path);
/* Of a name in the root itself. */
bool is_no_users_name(const char *name);
/* Closes `file` if it is one, keeps errno, and gives `result`. */
bool close_after(int file, bool result);
bool forget_last_commit(int level);
bool sync_directory(const char *path, int level);

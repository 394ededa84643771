/* The virtual table `rescind_files`: a row for each regular file beneath a directory. */
#pragma once

#include "sqlite_abi.h"

int add_files_table(sqlite3 *connection);

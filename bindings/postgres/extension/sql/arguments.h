#pragma once

#include "base/server.h"

#define SQL_FUNCTION(name)                     \
    PG_FUNCTION_INFO_V1(rescind_files_##name); \
    Datum rescind_files_##name(PG_FUNCTION_ARGS)

/* Only an id may be null. */
Datum required_argument(FunctionCallInfo fcinfo, int index);
char *text_argument(FunctionCallInfo fcinfo, int index);
char *path_argument(FunctionCallInfo fcinfo, int index);
int64 size_argument(FunctionCallInfo fcinfo, int index);
uint32 mode_argument(FunctionCallInfo fcinfo, int index);
uint32 id_argument(FunctionCallInfo fcinfo, int index);

/* The SQL functions' arguments. */
#include "sql/arguments.h"

#include "utils/builtins.h"

#define REFUSE(...) ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg(__VA_ARGS__))

Datum required_argument(FunctionCallInfo fcinfo, int index) {
    if (PG_ARGISNULL(index))
        ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                errmsg("rescind: argument %d may not be null", index + 1));
    return PG_GETARG_DATUM(index);
}

char *text_argument(FunctionCallInfo fcinfo, int index) {
    return TextDatumGetCString(required_argument(fcinfo, index));
}

char *path_argument(FunctionCallInfo fcinfo, int index) {
    char *path = text_argument(fcinfo, index);

    if (is_absolute_path(path)) REFUSE("rescind: a path must be relative to the root");
    return path;
}

int64 size_argument(FunctionCallInfo fcinfo, int index) {
    int64 size = DatumGetInt64(required_argument(fcinfo, index));

    if (size < 0) REFUSE("rescind: an offset or a size may not be negative");
    return size;
}

/* Text, because SQL would read the number 644 as decimal. */
uint32 mode_argument(FunctionCallInfo fcinfo, int index) {
    char *mode = text_argument(fcinfo, index);
    size_t digits = strspn(mode, "01234567");

    if (digits < 3 || digits > 4 || mode[digits])
        REFUSE("rescind: a mode is three or four octal digits, such as '640'");
    return strtoul(mode, NULL, 8);
}

uint32 id_argument(FunctionCallInfo fcinfo, int index) {
    if (PG_ARGISNULL(index)) return UINT32_MAX;
    if ((uint64)PG_GETARG_INT64(index) >= UINT32_MAX)
        REFUSE("rescind: a uid or gid is out of range");
    return PG_GETARG_INT64(index);
}

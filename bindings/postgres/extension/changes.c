/* The SQL functions that change files, and their arguments. */
#include "extension.h"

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
static uint32 mode_argument(FunctionCallInfo fcinfo, int index) {
    char *mode = text_argument(fcinfo, index);
    size_t digits = strspn(mode, "01234567");

    if (digits < 3 || digits > 4 || mode[digits])
        REFUSE("rescind: a mode is three or four octal digits, such as '640'");
    return strtoul(mode, NULL, 8);
}

static uint32 id_argument(FunctionCallInfo fcinfo, int index) {
    if (PG_ARGISNULL(index)) return UINT32_MAX;
    if ((uint64)PG_GETARG_INT64(index) >= UINT32_MAX)
        REFUSE("rescind: a uid or gid is out of range");
    return PG_GETARG_INT64(index);
}

/* `data_index` is the argument that holds the data, or NO_DATA. */
static Datum change(FunctionCallInfo fcinfo, int data_index, rescind_file_operation operation) {
    if (data_index >= 0) {
        bytea *data = DatumGetByteaPP(required_argument(fcinfo, data_index));

        operation.data = VARDATA_ANY(data);
        operation.data_bytes = VARSIZE_ANY_EXHDR(data);
    }
    apply_in_transaction(&operation);
    PG_RETURN_VOID();
}

#define NO_DATA (-1)
#define PATH(index) path_argument(fcinfo, index)
#define TEXT(index) text_argument(fcinfo, index)
#define SIZE(index) size_argument(fcinfo, index)
#define MODE(index) mode_argument(fcinfo, index)
#define ID(index) id_argument(fcinfo, index)
#define CHANGE(name, which, data_index, ...)                                                    \
    SQL_FUNCTION(name) {                                                                        \
        return change(fcinfo, data_index, (rescind_file_operation){.kind = which, __VA_ARGS__}); \
    }

CHANGE(create, RESCIND_FILE_CREATE, 1, .path = PATH(0), .mode = MODE(2))
CHANGE(replace, RESCIND_FILE_REPLACE, 1, .path = PATH(0))
CHANGE(write, RESCIND_FILE_WRITE, 2, .path = PATH(0), .offset = SIZE(1))
CHANGE(truncate, RESCIND_FILE_TRUNCATE, NO_DATA, .path = PATH(0), .offset = SIZE(1))
CHANGE(chmod, RESCIND_FILE_CHMOD, NO_DATA, .path = PATH(0), .mode = MODE(1))
CHANGE(chown, RESCIND_FILE_CHOWN, NO_DATA, .path = PATH(0), .uid = ID(1), .gid = ID(2))
CHANGE(rename, RESCIND_FILE_RENAME, NO_DATA, .other = PATH(0), .path = PATH(1))
CHANGE(unlink, RESCIND_FILE_UNLINK, NO_DATA, .path = PATH(0))
CHANGE(mkdir, RESCIND_FILE_MKDIR, NO_DATA, .path = PATH(0), .mode = MODE(1))
CHANGE(rmdir, RESCIND_FILE_RMDIR, NO_DATA, .path = PATH(0))
CHANGE(rmtree, RESCIND_FILE_RMTREE, NO_DATA, .path = PATH(0))
CHANGE(symlink, RESCIND_FILE_SYMLINK, NO_DATA, .other = TEXT(0), .path = PATH(1))
CHANGE(link, RESCIND_FILE_LINK, NO_DATA, .other = PATH(0), .path = PATH(1))
CHANGE(setxattr, RESCIND_FILE_SETXATTR, 2, .path = PATH(0), .other = TEXT(1))
CHANGE(removexattr, RESCIND_FILE_REMOVEXATTR, NO_DATA, .path = PATH(0), .other = TEXT(1))

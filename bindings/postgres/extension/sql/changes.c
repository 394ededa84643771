/* The SQL functions that change files. */
#include "base/server.h"

#include "transaction/transaction.h"
#include "sql/arguments.h"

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

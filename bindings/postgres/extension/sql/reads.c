/* The SQL functions that read files. Each settles its path, follows it without
 * leaving the root, and then works only through the descriptor that it got. */
#include "sql/reads.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "access/xlog.h"
#include "funcapi.h"
#include "mb/pg_wchar.h"
#include "storage/fd.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "base/beneath.h"
#include "base/binding.h"
#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"
#include "base/store.h"
#include "wal/gates.h"
#include "transaction/opening.h"
#include "transaction/resolver.h"
#include "transaction/worker.h"
#include "sql/arguments.h"

#define READ_BYTES (1 << 20)
#define MOST_ATTEMPTS 8

static void fail(const char *path) {
    ereport(ERROR, errcode_for_file_access(),
            errmsg("rescind: cannot read \"%s\": %m", printable(path).text));
}

static void refuse_outside(const char *path) {
    ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
            errmsg("rescind: \"%s\" leads outside the root, or through an absolute link",
                   printable(path).text));
}

char *name_of(int descriptor) {
    return psprintf("/proc/self/fd/%d", descriptor);
}

void settle(const char *path) {
    if (is_replicating() && RecoveryInProgress()) {
        await_replay();
        attach_store(ERROR);
    } else {
        open_store(ERROR);
        /* Until it is resolved, a transaction that the server has aborted has no pending undo. */
        resolve_all(ERROR);
    }
    /* Settling the root drains everything, so do that in steps that can be cancelled. */
    if (strcmp(path, ".") == 0)
        while (drain_step()) continue;
    succeeded(RENEWING(rescind_store_settle(store, path)), ERROR);
}

static bool is_in_store(int descriptor) {
    char place[PATH_MAX + 1] = "";

    if (readlink(name_of(descriptor), place, PATH_MAX) < 0) fail(name_of(descriptor));
    return path_is_prefix_of_path(psprintf("%s/.rescind", real_root), place);
}

/* Gives -1 and errno if there is no such file. */
static int find(const char *path, int flags) {
    int found, attempts = 0;

    settle(path);
    /* A file that another transaction has just removed or replaced is in the store too. */
    while ((found = open_beneath_root(path, !(flags & O_NOFOLLOW))) >= 0 && is_in_store(found)) {
        CloseTransientFile(found);
        if (++attempts == MOST_ATTEMPTS) refuse_outside(path);
    }
    if (found < 0 && errno == EXDEV) refuse_outside(path);
    if (found < 0 && errno != ENOENT && errno != ENOTDIR) fail(path);
    return found;
}

static int find_existing(const char *path) {
    int found = find(path, 0);

    if (found < 0) fail(path);
    return found;
}

static Datum checked_text(const char *bytes) {
    pg_verifymbstr(bytes, strlen(bytes), false);
    return CStringGetTextDatum(bytes);
}

static bytea *read_range(int file, const char *path, int64 offset, int64 size) {
    if (size > (int64)(MaxAllocSize - VARHDRSZ))
        ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                errmsg("rescind: \"%s\" is too large for one value; read it in parts",
                       printable(path).text));
    bytea *data = palloc(VARHDRSZ + size);
    int64 done = 0;

    while (done < size) {
        CHECK_FOR_INTERRUPTS();
        size_t wanted = Min(size - done, READ_BYTES);
        ssize_t got = pread(file, VARDATA(data) + done, wanted, offset + done);
        if (got == 0) break;
        if (got < 0 && errno != EINTR) fail(path);
        done += Max(got, 0);
    }
    SET_VARSIZE(data, VARHDRSZ + done);
    return data;
}

SQL_FUNCTION(read) {
    char *path = path_argument(fcinfo, 0);
    int64 offset = size_argument(fcinfo, 1);
    int64 size = PG_ARGISNULL(2) ? PG_INT64_MAX : size_argument(fcinfo, 2);
    int found = find_existing(path);
    struct stat status;

    if (fstat(found, &status) < 0) fail(path);
    /* Opening a pipe would block. */
    if (!S_ISREG(status.st_mode))
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
                errmsg("rescind: \"%s\" is not a regular file", printable(path).text));
    int file = OpenTransientFile(name_of(found), O_RDONLY);
    if (file < 0) fail(path);
    bytea *data = read_range(file, path, offset, Min(size, Max(status.st_size - offset, 0)));
    CloseTransientFile(file);
    CloseTransientFile(found);
    PG_RETURN_BYTEA_P(data);
}

static const char *type_of(mode_t mode) {
    if (S_ISREG(mode)) return "file";
    if (S_ISDIR(mode)) return "directory";
    return S_ISLNK(mode) ? "symlink" : "other";
}

SQL_FUNCTION(stat) {
    char *path = path_argument(fcinfo, 0), target[PATH_MAX + 1] = "";
    int found = find(path, O_NOFOLLOW);
    struct stat status;
    TupleDesc columns;

    if (found < 0) PG_RETURN_NULL();
    if (fstat(found, &status) < 0) fail(path);
    if (S_ISLNK(status.st_mode) && readlinkat(found, "", target, PATH_MAX) < 0) fail(path);
    CloseTransientFile(found);

    TimestampTz modified = time_t_to_timestamptz(status.st_mtime) + status.st_mtim.tv_nsec / 1000;
    Datum values[] = {
        CStringGetTextDatum(type_of(status.st_mode)),
        Int64GetDatum(status.st_size),
        CStringGetTextDatum(psprintf("%03o", status.st_mode & 07777)),
        Int64GetDatum(status.st_uid),
        Int64GetDatum(status.st_gid),
        Int64GetDatum(status.st_nlink),
        TimestampTzGetDatum(modified),
        checked_text(target),
    };
    bool nulls[] = {[lengthof(values) - 1] = !S_ISLNK(status.st_mode)};
    get_call_result_type(fcinfo, NULL, &columns);
    PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(columns), values, nulls)));
}

SQL_FUNCTION(listdir) {
    ReturnSetInfo *result = (ReturnSetInfo *)fcinfo->resultinfo;
    char *path = path_argument(fcinfo, 0);
    int found = find_existing(path);
    struct stat listed, root;
    DIR *directory = AllocateDir(name_of(found));

    if (!directory || fstat(found, &listed) < 0 || stat(real_root, &root) < 0) fail(path);
    bool is_root = listed.st_dev == root.st_dev && listed.st_ino == root.st_ino;
    InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
    Printable shown = printable(path);
    for (struct dirent *entry; (entry = ReadDir(directory, shown.text));) {
        const char *name = entry->d_name;

        CHECK_FOR_INTERRUPTS();
        if (!strcmp(name, ".") || !strcmp(name, "..") || (is_root && !strcmp(name, ".rescind")))
            continue;
        Datum value = checked_text(name);
        tuplestore_putvalues(result->setResult, result->setDesc, &value, &(bool){false});
        pfree(DatumGetPointer(value));
    }
    FreeDir(directory);
    CloseTransientFile(found);
    return (Datum)0;
}

SQL_FUNCTION(getxattr) {
    char *path = path_argument(fcinfo, 0), *name = text_argument(fcinfo, 1);
    int found = find_existing(path);
    bytea *value = palloc(VARHDRSZ + XATTR_SIZE_MAX);
    ssize_t size = getxattr(name_of(found), name, VARDATA(value), XATTR_SIZE_MAX);

    if (size < 0 && errno != ENODATA) fail(path);
    CloseTransientFile(found);
    if (size < 0) PG_RETURN_NULL();
    SET_VARSIZE(value, VARHDRSZ + size);
    PG_RETURN_BYTEA_P(value);
}

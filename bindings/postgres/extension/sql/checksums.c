/* A checksum of each entry beneath the root, by which two roots can be compared. It covers what
 * replication keeps the same: the type, the permissions, the contents and the attributes. */
#include "base/server.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "common/cryptohash.h"
#include "common/sha2.h"
#include "funcapi.h"
#include "storage/fd.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "base/beneath.h"
#include "base/messages.h"
#include "base/root.h"
#include "sql/arguments.h"
#include "sql/reads.h"

static char buffer[XATTR_SIZE_MAX];

static void add(pg_cryptohash_ctx *hash, const void *bytes, size_t size_bytes) {
    if (pg_cryptohash_update(hash, bytes, size_bytes) < 0) refuse(ERROR, pg_cryptohash_error(hash));
}

/* With its length, so that no two rows of parts give the same bytes. */
static void add_part(pg_cryptohash_ctx *hash, const void *bytes, int64 size_bytes, const char *path) {
    if (size_bytes < 0) refuse_file(ERROR, path);
    add(hash, &size_bytes, sizeof size_bytes);
    add(hash, bytes, size_bytes);
}

static int compare_names(const ListCell *left, const ListCell *right) {
    return strcmp(lfirst(left), lfirst(right));
}

static void add_attributes(pg_cryptohash_ctx *hash, const char *file, const char *path) {
    ssize_t size_bytes = listxattr(file, buffer, sizeof buffer);
    List *names = NIL;
    ListCell *name;

    if (size_bytes < 0 && errno != ENOTSUP) refuse_file(ERROR, path);
    /* A host gives its own security labels. */
    for (const char *at = buffer; at < buffer + size_bytes; at += strlen(at) + 1)
        if (strncmp(at, "security.", 9) != 0) names = lappend(names, pstrdup(at));
    list_sort(names, compare_names);
    foreach (name, names) {
        add_part(hash, lfirst(name), strlen(lfirst(name)), path);
        add_part(hash, buffer, getxattr(file, lfirst(name), buffer, sizeof buffer), path);
    }
    add_part(hash, "", 0, path);
}

static void add_contents(pg_cryptohash_ctx *hash, const char *file, const char *path) {
    int opened = OpenTransientFile(file, O_RDONLY);

    if (opened < 0) refuse_file(ERROR, path);
    for (ssize_t got; (got = read(opened, buffer, sizeof buffer)) != 0;) {
        CHECK_FOR_INTERRUPTS();
        if (got < 0 && errno != EINTR) refuse_file(ERROR, path);
        add(hash, buffer, Max(got, 0));
    }
    CloseTransientFile(opened);
}

static Datum checksum_of(int found, mode_t mode, const char *path) {
    pg_cryptohash_ctx *hash = pg_cryptohash_create(PG_SHA256);
    bytea *checksum = palloc(VARHDRSZ + PG_SHA256_DIGEST_LENGTH);
    uint32 kept_mode = mode & (S_IFMT | 0777);

    if (pg_cryptohash_init(hash) < 0) refuse(ERROR, pg_cryptohash_error(hash));
    add(hash, &kept_mode, sizeof kept_mode);
    if (S_ISLNK(mode)) add_part(hash, buffer, readlinkat(found, "", buffer, sizeof buffer), path);
    if (S_ISREG(mode) || S_ISDIR(mode)) add_attributes(hash, name_of(found), path);
    if (S_ISREG(mode)) add_contents(hash, name_of(found), path);
    if (pg_cryptohash_final(hash, (uint8 *)VARDATA(checksum), PG_SHA256_DIGEST_LENGTH) < 0)
        refuse(ERROR, pg_cryptohash_error(hash));
    pg_cryptohash_free(hash);
    SET_VARSIZE(checksum, VARHDRSZ + PG_SHA256_DIGEST_LENGTH);
    return PointerGetDatum(checksum);
}

/* The root's own path is empty. */
static List *add_entries(List *paths, const char *directory, const char *path) {
    DIR *opened = AllocateDir(directory);
    Printable shown = printable(*path ? path : ".");

    for (struct dirent *entry; (entry = ReadDir(opened, shown.text));) {
        const char *name = entry->d_name;

        if (*path ? strcmp(name, ".") != 0 && strcmp(name, "..") != 0 : !is_no_users_name(name))
            paths = lappend(paths, psprintf("%s%s%s", path, *path ? "/" : "", name));
    }
    FreeDir(opened);
    return paths;
}

SQL_FUNCTION(checksums) {
    ReturnSetInfo *result = (ReturnSetInfo *)fcinfo->resultinfo;
    MemoryContext outer = CurrentMemoryContext;
    MemoryContext each = AllocSetContextCreate(outer, "rescind_files checksum", ALLOCSET_DEFAULT_SIZES);

    settle(".");
    InitMaterializedSRF(fcinfo, 0);
    for (List *paths = add_entries(NIL, real_root, ""); paths != NIL; MemoryContextReset(each)) {
        char *path = llast(paths);
        struct stat status;

        CHECK_FOR_INTERRUPTS();
        paths = list_delete_last(paths);
        MemoryContextSwitchTo(each);
        int found = open_beneath_root(path, false);
        if (found < 0 || fstat(found, &status) != 0) refuse_file(ERROR, path);
        Datum values[] = {CStringGetTextDatum(printable(path).text), checksum_of(found, status.st_mode, path)};
        tuplestore_putvalues(result->setResult, result->setDesc, values, (bool[]){false, false});
        const char *directory = name_of(found);
        MemoryContextSwitchTo(outer);
        if (S_ISDIR(status.st_mode)) paths = add_entries(paths, directory, path);
        CloseTransientFile(found);
        pfree(path);
    }
    return (Datum)0;
}

#include "files.h"

#include <ctype.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "catalog/pg_tablespace_d.h"
#include "common/relpath.h"
#include "storage/fd.h"

char *path_of(RelFileLocator locator) {
    char *directory = GetDatabasePath(locator.dbOid, locator.spcOid);
    char *path = psprintf("%s/%u", directory, locator.relNumber);

    pfree(directory);
    return path;
}

static bool add_file(Storage *storage, const char *path, VisitFile *visit, void *context) {
    struct statx status;

    if (statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS | STATX_BTIME, &status) != 0) {
        if (errno == ENOENT) return false;
        ereport(ERROR, errcode_for_file_access(), errmsg("could not stat file \"%s\": %m", path));
    }
    if (!S_ISREG(status.stx_mode)) return false;
    if (storage->file_count++ == 0) {
        storage->inode = status.stx_ino;
        if (status.stx_mask & STATX_BTIME)
            storage->born_nanoseconds = status.stx_btime.tv_sec * 1000000000 + status.stx_btime.tv_nsec;
    }
    storage->size_bytes += status.stx_size;
    if (visit) visit(context, path, status.stx_size, status.stx_mtime.tv_sec);
    return true;
}

/* It finds what the server would remove: a fork's segments end at the first gap after segment 0. */
Storage visit_files(RelFileLocator locator, VisitFile *visit, void *context) {
    Storage storage = {.locator = locator};
    char *first = path_of(locator), path[MAXPGPATH];

    for (int fork = MAIN_FORKNUM; fork <= MAX_FORKNUM; fork++) {
        int length = snprintf(path, sizeof path, "%s%s%s", first, fork ? "_" : "", fork ? forkNames[fork] : "");
        unsigned segment = 0;

        add_file(&storage, path, visit, context);
        do snprintf(path + length, sizeof path - length, ".%u", ++segment);
        while (add_file(&storage, path, visit, context));
    }
    pfree(first);
    return storage;
}

Storage look_at(RelFileLocator locator) {
    return visit_files(locator, NULL, NULL);
}

bool is_same_storage(const Storage *one, const Storage *other) {
    return one->file_count > 0 && other->file_count > 0 && one->inode == other->inode &&
           one->born_nanoseconds == other->born_nanoseconds;
}

/* The numbers that names in a directory start with. One that is missing has none. */
static List *list_numbers(const char *path) {
    DIR *directory = AllocateDir(path);
    List *numbers = NIL;

    if (!directory && errno == ENOENT) return NIL;
    for (struct dirent *entry; (entry = ReadDir(directory, path));) {
        unsigned long long number = isdigit((unsigned char)entry->d_name[0]) ? strtoull(entry->d_name, NULL, 10) : 0;

        if (number > 0 && number <= OID_MAX) numbers = lappend_oid(numbers, number);
    }
    FreeDir(directory);
    list_sort(numbers, list_oid_cmp);
    list_deduplicate_oid(numbers);
    return numbers;
}

List *list_tablespaces(void) {
    return lcons_oid(DEFAULTTABLESPACE_OID, list_numbers("pg_tblspc"));
}

List *list_databases(Oid tablespace) {
    char *path = GetDatabasePath(1, tablespace);

    get_parent_directory(path);
    return list_numbers(path);
}

List *list_file_numbers(Oid tablespace, Oid database) {
    return list_numbers(GetDatabasePath(database, tablespace));
}

/* What lies in the data directory. Nothing here changes it. */
#ifndef RESCIND_ORPHANS_FILES_H
#define RESCIND_ORPHANS_FILES_H

#include "versions.h"

#include "nodes/pg_list.h"

/* All the forks and segments under one file number. */
typedef struct {
    RelFileLocator locator;
    int file_count;
    int64 size_bytes;
    /* Of the first file. Its number and its inode may both be used again, but not its birth. */
    uint64 inode;
    int64 born_nanoseconds;
} Storage;

typedef void VisitFile(void *context, const char *path, int64 size_bytes, time_t modified);

Storage look_at(RelFileLocator locator);
Storage visit_files(RelFileLocator locator, VisitFile *visit, void *context);
bool is_same_storage(const Storage *one, const Storage *other);
char *path_of(RelFileLocator locator);

/* Lists of OIDs, ascending: the tablespaces but `global`, the databases in one, and their files. */
List *list_tablespaces(void);
List *list_databases(Oid tablespace);
List *list_file_numbers(Oid tablespace, Oid database);

#endif

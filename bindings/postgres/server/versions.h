/* The names that differ between the versions of PostgreSQL. */
#ifndef RESCIND_VERSIONS_H
#define RESCIND_VERSIONS_H

#include "storage/smgr.h"

/* What names a relation's files, and its buffers. */
typedef struct {
    Oid tablespace, database, relation;
} RescindFile;

#if PG_MAJORVERSION_NUM == 15

#define RESCIND_FILE_OF(node) ((RescindFile){(node).spcNode, (node).dbNode, (node).relNode})
#define RescindFileOfRelation(relation) RESCIND_FILE_OF((relation)->rd_node)
#define RescindFileOfStorage(storage) RESCIND_FILE_OF((storage)->smgr_rnode.node)
#define RESCIND_TAG_TABLESPACE rnode.spcNode
#define RESCIND_TAG_DATABASE rnode.dbNode
#define RESCIND_TAG_RELATION rnode.relNode
#define RescindCopySetting(text) strdup(text)
#define RescindFreeSetting(text) free(text)

#elif PG_MAJORVERSION_NUM == 17 || PG_MAJORVERSION_NUM == 18

#define RESCIND_FILE_OF(node) ((RescindFile){(node).spcOid, (node).dbOid, (node).relNumber})
#define RescindFileOfRelation(relation) RESCIND_FILE_OF((relation)->rd_locator)
#define RescindFileOfStorage(storage) RESCIND_FILE_OF((storage)->smgr_rlocator.locator)
#define RESCIND_TAG_TABLESPACE spcOid
#define RESCIND_TAG_DATABASE dbOid
#define RESCIND_TAG_RELATION relNumber
#define RescindCopySetting(text) guc_strdup(LOG, text)
#define RescindFreeSetting(text) guc_free(text)

#else
#error "rescind can be linked with PostgreSQL 15, 17 and 18 only"
#endif

#endif

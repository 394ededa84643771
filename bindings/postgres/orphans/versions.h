/* The names that differ between PostgreSQL 15 and 18, as the newest has them. */
#ifndef RESCIND_ORPHANS_VERSIONS_H
#define RESCIND_ORPHANS_VERSIONS_H

#include "postgres.h"

#include "access/transam.h"
#include "miscadmin.h"
#include "storage/lwlock.h"
#include "storage/smgr.h"

#if PG_VERSION_NUM < 160000
#define RelFileLocator RelFileNode
#define spcOid spcNode
#define dbOid dbNode
#define relNumber relNode
#define rd_locator rd_node
#define RelationMapFilenumberToOid RelationMapFilenodeToOid
#endif

#if PG_VERSION_NUM < 170000
#define TransamVariables ShmemVariableCache
#define INVALID_PROC_NUMBER InvalidBackendId
#define ProcNumberGetProc BackendIdGetProc
#define procNumber backendId
#define local_xid_of(backend) ((backend)->lxid)
#define is_lock_held(tag, mode) LockHeldByMe(tag, mode)
#else
#define local_xid_of(backend) ((backend)->vxid.lxid)
#define is_lock_held(tag, mode) LockHeldByMe(tag, mode, false)
#endif

#endif

/* What every file needs of the server and of rescind. The folders are layers, in this order: base,
 * wal, transaction, standby, sql. A file uses only its own layer and earlier ones, and no two files
 * use each other. docs/architecture.md has the design. */
#pragma once

#include "postgres.h"

#include "access/transam.h"
#include "access/xlogdefs.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "storage/lwlock.h"
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif

#include "rescind.h"

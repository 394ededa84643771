/* The part of SQLite's ABI for extensions that this one uses, so that it builds with no SQLite
 * installed. `make test-sqlite` checks that SQLite's own headers give the same machine code. */
#pragma once

#ifdef WITH_SQLITE_HEADERS
#include <sqlite3ext.h>
SQLITE_EXTENSION_INIT3
#else

#include <stdarg.h>

enum {
    SQLITE_OK = 0, SQLITE_ERROR = 1, SQLITE_BUSY = 5, SQLITE_NOMEM = 7, SQLITE_READONLY = 8, SQLITE_IOERR = 10,
    SQLITE_NOTFOUND = 12, SQLITE_FULL = 13, SQLITE_CANTOPEN = 14, SQLITE_TOOBIG = 18,
    SQLITE_CONSTRAINT = 19, SQLITE_WARNING = 28, SQLITE_ROW = 100, SQLITE_DONE = 101,
    SQLITE_IOERR_SHORT_READ = 522, SQLITE_IOERR_NOMEM = 3082, SQLITE_IOERR_LOCK = 3850,
    SQLITE_IOERR_DELETE_NOENT = 5898,

    SQLITE_OPEN_READONLY = 0x1,
    SQLITE_OPEN_READWRITE = 0x2, SQLITE_OPEN_CREATE = 0x4, SQLITE_OPEN_DELETEONCLOSE = 0x8,
    SQLITE_OPEN_MAIN_DB = 0x100, SQLITE_OPEN_MAIN_JOURNAL = 0x800, SQLITE_OPEN_SUPER_JOURNAL = 0x4000,
    SQLITE_OPEN_NOMUTEX = 0x8000, SQLITE_OPEN_WAL = 0x80000, SQLITE_ACCESS_EXISTS = 0,
    SQLITE_LOCK_NONE = 0, SQLITE_LOCK_SHARED = 1, SQLITE_LOCK_RESERVED = 2, SQLITE_LOCK_PENDING = 3,
    SQLITE_LOCK_EXCLUSIVE = 4, SQLITE_TXN_WRITE = 2, SQLITE_STMTSTATUS_RUN = 6,
    SQLITE_TESTCTRL_PENDING_BYTE = 11, SQLITE_FCNTL_LOCKSTATE = 1,
    SQLITE_IOCAP_SAFE_APPEND = 0x200, SQLITE_IOCAP_SEQUENTIAL = 0x400,
    SQLITE_IOCAP_POWERSAFE_OVERWRITE = 0x1000,
    SQLITE_FCNTL_SIZE_HINT = 5, SQLITE_FCNTL_CHUNK_SIZE = 6, SQLITE_FCNTL_VFSNAME = 12,
    SQLITE_FCNTL_PRAGMA = 14, SQLITE_FCNTL_HAS_MOVED = 20, SQLITE_FCNTL_SYNC = 21,
    SQLITE_FCNTL_COMMIT_PHASETWO = 22, SQLITE_FCNTL_PDB = 30,

    SQLITE_BLOB = 4, SQLITE_NULL = 5, SQLITE_UTF8 = 1, SQLITE_DIRECTONLY = 0x80000,
    SQLITE_REPLACE = 5, SQLITE_LIMIT_LENGTH = 0,
    SQLITE_VTAB_CONSTRAINT_SUPPORT = 1, SQLITE_VTAB_DIRECTONLY = 3,
    SQLITE_INDEX_CONSTRAINT_EQ = 2, SQLITE_INDEX_CONSTRAINT_GT = 4, SQLITE_INDEX_CONSTRAINT_LE = 8,
    SQLITE_INDEX_CONSTRAINT_LT = 16, SQLITE_INDEX_CONSTRAINT_GE = 32,
};

typedef long long sqlite3_int64;
typedef unsigned long long sqlite3_uint64;
typedef struct sqlite3 sqlite3;
typedef struct sqlite3_stmt sqlite3_stmt;
typedef struct sqlite3_value sqlite3_value;
typedef struct sqlite3_context sqlite3_context;
typedef struct sqlite3_io_methods sqlite3_io_methods;
typedef struct sqlite3_vfs sqlite3_vfs;
typedef struct sqlite3_module sqlite3_module;
typedef void (*sqlite3_destructor_type)(void *);
#define SQLITE_STATIC ((sqlite3_destructor_type)0)
#define SQLITE_TRANSIENT ((sqlite3_destructor_type)-1)

typedef struct { const sqlite3_io_methods *pMethods; } sqlite3_file;
typedef struct { const sqlite3_module *pModule; int unused; char *zErrMsg; } sqlite3_vtab;
typedef struct { sqlite3_vtab *pVtab; } sqlite3_vtab_cursor;

struct sqlite3_io_methods {
    int iVersion;
    int (*xClose)(sqlite3_file *);
    int (*xRead)(sqlite3_file *, void *, int, sqlite3_int64);
    int (*xWrite)(sqlite3_file *, const void *, int, sqlite3_int64);
    int (*xTruncate)(sqlite3_file *, sqlite3_int64);
    int (*xSync)(sqlite3_file *, int);
    int (*xFileSize)(sqlite3_file *, sqlite3_int64 *);
    int (*xLock)(sqlite3_file *, int), (*xUnlock)(sqlite3_file *, int);
    int (*xCheckReservedLock)(sqlite3_file *, int *);
    int (*xFileControl)(sqlite3_file *, int, void *);
    int (*xSectorSize)(sqlite3_file *), (*xDeviceCharacteristics)(sqlite3_file *);
    void *unused[6];
};

struct sqlite3_vfs {
    int iVersion, szOsFile, mxPathname;
    sqlite3_vfs *pNext;
    const char *zName;
    void *pAppData;
    int (*xOpen)(sqlite3_vfs *, const char *, sqlite3_file *, int, int *);
    int (*xDelete)(sqlite3_vfs *, const char *, int);
    int (*xAccess)(sqlite3_vfs *, const char *, int, int *);
    void *inherited[13];
};

typedef struct {
    int nConstraint;
    struct { int iColumn; unsigned char op, usable; int unused; } *aConstraint;
    int nOrderBy;
    void *aOrderBy;
    struct { int argvIndex; unsigned char omit; } *aConstraintUsage;
    int idxNum;
    char *idxStr;
    int needToFreeIdxStr, orderByConsumed;
    double estimatedCost;
    sqlite3_int64 estimatedRows;
} sqlite3_index_info;

struct sqlite3_module {
    int iVersion;
    void *xCreate;
    int (*xConnect)(sqlite3 *, void *, int, const char *const *, sqlite3_vtab **, char **);
    int (*xBestIndex)(sqlite3_vtab *, sqlite3_index_info *);
    int (*xDisconnect)(sqlite3_vtab *), (*xDestroy)(sqlite3_vtab *);
    int (*xOpen)(sqlite3_vtab *, sqlite3_vtab_cursor **);
    int (*xClose)(sqlite3_vtab_cursor *);
    int (*xFilter)(sqlite3_vtab_cursor *, int, const char *, int, sqlite3_value **);
    int (*xNext)(sqlite3_vtab_cursor *), (*xEof)(sqlite3_vtab_cursor *);
    int (*xColumn)(sqlite3_vtab_cursor *, sqlite3_context *, int);
    void *xRowid;
    int (*xUpdate)(sqlite3_vtab *, int, sqlite3_value **, sqlite3_int64 *);
    int (*xBegin)(sqlite3_vtab *), (*xSync)(sqlite3_vtab *);
    int (*xCommit)(sqlite3_vtab *), (*xRollback)(sqlite3_vtab *);
    void *xFindFunction, *xRename;
    int (*xSavepoint)(sqlite3_vtab *, int), (*xRelease)(sqlite3_vtab *, int);
    int (*xRollbackTo)(sqlite3_vtab *, int);
    void *unused;
};

/* SQLite hands an extension its functions as a table, which only ever grows at the end. */
typedef struct { void (*slot[300])(void); } sqlite3_api_routines;
extern const sqlite3_api_routines *sqlite3_api;
#define SLOT(number, result, ...) ((result(*)(__VA_ARGS__))sqlite3_api->slot[number])

#define sqlite3_auto_extension SLOT(192, int, void (*)(void))
#define sqlite3_bind_blob64 \
    SLOT(193, int, sqlite3_stmt *, int, const void *, sqlite3_uint64, sqlite3_destructor_type)
#define sqlite3_close SLOT(16, int, sqlite3 *)
#define sqlite3_column_blob SLOT(19, const void *, sqlite3_stmt *, int)
#define sqlite3_column_bytes SLOT(20, int, sqlite3_stmt *, int)
#define sqlite3_column_int64 SLOT(29, sqlite3_int64, sqlite3_stmt *, int)
#define sqlite3_column_text SLOT(36, const unsigned char *, sqlite3_stmt *, int)
#define sqlite3_column_type SLOT(38, int, sqlite3_stmt *, int)
#define sqlite3_column_value SLOT(39, sqlite3_value *, sqlite3_stmt *, int)
#define sqlite3_create_function \
    SLOT(45, int, sqlite3 *, const char *, int, int, void *, \
         void (*)(sqlite3_context *, int, sqlite3_value **), void *, void *)
#define sqlite3_create_module_v2 \
    SLOT(119, int, sqlite3 *, const char *, const sqlite3_module *, void *, sqlite3_destructor_type)
#define sqlite3_db_filename SLOT(180, const char *, sqlite3 *, const char *)
#define sqlite3_db_name SLOT(264, const char *, sqlite3 *, int)
#define sqlite3_declare_vtab SLOT(50, int, sqlite3 *, const char *)
#define sqlite3_errmsg SLOT(53, const char *, sqlite3 *)
#define sqlite3_exec SLOT(55, int, sqlite3 *, const char *, void *, void *, char **)
#define sqlite3_file_control SLOT(127, int, sqlite3 *, const char *, int, void *)
#define sqlite3_filename_journal SLOT(247, const char *, const char *)
#define sqlite3_finalize SLOT(57, int, sqlite3_stmt *)
#define sqlite3_get_autocommit SLOT(60, int, sqlite3 *)
#define sqlite3_libversion_number SLOT(67, int, void)
#define sqlite3_limit SLOT(151, int, sqlite3 *, int, int)
#define sqlite3_log SLOT(167, void, int, const char *, ...)
#define sqlite3_mprintf SLOT(69, char *, const char *, ...)
#define sqlite3_next_stmt SLOT(152, sqlite3_stmt *, sqlite3 *, sqlite3_stmt *)
#define sqlite3_open_v2 SLOT(135, int, const char *, sqlite3 **, int, const char *)
#define sqlite3_prepare_v2 SLOT(116, int, sqlite3 *, const char *, int, sqlite3_stmt **, const char **)
#define sqlite3_reset SLOT(77, int, sqlite3_stmt *)
#define sqlite3_result_blob64 \
    SLOT(201, void, sqlite3_context *, const void *, sqlite3_uint64, sqlite3_destructor_type)
#define sqlite3_result_int64 SLOT(83, void, sqlite3_context *, sqlite3_int64)
#define sqlite3_result_text SLOT(85, void, sqlite3_context *, const char *, int, sqlite3_destructor_type)
#define sqlite3_result_value SLOT(89, void, sqlite3_context *, sqlite3_value *)
#define sqlite3_sql SLOT(153, const char *, sqlite3_stmt *)
#define sqlite3_step SLOT(94, int, sqlite3_stmt *)
#define sqlite3_stmt_busy SLOT(184, int, sqlite3_stmt *)
#define sqlite3_stmt_status SLOT(170, int, sqlite3_stmt *, int, int)
#define sqlite3_test_control SLOT(147, int, int, ...)
#define sqlite3_txn_state SLOT(252, int, sqlite3 *, const char *)
#define sqlite3_uri_boolean SLOT(187, int, const char *, const char *, int)
#define sqlite3_uri_parameter SLOT(189, const char *, const char *, const char *)
#define sqlite3_value_blob SLOT(102, const void *, sqlite3_value *)
#define sqlite3_value_bytes SLOT(103, int, sqlite3_value *)
#define sqlite3_value_text SLOT(109, const unsigned char *, sqlite3_value *)
#define sqlite3_value_type SLOT(113, int, sqlite3_value *)
#define sqlite3_vfs_find SLOT(141, sqlite3_vfs *, const char *)
#define sqlite3_vfs_register SLOT(142, int, sqlite3_vfs *, int)
#define sqlite3_vtab_collation SLOT(224, const char *, sqlite3_index_info *, int)
#define sqlite3_vtab_config SLOT(177, int, sqlite3 *, int, ...)
#define sqlite3_vtab_on_conflict SLOT(178, int, sqlite3 *)

#endif

/* Older headers lack it, and an older SQLite ignores it. */
#ifndef SQLITE_IOCAP_SUBPAGE_READ
#define SQLITE_IOCAP_SUBPAGE_READ 0x8000
#endif

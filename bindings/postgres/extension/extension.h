/* What the extension's files ask of one another. */
#ifndef RESCIND_FILES_EXTENSION_H
#define RESCIND_FILES_EXTENSION_H

#include "postgres.h"

#include "access/transam.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "storage/lwlock.h"
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif

#include "rescind.h"

#define SQL_FUNCTION(name)                     \
    PG_FUNCTION_INFO_V1(rescind_files_##name); \
    Datum rescind_files_##name(PG_FUNCTION_ARGS)

/* module.c: the settings. */
extern char *root_setting;
extern int durability_setting;
extern int inline_undo_records_setting;

/* store.c: this process's handle. Given a level below ERROR, a function reports and returns. */
extern rescind_store *store;
extern char *real_root;
bool open_store(int level);
bool succeeded(rescind_status status, int level);
/* The array is valid until the next call. */
size_t list_unfinished(const rescind_unfinished **transactions, int level);

/* shared.c: which server transaction runs each open store transaction, and the worker's latch. */
void install_shared_memory(void);
void publish_owner(uint64 store_xid, FullTransactionId xid);
FullTransactionId published_owner(uint64 store_xid);
LWLock *rollback_lock(void);
void publish_worker(void);
void wake_worker(void);

/* transaction.c: the store's transaction follows the server's. */
void install_transaction_callbacks(void);
void apply_in_transaction(const rescind_file_operation *operation);

/* resolver.c: prepared store transactions take the server's decision. */
typedef enum { FATE_FOREIGN, FATE_RUNNING, FATE_COMMITTED, FATE_ABORTED, FATE_IN_DOUBT } Fate;
void install_utility_hook(void);
void name_prepared(rescind_unfinished *transaction, FullTransactionId xid);
Fate fate_of(const rescind_unfinished *transaction, FullTransactionId *xid);
void decide(const rescind_unfinished *transaction, bool commit, int level);
void resolve_all(int level);
void wait_for_owner(uint64 store_xid);

/* worker.c: the drain. */
void register_worker(void);
bool drain_step(void);

/* changes.c: arguments, none of which may be null. */
Datum required_argument(FunctionCallInfo fcinfo, int index);
char *text_argument(FunctionCallInfo fcinfo, int index);
char *path_argument(FunctionCallInfo fcinfo, int index);
int64 size_argument(FunctionCallInfo fcinfo, int index);

#endif

/* What the extension's files ask of one another. */
#ifndef RESCIND_FILES_EXTENSION_H
#define RESCIND_FILES_EXTENSION_H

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

#define SQL_FUNCTION(name)                     \
    PG_FUNCTION_INFO_V1(rescind_files_##name); \
    Datum rescind_files_##name(PG_FUNCTION_ARGS)

/* module.c: the settings. */
extern char *root_setting;
extern int durability_setting;
extern int inline_undo_records_setting;
extern bool tables_only_setting;
bool is_replicating(void);

/* messages.c: here and below, a function that is given a level under ERROR reports and returns. */
typedef struct {
    char text[2 * MAXPGPATH];
} Printable;
/* Any bytes, as text that needs no conversion for the client. Every path in a message takes this. */
Printable printable(const char *bytes);
bool succeeded(rescind_status status, int level);
/* These two return false. The second reports errno. */
bool refuse(int level, const char *reason);
bool refuse_file(int level, const char *path);

/* As ereport, but a warning has no context: that quotes statements, which may not convert. */
#define REPORT(level, ...)                                   \
    do {                                                     \
        ErrorContextCallback *context = error_context_stack; \
        if ((level) < ERROR) error_context_stack = NULL;     \
        ereport(level, __VA_ARGS__);                         \
        error_context_stack = context;                       \
    } while (0)

/* root.c: where the root is, and which data directory it serves. */
#define BINDING ".rescind/postgres"
extern char *real_root;
bool locate_root(int level);
char *in_root(const char *path);
/* Of a name in the root itself. */
bool is_no_users_name(const char *name);
bool sync_directory(const char *path, int level);
bool bind_root(int level);
bool is_bound_to_another(void);
/* Gives false and errno. */
bool bind_afresh(void);

/* store.c: this process's handle. */
extern rescind_store *store;
/* For a primary's work. Without it, `attach_store` gives only the handle. */
bool open_store(int level);
bool attach_store(int level);
/* The array is valid until the next call. */
bool try_list_unfinished(const rescind_unfinished **transactions, size_t *count, int level);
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
bool has_changed_files(void);

/* runs.c: which WAL, of which runs of the server, this data directory descends from. */
void install_runs(void);
bool begin_run(int level);
uint64 current_run(void);
void extend_run(XLogRecPtr flushed, bool must_sync);
bool descends_from(uint64 run, XLogRecPtr position);
bool may_predate_run(FullTransactionId xid);

/* fate.c: what the server has decided about a prepared store transaction. */
typedef enum { FATE_FOREIGN, FATE_RUNNING, FATE_COMMITTED, FATE_ABORTED, FATE_IN_DOUBT } Fate;
void name_prepared(rescind_unfinished *transaction, FullTransactionId xid, XLogRecPtr position);
void name_replayed(rescind_unfinished *transaction, FullTransactionId xid, TimeLineID timeline,
                   XLogRecPtr position);
/* Invalid unless this extension prepared the transaction. */
TransactionId named_xid(const rescind_unfinished *transaction);
/* During replay, for one that the server does not hold as prepared, of a run that ended at `fork`. */
Fate inherited_fate(const rescind_unfinished *transaction, XLogRecPtr fork);
Fate fate_of(const rescind_unfinished *transaction, FullTransactionId *xid);
bool doubt_those_of_no_cluster(int level);
void forget_doubt(const rescind_unfinished *transaction);

/* resolver.c: prepared store transactions take the server's decision. */
void install_utility_hook(void);
void decide(const rescind_unfinished *transaction, bool commit, int level);
void resolve_all(int level);
void wait_for_owner(uint64 store_xid);

/* waits.c: every call of the store that may have waited is followed by `end_wait`, which `succeeded`
 * calls. It raises the error that ended the wait. */
extern bool is_inside_store;
void install_interrupt(void);
void end_wait(void);

/* beneath.c: as openat with O_PATH, but EXDEV for a path or link that would leave the root. */
int open_beneath_root(const char *path, bool follows);

/* worker.c: the drain. */
void register_worker(void);
bool drain_step(void);
void drain_all(void);

/* reads.c */
void settle(const char *path);
char *name_of(int descriptor);

/* changes.c: arguments, none of which may be null. */
Datum required_argument(FunctionCallInfo fcinfo, int index);
char *text_argument(FunctionCallInfo fcinfo, int index);
char *path_argument(FunctionCallInfo fcinfo, int index);
int64 size_argument(FunctionCallInfo fcinfo, int index);

/* replication/: all that the rest may ask of that folder. */
void install_replication(void);
/* A primary asks these before and after it attaches the store, or with the setting off the third. */
bool may_lead(int level);
bool lead(int level);
bool stop_leading(int level);
bool is_root_refused(void);
bool is_leading(void);
/* A standby's read waits until the files are no older than any row that it can see. */
void await_replay(void);
/* A transaction's stream of changes. The first comes before it begins in the store. */
void hold_off_pauses(void);
void apply_and_publish(rescind_transaction *transaction, const rescind_file_operation *operation);
uint64 stream_position(void);
void rewind_stream(uint64 position);
void end_stream(void);
void forget_stream(void);
void end_pause(void);
void note_decision(void);
/* Around whatever changes files without WAL. */
void begin_unlogged_change(void);
void end_unlogged_change(bool has_changed);
void watch_for_emptiness(void);

#endif

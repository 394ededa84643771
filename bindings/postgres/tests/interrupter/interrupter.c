/* For tests: stops a backend at one step of its transaction's end.
 *
 * Preload it ahead of rescind_files. `SET interrupter.kill_at = 'after pre-commit'` kills the
 * backend once the extension has handled that event; `interrupter.pause_at` waits there until
 * the file `resume` appears in the data directory; from `interrupter.break_log_at` on, that
 * backend's syncs of the store's log fail. `SET interrupter.forbid_openat2 = on` does to a backend
 * what systemd's RestrictSUIDSGID does.
 *
 * `SET interrupter.kill_after_steps = N` flushes the WAL and kills the backend at the Nth step from
 * then on. A step is each of the first few hooks after a file is made, and each transaction event. */
#include "postgres.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/objectaccess.h"
#include "catalog/storage.h"
#include "fmgr.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/inval.h"

PG_MODULE_MAGIC;

static char *kill_at, *pause_at, *break_log_at;
static bool forbids_openat2;
static int kill_after_steps;

/* A pipe cannot be synced. */
static void break_log(void) {
    int ends[2];

    if (pipe(ends) != 0) abort();
    for (int fd = 0; fd < 1024; fd++) {
        char link[32], target[MAXPGPATH] = "";

        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, "/.rescind/log"))
            dup2(ends[1], fd);
    }
}

static void forbid_openat2(bool is_forbidden, void *unused) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat2, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {lengthof(rules), rules};

    if (is_forbidden && (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
                         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0))
        abort();
}

static void reach(const char *side, const char *event) {
    char step[64];

    snprintf(step, sizeof step, "%s %s", side, event);
    if (strcmp(step, kill_at) == 0) raise(SIGKILL);
    if (strcmp(step, break_log_at) == 0) break_log();
    if (strcmp(step, pause_at) == 0)
        while (unlink("resume") != 0) pg_usleep(1000);
}

static void take_step(void) {
    static int steps;

    if (kill_after_steps == 0 || ++steps < kill_after_steps) return;
    XLogFlush(Max(XactLastRecEnd, ProcLastRecPtr));
    raise(SIGKILL);
}

static void on_hook(void) {
    static int files, hooks_since;
    void *list;

    if (kill_after_steps == 0 || !IsTransactionState()) return;
    int now = smgrGetPendingDeletes(false, (void *)&list);
    hooks_since = now > files ? 0 : hooks_since + 1;
    files = now;
    if (files > 0 && hooks_since < 2) take_step();
}

static void on_access(ObjectAccessType access, Oid class, Oid object, int column, void *argument) { on_hook(); }
static void on_invalidation(Datum unused, Oid relation) { on_hook(); }

static void on_transaction(XactEvent event, void *side) {
    if (TransactionIdIsValid(GetTopTransactionIdIfAny()) && strcmp(side, "after") == 0) take_step();
    if (event == XACT_EVENT_PRE_COMMIT) reach(side, "pre-commit");
    if (event == XACT_EVENT_COMMIT) reach(side, "commit");
    if (event == XACT_EVENT_PRE_PREPARE) reach(side, "pre-prepare");
    if (event == XACT_EVENT_PREPARE) reach(side, "prepare");
    if (event == XACT_EVENT_ABORT) reach(side, "abort");
}

static void on_utility(PlannedStmt *statement, const char *text, bool is_read_only,
                       ProcessUtilityContext context, ParamListInfo parameters,
                       QueryEnvironment *environment, DestReceiver *receiver,
                       QueryCompletion *completion) {
    static bool is_registered;

    /* The newest callback runs first. */
    if (!is_registered) RegisterXactCallback(on_transaction, "before");
    is_registered = true;
    standard_ProcessUtility(statement, text, is_read_only, context, parameters, environment,
                            receiver, completion);
    if (strstr(text, " PREPARED ")) reach("before", "resolving");
}

PGDLLEXPORT void _PG_init(void);

void _PG_init(void) {
    DefineCustomStringVariable("interrupter.kill_at", "", NULL, &kill_at, "", PGC_USERSET, 0, NULL,
                               NULL, NULL);
    DefineCustomStringVariable("interrupter.pause_at", "", NULL, &pause_at, "", PGC_USERSET, 0,
                               NULL, NULL, NULL);
    DefineCustomStringVariable("interrupter.break_log_at", "", NULL, &break_log_at, "", PGC_USERSET,
                               0, NULL, NULL, NULL);
    DefineCustomBoolVariable("interrupter.forbid_openat2", "", NULL, &forbids_openat2, false,
                             PGC_USERSET, 0, NULL, forbid_openat2, NULL);
    DefineCustomIntVariable("interrupter.kill_after_steps", "", NULL, &kill_after_steps, 0, 0, 1000,
                            PGC_USERSET, 0, NULL, NULL, NULL);
    object_access_hook = on_access;
    CacheRegisterRelcacheCallback(on_invalidation, 0);
    RegisterXactCallback(on_transaction, "after");
    ProcessUtility_hook = on_utility;
}

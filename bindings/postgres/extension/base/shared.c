/* Which server transaction runs each open store transaction, and the worker's latch.
 * None of it need survive a crash. */
#include "base/shared.h"

#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "storage/shmem.h"
#include "storage/spin.h"

#if PG_VERSION_NUM < 170000
#define MyProcNumber (MyProc->pgprocno)
#endif

typedef struct {
    slock_t mutex;
    uint64 store_xid;
    FullTransactionId xid;
} Owner;

typedef struct {
    LWLock *rollback_lock;
    Latch *volatile worker;
    Owner owners[FLEXIBLE_ARRAY_MEMBER];
} Shared;

static Shared *shared;
static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static Size shared_bytes(void) {
    return offsetof(Shared, owners) + MaxBackends * sizeof(Owner);
}

static void request(void) {
    if (next_request_hook) next_request_hook();
    RequestAddinShmemSpace(shared_bytes());
    RequestNamedLWLockTranche("rescind_files", 1);
}

/* The postmaster runs this alone, at start-up and again after each crash. */
static void start_up(void) {
    bool found;

    if (next_startup_hook) next_startup_hook();
    shared = ShmemInitStruct("rescind_files", shared_bytes(), &found);
    memset(shared, 0, shared_bytes());
    shared->rollback_lock = &GetNamedLWLockTranche("rescind_files")->lock;
    for (int at = 0; at < MaxBackends; at++) SpinLockInit(&shared->owners[at].mutex);
}

void install_shared_memory(void) {
    next_request_hook = shmem_request_hook;
    shmem_request_hook = request;
    next_startup_hook = shmem_startup_hook;
    shmem_startup_hook = start_up;
}

void publish_owner(uint64 store_xid, FullTransactionId xid) {
    Owner *owner = &shared->owners[MyProcNumber];

    SpinLockAcquire(&owner->mutex);
    owner->store_xid = store_xid;
    owner->xid = xid;
    SpinLockRelease(&owner->mutex);
}

FullTransactionId published_owner(uint64 store_xid) {
    FullTransactionId xid = InvalidFullTransactionId;

    for (int at = 0; at < MaxBackends && !FullTransactionIdIsValid(xid); at++) {
        Owner *owner = &shared->owners[at];

        SpinLockAcquire(&owner->mutex);
        if (owner->store_xid == store_xid) xid = owner->xid;
        SpinLockRelease(&owner->mutex);
    }
    return xid;
}

LWLock *rollback_lock(void) {
    return shared->rollback_lock;
}

void publish_worker(void) {
    shared->worker = MyLatch;
}

/* If the worker has exited, this wakes some other process, which is harmless. */
void wake_worker(void) {
    Latch *worker = shared->worker;

    if (worker) SetLatch(worker);
}

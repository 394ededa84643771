/* Loading. The SQL functions work without shared_preload_libraries, and nothing else does. */
#include "log.h"

#include "fmgr.h"
#include "storage/ipc.h"

#include "remover.h"
#include "watch.h"
#include "worker.h"

PG_MODULE_MAGIC;

static shmem_request_hook_type next_request_hook;
static shmem_startup_hook_type next_startup_hook;

static void request_memory(void) {
    if (next_request_hook) next_request_hook();
    request_log_memory();
    request_remover_memory();
}

static void start_memory(void) {
    if (next_startup_hook) next_startup_hook();
    start_log_memory();
    start_remover_memory();
}

PGDLLEXPORT void _PG_init(void);

void _PG_init(void) {
    /* pg_upgrade chooses the file numbers itself, and then swaps the files. */
    if (!process_shared_preload_libraries_in_progress || IsBinaryUpgrade) return;
    next_request_hook = shmem_request_hook;
    shmem_request_hook = request_memory;
    next_startup_hook = shmem_startup_hook;
    shmem_startup_hook = start_memory;
    install_watch();
    register_worker();
}

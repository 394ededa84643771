/* What only C can get wrong, and what the library owes the process that it is a guest in. */
#include <dirent.h>
#include <errno.h>

#include "scratch.h"

static const rescind_file_operation CREATE_X = {.kind = RESCIND_FILE_CREATE, .path = "x"};

static rescind_transaction *begin(rescind_store *store) {
    rescind_transaction *transaction;
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
    return transaction;
}

static rescind_status await(rescind_task *task) {
    for (bool done;; usleep(100)) {
        rescind_status status = rescind_task_poll(task, &done);
        if (done) return status;
    }
}

/* Calls `visit` with each number in a directory of /proc/self, and returns how many there are. */
static int each_number(const char *path, void (*visit)(int)) {
    DIR *directory = opendir(path);
    int count = 0;
    CHECK(directory);
    for (struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_name[0] != '.') {
            if (visit) visit(atoi(entry->d_name));
            count++;
        }
    closedir(directory);
    return count;
}

static void bad_arguments_are_refused(void) {
    rescind_store *store;
    struct {
        rescind_store_options known;
        uint64_t newer;
    } options = {{0, 0, 0}, 0};
    CHECK(rescind_last_error()->status == RESCIND_OK);
    CHECK_STATUS(rescind_store_open(NULL, NULL, &store), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_store_open(".", NULL, NULL), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_store_open(".", &options.known, &store), RESCIND_ERR_ARGUMENT);
    options.known = (rescind_store_options){sizeof options, 7, 0};
    CHECK_STATUS(rescind_store_open(".", &options.known, &store), RESCIND_ERR_ARGUMENT);
    options.known.durability = RESCIND_DURABILITY_POWER, options.newer = 1;
    CHECK_STATUS(rescind_store_open(".", &options.known, &store), RESCIND_ERR_ARGUMENT);
    CHECK(access(".rescind", F_OK) != 0);
    options.newer = 0;
    CHECK_STORE(rescind_store_open(".", &options.known, &store));

    rescind_counters counters = {.size_bytes = 16, .pending_records = 9, .applied_records = 9};
    CHECK_STORE(rescind_store_counters(store, &counters));
    CHECK(counters.pending_records == 0 && counters.applied_records == 9);

    rescind_transaction *transaction = begin(store);
    rescind_file_operation bad[] = {{.path = "x"},
                                    {.kind = RESCIND_FILE_UNLINK},
                                    {.kind = RESCIND_FILE_RENAME, .path = "x"},
                                    {.kind = RESCIND_FILE_CREATE, .path = "x", .data_bytes = 1}};
    for (int i = 0; i < 4; i++)
        CHECK_STATUS(rescind_transaction_apply(transaction, bad + i, 1), RESCIND_ERR_ARGUMENT);
    rescind_batch batch;
    CHECK_STATUS(rescind_store_pull(store, 0, 0, 1, &batch), RESCIND_ERR_ARGUMENT);
    CHECK_STORE(rescind_store_pull(store, RESCIND_SCOPE_ANY, 0, 1, &batch));
    CHECK_STATUS(rescind_batch_confirm(&batch, 0), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_store_flush(store, UINT64_MAX), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_transaction_commit(NULL), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_store_drain((rescind_store *)((char *)store + 1)), RESCIND_ERR_MISALIGNED);

    /* A transaction outlives its store's handle. */
    CHECK_STORE(rescind_store_close(store));
    CHECK_STORE(rescind_transaction_commit(transaction));
}

static void failures_have_detail(void) {
    rescind_store *store = open_store(RESCIND_DURABILITY_POWER, 0);
    rescind_transaction *first, *second = begin(store);
    uint64_t xid;
    CHECK_STORE(rescind_store_begin(store, &first, &xid));
    rescind_file_operation twice[] = {CREATE_X, CREATE_X};
    CHECK_STATUS(rescind_transaction_apply(first, twice, 2), RESCIND_ERR_IO);
    const rescind_error *error = rescind_last_error();
    CHECK(error->system_error == EEXIST && error->operation == 1 && strcmp(error->path, "x") == 0);
    CHECK(access("x", F_OK) != 0);

    rescind_task *task;
    CHECK_STORE(rescind_transaction_apply(first, &CREATE_X, 1));
    CHECK_STORE(rescind_transaction_prepare_async(first, "g\0d", 3, &task));
    CHECK_STORE(await(task));
    CHECK_STORE(rescind_transaction_apply_async(second, &CREATE_X, 1, &task));
    CHECK_STATUS(await(task), RESCIND_ERR_CONFLICT);
    CHECK(rescind_last_error()->owner == xid);

    rescind_unfinished found[2];
    size_t count;
    CHECK_STORE(rescind_store_unfinished(store, found, 2, &count));
    CHECK(count == 2 && found[1].xid == xid && found[1].phase == RESCIND_PHASE_PREPARED);
    CHECK(found[1].gid_bytes == 3 && memcmp(found[1].gid, "g\0d", 3) == 0);
    CHECK_STORE(rescind_transaction_rollback(second, true));

    /* Closing finishes a task that no one waits for. */
    CHECK_STORE(rescind_store_rollback_prepared_async(store, "g\0d", 3, true, &task));
    CHECK_STORE(rescind_task_forget(task));
    CHECK_STORE(rescind_store_close(store));
    CHECK(access("x", F_OK) != 0);
}

static void closes_on_exec(int fd) { CHECK(fd <= 2 || fcntl(fd, F_GETFD) & FD_CLOEXEC); }

static void blocks_signals(int thread) {
    char path[64], line[256];
    unsigned long long blocked = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/status", thread);
    FILE *status = fopen(path, "re");
    while (status && fgets(line, sizeof line, status)) sscanf(line, "SigBlk: %llx", &blocked);
    CHECK(status && fclose(status) == 0);
    CHECK((blocked >> (SIGTERM - 1) & 1) == (thread != getpid()));
}

static void the_library_is_a_guest(void) {
    int before = each_number("/proc/self/fd", NULL), signal_fd;
    for (uint32_t flags = 0; flags <= RESCIND_OPEN_NO_WORKER; flags++) {
        rescind_store *store = open_store(RESCIND_DURABILITY_POWER, flags);
        CHECK_STORE(rescind_store_descriptor(store, &signal_fd));
        CHECK(each_number("/proc/self/fd", closes_on_exec) == before + 9);
        rescind_transaction *transaction = begin(store);
        CHECK_STORE(rescind_transaction_apply(transaction, &CREATE_X, 1));
        CHECK(each_number("/proc/self/fd", closes_on_exec) <= before + 9 + 14);
        CHECK_STORE(rescind_transaction_rollback(transaction, false));
        CHECK(each_number("/proc/self/task", blocks_signals) == (flags ? 1 : 2));
        CHECK_STORE(rescind_store_drain(store));
        CHECK_STORE(rescind_store_close(store));
        CHECK(each_number("/proc/self/fd", NULL) == before);
        /* A thread's entry in /proc outlives its join by a moment. */
        while (each_number("/proc/self/task", NULL) > 1) usleep(100);
    }
}

/* A child that outlives its parent must not keep the parent's transaction open. */
static void a_forked_child_holds_nothing(void) {
    int ready[2], finish[2];
    char byte = 0;
    CHECK(pipe(ready) == 0 && pipe(finish) == 0);
    pid_t parent = fork();
    if (parent == 0) {
        rescind_store *store = open_store(RESCIND_DURABILITY_POWER, 0);
        rescind_transaction *transaction = begin(store);
        CHECK_STORE(rescind_transaction_apply(transaction, &CREATE_X, 1));
        if (fork() != 0) raise(SIGKILL);
        CHECK_STATUS(rescind_transaction_commit(transaction), RESCIND_ERR_FORKED);
        CHECK(close(finish[1]) == 0 && write(ready[1], &byte, 1) == 1);
        _exit((int)read(finish[0], &byte, 1));
    }
    await_kill(parent);
    CHECK(close(ready[1]) == 0 && read(ready[0], &byte, 1) == 1);
    rescind_store *store = open_store(RESCIND_DURABILITY_POWER, 0);
    rescind_recovery recovery = {.size_bytes = sizeof recovery};
    CHECK_STORE(rescind_store_recovery(store, &recovery));
    CHECK(recovery.aborted_transactions == 1);
    CHECK_STORE(rescind_store_settle(store, "x"));
    CHECK(access("x", F_OK) != 0);
    CHECK_STORE(rescind_store_close(store));
}

int main(void) {
    /* Whatever started this test may have left it descriptors of its own. */
    for (int fd = 3; fd < 1024; fd++) close(fd);
    char *root = enter_scratch();
    bad_arguments_are_refused();
    the_library_is_a_guest();
    failures_have_detail();
    a_forked_child_holds_nothing();
    leave_scratch(root);
    return 0;
}

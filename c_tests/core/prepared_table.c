/* The prepared table through the C ABI: refusals, copies, and memory shared between processes. */
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static rescind_status add(rescind_prepared *table, uint64_t xid, const char *gid) {
    return rescind_prepared_add(table, xid, gid, strlen(gid), xid, xid + 1, 0,
                                RESCIND_PREPARED_LOGGED);
}

static void bad_memory_is_refused(void) {
    size_t size;
    rescind_prepared *table;
    CHECK_STATUS(rescind_prepared_size(SIZE_MAX, &size), RESCIND_ERR_LIMIT);
    CHECK_STATUS(rescind_prepared_size(2, NULL), RESCIND_ERR_ARGUMENT);
    CHECK_OK(rescind_prepared_size(2, &size));
    char *memory = memset(aligned_memory(size), 0xA5, size);
    CHECK_STATUS(rescind_prepared_init(NULL, size, 2, 0, &table), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_prepared_init(memory + 8, size, 2, 0, &table), RESCIND_ERR_MISALIGNED);
    CHECK_STATUS(rescind_prepared_init(memory, size - 1, 2, 0, &table), RESCIND_ERR_TOO_SMALL);
    CHECK_STATUS(rescind_prepared_attach(memory, size, &table), RESCIND_ERR_MAGIC);
    CHECK_STATUS(add((rescind_prepared *)memory, 1, "a"), RESCIND_ERR_MAGIC);
    CHECK_STATUS(add(NULL, 1, "a"), RESCIND_ERR_ARGUMENT);
    free(memory);
}

static void refusals_change_nothing(void) {
    size_t size, count;
    rescind_prepared *table;
    char longest[RESCIND_MAX_GID_BYTES + 2] = {0}, line[RESCIND_PREPARED_LINE_BYTES];
    CHECK_OK(rescind_prepared_size(2, &size));
    char *memory = memset(aligned_memory(size), 0xA5, size), *before = malloc(size);
    CHECK_OK(rescind_prepared_init(memory, size, 2, 0, &table));
    CHECK_OK(add(table, UINT64_MAX - 1, memset(longest, 0xFF, RESCIND_MAX_GID_BYTES)));
    CHECK_OK(add(table, 1, "a"));

    rescind_prepared_entry entry;
    CHECK_OK(rescind_prepared_find_xid(table, UINT64_MAX - 1, &entry));
    CHECK(strcmp(entry.gid, longest) == 0);
    CHECK_OK(rescind_prepared_format_entry(&entry, line, sizeof line));
    CHECK(strstr(line, "transaction 18446744073709551614 (\"\\xff") && strstr(line, " to 1844"));
    CHECK_STATUS(rescind_prepared_format_entry(&entry, line, 10), RESCIND_ERR_TOO_SMALL);

    memcpy(before, memory, size);
    longest[RESCIND_MAX_GID_BYTES] = 'x';
    CHECK_STATUS(add(table, 1, "b"), RESCIND_ERR_DUPLICATE_XID);
    CHECK_STATUS(add(table, 2, "a"), RESCIND_ERR_DUPLICATE_GID);
    CHECK_STATUS(add(table, 2, longest), RESCIND_ERR_GID_TOO_LONG);
    CHECK_STATUS(add(table, 2, "b"), RESCIND_ERR_FULL);
    CHECK_STATUS(rescind_prepared_add(table, 2, NULL, 1, 0, 0, 0, 2), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_prepared_add(table, 2, "b", 1, 5, 4, 0, 2), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_prepared_add(table, 2, "b", 1, 0, 0, 0, 99), RESCIND_ERR_ARGUMENT);
    CHECK_STATUS(rescind_prepared_remove(table, 2, NULL), RESCIND_ERR_NOT_FOUND);
    CHECK_STATUS(rescind_prepared_set_positions(table, 1, 5, 6), RESCIND_ERR_STATE);
    CHECK_STATUS(rescind_prepared_list(table, NULL, 0, &count), RESCIND_ERR_TOO_SMALL);
    rescind_prepared_checkpoint never_begun = {{0}};
    CHECK_STATUS(rescind_prepared_checkpoint_confirm(table, &never_begun, NULL), RESCIND_ERR_STATE);
    CHECK_STATUS(rescind_spill_begin(line, 100, 0, table, line + 99, 48, NULL),
                 RESCIND_ERR_ARGUMENT);
    CHECK(count == 2 && memcmp(before, memory, size) == 0);

    rescind_prepared_removed removed;
    CHECK_OK(rescind_prepared_set_host_word(table, 1, 42));
    CHECK_OK(rescind_prepared_remove(table, 1, &removed));
    CHECK(removed.start == 1 && removed.end == 2 && removed.host_word == 42);
    CHECK(removed.stage == RESCIND_PREPARED_LOGGED);
    free(memory);
    free(before);
}

static void churn(rescind_prepared *table, volatile int *has_started) {
    char gid[24];
    for (uint64_t xid = 0;; xid++) {
        snprintf(gid, sizeof gid, "%llu", (unsigned long long)xid);
        CHECK_OK(add(table, xid, gid));
        if (xid < 4) continue;
        CHECK_OK(rescind_prepared_remove(table, xid - 4, NULL));
        *has_started = 1;
    }
}

/* The survivor sees the table at another address, and finds it whole or marked as damaged. */
static void a_kill_never_leaves_a_half_change_unnoticed(void) {
    size_t size, count;
    CHECK_OK(rescind_prepared_size(5, &size));
    int file = memfd_create("table", 0);
    CHECK(ftruncate(file, (off_t)(size + sizeof(int))) == 0);
    char *ours = mmap(NULL, size + sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char *theirs = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    volatile int *has_started = (int *)(ours + size);
    for (int round = 0; round < 200; round++) {
        rescind_prepared *table;
        CHECK_OK(rescind_prepared_init(theirs, size, 5, (uint64_t)round, &table));
        *has_started = 0;
        pid_t child = fork();
        if (child == 0) churn(table, has_started);
        while (!*has_started) CHECK(usleep(50) == 0 && waitpid(child, NULL, WNOHANG) == 0);
        CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);

        uint64_t xids[5];
        CHECK_OK(rescind_prepared_attach(ours, size, &table));
        rescind_status status = rescind_prepared_list(table, xids, 5, &count);
        if (status == RESCIND_ERR_DAMAGED) {
            CHECK_STATUS(add(table, UINT64_MAX - 1, "new"), RESCIND_ERR_DAMAGED);
            continue;
        }
        CHECK(status == RESCIND_OK && count >= 4);
        for (size_t i = 0; i < count; i++) {
            rescind_prepared_entry entry;
            char gid[24];
            int gid_bytes = snprintf(gid, sizeof gid, "%llu", (unsigned long long)xids[i]);
            CHECK_OK(rescind_prepared_find_gid(table, gid, (size_t)gid_bytes, &entry));
            CHECK(entry.xid == xids[0] + i);
            CHECK_OK(rescind_prepared_remove(table, entry.xid, NULL));
        }
    }
}

int main(void) {
    bad_memory_is_refused();
    refusals_change_nothing();
    a_kill_never_leaves_a_half_change_unnoticed();
    return 0;
}

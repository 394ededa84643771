/* A host that replays a log with checkpoints is killed at each step of each checkpoint, and again
 * during the recovery that follows. Every run must end with exactly the open transactions. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { RECORDS = 120, CHECKPOINT_EVERY = 25, GIDS = 10, FILE_BYTES = 1 << 14 };

/* The record at index i takes log positions i to i + 1. */
typedef struct {
    bool is_prepare;
    uint64_t xid;
    char gid[8];
} log_record;

static log_record host_log[RECORDS];
static bool is_open_at_end[RECORDS];
static int steps_until_kill;

/* Xids cross 2^32, and a GID is reused as soon as its transaction ends. */
static void write_log(uint64_t seed) {
    int holder[GIDS];
    memset(holder, -1, sizeof holder);
    memset(is_open_at_end, 0, sizeof is_open_at_end);
    for (int at = 0; at < RECORDS; at++) {
        /* Low GIDs come up more often, so the others outlive several checkpoints. */
        int gid = (int)(next_random(&seed) % (1 + next_random(&seed) % GIDS));
        if (holder[gid] < 0) {
            host_log[at] = (log_record){.is_prepare = true, .xid = UINT32_MAX - 60 + (uint64_t)at};
            snprintf(host_log[at].gid, sizeof host_log[at].gid, "g%c", '0' + gid);
            is_open_at_end[at] = true;
            holder[gid] = at;
        } else {
            host_log[at] = (log_record){.xid = host_log[holder[gid]].xid};
            is_open_at_end[holder[gid]] = false;
            holder[gid] = -1;
        }
    }
}

static void step(void) {
    if (--steps_until_kill == 0) raise(SIGKILL);
}

static size_t read_file(const char *name, void *bytes, size_t capacity) {
    int file = open(name, O_RDONLY);
    if (file < 0 && errno == ENOENT) return 0;
    ssize_t size = read(file, bytes, capacity);
    CHECK(size > 0 && close(file) == 0);
    return (size_t)size;
}

/* No sync is needed to survive a kill; the steps stand where a real host's would. */
static void replace_file(const char *name, const char *bytes, size_t size) {
    int file = open("new", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    step();
    CHECK(write(file, bytes, size / 2) == (ssize_t)(size / 2));
    step();
    CHECK(write(file, bytes + size / 2, size - size / 2) == (ssize_t)(size - size / 2));
    step();
    CHECK(close(file) == 0 && rename("new", name) == 0);
    step();
}

/* The spill file is replaced before the control file, so a kill between them makes the next
 * recovery replay log that the spill file already covers. */
static void checkpoint(rescind_prepared *table, uint64_t redo) {
    static char previous[FILE_BYTES], file[FILE_BYTES];
    size_t previous_size = read_file("spill", previous, sizeof previous), count, size;
    rescind_prepared_checkpoint progress;
    rescind_prepared_entry entry;

    CHECK_OK(rescind_prepared_checkpoint_begin(table, redo, &progress));
    CHECK_OK(rescind_spill_begin(file, sizeof file, redo, table, previous, previous_size, NULL));
    for (;;) {
        step();
        CHECK_OK(rescind_prepared_checkpoint_next(table, &progress, &entry, 1, &count));
        if (count == 0) break;
        CHECK(entry.end <= redo);
        const log_record *state = &host_log[entry.start];
        CHECK_OK(rescind_spill_append(file, sizeof file, &entry, state, sizeof *state));
    }
    CHECK_OK(rescind_spill_finish(file, sizeof file, &size));
    replace_file("spill", file, size);
    CHECK_OK(rescind_prepared_checkpoint_confirm(table, &progress, NULL));
    replace_file("control", (const char *)&redo, sizeof redo);
}

static void check_spilled_state(uint64_t xid, uint64_t start) {
    static char file[FILE_BYTES];
    size_t size = read_file("spill", file, sizeof file);
    rescind_spill_record record = {.next_offset = RESCIND_SPILL_HEADER_BYTES};
    rescind_prepared_entry entry;
    do CHECK_OK(rescind_spill_read(file, size, record.next_offset, &entry, &record, NULL));
    while (entry.xid != xid);
    CHECK(record.state_bytes == sizeof(log_record));
    CHECK(memcmp(file + record.state_offset, &host_log[start], sizeof(log_record)) == 0);
}

static void promote(const rescind_prepared *table, uint64_t log_kept_from) {
    uint64_t xids[2 * GIDS];
    size_t count, next = 0;
    CHECK_OK(rescind_prepared_list(table, xids, 2 * GIDS, &count));
    for (uint64_t at = 0; at < RECORDS; at++) {
        if (!is_open_at_end[at]) continue;
        rescind_prepared_entry entry;
        CHECK(next < count && xids[next++] == host_log[at].xid);
        CHECK_OK(rescind_prepared_find_gid(table, host_log[at].gid, 2, &entry));
        CHECK(entry.xid == host_log[at].xid && entry.start == at);
        if (entry.stage == RESCIND_PREPARED_SPILLED) check_spilled_state(entry.xid, at);
        else CHECK(at >= log_kept_from);
    }
    CHECK(next == count);
}

static void recover(void) {
    static char file[FILE_BYTES];
    size_t size_bytes, file_size = read_file("spill", file, sizeof file);
    uint64_t redo = 0, spill_redo = 0;
    rescind_prepared *table;
    CHECK_OK(rescind_prepared_size(2 * GIDS, &size_bytes));
    CHECK_OK(rescind_prepared_init(aligned_memory(size_bytes), size_bytes, 2 * GIDS, 7, &table));
    read_file("control", &redo, sizeof redo);
    if (file_size > 0) CHECK_OK(rescind_prepared_load(table, file, file_size, &spill_redo, NULL));

    for (uint64_t at = redo; at < RECORDS; at++) {
        const log_record *record = &host_log[at];
        if (record->is_prepare) {
            CHECK_OK(rescind_prepared_replay(table, record->xid, record->gid, 2, at, at + 1, 0,
                                             RESCIND_PREPARED_LOGGED));
        } else {
            /* The spill file leaves out what had ended when it was packed. */
            rescind_status status = rescind_prepared_remove(table, record->xid, NULL);
            if (status != RESCIND_OK)
                CHECK(status == RESCIND_ERR_NOT_FOUND && at <= spill_redo + 5);
        }
        if (at % CHECKPOINT_EVERY == 5 && at > spill_redo + 5) checkpoint(table, redo = at - 5);
    }
    promote(table, redo);
}

/* Returns whether the run lived to its end. */
static bool run(int kill_at_step) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        steps_until_kill = kill_at_step;
        recover();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status == 0;
}

static void remove_files(void) {
    unlink("spill");
    unlink("control");
    unlink("new");
}

int main(void) {
    char folder[] = "/tmp/rescind-replayer-XXXXXX";
    CHECK(mkdtemp(folder) && chdir(folder) == 0);
    for (uint64_t seed = 1; seed <= 4; seed++) {
        write_log(seed);
        int kill_at_step = 1;
        for (; !run(kill_at_step); kill_at_step++) {
            run(1 + kill_at_step % 13);
            CHECK(run(-1));
            remove_files();
        }
        CHECK(kill_at_step > 4 * 9);
        remove_files();
    }
    CHECK(rmdir(folder) == 0);
    return 0;
}

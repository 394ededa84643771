/* Whole trees and streamed files at power durability: beside what a careful script does, and
 * against size. It works in a new directory under TMPDIR, and needs tar, cp, rm and diff. */
#include <limits.h>
#include <sys/resource.h>

#include "scratch.h"
#include "timing.h"

enum { MOST_ROUNDS = 5, PIECE_BYTES = 1 << 20, FILES_PER_DIRECTORY = 100 };

static size_t rounds = 5;
static char command_path[PATH_MAX];
static char noise[PIECE_BYTES];

static void run(const char *const *words) {
    int status;
    pid_t child = vfork();
    if (child == 0) {
        dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
        execvp(words[0], (char *const *)words);
        _exit(127);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

#define RUN(...) run((const char *const[]){__VA_ARGS__, NULL})

/* `how` is fsync or syncfs. */
static void sync_path(const char *path, int (*how)(int)) {
    int fd = open(path, O_RDONLY);
    CHECK(fd >= 0 && how(fd) == 0 && close(fd) == 0);
}

/* No contender pays for what another left unwritten. */
static double start_clean(void) {
    sync_path(".", syncfs);
    return now_seconds();
}

static rescind_transaction *begin(rescind_store *store) {
    rescind_transaction *transaction;
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
    return transaction;
}

static void apply(rescind_transaction *transaction, rescind_file_operation operation) {
    CHECK_STORE(rescind_transaction_apply(transaction, &operation, 1));
}

static void publish(rescind_transaction *transaction, const char *staged) {
    apply(transaction, (rescind_file_operation){.kind = RESCIND_FILE_PUBLISH, .path = staged});
}

/* Fills `top` with a file "version" and so many more, each of a size below `most_bytes`. */
static void fill_tree(const char *top, const char *version, size_t files, size_t per_directory,
                      size_t most_bytes) {
    char path[PATH_MAX];
    uint64_t seed = 1;
    for (size_t file = 0; file < files; file++) {
        int length = snprintf(path, sizeof path, "%s/%zu", top, file / per_directory);
        if (file % per_directory == 0) CHECK(mkdir(path, 0755) == 0);
        snprintf(path + length, sizeof path - (size_t)length, "/%zu.py", file);
        put_file(path, noise, next_random(&seed) % most_bytes);
    }
    snprintf(path, sizeof path, "%s/version", top);
    put_file(path, version, strlen(version));
}

/* An upgrade of "app". Each contender opens and closes all that it uses. */

static void swap_by_hand(void) {
    sync_path(".", syncfs);
    CHECK(rename("app", "old") == 0 && rename("new", "app") == 0);
    sync_path(".", fsync);
    RUN("rm", "-rf", "old");
}

static void unpack_by_hand(void) {
    CHECK(mkdir("new", 0755) == 0);
    RUN("tar", "-xf", "release.tar", "-C", "new");
    swap_by_hand();
}

static void unpack_and_stage(void) {
    char staged[PATH_MAX];
    rescind_store *store = open_store(RESCIND_DURABILITY_POWER, 0);
    rescind_transaction *transaction = begin(store);
    CHECK_STORE(rescind_transaction_stage(transaction, "app", staged, sizeof staged));
    RUN("tar", "-xf", "release.tar", "-C", staged);
    publish(transaction, staged);
    CHECK_STORE(rescind_transaction_commit(transaction));
    CHECK_STORE(rescind_store_close(store));
}

static void copy_by_hand(void) {
    RUN("cp", "-a", "release", "new");
    swap_by_hand();
}

static void copy_by_command(void) { RUN(command_path, "apply", ".", "--put", "release", "app"); }

static void compare_upgrades(const char *work, void (*baseline)(void), void (*ours)(void),
                             double target) {
    double seconds[2][MOST_ROUNDS];
    for (size_t turn = 0; turn < 2 * rounds; turn++) {
        /* Each goes first in every other round. */
        size_t round = turn / 2, side = (turn + round) % 2;
        put_file("app/version", "old", 3);
        double start = start_clean();
        (side ? ours : baseline)();
        seconds[side][round] = now_seconds() - start;
        RUN("diff", "-r", "release", "app");
    }
    report(work, median(seconds[0], rounds), median(seconds[1], rounds), target);
}

static void upgrades(size_t files) {
    char *scratch = enter_scratch(), title[80];
    CHECK(mkdir("release", 0755) == 0);
    fill_tree("release", "new", files, 4, 12 << 10);
    RUN("tar", "-cf", "release.tar", "-C", "release", ".");
    RUN("cp", "-a", "release", "app");
    CHECK_STORE(rescind_store_close(open_store(RESCIND_DURABILITY_POWER, 0)));
    snprintf(title, sizeof title, "upgrade a tree of %zu files, durably", files);
    report_heading(title);
    compare_upgrades("unpack, stage and commit, against tar, sync, mv and rm", unpack_by_hand,
                     unpack_and_stage, 0.833);
    compare_upgrades("rescind apply --put, against cp -a, sync, mv and rm", copy_by_hand,
                     copy_by_command, 0);
    leave_scratch(scratch);
}

/* Streaming over the file "big". */

static void write_stream(const char *path, size_t pieces, bool syncs) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);
    noise[0]++;
    for (size_t piece = 0; piece < pieces; piece++) CHECK(write(fd, noise, PIECE_BYTES) == PIECE_BYTES);
    CHECK((!syncs || fsync(fd) == 0) && close(fd) == 0);
}

static void check_stream(size_t pieces) {
    static char last[PIECE_BYTES + 1];
    int fd = open("big", O_RDONLY);
    CHECK(pread(fd, last, sizeof last, (off_t)((pieces - 1) * PIECE_BYTES)) == PIECE_BYTES);
    CHECK(memcmp(last, noise, PIECE_BYTES) == 0 && close(fd) == 0);
}

static long peak_kilobytes(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss;
}

static void streams(size_t pieces) {
    char *scratch = enter_scratch(), staged[PATH_MAX], title[80];
    double seconds[2][MOST_ROUNDS];
    rescind_store *store = open_store(RESCIND_DURABILITY_POWER, 0);
    write_stream("big", pieces, true);
    check_stream(pieces);
    long peak_before = peak_kilobytes();
    for (size_t turn = 0; turn < 2 * rounds; turn++) {
        size_t round = turn / 2, side = (turn + round) % 2;
        double start = start_clean();
        if (side) {
            rescind_transaction *transaction = begin(store);
            CHECK_STORE(rescind_transaction_stage_file(transaction, "big", staged, sizeof staged));
            write_stream(staged, pieces, false);
            publish(transaction, staged);
            CHECK_STORE(rescind_transaction_commit(transaction));
        } else {
            write_stream("big", pieces, true);
        }
        seconds[side][round] = now_seconds() - start;
        check_stream(pieces);
    }
    snprintf(title, sizeof title, "stream %zu MB over a file as large", pieces);
    report_heading(title);
    report("stage, write and commit, against write and fsync", median(seconds[0], rounds),
           median(seconds[1], rounds), 0.833);
    size_t log_bytes = counters_of(store).appended_bytes / rounds;
    printf("  %zu bytes of log each time; peak memory grew by %ld KB\n", log_bytes,
           peak_kilobytes() - peak_before);
    CHECK(log_bytes < 1 << 20);
    CHECK_STORE(rescind_store_close(store));
    leave_scratch(scratch);
}

/* Work that must not grow with size. Each is rolled back, so a round leaves the root as it was. */

typedef struct {
    const char *title;
    /* The root has "app/version" and "file"; with this, N more files in "app". */
    bool has_tree;
    void (*forward)(rescind_transaction *transaction, size_t count);
    /* Null if it is the forward work that must be flat. */
    void (*read)(rescind_store *store);
    size_t largest;
} curve;

static void stage_tree(rescind_transaction *transaction, size_t count) {
    char staged[PATH_MAX];
    CHECK_STORE(rescind_transaction_stage(transaction, "app", staged, sizeof staged));
    fill_tree(staged, "new", count, FILES_PER_DIRECTORY, 100);
    publish(transaction, staged);
    CHECK(file_holds("app/version", "new"));
}

static void remove_app(rescind_transaction *transaction, size_t count) {
    (void)count;
    apply(transaction, (rescind_file_operation){.kind = RESCIND_FILE_RMTREE, .path = "app"});
    CHECK(access("app", F_OK) != 0);
}

static void create_beneath(rescind_transaction *transaction, size_t count) {
    rescind_file_operation *batch = calloc(count, sizeof *batch);
    char (*paths)[32] = calloc(count, sizeof *paths);
    CHECK(batch && paths);
    for (size_t file = 0; file < count; file++) {
        snprintf(paths[file], sizeof *paths, "made/%zu", file);
        batch[file] = (rescind_file_operation){.kind = RESCIND_FILE_CREATE, .path = paths[file], .mode = 0644};
    }
    apply(transaction, (rescind_file_operation){.kind = RESCIND_FILE_MKDIR, .path = "made", .mode = 0755});
    CHECK_STORE(rescind_transaction_apply(transaction, batch, count));
    free(batch);
    free(paths);
}

static void replace_again(rescind_transaction *transaction, size_t count) {
    rescind_file_operation replace = {.kind = RESCIND_FILE_REPLACE, .path = "file", .data = "new", .data_bytes = 3};
    while (count-- > 0) apply(transaction, replace);
}

static void read_version(rescind_store *store) {
    CHECK_STORE(rescind_store_settle(store, "app/version"));
    CHECK(file_holds("app/version", "old"));
}

static void look_beneath(rescind_store *store) {
    CHECK_STORE(rescind_store_settle(store, "made/7"));
    CHECK(access("made", F_OK) != 0);
}

static void read_file(rescind_store *store) {
    CHECK_STORE(rescind_store_settle(store, "file"));
    CHECK(file_holds("file", "old"));
}

/* The last three count from the start of the rollback. */
enum { FORWARD, RETURNED, FIRST_READ, DRAINED, MOMENTS };

typedef struct {
    double seconds[MOMENTS];
    /* The fewest of any round, since a checkpoint may fall in one. */
    uint64_t records_read, syncs;
} point;

static point measure(const curve *curve, size_t count) {
    char *scratch = enter_scratch();
    double seconds[MOMENTS][MOST_ROUNDS];
    point found = {.records_read = UINT64_MAX, .syncs = UINT64_MAX};
    CHECK(mkdir("app", 0755) == 0);
    fill_tree("app", "old", curve->has_tree ? count : 0, FILES_PER_DIRECTORY, 100);
    put_file("file", "old", 3);
    /* A worker's drain would be counted with the first read. */
    rescind_store *store = open_store(RESCIND_DURABILITY_POWER, RESCIND_OPEN_NO_WORKER);
    for (size_t round = 0; round < rounds; round++) {
        rescind_counters counts[3] = {counters_of(store)};
        double start = start_clean();
        rescind_transaction *transaction = begin(store);
        curve->forward(transaction, count);
        seconds[FORWARD][round] = now_seconds() - start;
        counts[1] = counters_of(store);
        start = now_seconds();
        CHECK_STORE(rescind_transaction_rollback(transaction, false));
        seconds[RETURNED][round] = now_seconds() - start;
        (curve->read ? curve->read : read_version)(store);
        seconds[FIRST_READ][round] = now_seconds() - start;
        counts[2] = counters_of(store);
        CHECK_STORE(rescind_store_drain(store));
        seconds[DRAINED][round] = now_seconds() - start;
        CHECK(file_holds("app/version", "old") && file_holds("file", "old") && access("made", F_OK) != 0);
        const rescind_counters *flat = curve->read ? counts + 1 : counts;
        uint64_t records_read = flat[1].read_records - flat[0].read_records;
        uint64_t syncs = flat[1].syncs - flat[0].syncs;
        if (records_read < found.records_read) found.records_read = records_read;
        if (syncs < found.syncs) found.syncs = syncs;
    }
    for (int moment = 0; moment < MOMENTS; moment++) found.seconds[moment] = median(seconds[moment], rounds);
    CHECK_STORE(rescind_store_close(store));
    leave_scratch(scratch);
    return found;
}

static void trace(const curve *curve) {
    size_t counts[] = {100, smoke_run() ? 150 : 2000, smoke_run() ? 200 : scaled(curve->largest)};
    int flat = curve->read ? FIRST_READ : FORWARD;
    printf("\n%s\n%8s %12s %12s %12s %12s %8s %6s\n", curve->title, "N", "forward", "returns",
           "first read", "drained", "records", "syncs");
    point first = {0}, last = {0};
    for (size_t at = 0; at < 3; at++) {
        last = measure(curve, counts[at]);
        if (at == 0) first = last;
        printf("%8zu", counts[at]);
        for (int moment = 0; moment < MOMENTS; moment++) print_duration(last.seconds[moment]);
        printf(" %8zu %6zu\n", (size_t)last.records_read, (size_t)last.syncs);
        fflush(stdout);
    }
    bool is_flat = last.seconds[flat] <= 3 * first.seconds[flat] ||
                   last.seconds[flat] < last.seconds[FORWARD] / 1000;
    printf("  %.2fx the time at the smallest; target flat%s\n",
           last.seconds[flat] / first.seconds[flat], is_flat ? "" : " MISSED");
    CHECK(last.records_read <= first.records_read && last.syncs <= first.syncs);
}

static const curve CURVES[] = {
    {"roll back a staged tree of N files, and read a file", false, stage_tree, read_version, 100000},
    {"rmtree of N files, to its return (the forward work)", true, remove_app, NULL, 100000},
    {"roll back N creates in a new directory, and look there", false, create_beneath, look_beneath, 20000},
    {"roll back N replacements of a file, and read it", false, replace_again, read_file, 5000},
};

/* An argument picks one part: upgrade, stream or flat. */
int main(int count, char **words) {
    const char *part = count > 1 ? words[1] : NULL;
    uint64_t seed = 7;
    for (size_t at = 0; at < sizeof noise; at++) noise[at] = (char)next_random(&seed);
    CHECK(realpath("build/bin/rescind", command_path));
    if (smoke_run()) rounds = 1;
    if (!part || !strcmp(part, "upgrade")) upgrades(smoke_run() ? 40 : scaled(4000));
    if (!part || !strcmp(part, "stream")) streams(smoke_run() ? 4 : scaled(1024));
    for (size_t at = 0; at < sizeof CURVES / sizeof *CURVES; at++)
        if (!part || !strcmp(part, "flat")) trace(&CURVES[at]);
    return 0;
}

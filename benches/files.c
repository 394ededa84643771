/* File operations beside the bare system calls. An argument picks one part: flat, forward,
 * replace or request. */
#include "baselines/files.h"
#include "curves.h"

enum { FIRST_MODE = 0644, OVERWRITE_BYTES = 4096 };

static file_name *names, *new_names;
static rescind_transaction *transaction;
static size_t changes, changed_files;
static char first_data[OVERWRITE_BYTES], new_data[OVERWRITE_BYTES];
static char *fs_transaction_program;

static void fill_files(size_t count, size_t size_bytes) {
    CHECK(mkdir("d", 0755) == 0);
    for (size_t i = 0; i < count; i++) put_file(names[i], first_data, size_bytes);
}

static void fill(size_t count) { fill_files(count, 0); }

static void check_mode(size_t file) { CHECK(mode_of(names[file]) == FIRST_MODE); }

static void apply(rescind_file_operation operation) {
    CHECK_STORE(rescind_transaction_apply(transaction, &operation, 1));
}

static void files_open(bool syncs) {
    store = open_store(syncs ? RESCIND_DURABILITY_POWER : RESCIND_DURABILITY_PROCESS, 0);
}

static void files_change(size_t count, size_t files) {
    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
    for (size_t i = 0; i < count; i++)
        apply((rescind_file_operation){
            .kind = RESCIND_FILE_CHMOD, .path = names[i % files], .mode = i & 1 ? 0600 : 0640});
}

static void files_rollback(void) { CHECK_STORE(rescind_transaction_rollback(transaction, false)); }

static void files_read(size_t file) {
    CHECK_STORE(rescind_store_settle(store, names[file]));
    check_mode(file);
}

static void files_drain(void) { CHECK_STORE(rescind_store_drain(store)); }

static void files_close(void) {
    CHECK_STORE(rescind_store_close(store));
    store = NULL;
}

/* The loop spends its time in the kernel, so its two builds take the rounds in turn. */
static void loop_modes(unsigned mode) {
    static int turn;
    for (size_t done = 0; done < changes; done += changed_files)
        CHECK((turn & 2 ? chmod_each_native : chmod_each_o2)(names, changed_files, mode) == 0);
    turn++;
}

static void loop_change(size_t count, size_t files) {
    changes = count, changed_files = files, loop_modes(0600);
}

static void loop_rollback(void) { loop_modes(FIRST_MODE); }

static void loop_open(bool syncs) { (void)syncs; }

static void loop_close(void) {}

static const engine FILES = {"rescind files", fill,       files_open,  files_change,
                             files_rollback,  files_read, files_drain, files_close};
static const engine LOOP = {"inline undo", fill,       loop_open, loop_change,
                            loop_rollback, check_mode, NULL,      loop_close};

static void curves(size_t largest) {
    const engine *const engines[] = {&FILES, &LOOP};
    size_t sizes[] = {2000, 32000, largest}, size_count = smoke_run() ? 1 : 3;
    point points[2][2][3][2];
    fill_engines(engines, 2, sizes[size_count - 1]);
    print_point_heading("files: N mode changes");
    for (int one_key = 0; one_key < 2; one_key++)
        for (ending ending = ROLLBACK; ending <= KILL; ending++) {
            point(*curve)[2] = points[one_key][ending];
            for (size_t at = 0; at < size_count; at++)
                measure(engines, ending == ROLLBACK ? 2 : 1,
                        (workload){sizes[at], one_key, false, ending}, curve[at]);
            report_flat(curve[0], curve[size_count - 1]);
        }
    size_t at = size_count / 2;
    report_heading("files: 32,000 mode changes / a C loop that undoes them inline");
    for (int one_key = 0; one_key < 2; one_key++) {
        double loop = points[one_key][ROLLBACK][at][1].first_read;
        report(one_key ? "one file: rollback and first read" : "N files: rollback and first read",
               loop, points[one_key][ROLLBACK][at][0].first_read, 100);
        report(one_key ? "one file: open and first read" : "N files: open and first read", loop,
               points[one_key][KILL][at][0].first_read, 100);
    }
    report("N files: the whole drain", points[0][ROLLBACK][at][1].drained,
           points[0][ROLLBACK][at][0].drained, 0.333);
}

static void check_data(size_t count, const char *expected, size_t size_bytes) {
    char found[OVERWRITE_BYTES + 1];
    for (size_t i = 0; i < count; i++) {
        int fd = open(names[i], O_RDONLY);
        CHECK(read(fd, found, sizeof found) == (ssize_t)size_bytes && close(fd) == 0);
        CHECK(memcmp(found, expected, size_bytes) == 0);
    }
}

/* `who` is 0 or 1 for the baseline's builds, and 2 for rescind. */
static void go(uint32_t kind, int who, size_t count) {
    if (who == 2) {
        CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
        for (size_t i = 0; i < count; i++)
            apply((rescind_file_operation){kind, 0600,
                                           kind == RESCIND_FILE_RENAME ? new_names[i] : names[i],
                                           names[i], new_data, OVERWRITE_BYTES, 0, 0, 0});
        CHECK_STORE(rescind_transaction_commit(transaction));
    } else if (kind == RESCIND_FILE_CHMOD) {
        CHECK((who ? chmod_each_native : chmod_each_o2)(names, count, 0600) == 0);
    } else if (kind == RESCIND_FILE_RENAME) {
        CHECK((who ? rename_each_native : rename_each_o2)(names, new_names, count) == 0);
    } else {
        CHECK((who ? overwrite_each_native : overwrite_each_o2)(names, count, new_data,
                                                                OVERWRITE_BYTES) == 0);
    }
}

static void check_and_go_back(uint32_t kind, size_t count) {
    if (kind == RESCIND_FILE_CHMOD) {
        for (size_t i = 0; i < count; i++) CHECK(mode_of(names[i]) == 0600);
        CHECK(chmod_each_o2(names, count, FIRST_MODE) == 0);
    } else if (kind == RESCIND_FILE_RENAME) {
        CHECK(rename_each_o2(new_names, names, count) == 0);
    } else {
        check_data(count, new_data, OVERWRITE_BYTES);
        CHECK(overwrite_each_o2(names, count, first_data, OVERWRITE_BYTES) == 0);
    }
}

static void forward(void) {
    const uint32_t kinds[] = {RESCIND_FILE_CHMOD, RESCIND_FILE_RENAME, RESCIND_FILE_WRITE};
    const char *const rows[] = {"chmod", "rename", "4 KB overwrite / open, pwrite and close"};
    size_t count = smoke_run() ? 100 : scaled(10000);
    CHECK(mkdir("forward", 0755) == 0 && chdir("forward") == 0);
    fill_files(count, OVERWRITE_BYTES);
    files_open(false);
    report_heading("files: an operation at process durability / the bare calls");
    for (int at = 0; at < 3; at++) {
        double seconds[3][CURVE_ROUNDS];
        for (int round = 0; round < CURVE_ROUNDS; round++)
            for (int who = 0; who < 3; who++) {
                double start = now_seconds();
                go(kinds[at], who, count);
                seconds[who][round] = (now_seconds() - start) / (double)count;
                check_and_go_back(kinds[at], count);
            }
        report(rows[at], faster(median(seconds[0], CURVE_ROUNDS), median(seconds[1], CURVE_ROUNDS)),
               median(seconds[2], CURVE_ROUNDS), 0.2);
    }
    files_close();
    CHECK(chdir("..") == 0);
}

static double replace_all(int who, size_t count, const char *text) {
    rescind_file_operation *batch = calloc(count, sizeof *batch);
    CHECK(batch);
    for (size_t i = 0; i < count; i++)
        batch[i] = (rescind_file_operation){.kind = RESCIND_FILE_REPLACE,
                                            .path = names[i],
                                            .data = text,
                                            .data_bytes = strlen(text)};
    sync();
    double start = now_seconds();
    if (who == 3) {
        pid_t child = fork();
        int status;
        if (child == 0)
            _exit(execl(fs_transaction_program, "fs-transaction", "d", text, (char *)NULL));
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    } else if (who == 2) {
        CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
        CHECK_STORE(rescind_transaction_apply(transaction, batch, count));
        CHECK_STORE(rescind_transaction_commit(transaction));
    } else {
        CHECK((who ? replace_each_native : replace_each_o2)("d", names, count, text,
                                                            strlen(text)) == 0);
    }
    double seconds = now_seconds() - start;
    free(batch);
    check_data(count, text, strlen(text));
    return seconds;
}

static void replace(void) {
    size_t count = smoke_run() ? 40 : scaled(1000);
    double seconds[4][CURVE_ROUNDS], medians[4];
    CHECK(mkdir("replace", 0755) == 0 && chdir("replace") == 0);
    fill_files(count, 200);
    files_open(true);
    for (int round = 0; round < CURVE_ROUNDS; round++)
        for (int who = 0; who < 4; who++) {
            char text[201] = {0};
            seconds[who][round] = replace_all(who, count, memset(text, 'A' + 4 * round + who, 200));
        }
    for (int who = 0; who < 4; who++) medians[who] = median(seconds[who], CURVE_ROUNDS);
    report_heading("files: replace 1,000 small files at power durability");
    report("one batch / write, fsync, rename and directory fsync for each",
           faster(medians[0], medians[1]), medians[2], 5);
    report("one batch / one change set of the fs-transaction crate", medians[3], medians[2], 0);
    files_close();
    CHECK(chdir("..") == 0);
}

/* What a web request does. The baseline has no store to open. */
static void request(void) {
    int count = smoke_run() ? 5 : 300;
    rescind_file_operation operation = {.kind = RESCIND_FILE_REPLACE, .path = names[0], .data = new_data, .data_bytes = 200};
    report_heading("files: open, commit one small file, close / write, fsync and rename");
    for (int syncs = 1; syncs >= 0; syncs--) {
        double seconds[2][CURVE_ROUNDS];
        const char *level = syncs ? "power" : "process";
        CHECK(mkdir(level, 0755) == 0 && chdir(level) == 0);
        fill_files(1, 200);
        files_open(syncs), files_close();
        for (int round = 0; round < CURVE_ROUNDS; round++)
            for (int who = 0; who < 2; who++) {
                put_file(names[0], first_data, 200);
                sync();
                double start = now_seconds();
                for (int done = 0; done < count; done++) {
                    if (who == 0) {
                        CHECK(replace_each_o2("d", names, 1, new_data, 200) == 0);
                        continue;
                    }
                    files_open(syncs);
                    CHECK_STORE(rescind_store_begin(store, &transaction, NULL));
                    apply(operation);
                    CHECK_STORE(rescind_transaction_commit(transaction));
                    files_close();
                }
                seconds[who][round] = (now_seconds() - start) / count;
                check_data(1, new_data, 200);
            }
        report(syncs ? "at power durability" : "at process durability, beside the same synced baseline",
               median(seconds[0], CURVE_ROUNDS), median(seconds[1], CURVE_ROUNDS), 0);
        CHECK(chdir("..") == 0);
    }
}

int main(int count, char **arguments) {
    size_t largest = scaled(128000);
    CHECK((fs_transaction_program = realpath("build/bench/fs-transaction", NULL)) != NULL);
    CHECK((names = calloc(largest, sizeof *names)) && (new_names = calloc(largest, sizeof *names)));
    for (unsigned i = 0; i < largest; i++)
        sprintf(names[i], "d/%u", i), sprintf(new_names[i], "d/%u.new", i);
    memset(first_data, 'a', sizeof first_data), memset(new_data, 'b', sizeof new_data);
    umask(022);
    char *scratch = enter_scratch();
    if (count < 2 || strcmp(arguments[1], "replace") == 0) replace();
    if (count < 2 || strcmp(arguments[1], "request") == 0) request();
    if (count < 2 || strcmp(arguments[1], "forward") == 0) forward();
    if (count < 2 || strcmp(arguments[1], "flat") == 0) curves(largest);
    leave_scratch(scratch);
    return 0;
}

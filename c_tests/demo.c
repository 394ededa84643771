/* Truncates a relation in a real PostgreSQL pool, recovers files, and races native C. */
#include "scratch.h"
#include "skewed_pool.h"
#include "timing.h"
#include "undo_work.h"

enum { REAL_BUFFERS = 4096, ROUNDS = 7 };

/* The server's own listing of its pool. */
static void read_listing(buffer_tag *tags) {
    FILE *csv = fopen("tests/data/postgres18.buffercache.csv", "r");
    char line[200];
    CHECK(csv != NULL);
    for (int i = 0; i < REAL_BUFFERS; i++) tags[i] = EMPTY_TAG;
    while (fgets(line, sizeof line, csv)) {
        uint32_t buffer;
        buffer_tag t;
        if (sscanf(line, "%u,%u,%u,%u,%u,%u", &buffer, &t.id.tablespace, &t.id.database,
                   &t.id.relation, &t.fork, &t.block) == 6 &&
            buffer < REAL_BUFFERS)
            tags[buffer] = t;
    }
    fclose(csv);
}

/* Returns how many buffers the listing dooms, and which forks they are in. */
static size_t listed(const buffer_tag *tags, const truncation *cut, uint32_t *out,
                     unsigned *forks) {
    size_t count = 0;
    *forks = 0;
    for (uint32_t i = 0; i < REAL_BUFFERS; i++)
        if (memcmp(&tags[i].id, &cut->id, sizeof cut->id) == 0 && tags[i].fork < 3 &&
            tags[i].block >= cut->first_blocks[tags[i].fork])
            out[count++] = i, *forks |= 1u << tags[i].fork;
    return count;
}

static void truncate_in_a_real_pool(void) {
    static buffer_tag tags[REAL_BUFFERS];
    skewed_pool p = new_pool(REAL_BUFFERS);
    FILE *dump = fopen("tests/data/postgres18.descriptors", "rb");
    CHECK(dump && fread(p.descriptors, sizeof(descriptor), REAL_BUFFERS, dump) == REAL_BUFFERS);
    fclose(dump);
    read_listing(tags);

    truncation cut = {0};
    size_t most = 0;
    unsigned forks;
    for (int i = 0; i < REAL_BUFFERS; i++) {
        if (tags[i].fork != 2) continue;
        truncation other = {tags[i].id, {10, 1, 0}};
        size_t count = listed(tags, &other, p.expected, &forks);
        if (forks == 7 && count > most) most = count, cut = other;
    }
    size_t found = ask_truncate(&p, NULL, &cut, p.found, NULL);
    check_same(p.expected, listed(tags, &cut, p.expected, &forks), p.found, found);
    printf(
        "pool: truncating three forks of relation %u/%u/%u in a PostgreSQL 18 pool finds %zu of\n"
        "      %d buffers, the same as the server's own listing\n",
        cut.id.tablespace, cut.id.database, cut.id.relation, found, REAL_BUFFERS);
    free_pool(&p);
}

static void roll_back_beside_native_c(void) {
    undo_work work = new_work(smoke_run() ? 10000 : 1000000, 100, 1, 8);
    contender *const contenders[] = {chain_by_chain_o2, chain_by_chain_native, roll_back_each,
                                     recover_all};
    double m[4];
    time_contenders(&work, contenders, 4, m);
    char title[100];
    snprintf(title, sizeof title, "undo %zu changes of 8 transactions, every byte checked",
             work.records);
    report_heading(title);
    report("rescind_undo_rollback / native C", faster(m[0], m[1]), m[2], 0);
    report("rescind_undo_recover / native C, chain by chain", faster(m[0], m[1]), m[3], 0);
    free_work(&work);
}

static void time_beside_native_c(void) {
    skewed_pool p = new_pool(smoke_run() ? 16384 : 1048576);
    add_relations(&p, ROUNDS, 100);
    fill_and_scatter(&p);
    size_t size_bytes, expected, found;
    rescind_pool_index *index;
    CHECK_OK(rescind_pool_index_size(p.count, &size_bytes));
    CHECK_OK(rescind_pool_index_init(aligned_memory(size_bytes), size_bytes, &p.pool, &index));
    size_t (*const native[])(const descriptor *, uint32_t, const truncation *, uint32_t *) = {
        pass_per_fork_o2, pass_per_fork_native, one_pass_o2, one_pass_native};
    double seconds[6][ROUNDS], m[6];
    for (uint32_t round = 0; round < ROUNDS; round++) {
        truncation cut = {id_of(round), {50, 0, 0}};
        for (int i = 0; i < 4; i++)
            TIMED(seconds[i][round],
                  expected = native[i](p.descriptors, p.count, &cut, p.expected));
        for (int i = 4; i < 6; i++) {
            TIMED(seconds[i][round],
                  found = ask_truncate(&p, i == 5 ? index : NULL, &cut, p.found, NULL));
            check_same(p.expected, expected, p.found, found);
        }
    }
    for (int i = 0; i < 6; i++) m[i] = median(seconds[i], ROUNDS);
    char title[100];
    snprintf(title, sizeof title, "truncate three forks, %u descriptors", p.count);
    report_heading(title);
    report("the scan / native C, a pass per fork", faster(m[0], m[1]), m[4], 0);
    report("the scan / native C, one pass", faster(m[2], m[3]), m[4], 0);
    report("the index / native C, one pass", faster(m[2], m[3]), m[5], 0);
    free(index), free_pool(&p);
}

static void recover_from_a_kill(void) {
    enum { FILES = 2000 };
    char *root = enter_scratch(), name[16];
    for (int i = 0; i < FILES; i++) sprintf(name, "%d.conf", i), put_file(name, "old", 3);
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        rescind_transaction *transaction;
        CHECK_STORE(
            rescind_store_begin(open_store(RESCIND_DURABILITY_PROCESS, 0), &transaction, NULL));
        rescind_file_operation replace = {
            .kind = RESCIND_FILE_REPLACE, .path = name, .data = "new", .data_bytes = 3};
        for (int i = 0; i < FILES; i++) {
            sprintf(name, "%d.conf", i);
            CHECK_STORE(rescind_transaction_apply(transaction, &replace, 1));
        }
        raise(SIGKILL);
    }
    await_kill(child);
    CHECK(file_holds("0.conf", "new"));

    double start = now_seconds();
    rescind_store *store = open_store(RESCIND_DURABILITY_PROCESS, 0);
    CHECK_STORE(rescind_store_settle(store, "0.conf"));
    CHECK(file_holds("0.conf", "old"));
    double first_read = now_seconds() - start;
    CHECK_STORE(rescind_store_drain(store));
    double drained = now_seconds() - start;
    for (int i = 0; i < FILES; i++) {
        sprintf(name, "%d.conf", i);
        CHECK(file_holds(name, "old"));
    }
    printf("files: a transaction replaced %d files and was killed. The store opened and gave the\n"
           "  first one back in %.2f ms, and had restored them all after %.0f ms.\n",
           FILES, first_read * 1e3, drained * 1e3);
    CHECK_STORE(rescind_store_close(store));
    leave_scratch(root);
}

int main(void) {
    truncate_in_a_real_pool();
    recover_from_a_kill();
    roll_back_beside_native_c();
    time_beside_native_c();
    return 0;
}

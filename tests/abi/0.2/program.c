/* Written against version 0.2, and never edited: it must run with every later library.
 * It covers what 0.2 added. Its argument is an empty directory. */
#include "rescind.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__))
#define OK(call) EXPECT((call) == RESCIND_OK)

static const char *root;
static rescind_store *store;

static void fail(int line) {
    fprintf(stderr, "the 0.2 program failed at line %d\n", line);
    exit(1);
}

static FILE *open_in(const char *directory, const char *name, const char *how) {
    char path[8200];
    snprintf(path, sizeof path, "%s%s", directory, name);
    return fopen(path, how);
}

static void put(const char *directory, const char *name, char byte) {
    FILE *file = open_in(directory, name, "w");
    EXPECT(file && fputc(byte, file) == byte && fclose(file) == 0);
}

static int first_byte(const char *name) {
    FILE *file = open_in(root, name, "r");
    int byte = file ? fgetc(file) : EOF;
    EXPECT(!file || fclose(file) == 0);
    return byte;
}

static rescind_transaction *begin(uint64_t *xid) {
    rescind_transaction *transaction;
    OK(rescind_store_begin(store, &transaction, xid));
    return transaction;
}

static rescind_status apply(rescind_transaction *transaction, uint32_t kind, const char *path) {
    rescind_file_operation operation = {.kind = kind, .path = path, .mode = RESCIND_DEFAULT_MODE};
    return rescind_transaction_apply(transaction, &operation, 1);
}

static rescind_transaction *publish(char version, uint64_t *xid) {
    char staged[4097];
    rescind_transaction *transaction = begin(xid);
    OK(rescind_transaction_set_label(transaction, "upgrade"));
    OK(rescind_transaction_stage(transaction, "app", staged, sizeof staged));
    put(staged, "/main", version);
    OK(apply(transaction, RESCIND_FILE_PUBLISH, staged));
    OK(rescind_transaction_stage_file(transaction, "image", staged, sizeof staged));
    put(staged, "", version);
    OK(apply(transaction, RESCIND_FILE_PUBLISH, staged));
    return transaction;
}

static void trees(void) {
    uint64_t xid, disk_bytes;
    size_t count;
    OK(rescind_transaction_commit(publish('1', NULL)));
    rescind_transaction *transaction = publish('2', &xid);
    rescind_details details = {.size_bytes = sizeof details};
    OK(rescind_store_details(store, xid, &details));
    OK(rescind_store_disk_bytes(store, &disk_bytes));
    EXPECT(strcmp(details.label, "upgrade") == 0 && details.held_bytes < disk_bytes);
    put(root, "/app/cache", 'c');
    OK(rescind_transaction_rollback(transaction, true));
    EXPECT(first_byte("/app/main") == '1' && first_byte("/image") == '1');

    rescind_kept *kept;
    OK(rescind_store_kept(store, &kept, &count));
    EXPECT(count == 1 && strcmp(kept->path, "app/cache") == 0 && !kept->is_partial);
    OK(rescind_store_put_back(store, kept->location));
    EXPECT(first_byte("/app/cache") == 'c');
    rescind_list_free(kept);

    rescind_stuck *stuck;
    OK(apply(transaction = begin(&xid), RESCIND_FILE_RMTREE, "app"));
    put(root, "/app", 'x');
    EXPECT(rescind_transaction_rollback(transaction, true) == RESCIND_ERR_UNRESTORED);
    OK(rescind_store_stuck(store, &stuck, &count));
    EXPECT(count == 1 && stuck->xid == xid && stuck->remedy == RESCIND_REMEDY_SET_ASIDE);
    rescind_list_free(stuck);
    OK(rescind_store_set_aside(store));
    EXPECT(first_byte("/app/main") == '1');
}

static bool give_up(void *asked, uint64_t blocker) {
    (void)blocker;
    return *(bool *)asked = true;
}

static void waits(void) {
    rescind_transaction *owner = begin(NULL), *waiter = begin(NULL);
    rescind_batch batch;
    bool asked = false;
    OK(apply(owner, RESCIND_FILE_LOCK, "image"));
    OK(rescind_transaction_set_timeout(waiter, 1));
    EXPECT(apply(waiter, RESCIND_FILE_UNLINK, "image") == RESCIND_ERR_CONFLICT);
    OK(rescind_transaction_reserve(owner, 7));
    OK(rescind_transaction_set_timeout(waiter, 60000));
    rescind_set_interrupt(give_up, &asked);
    EXPECT(rescind_transaction_reserve(waiter, 7) == RESCIND_ERR_INTERRUPTED && asked);
    rescind_set_interrupt(NULL, NULL);
    OK(rescind_transaction_commit(owner));
    OK(rescind_transaction_reserve(waiter, 7));
    OK(rescind_store_pull_within(store, RESCIND_SCOPE_KEY, 8, 1, 100, &batch));
    EXPECT(batch.count == 0);
    OK(rescind_transaction_commit(waiter));
}

static void paged_file(void) {
    rescind_pages *pages;
    rescind_guard guard = {.offset = 0, .spare_offset = 20};
    uint64_t xid, size_bytes;
    size_t read_bytes;
    char byte;
    OK(rescind_store_pages(store, "table", 512, &guard, &pages));
    rescind_transaction *transaction = begin(NULL);
    OK(rescind_pages_resize(pages, transaction, 1024));
    OK(rescind_pages_write(pages, transaction, 600, "a", 1));
    OK(rescind_transaction_commit(transaction));

    OK(rescind_pages_write(pages, transaction = begin(&xid), 600, "b", 1));
    OK(rescind_pages_resize(pages, transaction, 2048));
    OK(rescind_pages_read(pages, xid, 600, &byte, 1, &read_bytes));
    EXPECT(read_bytes == 1 && byte == 'b' && first_byte("/table") == 'r');
    OK(rescind_pages_size(pages, RESCIND_VIEW_COMMITTED, &size_bytes));
    OK(rescind_transaction_rollback(transaction, false));
    OK(rescind_pages_read(pages, RESCIND_VIEW_LATEST, 600, &byte, 1, &read_bytes));
    EXPECT(size_bytes == 1024 && byte == 'a');
    OK(rescind_pages_close(pages));
}

int main(int count, char **arguments) {
    EXPECT(count == 2);
    OK(rescind_store_open(root = arguments[1], NULL, &store));
    trees();
    waits();
    paged_file();
    OK(rescind_store_close(store));
    return 0;
}

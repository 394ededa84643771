/* Changes a page, keeping its before-image, and rolls the change back. */
#include <stdio.h>
#include <string.h>

#include <rescind.h>

static char pages[2][64] = {"", "balance: 100"};

static void *lock_page(void *context, uint64_t page, size_t *page_bytes) {
    (void)context; /* an engine finds and latches the page here */
    *page_bytes = sizeof pages[page];
    return pages[page];
}

int main(void) {
    static _Alignas(RESCIND_ALIGNMENT) char memory[4096];
    rescind_undo_log *log;
    if (rescind_undo_log_init(memory, sizeof memory, &log)) return 1;

    uint64_t xid = 7, head = 0, page = 1;
    rescind_undo_new_record image = {.kind = RESCIND_KIND_PAGE_IMAGE, .keys = &page, .key_count = 1,
                                     .offset = 9, .payload = pages[page] + 9, .payload_bytes = 3};
    if (rescind_undo_log_append(log, xid, &image, &head)) return 1;
    memcpy(pages[page] + 9, "999", 3);

    rescind_undo_walk walk = {.xid = xid, .head = head};
    rescind_undo_host host = {.lock = lock_page};
    if (rescind_undo_rollback(log, &walk, &host, SIZE_MAX, NULL)) return 1;
    puts(pages[1]);
    return strcmp(pages[1], "balance: 100") != 0;
}

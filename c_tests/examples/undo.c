/* Changes a page, keeping its before-image, and rolls the change back. */
#include <stdio.h>
#include <string.h>

#include <rescind.h>

int main(void) {
    static _Alignas(RESCIND_ALIGNMENT) char memory[4096];
    static char pages[2][64] = {"", "balance: 100"};
    rescind_undo_log *log;
    if (rescind_undo_log_init(memory, sizeof memory, &log)) return 1;

    uint64_t xid = 7, head = 0, page = 1;
    rescind_undo_new_record image = {.kind = RESCIND_KIND_PAGE_IMAGE, .keys = &page, .key_count = 1,
                                     .offset = 9, .payload = pages[page] + 9, .payload_bytes = 3};
    if (rescind_undo_log_append(log, xid, &image, &head)) return 1;
    memcpy(pages[page] + 9, "999", 3);

    rescind_undo_walk walk = {.xid = xid, .head = head};
    rescind_undo_record step[64];
    size_t count, applied;
    do {
        if (rescind_undo_walk_next(log, &walk, step, 64, &count, NULL)) return 1;
        if (rescind_undo_group_by_page(step, count)) return 1;
        for (size_t at = 0; at < count; at += applied) {
            char *bytes = pages[step[at].keys[0]]; /* a real host locks the page here */
            if (rescind_undo_apply_page(step + at, count - at, bytes, 64, &applied)) return 1;
        }
    } while (count > 0);
    puts(pages[1]);
    return strcmp(pages[1], "balance: 100") != 0;
}

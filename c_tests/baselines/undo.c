#include "undo.h"

#include <string.h>
#ifdef WITHOUT_LIBXXHASH
#include "xxh3_mid_size.h"
#else
#define XXH_INLINE_ALL
#include <xxhash.h>
#endif

#include "variant.h"

enum { FIRST_POSITION = 64, PAGE_IMAGE = 1 };

typedef struct {
    uint64_t checksum;
    uint32_t size_bytes;
    uint16_t kind;
    uint8_t key_count, flags;
    uint64_t xid, previous;
    uint32_t offset, lookahead_bytes;
    uint64_t page;
} image_header;

/* The help that rescind's side has: the record that the header's hint names, the start of each
 * memory page of the next record, and the place that the next record restores. */
static inline void prefetch_ahead(const unsigned char *log, uint64_t at, const page_file *pages) {
    const image_header *image = (const image_header *)(log + at);
    for (int line = 0; line < 4; line++)
        __builtin_prefetch((void *)((uintptr_t)image - image->lookahead_bytes + 56 * line));
    if (image->previous < FIRST_POSITION || image->previous >= at || image->previous % 8) return;
    const image_header *next = (const image_header *)(log + image->previous);
    for (uint32_t within = 4096; within < image->size_bytes + 4096 && image->size_bytes >= 4096; within += 4096)
        for (int line = 0; line < 4; line++)
            __builtin_prefetch((void *)((((uintptr_t)next + within) & -4096ul) + 64 * line));
    uintptr_t first = (uintptr_t)pages->bytes + next->page * pages->page_bytes + next->offset;
    __builtin_prefetch((void *)first, 1), __builtin_prefetch((void *)(first + 64), 1);
}

/* A page stays locked for as long as consecutive records name it. */
long VARIANT(walk_chain)(const unsigned char *log, uint64_t end, uint64_t xid, uint64_t head,
                         const page_file *pages) {
    unsigned char *page = NULL;
    uint64_t locked = 0, at = head;
    long applied = 0;
    for (; at != 0; applied++) {
        if (at < FIRST_POSITION || at % 8 || at >= end || end - at < sizeof(image_header)) break;
        const image_header *image = (const image_header *)(log + at);
        if (image->size_bytes < sizeof *image || image->size_bytes > end - at) break;
        prefetch_ahead(log, at, pages);
        uint64_t checksum = XXH3_64bits(log + at + 8, image->size_bytes - 8);
        if ((checksum ^ at * 0x9E3779B97F4A7C15u) != image->checksum) break;
        if (image->previous >= at || image->xid != xid) break;
        if (image->kind != PAGE_IMAGE || image->key_count != 1 || image->page >= pages->count)
            break;
        size_t bytes = image->size_bytes - sizeof *image;
        if (image->offset + bytes > pages->page_bytes) break;
        if (!page || image->page != locked) {
            if (page) unlock_page(pages, locked);
            page = lock_page(pages, locked = image->page);
        }
        memcpy(page + image->offset, image + 1, bytes);
        at = image->previous;
    }
    if (page) unlock_page(pages, locked);
    return at == 0 ? applied : -1;
}

static inline const image_header *checked_image(const unsigned char *log, uint64_t end, uint64_t at,
                                                const page_file *pages) {
    if (at < FIRST_POSITION || at % 8 || at >= end || end - at < sizeof(image_header)) return NULL;
    const image_header *image = (const image_header *)(log + at);
    if (image->size_bytes < sizeof *image || image->size_bytes > end - at) return NULL;
    prefetch_ahead(log, at, pages);
    uint64_t checksum = XXH3_64bits(log + at + 8, image->size_bytes - 8);
    if ((checksum ^ at * 0x9E3779B97F4A7C15u) != image->checksum || image->previous >= at ||
        image->kind != PAGE_IMAGE || image->key_count != 1 || image->page >= pages->count ||
        image->offset + (image->size_bytes - sizeof *image) > pages->page_bytes)
        return NULL;
    return image;
}

/* A bit for each position serves as the priority queue: it is faster than a heap. */
long VARIANT(backward_pass)(const unsigned char *log, uint64_t end, uint64_t *heads, size_t chains,
                            uint64_t *bits, const page_file *pages) {
    unsigned char *page = NULL;
    uint64_t locked = 0;
    long applied = 0;
    for (size_t chain = 0; chain < chains; chain++) {
        if (heads[chain] >= end) return -1;
        bits[heads[chain] / 512] |= 1ul << heads[chain] / 8 % 64;
    }
    for (size_t word = end / 512 + 1; word-- > 0;)
        for (bits[0] &= ~1ul; bits[word]; bits[0] &= ~1ul, applied++) {
            int bit = 63 - __builtin_clzl(bits[word]);
            uint64_t at = word * 512 + 8 * (uint64_t)bit;
            bits[word] ^= 1ul << bit;
            const image_header *image = checked_image(log, end, at, pages);
            if (!image || image->xid - 1 >= chains || heads[image->xid - 1] != at) return -1;
            if (!page || image->page != locked) {
                if (page) unlock_page(pages, locked);
                page = lock_page(pages, locked = image->page);
            }
            memcpy(page + image->offset, image + 1, image->size_bytes - sizeof *image);
            at = heads[image->xid - 1] = image->previous;
            bits[at / 512] |= 1ul << at / 8 % 64;
        }
    if (page) unlock_page(pages, locked);
    return applied;
}

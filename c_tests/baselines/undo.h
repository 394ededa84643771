/* A plain C walker over a log that has not wrapped, with every check that rescind makes. */
#ifndef RESCIND_BASELINE_UNDO_H
#define RESCIND_BASELINE_UNDO_H

#include <stddef.h>
#include <stdint.h>

/* The host's pages. Locking one costs an atomic exchange. */
typedef struct {
    unsigned char *bytes;
    int *locks;
    size_t count, page_bytes;
} page_file;

static inline unsigned char *lock_page(const page_file *pages, uint64_t page) {
    while (__atomic_exchange_n(&pages->locks[page], 1, __ATOMIC_ACQUIRE)) continue;
    return pages->bytes + page * pages->page_bytes;
}

static inline void unlock_page(const page_file *pages, uint64_t page) {
    __atomic_store_n(&pages->locks[page], 0, __ATOMIC_RELEASE);
}

/* Returns how many images it applied, or -1 at damage. */
long walk_chain_o2(const unsigned char *log, uint64_t end, uint64_t xid, uint64_t head,
                   const page_file *);
long walk_chain_native(const unsigned char *log, uint64_t end, uint64_t xid, uint64_t head,
                       const page_file *);

/* Undoes the chains of xids 1 to `chains` together, in the log's order, and zeroes their heads.
 * `bits` is end / 512 + 1 words of zeros, and is left so. */
long backward_pass_o2(const unsigned char *log, uint64_t end, uint64_t *heads, size_t chains,
                      uint64_t *bits, const page_file *);
long backward_pass_native(const unsigned char *log, uint64_t end, uint64_t *heads, size_t chains,
                          uint64_t *bits, const page_file *);

#endif

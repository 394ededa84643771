/* SQLite's rollback journal: a header in a sector of its own, and then entries. Each is a page's
 * number, its earlier image and a checksum. Numbers are big-endian, and pages count from 1. */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

/* The header, with the offsets of its fields. */
enum { JOURNAL_HEADER_BYTES = 28, MAGIC_BYTES = 8 };
enum { ENTRIES_AT = 8, SEED_AT = 12, PAGES_AT = 16, SECTOR_BYTES_AT = 20, PAGE_BYTES_AT = 24 };

static inline uint32_t get_number(const unsigned char *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return be32toh(value);
}

static inline void put_number(unsigned char *at, uint32_t value) {
    value = htobe32(value);
    memcpy(at, &value, sizeof value);
}

static inline uint32_t entry_checksum(const unsigned char *entry, int page_bytes, uint32_t seed) {
    for (int at = page_bytes - 200; at > 0; at -= 200) seed += entry[4 + at];
    return seed;
}

/* Completes an entry whose image is in place. */
static inline void frame_entry(unsigned char *entry, uint32_t number, int page_bytes, uint32_t seed) {
    put_number(entry, number);
    put_number(entry + 4 + page_bytes, entry_checksum(entry, page_bytes, seed));
}

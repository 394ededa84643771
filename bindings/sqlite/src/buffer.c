#include "buffer.h"

#include <stdlib.h>
#include <string.h>

#include "disk.h"
#include "header.h"

/* Twice SQLite's default cache, so a transaction that fits in that never needs the store. */
#ifndef BUFFERED_BYTES
#define BUFFERED_BYTES (4 << 20)
#endif
enum { LEAST_PAGE_BYTES = 512, USUAL_PAGE_BYTES = 4096 };

static int64_t least(int64_t one, int64_t other) { return one < other ? one : other; }

buffer *new_buffer(int fd) {
    unsigned char field[2];
    struct stat base;
    if (fstat(fd, &base) != 0 || !read_at(fd, field, sizeof field, PAGE_BYTES_OFFSET)) return NULL;
    /* The largest size is written as 1. */
    int page_bytes = base.st_size == 0 ? USUAL_PAGE_BYTES : field[0] << 8 | field[1] << 16;
    if (page_bytes < LEAST_PAGE_BYTES || page_bytes & (page_bytes - 1) || page_bytes > 1 << 16)
        page_bytes = LEAST_PAGE_BYTES;
    buffer *self = malloc(sizeof *self);
    if (self)
        *self = (buffer){.fd = fd, .base = base, .page_bytes = page_bytes, .size_bytes = base.st_size,
                         .least_bytes = base.st_size};
    return self;
}

void free_buffer(buffer *self) {
    if (!self) return;
    buffer_resize(self, 0);
    free(self->pages);
    free(self);
}

/* The file is cut only after the commit, so it cannot be cut and then grow again before. */
bool buffer_has_room(const buffer *self, int size_bytes, int64_t end) {
    if (self->least_bytes < self->base.st_size && end > self->least_bytes) return false;
    return (int64_t)self->count * self->page_bytes + size_bytes <= BUFFERED_BYTES;
}

int buffered_bytes(const buffer *self, const buffered_page *page) {
    return (int)least(self->page_bytes, self->size_bytes - page->number * self->page_bytes);
}

/* Null if it has none. `*at` is where it is, or would go. */
static unsigned char *find(const buffer *self, int64_t number, size_t *at) {
    size_t low = 0, high = self->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (self->pages[middle].number < number) low = middle + 1;
        else high = middle;
    }
    *at = low;
    return low < self->count && self->pages[low].number == number ? self->pages[low].bytes : NULL;
}

static bool read_base(const buffer *self, unsigned char *into, int size_bytes, int64_t offset) {
    int64_t kept = offset < self->least_bytes ? least(size_bytes, self->least_bytes - offset) : 0;
    memset(into + kept, 0, size_bytes - kept);
    return read_at(self->fd, into, kept, offset);
}

static unsigned char *add(buffer *self, int64_t number, size_t at, bool is_overwritten) {
    if (self->count == self->capacity) {
        buffered_page *pages = reallocarray(self->pages, 2 * self->count + 8, sizeof *pages);
        if (!pages) return NULL;
        self->pages = pages;
        self->capacity = 2 * self->count + 8;
    }
    unsigned char *bytes = malloc(self->page_bytes);
    if (!bytes || !(is_overwritten || read_base(self, bytes, self->page_bytes, number * self->page_bytes)))
        return free(bytes), NULL;
    memmove(self->pages + at + 1, self->pages + at, (self->count++ - at) * sizeof *self->pages);
    self->pages[at] = (buffered_page){number, bytes};
    return bytes;
}

bool buffer_write(buffer *self, const void *bytes, int size_bytes, int64_t offset) {
    for (int done = 0, length; done < size_bytes; done += length) {
        int64_t number = (offset + done) / self->page_bytes, within = (offset + done) % self->page_bytes;
        length = (int)least(size_bytes - done, self->page_bytes - within);
        size_t at;
        unsigned char *page = find(self, number, &at);
        if (!page && !(page = add(self, number, at, length == self->page_bytes))) return false;
        memcpy(page + within, (const char *)bytes + done, length);
    }
    if (offset + size_bytes > self->size_bytes) self->size_bytes = offset + size_bytes;
    return true;
}

bool buffer_read(const buffer *self, void *into, int size_bytes, int64_t offset) {
    for (int done = 0, length; done < size_bytes; done += length) {
        int64_t within = (offset + done) % self->page_bytes;
        length = (int)least(size_bytes - done, self->page_bytes - within);
        size_t at;
        unsigned char *page = find(self, (offset + done) / self->page_bytes, &at);
        if (page) memcpy((char *)into + done, page + within, length);
        else if (!read_base(self, (unsigned char *)into + done, length, offset + done)) return false;
    }
    return true;
}

void buffer_resize(buffer *self, int64_t size_bytes) {
    self->size_bytes = size_bytes;
    self->least_bytes = least(self->least_bytes, size_bytes);
    while (self->count > 0 && self->pages[self->count - 1].number * self->page_bytes >= size_bytes)
        free(self->pages[--self->count].bytes);
    if (self->count == 0) return;
    buffered_page *last = &self->pages[self->count - 1];
    int kept = buffered_bytes(self, last);
    memset(last->bytes + kept, 0, self->page_bytes - kept);
}

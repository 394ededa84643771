/* A small transaction's writes, which wait in memory over an untouched file. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

typedef struct {
    /* From 0. */
    int64_t number;
    unsigned char *bytes;
} buffered_page;

typedef struct buffer {
    int fd;
    /* The file, as the last commit left it. */
    struct stat base;
    /* That commit's page size, whatever the transaction changes it to. */
    int page_bytes;
    /* The size now, and the least that it has been. */
    int64_t size_bytes, least_bytes;
    /* In order. */
    buffered_page *pages;
    size_t count, capacity;
} buffer;

/* These return null or false, with errno, if they fail. */
buffer *new_buffer(int fd);
bool buffer_write(buffer *self, const void *bytes, int size_bytes, int64_t offset);
/* Fills with zeros beyond the end. */
bool buffer_read(const buffer *self, void *into, int size_bytes, int64_t offset);
void buffer_resize(buffer *self, int64_t size_bytes);
void free_buffer(buffer *self);

/* Whether it can take a write of `size_bytes` that ends at `end`, or with 0 a new size. */
bool buffer_has_room(const buffer *self, int size_bytes, int64_t end);
/* How much of a page lies within the size. */
int buffered_bytes(const buffer *self, const buffered_page *page);

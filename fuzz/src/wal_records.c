/* Reads the input as a WAL record, as a stream of changes, and as the parts of one change.
 * Whatever the parser accepts must lie within the input, and name no path outside the root. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "records.h"

static void require(bool holds) {
    if (!holds) abort();
}

static void check_path(const char *path) {
    char *enclosed = malloc(strlen(path) + sizeof "//");

    sprintf(enclosed, "/%s/", path);
    require(!strstr(enclosed, "//") && !strstr(enclosed, "/./") && !strstr(enclosed, "/../"));
    free(enclosed);
}

static void check_stream(const char *at, const char *end) {
    for (Change change; parse_change(at, end - at, &change) == PARSED; at += change.size_bytes) {
        const rescind_file_operation *operation = &change.operation;
        const char *next = at + sizeof change.header;

        require(change.size_bytes <= (size_t)(end - at) && operation->path == next);
        next += strlen(operation->path) + 1;
        if (operation->other) {
            require(operation->other == next);
            next += strlen(operation->other) + 1;
        }
        require(operation->data == next && next + operation->data_bytes == at + change.size_bytes);
        check_path(operation->path);
        if (has_two_paths(operation->kind)) check_path(operation->other);
    }
}

/* Chance seldom makes three lengths agree, so the first three bytes give a kind and two of them. */
static void check_as_parts(const uint8_t *input, size_t size_bytes) {
    if (size_bytes < 3 || size_bytes - 3 < (size_t)input[1] + input[2]) return;
    ChangeHeader header = {.kind = input[0],
                           .path_bytes = input[1],
                           .other_bytes = input[2],
                           .data_bytes = size_bytes - 3 - input[1] - input[2]};
    size_t stream_bytes = sizeof header + size_bytes - 3;
    char *stream = malloc(stream_bytes);

    memcpy(stream, &header, sizeof header);
    memcpy(stream + sizeof header, input + 3, size_bytes - 3);
    check_stream(stream, stream + stream_bytes);
    free(stream);
}

void parse_and_check(const char *input, size_t size_bytes) {
    const char *end = input + size_bytes;
    Record record;

    if (parse_record(input, size_bytes, &record) == PARSED) {
        require(record.header.version == RECORD_VERSION);
        require(record.bytes > input && record.bytes + record.size_bytes == end);
        if (record.header.kind == RECORD_PIECE)
            require(record.header.offset < INT64_MAX - size_bytes);
        else
            require(record.header.kind == RECORD_NOTICE && record.size_bytes == 0);
        check_stream(record.bytes, end);
    }
    check_stream(input, end);
    check_as_parts((const uint8_t *)input, size_bytes);
}

/* Parsing the extension's WAL records, and the stream of changes that their pieces make up. */
#include "records.h"

#include <string.h>

_Static_assert(sizeof(RecordHeader) == 32 && sizeof(ChangeHeader) == 48, "the format has no padding");

Parse parse_record(const char *bytes, size_t size_bytes, Record *record) {
    RecordHeader *header = &record->header;

    if (size_bytes < sizeof header->version) return PARSE_DAMAGED;
    memcpy(&header->version, bytes, sizeof header->version);
    if (header->version > RECORD_VERSION) return PARSE_TOO_NEW;
    if (header->version == 0 || size_bytes < sizeof *header) return PARSE_DAMAGED;
    memcpy(header, bytes, sizeof *header);
    record->bytes = bytes + sizeof *header;
    record->size_bytes = size_bytes - sizeof *header;
    if (header->kind == RECORD_NOTICE) return record->size_bytes == 0 ? PARSED : PARSE_DAMAGED;
    return header->kind == RECORD_PIECE && header->offset <= INT64_MAX / 2 ? PARSED : PARSE_DAMAGED;
}

bool has_two_paths(uint32_t kind) {
    return kind == RESCIND_FILE_RENAME || kind == RESCIND_FILE_LINK;
}

static bool needs_other(uint32_t kind) {
    return has_two_paths(kind) || kind == RESCIND_FILE_SYMLINK || kind == RESCIND_FILE_SETXATTR ||
           kind == RESCIND_FILE_REMOVEXATTR;
}

static bool is_text(const char *bytes, size_t size_bytes) {
    return size_bytes > 0 && strnlen(bytes, size_bytes) == size_bytes - 1;
}

/* Relative, and with no name that is empty, a dot or two. */
static bool is_plain_path(const char *path) {
    for (size_t length;; path += length + 1) {
        length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length) return false;
        if (path[length] == '\0') return true;
    }
}

Parse parse_change(const char *bytes, size_t size_bytes, Change *change) {
    ChangeHeader *header = &change->header;

    if (size_bytes < sizeof *header) return PARSE_DAMAGED;
    memcpy(header, bytes, sizeof *header);
    change->size_bytes =
        sizeof *header + header->path_bytes + header->other_bytes + header->data_bytes;
    if (change->size_bytes > size_bytes) return PARSE_DAMAGED;

    const char *path = bytes + sizeof *header, *other = path + header->path_bytes;
    bool has_other = header->other_bytes > 0 || needs_other(header->kind);
    if (!is_text(path, header->path_bytes) || !is_plain_path(path)) return PARSE_DAMAGED;
    if (has_other && !is_text(other, header->other_bytes)) return PARSE_DAMAGED;
    if (has_two_paths(header->kind) && !is_plain_path(other)) return PARSE_DAMAGED;
    change->operation = (rescind_file_operation){.kind = header->kind,
                                                 .mode = header->mode,
                                                 .path = path,
                                                 .other = has_other ? other : NULL,
                                                 .data = other + header->other_bytes,
                                                 .data_bytes = header->data_bytes,
                                                 .offset = header->offset,
                                                 .uid = header->uid,
                                                 .gid = header->gid};
    return PARSED;
}

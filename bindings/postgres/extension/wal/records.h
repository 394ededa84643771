/* The bytes that go into the WAL, which docs/format.md describes. They are stored data.
 * This file and records.c know nothing of the server, so that they can be fuzzed. */
#ifndef RESCIND_FILES_RECORDS_H
#define RESCIND_FILES_RECORDS_H

#include "rescind.h"

#define RECORD_PREFIX "rescind_files"
#define RECORD_VERSION 1

enum { RECORD_PIECE = 1, RECORD_NOTICE };
enum { PIECE_IS_LAST = 1 };
enum { NOTICE_RESTS = 1, NOTICE_IS_EMPTY = 2 };

typedef struct {
    uint16_t version, kind;
    uint32_t flags;
    uint64_t epoch;
    /* A piece's xid, or a notice's term. */
    uint64_t subject;
    /* Where a piece's bytes belong in its transaction's stream. */
    uint64_t offset;
} RecordHeader;

typedef struct {
    RecordHeader header;
    const char *bytes;
    size_t size_bytes;
} Record;

enum { CHANGE_HAS_ALIAS = 1, CHANGE_TO_OWN_USER = 2, CHANGE_TO_OWN_GROUP = 4 };

/* A stream is a row of these, each followed by its path, its other text and its data. */
typedef struct {
    /* CRC-32C of the rest of the change. */
    uint32_t checksum;
    uint8_t kind, flags;
    uint16_t umask;
    uint32_t mode, uid, gid;
    /* What the primary found at the path afterwards. The mode is 0 if there was nothing. */
    uint32_t left_mode;
    uint64_t left_bytes;
    uint64_t offset;
    uint32_t data_bytes;
    /* With their NULs. */
    uint16_t path_bytes, other_bytes;
} ChangeHeader;

typedef struct {
    ChangeHeader header;
    /* Its pointers lead into the stream. */
    rescind_file_operation operation;
    size_t size_bytes;
} Change;

typedef enum { PARSED, PARSE_DAMAGED, PARSE_TOO_NEW } Parse;

Parse parse_record(const char *bytes, size_t size_bytes, Record *record);
/* The change at the start of `bytes`. Checking its checksum is left to the caller. */
Parse parse_change(const char *bytes, size_t size_bytes, Change *change);
/* Whether the operation's `other` is a path too. */
bool has_two_paths(uint32_t kind);

#endif

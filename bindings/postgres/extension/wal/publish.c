/* Logging a transaction's changes. They form one stream of bytes, which goes into the WAL in pieces.
 * 1. A change is added after it has succeeded, while the transaction holds its keys. So the order of
 *    commits is an order in which the changes can be made again.
 * 2. Rolling back to a savepoint logs nothing: the next piece simply starts further back.
 * 3. The last piece, which says where the stream ends, comes before the commit or PREPARE record. */
#include "wal/publish.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/stat.h>
#include <unistd.h>

#include "access/xact.h"
#include "access/xloginsert.h"
#include "common/file_perm.h"
#include "port/pg_crc32c.h"
#include "replication/message.h"

#include "base/messages.h"
#include "wal/canonical.h"
#include "wal/records.h"
#include "wal/standing.h"

#define PIECE_BYTES (256 << 10)

/* The stream's end, which is not logged yet, and where that starts. */
static char tail[PIECE_BYTES];
static size_t tail_bytes;
static uint64 tail_offset;
static bool has_logged;

/* A server without the extension passes over such a record, and so does logical decoding. */
XLogRecPtr log_record(RecordHeader header, const char *bytes, size_t size_bytes) {
    xl_logical_message message;

    memset(&message, 0, sizeof message);
    message.prefix_size = sizeof RECORD_PREFIX;
    message.message_size = sizeof header + size_bytes;
    header.version = RECORD_VERSION;
    XLogBeginInsert();
    XLogRegisterData((char *)&message, SizeOfLogicalMessage);
    XLogRegisterData(RECORD_PREFIX, sizeof RECORD_PREFIX);
    XLogRegisterData((char *)&header, sizeof header);
    if (size_bytes > 0) XLogRegisterData((char *)bytes, size_bytes);
    return XLogInsert(RM_LOGICALMSG_ID, XLOG_LOGICAL_MESSAGE);
}

static void log_tail(uint32 flags) {
    RecordHeader header = {.kind = RECORD_PIECE,
                           .flags = flags,
                           .epoch = standing->root.epoch,
                           .subject = U64FromFullTransactionId(GetTopFullTransactionId()),
                           .offset = tail_offset};

    log_record(header, tail, tail_bytes);
    tail_offset += tail_bytes;
    tail_bytes = 0;
    has_logged = true;
}

static void append(const void *bytes, size_t size_bytes) {
    for (size_t done = 0, part; done < size_bytes; done += part) {
        if (tail_bytes == sizeof tail) {
            log_tail(0);
            CHECK_FOR_INTERRUPTS();
        }
        part = Min(size_bytes - done, sizeof tail - tail_bytes);
        memcpy(tail + tail_bytes, (const char *)bytes + done, part);
        tail_bytes += part;
    }
}

uint64 stream_position(void) {
    return tail_offset + tail_bytes;
}

void rewind_stream(uint64 position) {
    tail_offset = Min(tail_offset, position);
    tail_bytes = position - tail_offset;
}

void end_stream(void) {
    if (has_logged || tail_bytes > 0) log_tail(PIECE_IS_LAST);
}

void forget_stream(void) {
    rewind_stream(0);
    has_logged = false;
}

static void append_change(ChangeHeader header, const rescind_file_operation *operation) {
    header.kind = operation->kind;
    header.mode = operation->mode;
    header.uid = operation->uid;
    header.gid = operation->gid;
    header.offset = operation->offset;
    header.data_bytes = operation->data_bytes;
    header.path_bytes = strlen(operation->path) + 1;
    header.other_bytes = operation->other ? strlen(operation->other) + 1 : 0;

    INIT_CRC32C(header.checksum);
    COMP_CRC32C(header.checksum, &header.kind, sizeof header - sizeof header.checksum);
    COMP_CRC32C(header.checksum, operation->path, header.path_bytes);
    COMP_CRC32C(header.checksum, operation->other, header.other_bytes);
    COMP_CRC32C(header.checksum, operation->data, header.data_bytes);
    FIN_CRC32C(header.checksum);
    append(&header, sizeof header);
    append(operation->path, header.path_bytes);
    append(operation->other, header.other_bytes);
    append(operation->data, header.data_bytes);
}

/* What a standby must find after the change, and what it needs to come to the same. */
static ChangeHeader describe(rescind_file_operation *operation) {
    ChangeHeader header = {.umask = pg_mode_mask};
    struct stat status;

    if (fstatat(root_descriptor(), operation->path, &status, AT_SYMLINK_NOFOLLOW) == 0) {
        header.left_mode = status.st_mode;
        header.left_bytes = S_ISDIR(status.st_mode) ? 0 : status.st_size;
        if (!S_ISDIR(status.st_mode) && status.st_nlink > 1) header.flags |= CHANGE_HAS_ALIAS;
    } else if (errno != ENOENT) {
        refuse_file(ERROR, operation->path);
    }
    if (operation->kind != RESCIND_FILE_CHOWN) return header;
    if (operation->uid == geteuid()) header.flags |= CHANGE_TO_OWN_USER;
    if (operation->gid == getegid()) header.flags |= CHANGE_TO_OWN_GROUP;
    const struct group *group = operation->gid == UINT32_MAX ? NULL : getgrgid(operation->gid);
    if (group) operation->other = group->gr_name;
    return header;
}

static bool follows_last_link(uint32 kind) {
    return kind == RESCIND_FILE_REPLACE || kind == RESCIND_FILE_WRITE || kind == RESCIND_FILE_TRUNCATE ||
           kind == RESCIND_FILE_CHMOD || kind == RESCIND_FILE_CHOWN || kind == RESCIND_FILE_SETXATTR ||
           kind == RESCIND_FILE_REMOVEXATTR;
}

static rescind_file_operation with_canonical_paths(rescind_file_operation operation) {
    operation.path = canonical_path(operation.path, follows_last_link(operation.kind));
    if (has_two_paths(operation.kind)) operation.other = canonical_path(operation.other, false);
    return operation;
}

static uint64 records_of(rescind_transaction *transaction) {
    uint64_t records;

    succeeded(rescind_transaction_records(transaction, &records), ERROR);
    return records;
}

void apply_and_publish(rescind_transaction *transaction, const rescind_file_operation *operation) {
    bool is_rename = operation->kind == RESCIND_FILE_RENAME;
    rescind_file_operation before = with_canonical_paths(*operation);
    uint64 records = is_rename ? records_of(transaction) : 0;

    succeeded(rescind_transaction_apply(transaction, operation, 1), ERROR);
    /* These changed nothing and took no key, so they might fail if they came later. */
    if (is_rename && records_of(transaction) == records) return;
    if (operation->kind == RESCIND_FILE_WRITE && operation->data_bytes == 0) return;

    rescind_file_operation after = with_canonical_paths(*operation);
    if (strcmp(before.path, after.path) != 0 ||
        (has_two_paths(after.kind) && strcmp(before.other, after.other) != 0))
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                errmsg("rescind: a link on the way to \"%s\" changed during the operation",
                       printable(operation->path).text),
                errhint("Try the transaction again."));
    ChangeHeader header = describe(&after);
    append_change(header, &after);
}

/* The spool: what replay has received and the root has not, in the store's directory.
 * 1. A transaction's stream is a file named by its xid. Each piece says where it belongs, so
 *    replaying one twice changes nothing.
 * 2. Its commit, or the rollback of a prepared one, is a second name for that file, which begins
 *    with the record's position. These names, in order, are the queue.
 * 3. Nothing is synced but at a checkpoint record. A restart replays all that came after it. */
#include "wal/spool.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "storage/fd.h"

#include "base/root.h"
#include "wal/standing.h"

#define SPOOL ".rescind/postgres.spool"
/* From this many files, one sync of the file system beats a sync of each. */
#define BULK_FILES 64
/* What a transaction costs beside its bytes. */
#define LEAST_WEIGHT_BYTES (16 << 10)

char *entry_path(Entry entry) {
    if (entry.kind == ENTRY_STREAM) return psprintf("%s/" SPOOL "/%08X", real_root, entry.xid);
    return psprintf("%s/" SPOOL "/%016llX-%X-%08X-%c", real_root, (unsigned long long)entry.point.lsn,
                    (TimeLineID)entry.point.timeline, entry.xid, entry.kind);
}

static bool parse_name(const char *name, Entry *entry) {
    unsigned long long lsn;
    TimeLineID timeline;
    char kind;

    *entry = (Entry){0};
    if (strlen(name) == 8) return sscanf(name, "%8X", &entry->xid) == 1;
    if (sscanf(name, "%16llX-%X-%8X-%c", &lsn, &timeline, &entry->xid, &kind) != 4) return false;
    entry->point = (WalPoint){lsn, timeline};
    entry->kind = kind;
    return true;
}

static int compare_entries(const void *left, const void *right) {
    XLogRecPtr first = ((const Entry *)left)->point.lsn, second = ((const Entry *)right)->point.lsn;

    return (first > second) - (first < second);
}

bool list_spool(Entry **entries, size_t *count) {
    DIR *directory = opendir(in_root(SPOOL));
    size_t capacity = 64;

    if (!directory) return false;
    *entries = palloc(capacity * sizeof(Entry));
    *count = 0;
    for (struct dirent *each; errno = 0, (each = readdir(directory));) {
        if (*count == capacity) *entries = repalloc_huge(*entries, (capacity *= 2) * sizeof(Entry));
        *count += parse_name(each->d_name, &(*entries)[*count]);
    }
    int cause = errno;
    closedir(directory);
    qsort(*entries, *count, sizeof(Entry), compare_entries);
    return (errno = cause) == 0;
}

static bool write_all(int file, const char *bytes, size_t size_bytes, off_t offset) {
    for (ssize_t written; size_bytes > 0; bytes += written, offset += written, size_bytes -= written)
        if ((written = pwrite(file, bytes, size_bytes, offset)) < 0) return false;
    return true;
}

bool write_stream(TransactionId xid, const void *bytes, size_t size_bytes, off_t offset) {
    int file = BasicOpenFile(entry_path(STREAM_OF(xid)), O_WRONLY | O_CREAT | O_CLOEXEC);

    return close_after(file, file >= 0 && write_all(file, bytes, size_bytes, offset));
}

bool read_stream_header(Entry entry, StreamHeader *header, bool *is_decided) {
    int file = BasicOpenFile(entry_path(entry), O_RDONLY | O_CLOEXEC);
    struct stat status = {0};

    *header = (StreamHeader){0};
    bool is_read = file >= 0 && read(file, header, sizeof *header) >= 0 &&
                   (!is_decided || fstat(file, &status) == 0);
    if (is_decided) *is_decided = status.st_nlink > 1;
    return close_after(file, is_read);
}

bool queue_decision(Entry decision) {
    return link(entry_path(STREAM_OF(decision.xid)), entry_path(decision)) == 0 || errno == EEXIST;
}

bool remove_entry(Entry entry) {
    return unlink(entry_path(entry)) == 0 || errno == ENOENT;
}

bool trim_spool(XLogRecPtr after) {
    Entry *entries;
    size_t count;

    if (!list_spool(&entries, &count)) return errno == ENOENT;
    for (const Entry *each = entries; each < entries + count; each++)
        if ((after == 0 || each->point.lsn > after) && !remove_entry(*each)) return false;
    pfree(entries);
    return true;
}

bool make_spool(void) {
    if (mkdir(in_root(SPOOL), S_IRWXU) != 0) return errno == EEXIST;
    return sync_directory(in_root(".rescind"), LOG);
}

static bool sync_path(const char *path, int (*sync)(int)) {
    int file = BasicOpenFile(path, O_RDONLY | O_CLOEXEC);

    return close_after(file, file >= 0 && (!enableFsync || sync(file) == 0));
}

bool sync_spool_names(void) {
    return sync_path(in_root(SPOOL), fsync);
}

bool sync_whole_root(void) {
    return sync_path(real_root, syncfs);
}

bool sync_spool(void) {
    Entry *entries;
    size_t count;

    if (!list_spool(&entries, &count)) return false;
    if (count >= BULK_FILES) return sync_whole_root();
    /* One that has gone was applied. */
    for (const Entry *each = entries; each < entries + count && each->kind == ENTRY_STREAM; each++)
        if (!sync_path(entry_path(*each), fsync) && errno != ENOENT) return false;
    return sync_spool_names();
}

int64 weight_in_backlog(uint64 stream_bytes) {
    return Max(stream_bytes, LEAST_WEIGHT_BYTES);
}

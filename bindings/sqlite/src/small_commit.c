#include "small_commit.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "buffer.h"
#include "disk.h"
#include "journal_format.h"
#include "locks.h"

enum { SECTOR_BYTES = 512, CHUNK_BYTES = 96 << 10, RUN_PAGES = 64, SEED = 0x72736364 };

static const unsigned char magic[MAGIC_BYTES] = {0xd9, 0xd5, 0x05, 0xf9, 0x20, 0xa1, 0x63, 0xd7};
/* It follows the header, where SQLite does not look. */
static const char signature[] = "rescind";

/* A playback stops at the page that has the locks, which holds no data. */
static bool needs_entry(const database *db, const buffered_page *page) {
    int64_t page_bytes = db->buffer->page_bytes;
    return page->number * page_bytes < db->buffer->base.st_size && page->number != db->pending_byte / page_bytes;
}

static bool fill_journal(const database *db, int fd, unsigned char *chunk) {
    const buffer *writes = db->buffer;
    int page_bytes = writes->page_bytes;
    uint32_t entries = 0;
    for (size_t at = 0; at < writes->count; at++) entries += needs_entry(db, &writes->pages[at]);
    memset(chunk, 0, SECTOR_BYTES);
    memcpy(chunk, magic, sizeof magic);
    put_number(chunk + ENTRIES_AT, entries);
    put_number(chunk + SEED_AT, SEED);
    put_number(chunk + PAGES_AT, (writes->base.st_size + page_bytes - 1) / page_bytes);
    put_number(chunk + SECTOR_BYTES_AT, SECTOR_BYTES);
    put_number(chunk + PAGE_BYTES_AT, page_bytes);
    memcpy(chunk + JOURNAL_HEADER_BYTES, signature, sizeof signature);

    off_t written = 0, filled = SECTOR_BYTES;
    for (const buffered_page *page = writes->pages; entries > 0;) {
        while (!needs_entry(db, page)) page++;
        if (filled + page_bytes + 8 > CHUNK_BYTES) {
            if (!write_at(fd, chunk, filled, written)) return false;
            written += filled;
            filled = 0;
        }
        struct iovec images[RUN_PAGES];
        int count = 0;
        do {
            images[count++] = (struct iovec){chunk + filled + 4, page_bytes};
            filled += page_bytes + 8;
        } while (--entries > 0 && count < RUN_PAGES && filled + page_bytes + 8 <= CHUNK_BYTES &&
                 page[count].number == page->number + count && needs_entry(db, page + count));
        if (!read_run(db->fd, images, count, page->number * page_bytes)) return false;
        for (int at = 0; at < count; at++, page++)
            frame_entry((unsigned char *)images[at].iov_base - 4, page->number + 1, page_bytes, SEED);
    }
    return write_at(fd, chunk, filled, written);
}

/* A file in its place is a cold journal, or a draft that a crash left. */
static int create(const char *path) {
    int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, fd = open(path, flags, 0600);
    return fd < 0 && errno == EEXIST && unlink(path) == 0 ? open(path, flags, 0600) : fd;
}

static int write_journal(database *db) {
    char draft[PATH_MAX];
    snprintf(draft, sizeof draft, "%s-%s", db->path, db->syncs ? "journew" : "journal");
    int fd = create(draft);
    if (fd < 0) return system_failure("making", db->journal_path);
    match_access(fd, &db->buffer->base, false);
    unsigned char *chunk = malloc(CHUNK_BYTES);
    bool is_written = chunk && fill_journal(db, fd, chunk) &&
                      (!db->syncs || (fdatasync(fd) == 0 && rename(draft, db->journal_path) == 0));
    int code = is_written ? SQLITE_OK : system_failure("writing", db->journal_path);
    free(chunk);
    close(fd);
    if (!is_written) return unlink(draft), code;
    db->has_hot_journal = true;
    return !db->syncs || sync_directory(db->directory) ? SQLITE_OK : system_failure("syncing", db->directory);
}

int write_under_journal(database *db) {
    const buffer *writes = db->buffer;
    int code = write_journal(db);
    for (size_t at = 0; code == SQLITE_OK && at < writes->count;) {
        struct iovec run[RUN_PAGES];
        int64_t first = writes->pages[at].number;
        int count = 0;
        for (; count < RUN_PAGES && at < writes->count && writes->pages[at].number == first + count; at++)
            run[count++] = (struct iovec){writes->pages[at].bytes, buffered_bytes(writes, &writes->pages[at])};
        if (!write_run(db->fd, run, count, first * writes->page_bytes)) code = system_failure("writing", db->path);
    }
    return code;
}

int remove_journal(database *db, sqlite3_int64 size_bytes) {
    if (db->syncs && fdatasync(db->fd) != 0) return system_failure("syncing", db->path);
    if (unlink(db->journal_path) != 0) return system_failure("removing", db->journal_path);
    db->has_hot_journal = false;
    if (db->syncs && !sync_directory(db->directory))
        return refuse(SQLITE_IOERR, "a power cut could still undo the change: syncing %s: %m", db->directory);
    /* The header has the size, so a tail that outlives a crash or a failure here is only waste. */
    if (size_bytes >= 0 && ftruncate(db->fd, size_bytes) != 0) system_failure("cutting", db->path), take_cause();
    return SQLITE_OK;
}

static bool put_pages_back(database *db, int fd, const unsigned char *header) {
    uint32_t page_bytes = get_number(header + PAGE_BYTES_AT);
    unsigned char *entry = malloc(page_bytes + 8);
    bool is_well = entry && ftruncate(db->fd, (off_t)get_number(header + PAGES_AT) * page_bytes) == 0;
    for (off_t at = 0; is_well && at < get_number(header + ENTRIES_AT); at++) {
        if (!(is_well = read_at(fd, entry, page_bytes + 8, SECTOR_BYTES + at * (page_bytes + 8)))) break;
        /* A journal that was cut short has not been followed by any write. */
        if (!get_number(entry) || get_number(entry + 4 + page_bytes) != entry_checksum(entry, page_bytes, SEED))
            break;
        is_well = write_at(db->fd, entry + 4, page_bytes, (get_number(entry) - 1LL) * page_bytes);
    }
    free(entry);
    return is_well;
}

static int play_back(database *db) {
    unsigned char header[JOURNAL_HEADER_BYTES + sizeof signature] = {0};
    int fd = open(db->journal_path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC), code = SQLITE_OK;
    if (fd < 0 ? errno != ENOENT : !read_at(fd, header, sizeof header, 0) && errno != EISDIR)
        code = system_failure("reading", db->journal_path);
    else if (!header[0])
        db->has_hot_journal = false;
    else if (memcmp(header + JOURNAL_HEADER_BYTES, signature, sizeof signature) != 0 ||
             get_number(header + PAGE_BYTES_AT) > 1 << 16)
        code = refuse(SQLITE_IOERR, "a crash has left %s, which journal_mode=OFF does not play back: "
                                    "open the database again", db->journal_path);
    else
        code = put_pages_back(db, fd, header) ? remove_journal(db, -1) : system_failure("restoring", db->path);
    if (fd >= 0) close(fd);
    return code;
}

int play_journal_back(database *db) {
    if (!db->has_hot_journal) return SQLITE_OK;
    if (access(db->journal_path, F_OK) != 0 && errno == ENOENT) return db->has_hot_journal = false, SQLITE_OK;
    int lock = db->lock, code = db->skips_locks ? insist_on_lock(db) : raise_lock(db, SQLITE_LOCK_EXCLUSIVE);
    if (code == SQLITE_OK) code = play_back(db);
    lower_lock(db, lock);
    return code;
}

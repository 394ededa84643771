#include "journal.h"

#include <stdlib.h>
#include <string.h>

#include "connection.h"
#include "journal_format.h"
#include "reading.h"
#include "registry.h"
#include "transaction.h"

/* A ROLLBACK of more pages makes SQLite drop its cache, rather than mend it page by page. */
#ifndef PLAYED_BACK_PAGES
#define PLAYED_BACK_PAGES 100
#endif

typedef struct {
    sqlite3_file base;
    database *db;
    /* It is on the disk, where a crash left it. */
    bool is_real;
    /* Zeros between transactions. */
    unsigned char header[JOURNAL_HEADER_BYTES];
    uint32_t *numbers;
    size_t count, capacity;
    /* Of an entry that is being written: its number, and whether its image came. */
    uint32_t next_number;
    bool has_image, has_named_super_journal;
    /* The entry that was read last, and its index plus one. */
    unsigned char *entry;
    size_t entry_read;
    sqlite3_file real[];
} journal;

const int journal_bytes = sizeof(journal);

static uint32_t field(const journal *self, int at) { return get_number(self->header + at); }

static size_t entry_bytes(const journal *self) { return field(self, PAGE_BYTES_AT) + 8; }

static sqlite3_int64 end_of(const journal *self) {
    return field(self, SECTOR_BYTES_AT) + (sqlite3_int64)(self->count * entry_bytes(self));
}

static void reset(journal *self) {
    free(self->entry);
    memset(self->header, 0, JOURNAL_HEADER_BYTES);
    self->entry = NULL;
    self->count = self->entry_read = 0;
    self->has_image = self->has_named_super_journal = self->db->is_playing_back = false;
}

static int leave_disk(journal *self) {
    if (!self->is_real) return SQLITE_OK;
    self->is_real = self->db->is_recovering = false;
    self->db->guard = GUARD_UNKNOWN;
    return REAL(self, xClose);
}

static int add_entry(journal *self) {
    if (self->count == self->capacity) {
        uint32_t *numbers = reallocarray(self->numbers, 2 * self->count + 64, sizeof *numbers);
        if (!numbers) return SQLITE_IOERR_NOMEM;
        self->numbers = numbers;
        self->capacity = 2 * self->count + 64;
    }
    self->numbers[self->count++] = self->next_number;
    return SQLITE_OK;
}

static int journal_write(sqlite3_file *file, const void *bytes, int size_bytes, sqlite3_int64 offset) {
    journal *self = (journal *)file;
    bool is_header = offset == 0 && size_bytes >= JOURNAL_HEADER_BYTES;
    if (self->is_real && !(is_header && *(const char *)bytes))
        return REAL(self, xWrite, bytes, size_bytes, offset);
    if (is_header) {
        reset(self);
        memcpy(self->header, bytes, JOURNAL_HEADER_BYTES);
        self->db->has_failed = false;
        note_writer(self->db);
        forget_rtree_writes(self->db);
        return leave_disk(self);
    }
    sqlite3_int64 within = offset - end_of(self), page_bytes = field(self, PAGE_BYTES_AT);
    bool ends_entry = self->has_image && within == 4 + page_bytes;
    if (within == 0 && size_bytes == 4) self->next_number = get_number(bytes);
    self->has_image = within == 4 && size_bytes == page_bytes;
    /* That ends a super-journal's name, which SQLite follows with a question about the size. */
    self->has_named_super_journal = size_bytes == MAGIC_BYTES;
    return ends_entry ? add_entry(self) : SQLITE_OK;
}

static int make_entry(journal *self, size_t index) {
    if (self->entry_read == index + 1) return SQLITE_OK;
    if (!self->entry && !(self->entry = malloc(entry_bytes(self)))) return SQLITE_IOERR_NOMEM;
    int page_bytes = (int)field(self, PAGE_BYTES_AT);
    sqlite3_int64 offset = (self->numbers[index] - 1LL) * page_bytes;
    self->entry_read = 0;
    int code = read_view(self->db, RESCIND_VIEW_COMMITTED, self->entry + 4, page_bytes, offset);
    if (code != SQLITE_OK && code != SQLITE_IOERR_SHORT_READ) return code;
    frame_entry(self->entry, self->numbers[index], page_bytes, field(self, SEED_AT));
    self->entry_read = index + 1;
    return SQLITE_OK;
}

/* SQLite never reads across the edge of the header or of an entry. */
static int journal_read(sqlite3_file *file, void *into, int size_bytes, sqlite3_int64 offset) {
    journal *self = (journal *)file;
    if (self->is_real) {
        int code = REAL(self, xRead, into, size_bytes, offset);
        /* That is how SQLite asks whether it is hot. With journal_mode=OFF it then leaves it there. */
        if (offset == 0 && size_bytes == 1 && *(char *)into) self->db->has_hot_journal = true;
        return code;
    }
    sqlite3_int64 in_entries = offset - field(self, SECTOR_BYTES_AT);
    memset(into, 0, size_bytes);
    if (offset + size_bytes > end_of(self)) return SQLITE_IOERR_SHORT_READ;
    if (offset + size_bytes <= JOURNAL_HEADER_BYTES) memcpy(into, self->header + offset, size_bytes);
    if (in_entries < 0) return SQLITE_OK;
    size_t within = in_entries % entry_bytes(self);
    if (within + size_bytes > entry_bytes(self))
        return refuse(SQLITE_IOERR, "this SQLite reads its journal in an unknown way");
    int code = make_entry(self, in_entries / entry_bytes(self));
    if (code == SQLITE_OK) memcpy(into, self->entry + within, size_bytes);
    return code;
}

/* A rollback starts by asking for the size. An I/O error then makes SQLite drop its cache and leave
 * recovery to the next reader, and the ROLLBACK still succeeds. But after a failure, under
 * locking_mode=EXCLUSIVE, it is that reader who asks. */
static int journal_size(sqlite3_file *file, sqlite3_int64 *size_bytes) {
    journal *self = (journal *)file;
    if (self->is_real) return REAL(self, xFileSize, size_bytes);
    bool is_rollback = self->header[0] && !self->has_named_super_journal;
    self->has_named_super_journal = false;
    *size_bytes = end_of(self);
    if (!is_rollback) return SQLITE_OK;
    abort_transaction(self->db);
    bool may_be_reader = self->db->has_failed || self->db->is_playing_back;
    if (self->count > PLAYED_BACK_PAGES && !may_be_reader && !has_readers(self->db)) {
        reset(self);
        return SQLITE_IOERR;
    }
    self->db->is_playing_back = true;
    return SQLITE_OK;
}

static int journal_truncate(sqlite3_file *file, sqlite3_int64 size_bytes) {
    journal *self = (journal *)file;
    if (self->is_real) return REAL(self, xTruncate, size_bytes);
    if (size_bytes == 0) reset(self);
    return SQLITE_OK;
}

static int journal_sync(sqlite3_file *file, int flags) {
    journal *self = (journal *)file;
    return self->is_real ? REAL(self, xSync, flags) : SQLITE_OK;
}

static int journal_close(sqlite3_file *file) {
    journal *self = (journal *)file;
    reset(self);
    free(self->numbers);
    self->db->has_closed_journal = !self->is_real;
    return leave_disk(self);
}

int no_control(sqlite3_file *file, int operation, void *argument) {
    (void)file, (void)operation, (void)argument;
    return SQLITE_NOTFOUND;
}

int is_sequential(sqlite3_file *file) {
    (void)file;
    return SQLITE_IOCAP_SEQUENTIAL;
}

int open_journal(const char *path, sqlite3_file *file, int flags, int *out_flags) {
    static const sqlite3_io_methods methods = {
        .iVersion = 1, .xClose = journal_close, .xRead = journal_read, .xWrite = journal_write,
        .xTruncate = journal_truncate, .xSync = journal_sync, .xFileSize = journal_size,
        .xFileControl = no_control, .xDeviceCharacteristics = is_sequential,
    };
    journal *self = (journal *)file;
    *self = (journal){.db = database_named(path), .is_real = !(flags & SQLITE_OPEN_CREATE)};
    if (!self->db) return real_vfs->xOpen(real_vfs, path, file, flags, out_flags);
    if (out_flags) *out_flags = flags;
    int code = self->is_real ? real_vfs->xOpen(real_vfs, path, self->real, flags, out_flags) : SQLITE_OK;
    if (code != SQLITE_OK) return code;
    self->db->is_recovering = self->is_real && flags & SQLITE_OPEN_READWRITE;
    if (self->db->is_recovering) self->db->has_hot_journal = false;
    self->base.pMethods = &methods;
    return SQLITE_OK;
}

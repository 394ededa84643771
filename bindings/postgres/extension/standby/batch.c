/* Making the changes of many streams in one store transaction.
 * Changes are sorted into waves. Those of one wave have nothing to do with each other, so they share
 * their syncs, and afterwards each path must be just as the primary left it. A run of writes to one
 * file also shares a wave, and of a run of replacements only the last is made. */
#include "standby/batch.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/hashfn.h"
#include "nodes/pg_list.h"
#include "port/pg_crc32c.h"
#include "storage/fd.h"

#include "base/messages.h"
#include "base/store.h"
#include "wal/canonical.h"
#include "wal/records.h"
#include "wal/spool.h"

/* These bound the memory that waiting changes take. */
#define MOST_STEPS 4096
#define MOST_BYTES (8 << 20)
/* Paths that share a slot only wait for each other needlessly. */
#define SLOTS (4 * MOST_STEPS)
#define GROWING ".rescind-growing"

typedef struct {
    Change change;
    uint32 wave, number;
    /* A later change of its wave has the same path. */
    bool is_continued;
} Step;

/* The last waves that work on a path, and beneath it. */
typedef struct {
    uint16 at, beneath;
    /* The number of the last step with such a path. */
    uint16 step;
    /* A file with other names may have come here. */
    bool may_gain_alias;
} Slot;

typedef struct {
    char *start;
    size_t size_bytes;
} Mapping;

static List *mappings;
static Step steps[MOST_STEPS];
static size_t step_count, step_bytes;
static Slot slots[SLOTS];
/* No later change may go into a wave up to `barrier`. */
static uint32 barrier, last_wave;

static void give_back_pages(const void *start, size_t size_bytes) {
    size_t skew = (uintptr_t)start % sysconf(_SC_PAGESIZE);

    madvise((char *)start - skew, size_bytes + skew, MADV_DONTNEED);
}

static Slot *slot_of(const char *path, size_t length) {
    return &slots[hash_bytes((const unsigned char *)path, length) % SLOTS];
}

#define EACH_DIRECTORY(slash, path) \
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))

/* What the earlier changes ask of one to this path: the wave to follow is `at`. */
static Slot demands_on(const char *path) {
    Slot sum = *slot_of(path, strlen(path));

    sum.at = Max(sum.at, sum.beneath);
    EACH_DIRECTORY(slash, path) {
        const Slot *above = slot_of(path, slash - path);

        sum.at = Max(sum.at, above->at);
        sum.may_gain_alias |= above->may_gain_alias;
    }
    return sum;
}

static void occupy(const char *path, uint32 wave, bool may_gain_alias) {
    Slot *slot = slot_of(path, strlen(path));

    slot->at = Max(slot->at, wave);
    slot->may_gain_alias |= may_gain_alias;
    EACH_DIRECTORY(slash, path) {
        slot = slot_of(path, slash - path);
        slot->beneath = Max(slot->beneath, wave);
    }
}

/* A change to a file with several names may depend on a change to any path. A replacement takes after
 * the old file, whose names the primary could no longer count. */
static bool needs_own_wave(const Change *change, Slot demands) {
    struct stat status;

    if (change->header.flags & CHANGE_HAS_ALIAS) return true;
    if (step_count > 0 && change->header.umask != steps[step_count - 1].change.header.umask) return true;
    return change->header.kind == RESCIND_FILE_REPLACE &&
           (demands.may_gain_alias ||
            (fstatat(root_descriptor(), change->operation.path, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
             status.st_nlink > 1));
}

/* The step that this change repeats, if nothing that it depends on has come since. */
static Step *repeated_step(const Change *change, Slot demands) {
    Step *last = &steps[demands.step];
    uint8 kind = change->header.kind;
    bool repeats = (kind == RESCIND_FILE_REPLACE || kind == RESCIND_FILE_WRITE) && demands.step < step_count &&
                   last->wave == demands.at && last->wave > barrier && last->change.header.kind == kind &&
                   strcmp(last->change.operation.path, change->operation.path) == 0;

    return repeats ? last : NULL;
}

static void schedule(const Change *change) {
    const rescind_file_operation *operation = &change->operation;
    bool has_two = has_two_paths(operation->kind);
    Slot demands = demands_on(operation->path);
    uint32 wave = Max(barrier, demands.at) + 1;

    if (has_two) wave = Max(wave, demands_on(operation->other).at + 1u);
    if (needs_own_wave(change, demands)) barrier = wave = last_wave + 1;
    Step *repeated = repeated_step(change, demands);
    if (repeated) {
        repeated->is_continued = true;
        wave = repeated->wave;
    }
    slot_of(operation->path, strlen(operation->path))->step = step_count;
    occupy(operation->path, wave, has_two);
    if (has_two) occupy(operation->other, wave, operation->kind == RESCIND_FILE_LINK);
    last_wave = Max(last_wave, wave);
    steps[step_count] = (Step){*change, wave, step_count, false};
    step_count++;
    step_bytes += change->size_bytes;
}

static char *described(uint32 mode, uint64 size_bytes) {
    if (mode == 0) return "nothing";
    if (S_ISDIR(mode)) return psprintf("a directory of mode %03o", mode & 0777);
    return psprintf("a %s of mode %03o and " UINT64_FORMAT " bytes", S_ISLNK(mode) ? "link" : "file",
                    mode & 0777, size_bytes);
}

static void check_result(const Change *change) {
    const ChangeHeader *header = &change->header;
    struct stat found = {0};

    if (fstatat(root_descriptor(), change->operation.path, &found, AT_SYMLINK_NOFOLLOW) != 0 &&
        errno != ENOENT)
        refuse_file(ERROR, change->operation.path);
    if (((found.st_mode ^ header->left_mode) & (S_IFMT | 0777)) != 0 ||
        (!S_ISDIR(found.st_mode) && (uint64)found.st_size != header->left_bytes))
        ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
                errmsg("rescind: the roots differ: a change left \"%s\" as %s on the primary, and as %s here",
                       printable(change->operation.path).text, described(header->left_mode, header->left_bytes),
                       described(found.st_mode, found.st_size)));
}

static void apply(const rescind_file_operation *operations, size_t count, mode_t primarys_umask) {
    mode_t own_umask = umask(primarys_umask);
    rescind_status status = rescind_transaction_apply(open_transaction, operations, count);

    umask(own_umask);
    succeeded(status, ERROR);
}

static void apply_wave(const Step *first, size_t count) {
    static rescind_file_operation operations[MOST_STEPS];
    size_t needed = 0;

    for (const Step *step = first; step < first + count; step++)
        if (!step->is_continued || step->change.header.kind != RESCIND_FILE_REPLACE)
            operations[needed++] = step->change.operation;
    apply(operations, needed, first->change.header.umask);
    for (const Step *step = first; step < first + count; step++)
        if (!step->is_continued) check_result(&step->change);
}

static int compare_steps(const void *left, const void *right) {
    const Step *first = left, *second = right;

    return first->wave != second->wave ? (int)(first->wave - second->wave)
                                       : (int)(first->number - second->number);
}

static void forget_steps(void) {
    step_count = step_bytes = barrier = last_wave = 0;
    memset(slots, 0, sizeof slots);
}

static void run_steps(void) {
    ListCell *cell;

    if (step_count == 0) return;
    qsort(steps, step_count, sizeof *steps, compare_steps);
    for (size_t start = 0, end = 0; start < step_count; start = end) {
        CHECK_FOR_INTERRUPTS();
        while (end < step_count && steps[end].wave == steps[start].wave) end++;
        apply_wave(steps + start, end - start);
    }
    forget_steps();
    foreach (cell, mappings) {
        const Mapping *mapping = lfirst(cell);

        give_back_pages(mapping->start, mapping->size_bytes);
    }
}

/* Users and groups may have other numbers here. */
static void translate_owner(Change *change) {
    rescind_file_operation *operation = &change->operation;

    if (change->header.flags & CHANGE_TO_OWN_USER) operation->uid = geteuid();
    if (change->header.flags & CHANGE_TO_OWN_GROUP) {
        operation->gid = getegid();
    } else if (operation->other) {
        const struct group *group = getgrnam(operation->other);

        if (!group)
            ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
                    errmsg("rescind: this host has no group \"%s\"", printable(operation->other).text));
        operation->gid = group->gr_gid;
    }
    operation->other = NULL;
}

#define APPLY(change, ...) apply(&(rescind_file_operation){__VA_ARGS__}, 1, (change)->header.umask)

static void write_in_parts(const Change *change, const char *path) {
    const rescind_file_operation *whole = &change->operation;

    for (size_t done = 0, part; done < whole->data_bytes; done += part) {
        const char *data = (const char *)whole->data + done;

        CHECK_FOR_INTERRUPTS();
        part = Min(whole->data_bytes - done, MOST_BYTES);
        APPLY(change, RESCIND_FILE_WRITE, .path = path, .data = data, .data_bytes = part,
              .offset = whole->offset + done);
        give_back_pages(data, part);
    }
}

/* The file grows under another name, so that a reader sees the old one or all of the new. */
static void make_in_parts(const Change *change) {
    const rescind_file_operation *whole = &change->operation;
    const char *slash = strrchr(whole->path, '/');
    const char *beside = psprintf("%.*s" GROWING, slash ? (int)(slash + 1 - whole->path) : 0, whole->path);
    struct stat status;

    if (fstatat(root_descriptor(), whole->path, &status, AT_SYMLINK_NOFOLLOW) == 0) {
        errno = EEXIST;
        if (whole->kind == RESCIND_FILE_CREATE) refuse_file(ERROR, whole->path);
        /* Replacing this link gives a file that takes after the old one. */
        APPLY(change, RESCIND_FILE_LINK, .path = beside, .other = whole->path);
    }
    APPLY(change, whole->kind, .path = beside, .mode = whole->mode);
    if (fstatat(root_descriptor(), beside, &status, 0) != 0) refuse_file(ERROR, beside);
    APPLY(change, RESCIND_FILE_CHMOD, .path = beside, .mode = S_IRUSR | S_IWUSR);
    write_in_parts(change, beside);
    APPLY(change, RESCIND_FILE_CHMOD, .path = beside, .mode = status.st_mode);
    APPLY(change, RESCIND_FILE_RENAME, .path = whole->path, .other = beside);
}

static bool is_large(const Change *change) {
    return change->header.data_bytes > MOST_BYTES &&
           change->header.path_bytes + sizeof GROWING <= RESCIND_MAX_PATH_BYTES;
}

static void add_change(Change *change) {
    if (is_large(change)) {
        run_steps();
        if (change->header.kind == RESCIND_FILE_WRITE)
            write_in_parts(change, change->operation.path);
        else
            make_in_parts(change);
        check_result(change);
        return;
    }
    if (change->header.kind == RESCIND_FILE_CHOWN) translate_owner(change);
    schedule(change);
    if (step_count == MOST_STEPS || step_bytes >= MOST_BYTES) run_steps();
}

static bool is_intact(const char *bytes, const Change *change) {
    pg_crc32c checksum;

    INIT_CRC32C(checksum);
    for (size_t done = sizeof checksum, part; done < change->size_bytes; done += part) {
        part = Min(change->size_bytes - done, MOST_BYTES);
        COMP_CRC32C(checksum, bytes + done, part);
        if (change->size_bytes > MOST_BYTES) give_back_pages(bytes + done, part);
    }
    FIN_CRC32C(checksum);
    return checksum == change->header.checksum;
}

static void refuse_damaged(const char *path) {
    ereport(ERROR, errcode(ERRCODE_DATA_CORRUPTED),
            errmsg("rescind: \"%s\" is damaged", printable(path).text));
}

static const char *map_stream(const char *path, uint64 stream_bytes) {
    Mapping *mapping = palloc(sizeof *mapping);
    int file = OpenTransientFile(path, O_RDONLY);
    struct stat status;

    if (file < 0 || fstat(file, &status) != 0) refuse_file(ERROR, path);
    mapping->size_bytes = sizeof(StreamHeader) + stream_bytes;
    if (stream_bytes > (uint64)status.st_size || mapping->size_bytes > (uint64)status.st_size)
        refuse_damaged(path);
    mapping->start = mmap(NULL, mapping->size_bytes, PROT_READ, MAP_SHARED, file, 0);
    if (mapping->start == MAP_FAILED) refuse_file(ERROR, path);
    CloseTransientFile(file);
    mappings = lappend(mappings, mapping);
    return mapping->start + sizeof(StreamHeader);
}

void add_to_batch(Entry entry, uint64 stream_bytes) {
    const char *path = entry_path(entry);
    Change change;

    if (!open_transaction) succeeded(RENEWING(rescind_store_begin(store, &open_transaction, NULL)), ERROR);
    if (stream_bytes == 0) return;
    for (const char *at = map_stream(path, stream_bytes), *end = at + stream_bytes; at < end;
         at += change.size_bytes) {
        if (parse_change(at, end - at, &change) != PARSED || !is_intact(at, &change)) refuse_damaged(path);
        add_change(&change);
    }
}

void prepare_batch(const char *gid) {
    run_steps();
    succeeded(rescind_transaction_prepare(open_transaction, gid, strlen(gid)), ERROR);
    open_transaction = NULL;
    drop_batch();
}

void drop_batch(void) {
    ListCell *cell;

    if (open_transaction) rescind_transaction_rollback(open_transaction, false);
    open_transaction = NULL;
    forget_steps();
    foreach (cell, mappings) {
        const Mapping *mapping = lfirst(cell);

        munmap(mapping->start, mapping->size_bytes);
    }
    mappings = NIL;
}

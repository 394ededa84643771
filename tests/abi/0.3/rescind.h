/* rescind: rollback and recovery for databases, without the steps that grow with size.
 * Written by cbindgen from src/ffi; edit there and run `make header`.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Read this first.
 * - pool, undo and prepared are the core. They never allocate, make a system call or start a
 *   thread, and call back only where you pass a `rescind_undo_host`. You may leave by longjmp
 *   between any two calls, but never from a callback. The core archive (librescind_core.a) holds
 *   only these; link it or the full library, not both.
 * - A core structure lives in memory that you own: ask `*_size`, provide that many bytes aligned
 *   to RESCIND_ALIGNMENT, and call `*_init`. Its handle is the address of that memory and needs no
 *   closing. The memory holds no pointers, so another process may map it anywhere and call
 *   `*_attach`. After fork, a handle to shared memory works in both processes; a handle to private
 *   memory names each process's own copy.
 * - A struct whose first field is `size_bytes` may grow: zero it, and set that field to its sizeof.
 * - The library prints nothing, its worker blocks all signals, and its descriptors close on exec.
 */
#ifndef RESCIND_H
#define RESCIND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ================================================================================================
 * Statuses and version
 *
 * Every call that can fail returns a `rescind_status`. Unless it says otherwise, a call that
 * fails has changed nothing. Any call may return RESCIND_ERR_ARGUMENT for a null pointer and
 * RESCIND_ERR_MISALIGNED for a misaligned one; the lists of errors below leave these two out.
 */

/**
 * The alignment, in bytes, of all memory given to a `*_init` or `*_attach` call.
 */
#define RESCIND_ALIGNMENT 64

/**
 * RESCIND_OK or one of the RESCIND_ERR_* values. Later versions may add values.
 */
typedef int32_t rescind_status;

/**
 * Success.
 */
#define RESCIND_OK 0

/**
 * An argument is null or out of range.
 */
#define RESCIND_ERR_ARGUMENT 1

/**
 * Memory is not aligned as the call requires.
 */
#define RESCIND_ERR_MISALIGNED 2

/**
 * Memory or an output array is too small.
 */
#define RESCIND_ERR_TOO_SMALL 3

/**
 * The input is past a stated limit.
 */
#define RESCIND_ERR_LIMIT 4

/**
 * There is no room left.
 */
#define RESCIND_ERR_FULL 5

/**
 * The memory or file does not hold the expected structure.
 */
#define RESCIND_ERR_MAGIC 6

/**
 * The structure has a version that this library does not read.
 */
#define RESCIND_ERR_VERSION 7

/**
 * Stored bytes are damaged.
 */
#define RESCIND_ERR_DAMAGED 8

/**
 * The index does not agree with the pool.
 */
#define RESCIND_ERR_MISMATCH 9

/**
 * There is no such entry.
 */
#define RESCIND_ERR_NOT_FOUND 10

/**
 * The xid is already in use.
 */
#define RESCIND_ERR_DUPLICATE_XID 11

/**
 * The GID is already in use.
 */
#define RESCIND_ERR_DUPLICATE_GID 12

/**
 * The GID is longer than 200 bytes.
 */
#define RESCIND_ERR_GID_TOO_LONG 13

/**
 * The call is not valid in the object's present state.
 */
#define RESCIND_ERR_STATE 14

/**
 * Another transaction owns the key.
 */
#define RESCIND_ERR_CONFLICT 15

/**
 * The host must first apply pending undo records.
 */
#define RESCIND_ERR_UNDO_PENDING 16

/**
 * The operation has not finished yet.
 */
#define RESCIND_ERR_NOT_READY 17

/**
 * A system call failed.
 */
#define RESCIND_ERR_IO 18

/**
 * A sync failed, so the outcome is unknown until the store is reopened.
 */
#define RESCIND_ERR_OUTCOME_UNKNOWN 19

/**
 * The store refuses writes after a failed sync; reopen it.
 */
#define RESCIND_ERR_REOPEN_NEEDED 20

/**
 * The machine restarted while the store held unsynced work.
 */
#define RESCIND_ERR_UNVOUCHED 21

/**
 * Some changes could not be undone and stay pending.
 */
#define RESCIND_ERR_UNRESTORED 22

/**
 * The path leads outside the root or into the store.
 */
#define RESCIND_ERR_OUTSIDE_ROOT 23

/**
 * This user could not undo the operation.
 */
#define RESCIND_ERR_IRREVERSIBLE 24

/**
 * The kernel or file system lacks a feature that the store needs.
 */
#define RESCIND_ERR_UNSUPPORTED 25

/**
 * The handle belongs to the process that opened it.
 */
#define RESCIND_ERR_FORKED 26

/**
 * A fault in rescind itself.
 */
#define RESCIND_ERR_INTERNAL 27

/**
 * Waiting would never end, since the owner waits for this transaction. Roll it back.
 */
#define RESCIND_ERR_DEADLOCK 28

/**
 * You ended a wait.
 */
#define RESCIND_ERR_INTERRUPTED 29

/**
 * One of your callbacks failed.
 */
#define RESCIND_ERR_HOST 30

/**
 * Describes a status. The string is static, and never null. Any thread may call this.
 */
const char *rescind_strerror(rescind_status status);

/**
 * The library's version as "MAJOR.MINOR.PATCH". The string is static. Any thread may call this.
 */
const char *rescind_version(void);

/* ================================================================================================
 * pool: one pass over the host's descriptors finds the buffers of any mix of targets
 *
 * Describe your array in a `rescind_pool`, build a query from the targets, start a cursor, and
 * call `rescind_pool_scan` until it reports fewer buffers than fit. Buffers count from 0.
 *
 * Other threads and processes may retag buffers during a scan. Every buffer that keeps a matching
 * tag throughout is reported. One that is retagged may be reported too, so recheck each under
 * your own lock. Between calls you may evict the buffers reported, or leave them.
 *
 * Only bad arguments make these calls fail, so they are safe in a critical section. They write
 * nothing but their query, cursor and outputs: a process killed inside one harms nothing shared.
 */

/**
 * The offset of a field that the descriptors lack. Such a field matches any value.
 */
#define RESCIND_POOL_ABSENT 4294967295

/**
 * The block of an empty descriptor, which matches nothing.
 */
#define RESCIND_POOL_EMPTY_BLOCK 4294967295

/**
 * The kind of target that names the blocks of `fork` from `first_block` on. To truncate several
 * forks, give a target for each.
 */
#define RESCIND_POOL_TRUNCATE 1

/**
 * The kind of target that names every block of a relation. Ignores `fork` and `first_block`.
 */
#define RESCIND_POOL_DROP_RELATION 2

/**
 * The kind of target that names every block of `database`. Ignores the other fields.
 */
#define RESCIND_POOL_DROP_DATABASE 3

/**
 * The most targets in one query.
 */
#define RESCIND_POOL_MAX_TARGETS 16777216

/**
 * This many targets always fit in RESCIND_POOL_SMALL_QUERY_BYTES.
 */
#define RESCIND_POOL_SMALL_QUERY_TARGETS 16

/**
 * The size of a query on the stack. Align it to RESCIND_ALIGNMENT.
 */
#define RESCIND_POOL_SMALL_QUERY_BYTES 2048

/**
 * A set of targets, ready to scan for.
 */
typedef struct rescind_pool_query rescind_pool_query;

/**
 * Where the 32-bit fields of a tag lie in a descriptor, in bytes. The stride (at most 1 MiB) and
 * the offsets are multiples of 4. `tablespace`, `database` and `fork` may be RESCIND_POOL_ABSENT.
 * PostgreSQL's is {64, 0, 4, 8, 12, 16}.
 */
typedef struct {
  uint32_t stride;
  uint32_t tablespace;
  uint32_t database;
  uint32_t relation;
  uint32_t fork;
  uint32_t block;
} rescind_pool_layout;

/**
 * Buffers to find. `kind` is RESCIND_POOL_TRUNCATE, RESCIND_POOL_DROP_RELATION or
 * RESCIND_POOL_DROP_DATABASE. All values compare as unsigned.
 */
typedef struct {
  uint32_t kind;
  uint32_t tablespace;
  uint32_t database;
  uint32_t relation;
  uint32_t fork;
  uint32_t first_block;
} rescind_pool_target;

/**
 * The position of one scan. Use it with one query and one pool, from start to end.
 */
typedef struct {
  /**
   * The work so far: about how many cache lines of descriptors and index have been read.
   */
  uint64_t lines_read;
  uint32_t opaque[526];
} rescind_pool_cursor;

/**
 * The host's descriptor array, at its address in this process and aligned to 4 bytes. Only the
 * fields that the layout names are read.
 */
typedef struct {
  const void *descriptors;
  uint32_t buffer_count;
  rescind_pool_layout layout;
} rescind_pool;

/**
 * Gives the bytes that a query of up to `target_count` targets needs: under 90 for each, plus a
 * constant. Any thread may call this.
 * Errors: RESCIND_ERR_LIMIT past RESCIND_POOL_MAX_TARGETS.
 */
rescind_status rescind_pool_query_size(size_t target_count, size_t *size_bytes);

/**
 * Builds a query in `memory`, for pools of this layout. Targets may repeat and overlap, and are
 * not needed afterwards. The memory may be used again for the next query; with too little for all
 * your targets, scan for them in several queries.
 * Concurrency: nothing else may use `memory` meanwhile. If killed: build it again.
 * Errors: RESCIND_ERR_ARGUMENT for a bad layout or kind; RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT.
 */
rescind_status rescind_pool_query_init(void *memory,
                                       size_t size_bytes,
                                       const rescind_pool_layout *layout,
                                       const rescind_pool_target *targets,
                                       size_t target_count,
                                       rescind_pool_query **query);

/**
 * Uses a query that another process built, so that workers can split a pass.
 * Concurrency: may run beside scans.
 * Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL, RESCIND_ERR_DAMAGED.
 */
rescind_status rescind_pool_query_attach(void *memory,
                                         size_t size_bytes,
                                         rescind_pool_query **query);

/**
 * Starts a scan of the buffers from `first_buffer` up to, but not including, `end_buffer`. The
 * part past the end of the pool is ignored, so 0 and UINT32_MAX name the whole of any pool.
 * Concurrency: one caller per cursor.
 * Errors: RESCIND_ERR_ARGUMENT if `first_buffer` is greater than `end_buffer`.
 */
rescind_status rescind_pool_cursor_init(rescind_pool_cursor *cursor,
                                        uint32_t first_buffer,
                                        uint32_t end_buffer);

/**
 * Writes the next matching buffers to `buffers`, ascending and each once, and their number to
 * `*count`. Fewer than `capacity_buffers` means that the scan has ended; further calls give 0.
 * Concurrency: one caller per cursor. Any number may share a query, and retags may go on.
 * Errors: RESCIND_ERR_ARGUMENT if `capacity_buffers` is 0, or the layout is bad or has other
 * fields than the query's; RESCIND_ERR_MAGIC if `query` is not one; RESCIND_ERR_STATE if the
 * cursor was not initialised, or is in use by an index.
 */
rescind_status rescind_pool_scan(const rescind_pool *pool,
                                 const rescind_pool_query *query,
                                 rescind_pool_cursor *cursor,
                                 uint32_t *buffers,
                                 size_t capacity_buffers,
                                 size_t *count);

/* ================================================================================================
 * pool index: the answers of the scan, without the pass
 *
 * The index needs 16 bytes a buffer, is never full, and takes no lock. Tell it of every retag with
 * `rescind_pool_index_update`. Every call takes the same pool: as many buffers and the same
 * fields as when the index was built, at whatever address this process sees them.
 */

/**
 * The most buffers that an index takes.
 */
#define RESCIND_POOL_INDEX_MAX_BUFFERS 1073741824

/**
 * An index of a pool's buffers by relation.
 */
typedef struct rescind_pool_index rescind_pool_index;

/**
 * Gives the bytes that the index of a pool needs: at most 16 a buffer, plus 4,096. Any thread may
 * call this.
 * Errors: RESCIND_ERR_LIMIT past RESCIND_POOL_INDEX_MAX_BUFFERS.
 */
rescind_status rescind_pool_index_size(uint32_t buffer_count, size_t *size_bytes);

/**
 * Builds the index of a pool, which may be empty or full, in `memory`.
 * Concurrency: nothing else may use `memory`, and no buffer may be retagged, meanwhile.
 * If killed: the memory holds no index; build it again.
 * Errors: RESCIND_ERR_ARGUMENT for a bad layout; RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT.
 */
rescind_status rescind_pool_index_init(void *memory,
                                       size_t size_bytes,
                                       const rescind_pool *pool,
                                       rescind_pool_index **index);

/**
 * Uses an index that another process built.
 * Concurrency: may run beside any call but `rescind_pool_index_init`. If killed: nothing changed.
 * Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL, RESCIND_ERR_DAMAGED.
 */
rescind_status rescind_pool_index_attach(void *memory,
                                         size_t size_bytes,
                                         rescind_pool_index **index);

/**
 * Tells the index that the descriptor of `buffer` has a new tag, or has been emptied. Call it
 * after the change, before you release that buffer's lock. It is short and never waits, so a
 * spinlock will do. A call for a buffer that has not changed does nothing.
 * Concurrency: one caller per buffer; updates of other buffers, and scans, may go on.
 * If killed: other buffers are unharmed and nobody waits. Scans may miss this buffer until it is
 * updated again, and may report it twice until the index is built again.
 * Errors: RESCIND_ERR_ARGUMENT if `buffer` is not in the pool, or the pool is not the index's;
 * RESCIND_ERR_MAGIC if `index` is not one.
 */
rescind_status rescind_pool_index_update(rescind_pool_index *index,
                                         const rescind_pool *pool,
                                         uint32_t buffer);

/**
 * As `rescind_pool_scan`, but in no particular order. It reports, once, every buffer whose update
 * returned before the first call and that keeps its matching tag throughout. A buffer that is
 * retagged meanwhile may be reported, even twice. Where a pass is cheaper (a dropped database,
 * thousands of relations, one that fills much of the pool), it makes the pass.
 * Concurrency: one caller per cursor; updates and other scans may go on. If killed: nothing shared
 * has changed.
 * Errors: those of `rescind_pool_scan`; RESCIND_ERR_ARGUMENT if the pool is not the index's.
 */
rescind_status rescind_pool_index_scan(const rescind_pool_index *index,
                                       const rescind_pool *pool,
                                       const rescind_pool_query *query,
                                       rescind_pool_cursor *cursor,
                                       uint32_t *buffers,
                                       size_t capacity_buffers,
                                       size_t *count);

/**
 * Compares the whole index with the pool, for a host's debug builds.
 * Concurrency: scans may go on; a retag meanwhile may show as a mismatch. If killed: nothing
 * changed.
 * Errors: RESCIND_ERR_MISMATCH, with `*buffer` (if not null) set to the first buffer whose update
 * is missing, or to UINT32_MAX if the index holds something that no buffer accounts for;
 * RESCIND_ERR_ARGUMENT if the pool is not the index's; RESCIND_ERR_MAGIC if `index` is not one.
 */
rescind_status rescind_pool_index_verify(const rescind_pool_index *index,
                                         const rescind_pool *pool,
                                         uint32_t *buffer);

/* ================================================================================================
 * undo: records, chains and page images
 *
 * A log in your memory holds the records of many transactions, interleaved. Each record points to
 * the previous one of its transaction. `rescind_undo_rollback`, in the next section, undoes such a
 * chain in one call. Its steps are here: walk the chain, group each step by page, and hand each
 * page to `rescind_undo_apply_page`.
 *
 * Positions only grow and are never 0. Until the log first wraps, a position is the record's byte
 * offset in your memory.
 *
 * Concurrency: the log has no lock of its own. Calls that take it as `const` may run together, and
 * beside one call that does not; those need one lock between them. A record that was read stays
 * valid until it is discarded, so discard none that another thread may be reading.
 */

/**
 * The kind of a record that holds the earlier bytes of part or all of one page.
 */
#define RESCIND_KIND_PAGE_IMAGE 1

/**
 * Kinds from this one up are yours. Those below are reserved.
 */
#define RESCIND_FIRST_HOST_KIND 256

/**
 * The most keys that one record may touch.
 */
#define RESCIND_MAX_KEYS 8

/**
 * The largest payload of one record.
 */
#define RESCIND_MAX_PAYLOAD_BYTES 1048576

/**
 * The record restores a value outright, so a store leaves out a later value record of the same
 * kind on the same key. Page images are always values.
 */
#define RESCIND_RECORD_VALUE 1

/**
 * A log: the address of its memory.
 */
typedef struct rescind_undo_log rescind_undo_log;

/**
 * A record to append.
 */
typedef struct {
  /**
   * Whatever you lock: from 1 to RESCIND_MAX_KEYS different keys. A page image has one, its page.
   */
  const uint64_t *keys;
  size_t key_count;
  const void *payload;
  size_t payload_bytes;
  /**
   * Where a page image belongs within its page. Otherwise 0.
   */
  uint32_t offset;
  uint16_t kind;
  /**
   * 0 or RESCIND_RECORD_VALUE.
   */
  uint8_t flags;
} rescind_undo_new_record;

/**
 * A record that was read and checked. Its pointers lead into the log; do not change it.
 */
typedef struct {
  uint64_t position;
  uint64_t xid;
  /**
   * The position of the chain's previous record, or 0.
   */
  uint64_t previous;
  const uint64_t *keys;
  const void *payload;
  uint32_t payload_bytes;
  uint32_t offset;
  uint16_t kind;
  uint8_t key_count;
  /**
   * For the library's use.
   */
  uint8_t reserved;
} rescind_undo_record;

/**
 * A cursor along one chain. Set the first three fields, and zero the fourth.
 */
typedef struct {
  uint64_t xid;
  /**
   * The newest record not yet yielded: after a walk to a savepoint, the chain's new head.
   */
  uint64_t head;
  /**
   * An earlier `rescind_undo_log_end`, or 0 for the whole chain.
   */
  uint64_t savepoint;
  /**
   * For the library's use.
   */
  uint64_t reserved;
} rescind_undo_walk;

/**
 * The bytes needed for `records` records of one key each, with `payload_bytes` of payload between
 * them. Each further key takes 8 bytes.
 * Errors: RESCIND_ERR_LIMIT.
 */
rescind_status rescind_undo_log_size(size_t records, size_t payload_bytes, size_t *size_bytes);

/**
 * Makes an empty log that fills `memory`. You keep the head of each chain, and recovery finds none
 * of them; see `rescind_undo_log_init_recoverable`.
 * Errors: RESCIND_ERR_TOO_SMALL below 128 bytes.
 */
rescind_status rescind_undo_log_init(void *memory, size_t size_bytes, rescind_undo_log **log);

/**
 * Takes up a log that was made earlier, or by another process.
 * Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL, RESCIND_ERR_DAMAGED.
 */
rescind_status rescind_undo_log_attach(void *memory, size_t size_bytes, rescind_undo_log **log);

/**
 * Appends a record to the chain of `xid`. `*head` is that chain's newest position, or 0 for a new
 * chain, and becomes the new record's. If killed: the record is there whole, or not at all.
 * Errors: RESCIND_ERR_FULL; RESCIND_ERR_LIMIT for too many keys or bytes; RESCIND_ERR_ARGUMENT for
 * a reserved kind, no keys, a repeated key, or a head that is not in the log.
 */
rescind_status rescind_undo_log_append(rescind_undo_log *log,
                                       uint64_t xid,
                                       const rescind_undo_new_record *record,
                                       uint64_t *head);

/**
 * The position after the newest record. Saved, it is a savepoint for every chain that
 * `rescind_undo_log_append` writes.
 */
rescind_status rescind_undo_log_end(const rescind_undo_log *log, uint64_t *position);

/**
 * Frees the space of every record before `position`, except what an unfinished transaction of a
 * recoverable log needs. If killed: it has happened or it has not.
 * Errors: RESCIND_ERR_ARGUMENT beyond the end; RESCIND_ERR_DAMAGED.
 */
rescind_status rescind_undo_log_discard(rescind_undo_log *log, uint64_t position);

/**
 * Reads and checks the record at `position`.
 * Errors: RESCIND_ERR_DAMAGED.
 */
rescind_status rescind_undo_log_read(const rescind_undo_log *log,
                                     uint64_t position,
                                     rescind_undo_record *record);

/**
 * Writes the chain's next records to `records`, newest first; `*count == 0` ends the walk.
 * If killed: nothing shared has changed.
 * Errors: RESCIND_ERR_DAMAGED for a bad checksum, or a link that points forward, outside the log
 * or into another chain. The good records before it are returned first. `*damaged_at`, unless
 * null, is then the position of the bad record or of the one that holds the bad link.
 * RESCIND_ERR_ARGUMENT if `budget_records` is 0.
 */
rescind_status rescind_undo_walk_next(const rescind_undo_log *log,
                                      rescind_undo_walk *walk,
                                      rescind_undo_record *records,
                                      size_t budget_records,
                                      size_t *count,
                                      uint64_t *damaged_at);

/**
 * Reorders one step of a walk so that the images of each page lie together, still newest first.
 * A record of another kind keeps its place, and no image crosses it. Touches only `records`.
 */
rescind_status rescind_undo_group_by_page(rescind_undo_record *records, size_t count);

/**
 * Applies the images at the front of `records` that belong to one page, and says how many they
 * were. `page` is the page that `records[0].keys[0]` names. If killed: apply them again.
 * Errors: RESCIND_ERR_ARGUMENT if the first record is no page image; RESCIND_ERR_TOO_SMALL if an
 * image reaches beyond `page_bytes`.
 */
rescind_status rescind_undo_apply_page(const rescind_undo_record *records,
                                       size_t count,
                                       void *page,
                                       size_t page_bytes,
                                       size_t *applied);

/* ================================================================================================
 * undo: rolling back in one call
 *
 * You say how to reach your pages, and rescind does the rest. It checks each record some way ahead
 * of applying it, and fetches its page meanwhile. Callbacks run on the calling thread, and none
 * runs while a page is locked but `unlock`.
 *
 * A callback must return: no longjmp or C++ exception may leave it. In PostgreSQL, wrap its body
 * in PG_TRY, keep the error with CopyErrorData, and return failure; ReThrowError once the rollback
 * has returned. Or give no `undo`, and apply your own records between calls.
 */

/**
 * How to reach your pages. Only `lock` is required, and only for page images.
 */
typedef struct {
  /**
   * Passed to each callback.
   */
  void *context;
  /**
   * Where the page probably is, or null. It takes no lock: the address is only prefetched, so it
   * may be stale. Without it, a rollback of pages that are not in the cache is much slower.
   */
  const void *(*locate)(void *context, uint64_t page);
  /**
   * Locks the page, sets `*page_bytes` to its size and returns its address; or returns null to
   * stop the call. Consecutive images of one page share a lock.
   */
  void *(*lock)(void *context, uint64_t page, size_t *page_bytes);
  /**
   * Ends a lock that succeeded.
   */
  void (*unlock)(void *context, uint64_t page);
  /**
   * Applies a record of one of your own kinds; or returns false to stop the call. Without it,
   * such a record stops the call with RESCIND_ERR_UNDO_PENDING: take it with
   * `rescind_undo_walk_next`, apply it, and call again.
   */
  bool (*undo)(void *context, const rescind_undo_record *record);
} rescind_undo_host;

/**
 * How far a call got. It is written whether or not the call succeeds.
 */
typedef struct {
  /**
   * How many records this call applied.
   */
  size_t applied;
  /**
   * After an error, the position of the record that caused it or that holds the bad link; or 0.
   */
  uint64_t stopped_at;
  /**
   * False after an error, or if the budget ran out. The same call goes on from there.
   */
  bool done;
} rescind_undo_progress;

/**
 * Undoes a chain, newest first, down to the walk's savepoint or the chain's start. It reads at most
 * `budget_records`; pass SIZE_MAX for no limit. `progress` may be null. The log is not changed.
 * Whatever the result, `walk->head` is the newest record that was not applied.
 * If killed: roll back again from the earlier head.
 * Errors: RESCIND_ERR_HOST if a callback failed; RESCIND_ERR_DAMAGED as for
 * `rescind_undo_walk_next`; RESCIND_ERR_TOO_SMALL if an image reaches beyond its page;
 * RESCIND_ERR_UNDO_PENDING; RESCIND_ERR_ARGUMENT if `budget_records` is 0.
 */
rescind_status rescind_undo_rollback(const rescind_undo_log *log,
                                     rescind_undo_walk *walk,
                                     const rescind_undo_host *host,
                                     size_t budget_records,
                                     rescind_undo_progress *progress);

/* ================================================================================================
 * undo: constant-time abort
 *
 * A tracker remembers which records are pending on each key. It works over a recoverable log, as
 * the next section shows, or over your own: to it, a position is just a number that it hands back.
 *
 * For each change, write its record, then `track` it, and only then make the change. Tracking
 * cannot be taken back, so never track a position before the record is sure to be there; in
 * particular, `rescind_undo_log_end` does not say where the next record goes. If `track` refuses a
 * record, or does not need it, leave that record out of its chain.
 *
 * To abort, call `abort`, and return to your client. Before you read or change a key, `settle` it;
 * when idle, `drain`. Both give a batch of positions: apply those records in order, then `confirm`
 * how many succeeded. Repeat until no batch comes.
 *
 * Concurrency: every call needs the tracker alone, so guard it with one lock. The lock need not be
 * held while a batch is applied. A transaction has one batch out at a time; a second caller gets
 * RESCIND_ERR_NOT_READY. If killed inside a call: make the tracker again from your log. If killed
 * with a batch out: another process confirms 0 records for it.
 */

/**
 * The most transactions that a tracker can hold, open and undrained together.
 */
#define RESCIND_TRACKER_MAX_TRANSACTIONS 65000

/**
 * A tracker: the address of its memory.
 */
typedef struct rescind_tracker rescind_tracker;

/**
 * Records to apply, and then to confirm.
 */
typedef struct {
  /**
   * Whose records they are; 0 if nothing is pending, and there is nothing to confirm.
   */
  uint64_t transaction;
  /**
   * How many positions were written. May be 0, if the budget went on settled records.
   */
  size_t count;
} rescind_tracker_batch;

/**
 * What a tracker holds.
 */
typedef struct {
  uint64_t open_transactions;
  /**
   * Aborted and not yet drained.
   */
  uint64_t aborted_transactions;
  /**
   * Records of those that are still to be applied.
   */
  uint64_t pending_records;
  /**
   * The lowest position that any transaction may need, or UINT64_MAX. The log before it is free.
   */
  uint64_t oldest_position;
} rescind_tracker_summary;

/**
 * The bytes needed for `transactions` transactions whose records have `keys` keys in all: about
 * 128 for each transaction and 104 for each key.
 * Errors: RESCIND_ERR_ARGUMENT for a 0; RESCIND_ERR_LIMIT.
 */
rescind_status rescind_tracker_size(uint32_t transactions, uint32_t keys, size_t *size_bytes);

/**
 * Makes an empty tracker. If clients choose the keys, `seed` should be random.
 * Errors: those of `rescind_tracker_size`; RESCIND_ERR_TOO_SMALL.
 */
rescind_status rescind_tracker_init(void *memory,
                                    size_t size_bytes,
                                    uint32_t transactions,
                                    uint32_t keys,
                                    uint64_t seed,
                                    rescind_tracker **tracker);

/**
 * Takes up a tracker that was made earlier, or by another process.
 * Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL.
 */
rescind_status rescind_tracker_attach(void *memory, size_t size_bytes, rescind_tracker **tracker);

/**
 * Begins a transaction, and reserves the room that its abort will need. `*transaction` names it
 * in the calls below, and is never 0.
 * Errors: RESCIND_ERR_FULL if every slot is open or undrained.
 */
rescind_status rescind_tracker_begin(rescind_tracker *tracker, uint64_t xid, uint64_t *transaction);

/**
 * Enters the record that you have written, or reserved room for, at `position`, and takes its keys.
 * A non-zero `value` names what the record restores outright, such as a whole page. If the key's
 * newest record restores the same value and no savepoint lies between, `*needed` is false and the
 * record is not entered.
 * Errors: RESCIND_ERR_CONFLICT if an open transaction owns a key; RESCIND_ERR_UNDO_PENDING if one
 * must first be settled; RESCIND_ERR_FULL; RESCIND_ERR_LIMIT; RESCIND_ERR_STATE unless the
 * transaction is open with no batch out.
 */
rescind_status rescind_tracker_track(rescind_tracker *tracker,
                                     uint64_t transaction,
                                     uint64_t position,
                                     const uint64_t *keys,
                                     size_t key_count,
                                     uint32_t value,
                                     bool *needed);

/**
 * The xid of the transaction, open or aborted, that has a pending record on `key`.
 * Errors: RESCIND_ERR_NOT_FOUND if there is none.
 */
rescind_status rescind_tracker_owner(rescind_tracker *tracker, uint64_t key, uint64_t *xid);

/**
 * Marks a point to unwind to. `*savepoint` is never 0.
 * Errors: RESCIND_ERR_STATE unless the transaction is open with no batch out.
 */
rescind_status rescind_tracker_savepoint(rescind_tracker *tracker,
                                         uint64_t transaction,
                                         uint64_t *savepoint);

/**
 * Ends the transaction and frees its keys, in constant time.
 * Errors: RESCIND_ERR_STATE unless the transaction is open with no batch out.
 */
rescind_status rescind_tracker_commit(rescind_tracker *tracker, uint64_t transaction);

/**
 * Aborts in constant time. `*deferred` is true for a chain of more than `threshold_records`, which
 * settling and draining will undo. Otherwise undo it now, with `rescind_tracker_unwind`.
 * Errors: RESCIND_ERR_STATE unless the transaction is open. Never for lack of room.
 */
rescind_status rescind_tracker_abort(rescind_tracker *tracker,
                                     uint64_t transaction,
                                     uint64_t threshold_records,
                                     bool *deferred);

/**
 * The next records to apply before `key` is read or changed.
 * Errors: RESCIND_ERR_NOT_READY; RESCIND_ERR_ARGUMENT if `budget_records` is 0.
 */
rescind_status rescind_tracker_settle(rescind_tracker *tracker,
                                      uint64_t key,
                                      uint64_t *positions,
                                      size_t budget_records,
                                      rescind_tracker_batch *batch);

/**
 * The next records of one transaction: back to `savepoint`, or with 0 to its start.
 * Errors: RESCIND_ERR_NOT_READY; RESCIND_ERR_ARGUMENT if `budget_records` is 0.
 */
rescind_status rescind_tracker_unwind(rescind_tracker *tracker,
                                      uint64_t transaction,
                                      uint64_t savepoint,
                                      uint64_t *positions,
                                      size_t budget_records,
                                      rescind_tracker_batch *batch);

/**
 * The next records of any aborted transaction. Transactions take turns.
 * Errors: RESCIND_ERR_NOT_READY if each has a batch out; RESCIND_ERR_ARGUMENT if `budget_records`
 * is 0.
 */
rescind_status rescind_tracker_drain(rescind_tracker *tracker,
                                     uint64_t *positions,
                                     size_t budget_records,
                                     rescind_tracker_batch *batch);

/**
 * Closes the transaction's batch: its first `applied` records are settled, and the rest stay
 * pending. An aborted transaction ends with its last record.
 * Errors: RESCIND_ERR_STATE if no batch is out; RESCIND_ERR_ARGUMENT if it has fewer records.
 */
rescind_status rescind_tracker_confirm(rescind_tracker *tracker,
                                       uint64_t transaction,
                                       size_t applied);

/**
 * Counts what the tracker holds, in time proportional to the transactions.
 */
rescind_status rescind_tracker_summarize(rescind_tracker *tracker,
                                         rescind_tracker_summary *summary);

/* ================================================================================================
 * undo: transactions and recovery
 *
 * A recoverable log keeps a table of its unfinished transactions, so after a crash it alone says
 * what to undo. Call `begin`, then `write` before each change, then `commit`. To roll back:
 * - At once: take the `chain_of` the transaction, give its walk to `rescind_undo_rollback`, and say
 *   `rolled_back`. Then go on from the savepoint, or `abort`.
 * - In constant time, with a tracker: `abort`. Later, give each batch from `rescind_tracker_settle`,
 *   `_drain` or `_unwind` to `apply`, and `confirm` it.
 *
 * After a crash, attach the log and call `find_unfinished`. Then `recover` and say `rolled_back`,
 * or let it fill a tracker and start new work at once.
 *
 * `tracker` may be null, but a transaction takes the same one in every call. A tracker serves one
 * log, and needs as many transactions. Its own `begin`, `track`, `commit`, `abort` and `confirm`
 * then give RESCIND_ERR_STATE. One lock must guard the tracker and the calls that change the log.
 *
 * If killed: each call has happened or it has not, and `find_unfinished` comes next. Records that
 * were applied but not yet recorded are applied again, so your own kinds must bear that.
 *
 * To survive a power cut too, keep a copy of the log's memory on disk. Its front is the first
 * 64 + 128 * transactions bytes, and position P lies at front + (P - front) % (size - front), for a
 * size that is a multiple of 8. Write and sync the new records first, and then the front, before
 * any page that they protect. Sync the pages before `commit`, `rolled_back` or `confirm`, and the
 * log after them. Discard only when the copy is up to date.
 */

/**
 * The most transactions that a log's table can hold, open and undrained together.
 */
#define RESCIND_UNDO_MAX_TRANSACTIONS 65000

/**
 * A transaction's records that are still to be undone. Only rescind's calls may change it.
 */
typedef struct {
  uint64_t transaction;
  rescind_undo_walk walk;
  /**
   * For the library's use.
   */
  uint64_t reserved;
} rescind_undo_chain;

/**
 * As `rescind_undo_log_size`, with 128 more bytes for each transaction and 48 for each record.
 * Errors: RESCIND_ERR_LIMIT; RESCIND_ERR_ARGUMENT for no transactions.
 */
rescind_status rescind_undo_log_size_recoverable(uint32_t transactions,
                                                 size_t records,
                                                 size_t payload_bytes,
                                                 size_t *size_bytes);

/**
 * Makes an empty log that fills `memory`, with a table for `transactions` unfinished ones.
 * If killed: new memory still holds no log.
 * Errors: RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT; RESCIND_ERR_ARGUMENT for no transactions.
 */
rescind_status rescind_undo_log_init_recoverable(void *memory,
                                                 size_t size_bytes,
                                                 uint32_t transactions,
                                                 rescind_undo_log **log);

/**
 * Begins a transaction. `*transaction` names it in the calls below, and is never 0.
 * Errors: RESCIND_ERR_FULL; RESCIND_ERR_STATE if the log is not recoverable, or the tracker has been
 * used without it.
 */
rescind_status rescind_undo_begin(rescind_undo_log *log,
                                  rescind_tracker *tracker,
                                  uint64_t xid,
                                  uint64_t *transaction);

/**
 * Appends a record to the transaction's chain and takes its keys: both, or neither. A tracker
 * leaves out a value record that the key's newest record makes pointless, and reserves 48 bytes
 * of the log for each key of any other.
 * Errors: those of `rescind_undo_log_append` and `rescind_tracker_track`.
 */
rescind_status rescind_undo_write(rescind_undo_log *log,
                                  rescind_tracker *tracker,
                                  uint64_t transaction,
                                  const rescind_undo_new_record *record);

/**
 * Marks a point to roll back to, for `rescind_undo_chain_of`.
 * Errors: RESCIND_ERR_STATE unless the transaction is open with no batch out.
 */
rescind_status rescind_undo_savepoint(rescind_undo_log *log,
                                      rescind_tracker *tracker,
                                      uint64_t transaction,
                                      uint64_t *savepoint);

/**
 * Records the commit, and frees the transaction's keys. One that `rescind_undo_find_unfinished`
 * gave as a chain may commit too, if you know from elsewhere that it did.
 * Errors: RESCIND_ERR_STATE if it has aborted or ended, or has a batch out. Never for lack of room.
 */
rescind_status rescind_undo_commit(rescind_undo_log *log,
                                   rescind_tracker *tracker,
                                   uint64_t transaction);

/**
 * Aborts in constant time. The transaction ends once the undo of all its records is recorded.
 * Errors: RESCIND_ERR_STATE unless the transaction is open. Never for lack of room.
 */
rescind_status rescind_undo_abort(rescind_undo_log *log,
                                  rescind_tracker *tracker,
                                  uint64_t transaction);

/**
 * The transaction's records since `savepoint`, or with 0 all of them.
 * Errors: RESCIND_ERR_STATE if it has ended, as an abort with no records does, or has aborted with
 * a tracker; RESCIND_ERR_ARGUMENT if `savepoint` is not from `rescind_undo_savepoint`.
 */
rescind_status rescind_undo_chain_of(const rescind_undo_log *log,
                                     uint64_t transaction,
                                     uint64_t savepoint,
                                     rescind_undo_chain *chain);

/**
 * Records how far the undo of each chain has got, so that it is never repeated. Call it once those
 * pages are durable, and before anything else changes them.
 * Errors: RESCIND_ERR_STATE if a transaction has changed since its chain was taken; the chains
 * before it are recorded. Never for lack of room.
 */
rescind_status rescind_undo_rolled_back(rescind_undo_log *log,
                                        rescind_tracker *tracker,
                                        rescind_undo_chain *chains,
                                        size_t count);

/**
 * Applies a tracker's batch, in order. It needs no lock on the log or the tracker.
 * Errors: those of `rescind_undo_rollback`. A record of another transaction is never applied: it
 * gives RESCIND_ERR_DAMAGED. `progress->applied` is the number to confirm, also after an error.
 */
rescind_status rescind_undo_apply(const rescind_undo_log *log,
                                  uint64_t transaction,
                                  const uint64_t *positions,
                                  size_t count,
                                  const rescind_undo_host *host,
                                  rescind_undo_progress *progress);

/**
 * Closes the transaction's batch, and records that its first `applied` records are undone. Call it
 * once their pages are durable.
 * Errors: those of `rescind_tracker_confirm`. Never for lack of room.
 */
rescind_status rescind_undo_confirm(rescind_undo_log *log,
                                    rescind_tracker *tracker,
                                    uint64_t transaction,
                                    size_t applied);

/**
 * Finds the transactions that had not ended; `*count` is how many. Call it after a crash, with the
 * log to yourself. A chain that `rescind_undo_log_append` wrote is never found.
 * With no tracker, it writes them to `chains`, and reads none of their records. With one, it
 * empties the tracker and enters them as aborted; `chains` is not used.
 * Errors: RESCIND_ERR_DAMAGED, with the position in `*damaged_at` unless that is null;
 * RESCIND_ERR_TOO_SMALL if they exceed `capacity`. With a tracker, RESCIND_ERR_FULL or
 * RESCIND_ERR_UNDO_PENDING if they were written without one and do not fit: call again with none.
 */
rescind_status rescind_undo_find_unfinished(rescind_undo_log *log,
                                            rescind_tracker *tracker,
                                            rescind_undo_chain *chains,
                                            size_t capacity,
                                            size_t *count,
                                            uint64_t *damaged_at);

/**
 * `rescind_undo_rollback` for many chains at once, which is faster than one after another. Threads
 * share the work by each taking a part of the array.
 */
rescind_status rescind_undo_recover(const rescind_undo_log *log,
                                    rescind_undo_chain *chains,
                                    size_t count,
                                    const rescind_undo_host *host,
                                    size_t budget_records,
                                    rescind_undo_progress *progress);

/* ================================================================================================
 * prepared: replaying two-phase commit from memory
 *
 * A table of the open prepared transactions, found by xid or by global identifier (GID) in
 * constant time. Each entry says where its state lies in your log. Replay only adds and removes
 * entries; a checkpoint tells you which have lived long enough to need spilling.
 *
 * Concurrency: the table takes no lock. Guard it with one reader-writer lock, held shared for
 * calls that take a const table and exclusive for the others. You may release it between any
 * two calls, also during a checkpoint.
 *
 * If killed: a call that takes a const table has changed nothing. Another call has either taken
 * effect, or not, or left the table marked as damaged, so that every later call fails until you
 * initialise and refill it. Exceptions are stated below.
 *
 * Errors: any call may also return RESCIND_ERR_MAGIC or RESCIND_ERR_VERSION if `table` is not a
 * table, and RESCIND_ERR_DAMAGED if it is damaged.
 */

/**
 * The longest GID. A GID is any bytes, and may be empty.
 */
#define RESCIND_MAX_GID_BYTES 200

/**
 * The most entries that a table can hold.
 */
#define RESCIND_PREPARED_MAX_CAPACITY 268435456

/**
 * Stage: the xid and the GID are claimed, and the log positions are not known yet.
 */
#define RESCIND_PREPARED_RESERVED 1

/**
 * Stage: the state is in your log only.
 */
#define RESCIND_PREPARED_LOGGED 2

/**
 * Stage: a checkpoint has yielded the entry and was not confirmed, so a copy may exist.
 */
#define RESCIND_PREPARED_OFFERED 3

/**
 * Stage: the state is durable outside your log.
 */
#define RESCIND_PREPARED_SPILLED 4

/**
 * A table of prepared transactions.
 */
typedef struct rescind_prepared rescind_prepared;

/**
 * What an entry held when it was removed. To learn its GID, find it first.
 */
typedef struct {
  uint64_t start;
  uint64_t end;
  uint64_t host_word;
  /**
   * After RESCIND_PREPARED_OFFERED or _SPILLED, you may have spilled state to delete.
   */
  uint32_t stage;
} rescind_prepared_removed;

/**
 * A copy of one entry, which stays valid whatever happens to the table.
 */
typedef struct {
  uint64_t xid;
  /**
   * The log position where its state starts. With `end`, 0 if it is not known.
   */
  uint64_t start;
  /**
   * The log position just past its state.
   */
  uint64_t end;
  /**
   * Whatever you like.
   */
  uint64_t host_word;
  /**
   * RESCIND_PREPARED_RESERVED, _LOGGED, _OFFERED or _SPILLED.
   */
  uint32_t stage;
  uint32_t gid_bytes;
  /**
   * `gid_bytes` bytes and then a NUL; the rest is not written.
   */
  char gid[208];
} rescind_prepared_entry;

/**
 * The memory that a table of `capacity` entries needs: at most 304 bytes each, and a constant.
 * Any thread may call this. Errors: RESCIND_ERR_LIMIT above RESCIND_PREPARED_MAX_CAPACITY.
 */
rescind_status rescind_prepared_size(size_t capacity, size_t *size_bytes);

/**
 * Makes an empty table in `memory`. Clients choose GIDs, so `seed` should be random and secret.
 * Nothing else may use the memory meanwhile. If killed: call it again.
 * Errors: RESCIND_ERR_LIMIT, RESCIND_ERR_TOO_SMALL.
 */
rescind_status rescind_prepared_init(void *memory,
                                     size_t size_bytes,
                                     size_t capacity,
                                     uint64_t seed,
                                     rescind_prepared **table);

/**
 * Finds the table in memory that was initialised before, perhaps at another address. It needs no
 * lock and changes nothing. Errors: RESCIND_ERR_TOO_SMALL.
 */
rescind_status rescind_prepared_attach(void *memory, size_t size_bytes, rescind_prepared **table);

/**
 * Adds an entry. `stage` is RESCIND_PREPARED_LOGGED; or _RESERVED, to claim the GID before the
 * positions are known; or _SPILLED, for state found at start-up. Pass 0 for unknown positions.
 * Errors, in this order: RESCIND_ERR_GID_TOO_LONG; RESCIND_ERR_ARGUMENT if `start` is past `end`
 * or the stage is another; RESCIND_ERR_DUPLICATE_XID; RESCIND_ERR_DUPLICATE_GID; RESCIND_ERR_FULL.
 */
rescind_status rescind_prepared_add(rescind_prepared *table,
                                    uint64_t xid,
                                    const void *gid,
                                    size_t gid_bytes,
                                    uint64_t start,
                                    uint64_t end,
                                    uint64_t host_word,
                                    uint32_t stage);

/**
 * Adds an entry met in recovery, where the log overlaps what was spilled. Unlike
 * rescind_prepared_add, it accepts a GID that is in use, and an entry that is already here as
 * spilled (the same xid and GID, and the same positions or none) stays as it is.
 * Errors: those of rescind_prepared_add, except RESCIND_ERR_DUPLICATE_GID.
 */
rescind_status rescind_prepared_replay(rescind_prepared *table,
                                       uint64_t xid,
                                       const void *gid,
                                       size_t gid_bytes,
                                       uint64_t start,
                                       uint64_t end,
                                       uint64_t host_word,
                                       uint32_t stage);

/**
 * Removes an entry, and describes it in `removed` unless that is null.
 * Errors: RESCIND_ERR_NOT_FOUND.
 */
rescind_status rescind_prepared_remove(rescind_prepared *table,
                                       uint64_t xid,
                                       rescind_prepared_removed *removed);

/**
 * Copies the entry with this xid to `entry`, unless that is null. Errors: RESCIND_ERR_NOT_FOUND.
 */
rescind_status rescind_prepared_find_xid(const rescind_prepared *table,
                                         uint64_t xid,
                                         rescind_prepared_entry *entry);

/**
 * Copies the entry with this GID to `entry`, unless that is null. If replay repeated the GID, it
 * is the last one added. Errors: RESCIND_ERR_NOT_FOUND, RESCIND_ERR_GID_TOO_LONG.
 */
rescind_status rescind_prepared_find_gid(const rescind_prepared *table,
                                         const void *gid,
                                         size_t gid_bytes,
                                         rescind_prepared_entry *entry);

/**
 * Gives a reserved entry its log positions, which makes it logged. Errors: RESCIND_ERR_ARGUMENT
 * if `start` is past `end`; RESCIND_ERR_NOT_FOUND; RESCIND_ERR_STATE if it is not reserved.
 */
rescind_status rescind_prepared_set_positions(rescind_prepared *table,
                                              uint64_t xid,
                                              uint64_t start,
                                              uint64_t end);

/**
 * Changes an entry's host word. Errors: RESCIND_ERR_NOT_FOUND.
 */
rescind_status rescind_prepared_set_host_word(rescind_prepared *table,
                                              uint64_t xid,
                                              uint64_t host_word);

/* ================================================================================================
 * prepared: checkpoints
 *
 * Begin one, write the state of each entry that it yields, sync, and confirm. The table's rules of
 * concurrency, and its errors, apply here too.
 */

/**
 * A checkpoint's progress. It needs no closing.
 */
typedef struct {
  uint64_t opaque[3];
} rescind_prepared_checkpoint;

/**
 * Starts a checkpoint, and ends any earlier one that was not confirmed. Entries may be added and
 * removed while it runs, but each whose state ends at or before `redo` must have its positions
 * by now. To give a checkpoint up, forget it: the next one offers its entries again.
 */
rescind_status rescind_prepared_checkpoint_begin(rescind_prepared *table,
                                                 uint64_t redo,
                                                 rescind_prepared_checkpoint *checkpoint);

/**
 * Copies out the next unspilled entries whose state ends at or before the redo point, in no set
 * order; `*count == 0` means that there are no more. If killed: some are marked as offered.
 * Errors: RESCIND_ERR_ARGUMENT if `capacity` is 0; RESCIND_ERR_STATE if the checkpoint has ended.
 */
rescind_status rescind_prepared_checkpoint_next(rescind_prepared *table,
                                                rescind_prepared_checkpoint *checkpoint,
                                                rescind_prepared_entry *entries,
                                                size_t capacity,
                                                size_t *count);

/**
 * Marks as spilled the entries that the checkpoint yielded and that are still here, and ends it.
 * Call it once their state is synced. `spilled`, unless null, receives how many were marked.
 * If killed: some are marked, and the next checkpoint offers the others again.
 * Errors: RESCIND_ERR_STATE if the checkpoint has ended.
 */
rescind_status rescind_prepared_checkpoint_confirm(rescind_prepared *table,
                                                   const rescind_prepared_checkpoint *checkpoint,
                                                   size_t *spilled);

/* ================================================================================================
 * prepared: promotion, and lines for your log
 *
 * The table's rules of concurrency, and its errors, apply to each call that takes one.
 */

/**
 * Room for any line that a `rescind_prepared_format_*` call writes, with its NUL.
 */
#define RESCIND_PREPARED_LINE_BYTES 1024

/**
 * The counts of a table, and what it holds back.
 */
typedef struct {
  /**
   * All entries.
   */
  uint64_t count;
  /**
   * Those that are spilled.
   */
  uint64_t spilled;
  /**
   * Those that are reserved. The rest are in the log.
   */
  uint64_t reserved;
  /**
   * The least xid of any entry; UINT64_MAX if there is none.
   */
  uint64_t oldest_xid;
  /**
   * The least start of any logged or offered entry; UINT64_MAX if there is none.
   */
  uint64_t oldest_position;
} rescind_prepared_summary;

/**
 * Writes every xid in log order, for promotion: by start and then by xid, with reserved entries
 * last. It takes O(n log n) time. `*count` receives the number of entries, also when the array is
 * too small, so a `capacity` of 0 counts them in constant time. Errors: RESCIND_ERR_TOO_SMALL.
 */
rescind_status rescind_prepared_list(const rescind_prepared *table,
                                     uint64_t *xids,
                                     size_t capacity,
                                     size_t *count);

/**
 * Sums up the table, in one pass over the slots that have ever been used.
 */
rescind_status rescind_prepared_summarize(const rescind_prepared *table,
                                          rescind_prepared_summary *summary);

/**
 * Writes a line for your log, such as "3 prepared transactions: 1 spilled, 2 in the log". Any
 * thread may call this. Errors: RESCIND_ERR_TOO_SMALL below RESCIND_PREPARED_LINE_BYTES.
 */
rescind_status rescind_prepared_format_summary(const rescind_prepared_summary *summary,
                                               char *line,
                                               size_t size_bytes);

/**
 * Writes a line about one entry, for a debug level: its full xid, its GID escaped to printable
 * ASCII, and where its state is. Any thread may call this. Errors: RESCIND_ERR_TOO_SMALL below
 * RESCIND_PREPARED_LINE_BYTES; RESCIND_ERR_GID_TOO_LONG.
 */
rescind_status rescind_prepared_format_entry(const rescind_prepared_entry *entry,
                                             char *line,
                                             size_t size_bytes);

/* ================================================================================================
 * prepared: the spill file
 *
 * For hosts with no format of their own. Each checkpoint packs one checksummed file into your
 * buffer, which you write and sync once before you confirm the checkpoint. A file stands alone:
 * start-up loads only the one that belongs to the checkpoint from which it replays.
 *
 * Concurrency: one caller per buffer; calls that take a table need its lock, as above.
 * If killed: only rescind_prepared_load changes a table, and it may leave it partly filled.
 *
 * A call that reads a file may return RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION or
 * RESCIND_ERR_DAMAGED. Then `*error_offset`, unless that is null, receives the offset of the
 * header or record at fault; it is UINT64_MAX after any result that has no place in the file.
 */

/**
 * The size of a spill file with no records, and the offset of the first record.
 */
#define RESCIND_SPILL_HEADER_BYTES 48

/**
 * What a record takes besides its GID and its state.
 */
#define RESCIND_SPILL_RECORD_BYTES 40

/**
 * Where a record's parts lie in a spill file.
 */
typedef struct {
  size_t state_offset;
  size_t state_bytes;
  /**
   * Where the next record starts, or the file ends.
   */
  size_t next_offset;
} rescind_spill_record;

/**
 * Starts, in `buffer`, the file of the checkpoint at `redo`. It first takes the entries that are
 * already spilled, copying their state from `previous`: the last file, or null and 0 if there is
 * none. They take no more room than they did there. The two buffers must not overlap.
 * Errors: RESCIND_ERR_TOO_SMALL; RESCIND_ERR_NOT_FOUND if `previous` lacks a spilled entry.
 */
rescind_status rescind_spill_begin(void *buffer,
                                   size_t capacity_bytes,
                                   uint64_t redo,
                                   const rescind_prepared *table,
                                   const void *previous,
                                   size_t previous_bytes,
                                   uint64_t *error_offset);

/**
 * Adds an entry that the checkpoint yielded, with its state. The host word is not kept. You may
 * move the bytes to a larger buffer between calls.
 * Errors: RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT if the state takes 4 GiB or more;
 * RESCIND_ERR_GID_TOO_LONG; RESCIND_ERR_STATE if the buffer holds no unfinished file.
 */
rescind_status rescind_spill_append(void *buffer,
                                    size_t capacity_bytes,
                                    const rescind_prepared_entry *entry,
                                    const void *state,
                                    size_t state_bytes);

/**
 * Seals the file, which is the first `*size_bytes` of the buffer.
 * Errors: RESCIND_ERR_STATE if the buffer holds no unfinished file.
 */
rescind_status rescind_spill_finish(void *buffer, size_t capacity_bytes, size_t *size_bytes);

/**
 * Checks and reads the record at `offset`: RESCIND_SPILL_HEADER_BYTES, or a `next_offset`. Keep
 * the offset in the entry's host word to find its state again.
 * Errors: RESCIND_ERR_NOT_FOUND if `offset` is the end of the file.
 */
rescind_status rescind_spill_read(const void *file,
                                  size_t size_bytes,
                                  size_t offset,
                                  rescind_prepared_entry *entry,
                                  rescind_spill_record *record,
                                  uint64_t *error_offset);

/**
 * Fills an empty table from a spill file, with entries that are spilled and have a host word of
 * 0. `redo`, unless null, receives the file's redo point. Then replay the log with
 * rescind_prepared_replay. Errors: RESCIND_ERR_STATE if the table is not empty; RESCIND_ERR_FULL;
 * RESCIND_ERR_DUPLICATE_XID if two records disagree about an xid.
 */
rescind_status rescind_prepared_load(rescind_prepared *table,
                                     const void *file,
                                     size_t size_bytes,
                                     uint64_t *redo,
                                     uint64_t *error_offset);

/* ================================================================================================
 * store: the detail of a failure
 *
 * The store and file calls below record each failure for the calling thread.
 */

/**
 * A failure. The library owns it, and later versions may add fields at its end.
 */
typedef struct {
  rescind_status status;
  /**
   * The `errno` of the system call that failed, or 0.
   */
  int32_t system_error;
  /**
   * One line that names the cause, in UTF-8, with any path quoted and escaped. Never null.
   */
  const char *message;
  /**
   * The file concerned: as you named it, or else from the root. Null if there is none.
   */
  const char *path;
  /**
   * For damage, the byte offset in that file. Otherwise UINT64_MAX.
   */
  uint64_t offset;
  /**
   * For a conflict or a deadlock, the xid of the transaction that owns the key. Otherwise 0.
   */
  uint64_t owner;
  /**
   * For a batch of file operations, which one failed. Otherwise SIZE_MAX.
   */
  size_t operation;
} rescind_error;

/**
 * This thread's latest failure in a store or file call, valid until its next. Never null: before
 * any failure, its status is RESCIND_OK.
 */
const rescind_error *rescind_last_error(void);

/* ================================================================================================
 * store: durable undo and two-phase commit
 *
 * A store lives in ROOT/.rescind. Any number of threads, and processes of one user, may use it.
 *
 * For your own pages and records: `append` before each change, and `flush` the position that it
 * returns before the change can reach the disk. Make your pages durable, then `commit`. `rollback`
 * and recovery return at once; before you next read or change a key, `pull` its pending records,
 * apply them and `confirm`. When idle, pull for any key.
 *
 * Its processes may be in different containers and use different C libraries, but must run the same
 * release. One that is stopped holds up those that need its keys, and rarely the others, until their
 * timeout or interrupt.
 *
 * Concurrency: calls on a store may run together. A transaction, a batch or a task is used by one
 * thread at a time. If killed, anywhere: the process's open transactions become aborted, its
 * unconfirmed batches are offered again, and a commit whose record was written has happened.
 * After fork: the child's calls on its parent's handles give RESCIND_ERR_FORKED and change nothing,
 * so the child opens its own store. Any call may give RESCIND_ERR_DAMAGED, and RESCIND_ERR_IO for a
 * full disk. After a sync fails, the call that needed it gives RESCIND_ERR_OUTCOME_UNKNOWN, and all
 * later writes RESCIND_ERR_REOPEN_NEEDED. An open store keeps up to 9 descriptors, and an open
 * transaction with file operations up to 14.
 */

/**
 * The most transactions that may be open, prepared or undrained at once.
 */
#define RESCIND_STORE_MAX_TRANSACTIONS 4096

/**
 * The most times that a store may be open at once, in all processes together.
 */
#define RESCIND_STORE_MAX_PROCESSES 1024

/**
 * A commit survives a power cut. The default.
 */
#define RESCIND_DURABILITY_POWER 0

/**
 * A commit survives the death of the process. The store never syncs.
 */
#define RESCIND_DURABILITY_PROCESS 1

/**
 * Start no thread: tasks and the drain move only in `rescind_store_step`.
 */
#define RESCIND_OPEN_NO_WORKER 1

/**
 * Make no store, and keep the durability that the existing one was last used with.
 */
#define RESCIND_OPEN_EXISTING 2

/**
 * As RESCIND_OPEN_EXISTING, and change nothing: only the calls that look will work.
 */
#define RESCIND_OPEN_INSPECT 4

/**
 * Open a store that would give RESCIND_ERR_UNVOUCHED, and undo what its log still shows.
 */
#define RESCIND_OPEN_ACCEPT_UNVOUCHED 8

/**
 * An open store.
 */
typedef struct rescind_store rescind_store;

/**
 * All zeros but for the size gives the defaults.
 */
typedef struct {
  size_t size_bytes;
  /**
   * All processes that have the store open at one time must ask for the same.
   */
  uint32_t durability;
  /**
   * A set of RESCIND_OPEN_* flags.
   */
  uint32_t flags;
} rescind_store_options;

/**
 * Opens the store beneath `root`, a directory that exists, and recovers it in constant time.
 * `options` may be null.
 * Errors: RESCIND_ERR_IO; RESCIND_ERR_VERSION for a newer format; RESCIND_ERR_UNSUPPORTED;
 * RESCIND_ERR_UNVOUCHED; RESCIND_ERR_NOT_FOUND if there is no store and none may be made;
 * RESCIND_ERR_STATE if it is open elsewhere at the other durability; RESCIND_ERR_LIMIT.
 */
rescind_status rescind_store_open(const char *root,
                                  const rescind_store_options *options,
                                  rescind_store **store);

/**
 * Removes from the store's files the bytes of every transaction that has committed or been wholly
 * undone, and gives back the log that they took. Others may go on working meanwhile. It takes a
 * checkpoint, unless no transaction has ended since the last call. The last close does the same.
 * Errors: RESCIND_ERR_NOT_READY if a stopped process holds it up for five seconds.
 */
rescind_status rescind_store_erase(const rescind_store *store);

/**
 * Finishes the queued tasks, stops the worker and frees the handle, whatever it returns. It does not
 * wait for a drain. No other call on the store may be running.
 */
rescind_status rescind_store_close(rescind_store *store);

/* ================================================================================================
 * store: transactions
 *
 * Each ends in one commit, rollback or successful prepare, which frees its handle.
 */

/**
 * The longest label, without its NUL.
 */
#define RESCIND_MAX_LABEL_BYTES 200

/**
 * An open transaction. It stays valid if its store is closed first.
 */
typedef struct rescind_transaction rescind_transaction;

/**
 * Begins a transaction, and reserves the room that its abort will need. `xid` may be null.
 * Errors: RESCIND_ERR_FULL.
 */
rescind_status rescind_store_begin(const rescind_store *store,
                                   rescind_transaction **transaction,
                                   uint64_t *xid);

/**
 * Says what the transaction is for, to whoever calls `rescind_store_details`. Call it once, before
 * the first change.
 * Errors: RESCIND_ERR_STATE after that; RESCIND_ERR_LIMIT.
 */
rescind_status rescind_transaction_set_label(rescind_transaction *transaction, const char *label);

/**
 * Names the GID in advance, as the transaction's label, so that `rescind_transaction_prepare` need
 * not sync the log. The price: after a power cut or a remount, the transaction is found prepared if
 * it has anything to undo, even if it never got so far. So commit it then only if your own log says
 * that the prepare had returned. One that has nothing to undo may be forgotten.
 * Errors: those of `rescind_transaction_set_label`, whose place it takes.
 */
rescind_status rescind_transaction_declare_gid(rescind_transaction *transaction, const char *gid);

/**
 * Takes the record's keys, and logs how to undo a change to them. Flush `*position` before the change
 * can reach the disk; any number of appends can share one flush.
 * Errors: RESCIND_ERR_CONFLICT if an open or prepared transaction owns a key;
 * RESCIND_ERR_UNDO_PENDING if a key must first be settled; RESCIND_ERR_LIMIT.
 */
rescind_status rescind_transaction_append(rescind_transaction *transaction,
                                          const rescind_undo_new_record *record,
                                          uint64_t *position);

/**
 * Makes the log durable up to `position`. Callers that wait together share one sync.
 */
rescind_status rescind_store_flush(const rescind_store *store, uint64_t position);

/**
 * How many records a rollback would apply: a measure for choosing whether to wait.
 */
rescind_status rescind_transaction_records(rescind_transaction *transaction, uint64_t *records);

/**
 * Marks a point that this transaction can be rolled back to, any number of times.
 */
rescind_status rescind_transaction_savepoint(rescind_transaction *transaction, uint64_t *savepoint);

/**
 * Undoes everything since the savepoint. Until that is finished, the transaction takes no new work
 * and cannot commit.
 * Errors: RESCIND_ERR_UNDO_PENDING if your own records are among it: get them with
 * `rescind_transaction_pull`. RESCIND_ERR_UNRESTORED if an inverse failed: call again, or roll back.
 * RESCIND_ERR_ARGUMENT for another transaction's savepoint.
 */
rescind_status rescind_transaction_rollback_to(rescind_transaction *transaction,
                                               uint64_t savepoint);

/**
 * Commits, and frees the handle whatever it returns. After any error but
 * RESCIND_ERR_OUTCOME_UNKNOWN, the transaction is rolled back.
 */
rescind_status rescind_transaction_commit(rescind_transaction *transaction);

/**
 * Aborts, which takes constant time and cannot fail, and frees the handle. With `wait`, returns when
 * the files are right for every program.
 * Errors, only from waiting: RESCIND_ERR_UNRESTORED if an inverse failed; RESCIND_ERR_UNDO_PENDING
 * if you have records to pull.
 */
rescind_status rescind_transaction_rollback(rescind_transaction *transaction,
                                            bool wait);

/**
 * Leaves the decision to whoever names the GID, in any process. Frees the handle only on success;
 * after an error, go on or roll back. After RESCIND_ERR_OUTCOME_UNKNOWN it may be prepared, and a
 * rollback only frees the handle.
 * Errors: RESCIND_ERR_DUPLICATE_GID, RESCIND_ERR_GID_TOO_LONG.
 */
rescind_status rescind_transaction_prepare(rescind_transaction *transaction,
                                           const void *gid,
                                           size_t gid_bytes);

/**
 * Commits a prepared transaction.
 * Errors: RESCIND_ERR_NOT_FOUND if none has that GID, as when another caller has just finished it.
 */
rescind_status rescind_store_commit_prepared(const rescind_store *store,
                                             const void *gid,
                                             size_t gid_bytes);

/**
 * `rescind_store_commit_prepared`, for a decision that is already durable in your own log. It shares
 * the store's next sync, and a power cut before that leaves the transaction prepared. So keep the
 * decision until a later `rescind_store_drain` or `rescind_store_step` has returned. A transaction
 * that has removed or replaced files syncs at once, to free them.
 */
rescind_status rescind_store_commit_prepared_lazily(const rescind_store *store,
                                                    const void *gid,
                                                    size_t gid_bytes);

/**
 * Aborts a prepared transaction.
 * Errors: RESCIND_ERR_NOT_FOUND, and those of waiting in `rescind_transaction_rollback`.
 */
rescind_status rescind_store_rollback_prepared(const rescind_store *store,
                                               const void *gid,
                                               size_t gid_bytes,
                                               bool wait);

/* ================================================================================================
 * store: settling and draining
 *
 * You undo your own records, a batch at a time. Rescind undoes file operations.
 */

/**
 * Pull what must be applied before the key `which` is read or changed: to settle.
 */
#define RESCIND_SCOPE_KEY 1

/**
 * Pull from the aborted transaction whose xid is `which`.
 */
#define RESCIND_SCOPE_TRANSACTION 2

/**
 * Pull from any aborted transaction: to drain.
 */
#define RESCIND_SCOPE_ANY 3

/**
 * Keeps a batch's records valid, and everyone else from that transaction's, until it is confirmed.
 */
typedef struct rescind_lease rescind_lease;

/**
 * Records of one transaction for you to apply, in order, and then to confirm.
 */
typedef struct {
  const rescind_undo_record *records;
  /**
   * 0 if nothing is pending; there is then nothing to confirm.
   */
  size_t count;
  rescind_lease *lease;
} rescind_batch;

/**
 * Your next pending records in one of the RESCIND_SCOPE_*. Apply them, confirm, and pull again until
 * the count is 0. After a crash a record may be offered again, newest first as before.
 * Errors: RESCIND_ERR_NOT_READY while the records are in a batch that someone has not confirmed;
 * RESCIND_ERR_STATE for a transaction that has not aborted.
 */
rescind_status rescind_store_pull(const rescind_store *store,
                                  uint32_t scope,
                                  uint64_t which,
                                  size_t budget_records,
                                  rescind_batch *batch);

/**
 * Your next records for an unfinished `rescind_transaction_rollback_to`.
 * Errors: RESCIND_ERR_NOT_READY while an earlier batch is unconfirmed.
 */
rescind_status rescind_transaction_pull(rescind_transaction *transaction,
                                        size_t budget_records,
                                        rescind_batch *batch);

/**
 * Says that the batch's first `applied` records are undone, as durably as the store is. The rest stay
 * pending. Empties the batch, whatever it returns.
 */
rescind_status rescind_batch_confirm(rescind_batch *batch,
                                     size_t applied);

/**
 * Undoes every pending file operation, and tries again those that failed before.
 * Errors: RESCIND_ERR_UNRESTORED if an inverse failed; the others have still run.
 * RESCIND_ERR_UNDO_PENDING if the files are done and you have records to pull.
 */
rescind_status rescind_store_drain(const rescind_store *store);

/**
 * Runs the queued tasks, then undoes up to `budget_records` of file operations. `*more` says whether
 * to call again. An inverse that fails is left for `rescind_store_drain` to report.
 */
rescind_status rescind_store_step(const rescind_store *store,
                                  size_t budget_records,
                                  bool *more);

/* ================================================================================================
 * store: looking at it
 *
 * These calls change nothing, and work with RESCIND_OPEN_INSPECT.
 */

/**
 * A live process is working in the transaction.
 */
#define RESCIND_PHASE_OPEN 1

/**
 * The transaction waits for a decision.
 */
#define RESCIND_PHASE_PREPARED 2

/**
 * The transaction waits to be undone.
 */
#define RESCIND_PHASE_ABORTED 3

/**
 * What an open found. All zeros if the store was new, or already open in another process.
 */
typedef struct {
  size_t size_bytes;
  /**
   * Records replayed from the log's tail.
   */
  uint64_t replayed_records;
  uint64_t aborted_transactions;
  uint64_t pending_records;
  uint64_t prepared_transactions;
  /**
   * 1 if the machine had restarted or the files had moved, so only what was synced was trusted.
   */
  uint64_t after_restart;
  /**
   * 1 if the key index was built again from the log.
   */
  uint64_t rebuilt_index;
} rescind_recovery;

/**
 * Counts for all of a store's processes, since the first of them opened it.
 */
typedef struct {
  size_t size_bytes;
  /**
   * Records of aborted transactions that are not yet undone.
   */
  uint64_t pending_records;
  uint64_t applied_records;
  /**
   * Records never written, because an older one made them pointless.
   */
  uint64_t skipped_records;
  uint64_t read_records;
  uint64_t appended_bytes;
  /**
   * The log's present size on disk, free segments included.
   */
  uint64_t log_bytes;
  uint64_t syncs;
} rescind_counters;

/**
 * A transaction that has not committed, or is not yet undone.
 */
typedef struct {
  uint64_t xid;
  /**
   * The records that undoing it would apply.
   */
  uint64_t records;
  /**
   * One of RESCIND_PHASE_*.
   */
  uint32_t phase;
  /**
   * 0 unless it is prepared.
   */
  uint32_t gid_bytes;
  /**
   * `gid_bytes` bytes and then a NUL.
   */
  char gid[208];
  /**
   * The drain has been through it, and an inverse failed. `rescind_store_stuck` says why.
   */
  bool is_stuck;
} rescind_unfinished;

/**
 * Whose an unfinished transaction is, and what it holds. What is unknown is zero or empty: once its
 * process has left it, the rest is known only if it had a label, or began with a file operation.
 */
typedef struct {
  size_t size_bytes;
  /**
   * In nanoseconds since 1970.
   */
  uint64_t began_ns;
  /**
   * The disk that its removed, replaced and staged files take, apart from the log.
   */
  uint64_t held_bytes;
  /**
   * In its own PID namespace.
   */
  uint64_t process;
  /**
   * As `ps` names it.
   */
  char program[16];
  char label[208];
  /**
   * The log that cannot be reused until it ends: every segment in which it has a record.
   */
  uint64_t log_bytes;
} rescind_details;

/**
 * What this open found.
 */
rescind_status rescind_store_recovery(const rescind_store *store, rescind_recovery *recovery);

/**
 * The store's counters.
 */
rescind_status rescind_store_counters(const rescind_store *store, rescind_counters *counters);

/**
 * Lists the unfinished transactions of all processes, oldest first. `*count` is how many there are,
 * even if that is more than `capacity`.
 */
rescind_status rescind_store_unfinished(const rescind_store *store,
                                        rescind_unfinished *transactions,
                                        size_t capacity,
                                        size_t *count);

/**
 * Checks the checkpoint, the key index and every record that the store holds.
 * Errors: RESCIND_ERR_DAMAGED, with the file and offset.
 */
rescind_status rescind_store_verify(const rescind_store *store);

/**
 * More about an unfinished transaction. It takes time in proportion to the files held.
 * Errors: RESCIND_ERR_NOT_FOUND.
 */
rescind_status rescind_store_details(const rescind_store *store,
                                     uint64_t xid,
                                     rescind_details *details);

/**
 * The disk that all of `.rescind` takes: the log, what transactions hold, and what is kept.
 */
rescind_status rescind_store_disk_bytes(const rescind_store *store, uint64_t *size_bytes);

/* ================================================================================================
 * store: without blocking
 *
 * Each `*_async` call hands the work of its namesake to the store's worker, copies its arguments,
 * and gives a task. Wait until the store's descriptor is readable, read 8 bytes from it, and poll
 * your tasks. With RESCIND_OPEN_NO_WORKER, call `rescind_store_step` instead of waiting.
 *
 * A transaction's tasks run in the order that they were made. While one is unfinished, its
 * blocking calls give RESCIND_ERR_NOT_READY. Calls that free a handle do so here too, at once. A task
 * that is long, or waits, lets other transactions' tasks go ahead, unless there is no worker.
 */

/**
 * Work that the store is doing.
 */
typedef struct rescind_task rescind_task;

/**
 * An eventfd that becomes readable whenever a task finishes. The store owns it.
 */
rescind_status rescind_store_descriptor(const rescind_store *store, int *descriptor);

/**
 * Never blocks. Once `*done` is true the task is freed, and the status is that of its work.
 */
rescind_status rescind_task_poll(rescind_task *task, bool *done);

/**
 * Frees a task without its result. The work still goes on to its end.
 */
rescind_status rescind_task_forget(rescind_task *task);

/**
 * See `rescind_store_flush`.
 */
rescind_status rescind_store_flush_async(const rescind_store *store,
                                         uint64_t position,
                                         rescind_task **task);

/**
 * See `rescind_transaction_commit`. Commits that wait together share one sync.
 */
rescind_status rescind_transaction_commit_async(rescind_transaction *transaction,
                                                rescind_task **task);

/**
 * See `rescind_transaction_rollback`.
 */
rescind_status rescind_transaction_rollback_async(rescind_transaction *transaction,
                                                  bool wait,
                                                  rescind_task **task);

/**
 * See `rescind_transaction_rollback_to`.
 */
rescind_status rescind_transaction_rollback_to_async(rescind_transaction *transaction,
                                                     uint64_t savepoint,
                                                     rescind_task **task);

/**
 * See `rescind_transaction_prepare`. This frees the handle, so a transaction whose prepare fails is
 * rolled back.
 */
rescind_status rescind_transaction_prepare_async(rescind_transaction *transaction,
                                                 const void *gid,
                                                 size_t gid_bytes,
                                                 rescind_task **task);

/**
 * See `rescind_store_commit_prepared`.
 */
rescind_status rescind_store_commit_prepared_async(const rescind_store *store,
                                                   const void *gid,
                                                   size_t gid_bytes,
                                                   rescind_task **task);

/**
 * See `rescind_store_rollback_prepared`.
 */
rescind_status rescind_store_rollback_prepared_async(const rescind_store *store,
                                                     const void *gid,
                                                     size_t gid_bytes,
                                                     bool wait,
                                                     rescind_task **task);

/**
 * See `rescind_batch_confirm`.
 */
rescind_status rescind_batch_confirm_async(rescind_batch *batch,
                                           size_t applied,
                                           rescind_task **task);

/**
 * See `rescind_store_drain`.
 */
rescind_status rescind_store_drain_async(const rescind_store *store, rescind_task **task);

/* ================================================================================================
 * store: waiting
 *
 * By default nothing waits for another transaction: a call gives RESCIND_ERR_CONFLICT or
 * RESCIND_ERR_NOT_READY at once. With a timeout it waits first. Waiters are served in turn, and an
 * owner that dies releases them. A call may also wait for another process that holds one of the
 * store's locks, which is for long only if that process is stopped. Any wait can be interrupted.
 */

/**
 * From now on, a call on this thread that waits asks `interrupt` at least every 20 ms, and at once
 * after a signal's handler has run. When that gives true, the call gives RESCIND_ERR_INTERRUPTED.
 * In a wait for a key, `blocker` is the xid of the transaction in the way. `interrupt` may then block, so
 * that you can wait in your own lock manager, and may use the store, though not the transaction that
 * waits. Otherwise `blocker` is 0, and it must not use a store. It must not leave by longjmp. Null
 * removes it.
 */
void rescind_set_interrupt(bool (*interrupt)(void *context, uint64_t blocker),
                           void *context);

/**
 * Lets each later call of the transaction wait so long for the owners of its keys. It then gives
 * RESCIND_ERR_CONFLICT, or RESCIND_ERR_NOT_READY if it was waiting for a stopped process. If waiting
 * could never end, it gives RESCIND_ERR_DEADLOCK at once. The default is 0.
 */
rescind_status rescind_transaction_set_timeout(rescind_transaction *transaction,
                                               uint64_t timeout_ms);

/**
 * Waits until no open or prepared transaction owns one of your keys, and keeps it for the next
 * `rescind_transaction_append`. That never waits itself, since its record would then be out of date:
 * reserve, settle, read, and then append.
 * Errors: RESCIND_ERR_CONFLICT once the timeout has run out; RESCIND_ERR_DEADLOCK.
 */
rescind_status rescind_transaction_reserve(rescind_transaction *transaction,
                                           uint64_t key);

/**
 * See `rescind_transaction_reserve`.
 */
rescind_status rescind_transaction_reserve_async(rescind_transaction *transaction,
                                                 uint64_t key,
                                                 rescind_task **task);

/**
 * `rescind_store_pull`, but waits so long for a batch that someone has not confirmed. The drain gives
 * way to a caller who needs a key.
 */
rescind_status rescind_store_pull_within(const rescind_store *store,
                                         uint32_t scope,
                                         uint64_t which,
                                         size_t budget_records,
                                         uint64_t timeout_ms,
                                         rescind_batch *batch);

/**
 * See `rescind_store_pull_within`. The poll that finds the task done fills `batch`.
 */
rescind_status rescind_store_pull_async(const rescind_store *store,
                                        uint32_t scope,
                                        uint64_t which,
                                        size_t budget_records,
                                        uint64_t timeout_ms,
                                        rescind_batch *batch,
                                        rescind_task **task);

/**
 * Makes any wait of the task, now or later, give RESCIND_ERR_INTERRUPTED. Work that need not wait goes
 * on to its end, so poll the task to learn what happened.
 */
rescind_status rescind_task_interrupt(rescind_task *task);

/* ================================================================================================
 * files: file operations that roll back
 *
 * They change real files beneath the store's root, in place, so other programs see them before
 * commit: this is atomicity, not isolation. Rescind undoes them itself. After a rollback or an open
 * that did not wait, a path is right once `rescind_store_settle`, or any operation on it, returns;
 * the worker drains the rest.
 *
 * A path is relative to the root, or absolute and beneath it. Each operation behaves like the system
 * call of its name, and where that would fail gives RESCIND_ERR_IO with the same errno. Other errors:
 * RESCIND_ERR_OUTSIDE_ROOT; RESCIND_ERR_CONFLICT; RESCIND_ERR_IRREVERSIBLE if this user could not
 * undo it; RESCIND_ERR_UNRESTORED if earlier undo on the path has failed. A failed operation changes
 * nothing, and the transaction goes on.
 */

/**
 * The longest path, without its NUL: as given, and also from the root with its links resolved.
 */
#define RESCIND_MAX_PATH_BYTES 4095

/**
 * As the mode of a new file: what `open` would give it, by the umask or the directory's default ACL.
 */
#define RESCIND_DEFAULT_MODE 4294967295

/**
 * Makes `path`, which must not exist, holding `data`, with exactly `mode`, or RESCIND_DEFAULT_MODE.
 */
#define RESCIND_FILE_CREATE 1

/**
 * Gives `path` the contents `data` in one step, as a new inode with the old one's mode, owner and
 * attributes. A missing file is made, with mode 0666 less the umask.
 */
#define RESCIND_FILE_REPLACE 2

/**
 * Writes all of `data` at `offset` into `path`.
 */
#define RESCIND_FILE_WRITE 3

/**
 * Makes `offset` the size of `path`.
 */
#define RESCIND_FILE_TRUNCATE 4

/**
 * Sets the `mode` of `path`.
 */
#define RESCIND_FILE_CHMOD 5

/**
 * Sets the `uid` and `gid` of `path`. UINT32_MAX leaves one as it is.
 */
#define RESCIND_FILE_CHOWN 6

/**
 * Moves `other` to `path`, and replaces what was there.
 */
#define RESCIND_FILE_RENAME 7

/**
 * Removes `path`, which is no directory.
 */
#define RESCIND_FILE_UNLINK 8

/**
 * Makes the directory `path`, with `mode` less the umask.
 */
#define RESCIND_FILE_MKDIR 9

/**
 * Removes the empty directory `path`.
 */
#define RESCIND_FILE_RMDIR 10

/**
 * Makes `path` a symbolic link whose text is `other`.
 */
#define RESCIND_FILE_SYMLINK 11

/**
 * Makes `path` another name of `other`.
 */
#define RESCIND_FILE_LINK 12

/**
 * Sets the attribute `other` of `path` to `data`.
 */
#define RESCIND_FILE_SETXATTR 13

/**
 * Removes the attribute `other` of `path`.
 */
#define RESCIND_FILE_REMOVEXATTR 14

/**
 * Keeps every other transaction from changing the file `path`, or from making it if it is missing,
 * until this one ends. It is then safe to read the file, and to change it by what was read.
 */
#define RESCIND_FILE_LOCK 15

/**
 * Removes the directory `path` and all beneath it, in one move. The commit frees its space. A tree
 * that holds a mount gives EBUSY, and a symbolic link ENOTDIR.
 */
#define RESCIND_FILE_RMTREE 16

/**
 * Makes what was staged at `path` durable, and gives it its own path in one step, in the place of
 * whatever is there. After a failure, stage again.
 */
#define RESCIND_FILE_PUBLISH 17

/**
 * One operation. Its kind says which fields count; leave the others zero.
 */
typedef struct {
  /**
   * One of RESCIND_FILE_*.
   */
  uint32_t kind;
  uint32_t mode;
  const char *path;
  const char *other;
  const void *data;
  size_t data_bytes;
  uint64_t offset;
  uint32_t uid;
  uint32_t gid;
} rescind_file_operation;

/**
 * Does the operations in order, sharing their syncs. If one fails, none has happened, and
 * `rescind_last_error()->operation` says which it was.
 */
rescind_status rescind_transaction_apply(rescind_transaction *transaction,
                                         const rescind_file_operation *operations,
                                         size_t count);

/**
 * See `rescind_transaction_apply`.
 */
rescind_status rescind_transaction_apply_async(rescind_transaction *transaction,
                                               const rescind_file_operation *operations,
                                               size_t count,
                                               rescind_task **task);

/**
 * Undoes whatever aborted transactions did to a path, so that any program may now read it. For a
 * directory that includes all beneath it. The path need not exist.
 */
rescind_status rescind_store_settle(const rescind_store *store, const char *path);

/**
 * See `rescind_store_settle`.
 */
rescind_status rescind_store_settle_async(const rescind_store *store,
                                          const char *path,
                                          rescind_task **task);

/**
 * Gives up on the undo that keeps failing at or beneath a path, as RESCIND_ERR_UNRESTORED named it,
 * and leaves what is there now. The files and bytes that the undo would have put back are kept: see
 * `rescind_store_kept`.
 * Errors: RESCIND_ERR_NOT_FOUND if no inverse fails there.
 */
rescind_status rescind_store_abandon(const rescind_store *store, const char *path);

/* ================================================================================================
 * files: whole trees, streamed files, and what undo keeps
 *
 * To upgrade a tree: stage it, let any program fill it, apply RESCIND_FILE_PUBLISH, check it, and
 * commit or roll back. Rollback never deletes another program's files. In a published tree it sets
 * them aside, in `.rescind`. Elsewhere it gives RESCIND_ERR_UNRESTORED until you ask it to.
 */

/**
 * Another program's files are in the way: `rescind_store_set_aside`.
 */
#define RESCIND_REMEDY_SET_ASIDE 1

/**
 * The file to restore is gone: bring it back, or `rescind_store_abandon`.
 */
#define RESCIND_REMEDY_ABANDON 2

/**
 * A system call failed: remove the cause, and `rescind_store_drain`.
 */
#define RESCIND_REMEDY_RETRY 3

/**
 * A path whose undo has failed.
 */
typedef struct {
  /**
   * The aborted transaction.
   */
  uint64_t xid;
  /**
   * From the root.
   */
  const char *path;
  /**
   * What went wrong, in UTF-8.
   */
  const char *cause;
  /**
   * One of RESCIND_REMEDY_*.
   */
  uint32_t remedy;
} rescind_stuck;

/**
 * A file or a tree that undo has set aside, or an original whose undo was abandoned.
 */
typedef struct {
  /**
   * Where it was, from the root. Empty if the log lost its record, or release 0.1 kept it.
   */
  const char *path;
  /**
   * Where it is, from the root.
   */
  const char *location;
  /**
   * It is only part of that file: overwritten bytes at their offsets, an attribute, or pages.
   */
  bool is_partial;
} rescind_kept;

/**
 * Makes an empty directory for any program of this user to fill, and writes its absolute path to
 * `staged`. RESCIND_FILE_PUBLISH then makes it `path`. No other transaction can use `path` meanwhile.
 * It inherits a group and a default ACL as it would at `path`, and takes the mode, owner and
 * attributes of a directory that is there. If it is never published, it goes when the transaction
 * ends. A tree that holds a mount gives EBUSY.
 * Errors: RESCIND_ERR_TOO_SMALL, which a `capacity` of 64 bytes more than the root's real path rules out,
 * or of 128 in a store that Python has made private.
 */
rescind_status rescind_transaction_stage(rescind_transaction *transaction,
                                         const char *path,
                                         char *staged,
                                         size_t capacity);

/**
 * `rescind_transaction_stage` for one file: a RESCIND_FILE_REPLACE whose contents you write by any
 * means, and which never pass through the log.
 */
rescind_status rescind_transaction_stage_file(rescind_transaction *transaction,
                                              const char *path,
                                              char *staged,
                                              size_t capacity);

/**
 * Declares the files that the transaction creates or replaces from now on wholly its own: a
 * rollback deletes them whoever has written to them, where it would otherwise keep them.
 */
rescind_status rescind_transaction_own_new_files(rescind_transaction *transaction);

/**
 * `rescind_store_drain`, but moves other programs' files out of undo's way, and keeps them.
 * Errors: RESCIND_ERR_UNRESTORED if an inverse still fails, as when the file to restore is gone.
 */
rescind_status rescind_store_set_aside(const rescind_store *store);

/**
 * See `rescind_store_set_aside`.
 */
rescind_status rescind_store_set_aside_async(const rescind_store *store, rescind_task **task);

/**
 * Lists the paths whose undo failed when it was last tried, in any process. Free `*list` with
 * `rescind_list_free`.
 */
rescind_status rescind_store_stuck(const rescind_store *store, rescind_stuck **list, size_t *count);

/**
 * Lists what undo has set aside or abandoned. Each stays until it is put back, or deleted by any
 * means. Free `*list` with `rescind_list_free`.
 */
rescind_status rescind_store_kept(const rescind_store *store, rescind_kept **list, size_t *count);

/**
 * Lists the paths, from the root, at which an unfinished transaction has put a file or a directory,
 * newest first. It may since have removed some. Free `*list` with `rescind_list_free`.
 * Errors: RESCIND_ERR_NOT_FOUND.
 */
rescind_status rescind_store_placed(const rescind_store *store,
                                    uint64_t xid,
                                    const char ***list,
                                    size_t *count);

/**
 * Frees a list, with its strings. Null is allowed.
 */
void rescind_list_free(void *list);

/**
 * Moves what is kept back to where it was, durably. `which` is the location of one, or else a path:
 * all that was at or beneath it. Missing directories are made. Whatever has the path now changes
 * places with it, and so is kept in turn.
 * Errors: RESCIND_ERR_NOT_FOUND; RESCIND_ERR_ARGUMENT if only part of a file is kept, its path is
 * unknown, or two had one path; RESCIND_ERR_CONFLICT.
 */
rescind_status rescind_store_put_back(const rescind_store *store, const char *which);

/* ================================================================================================
 * pages: files of pages that rescind undoes itself
 *
 * A paged file is an ordinary file beneath a store's root. These calls take the place of pread,
 * pwrite and ftruncate on it. They keep the order of log and data, and the worker and
 * `rescind recover` drain it, so you need no pull loop. Offsets and sizes are in bytes.
 *
 * Each page is a key, and so is the size: two transactions may change different pages, and one at a
 * time may grow or shrink the file. A file operation on it needs all of them.
 *
 * Concurrency: calls on a paged file may run together. As with a plain file, keep those who read
 * RESCIND_VIEW_LATEST off a page while it is being written. Closing a paged file, or undoing it, drops
 * none of the process's POSIX locks on it.
 */

/**
 * A read shows only what has committed. An xid in its place shows that transaction's changes too.
 */
#define RESCIND_VIEW_COMMITTED 0

/**
 * A read shows all that has not been aborted. Another process's change may be missing until it
 * commits or prepares.
 */
#define RESCIND_VIEW_LATEST 18446744073709551615ull

/**
 * An open paged file.
 */
typedef struct rescind_pages rescind_pages;

/**
 * Where a file bears a mark from before its first change until nothing is pending on it, so that
 * other programs can tell. The mark is "rscd" and a 16-byte token. Both stretches of 20 bytes lie
 * within the first 511. Undo is applied only to a file that bears its token, and is otherwise set
 * aside. A guarded file is empty or has at least 512 bytes.
 */
typedef struct {
  /**
   * Where the mark goes.
   */
  size_t offset;
  /**
   * Where the bytes that it covers wait. The file must always have zeros there.
   */
  size_t spare_offset;
} rescind_guard;

/**
 * Opens a paged file, and makes an empty one if there is none. A page has up to 262,144 bytes.
 * `guard` may be null. All who have a file open at one time give the same `page_bytes` and `guard`.
 * Errors: those of a file operation; RESCIND_ERR_UNRESTORED for a copy that was taken while its guard
 * was up.
 */
rescind_status rescind_store_pages(const rescind_store *store,
                                   const char *path,
                                   size_t page_bytes,
                                   const rescind_guard *guard,
                                   rescind_pages **pages);

/**
 * Frees the handle. Until then it keeps the store's files open. Transactions that wrote through it
 * go on.
 */
rescind_status rescind_pages_close(rescind_pages *pages);

/**
 * `read_bytes` is short only at the end of the file. No read waits for the drain.
 * Errors: RESCIND_ERR_CONFLICT if the view leaves out a transaction that has done a file operation
 * on it; RESCIND_ERR_UNRESTORED.
 */
rescind_status rescind_pages_read(const rescind_pages *pages,
                                  uint64_t view,
                                  uint64_t offset,
                                  void *into,
                                  size_t size_bytes,
                                  size_t *read_bytes);

/**
 * The size, as `rescind_pages_read` finds it.
 */
rescind_status rescind_pages_size(const rescind_pages *pages, uint64_t view, uint64_t *size_bytes);

/**
 * Takes the pages and writes to them. Beyond the end of the file it takes the size too.
 * Errors: those of a file operation. After RESCIND_ERR_IO from the file itself, the transaction can
 * only roll back.
 */
rescind_status rescind_pages_write(const rescind_pages *pages,
                                   rescind_transaction *transaction,
                                   uint64_t offset,
                                   const void *bytes,
                                   size_t size_bytes);

/**
 * Takes the size and the pages that are cut off, and shrinks the file or extends it with zeros.
 */
rescind_status rescind_pages_resize(const rescind_pages *pages,
                                    rescind_transaction *transaction,
                                    uint64_t size_bytes);

#ifdef __cplusplus
}
#endif

#endif

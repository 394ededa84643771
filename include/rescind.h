/* rescind: rollback and recovery for databases, without the steps that grow with size.
 * Written by cbindgen from src/ffi; edit there and run `make header`.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Read this first.
 * - pool, undo and prepared are the core. They never allocate, make a system call, start a thread
 *   or call back into the host, so the host may leave by longjmp between any two calls. The core
 *   archive (librescind_core.a) holds only these; link it or the full library, not both.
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
 * Describes a status. The string is static, and never null. Any thread may call this.
 */
const char *rescind_strerror(rescind_status status);

/**
 * The library's version as "MAJOR.MINOR.PATCH". The string is static. Any thread may call this.
 */
const char *rescind_version(void);

/* ================================================================================================
 * pool
 */



/* ================================================================================================
 * pool_index
 */



/* ================================================================================================
 * undo
 */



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
 * Room for any line that a `rescind_prepared_format_*` call writes, with its NUL.
 */
#define RESCIND_PREPARED_LINE_BYTES 1024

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
  uint32_t gid_size;
  /**
   * `gid_size` bytes and then a NUL; the rest is not written.
   */
  char gid[208];
} rescind_prepared_entry;

/**
 * A checkpoint's progress. It needs no closing.
 */
typedef struct {
  uint64_t opaque[3];
} rescind_prepared_checkpoint;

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
                                    const char *gid,
                                    size_t gid_size,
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
                                       const char *gid,
                                       size_t gid_size,
                                       uint64_t start,
                                       uint64_t end,
                                       uint64_t host_word,
                                       uint32_t stage);

/**
 * Removes an entry, and copies it to `entry` unless that is null. If its stage is
 * RESCIND_PREPARED_OFFERED or _SPILLED, you may have spilled state to delete.
 * Errors: RESCIND_ERR_NOT_FOUND.
 */
rescind_status rescind_prepared_remove(rescind_prepared *table,
                                       uint64_t xid,
                                       rescind_prepared_entry *entry);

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
                                         const char *gid,
                                         size_t gid_size,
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
  size_t state_size;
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
                                    size_t state_size);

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

#ifdef __cplusplus
}
#endif

#endif

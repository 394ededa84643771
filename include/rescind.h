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
 * prepared
 */



#ifdef __cplusplus
}
#endif

#endif

//! Statuses and version
//!
//! Every call that can fail returns a `rescind_status`. Unless it says otherwise, a call that
//! fails has changed nothing. Any call may return RESCIND_ERR_ARGUMENT for a null pointer and
//! RESCIND_ERR_MISALIGNED for a misaligned one; the lists of errors below leave these two out.

use core::ffi::c_char;

use static_assertions::const_assert_eq;

use crate::ErrorKind;

/// RESCIND_OK or one of the RESCIND_ERR_* values. Later versions may add values.
pub type rescind_status = i32;

/// The alignment, in bytes, of all memory given to a `*_init` or `*_attach` call.
pub const RESCIND_ALIGNMENT: usize = 64;

/// Success.
pub const RESCIND_OK: rescind_status = 0;
/// An argument is null or out of range.
pub const RESCIND_ERR_ARGUMENT: rescind_status = 1;
/// Memory is not aligned as the call requires.
pub const RESCIND_ERR_MISALIGNED: rescind_status = 2;
/// Memory or an output array is too small.
pub const RESCIND_ERR_TOO_SMALL: rescind_status = 3;
/// The input is past a stated limit.
pub const RESCIND_ERR_LIMIT: rescind_status = 4;
/// There is no room left.
pub const RESCIND_ERR_FULL: rescind_status = 5;
/// The memory or file does not hold the expected structure.
pub const RESCIND_ERR_MAGIC: rescind_status = 6;
/// The structure has a version that this library does not read.
pub const RESCIND_ERR_VERSION: rescind_status = 7;
/// Stored bytes are damaged.
pub const RESCIND_ERR_DAMAGED: rescind_status = 8;
/// The index does not agree with the pool.
pub const RESCIND_ERR_MISMATCH: rescind_status = 9;
/// There is no such entry.
pub const RESCIND_ERR_NOT_FOUND: rescind_status = 10;
/// The xid is already in use.
pub const RESCIND_ERR_DUPLICATE_XID: rescind_status = 11;
/// The GID is already in use.
pub const RESCIND_ERR_DUPLICATE_GID: rescind_status = 12;
/// The GID is longer than 200 bytes.
pub const RESCIND_ERR_GID_TOO_LONG: rescind_status = 13;
/// The call is not valid in the object's present state.
pub const RESCIND_ERR_STATE: rescind_status = 14;
/// Another transaction owns the key.
pub const RESCIND_ERR_CONFLICT: rescind_status = 15;
/// The host must first apply pending undo records.
pub const RESCIND_ERR_UNDO_PENDING: rescind_status = 16;
/// The operation has not finished yet.
pub const RESCIND_ERR_NOT_READY: rescind_status = 17;
/// A system call failed.
pub const RESCIND_ERR_IO: rescind_status = 18;
/// A sync failed, so the outcome is unknown until the store is reopened.
pub const RESCIND_ERR_OUTCOME_UNKNOWN: rescind_status = 19;
/// The store refuses writes after a failed sync; reopen it.
pub const RESCIND_ERR_REOPEN_NEEDED: rescind_status = 20;
/// The machine restarted while the store held unsynced work.
pub const RESCIND_ERR_UNVOUCHED: rescind_status = 21;
/// Some changes could not be undone and stay pending.
pub const RESCIND_ERR_UNRESTORED: rescind_status = 22;
/// The path leads outside the root or into the store.
pub const RESCIND_ERR_OUTSIDE_ROOT: rescind_status = 23;
/// This user could not undo the operation.
pub const RESCIND_ERR_IRREVERSIBLE: rescind_status = 24;
/// The kernel or file system lacks a feature that the store needs.
pub const RESCIND_ERR_UNSUPPORTED: rescind_status = 25;
/// The handle belongs to the process that opened it.
pub const RESCIND_ERR_FORKED: rescind_status = 26;
/// A fault in rescind itself.
pub const RESCIND_ERR_INTERNAL: rescind_status = 27;
/// Waiting would never end, since the owner waits for this transaction. Roll it back.
pub const RESCIND_ERR_DEADLOCK: rescind_status = 28;
/// You ended a wait.
pub const RESCIND_ERR_INTERRUPTED: rescind_status = 29;
/// One of your callbacks failed.
pub const RESCIND_ERR_HOST: rescind_status = 30;

const_assert_eq!(RESCIND_ALIGNMENT, align_of::<crate::Line>());
const_assert_eq!(RESCIND_ERR_ARGUMENT, ErrorKind::Argument as i32);
const_assert_eq!(RESCIND_ERR_MISALIGNED, ErrorKind::Misaligned as i32);
const_assert_eq!(RESCIND_ERR_TOO_SMALL, ErrorKind::TooSmall as i32);
const_assert_eq!(RESCIND_ERR_LIMIT, ErrorKind::Limit as i32);
const_assert_eq!(RESCIND_ERR_FULL, ErrorKind::Full as i32);
const_assert_eq!(RESCIND_ERR_MAGIC, ErrorKind::Magic as i32);
const_assert_eq!(RESCIND_ERR_VERSION, ErrorKind::Version as i32);
const_assert_eq!(RESCIND_ERR_DAMAGED, ErrorKind::Damaged as i32);
const_assert_eq!(RESCIND_ERR_MISMATCH, ErrorKind::Mismatch as i32);
const_assert_eq!(RESCIND_ERR_NOT_FOUND, ErrorKind::NotFound as i32);
const_assert_eq!(RESCIND_ERR_DUPLICATE_XID, ErrorKind::DuplicateXid as i32);
const_assert_eq!(RESCIND_ERR_DUPLICATE_GID, ErrorKind::DuplicateGid as i32);
const_assert_eq!(RESCIND_ERR_GID_TOO_LONG, ErrorKind::GidTooLong as i32);
const_assert_eq!(RESCIND_ERR_STATE, ErrorKind::State as i32);
const_assert_eq!(RESCIND_ERR_CONFLICT, ErrorKind::Conflict as i32);
const_assert_eq!(RESCIND_ERR_UNDO_PENDING, ErrorKind::UndoPending as i32);
const_assert_eq!(RESCIND_ERR_NOT_READY, ErrorKind::NotReady as i32);
const_assert_eq!(RESCIND_ERR_IO, ErrorKind::Io as i32);
const_assert_eq!(RESCIND_ERR_OUTCOME_UNKNOWN, ErrorKind::OutcomeUnknown as i32);
const_assert_eq!(RESCIND_ERR_REOPEN_NEEDED, ErrorKind::ReopenNeeded as i32);
const_assert_eq!(RESCIND_ERR_UNVOUCHED, ErrorKind::Unvouched as i32);
const_assert_eq!(RESCIND_ERR_UNRESTORED, ErrorKind::Unrestored as i32);
const_assert_eq!(RESCIND_ERR_OUTSIDE_ROOT, ErrorKind::OutsideRoot as i32);
const_assert_eq!(RESCIND_ERR_IRREVERSIBLE, ErrorKind::Irreversible as i32);
const_assert_eq!(RESCIND_ERR_UNSUPPORTED, ErrorKind::Unsupported as i32);
const_assert_eq!(RESCIND_ERR_FORKED, ErrorKind::Forked as i32);
const_assert_eq!(RESCIND_ERR_INTERNAL, ErrorKind::Internal as i32);
const_assert_eq!(RESCIND_ERR_DEADLOCK, ErrorKind::Deadlock as i32);
const_assert_eq!(RESCIND_ERR_INTERRUPTED, ErrorKind::Interrupted as i32);
const_assert_eq!(RESCIND_ERR_HOST, ErrorKind::Host as i32);

/// Describes a status. The string is static, and never null. Any thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn rescind_strerror(status: rescind_status) -> *const c_char {
    crate::error::status_message(status).as_ptr()
}

/// The library's version as "MAJOR.MINOR.PATCH". The string is static. Any thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn rescind_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

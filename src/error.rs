//! The kinds of failure that every piece shares, and the error of the `no_std` pieces.

use core::ffi::CStr;
use core::fmt;

/// What went wrong. Each value is also the C status of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum ErrorKind {
    /// An argument is null or out of range.
    Argument = 1,
    /// Memory is not aligned as the call requires.
    Misaligned = 2,
    /// Memory or an output array is too small.
    TooSmall = 3,
    /// The input is past a stated limit.
    Limit = 4,
    /// There is no room left.
    Full = 5,
    /// The memory or file does not hold the expected structure.
    Magic = 6,
    /// The structure has a version that this library does not read.
    Version = 7,
    /// Stored bytes are damaged.
    Damaged = 8,
    /// The index does not agree with the pool.
    Mismatch = 9,
    /// There is no such entry.
    NotFound = 10,
    /// The xid is already in use.
    DuplicateXid = 11,
    /// The GID is already in use.
    DuplicateGid = 12,
    /// The GID is longer than 200 bytes.
    GidTooLong = 13,
    /// The call is not valid in the object's present state.
    State = 14,
    /// Another transaction owns the key.
    Conflict = 15,
    /// The host must first apply pending undo records.
    UndoPending = 16,
    /// The operation has not finished yet.
    NotReady = 17,
    /// A system call failed.
    Io = 18,
    /// A sync failed, so the outcome is unknown until the store is reopened.
    OutcomeUnknown = 19,
    /// The store refuses writes after a failed sync; reopen it.
    ReopenNeeded = 20,
    /// The machine restarted while the store held unsynced work.
    Unvouched = 21,
    /// Some changes could not be undone and stay pending.
    Unrestored = 22,
    /// The path leads outside the root or into the store.
    OutsideRoot = 23,
    /// This user could not undo the operation.
    Irreversible = 24,
    /// The kernel or file system lacks a feature that the store needs.
    Unsupported = 25,
    /// The handle belongs to the process that opened it.
    Forked = 26,
    /// A fault in rescind itself.
    Internal = 27,
    /// Waiting would never end, since the owner waits for this transaction. Roll it back.
    Deadlock = 28,
    /// The host ended a wait.
    Interrupted = 29,
    /// One of the host's callbacks failed.
    Host = 30,
}

/// Indexed by status.
const MESSAGES: [&CStr; ErrorKind::Host as usize + 1] = [
    c"success",
    c"an argument is null or out of range",
    c"memory is not aligned as the call requires",
    c"memory or an output array is too small",
    c"the input is past a stated limit",
    c"there is no room left",
    c"the memory or file does not hold the expected structure",
    c"the structure has a version that this library does not read",
    c"stored bytes are damaged",
    c"the index does not agree with the pool",
    c"there is no such entry",
    c"the xid is already in use",
    c"the GID is already in use",
    c"the GID is longer than 200 bytes",
    c"the call is not valid in the object's present state",
    c"another transaction owns the key",
    c"the host must first apply pending undo records",
    c"the operation has not finished yet",
    c"a system call failed",
    c"a sync failed, so the outcome is unknown until the store is reopened",
    c"the store refuses writes after a failed sync; reopen it",
    c"the machine restarted while the store held unsynced work",
    c"some changes could not be undone and stay pending",
    c"the path leads outside the root or into the store",
    c"this user could not undo the operation",
    c"the kernel or file system lacks a feature that the store needs",
    c"the handle belongs to the process that opened it",
    c"a fault in rescind itself",
    c"transactions are waiting for each other",
    c"a wait was interrupted",
    c"a callback of the host's failed",
];

pub(crate) fn status_message(status: i32) -> &'static CStr {
    let known = usize::try_from(status).ok().and_then(|index| MESSAGES.get(index));
    known.copied().unwrap_or(c"unknown status")
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(status_message(*self as i32).to_str().unwrap_or_default())
    }
}

/// A failure in one of the `no_std` pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    cause: &'static str,
    offset: Option<u64>,
}

impl Error {
    pub(crate) const fn new(kind: ErrorKind, cause: &'static str) -> Self {
        Self { kind, cause, offset: None }
    }

    pub(crate) const fn argument(cause: &'static str) -> Self {
        Self::new(ErrorKind::Argument, cause)
    }

    pub(crate) const fn damaged(cause: &'static str, offset: u64) -> Self {
        Self::new(ErrorKind::Damaged, cause).at(offset)
    }

    pub(crate) const fn at(self, offset: u64) -> Self {
        Self { offset: Some(offset), ..self }
    }

    #[cfg(feature = "std")]
    pub(crate) const fn cause(&self) -> &'static str {
        self.cause
    }

    /// What went wrong.
    pub const fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Where it went wrong, if the failure has a place: a byte offset or a buffer number.
    pub const fn offset(&self) -> Option<u64> {
        self.offset
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, "")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause {
            "" => self.kind.fmt(f)?,
            cause => f.write_str(cause)?,
        }
        match self.offset {
            Some(offset) => write!(f, " at offset {offset}"),
            None => Ok(()),
        }
    }
}

impl core::error::Error for Error {}

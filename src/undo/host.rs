//! What the calls that apply records ask of the host, and what they tell it.

use core::{fmt, ptr};

use super::record::Record;
use crate::{Error, ErrorKind};

/// The engine whose pages a rollback restores.
pub trait Host {
    /// Why a callback, or the rollback, may fail.
    type Error: From<Error>;

    /// Where `page` probably is, or null. The address is only prefetched, so it may be stale.
    fn locate(&mut self, _page: u64) -> *const u8 {
        ptr::null()
    }

    /// Locks `page`, and gives its bytes. Consecutive images of one page share a lock.
    ///
    /// # Errors
    /// The rollback stops before the image, and does not call `unlock`.
    fn lock(&mut self, page: u64) -> Result<&mut [u8], Self::Error>;

    /// Ends the last `lock`.
    fn unlock(&mut self, _page: u64) {}

    /// Applies a record of one of the host's own kinds.
    ///
    /// # Errors
    /// The rollback stops before the record. By default it always does, with `UndoPending`.
    fn undo(&mut self, _record: &Record<'_>) -> Result<(), Self::Error> {
        Err(Error::new(ErrorKind::UndoPending, "the host must apply its own record").into())
    }
}

/// How far a call got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// How many records it applied.
    pub applied: usize,
    /// False if the budget ran out first. Call again to go on.
    pub is_done: bool,
}

/// A call that ended early. Every record before the one that stopped it was applied, and the same
/// call goes on from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stopped<E> {
    /// The host's error; `Damaged`; or `TooSmall` if an image reaches beyond its page.
    pub cause: E,
    /// How many records it applied.
    pub applied: usize,
    /// The record that stopped it, or that holds the bad link; 0 if none did.
    pub position: u64,
}

impl<E: From<Error>> From<Error> for Stopped<E> {
    fn from(error: Error) -> Self {
        Self { cause: error.into(), applied: 0, position: error.offset().unwrap_or(0) }
    }
}

impl<E: fmt::Display> fmt::Display for Stopped<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the rollback stopped after {} records: {}", self.applied, self.cause)
    }
}

impl<E: fmt::Debug + fmt::Display> core::error::Error for Stopped<E> {}

//! What the table knows about one prepared transaction.

use core::fmt;

use crate::{Error, ErrorKind};

/// The longest global identifier. A GID is any bytes, and may be empty.
pub const MAX_GID_BYTES: usize = 200;

/// Where a prepared transaction's state is kept. An entry only moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Stage {
    /// The xid and the GID are claimed, and the log positions are not known yet.
    Reserved = 1,
    /// The state is in the host's log only.
    Logged = 2,
    /// A checkpoint has yielded the entry and was not confirmed: an unsynced copy may exist.
    Offered = 3,
    /// The state is durable outside the log.
    Spilled = 4,
}

impl Stage {
    #[inline]
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        match number {
            1 => Some(Self::Reserved),
            2 => Some(Self::Logged),
            3 => Some(Self::Offered),
            4 => Some(Self::Spilled),
            _ => None,
        }
    }

    /// Whether a host that removes such an entry may have spilled state to delete.
    pub fn has_state_to_delete(self) -> bool {
        self >= Self::Offered
    }

    pub(super) fn needs_log(self) -> bool {
        matches!(self, Self::Logged | Self::Offered)
    }
}

/// One prepared transaction. It displays as one line, for a debug log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// The full transaction identifier.
    pub xid: u64,
    /// The global identifier.
    pub gid: &'a [u8],
    /// The log position where its state starts. With `end`, 0 if it is not known.
    pub start: u64,
    /// The log position just past its state.
    pub end: u64,
    /// Whatever the host likes.
    pub host_word: u64,
    /// Where its state is kept.
    pub stage: Stage,
}

impl<'a> Entry<'a> {
    /// An entry whose state is in the log.
    pub const fn new(xid: u64, gid: &'a [u8], start: u64, end: u64) -> Self {
        Self { xid, gid, start, end, host_word: 0, stage: Stage::Logged }
    }

    /// An entry that claims its xid and GID before its log positions are known.
    pub const fn reserved(xid: u64, gid: &'a [u8]) -> Self {
        Self { stage: Stage::Reserved, ..Self::new(xid, gid, 0, 0) }
    }

    /// An entry found outside the log at start-up, with no positions.
    pub const fn spilled(xid: u64, gid: &'a [u8]) -> Self {
        Self { stage: Stage::Spilled, ..Self::new(xid, gid, 0, 0) }
    }

    #[inline]
    pub(super) fn validate(&self) -> Result<(), Error> {
        check_gid(self.gid)?;
        check_positions(self.start, self.end)
    }
}

#[inline]
pub(super) fn check_gid(gid: &[u8]) -> Result<(), Error> {
    if gid.len() > MAX_GID_BYTES { Err(ErrorKind::GidTooLong.into()) } else { Ok(()) }
}

#[inline]
pub(super) fn check_positions(start: u64, end: u64) -> Result<(), Error> {
    if start > end { Err(Error::argument("the start position is past the end")) } else { Ok(()) }
}

impl fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A client chooses the GID, so it must not be able to forge a log line.
        write!(f, "prepared transaction {} (\"{}\"): ", self.xid, self.gid.escape_ascii())?;
        match self.stage {
            Stage::Reserved => f.write_str("reserved"),
            Stage::Spilled => f.write_str("spilled"),
            _ => write!(f, "in the log from {} to {}", self.start, self.end),
        }
    }
}

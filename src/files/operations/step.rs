//! A step: one record, and the one change that it undoes. Planning turns operations into steps.

use std::vec::Vec;

use smallvec::SmallVec;

use crate::ErrorKind;
use crate::files::records::inverse::Inverse;
use crate::files::root::Root;
use crate::os::disk::{Change, Errno, Stat};
use crate::os::error::{Error, Result};
use crate::os::file::File;

pub(super) type Keys = SmallVec<[u64; 4]>;

pub(super) struct Step<'a> {
    /// Those of the record's names and then those of its files, each in the record's order.
    pub keys: Keys,
    pub kind: u16,
    pub payload: Vec<u8>,
    pub action: Action<'a>,
    /// The inode that a value record is about.
    pub stat: Option<Stat>,
    /// A stretch of the file whose before-image is still to be logged, in further records.
    pub unlogged: Option<(u64, u64)>,
    /// The file, if planning had it open.
    pub file: Option<File>,
    /// A step that can be logged only when this one is durable.
    pub then: Option<Then>,
    /// No older record makes this one pointless.
    pub is_needed: bool,
    /// The space that its change frees, and its undo will need.
    pub freed_bytes: u64,
    /// For the `offset` of its records.
    pub flags: u32,
    /// Its operation's place in the batch.
    pub operation: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    /// What the record says: its move or exchange.
    Move,
    /// At the record's place.
    Change(Change<'a>),
    Write(u64, &'a [u8]),
    Truncate(u64),
    /// Only takes its key.
    Nothing,
}

/// The file that a step leaves at its record's first place goes on to `to`.
pub(super) struct Then {
    pub parent_inode: u64,
    pub to: Vec<u8>,
    pub name_keys: Keys,
}

impl<'a> Step<'a> {
    pub fn new(keys: Keys, inverse: Inverse<'_>, action: Action<'a>) -> Self {
        let (kind, payload) = inverse.encode();
        Self {
            keys,
            kind,
            payload,
            action,
            stat: None,
            unlogged: None,
            file: None,
            then: None,
            is_needed: true,
            freed_bytes: 0,
            flags: 0,
            operation: 0,
        }
    }

    pub fn inverse(&self) -> Result<Inverse<'_>> {
        Inverse::parse(self.kind, &self.payload)
            .ok_or_else(|| Error::new(ErrorKind::Internal, "a step's own record is malformed"))
    }
}

/// Names the cause where the bare `errno` would puzzle: the caller asked for no move.
pub(super) fn move_error(errno: Errno) -> Error {
    let cause = match errno {
        Errno::XDEV => {
            "it cannot be moved to or from .rescind: it is on another file system, or in an overlay's lower layer"
        }
        Errno::BUSY => "it cannot be moved, because it is a mount point",
        _ => "",
    };
    Error::io(errno, cause)
}

/// The most bytes of a file that one record holds.
pub(super) fn stretch_bytes(root: &Root) -> u64 {
    (root.store.segment_bytes() / 8).min(256 << 10)
}

//! The records of a paged file.

use std::borrow::Cow;

use crate::ErrorKind;
use crate::files::records::place::{Identity, Place};
use crate::os::error::{Error, Result};

/// The largest page.
pub const MAX_PAGE_BYTES: usize = 256 << 10;
/// How many bytes a guard covers, and how many spare ones it needs.
pub const GUARD_BYTES: usize = 20;
/// The first bytes of a guard. Its token follows.
pub const GUARD_MARK: [u8; 4] = *b"rscd";
/// A write within this much of a file's start is never torn.
pub(crate) const SECTOR_BYTES: usize = 512;

/// Says whose undo a guarded file is waiting for. A file with no guard has two times instead.
pub(crate) type Token = [u8; GUARD_BYTES - GUARD_MARK.len()];

/// Where in a file's first 511 bytes to keep a mark for as long as the file is unfit for other
/// programs to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    offset: usize,
    spare_offset: usize,
}

impl Guard {
    /// The guard covers [`GUARD_BYTES`] at `offset`. What they hold waits meanwhile at
    /// `spare_offset`, where the file must always have zeros.
    ///
    /// # Errors
    /// `Argument` if the two overlap, or either ends beyond byte 511.
    pub fn new(offset: usize, spare_offset: usize) -> Result<Self> {
        // Short of the sector's end, so that an empty file with its guard is smaller than any other.
        if offset.abs_diff(spare_offset) < GUARD_BYTES
            || offset.max(spare_offset) >= SECTOR_BYTES - GUARD_BYTES
        {
            let cause = "a guard needs two separate stretches of 20 bytes within the first 511";
            return Err(Error::new(ErrorKind::Argument, cause));
        }
        Ok(Self { offset, spare_offset })
    }

    pub(crate) fn offsets(self) -> [usize; 2] {
        [self.offset, self.spare_offset]
    }

    /// How much of the file it touches. An empty file has this size while its guard is up.
    pub(crate) fn end(self) -> usize {
        self.offset.max(self.spare_offset) + GUARD_BYTES
    }

    /// The token, if the guard is up in a file that starts so.
    pub(crate) fn token(self, start: &[u8]) -> Option<Token> {
        start
            .get(self.offset..self.offset + GUARD_BYTES)?
            .strip_prefix(&GUARD_MARK)?
            .try_into()
            .ok()
    }

    pub(crate) fn raise(self, start: &mut [u8], token: &Token) -> Result<()> {
        if start[self.spare_offset..][..GUARD_BYTES] != [0; GUARD_BYTES]
            || self.token(start).is_some()
        {
            let cause = std::format!(
                "a guarded file must have zeros in the 20 bytes at {}, and no guard of its own at {}",
                self.spare_offset,
                self.offset
            );
            return Err(Error::new(ErrorKind::Argument, cause));
        }
        start.copy_within(self.offset..self.offset + GUARD_BYTES, self.spare_offset);
        let (mark, rest) = start[self.offset..][..GUARD_BYTES].split_at_mut(GUARD_MARK.len());
        mark.copy_from_slice(&GUARD_MARK);
        rest.copy_from_slice(token);
        Ok(())
    }

    /// Does nothing if it is down.
    pub(crate) fn lift(self, start: &mut [u8]) {
        if self.token(start).is_some() {
            start.copy_within(self.spare_offset..self.spare_offset + GUARD_BYTES, self.offset);
            start[self.spare_offset..][..GUARD_BYTES].fill(0);
        }
    }
}

/// How a file is paged. Transactions that disagree on it take turns at the whole file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub page_bytes: u64,
    pub guard: Option<Guard>,
}

impl Shape {
    pub fn new(page_bytes: usize, guard: Option<Guard>) -> Result<Self> {
        let least = guard.map_or(1, |_| SECTOR_BYTES);
        if !(least..=MAX_PAGE_BYTES).contains(&page_bytes) {
            let cause =
                std::format!("a page has {least} to {MAX_PAGE_BYTES} bytes, not {page_bytes}");
            return Err(Error::new(ErrorKind::Argument, cause));
        }
        Ok(Self { page_bytes: page_bytes as u64, guard })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Paged<'a> {
    pub place: Place<'a>,
    pub identity: Identity,
    /// The key of the file's inode, from which the record's own come.
    pub file_key: u64,
    pub shape: Shape,
    pub token: Token,
    pub part: Part<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Part<'a> {
    /// Its inverse lifts the guard, unless a transaction still has a share.
    Duty,
    /// Undoes nothing: while it is pending, no other transaction may change the file as a whole.
    Share,
    /// The size just before this record, and before the transaction first changed it.
    Size {
        before_bytes: u64,
        base_bytes: u64,
    },
    Image(Image<'a>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Image<'a> {
    pub number: u64,
    /// Less than a page if the file ended there.
    pub length: usize,
    /// Empty if all were zeros.
    pub bytes: &'a [u8],
    /// The transaction's first size, if the page reaches beyond it. The record then has the size's
    /// key too, so that it is undone before the file is cut back.
    pub base_bytes: Option<u64>,
}

impl Part<'_> {
    pub fn base_bytes(&self) -> Option<u64> {
        match *self {
            Self::Size { base_bytes, .. } => Some(base_bytes),
            Self::Image(image) => image.base_bytes,
            Self::Duty | Self::Share => None,
        }
    }
}

impl<'a> Image<'a> {
    pub fn contents(&self) -> Cow<'a, [u8]> {
        if self.bytes.is_empty() { std::vec![0; self.length].into() } else { self.bytes.into() }
    }
}

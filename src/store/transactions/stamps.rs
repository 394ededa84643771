//! The file `stamps`: what the key index is checked against, a bucket at a time.
//!
//! Each change of a bucket gets a *stamp*, a number that grows with the log. It is written into the
//! bucket's seal, and then here. A bucket that is zeroed, old or misplaced fails against its stamp.
//! 1. A bucket's stamps only grow, and those after a checkpoint's start are at least its position.
//! 2. After a power cut, the stamps since the checkpoint are *in doubt*: either file may have lost
//!    them, and replay makes those changes again. The bucket must then match its stamp from before.
//! 3. Any other mismatch, a false alarm too, only has the index built again.

use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::os::error::{Doing, Result};
use crate::os::file::File;
use crate::undo::key_index::{Seal, Witness};

pub(super) const FILE: &str = "stamps";
pub(super) const HEADER_BYTES: usize = 64;

/// A bucket's latest stamp, and its latest from before the newest checkpoint began.
pub(super) type Entry = [u64; 2];

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    checksum: u64,
    /// The position of the newest checkpoint that was begun.
    pub checkpoint: u64,
    pub doubt: [u64; 2],
}

impl Header {
    fn checksum(&self, salt: u64) -> u64 {
        xxh3_64_with_seed(&self.as_bytes()[8..], salt)
    }

    /// `None` unless it is whole, and this store's.
    pub(super) fn read(file: &File, salt: u64) -> Result<Option<Self>> {
        let mut header = Self::new_zeroed();
        file.read(0, header.as_mut_bytes()).doing("reading", FILE)?;
        let is_possible = (header.checkpoint | header.doubt[0] | header.doubt[1]) >> 63 == 0;
        Ok((is_possible && header.checksum == header.checksum(salt)).then_some(header))
    }

    pub(super) fn write(file: &File, salt: u64, checkpoint: u64, doubt: [u64; 2]) -> Result<()> {
        let mut header = Self { checksum: 0, checkpoint, doubt };
        header.checksum = header.checksum(salt);
        file.write(0, header.as_bytes()).doing("writing", FILE)
    }
}

/// The stamp that a bucket must at least have.
#[inline(always)]
fn due([latest, earlier]: Entry, doubt: &Range<u64>) -> u64 {
    if doubt.contains(&latest) { earlier } else { latest }
}

pub(super) fn seal(at: usize, stamp: u64) -> Seal {
    [stamp, at as u64 + 1]
}

#[inline(always)]
pub(super) fn matches(at: usize, [stamp, place]: Seal, entry: Entry, doubt: &Range<u64>) -> bool {
    stamp >= due(entry, doubt) && (place == at as u64 + 1 || stamp == 0)
}

pub(super) struct Stamps<'a> {
    pub entries: &'a mut [Entry],
    pub doubt: Range<u64>,
    /// Where the newest checkpoint began.
    pub checkpoint: u64,
    /// The position of the record that is taking effect.
    pub position: u64,
}

impl Witness for Stamps<'_> {
    #[inline(always)]
    fn vouches_for(&self, at: usize, found: Seal) -> bool {
        matches(at, found, self.entries[at], &self.doubt)
    }

    #[inline(always)]
    fn note(&mut self, at: usize, found: &mut Seal) {
        let entry = &mut self.entries[at];
        let (before, lowest) = (due(*entry, &self.doubt), self.checkpoint.max(self.doubt.end));
        let stamp = found[0].saturating_add(1).max(self.position).max(lowest);
        *found = seal(at, stamp);
        fence(Release);
        *entry = [stamp, if before < lowest { before } else { entry[1] }];
    }
}

//! How far a scan has come, and what it has found but not yet reported.

use core::ops::{Bound, RangeBounds};

use crate::{Error, ErrorKind};

pub(super) const HELD_WORDS: usize = 512;

/// The values of `Cursor::stage`. They are far from 0, so that a C cursor that was never
/// initialised is refused.
pub(super) mod stage {
    pub const NEW: u32 = 0x7263_0001;
    /// `held` is a bitmap of matches, whose bit 0 is the buffer `window`.
    pub const PASS: u32 = 0x7263_0002;
    /// `held` lists buffers that may belong to the current relation.
    pub const INDEX: u32 = 0x7263_0003;
}

/// The position of one scan. Use it with one query and one pool, from start to end.
// Any bytes are a cursor that is safe to use, because C owns the memory.
#[derive(Clone, Debug)]
#[repr(C)]
pub struct Cursor {
    pub(super) lines_read: u64,
    pub(super) stage: u32,
    pub(super) first: u32,
    pub(super) end: u32,
    /// The first buffer that has not been examined.
    pub(super) next: u32,
    pub(super) window: u32,
    /// `held[taken..filled]` is still to be reported.
    pub(super) taken: u32,
    pub(super) filled: u32,
    /// How many of the query's relations the index has begun.
    pub(super) relations_begun: u32,
    /// The buckets of the current relation's spread that are still to be read.
    pub(super) spread_left: u32,
    reserved: [u32; 5],
    pub(super) held: [u32; HELD_WORDS],
}

impl Cursor {
    /// Starts a scan of a range of buffers, such as `..` or a worker's share of the pool. The part
    /// of the range that lies past the end of the pool is ignored.
    #[inline]
    pub fn new(buffers: impl RangeBounds<u32>) -> Self {
        let first = match buffers.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match buffers.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u32::MAX,
        };
        Self {
            lines_read: 0,
            stage: stage::NEW,
            first,
            end,
            next: first,
            window: 0,
            taken: 0,
            filled: 0,
            relations_begun: 0,
            spread_left: 0,
            reserved: [0; 5],
            held: [0; HELD_WORDS],
        }
    }

    /// As `new`, in place. It leaves `held` alone, since few scans by the index touch much of it.
    #[cfg(feature = "capi")]
    #[inline]
    pub(crate) fn restart(&mut self, first: u32, end: u32) {
        (self.lines_read, self.stage, self.first, self.end) = (0, stage::NEW, first, end);
        (self.taken, self.filled, self.relations_begun) = (0, 0, 0);
    }

    /// The work so far: about how many cache lines of descriptors and index have been read.
    pub fn lines_read(&self) -> u64 {
        self.lines_read
    }

    #[inline]
    pub(super) fn count_lines(&mut self, lines: u64) {
        self.lines_read = self.lines_read.wrapping_add(lines);
    }

    /// Refuses a cursor that is neither new nor already at `stage`.
    #[inline]
    pub(super) fn enter(&mut self, stage: u32) -> Result<(), Error> {
        if self.stage != stage::NEW && self.stage != stage {
            let cause = "the cursor is not initialised, or belongs to another kind of scan";
            return Err(Error::new(ErrorKind::State, cause));
        }
        self.stage = stage;
        Ok(())
    }
}

//! The log's space: numbered segments, each lying in one extent of the file `log`.
//!
//! A position is a segment's number times the segment size, plus an offset. Numbers only grow.
//! 1. A segment is held while recovery would read it, or an unfinished transaction wrote in it.
//!    Otherwise its extent is free.
//! 2. Free space always covers the marks and decisions that unfinished transactions may yet write,
//!    and one spare segment, so that undo and recovery need no more of a full disk.

use std::sync::atomic::Ordering::Release;

use super::engine::{Backing, Engine, Locked};
use super::error::{Doing, Error, Result, own_path};
use super::shared::FREE;
use crate::ErrorKind;
use crate::undo::record::HEADER_BYTES;

pub(super) const MAX_EXTENTS: u32 = 1 << 16;
pub(super) const NUMBER: usize = 0;
/// The bytes of records in a segment that is no longer the newest.
pub(super) const LENGTH: usize = 1;
const HOLDERS: usize = 2;

/// Free extents that are kept for reuse rather than given back to the file system.
const KEPT_EXTENTS: u32 = 16;

/// Whether so many records, or bytes for their marks, could belong to the largest log.
pub(super) fn is_possible_count(count: u64) -> bool {
    count >> 40 == 0
}

impl Engine {
    #[inline]
    pub(crate) fn segment_bytes(&self) -> u64 {
        self.geometry.segment_bytes.into()
    }

    /// A position's segment number and offset.
    #[inline]
    pub(super) fn split(&self, position: u64) -> (u64, u64) {
        let size = self.segment_bytes();
        (position >> size.trailing_zeros(), position & (size - 1))
    }

    pub(super) fn file_offset(&self, extent: u32, position: u64) -> u64 {
        u64::from(extent) * self.segment_bytes() + self.split(position).1
    }

    /// Whether a record fits at `position`, before the room for the record that ends a segment.
    /// No position is ever that of the next segment's start by accident.
    #[inline]
    pub(super) fn fits(&self, position: u64, stride: usize) -> bool {
        self.split(position).1 + ((stride + HEADER_BYTES) as u64) < self.segment_bytes()
    }
}

impl Locked<'_> {
    /// The extent that holds a position.
    #[inline(always)]
    pub fn extent_of(&mut self, position: u64) -> Result<u32> {
        let (number, _) = self.engine.split(position);
        let guess = self.state.extent_guesses[number as usize % 256].into();
        if guess < self.state.extents && self.row(guess)[NUMBER] == number && number != 0 {
            return Ok(guess);
        }
        let extent = (0..self.state.extents).find(|&extent| self.row(extent)[NUMBER] == number);
        let extent = extent.filter(|_| number != 0).ok_or_else(|| {
            Error::new(ErrorKind::Damaged, "a link points outside the log").in_file(own_path("log"))
        })?;
        self.state.extent_guesses[number as usize % 256] = extent as u16;
        Ok(extent)
    }

    /// How many bytes of records the segment in `extent` has.
    pub fn length_of(&mut self, extent: u32) -> u64 {
        let (newest, length) = self.engine.split(self.engine.end());
        let row = self.row(extent);
        if row[NUMBER] == newest { length } else { row[LENGTH] }
    }

    #[inline]
    pub fn hold(&mut self, extent: u32, slot: usize) {
        self.row(extent)[HOLDERS + slot / 64] |= 1 << (slot % 64);
    }

    /// Calls `visit` with each unfinished transaction's slot that wrote in the extent.
    pub fn for_each_holder(&mut self, extent: u32, mut visit: impl FnMut(usize)) {
        let (number, in_use) = (self.row(extent)[NUMBER], self.state.slots_in_use as usize);
        for word in 0..in_use.div_ceil(64) {
            let mut bits = self.row(extent)[HOLDERS + word];
            while bits != 0 {
                let at = 64 * word + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                // A bit outlives its transaction; the slot's later users began in later segments.
                let began = self
                    .slots()
                    .get(at)
                    .filter(|slot| slot.phase != FREE)
                    .map_or(0, |slot| slot.began);
                if began != 0 && self.engine.split(began).0 <= number {
                    visit(at);
                }
            }
        }
    }

    pub fn has_holder(&mut self, extent: u32) -> bool {
        let mut found = false;
        self.for_each_holder(extent, |_| found = true);
        found
    }

    pub fn is_held(&mut self, extent: u32) -> bool {
        let number = self.row(extent)[NUMBER];
        number != 0
            && (number >= self.engine.split(self.state.keep_from).0 || self.has_holder(extent))
    }

    fn count_free(&mut self) {
        self.state.free_extents =
            (0..self.state.extents).filter(|&extent| !self.is_held(extent)).count() as u32;
    }

    /// Whether rule 2 would hold with `extents` free, after a record of `stride` bytes.
    #[inline]
    fn has_room(&self, extents: u32, stride: usize, promised_bytes: u64) -> bool {
        let (size, end) = (self.engine.segment_bytes(), self.engine.end());
        let left = if self.engine.fits(end, stride) { size - self.engine.split(end).1 } else { 0 };
        let decisions = 2 * HEADER_BYTES as u64 * u64::from(self.state.slots_in_use);
        let marks = self.state.reserved_bytes + promised_bytes;
        // A mark that does not fit wastes the end of a segment: at most a quarter of it.
        left + u64::from(extents) * size >= stride as u64 + (marks + decisions) * 3 / 2 + size
    }

    /// Makes room for a record, and for the `promised_bytes` that it may later need.
    #[inline]
    pub fn make_room(&mut self, stride: usize, promised_bytes: u64) -> Result<()> {
        if self.has_room(self.state.free_extents, stride, promised_bytes) {
            return Ok(());
        }
        self.count_free();
        while !self.has_room(self.state.free_extents, stride, promised_bytes) {
            self.add_extent()?;
        }
        Ok(())
    }

    fn add_extent(&mut self) -> Result<()> {
        let extent = self.state.extents;
        if extent == MAX_EXTENTS {
            return Err(Error::new(
                ErrorKind::Full,
                std::format!("unfinished transactions hold {MAX_EXTENTS} segments of log"),
            ));
        }
        self.allocate(extent)?;
        self.set_extents(extent + 1)?;
        self.state.free_extents += 1;
        Ok(())
    }

    /// Writing through a mapping to a hole on a full disk would be a SIGBUS.
    pub fn allocate(&self, extent: u32) -> Result<()> {
        let (engine, size) = (self.engine, self.engine.segment_bytes());
        engine
            .disk
            .allocate(engine.log.fd, u64::from(extent) * size, size)
            .doing("reserving space", "log")
    }

    /// Grows the segment table to `extents` rows.
    pub fn set_extents(&mut self, extents: u32) -> Result<()> {
        let (engine, old) = (self.engine, self.state.extents);
        if extents <= old {
            return Ok(());
        }
        if let Backing::Shared { file, .. } = &engine.backing {
            let (from, to) =
                (engine.offsets.size_bytes(old) as u64, engine.offsets.size_bytes(extents) as u64);
            if file.size_bytes().doing("reading", "shared")? < to {
                engine
                    .disk
                    .allocate(file.fd, from, to - from)
                    .doing("reserving space", "shared")?;
            }
        }
        self.map_rows(extents)?;
        (old..extents).for_each(|extent| self.row(extent).fill(0));
        self.state.extents = extents;
        Ok(())
    }

    /// The lowest extent that `is_free` accepts, or a new one.
    pub fn take_extent(&mut self, is_free: fn(&mut Self, u32) -> bool) -> Result<u32> {
        match (0..self.state.extents).find(|&extent| is_free(self, extent)) {
            Some(extent) => self.allocate(extent).map(|()| extent),
            None => self.add_extent().map(|()| self.state.extents - 1),
        }
    }

    /// Moves the end of the log to the start of a new segment.
    pub fn start_segment(&mut self, number: u64, extent: u32) -> Result<()> {
        self.set_extents(extent + 1)?;
        let row = self.row(extent);
        row.fill(0);
        row[NUMBER] = number;
        self.state.free_extents = self.state.free_extents.saturating_sub(1);
        self.engine.control().end.store(number * self.engine.segment_bytes(), Release);
        Ok(())
    }

    /// Gives a few surplus extents at the file's end back to the file system.
    pub fn trim(&mut self) {
        self.count_free();
        for _ in 0..4 {
            let (last, size) = (self.state.extents - 1, self.engine.segment_bytes());
            let Some(surplus) = self.state.free_extents.checked_sub(KEPT_EXTENTS) else { return };
            if self.is_held(last) || !self.has_room(surplus, 0, 0) {
                return;
            }
            self.state.free_extents -= 1;
            self.state.extents = last;
            // If this fails the blocks stay, and serve when the file grows again.
            let _ = self.engine.disk.punch(self.engine.log.fd, u64::from(last) * size, size);
        }
    }
}

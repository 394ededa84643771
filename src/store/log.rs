//! Appending to the log, and reading it back.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::vec::Vec;

use crossbeam_epoch::Guard;
use smallvec::SmallVec;
use zerocopy::{FromBytes, IntoBytes};

use super::apply::KIND_NEXT_SEGMENT;
use super::engine::{Engine, Locked};
use super::error::{Doing, Error, Result, own_path};
use crate::prefetch::prefetch;
use crate::undo::key_index::Spot;
use crate::undo::record::{HEADER_BYTES, Header};
use crate::undo::{NewRecord, Record};

/// Where a record goes in its chain.
#[derive(Clone, Copy, Default)]
pub(super) struct Placing<'a> {
    pub xid: u64,
    pub previous: u64,
    pub links: &'a [u64],
    /// The entry for its only key, if the caller has already found one.
    pub spot: Option<Spot>,
}

/// A record that is about the log or a transaction, and undoes nothing.
pub(super) fn control_record(kind: u16, offset: u32, payload: &[u8]) -> NewRecord<'_> {
    NewRecord { kind, flags: 0, offset, keys: &[], payload }
}

/// The room that a record takes.
#[inline]
pub(super) fn stride_of(record: &Record<'_>) -> u64 {
    let words = record.keys().len() + record.links().len();
    (HEADER_BYTES + 8 * words + record.payload().len()).next_multiple_of(8) as u64
}

impl Engine {
    #[cold]
    pub(super) fn log_damage(&self, error: crate::Error, extent: u32, position: u64) -> Error {
        Error::from(error).in_file(own_path("log")).at(self.file_offset(extent, position))
    }

    /// A segment's bytes from `position` up to `length`.
    ///
    /// # Safety
    /// No one writes those bytes while the slice lives.
    #[inline]
    unsafe fn mapped<'g>(
        &self,
        extent: u32,
        position: u64,
        length: u64,
        guard: &'g Guard,
    ) -> Result<&'g [u8]> {
        let base = self.mappings.get(&self.log, extent, self.segment_bytes(), guard)?;
        let (offset, length) = (self.split(position).1, length.min(self.segment_bytes()));
        // SAFETY: the range lies in the extent, which stays mapped while the guard lives.
        Ok(unsafe {
            slice::from_raw_parts(base.add(offset as usize), length.saturating_sub(offset) as usize)
        })
    }

    /// A copy of a segment's bytes from `position` up to `length`, for a reader that holds nothing.
    pub(super) fn copy_out(&self, extent: u32, position: u64, length: u64) -> Result<Vec<u64>> {
        let mut words = std::vec![0; length.saturating_sub(self.split(position).1) as usize / 8];
        let offset = self.file_offset(extent, position);
        self.disk.read(self.log.fd, offset, words.as_mut_bytes()).doing("reading", "log")?;
        Ok(words)
    }
}

impl Locked<'_> {
    /// Writes a record, makes it take effect, and publishes it. Returns its position.
    /// The caller has made room, or spends room that was reserved.
    #[inline]
    pub fn append(&mut self, record: NewRecord<'_>, placing: Placing<'_>) -> Result<u64> {
        if !self.engine.fits(self.engine.end(), record.stride(placing.links.len())) {
            let extent = self.take_extent(|locked, extent| !locked.is_held(extent))?;
            self.write(control_record(KIND_NEXT_SEGMENT, extent, &[]), Placing::default())?;
        }
        let position = self.write(record, placing)?;
        if position >= self.state.next_hint {
            self.write_hint();
        }
        Ok(position)
    }

    #[inline(always)]
    fn write(&mut self, record: NewRecord<'_>, placing: Placing<'_>) -> Result<u64> {
        let (engine, position, guard) = (self.engine, self.engine.end(), crossbeam_epoch::pin());
        let (extent, stride) = (self.extent_of(position)?, record.stride(placing.links.len()));
        let offset = engine.split(position).1 as usize;
        assert!(offset + stride < engine.segment_bytes() as usize);
        let base = engine.mappings.get(&engine.log, extent, engine.segment_bytes(), &guard)?;
        let first = base.wrapping_add(offset);
        let unsynced = position.saturating_sub(engine.control().synced.load(Acquire));
        let distance = u32::try_from(unsynced).ok().filter(|_| engine.is_power).unwrap_or(u32::MAX);
        let header =
            Header { xid: placing.xid, previous: placing.previous, distance, ..Header::default() };
        let encode =
            |into: &mut [u8]| record.encode(header, placing.links, position ^ engine.salt, into);
        if engine.is_power {
            // A store through the mapping dirties a whole folio, and the next sync writes up to 2 MB.
            let mut bytes = SmallVec::<[u8; 512]>::from_elem(0, stride);
            encode(&mut bytes);
            // A failed write may have left the record whole, so it must not be taken back.
            if engine
                .disk
                .write(engine.log.fd, engine.file_offset(extent, position), &bytes)
                .is_err()
            {
                // SAFETY: the range is in the extent and beyond the end, where only we go.
                unsafe { first.copy_from_nonoverlapping(bytes.as_ptr(), stride) };
            }
        } else {
            // The next records' lines, so that their stores do not wait at the mutex.
            (4..8).for_each(|line| prefetch(first.wrapping_add(stride + 64 * line)));
            // SAFETY: as above.
            encode(unsafe { slice::from_raw_parts_mut(first, stride) });
        }
        self.state.log_bytes += stride as u64;
        // SAFETY: the record was just written there, at an aligned offset.
        let record =
            unsafe { Record::decode_checked(slice::from_raw_parts(first, stride), position) };
        // The record is whole, so it counts: if it cannot take effect now, a repair makes it.
        self.publish(&record, extent, placing.spot).inspect_err(|_| self.state.needs_repair = 1)?;
        Ok(position)
    }

    /// Makes the record at the end of the log take effect, and moves the end past it.
    #[inline(always)]
    pub fn publish(&mut self, record: &Record<'_>, extent: u32, spot: Option<Spot>) -> Result<()> {
        let end = record.position() + stride_of(record);
        if record.kind() == KIND_NEXT_SEGMENT {
            self.row(extent)[super::segments::LENGTH] = self.engine.split(end).1;
            return self.start_segment(self.engine.split(end).0 + 1, record.offset());
        }
        self.apply(record, extent, spot)?;
        self.engine.control().end.store(end, Release);
        Ok(())
    }

    /// Reads a record of an unfinished transaction, or of the tail.
    pub fn read<'g>(&mut self, position: u64, guard: &'g Guard) -> Result<Record<'g>> {
        let (engine, extent) = (self.engine, self.extent_of(position)?);
        // SAFETY: the bytes are before the end, and no extent is reused while we hold the mutex.
        let bytes = unsafe { engine.mapped(extent, position, self.length_of(extent), guard)? };
        engine.control().records_read.fetch_add(1, Relaxed);
        Record::decode(bytes, position, engine.salt)
            .map_err(|error| engine.log_damage(error, extent, position))
    }

    /// The record at the end of the log, if a whole one was written there and not published.
    pub fn unpublished<'g>(&mut self, guard: &'g Guard) -> Result<Option<(Record<'g>, u32)>> {
        let (engine, position) = (self.engine, self.engine.end());
        let extent = self.extent_of(position)?;
        // SAFETY: only the mutex's holder writes beyond the end.
        let bytes = unsafe { engine.mapped(extent, position, engine.segment_bytes(), guard)? };
        Ok(Record::decode(bytes, position, engine.salt).ok().map(|record| (record, extent)))
    }
}

/// Reads one transaction's records without the mutex. Its caller holds a lease, or owns the
/// transaction, so their segments are not reused meanwhile.
pub(crate) struct Reader<'e> {
    engine: &'e Engine,
    xid: u64,
    /// The segment last read: its number, extent and length.
    segment: (u64, u32, u64),
    guard: Guard,
    records_read: u64,
}

impl<'e> Reader<'e> {
    pub fn new(engine: &'e Engine, xid: u64) -> Self {
        Self { engine, xid, segment: (0, 0, 0), guard: crossbeam_epoch::pin(), records_read: 0 }
    }

    /// Copies a record to the end of `buffer`, and checks the copy.
    #[inline]
    pub fn read<'b>(&mut self, position: u64, buffer: &'b mut Vec<u64>) -> Result<Record<'b>> {
        let engine = self.engine;
        let (number, offset) = engine.split(position);
        if number != self.segment.0 || offset >= self.segment.2 {
            let mut locked = engine.lock()?;
            let extent = locked.extent_of(position)?;
            self.segment = (number, extent, locked.length_of(extent));
            self.guard.repin();
        }
        let (_, extent, length) = self.segment;
        // SAFETY: the bytes are before the end, in a segment that the transaction holds.
        let bytes = unsafe { engine.mapped(extent, position, length, &self.guard)? };
        let size_bytes =
            Header::ref_from_prefix(bytes).map_or(0, |(header, _)| header.size_bytes as usize);
        let words = <[u64]>::ref_from_prefix_with_elems(
            bytes,
            size_bytes.div_ceil(8).max(HEADER_BYTES / 8),
        );
        let start = buffer.len();
        buffer.extend_from_slice(words.map_or(&[], |(words, _)| words));
        self.records_read += 1;
        let damage = |error| engine.log_damage(error, extent, position);
        let record =
            Record::decode(buffer[start..].as_bytes(), position, engine.salt).map_err(damage)?;
        if record.xid() != self.xid {
            return Err(damage(crate::Error::damaged("a link leads into another transaction", 0)));
        }
        Ok(record)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.engine.control().records_read.fetch_add(self.records_read, Relaxed);
    }
}

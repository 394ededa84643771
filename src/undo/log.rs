//! A log of records in the caller's memory, and the walk along one chain.
//!
//! The log is a ring. Positions only grow; until the ring first wraps, a record's position is its
//! byte offset in the region. No record straddles the wrap.

use core::slice;
use core::sync::atomic::{Ordering, compiler_fence};

use static_assertions::assert_eq_size;
use zerocopy::FromBytes;

use super::record::{Header, NewRecord, Record};
use crate::prefetch::prefetch;
use crate::region::{Preamble, Signature};
use crate::{Error, ErrorKind, Region};

const STATE_BYTES: usize = 64;
/// Following links, each cache miss waits for the last. So a record also says where its chain lies
/// this many records back, and a walk has that many misses under way. It is only a hint.
const LOOKAHEAD: usize = 6;

#[repr(C)]
struct State {
    preamble: Preamble,
    /// The oldest position that is still held.
    start: u64,
    /// Published last, so a killed append leaves no record.
    end: u64,
    reserved: [u64; 3],
}

assert_eq_size!(State, [u8; STATE_BYTES]);

/// Records of many transactions, in memory that the caller owns.
#[derive(Debug)]
pub struct Log<'a> {
    region: Region<'a>,
}

impl<'a> Log<'a> {
    pub(crate) const SIGNATURE: Signature = Signature { magic: *b"RSCDulog", version: 1 };

    /// The bytes needed to hold `records` records of one key each, with `payload_bytes` of payload
    /// between them. Each further key takes 8 bytes.
    ///
    /// # Errors
    /// `Limit` if that is more than the address space.
    pub fn size(records: usize, payload_bytes: usize) -> Result<usize, Error> {
        (records.checked_mul(size_of::<Header>() + 8 + 7))
            .and_then(|size| size.checked_add(payload_bytes)?.checked_add(2 * STATE_BYTES))
            .and_then(|size| size.checked_next_multiple_of(64))
            .filter(|&size| size <= isize::MAX as usize)
            .ok_or(Error::new(ErrorKind::Limit, "the log is larger than the address space"))
    }

    /// Makes an empty log that fills `region`.
    ///
    /// # Errors
    /// `TooSmall` below 128 bytes.
    pub fn init(mut region: Region<'a>) -> Result<Self, Error> {
        region.require(2 * STATE_BYTES)?;
        region.stamp(Self::SIGNATURE, region.size_bytes() & !7)?;
        let mut log = Self { region };
        (log.state_mut().start, log.state_mut().end) = (STATE_BYTES as u64, STATE_BYTES as u64);
        Ok(log)
    }

    /// Takes up a log that `init` made, here or in another process.
    ///
    /// # Errors
    /// `Magic`, `Version` or `TooSmall` if the region does not hold all of such a log.
    #[inline]
    pub fn attach(region: Region<'a>) -> Result<Self, Error> {
        let region = region.recognise(Self::SIGNATURE)?;
        region.require(2 * STATE_BYTES)?;
        let log = Self { region };
        let State { start, end, .. } = *log.state();
        let sound = start.min(end) >= STATE_BYTES as u64 && end % 8 == 0 && end >> 63 == 0;
        if !sound || end.saturating_sub(start) > log.capacity() || !log.capacity().is_multiple_of(8)
        {
            return Err(Error::damaged("the log's bounds are impossible", 0));
        }
        Ok(log)
    }

    /// Appends a record to the chain of `xid`, whose newest record is at `previous` (0 for none),
    /// and returns its position.
    ///
    /// # Errors
    /// `Full`; `Limit` or `Argument` for a bad record, or a `previous` that is not in the log.
    #[inline]
    pub fn append(&mut self, xid: u64, previous: u64, record: NewRecord<'_>) -> Result<u64, Error> {
        record.check()?;
        let State { start, end, .. } = *self.state();
        if previous != 0 && !(start..end).contains(&previous) {
            return Err(Error::argument("the previous record is not in the log"));
        }
        let (stride, capacity) = (record.stride(0) as u64, self.capacity());
        let to_wrap = capacity - (end - STATE_BYTES as u64) % capacity;
        let (position, at) =
            if stride <= to_wrap { (end, capacity - to_wrap) } else { (end + to_wrap, 0) };
        // An empty log has nothing before the wrap to keep.
        let start = if start >= end { position } else { start };
        if position + stride - start > capacity {
            return Err(Error::new(ErrorKind::Full, "the log is full"));
        }
        let distance = (position - self.ring().ancestor(previous).unwrap_or(position)) as u32;
        // SAFETY: `at + stride` is within the ring, and `&mut self` excludes other access.
        let into = unsafe {
            let first = self.region.base().add(STATE_BYTES + at as usize);
            slice::from_raw_parts_mut(first, stride as usize)
        };
        record.encode(Header { xid, previous, distance, ..Header::default() }, &[], position, into);
        // In this order, a kill leaves at worst a start beyond the end, which reads as empty.
        self.state_mut().start = start;
        compiler_fence(Ordering::Release);
        self.state_mut().end = position + stride;
        Ok(position)
    }

    /// The position after the newest record. Saved, it is a savepoint for every chain.
    pub fn end(&self) -> u64 {
        self.state().end
    }

    /// Frees the space of every record before `position`.
    ///
    /// # Errors
    /// `Argument` if `position` is beyond the end.
    pub fn discard(&mut self, position: u64) -> Result<(), Error> {
        let state = self.state_mut();
        if position > state.end {
            return Err(Error::argument("the position is beyond the end of the log"));
        }
        state.start = state.start.max(position);
        Ok(())
    }

    /// Reads and checks the record at `position`.
    ///
    /// # Errors
    /// `Damaged`, with the position.
    pub fn read(&self, position: u64) -> Result<Record<'_>, Error> {
        let bytes = self.ring().bytes_at(position);
        Record::decode(bytes.ok_or(Error::damaged(OUTSIDE, position))?, position, 0)
    }

    #[inline]
    fn ring(&self) -> Ring<'_> {
        let (State { start, end, .. }, capacity) = (self.state(), self.capacity());
        // SAFETY: the ring is the rest of the region, and only `&mut self` changes it.
        let bytes = unsafe {
            slice::from_raw_parts(self.region.base().add(STATE_BYTES), capacity as usize)
        };
        Ring { bytes, start: *start, end: *end, lap: end - (end - STATE_BYTES as u64) % capacity }
    }

    #[inline]
    fn capacity(&self) -> u64 {
        (self.region.size_bytes() - STATE_BYTES) as u64
    }

    #[inline]
    fn state(&self) -> &State {
        // SAFETY: the region is aligned and larger than a state, and any bytes are one.
        unsafe { &*self.region.base().cast() }
    }

    #[inline]
    fn state_mut(&mut self) -> &mut State {
        // SAFETY: as `state`, and `&mut self` excludes other access.
        unsafe { &mut *self.region.base().cast() }
    }
}

const OUTSIDE: &str = "a link points outside the log";
const MEMORY_PAGE_BYTES: usize = 4096;

struct Ring<'a> {
    bytes: &'a [u8],
    start: u64,
    end: u64,
    /// The newest position that lies at the ring's first byte.
    lap: u64,
}

impl<'a> Ring<'a> {
    /// The record that a walk reaches `LOOKAHEAD` steps after one whose link is `previous`.
    #[inline]
    fn ancestor(&self, previous: u64) -> Option<u64> {
        (1..LOOKAHEAD).try_fold(previous, |position, _| {
            let (header, _) = Header::ref_from_prefix(self.bytes_at(position)?).ok()?;
            (1..position).contains(&header.previous).then_some(header.previous)
        })
    }

    /// Starts fetching each memory page of a record: the processor's own prefetch stops at them.
    #[inline]
    fn prefetch_pages(&self, position: u64, likely_bytes: usize) {
        let Some(bytes) = self.bytes_at(position) else { return };
        let (start, likely_bytes) = (bytes.as_ptr(), likely_bytes.min(bytes.len()));
        for page in (start.align_offset(MEMORY_PAGE_BYTES)..likely_bytes).step_by(MEMORY_PAGE_BYTES)
        {
            (0..4).for_each(|line| prefetch(start.wrapping_add(page + 64 * line)));
        }
    }

    /// The bytes from `position` to the end of the log or the wrap.
    #[inline(always)]
    fn bytes_at(&self, position: u64) -> Option<&'a [u8]> {
        if position < self.start || position >= self.end || !position.is_multiple_of(8) {
            return None;
        }
        match position.checked_sub(self.lap) {
            Some(at) => self.bytes.get(at as usize..(self.end - self.lap) as usize),
            None => self.bytes.get(self.bytes.len().checked_sub((self.lap - position) as usize)?..),
        }
    }
}

/// A cursor along one chain, newest first. It borrows nothing, so it may be kept between steps.
// C sees this layout as `rescind_undo_walk`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Walk {
    xid: u64,
    next: u64,
    savepoint: u64,
    /// The record whose link `next` is, or 0 at the head.
    linked_from: u64,
}

impl Walk {
    /// Starts at `head`, the newest record of `xid`. The walk yields the records at or after
    /// `savepoint`, an earlier [`Log::end`]; with 0 it yields the whole chain.
    pub fn new(xid: u64, head: u64, savepoint: u64) -> Self {
        Self { xid, next: head, savepoint, linked_from: 0 }
    }

    /// The newest record not yet yielded: after a walk to a savepoint, the chain's new head.
    pub fn head(&self) -> u64 {
        self.next
    }

    /// Writes the next records to `out`, whose length is the budget, and returns how many.
    /// 0 ends the walk.
    ///
    /// # Errors
    /// `Damaged`, with the position of the bad record or of the record that holds the bad link.
    /// The good records before it are returned first. `Argument` if `out` is empty.
    #[inline]
    pub fn next<'l>(&mut self, log: &'l Log<'_>, out: &mut [Record<'l>]) -> Result<usize, Error> {
        if out.is_empty() {
            return Err(Error::argument("the budget is 0"));
        }
        let (ring, mut walk, mut count) = (log.ring(), *self, 0);
        while count < out.len() && walk.next >= walk.savepoint.max(1) {
            match walk.read(&ring) {
                Ok(record) => {
                    (walk.linked_from, walk.next) = (walk.next, record.previous);
                    out[count] = record;
                    count += 1;
                }
                Err(error) if count == 0 => return Err(error),
                Err(_) => break,
            }
        }
        *self = walk;
        Ok(count)
    }

    #[inline(always)]
    fn read<'l>(&self, ring: &Ring<'l>) -> Result<Record<'l>, Error> {
        let link_at = if self.linked_from == 0 { self.next } else { self.linked_from };
        let bytes = ring.bytes_at(self.next).ok_or(Error::damaged(OUTSIDE, link_at))?;
        if let Ok((header, _)) = Header::ref_from_prefix(bytes) {
            let ahead = bytes.as_ptr().wrapping_sub(header.distance as usize);
            (0..4).for_each(|line| prefetch(ahead.wrapping_add(56 * line)));
            if header.size_bytes as usize >= MEMORY_PAGE_BYTES {
                ring.prefetch_pages(header.previous, header.size_bytes as usize);
            }
        }
        let record = Record::decode(bytes, self.next, 0)?;
        if record.xid != self.xid {
            return Err(Error::damaged("a link leads into another transaction", link_at));
        }
        Ok(record)
    }
}

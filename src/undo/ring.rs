//! Reading a log's records as they were at one moment. An append may run meanwhile.

use core::marker::PhantomData;
use core::slice;

use zerocopy::FromBytes;

use super::hash::{Ahead, hash};
use super::record::{Header, Image, Record, mask};
use crate::Error;
use crate::prefetch::prefetch;

/// Following links, each cache miss waits for the last. So a record also says where its chain lies
/// this many records back, and a walk has that many misses under way. It is only a hint.
/// A table remembers more than this; without one, each further record back would slow an append.
const LOOKAHEAD: usize = 6;

const SPARSE_HINT_BYTES: u32 = 16 * 4096;

/// Recovery gives this salt to the checksum of each record that was settled out of turn.
pub(super) const SETTLED_SALT: u64 = 0x5E77_1ED5_E771_ED00;

#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    first: *mut u8,
    capacity: u64,
    start: u64,
    end: u64,
    /// The newest position that lies at the ring's first byte.
    lap: u64,
    bytes: PhantomData<&'a [u8]>,
}

/// A record that a link led to.
pub(super) struct Linked<'a> {
    pub record: Record<'a>,
    pub is_settled: bool,
}

impl<'a> Ring<'a> {
    /// # Safety
    /// `first` is aligned to 8 and valid for `capacity` bytes, and holds the positions from `start`
    /// to `end`. The position `origin`, which is at most `end`, lay at its first byte. During `'a`,
    /// nothing changes the records that are read.
    #[inline(always)]
    pub unsafe fn new(first: *mut u8, capacity: u64, origin: u64, start: u64, end: u64) -> Self {
        let written = end - origin;
        let lap = if written < capacity { origin } else { end - written % capacity };
        Self { first, capacity, start, end, lap, bytes: PhantomData }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// The hint for a record at `position` whose link is `previous`.
    #[inline]
    pub fn hint(&self, position: u64, previous: u64) -> u32 {
        let ancestor = (1..LOOKAHEAD).try_fold(previous, |position, _| {
            let (header, _) = Header::ref_from_prefix(self.bytes_at(position)?).ok()?;
            (1..position).contains(&header.previous).then_some(header.previous)
        });
        (position - ancestor.unwrap_or(position)) as u32
    }

    /// Where `position` lies, and how many bytes follow before the end of the log or the wrap.
    #[inline(always)]
    pub fn place(&self, position: u64) -> Option<(*mut u8, usize)> {
        if position < self.start || position >= self.end || !position.is_multiple_of(8) {
            return None;
        }
        let (at, length) = match position.checked_sub(self.lap) {
            Some(at) => (at, self.end - position),
            None => (self.capacity.checked_sub(self.lap - position)?, self.lap - position),
        };
        Some((self.first.wrapping_add(at as usize), length as usize))
    }

    #[inline(always)]
    pub fn bytes_at(&self, position: u64) -> Option<&'a [u8]> {
        // SAFETY: the bytes lie within the ring and before `end`, where no append writes.
        self.place(position).map(|(first, length)| unsafe { slice::from_raw_parts(first, length) })
    }

    /// Checks the record of `xid` at `position`, which the record at `linked_from` names, and
    /// starts fetching those before it.
    #[inline(always)]
    pub fn follow(&self, xid: u64, position: u64, linked_from: u64) -> Result<Linked<'a>, Error> {
        let damaged =
            |cause| Error::damaged(cause, if linked_from == 0 { position } else { linked_from });
        let bytes = self.bytes_at(position).ok_or_else(|| damaged(OUTSIDE))?;
        let mut ahead = Ahead::NOTHING;
        if let Ok((header, _)) = Header::ref_from_prefix(bytes) {
            prefetch_hinted(header);
            ahead.0 = bytes.as_ptr().wrapping_sub(position.wrapping_sub(header.previous) as usize);
        }
        let linked = decode(bytes, position, ahead)?;
        if linked.record.xid != xid {
            return Err(damaged("a link leads into another transaction"));
        }
        Ok(linked)
    }

    /// The stretch of memory around `position`.
    #[inline(always)]
    pub fn stretch(&self, position: u64) -> Stretch<'a> {
        let (lap, end) = match position >= self.lap {
            true => (self.lap, self.end),
            false => (self.lap.wrapping_sub(self.capacity), self.lap),
        };
        // Before the ring has wrapped, the earlier lap starts below 0.
        let start =
            (self.start as i64).max(lap as i64).cast_unsigned().min(end).next_multiple_of(8);
        let places = (end + 8).saturating_sub(start + size_of::<Image>() as u64) / 8;
        let zero = self.first.wrapping_sub(lap as usize);
        Stretch { zero, start, places, end, bytes: PhantomData }
    }

    pub fn fetch(&self, position: u64) {
        self.place(position).into_iter().for_each(|(first, _)| prefetch_record(first));
    }

    pub fn read(&self, position: u64) -> Result<Linked<'a>, Error> {
        let bytes = self.bytes_at(position).ok_or(Error::damaged(OUTSIDE, position))?;
        decode(bytes, position, Ahead::NOTHING)
    }
}

/// Positions that lie in memory in their own order, with no wrap between them.
#[derive(Clone, Copy)]
pub(super) struct Stretch<'a> {
    /// Where position 0 would lie.
    zero: *const u8,
    start: u64,
    /// How many aligned positions from `start` leave room for an `Image`.
    places: u64,
    end: u64,
    bytes: PhantomData<&'a [u8]>,
}

impl Stretch<'_> {
    /// Where `position` lies, if it is aligned and leaves room for an image.
    #[inline(always)]
    fn place(&self, position: u64) -> Option<*const u8> {
        let is_within = position.wrapping_sub(self.start).rotate_right(3) < self.places;
        is_within.then(|| self.zero.wrapping_add(position as usize))
    }

    /// The part from `position` on.
    #[inline(always)]
    pub fn from(self, position: u64) -> Self {
        let skipped = position.saturating_sub(self.start).div_ceil(8).min(self.places);
        Self { start: self.start + 8 * skipped, places: self.places - skipped, ..self }
    }

    /// Where a chain has a memory page to each record, it pays to fetch many records together, since
    /// finding those pages then overlaps. If so, this follows `count` links, unchecked, fetches what
    /// their hints name, and returns true.
    #[inline(always)]
    pub fn scout(&self, mut position: u64, count: usize) -> bool {
        // SAFETY: `place` finds room for an image.
        let header_at = |position| self.place(position).map(|first| unsafe { &*first.cast() });
        if header_at(position).is_none_or(|header: &Header| header.distance < SPARSE_HINT_BYTES) {
            return false;
        }
        for _ in 0..count {
            let Some(header) = header_at(position) else { break };
            prefetch_hinted(header);
            position = header.previous;
        }
        true
    }

    /// The quick way of [`Ring::follow`], with the same checks, for a pending image that is smaller
    /// than `size_limit`. `None` leaves it to `follow` to say what else lies there.
    /// If it `fetches`, it starts fetching what the record's hint names.
    #[inline(always)]
    pub fn small_image(
        &self,
        xid: u64,
        position: u64,
        size_limit: u32,
        fetches: bool,
    ) -> Option<*const Image> {
        let first = self.place(position)?;
        // SAFETY: `place` found room for an image.
        let header: &Header = unsafe { &*first.cast() };
        if fetches {
            prefetch_hinted(header);
        }
        let size = header.size_bytes;
        if !(size_of::<Image>() as u32..size_limit).contains(&size)
            || position + u64::from(size) > self.end
            || !header.is_plain_image()
            || header.xid != xid
            || header.previous >= position
        {
            return None;
        }
        // SAFETY: the record was just found to lie before the end.
        let covered = unsafe { slice::from_raw_parts(first.add(8), size as usize - 8) };
        (hash(covered, Ahead::NOTHING) ^ mask(position) == header.checksum).then_some(first.cast())
    }
}

#[inline(always)]
fn prefetch_hinted(header: &Header) {
    prefetch_record((&raw const *header).cast::<u8>().wrapping_sub(header.distance as usize));
}

/// Enough for a row's image.
#[inline(always)]
fn prefetch_record(first: *const u8) {
    (0..4).for_each(|line| prefetch(first.wrapping_add(56 * line)));
}

const OUTSIDE: &str = "a link points outside the log";

#[inline(always)]
fn decode(bytes: &[u8], position: u64, ahead: Ahead) -> Result<Linked<'_>, Error> {
    let is_settled = Record::decode_fetching(bytes, position, 0, ahead).is_err();
    if is_settled {
        check_settled(bytes, position)?;
    }
    // SAFETY: it has just passed one check or the other.
    Ok(Linked { record: unsafe { Record::decode_checked(bytes, position) }, is_settled })
}

#[cold]
fn check_settled(bytes: &[u8], position: u64) -> Result<(), Error> {
    let settled = Record::decode(bytes, position, SETTLED_SALT);
    settled.or_else(|_| Record::decode(bytes, position, 0)).map(drop)
}

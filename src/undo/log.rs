//! A log of records in the caller's memory: its state, its table if it has one, then its ring.
//!
//! Positions only grow; until the ring first wraps, a record's position is its byte offset in the
//! region. No record straddles the wrap.

use core::ops::Deref;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use static_assertions::assert_eq_size;

use super::record::{HEADER_BYTES, Header, NewRecord, Record};
use super::ring::Ring;
use super::table::Entry;
use crate::region::{Preamble, Signature};
use crate::{Error, ErrorKind, Region};

const STATE_BYTES: usize = 64;
/// A mark is a record with one key and no payload.
pub(super) const MARK_BYTES: u64 = HEADER_BYTES as u64 + 8;

#[repr(C)]
pub(super) struct State {
    preamble: Preamble,
    /// The oldest position that is still held.
    pub start: AtomicU64,
    /// Published after the record, so a killed append leaves none.
    pub end: AtomicU64,
    // The rest means something only in a recoverable log.
    /// The table's length, and its complement. A shorter table would hide transactions.
    entries: [u16; 2],
    pub free_entry: AtomicU32,
    /// How many marks there must always be room for.
    pub marks_owed: AtomicU64,
    /// Numbers the tickets.
    pub clock: AtomicU64,
}

assert_eq_size!(State, [u8; STATE_BYTES]);

/// Records of many transactions, in memory that the caller owns.
#[derive(Debug)]
pub struct Log<'a> {
    region: Region<'a>,
    /// Where the ring begins, and so the first position.
    origin: usize,
    /// Whether a [`Reader`] may be at work.
    is_split: bool,
}

/// The half of a [split](Log::split) log that reads and rolls back.
#[derive(Debug)]
pub struct Reader<'a>(Log<'a>);

impl<'a> Deref for Reader<'a> {
    type Target = Log<'a>;

    fn deref(&self) -> &Log<'a> {
        &self.0
    }
}

/// Room for one record, which nothing has taken yet.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub position: u64,
    pub end: u64,
    start: u64,
    at: u64,
}

impl<'a> Log<'a> {
    const PLAIN: Signature = Signature { magic: *b"RSCDulog", version: 1 };
    const RECOVERABLE: Signature = Signature { version: 2, ..Self::PLAIN };

    /// The most transactions that a log's table can hold.
    pub const MAX_TRANSACTIONS: u32 = 65_000;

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

    /// [`Self::size`] for [`Self::init_recoverable`]: 128 more bytes for each transaction, and 48
    /// for each record.
    ///
    /// # Errors
    /// `Limit`; `Argument` for no transactions.
    pub fn size_recoverable(
        transactions: u32,
        records: usize,
        payload_bytes: usize,
    ) -> Result<usize, Error> {
        let marks = records.saturating_add(1).saturating_mul(MARK_BYTES as usize);
        let more = marks.saturating_add(table_bytes(transactions)?);
        Self::size(records, payload_bytes.saturating_add(more))
    }

    /// Makes an empty log that fills `region`. The host keeps the head of each chain.
    ///
    /// # Errors
    /// `TooSmall` below 128 bytes.
    pub fn init(region: Region<'a>) -> Result<Self, Error> {
        Self::make(region, 0, Self::PLAIN)
    }

    /// Makes an empty log that fills `region`, and that knows which transactions are unfinished.
    /// It has room for `transactions` of them at a time. See [`Self::begin`].
    ///
    /// # Errors
    /// `TooSmall`; `Argument` for no transactions; `Limit` above [`Self::MAX_TRANSACTIONS`].
    pub fn init_recoverable(region: Region<'a>, transactions: u32) -> Result<Self, Error> {
        Self::make(region, table_bytes(transactions)?, Self::RECOVERABLE)
    }

    fn make(region: Region<'a>, table_bytes: usize, signature: Signature) -> Result<Self, Error> {
        let origin = STATE_BYTES + table_bytes;
        let entries = (table_bytes / size_of::<Entry>()) as u16;
        region.require(origin + STATE_BYTES)?;
        // SAFETY: the region is ours, aligned and large enough, and zeros are a valid state.
        unsafe {
            region.base().write_bytes(0, origin);
            (*region.base().cast::<State>()).entries = [entries, !entries];
        }
        let mut log = Self { region, origin, is_split: false };
        log.state().start.store(origin as u64, Relaxed);
        log.state().end.store(origin as u64, Relaxed);
        for (entry, next) in log.table().iter().zip(1..) {
            entry.end();
            entry.next_free.store(next, Relaxed);
        }
        log.region.stamp(signature, log.region.size_bytes() & !7)?;
        Ok(log)
    }

    /// Takes up a log that was made earlier, here or in another process.
    ///
    /// # Errors
    /// `Magic`, `Version` or `TooSmall` if the region does not hold all of such a log.
    #[inline]
    pub fn attach(region: Region<'a>) -> Result<Self, Error> {
        let has_table = region.holds(Self::RECOVERABLE);
        let region = region.recognise(if has_table { Self::RECOVERABLE } else { Self::PLAIN })?;
        region.require(2 * STATE_BYTES)?;
        let mut log = Self { region, origin: STATE_BYTES, is_split: false };
        let impossible = Error::damaged("the log's bounds are impossible", 0);
        if has_table {
            let [entries, complement] = log.state().entries;
            let table_bytes = table_bytes(entries.into()).ok().filter(|_| complement == !entries);
            log.origin += table_bytes.ok_or(impossible)?;
            log.region.require(log.origin + STATE_BYTES).map_err(|_| impossible)?;
        }
        let (start, end) = log.bounds();
        let sound = start.min(end) >= log.origin as u64 && end % 8 == 0 && end >> 63 == 0;
        if !sound || end.saturating_sub(start) > log.capacity() || !log.capacity().is_multiple_of(8)
        {
            return Err(impossible);
        }
        Ok(log)
    }

    /// # Safety
    /// As [`Region::from_handle`].
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(crate) unsafe fn from_handle<T>(handle: *const T) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the handle.
        let region = |signature| unsafe { Region::from_handle(handle, signature) };
        Self::attach(region(Self::RECOVERABLE).or_else(|_| region(Self::PLAIN))?)
    }

    /// Gives a half that appends and a half that reads, so that other threads can roll back
    /// meanwhile. The first refuses to discard, and to find unfinished transactions.
    pub fn split(&mut self) -> (Log<'_>, Reader<'_>) {
        // SAFETY: the reader has only `&Log`, and the writer changes no record that it can reach.
        let half = || Log { region: unsafe { self.region.alias() }, is_split: true, ..*self };
        (half(), Reader(half()))
    }

    /// Appends a record to the chain of `xid`, whose newest record is at `previous` (0 for none),
    /// and returns its position. Recovery never sees such a chain.
    ///
    /// # Errors
    /// `Full`; `Limit` or `Argument` for a bad record, or a `previous` that is not in the log.
    #[inline]
    pub fn append(&mut self, xid: u64, previous: u64, record: NewRecord<'_>) -> Result<u64, Error> {
        record.check()?;
        let (start, end) = self.bounds();
        if previous != 0 && !(start..end).contains(&previous) {
            return Err(Error::argument("the previous record is not in the log"));
        }
        let room = self.room(end, record.stride(0) as u64, self.marks_owed())?;
        let distance = self.ring().hint(room.position, previous);
        self.fill(room, Header { xid, previous, distance, ..Header::default() }, record);
        self.state().end.store(room.end, Release);
        Ok(room.position)
    }

    /// Finds room after `end` for `stride` bytes, which leaves enough for `marks` marks.
    #[inline]
    pub(super) fn room(&self, end: u64, stride: u64, marks: u64) -> Result<Room, Error> {
        let (start, capacity) = (self.bounds().0, self.capacity());
        let to_wrap = self.to_wrap(end);
        let (position, at) =
            if stride <= to_wrap { (end, capacity - to_wrap) } else { (end + to_wrap, 0) };
        // An empty log has nothing before the wrap to keep.
        let start = if start >= end { position } else { start };
        let end = position + stride;
        if end - start > capacity || (marks != 0 && self.marks_that_fit(start, end) < marks) {
            return Err(Error::new(ErrorKind::Full, "the log is full"));
        }
        Ok(Room { position, end, start, at })
    }

    #[inline]
    pub(super) fn to_wrap(&self, position: u64) -> u64 {
        self.capacity() - (position - self.origin as u64) % self.capacity()
    }

    #[inline]
    pub(super) fn marks_that_fit(&self, start: u64, end: u64) -> u64 {
        let free = self.capacity() - (end - start);
        let before_wrap = free.min(self.to_wrap(end));
        before_wrap / MARK_BYTES + (free - before_wrap) / MARK_BYTES
    }

    /// Writes a record. It counts once the end is moved past it.
    #[inline]
    pub(super) fn fill(&mut self, room: Room, header: Header, record: NewRecord<'_>) {
        // SAFETY: `room` is within the ring and beyond the end, where nobody reads.
        let into = unsafe {
            let first = self.region.base().add(self.origin + room.at as usize);
            slice::from_raw_parts_mut(first, (room.end - room.position) as usize)
        };
        record.encode(header, &[], room.position, into);
        // A kill now leaves at worst a start beyond the end, which reads as empty.
        self.state().start.store(room.start, Relaxed);
    }

    /// The position after the newest record. Saved, it is a savepoint for every chain that
    /// [`Self::append`] writes.
    pub fn end(&self) -> u64 {
        self.bounds().1
    }

    /// Frees the space of every record before `position`. It stops short of the oldest unfinished
    /// transaction in the table, so `discard(end())` frees all that those do not need.
    ///
    /// # Errors
    /// `Argument` if `position` is beyond the end.
    pub fn discard(&mut self, position: u64) -> Result<(), Error> {
        self.require_alone()?;
        if position > self.end() {
            return Err(Error::argument("the position is beyond the end of the log"));
        }
        let mut start = position;
        for entry in self.table() {
            self.require_sound(entry)?;
            if entry.has_records() {
                start = start.min(entry.first());
            }
        }
        self.state().start.fetch_max(start, Relaxed);
        Ok(())
    }

    /// Reads and checks the record at `position`.
    ///
    /// # Errors
    /// `Damaged`, with the position.
    pub fn read(&self, position: u64) -> Result<Record<'_>, Error> {
        Ok(self.ring().read(position)?.record)
    }

    pub(super) fn require_alone(&self) -> Result<(), Error> {
        match self.is_split {
            true => Err(Error::new(ErrorKind::State, "the log is split, so it may be being read")),
            false => Ok(()),
        }
    }

    pub(super) fn require_sound(&self, entry: &Entry) -> Result<(), Error> {
        let offset = (&raw const *entry).addr() - self.region.base().addr();
        let damaged = Error::damaged("an entry of the log's table fails its check", offset as u64);
        if entry.is_sound() { Ok(()) } else { Err(damaged) }
    }

    #[inline(always)]
    pub(super) fn ring(&self) -> Ring<'_> {
        let (start, end) = self.bounds();
        self.ring_between(start, end)
    }

    /// The ring as if its end were `end`, which is not before the first position.
    #[inline(always)]
    pub(super) fn ring_between(&self, start: u64, end: u64) -> Ring<'_> {
        // SAFETY: the ring is the rest of the region. Only a log that is not split frees records.
        unsafe {
            let first = self.region.base().add(self.origin);
            Ring::new(first, self.capacity(), self.origin as u64, start, end)
        }
    }

    /// The end is read first, so that the start is not an older one.
    #[inline(always)]
    pub(super) fn bounds(&self) -> (u64, u64) {
        let end = self.state().end.load(Acquire);
        (self.state().start.load(Relaxed), end)
    }

    #[inline]
    pub(super) fn marks_owed(&self) -> u64 {
        if self.table().is_empty() { 0 } else { self.state().marks_owed.load(Relaxed) }
    }

    #[inline(always)]
    pub(super) fn capacity(&self) -> u64 {
        (self.region.size_bytes() - self.origin) as u64
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &State {
        // SAFETY: the region is aligned and larger than a state, and any bytes are one.
        unsafe { &*self.region.base().cast() }
    }

    #[inline(always)]
    pub(super) fn table(&self) -> &[Entry] {
        let count = (self.origin - STATE_BYTES) / size_of::<Entry>();
        // SAFETY: the table lies between the state and the ring, and any bytes are entries.
        unsafe { slice::from_raw_parts(self.region.base().add(STATE_BYTES).cast(), count) }
    }
}

#[inline(always)]
fn table_bytes(transactions: u32) -> Result<usize, Error> {
    match transactions {
        0 => Err(Error::argument("a table's capacity is 0")),
        1..=Log::MAX_TRANSACTIONS => Ok(transactions as usize * size_of::<Entry>()),
        _ => Err(Error::new(ErrorKind::Limit, "more than 65,000 transactions")),
    }
}

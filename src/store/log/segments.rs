//! The log's space and its end: numbered segments, each lying in one extent of the file.
//!
//! A position is a segment's number times the segment size, plus an offset. Numbers only grow. A
//! *holder* is a small number that stands for a transaction.
//! 1. A segment is held while recovery would read it, or a holder needs a record in it. Otherwise
//!    its extent is free.
//! 2. Free space always covers what holders were promised, a decision for each, and one spare
//!    segment, so that undo and recovery need no more of a full disk.
//! 3. The exception is a *short* log, whose file ends within the first extent. That covers the
//!    promises, and there is no spare.

use std::slice;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use crossbeam_epoch::Guard;
use zerocopy::IntoBytes;

use super::erasing::Erased;
use super::file::{FILE, KIND_NEXT_SEGMENT, Log, Segment, control_record, stride_of};
use crate::ErrorKind;
use crate::os::error::{Doing, Error, Result};
use crate::os::shared::{Carver, Part, Split, near_count, shareable};
use crate::undo::record::{HEADER_BYTES, Header};
use crate::undo::{NewRecord, Record};

pub(crate) const MAX_EXTENTS: u32 = 1 << 16;
/// Free extents that are kept for reuse rather than given back to the file system.
const KEPT_EXTENTS: u32 = 16;
/// The extents that a log in steady use needs.
const FEW_EXTENTS: u32 = 4;

// The words of an extent's row.
const NUMBER: usize = 0;
/// The bytes of records in a segment that is no longer the newest.
const LENGTH: usize = 1;
/// 1 if it is known to have only zeros beyond its segment's records.
const IS_BLANK: usize = 2;
/// Two words, as in [`Erased`].
const ERASED: usize = 3;
/// From here, a bit for each holder that wrote in it.
const HOLDERS: usize = 5;

/// Where a record goes in its chain.
#[derive(Clone, Copy, Default)]
pub(crate) struct Placing<'a> {
    pub xid: u64,
    pub previous: u64,
    pub links: &'a [u64],
}

#[derive(IntoBytes)]
#[repr(C)]
struct State {
    extents: u32,
    /// At least this many of them are free.
    free_extents: u32,
    holders: usize,
    promised_bytes: u64,
    /// Recovery reads the log from here on.
    keep_from: u64,
    appended_bytes: u64,
    /// The size of the file if the log is short, and otherwise that of a segment.
    first_bytes: u64,
    /// How many holders have let go, and one more than that as of the last erasure.
    endings: u64,
    erased_endings: u64,
    /// The number of the segment that is being erased, which holds it, or 0.
    erasing: u64,
    /// A guess at the extent of each segment, by the low bits of its number.
    guesses: [u16; 256],
}

shareable!(State);

/// The shared memory of [`Segments`].
pub(crate) struct Space {
    state: Part<State>,
    began: Split<u64>,
    rows: Split<u64>,
    row_words: usize,
}

impl Space {
    /// Takes the memory's last part.
    pub fn new(carver: &mut Carver, holders: usize) -> Self {
        let row_words = HOLDERS + holders.div_ceil(64);
        let (state, began) = (carver.state(), carver.split(near_count(holders), holders));
        let rows =
            carver.growing(row_words * FEW_EXTENTS as usize, row_words * MAX_EXTENTS as usize);
        Self { state, began, rows, row_words }
    }

    /// # Safety
    /// The caller holds the store's mutex for as long as the result lives, and has no other.
    #[inline(always)]
    pub unsafe fn locked<'a>(&'a self, log: &'a Log) -> Segments<'a> {
        // SAFETY: see above.
        Segments { log, space: self, state: unsafe { &mut *self.state.first() } }
    }
}

pub(crate) struct Segments<'a> {
    log: &'a Log,
    space: &'a Space,
    state: &'a mut State,
}

impl Segments<'_> {
    #[inline(always)]
    fn row(&mut self, extent: u32) -> &mut [u64] {
        let words = self.space.row_words;
        // SAFETY: the mutex is held, and `&mut self` allows no second reference.
        unsafe {
            slice::from_raw_parts_mut(self.space.rows.place(words * extent as usize, words), words)
        }
    }

    /// For a holder so far, the position of its first record, or 0 if it holds nothing.
    #[inline(always)]
    fn beginning(&mut self, holder: usize) -> Option<&mut u64> {
        // SAFETY: as in `row`.
        (holder < self.state.holders).then(|| unsafe { &mut *self.space.began.place(holder, 1) })
    }

    #[inline(always)]
    fn is_short(&self) -> bool {
        self.state.first_bytes < self.log.segment_bytes()
    }

    /// The disk that the extents take.
    pub fn size_bytes(&self) -> u64 {
        u64::from(self.state.extents) * self.state.first_bytes
    }

    pub fn extents(&self) -> u32 {
        self.state.extents
    }

    pub fn appended_bytes(&self) -> u64 {
        self.state.appended_bytes
    }

    /// The segment in an extent. Its number is 0 if there has been none.
    #[inline]
    pub fn segment(&mut self, extent: u32) -> Segment {
        let ((newest, length), row) = (self.log.split(self.log.end()), self.row(extent));
        let length = if row[NUMBER] == newest { length } else { row[LENGTH] };
        Segment { number: row[NUMBER], extent, length }
    }

    /// The extent that holds a position.
    #[inline(always)]
    pub fn extent_of(&mut self, position: u64) -> Result<u32> {
        let (number, _) = self.log.split(position);
        let guess = self.state.guesses[number as usize % 256].into();
        if guess < self.state.extents && self.row(guess)[NUMBER] == number && number != 0 {
            return Ok(guess);
        }
        let extent = (0..self.state.extents).find(|&extent| self.row(extent)[NUMBER] == number);
        let extent = extent.filter(|_| number != 0);
        let extent = extent.ok_or_else(|| Error::damaged("a link points outside the log", FILE))?;
        self.state.guesses[number as usize % 256] = extent as u16;
        Ok(extent)
    }

    pub fn segment_at(&mut self, position: u64) -> Result<Segment> {
        self.extent_of(position).map(|extent| self.segment(extent))
    }

    /// Writes a record at the end, and gives it with its extent. It counts from now on, but the end
    /// moves only in [`pass`](Self::pass). The caller has made room, or spends what was promised.
    #[inline(always)]
    pub fn write<'g>(
        &mut self,
        record: NewRecord<'_>,
        placing: Placing<'_>,
        guard: &'g Guard,
    ) -> Result<(Record<'g>, u32)> {
        let stride = record.stride(placing.links.len());
        if !self.log.fits(self.log.end(), stride) {
            self.end_segment(guard)?;
        }
        let extent = self.extent_of(self.log.end())?;
        let header = Header { xid: placing.xid, previous: placing.previous, ..Header::default() };
        // SAFETY: the mutex is held, and that is the end's extent.
        let record = unsafe { self.log.write(extent, record, header, placing.links, guard)? };
        self.state.appended_bytes += stride as u64;
        Ok((record, extent))
    }

    #[cold]
    fn end_segment(&mut self, guard: &Guard) -> Result<()> {
        let (extent, next) = (self.extent_of(self.log.end())?, self.take_extent(Self::is_held)?);
        let record = control_record(KIND_NEXT_SEGMENT, next, &[]);
        // SAFETY: as in `write`.
        let record = unsafe { self.log.write(extent, record, Header::default(), &[], guard)? };
        self.state.appended_bytes += stride_of(&record);
        self.pass(&record, extent)
    }

    /// Moves the end past the record that lies there.
    #[inline(always)]
    pub fn pass(&mut self, record: &Record<'_>, extent: u32) -> Result<()> {
        let end = record.position() + stride_of(record);
        if record.kind() != KIND_NEXT_SEGMENT {
            self.log.set_end(end);
            return Ok(());
        }
        self.row(extent)[LENGTH] = self.log.split(end).1;
        self.start_segment(self.log.split(end).0 + 1, record.offset())
    }

    /// The room that an erased record takes, if one lies there.
    pub fn stride_of_erased(&mut self, position: u64, guard: &Guard) -> Result<Option<u64>> {
        let segment = self.segment_at(position)?;
        // SAFETY: as in `read`. A seal is written in one step, and the header not at all.
        let bytes = unsafe { self.log.bytes(segment, position, guard)? };
        Ok(self.log.stride_of_erased(bytes, position))
    }

    /// Reads a record of a held segment.
    pub fn read<'g>(&mut self, position: u64, guard: &'g Guard) -> Result<Record<'g>> {
        let (log, segment) = (self.log, self.segment_at(position)?);
        // SAFETY: the bytes are before the end, and no extent is reused while we hold the mutex.
        let bytes = unsafe { log.bytes(segment, position, guard)? };
        log.count_read(1);
        Record::decode(bytes, position, log.mode.salt)
            .map_err(|error| log.damage(error, segment.extent, position))
    }

    /// The record at the end, if a whole one was written there and not passed.
    pub fn unpassed<'g>(&mut self, guard: &'g Guard) -> Result<Option<(Record<'g>, u32)>> {
        let (log, position) = (self.log, self.log.end());
        let segment = Segment { length: self.state.first_bytes, ..self.segment_at(position)? };
        // SAFETY: only the mutex's holder writes beyond the end.
        let bytes = unsafe { log.bytes(segment, position, guard)? };
        Ok(Record::decode(bytes, position, log.mode.salt).ok().zip(Some(segment.extent)))
    }

    #[inline(always)]
    pub fn began(&mut self, holder: usize) -> u64 {
        self.beginning(holder).map_or(0, |began| *began)
    }

    /// Says that the holder's first record is at `position`, unless it has one.
    #[inline(always)]
    pub fn begin(&mut self, holder: usize, position: u64) {
        while self.state.holders <= holder {
            // SAFETY: as in `row`. It is cleared before it is counted, in case of a kill between.
            unsafe { *self.space.began.place(self.state.holders, 1) = 0 };
            compiler_fence(SeqCst);
            self.state.holders += 1;
        }
        if let Some(began @ 0) = self.beginning(holder) {
            *began = position;
        }
    }

    #[inline(always)]
    pub fn hold(&mut self, extent: u32, holder: usize) {
        self.row(extent)[HOLDERS + holder / 64] |= 1 << (holder % 64);
    }

    /// Lets go of all the holder's segments.
    #[inline(always)]
    pub fn release(&mut self, holder: usize) {
        if let Some(began @ 1..) = self.beginning(holder) {
            *began = 0;
            self.state.endings += 1;
        }
    }

    /// Lets go of the holder's segments after the one that has `position`.
    pub fn release_after(&mut self, holder: usize, position: u64) {
        let kept = self.log.split(position.max(self.began(holder))).0;
        for extent in 0..self.state.extents {
            if self.row(extent)[NUMBER] > kept {
                self.row(extent)[HOLDERS + holder / 64] &= !(1 << (holder % 64));
            }
        }
    }

    pub fn for_each_holder(&mut self, extent: u32, mut visit: impl FnMut(usize)) {
        let number = self.row(extent)[NUMBER];
        for word in 0..self.state.holders.div_ceil(64) {
            let mut bits = self.row(extent)[HOLDERS + word];
            while bits != 0 {
                let holder = 64 * word + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                // A bit outlives its transaction; the holder's later users began in later segments.
                let began = self.began(holder);
                if began != 0 && self.log.split(began).0 <= number {
                    visit(holder);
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
        self.is_in_tail(extent)
            || (number != 0 && (number == self.state.erasing || self.has_holder(extent)))
    }

    /// The disk that the segments of one holder take.
    pub fn held_bytes(&mut self, holder: usize) -> u64 {
        let mut count = 0;
        for extent in 0..self.state.extents {
            self.for_each_holder(extent, |each| count += u64::from(each == holder));
        }
        count * self.state.first_bytes
    }

    fn is_in_tail(&mut self, extent: u32) -> bool {
        self.row(extent)[NUMBER] >= self.log.split(self.state.keep_from).0.max(1)
    }

    /// Says from where recovery now reads the log.
    pub fn keep_from(&mut self, position: u64) {
        self.state.keep_from = position;
    }

    /// Changes one promise of room from `old_bytes` to `new_bytes`.
    #[inline(always)]
    pub fn promise(&mut self, old_bytes: u64, new_bytes: u64) {
        let total = &mut self.state.promised_bytes;
        *total = total.saturating_sub(old_bytes).saturating_add(new_bytes);
    }

    /// Forgets the totals, which a killed process may have left half changed.
    pub fn recount(&mut self, promised_bytes: u64) {
        (self.state.promised_bytes, self.state.free_extents) = (promised_bytes, 0);
        // It may also have left part of a record.
        if let Ok(newest) = self.extent_of(self.log.end()) {
            self.row(newest)[IS_BLANK] = 0;
        }
        self.state.endings += u64::from(self.state.erased_endings != 0);
    }

    fn count_free(&mut self) {
        self.state.free_extents =
            (0..self.state.extents).filter(|&extent| !self.is_held(extent)).count() as u32;
    }

    /// Whether rule 2 would hold with `extents` free, after a record of `stride` bytes.
    #[inline(always)]
    fn has_room(&self, extents: u32, stride: usize, promised_bytes: u64) -> bool {
        let (size, end) = (self.log.segment_bytes(), self.log.end());
        let left = if self.log.fits(end, stride) { size - self.log.split(end).1 } else { 0 };
        let decisions = (2 * HEADER_BYTES * (self.state.holders + 1)) as u64;
        let marks = self.state.promised_bytes + promised_bytes;
        if self.is_short() {
            let needed = (stride + HEADER_BYTES) as u64 + marks + decisions;
            return self.log.split(end).1 + needed < self.state.first_bytes;
        }
        // A mark that does not fit wastes the end of a segment: at most a quarter of it.
        left + u64::from(extents) * size >= stride as u64 + (marks + decisions) * 3 / 2 + size
    }

    /// Makes room for a record, and for the `promised_bytes` that it may later need.
    #[inline(always)]
    pub fn make_room(&mut self, stride: usize, promised_bytes: u64) -> Result<()> {
        if self.has_room(self.state.free_extents, stride, promised_bytes) {
            return Ok(());
        }
        self.count_free();
        while !self.has_room(self.state.free_extents, stride, promised_bytes) {
            if self.is_short() {
                self.lengthen(4 * self.state.first_bytes)
            } else {
                self.add_extent()
            }?;
        }
        Ok(())
    }

    /// Grows a short log.
    fn lengthen(&mut self, size_bytes: u64) -> Result<()> {
        let size_bytes = size_bytes.clamp(self.log.least_bytes(), self.log.segment_bytes());
        let (file, old_bytes) = (self.log.file(), self.state.first_bytes);
        // A reservation that fails may have taken the last of the disk.
        let reserved = file.reserve(0, size_bytes).inspect_err(|_| _ = file.shorten(old_bytes));
        reserved.doing("reserving space", FILE)?;
        self.state.first_bytes = size_bytes;
        Ok(())
    }

    /// Readies the newest segment's extent for writing, in a file that may have been copied.
    pub fn claim(&mut self) -> Result<()> {
        let start = self.extent_of(self.log.end()).map(|extent| self.log.file_offset(extent, 0))?;
        let claimed = self.log.file().claim(start, self.state.first_bytes);
        claimed.map(drop).doing("reserving space", FILE)
    }

    fn add_extent(&mut self) -> Result<()> {
        let extent = self.state.extents;
        if extent == MAX_EXTENTS {
            let cause = std::format!("unfinished transactions hold {MAX_EXTENTS} segments of log");
            return Err(Error::new(ErrorKind::Full, cause));
        }
        if self.is_short() {
            self.lengthen(u64::MAX)?;
        }
        self.allocate(extent)?;
        self.set_extents(extent + 1)?;
        self.state.free_extents += 1;
        Ok(())
    }

    pub fn allocate(&self, extent: u32) -> Result<()> {
        let (log, size) = (self.log, self.log.segment_bytes());
        log.file().reserve(log.file_offset(extent, 0), size).doing("reserving space", FILE)
    }

    /// Grows the table to `extents` rows.
    pub fn set_extents(&mut self, extents: u32) -> Result<()> {
        let (old, words) = (self.state.extents, self.space.row_words);
        if extents > old {
            self.space.rows.reserve(words * extents as usize)?;
            (old..extents).for_each(|extent| self.row(extent).fill(0));
            self.state.extents = extents;
        }
        Ok(())
    }

    /// The lowest extent that is not taken, or a new one.
    fn take_extent(&mut self, is_taken: fn(&mut Self, u32) -> bool) -> Result<u32> {
        match (0..self.state.extents).find(|&extent| !is_taken(self, extent)) {
            Some(extent) if self.is_short() => self.claim_first().map(|()| extent),
            Some(extent) => self.allocate(extent).map(|()| extent),
            None => self.add_extent().map(|()| self.state.extents - 1),
        }
    }

    fn claim_first(&mut self) -> Result<()> {
        let size_bytes = self.state.first_bytes.max(self.log.least_bytes());
        self.log.file().claim(0, size_bytes).doing("reserving space", FILE)?;
        self.state.first_bytes = size_bytes;
        Ok(())
    }

    fn start_segment(&mut self, number: u64, extent: u32) -> Result<()> {
        self.set_extents(extent + 1)?;
        let row = self.row(extent);
        let is_blank = if row[NUMBER] == 0 { row[IS_BLANK] } else { 0 };
        row.fill(0);
        (row[NUMBER], row[IS_BLANK]) = (number, is_blank);
        self.state.free_extents = self.state.free_extents.saturating_sub(1);
        self.log.set_end(number * self.log.segment_bytes());
        Ok(())
    }

    /// For an open or a close: moves the end to a segment to which no record leads. Until a
    /// checkpoint names it, nothing may be written, and the old tail is the truth.
    pub fn jump_to(&mut self, number: u64) -> Result<()> {
        if let Ok(last) = self.segment_at(self.log.end()) {
            self.row(last.extent)[LENGTH] = last.length;
        }
        let extent = self.take_extent(Self::has_holder)?;
        self.start_segment(number, extent)
    }

    /// For a new store, or a close with no holder left: goes on from the start of the file, and keeps
    /// no other extent. As after [`jump_to`](Self::jump_to), a checkpoint must name that.
    pub fn start_afresh(&mut self) -> Result<()> {
        let (old_end, (number, offset)) = (self.log.end(), self.log.split(self.log.end()));
        if self.state.extents == 0 || offset != 0 || self.extent_of(old_end)? != 0 {
            self.start_segment(number + 1, 0)?;
            self.log.note_jump(old_end);
        }
        (self.state.extents, self.state.keep_from) = (1, self.log.end());
        Ok(())
    }

    /// For recovery: takes up the file's size, and forgets the free extents beyond it. Gives the
    /// first that is held, and has records that the file is too short for.
    pub fn fit_to(&mut self, size_bytes: u64) -> Option<u32> {
        let size = self.log.segment_bytes();
        self.state.first_bytes = size_bytes.min(size) / 8 * 8;
        let whole = (size_bytes / size).min(MAX_EXTENTS.into()) as u32;
        while self.state.extents > whole.max(1) && !self.is_held(self.state.extents - 1) {
            self.state.extents -= 1;
        }
        (whole..self.state.extents).find(|&extent| {
            self.is_held(extent) && (extent != 0 || self.segment(0).length > self.state.first_bytes)
        })
    }

    /// For recovery: takes up a checkpoint's segment, or its end.
    pub fn load(&mut self, segment: Segment) {
        self.row(segment.extent)[..IS_BLANK].copy_from_slice(&[segment.number, segment.length]);
    }

    pub fn load_end(&mut self, position: u64) {
        self.log.set_end(position);
    }

    /// Marks as unwritten all of the tail, which a failed sync may have lost.
    pub fn rewrite_tail(&mut self) -> Result<()> {
        for extent in 0..self.state.extents {
            if self.is_in_tail(extent) {
                let start = self.log.file_offset(extent, 0);
                let end = start + self.segment(extent).length;
                self.log.file().rewrite(start, end).doing("writing", FILE)?;
            }
        }
        Ok(())
    }

    /// Gives a few surplus extents at the file's end back to the file system.
    pub fn trim(&mut self) {
        self.count_free();
        for _ in 0..4 {
            if self.drop_last(KEPT_EXTENTS) {
                // If this fails the blocks stay, and serve when the file grows again.
                let _ = self.log.file().punch(self.size_bytes(), self.log.segment_bytes());
            }
        }
    }

    /// Forgets the last extent, if it is free and so many others are free beyond rule 2.
    fn drop_last(&mut self, kept: u32) -> bool {
        let (last, surplus) = (self.state.extents - 1, self.state.free_extents.checked_sub(kept));
        let is_needless = surplus.is_some_and(|surplus| self.has_room(surplus, 0, 0));
        let drops = is_needless && !self.is_held(last);
        if drops {
            self.state.free_extents -= 1;
            self.state.extents = last;
        }
        drops
    }
}

/// Erasing. The caller has the checkpoint's turn.
impl Segments<'_> {
    /// Whether a transaction with records has ended since the store was first opened.
    pub fn has_endings(&self) -> bool {
        self.state.endings != 0
    }

    /// What to give [`note_erased`](Self::note_erased), unless there is nothing to erase.
    pub fn unerased_endings(&self) -> Option<u64> {
        Some(self.state.endings + 1).filter(|&endings| endings != self.state.erased_endings)
    }

    pub fn note_erased(&mut self, endings: u64) {
        self.state.erased_endings = endings;
    }

    /// Goes on in the first extent if that is free, so that a long file can be cut. A failure only
    /// leaves it long.
    pub fn move_to_front(&mut self) {
        self.count_free();
        if self.state.extents > FEW_EXTENTS
            && !self.is_held(0)
            && self.state.promised_bytes == 0
            && self.state.free_extents >= 2
        {
            let _ = self.empty(0).and_then(|()| self.end_segment(&crossbeam_epoch::pin()));
        }
    }

    /// Cuts some free extents off the file, and says whether there may be more.
    pub fn cut(&mut self) -> Result<bool> {
        self.count_free();
        let before = self.state.extents;
        while before - self.state.extents < KEPT_EXTENTS && self.drop_last(1) {}
        if self.state.extents != before {
            self.log.file().set_size(self.size_bytes()).doing("shrinking", FILE)?;
        }
        Ok(self.state.extents != before)
    }

    /// Empties whatever the file has beyond its extents.
    pub fn empty_surplus(&mut self) -> Result<()> {
        let (file, start) = (self.log.file(), self.size_bytes());
        let end = file.size_bytes().doing("reading", FILE)?;
        match end.saturating_sub(start) {
            0 => Ok(()),
            _ if self.is_short() => file.wipe(start, end),
            surplus => file.punch(start, surplus),
        }
        .doing("erasing", FILE)
    }

    /// The extent is free.
    fn empty(&mut self, extent: u32) -> Result<()> {
        if self.row(extent)[NUMBER] != 0 || self.row(extent)[IS_BLANK] == 0 {
            self.row(extent).fill(0);
            let start = self.log.file_offset(extent, 0);
            self.log.file().punch(start, self.log.segment_bytes()).doing("erasing", FILE)?;
            self.allocate(extent)?;
            self.row(extent)[IS_BLANK] = 1;
        }
        Ok(())
    }

    /// Empties all of an extent but the records of a held segment. Gives that segment, which stays
    /// held until [`end_erasing`](Self::end_erasing).
    pub fn begin_erasing(&mut self, extent: u32) -> Result<Option<(Segment, Erased)>> {
        self.state.erasing = 0;
        if !self.is_held(extent) {
            return self.empty(extent).map(|()| None);
        }
        let (segment, start) = (self.segment(extent), self.log.file_offset(extent, 0));
        if self.row(extent)[IS_BLANK] == 0 {
            let wiped =
                self.log.file().wipe(start + segment.length, start + self.state.first_bytes);
            wiped.doing("erasing", FILE)?;
            self.row(extent)[IS_BLANK] = 1;
        }
        self.state.erasing = segment.number;
        let row = self.row(extent);
        Ok(Some((segment, Erased { length: row[ERASED], spared: row[ERASED + 1] })))
    }

    pub fn end_erasing(&mut self, extent: u32, erased: Erased) {
        // In this order, a kill between them claims no more than was done.
        self.row(extent)[ERASED + 1] = u64::MAX;
        compiler_fence(SeqCst);
        self.row(extent)[ERASED] = erased.length;
        compiler_fence(SeqCst);
        (self.row(extent)[ERASED + 1], self.state.erasing) = (erased.spared, 0);
    }
}

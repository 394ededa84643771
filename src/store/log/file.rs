//! The file `log`, as far as it can be used without the store's mutex.
//! 1. The bytes before the end never change while their segment is held, but to be erased.
//! 2. `synced` is a position before which every record is durable.
//! 3. A failed sync is never retried as though nothing was lost: every handle then refuses writes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;
use std::vec::Vec;
use std::{ptr, slice};

use crossbeam_epoch::Guard;
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::geometry::Geometry;
use super::mappings::Mappings;
use crate::ErrorKind;
use crate::os::disk::{Errno, Fd, Io, Open, Reach};
use crate::os::error::{Doing, Error, Result, own_path};
use crate::os::file::File;
use crate::os::home::Home;
use crate::os::presence::{Presence, Signal};
use crate::os::shared::{Carver, Part, shareable};
use crate::os::{locked, memory};
use crate::prefetch::prefetch;
use crate::undo::record::{HEADER_BYTES, Header};
use crate::undo::{NewRecord, Record};

pub(crate) const FILE: &str = "log";
/// Ends a segment. `offset` is the extent of the next.
pub(crate) const KIND_NEXT_SEGMENT: u16 = 6;

const SYNC_FAILED: &str = "a sync failed, so the outcome is unknown until the store is reopened";
/// How long to wait for another process's sync, which may be stopped, before making one's own.
const WAIT_FOR_A_SYNC: Duration = Duration::from_millis(50);

/// A record that is about the log or a transaction, and undoes nothing.
pub(crate) fn control_record(kind: u16, offset: u32, payload: &[u8]) -> NewRecord<'_> {
    NewRecord { kind, flags: 0, offset, keys: &[], payload }
}

/// The room that a record takes.
#[inline]
pub(crate) fn stride_of(record: &Record<'_>) -> u64 {
    let words = record.keys().len() + record.links().len();
    (HEADER_BYTES + 8 * words + record.payload().len()).next_multiple_of(8) as u64
}

/// What a store is, and how this process has it open.
#[derive(Clone, Copy)]
pub(crate) struct Mode {
    pub salt: u64,
    pub geometry: Geometry,
    pub is_power: bool,
    pub is_read_only: bool,
}

impl Mode {
    pub fn how_to_open(&self) -> Open {
        if self.is_read_only { Open::ReadWrite } else { Open::Create }
    }
}

/// Where a segment lies, and how many bytes of records it has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Segment {
    pub number: u64,
    pub extent: u32,
    pub length: u64,
}

/// Every release keeps this in the same place, for the next recovery to read.
#[repr(C)]
struct Progress {
    /// The position after the last whole record. One store publishes a record.
    end: AtomicU64,
    /// Set from a failed sync until an open has written everything again.
    failed: AtomicU32,
    /// How many syncs have failed. A handle that has seen this change refuses writes.
    failures: AtomicU32,
    synced: AtomicU64,
}

#[repr(C)]
struct Syncing {
    /// Only makes callers share a sync, and guards nothing.
    is_under_way: AtomicU32,
    done: Signal,
    syncs: AtomicU64,
    records_read: AtomicU64,
}

shareable!(atomic Progress);
shareable!(atomic Syncing);

pub(crate) struct Log {
    pub mode: Mode,
    /// Otherwise the file system gives each write a new block, until the file has been emptied.
    pub is_in_place: bool,
    /// A store through the mapping dirties a whole folio, and the next sync writes up to 2 MB. And on
    /// a full Btrfs each page fault cleans the other pages, so a store across two would never end.
    writes_by_call: bool,
    file: File,
    mappings: Mappings,
    progress: Part<Progress>,
    syncing: Part<Syncing>,
    /// Threads share the descriptor, and only one of them would hear of a failure.
    own_turn: std::sync::Mutex<()>,
    failures_seen: AtomicU32,
    home: Arc<Home>,
    presence: Arc<Presence>,
}

impl Log {
    pub fn open(
        home: &Arc<Home>,
        presence: &Arc<Presence>,
        mode: Mode,
        carver: &mut Carver,
        progress_offset: usize,
    ) -> Result<Self> {
        let file = home.file(FILE, mode.how_to_open())?;
        let is_in_place = if mode.is_read_only { None } else { file.write_in_place() };
        Ok(Self {
            mode,
            is_in_place: is_in_place.unwrap_or(true),
            writes_by_call: mode.is_power || is_in_place.is_some(),
            file,
            mappings: Mappings::default(),
            progress: carver.at(progress_offset, 1),
            syncing: carver.state(),
            own_turn: ().into(),
            failures_seen: 0.into(),
            home: home.clone(),
            presence: presence.clone(),
        })
    }

    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.progress.end.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn set_end(&self, end: u64) {
        self.progress.end.store(end, Release);
    }

    #[inline(always)]
    pub fn segment_bytes(&self) -> u64 {
        self.mode.geometry.segment_bytes.into()
    }

    /// The size of the file when it is new, or holds nothing and is closed.
    pub fn least_bytes(&self) -> u64 {
        (self.segment_bytes() / 2).min(64 << 10)
    }

    /// A position's segment number and offset.
    #[inline(always)]
    pub fn split(&self, position: u64) -> (u64, u64) {
        let size = self.segment_bytes();
        (position >> size.trailing_zeros(), position & (size - 1))
    }

    pub fn file_offset(&self, extent: u32, position: u64) -> u64 {
        u64::from(extent) * self.segment_bytes() + self.split(position).1
    }

    /// Whether a record fits at `position`, before the room for the record that ends a segment.
    /// No position is ever that of the next segment's start by accident.
    #[inline(always)]
    pub fn fits(&self, position: u64, stride: usize) -> bool {
        self.split(position).1 + ((stride + HEADER_BYTES) as u64) < self.segment_bytes()
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    #[cold]
    pub fn damage(&self, error: crate::Error, extent: u32, position: u64) -> Error {
        Error::from(error).in_file(own_path(FILE)).at(self.file_offset(extent, position))
    }

    /// The syncs and the records read, by all processes.
    pub fn counts(&self) -> (u64, u64) {
        (self.syncing.syncs.load(Relaxed), self.syncing.records_read.load(Relaxed))
    }

    pub fn count_read(&self, records: u64) {
        self.syncing.records_read.fetch_add(records, Relaxed);
    }

    /// A segment's bytes from `position` on.
    ///
    /// # Safety
    /// No one writes those bytes while the slice lives.
    #[inline(always)]
    pub unsafe fn bytes<'g>(
        &self,
        segment: Segment,
        position: u64,
        guard: &'g Guard,
    ) -> Result<&'g [u8]> {
        let base = self.mappings.get(&self.file, segment.extent, self.segment_bytes(), guard)?;
        let (offset, length) = (self.split(position).1, segment.length.min(self.segment_bytes()));
        // SAFETY: the range lies in the extent, which stays mapped while the guard lives.
        Ok(unsafe {
            slice::from_raw_parts(base.add(offset as usize), length.saturating_sub(offset) as usize)
        })
    }

    /// A copy of a segment's bytes from `position` on, for a reader that holds nothing.
    pub fn copy_out(&self, segment: Segment, position: u64) -> Result<Vec<u64>> {
        let size_bytes =
            segment.length.min(self.segment_bytes()).saturating_sub(self.split(position).1);
        let mut words = memory::filled(0, size_bytes as usize / 8)?;
        let offset = self.file_offset(segment.extent, position);
        self.file.read(offset, words.as_mut_bytes()).doing("reading", FILE)?;
        Ok(words)
    }

    /// Writes a record at the end, and leaves the end where it is.
    ///
    /// # Safety
    /// The caller holds the store's mutex, and the end lies in `extent`.
    #[inline(always)]
    pub(super) unsafe fn write<'g>(
        &self,
        extent: u32,
        record: NewRecord<'_>,
        header: Header,
        links: &[u64],
        guard: &'g Guard,
    ) -> Result<Record<'g>> {
        let (position, stride) = (self.end(), record.stride(links.len()));
        let offset = self.split(position).1 as usize;
        assert!(offset + stride < self.segment_bytes() as usize);
        let base = self.mappings.get(&self.file, extent, self.segment_bytes(), guard)?;
        let (first, seed) = (base.wrapping_add(offset), position ^ self.mode.salt);
        if self.writes_by_call {
            let unsynced = match self.mode.is_power {
                true => position.saturating_sub(self.progress.synced.load(Acquire)),
                false => u64::MAX,
            };
            let header = Header { distance: unsynced.try_into().unwrap_or(u32::MAX), ..header };
            let mut bytes = match stride {
                ..=memory::UNASKED_BYTES => SmallVec::<[u8; 512]>::from_elem(0, stride),
                _ => memory::filled(0, stride)?.into(),
            };
            record.encode(header, links, seed, &mut bytes);
            // SAFETY: the range is in the extent and beyond the end, where only we go.
            unsafe { self.put(extent, position, &bytes, guard)? };
        } else {
            // The next records' lines, so that their stores do not wait at the mutex.
            (4..8).for_each(|line| prefetch(first.wrapping_add(stride + 64 * line)));
            // SAFETY: as above.
            let bytes = unsafe { slice::from_raw_parts_mut(first, stride) };
            record.encode(Header { distance: u32::MAX, ..header }, links, seed, bytes);
        }
        // SAFETY: the record was just written there, at an aligned offset.
        Ok(unsafe { Record::decode_checked(slice::from_raw_parts(first, stride), position) })
    }

    /// Writes bytes whole, or not at all.
    ///
    /// # Safety
    /// The range is reserved, lies in the extent, and no one else uses it meanwhile.
    #[inline]
    pub(super) unsafe fn put(
        &self,
        extent: u32,
        position: u64,
        bytes: &[u8],
        guard: &Guard,
    ) -> Result<()> {
        let base = self.mappings.get(&self.file, extent, self.segment_bytes(), guard)?;
        // A failed write may have left a record whole, so it must not be taken back.
        if !self.writes_by_call
            || self.file.write(self.file_offset(extent, position), bytes).is_err()
        {
            let first = base.wrapping_add(self.split(position).1 as usize);
            // SAFETY: see above.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), first, bytes.len()) };
        }
        Ok(())
    }

    /// Replaces the word at a position in one step.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    pub(super) unsafe fn put_word(
        &self,
        extent: u32,
        position: u64,
        word: u64,
        guard: &Guard,
    ) -> Result<()> {
        let base = self.mappings.get(&self.file, extent, self.segment_bytes(), guard)?;
        let place = base.wrapping_add(self.split(position).1 as usize);
        // SAFETY: see above; a position is aligned.
        unsafe { AtomicU64::from_ptr(place.cast()) }.store(word, SeqCst);
        Ok(())
    }

    #[inline(always)]
    pub fn check_writable(&self) -> Result<()> {
        self.presence.check_process()?;
        if self.mode.is_read_only {
            return Err(Error::new(ErrorKind::State, "the store is open only to inspect"));
        }
        match self.progress.failures.load(Relaxed) == self.failures_seen.load(Relaxed) {
            true => Ok(()),
            false => Err(ErrorKind::ReopenNeeded.into()),
        }
    }

    #[inline(always)]
    pub fn is_durable(&self, position: u64) -> bool {
        !self.mode.is_power || self.progress.synced.load(Acquire) >= position
    }

    /// Makes the log durable up to `position`. Callers that arrive during a sync share the next.
    #[inline(always)]
    pub fn flush(&self, position: u64) -> Result<()> {
        if self.is_durable(position) { Ok(()) } else { self.sync_to(position) }
    }

    fn sync_to(&self, position: u64) -> Result<()> {
        self.presence.check_process()?;
        let (Syncing { is_under_way, done, .. }, mut left) = (&*self.syncing, WAIT_FOR_A_SYNC);
        while is_under_way.swap(1, SeqCst) != 0 && !left.is_zero() {
            let token = done.listen();
            if is_under_way.load(SeqCst) != 0 && !self.is_durable(position) {
                left = left.saturating_sub(self.presence.nap(done, token, left));
            }
            if self.is_durable(position) {
                return Ok(());
            }
        }
        let synced = self.sync_own(position);
        is_under_way.store(0, SeqCst);
        self.presence.raise(done);
        synced
    }

    fn sync_own(&self, position: u64) -> Result<()> {
        let _own_turn = locked(&self.own_turn);
        if self.is_durable(position) {
            return Ok(());
        }
        let check = || {
            self.check_writable().map_err(|error| match error.kind() {
                // The record is in the log, and the next open may yet make it durable.
                ErrorKind::ReopenNeeded => Error::new(ErrorKind::OutcomeUnknown, SYNC_FAILED),
                _ => error,
            })
        };
        let end = check().map(|()| self.end())?;
        self.sync(self.file.fd, Reach::Data).map_err(|error| error.in_file(own_path(FILE)))?;
        check()?;
        self.progress.synced.fetch_max(end, Release);
        Ok(())
    }

    /// Makes durable what has changed before the end, or beyond it.
    pub fn sync_again(&self) -> Result<()> {
        let _own_turn = locked(&self.own_turn);
        self.sync(self.file.fd, Reach::Data).and_then(|()| self.check_writable())
    }

    /// The end has moved from `old_end` with no record between, so there is no more to sync.
    pub(super) fn note_jump(&self, old_end: u64) {
        if self.mode.is_power && self.is_durable(old_end) {
            self.progress.synced.fetch_max(self.end(), Release);
        }
    }

    pub fn sync(&self, fd: Fd, reach: Reach) -> Result<()> {
        self.try_to_sync(fd, reach).map_err(|errno| self.fail_sync(errno))
    }

    /// Every sync of any file goes through here.
    pub fn try_to_sync(&self, fd: Fd, reach: Reach) -> Io<()> {
        self.syncing.syncs.fetch_add(1, Relaxed);
        self.home.disk.sync(fd, reach)
    }

    pub fn fail_sync(&self, errno: Errno) -> Error {
        self.progress.failed.store(1, SeqCst);
        self.progress.failures.fetch_add(1, SeqCst);
        Error::new(ErrorKind::OutcomeUnknown, SYNC_FAILED).with_errno(errno)
    }

    /// For an open: lets this handle write, and says whether a failed sync is still to be made good.
    pub fn take_on_failures(&self) -> bool {
        self.failures_seen.store(self.progress.failures.load(SeqCst), SeqCst);
        self.progress.failed.load(SeqCst) != 0
    }

    /// For an open: everything up to the end has been written and synced.
    pub fn declare_sound(&self, synced: u64) {
        self.progress.synced.fetch_max(synced, SeqCst);
        self.progress.failed.store(0, SeqCst);
    }
}

//! Checkpoints and hints: the unfinished transactions as of one log position.
//!
//! A checkpoint is written twice, to `checkpoint.0` and `checkpoint.1`, after the index and the log
//! are synced. Either copy serves, so one may be torn or damaged. A hint has the same format and is
//! written far more often, with no sync; it is trusted only on the boot and mount that wrote it.

use std::sync::atomic::Ordering::Release;
use std::vec::Vec;

use static_assertions::assert_eq_size;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::apply::slot_of;
use super::disk::{Disk, Errno, Fd, File, Open, Reach};
use super::engine::{Engine, Locked};
use super::error::{Doing, Error, Result, own_path};
use super::index::MAX_LEVELS;
use super::options::Geometry;
use super::segments::{LENGTH, MAX_EXTENTS, NUMBER, is_possible_count};
use super::shared::{COMMITTED, FREE, Gaps, OPEN, PREPARED};
use crate::ErrorKind;
use crate::undo::key_index::Chain;

const MAGIC: [u8; 8] = *b"RSCDstor";
const FORMAT_VERSION: u32 = 1;

pub(super) const COPIES: [&str; 2] = ["checkpoint.0", "checkpoint.1"];

/// Written at `process` durability, so nothing is known to be on the disk.
pub(super) const UNSYNCED: u32 = 1;
/// Written by the last process to close the store.
pub(super) const CLOSED: u32 = 2;

/// The first 24 bytes keep their meaning in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Head {
    /// Of every byte after it.
    checksum: u64,
    magic: [u8; 8],
    version: u32,
    size_bytes: u32,
    pub salt: u64,
    pub geometry: Geometry,
    pub machine: [u64; 2],
    /// Where replay starts.
    pub position: u64,
    /// The oldest position that replay reads.
    pub keep_from: u64,
    next_sequence: u64,
    pub flags: u32,
    pub levels: u32,
    pub extents: u32,
    pub transactions: u32,
    segments: u32,
    reserved: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SavedTransaction {
    xid: u64,
    began: u64,
    /// 0 unless it is prepared.
    prepare: u64,
    chains: [Chain; 2],
    reserved_bytes: [u64; 2],
    marks: [u64; 2],
}

/// Followed by a 16-bit slot for each holder.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SavedSegment {
    number: u64,
    length: u32,
    extent: u16,
    holders: u16,
}

impl SavedTransaction {
    /// Later arithmetic on these numbers relies on this.
    fn is_possible(&self, head: &Head) -> bool {
        let [host, files] = self.chains;
        let positions = [self.began, self.prepare, host.first, host.head, files.first, files.head];
        positions.into_iter().chain(self.marks).all(|position| position < head.position)
            && [host.records, files.records]
                .into_iter()
                .chain(self.reserved_bytes)
                .all(is_possible_count)
    }
}

impl SavedSegment {
    fn is_possible(&self, head: &Head) -> bool {
        let segment_bytes = head.geometry.segment_bytes;
        self.length <= segment_bytes && self.number <= head.position / u64::from(segment_bytes)
    }
}

assert_eq_size!(Head, [u8; 112]);
assert_eq_size!(SavedTransaction, [u8; 120]);
assert_eq_size!(SavedSegment, [u8; 16]);

/// A checkpoint or a hint that has passed its checksum.
#[derive(Clone)]
pub(super) struct Snapshot {
    pub head: Head,
    pub bytes: Vec<u8>,
    pub file: &'static str,
}

impl Snapshot {
    /// `None` if the file is empty, torn or damaged.
    pub fn read(disk: &dyn Disk, fd: Fd, file: &'static str) -> Result<Option<Self>> {
        let mut bytes = std::vec![0; 1024];
        let read = disk.read(fd, 0, &mut bytes).doing("reading", file)?;
        let Ok((head, _)) = Head::read_from_prefix(&bytes) else { return Ok(None) };
        let size_bytes = head.size_bytes as usize;
        if size_bytes > read
            && disk.stat(fd, b"").doing("reading", file)?.size_bytes < size_bytes as u64
        {
            return Ok(None);
        }
        bytes.resize(size_bytes, 0);
        if size_bytes > read {
            disk.read(fd, 0, &mut bytes).doing("reading", file)?;
        }
        if head.magic != MAGIC || bytes.get(8..).map(xxh3_64) != Some(head.checksum) {
            return Ok(None);
        }
        if head.version != FORMAT_VERSION {
            let (found, ours) = (head.version, FORMAT_VERSION);
            let cause = std::format!(
                "the store has format version {found}, and this library reads version {ours}"
            );
            return Err(Error::new(ErrorKind::Version, cause).in_file(own_path(file)));
        }
        let sound = size_bytes >= size_of::<Head>()
            && head.geometry.is_sound()
            && head.levels <= MAX_LEVELS
            && head.extents <= MAX_EXTENTS
            && head.position.is_multiple_of(8)
            && head.position >> 62 == 0
            && head.next_sequence >> 47 == 0;
        Ok(sound.then_some(Self { head, bytes, file }))
    }

    /// The newer of the checkpoint's two copies, and whether they agree.
    pub fn read_checkpoint(
        disk: &std::sync::Arc<dyn Disk>,
        home: Fd,
    ) -> Result<(Option<Self>, bool)> {
        let [first, second] =
            COPIES.map(|name| match File::open(disk, home, name.as_bytes(), Open::Read) {
                Err(Errno::NOENT) => Ok(None),
                file => Self::read(&**disk, file.doing("opening", name)?.fd, name),
            });
        Ok(match (first?, second?) {
            (Some(first), Some(second)) if first.bytes == second.bytes => (Some(first), true),
            // At one position, the more cautious is the one that promises less.
            (Some(first), Some(second)) => {
                let rank = |copy: &Self| {
                    (copy.head.position, copy.head.flags & UNSYNCED, !copy.head.flags)
                };
                (Some(if rank(&first) >= rank(&second) { first } else { second }), false)
            }
            (first, second) => (first.or(second), false),
        })
    }
}

impl Locked<'_> {
    fn snapshot(&mut self, flags: u32) -> (Vec<u8>, Head) {
        let engine = self.engine;
        let mut bytes = Vec::with_capacity(512);
        bytes.resize(size_of::<Head>(), 0);
        let (position, mut keep_from, mut transactions, mut segments) =
            (engine.end(), engine.end(), 0, 0);
        // A commit that is written is as good as durable: the log is synced before this is used.
        let is_saved = |slot: &super::shared::Slot| {
            slot.began != 0 && ![FREE, COMMITTED].contains(&slot.phase)
        };
        for at in 0..self.slots().len() {
            let slot = self.slots()[at];
            if is_saved(&slot) {
                let marks = slot.undoing.map(|undoing| undoing.mark);
                keep_from = marks.into_iter().filter(|&mark| mark != 0).fold(keep_from, u64::min);
                let saved = SavedTransaction {
                    xid: slot.xid,
                    began: slot.began,
                    prepare: if slot.phase == PREPARED { slot.prepare } else { 0 },
                    chains: [self.chains()[2 * at], self.chains()[2 * at + 1]],
                    reserved_bytes: slot.undoing.map(|undoing| undoing.reserved_bytes),
                    marks,
                };
                bytes.extend_from_slice(saved.as_bytes());
                transactions += 1;
            }
        }
        let mut holders: Vec<u16> = Vec::new();
        for extent in 0..self.state.extents {
            if self.is_held(extent) {
                holders.clear();
                self.for_each_holder(extent, |at| holders.push(at as u16));
                holders.retain(|&at| is_saved(&self.slots()[usize::from(at)]));
                let (number, length) = (self.row(extent)[NUMBER], self.length_of(extent) as u32);
                let saved = SavedSegment {
                    number,
                    length,
                    extent: extent as u16,
                    holders: holders.len() as u16,
                };
                bytes.extend_from_slice(saved.as_bytes());
                bytes.extend_from_slice(holders.as_bytes());
                segments += 1;
            }
        }
        let head = Head {
            checksum: 0,
            magic: MAGIC,
            version: FORMAT_VERSION,
            size_bytes: bytes.len() as u32,
            salt: engine.salt,
            geometry: engine.geometry,
            machine: engine.machine,
            position,
            keep_from,
            next_sequence: self.state.next_sequence,
            flags: flags | if engine.is_power { 0 } else { UNSYNCED },
            levels: self.state.levels,
            extents: self.state.extents,
            transactions,
            segments,
            reserved: 0,
        };
        bytes[..size_of::<Head>()].copy_from_slice(head.as_bytes());
        let checksum = xxh3_64(&bytes[8..]);
        bytes[..8].copy_from_slice(checksum.as_bytes());
        (bytes, head)
    }

    /// Fills the empty shared state from a snapshot.
    pub fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (head, mut rest) = (&snapshot.head, &snapshot.bytes[size_of::<Head>()..]);
        let damaged = |rest: &[u8]| {
            let error = Error::new(ErrorKind::Damaged, "the checkpoint contradicts itself");
            error.in_file(own_path(snapshot.file)).at((snapshot.bytes.len() - rest.len()) as u64)
        };
        self.state.next_sequence = head.next_sequence;
        for _ in 0..head.transactions {
            let (saved, after) =
                SavedTransaction::read_from_prefix(rest).map_err(|_| damaged(rest))?;
            let at = slot_of(saved.xid);
            if at >= head.geometry.transactions as usize || !saved.is_possible(head) {
                return Err(damaged(rest));
            }
            self.occupy(at, saved.xid, 0);
            self.chains()[2 * at..][..2].copy_from_slice(&saved.chains);
            let slot = &mut self.slots()[at];
            (slot.began, slot.prepare) = (saved.began, saved.prepare);
            slot.phase = if saved.prepare == 0 { OPEN } else { PREPARED };
            for (family, undoing) in slot.undoing.iter_mut().enumerate() {
                if saved.chains[family].flags & Chain::HAS_GAPS != 0 {
                    undoing.gaps = Gaps::ANY_KEY;
                }
                (undoing.reserved_bytes, undoing.mark) =
                    (saved.reserved_bytes[family], saved.marks[family]);
            }
            rest = after;
        }
        self.set_extents(head.extents)?;
        for _ in 0..head.segments {
            let (saved, after) = SavedSegment::read_from_prefix(rest).map_err(|_| damaged(rest))?;
            let (holders, after) = after
                .split_at_checked(2 * usize::from(saved.holders))
                .ok_or_else(|| damaged(rest))?;
            let extent = Some(saved.extent.into())
                .filter(|&extent| extent < head.extents && saved.is_possible(head))
                .ok_or_else(|| damaged(rest))?;
            (self.row(extent)[NUMBER], self.row(extent)[LENGTH]) =
                (saved.number, saved.length.into());
            for &holder in holders.as_chunks().0 {
                let at =
                    Some(u16::from_le_bytes(holder).into()).filter(|&at| at < self.slots().len());
                self.hold(extent, at.ok_or_else(|| damaged(rest))?);
            }
            rest = after;
        }
        self.engine.control().end.store(head.position, Release);
        Ok(())
    }

    /// Without a hint an open replays more, so a failure here is no error.
    #[cold]
    pub fn write_hint(&mut self) {
        let (engine, (bytes, head)) = (self.engine, self.snapshot(0));
        let _ = engine.disk.write(engine.hint.fd, 0, &bytes);
        let interval = (engine.geometry.checkpoint_bytes as usize / 256)
            .max(32 * (bytes.len() - size_of::<Head>()));
        self.state.next_hint =
            head.position + interval.min(engine.geometry.checkpoint_bytes as usize) as u64;
    }

    #[inline]
    pub fn is_checkpoint_due(&self) -> bool {
        self.engine.end() - self.state.covered.started
            >= self.engine.geometry.checkpoint_bytes.into()
    }
}

impl Engine {
    /// Takes a checkpoint unless someone else is. One that finds no space is tried again later.
    #[cold]
    pub(super) fn checkpoint_if_free(&self) -> Result<()> {
        let Some(_one_at_a_time) = self.control().checkpoint.try_lock()? else { return Ok(()) };
        self.lock()?.trim();
        match self.checkpoint(0, self.is_power) {
            Err(error) if error.kind() == ErrorKind::Io => Ok(()),
            result => result,
        }
    }

    pub(super) fn write_copy(&self, name: &'static str, bytes: &[u8], durably: bool) -> Result<()> {
        let copy = File::open(&self.disk, self.home.fd, name.as_bytes(), Open::Create)
            .doing("opening", name)?;
        self.disk.write(copy.fd, 0, bytes).doing("writing", name)?;
        if durably { self.sync(copy.fd, Reach::Data) } else { Ok(()) }
    }

    /// The caller holds the checkpoint mutex, or is the only process.
    pub(super) fn checkpoint(&self, flags: u32, durably: bool) -> Result<()> {
        self.check_writable()?;
        let (bytes, head, copies_agree) = {
            let mut locked = self.lock()?;
            let (bytes, head) = locked.snapshot(flags);
            locked.state.covered.started = head.position;
            (bytes, head, std::mem::take(&mut locked.state.copies_agree) != 0)
        };
        if durably {
            self.sync(self.index.fd, Reach::Data)?;
            self.flush(head.position)?;
        }
        // One whole copy must be on the disk while the other is overwritten.
        let mut order = COPIES;
        if !copies_agree
            && let (Some(kept), _) = Snapshot::read_checkpoint(&self.disk, self.home.fd)?
        {
            self.write_copy(kept.file, &kept.bytes, durably)?;
            order.sort_by_key(|&name| name == kept.file);
        }
        order.into_iter().try_for_each(|name| self.write_copy(name, &bytes, durably))?;
        let locked = self.lock()?;
        (locked.state.covered.completed, locked.state.keep_from) = (head.position, head.keep_from);
        locked.state.copies_agree = 1;
        Ok(())
    }
}

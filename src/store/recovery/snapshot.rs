//! The bytes of a checkpoint or a hint: the unfinished transactions as of one log position.

use std::vec::Vec;

use static_assertions::assert_eq_size;
use xxhash_rust::xxh3::xxh3_64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ErrorKind;
use crate::os::disk::Open;
use crate::os::error::{Doing, Error, Result, own_path};
use crate::os::file::File;
use crate::os::home::Home;
use crate::os::memory;
use crate::store::log::{Geometry, MAX_EXTENTS, Segment};
use crate::store::transactions::{Ledger, MAX_LEVELS, SavedTransaction};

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
    /// The boot and the mount. Either is 0 if it could not be told from every other.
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

/// Followed by a 16-bit slot for each holder.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SavedSegment {
    number: u64,
    length: u32,
    extent: u16,
    holders: u16,
}

impl SavedSegment {
    fn is_possible(&self, head: &Head) -> bool {
        let segment_bytes = head.geometry.segment_bytes;
        u32::from(self.extent) < head.extents
            && self.length <= segment_bytes
            && self.number <= head.position / u64::from(segment_bytes)
    }
}

assert_eq_size!(Head, [u8; 112]);
assert_eq_size!(SavedSegment, [u8; 16]);

/// A checkpoint or a hint that has passed its checksum.
pub(super) struct Snapshot {
    pub head: Head,
    pub bytes: Vec<u8>,
    pub file: &'static str,
}

impl Snapshot {
    /// `None` if the file is empty, torn or damaged.
    pub fn read(from: &File, file: &'static str) -> Result<Option<Self>> {
        let mut bytes = std::vec![0; 1024];
        let read = from.read(0, &mut bytes).doing("reading", file)?;
        let Ok((head, _)) = Head::read_from_prefix(&bytes) else { return Ok(None) };
        let size_bytes = head.size_bytes as usize;
        if size_bytes > read && from.size_bytes().doing("reading", file)? < size_bytes as u64 {
            return Ok(None);
        }
        memory::grow(&mut bytes, size_bytes.saturating_sub(read))?;
        bytes.resize(size_bytes, 0);
        if size_bytes > read {
            from.read(0, &mut bytes).doing("reading", file)?;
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
    pub fn read_checkpoint(home: &Home) -> Result<(Option<Self>, bool)> {
        let [first, second] = COPIES.map(|name| {
            home.file_if_there(name, Open::Read)?.map_or(Ok(None), |file| Self::read(&file, name))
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

    /// The state as it is now.
    pub fn take(ledger: &mut Ledger<'_>, machine: [u64; 2], flags: u32) -> Self {
        let (mode, position) = (ledger.log().mode, ledger.log().end());
        let mut bytes = Vec::with_capacity(512);
        bytes.resize(size_of::<Head>(), 0);
        let (mut keep_from, mut transactions, mut segments) = (position, 0, 0);
        for xid in ledger.table.xids() {
            if let Some(saved) = ledger.save(xid) {
                keep_from = saved.marks().fold(keep_from, u64::min);
                bytes.extend_from_slice(saved.as_bytes());
                transactions += 1;
            }
        }
        let mut holders: Vec<u16> = Vec::new();
        for extent in 0..ledger.segments.extents() {
            if ledger.segments.is_held(extent) {
                holders.clear();
                ledger.segments.for_each_holder(extent, |slot| holders.push(slot as u16));
                holders.retain(|&slot| {
                    ledger.table.xid_in(slot.into()).and_then(|xid| ledger.save(xid)).is_some()
                });
                let Segment { number, length, .. } = ledger.segments.segment(extent);
                let (length, extent, count) = (length as u32, extent as u16, holders.len() as u16);
                bytes.extend_from_slice(
                    SavedSegment { number, length, extent, holders: count }.as_bytes(),
                );
                bytes.extend_from_slice(holders.as_bytes());
                segments += 1;
            }
        }
        let head = Head {
            checksum: 0,
            magic: MAGIC,
            version: FORMAT_VERSION,
            size_bytes: bytes.len() as u32,
            salt: mode.salt,
            geometry: mode.geometry,
            machine,
            position,
            keep_from,
            next_sequence: ledger.table.next_sequence(),
            flags: flags | if mode.is_power { 0 } else { UNSYNCED },
            levels: ledger.index.levels(),
            extents: ledger.segments.extents(),
            transactions,
            segments,
            reserved: 0,
        };
        bytes[..size_of::<Head>()].copy_from_slice(head.as_bytes());
        let checksum = xxh3_64(&bytes[8..]);
        bytes[..8].copy_from_slice(checksum.as_bytes());
        Self { head, bytes, file: "" }
    }

    /// Fills the empty shared state.
    pub fn load(&self, ledger: &mut Ledger<'_>) -> Result<()> {
        let (head, mut rest) = (&self.head, &self.bytes[size_of::<Head>()..]);
        let damaged = |rest: &[u8]| {
            Error::damaged("the checkpoint contradicts itself", self.file)
                .at((self.bytes.len() - rest.len()) as u64)
        };
        ledger.table.retire_sequence(head.next_sequence.saturating_sub(1));
        for _ in 0..head.transactions {
            let (saved, after) =
                SavedTransaction::read_from_prefix(rest).map_err(|_| damaged(rest))?;
            if !saved.is_possible(head.position, head.geometry.transactions) {
                return Err(damaged(rest));
            }
            ledger.load(&saved)?;
            rest = after;
        }
        ledger.segments.set_extents(head.extents)?;
        for _ in 0..head.segments {
            let (saved, after) = SavedSegment::read_from_prefix(rest).map_err(|_| damaged(rest))?;
            let holders = after.split_at_checked(2 * usize::from(saved.holders));
            let (holders, after) =
                holders.filter(|_| saved.is_possible(head)).ok_or_else(|| damaged(rest))?;
            let extent = saved.extent.into();
            ledger.segments.load(Segment {
                number: saved.number,
                extent,
                length: saved.length.into(),
            });
            for &holder in holders.as_chunks().0 {
                let slot = u16::from_le_bytes(holder).into();
                ledger.table.xid_in(slot).ok_or_else(|| damaged(rest))?;
                ledger.segments.hold(extent, slot);
            }
            rest = after;
        }
        ledger.segments.load_end(head.position);
        Ok(())
    }
}

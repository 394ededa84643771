//! The table's place in the caller's memory.
//!
//! After the header come five arrays: slots, GIDs, the heads of the xid chains, and the forward
//! and backward links of the GID chains. Slot 0 is never used, so 0 ends a chain. The forward
//! links of the slots are followed by the heads of the GID chains, so one backward link can name
//! either, and unlinking takes no branch and no walk.
//!
//! Nothing read from the memory is trusted: each index is checked, and each walk is bounded.

use core::slice;
use core::sync::atomic::{Ordering, compiler_fence};

use static_assertions::assert_eq_size;
use xxhash_rust::xxh3::xxh3_64;

use super::{Entry, MAX_GID_BYTES, Stage};
use crate::region::{Preamble, Signature};
use crate::{Error, ErrorKind, Line, Region};

/// The most entries that a table can hold.
pub const MAX_CAPACITY: usize = 1 << 28;

const SIGNATURE: Signature = Signature { magic: *b"rscdPREP", version: 1 };

pub(super) const DAMAGED: Error = Error::new(ErrorKind::Damaged, "the prepared table is damaged");

#[repr(C)]
pub(super) struct Header {
    preamble: Preamble,
    /// The caller's seed, mixed and made odd, so that it also serves as a multiplier.
    pub seed: u64,
    /// The number of the only checkpoint that may go on.
    pub checkpoint: u64,
    capacity: u32,
    pub count: u32,
    /// Slots above this one have never been used.
    pub high_water: u32,
    pub first_free: u32,
    /// Set during a change, so that one cut short by a kill is noticed.
    changing: u32,
    bucket_mask: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Slot {
    pub xid: u64,
    pub start: u64,
    pub end: u64,
    pub host_word: u64,
    /// The last checkpoint that yielded this entry.
    pub offered_by: u64,
    pub gid_hash: u64,
    /// The next slot of the xid chain, or of the free list.
    pub next: u32,
    /// A `Stage`, or `FREE`.
    pub stage: u32,
    pub gid_bytes: u64,
}

pub(super) const FREE: u32 = 0;

type Gid = [u8; MAX_GID_BYTES];

assert_eq_size!(Header, Line);
assert_eq_size!(Slot, Line);

/// The lengths of the arrays, and their byte offsets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub slots: usize,
    /// At least twice the capacity, and a power of two.
    pub buckets: usize,
}

impl Shape {
    #[inline]
    fn of(capacity: usize) -> Result<Self, Error> {
        if capacity > MAX_CAPACITY {
            return Err(Error::new(ErrorKind::Limit, "the capacity is above 268,435,456"));
        }
        Ok(Self { slots: capacity + 1, buckets: 4 << (capacity.saturating_sub(1) | 1).ilog2() })
    }

    #[inline]
    fn gids(self) -> usize {
        size_of::<Header>() + self.slots * size_of::<Slot>()
    }

    #[inline]
    fn xid_heads(self) -> usize {
        self.gids() + self.slots * size_of::<Gid>()
    }

    #[inline]
    fn gid_forward(self) -> usize {
        self.xid_heads() + self.buckets * size_of::<u32>()
    }

    #[inline]
    fn gid_backward(self) -> usize {
        self.gid_forward() + (self.slots + self.buckets) * size_of::<u32>()
    }

    /// In 64 bits, where no header, however damaged, can make it overflow.
    #[inline]
    fn size_bytes(self) -> u64 {
        let per_slot = (size_of::<Slot>() + size_of::<Gid>() + 2 * size_of::<u32>()) as u64;
        let per_bucket = 2 * size_of::<u32>() as u64;
        size_of::<Header>() as u64 + self.slots as u64 * per_slot + self.buckets as u64 * per_bucket
    }
}

/// The open prepared transactions, in memory that the caller owns.
///
/// The table takes no lock. When it is shared, hold a reader-writer lock: shared for the methods
/// that take `&self`, and exclusive for those that take `&mut self`, until you are done with any
/// [`Entry`] that they return.
///
/// If a process is killed inside a change, every later call fails with [`ErrorKind::Damaged`]
/// until the table is initialised again and refilled.
#[derive(Debug)]
pub struct Table<'a> {
    region: Region<'a>,
    pub(super) shape: Shape,
}

/// The table, borrowed for one read.
pub(super) struct Parts<'t> {
    pub header: &'t Header,
    pub slots: &'t [Slot],
    pub gids: &'t [Gid],
    pub xid_heads: &'t [u32],
    pub gid_forward: &'t [u32],
}

/// The table, borrowed for one change.
pub(super) struct PartsMut<'t> {
    pub header: &'t mut Header,
    pub slots: &'t mut [Slot],
    pub gids: &'t mut [Gid],
    pub xid_heads: &'t mut [u32],
    pub gid_forward: &'t mut [u32],
    pub gid_backward: &'t mut [u32],
}

impl<'a> Table<'a> {
    /// The bytes of memory that a table of `capacity` entries needs.
    ///
    /// # Errors
    /// `Limit` if the capacity is above [`MAX_CAPACITY`].
    pub fn size(capacity: usize) -> Result<usize, Error> {
        let size_bytes =
            Shape::of(capacity)?.size_bytes().next_multiple_of(size_of::<Line>() as u64);
        usize::try_from(size_bytes).map_err(|_| ErrorKind::Limit.into())
    }

    /// Makes an empty table. Clients choose GIDs, so `seed` should be random and secret.
    ///
    /// # Errors
    /// `Limit` as for [`Table::size`]; `TooSmall` if the region is smaller than that.
    pub fn init(region: Region<'a>, capacity: usize, seed: u64) -> Result<Self, Error> {
        let size_bytes = Self::size(capacity)?;
        region.require(size_bytes)?;
        let shape = Shape::of(capacity)?;
        let mut table = Self { region, shape };
        // SAFETY: the region is ours alone, and larger than a header.
        unsafe { table.region.base().write_bytes(0, size_of::<Header>()) };
        let header = table.parts_mut().header;
        header.seed = xxh3_64(&seed.to_le_bytes()) | 1;
        (header.capacity, header.bucket_mask) = (capacity as u32, shape.buckets as u32 - 1);
        table.clear();
        table.region.stamp(SIGNATURE, size_bytes)?;
        Ok(table)
    }

    /// Finds the table that `init` made in this memory, perhaps at another address.
    ///
    /// # Errors
    /// `Magic`, `Version`, `TooSmall` or `Damaged` if the memory holds no such table.
    pub fn attach(region: Region<'a>) -> Result<Self, Error> {
        Self::within(region.recognise(SIGNATURE)?)
    }

    /// # Safety
    /// As `Region::from_handle`.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(crate) unsafe fn from_handle<T>(handle: *const T) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        Self::within(unsafe { Region::from_handle(handle, SIGNATURE)? })
    }

    #[inline(always)]
    fn within(region: Region<'a>) -> Result<Self, Error> {
        region.require(size_of::<Header>()).map_err(|_| DAMAGED)?;
        let header = region.base().cast::<Header>();
        // SAFETY: the region holds a header, and only `init` writes these fields.
        let (capacity, bucket_mask) = unsafe { ((*header).capacity, (*header).bucket_mask) };
        // Any shape that fits the region is safe to use.
        let [slots, buckets] =
            [capacity, bucket_mask].map(|last| (last as usize).saturating_add(1));
        let shape = Shape { slots, buckets };
        if shape.size_bytes() > region.size_bytes() as u64 {
            return Err(DAMAGED);
        }
        Ok(Self { region, shape })
    }

    /// The most entries that this table holds.
    pub fn capacity(&self) -> usize {
        self.shape.slots - 1
    }

    /// Leaves the slots and GIDs untouched, so that their pages stay unmapped until they are used.
    pub(super) fn clear(&mut self) {
        let parts = self.parts_mut();
        parts.header.begin_change();
        parts.xid_heads.fill(0);
        parts.gid_forward.fill(0);
        (parts.header.count, parts.header.high_water, parts.header.first_free) = (0, 0, 0);
        parts.header.end_change();
    }

    #[inline(always)]
    pub(super) fn parts(&self) -> Result<Parts<'_>, Error> {
        let (base, shape) = (self.region.base(), self.shape);
        // SAFETY: the region is aligned and holds `shape.size_bytes()`. Every offset is a multiple
        // of its array's alignment, any bytes are valid there, and no change runs beside `&self`.
        let parts = unsafe {
            Parts {
                header: &*base.cast(),
                slots: slice::from_raw_parts(base.add(size_of::<Header>()).cast(), shape.slots),
                gids: slice::from_raw_parts(base.add(shape.gids()).cast(), shape.slots),
                xid_heads: slice::from_raw_parts(base.add(shape.xid_heads()).cast(), shape.buckets),
                gid_forward: slice::from_raw_parts(
                    base.add(shape.gid_forward()).cast(),
                    shape.slots + shape.buckets,
                ),
            }
        };
        if parts.header.changing != 0 {
            return Err(Error::new(ErrorKind::Damaged, "a change to the table was cut short"));
        }
        Ok(parts)
    }

    /// Callers look through `parts` first, which notices a change that was cut short.
    #[inline(always)]
    pub(super) fn parts_mut(&mut self) -> PartsMut<'_> {
        use slice::from_raw_parts_mut as array;
        let (base, shape) = (self.region.base(), self.shape);
        let links = shape.slots + shape.buckets;
        // SAFETY: as in `parts`; the arrays do not overlap, and nothing runs beside `&mut self`.
        unsafe {
            PartsMut {
                header: &mut *base.cast(),
                slots: array(base.add(size_of::<Header>()).cast(), shape.slots),
                gids: array(base.add(shape.gids()).cast(), shape.slots),
                xid_heads: array(base.add(shape.xid_heads()).cast(), shape.buckets),
                gid_forward: array(base.add(shape.gid_forward()).cast(), links),
                gid_backward: array(base.add(shape.gid_backward()).cast(), shape.slots),
            }
        }
    }
}

// A kill stops a process between two instructions, so only the compiler's order matters here.
impl Header {
    #[inline(always)]
    pub fn begin_change(&mut self) {
        // SAFETY: the pointer comes from a reference.
        unsafe { (&raw mut self.changing).write_volatile(1) };
        compiler_fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub fn end_change(&mut self) {
        compiler_fence(Ordering::SeqCst);
        // SAFETY: the pointer comes from a reference.
        unsafe { (&raw mut self.changing).write_volatile(0) };
    }
}

impl<'t> Parts<'t> {
    #[inline(always)]
    pub fn entry(&self, number: usize) -> Result<Entry<'t>, Error> {
        entry_of(self.slots.get(number).ok_or(DAMAGED)?, self.gids.get(number).ok_or(DAMAGED)?)
    }

    /// Each entry's slot number, slot and stage, from slot `first` on.
    pub fn occupied(
        &self,
        first: usize,
    ) -> impl Iterator<Item = (usize, &'t Slot, Stage)> + use<'t> {
        let first = first.max(1);
        let used = self.slots.get(first..=self.header.high_water as usize).unwrap_or_default();
        (used.iter().enumerate())
            .filter_map(move |(at, slot)| Some((first + at, slot, Stage::from_number(slot.stage)?)))
    }
}

#[inline(always)]
pub(super) fn entry_of<'t>(slot: &Slot, gid: &'t Gid) -> Result<Entry<'t>, Error> {
    Ok(Entry {
        xid: slot.xid,
        gid: gid.get(..slot.gid_bytes as usize).ok_or(DAMAGED)?,
        start: slot.start,
        end: slot.end,
        host_word: slot.host_word,
        stage: Stage::from_number(slot.stage).ok_or(DAMAGED)?,
    })
}

//! The host's descriptor array. Others write it during a scan, so every read is one aligned,
//! relaxed 32-bit load of a field that the layout names.

use core::marker::PhantomData;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::target::{EMPTY_BLOCK, RelationId, Tag};
use crate::{Error, ErrorKind};

/// Where the 32-bit fields of a tag lie in a descriptor, in bytes. All are multiples of 4.
/// An absent field matches any value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The distance from one descriptor to the next, at most 1 MiB.
    pub stride: u32,
    /// The offset of the tablespace.
    pub tablespace: Option<u32>,
    /// The offset of the database.
    pub database: Option<u32>,
    /// The offset of the relation number.
    pub relation: u32,
    /// The offset of the fork.
    pub fork: Option<u32>,
    /// The offset of the block number, which is `u32::MAX` in an empty descriptor.
    pub block: u32,
}

/// So that no address in a pool can overflow.
const MAX_STRIDE: u32 = 1 << 20;

impl Layout {
    /// PostgreSQL's padded buffer descriptor on a 64-bit machine.
    pub const POSTGRES: Self = Self {
        stride: 64,
        tablespace: Some(0),
        database: Some(4),
        relation: 8,
        fork: Some(12),
        block: 16,
    };

    /// Checks the layout, and returns the end of its last field.
    #[inline]
    pub(super) fn extent(&self) -> Result<usize, Error> {
        let [tablespace, database, fork] = self.optional_offsets();
        let Self { stride, relation, block, .. } = *self;
        if (stride | tablespace | database | relation | fork | block) % 4 != 0 {
            return Err(Error::argument("the stride or an offset is not a multiple of 4"));
        }
        let last = tablespace.max(database).max(relation).max(fork).max(block);
        if last >= stride {
            return Err(Error::argument("a field lies outside the stride"));
        }
        if stride > MAX_STRIDE {
            return Err(Error::new(ErrorKind::Limit, "the stride is larger than 1 MiB"));
        }
        Ok(last as usize + 4)
    }

    /// Reading an absent field as the relation, then masking it to 0, saves a branch.
    #[inline]
    fn optional_offsets(&self) -> [u32; 3] {
        [self.tablespace, self.database, self.fork].map(|field| field.unwrap_or(self.relation))
    }

    #[inline]
    pub(super) fn presence(&self) -> Presence {
        let mask = |field: Option<u32>| if field.is_some() { u32::MAX } else { 0 };
        Presence {
            tablespace: mask(self.tablespace),
            database: mask(self.database),
            fork: mask(self.fork),
        }
    }
}

/// For each optional field, all ones if the layout has it. Tags and targets are both masked with
/// this, which is how an absent field matches any value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Presence {
    pub tablespace: u32,
    pub database: u32,
    pub fork: u32,
}

/// A view of the host's descriptor array. Buffers are numbered from 0.
#[derive(Clone, Copy, Debug)]
pub struct Pool<'a> {
    base: *const u8,
    buffer_count: u32,
    pub(super) stride: u32,
    tablespace: u32,
    pub(super) database: u32,
    pub(super) relation: u32,
    fork: u32,
    block: u32,
    pub(super) presence: Presence,
    memory: PhantomData<&'a [AtomicU32]>,
}

// SAFETY: a pool stands for a `&[AtomicU32]`.
unsafe impl Send for Pool<'_> {}
// SAFETY: as above.
unsafe impl Sync for Pool<'_> {}

impl<'a> Pool<'a> {
    /// Views descriptors that nothing changes. The last one may end with its last field.
    ///
    /// # Errors
    /// As [`Pool::from_raw`], or the bytes end within a descriptor's fields.
    pub fn new(descriptors: &'a [u8], layout: &Layout) -> Result<Self, Error> {
        let count = whole_descriptors(descriptors.len(), layout)?;
        // SAFETY: the slice covers the fields of `count` descriptors.
        unsafe { Self::from_raw(descriptors.as_ptr(), count, layout) }
    }

    /// Views descriptors that other threads may retag.
    ///
    /// # Errors
    /// As [`Pool::new`].
    pub fn from_words(descriptors: &'a [AtomicU32], layout: &Layout) -> Result<Self, Error> {
        let count = whole_descriptors(size_of_val(descriptors), layout)?;
        // SAFETY: the slice covers the fields of `count` descriptors, and is atomic.
        unsafe { Self::from_raw(descriptors.as_ptr().cast(), count, layout) }
    }

    /// Views the host's own array.
    ///
    /// # Errors
    /// The layout is not valid, or `descriptors` is null or not aligned to 4 bytes.
    ///
    /// # Safety
    /// The named fields of `buffer_count` descriptors are readable during `'a`, and are written
    /// only by whole 32-bit atomic stores while a call reads them.
    #[inline]
    pub unsafe fn from_raw(
        descriptors: *const u8,
        buffer_count: u32,
        layout: &Layout,
    ) -> Result<Self, Error> {
        layout.extent()?;
        if buffer_count > 0 && descriptors.is_null() {
            return Err(Error::argument("the descriptors are null"));
        }
        if buffer_count > 0 && !descriptors.cast::<u32>().is_aligned() {
            let cause = "the descriptors are not aligned to 4 bytes";
            return Err(Error::new(ErrorKind::Misaligned, cause));
        }
        let [tablespace, database, fork] = layout.optional_offsets();
        Ok(Self {
            base: descriptors,
            buffer_count,
            stride: layout.stride,
            tablespace,
            database,
            relation: layout.relation,
            fork,
            block: layout.block,
            presence: layout.presence(),
            memory: PhantomData,
        })
    }

    /// The count and then the layout, with all ones for an absent field.
    pub(super) fn shape(&self) -> [u32; 7] {
        let Presence { tablespace, database, fork } = self.presence;
        let [tablespace, database, fork] =
            [self.tablespace | !tablespace, self.database | !database, self.fork | !fork];
        [self.buffer_count, self.stride, tablespace, database, self.relation, fork, self.block]
    }

    /// # Safety
    /// As `from_raw`, whose checks this skips: `base` is aligned, and the rest are one pool's.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(super) unsafe fn from_shape(base: *const u8, shape: &[u32; 7], presence: Presence) -> Self {
        let &[buffer_count, stride, tablespace, database, relation, fork, block] = shape;
        let [tablespace, database, fork] = [tablespace, database, fork]
            .map(|offset| if offset == u32::MAX { relation } else { offset });
        let memory = PhantomData;
        Self {
            base,
            buffer_count,
            stride,
            tablespace,
            database,
            relation,
            fork,
            block,
            presence,
            memory,
        }
    }

    /// How many descriptors there are.
    #[inline]
    pub fn buffer_count(&self) -> u32 {
        self.buffer_count
    }

    /// The address of a field, which is readable only if the buffer is in the pool.
    #[inline(always)]
    pub(super) fn address(&self, buffer: u32, offset: u32) -> *const u8 {
        self.base.wrapping_add(buffer as usize * self.stride as usize + offset as usize)
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, buffer: u32) {
        crate::prefetch::prefetch(self.address(buffer, self.relation));
    }

    /// The buffer's tag, or nothing if it is empty or outside the pool.
    #[inline(always)]
    pub(super) fn tag(&self, buffer: u32) -> Option<Tag> {
        if buffer >= self.buffer_count {
            return None;
        }
        // SAFETY: the buffer is in the pool, and each offset names one of its fields.
        let field = |offset| unsafe { load(self.address(buffer, offset)) };
        let id = RelationId {
            tablespace: field(self.tablespace) & self.presence.tablespace,
            database: field(self.database) & self.presence.database,
            relation: field(self.relation),
        };
        let tag = Tag { id, fork: field(self.fork) & self.presence.fork, block: field(self.block) };
        (tag.block != EMPTY_BLOCK).then_some(tag)
    }

    /// About how many cache lines a pass over `buffers` descriptors reads.
    #[inline]
    pub(super) fn lines_in(&self, buffers: u32) -> u64 {
        (u64::from(buffers) * u64::from(self.stride.min(64))).div_ceil(64)
    }
}

/// # Safety
/// `field` is the address of a field of a descriptor in a live [`Pool`].
#[inline(always)]
pub(super) unsafe fn load(field: *const u8) -> u32 {
    // SAFETY: fields are aligned and readable; a relaxed load is allowed on read-only memory.
    unsafe { (*field.cast::<AtomicU32>()).load(Relaxed) }
}

fn whole_descriptors(size_bytes: usize, layout: &Layout) -> Result<u32, Error> {
    let extent = layout.extent()?;
    let stride = layout.stride as usize;
    if (1..extent).contains(&(size_bytes % stride)) {
        return Err(Error::argument("the last descriptor is cut short"));
    }
    u32::try_from(size_bytes.div_ceil(stride))
        .map_err(|_| Error::new(ErrorKind::Limit, "the pool has 2^32 buffers or more"))
}

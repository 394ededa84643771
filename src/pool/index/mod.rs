//! The index of buffers by relation: its memory, and its public face.
//!
//! `table` holds the structure, `update` the protocol that changes it, and `lookup` answers queries.

mod lanes;
mod lookup;
#[cfg(all(test, loom))]
mod model_check;
mod table;
mod update;
mod verify;

use core::slice;

use static_assertions::assert_eq_size;

use self::table::{Bucket, RUN, Relation, Run, STRIPES, Table};
use super::descriptors::{Pool, Presence};
use crate::region::{Preamble, Signature};
use crate::{Error, ErrorKind, Region};

const SIGNATURE: Signature = Signature { magic: *b"rsndINDX", version: 2 };

/// What is left of 16 bytes after a buffer's place and its note.
const BUCKET_BYTES_PER_BUFFER: u64 = 10;

/// Written once, by `init`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    preamble: Preamble,
    buffer_count: u32,
    presence: Presence,
    /// That of the pool that it was built from.
    shape: [u32; 7],
    reserved: [u32; 15],
}

assert_eq_size!(Header, [u8; 128]);

/// The lengths of the arrays, which follow the header in this order.
#[derive(Clone, Copy)]
struct Geometry {
    buckets: usize,
    runs: usize,
    places: usize,
    size_bytes: usize,
}

impl Geometry {
    #[inline]
    const fn of(buffer_count: u32) -> Result<Self, Error> {
        // Only a 32-bit machine reaches the second bound. A large index takes under 17 bytes a buffer.
        if buffer_count > Index::MAX_BUFFERS || buffer_count as usize > isize::MAX as usize / 17 {
            return Err(Error::new(ErrorKind::Limit, "the pool is too large to index"));
        }
        Ok(Self::unchecked(buffer_count))
    }

    #[inline(always)]
    const fn unchecked(buffer_count: u32) -> Self {
        let buffers = buffer_count as u64;
        // Each stripe's tallies need a bucket, however small the pool.
        let buckets = buffers * BUCKET_BYTES_PER_BUFFER / 128 + STRIPES as u64;
        let runs = buffers.div_ceil(RUN as u64);
        let arrays = buckets * size_of::<Bucket>() as u64 + runs * size_of::<Run>() as u64;
        let size_bytes = (size_of::<Header>() as u64 + arrays + buffers * 4).next_multiple_of(64);
        let (buckets, runs, places) = (buckets as usize, runs as usize, buffers as usize);
        Self { buckets, runs, places, size_bytes: size_bytes as usize }
    }
}

/// Finds a relation's buffers without a pass over the pool. It is never full and takes no lock:
/// updates of different buffers run beside each other and beside scans, from any process.
///
/// Every call takes the pool that the index was built from, wherever this process sees it.
#[derive(Clone, Copy)]
pub struct Index<'a> {
    table: Table<'a>,
    presence: Presence,
}

impl<'a> Index<'a> {
    /// The most buffers that an index takes.
    pub const MAX_BUFFERS: u32 = 1 << 30;

    /// The bytes that the index of a pool needs: at most 16 a buffer, plus 4,096.
    ///
    /// # Errors
    /// There are more than [`Index::MAX_BUFFERS`].
    pub const fn size(buffer_count: u32) -> Result<usize, Error> {
        match Geometry::of(buffer_count) {
            Ok(geometry) => Ok(geometry.size_bytes),
            Err(error) => Err(error),
        }
    }

    /// Builds the index of a pool, empty or full. No buffer may be retagged meanwhile.
    ///
    /// # Errors
    /// The region is too small, or the pool too large.
    pub fn init(mut region: Region<'a>, pool: &Pool<'_>) -> Result<Self, Error> {
        const AHEAD: u32 = 16;
        let size_bytes = Self::size(pool.buffer_count())?;
        region.require(size_bytes)?;
        // SAFETY: the region is aligned, ours alone, and was just found large enough.
        unsafe {
            region.base().write_bytes(0, size_bytes);
            let header = &mut *region.base().cast::<Header>();
            (header.buffer_count, header.presence) = (pool.buffer_count(), pool.presence);
            header.shape = pool.shape();
        }
        let index = Self::view(&region)?;
        for buffer in 0..pool.buffer_count() {
            if let Some(relation) = relation_of(pool, buffer + AHEAD) {
                index.table.prefetch_bucket(index.table.home_of(relation));
            }
            index.table.update(buffer, relation_of(pool, buffer));
        }
        region.stamp(SIGNATURE, size_bytes)?;
        Ok(index)
    }

    /// Uses an index that was built earlier, or by another process.
    ///
    /// # Errors
    /// The region does not hold an index of this version, or is too small for it.
    pub fn attach(region: Region<'a>) -> Result<Self, Error> {
        Self::view(&region.recognise(SIGNATURE)?)
    }

    /// # Safety
    /// As [`Region::from_handle`].
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(crate) unsafe fn from_handle<T>(handle: *const T) -> Result<Self, Error> {
        // SAFETY: passed on to the caller.
        Self::view(&unsafe { Region::from_handle(handle, SIGNATURE)? })
    }

    /// An update that leaves out the checks which `init` made, if the pool is described as it was
    /// then. They would otherwise keep an eviction's cache misses too far apart to overlap.
    ///
    /// # Safety
    /// As [`Region::from_handle`] and [`Pool::from_raw`].
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(crate) unsafe fn try_update<T>(
        handle: *const T,
        descriptors: *const u8,
        shape: &[u32; 7],
        buffer: u32,
    ) -> Option<()> {
        // SAFETY: passed on to the caller. A stamped index has a header, which only `init` writes.
        unsafe {
            let region = Region::from_handle(handle, SIGNATURE).ok()?;
            let header = &*region.base().cast::<Header>();
            let is_aligned = descriptors.cast::<u32>().is_aligned() && !descriptors.is_null();
            if !is_aligned || header.shape != *shape || buffer >= shape[0] {
                return None;
            }
            let table = Self::table_in(&region, Geometry::unchecked(shape[0]));
            let pool = Pool::from_shape(descriptors, shape, header.presence);
            table.update(buffer, relation_of(&pool, buffer));
        }
        Some(())
    }

    #[inline(always)]
    fn view(region: &Region<'a>) -> Result<Self, Error> {
        region.require(size_of::<Header>())?;
        // SAFETY: aligned and large enough; any bytes are a header, and only `init` writes it.
        let Header { buffer_count, presence, .. } =
            unsafe { region.base().cast::<Header>().read() };
        let geometry = (Geometry::of(buffer_count).ok())
            .filter(|geometry| geometry.size_bytes <= region.size_bytes())
            .ok_or(Error::damaged("the index is larger than its memory", 0))?;
        // SAFETY: just checked.
        Ok(Self { table: unsafe { Self::table_in(region, geometry) }, presence })
    }

    /// # Safety
    /// The region holds an index of this geometry.
    #[inline(always)]
    unsafe fn table_in(region: &Region<'a>, geometry: Geometry) -> Table<'a> {
        // SAFETY: the arrays are aligned and lie within the region, and hold only atomics.
        unsafe {
            let buckets = region.base().add(size_of::<Header>()).cast::<Bucket>();
            let runs = buckets.add(geometry.buckets).cast::<Run>();
            Table {
                buckets: slice::from_raw_parts(buckets, geometry.buckets),
                runs: slice::from_raw_parts(runs, geometry.runs),
                places: slice::from_raw_parts(runs.add(geometry.runs).cast(), geometry.places),
            }
        }
    }

    /// Tells the index that the descriptor of `buffer` has a new tag, or has been emptied. Call it
    /// after the change, before releasing that buffer's lock. It is short and never waits.
    ///
    /// # Errors
    /// The buffer is not in the pool, or the pool is not this index's.
    #[inline(always)]
    pub fn update(&self, pool: &Pool<'_>, buffer: u32) -> Result<(), Error> {
        self.check(pool)?;
        if buffer >= pool.buffer_count() {
            return Err(Error::argument("the buffer is not in the pool"));
        }
        self.table.update(buffer, relation_of(pool, buffer));
        Ok(())
    }

    #[inline(always)]
    fn check(&self, pool: &Pool<'_>) -> Result<(), Error> {
        if pool.buffer_count() != self.table.buffer_count() || pool.presence != self.presence {
            return Err(Error::argument(
                "the index was built for a pool of another size or layout",
            ));
        }
        Ok(())
    }
}

impl core::fmt::Debug for Index<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let buffer_count = self.table.buffer_count();
        f.debug_struct("Index").field("buffer_count", &buffer_count).finish_non_exhaustive()
    }
}

#[inline(always)]
fn relation_of(pool: &Pool<'_>, buffer: u32) -> Option<Relation> {
    pool.tag(buffer).map(|tag| Relation::from(tag.id))
}

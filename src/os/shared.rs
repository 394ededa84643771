//! The file `shared`, cut into parts that each layer of the store keeps to itself.
//!
//! None of it is stored data: the first process to open the store builds it again from the log.
//!
//! The file starts with its *near* area, which is all that a few transactions need. It grows to hold
//! the *far* area when that is first needed. It has no holes, since a write through a mapping may
//! need blocks for all of a large page.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::error::{Doing, Result};
use super::file::{File, Mapping};

pub(crate) const FILE: &str = "shared";
/// Address space for the largest store. Only what is in use takes disk or memory.
const MAPPED_BYTES: usize = 40 << 20;
const STATES_END: usize = 7 << 10;
/// The near area's room for the times of writes.
pub(crate) const WRITES_BYTES: usize = 3 << 10;

/// How many of so many transactions have their places in the near area.
pub(crate) fn near_count(transactions: usize) -> usize {
    transactions.div_ceil(2).min(32)
}

/// # Safety
/// Any bytes are a valid value, and it holds no pointers.
pub(crate) unsafe trait Plain {}

// SAFETY: they are integers.
unsafe impl Plain for u8 {}
// SAFETY: as above.
unsafe impl Plain for u32 {}
// SAFETY: as above.
unsafe impl Plain for u64 {}

pub(crate) struct Memory {
    base: NonNull<u8>,
    /// Where the near area ends, and the far one but for its last part.
    ends: [AtomicUsize; 2],
    /// The file is known to have grown so far.
    grown_bytes: AtomicUsize,
    /// `None` for private memory, in which to inspect a store that no one has open.
    file: Option<(File, Mapping)>,
}

// SAFETY: it is only an address; each part says how its bytes may be reached.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    fn grow_to(&self, end: usize) -> Result<()> {
        let (end, grown) = (end.max(self.ends[1].load(Relaxed)), self.grown_bytes.load(Relaxed));
        if let Some((file, _)) = self.file.as_ref().filter(|_| end > grown) {
            file.reserve(grown as u64, (end - grown) as u64).doing("reserving space", FILE)?;
            self.grown_bytes.fetch_max(end, Relaxed);
        }
        Ok(())
    }

    /// As [`File::claim`], for all of the file and at least the near area.
    pub fn claim(&self) -> Result<bool> {
        let Some((file, _)) = &self.file else { return Ok(false) };
        let near_bytes = self.ends[0].load(Relaxed) as u64;
        (file.size_bytes().and_then(|size_bytes| file.claim(0, size_bytes.max(near_bytes))))
            .doing("reserving space", FILE)
    }

    pub fn has_grown(&self) -> Result<bool> {
        let size_bytes = self.file.as_ref().map_or(Ok(0), |(file, _)| file.size_bytes());
        Ok(size_bytes.doing("reading", FILE)? > self.ends[0].load(Relaxed) as u64)
    }

    /// For the last process, once it has no more use for the memory.
    pub fn shrink(&self, keeps_near: bool) -> Result<()> {
        let Some((file, _)) = &self.file else { return Ok(()) };
        let size_bytes = if keeps_near { self.ends[0].load(Relaxed) } else { 0 };
        file.shorten(size_bytes as u64).doing("shrinking", FILE)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.file.is_none() {
            // SAFETY: `Carver::new` mapped the range, and every part keeps this value alive.
            let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), MAPPED_BYTES) };
        }
    }
}

/// Hands out the parts. Every process asks for the same ones in the same order, and uses none
/// before [`finish`](Self::finish).
pub(crate) struct Carver {
    memory: Arc<Memory>,
    near: Range<usize>,
    far_end: usize,
    /// They lie together, since an open touches each, and pays for every page.
    states: Range<usize>,
}

impl Carver {
    /// The first `used_bytes` are left to [`at`](Self::at). The sizes are for so many transactions.
    pub fn new(file: Option<File>, used_bytes: usize, transactions: usize) -> Result<Self> {
        let mapped = file.map(|file| file.map(0, MAPPED_BYTES).map(|mapping| (file, mapping)));
        let file = mapped.transpose().doing("mapping", FILE)?;
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        let base = match &file {
            Some((_, mapping)) => mapping.base(),
            // SAFETY: the kernel chooses the address, so no existing memory is affected.
            None => unsafe { mm::mmap_anonymous(ptr::null_mut(), MAPPED_BYTES, access, flags) }
                .doing("mapping", FILE)?
                .cast(),
        };
        let base = NonNull::new(base).expect("a mapping has an address");
        let (ends, grown_bytes) = Default::default();
        // The processes' names; a table of keys and the first segments; the first transactions.
        let near_end = (33 << 10) + WRITES_BYTES + 5 * transactions.next_power_of_two();
        let near_end = (near_end + 272 * near_count(transactions)).next_multiple_of(64);
        Ok(Self {
            memory: Arc::new(Memory { base, ends, grown_bytes, file }),
            near: STATES_END..near_end,
            far_end: near_end,
            states: used_bytes..used_bytes,
        })
    }

    pub fn memory(&self) -> Arc<Memory> {
        self.memory.clone()
    }

    /// A part whose place is the same in every release.
    pub fn at<T: Plain>(&self, offset: usize, count: usize) -> Part<T> {
        assert!(offset.is_multiple_of(align_of::<T>()));
        assert!(offset + count * size_of::<T>() <= MAPPED_BYTES);
        let first = self.memory.base.as_ptr().wrapping_add(offset).cast();
        Part { memory: self.memory.clone(), first, count, items: PhantomData }
    }

    /// Items in the near area. Their owner clears them as it comes to use them, so that opening
    /// need not; so too with those below.
    pub fn array<T: Plain>(&mut self, count: usize) -> Part<T> {
        let offset = self.near.start.next_multiple_of(64);
        self.near.start = offset + count * size_of::<T>();
        assert!(self.near.start <= self.near.end);
        self.at(offset, count)
    }

    /// Items in the far area. Their owner calls [`Part::grow`] before it uses any.
    pub fn far<T: Plain>(&mut self, count: usize) -> Part<T> {
        let offset = self.far_end.next_multiple_of(64);
        self.far_end = offset + count * size_of::<T>();
        self.at(offset, count)
    }

    /// The far area's first part, of which the near area covers the first `near` items.
    pub fn straddling<T: Plain>(&mut self, near: usize, count: usize) -> Part<T> {
        assert!(self.far_end == self.near.end);
        self.memory.ends[0].store(self.near.end + near * size_of::<T>(), Relaxed);
        self.far(count)
    }

    /// Items of which the first `near` lie in the near area, and the rest in the far one.
    pub fn split<T: Plain>(&mut self, near: usize, count: usize) -> Split<T> {
        Split { near: self.array(near), far: self.far(count - near) }
    }

    /// The last part. Its owner calls [`Split::reserve`] before it uses an item beyond `near`.
    pub fn growing<T: Plain>(&mut self, near: usize, most: usize) -> Split<T> {
        let first = self.far::<T>(0).first.addr() - self.memory.base.addr().get();
        Split { near: self.array(near), far: self.at(first, most - near) }
    }

    /// One value, which starts as zeros.
    pub fn state<T: Plain>(&mut self) -> Part<T> {
        let offset = self.states.end.next_multiple_of(64);
        self.states.end = offset + size_of::<T>();
        assert!(self.states.end <= STATES_END);
        self.at(offset, 1)
    }

    /// With `is_first`, the caller is the only process, and the states are emptied. Says whether a
    /// copy could come to share the file's blocks.
    pub fn finish(self, is_first: bool) -> Result<bool> {
        self.memory.ends[1].store(self.far_end, Relaxed);
        let may_share = self.memory.claim()?;
        if is_first {
            // SAFETY: the range is in the reserved memory, which no one else is using.
            unsafe { self.memory.base.add(self.states.start).write_bytes(0, self.states.len()) };
        }
        Ok(may_share)
    }
}

/// Some items in the shared memory. Those that are `Sync` are made of atomics, and can be read
/// at any time; the rest are guarded by a lock.
pub(crate) struct Part<T> {
    memory: Arc<Memory>,
    first: *mut T,
    count: usize,
    items: PhantomData<T>,
}

// SAFETY: the items are reached only as atomics, or by unsafe calls that demand a lock.
unsafe impl<T> Send for Part<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Part<T> {}

/// # Safety
/// Every field is atomic.
pub(crate) unsafe trait Atomic: Plain {}

impl<T: Plain> Part<T> {
    #[inline(always)]
    pub fn first(&self) -> *mut T {
        self.first
    }

    /// # Safety
    /// The caller holds the lock that guards the items, and has no other reference to them.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "a lock between processes makes it exclusive")]
    pub unsafe fn locked(&self) -> &mut [T] {
        // SAFETY: the items are mapped, aligned and valid for any bytes; the caller vouches for the rest.
        unsafe { slice::from_raw_parts_mut(self.first, self.count) }
    }

    /// Gives all of the far area its blocks.
    pub fn grow(&self) -> Result<()> {
        self.memory.grow_to(0)
    }
}

/// Items in two places, so that a store which uses few stays small.
pub(crate) struct Split<T> {
    near: Part<T>,
    far: Part<T>,
}

impl<T: Plain> Split<T> {
    /// Where `count` items lie, from `at` on. They are all near, or all far.
    #[inline(always)]
    pub fn place(&self, at: usize, count: usize) -> *mut T {
        if at + count <= self.near.count {
            return self.near.first.wrapping_add(at);
        }
        assert!(at >= self.near.count && at + count <= self.near.count + self.far.count);
        self.far.first.wrapping_add(at - self.near.count)
    }

    /// Gives the first `count` items their blocks, and if any is far, all of the far area too.
    #[inline]
    pub fn reserve(&self, count: usize) -> Result<()> {
        if count <= self.near.count {
            return Ok(());
        }
        let end = self.place(count - 1, 1).wrapping_add(1).addr();
        self.far.memory.grow_to(end - self.far.memory.base.addr().get())
    }
}

impl<T: Atomic> Part<T> {
    #[inline(always)]
    pub fn all(&self) -> &[T] {
        // SAFETY: the items are mapped, aligned, valid for any bytes, and atomic.
        unsafe { slice::from_raw_parts(self.first, self.count) }
    }
}

impl<T: Atomic> Deref for Part<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: as in `all`; no part is empty.
        unsafe { &*self.first }
    }
}

/// Declares a struct of atomics, or of integers, for the shared memory. One of integers is written
/// whole, so it may have no padding: that would carry bytes of the stack into the file.
macro_rules! shareable {
    (atomic $name:ty) => {
        // SAFETY: the user of the macro says that every field is atomic.
        unsafe impl $crate::os::shared::Plain for $name {}
        // SAFETY: as above.
        unsafe impl $crate::os::shared::Atomic for $name {}
    };
    ($name:ty) => {
        static_assertions::assert_impl_all!($name: zerocopy::IntoBytes);
        // SAFETY: the user of the macro says that it is made of integers.
        unsafe impl $crate::os::shared::Plain for $name {}
    };
}

pub(crate) use shareable;

/// What a mutex is made of. Its model check puts another type here.
pub(crate) type Word = core::sync::atomic::AtomicU32;

//! The file `shared`, cut into parts that each layer of the store keeps to itself.
//!
//! None of it is stored data: the first process to open the store builds it again from the log.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::error::{Doing, Result};
use super::file::{File, Mapping};

pub(crate) const FILE: &str = "shared";
/// Address space for the largest store. Only what is in use takes disk or memory.
const MAPPED_BYTES: usize = 40 << 20;
const STATES_END: usize = 7 << 10;

/// # Safety
/// Any bytes are a valid value, and it holds no pointers.
pub(crate) unsafe trait Plain {}

// SAFETY: they are integers.
unsafe impl Plain for u8 {}
// SAFETY: as above.
unsafe impl Plain for u32 {}
// SAFETY: as above.
unsafe impl Plain for u64 {}

struct Memory {
    base: NonNull<u8>,
    /// `None` for private memory, in which to inspect a store that no one has open.
    file: Option<(File, Mapping)>,
}

// SAFETY: it is only an address; each part says how its bytes may be reached.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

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
    used_bytes: usize,
    /// They lie together, since an open touches each, and pays for every page.
    states: Range<usize>,
}

impl Carver {
    /// The first `used_bytes` are left to [`at`](Self::at).
    pub fn new(file: Option<File>, used_bytes: usize) -> Result<Self> {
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
        Ok(Self {
            memory: Arc::new(Memory { base, file }),
            used_bytes: STATES_END,
            states: used_bytes..used_bytes,
        })
    }

    /// A part whose place is the same in every release.
    pub fn at<T: Plain>(&self, offset: usize, count: usize) -> Part<T> {
        assert!(offset.is_multiple_of(align_of::<T>()));
        assert!(offset + count * size_of::<T>() <= MAPPED_BYTES);
        let first = self.memory.base.as_ptr().wrapping_add(offset).cast();
        Part { memory: self.memory.clone(), first, count, items: PhantomData }
    }

    /// Items that their owner clears as it comes to use them, so that opening need not.
    pub fn array<T: Plain>(&mut self, count: usize) -> Part<T> {
        self.growing(count, count)
    }

    /// One value, which starts as zeros.
    pub fn state<T: Plain>(&mut self) -> Part<T> {
        let offset = self.states.end.next_multiple_of(64);
        self.states.end = offset + size_of::<T>();
        assert!(self.states.end <= STATES_END);
        self.at(offset, 1)
    }

    /// The last part. Its owner calls [`Part::reserve`] before it uses an item beyond `first`.
    pub fn growing<T: Plain>(&mut self, first: usize, most: usize) -> Part<T> {
        let offset = self.used_bytes.next_multiple_of(64);
        self.used_bytes = offset + first * size_of::<T>();
        self.at(offset, most)
    }

    /// With `is_first`, the caller is the only process, and the states are emptied.
    pub fn finish(self, is_first: bool) -> Result<()> {
        self.at::<u8>(0, self.used_bytes).reserve(0..self.used_bytes)?;
        if is_first {
            // SAFETY: the range is in the reserved memory, which no one else is using.
            unsafe { self.memory.base.add(self.states.start).write_bytes(0, self.states.len()) };
        }
        Ok(())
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

    /// Gives these items their blocks.
    pub fn reserve(&self, items: Range<usize>) -> Result<()> {
        let Some((file, _)) = &self.memory.file else { return Ok(()) };
        let offset = self.first.wrapping_add(items.start).addr() - self.memory.base.addr().get();
        let size_bytes = items.len() * size_of::<T>();
        file.allocate(offset as u64, size_bytes as u64).doing("reserving space", FILE)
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

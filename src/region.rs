//! Memory that the caller owns, and the preamble that says which structure lives in it.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering::Release};

use static_assertions::assert_eq_size;

use crate::{Error, ErrorKind};

/// One cache line: the unit, and the alignment, of a [`Region`].
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct Line([u8; 64]);

impl Line {
    /// A line of zeros.
    pub const ZERO: Self = Self([0; 64]);

    /// How many lines hold `size_bytes`.
    pub const fn count(size_bytes: usize) -> usize {
        size_bytes.div_ceil(size_of::<Self>())
    }
}

/// Memory lent to one structure. The structure holds no pointers, so the same bytes may be
/// attached later, or by another process, at any address.
#[derive(Debug)]
pub struct Region<'a> {
    base: NonNull<u8>,
    size_bytes: usize,
    memory: PhantomData<&'a mut [Line]>,
}

// SAFETY: a region stands for a `&mut [Line]`, and gives no access through `&self` by itself.
unsafe impl Send for Region<'_> {}
// SAFETY: as above.
unsafe impl Sync for Region<'_> {}

/// Names a structure and the version of its layout.
#[derive(Clone, Copy)]
pub(crate) struct Signature {
    pub magic: [u8; 8],
    pub version: u32,
}

/// The first bytes of every initialised region. Written once, by `stamp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Preamble {
    magic: [u8; 8],
    version: u32,
    reserved: u32,
    size_bytes: u64,
}

assert_eq_size!(Preamble, [u8; 24]);

impl<'a> Region<'a> {
    /// Lends ordinary memory.
    pub fn new(memory: &'a mut [Line]) -> Self {
        let size_bytes = size_of_val(memory);
        Self { base: NonNull::from(memory).cast(), size_bytes, memory: PhantomData }
    }

    /// Lends memory that other threads or processes may have attached too.
    ///
    /// # Errors
    /// `base` is null, or not aligned to 64 bytes.
    ///
    /// # Safety
    /// `base` is valid for reads and writes of `size_bytes` during `'a`. Only rescind touches the
    /// memory, and a call that takes `&mut self` never runs beside another on the same memory,
    /// except as [`Log::split`](crate::undo::Log::split) allows.
    pub unsafe fn from_raw(base: *mut u8, size_bytes: usize) -> Result<Self, Error> {
        let base = NonNull::new(base).ok_or(Error::argument("the memory is null"))?;
        if !base.cast::<Line>().is_aligned() {
            return Err(Error::new(ErrorKind::Misaligned, "the memory is not aligned to 64 bytes"));
        }
        Ok(Self { base, size_bytes, memory: PhantomData })
    }

    /// The region behind a C handle, which is the address of the memory.
    ///
    /// # Safety
    /// As `from_raw`, for the size that the preamble gives; at least a preamble is readable.
    #[cfg(feature = "capi")]
    #[inline]
    pub(crate) unsafe fn from_handle<T>(handle: *const T, of: Signature) -> Result<Self, Error> {
        // SAFETY: the caller vouches for a preamble, and for the rest if that names a structure.
        let region = unsafe { Self::from_raw(handle.cast_mut().cast(), size_of::<Preamble>())? };
        Ok(Self { size_bytes: region.stamped_size(of)?, ..region })
    }

    /// The same memory, lent again.
    ///
    /// # Safety
    /// Neither holder changes bytes that the other may be using, except through atomics.
    pub(crate) unsafe fn alias(&self) -> Region<'_> {
        Region { ..*self }
    }

    /// Aligned to 64 bytes.
    #[inline]
    pub(crate) fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    #[inline]
    pub(crate) fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Refuses a region smaller than `size_bytes`.
    #[inline]
    pub(crate) fn require(&self, size_bytes: usize) -> Result<(), Error> {
        if self.size_bytes < size_bytes.max(size_of::<Preamble>()) {
            return Err(Error::new(ErrorKind::TooSmall, "the memory is too small"));
        }
        Ok(())
    }

    /// Records that the first `size_bytes` now hold a structure. The last step of an `init`.
    pub(crate) fn stamp(&mut self, as_: Signature, size_bytes: usize) -> Result<(), Error> {
        self.require(size_bytes)?;
        let Signature { magic, version } = as_;
        let rest = Preamble { magic: [0; 8], version, reserved: 0, size_bytes: size_bytes as u64 };
        // SAFETY: the region is aligned, ours alone, and was just found large enough. The magic
        // goes last and in one store, so that a kill leaves all of a structure or none.
        unsafe {
            self.base.cast().write(rest);
            AtomicU64::from_ptr(self.base().cast()).store(u64::from_ne_bytes(magic), Release);
        }
        self.size_bytes = size_bytes;
        Ok(())
    }

    /// Checks the preamble, and narrows the region to the size that was stamped. The first step
    /// of an `attach`.
    pub(crate) fn recognise(self, as_: Signature) -> Result<Self, Error> {
        let size_bytes = self.stamped_size(as_)?;
        self.require(size_bytes)?;
        Ok(Self { size_bytes, ..self })
    }

    #[inline]
    pub(crate) fn holds(&self, structure: Signature) -> bool {
        self.stamped_size(structure).is_ok()
    }

    #[inline]
    fn stamped_size(&self, expected: Signature) -> Result<usize, Error> {
        self.require(0)?;
        // SAFETY: aligned and large enough; any bytes are a preamble, and only `init` writes it.
        let found: Preamble = unsafe { self.base.cast().read() };
        if found.magic != expected.magic {
            return Err(Error::new(ErrorKind::Magic, "the memory does not hold this structure"));
        }
        if found.version != expected.version {
            return Err(Error::new(ErrorKind::Version, "the memory has another layout version"));
        }
        usize::try_from(found.size_bytes).map_err(|_| ErrorKind::TooSmall.into())
    }
}

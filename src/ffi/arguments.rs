//! Turning C arguments into references, and results into statuses.
//!
//! Each `unsafe fn` here refuses a null or misaligned pointer. Its caller vouches for the rest:
//! the pointer is valid for the stated number of items, for the duration of the C call.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::slice;

use super::status::{RESCIND_OK, rescind_status};
use crate::{Error, ErrorKind, Region};

/// Runs the body of a C function. With `std`, a panic becomes a status.
#[inline(always)]
pub(super) fn run(body: impl FnOnce() -> Result<(), Error>) -> rescind_status {
    #[cfg(feature = "std")]
    let result = std::panic::catch_unwind(core::panic::AssertUnwindSafe(body))
        .unwrap_or(Err(ErrorKind::Internal.into()));
    #[cfg(not(feature = "std"))]
    let result = body();
    result.map_or_else(|error| error.kind() as rescind_status, |()| RESCIND_OK)
}

/// The body of an `*_init` or `*_attach`, whose handle is the address of the caller's memory.
#[inline(always)]
pub(super) unsafe fn take_up<'a, Handle, Structure>(
    memory: *mut c_void,
    size_bytes: usize,
    handle: *mut *mut Handle,
    structure: impl FnOnce(Region<'a>) -> Result<Structure, Error>,
) -> rescind_status {
    // SAFETY: see the module's contract.
    run(|| unsafe {
        let handle = output(handle)?;
        structure(Region::from_raw(memory.cast(), size_bytes)?)?;
        handle.write(memory.cast());
        Ok(())
    })
}

#[inline(always)]
fn checked<T>(pointer: *const T, count: usize) -> Result<NonNull<T>, Error> {
    if count == 0 {
        return Ok(NonNull::dangling());
    }
    let pointer = NonNull::new(pointer.cast_mut()).ok_or(Error::argument("a pointer is null"))?;
    if !pointer.is_aligned() {
        return Err(Error::new(ErrorKind::Misaligned, "a pointer is misaligned"));
    }
    if count > isize::MAX as usize / size_of::<T>().max(1) {
        return Err(Error::new(ErrorKind::Limit, "an array is larger than the address space"));
    }
    Ok(pointer)
}

#[inline(always)]
pub(super) unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T, Error> {
    // SAFETY: see the module's contract.
    Ok(unsafe { checked(pointer, 1)?.as_ref() })
}

#[inline(always)]
pub(super) unsafe fn in_out<'a, T>(pointer: *mut T) -> Result<&'a mut T, Error> {
    // SAFETY: see the module's contract.
    Ok(unsafe { checked(pointer, 1)?.as_mut() })
}

#[inline(always)]
pub(super) unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut MaybeUninit<T>, Error> {
    // SAFETY: see the module's contract.
    unsafe { in_out(pointer.cast()) }
}

/// An output that the caller may decline with a null pointer.
#[inline(always)]
pub(super) unsafe fn optional_output<'a, T>(
    pointer: *mut T,
) -> Result<Option<&'a mut MaybeUninit<T>>, Error> {
    // SAFETY: see the module's contract.
    (!pointer.is_null()).then(|| unsafe { output(pointer) }).transpose()
}

/// Says where a failure was, if it has a place and the caller asked.
pub(super) fn tell_offset(error: &Error, out: Option<&mut MaybeUninit<u64>>) {
    if let (Some(out), Some(offset)) = (out, error.offset()) {
        out.write(offset);
    }
}

/// An empty array may be null.
#[inline(always)]
pub(super) unsafe fn input_array<'a, T>(first: *const T, count: usize) -> Result<&'a [T], Error> {
    // SAFETY: see the module's contract.
    Ok(unsafe { slice::from_raw_parts(checked(first, count)?.as_ptr(), count) })
}

/// An empty array may be null. `T` is plain data, which the callee writes before it reads.
#[inline(always)]
pub(super) unsafe fn output_array<'a, T>(
    first: *mut T,
    count: usize,
) -> Result<&'a mut [T], Error> {
    // SAFETY: see the module's contract.
    Ok(unsafe { slice::from_raw_parts_mut(checked(first, count)?.as_ptr(), count) })
}

//! The store's handles, paths and growable structs, as C passes them.

use core::ffi::{CStr, c_char};
use std::boxed::Box;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::arguments::{in_out, input, output_array};
use crate::Error;

/// An opaque C type, and the Rust value that a pointer to it stands for.
pub(super) trait Handle: Sized {
    type Value;

    fn new(value: Self::Value) -> *mut Self {
        Box::into_raw(Box::new(value)).cast()
    }

    /// # Safety
    /// The handle is null, or came from `new` and has not been taken.
    unsafe fn get<'a>(handle: *const Self) -> Result<&'a Self::Value, Error> {
        // SAFETY: see above.
        unsafe { input(handle.cast()) }
    }

    /// # Safety
    /// As `get`, and no other thread is using it.
    unsafe fn get_mut<'a>(handle: *mut Self) -> Result<&'a mut Self::Value, Error> {
        // SAFETY: see above.
        unsafe { in_out(handle.cast()) }
    }

    /// # Safety
    /// As `get_mut`, and the handle is not used again.
    unsafe fn take(handle: *mut Self) -> Result<Self::Value, Error> {
        // SAFETY: see above.
        unsafe { Self::get_mut(handle).map(|_| *Box::from_raw(handle.cast())) }
    }
}

/// # Safety
/// `text` is null or a C string that outlives `'a`.
pub(super) unsafe fn text<'a>(text: *const c_char) -> Result<&'a [u8], Error> {
    // SAFETY: see above.
    unsafe { input(text).map(|_| CStr::from_ptr(text).to_bytes()) }
}

/// # Safety
/// As `text`.
pub(super) unsafe fn path_of<'a>(path: *const c_char) -> Result<&'a Path, Error> {
    // SAFETY: see above.
    Ok(OsStr::from_bytes(unsafe { text(path)? }).as_ref())
}

/// Fills a struct of 64-bit fields that starts with its size. Fields that this version does not
/// have become 0.
///
/// # Safety
/// `out` is null, or points to as many bytes as its first field says.
pub(super) unsafe fn fill<T>(out: *mut T, fields: &[u64]) -> Result<(), Error> {
    // SAFETY: see above.
    let words =
        unsafe { output_array(out.cast::<u64>(), *input(out.cast::<u64>())? as usize / 8)? };
    let rest = words.get_mut(1..).filter(|rest| !rest.is_empty());
    let rest = rest.ok_or(Error::argument("the struct's size_bytes is not set"))?;
    rest.iter_mut()
        .zip(fields.iter().chain([&0].into_iter().cycle()))
        .for_each(|(word, &field)| *word = field);
    Ok(())
}

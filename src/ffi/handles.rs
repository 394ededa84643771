//! The store's handles, paths, lists and growable structs, as C passes them.

use core::ffi::{CStr, c_char};
use core::mem::MaybeUninit;
use std::boxed::Box;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::arguments::{in_out, input, output_array};
use crate::Error;
use crate::os::disk::Errno;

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

/// Hands C an array and the two strings of each item, in one block from `malloc`.
pub(super) fn give_list<Item, Raw, const TEXTS: usize>(
    (list, count): (&mut MaybeUninit<*mut Raw>, &mut MaybeUninit<usize>),
    items: &[Item],
    texts_of: impl Fn(&Item) -> [&[u8]; TEXTS],
    convert: impl Fn(&Item, [*const c_char; TEXTS]) -> Raw,
) -> crate::store::Result<()> {
    let text_bytes: usize = items.iter().flat_map(&texts_of).map(|text| text.len() + 1).sum();
    // SAFETY: any size may be asked for.
    let block: *mut Raw =
        unsafe { libc::calloc(items.len() * size_of::<Raw>() + text_bytes + 1, 1) }.cast();
    if block.is_null() {
        return Err(crate::store::Error::io(Errno::NOMEM, "making a list"));
    }
    // SAFETY: the block is aligned for any struct, and has room for the array and then for each
    // text and the zero that follows it.
    unsafe {
        let mut next: *mut u8 = block.add(items.len()).cast();
        for (at, item) in items.iter().enumerate() {
            let texts = texts_of(item).map(|text| {
                let start = next;
                start.copy_from_nonoverlapping(text.as_ptr(), text.len());
                next = start.add(text.len() + 1);
                start.cast_const().cast()
            });
            block.add(at).write(convert(item, texts));
        }
    }
    list.write(block);
    count.write(items.len());
    Ok(())
}

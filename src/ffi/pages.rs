//! pages: files of pages that rescind undoes itself
//!
//! A paged file is an ordinary file beneath a store's root. These calls take the place of pread,
//! pwrite and ftruncate on it. They keep the order of log and data, and the worker and
//! `rescind recover` drain it, so you need no pull loop. Offsets and sizes are in bytes.
//!
//! Each page is a key, and so is the size: two transactions may change different pages, and one at a
//! time may grow or shrink the file. A file operation on it needs all of them.
//!
//! Concurrency: calls on a paged file may run together. As with a plain file, keep those who read
//! RESCIND_VIEW_LATEST off a page while it is being written. Closing a paged file, or undoing it, drops
//! none of the process's POSIX locks on it.

use core::ffi::{c_char, c_void};

use super::arguments::{input, input_array, output, output_array};
use super::handles::{Handle, path_of};
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use super::store_transaction::rescind_transaction;
use crate::pages::{Guard, Pages, View};

/// A read shows only what has committed. An xid in its place shows that transaction's changes too.
pub const RESCIND_VIEW_COMMITTED: u64 = 0;
/// A read shows all that has not been aborted. Another process's change may be missing until it
/// commits or prepares.
pub const RESCIND_VIEW_LATEST: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// An open paged file.
pub struct rescind_pages;

impl Handle for rescind_pages {
    type Value = Pages;
}

/// Where a file bears a mark from before its first change until nothing is pending on it, so that
/// other programs can tell. The mark is "rscd" and a 16-byte token. Both stretches of 20 bytes lie
/// within the first 511. Undo is applied only to a file that bears its token, and is otherwise set
/// aside. A guarded file is empty or has at least 512 bytes.
#[repr(C)]
pub struct rescind_guard {
    /// Where the mark goes.
    pub offset: usize,
    /// Where the bytes that it covers wait. The file must always have zeros there.
    pub spare_offset: usize,
}

fn view_of(view: u64) -> View {
    match view {
        RESCIND_VIEW_COMMITTED => View::Committed,
        RESCIND_VIEW_LATEST => View::Latest,
        xid => View::Of(xid),
    }
}

/// Opens a paged file, and makes an empty one if there is none. A page has up to 262,144 bytes.
/// `guard` may be null. All who have a file open at one time give the same `page_bytes` and `guard`.
/// Errors: those of a file operation; RESCIND_ERR_UNRESTORED for a copy that was taken while its guard
/// was up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_pages(
    store: *const rescind_store,
    path: *const c_char,
    page_bytes: usize,
    guard: *const rescind_guard,
    pages: *mut *mut rescind_pages,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let guard = (!guard.is_null()).then(|| input(guard)).transpose()?;
        let guard = guard.map(|guard| Guard::new(guard.offset, guard.spare_offset)).transpose()?;
        let (pages, store) = (output(pages)?, rescind_store::get(store)?);
        pages.write(rescind_pages::new(store.pages(path_of(path)?, page_bytes, guard)?));
        Ok(())
    })
}

/// Frees the handle. Until then it keeps the store's files open. Transactions that wrote through it
/// go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pages_close(pages: *mut rescind_pages) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { Ok(rescind_pages::take(pages).map(drop)?) })
}

/// `read_bytes` is short only at the end of the file. No read waits for the drain.
/// Errors: RESCIND_ERR_CONFLICT if the view leaves out a transaction that has done a file operation
/// on it; RESCIND_ERR_UNRESTORED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pages_read(
    pages: *const rescind_pages,
    view: u64,
    offset: u64,
    into: *mut c_void,
    size_bytes: usize,
    read_bytes: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (into, read_bytes) = (output_array(into.cast(), size_bytes)?, output(read_bytes)?);
        read_bytes.write(rescind_pages::get(pages)?.read(view_of(view), offset, into)?);
        Ok(())
    })
}

/// The size, as `rescind_pages_read` finds it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pages_size(
    pages: *const rescind_pages,
    view: u64,
    size_bytes: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(size_bytes)?.write(rescind_pages::get(pages)?.size_bytes(view_of(view))?);
        Ok(())
    })
}

/// Takes the pages and writes to them. Beyond the end of the file it takes the size too.
/// Errors: those of a file operation. After RESCIND_ERR_IO from the file itself, the transaction can
/// only roll back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pages_write(
    pages: *const rescind_pages,
    transaction: *mut rescind_transaction,
    offset: u64,
    bytes: *const c_void,
    size_bytes: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let bytes = input_array(bytes.cast(), size_bytes)?;
        rescind_pages::get(pages)?.write(rescind_transaction::get_mut(transaction)?, offset, bytes)
    })
}

/// Takes the size and the pages that are cut off, and shrinks the file or extends it with zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pages_resize(
    pages: *const rescind_pages,
    transaction: *mut rescind_transaction,
    size_bytes: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        rescind_pages::get(pages)?.resize(rescind_transaction::get_mut(transaction)?, size_bytes)
    })
}

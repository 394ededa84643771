//! store: the detail of a failure
//!
//! The store and file calls below record each failure for the calling thread.

use core::ffi::c_char;
use core::ptr;
use std::cell::RefCell;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::string::ToString;

use static_assertions::assert_eq_size;

use super::status::{RESCIND_OK, rescind_status};
use crate::ErrorKind;
use crate::store::{Error, Result};

/// A failure. The library owns it, and later versions may add fields at its end.
#[repr(C)]
pub struct rescind_error {
    pub status: rescind_status,
    /// The `errno` of the system call that failed, or 0.
    pub system_error: i32,
    /// One line that names the cause, in UTF-8, with any path quoted and escaped. Never null.
    pub message: *const c_char,
    /// The file concerned: as you named it, or else from the root. Null if there is none.
    pub path: *const c_char,
    /// For damage, the byte offset in that file. Otherwise UINT64_MAX.
    pub offset: u64,
    /// For a conflict or a deadlock, the xid of the transaction that owns the key. Otherwise 0.
    pub owner: u64,
    /// For a batch of file operations, which one failed. Otherwise SIZE_MAX.
    pub operation: usize,
}

assert_eq_size!(rescind_error, [u8; 48]);

struct Recorded {
    error: rescind_error,
    _text: [Option<CString>; 2],
}

std::thread_local! {
    static LAST: RefCell<Option<Recorded>> = const { RefCell::new(None) };
}

/// Runs the body of a C function of the store, and records how it failed.
#[inline(always)]
pub(super) fn run(body: impl FnOnce() -> Result<()>) -> rescind_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => RESCIND_OK,
        Ok(Err(error)) => record(&error),
        Err(_) => record(&ErrorKind::Internal.into()),
    }
}

#[cold]
fn record(error: &Error) -> rescind_status {
    let message = CString::new(error.to_string()).unwrap_or_default();
    let path = error.path().and_then(|path| CString::new(path.as_os_str().as_bytes()).ok());
    let status = error.kind() as rescind_status;
    let error = rescind_error {
        status,
        system_error: error.errno().unwrap_or(0),
        message: message.as_ptr(),
        path: path.as_ref().map_or(ptr::null(), |path| path.as_ptr()),
        offset: error.offset().unwrap_or(u64::MAX),
        owner: error.owner().unwrap_or(0),
        operation: error.operation().unwrap_or(usize::MAX),
    };
    // A thread that is exiting has lost its storage, and gets only the status.
    let _ =
        LAST.try_with(|last| last.replace(Some(Recorded { error, _text: [Some(message), path] })));
    status
}

/// This thread's latest failure in a store or file call, valid until its next. Never null: before
/// any failure, its status is RESCIND_OK.
#[unsafe(no_mangle)]
pub extern "C" fn rescind_last_error() -> *const rescind_error {
    const NONE: &rescind_error = &rescind_error {
        status: RESCIND_OK,
        system_error: 0,
        message: c"success".as_ptr(),
        path: ptr::null(),
        offset: u64::MAX,
        owner: 0,
        operation: usize::MAX,
    };
    let recorded = LAST.try_with(|last| last.borrow().as_ref().map(|last| &raw const last.error));
    recorded.ok().flatten().unwrap_or(NONE)
}

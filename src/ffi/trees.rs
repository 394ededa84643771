//! files: whole trees, streamed files, and what undo keeps
//!
//! To upgrade a tree: stage it, let any program fill it, apply RESCIND_FILE_PUBLISH, check it, and
//! commit or roll back. Rollback never deletes another program's files. In a published tree it sets
//! them aside, in `.rescind`. Elsewhere it gives RESCIND_ERR_UNRESTORED until you ask it to.

use core::ffi::{c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use static_assertions::{assert_eq_size, const_assert_eq};
use zerocopy::IntoBytes;

use super::arguments::{output, output_array};
use super::handles::{Handle, give_list, path_of};
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use super::store_async::{rescind_task, start};
use super::store_transaction::rescind_transaction;
use crate::files::Remedy;
use crate::store::{Result, Store};
use crate::{Error, ErrorKind};

/// Another program's files are in the way: `rescind_store_set_aside`.
pub const RESCIND_REMEDY_SET_ASIDE: u32 = 1;
/// The file to restore is gone: bring it back, or `rescind_store_abandon`.
pub const RESCIND_REMEDY_ABANDON: u32 = 2;
/// A system call failed: remove the cause, and `rescind_store_drain`.
pub const RESCIND_REMEDY_RETRY: u32 = 3;

const_assert_eq!(RESCIND_REMEDY_SET_ASIDE, Remedy::SetAside as u32);
const_assert_eq!(RESCIND_REMEDY_ABANDON, Remedy::Abandon as u32);
const_assert_eq!(RESCIND_REMEDY_RETRY, Remedy::Retry as u32);

/// A path whose undo has failed.
#[repr(C)]
pub struct rescind_stuck {
    /// The aborted transaction.
    pub xid: u64,
    /// From the root.
    pub path: *const c_char,
    /// What went wrong, in UTF-8.
    pub cause: *const c_char,
    /// One of RESCIND_REMEDY_*.
    pub remedy: u32,
}

/// A file or a tree that undo has set aside, or an original whose undo was abandoned.
#[repr(C)]
pub struct rescind_kept {
    /// Where it was, from the root. Empty if the log lost its record, or release 0.1 kept it.
    pub path: *const c_char,
    /// Where it is, from the root.
    pub location: *const c_char,
    /// It is only part of that file: overwritten bytes at their offsets, an attribute, or pages.
    pub is_partial: bool,
}

assert_eq_size!(rescind_stuck, [u8; 32]);
assert_eq_size!(rescind_kept, [u8; 24]);

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

fn copy_out(location: PathBuf, out: &mut [c_char]) -> Result<()> {
    let text = [bytes(&location), b"\0"].concat();
    let too_small = Error::new(ErrorKind::TooSmall, "the staged path does not fit its buffer");
    out.as_mut_bytes().get_mut(..text.len()).ok_or(too_small)?.copy_from_slice(&text);
    Ok(())
}

/// Makes an empty directory for any program of this user to fill, and writes its absolute path to
/// `staged`. RESCIND_FILE_PUBLISH then makes it `path`. No other transaction can use `path` meanwhile.
/// It inherits a group and a default ACL as it would at `path`, and takes the mode, owner and
/// attributes of a directory that is there. If it is never published, it goes when the transaction
/// ends. A tree that holds a mount gives EBUSY.
/// Errors: RESCIND_ERR_TOO_SMALL, which a `capacity` of 64 bytes more than the root's real path rules out,
/// or of 128 in a store that Python has made private.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_stage(
    transaction: *mut rescind_transaction,
    path: *const c_char,
    staged: *mut c_char,
    capacity: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (path, staged) = (path_of(path)?.to_path_buf(), output_array(staged, capacity)?);
        copy_out(rescind_transaction::get_mut(transaction)?.stage(path)?, staged)
    })
}

/// `rescind_transaction_stage` for one file: a RESCIND_FILE_REPLACE whose contents you write by any
/// means, and which never pass through the log.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_stage_file(
    transaction: *mut rescind_transaction,
    path: *const c_char,
    staged: *mut c_char,
    capacity: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (path, staged) = (path_of(path)?.to_path_buf(), output_array(staged, capacity)?);
        copy_out(rescind_transaction::get_mut(transaction)?.stage_file(path)?, staged)
    })
}

/// Declares the files that the transaction creates or replaces from now on wholly its own: a
/// rollback deletes them whoever has written to them, where it would otherwise keep them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_own_new_files(
    transaction: *mut rescind_transaction,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointer.
    run(|| unsafe { rescind_transaction::get_mut(transaction)?.own_new_files() })
}

/// `rescind_store_drain`, but moves other programs' files out of undo's way, and keeps them.
/// Errors: RESCIND_ERR_UNRESTORED if an inverse still fails, as when the file to restore is gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_set_aside(store: *const rescind_store) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.set_aside() })
}

/// See `rescind_store_set_aside`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_set_aside_async(
    store: *const rescind_store,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { start(task, || Ok(rescind_store::get(store)?.run_async(Store::set_aside))) })
}

/// Lists the paths whose undo failed when it was last tried, in any process. Free `*list` with
/// `rescind_list_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_stuck(
    store: *const rescind_store,
    list: *mut *mut rescind_stuck,
    count: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        give_list(
            (output(list)?, output(count)?),
            &rescind_store::get(store)?.stuck()?,
            |stuck| [bytes(&stuck.path), stuck.cause.as_bytes()],
            |stuck, [path, cause]| rescind_stuck {
                xid: stuck.xid,
                path,
                cause,
                remedy: stuck.remedy as u32,
            },
        )
    })
}

/// Lists what undo has set aside or abandoned. Each stays until it is put back, or deleted by any
/// means. Free `*list` with `rescind_list_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_kept(
    store: *const rescind_store,
    list: *mut *mut rescind_kept,
    count: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        give_list(
            (output(list)?, output(count)?),
            &rescind_store::get(store)?.kept()?,
            |kept| [kept.path.as_deref().map_or(b"", bytes), bytes(&kept.location)],
            |kept, [path, location]| rescind_kept { path, location, is_partial: kept.is_partial },
        )
    })
}

/// Lists the paths, from the root, at which an unfinished transaction has put a file or a directory,
/// newest first. It may since have removed some. Free `*list` with `rescind_list_free`.
/// Errors: RESCIND_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_placed(
    store: *const rescind_store,
    xid: u64,
    list: *mut *mut *const c_char,
    count: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let mut paths = std::vec::Vec::new();
        rescind_store::get(store)?.dump(xid, |record| {
            let places = matches!(record.what, "create" | "replace" | "rename");
            paths.extend(record.path.clone().filter(|_| places));
            true
        })?;
        give_list((output(list)?, output(count)?), &paths, |path| [&path[..]], |_, [path]| path)
    })
}

/// Frees a list, with its strings. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_list_free(list: *mut c_void) {
    // SAFETY: the caller vouches that it came from `give_list`.
    unsafe { libc::free(list) }
}

/// Moves what is kept back to where it was, durably. `which` is the location of one, or else a path:
/// all that was at or beneath it. Missing directories are made. Whatever has the path now changes
/// places with it, and so is kept in turn.
/// Errors: RESCIND_ERR_NOT_FOUND; RESCIND_ERR_ARGUMENT if only part of a file is kept, its path is
/// unknown, or two had one path; RESCIND_ERR_CONFLICT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_put_back(
    store: *const rescind_store,
    which: *const c_char,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.put_back(path_of(which)?).map(drop) })
}

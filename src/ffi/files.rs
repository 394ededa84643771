//! files: file operations that roll back
//!
//! They change real files beneath the store's root, in place, so other programs see them before
//! commit: this is atomicity, not isolation. Rescind undoes them itself. After a rollback or an open
//! that did not wait, a path is right once `rescind_store_settle`, or any operation on it, returns;
//! the worker drains the rest.
//!
//! A path is relative to the root, or absolute and beneath it. Each operation behaves like the system
//! call of its name, and where that would fail gives RESCIND_ERR_IO with the same errno. Other errors:
//! RESCIND_ERR_OUTSIDE_ROOT; RESCIND_ERR_CONFLICT; RESCIND_ERR_IRREVERSIBLE if this user could not
//! undo it; RESCIND_ERR_UNRESTORED if earlier undo on the path has failed. A failed operation changes
//! nothing, and the transaction goes on.

use core::ffi::{c_char, c_void};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::vec::Vec;

use smallvec::SmallVec;
use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::input_array;
use super::handles::{Handle, path_of, text};
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use super::store_async::{rescind_task, start};
use super::store_transaction::rescind_transaction;
use crate::Error;
use crate::files::Operation;
use crate::os::memory;
use crate::store::Result;

/// The longest path, without its NUL: as given, and also from the root with its links resolved.
pub const RESCIND_MAX_PATH_BYTES: usize = 4095;

const_assert_eq!(RESCIND_MAX_PATH_BYTES, crate::files::MAX_PATH_BYTES);

/// As the mode of a new file: what `open` would give it, by the umask or the directory's default ACL.
pub const RESCIND_DEFAULT_MODE: u32 = 0xFFFFFFFF;

const_assert_eq!(RESCIND_DEFAULT_MODE, crate::files::DEFAULT_MODE);

/// Makes `path`, which must not exist, holding `data`, with exactly `mode`, or RESCIND_DEFAULT_MODE.
pub const RESCIND_FILE_CREATE: u32 = 1;
/// Gives `path` the contents `data` in one step, as a new inode with the old one's mode, owner and
/// attributes. A missing file is made, with mode 0666 less the umask.
pub const RESCIND_FILE_REPLACE: u32 = 2;
/// Writes all of `data` at `offset` into `path`.
pub const RESCIND_FILE_WRITE: u32 = 3;
/// Makes `offset` the size of `path`.
pub const RESCIND_FILE_TRUNCATE: u32 = 4;
/// Sets the `mode` of `path`.
pub const RESCIND_FILE_CHMOD: u32 = 5;
/// Sets the `uid` and `gid` of `path`. UINT32_MAX leaves one as it is.
pub const RESCIND_FILE_CHOWN: u32 = 6;
/// Moves `other` to `path`, and replaces what was there.
pub const RESCIND_FILE_RENAME: u32 = 7;
/// Removes `path`, which is no directory.
pub const RESCIND_FILE_UNLINK: u32 = 8;
/// Makes the directory `path`, with `mode` less the umask.
pub const RESCIND_FILE_MKDIR: u32 = 9;
/// Removes the empty directory `path`.
pub const RESCIND_FILE_RMDIR: u32 = 10;
/// Makes `path` a symbolic link whose text is `other`.
pub const RESCIND_FILE_SYMLINK: u32 = 11;
/// Makes `path` another name of `other`.
pub const RESCIND_FILE_LINK: u32 = 12;
/// Sets the attribute `other` of `path` to `data`.
pub const RESCIND_FILE_SETXATTR: u32 = 13;
/// Removes the attribute `other` of `path`.
pub const RESCIND_FILE_REMOVEXATTR: u32 = 14;
/// Keeps every other transaction from changing the file `path`, or from making it if it is missing,
/// until this one ends. It is then safe to read the file, and to change it by what was read.
pub const RESCIND_FILE_LOCK: u32 = 15;
/// Removes the directory `path` and all beneath it, in one move. The commit frees its space. A tree
/// that holds a mount gives EBUSY, and a symbolic link ENOTDIR.
pub const RESCIND_FILE_RMTREE: u32 = 16;
/// Makes what was staged at `path` durable, and gives it its own path in one step, in the place of
/// whatever is there. After a failure, stage again.
pub const RESCIND_FILE_PUBLISH: u32 = 17;

/// One operation. Its kind says which fields count; leave the others zero.
#[repr(C)]
pub struct rescind_file_operation {
    /// One of RESCIND_FILE_*.
    pub kind: u32,
    pub mode: u32,
    pub path: *const c_char,
    pub other: *const c_char,
    pub data: *const c_void,
    pub data_bytes: usize,
    pub offset: u64,
    pub uid: u32,
    pub gid: u32,
}

assert_eq_size!(rescind_file_operation, [u8; 56]);

/// An operation whose pointers have been followed. `B` borrows the bytes, or for a task owns them.
struct Gathered<B> {
    kind: u32,
    numbers: (u32, u64, u32, u32),
    /// The path, the other name and the data.
    bytes: [B; 3],
}

/// A batch of one stays on the stack.
fn with_room_for<T>(count: usize) -> Result<SmallVec<[T; 1]>> {
    let mut items = Vec::new();
    memory::grow(&mut items, if count > 1 { count } else { 0 }).map(|()| items.into())
}

fn copied(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    memory::grow(&mut copy, bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

unsafe fn gather<'a, B>(
    operations: *const rescind_file_operation,
    count: usize,
    keep: impl Fn(&'a [u8]) -> Result<B>,
) -> Result<SmallVec<[Gathered<B>; 1]>> {
    let one = |raw: &rescind_file_operation| -> Result<_> {
        // SAFETY: the caller vouches for what the operations point to.
        unsafe {
            let other = match raw.kind {
                RESCIND_FILE_RENAME | RESCIND_FILE_SYMLINK..=RESCIND_FILE_REMOVEXATTR => {
                    text(raw.other)?
                }
                RESCIND_FILE_CREATE..=RESCIND_FILE_RMDIR
                | RESCIND_FILE_LOCK..=RESCIND_FILE_PUBLISH => b"",
                _ => return Err(Error::argument("unknown kind of file operation").into()),
            };
            let bytes = [
                keep(text(raw.path)?)?,
                keep(other)?,
                keep(input_array(raw.data.cast(), raw.data_bytes)?)?,
            ];
            Ok(Gathered {
                kind: raw.kind,
                numbers: (raw.mode, raw.offset, raw.uid, raw.gid),
                bytes,
            })
        }
    };
    // SAFETY: as above.
    let (operations, mut gathered) =
        (unsafe { input_array(operations, count)? }, with_room_for(count)?);
    for (at, raw) in operations.iter().enumerate() {
        // An error needs some memory too, however small the copies are.
        if at % 256 == 255 {
            memory::ask(0)?;
        }
        gathered.push(one(raw)?);
    }
    Ok(gathered)
}

fn operations_of<B: AsRef<[u8]>>(gathered: &[Gathered<B>]) -> Result<SmallVec<[Operation<'_>; 1]>> {
    let mut operations = with_room_for(gathered.len())?;
    operations.extend(gathered.iter().map(Gathered::operation));
    Ok(operations)
}

impl<B: AsRef<[u8]>> Gathered<B> {
    fn operation(&self) -> Operation<'_> {
        let ((mode, offset, uid, gid), [path, name, data]) =
            (self.numbers, self.bytes.each_ref().map(B::as_ref));
        let (path, other) = (OsStr::from_bytes(path).as_ref(), OsStr::from_bytes(name).as_ref());
        let given = |id| (id != u32::MAX).then_some(id);
        match self.kind {
            RESCIND_FILE_CREATE => Operation::Create { path, data, mode },
            RESCIND_FILE_REPLACE => Operation::Replace { path, data },
            RESCIND_FILE_WRITE => Operation::Write { path, offset, data },
            RESCIND_FILE_TRUNCATE => Operation::Truncate { path, size_bytes: offset },
            RESCIND_FILE_CHMOD => Operation::Chmod { path, mode },
            RESCIND_FILE_CHOWN => Operation::Chown { path, uid: given(uid), gid: given(gid) },
            RESCIND_FILE_RENAME => Operation::Rename { old: other, new: path },
            RESCIND_FILE_UNLINK => Operation::Unlink { path },
            RESCIND_FILE_MKDIR => Operation::Mkdir { path, mode },
            RESCIND_FILE_RMDIR => Operation::Rmdir { path },
            RESCIND_FILE_SYMLINK => Operation::Symlink { target: other, path },
            RESCIND_FILE_LINK => Operation::Link { existing: other, path },
            RESCIND_FILE_SETXATTR => Operation::Setxattr { path, name, value: data },
            RESCIND_FILE_RMTREE => Operation::Rmtree { path },
            RESCIND_FILE_PUBLISH => Operation::Publish { staged: path },
            RESCIND_FILE_LOCK => Operation::Lock { path },
            _ => Operation::Removexattr { path, name },
        }
    }
}

/// Does the operations in order, sharing their syncs. If one fails, none has happened, and
/// `rescind_last_error()->operation` says which it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_apply(
    transaction: *mut rescind_transaction,
    operations: *const rescind_file_operation,
    count: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        rescind_transaction::get_mut(transaction)?
            .apply(&operations_of(&gather(operations, count, Ok)?)?)
    })
}

/// See `rescind_transaction_apply`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_apply_async(
    transaction: *mut rescind_transaction,
    operations: *const rescind_file_operation,
    count: usize,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (transaction, gathered) =
            (rescind_transaction::get_mut(transaction)?, gather(operations, count, copied)?);
        start(task, || {
            Ok(transaction
                .run_async(move |transaction| transaction.apply(&operations_of(&gathered)?)))
        })
    })
}

/// Undoes whatever aborted transactions did to a path, so that any program may now read it. For a
/// directory that includes all beneath it. The path need not exist.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_settle(
    store: *const rescind_store,
    path: *const c_char,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.settle(path_of(path)?) })
}

/// See `rescind_store_settle`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_settle_async(
    store: *const rescind_store,
    path: *const c_char,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { start(task, || Ok(rescind_store::get(store)?.settle_async(path_of(path)?))) })
}

/// Gives up on the undo that keeps failing at or beneath a path, as RESCIND_ERR_UNRESTORED named it,
/// and leaves what is there now. The files and bytes that the undo would have put back are kept: see
/// `rescind_store_kept`.
/// Errors: RESCIND_ERR_NOT_FOUND if no inverse fails there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_abandon(
    store: *const rescind_store,
    path: *const c_char,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.abandon(path_of(path)?).map(drop) })
}

//! store: durable undo and two-phase commit
//!
//! A store lives in ROOT/.rescind. Any number of threads, and processes of one user, may use it.
//!
//! For your own pages and records: `append` before each change, and `flush` the position that it
//! returns before the change can reach the disk. Make your pages durable, then `commit`. `rollback`
//! and recovery return at once; before you next read or change a key, `pull` its pending records,
//! apply them and `confirm`. When idle, pull for any key.
//!
//! Its processes may be in different containers and use different C libraries, but must run the same
//! release. One that is stopped holds up those that need its keys, and rarely the others, until their
//! timeout or interrupt.
//!
//! Concurrency: calls on a store may run together. A transaction, a batch or a task is used by one
//! thread at a time. If killed, anywhere: the process's open transactions become aborted, its
//! unconfirmed batches are offered again, and a commit whose record was written has happened.
//! After fork: the child's calls on its parent's handles give RESCIND_ERR_FORKED and change nothing,
//! so the child opens its own store. Any call may give RESCIND_ERR_DAMAGED, and RESCIND_ERR_IO for a
//! full disk. After a sync fails, the call that needed it gives RESCIND_ERR_OUTCOME_UNKNOWN, and all
//! later writes RESCIND_ERR_REOPEN_NEEDED. An open store keeps up to 9 descriptors, and an open
//! transaction with file operations up to 14.

use core::ffi::c_char;

use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::{input, input_array, output};
use super::handles::{Handle, path_of};
use super::last_error::run;
use super::status::rescind_status;
use crate::Error;
use crate::store::{self, Access, Durability, Options, Store};

/// The most transactions that may be open, prepared or undrained at once.
pub const RESCIND_STORE_MAX_TRANSACTIONS: usize = 4096;
/// The most times that a store may be open at once, in all processes together.
pub const RESCIND_STORE_MAX_PROCESSES: usize = 1024;

const_assert_eq!(RESCIND_STORE_MAX_TRANSACTIONS, store::MAX_TRANSACTIONS);
const_assert_eq!(RESCIND_STORE_MAX_PROCESSES, store::MAX_PROCESSES);

/// A commit survives a power cut. The default.
pub const RESCIND_DURABILITY_POWER: u32 = 0;
/// A commit survives the death of the process. The store never syncs.
pub const RESCIND_DURABILITY_PROCESS: u32 = 1;

/// Start no thread: tasks and the drain move only in `rescind_store_step`.
pub const RESCIND_OPEN_NO_WORKER: u32 = 1;
/// Make no store, and keep the durability that the existing one was last used with.
pub const RESCIND_OPEN_EXISTING: u32 = 2;
/// As RESCIND_OPEN_EXISTING, and change nothing: only the calls that look will work.
pub const RESCIND_OPEN_INSPECT: u32 = 4;
/// Open a store that would give RESCIND_ERR_UNVOUCHED, and undo what its log still shows.
pub const RESCIND_OPEN_ACCEPT_UNVOUCHED: u32 = 8;

/// An open store.
pub struct rescind_store;

impl Handle for rescind_store {
    type Value = Store;
}

/// All zeros but for the size gives the defaults.
#[repr(C)]
pub struct rescind_store_options {
    pub size_bytes: usize,
    /// All processes that have the store open at one time must ask for the same.
    pub durability: u32,
    /// A set of RESCIND_OPEN_* flags.
    pub flags: u32,
}

assert_eq_size!(rescind_store_options, [u8; 16]);

unsafe fn options_of(options: *const rescind_store_options) -> Result<Options, Error> {
    if options.is_null() {
        return Ok(Options::default());
    }
    // SAFETY: the caller vouches for as many bytes as the first field says.
    let bytes: &[u8] = unsafe { input_array(options.cast(), *input(options.cast::<usize>())?)? };
    match bytes.get(size_of::<rescind_store_options>()..) {
        None => return Err(Error::argument("the options' size_bytes is not set")),
        Some(newer) if newer.iter().any(|&byte| byte != 0) => {
            return Err(Error::argument("an option is newer than this library"));
        }
        Some(_) => {}
    }
    // SAFETY: that many bytes hold the whole struct.
    let &rescind_store_options { durability, flags, .. } = unsafe { input(options)? };
    let durability = match durability {
        _ if flags >= 2 * RESCIND_OPEN_ACCEPT_UNVOUCHED => {
            return Err(Error::argument("unknown flags"));
        }
        RESCIND_DURABILITY_POWER => Durability::Power,
        RESCIND_DURABILITY_PROCESS => Durability::Process,
        _ => return Err(Error::argument("unknown durability")),
    };
    let access = match (flags & RESCIND_OPEN_INSPECT, flags & RESCIND_OPEN_EXISTING) {
        (0, 0) => Access::Create,
        (0, _) => Access::Existing,
        _ => Access::Inspect,
    };
    let options = Options::default().durability(durability).access(access);
    Ok(options
        .worker(flags & RESCIND_OPEN_NO_WORKER == 0)
        .accept_unvouched(flags & RESCIND_OPEN_ACCEPT_UNVOUCHED != 0))
}

/// Opens the store beneath `root`, a directory that exists, and recovers it in constant time.
/// `options` may be null.
/// Errors: RESCIND_ERR_IO; RESCIND_ERR_VERSION for a newer format; RESCIND_ERR_UNSUPPORTED;
/// RESCIND_ERR_UNVOUCHED; RESCIND_ERR_NOT_FOUND if there is no store and none may be made;
/// RESCIND_ERR_STATE if it is open elsewhere at the other durability; RESCIND_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_open(
    root: *const c_char,
    options: *const rescind_store_options,
    store: *mut *mut rescind_store,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(store)?
            .write(rescind_store::new(crate::open(path_of(root)?, options_of(options)?)?));
        Ok(())
    })
}

/// Removes from the store's files the bytes of every transaction that has committed or been wholly
/// undone, and gives back the log that they took. Others may go on working meanwhile. It takes a
/// checkpoint, unless no transaction has ended since the last call. The last close does the same.
/// Errors: RESCIND_ERR_NOT_READY if a stopped process holds it up for five seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_erase(store: *const rescind_store) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.erase() })
}

/// Finishes the queued tasks, stops the worker and frees the handle, whatever it returns. It does not
/// wait for a drain. No other call on the store may be running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_close(store: *mut rescind_store) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::take(store)?.close() })
}

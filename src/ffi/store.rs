//! store: durable undo and two-phase commit
//!
//! A store lives in ROOT/.rescind. Any number of threads, and processes of one user, may use it.
//!
//! For your own pages and records: `append` before each change, and `flush` the position that it
//! returns before the change can reach the disk. Make your pages durable, then `commit`. `rollback`
//! and recovery return at once; before you next read or change a key, `pull` its pending records,
//! apply them and `confirm`. When idle, pull for any key.
//!
//! Concurrency: calls on a store may run together. A transaction, a batch or a task is used by one
//! thread at a time. If killed, anywhere: the process's open transactions become aborted, its
//! unconfirmed batches are offered again, and a commit whose record was written has happened.
//! After fork: the child's calls on its parent's handles give RESCIND_ERR_FORKED and change nothing,
//! so the child opens its own store. Any call may give RESCIND_ERR_DAMAGED, and RESCIND_ERR_IO for a
//! full disk. After a sync fails, the call that needed it gives RESCIND_ERR_OUTCOME_UNKNOWN, and all
//! later writes RESCIND_ERR_REOPEN_NEEDED. An open store keeps up to 8 descriptors, and an open
//! transaction with file operations up to 14.

use core::ffi::{c_char, c_void};
use core::ptr;

use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::{in_out, input, input_array, optional_output, output, output_array};
use super::handles::{Handle, fill, path_of};
use super::last_error::run;
use super::status::rescind_status;
use super::undo::{new_record, rescind_undo_new_record, rescind_undo_record};
use crate::Error;
use crate::store::{
    self, Access, Batch, Durability, Options, Phase, Savepoint, Scope, Store, Transaction,
};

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

/// Pull what must be applied before the key `which` is read or changed: to settle.
pub const RESCIND_SCOPE_KEY: u32 = 1;
/// Pull from the aborted transaction whose xid is `which`.
pub const RESCIND_SCOPE_TRANSACTION: u32 = 2;
/// Pull from any aborted transaction: to drain.
pub const RESCIND_SCOPE_ANY: u32 = 3;

/// A live process is working in the transaction.
pub const RESCIND_PHASE_OPEN: u32 = 1;
/// The transaction waits for a decision.
pub const RESCIND_PHASE_PREPARED: u32 = 2;
/// The transaction waits to be undone.
pub const RESCIND_PHASE_ABORTED: u32 = 3;

/// An open store.
pub struct rescind_store;
/// An open transaction. It stays valid if its store is closed first.
pub struct rescind_transaction;
/// Keeps a batch's records valid, and everyone else from that transaction's, until it is confirmed.
pub struct rescind_lease;

impl Handle for rescind_store {
    type Value = Store;
}

impl Handle for rescind_transaction {
    type Value = Transaction;
}

impl Handle for rescind_lease {
    type Value = Batch;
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

/// Records of one transaction for you to apply, in order, and then to confirm.
#[repr(C)]
pub struct rescind_batch {
    pub records: *const rescind_undo_record,
    /// 0 if nothing is pending; there is then nothing to confirm.
    pub count: usize,
    pub lease: *mut rescind_lease,
}

/// What an open found. All zeros if the store was new, or already open in another process.
#[repr(C)]
pub struct rescind_recovery {
    pub size_bytes: usize,
    /// Records replayed from the log's tail.
    pub replayed_records: u64,
    pub aborted_transactions: u64,
    pub pending_records: u64,
    pub prepared_transactions: u64,
    /// 1 if the machine had restarted or the files had moved, so only what was synced was trusted.
    pub after_restart: u64,
    /// 1 if the key index was built again from the log.
    pub rebuilt_index: u64,
}

/// Counts for all of a store's processes, since the first of them opened it.
#[repr(C)]
pub struct rescind_counters {
    pub size_bytes: usize,
    /// Records of aborted transactions that are not yet undone.
    pub pending_records: u64,
    pub applied_records: u64,
    /// Records never written, because an older one made them pointless.
    pub skipped_records: u64,
    pub read_records: u64,
    pub appended_bytes: u64,
    /// The log's present size on disk, free segments included.
    pub log_bytes: u64,
    pub syncs: u64,
}

/// A transaction that has not committed, or is not yet undone.
#[repr(C)]
pub struct rescind_unfinished {
    pub xid: u64,
    /// The records that undoing it would apply.
    pub records: u64,
    /// One of RESCIND_PHASE_*.
    pub phase: u32,
    /// The drain has been through it, and an inverse failed. `rescind_store_drain` says why.
    pub is_stuck: bool,
    pub gid_bytes: u8,
    /// While it is prepared. Not terminated.
    pub gid: [u8; 200],
}

assert_eq_size!(rescind_store_options, [u8; 16]);
assert_eq_size!(rescind_batch, [u8; 24]);
assert_eq_size!(rescind_recovery, [u64; 7]);
assert_eq_size!(rescind_counters, [u64; 8]);
assert_eq_size!(rescind_unfinished, [u8; 224]);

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

fn batch_of(batch: Option<Batch>) -> rescind_batch {
    let Some(batch) = batch else {
        return rescind_batch { records: ptr::null(), count: 0, lease: ptr::null_mut() };
    };
    // The records are on the heap, so they stay put when the batch is boxed.
    let (records, count) = (batch.records().as_ptr().cast(), batch.records().len());
    rescind_batch { records, count, lease: rescind_lease::new(batch) }
}

/// Empties the caller's struct, so that confirming twice is refused.
pub(super) unsafe fn take_batch(batch: *mut rescind_batch) -> Result<Batch, Error> {
    // SAFETY: the caller vouches that a pull filled the struct.
    unsafe { rescind_lease::take(core::mem::replace(in_out(batch)?, batch_of(None)).lease) }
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

/// Finishes the queued tasks, stops the worker and frees the handle, whatever it returns. It does not
/// wait for a drain. No other call on the store may be running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_close(store: *mut rescind_store) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::take(store)?.close() })
}

/// What this open found.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_recovery(
    store: *const rescind_store,
    recovery: *mut rescind_recovery,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let found = rescind_store::get(store)?.recovery();
        Ok(fill(
            recovery,
            &[
                found.replayed_records,
                found.aborted_transactions,
                found.pending_records,
                found.prepared_transactions,
                found.after_restart.into(),
                found.rebuilt_index.into(),
            ],
        )?)
    })
}

/// The store's counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_counters(
    store: *const rescind_store,
    counters: *mut rescind_counters,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let found = rescind_store::get(store)?.counters()?;
        Ok(fill(
            counters,
            &[
                found.pending_records,
                found.applied_records,
                found.skipped_records,
                found.read_records,
                found.appended_bytes,
                found.log_bytes,
                found.syncs,
            ],
        )?)
    })
}

/// Lists the unfinished transactions of all processes, oldest first. `*count` is how many there are,
/// even if that is more than `capacity`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_unfinished(
    store: *const rescind_store,
    transactions: *mut rescind_unfinished,
    capacity: usize,
    count: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (out, count) = (output_array(transactions, capacity)?, output(count)?);
        let unfinished = rescind_store::get(store)?.unfinished()?;
        count.write(unfinished.len());
        for (out, found) in out.iter_mut().zip(unfinished) {
            let phase = match found.phase {
                Phase::Open => RESCIND_PHASE_OPEN,
                Phase::Prepared => RESCIND_PHASE_PREPARED,
                Phase::Aborted => RESCIND_PHASE_ABORTED,
            };
            let (name, mut gid) = (found.gid.unwrap_or_default(), [0; 200]);
            gid[..name.len()].copy_from_slice(&name);
            *out = rescind_unfinished {
                xid: found.xid,
                records: found.records,
                phase,
                is_stuck: found.is_stuck,
                gid_bytes: name.len() as u8,
                gid,
            };
        }
        Ok(())
    })
}

/// Checks the checkpoint, the key index and every record that the store holds.
/// Errors: RESCIND_ERR_DAMAGED, with the file and offset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_verify(store: *const rescind_store) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.verify().map(drop) })
}

/// Begins a transaction, and reserves the room that its abort will need. `xid` may be null.
/// Errors: RESCIND_ERR_FULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_begin(
    store: *const rescind_store,
    transaction: *mut *mut rescind_transaction,
    xid: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (transaction, xid) = (output(transaction)?, optional_output(xid)?);
        let begun = rescind_store::get(store)?.begin()?;
        if let Some(xid) = xid {
            xid.write(begun.xid());
        }
        transaction.write(rescind_transaction::new(begun));
        Ok(())
    })
}

/// Takes the record's keys, and logs how to undo a change to them. Flush `*position` before the change
/// can reach the disk; any number of appends can share one flush.
/// Errors: RESCIND_ERR_CONFLICT if an open or prepared transaction owns a key;
/// RESCIND_ERR_UNDO_PENDING if a key must first be settled; RESCIND_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_append(
    transaction: *mut rescind_transaction,
    record: *const rescind_undo_new_record,
    position: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(position)?
            .write(rescind_transaction::get_mut(transaction)?.append(new_record(record)?)?);
        Ok(())
    })
}

/// Makes the log durable up to `position`. Callers that wait together share one sync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_flush(
    store: *const rescind_store,
    position: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.flush(position) })
}

/// How many records a rollback would apply: a measure for choosing whether to wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_records(
    transaction: *mut rescind_transaction,
    records: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(records)?.write(rescind_transaction::get_mut(transaction)?.records()?);
        Ok(())
    })
}

/// Marks a point that this transaction can be rolled back to, any number of times.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_savepoint(
    transaction: *mut rescind_transaction,
    savepoint: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(savepoint)?.write(rescind_transaction::get_mut(transaction)?.savepoint()?.position);
        Ok(())
    })
}

/// Undoes everything since the savepoint. Until that is finished, the transaction takes no new work
/// and cannot commit.
/// Errors: RESCIND_ERR_UNDO_PENDING if your own records are among it: get them with
/// `rescind_transaction_pull`. RESCIND_ERR_UNRESTORED if an inverse failed: call again, or roll back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_rollback_to(
    transaction: *mut rescind_transaction,
    savepoint: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let transaction = rescind_transaction::get_mut(transaction)?;
        transaction.rollback_to(Savepoint { xid: transaction.xid(), position: savepoint })
    })
}

/// Your next records for an unfinished `rescind_transaction_rollback_to`.
/// Errors: RESCIND_ERR_NOT_READY while an earlier batch is unconfirmed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_pull(
    transaction: *mut rescind_transaction,
    budget_records: usize,
    batch: *mut rescind_batch,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(batch)?
            .write(batch_of(rescind_transaction::get_mut(transaction)?.pull(budget_records)?));
        Ok(())
    })
}

/// Commits, and frees the handle whatever it returns. After any error but
/// RESCIND_ERR_OUTCOME_UNKNOWN, the transaction is rolled back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_commit(
    transaction: *mut rescind_transaction,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_transaction::take(transaction)?.commit() })
}

/// Aborts, which takes constant time and cannot fail, and frees the handle. With `wait`, returns when
/// the files are right for every program.
/// Errors, only from waiting: RESCIND_ERR_UNRESTORED if an inverse failed; RESCIND_ERR_UNDO_PENDING
/// if you have records to pull.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_rollback(
    transaction: *mut rescind_transaction,
    wait: bool,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_transaction::take(transaction)?.rollback(wait) })
}

/// Leaves the decision to whoever names the GID, in any process. Frees the handle only on success;
/// after an error, go on or roll back.
/// Errors: RESCIND_ERR_DUPLICATE_GID, RESCIND_ERR_GID_TOO_LONG.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_prepare(
    transaction: *mut rescind_transaction,
    gid: *const c_void,
    gid_bytes: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        rescind_transaction::get_mut(transaction)?.prepare(input_array(gid.cast(), gid_bytes)?)?;
        Ok(rescind_transaction::take(transaction).map(drop)?)
    })
}

/// Commits a prepared transaction.
/// Errors: RESCIND_ERR_NOT_FOUND if none has that GID, as when another caller has just finished it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_commit_prepared(
    store: *const rescind_store,
    gid: *const c_void,
    gid_bytes: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        rescind_store::get(store)?.commit_prepared(input_array(gid.cast(), gid_bytes)?)
    })
}

/// Aborts a prepared transaction.
/// Errors: RESCIND_ERR_NOT_FOUND, and those of waiting in `rescind_transaction_rollback`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_rollback_prepared(
    store: *const rescind_store,
    gid: *const c_void,
    gid_bytes: usize,
    wait: bool,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        rescind_store::get(store)?.rollback_prepared(input_array(gid.cast(), gid_bytes)?, wait)
    })
}

/// Your next pending records in one of the RESCIND_SCOPE_*. Apply them, confirm, and pull again until
/// the count is 0. After a crash a record may be offered again, newest first as before.
/// Errors: RESCIND_ERR_NOT_READY while the records are in a batch that someone has not confirmed;
/// RESCIND_ERR_STATE for a transaction that has not aborted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_pull(
    store: *const rescind_store,
    scope: u32,
    which: u64,
    budget_records: usize,
    batch: *mut rescind_batch,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let scope = match scope {
            RESCIND_SCOPE_KEY => Scope::Key(which),
            RESCIND_SCOPE_TRANSACTION => Scope::Transaction(which),
            RESCIND_SCOPE_ANY => Scope::Any,
            _ => Err(Error::argument("unknown scope"))?,
        };
        output(batch)?.write(batch_of(rescind_store::get(store)?.pull(scope, budget_records)?));
        Ok(())
    })
}

/// Says that the batch's first `applied` records are undone, as durably as the store is. The rest stay
/// pending. Empties the batch, whatever it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_batch_confirm(
    batch: *mut rescind_batch,
    applied: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { take_batch(batch)?.confirm(applied) })
}

/// Undoes every pending file operation, and tries again those that failed before.
/// Errors: RESCIND_ERR_UNRESTORED if an inverse failed; the others have still run.
/// RESCIND_ERR_UNDO_PENDING if the files are done and you have records to pull.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_drain(store: *const rescind_store) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_store::get(store)?.drain() })
}

/// Runs the queued tasks, then undoes up to `budget_records` of file operations. `*more` says whether
/// to call again. An inverse that fails is left for `rescind_store_drain` to report.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_step(
    store: *const rescind_store,
    budget_records: usize,
    more: *mut bool,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(more)?.write(rescind_store::get(store)?.step(budget_records)?);
        Ok(())
    })
}

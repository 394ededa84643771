//! store: settling and draining
//!
//! You undo your own records, a batch at a time. Rescind undoes file operations.

use core::ptr;

use static_assertions::assert_eq_size;

use super::arguments::{in_out, output};
use super::handles::Handle;
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use super::store_transaction::rescind_transaction;
use super::undo::rescind_undo_record;
use crate::Error;
use crate::store::{Batch, Scope};

/// Pull what must be applied before the key `which` is read or changed: to settle.
pub const RESCIND_SCOPE_KEY: u32 = 1;
/// Pull from the aborted transaction whose xid is `which`.
pub const RESCIND_SCOPE_TRANSACTION: u32 = 2;
/// Pull from any aborted transaction: to drain.
pub const RESCIND_SCOPE_ANY: u32 = 3;

/// Keeps a batch's records valid, and everyone else from that transaction's, until it is confirmed.
pub struct rescind_lease;

impl Handle for rescind_lease {
    type Value = Batch;
}

/// Records of one transaction for you to apply, in order, and then to confirm.
#[repr(C)]
pub struct rescind_batch {
    pub records: *const rescind_undo_record,
    /// 0 if nothing is pending; there is then nothing to confirm.
    pub count: usize,
    pub lease: *mut rescind_lease,
}

assert_eq_size!(rescind_batch, [u8; 24]);

pub(super) fn batch_of(batch: Option<Batch>) -> rescind_batch {
    let Some(batch) = batch else {
        return rescind_batch { records: ptr::null(), count: 0, lease: ptr::null_mut() };
    };
    // The records are on the heap, so they stay put when the batch is boxed.
    let (records, count) = (batch.records().as_ptr().cast(), batch.records().len());
    rescind_batch { records, count, lease: rescind_lease::new(batch) }
}

pub(super) fn scope_of(scope: u32, which: u64) -> Result<Scope, Error> {
    match scope {
        RESCIND_SCOPE_KEY => Ok(Scope::Key(which)),
        RESCIND_SCOPE_TRANSACTION => Ok(Scope::Transaction(which)),
        RESCIND_SCOPE_ANY => Ok(Scope::Any),
        _ => Err(Error::argument("unknown scope")),
    }
}

/// Empties the caller's struct, so that confirming twice is refused.
pub(super) unsafe fn take_batch(batch: *mut rescind_batch) -> Result<Batch, Error> {
    // SAFETY: the caller vouches that a pull filled the struct.
    unsafe { rescind_lease::take(core::mem::replace(in_out(batch)?, batch_of(None)).lease) }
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
        let scope = scope_of(scope, which)?;
        output(batch)?.write(batch_of(rescind_store::get(store)?.pull(scope, budget_records)?));
        Ok(())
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

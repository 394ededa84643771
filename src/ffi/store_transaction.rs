//! store: transactions
//!
//! Each ends in one commit, rollback or successful prepare, which frees its handle.

use core::ffi::{c_char, c_void};

use static_assertions::const_assert_eq;

use super::arguments::{input_array, optional_output, output};
use super::handles::{Handle, text};
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use super::undo::{new_record, rescind_undo_new_record};
use crate::store::{Savepoint, Transaction};

/// The longest label, without its NUL.
pub const RESCIND_MAX_LABEL_BYTES: usize = 200;

const_assert_eq!(RESCIND_MAX_LABEL_BYTES, crate::store::MAX_LABEL_BYTES);

/// An open transaction. It stays valid if its store is closed first.
pub struct rescind_transaction;

impl Handle for rescind_transaction {
    type Value = Transaction;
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

/// Says what the transaction is for, to whoever calls `rescind_store_details`. Call it once, before
/// the first change.
/// Errors: RESCIND_ERR_STATE after that; RESCIND_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_set_label(
    transaction: *mut rescind_transaction,
    label: *const c_char,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_transaction::get_mut(transaction)?.set_label(text(label)?) })
}

/// Names the GID in advance, as the transaction's label, so that `rescind_transaction_prepare` need
/// not sync the log. The price: after a power cut or a remount, the transaction is found prepared if
/// it has anything to undo, even if it never got so far. So commit it then only if your own log says
/// that the prepare had returned. One that has nothing to undo may be forgotten.
/// Errors: those of `rescind_transaction_set_label`, whose place it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_declare_gid(
    transaction: *mut rescind_transaction,
    gid: *const c_char,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_transaction::get_mut(transaction)?.declare_gid(text(gid)?) })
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
        output(savepoint)?.write(rescind_transaction::get_mut(transaction)?.savepoint()?.number());
        Ok(())
    })
}

/// Undoes everything since the savepoint. Until that is finished, the transaction takes no new work
/// and cannot commit.
/// Errors: RESCIND_ERR_UNDO_PENDING if your own records are among it: get them with
/// `rescind_transaction_pull`. RESCIND_ERR_UNRESTORED if an inverse failed: call again, or roll back.
/// RESCIND_ERR_ARGUMENT for another transaction's savepoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_rollback_to(
    transaction: *mut rescind_transaction,
    savepoint: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let transaction = rescind_transaction::get_mut(transaction)?;
        transaction.rollback_to(Savepoint::from_number(transaction.xid(), savepoint))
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
/// after an error, go on or roll back. After RESCIND_ERR_OUTCOME_UNKNOWN it may be prepared, and a
/// rollback only frees the handle.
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

/// `rescind_store_commit_prepared`, for a decision that is already durable in your own log. It shares
/// the store's next sync, and a power cut before that leaves the transaction prepared. So keep the
/// decision until a later `rescind_store_drain` or `rescind_store_step` has returned. A transaction
/// that has removed or replaced files syncs at once, to free them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_commit_prepared_lazily(
    store: *const rescind_store,
    gid: *const c_void,
    gid_bytes: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        rescind_store::get(store)?.commit_prepared_lazily(input_array(gid.cast(), gid_bytes)?)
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

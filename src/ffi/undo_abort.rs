//! undo: constant-time abort
//!
//! A tracker remembers which records are pending on each key. It works over a recoverable log, as
//! the next section shows, or over your own: to it, a position is just a number that it hands back.
//!
//! For each change, write its record, then `track` it, and only then make the change. Tracking
//! cannot be taken back, so never track a position before the record is sure to be there; in
//! particular, `rescind_undo_log_end` does not say where the next record goes. If `track` refuses a
//! record, or does not need it, leave that record out of its chain.
//!
//! To abort, call `abort`, and return to your client. Before you read or change a key, `settle` it;
//! when idle, `drain`. Both give a batch of positions: apply those records in order, then `confirm`
//! how many succeeded. Repeat until no batch comes.
//!
//! Concurrency: every call needs the tracker alone, so guard it with one lock. The lock need not be
//! held while a batch is applied. A transaction has one batch out at a time; a second caller gets
//! RESCIND_ERR_NOT_READY. If killed inside a call: make the tracker again from your log. If killed
//! with a batch out: another process confirms 0 records for it.

use core::ffi::c_void;

use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::{input_array, output, output_array, run, take_up};
use super::status::rescind_status;
use crate::undo::{Abort, Batch, Savepoint, Tracker, Transaction};
use crate::{Error, ErrorKind, Region};

/// The most transactions that a tracker can hold, open and undrained together.
pub const RESCIND_TRACKER_MAX_TRANSACTIONS: u32 = 65000;

const_assert_eq!(RESCIND_TRACKER_MAX_TRANSACTIONS, Tracker::MAX_TRANSACTIONS);

/// A tracker: the address of its memory.
pub struct rescind_tracker;

/// Records to apply, and then to confirm.
#[repr(C)]
pub struct rescind_tracker_batch {
    /// Whose records they are; 0 if nothing is pending, and there is nothing to confirm.
    pub transaction: u64,
    /// How many positions were written. May be 0, if the budget went on settled records.
    pub count: usize,
}

/// What a tracker holds.
#[repr(C)]
pub struct rescind_tracker_summary {
    pub open_transactions: u64,
    /// Aborted and not yet drained.
    pub aborted_transactions: u64,
    /// Records of those that are still to be applied.
    pub pending_records: u64,
    /// The lowest position that any transaction may need, or UINT64_MAX. The log before it is free.
    pub oldest_position: u64,
}

assert_eq_size!(rescind_tracker_batch, [u8; 16]);
assert_eq_size!(rescind_tracker_summary, [u8; 32]);

#[inline(always)]
pub(super) unsafe fn tracker_of<'a>(handle: *mut rescind_tracker) -> Result<Tracker<'a>, Error> {
    // SAFETY: the caller vouches for the handle and for the locking that the header asks.
    Tracker::attach(unsafe { Region::from_handle(handle, Tracker::SIGNATURE)? })
}

unsafe fn pull(
    handle: *mut rescind_tracker,
    positions: *mut u64,
    budget_records: usize,
    batch: *mut rescind_tracker_batch,
    next: impl FnOnce(&mut Tracker<'_>, &mut [u64]) -> Result<Option<Batch>, Error>,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let batch = output(batch)?;
        let next = next(&mut tracker_of(handle)?, output_array(positions, budget_records)?)?;
        let (transaction, count) = next.map_or((0, 0), |next| (next.transaction.0, next.count));
        batch.write(rescind_tracker_batch { transaction, count });
        Ok(())
    })
}

/// The bytes needed for `transactions` transactions whose records have `keys` keys in all: about
/// 128 for each transaction and 104 for each key.
/// Errors: RESCIND_ERR_ARGUMENT for a 0; RESCIND_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_size(
    transactions: u32,
    keys: u32,
    size_bytes: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointer.
    run(|| unsafe {
        output(size_bytes)?.write(Tracker::size(transactions, keys)?);
        Ok(())
    })
}

/// Makes an empty tracker. If clients choose the keys, `seed` should be random.
/// Errors: those of `rescind_tracker_size`; RESCIND_ERR_TOO_SMALL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_init(
    memory: *mut c_void,
    size_bytes: usize,
    transactions: u32,
    keys: u32,
    seed: u64,
    tracker: *mut *mut rescind_tracker,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        take_up(memory, size_bytes, tracker, |region| {
            Tracker::init(region, transactions, keys, seed)
        })
    }
}

/// Takes up a tracker that was made earlier, or by another process.
/// Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_attach(
    memory: *mut c_void,
    size_bytes: usize,
    tracker: *mut *mut rescind_tracker,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { take_up(memory, size_bytes, tracker, Tracker::attach) }
}

/// Begins a transaction, and reserves the room that its abort will need. `*transaction` names it
/// in the calls below, and is never 0.
/// Errors: RESCIND_ERR_FULL if every slot is open or undrained.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_begin(
    tracker: *mut rescind_tracker,
    xid: u64,
    transaction: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(transaction)?.write(tracker_of(tracker)?.begin(xid)?.0);
        Ok(())
    })
}

/// Enters the record that you have written, or reserved room for, at `position`, and takes its keys.
/// A non-zero `value` names what the record restores outright, such as a whole page. If the key's
/// newest record restores the same value and no savepoint lies between, `*needed` is false and the
/// record is not entered.
/// Errors: RESCIND_ERR_CONFLICT if an open transaction owns a key; RESCIND_ERR_UNDO_PENDING if one
/// must first be settled; RESCIND_ERR_FULL; RESCIND_ERR_LIMIT; RESCIND_ERR_STATE unless the
/// transaction is open with no batch out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_track(
    tracker: *mut rescind_tracker,
    transaction: u64,
    position: u64,
    keys: *const u64,
    key_count: usize,
    value: u32,
    needed: *mut bool,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (needed, keys) = (output(needed)?, input_array(keys, key_count)?);
        needed.write(tracker_of(tracker)?.track(
            Transaction(transaction),
            position,
            keys,
            value,
        )?);
        Ok(())
    })
}

/// The xid of the transaction, open or aborted, that has a pending record on `key`.
/// Errors: RESCIND_ERR_NOT_FOUND if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_owner(
    tracker: *mut rescind_tracker,
    key: u64,
    xid: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(xid)?.write(tracker_of(tracker)?.owner(key)?.ok_or(ErrorKind::NotFound)?);
        Ok(())
    })
}

/// Marks a point to unwind to. `*savepoint` is never 0.
/// Errors: RESCIND_ERR_STATE unless the transaction is open with no batch out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_savepoint(
    tracker: *mut rescind_tracker,
    transaction: u64,
    savepoint: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(savepoint)?.write(tracker_of(tracker)?.savepoint(Transaction(transaction))?.0);
        Ok(())
    })
}

/// Ends the transaction and frees its keys, in constant time.
/// Errors: RESCIND_ERR_STATE unless the transaction is open with no batch out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_commit(
    tracker: *mut rescind_tracker,
    transaction: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the handle.
    run(|| unsafe { tracker_of(tracker)?.commit(Transaction(transaction)) })
}

/// Aborts in constant time. `*deferred` is true for a chain of more than `threshold_records`, which
/// settling and draining will undo. Otherwise undo it now, with `rescind_tracker_unwind`.
/// Errors: RESCIND_ERR_STATE unless the transaction is open. Never for lack of room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_abort(
    tracker: *mut rescind_tracker,
    transaction: u64,
    threshold_records: u64,
    deferred: *mut bool,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let deferred = output(deferred)?;
        let left = tracker_of(tracker)?.abort(Transaction(transaction), threshold_records)?;
        deferred.write(left == Abort::Deferred);
        Ok(())
    })
}

/// The next records to apply before `key` is read or changed.
/// Errors: RESCIND_ERR_NOT_READY; RESCIND_ERR_ARGUMENT if `budget_records` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_settle(
    tracker: *mut rescind_tracker,
    key: u64,
    positions: *mut u64,
    budget_records: usize,
    batch: *mut rescind_tracker_batch,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        pull(tracker, positions, budget_records, batch, |tracker, out| tracker.settle(key, out))
    }
}

/// The next records of one transaction: back to `savepoint`, or with 0 to its start.
/// Errors: RESCIND_ERR_NOT_READY; RESCIND_ERR_ARGUMENT if `budget_records` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_unwind(
    tracker: *mut rescind_tracker,
    transaction: u64,
    savepoint: u64,
    positions: *mut u64,
    budget_records: usize,
    batch: *mut rescind_tracker_batch,
) -> rescind_status {
    let (transaction, to) = (Transaction(transaction), Some(Savepoint(savepoint)));
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        pull(tracker, positions, budget_records, batch, |tracker, out| {
            tracker.unwind(transaction, to, out)
        })
    }
}

/// The next records of any aborted transaction. Transactions take turns.
/// Errors: RESCIND_ERR_NOT_READY if each has a batch out; RESCIND_ERR_ARGUMENT if `budget_records`
/// is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_drain(
    tracker: *mut rescind_tracker,
    positions: *mut u64,
    budget_records: usize,
    batch: *mut rescind_tracker_batch,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { pull(tracker, positions, budget_records, batch, |tracker, out| tracker.drain(out)) }
}

/// Closes the transaction's batch: its first `applied` records are settled, and the rest stay
/// pending. An aborted transaction ends with its last record.
/// Errors: RESCIND_ERR_STATE if no batch is out; RESCIND_ERR_ARGUMENT if it has fewer records.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_confirm(
    tracker: *mut rescind_tracker,
    transaction: u64,
    applied: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the handle.
    run(|| unsafe { tracker_of(tracker)?.confirm(Transaction(transaction), applied) })
}

/// Counts what the tracker holds, in time proportional to the transactions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_tracker_summarize(
    tracker: *mut rescind_tracker,
    summary: *mut rescind_tracker_summary,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let found = tracker_of(tracker)?.summarize();
        output(summary)?.write(rescind_tracker_summary {
            open_transactions: found.open_transactions,
            aborted_transactions: found.aborted_transactions,
            pending_records: found.pending_records,
            oldest_position: found.oldest_position.unwrap_or(u64::MAX),
        });
        Ok(())
    })
}

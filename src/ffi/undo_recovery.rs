//! undo: transactions and recovery
//!
//! A recoverable log keeps a table of its unfinished transactions, so after a crash it alone says
//! what to undo. Call `begin`, then `write` before each change, then `commit`. To roll back:
//! - At once: take the `chain_of` the transaction, give its walk to `rescind_undo_rollback`, and say
//!   `rolled_back`. Then go on from the savepoint, or `abort`.
//! - In constant time, with a tracker: `abort`. Later, give each batch from `rescind_tracker_settle`,
//!   `_drain` or `_unwind` to `apply`, and `confirm` it.
//!
//! After a crash, attach the log and call `find_unfinished`. Then `recover` and say `rolled_back`,
//! or let it fill a tracker and start new work at once.
//!
//! `tracker` may be null, but a transaction takes the same one in every call. A tracker serves one
//! log, and needs as many transactions. Its own `begin`, `track`, `commit`, `abort` and `confirm`
//! then give RESCIND_ERR_STATE. One lock must guard the tracker and the calls that change the log.
//!
//! If killed: each call has happened or it has not, and `find_unfinished` comes next. Records that
//! were applied but not yet recorded are applied again, so your own kinds must bear that.
//!
//! To survive a power cut too, keep a copy of the log's memory on disk. Its front is the first
//! 64 + 128 * transactions bytes, and position P lies at front + (P - front) % (size - front), for a
//! size that is a multiple of 8. Write and sync the new records first, and then the front, before
//! any page that they protect. Sync the pages before `commit`, `rolled_back` or `confirm`, and the
//! log after them. Discard only when the copy is up to date.

use core::ffi::c_void;
use core::mem::offset_of;

use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::{
    input_array, optional_output, output, output_array, run, take_up, tell_offset,
};
use super::status::rescind_status;
use super::undo::{
    log_of, new_record, rescind_undo_log, rescind_undo_new_record, rescind_undo_walk,
};
use super::undo_abort::{rescind_tracker, tracker_of};
use super::undo_rollback::{apply_with, rescind_undo_host, rescind_undo_progress};
use crate::Error;
use crate::undo::{Chain, Log, Tracker, Transaction};

/// The most transactions that a log's table can hold, open and undrained together.
pub const RESCIND_UNDO_MAX_TRANSACTIONS: u32 = 65000;

const_assert_eq!(RESCIND_UNDO_MAX_TRANSACTIONS, Log::MAX_TRANSACTIONS);

/// A transaction's records that are still to be undone. Only rescind's calls may change it.
#[repr(C)]
pub struct rescind_undo_chain {
    pub transaction: u64,
    pub walk: rescind_undo_walk,
    /// For the library's use.
    pub reserved: u64,
}

assert_eq_size!(rescind_undo_chain, Chain, [u8; 48]);
const_assert_eq!(offset_of!(rescind_undo_chain, walk), offset_of!(Chain, walk));

/// The body of a call on a log and, if there is one, its tracker.
#[inline(always)]
unsafe fn with_both(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    body: impl FnOnce(&mut Log<'_>, Option<&mut Tracker<'_>>) -> Result<(), Error>,
) -> rescind_status {
    // SAFETY: the caller vouches for the handles.
    run(|| unsafe {
        let mut tracker = (!tracker.is_null()).then(|| tracker_of(tracker)).transpose()?;
        body(&mut log_of(log)?, tracker.as_mut())
    })
}

/// As `rescind_undo_log_size`, with 128 more bytes for each transaction and 48 for each record.
/// Errors: RESCIND_ERR_LIMIT; RESCIND_ERR_ARGUMENT for no transactions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_size_recoverable(
    transactions: u32,
    records: usize,
    payload_bytes: usize,
    size_bytes: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointer.
    run(|| unsafe {
        output(size_bytes)?.write(Log::size_recoverable(transactions, records, payload_bytes)?);
        Ok(())
    })
}

/// Makes an empty log that fills `memory`, with a table for `transactions` unfinished ones.
/// If killed: new memory still holds no log.
/// Errors: RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT; RESCIND_ERR_ARGUMENT for no transactions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_init_recoverable(
    memory: *mut c_void,
    size_bytes: usize,
    transactions: u32,
    log: *mut *mut rescind_undo_log,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        take_up(memory, size_bytes, log, |region| Log::init_recoverable(region, transactions))
    }
}

/// Begins a transaction. `*transaction` names it in the calls below, and is never 0.
/// Errors: RESCIND_ERR_FULL; RESCIND_ERR_STATE if the log is not recoverable, or the tracker has been
/// used without it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_begin(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    xid: u64,
    transaction: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        with_both(log, tracker, |log, tracker| {
            output(transaction)?.write(log.begin(tracker, xid)?.0);
            Ok(())
        })
    }
}

/// Appends a record to the transaction's chain and takes its keys: both, or neither. A tracker
/// leaves out a value record that the key's newest record makes pointless, and reserves 48 bytes
/// of the log for each key of any other.
/// Errors: those of `rescind_undo_log_append` and `rescind_tracker_track`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_write(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    transaction: u64,
    record: *const rescind_undo_new_record,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        with_both(log, tracker, |log, tracker| {
            log.write(tracker, Transaction(transaction), new_record(record)?).map(drop)
        })
    }
}

/// Marks a point to roll back to, for `rescind_undo_chain_of`.
/// Errors: RESCIND_ERR_STATE unless the transaction is open with no batch out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_savepoint(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    transaction: u64,
    savepoint: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        with_both(log, tracker, |log, tracker| {
            output(savepoint)?.write(log.savepoint(tracker, Transaction(transaction))?);
            Ok(())
        })
    }
}

/// Records the commit, and frees the transaction's keys. One that `rescind_undo_find_unfinished`
/// gave as a chain may commit too, if you know from elsewhere that it did.
/// Errors: RESCIND_ERR_STATE if it has aborted or ended, or has a batch out. Never for lack of room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_commit(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    transaction: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the handles.
    unsafe { with_both(log, tracker, |log, tracker| log.commit(tracker, Transaction(transaction))) }
}

/// Aborts in constant time. The transaction ends once the undo of all its records is recorded.
/// Errors: RESCIND_ERR_STATE unless the transaction is open. Never for lack of room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_abort(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    transaction: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the handles.
    unsafe { with_both(log, tracker, |log, tracker| log.abort(tracker, Transaction(transaction))) }
}

/// The transaction's records since `savepoint`, or with 0 all of them.
/// Errors: RESCIND_ERR_STATE if it has ended, as an abort with no records does, or has aborted with
/// a tracker; RESCIND_ERR_ARGUMENT if `savepoint` is not from `rescind_undo_savepoint`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_chain_of(
    log: *const rescind_undo_log,
    transaction: u64,
    savepoint: u64,
    chain: *mut rescind_undo_chain,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers, and the two chain types have one layout.
    run(|| unsafe {
        output(chain.cast())?.write(log_of(log)?.chain(Transaction(transaction), savepoint)?);
        Ok(())
    })
}

/// Records how far the undo of each chain has got, so that it is never repeated. Call it once those
/// pages are durable, and before anything else changes them.
/// Errors: RESCIND_ERR_STATE if a transaction has changed since its chain was taken; the chains
/// before it are recorded. Never for lack of room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_rolled_back(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    chains: *mut rescind_undo_chain,
    count: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers, and the two chain types have one layout.
    unsafe {
        with_both(log, tracker, |log, tracker| {
            log.rolled_back(tracker, output_array(chains.cast(), count)?)
        })
    }
}

/// Applies a tracker's batch, in order. It needs no lock on the log or the tracker.
/// Errors: those of `rescind_undo_rollback`. A record of another transaction is never applied: it
/// gives RESCIND_ERR_DAMAGED. `progress->applied` is the number to confirm, also after an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_apply(
    log: *const rescind_undo_log,
    transaction: u64,
    positions: *const u64,
    count: usize,
    host: *const rescind_undo_host,
    progress: *mut rescind_undo_progress,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        apply_with(host, progress, |host| {
            log_of(log)?.apply(Transaction(transaction), input_array(positions, count)?, host)
        })
    }
}

/// Closes the transaction's batch, and records that its first `applied` records are undone. Call it
/// once their pages are durable.
/// Errors: those of `rescind_tracker_confirm`. Never for lack of room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_confirm(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    transaction: u64,
    applied: usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the handles.
    run(|| unsafe {
        log_of(log)?.confirm(&mut tracker_of(tracker)?, Transaction(transaction), applied)
    })
}

/// Finds the transactions that had not ended; `*count` is how many. Call it after a crash, with the
/// log to yourself. A chain that `rescind_undo_log_append` wrote is never found.
/// With no tracker, it writes them to `chains`, and reads none of their records. With one, it
/// empties the tracker and enters them as aborted; `chains` is not used.
/// Errors: RESCIND_ERR_DAMAGED, with the position in `*damaged_at` unless that is null;
/// RESCIND_ERR_TOO_SMALL if they exceed `capacity`. With a tracker, RESCIND_ERR_FULL or
/// RESCIND_ERR_UNDO_PENDING if they were written without one and do not fit: call again with none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_find_unfinished(
    log: *mut rescind_undo_log,
    tracker: *mut rescind_tracker,
    chains: *mut rescind_undo_chain,
    capacity: usize,
    count: *mut usize,
    damaged_at: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers, and the two chain types have one layout.
    unsafe {
        with_both(log, tracker, |log, tracker| {
            let (count, damaged_at) = (output(count)?, optional_output(damaged_at)?);
            let found = log.find_unfinished(tracker, output_array(chains.cast(), capacity)?);
            count.write(found.inspect_err(|error| tell_offset(error, damaged_at))?);
            Ok(())
        })
    }
}

/// `rescind_undo_rollback` for many chains at once, which is faster than one after another. Threads
/// share the work by each taking a part of the array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_recover(
    log: *const rescind_undo_log,
    chains: *mut rescind_undo_chain,
    count: usize,
    host: *const rescind_undo_host,
    budget_records: usize,
    progress: *mut rescind_undo_progress,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers, and the two chain types have one layout.
    unsafe {
        apply_with(host, progress, |host| {
            log_of(log)?.recover(output_array(chains.cast(), count)?, host, budget_records)
        })
    }
}

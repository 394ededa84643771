//! store: looking at it
//!
//! These calls change nothing, and work with RESCIND_OPEN_INSPECT.

use core::ffi::c_char;

use static_assertions::assert_eq_size;
use zerocopy::IntoBytes;

use super::arguments::{output, output_array};
use super::handles::{Handle, fill};
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use crate::store::Phase;

/// A live process is working in the transaction.
pub const RESCIND_PHASE_OPEN: u32 = 1;
/// The transaction waits for a decision.
pub const RESCIND_PHASE_PREPARED: u32 = 2;
/// The transaction waits to be undone.
pub const RESCIND_PHASE_ABORTED: u32 = 3;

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
    /// 0 unless it is prepared.
    pub gid_bytes: u32,
    /// `gid_bytes` bytes and then a NUL.
    pub gid: [c_char; 208],
    /// The drain has been through it, and an inverse failed. `rescind_store_drain` says why.
    pub is_stuck: bool,
}

assert_eq_size!(rescind_recovery, [u64; 7]);
assert_eq_size!(rescind_counters, [u64; 8]);
assert_eq_size!(rescind_unfinished, [u8; 240]);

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
            let (name, mut gid) = (found.gid.unwrap_or_default(), [0; 208]);
            gid.as_mut_bytes()[..name.len()].copy_from_slice(&name);
            *out = rescind_unfinished {
                xid: found.xid,
                records: found.records,
                phase,
                is_stuck: found.is_stuck,
                gid_bytes: name.len() as u32,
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

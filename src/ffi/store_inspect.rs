//! store: looking at it
//!
//! These calls change nothing, and work with RESCIND_OPEN_INSPECT.

use core::ffi::c_char;
use std::time::UNIX_EPOCH;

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
    /// The drain has been through it, and an inverse failed. `rescind_store_stuck` says why.
    pub is_stuck: bool,
}

/// Whose an unfinished transaction is, and what it holds. What is unknown is zero or empty: once its
/// process has left it, the rest is known only if it had a label, or began with a file operation.
#[repr(C)]
pub struct rescind_details {
    pub size_bytes: usize,
    /// In nanoseconds since 1970.
    pub began_ns: u64,
    /// The disk that its removed, replaced and staged files take, apart from the log.
    pub held_bytes: u64,
    /// In its own PID namespace.
    pub process: u64,
    /// As `ps` names it.
    pub program: [c_char; 16],
    pub label: [c_char; 208],
    /// The log that cannot be reused until it ends: every segment in which it has a record.
    pub log_bytes: u64,
}

assert_eq_size!(rescind_details, [u64; 33]);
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

/// More about an unfinished transaction. It takes time in proportion to the files held.
/// Errors: RESCIND_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_details(
    store: *const rescind_store,
    xid: u64,
    details: *mut rescind_details,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (found, mut fields) = (rescind_store::get(store)?.details(xid)?, [0; 32]);
        fields[31] = found.log_bytes;
        let began = found.began.and_then(|began| began.duration_since(UNIX_EPOCH).ok());
        fields[..3].copy_from_slice(&[
            began.unwrap_or_default().as_nanos() as u64,
            found.held_bytes,
            found.process.unwrap_or(0).into(),
        ]);
        for (at, text) in [(3, found.program), (5, found.label)] {
            let text = text.unwrap_or_default();
            fields[at..].as_mut_bytes()[..text.len()].copy_from_slice(&text);
        }
        Ok(fill(details, &fields)?)
    })
}

/// The disk that all of `.rescind` takes: the log, what transactions hold, and what is kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_disk_bytes(
    store: *const rescind_store,
    size_bytes: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(size_bytes)?.write(rescind_store::get(store)?.disk_bytes()?);
        Ok(())
    })
}

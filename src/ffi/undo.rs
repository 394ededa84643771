//! undo: records, chains and page images
//!
//! A log in your memory holds the records of many transactions, interleaved. Each record points to
//! the previous one of its transaction. `rescind_undo_rollback`, in the next section, undoes such a
//! chain in one call. Its steps are here: walk the chain, group each step by page, and hand each
//! page to `rescind_undo_apply_page`.
//!
//! Positions only grow and are never 0. Until the log first wraps, a position is the record's byte
//! offset in your memory.
//!
//! Concurrency: the log has no lock of its own. Calls that take it as `const` may run together, and
//! beside one call that does not; those need one lock between them. A record that was read stays
//! valid until it is discarded, so discard none that another thread may be reading.

use core::ffi::c_void;
use core::mem::offset_of;

use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::{
    in_out, input, input_array, optional_output, output, output_array, run, take_up, tell_offset,
};
use super::status::rescind_status;
use crate::Error;
use crate::undo::{self, Log, NewRecord, Record, Walk};

/// The kind of a record that holds the earlier bytes of part or all of one page.
pub const RESCIND_KIND_PAGE_IMAGE: u16 = 1;
/// Kinds from this one up are yours. Those below are reserved.
pub const RESCIND_FIRST_HOST_KIND: u16 = 256;
/// The most keys that one record may touch.
pub const RESCIND_MAX_KEYS: usize = 8;
/// The largest payload of one record.
pub const RESCIND_MAX_PAYLOAD_BYTES: usize = 1048576;
/// The record restores a value outright, so a store leaves out a later value record of the same
/// kind on the same key. Page images are always values.
pub const RESCIND_RECORD_VALUE: u8 = 1;

const_assert_eq!(RESCIND_KIND_PAGE_IMAGE, undo::KIND_PAGE_IMAGE);
const_assert_eq!(RESCIND_FIRST_HOST_KIND, undo::FIRST_HOST_KIND);
const_assert_eq!(RESCIND_MAX_KEYS, undo::MAX_KEYS);
const_assert_eq!(RESCIND_MAX_PAYLOAD_BYTES, undo::MAX_PAYLOAD_BYTES);
const_assert_eq!(RESCIND_RECORD_VALUE, undo::record::FLAG_VALUE);

/// A log: the address of its memory.
pub struct rescind_undo_log;

/// A record to append.
#[repr(C)]
pub struct rescind_undo_new_record {
    /// Whatever you lock: from 1 to RESCIND_MAX_KEYS different keys. A page image has one, its page.
    pub keys: *const u64,
    pub key_count: usize,
    pub payload: *const c_void,
    pub payload_bytes: usize,
    /// Where a page image belongs within its page. Otherwise 0.
    pub offset: u32,
    pub kind: u16,
    /// 0 or RESCIND_RECORD_VALUE.
    pub flags: u8,
}

/// A record that was read and checked. Its pointers lead into the log; do not change it.
#[repr(C)]
pub struct rescind_undo_record {
    pub position: u64,
    pub xid: u64,
    /// The position of the chain's previous record, or 0.
    pub previous: u64,
    pub keys: *const u64,
    pub payload: *const c_void,
    pub payload_bytes: u32,
    pub offset: u32,
    pub kind: u16,
    pub key_count: u8,
    /// For the library's use.
    pub reserved: u8,
}

/// A cursor along one chain. Set the first three fields, and zero the fourth.
#[repr(C)]
pub struct rescind_undo_walk {
    pub xid: u64,
    /// The newest record not yet yielded: after a walk to a savepoint, the chain's new head.
    pub head: u64,
    /// An earlier `rescind_undo_log_end`, or 0 for the whole chain.
    pub savepoint: u64,
    /// For the library's use.
    pub reserved: u64,
}

assert_eq_size!(rescind_undo_new_record, [u8; 40]);
assert_eq_size!(rescind_undo_record, Record<'_>, [u8; 56]);
assert_eq_size!(rescind_undo_walk, Walk, [u8; 32]);
const_assert_eq!(offset_of!(rescind_undo_record, keys), offset_of!(Record<'_>, keys));
const_assert_eq!(offset_of!(rescind_undo_record, payload), offset_of!(Record<'_>, payload));
const_assert_eq!(offset_of!(rescind_undo_record, offset), offset_of!(Record<'_>, offset));
const_assert_eq!(offset_of!(rescind_undo_record, kind), offset_of!(Record<'_>, kind));

#[inline(always)]
pub(super) unsafe fn new_record<'a>(
    record: *const rescind_undo_new_record,
) -> Result<NewRecord<'a>, Error> {
    // SAFETY: the caller vouches for the record and the arrays that it names.
    unsafe {
        let record = input(record)?;
        let image = record.kind == RESCIND_KIND_PAGE_IMAGE;
        if record.flags & !RESCIND_RECORD_VALUE != 0 || (record.offset != 0 && !image) {
            return Err(Error::argument("a record has unknown flags, or an offset but no page"));
        }
        Ok(NewRecord {
            kind: record.kind,
            flags: record.flags | u8::from(image),
            offset: record.offset,
            keys: input_array(record.keys, record.key_count)?,
            payload: input_array(record.payload.cast(), record.payload_bytes)?,
        })
    }
}

#[inline(always)]
pub(super) unsafe fn log_of<'a>(handle: *const rescind_undo_log) -> Result<Log<'a>, Error> {
    // SAFETY: the caller vouches for the handle and for the locking that the header asks.
    unsafe { Log::from_handle(handle) }
}

/// The bytes needed for `records` records of one key each, with `payload_bytes` of payload between
/// them. Each further key takes 8 bytes.
/// Errors: RESCIND_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_size(
    records: usize,
    payload_bytes: usize,
    size_bytes: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointer.
    run(|| unsafe {
        output(size_bytes)?.write(Log::size(records, payload_bytes)?);
        Ok(())
    })
}

/// Makes an empty log that fills `memory`. You keep the head of each chain, and recovery finds none
/// of them; see `rescind_undo_log_init_recoverable`.
/// Errors: RESCIND_ERR_TOO_SMALL below 128 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_init(
    memory: *mut c_void,
    size_bytes: usize,
    log: *mut *mut rescind_undo_log,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { take_up(memory, size_bytes, log, Log::init) }
}

/// Takes up a log that was made earlier, or by another process.
/// Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL, RESCIND_ERR_DAMAGED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_attach(
    memory: *mut c_void,
    size_bytes: usize,
    log: *mut *mut rescind_undo_log,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe { take_up(memory, size_bytes, log, Log::attach) }
}

/// Appends a record to the chain of `xid`. `*head` is that chain's newest position, or 0 for a new
/// chain, and becomes the new record's. If killed: the record is there whole, or not at all.
/// Errors: RESCIND_ERR_FULL; RESCIND_ERR_LIMIT for too many keys or bytes; RESCIND_ERR_ARGUMENT for
/// a reserved kind, no keys, a repeated key, or a head that is not in the log.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_append(
    log: *mut rescind_undo_log,
    xid: u64,
    record: *const rescind_undo_new_record,
    head: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let head = in_out(head)?;
        *head = log_of(log)?.append(xid, *head, new_record(record)?)?;
        Ok(())
    })
}

/// The position after the newest record. Saved, it is a savepoint for every chain that
/// `rescind_undo_log_append` writes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_end(
    log: *const rescind_undo_log,
    position: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(position)?.write(log_of(log)?.end());
        Ok(())
    })
}

/// Frees the space of every record before `position`, except what an unfinished transaction of a
/// recoverable log needs. If killed: it has happened or it has not.
/// Errors: RESCIND_ERR_ARGUMENT beyond the end; RESCIND_ERR_DAMAGED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_discard(
    log: *mut rescind_undo_log,
    position: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the handle.
    run(|| unsafe { log_of(log)?.discard(position) })
}

/// Reads and checks the record at `position`.
/// Errors: RESCIND_ERR_DAMAGED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_log_read(
    log: *const rescind_undo_log,
    position: u64,
    record: *mut rescind_undo_record,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers, and the two record types have one layout.
    run(|| unsafe {
        output(record.cast())?.write(log_of(log)?.read(position)?);
        Ok(())
    })
}

/// Writes the chain's next records to `records`, newest first; `*count == 0` ends the walk.
/// If killed: nothing shared has changed.
/// Errors: RESCIND_ERR_DAMAGED for a bad checksum, or a link that points forward, outside the log
/// or into another chain. The good records before it are returned first. `*damaged_at`, unless
/// null, is then the position of the bad record or of the one that holds the bad link.
/// RESCIND_ERR_ARGUMENT if `budget_records` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_walk_next(
    log: *const rescind_undo_log,
    walk: *mut rescind_undo_walk,
    records: *mut rescind_undo_record,
    budget_records: usize,
    count: *mut usize,
    damaged_at: *mut u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers, and the C types have their Rust twins' layouts.
    run(|| unsafe {
        let (log, count, damaged_at) = (log_of(log)?, output(count)?, optional_output(damaged_at)?);
        let result =
            in_out(walk.cast::<Walk>())?.next(&log, output_array(records.cast(), budget_records)?);
        count.write(result.inspect_err(|error| tell_offset(error, damaged_at))?);
        Ok(())
    })
}

/// Reorders one step of a walk so that the images of each page lie together, still newest first.
/// A record of another kind keeps its place, and no image crosses it. Touches only `records`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_group_by_page(
    records: *mut rescind_undo_record,
    count: usize,
) -> rescind_status {
    // SAFETY: the caller vouches that a walk filled the array.
    run(|| unsafe {
        undo::group_by_page(output_array(records.cast(), count)?);
        Ok(())
    })
}

/// Applies the images at the front of `records` that belong to one page, and says how many they
/// were. `page` is the page that `records[0].keys[0]` names. If killed: apply them again.
/// Errors: RESCIND_ERR_ARGUMENT if the first record is no page image; RESCIND_ERR_TOO_SMALL if an
/// image reaches beyond `page_bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_apply_page(
    records: *const rescind_undo_record,
    count: usize,
    page: *mut c_void,
    page_bytes: usize,
    applied: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for the page, and that a walk filled the array.
    run(|| unsafe {
        let (applied, page) = (output(applied)?, output_array(page.cast(), page_bytes)?);
        applied.write(undo::apply_page(input_array(records.cast(), count)?, page)?);
        Ok(())
    })
}

//! prepared: the spill file
//!
//! For hosts with no format of their own. Each checkpoint packs one checksummed file into your
//! buffer, which you write and sync once before you confirm the checkpoint. A file stands alone:
//! start-up loads only the one that belongs to the checkpoint from which it replays.
//!
//! Concurrency: one caller per buffer; calls that take a table need its lock, as above.
//! If killed: only rescind_prepared_load changes a table, and it may leave it partly filled.
//!
//! A call that reads a file may return RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION or
//! RESCIND_ERR_DAMAGED. Then `*error_offset`, unless that is null, receives the offset of the
//! header or record at fault; it is UINT64_MAX after any result that has no place in the file.

use core::ffi::c_void;

use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::{input_array, optional_output, output, output_array, run};
use super::prepared::{copy_out, entry_in, rescind_prepared, rescind_prepared_entry};
use super::status::rescind_status;
use crate::prepared::Table;
use crate::prepared::spill::{HEADER_BYTES, RECORD_BYTES, Reader, Writer};
use crate::{Error, ErrorKind};

/// The size of a spill file with no records, and the offset of the first record.
pub const RESCIND_SPILL_HEADER_BYTES: usize = 48;
/// What a record takes besides its GID and its state.
pub const RESCIND_SPILL_RECORD_BYTES: usize = 40;

/// Where a record's parts lie in a spill file.
#[repr(C)]
pub struct rescind_spill_record {
    pub state_offset: usize,
    pub state_bytes: usize,
    /// Where the next record starts, or the file ends.
    pub next_offset: usize,
}

const_assert_eq!(RESCIND_SPILL_HEADER_BYTES, HEADER_BYTES);
const_assert_eq!(RESCIND_SPILL_RECORD_BYTES, RECORD_BYTES);
assert_eq_size!(rescind_spill_record, [usize; 3]);

/// # Safety
/// As `optional_output`.
unsafe fn run_placed(
    error_offset: *mut u64,
    body: impl FnOnce() -> Result<(), Error>,
) -> rescind_status {
    run(|| {
        // SAFETY: the caller's promise.
        let to = unsafe { optional_output(error_offset)? };
        let result = body();
        if let Some(to) = to {
            to.write(result.err().and_then(|error| error.offset()).unwrap_or(u64::MAX));
        }
        result
    })
}

/// Starts, in `buffer`, the file of the checkpoint at `redo`. It first takes the entries that are
/// already spilled, copying their state from `previous`: the last file, or null and 0 if there is
/// none. They take no more room than they did there. The two buffers must not overlap.
/// Errors: RESCIND_ERR_TOO_SMALL; RESCIND_ERR_NOT_FOUND if `previous` lacks a spilled entry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_spill_begin(
    buffer: *mut c_void,
    capacity_bytes: usize,
    redo: u64,
    table: *const rescind_prepared,
    previous: *const c_void,
    previous_bytes: usize,
    error_offset: *mut u64,
) -> rescind_status {
    // SAFETY: the header's contract.
    unsafe {
        run_placed(error_offset, || {
            let (new, old) = (buffer.addr(), previous.addr());
            if new < old.saturating_add(previous_bytes) && old < new.saturating_add(capacity_bytes)
            {
                return Err(Error::argument("the buffers overlap"));
            }
            let previous = input_array(previous.cast(), previous_bytes)?;
            let previous = (!previous.is_empty()).then(|| Reader::new(previous)).transpose()?;
            let buffer = output_array(buffer.cast(), capacity_bytes)?;
            Writer::begin(buffer, redo, &Table::from_handle(table)?, previous).map(drop)
        })
    }
}

/// Adds an entry that the checkpoint yielded, with its state. The host word is not kept. You may
/// move the bytes to a larger buffer between calls.
/// Errors: RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT if the state takes 4 GiB or more;
/// RESCIND_ERR_GID_TOO_LONG; RESCIND_ERR_STATE if the buffer holds no unfinished file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_spill_append(
    buffer: *mut c_void,
    capacity_bytes: usize,
    entry: *const rescind_prepared_entry,
    state: *const c_void,
    state_bytes: usize,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let mut writer = Writer::resume(output_array(buffer.cast(), capacity_bytes)?)?;
        writer.append(entry_in(entry)?, input_array(state.cast(), state_bytes)?)
    })
}

/// Seals the file, which is the first `*size_bytes` of the buffer.
/// Errors: RESCIND_ERR_STATE if the buffer holds no unfinished file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_spill_finish(
    buffer: *mut c_void,
    capacity_bytes: usize,
    size_bytes: *mut usize,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let writer = Writer::resume(output_array(buffer.cast(), capacity_bytes)?)?;
        output(size_bytes)?.write(writer.finish());
        Ok(())
    })
}

/// Checks and reads the record at `offset`: RESCIND_SPILL_HEADER_BYTES, or a `next_offset`. Keep
/// the offset in the entry's host word to find its state again.
/// Errors: RESCIND_ERR_NOT_FOUND if `offset` is the end of the file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_spill_read(
    file: *const c_void,
    size_bytes: usize,
    offset: usize,
    entry: *mut rescind_prepared_entry,
    record: *mut rescind_spill_record,
    error_offset: *mut u64,
) -> rescind_status {
    // SAFETY: the header's contract.
    unsafe {
        run_placed(error_offset, || {
            let (entry, record) = (output(entry)?, output(record)?);
            let reader = Reader::new(input_array(file.cast(), size_bytes)?)?;
            if offset == size_bytes {
                return Err(ErrorKind::NotFound.into());
            }
            let found = reader.record_at(offset)?;
            let (state_bytes, next_offset) = (found.state.len(), found.next_offset);
            let state_offset = next_offset - state_bytes;
            record.write(rescind_spill_record { state_offset, state_bytes, next_offset });
            copy_out(found.entry, entry);
            Ok(())
        })
    }
}

/// Fills an empty table from a spill file, with entries that are spilled and have a host word of
/// 0. `redo`, unless null, receives the file's redo point. Then replay the log with
/// rescind_prepared_replay. Errors: RESCIND_ERR_STATE if the table is not empty; RESCIND_ERR_FULL;
/// RESCIND_ERR_DUPLICATE_XID if two records disagree about an xid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_load(
    table: *mut rescind_prepared,
    file: *const c_void,
    size_bytes: usize,
    redo: *mut u64,
    error_offset: *mut u64,
) -> rescind_status {
    // SAFETY: the header's contract.
    unsafe {
        run_placed(error_offset, || {
            let redo = optional_output(redo)?;
            let reader = Reader::new(input_array(file.cast(), size_bytes)?)?;
            Table::from_handle(table)?.load(reader)?;
            if let Some(redo) = redo {
                redo.write(reader.redo());
            }
            Ok(())
        })
    }
}

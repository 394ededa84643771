//! prepared: checkpoints
//!
//! Begin one, write the state of each entry that it yields, sync, and confirm. The table's rules of
//! concurrency, and its errors, apply here too.

use static_assertions::{assert_eq_align, assert_eq_size};

use super::arguments::{in_out, input, optional_output, output, output_array, run};
use super::prepared::{copy_out, rescind_prepared, rescind_prepared_entry};
use super::status::rescind_status;
use crate::Error;
use crate::prepared::{Checkpoint, Table};

/// A checkpoint's progress. It needs no closing.
#[repr(C)]
pub struct rescind_prepared_checkpoint {
    pub opaque: [u64; 3],
}

assert_eq_size!(rescind_prepared_checkpoint, Checkpoint);
assert_eq_align!(rescind_prepared_checkpoint, Checkpoint);

/// Starts a checkpoint, and ends any earlier one that was not confirmed. Entries may be added and
/// removed while it runs, but each whose state ends at or before `redo` must have its positions
/// by now. To give a checkpoint up, forget it: the next one offers its entries again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_checkpoint_begin(
    table: *mut rescind_prepared,
    redo: u64,
    checkpoint: *mut rescind_prepared_checkpoint,
) -> rescind_status {
    // SAFETY: the header's contract; the two checkpoint types have one size and alignment.
    run(|| unsafe {
        let checkpoint = output(checkpoint.cast::<Checkpoint>())?;
        let _ = checkpoint.write(Table::from_handle(table)?.checkpoint_begin(redo)?);
        Ok(())
    })
}

/// Copies out the next unspilled entries whose state ends at or before the redo point, in no set
/// order; `*count == 0` means that there are no more. If killed: some are marked as offered.
/// Errors: RESCIND_ERR_ARGUMENT if `capacity` is 0; RESCIND_ERR_STATE if the checkpoint has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_checkpoint_next(
    table: *mut rescind_prepared,
    checkpoint: *mut rescind_prepared_checkpoint,
    entries: *mut rescind_prepared_entry,
    capacity: usize,
    count: *mut usize,
) -> rescind_status {
    // SAFETY: the header's contract; any bytes are a `Checkpoint`.
    run(|| unsafe {
        let (mut table, checkpoint) = (Table::from_handle(table)?, in_out(checkpoint.cast())?);
        let entries = output_array(entries.cast(), capacity)?;
        if entries.is_empty() {
            return Err(Error::argument("there is no room for an entry"));
        }
        let count = output(count)?.write(0);
        for to in entries {
            let Some(entry) = table.checkpoint_next(checkpoint)? else { break };
            copy_out(entry, to);
            *count += 1;
        }
        Ok(())
    })
}

/// Marks as spilled the entries that the checkpoint yielded and that are still here, and ends it.
/// Call it once their state is synced. `spilled`, unless null, receives how many were marked.
/// If killed: some are marked, and the next checkpoint offers the others again.
/// Errors: RESCIND_ERR_STATE if the checkpoint has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_checkpoint_confirm(
    table: *mut rescind_prepared,
    checkpoint: *const rescind_prepared_checkpoint,
    spilled: *mut usize,
) -> rescind_status {
    // SAFETY: the header's contract; any bytes are a `Checkpoint`, which owns nothing.
    run(|| unsafe {
        let checkpoint = core::ptr::read(input(checkpoint.cast::<Checkpoint>())?);
        let to = optional_output(spilled)?;
        let spilled = Table::from_handle(table)?.checkpoint_confirm(checkpoint)?;
        if let Some(to) = to {
            to.write(spilled);
        }
        Ok(())
    })
}

//! prepared: replaying two-phase commit from memory
//!
//! A table of the open prepared transactions, found by xid or by global identifier (GID) in
//! constant time. Each entry says where its state lies in your log. Replay only adds and removes
//! entries; a checkpoint tells you which have lived long enough to need spilling.
//!
//! Concurrency: the table takes no lock. Guard it with one reader-writer lock, held shared for
//! calls that take a const table and exclusive for the others. You may release it between any
//! two calls, also during a checkpoint.
//!
//! If killed: a call that takes a const table has changed nothing. Another call has either taken
//! effect, or not, or left the table marked as damaged, so that every later call fails until you
//! initialise and refill it. Exceptions are stated below.
//!
//! Errors: any call may also return RESCIND_ERR_MAGIC or RESCIND_ERR_VERSION if `table` is not a
//! table, and RESCIND_ERR_DAMAGED if it is damaged.

use core::ffi::{c_char, c_void};
use core::mem::{MaybeUninit, offset_of};

use static_assertions::{assert_eq_size, const_assert_eq};

use super::arguments::{input, input_array, optional_output, output, run, take_up};
use super::status::rescind_status;
use crate::prepared::{Entry, MAX_CAPACITY, MAX_GID_BYTES, Stage, Table};
use crate::{Error, ErrorKind};

/// The longest GID. A GID is any bytes, and may be empty.
pub const RESCIND_MAX_GID_BYTES: usize = 200;
/// The most entries that a table can hold.
pub const RESCIND_PREPARED_MAX_CAPACITY: usize = 268435456;

/// Stage: the xid and the GID are claimed, and the log positions are not known yet.
pub const RESCIND_PREPARED_RESERVED: u32 = 1;
/// Stage: the state is in your log only.
pub const RESCIND_PREPARED_LOGGED: u32 = 2;
/// Stage: a checkpoint has yielded the entry and was not confirmed, so a copy may exist.
pub const RESCIND_PREPARED_OFFERED: u32 = 3;
/// Stage: the state is durable outside your log.
pub const RESCIND_PREPARED_SPILLED: u32 = 4;

/// A table of prepared transactions.
pub struct rescind_prepared;

/// A copy of one entry, which stays valid whatever happens to the table.
#[repr(C)]
pub struct rescind_prepared_entry {
    pub xid: u64,
    /// The log position where its state starts. With `end`, 0 if it is not known.
    pub start: u64,
    /// The log position just past its state.
    pub end: u64,
    /// Whatever you like.
    pub host_word: u64,
    /// RESCIND_PREPARED_RESERVED, _LOGGED, _OFFERED or _SPILLED.
    pub stage: u32,
    pub gid_bytes: u32,
    /// `gid_bytes` bytes and then a NUL; the rest is not written.
    pub gid: [c_char; 208],
}

/// What an entry held when it was removed. To learn its GID, find it first.
#[repr(C)]
pub struct rescind_prepared_removed {
    pub start: u64,
    pub end: u64,
    pub host_word: u64,
    /// After RESCIND_PREPARED_OFFERED or _SPILLED, you may have spilled state to delete.
    pub stage: u32,
}

const_assert_eq!(RESCIND_MAX_GID_BYTES, MAX_GID_BYTES);
const_assert_eq!(RESCIND_PREPARED_MAX_CAPACITY, MAX_CAPACITY);
const_assert_eq!(RESCIND_PREPARED_RESERVED, Stage::Reserved as u32);
const_assert_eq!(RESCIND_PREPARED_LOGGED, Stage::Logged as u32);
const_assert_eq!(RESCIND_PREPARED_OFFERED, Stage::Offered as u32);
const_assert_eq!(RESCIND_PREPARED_SPILLED, Stage::Spilled as u32);
assert_eq_size!(rescind_prepared_entry, [u64; 31]);
const_assert_eq!(offset_of!(rescind_prepared_entry, stage), 32);
const_assert_eq!(offset_of!(rescind_prepared_entry, gid), 40);
assert_eq_size!(rescind_prepared_removed, [u64; 4]);

#[inline(always)]
pub(super) fn copy_out(entry: Entry<'_>, to: &mut MaybeUninit<rescind_prepared_entry>) {
    let (to, gid_bytes) = (to.as_mut_ptr(), entry.gid.len().min(MAX_GID_BYTES));
    // SAFETY: `to` comes from a reference, and its `gid` has room for the longest GID and a NUL.
    unsafe {
        ((*to).xid, (*to).start, (*to).end) = (entry.xid, entry.start, entry.end);
        ((*to).host_word, (*to).stage) = (entry.host_word, entry.stage as u32);
        (*to).gid_bytes = gid_bytes as u32;
        let gid = (&raw mut (*to).gid).cast::<u8>();
        gid.copy_from(entry.gid.as_ptr(), gid_bytes);
        gid.add(gid_bytes).write(0);
    }
}

#[inline(always)]
fn stage_of(number: u32) -> Result<Stage, Error> {
    Stage::from_number(number).ok_or(Error::argument("there is no such stage"))
}

/// # Safety
/// As `input`.
pub(super) unsafe fn entry_in<'a>(from: *const rescind_prepared_entry) -> Result<Entry<'a>, Error> {
    // SAFETY: the caller's promise. Only the GID's own bytes are read: the rest may be unwritten.
    unsafe {
        input(from.cast::<MaybeUninit<rescind_prepared_entry>>())?;
        let gid_bytes = (*from).gid_bytes as usize;
        if gid_bytes > MAX_GID_BYTES {
            return Err(ErrorKind::GidTooLong.into());
        }
        let gid = input_array((&raw const (*from).gid).cast(), gid_bytes)?;
        let entry = Entry::new((*from).xid, gid, (*from).start, (*from).end);
        Ok(Entry { host_word: (*from).host_word, stage: stage_of((*from).stage)?, ..entry })
    }
}

#[inline(always)]
fn deliver(
    found: Option<Entry<'_>>,
    to: Option<&mut MaybeUninit<rescind_prepared_entry>>,
) -> Result<(), Error> {
    let found = found.ok_or(ErrorKind::NotFound)?;
    if let Some(to) = to {
        copy_out(found, to);
    }
    Ok(())
}

/// The memory that a table of `capacity` entries needs: at most 304 bytes each, and a constant.
/// Any thread may call this. Errors: RESCIND_ERR_LIMIT above RESCIND_PREPARED_MAX_CAPACITY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_size(
    capacity: usize,
    size_bytes: *mut usize,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        output(size_bytes)?.write(Table::size(capacity)?);
        Ok(())
    })
}

/// Makes an empty table in `memory`. Clients choose GIDs, so `seed` should be random and secret.
/// Nothing else may use the memory meanwhile. If killed: call it again.
/// Errors: RESCIND_ERR_LIMIT, RESCIND_ERR_TOO_SMALL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_init(
    memory: *mut c_void,
    size_bytes: usize,
    capacity: usize,
    seed: u64,
    table: *mut *mut rescind_prepared,
) -> rescind_status {
    // SAFETY: the header's contract.
    unsafe { take_up(memory, size_bytes, table, |region| Table::init(region, capacity, seed)) }
}

/// Finds the table in memory that was initialised before, perhaps at another address. It needs no
/// lock and changes nothing. Errors: RESCIND_ERR_TOO_SMALL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_attach(
    memory: *mut c_void,
    size_bytes: usize,
    table: *mut *mut rescind_prepared,
) -> rescind_status {
    // SAFETY: the header's contract.
    unsafe { take_up(memory, size_bytes, table, Table::attach) }
}

/// Adds an entry. `stage` is RESCIND_PREPARED_LOGGED; or _RESERVED, to claim the GID before the
/// positions are known; or _SPILLED, for state found at start-up. Pass 0 for unknown positions.
/// Errors, in this order: RESCIND_ERR_GID_TOO_LONG; RESCIND_ERR_ARGUMENT if `start` is past `end`
/// or the stage is another; RESCIND_ERR_DUPLICATE_XID; RESCIND_ERR_DUPLICATE_GID; RESCIND_ERR_FULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_add(
    table: *mut rescind_prepared,
    xid: u64,
    gid: *const c_void,
    gid_bytes: usize,
    start: u64,
    end: u64,
    host_word: u64,
    stage: u32,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let (gid, stage) = (input_array(gid.cast(), gid_bytes)?, stage_of(stage)?);
        Table::from_handle(table)?.add(Entry { xid, gid, start, end, host_word, stage })
    })
}

/// Adds an entry met in recovery, where the log overlaps what was spilled. Unlike
/// rescind_prepared_add, it accepts a GID that is in use, and an entry that is already here as
/// spilled (the same xid and GID, and the same positions or none) stays as it is.
/// Errors: those of rescind_prepared_add, except RESCIND_ERR_DUPLICATE_GID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_replay(
    table: *mut rescind_prepared,
    xid: u64,
    gid: *const c_void,
    gid_bytes: usize,
    start: u64,
    end: u64,
    host_word: u64,
    stage: u32,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let (gid, stage) = (input_array(gid.cast(), gid_bytes)?, stage_of(stage)?);
        Table::from_handle(table)?.replay(Entry { xid, gid, start, end, host_word, stage })
    })
}

/// Removes an entry, and describes it in `removed` unless that is null.
/// Errors: RESCIND_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_remove(
    table: *mut rescind_prepared,
    xid: u64,
    removed: *mut rescind_prepared_removed,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let (to, mut table) = (optional_output(removed)?, Table::from_handle(table)?);
        let Entry { start, end, host_word, stage, .. } = table.remove(xid)?;
        if let Some(to) = to {
            to.write(rescind_prepared_removed { start, end, host_word, stage: stage as u32 });
        }
        Ok(())
    })
}

/// Copies the entry with this xid to `entry`, unless that is null. Errors: RESCIND_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_find_xid(
    table: *const rescind_prepared,
    xid: u64,
    entry: *mut rescind_prepared_entry,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe { deliver(Table::from_handle(table)?.find_xid(xid)?, optional_output(entry)?) })
}

/// Copies the entry with this GID to `entry`, unless that is null. If replay repeated the GID, it
/// is the last one added. Errors: RESCIND_ERR_NOT_FOUND, RESCIND_ERR_GID_TOO_LONG.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_find_gid(
    table: *const rescind_prepared,
    gid: *const c_void,
    gid_bytes: usize,
    entry: *mut rescind_prepared_entry,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let table = Table::from_handle(table)?;
        let found = table.find_gid(input_array(gid.cast(), gid_bytes)?)?;
        deliver(found, optional_output(entry)?)
    })
}

/// Gives a reserved entry its log positions, which makes it logged. Errors: RESCIND_ERR_ARGUMENT
/// if `start` is past `end`; RESCIND_ERR_NOT_FOUND; RESCIND_ERR_STATE if it is not reserved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_set_positions(
    table: *mut rescind_prepared,
    xid: u64,
    start: u64,
    end: u64,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe { Table::from_handle(table)?.set_positions(xid, start, end) })
}

/// Changes an entry's host word. Errors: RESCIND_ERR_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_set_host_word(
    table: *mut rescind_prepared,
    xid: u64,
    host_word: u64,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe { Table::from_handle(table)?.set_host_word(xid, host_word) })
}

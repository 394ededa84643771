//! pool index: the answers of the scan, without the pass
//!
//! The index needs 16 bytes a buffer, is never full, and takes no lock. Tell it of every retag with
//! `rescind_pool_index_update`. Every call takes the same pool: as many buffers and the same
//! fields as when the index was built, at whatever address this process sees them.

use core::ffi::c_void;
use core::mem::offset_of;

use static_assertions::const_assert_eq;

use super::arguments::{in_out, input, optional_output, output, output_array, run, take_up};
use super::pool::{rescind_pool, rescind_pool_cursor, rescind_pool_query, to_pool};
use super::status::rescind_status;
use crate::Error;
use crate::pool::{Index, Query};

/// The most buffers that an index takes.
pub const RESCIND_POOL_INDEX_MAX_BUFFERS: u32 = 1_073_741_824;

const_assert_eq!(RESCIND_POOL_INDEX_MAX_BUFFERS, Index::MAX_BUFFERS);
// The count and the layout are read together, as seven words.
const_assert_eq!(offset_of!(rescind_pool, layout), offset_of!(rescind_pool, buffer_count) + 4);

/// An index of a pool's buffers by relation.
pub struct rescind_pool_index;

/// Gives the bytes that the index of a pool needs: at most 16 a buffer, plus 4,096. Any thread may
/// call this.
/// Errors: RESCIND_ERR_LIMIT past RESCIND_POOL_INDEX_MAX_BUFFERS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_index_size(
    buffer_count: u32,
    size_bytes: *mut usize,
) -> rescind_status {
    run(|| {
        // SAFETY: the caller vouches for its pointer.
        unsafe { output(size_bytes) }?.write(Index::size(buffer_count)?);
        Ok(())
    })
}

/// Builds the index of a pool, which may be empty or full, in `memory`.
/// Concurrency: nothing else may use `memory`, and no buffer may be retagged, meanwhile.
/// If killed: the memory holds no index; build it again.
/// Errors: RESCIND_ERR_ARGUMENT for a bad layout; RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_index_init(
    memory: *mut c_void,
    size_bytes: usize,
    pool: *const rescind_pool,
    index: *mut *mut rescind_pool_index,
) -> rescind_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { take_up(memory, size_bytes, index, |region| Index::init(region, &to_pool(pool)?)) }
}

/// Uses an index that another process built.
/// Concurrency: may run beside any call but `rescind_pool_index_init`. If killed: nothing changed.
/// Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL, RESCIND_ERR_DAMAGED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_index_attach(
    memory: *mut c_void,
    size_bytes: usize,
    index: *mut *mut rescind_pool_index,
) -> rescind_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { take_up(memory, size_bytes, index, Index::attach) }
}

/// Tells the index that the descriptor of `buffer` has a new tag, or has been emptied. Call it
/// after the change, before you release that buffer's lock. It is short and never waits, so a
/// spinlock will do. A call for a buffer that has not changed does nothing.
/// Concurrency: one caller per buffer; updates of other buffers, and scans, may go on.
/// If killed: other buffers are unharmed and nobody waits. Scans may miss this buffer until it is
/// updated again, and may report it twice until the index is built again.
/// Errors: RESCIND_ERR_ARGUMENT if `buffer` is not in the pool, or the pool is not the index's;
/// RESCIND_ERR_MAGIC if `index` is not one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_index_update(
    index: *mut rescind_pool_index,
    pool: *const rescind_pool,
    buffer: u32,
) -> rescind_status {
    // SAFETY: the caller vouches for its pointers.
    run(|| unsafe {
        let described = input(pool)?;
        let shape = &*pool.byte_add(offset_of!(rescind_pool, buffer_count)).cast();
        Index::try_update(index, described.descriptors.cast(), shape, buffer)
            .map_or_else(|| update_with_checks(index, pool, buffer), Ok)
    })
}

#[cold]
#[inline(never)]
unsafe fn update_with_checks(
    index: *mut rescind_pool_index,
    pool: *const rescind_pool,
    buffer: u32,
) -> Result<(), Error> {
    // SAFETY: the caller vouches for its pointers.
    unsafe { Index::from_handle(index)?.update(&to_pool(pool)?, buffer) }
}

/// As `rescind_pool_scan`, but in no particular order. It reports, once, every buffer whose update
/// returned before the first call and that keeps its matching tag throughout. A buffer that is
/// retagged meanwhile may be reported, even twice. Where a pass is cheaper (a dropped database,
/// thousands of relations, one that fills much of the pool), it makes the pass.
/// Concurrency: one caller per cursor; updates and other scans may go on. If killed: nothing shared
/// has changed.
/// Errors: those of `rescind_pool_scan`; RESCIND_ERR_ARGUMENT if the pool is not the index's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_index_scan(
    index: *const rescind_pool_index,
    pool: *const rescind_pool,
    query: *const rescind_pool_query,
    cursor: *mut rescind_pool_cursor,
    buffers: *mut u32,
    capacity_buffers: usize,
    count: *mut usize,
) -> rescind_status {
    // SAFETY: the caller vouches for its pointers, and any bytes are a cursor.
    run(|| unsafe {
        let (count, out) = (output(count)?, output_array(buffers, capacity_buffers)?);
        let (index, query) = (Index::from_handle(index)?, Query::from_handle(query)?);
        count.write(index.scan(&to_pool(pool)?, &query, in_out(cursor.cast())?, out)?);
        Ok(())
    })
}

/// Compares the whole index with the pool, for a host's debug builds.
/// Concurrency: scans may go on; a retag meanwhile may show as a mismatch. If killed: nothing
/// changed.
/// Errors: RESCIND_ERR_MISMATCH, with `*buffer` (if not null) set to the first buffer whose update
/// is missing, or to UINT32_MAX if the index holds something that no buffer accounts for;
/// RESCIND_ERR_ARGUMENT if the pool is not the index's; RESCIND_ERR_MAGIC if `index` is not one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_index_verify(
    index: *const rescind_pool_index,
    pool: *const rescind_pool,
    buffer: *mut u32,
) -> rescind_status {
    // SAFETY: the caller vouches for its pointers.
    run(|| unsafe {
        let buffer = optional_output(buffer)?;
        Index::from_handle(index)?.verify(&to_pool(pool)?).inspect_err(|error| {
            if let Some(buffer) = buffer {
                buffer.write(error.offset().map_or(u32::MAX, |offset| offset as u32));
            }
        })
    })
}

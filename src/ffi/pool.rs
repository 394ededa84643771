//! pool: one pass over the host's descriptors finds the buffers of any mix of targets
//!
//! Describe your array in a `rescind_pool`, build a query from the targets, start a cursor, and
//! call `rescind_pool_scan` until it reports fewer buffers than fit. Buffers count from 0.
//!
//! Other threads and processes may retag buffers during a scan. Every buffer that keeps a matching
//! tag throughout is reported. One that is retagged may be reported too, so recheck each under
//! your own lock. Between calls you may evict the buffers reported, or leave them.
//!
//! Only bad arguments make these calls fail, so they are safe in a critical section. They write
//! nothing but their query, cursor and outputs: a process killed inside one harms nothing shared.

use core::ffi::c_void;

use static_assertions::{assert_eq_align, assert_eq_size, const_assert_eq};

use super::arguments::{in_out, input, input_array, output, output_array, run, take_up};
use super::status::rescind_status;
use crate::Error;
use crate::pool::{Cursor, Layout, Pool, Query, Target};

/// The offset of a field that the descriptors lack. Such a field matches any value.
pub const RESCIND_POOL_ABSENT: u32 = 0xFFFF_FFFF;
/// The block of an empty descriptor, which matches nothing.
pub const RESCIND_POOL_EMPTY_BLOCK: u32 = 0xFFFF_FFFF;

/// The kind of target that names the blocks of `fork` from `first_block` on. To truncate several
/// forks, give a target for each.
pub const RESCIND_POOL_TRUNCATE: u32 = 1;
/// The kind of target that names every block of a relation. Ignores `fork` and `first_block`.
pub const RESCIND_POOL_DROP_RELATION: u32 = 2;
/// The kind of target that names every block of `database`. Ignores the other fields.
pub const RESCIND_POOL_DROP_DATABASE: u32 = 3;

/// The most targets in one query.
pub const RESCIND_POOL_MAX_TARGETS: usize = 16_777_216;
/// This many targets always fit in RESCIND_POOL_SMALL_QUERY_BYTES.
pub const RESCIND_POOL_SMALL_QUERY_TARGETS: usize = 16;
/// The size of a query on the stack. Align it to RESCIND_ALIGNMENT.
pub const RESCIND_POOL_SMALL_QUERY_BYTES: usize = 2048;

/// Where the 32-bit fields of a tag lie in a descriptor, in bytes. The stride (at most 1 MiB) and
/// the offsets are multiples of 4. `tablespace`, `database` and `fork` may be RESCIND_POOL_ABSENT.
/// PostgreSQL's is {64, 0, 4, 8, 12, 16}.
#[repr(C)]
pub struct rescind_pool_layout {
    pub stride: u32,
    pub tablespace: u32,
    pub database: u32,
    pub relation: u32,
    pub fork: u32,
    pub block: u32,
}

/// The host's descriptor array, at its address in this process and aligned to 4 bytes. Only the
/// fields that the layout names are read.
#[repr(C)]
pub struct rescind_pool {
    pub descriptors: *const c_void,
    pub buffer_count: u32,
    pub layout: rescind_pool_layout,
}

/// Buffers to find. `kind` is RESCIND_POOL_TRUNCATE, RESCIND_POOL_DROP_RELATION or
/// RESCIND_POOL_DROP_DATABASE. All values compare as unsigned.
#[repr(C)]
pub struct rescind_pool_target {
    pub kind: u32,
    pub tablespace: u32,
    pub database: u32,
    pub relation: u32,
    pub fork: u32,
    pub first_block: u32,
}

/// A set of targets, ready to scan for.
pub struct rescind_pool_query;

/// The position of one scan. Use it with one query and one pool, from start to end.
#[repr(C)]
pub struct rescind_pool_cursor {
    /// The work so far: about how many cache lines of descriptors and index have been read.
    pub lines_read: u64,
    pub opaque: [u32; 526],
}

assert_eq_size!(rescind_pool_layout, [u32; 6]);
assert_eq_size!(rescind_pool_target, [u32; 6]);
#[cfg(target_pointer_width = "64")]
assert_eq_size!(rescind_pool, [u64; 5]);
assert_eq_size!(rescind_pool_cursor, Cursor, [u8; 2112]);
assert_eq_align!(rescind_pool_cursor, Cursor);
const_assert_eq!(RESCIND_POOL_EMPTY_BLOCK, crate::pool::EMPTY_BLOCK);
const_assert_eq!(RESCIND_POOL_MAX_TARGETS, Query::MAX_TARGETS);
const_assert_eq!(RESCIND_POOL_SMALL_QUERY_TARGETS, Query::SMALL_TARGETS);
const_assert_eq!(RESCIND_POOL_SMALL_QUERY_BYTES, Query::SMALL_SIZE_BYTES);

#[inline(always)]
fn to_layout(layout: &rescind_pool_layout) -> Layout {
    let optional = |offset| (offset != RESCIND_POOL_ABSENT).then_some(offset);
    Layout {
        stride: layout.stride,
        tablespace: optional(layout.tablespace),
        database: optional(layout.database),
        relation: layout.relation,
        fork: optional(layout.fork),
        block: layout.block,
    }
}

fn to_target(target: &rescind_pool_target) -> Option<Target> {
    let &rescind_pool_target { kind, tablespace, database, relation, fork, first_block } = target;
    Some(match kind {
        RESCIND_POOL_TRUNCATE => {
            Target::Truncate { tablespace, database, relation, fork, first_block }
        }
        RESCIND_POOL_DROP_RELATION => Target::DropRelation { tablespace, database, relation },
        RESCIND_POOL_DROP_DATABASE => Target::DropDatabase { database },
        _ => return None,
    })
}

/// # Safety
/// `pool` is null, or describes readable descriptors.
#[inline(always)]
pub(super) unsafe fn to_pool<'a>(pool: *const rescind_pool) -> Result<Pool<'a>, Error> {
    // SAFETY: passed on to the caller.
    unsafe {
        let pool = input(pool)?;
        Pool::from_raw(pool.descriptors.cast(), pool.buffer_count, &to_layout(&pool.layout))
    }
}

/// Gives the bytes that a query of up to `target_count` targets needs: under 90 for each, plus a
/// constant. Any thread may call this.
/// Errors: RESCIND_ERR_LIMIT past RESCIND_POOL_MAX_TARGETS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_query_size(
    target_count: usize,
    size_bytes: *mut usize,
) -> rescind_status {
    run(|| {
        // SAFETY: the caller vouches for its pointer.
        unsafe { output(size_bytes) }?.write(Query::size(target_count)?);
        Ok(())
    })
}

/// Builds a query in `memory`, for pools of this layout. Targets may repeat and overlap, and are
/// not needed afterwards. The memory may be used again for the next query; with too little for all
/// your targets, scan for them in several queries.
/// Concurrency: nothing else may use `memory` meanwhile. If killed: build it again.
/// Errors: RESCIND_ERR_ARGUMENT for a bad layout or kind; RESCIND_ERR_TOO_SMALL; RESCIND_ERR_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_query_init(
    memory: *mut c_void,
    size_bytes: usize,
    layout: *const rescind_pool_layout,
    targets: *const rescind_pool_target,
    target_count: usize,
    query: *mut *mut rescind_pool_query,
) -> rescind_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe {
        take_up(memory, size_bytes, query, |region| {
            let layout = to_layout(input(layout)?);
            region.require(Query::size(target_count)?)?;
            let targets = input_array(targets, target_count)?.iter().map(to_target);
            if targets.clone().any(|target| target.is_none()) {
                return Err(Error::argument("a target has an unknown kind"));
            }
            Query::build(region, &layout, target_count, targets.flatten())
        })
    }
}

/// Uses a query that another process built, so that workers can split a pass.
/// Concurrency: may run beside scans.
/// Errors: RESCIND_ERR_MAGIC, RESCIND_ERR_VERSION, RESCIND_ERR_TOO_SMALL, RESCIND_ERR_DAMAGED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_query_attach(
    memory: *mut c_void,
    size_bytes: usize,
    query: *mut *mut rescind_pool_query,
) -> rescind_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { take_up(memory, size_bytes, query, Query::attach) }
}

/// Starts a scan of the buffers from `first_buffer` up to, but not including, `end_buffer`. The
/// part past the end of the pool is ignored, so 0 and UINT32_MAX name the whole of any pool.
/// Concurrency: one caller per cursor.
/// Errors: RESCIND_ERR_ARGUMENT if `first_buffer` is greater than `end_buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_cursor_init(
    cursor: *mut rescind_pool_cursor,
    first_buffer: u32,
    end_buffer: u32,
) -> rescind_status {
    run(|| {
        if first_buffer > end_buffer {
            return Err(Error::argument("the range ends before it begins"));
        }
        // SAFETY: the caller vouches for its pointer, and any bytes are a cursor.
        unsafe { in_out(cursor.cast::<Cursor>()) }?.restart(first_buffer, end_buffer);
        Ok(())
    })
}

/// Writes the next matching buffers to `buffers`, ascending and each once, and their number to
/// `*count`. Fewer than `capacity_buffers` means that the scan has ended; further calls give 0.
/// Concurrency: one caller per cursor. Any number may share a query, and retags may go on.
/// Errors: RESCIND_ERR_ARGUMENT if `capacity_buffers` is 0, or the layout is bad or has other
/// fields than the query's; RESCIND_ERR_MAGIC if `query` is not one; RESCIND_ERR_STATE if the
/// cursor was not initialised, or is in use by an index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_pool_scan(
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
        let query = Query::from_handle(query)?;
        count.write(to_pool(pool)?.scan(&query, in_out(cursor.cast())?, out)?);
        Ok(())
    })
}

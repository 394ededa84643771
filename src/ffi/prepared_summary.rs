//! prepared: promotion, and lines for your log
//!
//! The table's rules of concurrency, and its errors, apply to each call that takes one.

use core::ffi::c_char;
use core::fmt::{self, Write};

use static_assertions::assert_eq_size;

use super::arguments::{input, output, output_array, run};
use super::prepared::{entry_in, rescind_prepared, rescind_prepared_entry};
use super::status::rescind_status;
use crate::prepared::{Summary, Table};
use crate::{Error, ErrorKind};

/// Room for any line that a `rescind_prepared_format_*` call writes, with its NUL.
pub const RESCIND_PREPARED_LINE_BYTES: usize = 1024;

/// The counts of a table, and what it holds back.
#[repr(C)]
pub struct rescind_prepared_summary {
    /// All entries.
    pub count: u64,
    /// Those that are spilled.
    pub spilled: u64,
    /// Those that are reserved. The rest are in the log.
    pub reserved: u64,
    /// The least xid of any entry; UINT64_MAX if there is none.
    pub oldest_xid: u64,
    /// The least start of any logged or offered entry; UINT64_MAX if there is none.
    pub oldest_position: u64,
}

assert_eq_size!(rescind_prepared_summary, [u64; 5]);

/// The part of a C buffer that is still unwritten.
struct Text<'a>(&'a mut [u8]);

impl Write for Text<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let next = self.0.split_off_mut(..text.len()).ok_or(fmt::Error)?;
        next.copy_from_slice(text.as_bytes());
        Ok(())
    }
}

fn write_line(line: &mut [u8], value: impl fmt::Display) -> Result<(), Error> {
    if line.len() < RESCIND_PREPARED_LINE_BYTES {
        return Err(ErrorKind::TooSmall.into());
    }
    write!(Text(line), "{value}\0").map_err(|_| ErrorKind::TooSmall.into())
}

/// Writes every xid in log order, for promotion: by start and then by xid, with reserved entries
/// last. It takes O(n log n) time. `*count` receives the number of entries, also when the array is
/// too small, so a `capacity` of 0 counts them in constant time. Errors: RESCIND_ERR_TOO_SMALL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_list(
    table: *const rescind_prepared,
    xids: *mut u64,
    capacity: usize,
    count: *mut usize,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let table = Table::from_handle(table)?;
        output(count)?.write(table.count()?);
        table.list(output_array(xids, capacity)?).map(drop)
    })
}

/// Sums up the table, in one pass over the slots that have ever been used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_summarize(
    table: *const rescind_prepared,
    summary: *mut rescind_prepared_summary,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let found = Table::from_handle(table)?.summarize()?;
        output(summary)?.write(rescind_prepared_summary {
            count: found.count as u64,
            spilled: found.spilled as u64,
            reserved: found.reserved as u64,
            oldest_xid: found.oldest_xid.unwrap_or(u64::MAX),
            oldest_position: found.oldest_position.unwrap_or(u64::MAX),
        });
        Ok(())
    })
}

/// Writes a line for your log, such as "3 prepared transactions: 1 spilled, 2 in the log". Any
/// thread may call this. Errors: RESCIND_ERR_TOO_SMALL below RESCIND_PREPARED_LINE_BYTES.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_format_summary(
    summary: *const rescind_prepared_summary,
    line: *mut c_char,
    size_bytes: usize,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe {
        let summary = input(summary)?;
        let counts = Summary {
            count: summary.count as usize,
            spilled: summary.spilled as usize,
            reserved: summary.reserved as usize,
            ..Summary::default()
        };
        write_line(output_array(line.cast(), size_bytes)?, counts)
    })
}

/// Writes a line about one entry, for a debug level: its full xid, its GID escaped to printable
/// ASCII, and where its state is. Any thread may call this. Errors: RESCIND_ERR_TOO_SMALL below
/// RESCIND_PREPARED_LINE_BYTES; RESCIND_ERR_GID_TOO_LONG.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_prepared_format_entry(
    entry: *const rescind_prepared_entry,
    line: *mut c_char,
    size_bytes: usize,
) -> rescind_status {
    // SAFETY: the header's contract.
    run(|| unsafe { write_line(output_array(line.cast(), size_bytes)?, entry_in(entry)?) })
}

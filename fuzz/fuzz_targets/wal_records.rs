//! The PostgreSQL extension's parser of WAL records, whose results src/wal_records.c checks.

#![no_main]

// Links the C side.
use rescind_fuzz as _;

unsafe extern "C" {
    fn parse_and_check(input: *const u8, size_bytes: usize);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // SAFETY: a slice that is alive for the call.
    unsafe { parse_and_check(input.as_ptr(), input.len()) };
});

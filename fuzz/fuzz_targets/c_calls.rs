//! Sequences of C calls, which src/c_calls.c draws from the input.

#![no_main]

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;

// Links the library and the C side.
use rescind_fuzz as _;

unsafe extern "C" {
    fn make_calls(root: *const c_char, input: *const u8, size_bytes: usize);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = CString::new(root.path().as_os_str().as_bytes()).unwrap();
    // SAFETY: a C string and a slice, both alive for the call.
    unsafe { make_calls(path.as_ptr(), input.as_ptr(), input.len()) };
    // Nothing was committed, and everything was drained.
    assert!(
        std::fs::read_dir(&root).unwrap().all(|entry| entry.unwrap().file_name() == ".rescind")
    );
});

//! The C ABI. These files convert arguments and hold no logic.
//!
//! Each file named in build.rs becomes a section of `include/rescind.h`: its `//!` comment
//! introduces the section, and its `///` comments are the manual.

#![allow(non_camel_case_types)]

mod arguments;
mod pool;
mod pool_index;
mod prepared;
mod prepared_checkpoint;
mod prepared_spill;
mod prepared_summary;
mod status;
mod undo;
mod undo_abort;
mod undo_recovery;
mod undo_rollback;

#[cfg(feature = "std")]
mod files;
#[cfg(feature = "std")]
mod handles;
#[cfg(feature = "std")]
mod last_error;
#[cfg(feature = "std")]
mod pages;
#[cfg(feature = "std")]
mod store;
#[cfg(feature = "std")]
mod store_async;
#[cfg(feature = "std")]
mod store_inspect;
#[cfg(feature = "std")]
mod store_transaction;
#[cfg(feature = "std")]
mod store_undo;
#[cfg(feature = "std")]
mod store_wait;
#[cfg(feature = "std")]
mod trees;

/// The core archive has no unwinder and no C library to report through, so it traps.
#[cfg(rescind_core_archive)]
#[panic_handler]
fn trap(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: the instruction raises a signal and does not return.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!("ud2", options(noreturn, nomem, nostack));
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("udf #0", options(noreturn, nomem, nostack));
    }
}

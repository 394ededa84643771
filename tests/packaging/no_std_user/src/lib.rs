//! A dependant with its own panic handler and no allocator.

#![no_std]

#[unsafe(no_mangle)]
pub extern "C" fn prepared_table_size(capacity: usize) -> usize {
    rescind::prepared::Table::size(capacity).unwrap_or(0)
}

#[panic_handler]
fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}

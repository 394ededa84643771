//! The machine: its disk, memory that processes share, locks between them, and who is alive.

mod as_owner;
mod blocks;
pub mod disk;
pub(crate) mod error;
pub(crate) mod file;
mod forks;
pub(crate) mod home;
pub(crate) mod linux;
pub(crate) mod lock;
#[cfg(all(loom, test))]
mod lock_model;
pub(crate) mod memory;
pub(crate) mod patience;
pub(crate) mod presence;
pub(crate) mod shared;

/// Locks a mutex between threads, even if its last holder panicked.
pub(crate) fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

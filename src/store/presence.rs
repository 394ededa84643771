//! Who has the store open: kernel locks on the bytes of the file `lock`, which die with their holder.
//!
//! Byte 0 is the gate, held while a process opens or closes the store. Byte N is process N.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::vec::Vec;

use super::MAX_PROCESSES;
use super::disk::{Disk, Fd, Lock, Open};
use super::error::{Doing, Result};

const FILE: &str = "lock";

type LockFiles = Vec<(Arc<dyn Disk>, Fd)>;

/// A forked child closes these, or its copies would keep a dead parent looking alive.
static LOCK_FILES: Mutex<LockFiles> = Mutex::new(Vec::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

std::thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, LockFiles>>> = const { RefCell::new(None) };
}

fn lock_files() -> MutexGuard<'static, LockFiles> {
    LOCK_FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_OVER_FORK.try_with(|held| held.replace(Some(lock_files())));
}

extern "C" fn in_parent() {
    let _ = HELD_OVER_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    if let Ok(Some(mut files)) = HELD_OVER_FORK.try_with(RefCell::take) {
        files.drain(..).for_each(|(disk, fd)| disk.close(fd));
    }
}

pub(super) struct Presence {
    disk: Arc<dyn Disk>,
    fd: Fd,
    forks: u32,
}

impl Presence {
    /// Opens the lock file, and waits for the gate.
    pub fn at_gate(disk: &Arc<dyn Disk>, dir: Fd, how: Open) -> Result<Self> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are functions that do not unwind.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let presence = {
            let mut files = lock_files();
            let fd = disk.open(dir, FILE.as_bytes(), how).doing("opening", FILE)?;
            files.push((disk.clone(), fd));
            Self { disk: disk.clone(), fd, forks: FORKS.load(Relaxed) }
        };
        presence.gate(Lock::Wait)?;
        Ok(presence)
    }

    pub fn gate(&self, how: Lock) -> Result<()> {
        self.disk.lock(self.fd, 0, how).doing("locking", FILE).map(drop)
    }

    pub fn try_take(&self, process: u32) -> Result<bool> {
        self.disk.lock(self.fd, process.into(), Lock::Try).doing("locking", FILE)
    }

    /// Only for a process other than this one.
    pub fn is_alive(&self, process: u32) -> Result<bool> {
        self.disk.is_locked(self.fd, process.into(), 1).doing("testing a lock", FILE)
    }

    pub fn is_alone(&self) -> Result<bool> {
        Ok(!self.disk.is_locked(self.fd, 1, MAX_PROCESSES as u64).doing("testing a lock", FILE)?)
    }

    #[inline]
    pub fn is_forked(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if !self.is_forked() {
            let mut files = lock_files();
            files.retain(|(disk, fd)| *fd != self.fd || !Arc::ptr_eq(disk, &self.disk));
            self.disk.close(self.fd);
        }
    }
}

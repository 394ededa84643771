//! The lock file, which a forked child must not keep.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::vec::Vec;

use super::disk::{Disk, Fd, Io, Open};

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

/// A descriptor that is closed in a forked child.
pub(super) struct Uninherited {
    disk: Arc<dyn Disk>,
    pub fd: Fd,
    forks: u32,
}

impl Uninherited {
    pub fn open(disk: &Arc<dyn Disk>, dir: Fd, name: &[u8], how: Open) -> Io<Self> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers are functions that do not unwind.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut files = lock_files();
        let fd = disk.open(dir, name, how)?;
        files.push((disk.clone(), fd));
        Ok(Self { disk: disk.clone(), fd, forks: FORKS.load(Relaxed) })
    }

    #[inline]
    pub fn is_forked(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if !self.is_forked() {
            let mut files = lock_files();
            files.retain(|(disk, fd)| *fd != self.fd || !Arc::ptr_eq(disk, &self.disk));
            self.disk.close(self.fd);
        }
    }
}

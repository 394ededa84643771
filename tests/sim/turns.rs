//! Threads that run one at a time, and may change over at every call to the disk. Whoever made them
//! chooses which is next, so a seed still replays.

use std::cell::RefCell;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use rescind::store::disk::Fd;

struct Own {
    /// Says that it has paused, and which lock file it has open.
    paused: Sender<Option<Fd>>,
    resumed: Receiver<()>,
    lock_file: Option<Fd>,
}

thread_local! {
    static OWN: RefCell<Option<Own>> = const { RefCell::new(None) };
}

/// Pauses, and says whether this is one of those threads.
pub fn offer() -> bool {
    OWN.with_borrow(|own| {
        own.as_ref()
            .map(|own| own.paused.send(own.lock_file).map(|()| own.resumed.recv()))
            .is_some()
    })
}

pub fn note_lock_file(fd: Fd) {
    OWN.with_borrow_mut(|own| own.iter_mut().for_each(|own| own.lock_file = Some(fd)));
}

/// A thread that stands for a process.
pub struct Process {
    resume: Sender<()>,
    has_paused: Receiver<Option<Fd>>,
    thread: JoinHandle<()>,
    pub lock_file: Option<Fd>,
}

impl Process {
    pub fn start(work: impl FnOnce() + Send + 'static) -> Self {
        let ((paused, has_paused), (resume, resumed)) = (channel(), channel());
        let thread = std::thread::spawn(move || {
            let _ = resumed.recv();
            OWN.set(Some(Own { paused, resumed, lock_file: None }));
            work();
        });
        Self { resume, has_paused, thread, lock_file: None }
    }

    /// Runs it to its next call, and says whether it has more to do.
    pub fn step(&mut self) -> bool {
        let _ = self.resume.send(());
        self.has_paused.recv().map(|lock_file| self.lock_file = lock_file).is_ok()
    }

    pub fn join(self) {
        self.thread.join().unwrap();
    }

    /// It never runs again.
    pub fn kill(self) {
        std::mem::forget(self);
    }
}

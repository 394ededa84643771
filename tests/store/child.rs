//! Real processes, to be killed.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use rescind::store::{Options, Store};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, waitpid};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::place::Place;

/// Dropping it kills the process.
pub struct Child(Option<Pid>);

impl Child {
    pub fn start(work: impl FnOnce()) -> Self {
        // A fork must not catch another test halfway through setting up what a process does once.
        static WARM: Once = Once::new();
        WARM.call_once(|| {
            Place::new().open().begin().unwrap().create("file", b"", 0o600).unwrap();
            // Not in the child, which may have been forked while another test's panic held the hook.
            let (parent, usual) = (getpid(), std::panic::take_hook());
            std::panic::set_hook(Box::new(move |panic| match getpid() == parent {
                true => usual(panic),
                false => drop(rustix::io::write(
                    std::io::stderr().as_fd(),
                    format!("child {panic}\n").as_bytes(),
                )),
            }));
        });
        // SAFETY: the child runs only `work`, and leaves without returning into the test.
        unsafe {
            let pid = libc::fork();
            assert!(pid >= 0);
            if pid == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
            }
            Self(Pid::from_raw(pid))
        }
    }

    /// Starts it as process 1 of a PID namespace of its own, as a container would.
    pub fn contained(work: impl FnOnce()) -> Self {
        let own = std::fs::File::open("/proc/thread-self/ns/pid").unwrap();
        // SAFETY: no descriptor table is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWPID) }.unwrap();
        let child = Self::start(|| {
            assert_eq!(getpid(), Pid::INIT);
            work();
        });
        move_into_link_name_space(own.as_fd(), None).unwrap();
        child
    }

    pub fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> T {
        kill_process(self.0.unwrap(), Signal::STOP).unwrap();
        assert!(waitpid(self.0, WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
        let result = work();
        kill_process(self.0.unwrap(), Signal::CONT).map(|()| result).unwrap()
    }

    /// Once it has stopped for its tracer, runs it an instruction at a time, and calls `look` before each.
    #[cfg(target_arch = "x86_64")]
    pub fn trace(mut self, mut look: impl FnMut()) {
        let status = loop {
            match waitpid(self.0, WaitOptions::empty()).unwrap().unwrap() {
                (pid, status) if status.stopped() => {
                    look();
                    // SAFETY: it takes no pointer.
                    unsafe {
                        libc::ptrace(libc::PTRACE_SINGLESTEP, pid.as_raw_pid(), 0usize, 0usize)
                    };
                }
                (_, status) => break status,
            }
        };
        self.0 = None;
        assert_eq!(status.exit_status(), Some(0), "the child failed");
    }

    fn status(&mut self) -> WaitStatus {
        waitpid(self.0.take(), WaitOptions::empty()).unwrap().unwrap().1
    }

    #[track_caller]
    pub fn join(mut self) {
        assert_eq!(self.status().exit_status(), Some(0), "the child failed");
    }

    #[track_caller]
    pub fn kill(mut self) {
        kill_process(self.0.unwrap(), Signal::KILL).unwrap();
        assert_eq!(
            self.status().terminating_signal(),
            Some(libc::SIGKILL),
            "the child failed before it was killed"
        );
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.0.is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok()) {
            self.status();
        }
    }
}

/// Opens the store in a process that is killed while it still holds what `work` returns.
#[track_caller]
pub fn killed_after<T>(place: &Place, options: Options, work: impl FnOnce(&Store) -> T) {
    let mut child = Child::start(|| {
        let store = rescind::open(&place.root, options).unwrap();
        let _held = work(&store);
        kill_process(getpid(), Signal::KILL).unwrap();
    });
    assert_eq!(child.status().terminating_signal(), Some(libc::SIGKILL), "the child failed");
}

/// Counters that children share with their parent.
pub fn counters<const COUNT: usize>() -> &'static [AtomicU64; COUNT] {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the memory is zeroed, aligned and never unmapped.
    unsafe {
        &*mmap_anonymous(std::ptr::null_mut(), 8 * COUNT, access, MapFlags::SHARED).unwrap().cast()
    }
}

/// Counters that any process can open.
pub fn counters_in<const COUNT: usize>(path: &std::path::Path) -> &'static [AtomicU64; COUNT] {
    let file = std::fs::File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .unwrap();
    file.set_len(8 * COUNT as u64).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the memory is within the file, aligned and never unmapped.
    unsafe {
        &*mmap(std::ptr::null_mut(), 8 * COUNT, access, MapFlags::SHARED, file, 0).unwrap().cast()
    }
}

/// The limit only turns a hang into a failure.
#[track_caller]
pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

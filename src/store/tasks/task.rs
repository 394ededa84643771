//! A future for work that goes on elsewhere.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread::{self, JoinHandle};
use std::{fmt, ptr};

use crate::ErrorKind;
use crate::os::disk::Errno;
use crate::os::error::{Error, Result};
use crate::os::locked;

/// Work that the store is doing. It needs only a `Waker`, so any executor can await it.
///
/// The work goes on whether or not the task is polled, and dropping the task does not cancel it.
#[must_use = "the work goes on, but its error would be lost"]
pub struct Task<T> {
    outcome: Arc<Mutex<Outcome<T>>>,
    pub(super) is_interrupted: Arc<AtomicBool>,
}

struct Outcome<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

pub(super) fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "a task panicked")))
}

impl<T: Send + 'static> Task<T> {
    /// A task, and the function that finishes it.
    pub(super) fn new() -> (Self, impl FnOnce(Result<T>) + Send) {
        let outcome = Arc::new(Mutex::new(Outcome { result: None, waker: None }));
        (Self { outcome: outcome.clone(), is_interrupted: Arc::default() }, move |result| {
            let mut outcome = locked(&outcome);
            outcome.result = Some(result);
            let waker = outcome.waker.take();
            drop(outcome);
            waker.into_iter().for_each(Waker::wake);
        })
    }

    pub(crate) fn finished(result: Result<T>) -> Self {
        let (task, finish) = Self::new();
        finish(result);
        task
    }

    /// Runs work that has no store yet on a thread of its own.
    pub(crate) fn detached(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let (task, finish) = Self::new();
        spawn(move || finish(caught(work)))
            .map_or_else(|error| Self::finished(Err(error)), |_| task)
    }
}

impl<T> Task<T> {
    /// Makes any wait of the task for another transaction or process, now or later, fail with
    /// `Interrupted`. Work that need not wait goes on to its end.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Relaxed);
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut outcome = locked(&self.outcome);
        outcome.result.take().map(Poll::Ready).unwrap_or_else(|| {
            outcome.waker = Some(context.waker().clone());
            Poll::Pending
        })
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

/// Starts a thread with every signal blocked, so that the host's handlers never run on it.
pub(super) fn spawn(body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    let spawned = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = thread::Builder::new().name("rescind".into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    };
    spawned.map_err(|_| Error::io(Errno::AGAIN, "starting a thread"))
}

//! Tasks, and the thread that runs them and drains in between.
//!
//! The thread starts when it is first needed. A store opened without one runs the same queue in
//! `Store::step`.

use std::boxed::Box;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::vec::Vec;
use std::{fmt, mem, ptr};

use rustix::event::{EventfdFlags, eventfd};

use super::builtin::Progress;
use super::engine::Engine;
use super::error::{Error, Result};
use crate::ErrorKind;

/// The drain leaves the first moments after an abort to the caller, who is likely to touch its keys.
const DRAIN_DELAY: Duration = Duration::from_millis(5);

/// Work that the store is doing. It needs only a `Waker`, so any executor can await it.
///
/// The work goes on whether or not the task is polled, and dropping the task does not cancel it.
#[must_use = "the work goes on, but its error would be lost"]
pub struct Task<T>(Arc<Mutex<Outcome<T>>>);

struct Outcome<T> {
    result: Option<Result<T>>,
    waker: Option<Waker>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "a task panicked")))
}

impl<T: Send + 'static> Task<T> {
    /// A task, and the function that finishes it.
    fn new() -> (Self, impl FnOnce(Result<T>) + Send) {
        let outcome = Arc::new(Mutex::new(Outcome { result: None, waker: None }));
        (Self(outcome.clone()), move |result| {
            let mut outcome = locked(&outcome);
            outcome.result = Some(result);
            let waker = outcome.waker.take();
            drop(outcome);
            waker.into_iter().for_each(Waker::wake);
        })
    }

    pub(crate) fn finished(result: Result<T>) -> Self {
        Self(Arc::new(Mutex::new(Outcome { result: Some(result), waker: None })))
    }

    /// Runs work that has no store yet on a thread of its own.
    pub(crate) fn detached(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let (task, finish) = Self::new();
        spawn(move || finish(caught(work)))
            .map_or_else(|error| Self::finished(Err(error)), |_| task)
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut outcome = locked(&self.0);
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
fn spawn(body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    let spawned = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = thread::Builder::new().name("rescind".into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    };
    spawned.map_err(|_| Error::io(super::disk::Errno::AGAIN, "starting a thread"))
}

/// A job's second half runs after the first halves of all the jobs queued with it, so that the
/// first sync among them serves them all.
type SecondHalf = Box<dyn FnOnce() + Send>;
type Job = Box<dyn FnOnce() -> Option<SecondHalf> + Send>;

pub(super) struct Queue {
    may_spawn: bool,
    state: Mutex<Waiting>,
    changed: Condvar,
    /// Keeps jobs in order when several threads call `step`.
    running: Mutex<()>,
    signal: OnceLock<OwnedFd>,
}

#[derive(Default)]
struct Waiting {
    jobs: Vec<Job>,
    drain_at: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    is_closed: bool,
}

impl Queue {
    pub fn new(may_spawn: bool) -> Self {
        Self {
            may_spawn,
            state: Mutex::default(),
            changed: Condvar::new(),
            running: Mutex::new(()),
            signal: OnceLock::new(),
        }
    }

    pub fn signal(&self) -> Result<BorrowedFd<'_>> {
        if let Some(signal) = self.signal.get() {
            return Ok(signal.as_fd());
        }
        // Readable from the start, for tasks that finished before anyone asked.
        let signal = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let signal = signal.map_err(|errno| Error::io(errno, "making an eventfd"))?;
        Ok(self.signal.get_or_init(|| signal).as_fd())
    }

    fn notify(&self) {
        if let Some(signal) = self.signal.get() {
            // It fails only when the count is at its maximum, and so readable already.
            let _ = rustix::io::write(signal, &1u64.to_ne_bytes());
        }
    }

    /// Runs the jobs that are queued, unless another caller is doing so. Says whether more wait.
    pub fn run_jobs(&self) -> bool {
        if let Ok(_in_order) = self.running.try_lock() {
            let jobs = mem::take(&mut locked(&self.state).jobs);
            let mut second_halves = Vec::new();
            for job in jobs {
                match job() {
                    Some(second_half) => second_halves.push(second_half),
                    None => self.notify(),
                }
            }
            for second_half in second_halves {
                second_half();
                self.notify();
            }
        }
        !locked(&self.state).jobs.is_empty()
    }

    /// Finishes the queued jobs, but not the drain.
    pub fn close(&self) {
        let mut state = locked(&self.state);
        state.is_closed = true;
        let thread = state.thread.take();
        drop(state);
        self.changed.notify_one();
        match thread {
            // The worker itself runs what is left, once the job that got here returns.
            Some(thread) if thread.thread().id() == thread::current().id() => {}
            Some(thread) => drop(thread.join()),
            None => drop(self.run_jobs()),
        }
    }
}

impl Engine {
    pub(crate) fn submit<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let (task, finish) = Task::new();
        let job = Box::new(move || {
            finish(caught(work));
            None
        });
        self.enqueue(job).map_or_else(|error| Task::finished(Err(error)), |()| task)
    }

    pub(super) fn submit_in_two<M: Send + 'static, T: Send + 'static>(
        self: &Arc<Self>,
        first: impl FnOnce() -> Result<M> + Send + 'static,
        second: impl FnOnce(M) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let (task, finish) = Task::new();
        let job = Box::new(move || {
            let halfway = caught(first);
            Some(Box::new(move || finish(caught(move || second(halfway?)))) as SecondHalf)
        });
        self.enqueue(job).map_or_else(|error| Task::finished(Err(error)), |()| task)
    }

    fn enqueue(self: &Arc<Self>, job: Job) -> Result<()> {
        self.check_process()?;
        let mut state = locked(&self.queue.state);
        let refused = match state.is_closed {
            true => Err(Error::new(ErrorKind::State, "the store is closed")),
            false => self.rouse(&mut state),
        };
        if refused.is_ok() {
            state.jobs.push(job);
        } else {
            // Dropping the job may abort a transaction, which comes back to the queue.
            drop(state);
        }
        refused
    }

    /// Has the worker, if there may be one, drain rescind's own records.
    pub(super) fn drain_later(self: &Arc<Self>) {
        let mut state = locked(&self.queue.state);
        if self.queue.may_spawn && !state.is_closed && state.drain_at.is_none() {
            // With no thread the records stay pending, which is safe.
            state.drain_at = self.rouse(&mut state).ok().map(|()| Instant::now() + DRAIN_DELAY);
        }
    }

    fn rouse(self: &Arc<Self>, state: &mut Waiting) -> Result<()> {
        if state.thread.is_some() {
            self.queue.changed.notify_one();
        } else if self.queue.may_spawn {
            let engine = self.clone();
            state.thread = Some(spawn(move || engine.work())?);
        }
        Ok(())
    }

    fn work(self: &Arc<Self>) {
        // Small enough that a task, or someone who needs a key, never waits long.
        let budget_records = if self.is_power { 256 } else { 64 };
        loop {
            let mut state = locked(&self.queue.state);
            let wait = state.drain_at.map(|at| at.saturating_duration_since(Instant::now()));
            if !state.jobs.is_empty() {
                drop(state);
                self.queue.run_jobs();
                state = locked(&self.queue.state);
            } else if state.is_closed {
                return;
            } else if wait != Some(Duration::ZERO) {
                drop(self.queue.changed.wait_timeout(state, wait.unwrap_or(Duration::MAX)));
                continue;
            }
            if wait == Some(Duration::ZERO) && !state.is_closed {
                state.drain_at = None;
                drop(state);
                // After an error the records stay pending, and whoever next needs them is told.
                let pause = match caught(|| self.drain_step(budget_records)) {
                    Ok(Progress::More) => Duration::ZERO,
                    Ok(Progress::Busy) => DRAIN_DELAY,
                    Ok(Progress::Finished) | Err(_) => continue,
                };
                locked(&self.queue.state).drain_at = Some(Instant::now() + pause);
            }
        }
    }
}

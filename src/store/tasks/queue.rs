//! The queue of tasks, and the threads that run them and drain in between.
//! 1. Tasks run one at a time, in order, until one is long or waits. That one *steps aside*, and
//!    another thread goes on with the queue.
//! 2. A transaction's tasks never overtake each other.
//! 3. A task of the whole store does not overtake a transaction's that has not started, unless that
//!    transaction is waiting, perhaps for this very task.
//!
//! Threads start when they are needed. A store opened without any runs the queue in `Store::step`.

use std::boxed::Box;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::vec::Vec;

use rustix::event::{EventfdFlags, eventfd};

use super::drain::Progress;
use super::task::{Task, caught, spawn};
use crate::ErrorKind;
use crate::os::error::{Error, Result};
use crate::os::locked;
use crate::os::patience::{self, Errand};

/// The drain leaves the first moments after an abort to the caller, who is likely to touch its keys.
const DRAIN_DELAY: Duration = Duration::from_millis(5);
/// A thread ends after this long with nothing to do, if another is idle too.
const LINGER: Duration = Duration::from_secs(1);

/// It may leave a second half. That goes to the back of the queue, so that the first sync among
/// the second halves serves them all.
struct Work(Box<dyn FnOnce() -> Option<Work> + Send>);

struct Job {
    serial: u64,
    xid: Option<u64>,
    is_second_half: bool,
    is_interrupted: Arc<AtomicBool>,
    work: Work,
}

struct Running {
    serial: u64,
    xid: Option<u64>,
    has_stepped_aside: bool,
    has_waited: bool,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    running: Vec<Running>,
    submitted: u64,
    drain_at: Option<Instant>,
    is_draining: bool,
    threads: Vec<JoinHandle<()>>,
    /// Threads that are starting or asleep.
    idle: usize,
    is_closed: bool,
}

impl State {
    fn is_led(&self) -> bool {
        self.running.iter().any(|running| !running.has_stepped_aside)
    }

    /// The first job, of those submitted up to `last`, that the rules let start.
    fn start_next(&mut self, last: u64) -> Option<Job> {
        let mut is_behind = false;
        let may_start = |job: &Job| match self
            .running
            .iter()
            .find(|other| other.xid.is_some() && other.xid == job.xid)
        {
            Some(earlier) => {
                is_behind |= !earlier.has_waited;
                false
            }
            None => job.serial <= last && (job.xid.is_some() || job.is_second_half || !is_behind),
        };
        let at = if self.is_led() { None } else { self.jobs.iter().position(may_start) };
        let job = self.jobs.remove(at?)?;
        self.running.push(Running {
            serial: job.serial,
            xid: job.xid,
            has_stepped_aside: false,
            has_waited: false,
        });
        Some(job)
    }
}

pub(crate) struct Queue {
    may_spawn: bool,
    drain_step: Box<dyn Fn() -> Result<Progress> + Send + Sync>,
    state: Mutex<State>,
    changed: Condvar,
    signal: OnceLock<OwnedFd>,
}

struct RunningJob {
    queue: Arc<Queue>,
    serial: u64,
    is_interrupted: Arc<AtomicBool>,
}

impl Errand for RunningJob {
    fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Relaxed)
    }

    fn step_aside(&self, is_waiting: bool) {
        let mut state = locked(&self.queue.state);
        for running in state.running.iter_mut().filter(|running| running.serial == self.serial) {
            (running.has_stepped_aside, running.has_waited) =
                (true, running.has_waited || is_waiting);
        }
        if !state.jobs.is_empty() {
            // With no thread to spare, the others wait their turn.
            let _ = self.queue.rouse(&mut state);
        }
    }
}

impl Queue {
    pub fn new(
        may_spawn: bool,
        drain_step: impl Fn() -> Result<Progress> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (state, changed, signal) = Default::default();
        Arc::new(Self { may_spawn, drain_step: Box::new(drain_step), state, changed, signal })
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

    /// Queues a task of a transaction, or with `None` of the whole store.
    pub fn submit<T: Send + 'static>(
        self: &Arc<Self>,
        xid: Option<u64>,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let (task, finish) = Task::new();
        let work = move || {
            finish(caught(work));
            None
        };
        self.enqueue(xid, task, Work(Box::new(work)))
    }

    /// `second` is the half that syncs.
    pub fn submit_in_two<M: Send + 'static, T: Send + 'static>(
        self: &Arc<Self>,
        xid: Option<u64>,
        first: impl FnOnce() -> Result<M> + Send + 'static,
        second: impl FnOnce(M) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let (task, finish) = Task::new();
        let work = move || {
            let halfway = caught(first);
            Some(Work(Box::new(move || {
                finish(caught(move || second(halfway?)));
                None
            })))
        };
        self.enqueue(xid, task, Work(Box::new(work)))
    }

    fn enqueue<T: Send + 'static>(
        self: &Arc<Self>,
        xid: Option<u64>,
        task: Task<T>,
        work: Work,
    ) -> Task<T> {
        let mut state = locked(&self.state);
        let roused = match state.is_closed {
            true => Err(Error::new(ErrorKind::State, "the store is closed")),
            false if state.is_led() && !state.threads.is_empty() => Ok(()),
            false => self.rouse(&mut state),
        };
        if let Err(error) = roused {
            // Dropping the work may abort a transaction, which comes back to the queue.
            drop(state);
            return Task::finished(Err(error));
        }
        state.submitted += 1;
        let (serial, is_interrupted) = (state.submitted, task.is_interrupted.clone());
        state.jobs.push_back(Job { serial, xid, is_second_half: false, is_interrupted, work });
        task
    }

    /// Has a thread, if there may be one, drain rescind's own records.
    pub fn drain_later(self: &Arc<Self>) {
        let mut state = locked(&self.state);
        if self.may_spawn && !state.is_closed && state.drain_at.is_none() {
            // With no thread the records stay pending, which is safe.
            let roused = if state.is_draining { Ok(()) } else { self.rouse(&mut state) };
            state.drain_at = roused.ok().map(|()| Instant::now() + DRAIN_DELAY);
        }
    }

    fn rouse(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if state.idle != 0 {
            self.changed.notify_one();
        } else if self.may_spawn {
            let queue = self.clone();
            state.threads.retain(|thread| !thread.is_finished());
            state.threads.push(spawn(move || queue.work())?);
            state.idle += 1;
        }
        Ok(())
    }

    fn run<'q>(
        self: &'q Arc<Self>,
        state: MutexGuard<'q, State>,
        job: Job,
    ) -> MutexGuard<'q, State> {
        drop(state);
        let (Job { serial, is_interrupted, work, .. }, mut rest) = (job, None);
        let errand =
            RunningJob { queue: self.clone(), serial, is_interrupted: is_interrupted.clone() };
        patience::run_errand(Rc::new(errand), || rest = work.0());
        if rest.is_none() {
            self.notify();
        }
        let mut state = locked(&self.state);
        state.running.retain(|running| running.serial != serial);
        state.jobs.extend(rest.map(|work| Job {
            serial,
            xid: None,
            is_second_half: true,
            is_interrupted,
            work,
        }));
        state
    }

    /// Runs the jobs that are queued, as far as no one else is doing so. Says whether more wait.
    pub fn run_jobs(self: &Arc<Self>) -> bool {
        let mut state = locked(&self.state);
        let last = state.submitted;
        while let Some(job) = state.start_next(last) {
            state = self.run(state, job);
        }
        if !state.jobs.is_empty() {
            let _ = self.rouse(&mut state);
        }
        !state.jobs.is_empty()
    }

    fn work(self: &Arc<Self>) {
        let mut state = locked(&self.state);
        state.idle -= 1;
        loop {
            let drain_at = state.drain_at.filter(|_| !state.is_draining && !state.is_closed);
            let wait = drain_at.map(|at| at.saturating_duration_since(Instant::now()));
            if wait == Some(Duration::ZERO) {
                state = self.drain(state);
                if state.idle != 0 {
                    continue;
                }
            }
            if let Some(job) = state.start_next(u64::MAX) {
                state = self.run(state, job);
            } else if state.is_closed {
                return;
            } else if wait != Some(Duration::ZERO) {
                let limit = wait.unwrap_or(if state.idle == 0 { Duration::MAX } else { LINGER });
                state.idle += 1;
                let (awake, slept) =
                    self.changed.wait_timeout(state, limit).unwrap_or_else(PoisonError::into_inner);
                state = awake;
                state.idle -= 1;
                if slept.timed_out()
                    && state.idle != 0
                    && state.jobs.is_empty()
                    && state.drain_at.is_none()
                {
                    return;
                }
            }
        }
    }

    fn drain<'q>(self: &'q Arc<Self>, mut state: MutexGuard<'q, State>) -> MutexGuard<'q, State> {
        (state.drain_at, state.is_draining) = (None, true);
        if !state.jobs.is_empty() && !state.is_led() {
            let _ = self.rouse(&mut state);
        }
        drop(state);
        // After an error the records stay pending, and whoever next needs them is told.
        let pause = match caught(&self.drain_step) {
            Ok(Progress::More) => Some(Duration::ZERO),
            Ok(Progress::Busy) => Some(DRAIN_DELAY),
            Ok(Progress::Finished) | Err(_) => None,
        };
        let mut state = locked(&self.state);
        state.drain_at = pause.map(|pause| Instant::now() + pause).or(state.drain_at);
        state.is_draining = false;
        state
    }

    /// Finishes the queued jobs, but not the drain.
    pub fn close(self: &Arc<Self>) {
        let mut state = locked(&self.state);
        state.is_closed = true;
        self.changed.notify_all();
        // One of the queue's own threads runs what is left, once the job that got here returns.
        if state.threads.iter().any(|thread| thread.thread().id() == thread::current().id()) {
            return;
        }
        while let Some(thread) = state.threads.pop() {
            drop(state);
            drop(thread.join());
            state = locked(&self.state);
        }
        drop(state);
        self.run_jobs();
    }
}

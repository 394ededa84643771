//! How long the call on this thread may wait, and what else ends its wait.
//!
//! A wait can arise in any layer, so the terms belong to the thread and are not handed down.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

/// The task that a worker is running.
pub(crate) trait Errand {
    fn is_interrupted(&self) -> bool;
    /// Lets the tasks behind it go ahead. With `is_waiting`, it may be waiting for one of them.
    fn step_aside(&self, is_waiting: bool);
}

/// A task steps aside once it has done this much: files changed, records undone, or 64 KB written.
const LONG_WORK: usize = 16;

std::thread_local! {
    /// `None` with no timeout.
    static TIME_LEFT: Cell<Option<Duration>> = const { Cell::new(None) };
    static WORK_DONE: Cell<usize> = const { Cell::new(0) };
    static ERRAND: RefCell<Option<Rc<dyn Errand>>> = const { RefCell::new(None) };
    static INTERRUPT: RefCell<Option<Interrupt>> = const { RefCell::new(None) };
}

type Interrupt = Rc<dyn Fn(Option<u64>) -> bool>;

/// Lets the host end this thread's waits for other transactions and processes, in any store.
///
/// A call that waits asks `interrupt` at least every 20 ms, and fails with `Interrupted` once it
/// gives true. In a wait for a key it is given the xid of the transaction in the way. It may then
/// block, so that a host can wait in its own lock manager, and may use the store, though not the
/// transaction that waits. Otherwise it must not use a store.
///
/// Returns the one that it replaces. A task has [`Task::interrupt`](crate::store::Task::interrupt).
pub fn set_interrupt(interrupt: Option<Interrupt>) -> Option<Interrupt> {
    INTERRUPT.try_with(|current| current.replace(interrupt)).ok().flatten()
}

/// Runs a call whose waits together last at most `timeout`. Zero sets no limit: such a call does
/// not wait for an owner at all.
#[inline(always)]
pub(crate) fn within<T>(timeout: Duration, call: impl FnOnce() -> T) -> T {
    struct Restore(Option<Duration>);
    impl Drop for Restore {
        fn drop(&mut self) {
            TIME_LEFT.set(self.0);
        }
    }
    let _restore = (!timeout.is_zero()).then(|| Restore(TIME_LEFT.replace(Some(timeout))));
    call()
}

pub(crate) fn time_left() -> Option<Duration> {
    TIME_LEFT.get()
}

pub(crate) fn set_time_left(time: Option<Duration>) {
    TIME_LEFT.set(time);
}

pub(crate) fn run_errand(errand: Rc<dyn Errand>, work: impl FnOnce()) {
    let (outer, _) = (ERRAND.replace(Some(errand)), WORK_DONE.take());
    work();
    ERRAND.set(outer);
}

fn errand() -> Option<Rc<dyn Errand>> {
    ERRAND.try_with(|errand| errand.borrow().clone()).ok().flatten()
}

/// Says that the call is about to sleep, and whether it may.
pub(super) fn may_wait(blocker: Option<u64>) -> bool {
    let errand = errand().inspect(|errand| errand.step_aside(true));
    let interrupt = INTERRUPT.try_with(|interrupt| interrupt.borrow().clone()).ok().flatten();
    !errand.is_some_and(|errand| errand.is_interrupted())
        && !interrupt.is_some_and(|interrupt| interrupt(blocker))
}

/// Says that the call is about to do so much work.
#[inline]
pub(crate) fn working(amount: usize) {
    let before = WORK_DONE.replace(WORK_DONE.get().saturating_add(amount));
    if before < LONG_WORK && WORK_DONE.get() >= LONG_WORK {
        errand().inspect(|errand| errand.step_aside(false));
    }
}

//! store: waiting
//!
//! By default nothing waits for another transaction: a call gives RESCIND_ERR_CONFLICT or
//! RESCIND_ERR_NOT_READY at once. With a timeout it waits first. Waiters are served in turn, and an
//! owner that dies releases them. A call may also wait for another process that holds one of the
//! store's locks, which is for long only if that process is stopped. Any wait can be interrupted.

use core::ffi::c_void;
use core::time::Duration;
use std::rc::Rc;

use super::arguments::output;
use super::handles::Handle;
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use super::store_async::{AnyTask, rescind_task, start};
use super::store_transaction::rescind_transaction;
use super::store_undo::{batch_of, rescind_batch, scope_of};

/// From now on, a call on this thread that waits asks `interrupt` at least every 20 ms, and at once
/// after a signal's handler has run. When that gives true, the call gives RESCIND_ERR_INTERRUPTED.
/// In a wait for a key, `blocker` is the xid of the transaction in the way. `interrupt` may then block, so
/// that you can wait in your own lock manager, and may use the store, though not the transaction that
/// waits. Otherwise `blocker` is 0, and it must not use a store. It must not leave by longjmp. Null
/// removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_set_interrupt(
    interrupt: Option<unsafe extern "C" fn(context: *mut c_void, blocker: u64) -> bool>,
    context: *mut c_void,
) {
    let ask = interrupt.map(|interrupt| {
        // SAFETY: the caller vouches for the function, and for the context that it is given.
        Rc::new(move |blocker: Option<u64>| unsafe { interrupt(context, blocker.unwrap_or(0)) })
            as _
    });
    crate::store::set_interrupt(ask);
}

/// Lets each later call of the transaction wait so long for the owners of its keys. It then gives
/// RESCIND_ERR_CONFLICT, or RESCIND_ERR_NOT_READY if it was waiting for a stopped process. If waiting
/// could never end, it gives RESCIND_ERR_DEADLOCK at once. The default is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_set_timeout(
    transaction: *mut rescind_transaction,
    timeout_ms: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        rescind_transaction::get_mut(transaction)?.set_timeout(Duration::from_millis(timeout_ms))
    })
}

/// Waits until no open or prepared transaction owns one of your keys, and keeps it for the next
/// `rescind_transaction_append`. That never waits itself, since its record would then be out of date:
/// reserve, settle, read, and then append.
/// Errors: RESCIND_ERR_CONFLICT once the timeout has run out; RESCIND_ERR_DEADLOCK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_reserve(
    transaction: *mut rescind_transaction,
    key: u64,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { rescind_transaction::get_mut(transaction)?.reserve(key) })
}

/// See `rescind_transaction_reserve`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_reserve_async(
    transaction: *mut rescind_transaction,
    key: u64,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let transaction = rescind_transaction::get_mut(transaction)?;
        start(task, || Ok(transaction.run_async(move |transaction| transaction.reserve(key))))
    })
}

/// `rescind_store_pull`, but waits so long for a batch that someone has not confirmed. The drain gives
/// way to a caller who needs a key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_pull_within(
    store: *const rescind_store,
    scope: u32,
    which: u64,
    budget_records: usize,
    timeout_ms: u64,
    batch: *mut rescind_batch,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (scope, timeout) = (scope_of(scope, which)?, Duration::from_millis(timeout_ms));
        output(batch)?.write(batch_of(rescind_store::get(store)?.pull_within(
            scope,
            budget_records,
            timeout,
        )?));
        Ok(())
    })
}

/// See `rescind_store_pull_within`. The poll that finds the task done fills `batch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_pull_async(
    store: *const rescind_store,
    scope: u32,
    which: u64,
    budget_records: usize,
    timeout_ms: u64,
    batch: *mut rescind_batch,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let (scope, timeout) = (scope_of(scope, which)?, Duration::from_millis(timeout_ms));
        let (task, store) = (output(task)?, rescind_store::get(store)?);
        output(batch)?.write(batch_of(None));
        let pull = store.run_async(move |store| store.pull_within(scope, budget_records, timeout));
        task.write(rescind_task::new(AnyTask::Pull(pull, batch)));
        Ok(())
    })
}

/// Makes any wait of the task, now or later, give RESCIND_ERR_INTERRUPTED. Work that need not wait goes
/// on to its end, so poll the task to learn what happened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_task_interrupt(task: *mut rescind_task) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        match rescind_task::get(task)? {
            AnyTask::Plain(task) => task.interrupt(),
            AnyTask::Pull(task, _) => task.interrupt(),
        }
        Ok(())
    })
}

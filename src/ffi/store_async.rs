//! store: without blocking
//!
//! Each `*_async` call hands the work of its namesake to the store's worker, copies its arguments,
//! and gives a task. Wait until the store's descriptor is readable, read 8 bytes from it, and poll
//! your tasks. With RESCIND_OPEN_NO_WORKER, call `rescind_store_step` instead of waiting.
//!
//! A transaction's tasks run in the order that they were made. While one is unfinished, its
//! blocking calls give RESCIND_ERR_NOT_READY. Calls that free a handle do so here too, at once. A task
//! that is long, or waits, lets other transactions' tasks go ahead, unless there is no worker.

use core::ffi::{c_int, c_void};
use core::pin::Pin;
use core::task::{Context, Poll, Waker};
use std::os::fd::AsRawFd;

use super::arguments::{input_array, output};
use super::handles::Handle;
use super::last_error::run;
use super::status::rescind_status;
use super::store::rescind_store;
use super::store_transaction::rescind_transaction;
use super::store_undo::{batch_of, rescind_batch, take_batch};
use crate::store::{Batch, Result, Savepoint, Task};

/// Work that the store is doing.
pub struct rescind_task;

impl Handle for rescind_task {
    type Value = AnyTask;
}

pub(super) enum AnyTask {
    Plain(Task<()>),
    /// With the place for its batch.
    Pull(Task<Option<Batch>>, *mut rescind_batch),
}

/// Starts work only once there is a place for its task.
pub(super) unsafe fn start(
    task: *mut *mut rescind_task,
    work: impl FnOnce() -> Result<Task<()>>,
) -> Result<()> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { output(task)? }.write(rescind_task::new(AnyTask::Plain(work()?)));
    Ok(())
}

/// An eventfd that becomes readable whenever a task finishes. The store owns it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_descriptor(
    store: *const rescind_store,
    descriptor: *mut c_int,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        output(descriptor)?.write(rescind_store::get(store)?.descriptor()?.as_raw_fd());
        Ok(())
    })
}

/// Never blocks. Once `*done` is true the task is freed, and the status is that of its work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_task_poll(
    task: *mut rescind_task,
    done: *mut bool,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let done = output(done)?.write(false);
        let context = &mut Context::from_waker(Waker::noop());
        let polled = match rescind_task::get_mut(task)? {
            AnyTask::Plain(task) => Pin::new(task).poll(context),
            AnyTask::Pull(task, place) => {
                Pin::new(task).poll(context).map_ok(|batch| place.write(batch_of(batch)))
            }
        };
        let Poll::Ready(result) = polled else { return Ok(()) };
        *done = true;
        drop(rescind_task::take(task)?);
        result
    })
}

/// Frees a task without its result. The work still goes on to its end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_task_forget(task: *mut rescind_task) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { Ok(rescind_task::take(task).map(drop)?) })
}

/// See `rescind_store_flush`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_flush_async(
    store: *const rescind_store,
    position: u64,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { start(task, || Ok(rescind_store::get(store)?.flush_async(position))) })
}

/// See `rescind_transaction_commit`. Commits that wait together share one sync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_commit_async(
    transaction: *mut rescind_transaction,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { start(task, || Ok(rescind_transaction::take(transaction)?.commit_async())) })
}

/// See `rescind_transaction_rollback`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_rollback_async(
    transaction: *mut rescind_transaction,
    wait: bool,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        start(task, || Ok(rescind_transaction::take(transaction)?.rollback_async(wait)))
    })
}

/// See `rescind_transaction_rollback_to`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_rollback_to_async(
    transaction: *mut rescind_transaction,
    savepoint: u64,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let transaction = rescind_transaction::get_mut(transaction)?;
        start(task, || {
            Ok(transaction.rollback_to_async(Savepoint::from_number(transaction.xid(), savepoint)))
        })
    })
}

/// See `rescind_transaction_prepare`. This frees the handle, so a transaction whose prepare fails is
/// rolled back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_transaction_prepare_async(
    transaction: *mut rescind_transaction,
    gid: *const c_void,
    gid_bytes: usize,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        let gid = input_array(gid.cast(), gid_bytes)?;
        start(task, || Ok(rescind_transaction::take(transaction)?.prepare_async(gid)))
    })
}

/// See `rescind_store_commit_prepared`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_commit_prepared_async(
    store: *const rescind_store,
    gid: *const c_void,
    gid_bytes: usize,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        start(task, || {
            Ok(rescind_store::get(store)?
                .commit_prepared_async(input_array(gid.cast(), gid_bytes)?))
        })
    })
}

/// See `rescind_store_rollback_prepared`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_rollback_prepared_async(
    store: *const rescind_store,
    gid: *const c_void,
    gid_bytes: usize,
    wait: bool,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe {
        start(task, || {
            Ok(rescind_store::get(store)?
                .rollback_prepared_async(input_array(gid.cast(), gid_bytes)?, wait))
        })
    })
}

/// See `rescind_batch_confirm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_batch_confirm_async(
    batch: *mut rescind_batch,
    applied: usize,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { start(task, || Ok(take_batch(batch)?.confirm_async(applied))) })
}

/// See `rescind_store_drain`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_store_drain_async(
    store: *const rescind_store,
    task: *mut *mut rescind_task,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers.
    run(|| unsafe { start(task, || Ok(rescind_store::get(store)?.drain_async())) })
}

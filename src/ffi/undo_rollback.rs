//! undo: rolling back in one call
//!
//! You say how to reach your pages, and rescind does the rest. It checks each record some way ahead
//! of applying it, and fetches its page meanwhile. Callbacks run on the calling thread, and none
//! runs while a page is locked but `unlock`.
//!
//! A callback must return: no longjmp or C++ exception may leave it. In PostgreSQL, wrap its body
//! in PG_TRY, keep the error with CopyErrorData, and return failure; ReThrowError once the rollback
//! has returned. Or give no `undo`, and apply your own records between calls.

use core::ffi::c_void;
use core::{ptr, slice};

use super::arguments::{in_out, input, optional_output, run};
use super::status::rescind_status;
use super::undo::{log_of, rescind_undo_log, rescind_undo_record, rescind_undo_walk};
use crate::undo::{Host, Progress, Record, Stopped, Walk};
use crate::{Error, ErrorKind};

/// How to reach your pages. Only `lock` is required, and only for page images.
#[repr(C)]
pub struct rescind_undo_host {
    /// Passed to each callback.
    pub context: *mut c_void,
    /// Where the page probably is, or null. It takes no lock: the address is only prefetched, so it
    /// may be stale. Without it, a rollback of pages that are not in the cache is much slower.
    pub locate: Option<unsafe extern "C" fn(context: *mut c_void, page: u64) -> *const c_void>,
    /// Locks the page, sets `*page_bytes` to its size and returns its address; or returns null to
    /// stop the call. Consecutive images of one page share a lock.
    pub lock: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            page: u64,
            page_bytes: *mut usize,
        ) -> *mut c_void,
    >,
    /// Ends a lock that succeeded.
    pub unlock: Option<unsafe extern "C" fn(context: *mut c_void, page: u64)>,
    /// Applies a record of one of your own kinds; or returns false to stop the call. Without it,
    /// such a record stops the call with RESCIND_ERR_UNDO_PENDING: take it with
    /// `rescind_undo_walk_next`, apply it, and call again.
    pub undo: Option<
        unsafe extern "C" fn(context: *mut c_void, record: *const rescind_undo_record) -> bool,
    >,
}

/// How far a call got. It is written whether or not the call succeeds.
#[repr(C)]
pub struct rescind_undo_progress {
    /// How many records this call applied.
    pub applied: usize,
    /// After an error, the position of the record that caused it or that holds the bad link; or 0.
    pub stopped_at: u64,
    /// False after an error, or if the budget ran out. The same call goes on from there.
    pub done: bool,
}

/// A host whose callbacks the caller has vouched for.
pub(super) struct Callbacks<'a>(&'a rescind_undo_host);

impl Host for Callbacks<'_> {
    type Error = Error;

    #[inline(always)]
    fn locate(&mut self, page: u64) -> *const u8 {
        // SAFETY: see the type.
        self.0.locate.map_or(ptr::null(), |locate| unsafe { locate(self.0.context, page).cast() })
    }

    #[inline(always)]
    fn lock(&mut self, page: u64) -> Result<&mut [u8], Error> {
        let (lock, mut size) = (self.0.lock.ok_or(ErrorKind::Argument)?, 0);
        // SAFETY: see the type. The host lends `size` bytes until `unlock`.
        unsafe {
            match lock(self.0.context, page, &mut size) {
                first if first.is_null() => Err(ErrorKind::Host.into()),
                first => Ok(slice::from_raw_parts_mut(first.cast(), size)),
            }
        }
    }

    #[inline(always)]
    fn unlock(&mut self, page: u64) {
        if let Some(unlock) = self.0.unlock {
            // SAFETY: see the type.
            unsafe { unlock(self.0.context, page) }
        }
    }

    #[inline(always)]
    fn undo(&mut self, record: &Record<'_>) -> Result<(), Error> {
        let (undo, record) = (self.0.undo.ok_or(ErrorKind::UndoPending)?, *record);
        // SAFETY: see the type. The two record types have one layout.
        let applied = unsafe { undo(self.0.context, (&raw const record).cast()) };
        if applied { Ok(()) } else { Err(ErrorKind::Host.into()) }
    }
}

/// The body of a call that applies records.
#[inline(always)]
pub(super) unsafe fn apply_with(
    host: *const rescind_undo_host,
    progress: *mut rescind_undo_progress,
    apply: impl FnOnce(&mut Callbacks<'_>) -> Result<Progress, Stopped<Error>>,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers and the callbacks.
    run(|| unsafe {
        let progress = optional_output(progress)?;
        let result =
            input(host).map_err(Stopped::from).and_then(|host| apply(&mut Callbacks(host)));
        let (applied, stopped_at, done) = match &result {
            Ok(progress) => (progress.applied, 0, progress.is_done),
            Err(stopped) => (stopped.applied, stopped.position, false),
        };
        if let Some(progress) = progress {
            progress.write(rescind_undo_progress { applied, stopped_at, done });
        }
        result.map(drop).map_err(|stopped| stopped.cause)
    })
}

/// Undoes a chain, newest first, down to the walk's savepoint or the chain's start. It reads at most
/// `budget_records`; pass SIZE_MAX for no limit. `progress` may be null. The log is not changed.
/// Whatever the result, `walk->head` is the newest record that was not applied.
/// If killed: roll back again from the earlier head.
/// Errors: RESCIND_ERR_HOST if a callback failed; RESCIND_ERR_DAMAGED as for
/// `rescind_undo_walk_next`; RESCIND_ERR_TOO_SMALL if an image reaches beyond its page;
/// RESCIND_ERR_UNDO_PENDING; RESCIND_ERR_ARGUMENT if `budget_records` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rescind_undo_rollback(
    log: *const rescind_undo_log,
    walk: *mut rescind_undo_walk,
    host: *const rescind_undo_host,
    budget_records: usize,
    progress: *mut rescind_undo_progress,
) -> rescind_status {
    // SAFETY: the caller vouches for the pointers, and the two walk types have one layout.
    unsafe {
        apply_with(host, progress, |host| {
            log_of(log)?.rollback(in_out(walk.cast::<Walk>())?, host, budget_records)
        })
    }
}

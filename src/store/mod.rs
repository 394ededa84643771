//! Undo and two-phase commit, made durable, for any number of threads and processes.
//!
//! [`open`](crate::open) gives a [`Store`]. A [`Transaction`] logs how to undo each change before
//! the change is made. Rollback and recovery then take constant time: each key is undone when it is
//! next touched, and a drain undoes the rest.
//!
//! Rescind undoes [file operations](crate::files) itself. Pages and other records are the host's:
//!
//! ```
//! use rescind::store::{Options, Scope};
//! use rescind::undo::{NewRecord, apply_page};
//!
//! # let root = tempfile::tempdir()?;
//! let store = rescind::open(&root, Options::default())?;
//! let mut page = *b"old";
//!
//! let mut transaction = store.begin()?;
//! let position = transaction.append(NewRecord::page_image(&7, 0, &page))?;
//! store.flush(position)?;
//! page = *b"new";
//! transaction.rollback(false)?;
//!
//! // Before page 7 is next read or changed:
//! while let Some(batch) = store.pull(Scope::Key(7), 1)? {
//!     apply_page(batch.records(), &mut page)?;
//!     batch.confirm(1)?; // once the page is durable
//! }
//! assert_eq!(&page, b"old");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod apply;
mod attach;
mod batch;
pub(crate) mod builtin;
mod checkpoint;
#[cfg(not(feature = "unstable-disk"))]
pub(crate) mod disk;
#[cfg(feature = "unstable-disk")]
#[doc(hidden)]
pub mod disk;
mod drain;
pub(crate) mod engine;
pub(crate) mod error;
mod index;
mod inspect;
pub(crate) mod lease;
mod linux;
pub(crate) mod log;
mod mappings;
mod options;
pub(crate) mod owners;
mod presence;
mod recovery;
mod replay;
mod segments;
pub(crate) mod shared;
mod transaction;
mod two_phase;
pub(crate) mod unsynced;
mod worker;
pub(crate) mod writer;

use std::boxed::Box;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::vec::Vec;

pub use batch::{Batch, Scope};
use builtin::{Builtin, Progress};
use engine::Engine;
pub use error::{Error, Result};
pub use inspect::{Counters, Described, Phase, Unfinished};
#[cfg(feature = "unstable-disk")]
#[doc(hidden)]
pub use options::Geometry;
pub use options::{Access, Durability, Options};
pub use recovery::Recovery;
use shared::Family;
pub use transaction::{Savepoint, Transaction};
pub use worker::Task;

use crate::ErrorKind;

/// The directory, in the root, that holds the store.
pub(crate) const DIRECTORY: &str = ".rescind";
/// The most transactions that may be open, prepared or undrained at once.
pub const MAX_TRANSACTIONS: usize = 4096;
/// The most times that a store may be open at once, in all processes together.
pub const MAX_PROCESSES: usize = 1024;

/// An open store. Threads may share it. A forked child must open its own.
///
/// Dropping it is [`close`](Self::close).
pub struct Store {
    pub(crate) engine: Arc<Engine>,
    recovery: Recovery,
    /// False for the handle that a task's closure sees.
    owns_worker: bool,
}

impl Store {
    pub(crate) fn open(root: &[u8], options: &Options, builtin: Box<dyn Builtin>) -> Result<Self> {
        let (engine, recovery) = Engine::attach(root, options, builtin)?;
        let engine = Arc::new(engine);
        if !engine.is_inspecting && engine.has_files_to_drain()? {
            engine.drain_later();
        }
        Ok(Self { engine, recovery, owns_worker: true })
    }

    /// What this open found.
    pub fn recovery(&self) -> Recovery {
        self.recovery
    }

    /// What an acknowledged commit survives.
    pub fn durability(&self) -> Durability {
        if self.engine.is_power { Durability::Power } else { Durability::Process }
    }

    /// Begins a transaction, and reserves the room that its abort will need.
    ///
    /// # Errors
    /// `Full` at [`MAX_TRANSACTIONS`]; `ReopenNeeded` after a failed sync.
    #[inline]
    pub fn begin(&self) -> Result<Transaction> {
        Transaction::begin(&self.engine)
    }

    /// Makes the log durable up to a position that [`Transaction::append`] returned.
    ///
    /// # Errors
    /// `OutcomeUnknown` if the sync fails; `Argument` if the log does not reach so far.
    #[inline]
    pub fn flush(&self, position: u64) -> Result<()> {
        if position > self.engine.end() {
            return Err(Error::new(
                ErrorKind::Argument,
                "the position is beyond the end of the log",
            ));
        }
        self.engine.flush(position)
    }

    /// The next of the host's pending records, at most `budget_records` of them; `None` when the
    /// scope has no more. Apply them, confirm, and pull again.
    ///
    /// # Errors
    /// `NotReady` while the records are in a batch that someone has not confirmed; `Damaged`.
    pub fn pull(&self, scope: Scope, budget_records: usize) -> Result<Option<Batch>> {
        Batch::pull_in(&self.engine, scope, budget_records)
    }

    /// Undoes every pending file operation.
    ///
    /// # Errors
    /// `Unrestored` if an inverse failed; the others have still run. `UndoPending` if the files are
    /// done and the host has records to [`pull`](Self::pull).
    pub fn drain(&self) -> Result<()> {
        self.engine.drain()?;
        if self.engine.aborted(Family::Host, true)?.is_empty() {
            Ok(())
        } else {
            Err(drain::waits_for_host())
        }
    }

    /// Runs the queued tasks, then undoes up to `budget_records` of file operations. Says whether
    /// there may be more to do. A store with no worker moves only when this is called.
    ///
    /// # Errors
    /// `Damaged`, `ReopenNeeded` or `OutcomeUnknown`. An inverse that fails is left for
    /// [`drain`](Self::drain) to report.
    pub fn step(&self, budget_records: usize) -> Result<bool> {
        self.engine.check_process()?;
        let has_tasks = self.engine.queue.run_jobs();
        Ok((budget_records != 0 && self.engine.drain_step(budget_records)? != Progress::Finished)
            || has_tasks)
    }

    /// The GIDs of the prepared transactions, oldest first.
    ///
    /// # Errors
    /// `Forked`.
    pub fn prepared(&self) -> Result<Vec<Vec<u8>>> {
        Ok(self.unfinished()?.into_iter().filter_map(|found| found.gid).collect())
    }

    /// Commits a prepared transaction.
    ///
    /// # Errors
    /// `NotFound` if none has that GID, as when another caller has just finished it;
    /// `OutcomeUnknown`.
    pub fn commit_prepared(&self, gid: &[u8]) -> Result<()> {
        self.engine.conclude(self.engine.decide(gid, true)?.0)
    }

    /// Aborts a prepared transaction. `wait` is as in [`Transaction::rollback`].
    ///
    /// # Errors
    /// Those of [`commit_prepared`](Self::commit_prepared) and of waiting.
    pub fn rollback_prepared(&self, gid: &[u8], wait: bool) -> Result<()> {
        let (engine, (xid, end)) = (&self.engine, self.engine.decide(gid, false)?);
        engine.flush(end)?;
        engine.conclude(xid)?;
        if wait {
            return engine.undo(xid, 0);
        }
        if engine.head(xid, Family::Files)? != 0 {
            engine.drain_later();
        }
        Ok(())
    }

    fn for_task(&self) -> Self {
        Self { engine: self.engine.clone(), recovery: self.recovery, owns_worker: false }
    }

    /// Runs any of the blocking methods on the store's worker.
    pub fn run_async<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let store = self.for_task();
        self.engine.submit(move || work(&store))
    }

    /// [`flush`](Self::flush). Flushes and commits that wait together share one sync.
    pub fn flush_async(&self, position: u64) -> Task<()> {
        let store = self.for_task();
        self.engine.submit_in_two(|| Ok(()), move |()| store.flush(position))
    }

    /// [`pull`](Self::pull).
    pub fn pull_async(&self, scope: Scope, budget_records: usize) -> Task<Option<Batch>> {
        self.run_async(move |store| store.pull(scope, budget_records))
    }

    /// [`drain`](Self::drain).
    pub fn drain_async(&self) -> Task<()> {
        self.run_async(Self::drain)
    }

    /// [`commit_prepared`](Self::commit_prepared). It shares its sync as a commit does.
    pub fn commit_prepared_async(&self, gid: &[u8]) -> Task<()> {
        let (gid, decider, finisher) = (gid.to_vec(), self.engine.clone(), self.engine.clone());
        self.engine.submit_in_two(
            move || decider.decide(&gid, true),
            move |(xid, _)| finisher.conclude(xid),
        )
    }

    /// [`rollback_prepared`](Self::rollback_prepared).
    pub fn rollback_prepared_async(&self, gid: &[u8], wait: bool) -> Task<()> {
        let gid = gid.to_vec();
        self.run_async(move |store| store.rollback_prepared(&gid, wait))
    }

    /// An eventfd that becomes readable whenever a task finishes, for a host that polls descriptors.
    /// Read it to clear it, and then poll the tasks.
    ///
    /// # Errors
    /// `Io` if the process has no descriptor to spare.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.engine.check_process()?;
        self.engine.queue.signal()
    }

    /// Finishes the queued tasks and stops the worker. It does not wait for a drain. Transactions
    /// and batches that outlive it keep the files open until they end.
    ///
    /// # Errors
    /// `OutcomeUnknown` or `Io` from the last checkpoint. Nothing acknowledged is lost.
    pub fn close(self) -> Result<()> {
        let engine = self.engine.clone();
        drop(self);
        Arc::into_inner(engine).map_or(Ok(()), |mut engine| engine.detach())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.engine.presence.is_forked() {
            // The worker was not forked, and may have been holding any lock: leave all as it is.
            std::mem::forget(self.engine.clone());
        } else if self.owns_worker {
            self.engine.queue.close();
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store")
            .field(&format_args!("{}", self.engine.root_path.escape_ascii()))
            .finish()
    }
}

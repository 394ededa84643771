//! A store, as its user sees it.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::vec::Vec;

use super::batch::{Batch, Scope};
use super::engine::Engine;
use super::face::{Drain, Piece};
use super::recovery::{Durability, Options, Recovery};
use super::tasks::{self, Progress, Task};
use super::transaction::Transaction;
use super::transactions::{ChainId, Family, waits_for_host};
use crate::os::error::{Error, Result};
use crate::os::patience;
use crate::{ErrorKind, Pieces};

/// Opens the store in `ROOT/.rescind`, and recovers it. The root must exist.
///
/// Recovery aborts what had no decision and undoes none of it, so it returns in constant time.
/// [`Store::drain`] waits until the files are right for every program.
///
/// # Errors
/// `Io`; `Damaged`, with the file and offset; `Version` for a newer format; `Unsupported` if the
/// kernel or file system lacks something; `Unvouched`; `State` if another process has the store
/// open at the other durability; `NotFound` if there is no store and none may be made.
pub fn open(root: impl AsRef<Path>, options: Options) -> Result<Store> {
    Ok(Store { engine: Engine::open(root.as_ref(), &options)?, owns_worker: true })
}

/// [`open`], on a thread of its own. For a store with no worker it runs at once, on this one.
pub fn open_async(root: impl AsRef<Path>, options: Options) -> Task<Store> {
    let root = root.as_ref().to_path_buf();
    if options.worker {
        Task::detached(move || open(root, options))
    } else {
        Task::finished(open(root, options))
    }
}

/// An open store. Threads may share it. A forked child must open its own.
///
/// Dropping it is [`close`](Self::close).
pub struct Store {
    pub(super) engine: Arc<Engine>,
    /// False for the handle that a task's closure sees.
    owns_worker: bool,
}

impl Store {
    pub(crate) fn pieces(&self) -> &Pieces {
        &self.engine.pieces
    }

    /// What this open found.
    pub fn recovery(&self) -> Recovery {
        self.engine.attachment.recovery
    }

    /// What an acknowledged commit survives.
    pub fn durability(&self) -> Durability {
        if self.engine.transactions().log.mode.is_power {
            Durability::Power
        } else {
            Durability::Process
        }
    }

    /// Begins a transaction, and reserves the room that its abort will need.
    ///
    /// # Errors
    /// `Full` at [`MAX_TRANSACTIONS`](super::MAX_TRANSACTIONS); `ReopenNeeded` after a failed sync.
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
        let log = &self.engine.transactions().log;
        if position > log.end() {
            return Err(Error::new(
                ErrorKind::Argument,
                "the position is beyond the end of the log",
            ));
        }
        log.flush(position)
    }

    /// The next of the host's pending records, at most `budget_records` of them; `None` when the
    /// scope has no more. Apply them, confirm, and pull again.
    ///
    /// # Errors
    /// `NotReady` while the records are in a batch that someone has not confirmed; `Damaged`.
    #[inline]
    pub fn pull(&self, scope: Scope, budget_records: usize) -> Result<Option<Batch>> {
        Batch::pull_in(&self.engine, scope, budget_records, false)
    }

    /// [`pull`](Self::pull), but waits up to `timeout` for a batch that someone has not confirmed.
    /// The drain gives way to a caller who needs a key.
    ///
    /// # Errors
    /// `NotReady` once the time has run out; `Interrupted`; `Damaged`.
    #[inline]
    pub fn pull_within(
        &self,
        scope: Scope,
        budget_records: usize,
        timeout: Duration,
    ) -> Result<Option<Batch>> {
        patience::within(timeout, || {
            Batch::pull_in(&self.engine, scope, budget_records, !timeout.is_zero())
        })
    }

    /// Undoes every pending file operation.
    ///
    /// # Errors
    /// `Unrestored` if an inverse failed; the others have still run. `UndoPending` if the files are
    /// done and the host has records to [`pull`](Self::pull).
    pub fn drain(&self) -> Result<()> {
        let transactions = self.engine.transactions();
        tasks::drain(transactions, self.pieces())?;
        if transactions.aborted(Family::Host, true)?.is_empty() {
            Ok(())
        } else {
            Err(waits_for_host())
        }
    }

    /// Removes from the store's files the bytes of every transaction that has committed or been
    /// wholly undone, and gives back the log that they took. Others may go on working meanwhile.
    /// It takes a checkpoint, unless no transaction has ended since the last call.
    ///
    /// # Errors
    /// `NotReady` if a stopped process holds it up for five seconds; `Io`; `OutcomeUnknown`.
    pub fn erase(&self) -> Result<()> {
        patience::within(Duration::from_secs(5), || {
            self.engine.transactions().log.check_writable()?;
            self.engine.transactions().tidy()?;
            self.engine.attachment.erase()?;
            self.pieces().sweep()
        })
    }

    /// Runs the queued tasks, then undoes up to `budget_records` of file operations. Says whether
    /// there may be more to do. A store with no worker moves only when this is called.
    ///
    /// # Errors
    /// `Damaged`, `ReopenNeeded` or `OutcomeUnknown`. An inverse that fails is left for
    /// [`drain`](Self::drain) to report.
    pub fn step(&self, budget_records: usize) -> Result<bool> {
        self.engine.transactions().presence.check_process()?;
        let has_tasks = self.engine.queue.run_jobs();
        Ok((budget_records != 0 && self.engine.drain_step(budget_records)? != Progress::Finished)
            || has_tasks)
    }

    /// The GIDs of the prepared transactions, oldest first.
    ///
    /// # Errors
    /// `Forked`.
    pub fn prepared(&self) -> Result<Vec<Vec<u8>>> {
        let mut ledger = self.engine.transactions().lock()?;
        let mut xids = ledger.table.xids();
        xids.sort_unstable();
        xids.into_iter().filter_map(|xid| ledger.gid_of(xid).transpose()).collect()
    }

    /// Commits a prepared transaction.
    ///
    /// # Errors
    /// `NotFound` if none has that GID, as when another caller has just finished it;
    /// `OutcomeUnknown`.
    pub fn commit_prepared(&self, gid: &[u8]) -> Result<()> {
        let (xid, decided, session) = self.engine.decide_to_commit(gid)?;
        self.engine.finish_commit(xid, Some(decided), session)
    }

    /// [`commit_prepared`](Self::commit_prepared), for a decision that is already durable in another
    /// log. It shares the store's next sync, and a power cut before that leaves the transaction
    /// prepared. So keep the decision until a later [`drain`](Self::drain) or [`step`](Self::step)
    /// has returned. A transaction that has removed or replaced files syncs at once, to free them.
    ///
    /// # Errors
    /// Those of `commit_prepared`.
    pub fn commit_prepared_lazily(&self, gid: &[u8]) -> Result<()> {
        let (xid, decided, session) = self.engine.decide_to_commit(gid)?;
        if !session.as_ref().is_some_and(|session| self.pieces().leaves_nothing(xid, session)) {
            self.engine.finish_commit(xid, Some(decided), session)?;
        }
        // The decision stands. If a slot stays, whoever next meets it frees it.
        let _ = self.engine.transactions().release_durable_commits();
        Ok(())
    }

    /// Aborts a prepared transaction. `wait` is as in [`Transaction::rollback`].
    ///
    /// # Errors
    /// Those of [`commit_prepared`](Self::commit_prepared) and of waiting.
    pub fn rollback_prepared(&self, gid: &[u8], wait: bool) -> Result<()> {
        let (engine, transactions) = (&self.engine, self.engine.transactions());
        let (xid, decided) = transactions.decide(gid, false)?;
        transactions.finish(xid, decided)?;
        match transactions.head(ChainId { xid, family: Family::Files }) {
            Ok(0) => engine.pieces.ended(xid, None, false),
            _ if !wait => engine.queue.drain_later(),
            _ => {}
        }
        if wait { engine.undo_or_defer(xid) } else { Ok(()) }
    }

    /// Another handle, which does not stop the worker when it goes.
    pub(crate) fn for_task(&self) -> Self {
        Self { engine: self.engine.clone(), owns_worker: false }
    }

    /// Runs any of the blocking methods on the store's worker.
    pub fn run_async<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let store = self.for_task();
        self.engine.queued(|queue| queue.submit(None, move || work(&store)))
    }

    /// [`flush`](Self::flush). Flushes and commits that wait together share one sync.
    pub fn flush_async(&self, position: u64) -> Task<()> {
        let store = self.for_task();
        self.engine
            .queued(|queue| queue.submit_in_two(None, || Ok(()), move |()| store.flush(position)))
    }

    /// [`pull`](Self::pull). To wait, call [`pull_within`](Self::pull_within) under `run_async`.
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
        let decide = move || decider.decide_to_commit(&gid);
        let finish =
            move |(xid, decided, session)| finisher.finish_commit(xid, Some(decided), session);
        self.engine.queued(|queue| queue.submit_in_two(None, decide, finish))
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
        self.engine.transactions().presence.check_process()?;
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
        Arc::into_inner(engine).map_or(Ok(()), |mut engine| engine.attachment.close())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.engine.transactions().presence.is_forked() {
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
            .field(&format_args!("{}", self.engine.attachment.home.root_path.escape_ascii()))
            .finish()
    }
}

//! A transaction, as its owner sees it.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard};

use super::apply::slot_of;
use super::batch::Batch;
use super::engine::Engine;
use super::error::{Error, Result};
use super::worker::Task;
use super::writer::Writer;
use crate::ErrorKind;
use crate::undo::record::FLAG_VALUE;
use crate::undo::{KIND_PAGE_IMAGE, NewRecord, Record};

/// A set of changes that commit or roll back together. Dropping it rolls back without waiting.
///
/// Each `*_async` method hands its work to the store at once. Dropping the [`Task`] cancels nothing,
/// and a transaction's tasks run in the order that they were made. While one is unfinished, the
/// blocking methods give `NotReady`.
#[must_use = "dropping a transaction rolls it back"]
pub struct Transaction {
    xid: u64,
    inner: Arc<Inner>,
    /// This is the handle that a task's closure sees.
    in_task: bool,
}

struct Inner {
    engine: Arc<Engine>,
    tasks: AtomicUsize,
    writer: Mutex<Writer>,
}

/// A point in a transaction that it can be rolled back to, any number of times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Savepoint {
    pub(crate) xid: u64,
    pub(crate) position: u64,
}

impl Transaction {
    pub(super) fn begin(engine: &Arc<Engine>) -> Result<Self> {
        let writer = Writer::begin(engine)?;
        let (xid, engine) = (writer.xid, engine.clone());
        Ok(Self {
            xid,
            inner: Arc::new(Inner { engine, tasks: 0.into(), writer: writer.into() }),
            in_task: false,
        })
    }

    #[inline]
    pub(crate) fn writer(&self) -> Result<MutexGuard<'_, Writer>> {
        self.inner.engine.check_process()?;
        if !self.in_task && self.inner.tasks.load(Acquire) != 0 {
            return Err(Error::new(
                ErrorKind::NotReady,
                "a task of this transaction is unfinished",
            ));
        }
        self.inner.writer.lock().map_err(|_| ErrorKind::Internal.into())
    }

    /// The transaction's number: never 0, and unlike that of any other unfinished one.
    pub fn xid(&self) -> u64 {
        self.xid
    }

    /// How many records a rollback would apply.
    ///
    /// # Errors
    /// `State` once the transaction has ended.
    pub fn records(&self) -> Result<u64> {
        self.writer()?.check_open()?;
        Ok(self.inner.engine.lock()?.chains()[2 * slot_of(self.xid)..][..2]
            .iter()
            .map(|chain| chain.records)
            .sum())
    }

    /// Takes the record's keys and logs how to undo a change to them. Returns a log position:
    /// [`flush`](super::Store::flush) it before the change can reach the disk. Any number of
    /// appends can share one flush.
    ///
    /// # Errors
    /// `Conflict` if an open or prepared transaction owns a key; `UndoPending` if a key must first
    /// be settled; `Io` on a full disk; `Limit` or `Argument` for a bad record.
    #[inline]
    pub fn append(&mut self, record: NewRecord<'_>) -> Result<u64> {
        record.check()?;
        let mut writer = self.writer()?;
        writer.check_usable()?;
        let covers = |newest: &Record<'_>| {
            let (start, new_start) = (newest.offset() as usize, record.offset as usize);
            let spans = start <= new_start
                && new_start + record.payload.len() <= start + newest.payload().len();
            newest.flags & FLAG_VALUE != 0
                && newest.kind() == record.kind
                && (spans || record.kind != KIND_PAGE_IMAGE)
        };
        Ok(writer.append(record, covers)?.end)
    }

    /// Marks a point to roll back to.
    ///
    /// # Errors
    /// `State` once the transaction has ended.
    pub fn savepoint(&mut self) -> Result<Savepoint> {
        let mut writer = self.writer()?;
        writer.check_usable()?;
        writer.savepoint = writer.engine.end();
        Ok(Savepoint { xid: self.xid, position: writer.savepoint })
    }

    /// Undoes everything since the savepoint, and frees the keys that only that work had taken.
    ///
    /// # Errors
    /// `UndoPending` if the host's own records are among it: [`pull`](Self::pull) them.
    /// `Unrestored` if an inverse failed: call again, or roll back. Until then the transaction
    /// takes no new work and cannot commit.
    pub fn rollback_to(&mut self, savepoint: Savepoint) -> Result<()> {
        if savepoint.xid != self.xid || savepoint.position == 0 {
            return Err(Error::new(ErrorKind::Argument, "the savepoint is another transaction's"));
        }
        self.writer()?.rollback_to(savepoint.position)
    }

    /// The host's next records for an unfinished [`rollback_to`](Self::rollback_to); `None` when
    /// there are no more.
    ///
    /// # Errors
    /// `NotReady` while an earlier batch is unconfirmed; `Damaged`.
    pub fn pull(&mut self, budget_records: usize) -> Result<Option<Batch>> {
        let writer = self.writer()?;
        writer.check_open()?;
        let Some(position) = writer.rolling_back_to else { return Ok(None) };
        Batch::pull(&writer.engine, self.xid, None, position, budget_records)
    }

    /// Commits. The host has already made its own pages as durable as the store is.
    ///
    /// # Errors
    /// `OutcomeUnknown` if a sync failed. After any other error the transaction is rolled back.
    #[inline]
    pub fn commit(self) -> Result<()> {
        self.writer()?.commit(true)
    }

    /// Aborts, which takes constant time and cannot fail. With `wait`, returns when the files are
    /// right for every program.
    ///
    /// # Errors
    /// Only from waiting: `Unrestored` if an inverse failed, or `UndoPending` if the host has
    /// records to pull.
    pub fn rollback(self, wait: bool) -> Result<()> {
        let mut writer = self.writer()?;
        writer.check_open()?;
        writer.abort(!wait);
        if wait { writer.engine.undo(self.xid, 0) } else { Ok(()) }
    }

    /// Ends this handle's part, and leaves the decision to whoever names `gid`, in any process.
    ///
    /// # Errors
    /// `DuplicateGid`, `GidTooLong` or `Io` leave the transaction open. `OutcomeUnknown`.
    pub fn prepare(&mut self, gid: &[u8]) -> Result<()> {
        let end = self.writer()?.prepare(gid)?;
        self.inner.engine.flush(end)
    }

    /// Runs any of the blocking methods on the store's worker.
    pub fn run_async<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let mut turn = self.take_turn();
        self.inner.engine.submit(move || work(&mut turn))
    }

    /// [`commit`](Self::commit). Commits that wait together share one sync.
    pub fn commit_async(self) -> Task<()> {
        let (engine, turn) = (self.inner.engine.clone(), self.take_turn());
        let (xid, finisher) = (self.xid, engine.clone());
        drop(self);
        engine.submit_in_two(move || turn.writer()?.commit(false), move |()| finisher.conclude(xid))
    }

    /// [`rollback`](Self::rollback).
    pub fn rollback_async(self, wait: bool) -> Task<()> {
        let turn = self.take_turn();
        self.inner.engine.submit(move || turn.rollback(wait))
    }

    /// [`rollback_to`](Self::rollback_to).
    pub fn rollback_to_async(&mut self, savepoint: Savepoint) -> Task<()> {
        self.run_async(move |transaction| transaction.rollback_to(savepoint))
    }

    /// [`prepare`](Self::prepare). It shares its sync as a commit does.
    pub fn prepare_async(&mut self, gid: &[u8]) -> Task<()> {
        let (turn, gid, engine) = (self.take_turn(), gid.to_vec(), self.inner.engine.clone());
        self.inner
            .engine
            .submit_in_two(move || turn.writer()?.prepare(&gid), move |end| engine.flush(end))
    }

    fn take_turn(&self) -> Self {
        self.inner.tasks.fetch_add(1, AcqRel);
        Self { xid: self.xid, inner: self.inner.clone(), in_task: true }
    }
}

impl Drop for Transaction {
    #[inline]
    fn drop(&mut self) {
        if self.in_task {
            self.inner.tasks.fetch_sub(1, AcqRel);
        }
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(&self.xid).finish()
    }
}

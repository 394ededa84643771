//! A transaction, as its owner sees it.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::batch::Batch;
use super::engine::{Engine, Session};
use super::face::{Decision, Piece};
use super::tasks::Task;
use super::transactions::{MAX_LABEL_BYTES, Writer};
use crate::os::error::{Error, Result};
use crate::os::patience;
use crate::undo::record::FLAG_VALUE;
use crate::undo::{KIND_PAGE_IMAGE, NewRecord, Record};
use crate::{ErrorKind, Pieces};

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
    work: Mutex<Work>,
    tasks: AtomicUsize,
    engine: Arc<Engine>,
}

struct Work {
    writer: Writer,
    session: Session,
    timeout: Duration,
}

struct WrittenCommit {
    decided: Option<u64>,
    session: Session,
    timeout: Duration,
}

impl WrittenCommit {
    #[inline]
    fn finish(self, engine: &Engine, xid: u64) -> Result<()> {
        let Self { decided, session, timeout } = self;
        patience::within(timeout, || engine.finish_commit(xid, decided, Some(session)))
    }
}

impl Work {
    /// Writes the commit record, or else aborts.
    #[inline]
    fn commit(&mut self, engine: &Engine) -> Result<WrittenCommit> {
        let written = (self.writer.check_usable())
            .and_then(|()| {
                engine.pieces.sync(&mut self.writer, &mut self.session, Some(Decision::Commit))
            })
            .and_then(|()| patience::within(self.timeout, || self.writer.commit()));
        let decided = written.inspect_err(|_| self.abort(engine, true))?;
        Ok(WrittenCommit {
            decided,
            session: std::mem::take(&mut self.session),
            timeout: self.timeout,
        })
    }

    /// Writes the prepare record, and returns the position that must be durable.
    fn prepare(&mut self, engine: &Engine, gid: &[u8]) -> Result<u64> {
        self.writer.check_usable()?;
        engine.pieces.sync(&mut self.writer, &mut self.session, Some(Decision::Prepare))?;
        let end = patience::within(self.timeout, || self.writer.prepare(gid))?;
        self.session = Session::default();
        Ok(end)
    }

    #[inline]
    fn abort(&mut self, engine: &Engine, is_deferred: bool) {
        // In a forked child the transaction is still the parent's.
        if self.writer.is_open() && !engine.transactions().presence.is_forked() {
            let session = std::mem::take(&mut self.session);
            match patience::within(self.timeout, || self.writer.abort()) {
                true if is_deferred => engine.queue.drain_later(),
                true => {}
                false => engine.pieces.ended(self.writer.xid(), Some(session), false),
            }
        }
    }
}

impl Drop for Inner {
    #[inline]
    fn drop(&mut self) {
        self.work.get_mut().unwrap_or_else(PoisonError::into_inner).abort(&self.engine, true);
    }
}

/// A point in a transaction that it can be rolled back to, any number of times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Savepoint {
    xid: u64,
    position: u64,
}

#[cfg(feature = "capi")]
impl Savepoint {
    /// As one number, which any other transaction reads as a position far outside the log.
    pub(crate) fn number(self) -> u64 {
        self.position ^ xxhash_rust::xxh3::xxh3_64(&self.xid.to_le_bytes())
    }

    pub(crate) fn from_number(xid: u64, number: u64) -> Self {
        Self { xid, position: Self { xid, position: number }.number() }
    }
}

impl Transaction {
    #[inline]
    pub(super) fn begin(engine: &Arc<Engine>) -> Result<Self> {
        let writer = Writer::begin(engine.transactions())?;
        let (xid, work) =
            (writer.xid(), Work { writer, session: Session::default(), timeout: Duration::ZERO });
        let inner = Arc::new(Inner { work: work.into(), tasks: 0.into(), engine: engine.clone() });
        Ok(Self { xid, inner, in_task: false })
    }

    /// Lets the piece work in the transaction, within its timeout.
    pub(crate) fn with_pieces<T>(
        &mut self,
        call: impl FnOnce(&Pieces, &mut Writer, &mut Session) -> Result<T>,
    ) -> Result<T> {
        let Work { writer, session, timeout } = &mut *self.work()?;
        patience::within(*timeout, || call(&self.inner.engine.pieces, writer, session))
    }

    #[inline(always)]
    fn work(&self) -> Result<MutexGuard<'_, Work>> {
        self.inner.engine.transactions().presence.check_process()?;
        if !self.in_task && self.inner.tasks.load(Acquire) != 0 {
            return Err(Error::new(
                ErrorKind::NotReady,
                "a task of this transaction is unfinished",
            ));
        }
        self.inner.work.lock().map_err(|_| ErrorKind::Internal.into())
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
        let (work, transactions) = (self.work()?, self.inner.engine.transactions());
        work.writer.check_open()?;
        Ok(patience::within(work.timeout, || transactions.lock())?.table.records(self.xid))
    }

    /// Lets each later call wait up to `timeout` for the owners of its keys, who are served in turn.
    /// It then fails with `Conflict`, as it does at once with the default of zero. If waiting could
    /// never end it fails with `Deadlock`. A timeout also bounds the waits for a stopped process,
    /// which then give `NotReady`.
    ///
    /// # Errors
    /// `NotReady` while a task is unfinished.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.work().map(|mut work| work.timeout = timeout)
    }

    /// Says what the transaction is for, to whoever [looks](super::Store::details) at it. Call it
    /// once, before the first change.
    ///
    /// # Errors
    /// `State` after that; `Limit` beyond [`MAX_LABEL_BYTES`]; `Argument` if it holds a zero byte.
    pub fn set_label(&mut self, label: &[u8]) -> Result<()> {
        self.introduce(label, false)
    }

    /// Names the GID in advance, as the transaction's label, so that [`prepare`](Self::prepare) need
    /// not sync the log. The price: after a power cut or a remount, the transaction is found prepared
    /// if it has anything to undo, even if it never got so far. So commit it then only if your own
    /// log says that `prepare` had returned. One that has nothing to undo may be forgotten.
    ///
    /// # Errors
    /// Those of [`set_label`](Self::set_label), whose place it takes.
    pub fn declare_gid(&mut self, gid: &[u8]) -> Result<()> {
        self.introduce(gid, true)
    }

    fn introduce(&mut self, label: &[u8], is_gid: bool) -> Result<()> {
        if label.len() > MAX_LABEL_BYTES {
            let cause = std::format!("a label has at most {MAX_LABEL_BYTES} bytes");
            return Err(Error::new(ErrorKind::Limit, cause));
        } else if label.contains(&0) {
            return Err(Error::new(ErrorKind::Argument, "a label holds a zero byte"));
        }
        let introduce = |writer: &mut Writer| {
            writer.check_usable().and_then(|()| writer.introduce_as(label, is_gid))
        };
        match self.with_pieces(|_, writer, _| introduce(writer))? {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::State, "a label comes before the first change")),
        }
    }

    /// Waits until no open or prepared transaction owns one of the host's keys, and keeps it for
    /// this one's next [`append`](Self::append). That never waits itself, since its record would
    /// then be out of date: reserve, settle, read, and then append.
    ///
    /// # Errors
    /// `Conflict` once the [timeout](Self::set_timeout) has run out; `Deadlock`; `Interrupted`.
    pub fn reserve(&mut self, key: u64) -> Result<()> {
        self.with_pieces(|_, writer, _| writer.check_usable().and_then(|()| writer.reserve(key)))
    }

    /// Takes the record's keys and logs how to undo a change to them. Returns a log position:
    /// [`flush`](crate::store::Store::flush) it before the change can reach the disk. Any number of
    /// appends can share one flush.
    ///
    /// # Errors
    /// `Conflict` if an open or prepared transaction owns a key; `UndoPending` if a key must first
    /// be settled; `Io` on a full disk; `Limit` or `Argument` for a bad record.
    #[inline]
    pub fn append(&mut self, record: NewRecord<'_>) -> Result<u64> {
        record.check()?;
        let Work { writer, timeout, .. } = &mut *self.work()?;
        writer.check_usable()?;
        let covers = |newest: &Record<'_>| {
            let (start, new_start) = (newest.offset() as usize, record.offset as usize);
            let spans = start <= new_start
                && new_start + record.payload.len() <= start + newest.payload().len();
            newest.flags & FLAG_VALUE != 0
                && newest.kind() == record.kind
                && (spans || record.kind != KIND_PAGE_IMAGE)
        };
        Ok(patience::within(*timeout, || writer.append(record, covers))?.end)
    }

    /// Marks a point to roll back to.
    ///
    /// # Errors
    /// `State` once the transaction has ended.
    pub fn savepoint(&mut self) -> Result<Savepoint> {
        let (writer, log) = (&mut self.work()?.writer, &self.inner.engine.transactions().log);
        let position = writer.check_usable().map(|()| log.end())?;
        writer.set_savepoint(position);
        Ok(Savepoint { xid: self.xid, position })
    }

    /// Undoes everything since the savepoint, and frees the keys that only that work had taken.
    ///
    /// # Errors
    /// `UndoPending` if the host's own records are among it: [`pull`](Self::pull) them.
    /// `Unrestored` if an inverse failed: call again, or roll back. Until then the transaction
    /// takes no new work and cannot commit.
    pub fn rollback_to(&mut self, savepoint: Savepoint) -> Result<()> {
        let (store, position) = (
            self.inner.engine.face(),
            if savepoint.xid == self.xid { savepoint.position } else { 0 },
        );
        self.with_pieces(|pieces, writer, session| {
            store.roll_back_to(pieces, writer, session, position)
        })
    }

    /// The host's next records for an unfinished [`rollback_to`](Self::rollback_to); `None` when
    /// there are no more.
    ///
    /// # Errors
    /// `NotReady` while an earlier batch is unconfirmed; `Damaged`.
    pub fn pull(&mut self, budget_records: usize) -> Result<Option<Batch>> {
        let writer = &self.work()?.writer;
        writer.check_open()?;
        let Some(position) = writer.rolling_back_to() else { return Ok(None) };
        Batch::pull(&self.inner.engine, self.xid, None, position, budget_records, false)
    }

    /// Commits. The host has already made its own pages as durable as the store is.
    ///
    /// # Errors
    /// `OutcomeUnknown` if a sync failed. After any other error the transaction is rolled back.
    #[inline]
    pub fn commit(self) -> Result<()> {
        self.work()?.commit(&self.inner.engine)?.finish(&self.inner.engine, self.xid)
    }

    /// Aborts, which takes constant time and cannot fail. With `wait`, returns when the files are
    /// right for every program.
    ///
    /// # Errors
    /// Only from waiting: `Unrestored` if an inverse failed, or `UndoPending` if the host has
    /// records to pull.
    pub fn rollback(self, wait: bool) -> Result<()> {
        let (mut work, engine) = (self.work()?, &self.inner.engine);
        work.writer.check_open()?;
        work.abort(engine, !wait);
        if wait {
            patience::within(work.timeout, || engine.undo_or_defer(self.xid))
        } else {
            Ok(())
        }
    }

    /// Ends this handle's part, and leaves the decision to whoever names `gid`, in any process.
    ///
    /// # Errors
    /// `DuplicateGid`, `GidTooLong` or `Io` leave the transaction open. `OutcomeUnknown`.
    pub fn prepare(&mut self, gid: &[u8]) -> Result<()> {
        let end = self.work()?.prepare(&self.inner.engine, gid)?;
        self.inner.engine.transactions().log.flush(end)
    }

    /// Runs any of the blocking methods on the store's worker.
    pub fn run_async<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        let mut turn = self.take_turn();
        self.inner.engine.queued(|queue| queue.submit(Some(self.xid), move || work(&mut turn)))
    }

    /// [`commit`](Self::commit). Commits that wait together share one sync.
    pub fn commit_async(self) -> Task<()> {
        let (engine, turn) = (self.inner.engine.clone(), self.take_turn());
        let (xid, finisher) = (self.xid, engine.clone());
        drop(self);
        let write = move || turn.work()?.commit(&turn.inner.engine);
        let finish = move |commit: WrittenCommit| commit.finish(&finisher, xid);
        engine.queued(|queue| queue.submit_in_two(Some(xid), write, finish))
    }

    /// [`rollback`](Self::rollback).
    pub fn rollback_async(self, wait: bool) -> Task<()> {
        let turn = self.take_turn();
        self.inner.engine.queued(|queue| queue.submit(Some(self.xid), move || turn.rollback(wait)))
    }

    /// [`rollback_to`](Self::rollback_to).
    pub fn rollback_to_async(&mut self, savepoint: Savepoint) -> Task<()> {
        self.run_async(move |transaction| transaction.rollback_to(savepoint))
    }

    /// [`prepare`](Self::prepare). It shares its sync as a commit does.
    pub fn prepare_async(&mut self, gid: &[u8]) -> Task<()> {
        let (turn, gid, engine) = (self.take_turn(), gid.to_vec(), self.inner.engine.clone());
        let write = move || turn.work()?.prepare(&turn.inner.engine, &gid);
        let finish = move |end| engine.transactions().log.flush(end);
        self.inner.engine.queued(|queue| queue.submit_in_two(Some(self.xid), write, finish))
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

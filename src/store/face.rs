//! The store as the pieces built on it see it, and what it asks of them.
//!
//! A piece imports nothing else of the store's insides. The store knows a piece only by [`Piece`]:
//! the crate's root says which type that is.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::vec::Vec;

pub(crate) use super::recovery::Holdings;
use super::tasks::Queue;
pub(crate) use super::tasks::{Drain, Progress};
pub(crate) use super::transactions::{
    Appended, Blocked, FIRST_FILE_KIND, Family, Lease, Leasing, Need, Owner, Reader, Stage, Writer,
    Writes,
};
use super::transactions::{ChainId, Transactions};
use crate::ErrorKind;
use crate::os::disk::{Errno, Fd, Io, Reach};
use crate::os::error::{Doing, Error, Result};
use crate::os::home::Home;
use crate::os::locked;
use crate::undo::Record;

/// For a lease that was still busy when the call's timeout ran out.
pub(crate) fn waited_too_long() -> Error {
    Error::new(
        ErrorKind::NotReady,
        "another process has been undoing the transaction for the whole timeout",
    )
}

/// How a transaction is about to be decided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Decision {
    Commit,
    Prepare,
}

/// What disk is held for.
pub(crate) enum Holder<'r> {
    Record(&'r Record<'r>),
    Transaction(u64),
    /// All of the store's directory.
    Store,
}

/// The owner of the records that rescind undoes itself.
pub(crate) trait Piece: Drain + Holdings + Send + Sync + Sized {
    /// What it keeps for an open transaction.
    type Session: Default + Send;

    /// `root` is as the caller gave it.
    fn attach(store: Face, root: &Path, is_new: bool) -> Result<Self>;

    /// Makes the transaction's changes so far durable.
    fn sync(
        &self,
        writer: &mut Writer,
        session: &mut Self::Session,
        decision: Option<Decision>,
    ) -> Result<()>;

    /// The records from this position on are about to be undone.
    fn forget_from(&self, session: &mut Self::Session, position: u64);

    /// For a prepared transaction that is about to commit, the session that `ended` needs, if any.
    fn adopt(&self, gid: &[u8]) -> Result<Option<Self::Session>>;

    /// Whether `ended` would have nothing to do for that session.
    fn leaves_nothing(&self, xid: u64, session: &Self::Session) -> bool;

    /// Removes what a transaction kept for its undo, now that it has committed or has nothing to
    /// undo. The session is missing if the transaction was prepared.
    fn ended(&self, xid: u64, session: Option<Self::Session>, has_committed: bool);

    /// A record, for people: what it undoes, and the path concerned.
    fn describe(&self, record: &Record<'_>) -> Result<(&'static str, Vec<u8>)>;

    /// The disk that what the piece keeps takes.
    fn held_bytes(&self, of: Holder<'_>) -> Result<u64>;

    /// Whether some process has found that an aborted transaction's undo fails.
    fn is_stuck(&self, xid: u64) -> bool;
}

/// Everything here is about the chains and keys of the `Files` family.
pub(crate) struct Face {
    home: Arc<Home>,
    transactions: Arc<Transactions>,
    at_the_gate: Mutex<()>,
    queue: Option<LaterQueue>,
}

/// The queue is made after the piece.
pub(super) type LaterQueue = Arc<OnceLock<Weak<Queue>>>;

const FAMILY: Family = Family::Files;

impl Face {
    pub(super) fn new(
        home: Arc<Home>,
        transactions: Arc<Transactions>,
        queue: Option<LaterQueue>,
    ) -> Self {
        Self { home, transactions, at_the_gate: Mutex::new(()), queue }
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn is_power(&self) -> bool {
        self.transactions.log.mode.is_power
    }

    /// Seeds the keys.
    pub fn salt(&self) -> u64 {
        self.transactions.log.mode.salt
    }

    /// The log's birth time, which a copy of the store does not share.
    pub fn born(&self) -> Result<u64> {
        let log = self.transactions.log.file();
        Ok(self.home.disk.stat(log.fd, b"").doing("reading", super::log::FILE)?.born)
    }

    /// No record may be larger than half of this.
    pub fn segment_bytes(&self) -> u64 {
        self.transactions.log.segment_bytes()
    }

    pub fn check_writable(&self) -> Result<()> {
        self.transactions.log.check_writable()
    }

    /// Where the next record goes.
    pub fn end(&self) -> u64 {
        self.transactions.log.end()
    }

    pub fn flush(&self, position: u64) -> Result<()> {
        self.transactions.log.flush(position)
    }

    /// A failure stops the store, as one of its own would.
    pub fn sync(&self, fd: Fd, reach: Reach) -> Result<()> {
        self.transactions.log.sync(fd, reach)
    }

    /// A failure stops nothing, until it is passed to [`fail_sync`](Self::fail_sync).
    pub fn try_to_sync(&self, fd: Fd, reach: Reach) -> Io<()> {
        self.transactions.log.try_to_sync(fd, reach)
    }

    /// Stops the store, since a change may never reach the disk.
    pub fn fail_sync(&self, errno: Errno) -> Error {
        self.transactions.log.fail_sync(errno)
    }

    pub fn writes(&self) -> &Writes {
        &self.transactions.writes
    }

    /// Runs `work` while no other caller does, and no process opens or closes the store.
    pub fn exclusively<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _one_thread = locked(&self.at_the_gate);
        let gate = &self.transactions.presence.gate;
        let result = gate.take().and_then(|()| work());
        gate.release().and(result)
    }

    /// The sole right to sort out the trees that were taken back. Its holder waits for nothing.
    pub fn turn_to_sift(&self) -> Result<impl Sized> {
        self.transactions.presence.gate.take_turn()
    }

    /// Leaves the clearing up after an ended transaction to the worker, if there is one.
    pub fn sweep_later(&self) {
        if let Some(queue) = self.queue.as_ref().and_then(|queue| queue.get()?.upgrade()) {
            queue.drain_later();
        }
    }

    /// Changes before any key is seen to be free again.
    pub fn releases(&self) -> u64 {
        self.transactions.releases(FAMILY)
    }

    /// `asker` is the caller's open transaction.
    pub fn owner(&self, key: u64, asker: Option<u64>) -> Result<Option<Owner>> {
        self.transactions.owner(key, FAMILY, asker)
    }

    pub fn unfinished(&self) -> Result<Vec<u64>> {
        Ok(self.transactions.lock()?.table.xids())
    }

    /// The unfinished transactions. One whose process has died may still show as open.
    pub fn stages(&self) -> Result<Vec<(u64, Stage)>> {
        let table = &mut self.transactions.lock()?.table;
        Ok(table.xids().into_iter().map(|xid| (xid, table.stage(xid))).collect())
    }

    pub fn prepared_as(&self, gid: &[u8]) -> Result<Option<u64>> {
        self.transactions.lock()?.xid_of(gid)
    }

    /// False only if no unfinished transaction has announced the key. It takes no lock.
    pub fn may_be_announced(&self, key: u64) -> bool {
        self.transactions.may_be_taken(key, FAMILY)
    }

    /// Its holder waits for no key and no lease.
    pub fn latch(&self, key: u64) -> Result<impl Sized> {
        self.transactions.latch(key)
    }

    /// A transaction of the piece's own.
    pub fn begin(&self) -> Result<Writer> {
        Writer::begin(&self.transactions)
    }

    /// Frees the slot of such a transaction, at the position that its commit gave.
    pub fn finish(&self, xid: u64, decided: u64) -> Result<()> {
        self.transactions.finish(xid, decided)
    }

    /// The prepared and the aborted transactions that have records.
    pub fn unattended(&self) -> Result<Vec<u64>> {
        let table = &mut self.transactions.lock()?.table;
        let mut xids = table.check_on_all()?;
        xids.retain(|&xid| {
            matches!(table.stage(xid), Stage::PREPARED | Stage::ABORTED)
                && table.chain(ChainId { xid, family: FAMILY }).head != 0
        });
        Ok(xids)
    }

    /// The head of a transaction's chain, unless it is known to have made all of its changes and
    /// undone none.
    pub fn head_if_cut_short(&self, xid: u64) -> Result<Option<u64>> {
        let mut ledger = self.transactions.lock()?;
        let is_whole = ledger.table.stage(xid) != Stage::ABORTED && !ledger.is_presumed(xid);
        Ok((!is_whole).then(|| ledger.table.chain(ChainId { xid, family: FAMILY }).head))
    }

    /// The aborted transactions that have records.
    pub fn aborted(&self) -> Result<Vec<u64>> {
        self.transactions.aborted(FAMILY, true)
    }

    pub fn lease(&self, xid: u64, need: Need, waits: bool) -> Result<Leasing> {
        Lease::take(&self.transactions, ChainId { xid, family: FAMILY }, need, waits)
    }

    pub fn reader(&self, xid: u64) -> Reader<'_> {
        Reader::new(&self.transactions, xid)
    }

    pub fn drain(&self, piece: &impl Drain) -> Result<()> {
        super::tasks::drain(&self.transactions, piece)
    }

    /// Takes the transaction back to a position of the log, as far as its own records go.
    pub fn roll_back_to<P: Piece>(
        &self,
        piece: &P,
        writer: &mut Writer,
        session: &mut P::Session,
        position: u64,
    ) -> Result<()> {
        let position = writer.begin_rollback_to(position)?;
        piece.sync(writer, session, None)?;
        piece.forget_from(session, position);
        super::tasks::undo(&self.transactions, piece, writer.xid(), position)
    }
}

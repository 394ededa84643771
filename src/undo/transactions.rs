//! Transactions whose fate the log itself records, with or without a tracker beside it.
//! 1. Each call changes the log and the tracker together, or neither.
//! 2. A key is freed only by the call that records the undo of its records. So the unfinished chains
//!    never overlap, and recovery may take them in any order.
//! 3. Ending a transaction and lowering its head need no room. Only a record that is settled out
//!    of turn needs some, for its mark, and each tracked record reserves that.

use core::sync::atomic::Ordering::{Relaxed, Release};

use super::host::{Host, Progress, Stopped};
use super::log::{Log, MARK_BYTES};
use super::record::{Header, KIND_MARK, NewRecord};
use super::rollback::apply_each;
use super::table::{Entry, Phase};
use super::tracker::{NOT_OPEN, Tracker, Transaction};
use super::walk::Walk;
use crate::{Error, ErrorKind};

/// A ticket holds its entry's number in 16 bits, then this, then the clock.
const TRACKED: u64 = 1 << 16;

/// A transaction's records that are still to be undone.
// C sees this layout as `rescind_undo_chain`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Chain {
    /// Whose they are.
    pub transaction: Transaction,
    /// How far their undo has got.
    pub walk: Walk,
    /// The head that the log has on record.
    pub(super) recorded: u64,
}

impl Chain {
    /// The transaction's xid.
    pub fn xid(&self) -> u64 {
        self.walk.xid
    }
}

/// A chain with no records, to fill the array that [`Log::find_unfinished`] writes to.
impl Default for Chain {
    fn default() -> Self {
        Self { transaction: Transaction(0), walk: Walk::new(0, 0, 0), recorded: 0 }
    }
}

/// These need a log from [`Log::init_recoverable`]. A transaction that begins with a tracker takes
/// the same one in every call; that tracker then serves this log alone.
impl Log<'_> {
    /// Begins a transaction. No other unfinished one should have the same `xid`.
    ///
    /// # Errors
    /// `Full` if the table or the tracker has no room. `State` if the log has no table, or the
    /// tracker has been used without this log.
    pub fn begin(
        &mut self,
        tracker: Option<&mut Tracker<'_>>,
        xid: u64,
    ) -> Result<Transaction, Error> {
        self.require_table()?;
        let at = self.state().free_entry.load(Relaxed) as usize;
        let full = Error::new(ErrorKind::Full, "every entry of the table is open or undrained");
        let entry = self.table().get(at).ok_or(full)?;
        if !entry.is_free() {
            return Err(Error::new(ErrorKind::State, "the log must first be recovered"));
        }
        let transaction = self.next_ticket(at, tracker.is_some());
        if let Some(tracker) = tracker {
            tracker.parts().adopt(transaction, xid)?;
        }
        self.state().free_entry.store(entry.next_free.load(Relaxed), Relaxed);
        entry.begin(xid, self.end());
        entry.ticket.store(transaction.0, Relaxed);
        entry.enter(Phase::Open);
        Ok(transaction)
    }

    /// Appends a record to the transaction's chain and takes its keys: both, or neither. Call it
    /// before changing them. A tracker leaves out a value record that an earlier one makes
    /// pointless, and the result is then `false`.
    ///
    /// # Errors
    /// Those of [`Self::append`] and of [`Tracker::track`].
    #[inline]
    pub fn write(
        &mut self,
        tracker: Option<&mut Tracker<'_>>,
        transaction: Transaction,
        record: NewRecord<'_>,
    ) -> Result<bool, Error> {
        record.check()?;
        let entry = self.open_entry(transaction, tracker.is_some())?;
        let (xid, head, stride) = (entry.xid(), entry.head(), record.stride(0) as u64);
        let room = match tracker {
            None => self.room(self.end(), stride, self.marks_owed())?,
            Some(tracker) => {
                let mut parts = tracker.parts();
                let owed = parts.keys_in_use() + record.keys.len() as u64;
                let room = self.room(self.end(), stride, owed);
                let position = room.map(|room| room.position);
                if !parts.track(transaction, position, record.keys, record.value_number())? {
                    return Ok(false);
                }
                self.state().marks_owed.store(owed, Relaxed);
                room?
            }
        };
        let distance = entry.hint(room.position);
        self.fill(room, Header { xid, previous: head, distance, ..Header::default() }, record);
        self.state().end.store(room.end, Release);
        self.table()[transaction.slot()].set_head(room.position);
        Ok(true)
    }

    /// Marks a point to roll back to, for [`Self::chain`].
    ///
    /// # Errors
    /// `State` unless the transaction is open with no batch out.
    pub fn savepoint(
        &mut self,
        tracker: Option<&mut Tracker<'_>>,
        transaction: Transaction,
    ) -> Result<u64, Error> {
        self.open_entry(transaction, tracker.is_some())?;
        if let Some(tracker) = tracker {
            tracker.savepoint(transaction)?;
        }
        // Odd, so that it is not mistaken for an end of the log, which no tracker knows of.
        Ok(self.end() - 1)
    }

    /// Records the commit, and frees the transaction's keys. Its changes must be durable by now.
    ///
    /// # Errors
    /// `State` if it has aborted or ended, or has a batch out. Never for lack of room.
    pub fn commit(
        &mut self,
        mut tracker: Option<&mut Tracker<'_>>,
        transaction: Transaction,
    ) -> Result<(), Error> {
        if self.entry(transaction, tracker.is_some())?.is_in(Phase::Aborted) {
            return Err(NOT_OPEN);
        }
        if let Some(tracker) = &mut tracker {
            tracker.parts().commit(transaction)?;
        }
        self.end_entry(transaction.slot());
        self.owe_marks(tracker);
        Ok(())
    }

    /// Aborts in constant time. The transaction ends once the undo of all its records is recorded:
    /// with a tracker by [`Self::confirm`], and without one by [`Self::rolled_back`].
    ///
    /// # Errors
    /// `State` unless the transaction is open. Never for lack of room.
    pub fn abort(
        &mut self,
        tracker: Option<&mut Tracker<'_>>,
        transaction: Transaction,
    ) -> Result<(), Error> {
        let entry = self.open_entry(transaction, tracker.is_some())?;
        let mut is_left = entry.head() != 0;
        if let Some(tracker) = tracker {
            let mut parts = tracker.parts();
            parts.abort(transaction)?;
            is_left = parts.head_position(transaction)?.is_some();
        }
        entry.enter(Phase::Aborted);
        if !is_left {
            self.end_entry(transaction.slot());
        }
        Ok(())
    }

    /// The transaction's records since `savepoint`, or with 0 all of them, for [`Self::rollback`].
    ///
    /// # Errors
    /// `State` if it has ended, or has aborted with a tracker, which then hands out its records.
    /// `Argument` if `savepoint` is not from [`Self::savepoint`].
    pub fn chain(&self, transaction: Transaction, savepoint: u64) -> Result<Chain, Error> {
        let entry = self.walkable_entry(transaction, transaction.0 & TRACKED != 0)?;
        if savepoint != 0 && savepoint % 8 != 7 {
            return Err(Error::argument("not a savepoint of a transaction"));
        }
        let head = entry.head();
        Ok(Chain { transaction, walk: Walk::new(entry.xid(), head, savepoint), recorded: head })
    }

    /// Records how far the undo of each chain has got, so that it is never repeated. Call it once
    /// those pages are durable, and before anything else changes them.
    ///
    /// # Errors
    /// `State` if a transaction has changed since its chain was taken; the chains before it are
    /// recorded. Never for lack of room.
    pub fn rolled_back(
        &mut self,
        mut tracker: Option<&mut Tracker<'_>>,
        chains: &mut [Chain],
    ) -> Result<(), Error> {
        for chain in chains.iter_mut().filter(|chain| chain.walk.next != chain.recorded) {
            let entry = self.walkable_entry(chain.transaction, tracker.is_some())?;
            let head = chain.walk.next;
            if (entry.xid(), entry.head()) != (chain.xid(), chain.recorded) || head > chain.recorded
            {
                return Err(Error::new(ErrorKind::State, "the chain is out of date"));
            }
            if let Some(tracker) = &mut tracker {
                tracker.parts().cut(chain.transaction, head)?;
            }
            match head == 0 && !entry.is_in(Phase::Open) {
                true => self.end_entry(chain.transaction.slot()),
                false => entry.set_head(head),
            }
            chain.recorded = head;
        }
        self.owe_marks(tracker);
        Ok(())
    }

    /// Applies a tracker's batch, in order. It needs no lock on the log or the tracker.
    ///
    /// # Errors
    /// See [`Stopped`]. A record that is another transaction's, or not pending, is never applied.
    pub fn apply<H: Host>(
        &self,
        transaction: Transaction,
        positions: &[u64],
        host: &mut H,
    ) -> Result<Progress, Stopped<H::Error>> {
        let entry = self.entry(transaction, true)?;
        let within = entry.first()..=entry.head();
        apply_each(&self.ring(), entry.xid(), within, positions, host)
    }

    /// Closes the transaction's batch, and records that its first `applied` records are undone.
    /// Call it once their pages are durable.
    ///
    /// # Errors
    /// Those of [`Tracker::confirm`]. Never for lack of room.
    pub fn confirm(
        &mut self,
        tracker: &mut Tracker<'_>,
        transaction: Transaction,
        applied: usize,
    ) -> Result<(), Error> {
        let entry = self.entry(transaction, true)?;
        let (xid, mut marks, mut end) = (entry.xid(), entry.marks(), self.end());
        let mut parts = tracker.parts();
        parts.confirm(transaction, applied, |settled| {
            let (room, keys) = (self.room(end, MARK_BYTES, 0)?, [settled]);
            self.fill(
                room,
                Header { xid, previous: marks, ..Header::default() },
                NewRecord::host(KIND_MARK, &keys, &[]),
            );
            (marks, end) = (room.position, room.end);
            Ok(())
        })?;
        let entry = &self.table()[transaction.slot()];
        match parts.head_position(transaction)? {
            None => self.end_entry(transaction.slot()),
            Some(head) if end == self.end() => entry.set_head(head),
            Some(_) => {
                // In the other order, each kill would use up room that the marks still need.
                entry.set_marks(marks);
                self.state().end.store(end, Release);
            }
        }
        self.owe_marks(Some(tracker));
        Ok(())
    }

    pub(super) fn require_table(&self) -> Result<(), Error> {
        match self.table() {
            [] => Err(Error::new(ErrorKind::State, "the log was not made recoverable")),
            _ => Ok(()),
        }
    }

    pub(super) fn next_ticket(&self, at: usize, is_tracked: bool) -> Transaction {
        let clock = self.state().clock.load(Relaxed) % (1 << 46) + 1;
        self.state().clock.store(clock, Relaxed);
        Transaction(clock << 17 | if is_tracked { TRACKED } else { 0 } | at as u64)
    }

    pub(super) fn end_entry(&self, at: usize) {
        let (entry, free) = (&self.table()[at], &self.state().free_entry);
        entry.end();
        entry.next_free.store(free.load(Relaxed), Relaxed);
        free.store(at as u32, Relaxed);
    }

    pub(super) fn owe_marks(&self, tracker: Option<&mut Tracker<'_>>) {
        if let Some(tracker) = tracker.filter(|_| !self.table().is_empty()) {
            self.state().marks_owed.store(tracker.parts().keys_in_use(), Relaxed);
        }
    }

    #[inline]
    fn entry(&self, transaction: Transaction, has_tracker: bool) -> Result<&Entry, Error> {
        let is_its = |entry: &&Entry| entry.transaction() == transaction && !entry.is_free();
        let entry = self.table().get(transaction.slot()).filter(is_its).ok_or(NOT_OPEN)?;
        if has_tracker != (transaction.0 & TRACKED != 0) {
            return Err(Error::argument("the transaction began with another tracker, or none"));
        }
        // A new check would vouch for the damage.
        self.require_sound(entry)?;
        Ok(entry)
    }

    #[inline]
    fn open_entry(&self, transaction: Transaction, has_tracker: bool) -> Result<&Entry, Error> {
        Some(self.entry(transaction, has_tracker)?)
            .filter(|entry| entry.is_in(Phase::Open))
            .ok_or(NOT_OPEN)
    }

    /// Once a tracked transaction has aborted, others may settle its keys and take them.
    fn walkable_entry(&self, transaction: Transaction, has_tracker: bool) -> Result<&Entry, Error> {
        match has_tracker {
            true => self.open_entry(transaction, true),
            false => self.entry(transaction, false),
        }
    }
}

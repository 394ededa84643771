//! Constant-time abort over any log: the aborted map, joined to the key index.
//! 1. Abort changes one word, in a slot that `begin` reserved.
//! 2. A key with a pending record is never handed to newer work.
//! 3. A record stays pending until the host confirms its inverse.
//! 4. A transaction has one batch out at a time, so no record is applied late by a second caller.

mod joined;
mod memory;

use memory::{Node, Parts, Slot};

use super::key_index::Hit;
use super::pending::{Links, Pending};
use super::record::{MAX_KEYS, check_keys};
use super::rules;
use crate::{Error, ErrorKind, Region};

const OPEN: u32 = 1;
const ABORTED: u32 = 2;

/// Remembers which records are pending on each key. Positions are the host's own numbers.
///
/// Beside a recoverable log, call the log's [`begin`](super::Log::begin), `write`, `commit`, `abort`
/// and `confirm`. The tracker's own then fail with `State`, since the log would not know of them.
#[derive(Debug)]
pub struct Tracker<'a> {
    region: Region<'a>,
}

/// A transaction in a [`Tracker`] or a recoverable [`Log`](super::Log). It stops being valid when the transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Transaction(pub(crate) u64);

impl Transaction {
    pub(super) fn slot(self) -> usize {
        (self.0 as u16).into()
    }
}

/// A point in a transaction that it can be rolled back to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Savepoint(pub(crate) u64);

/// What is left to do after an abort.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abort {
    /// The chain is within the threshold: undo it now, with [`Tracker::unwind`].
    Inline,
    /// Nothing: settling and draining will undo the chain.
    Deferred,
}

/// Records for the host to apply in order, and then to [`confirm`](Tracker::confirm).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Batch {
    /// The transaction that the records belong to.
    pub transaction: Transaction,
    /// How many positions were written. May be 0, if the budget went on settled records.
    pub count: usize,
}

/// What a [`Tracker`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Transactions that have begun, and neither committed nor aborted.
    pub open_transactions: u64,
    /// Aborted transactions that are not yet drained.
    pub aborted_transactions: u64,
    /// Records of those that are still to be applied.
    pub pending_records: u64,
    /// The lowest position that any of them may need. The log before it can be freed.
    pub oldest_position: Option<u64>,
}

impl Tracker<'_> {
    /// Begins a transaction, and reserves the room that its abort will need.
    ///
    /// # Errors
    /// `Full` if every slot is open or waiting for the drain.
    pub fn begin(&mut self, xid: u64) -> Result<Transaction, Error> {
        let parts = self.unjoined()?;
        let at = parts.state.free_slot as usize;
        let full = Error::new(ErrorKind::Full, "every transaction slot is open or undrained");
        let slot = parts.slots.get_mut(at).ok_or(full)?;
        parts.state.free_slot = slot.next_free;
        parts.state.slots_in_use = parts.state.slots_in_use.max(at as u32 + 1);
        parts.state.clock += 1;
        let ticket = parts.state.clock << 16 | at as u64;
        *slot = Slot { xid, ticket, state: OPEN, oldest_position: u64::MAX, ..Slot::default() };
        Ok(Transaction(ticket))
    }

    /// Enters the record at `position`, and takes its keys. It cannot be taken back, so first write
    /// the record, or reserve its place so that the write cannot fail. Change the keys last.
    ///
    /// A non-zero `value` names what the record restores outright, such as a whole page. If the
    /// key's newest record restores the same value and no savepoint lies between, the new one is
    /// pointless: the result is `false`, and the host leaves it out of its chain.
    ///
    /// # Errors
    /// `Conflict` if an open transaction owns a key; `UndoPending` if one must first be settled;
    /// `Full`; `State` unless the transaction is open with no batch out.
    pub fn track(
        &mut self,
        transaction: Transaction,
        position: u64,
        keys: &[u64],
        value: u32,
    ) -> Result<bool, Error> {
        check_keys(keys)?;
        self.unjoined()?.track(transaction, Ok(position), keys, value)
    }

    /// The xid of the transaction, open or aborted, that has a pending record on `key`.
    ///
    /// # Errors
    /// `Damaged` if the tracker's memory was overwritten.
    pub fn owner(&mut self, key: u64) -> Result<Option<u64>, Error> {
        let parts = self.parts();
        Ok(parts.index.find(key, |_| true)?.map(|hit| parts.slots[hit.chain].xid))
    }

    /// Marks a point to [`unwind`](Self::unwind) to.
    ///
    /// # Errors
    /// `State` unless the transaction is open with no batch out.
    pub fn savepoint(&mut self, transaction: Transaction) -> Result<Savepoint, Error> {
        let parts = self.parts();
        let at = parts.open_slot(transaction)?;
        parts.slots[at].savepoint = parts.state.last_node;
        Ok(Savepoint(parts.state.last_node + 1))
    }

    /// Ends the transaction and frees its keys, in constant time.
    ///
    /// # Errors
    /// `State` unless the transaction is open with no batch out.
    pub fn commit(&mut self, transaction: Transaction) -> Result<(), Error> {
        self.unjoined()?.commit(transaction)
    }

    /// Aborts in constant time. A chain of at most `threshold_records` is [`Abort::Inline`].
    ///
    /// # Errors
    /// `State` unless the transaction is open. Never for lack of room.
    pub fn abort(
        &mut self,
        transaction: Transaction,
        threshold_records: u64,
    ) -> Result<Abort, Error> {
        let records = self.unjoined()?.abort(transaction)?;
        Ok(if records <= threshold_records { Abort::Inline } else { Abort::Deferred })
    }

    /// The next records to apply before `key` is read or changed; `None` once it is settled.
    /// The length of `positions` is the budget.
    ///
    /// # Errors
    /// `NotReady` while another batch of the same transaction is out.
    pub fn settle(&mut self, key: u64, positions: &mut [u64]) -> Result<Option<Batch>, Error> {
        check_budget(positions)?;
        let mut parts = self.parts();
        let hit = parts.index.find(key, |chain| parts.slots[chain].state == ABORTED)?;
        hit.map(|hit: Hit| parts.offer(Pending::on_key(hit), positions)).transpose()
    }

    /// The next records of one transaction: back to a savepoint of an open one, or all of an
    /// aborted one. `None` when none is left, also once the transaction has ended.
    ///
    /// # Errors
    /// `NotReady` while another batch of the transaction is out.
    pub fn unwind(
        &mut self,
        transaction: Transaction,
        to: Option<Savepoint>,
        positions: &mut [u64],
    ) -> Result<Option<Batch>, Error> {
        check_budget(positions)?;
        let mut parts = self.parts();
        let Some(at) = parts.slot(transaction) else { return Ok(None) };
        let pending = Pending::in_chain(at, parts.index.chains[at].head, to.map_or(0, |to| to.0));
        pending.position().map(|_| parts.offer(pending, positions)).transpose()
    }

    /// The next records of any aborted transaction; `None` when all are drained. Transactions take
    /// turns, so an inverse that keeps failing holds up only its own.
    ///
    /// # Errors
    /// `NotReady` if every aborted transaction has a batch out.
    pub fn drain(&mut self, positions: &mut [u64]) -> Result<Option<Batch>, Error> {
        check_budget(positions)?;
        let mut parts = self.parts();
        let in_use = (parts.state.slots_in_use as usize).min(parts.slots.len());
        let turn = (parts.state.drain_turn as usize).min(in_use);
        let mut aborted =
            (turn..in_use).chain(0..turn).filter(|&at| parts.slots[at].state == ABORTED);
        let Some(first) = aborted.clone().next() else { return Ok(None) };
        let at = aborted.find(|&at| parts.slots[at].batch_steps == 0).unwrap_or(first);
        parts.state.drain_turn = at as u32 + 1;
        parts.offer(Pending::in_chain(at, parts.index.chains[at].head, 0), positions).map(Some)
    }

    /// Closes the transaction's batch: its first `applied` records are settled, and the rest stay
    /// pending. An aborted transaction ends with its last record.
    ///
    /// # Errors
    /// `State` if no batch is out; `Argument` if it has fewer records.
    pub fn confirm(&mut self, transaction: Transaction, applied: usize) -> Result<(), Error> {
        self.unjoined()?.confirm(transaction, applied, |_| Ok(()))
    }

    /// Counts what the tracker holds, in time proportional to the transactions.
    pub fn summarize(&mut self) -> Summary {
        let parts = self.parts();
        let mut summary = Summary::default();
        let slots =
            parts.slots.iter().zip(&*parts.index.chains).take(parts.state.slots_in_use as usize);
        for (slot, chain) in slots.filter(|(slot, _)| slot.state != 0) {
            summary.open_transactions += u64::from(slot.state == OPEN);
            summary.aborted_transactions += u64::from(slot.state == ABORTED);
            summary.pending_records += if slot.state == ABORTED { chain.records } else { 0 };
            if chain.records != 0 {
                let oldest = summary.oldest_position.unwrap_or(u64::MAX);
                summary.oldest_position = Some(oldest.min(slot.oldest_position));
            }
        }
        summary
    }

    #[inline]
    fn unjoined(&mut self) -> Result<Parts<'_>, Error> {
        let joined =
            Error::new(ErrorKind::State, "the tracker serves a log, which must be told too");
        Some(self.parts()).filter(|parts| parts.state.is_joined == 0).ok_or(joined)
    }
}

fn check_budget(positions: &[u64]) -> Result<(), Error> {
    if positions.is_empty() { Err(Error::argument("the budget is 0")) } else { Ok(()) }
}

const FULL: Error = Error::new(ErrorKind::Full, "the tracker holds as many keys as it can");
pub(super) const NOT_OPEN: Error = Error::new(ErrorKind::State, "the transaction is not open");

impl Parts<'_> {
    /// An error in `position` counts only if the record is needed.
    #[inline]
    pub fn track(
        &mut self,
        transaction: Transaction,
        position: Result<u64, Error>,
        keys: &[u64],
        value: u32,
    ) -> Result<bool, Error> {
        let at = self.open_slot(transaction)?;
        let mut older = [0; MAX_KEYS];
        if let Some((_, hit)) = rules::take_keys(&self.index, keys, at, |_| true, &mut older)? {
            return Err(rules::refusal(self.slots[hit.chain].state != OPEN).into());
        }
        let value = if keys.len() == 1 { value } else { 0 };
        if rules::may_skip(value != 0, &older[..keys.len()], self.slots[at].savepoint + 1)
            && self.node(older[0])?.value == value
        {
            return Ok(false);
        }
        let has_room =
            |(&key, older)| older != 0 || self.index.free_spot(key, at, keys.len()).is_some();
        if self.state.free_nodes < keys.len() as u64 || !keys.iter().zip(older).all(has_room) {
            return Err(FULL);
        }
        self.enter(at, position?, keys, &older, value)?;
        Ok(true)
    }

    pub fn commit(&mut self, transaction: Transaction) -> Result<(), Error> {
        let at = self.open_slot(transaction)?;
        self.release(at);
        Ok(())
    }

    /// Returns how many records are pending.
    pub fn abort(&mut self, transaction: Transaction) -> Result<u64, Error> {
        let at =
            self.slot(transaction).filter(|&at| self.slots[at].state == OPEN).ok_or(NOT_OPEN)?;
        self.slots[at].state = ABORTED;
        let records = self.index.chains[at].records;
        if records == 0 && self.slots[at].batch_steps == 0 {
            self.release(at);
        }
        Ok(records)
    }

    /// `out_of_turn` gets the position of each record that is settled by key, and not from the head.
    pub fn confirm(
        &mut self,
        transaction: Transaction,
        applied: usize,
        mut out_of_turn: impl FnMut(u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let at = self.slot(transaction).filter(|&at| self.slots[at].batch_steps != 0);
        let at = at.ok_or(Error::new(ErrorKind::State, "the transaction has no batch out"))?;
        let Slot { batch: mut pending, batch_steps, batch_count, .. } = self.slots[at];
        if applied as u64 > batch_count {
            return Err(Error::argument("the batch has fewer records"));
        }
        pending.chain = at;
        let mut left = applied;
        for _ in 0..batch_steps {
            let Some(id) = pending.position() else { break };
            let (mut keys, mut older) = ([0; MAX_KEYS], [0; MAX_KEYS]);
            let links = self.links(id, &mut keys, &mut older)?;
            if pending.advance(links, &self.index)? {
                let Some(fewer) = left.checked_sub(1) else { break };
                left = fewer;
                if pending.head().is_none() {
                    out_of_turn(self.node(id)?.position)?;
                }
                self.settled(at, links, pending.head().is_none())?;
            }
            if let Some(head) = pending.head() {
                self.index.chains[at].head = head;
            }
        }
        self.slots[at].batch_steps = 0;
        if self.slots[at].state == ABORTED && self.index.chains[at].records == 0 {
            self.release(at);
        }
        Ok(())
    }

    fn slot(&self, transaction: Transaction) -> Option<usize> {
        let at = transaction.slot();
        self.slots
            .get(at)
            .filter(|slot| slot.state != 0 && slot.ticket == transaction.0)
            .map(|_| at)
    }

    fn open_slot(&self, transaction: Transaction) -> Result<usize, Error> {
        let at =
            self.slot(transaction).filter(|&at| self.slots[at].state == OPEN).ok_or(NOT_OPEN)?;
        match self.slots[at].batch_steps {
            0 => Ok(at),
            _ => Err(Error::new(ErrorKind::State, "the transaction has an unconfirmed batch")),
        }
    }

    /// Adds a node for each key. The last one's number stands for the record.
    fn enter(
        &mut self,
        at: usize,
        position: u64,
        keys: &[u64],
        older: &[u64],
        value: u32,
    ) -> Result<(), Error> {
        for (more, (&key, &older)) in (0..).zip(keys.iter().zip(older)) {
            let previous = self.index.chains[at].head;
            self.push(Node {
                id: 0,
                position,
                previous,
                key,
                older,
                value,
                slot: at as u16,
                more,
            })?;
        }
        let id = self.index.chains[at].head;
        for &key in keys {
            let spot = self.index.own_spot(key, at).or_else(|| self.index.free_spot(key, at, 1));
            self.index.put(spot.ok_or(ErrorKind::Damaged)?, key, at, id)?;
        }
        self.index.chains[at].records += 1;
        self.slots[at].oldest_position = self.slots[at].oldest_position.min(position);
        Ok(())
    }

    fn offer(&mut self, start: Pending, positions: &mut [u64]) -> Result<Batch, Error> {
        if self.slots[start.chain].batch_steps != 0 {
            return Err(Error::new(ErrorKind::NotReady, "another batch is still unconfirmed"));
        }
        let (mut pending, mut count, mut steps) = (start, 0, 0);
        while let Some(id) = pending.position().filter(|_| steps < positions.len()) {
            let (mut keys, mut older, by_key) =
                ([0; MAX_KEYS], [0; MAX_KEYS], pending.head().is_none());
            if pending.advance(self.links(id, &mut keys, &mut older)?, &self.index)? {
                positions[count] = self.node(id)?.position;
                count += 1;
            }
            // Turning from a key to its chain is free, so that a budget of one makes progress.
            steps += usize::from(by_key == pending.head().is_none());
        }
        let slot = &mut self.slots[start.chain];
        (slot.batch, slot.batch_steps, slot.batch_count) = (start, steps as u64 + 1, count as u64);
        Ok(Batch { transaction: Transaction(slot.ticket), count })
    }

    fn settled(&mut self, at: usize, links: Links<'_>, alone: bool) -> Result<(), Error> {
        for (&key, &older) in links.keys.iter().zip(links.older) {
            self.index.lower(key, at, older)?;
        }
        if !alone && self.slots[at].state == OPEN {
            // The record is off its chain for good, so its nodes can serve again.
            self.free_newest(at, links.keys.len())?;
        }
        rules::confirm(&mut self.index.chains[at], links.previous, !alone);
        Ok(())
    }
}

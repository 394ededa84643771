//! An open transaction's own side: taking keys, waiting for them, and deciding.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use smallvec::smallvec;

use super::chain::{ChainId, Family, KIND_COMMIT, slot_of};
use super::ledger::Ledger;
use super::manager::Transactions;
use super::table::Stage;
use super::takings::Watch;
use super::waits::Blocked;
use crate::ErrorKind;
use crate::os::error::{Error, Result};
use crate::os::patience;
use crate::store::log::{control_record, stride_of};
use crate::undo::record::FLAG_VALUE;
use crate::undo::{MAX_KEYS, NewRecord, Record, rules};

pub(crate) fn waits_for_host() -> Error {
    Error::new(ErrorKind::UndoPending, "the host's own records are pending: pull and confirm them")
}

/// Its holder ends it, by [`abort`](Self::abort) if by nothing else.
pub(crate) struct Writer {
    transactions: Arc<Transactions>,
    xid: u64,
    /// The end of the log when it began.
    start: u64,
    /// The log position of the newest savepoint. No record is skipped across it.
    savepoint: u64,
    /// A rollback to this position has not finished, so the transaction cannot go on.
    rolling_back_to: Option<u64>,
    watch: Watch,
    is_in_line: bool,
    is_doomed: bool,
    is_introduced: bool,
    has_declared: bool,
    is_open: bool,
}

/// What became of a record.
pub(crate) struct Appended {
    /// The position that must be durable before the change is.
    pub end: u64,
    /// An older record made it pointless.
    pub skipped: bool,
}

impl Writer {
    #[inline]
    pub fn begin(transactions: &Arc<Transactions>) -> Result<Self> {
        transactions.log.check_writable()?;
        let mut xid = transactions.lock()?.table.begin()?;
        if xid.is_none() {
            transactions.tidy()?;
            xid = transactions.lock()?.table.begin()?;
        }
        let full = || {
            let most = transactions.log.mode.geometry.transactions;
            let cause = std::format!("{most} transactions are open, prepared or undrained");
            Error::new(ErrorKind::Full, cause)
        };
        Ok(Self {
            xid: xid.ok_or_else(full)?,
            start: transactions.log.end(),
            transactions: transactions.clone(),
            savepoint: 0,
            rolling_back_to: None,
            watch: Watch::default(),
            is_in_line: false,
            is_doomed: false,
            is_introduced: false,
            has_declared: false,
            is_open: true,
        })
    }

    pub fn xid(&self) -> u64 {
        self.xid
    }

    pub fn head(&self, family: Family) -> Result<u64> {
        self.transactions.head(ChainId { xid: self.xid, family })
    }

    pub fn is_forked(&self) -> bool {
        self.transactions.presence.is_forked()
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    #[inline(always)]
    pub fn check_open(&self) -> Result<()> {
        match self.is_open {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::State, "the transaction has ended")),
        }
    }

    /// Refuses new work unless the transaction is open and whole.
    #[inline(always)]
    pub fn check_usable(&mut self) -> Result<()> {
        self.check_open()?;
        self.transactions.log.check_writable()?;
        if self.is_doomed || self.rolling_back_to.is_some() { self.check_whole() } else { Ok(()) }
    }

    #[cold]
    fn check_whole(&mut self) -> Result<()> {
        let position = self.rolling_back_to.unwrap_or(u64::MAX);
        let cause = if self.is_doomed {
            "a failed operation could not be taken back; roll back"
        } else if self.head(Family::Files)? >= position {
            "an earlier rollback to a savepoint did not finish"
        } else if self.head(Family::Host)? >= position {
            return Err(waits_for_host());
        } else {
            self.rolling_back_to = None;
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unrestored, cause))
    }

    /// Logs whose transaction this is, unless it has a record already. Says whether it did.
    #[inline]
    pub fn introduce(&mut self, label: &[u8]) -> Result<bool> {
        self.introduce_as(label, false)
    }

    /// The same. If the label `is_gid`, a recovery that may have lost the prepare record supplies it.
    #[inline]
    pub fn introduce_as(&mut self, label: &[u8], is_gid: bool) -> Result<bool> {
        let is_done =
            !self.is_introduced && self.transactions.lock()?.introduce(self.xid, label, is_gid)?;
        self.is_introduced = true;
        self.has_declared |= is_done && is_gid;
        Ok(is_done)
    }

    /// Leaves the transaction fit only to be rolled back whole.
    pub fn doom(&mut self) {
        self.is_doomed = true;
    }

    /// Makes `position` the newest savepoint, and returns the one before.
    pub fn set_savepoint(&mut self, position: u64) -> u64 {
        std::mem::replace(&mut self.savepoint, position)
    }

    /// Whether a rollback to any savepoint undoes the record at a position.
    pub fn is_after_savepoint(&self, position: u64) -> bool {
        position != 0 && position >= self.savepoint
    }

    /// The position of the transaction's newest record on one of its own keys.
    pub fn newest(&self, key: u64, family: Family) -> Result<u64> {
        self.transactions.lock()?.newest(key, ChainId { xid: self.xid, family })
    }

    /// Stops new work until the records at or after a position are undone. Returns that position,
    /// or an earlier one that is still to be reached.
    pub fn begin_rollback_to(&mut self, position: u64) -> Result<u64> {
        self.check_open()?;
        self.transactions.log.check_writable()?;
        if !(self.start..=self.transactions.log.end()).contains(&position) {
            return Err(Error::new(ErrorKind::Argument, "the savepoint is another transaction's"));
        }
        let position = self.rolling_back_to.map_or(position, |earlier| earlier.min(position));
        Ok(*self.rolling_back_to.insert(position))
    }

    pub fn rolling_back_to(&self) -> Option<u64> {
        self.rolling_back_to
    }

    /// Starts a plan that rests on the keys then given to [`watch`](Self::watch).
    pub fn start_watch(&mut self) {
        self.watch.since = self.transactions.log.end();
        self.watch.keys.clear();
    }

    pub fn watch(&mut self, key: u64) {
        self.watch.keys.push(key);
    }

    /// Whether another transaction may have taken a watched key.
    pub fn is_watch_broken(&self) -> bool {
        self.transactions.takings.is_broken(&self.watch, self.transactions.log.end())
    }

    /// Takes the record's keys and appends it, unless `covers` says that the only key's newest
    /// record makes it pointless.
    #[inline(always)]
    pub fn append(
        &mut self,
        record: NewRecord<'_>,
        covers: impl Fn(&Record<'_>) -> bool,
    ) -> Result<Appended> {
        let appended = self.append_watched(record, None, covers);
        if self.is_in_line {
            self.leave_line();
        }
        appended?.ok_or_else(|| ErrorKind::Internal.into())
    }

    /// With `announced`, it appends only if the watch is unbroken, and breaks the watches of others
    /// on those keys as well as on the record's.
    #[inline(always)]
    pub fn append_watched(
        &mut self,
        record: NewRecord<'_>,
        announced: Option<&[u64]>,
        covers: impl Fn(&Record<'_>) -> bool,
    ) -> Result<Option<Appended>> {
        let (transactions, family) = (&*self.transactions, Family::of_kind(record.kind));
        let (log, id) =
            (&transactions.log, ChainId { xid: self.xid, family: family.unwrap_or(Family::Host) });
        if record.stride(record.keys.len()) as u64 > log.segment_bytes() / 2 {
            return Err(Error::new(ErrorKind::Limit, "the record is larger than half a segment"));
        }
        // A host mostly goes through its pages in order, and four neighbours share their buckets.
        if let (Family::Host, &[key]) = (id.family, record.keys)
            && key % 4 == 0
        {
            transactions.prefetch(key.wrapping_add(4));
        }
        let links = &mut [0; MAX_KEYS][..record.keys.len()];
        let mut ledger = loop {
            let mut ledger = transactions.lock()?;
            if announced.is_some() && self.is_watch_broken() {
                return Ok(None);
            }
            let Some(key) = ledger.link(id, record.keys, links)? else { break ledger };
            drop(ledger);
            self.refuse(key, id.family)?;
        };
        if announced.is_none() && !transactions.line.is_empty() {
            self.check_turn(&mut ledger, id.family, record.keys, links)?;
        }
        if rules::may_skip(record.flags & FLAG_VALUE != 0, links, self.savepoint) {
            let guard = crossbeam_epoch::pin();
            let newest = ledger.segments.read(links[0], &guard)?;
            if covers(&newest) {
                ledger.count_skipped();
                return Ok(Some(Appended { end: links[0] + stride_of(&newest), skipped: true }));
            }
        }
        let taken = announced.iter().flat_map(|more| record.keys.iter().chain(*more));
        taken.clone().for_each(|&key| transactions.takings.note(key, log.end()));
        ledger.table.announce(id.family, announced.unwrap_or_default());
        ledger.append_undo(id, record, links)?;
        let end = log.end();
        // A new segment moves the end before the record is indexed, and a watch may begin there.
        taken.for_each(|&key| transactions.takings.note(key, end - 1));
        drop(ledger);
        self.watch.since = end;
        transactions.keep_up().map(|()| Some(Appended { end, skipped: false }))
    }

    /// Fails unless a key that was another's has just become free.
    #[cold]
    fn refuse(&self, key: u64, family: Family) -> Result<()> {
        let Some(owner) = self.transactions.owner(key, family, None)? else { return Ok(()) };
        Err(match rules::refusal(owner.is_aborted) {
            ErrorKind::Conflict => conflict(&mut self.transactions.lock()?, owner.xid, "owns"),
            kind => Error::new(kind, "a key must first be settled: pull its records"),
        })
    }

    #[cold]
    fn check_turn(
        &self,
        ledger: &mut Ledger<'_>,
        family: Family,
        keys: &[u64],
        links: &[u64],
    ) -> Result<()> {
        for (&key, _) in keys.iter().zip(links).filter(|(_, link)| **link == 0) {
            if let Some(ahead) = ledger.waits.ahead(&mut ledger.table, self.xid, key, family)? {
                return Err(conflict(ledger, ahead, "is next in line for"));
            }
        }
        Ok(())
    }

    /// Whether a free key is due to a transaction that has been waiting for it.
    #[inline]
    pub fn is_behind(&self, key: u64, family: Family) -> Result<bool> {
        if self.transactions.line.is_empty() {
            return Ok(false);
        }
        let ledger = &mut self.transactions.lock()?;
        Ok(ledger.waits.ahead(&mut ledger.table, self.xid, key, family)?.is_some())
    }

    /// Sleeps until it is worth asking for a key again. The transaction keeps its place in line
    /// until it [leaves](Self::leave_line). With no time to wait, it is a conflict.
    pub fn wait(&mut self, Blocked { key, family, owners }: &Blocked) -> Result<()> {
        let (xid, is_in_line, mut ledger) =
            (self.xid, owners.is_empty(), self.transactions.lock()?);
        let (table, waits) = (&mut ledger.table, &mut ledger.waits);
        let ahead = if is_in_line { waits.ahead(table, xid, *key, *family)? } else { None };
        let Some(&blocker) = owners.last().or(ahead.as_ref()) else { return Ok(()) };
        if !matches!(table.check_on(blocker)?, Stage::OPEN | Stage::PREPARED) {
            return Ok(());
        }
        if patience::time_left().is_none_or(|left| left.is_zero()) {
            return Err(conflict(
                &mut ledger,
                blocker,
                if is_in_line { "is next in line for" } else { "owns" },
            ));
        }
        self.is_in_line = true;
        waits.join(table, xid, *key, *family)?;
        let mut token = 0;
        for &other in owners.iter().chain(&ahead) {
            token = waits.sleep_on(table, xid, other, is_in_line);
            if waits.is_deadlocked(table, xid) {
                let cause = std::format!(
                    "deadlock detected: transaction {other} owns the key, and waits for this one"
                );
                return Err(Error::new(ErrorKind::Deadlock, cause).owned_by(other));
            }
        }
        let signal = &table.post(blocker).signal;
        drop(ledger);
        // A host may block until the blocker ends, so it is not asked about a wait that is over.
        if signal.was_raised_since(token) {
            return Ok(());
        }
        self.transactions.presence.await_signal(signal, token, Some(blocker)).map(drop)
    }

    /// Waits until no open or prepared transaction owns a host's key, and stays first in line for it.
    pub fn reserve(&mut self, key: u64) -> Result<()> {
        let family = Family::Host;
        self.leave_line();
        loop {
            let owner = self.transactions.owner(key, family, Some(self.xid))?;
            let owners = match owner.filter(|owner| !owner.is_aborted) {
                Some(owner) if owner.xid == self.xid => return Ok(()),
                Some(owner) => smallvec![owner.xid],
                None => {
                    let ledger = &mut self.transactions.lock()?;
                    let is_free = ledger.holder(key, family)? == owner.map(|owner| owner.xid);
                    if is_free
                        && ledger.waits.ahead(&mut ledger.table, self.xid, key, family)?.is_none()
                    {
                        ledger.waits.join(&mut ledger.table, self.xid, key, family)?;
                        self.is_in_line = true;
                        return Ok(());
                    }
                    smallvec![]
                }
            };
            self.wait(&Blocked { key, family, owners }).inspect_err(|_| self.leave_line())?;
        }
    }

    /// If the mutex cannot be had, the place is kept until the transaction ends.
    pub fn leave_line(&mut self) {
        if self.is_in_line
            && let Ok(ledger) = &mut self.transactions.lock()
        {
            ledger.waits.leave(&mut ledger.table, self.xid);
            self.is_in_line = false;
        }
    }

    #[inline(always)]
    fn lock_to_decide(&mut self) -> Result<Ledger<'_>> {
        self.check_usable()?;
        self.leave_line();
        let ledger = self.transactions.lock()?;
        match ledger.table.post(self.xid).lessees[Family::Host as usize].load(SeqCst) {
            0 => Ok(ledger),
            _ => Err(Error::new(ErrorKind::State, "the transaction has an unconfirmed batch")),
        }
    }

    /// Writes the commit record. Returns the position to [`finish`](Transactions::finish) at, unless
    /// that is done already. All that the transaction did is durable.
    #[inline]
    pub fn commit(&mut self) -> Result<Option<u64>> {
        let (xid, mut ledger) = (self.xid, self.lock_to_decide()?);
        match ledger.segments.began(slot_of(xid)) {
            0 => ledger.table.end(xid, Stage::COMMITTED),
            _ => ledger.append_control(xid, control_record(KIND_COMMIT, 0, &[]), 0)?,
        }
        let unsynced = Some(ledger.table.decided(xid)).filter(|&end| !ledger.log().is_durable(end));
        if unsynced.is_none() {
            ledger.release(xid);
        }
        drop(ledger);
        self.is_open = false;
        Ok(unsynced)
    }

    /// If so, its prepare will not sync the log.
    pub fn has_declared(&self) -> bool {
        self.has_declared
    }

    /// Writes the prepare record, and returns the position that must be durable.
    pub fn prepare(&mut self, gid: &[u8]) -> Result<u64> {
        let (xid, has_declared, mut ledger) = (self.xid, self.has_declared, self.lock_to_decide()?);
        let declared = has_declared.then(|| ledger.declared(xid)).transpose()?.flatten();
        if declared.as_ref().is_some_and(|(declared, _)| declared != gid) {
            return Err(Error::new(ErrorKind::Argument, "the transaction declared another GID"));
        }
        ledger.prepare(xid, gid)?;
        // Each change waited for its own record, so the declaration is all that recovery needs.
        let end = declared.map_or(ledger.log().end(), |(_, end)| end);
        drop(ledger);
        self.is_open = false;
        Ok(end)
    }

    /// Changes one word, so it cannot fail. Says whether there may be file records to undo.
    pub fn abort(&mut self) -> bool {
        self.is_open = false;
        let (transactions, xid) = (&self.transactions, self.xid);
        let Ok(mut ledger) = transactions.lock() else {
            let post = transactions.slots.post(slot_of(xid));
            post.owner.store(0, SeqCst);
            transactions.presence.raise(&post.signal);
            return true;
        };
        if ledger.table.stage(xid) == Stage::OPEN {
            ledger.table.end(xid, Stage::ABORTED);
        }
        if self.is_in_line {
            ledger.waits.leave(&mut ledger.table, xid);
        }
        let has_files = ledger.table.chain(ChainId { xid, family: Family::Files }).head != 0;
        let _ = transactions.conclude_from(ledger, xid);
        has_files
    }
}

#[cold]
fn conflict(ledger: &mut Ledger<'_>, owner: u64, relation: &str) -> Error {
    let gid = ledger.gid_of(owner).ok().flatten();
    let prepared = gid.map(|gid| std::format!(", prepared as {:?},", OsStr::from_bytes(&gid)));
    let cause =
        std::format!("transaction {owner}{} {relation} the key", prepared.unwrap_or_default());
    Error::new(ErrorKind::Conflict, cause).owned_by(owner)
}

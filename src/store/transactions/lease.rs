//! The right to undo one chain, and the marks that say what has been undone.
//! 1. A chain has one lessee at a time, so no record is applied late by a second caller.
//! 2. The lessee marks a record only after its inverse is durable.
//! 3. The drain gives way to whoever needs a key.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::chain::{ChainId, Family, Mark, NewMark, slot_of};
use super::ledger::Ledger;
use super::manager::Transactions;
use super::table::{Post, Stage, Undoing};
use crate::os::error::Result;
use crate::os::lock::Peers;
use crate::os::patience;
use crate::undo::key_index::{Chain, Hit};
use crate::undo::pending::{Links, Pending};
use crate::undo::{Record, rules};

/// Once the drain has held up a key, so many of its batches have at most so many records.
const SMALL_BATCHES: (u32, usize) = (64, 128);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Key,
    Drain,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each settle an allocation")]
pub(crate) enum Leasing {
    Held(Lease),
    Busy,
    /// The transaction has ended.
    Gone,
}

pub(crate) struct Lease {
    transactions: Arc<Transactions>,
    id: ChainId,
    is_aborted: bool,
    is_small: bool,
    /// As they will be after the next mark.
    chain: Chain,
    undoing: Undoing,
    decided: u64,
    marked_head: u64,
    settled_records: u64,
    mark: NewMark,
}

impl Lease {
    /// The transaction is aborted, or is the caller's own. With `waits`, `Busy` means that the
    /// call's timeout has run out.
    pub fn take(
        transactions: &Arc<Transactions>,
        id: ChainId,
        need: Need,
        waits: bool,
    ) -> Result<Leasing> {
        transactions.log.check_writable()?;
        let (presence, family) = (&transactions.presence, id.family as usize);
        let mut has_asked = None;
        let taken = (|| loop {
            let mut ledger = transactions.lock()?;
            if !matches!(ledger.table.stage(id.xid), Stage::OPEN | Stage::ABORTED) {
                return Ok(Leasing::Gone);
            }
            let (post, table) = (ledger.table.post(id.xid), &ledger.table);
            let is_wanted = need == Need::Drain && table.is_manned(&post.wanted_by[family])?;
            if !is_wanted && !table.is_manned(&post.lessees[family])? {
                post.lessees[family].store(presence.id(), SeqCst);
                return Ok(Leasing::Held(Self::new(transactions, &mut ledger, id, need)));
            }
            if need == Need::Key {
                ledger.table.undoing_mut(id).small_batches = SMALL_BATCHES.0;
            }
            if !waits {
                return Ok(Leasing::Busy);
            }
            let token = post.signal.listen();
            if need == Need::Key {
                has_asked.insert(post).wanted_by[family].store(presence.id(), SeqCst);
            }
            drop(ledger);
            let time_left = patience::time_left();
            if !presence.await_signal(&post.signal, token, None)? {
                return Ok(Leasing::Busy);
            }
            // Someone else is doing the very work that this caller would do.
            if id.family == Family::Files && post.signal.was_raised_since(token) {
                patience::set_time_left(time_left);
            }
        })();
        if let Some(post) = has_asked {
            post.wanted_by[family].store(0, SeqCst);
            presence.raise(&post.signal);
        }
        let Ok(Leasing::Held(mut lease)) = taken else { return taken };
        lease.catch_up()?;
        Ok(Leasing::Held(lease))
    }

    fn new(
        transactions: &Arc<Transactions>,
        ledger: &mut Ledger<'_>,
        id: ChainId,
        need: Need,
    ) -> Self {
        let (chain, stage) = (ledger.table.chain(id), ledger.table.stage(id.xid));
        let (decided, undoing) = (ledger.table.decided(id.xid), ledger.table.undoing_mut(id));
        let is_small = need == Need::Drain && undoing.small_batches != 0;
        undoing.small_batches -= u32::from(is_small);
        Self {
            transactions: transactions.clone(),
            id,
            is_aborted: stage == Stage::ABORTED,
            is_small,
            chain,
            undoing: *undoing,
            decided,
            marked_head: chain.head,
            settled_records: 0,
            mark: NewMark::new(),
        }
    }

    /// A prepared transaction's abort, or the mark of a lessee that died, may not be durable yet.
    /// Nor may the newest records, and a half-done inverse is a change like any other.
    fn catch_up(&mut self) -> Result<()> {
        let newest = self.undoing.mark.max(self.chain.head);
        self.transactions.log.flush(self.decided.max(newest + u64::from(newest != 0)))?;
        if self.undoing.mark == 0 { Ok(()) } else { self.finish_mark() }
    }

    fn post(&self) -> &Post {
        self.transactions.slots.post(slot_of(self.id.xid))
    }

    pub fn xid(&self) -> u64 {
        self.id.xid
    }

    /// Otherwise it goes back to a savepoint.
    pub fn is_aborted(&self) -> bool {
        self.is_aborted
    }

    /// Whether the whole chain is undone for good.
    pub fn is_finished(&self) -> bool {
        self.is_aborted && self.marked_head == 0
    }

    /// No record above this is pending, once the next mark is written.
    pub fn head(&self) -> u64 {
        self.chain.head
    }

    pub fn records(&self) -> u64 {
        self.chain.records
    }

    /// Whether someone who needs a key may be waiting for the lease.
    pub fn is_wanted(&self) -> bool {
        self.post().wanted_by[self.id.family as usize].load(Relaxed) != 0
    }

    /// The most records that one mark may settle, so that it fills at most a quarter of a segment.
    pub fn most_records(&self) -> usize {
        let most = (self.transactions.log.segment_bytes() as usize / 1024).max(1);
        if self.is_small { most.min(SMALL_BATCHES.1) } else { most }
    }

    /// Where an unfinished pass goes on, or 0.
    pub fn resume(&self) -> u64 {
        self.undoing.resume
    }

    /// Tells the next lessee how a pass ended.
    pub fn leave_off(&mut self, resume: u64, is_stuck: bool) {
        (self.undoing.resume, self.undoing.is_stuck) = (resume, is_stuck.into());
    }

    /// The position of a key's newest pending record in this chain, as of the last mark, or 0.
    pub fn newest(&self, key: u64) -> Result<u64> {
        self.transactions.lock()?.newest(key, self.id)
    }

    /// A cursor over the records that settle a key, or else over all at or after `lowest`.
    pub fn pending(&self, key: Option<u64>, lowest: u64) -> Result<Pending> {
        let chain = self.id.number();
        Ok(match key {
            Some(key) => Pending::on_key(Hit { chain, position: self.newest(key)? }),
            None => Pending::in_chain(chain, self.chain.head, lowest),
        })
    }

    /// Whether a record on this key may have been settled out of turn, as of the last mark. If not,
    /// the log alone says what is pending.
    #[inline(always)]
    pub fn may_have_gap(&self, key: u64) -> bool {
        self.undoing.gaps.may_hold(key)
    }

    /// Moves a cursor past a record, and says whether the record is pending.
    #[inline]
    pub fn advance(&self, pending: &mut Pending, record: &Record<'_>) -> Result<bool> {
        let links =
            Links { previous: record.previous(), keys: record.keys(), older: record.links() };
        pending.advance_with(links, &self.chain, |key| {
            if self.may_have_gap(key) { self.newest(key) } else { Ok(record.position()) }
        })
    }

    /// Notes that a record's inverse is durable. With `at_head`, no newer record is pending.
    #[inline]
    pub fn settled(&mut self, record: &Record<'_>, at_head: bool) {
        for (&key, &older) in record.keys().iter().zip(record.links()) {
            // An aborted chain's head only falls, which ends a key's last entry with no write.
            if !(at_head && self.is_aborted && older == 0) {
                self.mark.lower(key, older);
            }
        }
        rules::confirm(&mut self.chain, record.previous(), at_head);
        let promised_bytes = &mut self.undoing.promised_bytes;
        *promised_bytes = promised_bytes.saturating_sub(Mark::bytes_for(record.keys().len()));
        self.settled_records += 1;
    }

    /// Lets the head fall past records that were settled earlier.
    pub fn lower_head(&mut self, head: u64) {
        self.chain.head = head;
    }

    /// Logs what was settled, makes that durable, and only then frees the keys.
    pub fn mark(&mut self) -> Result<()> {
        if self.settled_records == 0 && self.chain.head == self.marked_head {
            return Ok(());
        }
        let log = &self.transactions.log;
        log.check_writable()?;
        let record = self.mark.record(self.id.family, &self.chain, self.undoing.promised_bytes);
        let mut ledger = self.transactions.lock()?;
        ledger.append_control(self.id.xid, record, self.chain.head)?;
        ledger.count_applied(std::mem::take(&mut self.settled_records));
        let end = log.end();
        drop(ledger);
        self.mark = NewMark::new();
        log.flush(end)?;
        self.finish_mark()?;
        self.transactions.keep_up()
    }

    fn finish_mark(&mut self) -> Result<()> {
        let mut ledger = self.transactions.lock()?;
        ledger.finish_mark(self.id)?;
        let Undoing { resume, is_stuck, .. } = self.undoing;
        self.undoing = Undoing { resume, is_stuck, ..*ledger.table.undoing(self.id) };
        self.chain = ledger.table.chain(self.id);
        self.marked_head = self.chain.head;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (transactions, id) = (&self.transactions, self.id);
        if transactions.presence.is_forked() {
            return;
        }
        let ledger = transactions.lock().ok();
        self.post().lessees[id.family as usize].store(0, SeqCst);
        transactions.presence.raise(&self.post().signal);
        if let Some(mut ledger) = ledger {
            let undoing = ledger.table.undoing_mut(id);
            (undoing.resume, undoing.is_stuck) = (self.undoing.resume, self.undoing.is_stuck);
            // If this fails the slot stays, and the next `tidy` frees it.
            let _ = transactions.conclude_from(ledger, id.xid);
        }
    }
}

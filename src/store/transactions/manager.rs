//! What anyone may ask or do about any transaction: who owns a key, and ending those that are over.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::vec::Vec;

use super::chain::{ChainId, Family, slot_of};
use super::ledger::{Books, Ledger};
use super::table::Stage;
use crate::os::error::Result;
use crate::os::lock::Peers;

/// The transaction with a pending record on a key.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub xid: u64,
    /// Otherwise it is open or prepared.
    pub is_aborted: bool,
}

/// Keeps recovery short. It is called outside the mutex, after the log has grown.
pub(crate) trait Upkeep: Send + Sync {
    fn keep_up(&self, books: &Books) -> Result<()>;
}

pub(crate) struct Transactions {
    books: Books,
    upkeep: Arc<dyn Upkeep>,
}

impl Deref for Transactions {
    type Target = Books;

    #[inline(always)]
    fn deref(&self) -> &Books {
        &self.books
    }
}

impl Transactions {
    pub fn new(books: Books, upkeep: Arc<dyn Upkeep>) -> Self {
        Self { books, upkeep }
    }

    #[inline(always)]
    pub(super) fn keep_up(&self) -> Result<()> {
        self.upkeep.keep_up(&self.books)
    }

    /// The aborted transaction, if any, that a key waits for. A key that is free, or open in this
    /// process, takes no lock.
    #[inline(always)]
    pub fn undoer(&self, key: u64, family: Family) -> Result<Option<u64>> {
        self.presence.check_process()?;
        let is_ours = |slot| self.slots.post(slot).owner.load(Acquire) == self.presence.id();
        if self.glance(key, family).is_some_and(|slot| slot.is_none_or(is_ours)) {
            return Ok(None);
        }
        Ok(self.locked_owner(key, family)?.filter(|owner| owner.is_aborted).map(|owner| owner.xid))
    }

    /// A key that is free, or that of the open transaction `asker`, takes no lock.
    #[inline]
    pub fn owner(&self, key: u64, family: Family, asker: Option<u64>) -> Result<Option<Owner>> {
        self.presence.check_process()?;
        match (self.glance(key, family), asker) {
            (Some(None), _) => Ok(None),
            (Some(Some(slot)), Some(xid)) if slot == slot_of(xid) => {
                Ok(Some(Owner { xid, is_aborted: false }))
            }
            _ => self.locked_owner(key, family),
        }
    }

    /// Finishes any commit, and aborts any dead process's transaction, that stands in the way.
    fn locked_owner(&self, key: u64, family: Family) -> Result<Option<Owner>> {
        loop {
            let mut ledger = self.lock()?;
            let Some(xid) = ledger.holder(key, family)? else { return Ok(None) };
            match ledger.table.check_on(xid)? {
                Stage::COMMITTED => self.conclude_from(ledger, xid)?,
                stage => return Ok(Some(Owner { xid, is_aborted: stage == Stage::ABORTED })),
            }
        }
    }

    /// The position of a chain's newest pending record, or 0.
    pub fn head(&self, id: ChainId) -> Result<u64> {
        Ok(self.lock()?.table.chain(id).head)
    }

    /// The aborted transactions with records of a family. They take turns at being first, so that
    /// one whose inverse keeps failing holds up no other.
    pub fn aborted(&self, family: Family, with_stuck: bool) -> Result<Vec<u64>> {
        self.log.check_writable()?;
        self.tidy()?;
        let table = &mut self.lock()?.table;
        let mut xids = table.xids();
        xids.retain(|&xid| {
            let id = ChainId { xid, family };
            let is_wanted = with_stuck || table.undoing(id).is_stuck == 0;
            // Whoever undid the last file record has yet to end the transaction, and a drain waits for that.
            let is_ending = family == Family::Files && table.is_leased(id);
            table.stage(xid) == Stage::ABORTED
                && (table.chain(id).head != 0 || is_ending)
                && is_wanted
        });
        table.take_turns(&mut xids);
        Ok(xids)
    }

    pub fn has_files_to_drain(&self) -> Result<bool> {
        let table = &mut self.lock()?.table;
        let xids = table.xids();
        let is_pending = |xid| {
            table.stage(xid) == Stage::ABORTED
                && table.chain(ChainId { xid, family: Family::Files }).head != 0
        };
        Ok(xids.into_iter().any(is_pending))
    }

    /// Writes the decision of a prepared transaction. Returns its xid, and the position that must be
    /// durable. Of two callers, the second finds no such GID.
    pub fn decide(&self, gid: &[u8], commit: bool) -> Result<(u64, u64)> {
        self.log.check_writable()?;
        let mut ledger = self.lock()?;
        Ok((ledger.decide(gid, commit)?, self.log.end()))
    }

    /// Makes a decision durable, and frees the slot if the transaction is then over.
    pub fn finish(&self, xid: u64, decided: u64) -> Result<()> {
        self.log.flush(decided)?;
        // The decision stands. If the slot stays, whoever next meets it frees it.
        let _ = self.lock().and_then(|ledger| self.conclude_from(ledger, xid));
        Ok(())
    }

    /// Frees the slots of the commits that are durable by now, and syncs nothing.
    pub fn release_durable_commits(&self) -> Result<()> {
        let mut ledger = self.lock()?;
        for xid in ledger.table.xids() {
            if ledger.table.stage(xid) == Stage::COMMITTED
                && self.log.is_durable(ledger.table.decided(xid))
            {
                ledger.release(xid);
            }
        }
        Ok(())
    }

    /// Frees the slot of a transaction that is over, once that is durable. Anyone may do it.
    #[inline]
    pub(super) fn conclude_from<'e>(&'e self, mut ledger: Ledger<'e>, xid: u64) -> Result<()> {
        while ledger.table.is_over(xid) {
            let decided = ledger.table.decided(xid);
            if self.log.is_durable(decided) {
                ledger.release(xid);
                break;
            }
            drop(ledger);
            self.log.flush(decided)?;
            ledger = self.lock()?;
        }
        Ok(())
    }

    /// Aborts what the dead have left open, and concludes whatever is over.
    pub fn tidy(&self) -> Result<()> {
        let mut ledger = self.lock()?;
        let mut over = ledger.table.check_on_all()?;
        over.retain(|&xid| ledger.table.is_over(xid));
        drop(ledger);
        over.into_iter().try_for_each(|xid| self.conclude_from(self.lock()?, xid))
    }
}

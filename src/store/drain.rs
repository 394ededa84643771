//! Draining: the undo that no one has asked for by key.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::vec::Vec;

use super::apply::slot_of;
use super::builtin::Progress;
use super::engine::Engine;
use super::error::{Error, Result};
use super::shared::{ABORTED, Family};
use crate::ErrorKind;

impl Engine {
    /// The aborted transactions with records of a family. They take turns at being first, so that
    /// one whose inverse keeps failing holds up no other.
    pub(crate) fn aborted(&self, family: Family, with_stuck: bool) -> Result<Vec<u64>> {
        self.check_writable()?;
        self.tidy()?;
        let mut locked = self.lock()?;
        let (count, mut found) = (locked.slots().len(), Vec::new());
        let turn = (locked.state.drain_turn as usize).min(count);
        for at in (turn..count).chain(0..turn) {
            let (slot, head) = (locked.slots()[at], locked.chains()[2 * at + family as usize].head);
            if slot.phase == ABORTED
                && head != 0
                && (with_stuck || slot.undoing[family as usize].stuck == 0)
            {
                found.push(slot.xid);
            }
        }
        if let Some(&first) = found.first() {
            locked.state.drain_turn = slot_of(first) as u32 + 1;
        }
        Ok(found)
    }

    pub(super) fn has_files_to_drain(&self) -> Result<bool> {
        let mut locked = self.lock()?;
        let mut slots = 0..locked.slots().len();
        let is_pending = |at: usize| {
            locked.slots()[at].phase == ABORTED && locked.chains()[2 * at + 1].head != 0
        };
        Ok(slots.any(is_pending) || self.control().has_leftovers.load(SeqCst) != 0)
    }

    /// The position of a transaction's newest pending record of a family, or 0.
    pub(crate) fn head(&self, xid: u64, family: Family) -> Result<u64> {
        let mut locked = self.lock()?;
        Ok(if locked.slot(xid).is_some() {
            locked.chains()[2 * slot_of(xid) + family as usize].head
        } else {
            0
        })
    }

    /// Undoes up to `budget_records` of rescind's own records.
    pub(super) fn drain_step(self: &Arc<Self>, budget_records: usize) -> Result<Progress> {
        let aborted = self.aborted(Family::Files, false)?;
        for &xid in &aborted {
            if self.builtin.step(self, xid, budget_records)? != Progress::Busy {
                return Ok(Progress::More);
            }
        }
        if !aborted.is_empty() {
            return Ok(Progress::Busy);
        }
        self.sweep().map(|()| Progress::Finished)
    }

    /// Undoes all of rescind's own pending records, and tries again those that failed before.
    pub(crate) fn drain(self: &Arc<Self>) -> Result<()> {
        let mut first_failure = Ok(());
        for xid in self.aborted(Family::Files, true)? {
            match self.builtin.undo(self, xid, 0) {
                Err(error) if error.kind() != ErrorKind::Unrestored => return Err(error),
                result => first_failure = first_failure.and(result),
            }
        }
        self.sweep()?;
        first_failure
    }

    /// Returns once a transaction's records at or after `lowest` are undone, unless that is the
    /// host's to do.
    pub(crate) fn undo(self: &Arc<Self>, xid: u64, lowest: u64) -> Result<()> {
        if self.head(xid, Family::Files)? >= lowest.max(1) {
            self.builtin.undo(self, xid, lowest)?;
        }
        if self.head(xid, Family::Host)? >= lowest.max(1) {
            return Err(waits_for_host());
        }
        Ok(())
    }

    /// Removes what ended transactions left behind when their process died.
    fn sweep(&self) -> Result<()> {
        let flag = &self.control().has_leftovers;
        if flag.swap(0, SeqCst) != 0 {
            let leftovers = self.builtin.leftovers(self).inspect_err(|_| flag.store(1, SeqCst))?;
            let unfinished = self.unfinished()?;
            leftovers
                .into_iter()
                .filter(|xid| !unfinished.contains(xid))
                .for_each(|xid| self.builtin.ended(self, xid));
        }
        Ok(())
    }
}

pub(super) fn waits_for_host() -> Error {
    Error::new(ErrorKind::UndoPending, "the host's own records are pending: pull and confirm them")
}

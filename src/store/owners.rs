//! Who owns a key, and what becomes of transactions whose process has died.

use std::sync::atomic::Ordering::SeqCst;
use std::vec::Vec;

use super::apply::slot_of;
use super::engine::{Engine, Locked};
use super::error::{Error, Result};
use super::shared::{ABORTED, COMMITTED, FREE, Family, OPEN, PREPARED, Slot};

/// The transaction with a pending record on a key.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub xid: u64,
    /// Otherwise it is open or prepared.
    pub is_aborted: bool,
}

impl Locked<'_> {
    #[inline]
    pub fn slot(&mut self, xid: u64) -> Option<&mut Slot> {
        self.slots().get_mut(slot_of(xid)).filter(|slot| slot.xid == xid && slot.phase != FREE)
    }

    /// Aborts a dead process's transactions, and takes back its leases.
    pub fn reap(&mut self, process: u32) {
        for slot in self.slots().iter_mut().filter(|slot| slot.phase != FREE) {
            if slot.phase == OPEN && slot.owner == process {
                slot.phase = ABORTED;
            }
            for undoing in slot.undoing.iter_mut().filter(|undoing| undoing.lessee == process) {
                undoing.lessee = 0;
            }
            for undoing in slot.undoing.iter_mut().filter(|undoing| undoing.waiter == process) {
                undoing.waiter = 0;
            }
        }
        if std::mem::take(&mut self.state.processes[process as usize - 1]) != 0 {
            self.engine.control().has_leftovers.store(1, SeqCst);
        }
    }

    /// Reaps the process if it is dead.
    pub fn check_on(&mut self, process: u32) -> Result<()> {
        let is_other =
            (1..=super::MAX_PROCESSES as u32).contains(&process) && process != self.engine.process;
        if is_other && !self.engine.presence.is_alive(process)? {
            self.reap(process);
        }
        Ok(())
    }

    /// Checks on every process that has a transaction open or a chain leased.
    pub fn check_on_all(&mut self) -> Result<()> {
        let mut processes = Vec::new();
        for slot in self.slots().iter().filter(|slot| slot.phase != FREE) {
            processes.extend((slot.phase == OPEN).then_some(slot.owner));
            processes.extend(slot.undoing.map(|undoing| undoing.lessee));
        }
        processes.sort_unstable();
        processes.dedup();
        processes.into_iter().try_for_each(|process| self.check_on(process))
    }

    /// Whether nothing is left of a transaction but to make its end durable and free its slot.
    pub fn is_over(&mut self, at: usize) -> bool {
        let (slot, heads) =
            (self.slots()[at], self.chains()[2 * at].head | self.chains()[2 * at + 1].head);
        let is_idle = slot.undoing.iter().all(|undoing| undoing.lessee == 0 && undoing.mark == 0);
        slot.phase == COMMITTED || (slot.phase == ABORTED && heads == 0 && is_idle)
    }

    pub fn conflict(&mut self, owner: u64) -> Error {
        Error::conflict(owner, self.gid_of(owner).ok().flatten().as_deref())
    }
}

impl Engine {
    /// Finishes any commit, and reaps any dead process, that stands in the way of the answer.
    pub(crate) fn owner(&self, key: u64, family: Family) -> Result<Option<Owner>> {
        loop {
            let mut locked = self.lock()?;
            let Some(hit) = locked.find(key, family)? else { return Ok(None) };
            let Slot { xid, phase, owner, .. } = locked.slots()[hit.chain / 2];
            match phase {
                COMMITTED => {
                    drop(locked);
                    self.conclude(xid)?;
                    continue;
                }
                OPEN => locked.check_on(owner)?,
                _ => {}
            }
            return Ok(Some(Owner {
                xid,
                is_aborted: locked.slots()[hit.chain / 2].phase == ABORTED,
            }));
        }
    }

    pub(crate) fn conflict(&self, owner: u64) -> Error {
        self.lock().map_or_else(|error| error, |mut locked| locked.conflict(owner))
    }

    /// The xids of all unfinished transactions.
    pub(crate) fn unfinished(&self) -> Result<Vec<u64>> {
        Ok(self
            .lock()?
            .slots()
            .iter()
            .filter(|slot| slot.phase != FREE)
            .map(|slot| slot.xid)
            .collect())
    }

    /// The xids of the prepared and the aborted transactions, in which no one is working.
    pub(crate) fn unattended(&self) -> Result<Vec<u64>> {
        let mut locked = self.lock()?;
        locked.check_on_all()?;
        let slots = locked.slots().iter().filter(|slot| [PREPARED, ABORTED].contains(&slot.phase));
        Ok(slots.map(|slot| slot.xid).collect())
    }

    /// Frees the slot of a transaction that is over, once that is durable. Anyone may do it.
    pub(super) fn conclude(&self, xid: u64) -> Result<()> {
        self.conclude_from(self.lock()?, xid)
    }

    #[inline]
    pub(super) fn conclude_from<'e>(&'e self, mut locked: Locked<'e>, xid: u64) -> Result<()> {
        let at = slot_of(xid);
        loop {
            let Some(decided) = locked.slot(xid).map(|slot| slot.decided) else { return Ok(()) };
            if !locked.is_over(at) {
                return Ok(());
            }
            if self.is_durable(decided) {
                break;
            }
            drop(locked);
            self.flush(decided)?;
            locked = self.lock()?;
        }
        let keeps_files = locked.slots()[at].keeps_files != 0;
        locked.release(at);
        drop(locked);
        if keeps_files {
            self.builtin.ended(self, xid);
        }
        Ok(())
    }

    /// Reaps the dead, and concludes whatever is over.
    pub(super) fn tidy(&self) -> Result<()> {
        let mut locked = self.lock()?;
        locked.check_on_all()?;
        let mut over = Vec::new();
        for at in 0..locked.slots().len() {
            if locked.is_over(at) {
                over.push(locked.slots()[at].xid);
            }
        }
        drop(locked);
        over.into_iter().try_for_each(|xid| self.conclude(xid))
    }
}

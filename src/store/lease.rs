//! The right to undo one chain, and the marks that say what has been undone.
//! 1. A chain has one lessee at a time, so no record is applied late by a second caller.
//! 2. The lessee marks a record only after its inverse is durable.

use std::sync::Arc;
use std::time::Duration;
use std::vec::Vec;

use zerocopy::IntoBytes;

use super::apply::{KIND_MARK, mark_bytes, slot_of};
use super::engine::Engine;
use super::error::Result;
use super::log::{Placing, control_record};
use super::shared::{ABORTED, Family, Gaps, OPEN};
use crate::undo::Record;
use crate::undo::key_index::Chain;
use crate::undo::pending::{Links, Pending};

pub(crate) enum Leasing {
    Held(Lease),
    Busy,
    /// The transaction has ended.
    Gone,
}

pub(crate) struct Lease {
    pub engine: Arc<Engine>,
    pub xid: u64,
    family: Family,
    is_aborted: bool,
    /// As it will be after the next mark.
    pub chain: Chain,
    /// Where an unfinished pass goes on, or 0.
    pub resume: u64,
    pub is_stuck: bool,
    marked_head: u64,
    gaps: Gaps,
    reserved_bytes: u64,
    settled_records: u64,
    /// The next mark's payload.
    payload: Vec<[u64; 2]>,
}

#[inline]
pub(crate) fn links_of<'a>(record: &Record<'a>) -> Links<'a> {
    Links { previous: record.previous(), keys: record.keys(), older: record.links() }
}

impl Lease {
    /// The transaction is aborted, or is the caller's own.
    pub fn take(engine: &Arc<Engine>, xid: u64, family: Family) -> Result<Leasing> {
        engine.check_writable()?;
        let (at, mut locked) = (slot_of(xid), engine.lock()?);
        let Some(&mut slot) = locked.slot(xid).filter(|slot| [OPEN, ABORTED].contains(&slot.phase))
        else {
            return Ok(Leasing::Gone);
        };
        locked.check_on(slot.undoing[family as usize].lessee)?;
        let undoing = &mut locked.slots()[at].undoing[family as usize];
        if undoing.lessee != 0 {
            return Ok(Leasing::Busy);
        }
        undoing.lessee = engine.process;
        let (undoing, head) = (*undoing, locked.chains()[2 * at + family as usize].head);
        drop(locked);
        let mut lease = Self {
            engine: engine.clone(),
            xid,
            family,
            is_aborted: slot.phase == ABORTED,
            chain: Chain::default(),
            resume: undoing.resume,
            is_stuck: undoing.stuck != 0,
            marked_head: 0,
            gaps: Gaps::ANY_KEY,
            reserved_bytes: 0,
            settled_records: 0,
            payload: std::vec![[0; 2]],
        };
        // A prepared transaction's abort, or the mark of a lessee that died, may not be durable yet.
        // Nor may the newest records, and a half-done inverse is a change like any other.
        let newest = undoing.mark.max(head);
        lease.finish_mark(slot.decided.max(newest + u64::from(newest != 0)))?;
        Ok(Leasing::Held(lease))
    }

    /// Waits for the lease. Only for the `Files` family, whose lessees never wait for the host.
    pub fn wait(engine: &Arc<Engine>, xid: u64) -> Result<Option<Self>> {
        let mut pause = Duration::from_micros(20);
        loop {
            let taken = Self::take(engine, xid, Family::Files);
            if let Some(slot) = engine.lock()?.slot(xid) {
                let waiter = if matches!(taken, Ok(Leasing::Busy)) { engine.process } else { 0 };
                slot.undoing[Family::Files as usize].waiter = waiter;
            }
            match taken? {
                Leasing::Held(lease) => return Ok(Some(lease)),
                Leasing::Gone => return Ok(None),
                Leasing::Busy => {}
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_micros(500));
        }
    }

    /// Whether a live process is waiting for the lease.
    pub fn is_wanted(&self) -> Result<bool> {
        let (mut locked, at, family) =
            (self.engine.lock()?, slot_of(self.xid), self.family as usize);
        let waiter = locked.slots()[at].undoing[family].waiter;
        locked.check_on(waiter)?;
        Ok(locked.slots()[at].undoing[family].waiter != 0)
    }

    /// The most records that one mark may settle, so that it fills at most a quarter of a segment.
    pub fn most_records(&self) -> usize {
        (self.engine.segment_bytes() as usize / 1024).max(1)
    }

    pub fn chain_index(&self) -> usize {
        2 * slot_of(self.xid) + self.family as usize
    }

    /// The position of a key's newest pending record in this chain, as of the last mark, or 0.
    pub fn newest(&self, key: u64) -> Result<u64> {
        let found = self.engine.lock()?.index().newest(key, self.chain_index());
        found.map_err(|error| self.engine.index_damage(error))
    }

    /// Moves a cursor past a record, and says whether the record is pending.
    #[inline]
    pub fn advance(&self, pending: &mut Pending, record: &Record<'_>) -> Result<bool> {
        pending.advance_with(links_of(record), &self.chain, |key| {
            if self.gaps.may_hold(key) { self.newest(key) } else { Ok(record.position()) }
        })
    }

    /// Notes that a record's inverse is durable. With `at_head`, no newer record is pending.
    #[inline]
    pub fn settled(&mut self, record: &Record<'_>, at_head: bool) {
        for (&key, &older) in record.keys().iter().zip(record.links()) {
            // An aborted chain's head only falls, which ends a key's last entry with no write.
            if !(at_head && self.is_aborted && older == 0) {
                self.payload.push([key, older]);
            }
        }
        match at_head {
            true => self.chain.head = record.previous(),
            false => self.chain.flags |= Chain::HAS_GAPS,
        }
        self.chain.records = self.chain.records.saturating_sub(1);
        self.reserved_bytes = self.reserved_bytes.saturating_sub(mark_bytes(record.keys().len()));
        self.settled_records += 1;
    }

    /// Logs what was settled, makes that durable, and only then frees the keys.
    pub fn mark(&mut self) -> Result<()> {
        if self.settled_records == 0 && self.chain.head == self.marked_head {
            return Ok(());
        }
        let engine = &*self.engine;
        engine.check_writable()?;
        self.payload[0] =
            if self.chain.head == 0 { [0, 0] } else { [self.chain.records, self.reserved_bytes] };
        let offset = self.family as u32 | (self.chain.flags & Chain::HAS_GAPS) << 1;
        let placing = Placing { xid: self.xid, previous: self.chain.head, ..Placing::default() };
        let mut locked = engine.lock()?;
        locked.append(control_record(KIND_MARK, offset, self.payload.as_bytes()), placing)?;
        locked.state.applied += std::mem::take(&mut self.settled_records);
        let (end, is_due) = (engine.end(), locked.is_checkpoint_due());
        drop(locked);
        self.payload.truncate(1);
        self.finish_mark(end)?;
        if is_due { self.engine.checkpoint_if_free() } else { Ok(()) }
    }

    fn finish_mark(&mut self, durable: u64) -> Result<()> {
        self.engine.flush(durable)?;
        let (at, chain, mut locked) = (slot_of(self.xid), self.chain_index(), self.engine.lock()?);
        locked.finish_mark(at, self.family)?;
        self.chain = locked.chains()[chain];
        self.marked_head = self.chain.head;
        let undoing = &locked.slots()[at].undoing[self.family as usize];
        (self.reserved_bytes, self.gaps) = (undoing.reserved_bytes, undoing.gaps);
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Ok(mut locked) = self.engine.lock() else { return };
        let Some(slot) = locked.slot(self.xid) else { return };
        let undoing = &mut slot.undoing[self.family as usize];
        (undoing.lessee, undoing.resume, undoing.stuck) = (0, self.resume, self.is_stuck.into());
        // If this fails the slot stays, and the next `tidy` frees it.
        let _ = self.engine.conclude_from(locked, self.xid);
    }
}

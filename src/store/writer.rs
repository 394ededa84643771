//! An open transaction's own state: appending its records, and deciding it.

use std::any::Any;
use std::boxed::Box;
use std::sync::Arc;

use super::apply::{KIND_COMMIT, family_of, mark_bytes, slot_of};
use super::drain::waits_for_host;
use super::engine::{Engine, Locked};
use super::error::{Error, Result};
use super::log::{Placing, control_record, stride_of};
use super::shared::{ABORTED, COMMITTED, FREE, Family};
use super::unsynced::Unsynced;
use crate::ErrorKind;
use crate::undo::record::FLAG_VALUE;
use crate::undo::{MAX_KEYS, NewRecord, Record};

/// Dropping it aborts the transaction.
pub(crate) struct Writer {
    pub engine: Arc<Engine>,
    pub xid: u64,
    /// The log position of the newest savepoint. No record is skipped across it.
    pub savepoint: u64,
    pub unsynced: Unsynced,
    /// Whatever the `files` piece keeps from one operation to the next.
    pub builtin: Option<Box<dyn Any + Send>>,
    /// A rollback to this position has not finished, so the transaction cannot go on.
    pub(super) rolling_back_to: Option<u64>,
    is_doomed: bool,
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
    pub(super) fn begin(engine: &Arc<Engine>) -> Result<Self> {
        engine.check_writable()?;
        let mut xid = engine.lock()?.begin();
        if xid.is_none() {
            engine.tidy()?;
            xid = engine.lock()?.begin();
        }
        let full = || {
            let most = engine.geometry.transactions;
            Error::new(
                ErrorKind::Full,
                std::format!("{most} transactions are open, prepared or undrained"),
            )
        };
        Ok(Self {
            xid: xid.ok_or_else(full)?,
            engine: engine.clone(),
            savepoint: 0,
            unsynced: Unsynced::default(),
            builtin: None,
            rolling_back_to: None,
            is_doomed: false,
            is_open: true,
        })
    }

    pub(super) fn check_open(&self) -> Result<()> {
        match self.is_open {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::State, "the transaction has ended")),
        }
    }

    /// Refuses new work unless the transaction is open and whole.
    #[inline]
    pub fn check_usable(&mut self) -> Result<()> {
        self.check_open()?;
        self.engine.check_writable()?;
        if self.is_doomed {
            return Err(Error::new(
                ErrorKind::Unrestored,
                "a failed operation could not be taken back; roll back",
            ));
        }
        if let Some(position) = self.rolling_back_to {
            if self.engine.head(self.xid, Family::Files)? >= position {
                return Err(Error::new(
                    ErrorKind::Unrestored,
                    "an earlier rollback to a savepoint did not finish",
                ));
            }
            if self.engine.head(self.xid, Family::Host)? >= position {
                return Err(waits_for_host());
            }
            self.rolling_back_to = None;
        }
        Ok(())
    }

    /// Takes the record's keys and appends it, unless `covers` says that the only key's newest
    /// record makes it pointless.
    #[inline]
    pub fn append(
        &mut self,
        record: NewRecord<'_>,
        covers: impl Fn(&Record<'_>) -> bool,
    ) -> Result<Appended> {
        let (engine, family) = (&*self.engine, family_of(record.kind).unwrap_or(Family::Host));
        let (chain, key_count) = (2 * slot_of(self.xid) + family as usize, record.keys.len());
        if record.stride(key_count) as u64 > engine.segment_bytes() / 2 {
            return Err(Error::new(ErrorKind::Limit, "the record is larger than half a segment"));
        }
        let mut links = [0; MAX_KEYS];
        let mut locked = self.lock_keys(record.keys, family, &mut links)?;
        if key_count == 1 && record.flags & FLAG_VALUE != 0 && links[0] >= self.savepoint.max(1) {
            let guard = crossbeam_epoch::pin();
            let newest = locked.read(links[0], &guard)?;
            if covers(&newest) {
                locked.state.skipped += 1;
                return Ok(Appended { end: links[0] + stride_of(&newest), skipped: true });
            }
        }
        let mut spot = None;
        for (&key, link) in record.keys.iter().zip(links) {
            spot = Some(if link == 0 {
                locked.free_spot(key, chain, key_count)?
            } else {
                locked.spot_for(key, chain, key_count)?
            });
        }
        locked.make_room(record.stride(key_count), mark_bytes(key_count))?;
        let (previous, spot) = (locked.chains()[chain].head, spot.filter(|_| key_count == 1));
        locked.append(
            record,
            Placing { xid: self.xid, previous, links: &links[..key_count], spot },
        )?;
        let (end, is_due) = (engine.end(), locked.is_checkpoint_due());
        drop(locked);
        if is_due {
            engine.checkpoint_if_free()?;
        }
        Ok(Appended { end, skipped: false })
    }

    /// Locks the store at a moment when no other transaction has any of the keys, and finds this
    /// one's newest record on each.
    #[inline(always)]
    fn lock_keys(&self, keys: &[u64], family: Family, links: &mut [u64]) -> Result<Locked<'_>> {
        'again: loop {
            let mut locked = self.engine.lock()?;
            for (&key, link) in keys.iter().zip(&mut *links) {
                match locked.find(key, family)? {
                    Some(hit) if hit.chain / 2 != slot_of(self.xid) => drop(locked),
                    hit => {
                        *link = hit.map_or(0, |hit| hit.position);
                        continue;
                    }
                }
                match self.engine.owner(key, family)? {
                    None => continue 'again,
                    Some(owner) if !owner.is_aborted => {
                        return Err(self.engine.conflict(owner.xid));
                    }
                    Some(_) => {
                        return Err(Error::new(
                            ErrorKind::UndoPending,
                            "a key must first be settled: pull its records",
                        ));
                    }
                }
            }
            return Ok(locked);
        }
    }

    /// Leaves the transaction fit only to be rolled back whole.
    pub fn doom(&mut self) {
        self.is_doomed = true;
    }

    /// Says that the transaction is about to keep files, which its end must remove.
    pub fn will_keep_files(&self) -> Result<()> {
        self.engine.lock()?.slots()[slot_of(self.xid)].keeps_files = 1;
        Ok(())
    }

    /// Undoes rescind's own records back to `position`; the host's are then its to pull.
    pub fn rollback_to(&mut self, position: u64) -> Result<()> {
        self.check_open()?;
        self.engine.check_writable()?;
        let position = self.rolling_back_to.map_or(position, |earlier| earlier.min(position));
        self.rolling_back_to = Some(position);
        self.unsynced.sync(&self.engine)?;
        self.engine.undo(self.xid, position)
    }

    /// Locks the store for a decision, once all that the transaction did is durable.
    #[inline]
    fn lock_to_decide(&mut self) -> Result<Locked<'_>> {
        self.check_usable()?;
        self.unsynced.sync(&self.engine)?;
        let mut locked = self.engine.lock()?;
        match locked.slots()[slot_of(self.xid)].undoing[Family::Host as usize].lessee {
            0 => Ok(locked),
            _ => Err(Error::new(ErrorKind::State, "the transaction has an unconfirmed batch")),
        }
    }

    /// Writes the commit record. With `at_once`, also waits for it to be durable.
    #[inline]
    pub(super) fn commit(&mut self, at_once: bool) -> Result<()> {
        let (xid, at) = (self.xid, slot_of(self.xid));
        let written = self.lock_to_decide().and_then(|mut locked| {
            match locked.slots()[at].began {
                0 => locked.slots()[at].phase = COMMITTED,
                _ => drop(locked.append(
                    control_record(KIND_COMMIT, 0, &[]),
                    Placing { xid, ..Placing::default() },
                )?),
            }
            let engine = locked.engine;
            Ok(if at_once { engine.conclude_from(locked, xid) } else { Ok(()) })
        });
        let concluded = written.inspect_err(|_| self.abort(true))?;
        self.close();
        concluded
    }

    /// Writes the prepare record, and returns the position that must be durable.
    pub(super) fn prepare(&mut self, gid: &[u8]) -> Result<u64> {
        let xid = self.xid;
        let end = self.lock_to_decide()?.prepare(xid, gid)?;
        self.close();
        Ok(end)
    }

    /// Changes one word, so it cannot fail.
    pub(super) fn abort(&mut self, is_deferred: bool) {
        if !self.is_open {
            return;
        }
        let (engine, at) = (&self.engine, slot_of(self.xid));
        // With no lock this is a forked child, and the transaction is still its parent's.
        if let Ok(mut locked) = engine.lock() {
            locked.slots()[at].phase = ABORTED;
            let has_files = locked.chains()[2 * at + Family::Files as usize].head != 0;
            let _ = engine.conclude_from(locked, self.xid);
            if has_files && is_deferred {
                engine.drain_later();
            }
        }
        self.close();
    }

    fn close(&mut self) {
        self.is_open = false;
        (self.unsynced, self.builtin) = (Unsynced::default(), None);
    }
}

impl Drop for Writer {
    #[inline]
    fn drop(&mut self) {
        self.abort(true);
    }
}

impl Locked<'_> {
    /// Takes the lowest free slot, which is also the room for the transaction's abort.
    #[inline]
    fn begin(&mut self) -> Option<u64> {
        let (lowest, in_use) = (self.state.lowest_free as usize, self.slots().len());
        let at = (lowest..in_use).find(|&at| self.slots()[at].phase == FREE).unwrap_or(in_use);
        if at == self.engine.geometry.transactions as usize {
            return None;
        }
        let xid = self.state.next_sequence << 16 | at as u64;
        self.occupy(at, xid, self.engine.process);
        self.state.lowest_free = at as u32 + 1;
        Some(xid)
    }
}

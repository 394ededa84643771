//! What each record does to the shared state.
//!
//! Appending, recovery and the repair after a killed appender all come through here.
//! 1. Applying a record twice, or again after a part, gives the same state as applying it once.
//! 2. A mark reaches the key index only once it is durable, so the index never shows as settled
//!    part of what a recovery would undo again.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use zerocopy::FromBytes;

use super::builtin::FIRST_BUILTIN_KIND;
use super::engine::Locked;
use super::error::Result;
use super::log::stride_of;
use super::segments::is_possible_count;
use super::shared::{ABORTED, COMMITTED, FREE, Family, OPEN, PREPARED, Slot};
use crate::undo::key_index::{Chain, Spot};
use crate::undo::record::HEADER_BYTES;
use crate::undo::{FIRST_HOST_KIND, KIND_PAGE_IMAGE, Record};

/// The payload is the GID.
pub(super) const KIND_PREPARE: u16 = 2;
pub(super) const KIND_COMMIT: u16 = 3;
/// Only a prepared transaction's abort is logged: any other is aborted for want of a decision.
pub(super) const KIND_ABORT: u16 = 4;
/// Records are settled. `previous` is the chain's new head, and `offset` its family plus twice its
/// `HAS_GAPS`. The payload is its count of records and its reserved bytes, then pairs of a key and
/// that key's newest pending record.
pub(super) const KIND_MARK: u16 = 5;
/// Ends a segment. `offset` is the extent of the next.
pub(super) const KIND_NEXT_SEGMENT: u16 = 6;

/// The family of a record that undoes something.
#[inline]
pub(super) fn family_of(kind: u16) -> Option<Family> {
    match kind {
        KIND_PAGE_IMAGE | FIRST_HOST_KIND.. => Some(Family::Host),
        FIRST_BUILTIN_KIND.. => Some(Family::Files),
        _ => None,
    }
}

/// The size of a mark that settles one record alone.
#[inline]
pub(super) fn mark_bytes(key_count: usize) -> u64 {
    (HEADER_BYTES + 16 + 16 * key_count) as u64
}

#[inline]
pub(super) fn slot_of(xid: u64) -> usize {
    usize::from(xid as u16)
}

impl Locked<'_> {
    #[inline(always)]
    pub fn apply(&mut self, record: &Record<'_>, extent: u32, spot: Option<Spot>) -> Result<()> {
        let (engine, at, position) = (self.engine, slot_of(record.xid()), record.position());
        let damaged = |cause| engine.log_damage(crate::Error::damaged(cause, 0), extent, position);
        if self.slots().get(at).is_none_or(|slot| slot.xid != record.xid() || slot.phase == FREE) {
            if at >= engine.geometry.transactions as usize {
                return Err(damaged("a record names an impossible transaction"));
            }
            self.occupy(at, record.xid(), 0);
        }
        self.hold(extent, at);
        let slot = &mut self.slots()[at];
        if slot.began == 0 {
            slot.began = position;
        }
        let phase = match (record.kind(), family_of(record.kind())) {
            (_, Some(_)) if record.links().is_empty() => {
                return Err(damaged("a record has no key"));
            }
            (_, Some(family)) => return self.enter(record, at, family, spot),
            (KIND_MARK, _) => {
                slot.undoing[record.offset() as usize % 2].mark = position;
                return Ok(());
            }
            (KIND_PREPARE, _) => {
                slot.prepare = position;
                PREPARED
            }
            (KIND_COMMIT, _) => COMMITTED,
            (KIND_ABORT, _) => ABORTED,
            _ => return Err(damaged("a record has an unknown kind")),
        };
        (slot.decided, slot.owner) = (position + stride_of(record), 0);
        slot.phase = phase;
        Ok(())
    }

    #[inline]
    fn enter(
        &mut self,
        record: &Record<'_>,
        at: usize,
        family: Family,
        spot: Option<Spot>,
    ) -> Result<()> {
        let (chain_at, position) = (2 * at + family as usize, record.position());
        let chain = &mut self.chains()[chain_at];
        if chain.head != position {
            chain.first = if chain.first == 0 { position } else { chain.first };
            chain.records += 1;
            chain.head = position;
            let promised = mark_bytes(record.keys().len());
            self.slots()[at].undoing[family as usize].reserved_bytes += promised;
            self.state.reserved_bytes += promised;
        }
        if self.views.skip_index {
            return Ok(());
        }
        for &key in record.keys() {
            let spot = match spot {
                Some(spot) => spot,
                None => self.spot_for(key, chain_at, 1)?,
            };
            self.index().put(spot, key, chain_at, position);
        }
        Ok(())
    }

    /// The entry for a key's next record, with `needed` free if the key has none to reuse.
    pub fn spot_for(&mut self, key: u64, chain: usize, needed: usize) -> Result<Spot> {
        match self.index().own_spot(key, chain) {
            Some(spot) => Ok(spot),
            None => self.free_spot(key, chain, needed),
        }
    }

    #[inline]
    pub fn free_spot(&mut self, key: u64, chain: usize, needed: usize) -> Result<Spot> {
        loop {
            match self.index().free_spot(key, chain, needed) {
                Some(spot) => return Ok(spot),
                None => self.add_level()?,
            }
        }
    }

    /// Makes a chain's logged mark take effect, if it has one. The mark is durable.
    pub fn finish_mark(&mut self, at: usize, family: Family) -> Result<()> {
        let (engine, chain_at, guard) =
            (self.engine, 2 * at + family as usize, crossbeam_epoch::pin());
        let position = self.slots()[at].undoing[family as usize].mark;
        if position == 0 {
            return Ok(());
        }
        let mark = self.read(position, &guard)?;
        let (records, reserved_bytes, lowered) = match <[[u64; 2]]>::ref_from_bytes(mark.payload())
        {
            Ok([[records, bytes], lowered @ ..]) if is_possible_count(records | bytes) => {
                (records, bytes, lowered)
            }
            _ => {
                let error = crate::Error::damaged("a mark is malformed", 0);
                return Err(engine.log_damage(error, self.extent_of(position)?, position));
            }
        };
        // Counted first: whoever finds a key free must then find the count changed.
        engine.control().releases.fetch_add(family as u64, SeqCst);
        let has_gaps = mark.offset() >> 1 & Chain::HAS_GAPS;
        for &[key, older] in lowered {
            if has_gaps != 0 {
                self.slots()[at].undoing[family as usize].gaps.add(key);
            }
            if !self.views.skip_index {
                self.index()
                    .lower(key, chain_at, older)
                    .map_err(|error| engine.index_damage(error))?;
            }
        }
        let chain = &mut self.chains()[chain_at];
        chain.flags |= has_gaps;
        (chain.head, chain.records) = (mark.previous(), *records);
        let undoing = &mut self.slots()[at].undoing[family as usize];
        let before = std::mem::replace(&mut undoing.reserved_bytes, *reserved_bytes);
        compiler_fence(SeqCst);
        undoing.mark = 0;
        self.state.reserved_bytes =
            self.state.reserved_bytes.saturating_sub(before).saturating_add(*reserved_bytes);
        Ok(())
    }

    /// Gives a slot to a transaction. In recovery the slot may still hold an aborted one that was
    /// undone whole, which leaves no record of its end.
    pub fn occupy(&mut self, at: usize, xid: u64, owner: u32) {
        while self.state.slots_in_use as usize <= at {
            let new = self.state.slots_in_use as usize;
            // SAFETY: `new` is below the geometry's limit, and the mutex makes the arrays ours.
            // They are cleared before they are counted, in case this process is killed between.
            unsafe {
                self.slots().as_mut_ptr().add(new).write(Slot::default());
                self.first_chain().add(2 * new).write_bytes(0, 2);
            }
            compiler_fence(SeqCst);
            self.state.slots_in_use += 1;
        }
        if self.slots()[at].phase != FREE {
            self.release(at);
        }
        self.state.next_sequence = self.state.next_sequence.max((xid >> 16) + 1);
        self.slots()[at] = Slot { xid, owner, ..Slot::default() };
        compiler_fence(SeqCst);
        self.slots()[at].phase = OPEN;
    }

    /// Forgets a finished transaction, and so frees its keys and segments.
    #[inline]
    pub fn release(&mut self, at: usize) {
        if self.chains()[2 * at + Family::Files as usize].first != 0 {
            self.engine.control().releases.fetch_add(1, SeqCst);
        }
        let in_use = self.chains().len();
        let mut index = self.index();
        index.release(2 * at, in_use);
        index.release(2 * at + 1, in_use);
        compiler_fence(SeqCst);
        let slot = &mut self.slots()[at];
        slot.phase = FREE;
        let reserved =
            slot.undoing[0].reserved_bytes.saturating_add(slot.undoing[1].reserved_bytes);
        self.state.reserved_bytes = self.state.reserved_bytes.saturating_sub(reserved);
        self.state.lowest_free = self.state.lowest_free.min(at as u32);
    }

    /// Finishes the record that a killed process was appending, and derives again whatever it may
    /// have left half done.
    #[cold]
    pub fn repair(&mut self) -> Result<()> {
        let guard = crossbeam_epoch::pin();
        if let Some((record, extent)) = self.unpublished(&guard)? {
            self.publish(&record, extent, None)?;
        }
        self.derive()?;
        self.state.needs_repair = 0;
        Ok(())
    }

    /// Works out the totals and the prepared table from the slots.
    pub fn derive(&mut self) -> Result<()> {
        let live = self.slots().iter().filter(|slot| slot.phase != FREE);
        let reserved = live.flat_map(|slot| slot.undoing).map(|undoing| undoing.reserved_bytes);
        self.state.reserved_bytes = reserved.fold(0, u64::saturating_add);
        self.state.depth = self.chains().iter().map(|chain| chain.depth).max().unwrap_or(0);
        (self.state.lowest_free, self.state.free_extents) = (0, 0);
        self.load_table()
    }
}

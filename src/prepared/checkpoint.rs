//! Checkpoints: which entries to spill.
//! 1. An entry becomes spilled only when the checkpoint that yielded it is confirmed.
//! 2. The mark is on the entry, not its slot: one that takes over a slot starts unmarked.

use static_assertions::assert_eq_size;

use super::memory::{DAMAGED, Parts};
use super::{Entry, Stage, Table};
use crate::{Error, ErrorKind};

/// A checkpoint's progress. Drop it to give up: the next checkpoint offers its entries again.
#[derive(Debug)]
#[repr(C)]
#[must_use = "entries count as spilled only once the checkpoint is confirmed"]
pub struct Checkpoint {
    redo: u64,
    number: u64,
    /// Slots `first_slot..end_slot` hold all that was yielded, and the search resumes after them.
    first_slot: u32,
    end_slot: u32,
}

assert_eq_size!(Checkpoint, [u64; 3]);

impl Table<'_> {
    /// Starts a checkpoint, and ends any earlier one that was not confirmed.
    ///
    /// Entries may be added and removed while it runs, but each whose state ends at or before
    /// `redo` must have its positions by now: the checkpoint may miss one that gets them later.
    pub fn checkpoint_begin(&mut self, redo: u64) -> Result<Checkpoint, Error> {
        let number = self.parts()?.header.checkpoint.wrapping_add(1);
        self.parts_mut().header.checkpoint = number;
        Ok(Checkpoint { redo, number, first_slot: 0, end_slot: 0 })
    }

    /// The next unspilled entry whose state ends at or before the redo point, in no set order.
    ///
    /// # Errors
    /// `State` if the checkpoint has ended.
    pub fn checkpoint_next(&mut self, of: &mut Checkpoint) -> Result<Option<Entry<'_>>, Error> {
        let mut rest = self.during(of)?.occupied(of.end_slot as usize);
        let due = rest.find(|(_, slot, stage)| stage.needs_log() && slot.end <= of.redo);
        let Some((number, ..)) = due else { return Ok(None) };
        drop(rest);
        let slot = self.parts_mut().slots.get_mut(number).ok_or(DAMAGED)?;
        (slot.offered_by, slot.stage) = (of.number, Stage::Offered as u32);
        if of.first_slot == 0 {
            of.first_slot = number as u32;
        }
        of.end_slot = number as u32 + 1;
        self.parts()?.entry(number).map(Some)
    }

    /// Marks as spilled the entries that the checkpoint yielded and that are still here, and
    /// returns how many. Call it once their state is synced.
    ///
    /// # Errors
    /// `State` if the checkpoint has ended.
    pub fn checkpoint_confirm(&mut self, checkpoint: Checkpoint) -> Result<usize, Error> {
        self.during(&checkpoint)?;
        let parts = self.parts_mut();
        let yielded = checkpoint.first_slot as usize..checkpoint.end_slot as usize;
        let mut spilled = 0;
        for slot in parts.slots.get_mut(yielded).ok_or(DAMAGED)? {
            if slot.stage == Stage::Offered as u32 && slot.offered_by == checkpoint.number {
                slot.stage = Stage::Spilled as u32;
                spilled += 1;
            }
        }
        parts.header.checkpoint = checkpoint.number.wrapping_add(1);
        Ok(spilled)
    }

    fn during(&self, checkpoint: &Checkpoint) -> Result<Parts<'_>, Error> {
        let parts = self.parts()?;
        if checkpoint.number == 0 || parts.header.checkpoint != checkpoint.number {
            return Err(Error::new(ErrorKind::State, "the checkpoint has ended"));
        }
        Ok(parts)
    }
}

//! The walk along one chain.

use super::log::Log;
use super::record::Record;
use super::ring::{Linked, Ring};
use crate::Error;

/// A cursor along one chain, newest first. It borrows nothing, so it may be kept between steps.
// C sees this layout as `rescind_undo_walk`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Walk {
    pub(super) xid: u64,
    pub(super) next: u64,
    pub(super) savepoint: u64,
    /// The record whose link `next` is, or 0 at the head.
    pub(super) linked_from: u64,
}

impl Walk {
    /// Starts at `head`, the newest record of `xid`. The walk yields the records at or after
    /// `savepoint`, an earlier [`Log::end`]; with 0 it yields the whole chain.
    pub const fn new(xid: u64, head: u64, savepoint: u64) -> Self {
        Self { xid, next: head, savepoint, linked_from: 0 }
    }

    /// The newest record not yet yielded: after a walk to a savepoint, the chain's new head.
    pub fn head(&self) -> u64 {
        self.next
    }

    /// Whether it has reached its savepoint, or the chain's start.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.next < self.savepoint.max(1)
    }

    /// Writes the next records to `out`, whose length is the budget, and returns how many.
    /// 0 ends the walk.
    ///
    /// # Errors
    /// `Damaged`, with the position of the bad record or of the record that holds the bad link.
    /// The good records before it are returned first. `Argument` if `out` is empty.
    #[inline]
    pub fn next<'l>(&mut self, log: &'l Log<'_>, out: &mut [Record<'l>]) -> Result<usize, Error> {
        if out.is_empty() {
            return Err(Error::argument("the budget is 0"));
        }
        let (ring, mut walk, mut count) = (log.ring(), *self, 0);
        while count < out.len() && !walk.is_done() {
            match walk.step(&ring) {
                Ok(linked) => {
                    out[count] = linked.record;
                    count += usize::from(!linked.is_settled);
                }
                Err(error) if count == 0 => return Err(error),
                Err(_) => break,
            }
        }
        *self = walk;
        Ok(count)
    }

    /// Checks the next record, and moves past it.
    #[inline(always)]
    pub(super) fn step<'l>(&mut self, ring: &Ring<'l>) -> Result<Linked<'l>, Error> {
        let linked = ring.follow(self.xid, self.next, self.linked_from)?;
        (self.linked_from, self.next) = (self.next, linked.record.previous);
        Ok(linked)
    }
}

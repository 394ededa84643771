//! The transactions that wait for a key, in the order that they came.
//! 1. A free key goes to its earliest waiter: a newcomer waits behind it, or conflicts with it.
//!    Only the transaction that they are waiting for goes straight through.
//! 2. A wait that would close a circle is refused, unless one in the circle is only standing in
//!    line. That one is let through instead.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::chain::Family;
use super::table::{Stage, Table};
use crate::os::error::Result;
use crate::os::shared::{Carver, Part, shareable};

/// Why a transaction cannot have a key yet.
pub(crate) struct Blocked {
    pub key: u64,
    pub family: Family,
    /// Those that must end first. Empty if it is free, and others are waiting for it.
    pub owners: SmallVec<[u64; 2]>,
}

#[derive(Clone, Copy, Default, IntoBytes)]
#[repr(C)]
struct Wait {
    xid: u64,
    key: u64,
    /// Whom it sleeps on, or 0.
    blocker: u64,
    /// That one's signal when it began to. Once the signal is raised, the blocker may be gone.
    token: u32,
    family: u8,
    is_in_line: u8,
    may_pass: u8,
    padding: u8,
}

#[repr(transparent)]
struct Count(AtomicUsize);

shareable!(Wait);
shareable!(atomic Count);

/// The shared memory of [`Waits`].
pub(super) struct Line {
    count: Part<Count>,
    waits: Part<Wait>,
}

impl Line {
    pub fn new(carver: &mut Carver, transactions: usize) -> Self {
        Self { count: carver.state(), waits: carver.far(transactions) }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count.0.load(Acquire) == 0
    }

    /// # Safety
    /// The caller holds the store's mutex for as long as the result lives, and has no other.
    #[inline(always)]
    pub unsafe fn locked(&self) -> Waits<'_> {
        Waits(self)
    }
}

pub(super) struct Waits<'a>(&'a Line);

impl Waits<'_> {
    fn all(&mut self) -> &mut [Wait] {
        // SAFETY: the mutex is held, and `&mut self` allows no second reference.
        unsafe { &mut self.0.waits.locked()[..self.0.count.0.load(Relaxed)] }
    }

    fn of(&mut self, xid: u64) -> Option<&mut Wait> {
        self.all().iter_mut().find(|wait| wait.xid == xid)
    }

    /// Keeps the order. A kill may leave an entry twice, so this also drops such twins.
    fn retain(&mut self, mut is_kept: impl FnMut(u64) -> bool) {
        let (waits, mut kept) = (self.all(), 0);
        for at in 0..waits.len() {
            if is_kept(waits[at].xid) && (kept == 0 || waits[kept - 1].xid != waits[at].xid) {
                waits[kept] = waits[at];
                kept += 1;
            }
        }
        self.0.count.0.store(kept, Release);
    }

    pub fn leave(&mut self, table: &mut Table<'_>, xid: u64) {
        self.retain(|waiter| waiter != xid && table.stage(waiter) == Stage::OPEN);
        table.raise(xid);
    }

    /// The live waiter for a key that is just ahead of `xid`, or last in line if that is not in it.
    pub fn ahead(
        &mut self,
        table: &mut Table<'_>,
        xid: u64,
        key: u64,
        family: Family,
    ) -> Result<Option<u64>> {
        let waits = self.all();
        let own = waits.iter().position(|wait| wait.xid == xid);
        let is_for_key = |wait: &Wait| (wait.key, wait.family) == (key, family as u8);
        // One that stood behind `xid` may sleep in its host's lock manager until `xid` ends.
        let is_awaited = waits.iter().any(|wait| {
            is_for_key(wait) && wait.blocker == xid && (wait.is_in_line == 0 || own.is_none())
        });
        if is_awaited || own.is_some_and(|own| waits[own].may_pass != 0) {
            return Ok(None);
        }
        for wait in waits[..own.unwrap_or(waits.len())].iter().rev() {
            if is_for_key(wait) && table.check_on(wait.xid)? == Stage::OPEN {
                return Ok(Some(wait.xid));
            }
        }
        Ok(None)
    }

    /// Puts `xid` in line for a key, where it keeps any place that it had.
    pub fn join(
        &mut self,
        table: &mut Table<'_>,
        xid: u64,
        key: u64,
        family: Family,
    ) -> Result<()> {
        if self.of(xid).is_none() {
            self.0.waits.grow()?;
            self.retain(|waiter| table.stage(waiter) == Stage::OPEN);
            let count = self.all().len();
            // SAFETY: as in `all`.
            let Some(free) = (unsafe { self.0.waits.locked() }).get_mut(count) else {
                return Ok(());
            };
            *free = Wait { xid, key, family: family as u8, ..Wait::default() };
            self.0.count.0.store(count + 1, Release);
        }
        if let Some(wait) = self.of(xid) {
            if (wait.key, wait.family) != (key, family as u8) {
                table.raise(xid);
            }
            (wait.key, wait.family, wait.blocker, wait.may_pass) = (key, family as u8, 0, 0);
        }
        Ok(())
    }

    /// Says that `xid` is about to sleep on `blocker`, and gives the token for that one's signal.
    pub fn sleep_on(&mut self, table: &Table<'_>, xid: u64, blocker: u64, is_in_line: bool) -> u32 {
        let token = table.post(blocker).signal.listen();
        if let Some(wait) = self.of(xid) {
            (wait.blocker, wait.token, wait.is_in_line) = (blocker, token, is_in_line.into());
        }
        token
    }

    /// Rule 2, for the sleep that `xid` has just declared. True for a deadlock.
    pub fn is_deadlocked(&mut self, table: &Table<'_>, xid: u64) -> bool {
        let (mut next, mut in_line) = (xid, None);
        for _ in 0..self.all().len() {
            let is_asleep = |wait: &&mut Wait| {
                wait.blocker != 0 && !table.post(wait.blocker).signal.was_raised_since(wait.token)
            };
            let Some(&mut wait) = self.of(next).filter(is_asleep) else { return false };
            in_line = in_line.or((wait.is_in_line != 0).then_some(wait.xid));
            next = wait.blocker;
            if next == xid {
                let Some(passing) = in_line.and_then(|waiter| self.of(waiter)) else { return true };
                passing.may_pass = 1;
                table.raise(passing.blocker);
                break;
            }
        }
        false
    }
}

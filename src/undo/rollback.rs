//! Rolling back in one call.
//!
//! Records pass through a short queue. Each is checked as it enters, and its page starts on its way
//! from memory; it is applied as it leaves. So misses in the log overlap misses in the pages.
//! 1. Records leave in the order that they entered, which for each chain is newest first.
//! 2. A walk moves as its records enter. If the host stops the call, it is moved back.
//! 3. No page is locked while any other callback runs.

use core::mem::MaybeUninit;
use core::{fmt, ptr, slice};

use super::log::Log;
use super::record::{HEADER_BYTES, Record};
use super::ring::{Linked, Ring};
use super::walk::Walk;
use crate::prefetch::prefetch;
use crate::{Error, ErrorKind};

/// The engine whose pages a rollback restores.
pub trait Host {
    /// Why a callback, or the rollback, may fail.
    type Error: From<Error>;

    /// Where `page` probably is, or null. The address is only prefetched, so it may be stale.
    fn locate(&mut self, _page: u64) -> *const u8 {
        ptr::null()
    }

    /// Locks `page`, and gives its bytes. Consecutive images of one page share a lock.
    ///
    /// # Errors
    /// The rollback stops before the image, and does not call `unlock`.
    fn lock(&mut self, page: u64) -> Result<&mut [u8], Self::Error>;

    /// Ends the last `lock`.
    fn unlock(&mut self, _page: u64) {}

    /// Applies a record of one of the host's own kinds.
    ///
    /// # Errors
    /// The rollback stops before the record. By default it always does, with `UndoPending`.
    fn undo(&mut self, _record: &Record<'_>) -> Result<(), Self::Error> {
        Err(Error::new(ErrorKind::UndoPending, "the host must apply its own record").into())
    }
}

/// How far a call got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// How many records it applied.
    pub applied: usize,
    /// False if the budget ran out first. Call again to go on.
    pub is_done: bool,
}

/// A call that ended early. Every record before the one that stopped it was applied, and the same
/// call goes on from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stopped<E> {
    /// The host's error; `Damaged`; or `TooSmall` if an image reaches beyond its page.
    pub cause: E,
    /// How many records it applied.
    pub applied: usize,
    /// The record that stopped it, or that holds the bad link; 0 if none did.
    pub position: u64,
}

impl<E: From<Error>> From<Error> for Stopped<E> {
    fn from(error: Error) -> Self {
        Self { cause: error.into(), applied: 0, position: error.offset().unwrap_or(0) }
    }
}

impl<E: fmt::Display> fmt::Display for Stopped<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the rollback stopped after {} records: {}", self.applied, self.cause)
    }
}

impl<E: fmt::Debug + fmt::Display> core::error::Error for Stopped<E> {}

impl Log<'_> {
    /// Undoes a chain, newest first, until `walk` is done or `budget_records` have been read.
    /// The log is not changed. `walk` is left at the newest record that was not applied.
    ///
    /// # Errors
    /// See [`Stopped`]. `Argument` if the budget is 0.
    #[inline]
    pub fn rollback<H: Host>(
        &self,
        walk: &mut Walk,
        host: &mut H,
        budget_records: usize,
    ) -> Result<Progress, Stopped<H::Error>> {
        sweep(&self.ring(), slice::from_mut(walk), |walk| walk, host, budget_records)
    }
}

/// Several chains go down the log together, a window at a time, so that each part of the log is
/// fetched once for all of them.
const WINDOW_BYTES_PER_CHAIN: u64 = 1024;
const LEAST_WINDOW_BYTES: u64 = 64 << 10;

#[inline(always)]
pub(super) fn sweep<C, H: Host>(
    ring: &Ring<'_>,
    chains: &mut [C],
    walk_of: impl Fn(&mut C) -> &mut Walk,
    host: &mut H,
    mut budget: usize,
) -> Result<Progress, Stopped<H::Error>> {
    if budget == 0 {
        return Err(Error::argument("the budget is 0").into());
    }
    let window = match chains.len() {
        1 => u64::MAX,
        count => (count as u64).saturating_mul(WINDOW_BYTES_PER_CHAIN).max(LEAST_WINDOW_BYTES),
    };
    let mut slots = [const { MaybeUninit::uninit() }; SLOTS];
    let mut queue = Queue::new(&mut slots);
    let mut feed = || loop {
        let unfinished = chains.iter_mut().map(&walk_of).filter(|walk| !walk.is_done());
        let Some(top) = unfinished.map(|walk| walk.next).max() else { return Ok(true) };
        for (number, chain) in chains.iter_mut().enumerate() {
            let walk = walk_of(chain);
            let lowest = top.saturating_sub(window).max(walk.savepoint).max(1);
            while walk.next >= lowest {
                let Some(left) = budget.checked_sub(1) else { return Ok(false) };
                budget = left;
                let linked = walk.step(ring, queue.destination).map_err(Stop::Log)?;
                queue.push(linked, number, host).map_err(Stop::Host)?;
            }
        }
    };
    let fed = feed();
    queue.finish(fed, host).inspect_err(|_| {
        for queued in queue.left().rev() {
            let walk = walk_of(&mut chains[queued.chain]);
            (walk.next, walk.linked_from) = (queued.position, 0);
        }
    })
}

/// Applies the records of `xid` at `positions`, which must lie `within` its chain.
#[inline(always)]
pub(super) fn apply_each<H: Host>(
    ring: &Ring<'_>,
    xid: u64,
    within: core::ops::RangeInclusive<u64>,
    positions: &[u64],
    host: &mut H,
) -> Result<Progress, Stopped<H::Error>> {
    let mut slots = [const { MaybeUninit::uninit() }; SLOTS];
    let mut queue = Queue::new(&mut slots);
    let fed = positions.iter().try_for_each(|&position| {
        let linked = ring.follow(xid, position, 0, queue.destination).map_err(Stop::Log)?;
        if linked.is_settled || !within.contains(&position) {
            return Err(Stop::Log(Error::argument("the record is not pending").at(position)));
        }
        queue.push(linked, 0, host).map_err(Stop::Host)
    });
    queue.finish(fed.map(|()| true), host)
}

enum Stop<E> {
    /// At a record that did not enter the queue. Those in it are good.
    Log(Error),
    /// At the oldest record in the queue.
    Host(E),
}

const SLOTS: usize = 16;
/// A record of this size is applied once the next has been checked, while it is still in the cache.
const LARGE_BYTES: u32 = 1024;

#[derive(Clone, Copy)]
struct Queued {
    first: *const u8,
    position: u64,
    chain: usize,
}

impl Queued {
    #[inline(always)]
    fn record<'l>(&self) -> Record<'l> {
        // SAFETY: the record was checked as it entered, and the log stays borrowed while it waits.
        unsafe { Record::at(self.first, self.position) }
    }
}

struct Queue<'q> {
    slots: &'q mut [MaybeUninit<Queued>; SLOTS],
    entered: usize,
    applied: usize,
    /// The last page that the host located, and where.
    located: (u64, *const u8),
    /// Where the newest record goes, if it is a large image.
    destination: *const u8,
}

impl<'q> Queue<'q> {
    #[inline(always)]
    fn new(slots: &'q mut [MaybeUninit<Queued>; SLOTS]) -> Self {
        Self { slots, entered: 0, applied: 0, located: (0, ptr::null()), destination: ptr::null() }
    }

    /// `number` is from `applied` up to `entered`.
    #[inline(always)]
    fn get(&self, number: usize) -> Queued {
        debug_assert!((self.applied..self.entered).contains(&number));
        // SAFETY: each record that has entered and not left is in its slot.
        unsafe { self.slots[number % SLOTS].assume_init() }
    }

    fn left(&self) -> impl DoubleEndedIterator<Item = Queued> {
        (self.applied..self.entered).map(|number| self.get(number))
    }

    #[inline(always)]
    fn push<H: Host>(
        &mut self,
        Linked { record, is_settled }: Linked<'_>,
        chain: usize,
        host: &mut H,
    ) -> Result<(), H::Error> {
        if is_settled {
            return Ok(());
        }
        let first = record.keys.cast::<u8>().wrapping_sub(HEADER_BYTES);
        self.slots[self.entered % SLOTS].write(Queued { first, position: record.position, chain });
        self.entered += 1;
        let is_large = record.payload_bytes >= LARGE_BYTES;
        self.destination = ptr::null();
        if let Some(page) = record.page() {
            if self.located.0 != page || self.located.1.is_null() {
                self.located = (page, host.locate(page));
            }
            if !self.located.1.is_null() {
                let to = self.located.1.wrapping_add(record.offset as usize);
                let last = (record.payload_bytes as usize).saturating_sub(1);
                [0, last / 2, last].into_iter().for_each(|at| prefetch(to.wrapping_add(at)));
                self.destination = to;
            }
        }
        while self.entered - self.applied > if is_large { 1 } else { SLOTS - 1 } {
            self.apply_oldest(host)?;
        }
        Ok(())
    }

    /// Applies the oldest record, and if it is an image, those of its page that follow it.
    #[inline(always)]
    fn apply_oldest<H: Host>(&mut self, host: &mut H) -> Result<(), H::Error> {
        let mut record = self.get(self.applied).record();
        let Some(page) = record.page() else {
            host.undo(&record)?;
            self.applied += 1;
            return Ok(());
        };
        let bytes = host.lock(page)?;
        let fits = loop {
            let Some(to) = record.place_in(bytes) else { break false };
            to.copy_from_slice(record.payload());
            self.applied += 1;
            if self.applied == self.entered {
                break true;
            }
            record = self.get(self.applied).record();
            if record.page() != Some(page) {
                break true;
            }
        };
        host.unlock(page);
        if fits { Ok(()) } else { Err(super::page::BEYOND.at(record.position).into()) }
    }

    /// Empties the queue, unless the host stops that.
    #[inline(always)]
    fn finish<H: Host>(
        &mut self,
        mut fed: Result<bool, Stop<H::Error>>,
        host: &mut H,
    ) -> Result<Progress, Stopped<H::Error>> {
        while self.applied < self.entered && !matches!(fed, Err(Stop::Host(_))) {
            if let Err(cause) = self.apply_oldest(host) {
                fed = Err(Stop::Host(cause));
            }
        }
        let applied = self.applied;
        fed.map(|is_done| Progress { applied, is_done }).map_err(|stop| match stop {
            Stop::Log(error) => Stopped { applied, ..error.into() },
            Stop::Host(cause) => Stopped { cause, applied, position: self.get(applied).position },
        })
    }
}

//! Rolling back in one call: the order in which records are read, and given to the queue.
//!
//! A walk moves as its records enter the queue. If the host stops the call, it is moved back.

use core::ops::RangeInclusive;
use core::slice;

use super::host::{Host, Progress, Stopped};
use super::log::Log;
use super::queue::{LARGE_BYTES, Queue, Slots, Stop};
use super::record::Image;
use super::ring::{Ring, Stretch};
use super::walk::Walk;
use crate::Error;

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
        let ring = self.ring();
        let applied = apply_recent(&ring, walk, host, budget_records)?;
        if applied > 0 && (walk.is_done() || applied == budget_records) {
            return Ok(Progress { applied, is_done: walk.is_done() });
        }
        sweep(&ring, slice::from_mut(walk), |walk| walk, host, budget_records - applied)
            .map(|rest| Progress { applied: applied + rest.applied, ..rest })
            .map_err(|rest| Stopped { applied: applied + rest.applied, ..rest })
    }
}

/// Chains go down the log together, a window at a time, so that each part of the log is fetched once
/// for all of them. But each turn should be long, since a chain comes back to its own pages.
fn window_bytes(chains: usize) -> u64 {
    match chains as u64 {
        1 => u64::MAX,
        count => count.max(8).saturating_pow(2).saturating_mul(1024),
    }
}

#[inline(never)]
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
    let window = window_bytes(chains.len());
    let mut slots = Slots::uninit();
    let mut queue = Queue::new(&mut slots);
    let mut feed = || loop {
        let unfinished = chains.iter_mut().map(&walk_of).filter(|walk| !walk.is_done());
        let Some(top) = unfinished.map(|walk| walk.next).max() else { return Ok(true) };
        let mut stretch = ring.stretch(top);
        for (number, chain) in chains.iter_mut().enumerate() {
            let walk = walk_of(chain);
            let lowest = top.saturating_sub(window).max(walk.savepoint).max(1);
            while walk.next >= lowest {
                let most = budget.min(queue.room());
                if most == 0 {
                    return Ok(false);
                }
                match enter_small_images(&stretch, walk, lowest, most, number, &mut queue) {
                    0 => {
                        enter_any(ring, walk, number, &mut queue, host)?;
                        (stretch, budget) = (ring.stretch(walk.next), budget - 1);
                    }
                    count => {
                        queue.advance(host)?;
                        budget -= count;
                    }
                }
            }
        }
    };
    let fed = feed();
    queue.finish(fed, host).inspect_err(|_| {
        for (chain, position) in queue.left().rev() {
            let walk = walk_of(&mut chains[chain]);
            (walk.next, walk.linked_from) = (position, 0);
        }
    })
}

/// The common case, in a loop of its own. Returns how many entered: up to `most`.
#[inline(never)]
fn enter_small_images(
    stretch: &Stretch<'_>,
    walk: &mut Walk,
    lowest: u64,
    most: usize,
    chain: usize,
    queue: &mut Queue<'_>,
) -> usize {
    let fetches = !stretch.scout(walk.next, most);
    let (mut ours, mut count) = (*walk, 0);
    while count < most && ours.next >= lowest {
        let Some(image) = stretch.small_image(ours.xid, ours.next, LARGE_BYTES, fetches) else {
            break;
        };
        // SAFETY: it has just been checked, there is room, and the ring outlives the queue.
        unsafe {
            queue.enter(image, ours.next, chain);
            (ours.linked_from, ours.next) = (ours.next, (*image).header.previous);
        }
        count += 1;
    }
    *walk = ours;
    count
}

/// The newest records of a log are in the cache, and so are the pages that they have just changed.
const RECENT_BYTES: u64 = 32 << 10;

/// Applies recent small images with no queue, and returns how many. It leaves anything else,
/// and any error but the host's, to `sweep`.
#[inline(always)]
fn apply_recent<H: Host>(
    ring: &Ring<'_>,
    walk: &mut Walk,
    host: &mut H,
    budget: usize,
) -> Result<usize, Stopped<H::Error>> {
    let stretch =
        ring.stretch(walk.next).from(walk.savepoint.max(ring.end().saturating_sub(RECENT_BYTES)));
    let (mut applied, mut locked) = (0, None::<(u64, &mut [u8])>);
    while applied < budget {
        let Some(image) = stretch.small_image(walk.xid, walk.next, LARGE_BYTES, false) else {
            break;
        };
        // SAFETY: it has just been checked.
        let (page, previous) = unsafe { ((*image).page, (*image).header.previous) };
        let bytes = match locked.take() {
            Some((held, bytes)) if held == page => bytes,
            other => {
                if let Some((held, _)) = other {
                    host.unlock(held);
                }
                host.lock(page).map_err(|cause| Stopped { cause, applied, position: walk.next })?
            }
        };
        // SAFETY: as above.
        let fits = unsafe { Image::restore(image, bytes) };
        locked = Some((page, bytes));
        if !fits {
            break;
        }
        (walk.linked_from, walk.next, applied) = (walk.next, previous, applied + 1);
    }
    if let Some((held, _)) = locked {
        host.unlock(held);
    }
    Ok(applied)
}

#[inline(never)]
fn enter_any<H: Host>(
    ring: &Ring<'_>,
    walk: &mut Walk,
    chain: usize,
    queue: &mut Queue<'_>,
    host: &mut H,
) -> Result<(), Stop<H::Error>> {
    let linked = walk.step(ring).map_err(Stop::Log)?;
    if linked.is_settled {
        return Ok(());
    }
    // SAFETY: `ring` outlives the queue.
    unsafe { queue.push(&linked.record, chain, host) }
}

/// Applies the records of `xid` at `positions`, which must lie `within` its chain.
pub(super) fn apply_each<H: Host>(
    ring: &Ring<'_>,
    xid: u64,
    within: RangeInclusive<u64>,
    positions: &[u64],
    host: &mut H,
) -> Result<Progress, Stopped<H::Error>> {
    let mut slots = Slots::uninit();
    let mut queue = Queue::new(&mut slots);
    let fed = positions.iter().try_for_each(|&position| {
        let linked = ring.follow(xid, position, 0).map_err(Stop::Log)?;
        if linked.is_settled || !within.contains(&position) {
            return Err(Stop::Log(Error::argument("the record is not pending").at(position)));
        }
        // SAFETY: `ring` outlives the queue.
        unsafe { queue.push(&linked.record, 0, host) }
    });
    queue.finish(fed.map(|()| true), host)
}

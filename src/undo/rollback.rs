//! Rolling back in one call: the order in which records are read, and given to the queue.
//!
//! A walk moves as its records enter the queue. If the host stops the call, it is moved back.

use core::ops::RangeInclusive;
use core::slice;

use super::host::{Host, Progress, Stopped};
use super::log::Log;
use super::queue::{LARGE_BYTES, Queue, Slots, Stop};
use super::ring::Ring;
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
    let mut slots = Slots::uninit();
    let mut queue = Queue::new(&mut slots);
    let mut feed = || loop {
        let unfinished = chains.iter_mut().map(&walk_of).filter(|walk| !walk.is_done());
        let Some(top) = unfinished.map(|walk| walk.next).max() else { return Ok(true) };
        for (number, chain) in chains.iter_mut().enumerate() {
            let walk = walk_of(chain);
            let lowest = top.saturating_sub(window).max(walk.savepoint).max(1);
            while walk.next >= lowest {
                if budget == 0 {
                    return Ok(false);
                }
                let most = budget.min(queue.make_room(host)?);
                budget -=
                    match enter_small_images(ring, walk, lowest, most, number, &mut queue, host) {
                        0 => enter_any(ring, walk, number, &mut queue, host).map(|()| 1)?,
                        count => count,
                    };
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
#[inline(always)]
fn enter_small_images<H: Host>(
    ring: &Ring<'_>,
    walk: &mut Walk,
    lowest: u64,
    most: usize,
    chain: usize,
    queue: &mut Queue<'_>,
    host: &mut H,
) -> usize {
    let (stretch, mut count) = (ring.stretch(walk.next), 0);
    while let Some(image) = stretch.small_image(walk.xid, walk.next, LARGE_BYTES) {
        // SAFETY: it has just been checked, and `ring` outlives the queue.
        let previous = unsafe {
            queue.push_image(image, walk.next, chain, host);
            (*image).header.previous
        };
        (walk.linked_from, walk.next, count) = (walk.next, previous, count + 1);
        if count == most || previous < lowest {
            break;
        }
    }
    count
}

#[inline(never)]
fn enter_any<H: Host>(
    ring: &Ring<'_>,
    walk: &mut Walk,
    chain: usize,
    queue: &mut Queue<'_>,
    host: &mut H,
) -> Result<(), Stop<H::Error>> {
    let linked = walk.step(ring, queue.destination()).map_err(Stop::Log)?;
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
        queue.make_room(host)?;
        let linked = ring.follow(xid, position, 0, queue.destination()).map_err(Stop::Log)?;
        if linked.is_settled || !within.contains(&position) {
            return Err(Stop::Log(Error::argument("the record is not pending").at(position)));
        }
        // SAFETY: `ring` outlives the queue.
        unsafe { queue.push(&linked.record, 0, host) }
    });
    queue.finish(fed.map(|()| true), host)
}

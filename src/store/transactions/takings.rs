//! When each key was last taken, roughly, so that work can be planned without the mutex.
//!
//! A planner notes the end of the log, finds its keys free, and looks at what they stand for. If
//! none has been taken since, what it saw is still true. Keys share entries, and entries are never
//! cleared: a wrong one only makes someone plan again.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use crate::os::shared::{Carver, Part, shareable};

#[repr(transparent)]
struct Taken(AtomicU32);

shareable!(atomic Taken);

/// The keys that a plan rests on.
#[derive(Default)]
pub(super) struct Watch {
    /// None of them had been taken between its being found free and this position.
    pub since: u64,
    pub keys: SmallVec<[u64; 8]>,
}

pub(super) struct Takings(Part<Taken>);

impl Takings {
    pub fn new(carver: &mut Carver, transactions: usize) -> Self {
        Self(carver.array(transactions.next_power_of_two().max(64)))
    }

    fn entry(&self, key: u64) -> &AtomicU32 {
        let entries = self.0.all();
        &entries[(key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize & (entries.len() - 1)].0
    }

    /// Breaks the watches that began at or before `position`. The caller holds the mutex.
    pub fn note(&self, key: u64, position: u64) {
        self.entry(key).store(position as u32, Relaxed);
    }

    pub fn is_broken(&self, watch: &Watch, end: u64) -> bool {
        let age = |key| self.entry(key).load(Relaxed).wrapping_sub(watch.since as u32);
        watch.keys.iter().any(|&key| u64::from(age(key)) < end - watch.since)
    }
}

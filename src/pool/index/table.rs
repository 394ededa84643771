//! The structure of the index, and the protocol of an update.
//!
//! Runs of consecutive buffers are dealt in turn to `STRIPES` stripes. The buckets are split into
//! as many parts, and a relation hashes to one bucket in each. A buffer's *own* bucket is its
//! relation's bucket for its stripe. Each buffer that is not empty has exactly one place:
//!
//! - an **entry**: a slot that holds its number, in any of its relation's buckets. A relation takes
//!   at most `QUOTA` in each, so a large one cannot crowd out the small ones;
//! - a share of a **tally**: a slot in its own bucket that counts the relation's buffers in that
//!   stripe which have no entry. These are *unlisted*, and are found by their fingerprints;
//! - failing that, a share of its own bucket's **overflow** count, which is a tally for any
//!   relation. This is why the index is never full.
//!
//! 1. Only the updater of a buffer writes its place, its fingerprint and its entry.
//! 2. A slot is claimed, and a tally changed, by compare-and-swap. A tally is freed by the same
//!    swap that takes it to zero.
//! 3. A buffer keeps its place for as long as it stays in its relation.
//!
//! So whatever leads a scan to a buffer is there from the end of the buffer's update to the start
//! of its next. No word publishes another, and all accesses are relaxed: the host's own locks
//! order an update before the scans that must see it.

use core::sync::atomic::Ordering::Relaxed;
#[cfg(not(loom))]
pub(super) use core::sync::atomic::{AtomicU16, AtomicU32};

#[cfg(loom)]
pub(super) use loom::sync::atomic::{AtomicU16, AtomicU32};

use super::lanes::{Snapshot, set_bits};
use crate::pool::target::RelationId;
use crate::prefetch::prefetch;

/// The model check shrinks everything, so that three buffers reach every kind of place.
const fn sized(real: usize, in_model: usize) -> usize {
    if cfg!(loom) { in_model } else { real }
}

pub(super) const STRIPES: usize = sized(16, 1);
/// The buffers whose fingerprints share a cache line.
pub(super) const RUN: usize = sized(32, 4);
/// The words of a bucket: slots, and then the overflow count.
pub(super) const WORDS: usize = sized(32, 3);
pub(super) const OVERFLOW: usize = WORDS - 1;
const SLOTS: u32 = (1 << OVERFLOW) - 1;
/// The most entries of one relation in one bucket. Racing updates may pass it slightly.
const QUOTA: u32 = sized(12, 1) as u32;
/// Slots that entries leave free for tallies.
const SPARE: u32 = sized(3, 1) as u32;
/// A relation's buckets lie within this many rows of one bucket a stripe.
const NEAR_ROWS: u64 = 16;
/// A buffer tries its relation's other buckets in steps of this. Odd, so that it reaches them all.
const PROBE_STEP: usize = 5;

/// A slot is 0, an entry (this bit clear, a mark of the relation, the buffer plus 1), or a tally
/// (a fingerprint, which has this bit, above a count that is not 0).
pub(super) const TALLY: u32 = 1 << 31;
pub(super) const COUNT: u32 = 0xFFFF;
const MAX_COUNT: u32 = sized(COUNT as usize, 2) as u32;

#[repr(C, align(64))]
pub(super) struct Bucket(pub [AtomicU32; WORDS]);

/// The fingerprints of a run of buffers: 0 for those that are not unlisted.
#[repr(C, align(64))]
pub(super) struct Run(pub [AtomicU16; RUN]);

#[cfg(not(loom))]
static_assertions::assert_eq_size!(Bucket, [Run; 2], [u8; 128]);

/// A relation, as the index knows it: by its hash.
#[derive(Clone, Copy)]
pub(super) struct Relation(pub u64);

impl From<RelationId> for Relation {
    #[inline(always)]
    fn from(id: RelationId) -> Self {
        Self(id.hash(0))
    }
}

impl Relation {
    #[inline(always)]
    pub fn fingerprint(self) -> u16 {
        self.0 as u16 | 0x8000
    }

    /// Without its count.
    #[inline(always)]
    fn tally(self) -> u32 {
        u32::from(self.fingerprint()) << 16
    }
}

/// A word of a bucket. Stored as its number among all words, plus 1; 0 is no place.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub bucket: usize,
    pub word: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub buckets: &'a [Bucket],
    pub runs: &'a [Run],
    places: &'a [AtomicU32],
    /// The bits of an entry that hold the buffer plus 1.
    buffer_bits: u32,
}

#[inline(always)]
pub(super) fn stripe_of(buffer: u32) -> usize {
    buffer as usize / RUN % STRIPES
}

impl<'a> Table<'a> {
    /// There is a place and a fingerprint for each buffer, and at least one bucket a stripe.
    #[inline(always)]
    pub fn new(buckets: &'a [Bucket], runs: &'a [Run], places: &'a [AtomicU32]) -> Self {
        let buffer_bits = u32::MAX >> (places.len() as u32 | 1).leading_zeros();
        Self { buckets, runs, places, buffer_bits }
    }

    #[inline(always)]
    pub fn buffer_count(&self) -> u32 {
        self.places.len() as u32
    }

    /// A relation's buckets lie near each other, since a far one costs a walk of the page tables as
    /// well as a miss. Within that stretch, each stripe has its own hash.
    #[inline(always)]
    pub fn bucket_of(&self, relation: Relation, stripe: usize) -> usize {
        const MULTIPLIERS: [u64; STRIPES] = odd_multipliers();
        let stripe = stripe % STRIPES;
        let rows = (self.buckets.len() / STRIPES) as u64;
        let spread = relation.0.wrapping_mul(MULTIPLIERS[stripe]) >> 32;
        let row = (((relation.0 >> 32) * rows) >> 32) + ((spread * rows.min(NEAR_ROWS)) >> 32);
        (if row < rows { row } else { row - rows }) as usize * STRIPES + stripe
    }

    #[inline(always)]
    pub fn prefetch_bucket(&self, bucket: usize) {
        let first_line = self.buckets.as_ptr().wrapping_add(bucket).cast::<u8>();
        prefetch(first_line);
        prefetch(first_line.wrapping_add(64));
    }

    #[inline(always)]
    pub fn prefetch_own_bucket(&self, relation: Relation, buffer: u32) {
        self.prefetch_bucket(self.bucket_of(relation, stripe_of(buffer)));
    }

    /// What all entries of a relation have above the buffer.
    #[inline(always)]
    fn mark(&self, relation: Relation) -> u32 {
        relation.0 as u32 & !TALLY & !self.buffer_bits
    }

    #[inline(always)]
    pub fn fingerprint(&self, buffer: u32) -> &AtomicU16 {
        &self.runs[buffer as usize / RUN].0[buffer as usize % RUN]
    }

    #[inline(always)]
    pub fn word(&self, place: Place) -> &AtomicU32 {
        &self.buckets[place.bucket].0[place.word]
    }

    #[inline(always)]
    pub fn place(&self, buffer: u32) -> Option<Place> {
        let number = (self.places[buffer as usize].load(Relaxed) as usize).checked_sub(1)?;
        let place = Place { bucket: number / WORDS, word: number % WORDS };
        (place.bucket < self.buckets.len()).then_some(place)
    }

    /// Moves a buffer of the pool to `relation`, or to none.
    #[inline(always)]
    pub fn update(&self, buffer: u32, relation: Option<Relation>) {
        // Start every miss that does not depend on another.
        if let Some(relation) = relation {
            self.prefetch_own_bucket(relation, buffer);
        }
        prefetch(self.fingerprint(buffer));
        let stored_place = &self.places[buffer as usize];
        if let Some(old) = self.place(buffer) {
            if relation.is_some_and(|relation| self.leads_to(old, relation, buffer)) {
                return;
            }
            // Forgotten before it is released: death in between must leak a place, not leave
            // one to be released twice.
            stored_place.store(0, Relaxed);
            core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
            self.release(old, buffer);
        }
        if let Some(relation) = relation {
            let place = self.claim(relation, buffer);
            stored_place.store((place.bucket * WORDS + place.word + 1) as u32, Relaxed);
        }
    }

    /// Whether a scan for `relation` finds `buffer` through `place`.
    #[inline(always)]
    pub fn leads_to(&self, place: Place, relation: Relation, buffer: u32) -> bool {
        if place.bucket != self.bucket_of(relation, place.bucket) {
            return false;
        }
        let word = self.word(place).load(Relaxed);
        if place.word != OVERFLOW && word & TALLY == 0 {
            return word == self.mark(relation) | (buffer + 1);
        }
        let counted = match place.word {
            OVERFLOW => word != 0,
            _ => word & !COUNT == relation.tally(),
        };
        counted
            && place.bucket % STRIPES == stripe_of(buffer)
            && self.fingerprint(buffer).load(Relaxed) == relation.fingerprint()
    }

    #[inline(always)]
    fn release(&self, place: Place, buffer: u32) {
        let (word, fingerprint) = (self.word(place), self.fingerprint(buffer));
        if fingerprint.load(Relaxed) == 0 {
            return word.store(0, Relaxed);
        }
        fingerprint.store(0, Relaxed);
        if place.word == OVERFLOW {
            word.fetch_sub(1, Relaxed);
        } else {
            let one_less = |tally: u32| Some(if tally & COUNT > 1 { tally - 1 } else { 0 });
            let _always_ok = word.fetch_update(Relaxed, Relaxed, one_less);
        }
    }

    #[inline(always)]
    fn claim(&self, relation: Relation, buffer: u32) -> Place {
        // A release that was cut short may have left this set.
        if self.fingerprint(buffer).load(Relaxed) != 0 {
            self.fingerprint(buffer).store(0, Relaxed);
        }
        let own = self.bucket_of(relation, stripe_of(buffer));
        let slots = Snapshot::of(&self.buckets[own]);
        if let Some(place) = self.claim_entry(own, &slots, relation, buffer) {
            return place;
        }
        // A tally says that the relation is large, so its other buckets are not worth their misses.
        match self.join_tally(own, &slots, relation) {
            Some(place) => self.unlist(place, relation, buffer),
            None => self.claim_elsewhere(own, relation, buffer),
        }
    }

    #[inline(never)]
    fn claim_elsewhere(&self, own: usize, relation: Relation, buffer: u32) -> Place {
        let nth = |probe| self.bucket_of(relation, stripe_of(buffer) + probe * PROBE_STEP);
        for probe in (0..STRIPES).skip(1) {
            let bucket = nth(probe);
            self.prefetch_bucket(nth(probe + 1));
            let slots = Snapshot::of(&self.buckets[bucket]);
            if let Some(place) = self.claim_entry(bucket, &slots, relation, buffer) {
                return place;
            }
        }
        let free = Snapshot::of(&self.buckets[own]).matching(u32::MAX, 0) & SLOTS;
        let place = self.claim_slot(own, free, relation.tally() | 1).unwrap_or_else(|| {
            let overflow = Place { bucket: own, word: OVERFLOW };
            self.word(overflow).fetch_add(1, Relaxed);
            overflow
        });
        self.unlist(place, relation, buffer)
    }

    #[inline(always)]
    fn unlist(&self, place: Place, relation: Relation, buffer: u32) -> Place {
        self.fingerprint(buffer).store(relation.fingerprint(), Relaxed);
        place
    }

    #[inline(always)]
    fn claim_entry(
        &self,
        bucket: usize,
        slots: &Snapshot,
        relation: Relation,
        buffer: u32,
    ) -> Option<Place> {
        let free = slots.matching(u32::MAX, 0) & SLOTS;
        let taken = slots.matching(!self.buffer_bits, self.mark(relation)) & SLOTS & !free;
        if taken.count_ones() >= QUOTA || free.count_ones() <= SPARE {
            return None;
        }
        self.claim_slot(bucket, free, self.mark(relation) | (buffer + 1))
    }

    #[inline(always)]
    fn claim_slot(&self, bucket: usize, free: u32, content: u32) -> Option<Place> {
        for word in set_bits(free) {
            let place = Place { bucket, word };
            if self.word(place).compare_exchange(0, content, Relaxed, Relaxed).is_ok() {
                return Some(place);
            }
        }
        None
    }

    #[inline(always)]
    fn join_tally(&self, bucket: usize, slots: &Snapshot, relation: Relation) -> Option<Place> {
        // The slot may have been freed, and even claimed again, since the snapshot.
        let one_more = |word: u32| {
            (word & !COUNT == relation.tally() && word & COUNT < MAX_COUNT).then(|| word + 1)
        };
        for word in set_bits(slots.matching(!COUNT, relation.tally()) & SLOTS) {
            let place = Place { bucket, word };
            if self.word(place).fetch_update(Relaxed, Relaxed, one_more).is_ok() {
                return Some(place);
            }
        }
        None
    }

    /// Calls `listed` with each buffer that may be the relation's and has an entry in this stripe's
    /// bucket. Returns how many unlisted buffers of the stripe may be the relation's.
    #[inline(always)]
    pub fn read(&self, relation: Relation, stripe: usize, mut listed: impl FnMut(u32)) -> u64 {
        let slots = Snapshot::of(&self.buckets[self.bucket_of(relation, stripe)]);
        let mut marked = slots.matching(!self.buffer_bits, self.mark(relation)) & SLOTS;
        if self.mark(relation) == 0 {
            marked &= !slots.matching(u32::MAX, 0);
        }
        for word in set_bits(marked) {
            listed((slots.0[word] & self.buffer_bits).wrapping_sub(1));
        }
        let tallies = set_bits(slots.matching(!COUNT, relation.tally()) & SLOTS);
        let tallied: u32 = tallies.map(|word| slots.0[word] & COUNT).sum();
        u64::from(tallied) + u64::from(slots.0[OVERFLOW])
    }
}

const fn odd_multipliers() -> [u64; STRIPES] {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    let mut powers = [GOLDEN_RATIO; STRIPES];
    let mut stripe = 1;
    while stripe < STRIPES {
        powers[stripe] = powers[stripe - 1].wrapping_mul(GOLDEN_RATIO);
        stripe += 1;
    }
    powers
}

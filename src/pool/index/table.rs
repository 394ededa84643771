//! The structure of the index.
//!
//! A relation hashes to one bucket, its *home*. A bucket has a header, a tally and entries. Each
//! buffer that is not empty has exactly one place:
//!
//! - an **entry** at home, which holds the buffer's number;
//! - a share of the home's **header**, together with an entry in the home's *spread*. That is a
//!   sequence of other buckets, and the header's level says how many. The level rises with the
//!   count, so reading the spread costs in proportion to what it holds;
//! - once the header is *large*, a share of a **tally**. Such buffers are *unlisted*, and are found
//!   by their fingerprints. A tally counts once in its header. It serves one stripe of the pool, so
//!   that cores that fill one large relation write different lines;
//! - if another home has taken that tally, a share of the large header itself, also unlisted. This
//!   is why the index is never full.
//!
//! Beside its place a buffer has a *note*: its fingerprint, or where in the spread its entry lies.

use core::sync::atomic::Ordering::Relaxed;
#[cfg(not(loom))]
pub(super) use core::sync::atomic::{AtomicU16, AtomicU32};

#[cfg(loom)]
pub(super) use loom::sync::atomic::{AtomicU16, AtomicU32};

use super::lanes::{matching, set_bits};
use crate::pool::target::RelationId;
use crate::prefetch::prefetch;

/// The model check shrinks everything, so that a few buffers reach every kind of place.
pub(super) const fn sized(real: usize, in_model: usize) -> usize {
    if cfg!(loom) { in_model } else { real }
}

pub(super) const STRIPES: usize = sized(16, 1);
/// The buffers whose notes share a cache line. Runs are dealt to the stripes in turn.
pub(super) const RUN: usize = sized(32, 6);
/// The words of a bucket: these two, and then the entries.
pub(super) const WORDS: usize = sized(32, 3);
pub(super) const HEADER: usize = 0;
pub(super) const TALLY: usize = 1;
pub(super) const FIRST_ENTRY: usize = 2;
pub(super) const ENTRIES: usize = WORDS - FIRST_ENTRY;
/// The buckets of a spread lie at most this far apart.
const MAX_STEP: usize = sized(64, 1);
/// A spread of 2,048 buckets, the most that a note can tell apart.
const MAX_LEVEL: u32 = 12;
/// Notes from here up are fingerprints.
pub(super) const FIRST_FINGERPRINT: u16 = 0xF000;

static_assertions::const_assert!(ENTRIES << (MAX_LEVEL - 1) <= FIRST_FINGERPRINT as usize);

/// A header is 0, or a count beneath either a level or the `LARGE` bit.
pub(super) mod header {
    pub const LARGE: u32 = 1 << 31;
    pub const ONE_LEVEL: u32 = 1 << 24;

    /// That of a large header is above every other.
    #[inline(always)]
    pub fn level(header: u32) -> u32 {
        header / ONE_LEVEL
    }

    #[inline(always)]
    pub fn count(header: u32) -> u32 {
        header % if header >= LARGE { LARGE } else { ONE_LEVEL }
    }
}

/// A tally is 0, or a count beneath its stripe, which tells whose it is.
pub(super) const ONE_STRIPE: u32 = 1 << 28;

/// An entry is 0, or a mark of the relation above the buffer plus 1.
#[repr(C, align(64))]
pub(super) struct Bucket(pub [AtomicU32; WORDS]);

impl Bucket {
    /// A bit for each word that is an entry, and whose `mask` bits are `value`.
    #[inline(always)]
    pub fn entries_with(&self, mask: u32, value: u32) -> u32 {
        matching(self, mask, value) & u32::MAX << FIRST_ENTRY
    }
}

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
        self.0 as u16 | FIRST_FINGERPRINT
    }
}

/// A word of a bucket.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub bucket: usize,
    pub word: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub buckets: &'a [Bucket],
    pub runs: &'a [Run],
    /// Each is the number of a word among all words, plus 1; 0 is no place.
    pub places: &'a [AtomicU32],
}

#[inline(always)]
pub(super) fn stripe_of(buffer: u32) -> usize {
    buffer as usize / RUN % STRIPES
}

impl Table<'_> {
    #[inline(always)]
    pub fn buffer_count(&self) -> u32 {
        self.places.len() as u32
    }

    /// The bits of an entry that hold the buffer plus 1.
    #[inline(always)]
    fn buffer_bits(&self) -> u32 {
        u32::MAX >> (self.buffer_count() | 1).leading_zeros()
    }

    #[inline(always)]
    pub fn entry(&self, relation: Relation, buffer: u32) -> u32 {
        relation.0 as u32 & !self.buffer_bits() | buffer.wrapping_add(1)
    }

    /// The highest level whose spread cannot come round to its home. It lists about a 200th of the
    /// pool, and from there on reading all fingerprints costs no more than the descriptors do.
    #[inline(always)]
    pub fn top_level(&self) -> u32 {
        let most_buckets = (self.buckets.len() - 1) / MAX_STEP;
        (usize::BITS - most_buckets.leading_zeros()).min(MAX_LEVEL)
    }

    /// The buckets in the spread of a home with this header.
    #[inline(always)]
    pub fn spread(&self, header: u32) -> u32 {
        1 << header::level(header).min(self.top_level()) >> 1
    }

    #[inline(always)]
    pub fn home_of(&self, relation: Relation) -> usize {
        (((relation.0 >> 32) * self.buckets.len() as u64) >> 32) as usize
    }

    /// `distance` is at most the number of buckets.
    #[inline(always)]
    fn after(&self, bucket: usize, distance: usize) -> usize {
        let onward = bucket + distance;
        onward.min(onward.wrapping_sub(self.buckets.len()))
    }

    /// Each home has its own step, so two spreads that meet soon part again.
    #[inline(always)]
    pub fn spread_bucket(&self, home: usize, number: u32) -> usize {
        let step = ((home as u32).wrapping_mul(0x9E37_79B1) >> 26) as usize % MAX_STEP + 1;
        self.after(home, (number as usize + 1) * step)
    }

    #[inline(always)]
    pub fn tally_bucket(&self, home: usize, stripe: usize) -> usize {
        self.after(home, stripe + 1)
    }

    #[inline(always)]
    pub fn home_of_tally(&self, bucket: usize, stripe: usize) -> usize {
        self.after(bucket, self.buckets.len() - stripe - 1)
    }

    /// The entry that a note names, for a buffer whose place is a header in `home`.
    #[inline(always)]
    pub fn noted_entry(&self, home: usize, note: u16) -> Place {
        let (number, entry) = (usize::from(note) / ENTRIES, usize::from(note) % ENTRIES);
        // Only a damaged note leads past the end.
        let bucket = self.spread_bucket(home, number as u32).min(self.buckets.len() - 1);
        Place { bucket, word: FIRST_ENTRY + entry }
    }

    #[inline(always)]
    pub fn prefetch_bucket(&self, bucket: usize) {
        let first_line = self.buckets.as_ptr().wrapping_add(bucket).cast::<u8>();
        prefetch(first_line);
        prefetch(first_line.wrapping_add(64));
    }

    #[inline(always)]
    pub fn note(&self, buffer: u32) -> &AtomicU16 {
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

    /// Whether a scan for `relation` finds `buffer` through `place`.
    #[inline(always)]
    pub fn leads_to(&self, place: Place, relation: Relation, buffer: u32) -> bool {
        let home = self.home_of(relation);
        let own =
            if place.word == TALLY { self.tally_bucket(home, stripe_of(buffer)) } else { home };
        if place.bucket != own {
            return false;
        }
        let (word, entry) = (self.word(place).load(Relaxed), self.entry(relation, buffer));
        match (place.word, self.note(buffer).load(Relaxed)) {
            (FIRST_ENTRY.., _) => word == entry,
            (HEADER, note @ ..FIRST_FINGERPRINT) => {
                word != 0 && self.word(self.noted_entry(home, note)).load(Relaxed) == entry
            }
            (_, note) => word != 0 && note == relation.fingerprint(),
        }
    }

    /// A bit for each entry of the bucket that may be the relation's.
    #[inline(always)]
    pub fn marked(&self, relation: Relation, bucket: usize) -> u32 {
        let (bucket, buffer_bits) = (&self.buckets[bucket], self.buffer_bits());
        match relation.0 as u32 & !buffer_bits {
            0 => bucket.entries_with(!buffer_bits, 0) & !bucket.entries_with(u32::MAX, 0),
            mark => bucket.entries_with(!buffer_bits, mark),
        }
    }

    /// Calls `listed` with the buffer of each of those, which is outside any pool if it has just left.
    #[inline(always)]
    pub fn read_entries(&self, relation: Relation, bucket: usize, mut listed: impl FnMut(u32)) {
        for word in set_bits(self.marked(relation, bucket)) {
            let entry = self.word(Place { bucket, word }).load(Relaxed);
            listed((entry & self.buffer_bits()).wrapping_sub(1));
        }
    }

    #[inline(always)]
    pub fn header(&self, home: usize) -> &AtomicU32 {
        &self.buckets[home].0[HEADER]
    }

    /// About how many buffers the home's tallies count.
    pub fn tallied(&self, home: usize) -> u64 {
        let count = |stripe| {
            let tally = self.buckets[self.tally_bucket(home, stripe)].0[TALLY].load(Relaxed);
            u64::from(if tally / ONE_STRIPE == stripe as u32 { tally % ONE_STRIPE } else { 0 })
        };
        (0..STRIPES).map(count).sum()
    }
}

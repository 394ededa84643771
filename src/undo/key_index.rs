//! The key index: for each key, its newest pending record and the chain that holds it.
//!
//! The index is a series of levels. A key has one bucket in each, and takes the first free entry
//! along them.
//! 1. Entries never move, so the store can keep them in a file that reaches the disk in any order.
//! 2. An entry counts only while its position lies between its chain's first record and head.
//!    Ending a chain therefore frees all its entries at once, and an entry whose record a power
//!    cut took is harmless.
//! 3. A bucket that was never full ends the search.
//! 4. A key may have several entries in one chain; the highest position is the truth.

use core::sync::atomic::{Ordering, fence};

use static_assertions::assert_eq_size;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Error;

pub(crate) const ENTRIES_PER_BUCKET: usize = 12;

/// The tag of an entry that is being written. A kill leaves it so, and it counts as free.
const TAG_IN_FLUX: u32 = u32::MAX;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(64))]
pub(crate) struct Bucket {
    keys: [u64; ENTRIES_PER_BUCKET],
    positions: [u64; ENTRIES_PER_BUCKET],
    /// Low half: the chain plus one, or 0 if never used. High half: makes the entry's 16-bit words
    /// XOR to zero.
    tags: [u32; ENTRIES_PER_BUCKET],
    /// The [`Witness`]'s.
    seal: Seal,
}

assert_eq_size!(Bucket, [u8; 256]);

pub(crate) type Seal = [u64; 2];

/// Knows from elsewhere whether a bucket is its latest version. Memory needs none.
pub(crate) trait Witness {
    fn vouches_for(&self, _at: usize, _seal: Seal) -> bool {
        true
    }

    /// The bucket has just changed.
    fn note(&mut self, _at: usize, _seal: &mut Seal) {}
}

impl Witness for () {}

/// The records of one transaction that are still to be undone if it aborts.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Chain {
    /// The position of the first record.
    pub first: u64,
    /// No record above this is pending; 0 if none is.
    pub head: u64,
    /// How many records are pending.
    pub records: u64,
    /// How many levels may hold entries of this chain.
    pub depth: u32,
    /// A set of the `Chain::` flags.
    pub flags: u32,
}

assert_eq_size!(Chain, [u8; 32]);

impl Chain {
    /// Some records below the head are settled, so a walk must ask the index about each.
    pub const HAS_GAPS: u32 = 1;
    /// A power cut may have left entries behind a bucket that looks as if it was never full.
    pub const SCATTERED: u32 = 2;

    #[inline(always)]
    pub fn holds(&self, position: u64) -> bool {
        position != 0 && self.first <= position && position <= self.head
    }
}

/// The sizes of the levels.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub first_buckets: usize,
    /// Each level is `1 << growth_log2` times the one before.
    pub growth_log2: u32,
    /// Keys that differ only in this many low bits share their buckets, and so their cache misses.
    pub neighbours_log2: u32,
    pub seed: u64,
}

impl Shape {
    /// The buckets in the first `levels` levels.
    pub fn buckets(&self, levels: u32) -> usize {
        (0..levels).map(|level| self.first_buckets << (self.growth_log2 * level)).sum()
    }

    /// The key's bucket in each level.
    #[inline(always)]
    pub fn path(self, key: u64, levels: u32) -> impl Iterator<Item = usize> {
        let (mut hash, mut start, mut size) =
            (key >> self.neighbours_log2 ^ self.seed, 0, self.first_buckets);
        (0..levels).map(move |_| {
            let product = u128::from(hash ^ 0xE703_7ED1_A0B4_28DB) * 0xA076_1D64_78BD_642F;
            hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let bucket = start + ((u128::from(hash) * size as u128) >> 64) as usize;
            (start, size) = (start + size, size << self.growth_log2);
            bucket
        })
    }
}

/// The positions that checkpoints cover. An entry that a checkpoint relies on is not replaced by
/// one for a newer record, since a power cut could keep that entry and lose its record.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Covered {
    pub started: u64,
    pub completed: u64,
}

/// A key's newest pending record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hit {
    pub chain: usize,
    pub position: u64,
}

/// An entry that may be written.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spot {
    bucket: usize,
    entry: usize,
    level: u32,
}

pub(crate) struct KeyIndex<'a, W = ()> {
    /// Exactly `shape.buckets(levels)`.
    pub buckets: &'a mut [Bucket],
    pub shape: Shape,
    pub levels: u32,
    /// The largest `depth` of any chain.
    pub depth: &'a mut u32,
    pub chains: &'a mut [Chain],
    pub covered: Covered,
    pub witness: W,
}

impl<W: Witness> KeyIndex<'_, W> {
    /// The key's newest pending record among the chains that `wanted` accepts.
    #[inline]
    pub fn find(&self, key: u64, wanted: impl Fn(usize) -> bool) -> Result<Option<Hit>, Error> {
        let levels = (*self.depth).min(self.levels);
        let mut newest: Option<Hit> = None;
        for at in self.shape.path(key, levels) {
            let bucket = self.checked(at)?;
            for entry in bucket.matches(key) {
                let hit = self.live(bucket, entry).filter(|hit| wanted(hit.chain));
                if hit.is_some_and(|hit| newest.is_none_or(|best| hit.position > best.position)) {
                    newest = hit;
                }
            }
            if !bucket.was_full() {
                break;
            }
        }
        Ok(newest)
    }

    /// Whether the key has an entry for this record. New entries are mostly in the last level.
    #[cfg(feature = "std")]
    pub fn has(&self, key: u64, chain: usize, position: u64) -> Result<bool, Error> {
        for level in (0..self.chains[chain].depth.min(self.levels)).rev() {
            let bucket = self.checked(self.shape.path(key, level + 1).last().unwrap_or(0))?;
            let mut entries = bucket.matches(key);
            if entries.any(|at| (bucket.chain(at), bucket.positions[at]) == (chain, position)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The position of the key's newest pending record in one chain, or 0.
    #[inline]
    pub fn newest(&self, key: u64, chain: usize) -> Result<u64, Error> {
        Ok(self.find(key, |found| found == chain)?.map_or(0, |hit| hit.position))
    }

    /// Where to enter a key that has no pending record, if at least `needed` entries are free along
    /// its path. Asking for as many as a record has keys guarantees room for them all.
    #[inline]
    pub fn free_spot(&self, key: u64, chain: usize, needed: usize) -> Option<Spot> {
        let (mut first, mut found, depth) = (None, 0, self.chains[chain].depth);
        for (at, level) in self.shape.path(key, self.levels).zip(0..) {
            let bucket = &self.buckets[at];
            // A chain that has grown two levels beyond this one has filled it, and need not look.
            if self.shape.growth_log2 != 0 && level + 2 < depth && bucket.was_full() {
                continue;
            }
            for entry in (0..ENTRIES_PER_BUCKET).filter(|&entry| self.live(bucket, entry).is_none())
            {
                first.get_or_insert(Spot { bucket: at, entry, level });
                found += 1;
                if found >= needed {
                    return first;
                }
            }
        }
        None
    }

    /// The entry of this key and chain that a newer record may take over, if there is one.
    pub fn own_spot(&self, key: u64, chain: usize) -> Option<Spot> {
        let mut oldest: Option<(Spot, u64)> = None;
        for (at, level) in self.shape.path(key, (*self.depth).min(self.levels)).zip(0..) {
            let bucket = &self.buckets[at];
            for entry in bucket.matches(key) {
                let Some(hit) = self.live(bucket, entry).filter(|hit| hit.chain == chain) else {
                    continue;
                };
                let spot = Spot { bucket: at, entry, level };
                if hit.position >= self.covered.started {
                    return Some(spot);
                }
                // Of two entries that a finished checkpoint covers, only the newer is needed.
                match oldest {
                    _ if hit.position >= self.covered.completed => {}
                    Some((other, position)) if position < hit.position => return Some(other),
                    Some((_, position)) if position > hit.position => return Some(spot),
                    _ => oldest = Some((spot, hit.position)),
                }
            }
            if !bucket.was_full() {
                break;
            }
        }
        None
    }

    /// Makes `position`, which `chain` already holds, the key's newest pending record.
    #[inline]
    pub fn put(&mut self, spot: Spot, key: u64, chain: usize, position: u64) -> Result<(), Error> {
        // A damaged entry may look free, and overwriting it would hide its loss.
        let bucket = &self.buckets[spot.bucket];
        if !(bucket.is_sound_at(spot.entry) && self.witness.vouches_for(spot.bucket, bucket.seal)) {
            return Err(unsound(spot.bucket));
        }
        let depth = &mut self.chains[chain].depth;
        *depth = (*depth).max(spot.level + 1);
        *self.depth = (*self.depth).max(*depth);
        let bucket = &mut self.buckets[spot.bucket];
        bucket.write(spot.entry, key, chain, position);
        self.witness.note(spot.bucket, &mut bucket.seal);
        Ok(())
    }

    /// One of the entries along a key's path, by any number, with what it holds now.
    #[cfg(feature = "std")]
    pub fn any_spot(&self, key: u64, choice: usize) -> Option<(Spot, Option<(u64, Hit)>)> {
        let level = (choice / ENTRIES_PER_BUCKET).checked_rem(self.levels as usize)?;
        let (at, entry) =
            (self.shape.path(key, self.levels).nth(level)?, choice % ENTRIES_PER_BUCKET);
        let held =
            self.live(&self.buckets[at], entry).map(|hit| (self.buckets[at].keys[entry], hit));
        Some((Spot { bucket: at, entry, level: level as u32 }, held))
    }

    /// Records that the key's records above `older` are settled. With 0, all are.
    pub fn lower(&mut self, key: u64, chain: usize, older: u64) -> Result<(), Error> {
        let Chain { depth, flags, .. } = self.chains[chain];
        let mut entered = older == 0;
        // The first pass looks for an entry that already says so; the second then adds no twin.
        for writing in [false, true].into_iter().skip(entered.into()) {
            for at in self.shape.path(key, depth.min(self.levels)) {
                for entry in self.checked(at)?.matches(key) {
                    let bucket = &mut self.buckets[at];
                    if bucket.chain(entry) != chain {
                        continue;
                    }
                    entered |= bucket.positions[entry] == older;
                    if writing && bucket.positions[entry] > older {
                        bucket.repoint(entry, if entered { 0 } else { older });
                        entered = true;
                    }
                    // Also with no change, which a process may have made and died before this.
                    self.witness.note(at, &mut bucket.seal);
                }
                if !self.buckets[at].was_full() && flags & Chain::SCATTERED == 0 {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Forgets a chain and all its entries. Only the first `chains_in_use` chains are not empty.
    #[inline]
    pub fn release(&mut self, chain: usize, chains_in_use: usize) {
        if core::mem::take(&mut self.chains[chain]).depth > 1 {
            let depths = self.chains.iter().take(chains_in_use).map(|chain| chain.depth);
            *self.depth = depths.max().unwrap_or(0);
        }
    }

    /// The bucket, if it passes its check. The error's offset counts from the first bucket.
    #[inline(always)]
    pub fn checked(&self, at: usize) -> Result<&Bucket, Error> {
        let bucket = &self.buckets[at];
        if bucket.is_sound() && self.witness.vouches_for(at, bucket.seal) {
            return Ok(bucket);
        }
        Err(unsound(at))
    }

    #[inline(always)]
    fn live(&self, bucket: &Bucket, entry: usize) -> Option<Hit> {
        let hit = Hit { chain: bucket.chain(entry), position: bucket.positions[entry] };
        self.chains.get(hit.chain)?.holds(hit.position).then_some(hit)
    }
}

#[cold]
fn unsound(bucket: usize) -> Error {
    Error::damaged("the key index fails its check", (bucket * size_of::<Bucket>()) as u64)
}

#[cfg(feature = "std")]
pub(crate) struct Glance {
    pub seal: Seal,
    pub was_full: bool,
    pub may_have_key: bool,
}

#[cfg(feature = "std")]
impl Bucket {
    /// An empty bucket.
    pub fn sealed(seal: Seal) -> Self {
        Self { seal, ..zerocopy::FromZeros::new_zeroed() }
    }

    /// Reads a bucket that may be changing, a word at a time. `None` if it is torn.
    #[inline(always)]
    pub fn glance(word: impl Fn(usize) -> u64, key: u64) -> Option<Glance> {
        const TAGS: usize = 2 * ENTRIES_PER_BUCKET;
        const SEAL: usize = TAGS + ENTRIES_PER_BUCKET / 2;
        let (mut sums, mut may_have_key) = ([0; 3], false);
        for entry in 0..ENTRIES_PER_BUCKET {
            let held = word(entry);
            may_have_key |= held == key;
            sums[0] ^= held;
            sums[1] ^= word(ENTRIES_PER_BUCKET + entry);
        }
        (TAGS..SEAL - 1).for_each(|tags| sums[2] ^= word(tags));
        let last_tags = word(SEAL - 1);
        let [_, last_tag]: [u32; 2] = zerocopy::transmute!(last_tags);
        (fold(sums[0] ^ sums[1] ^ sums[2] ^ last_tags) == 0).then(|| Glance {
            seal: [word(SEAL), word(SEAL + 1)],
            was_full: last_tag != 0,
            may_have_key,
        })
    }

    /// For a copy that was taken while the bucket may have been changing: the entries with this
    /// key, each with the word of the bucket that holds its position. `None` if it is torn.
    pub fn hits(&self, key: u64) -> Option<impl Iterator<Item = (Hit, usize)>> {
        self.is_whole().then_some(self.matches(key).map(|entry| {
            let hit = Hit { chain: self.chain(entry), position: self.positions[entry] };
            (hit, ENTRIES_PER_BUCKET + entry)
        }))
    }
}

impl Bucket {
    /// Out of range for an entry that was never used or is in flux.
    #[inline(always)]
    fn chain(&self, entry: usize) -> usize {
        (self.tags[entry] as u16).wrapping_sub(1).into()
    }

    #[inline(always)]
    pub fn was_full(&self) -> bool {
        self.tags[ENTRIES_PER_BUCKET - 1] != 0
    }

    /// The entries that hold `key`, live or not.
    #[inline(always)]
    fn matches(&self, key: u64) -> impl Iterator<Item = usize> + use<> {
        let mut found = 0u32;
        if self.keys.contains(&key) {
            for (entry, &held) in self.keys.iter().enumerate() {
                found |= u32::from(held == key) << entry;
            }
        }
        core::iter::from_fn(move || {
            let entry = (found != 0).then_some(found.trailing_zeros() as usize);
            found &= found.wrapping_sub(1);
            entry
        })
    }

    #[inline(always)]
    fn is_sound(&self) -> bool {
        self.is_whole() || self.is_sound_but_for_flux()
    }

    #[inline(always)]
    fn is_whole(&self) -> bool {
        let [words @ .., _, _]: &[u64; 32] = zerocopy::transmute_ref!(self);
        fold(words.iter().fold(0, |sum, word| sum ^ word)) == 0
    }

    #[cold]
    fn is_sound_but_for_flux(&self) -> bool {
        (0..ENTRIES_PER_BUCKET).all(|entry| self.is_sound_at(entry))
    }

    #[inline(always)]
    fn is_sound_at(&self, entry: usize) -> bool {
        let tag = self.tags[entry];
        tag == TAG_IN_FLUX || fold(self.keys[entry] ^ self.positions[entry] ^ u64::from(tag)) == 0
    }

    /// A kill in the middle leaves the entry unsound. In flux it would count as free, and nothing
    /// would lead to the key's older records.
    #[inline(always)]
    fn repoint(&mut self, entry: usize, position: u64) {
        self.tags[entry] = tag_of(self.keys[entry], self.chain(entry), position);
        self.positions[entry] = position;
    }

    /// A kill in the middle leaves the entry free, and the record is then entered again.
    #[inline(always)]
    fn write(&mut self, entry: usize, key: u64, chain: usize, position: u64) {
        let tag = tag_of(key, chain, position);
        let slot = &raw mut self.tags[entry];
        // SAFETY: `slot` comes from `&mut self`. Volatile keeps both stores, for a kill between them.
        unsafe { slot.write_volatile(TAG_IN_FLUX) };
        fence(Ordering::Release);
        (self.keys[entry], self.positions[entry]) = (key, position);
        fence(Ordering::Release);
        // SAFETY: as above.
        unsafe { slot.write_volatile(tag) };
    }
}

#[inline(always)]
fn tag_of(key: u64, chain: usize, position: u64) -> u32 {
    let owner = chain as u32 + 1;
    owner | u32::from(fold(key ^ position ^ u64::from(owner))) << 16
}

#[inline(always)]
fn fold(word: u64) -> u16 {
    let half = word ^ word >> 32;
    (half ^ half >> 16) as u16
}

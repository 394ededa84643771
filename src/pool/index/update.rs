//! The protocol of an update.
//!
//! 1. Only the updater of a buffer writes its place, its note and its entry.
//! 2. An entry is claimed, and a count changed, by compare-and-swap. A header or a tally is freed by
//!    the same swap that takes it to zero.
//! 3. Until then a header's level never falls, and a buffer keeps its place while it stays in its relation.
//!
//! So whatever leads a scan to a buffer is there from the end of the buffer's update to the start
//! of its next. The host's own locks order an update before the scans that must see it. Only a
//! tally publishes another word, its header; all other accesses are relaxed.

use core::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use core::sync::atomic::compiler_fence;

use super::lanes::set_bits;
use super::table::{
    ENTRIES, FIRST_ENTRY, FIRST_FINGERPRINT, HEADER, ONE_STRIPE, Place, Relation, TALLY, Table,
    WORDS, header, sized, stripe_of,
};
use crate::prefetch::prefetch;

const FIRST_LEVEL: u32 = sized(2, 1) as u32;
/// A spread doubles when it has this many entries a bucket.
const DENSITY: u32 = sized(8, 1) as u32;
/// It also doubles when this many of its buckets have been found full.
const TRIES: u32 = 16;
/// Once the spread has grown, a relation takes only this many entries at home. The rest are left for
/// its small neighbours, which would otherwise hold the header long after it has gone.
const QUOTA: u32 = sized(12, 1) as u32;

impl Table<'_> {
    /// Moves a buffer of the pool to `relation`, or to none.
    #[inline(always)]
    pub fn update(&self, buffer: u32, relation: Option<Relation>) {
        // Start every miss that does not depend on another.
        if let Some(relation) = relation {
            self.prefetch_bucket(self.home_of(relation));
        }
        prefetch(self.note(buffer));
        let stored_place = &self.places[buffer as usize];
        if let Some(old) = self.place(buffer) {
            if relation.is_some_and(|relation| self.leads_to(old, relation, buffer)) {
                return;
            }
            // Forgotten before it is released: death in between must leak a place, not leave
            // one to be released twice.
            stored_place.store(0, Relaxed);
            compiler_fence(SeqCst);
            self.release(old, buffer);
        }
        if let Some(relation) = relation {
            let place = self.claim(relation, buffer);
            stored_place.store((place.bucket * WORDS + place.word + 1) as u32, Relaxed);
        }
    }

    #[inline(always)]
    fn release(&self, place: Place, buffer: u32) {
        if place.word >= FIRST_ENTRY {
            return self.word(place).store(0, Relaxed);
        }
        let note = self.note(buffer).load(Relaxed);
        if note < FIRST_FINGERPRINT {
            let entry = self.word(self.noted_entry(place.bucket, note));
            prefetch(entry);
            self.leave_header(place.bucket);
            return entry.store(0, Relaxed);
        }
        self.note(buffer).store(0, Relaxed);
        if place.word == HEADER {
            return self.leave_header(place.bucket);
        }
        let one_less = |tally| Some(if tally % ONE_STRIPE > 1 { tally - 1 } else { 0 });
        let before = self.word(place).fetch_update(AcqRel, Relaxed, one_less);
        if before.is_ok_and(|tally| tally % ONE_STRIPE == 1) {
            self.leave_header(self.home_of_tally(place.bucket, stripe_of(buffer)));
        }
    }

    #[inline(always)]
    fn leave_header(&self, home: usize) {
        let one_less = |word| Some(if header::count(word) > 1 { word - 1 } else { 0 });
        let _always_ok = self.header(home).fetch_update(Relaxed, Relaxed, one_less);
    }

    #[inline(always)]
    fn claim(&self, relation: Relation, buffer: u32) -> Place {
        let home = self.home_of(relation);
        let header = self.header(home).load(Relaxed);
        let has_grown = header::level(header) > FIRST_LEVEL;
        if has_grown && header < header::LARGE {
            let number = first_try(buffer) & self.spread(header).saturating_sub(1);
            self.prefetch_bucket(self.spread_bucket(home, number));
        }
        if (!has_grown || self.marked(relation, home).count_ones() < QUOTA)
            && let Some(word) = self.claim_entry(home, self.entry(relation, buffer))
        {
            return Place { bucket: home, word };
        }
        if header >= header::LARGE
            && let Some(tally) = self.join_tally(home, buffer)
        {
            return self.unlist(tally, relation, buffer);
        }
        self.claim_in_spread(home, relation, buffer)
    }

    #[inline(always)]
    fn claim_entry(&self, bucket: usize, entry: u32) -> Option<usize> {
        let bucket = &self.buckets[bucket];
        set_bits(bucket.entries_with(u32::MAX, 0))
            .find(|&word| bucket.0[word].compare_exchange(0, entry, Relaxed, Relaxed).is_ok())
    }

    #[inline(always)]
    fn doubled(&self, header: u32) -> u32 {
        match header::level(header) {
            level if level >= self.top_level() => header::LARGE | header::count(header),
            0 => header + FIRST_LEVEL.min(self.top_level()) * header::ONE_LEVEL,
            _ => header + header::ONE_LEVEL,
        }
    }

    #[inline(always)]
    fn claim_in_spread(&self, home: usize, relation: Relation, buffer: u32) -> Place {
        let (word, entry) = (self.header(home), self.entry(relation, buffer));
        let one_more = |header: u32| {
            let is_dense = header::count(header) >= DENSITY * self.spread(header);
            (if is_dense { self.doubled(header) } else { header }).wrapping_add(1)
        };
        let (Ok(before) | Err(before)) = word.fetch_update(Relaxed, Relaxed, |h| Some(one_more(h)));
        let mut header = one_more(before);
        while header < header::LARGE {
            let spread = self.spread(header);
            for tried in 0..spread.min(TRIES) {
                // A long, odd stride, since the oldest buckets are the fullest and are neighbours.
                let number = (first_try(buffer) + tried * ((spread * 5 / 8) | 1)) & (spread - 1);
                if let Some(at) = self.claim_entry(self.spread_bucket(home, number), entry) {
                    let note = number as usize * ENTRIES + at - FIRST_ENTRY;
                    self.note(buffer).store(note as u16, Relaxed);
                    return Place { bucket: home, word: HEADER };
                }
            }
            let is_as_tried = |now| header::level(now) == header::level(header);
            let raised = |now| is_as_tried(now).then(|| self.doubled(now));
            header = word
                .fetch_update(Relaxed, Relaxed, raised)
                .map_or_else(|now| now, |now| self.doubled(now));
        }
        self.unlist(self.start_tally(home, buffer), relation, buffer)
    }

    /// The buffer's count in the large header passes to a new tally, if its stripe's is free.
    #[inline(never)]
    fn start_tally(&self, home: usize, buffer: u32) -> Place {
        let stripe = stripe_of(buffer);
        let tally = Place { bucket: self.tally_bucket(home, stripe), word: TALLY };
        let first = stripe as u32 * ONE_STRIPE + 1;
        match self.word(tally).compare_exchange(0, first, AcqRel, Relaxed) {
            Ok(_) => tally,
            Err(_) => Place { bucket: home, word: HEADER },
        }
    }

    /// A tally with this stripe, in this bucket, can only be this home's.
    #[inline(always)]
    fn join_tally(&self, home: usize, buffer: u32) -> Option<Place> {
        let stripe = stripe_of(buffer);
        let tally = Place { bucket: self.tally_bucket(home, stripe), word: TALLY };
        let one_more = |word: u32| {
            (word != 0 && word / ONE_STRIPE == stripe as u32).then(|| word.wrapping_add(1))
        };
        self.word(tally).fetch_update(AcqRel, Relaxed, one_more).ok().map(|_| tally)
    }

    #[inline(always)]
    fn unlist(&self, place: Place, relation: Relation, buffer: u32) -> Place {
        self.note(buffer).store(relation.fingerprint(), Relaxed);
        place
    }
}

/// Scatters neighbouring buffers over a spread.
#[inline(always)]
fn first_try(buffer: u32) -> u32 {
    buffer.wrapping_mul(0x9E37_79B1) >> 16
}

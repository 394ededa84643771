//! Comparing the index with the pool, in one pass over each and with no scratch memory.

use core::sync::atomic::Ordering::Relaxed;

use xxhash_rust::xxh3::xxh3_64;

use super::table::{
    FIRST_ENTRY, FIRST_FINGERPRINT, HEADER, ONE_STRIPE, Place, STRIPES, TALLY, WORDS, header,
};
use super::{Index, relation_of};
use crate::pool::Pool;
use crate::{Error, ErrorKind};

impl Index<'_> {
    /// Compares the whole index with the pool. No buffer may be retagged meanwhile.
    ///
    /// # Errors
    /// [`ErrorKind::Mismatch`], whose offset is the first buffer that lacks an update, or is absent
    /// if the index holds something that no buffer accounts for. Or the pool is not this index's.
    pub fn verify(&self, pool: &Pool<'_>) -> Result<(), Error> {
        self.check(pool)?;
        let table = &self.table;
        // Each place has a pseudo-random weight, which its holders add and its word takes away.
        let mut balance = 0u64;
        for buffer in 0..pool.buffer_count() {
            let place = table.place(buffer);
            let note = table.note(buffer).load(Relaxed);
            let is_listed = note < FIRST_FINGERPRINT;
            let agrees = match (place, relation_of(pool, buffer)) {
                (Some(place), Some(relation)) => {
                    table.leads_to(place, relation, buffer)
                        && (is_listed || place.word < FIRST_ENTRY)
                }
                (None, None) => is_listed,
                _ => false,
            };
            if !agrees {
                let cause = "the index does not agree with the descriptor of the buffer";
                return Err(Error::new(ErrorKind::Mismatch, cause).at(buffer.into()));
            }
            balance = balance.wrapping_add(place.map_or(0, weight));
            if let Some(header) = place.filter(|place| is_listed && place.word == HEADER) {
                balance = balance.wrapping_add(weight(table.noted_entry(header.bucket, note)));
            }
        }
        for bucket in 0..table.buckets.len() {
            for place in (0..WORDS).map(|word| Place { bucket, word }) {
                let holders = match (place.word, table.word(place).load(Relaxed)) {
                    (_, 0) => continue,
                    (HEADER, header) => header::count(header),
                    (TALLY, tally) => {
                        let stripe = (tally / ONE_STRIPE) as usize % STRIPES;
                        let home = table.home_of_tally(bucket, stripe);
                        balance =
                            balance.wrapping_add(weight(Place { bucket: home, word: HEADER }));
                        tally % ONE_STRIPE
                    }
                    _ => 1,
                };
                balance = balance.wrapping_sub(weight(place).wrapping_mul(holders.into()));
            }
        }
        if balance != 0 {
            return Err(Error::new(ErrorKind::Mismatch, "the index counts buffers that it lacks"));
        }
        Ok(())
    }
}

fn weight(place: Place) -> u64 {
    xxh3_64(&(place.bucket * WORDS + place.word).to_le_bytes()) | 1
}

//! Comparing the index with the pool, in one pass over each and with no scratch memory.

use core::sync::atomic::Ordering::Relaxed;

use xxhash_rust::xxh3::xxh3_64;

use super::table::{COUNT, OVERFLOW, Place, TALLY, Table, WORDS};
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
        // Each place has a pseudo-random weight, which its buffers add and its word takes away.
        let mut balance = 0u64;
        for buffer in 0..pool.buffer_count() {
            let place = table.place(buffer);
            let unlisted = table.fingerprint(buffer).load(Relaxed) != 0;
            let agrees = match (place, relation_of(pool, buffer)) {
                (Some(place), Some(relation)) => {
                    table.leads_to(place, relation, buffer) && unlisted == is_shared(table, place)
                }
                (None, None) => !unlisted,
                _ => false,
            };
            if !agrees {
                let cause = "the index does not agree with the descriptor of the buffer";
                return Err(Error::new(ErrorKind::Mismatch, cause).at(buffer.into()));
            }
            balance = balance.wrapping_add(place.map_or(0, weight));
        }
        for bucket in 0..table.buckets.len() {
            for place in (0..WORDS).map(|word| Place { bucket, word }) {
                balance =
                    balance.wrapping_sub(weight(place).wrapping_mul(buffers_at(table, place)));
            }
        }
        if balance != 0 {
            return Err(Error::new(ErrorKind::Mismatch, "the index counts buffers that it lacks"));
        }
        Ok(())
    }
}

fn is_shared(table: &Table<'_>, place: Place) -> bool {
    place.word == OVERFLOW || table.word(place).load(Relaxed) & TALLY != 0
}

fn buffers_at(table: &Table<'_>, place: Place) -> u64 {
    u64::from(match table.word(place).load(Relaxed) {
        count if place.word == OVERFLOW => count,
        tally if tally & TALLY != 0 => tally & COUNT,
        entry => u32::from(entry != 0),
    })
}

fn weight(place: Place) -> u64 {
    xxh3_64(&(place.bucket * WORDS + place.word).to_le_bytes()) | 1
}

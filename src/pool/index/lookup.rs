//! Answering a query from the index.
//!
//! For each relation in turn, its entries and then the fingerprints of the stripes where it has a
//! tally yield candidates. They wait in the cursor while their descriptors are prefetched, and
//! each is then matched against its descriptor, so a collision costs time but never an answer.

use static_assertions::const_assert;

use super::Index;
use super::lanes::{set_bits, with_fingerprint};
use super::table::{RUN, Relation, STRIPES, WORDS};
use crate::Error;
use crate::pool::cursor::{Cursor, HELD_WORDS, stage};
use crate::pool::{Pool, Query};
use crate::prefetch::prefetch;

const BUCKET_LINES: u64 = 2 * STRIPES as u64;
/// How many lines of a pass cost as much as one descriptor read out of order.
const RANDOM_LINE_COST: u64 = 10;
/// The same for a line of a bucket, which lies near the relation's others.
const BUCKET_LINE_COST: u64 = 4;
/// Choosing the pass may itself cost one part in this many of the pass.
const PLANNING_SHARE: u64 = 12;
/// A pass of fewer lines is too short to be worth weighing exactly.
const SHORTEST_PASS_LINES: u64 = 2048;
/// How many runs ahead the fingerprints are prefetched. A multiple of `STRIPES`.
const PREFETCH_RUNS: usize = 4 * STRIPES;

const_assert!(STRIPES * WORDS <= HELD_WORDS);

impl Index<'_> {
    /// As [`Pool::scan`], but in no particular order.
    ///
    /// Every buffer whose update returned before the first call, and that keeps its matching tag
    /// throughout, is reported once. One that is retagged meanwhile may be reported, even twice.
    /// Where a pass over the pool is cheaper, this makes the pass.
    ///
    /// # Errors
    /// `out` is empty, or the query or the index was built for another pool.
    pub fn scan(
        &self,
        pool: &Pool<'_>,
        query: &Query<'_>,
        cursor: &mut Cursor,
        out: &mut [u32],
    ) -> Result<usize, Error> {
        self.check(pool)?;
        query.check(pool, out)?;
        if cursor.stage == stage::PASS
            || (cursor.stage == stage::NEW && !self.beats_pass(pool, query, cursor))
        {
            return pool.scan(query, cursor, out);
        }
        cursor.enter(stage::INDEX)?;
        cursor.end = cursor.end.min(pool.buffer_count());
        let mut count = 0;
        loop {
            count += take_matches(pool, query, cursor, &mut out[count..]);
            if count == out.len() {
                return Ok(count);
            }
            (cursor.taken, cursor.filled) = (0, 0);
            let current = query.relation(cursor.relations_begun.wrapping_sub(1));
            if let Some(id) = current.filter(|_| cursor.stripes != 0) {
                self.hold_unlisted(pool, id.into(), cursor);
            } else if let Some(id) = query.relation(cursor.relations_begun) {
                cursor.relations_begun += 1;
                self.prefetch_relation(query, cursor.relations_begun);
                self.hold_listed(pool, id.into(), cursor, |_| ());
            } else {
                return Ok(count);
            }
        }
    }

    #[inline]
    fn prefetch_relation(&self, query: &Query<'_>, number: u32) {
        if let Some(relation) = query.relation(number).map(Relation::from) {
            for stripe in 0..STRIPES {
                self.table.prefetch_bucket(self.table.bucket_of(relation, stripe));
            }
        }
    }

    /// Estimates the cost from the relations' buckets. The choice is made once, before anything is
    /// reported.
    fn beats_pass(&self, pool: &Pool<'_>, query: &Query<'_>, cursor: &mut Cursor) -> bool {
        let buffers = cursor.end.min(pool.buffer_count()).saturating_sub(cursor.first);
        let pass = pool.lines_in(buffers).max(SHORTEST_PASS_LINES);
        let planning = u64::from(query.relation_count()) * BUCKET_LINES * BUCKET_LINE_COST;
        if query.drops_databases() || planning > (pass / PLANNING_SHARE).max(SHORTEST_PASS_LINES) {
            return false;
        }
        let (runs_per_stripe, mut cost) =
            (u64::from(buffers).div_ceil((RUN * STRIPES) as u64), planning);
        let pool_buffers = u64::from(pool.buffer_count().max(1));
        let cost_of = |unlisted: u64| {
            runs_per_stripe + unlisted * u64::from(buffers) / pool_buffers * RANDOM_LINE_COST
        };
        self.prefetch_relation(query, 0);
        if let Some(one) = query.one_relation() {
            // Its entries are too few to tip the balance, so they are taken as the tallies are read.
            cursor.count_lines(BUCKET_LINES);
            cursor.end = cursor.end.min(pool.buffer_count());
            self.hold_listed(pool, one.id.into(), cursor, |unlisted| cost += cost_of(unlisted));
            if cost > pass {
                cursor.held.fill(0);
                (cursor.filled, cursor.stripes) = (0, 0);
            }
            cursor.relations_begun = 1;
            return cost <= pass;
        }
        for (id, following) in (0..).map_while(|number| query.relation(number)).zip(1..) {
            self.prefetch_relation(query, following);
            cursor.count_lines(BUCKET_LINES);
            let relation = Relation::from(id);
            for stripe in 0..STRIPES {
                if let unlisted @ 1.. =
                    self.table.read(relation, stripe, |_| cost += RANDOM_LINE_COST)
                {
                    cost += cost_of(unlisted);
                }
            }
            if cost > pass {
                return false;
            }
        }
        true
    }

    fn hold_listed(
        &self,
        pool: &Pool<'_>,
        relation: Relation,
        cursor: &mut Cursor,
        mut tallied: impl FnMut(u64),
    ) {
        (cursor.stripes, cursor.next) = (0, cursor.first);
        for stripe in 0..STRIPES {
            if let unlisted @ 1.. =
                self.table.read(relation, stripe, |buffer| hold(pool, cursor, buffer))
            {
                tallied(unlisted);
                cursor.stripes |= 1 << stripe;
            }
        }
    }

    /// Reads fingerprints until the cursor is nearly full. At their end, clears `cursor.stripes`.
    fn hold_unlisted(&self, pool: &Pool<'_>, relation: Relation, cursor: &mut Cursor) {
        let (stripes, fingerprint) = (cursor.stripes, relation.fingerprint());
        let numbers = cursor.next as usize / RUN..(cursor.end as usize).div_ceil(RUN);
        let runs = self.table.runs.get(numbers.clone()).unwrap_or_default();
        let mut lines = 0;
        cursor.stripes = 0;
        for (number, run) in numbers.zip(runs) {
            if stripes >> (number % STRIPES) & 1 == 0 {
                continue;
            }
            prefetch(core::ptr::from_ref(run).wrapping_add(PREFETCH_RUNS));
            lines += 1;
            let members = with_fingerprint(run, fingerprint);
            if members != 0 {
                set_bits(members).for_each(|at| hold(pool, cursor, (number * RUN + at) as u32));
                if cursor.filled as usize + RUN > HELD_WORDS {
                    (cursor.stripes, cursor.next) = (stripes, ((number + 1) * RUN) as u32);
                    break;
                }
            }
        }
        cursor.count_lines(lines);
    }
}

#[inline(always)]
fn hold(pool: &Pool<'_>, cursor: &mut Cursor, buffer: u32) {
    if (cursor.first..cursor.end).contains(&buffer) {
        pool.prefetch(buffer);
        cursor.held[cursor.filled as usize % HELD_WORDS] = buffer;
        cursor.filled += 1;
    }
}

/// Moves the candidates that match to `out`. A candidate of another of the query's relations is
/// left for that relation's turn.
fn take_matches(pool: &Pool<'_>, query: &Query<'_>, cursor: &mut Cursor, out: &mut [u32]) -> usize {
    let Some(id) = query.relation(cursor.relations_begun.wrapping_sub(1)) else { return 0 };
    let held = cursor.held.get(cursor.taken as usize..cursor.filled as usize).unwrap_or_default();
    let (mut count, mut examined) = (0, 0);
    for &buffer in held {
        let Some(next) = out.get_mut(count) else { break };
        if pool.tag(buffer).is_some_and(|tag| tag.id == id && query.matches(tag)) {
            *next = buffer;
            count += 1;
        }
        examined += 1;
    }
    cursor.taken += examined;
    cursor.count_lines(examined.into());
    count
}

//! Answering a query from the index.
//!
//! For each relation in turn, its home, its spread and then the fingerprints yield candidates. They
//! wait in the cursor while their descriptors are prefetched, and each is then matched against its
//! descriptor, so a collision costs time but never an answer.

use core::sync::atomic::Ordering::Relaxed;

use super::Index;
use super::lanes::{set_bits, with_note};
use super::table::{ENTRIES, RUN, Relation, STRIPES, header};
use crate::Error;
use crate::pool::cursor::{Cursor, HELD_WORDS, stage};
use crate::pool::target::Tag;
use crate::pool::{Pool, Query};
use crate::prefetch::prefetch;

const BUCKET_LINES: u64 = 2;
/// How many lines of a pass cost as much as one read out of order.
const RANDOM_LINE_COST: u64 = 10;
/// Choosing the pass may itself cost one part in this many of the pass.
const PLANNING_SHARE: u64 = 20;
/// A pass of fewer lines is too short to be worth weighing exactly.
const SHORTEST_PASS_LINES: u64 = 2048;
/// How far ahead homes, and the buckets of a spread, are prefetched.
const PREFETCH_BUCKETS: u32 = 8;
/// How many runs ahead the fingerprints are prefetched.
const PREFETCH_RUNS: usize = 64;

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
        cursor.end = cursor.end.min(pool.buffer_count());
        if cursor.stage == stage::PASS
            || (cursor.stage == stage::NEW && !self.beats_pass(pool, query, cursor))
        {
            return pool.scan(query, cursor, out);
        }
        cursor.enter(stage::INDEX)?;
        let mut count = 0;
        loop {
            count += take_matches(pool, query, cursor, &mut out[count..]);
            if count == out.len() {
                return Ok(count);
            }
            (cursor.taken, cursor.filled) = (0, 0);
            let current = query.relation(cursor.relations_begun.wrapping_sub(1));
            if let Some(id) = current.filter(|_| cursor.spread_left != 0) {
                self.hold_spread(pool, id.into(), cursor);
            } else if let Some(id) = current.filter(|_| cursor.next < cursor.end) {
                self.hold_unlisted(pool, id.into(), cursor);
            } else if let Some(id) = query.relation(cursor.relations_begun) {
                self.prefetch_home(query, cursor.relations_begun + PREFETCH_BUCKETS);
                self.begin(pool, id.into(), cursor);
            } else {
                return Ok(count);
            }
        }
    }

    #[inline]
    fn prefetch_home(&self, query: &Query<'_>, number: u32) {
        if let Some(id) = query.relation(number) {
            self.table.prefetch_bucket(self.table.home_of(id.into()));
        }
    }

    /// Estimates the cost from the relations' homes. The choice is made once, before anything is
    /// reported.
    #[inline]
    fn beats_pass(&self, pool: &Pool<'_>, query: &Query<'_>, cursor: &mut Cursor) -> bool {
        let buffers = cursor.end.saturating_sub(cursor.first);
        let pass = pool.lines_in(buffers).max(SHORTEST_PASS_LINES);
        let Some(one) = query.one_relation() else {
            return self.many_beat_pass(query, cursor, pass);
        };
        // The entries at home are too few to tip the balance, so they are taken at once.
        self.begin(pool, one.id.into(), cursor);
        (cursor.spread_left == 0 && cursor.next >= cursor.end)
            || self.cost_beyond(self.table.home_of(one.id.into()), cursor) <= pass
    }

    #[inline(never)]
    fn many_beat_pass(&self, query: &Query<'_>, cursor: &mut Cursor, pass: u64) -> bool {
        let mut cost = u64::from(query.relation_count()) * BUCKET_LINES * RANDOM_LINE_COST;
        if query.drops_databases() || cost > (pass / PLANNING_SHARE).max(SHORTEST_PASS_LINES) {
            return false;
        }
        (0..PREFETCH_BUCKETS).for_each(|number| self.prefetch_home(query, number));
        for (id, number) in (0..).map_while(|number| query.relation(number)).zip(0..) {
            self.prefetch_home(query, number + PREFETCH_BUCKETS);
            cursor.count_lines(BUCKET_LINES);
            let relation = Relation::from(id);
            let home = self.table.home_of(relation);
            self.table.read_entries(relation, home, |_| cost += RANDOM_LINE_COST);
            cost += self.cost_beyond(home, cursor);
            if cost > pass {
                return false;
            }
        }
        true
    }

    /// The cost of what lies beyond a home, in lines of a pass.
    #[inline(never)]
    fn cost_beyond(&self, home: usize, cursor: &mut Cursor) -> u64 {
        let header = self.table.header(home).load(Relaxed);
        let buffers = u64::from(cursor.end.saturating_sub(cursor.first));
        let (mut candidates, mut fingerprints) = (u64::from(header::count(header)), 0);
        if header >= header::LARGE {
            cursor.count_lines(STRIPES as u64);
            candidates += self.table.tallied(home);
            fingerprints = buffers.div_ceil(RUN as u64);
        }
        let in_range =
            candidates.saturating_mul(buffers) / u64::from(self.table.buffer_count().max(1));
        fingerprints
            + (u64::from(self.table.spread(header)) * BUCKET_LINES + in_range) * RANDOM_LINE_COST
    }

    /// Starts on the query's next relation, with the entries at its home.
    #[inline(always)]
    fn begin(&self, pool: &Pool<'_>, relation: Relation, cursor: &mut Cursor) {
        let home = self.table.home_of(relation);
        self.hold_entries(pool, relation, home, cursor);
        let header = self.table.header(home).load(Relaxed);
        let spread = self.table.spread(header);
        for number in spread.saturating_sub(PREFETCH_BUCKETS)..spread {
            self.table.prefetch_bucket(self.table.spread_bucket(home, number));
        }
        cursor.relations_begun += 1;
        cursor.spread_left = spread;
        cursor.next = if header >= header::LARGE { cursor.first } else { u32::MAX };
    }

    #[inline(always)]
    fn hold_entries(
        &self,
        pool: &Pool<'_>,
        relation: Relation,
        bucket: usize,
        cursor: &mut Cursor,
    ) {
        let mut filled = cursor.filled;
        self.table.read_entries(relation, bucket, |buffer| hold(pool, cursor, &mut filled, buffer));
        cursor.filled = filled;
        cursor.count_lines(BUCKET_LINES);
    }

    /// Reads the spread, from its end, until the cursor is nearly full.
    #[inline(never)]
    fn hold_spread(&self, pool: &Pool<'_>, relation: Relation, cursor: &mut Cursor) {
        let (table, home) = (self.table, self.table.home_of(relation));
        cursor.spread_left = cursor.spread_left.min(table.spread(header::LARGE));
        while cursor.spread_left != 0 && cursor.filled as usize + ENTRIES <= HELD_WORDS {
            cursor.spread_left -= 1;
            if let Some(ahead) = cursor.spread_left.checked_sub(PREFETCH_BUCKETS) {
                table.prefetch_bucket(table.spread_bucket(home, ahead));
            }
            let bucket = table.spread_bucket(home, cursor.spread_left);
            self.hold_entries(pool, relation, bucket, cursor);
        }
    }

    /// Reads fingerprints until the cursor is nearly full.
    #[inline(never)]
    fn hold_unlisted(&self, pool: &Pool<'_>, relation: Relation, cursor: &mut Cursor) {
        let numbers = cursor.next as usize / RUN..(cursor.end as usize).div_ceil(RUN);
        let runs = self.table.runs.get(numbers.clone()).unwrap_or_default();
        let mut lines = 0;
        cursor.next = u32::MAX;
        for (number, run) in numbers.zip(runs) {
            prefetch(core::ptr::from_ref(run).wrapping_add(PREFETCH_RUNS));
            lines += 1;
            let members = with_note(run, relation.fingerprint());
            if members != 0 {
                let mut filled = cursor.filled;
                for at in set_bits(members) {
                    hold(pool, cursor, &mut filled, (number * RUN + at) as u32);
                }
                cursor.filled = filled;
                if cursor.filled as usize + RUN > HELD_WORDS {
                    cursor.next = ((number + 1) * RUN) as u32;
                    break;
                }
            }
        }
        cursor.count_lines(lines);
    }
}

#[inline(always)]
fn hold(pool: &Pool<'_>, cursor: &mut Cursor, filled: &mut u32, buffer: u32) {
    if (cursor.first..cursor.end).contains(&buffer) {
        pool.prefetch(buffer);
        cursor.held[*filled as usize % HELD_WORDS] = buffer;
        *filled += 1;
    }
}

/// Moves the candidates that match to `out`. A candidate of another of the query's relations is
/// left for that relation's turn.
#[inline]
fn take_matches(pool: &Pool<'_>, query: &Query<'_>, cursor: &mut Cursor, out: &mut [u32]) -> usize {
    match (query.one_relation(), query.relation(cursor.relations_begun.wrapping_sub(1))) {
        (_, None) => 0,
        (Some(one), _) => take_where(*pool, cursor, out, |tag| one.matches(tag)),
        (_, Some(id)) => take_where(*pool, cursor, out, |tag| tag.id == id && query.matches(tag)),
    }
}

#[inline(never)]
fn take_where(
    pool: Pool<'_>,
    cursor: &mut Cursor,
    out: &mut [u32],
    matches: impl Fn(Tag) -> bool,
) -> usize {
    let held = cursor.held.get(cursor.taken as usize..cursor.filled as usize).unwrap_or_default();
    let (mut count, mut examined) = (0, 0);
    for &buffer in held {
        let Some(next) = out.get_mut(count) else { break };
        if pool.tag(buffer).is_some_and(&matches) {
            *next = buffer;
            count += 1;
        }
        examined += 1;
    }
    cursor.taken += examined;
    cursor.count_lines(examined.into());
    count
}

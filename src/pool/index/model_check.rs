//! Every interleaving of updates and reads of three tiny buckets: `make test-loom`.
//!
//! A bucket has one entry, and both relations have one home. The first buffer gets its entry, the
//! next two the header and a spread, and the rest a tally.

use core::sync::atomic::Ordering::Relaxed;
use std::sync::Arc;
use std::vec::Vec;

use super::lanes::{set_bits, with_note};
use super::table::header::LARGE;
use super::table::{AtomicU32, Bucket, RUN, Relation, Run, Table};

const A: Option<Relation> = Some(Relation(0x1111_1110));
const B: Option<Relation> = Some(Relation(0x2222_2220));

type Retag = (u32, Option<Relation>);

struct Memory {
    buckets: [Bucket; 3],
    runs: [Run; 1],
    places: [AtomicU32; RUN],
}

impl Memory {
    fn table(&self) -> Table<'_> {
        Table { buckets: &self.buckets, runs: &self.runs, places: &self.places }
    }

    fn apply(&self, retags: &[Retag]) {
        retags.iter().for_each(|&(buffer, relation)| self.table().update(buffer, relation));
    }

    fn assert_found_once(&self, (buffer, relation): Retag) {
        let (Some(relation), mut found) = (relation, Vec::new()) else { return };
        let table = self.table();
        let home = table.home_of(relation);
        let header = table.header(home).load(Relaxed);
        let spread = (0..table.spread(header)).map(|number| table.spread_bucket(home, number));
        for bucket in spread.chain([home]) {
            table.read_entries(relation, bucket, |listed| found.push(listed));
        }
        if header >= LARGE {
            let unlisted = with_note(&self.runs[0], relation.fingerprint());
            found.extend(set_bits(unlisted).map(|at| at as u32));
        }
        assert_eq!(found.iter().filter(|&&other| other == buffer).count(), 1);
    }
}

/// Runs two updaters beside a reader that must find `steady`. Afterwards every buffer must be
/// found, and emptying them all must leave the buckets as they began.
fn check(before: &'static [Retag], racing: [&'static [Retag]; 2], steady: Retag) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let memory = Arc::new(Memory {
            buckets: [(); 3].map(|()| Bucket(Default::default())),
            runs: [Run(Default::default())],
            places: Default::default(),
        });
        memory.apply(before);
        let updaters = racing.map(|retags| {
            let memory = memory.clone();
            loom::thread::spawn(move || memory.apply(retags))
        });
        memory.assert_found_once(steady);
        updaters.into_iter().for_each(|thread| thread.join().unwrap());

        for buffer in 0..RUN as u32 {
            let mut history = before.iter().chain(racing[0]).chain(racing[1]);
            if let Some(&last) = history.rfind(|retag| retag.0 == buffer) {
                memory.assert_found_once(last);
            }
        }
        (0..RUN as u32).for_each(|buffer| memory.table().update(buffer, None));
        let mut words = memory.buckets.iter().flat_map(|bucket| &bucket.0);
        assert!(words.all(|word| word.load(Relaxed) == 0));
    });
}

#[test]
fn two_buffers_race_for_one_entry() {
    check(&[], [&[(0, A)], &[(1, B)]], (2, None));
}

#[test]
fn an_entry_is_claimed_while_it_is_released() {
    check(&[(0, A)], [&[(0, None)], &[(1, A)]], (2, None));
}

#[test]
fn two_buffers_race_to_start_a_header() {
    check(&[(0, A)], [&[(1, A)], &[(2, A)]], (0, A));
}

#[test]
fn a_header_is_joined_while_it_is_freed() {
    check(&[(0, A), (1, A)], [&[(1, B)], &[(2, A)]], (0, A));
}

#[test]
fn a_listed_buffer_stays_found_while_the_level_rises() {
    check(&[(0, A), (1, A)], [&[(2, A)], &[(3, A)]], (1, A));
}

#[test]
fn two_buffers_race_to_start_a_tally() {
    check(&[(0, A), (1, A), (2, A)], [&[(3, A)], &[(4, A)]], (2, A));
}

#[test]
fn a_tallied_buffer_stays_found_while_others_come_and_go() {
    let before = &[(0, A), (1, A), (2, A), (3, A), (4, A), (1, None), (2, None)];
    check(before, [&[(4, None)], &[(5, A)]], (3, A));
}

#[test]
fn a_tally_is_joined_while_it_and_its_header_are_freed() {
    let before = &[(0, A), (1, A), (2, A), (3, A), (1, None), (2, None)];
    check(before, [&[(3, B)], &[(4, A)]], (0, A));
}

#[test]
fn a_neighbour_stays_found_in_the_spread_while_its_maker_leaves() {
    check(&[(0, A), (1, A), (2, B)], [&[(1, None)], &[(3, B)]], (2, B));
}

#[test]
fn a_retag_within_the_relation_never_hides_the_buffer() {
    check(&[(0, A), (1, A)], [&[(1, A)], &[(0, None)]], (1, A));
    check(&[(0, A), (1, A)], [&[(0, A)], &[(1, None)]], (0, A));
    check(&[(0, A), (1, A), (2, A), (3, A)], [&[(3, A)], &[(1, None)]], (3, A));
}

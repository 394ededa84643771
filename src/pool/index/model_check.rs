//! Every interleaving of updates and reads of one tiny bucket: `make test-loom`.
//!
//! The bucket has two slots and the overflow count. A relation's first buffer gets an entry, the
//! next two share a tally, and the rest overflow.

use core::sync::atomic::Ordering::Relaxed;
use std::sync::Arc;
use std::vec::Vec;

use super::lanes::{set_bits, with_fingerprint};
use super::table::{AtomicU32, Bucket, RUN, Relation, Run, Table};

const A: Option<Relation> = Some(Relation(0x1111_1110));
const B: Option<Relation> = Some(Relation(0x2222_2220));

type Retag = (u32, Option<Relation>);

struct Memory {
    buckets: [Bucket; 1],
    runs: [Run; 1],
    places: [AtomicU32; RUN],
}

impl Memory {
    fn table(&self) -> Table<'_> {
        Table::new(&self.buckets, &self.runs, &self.places)
    }

    fn apply(&self, retags: &[Retag]) {
        retags.iter().for_each(|&(buffer, relation)| self.table().update(buffer, relation));
    }

    fn assert_found_once(&self, (buffer, relation): Retag) {
        let (Some(relation), mut found) = (relation, Vec::new()) else { return };
        if self.table().read(relation, 0, |listed| found.push(listed)) > 0 {
            let unlisted = with_fingerprint(&self.runs[0], relation.fingerprint());
            found.extend(set_bits(unlisted).map(|at| at as u32));
        }
        assert_eq!(found.iter().filter(|&&other| other == buffer).count(), 1);
    }
}

/// Runs two updaters beside a reader that must find `steady`. Afterwards every buffer must be
/// found, and emptying them all must leave the bucket as it began.
fn check(before: &'static [Retag], racing: [&'static [Retag]; 2], steady: Retag) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let memory = Arc::new(Memory {
            buckets: [Bucket(Default::default())],
            runs: [Run(Default::default())],
            places: Default::default(),
        });
        memory.apply(before);
        let updaters = racing.map(|retags| {
            let memory = memory.clone();
            loom::thread::spawn(move || memory.apply(retags))
        });
        let reader = memory.clone();
        let reader = loom::thread::spawn(move || reader.assert_found_once(steady));
        updaters.into_iter().chain([reader]).for_each(|thread| thread.join().unwrap());

        for buffer in 0..RUN as u32 {
            let mut history = before.iter().chain(racing[0]).chain(racing[1]);
            if let Some(&last) = history.rfind(|retag| retag.0 == buffer) {
                memory.assert_found_once(last);
            }
        }
        (0..RUN as u32).for_each(|buffer| memory.table().update(buffer, None));
        assert!(memory.buckets[0].0.iter().all(|word| word.load(Relaxed) == 0));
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
fn two_buffers_race_to_start_a_tally() {
    check(&[(0, A)], [&[(1, A)], &[(2, A)]], (0, A));
}

#[test]
fn a_tally_is_joined_while_it_passes_to_another_relation() {
    check(&[(0, A), (1, A)], [&[(1, B)], &[(2, A)]], (0, A));
}

#[test]
fn a_tallied_buffer_stays_found_while_others_come_and_go() {
    check(&[(0, A), (1, A), (2, A)], [&[(2, None)], &[(3, A)]], (1, A));
}

#[test]
fn an_overflowed_buffer_stays_found_while_others_come_and_go() {
    check(&[(0, A), (1, A), (2, B), (3, B)], [&[(3, None)], &[(1, B)]], (2, B));
}

#[test]
fn a_retag_within_the_relation_never_hides_the_buffer() {
    check(&[(0, A), (1, A)], [&[(1, A)], &[(0, None)]], (1, A));
    check(&[(0, A), (1, A)], [&[(0, A)], &[(1, None)]], (0, A));
}

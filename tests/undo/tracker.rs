//! Constant-time abort, in a small engine of cells, against a model that undoes at once.

use std::collections::BTreeMap;

use fastrand::Rng;
use rescind::undo::{Abort, Batch, Tracker, Transaction};
use rescind::{Error, ErrorKind, Line, Region};

struct Engine {
    tracker: Tracker<'static>,
    cells: Vec<u64>,
    /// The keys of each record, with what they held before.
    log: Vec<Vec<(u64, u64)>>,
    undone: usize,
    random: Rng,
}

type Pulled = Result<Option<Batch>, Error>;

impl Engine {
    fn new(transactions: u32, keys: u32, seed: u64) -> Self {
        let memory = vec![Line::ZERO; Line::count(Tracker::size(transactions, keys).unwrap())];
        let tracker = Tracker::init(Region::new(memory.leak()), transactions, keys, seed).unwrap();
        let (cells, random) = (vec![0; keys as usize + 1], Rng::with_seed(!seed));
        Self { tracker, cells, log: Vec::new(), undone: 0, random }
    }

    /// Applies one batch, in which an inverse sometimes fails. Returns whether there was one.
    fn step(&mut self, pull: impl Fn(&mut Tracker<'_>, &mut [u64]) -> Pulled) -> bool {
        let mut positions = vec![0; self.random.usize(1..8)];
        let Some(batch) = pull(&mut self.tracker, &mut positions).unwrap() else { return false };
        let applied =
            if self.random.u8(..5) == 0 { self.random.usize(..=batch.count) } else { batch.count };
        for &position in &positions[..applied] {
            let record = std::mem::take(&mut self.log[position as usize]);
            assert!(!record.is_empty(), "a record is applied once");
            record.into_iter().for_each(|(key, before)| self.cells[key as usize] = before);
            self.undone += 1;
        }
        self.tracker.confirm(batch.transaction, applied).unwrap();
        true
    }

    fn finish(&mut self, pull: impl Fn(&mut Tracker<'_>, &mut [u64]) -> Pulled) {
        assert!((0..1_000_000).any(|_| !self.step(&pull)), "the batches never end");
    }

    fn read(&mut self, key: u64) -> u64 {
        self.finish(|tracker, out| tracker.settle(key, out));
        self.cells[key as usize]
    }

    fn write(
        &mut self,
        by: Transaction,
        keys: &[u64],
        value: u64,
        outright: u32,
    ) -> Result<(), ErrorKind> {
        let position = self.log.len() as u64;
        if self.tracker.track(by, position, keys, outright).map_err(|error| error.kind())? {
            self.log.push(keys.iter().map(|&key| (key, self.cells[key as usize])).collect());
        }
        keys.iter().for_each(|&key| self.cells[key as usize] = value);
        Ok(())
    }
}

#[test]
fn every_read_sees_what_undoing_at_once_would_have_left() {
    for seed in 0..200 {
        let (mut engine, mut random) = (Engine::new(200, 4000, seed), Rng::with_seed(seed));
        let (key_count, mut committed) = (random.u64(8..200), BTreeMap::new());
        let mut open: Vec<(Transaction, BTreeMap<u64, u64>, Vec<_>)> = Vec::new();
        for turn in 1..1500 {
            if open.len() < 3 {
                open.push((engine.tracker.begin(turn).unwrap(), BTreeMap::new(), Vec::new()));
            }
            let at = random.usize(..open.len());
            let transaction = open[at].0;
            match random.u8(..40) {
                0 => {
                    engine.tracker.commit(transaction).unwrap();
                    committed.extend(open.remove(at).1);
                }
                1..3 => {
                    open.remove(at);
                    if engine.tracker.abort(transaction, 3).unwrap() == Abort::Inline {
                        engine.finish(|tracker, out| tracker.unwind(transaction, None, out));
                    }
                }
                3..5 => _ = engine.step(|tracker, out| tracker.drain(out)),
                5..8 => {
                    let (_, writes, savepoints) = &mut open[at];
                    savepoints
                        .push((engine.tracker.savepoint(transaction).unwrap(), writes.clone()));
                }
                8..10 if !open[at].2.is_empty() => {
                    let (_, writes, savepoints) = &mut open[at];
                    savepoints.truncate(random.usize(1..=savepoints.len()));
                    let (savepoint, then) = savepoints.last().unwrap().clone();
                    engine.finish(|tracker, out| tracker.unwind(transaction, Some(savepoint), out));
                    *writes = then;
                }
                _ => {
                    let count = random.choice([1, 1, 1, 2, 3]).unwrap();
                    let keys = random.choose_multiple(0..key_count, count);
                    let mut taken = false;
                    for key in &keys {
                        let owner = open.iter().find(|(_, writes, _)| writes.contains_key(key));
                        let value =
                            owner.map_or(committed.get(key), |(_, writes, _)| writes.get(key));
                        assert_eq!(engine.read(*key), value.copied().unwrap_or(0), "seed {seed}");
                        taken |= owner.is_some_and(|owner| owner.0 != transaction);
                    }
                    let result = engine.write(transaction, &keys, turn, random.u32(..2));
                    assert_eq!(result.err(), taken.then_some(ErrorKind::Conflict), "seed {seed}");
                    open[at].1.extend(keys.iter().filter(|_| !taken).map(|&key| (key, turn)));
                }
            }
        }
        open.iter().for_each(|open| _ = engine.tracker.abort(open.0, 0).unwrap());
        engine.finish(|tracker, out| tracker.drain(out));
        for key in 0..key_count {
            assert_eq!(engine.cells[key as usize], committed.get(&key).copied().unwrap_or(0));
        }
        assert_eq!(engine.tracker.summarize(), Default::default(), "seed {seed}");
    }
}

#[test]
fn a_full_tracker_aborts_and_the_first_read_undoes_one_record() {
    for keys in [200, 100_000] {
        let mut engine = Engine::new(1, keys, 1);
        for xid in 1..3 {
            let transaction = engine.tracker.begin(xid).unwrap();
            (0..keys.into()).for_each(|key| engine.write(transaction, &[key], 9, 0).unwrap());
            assert_eq!(engine.write(transaction, &[keys.into()], 9, 0), Err(ErrorKind::Full));
            assert_eq!(engine.tracker.begin(9).unwrap_err().kind(), ErrorKind::Full);
            assert_eq!(engine.tracker.abort(transaction, 199), Ok(Abort::Deferred));
            engine.undone = 0;
            assert_eq!((engine.read(77), engine.undone), (0, 1));
            assert_eq!(engine.tracker.summarize().pending_records, u64::from(keys) - 1);
            engine.finish(|tracker, out| tracker.drain(out));
            assert!(engine.undone == keys as usize && engine.cells.iter().all(|&cell| cell == 0));
        }
    }
}

#[test]
fn a_repeated_value_is_written_once_unless_a_savepoint_lies_between() {
    let mut engine = Engine::new(1, 10, 1);
    let transaction = engine.tracker.begin(1).unwrap();
    (1..=1000).for_each(|value| engine.write(transaction, &[3], value, 1).unwrap());
    let savepoint = engine.tracker.savepoint(transaction).unwrap();
    engine.write(transaction, &[3], 5, 1).unwrap();
    assert_eq!(engine.log.len(), 2);
    engine.finish(|tracker, out| tracker.unwind(transaction, Some(savepoint), out));
    assert_eq!(engine.cells[3], 1000);
    assert_eq!(engine.tracker.abort(transaction, 1), Ok(Abort::Inline));
    assert_eq!(engine.read(3), 0);
}

#[test]
fn a_key_waits_for_the_batch_that_is_out() {
    let mut engine = Engine::new(2, 10, 1);
    let [a, b] = [1, 2].map(|xid| engine.tracker.begin(xid).unwrap());
    engine.write(a, &[3], 5, 0).unwrap();
    engine.tracker.abort(a, 0).unwrap();
    assert_eq!(engine.tracker.drain(&mut [0]).unwrap().unwrap().count, 1);
    assert_eq!(engine.tracker.settle(3, &mut [0]).unwrap_err().kind(), ErrorKind::NotReady);
    engine.tracker.confirm(a, 0).unwrap();
    assert_eq!(engine.write(b, &[3], 6, 0), Err(ErrorKind::UndoPending));
    assert_eq!(engine.read(3), 0);
}

#[test]
fn a_tracker_has_a_limit_of_transactions() {
    assert!(Tracker::size(Tracker::MAX_TRANSACTIONS, 1).is_ok());
    let refused = Tracker::size(Tracker::MAX_TRANSACTIONS + 1, 1).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Limit);
}

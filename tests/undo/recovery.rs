//! Transactions in a recoverable log, with crashes, against a model that undoes at once.

use fastrand::Rng;
use rescind::undo::{Batch, Chain, Log, NewRecord, Tracker, Transaction, Walk};
use rescind::{Error, ErrorKind, Line, Region};

use crate::host::{PAGE_BYTES, Pages, bytes_of};

const PAGES: usize = 12;
const TRANSACTIONS: u32 = 6;
const FRONT_LINES: usize = 1 + 2 * TRANSACTIONS as usize;

fn new_tracker(transactions: u32, keys: u32) -> Tracker<'static> {
    let memory = vec![Line::ZERO; Line::count(Tracker::size(transactions, keys).unwrap())];
    Tracker::init(Region::new(memory.leak()), transactions, keys, 1).unwrap()
}

fn new_log(lines: usize) -> Vec<Line> {
    let mut memory = vec![Line::ZERO; lines];
    bytes_of(&mut memory).fill(0xAB);
    Log::init_recoverable(Region::new(&mut memory), TRANSACTIONS).unwrap();
    memory
}

fn attach(memory: &mut [Line]) -> Log<'_> {
    Log::attach(Region::new(memory)).unwrap()
}

fn kind<T>(result: Result<T, Error>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

struct Open {
    transaction: Transaction,
    owns: [bool; PAGES],
    /// With the pages as they were, and which it owned.
    savepoints: Vec<(u64, Pages, [bool; PAGES])>,
}

struct Engine {
    memory: Vec<Line>,
    tracker: Option<Tracker<'static>>,
    pages: Pages,
    committed: Pages,
    open: Vec<Open>,
    random: Rng,
    refusals: usize,
}

type Pulled = Result<Option<Batch>, Error>;

impl Engine {
    /// Applies one batch, in which the host sometimes fails. Returns whether there was one.
    fn step(&mut self, pull: impl Fn(&mut Tracker<'_>, &mut [u64]) -> Pulled) -> bool {
        let Some(tracker) = &mut self.tracker else { return false };
        let (mut log, mut positions) = (attach(&mut self.memory), vec![0; self.random.usize(1..6)]);
        let Some(batch) = pull(tracker, &mut positions).unwrap() else { return false };
        self.pages.patience = self.random.usize(..10);
        let applied = (log.apply(batch.transaction, &positions[..batch.count], &mut self.pages))
            .map_or_else(|stopped| stopped.applied, |progress| progress.applied);
        log.confirm(tracker, batch.transaction, applied).unwrap();
        true
    }

    fn settle(&mut self, page: usize) {
        while self.step(|tracker, out| tracker.settle(page as u64, out)) {}
        if !self.open.iter().any(|open| open.owns[page]) {
            assert!(self.pages.bytes[page] == self.committed.bytes[page]);
        }
    }

    /// Undoes and records a little at a time. Returns false if it gave up, as if at a crash.
    fn undo(&mut self, chains: &mut [Chain], may_give_up: bool) -> bool {
        let mut log = attach(&mut self.memory);
        loop {
            self.pages.patience = self.random.usize(..20);
            let result = log.recover(chains, &mut self.pages, self.random.usize(1..30));
            assert!(result.err().is_none_or(|stopped| stopped.cause.kind() == ErrorKind::Io));
            let tracker = self.tracker.as_mut().filter(|_| !may_give_up);
            log.rolled_back(tracker, chains).unwrap();
            let is_done = result.is_ok_and(|progress| progress.is_done);
            if is_done || may_give_up && self.random.u8(..4) == 0 {
                return is_done;
            }
        }
    }

    fn crash(&mut self) {
        let (mut chains, was_open) = ([Chain::default(); TRANSACTIONS as usize], self.open.pop());
        self.open.clear();
        while self.tracker.is_none() || self.random.u8(..4) == 0 {
            let count = attach(&mut self.memory).find_unfinished(None, &mut chains).unwrap();
            if self.undo(&mut chains[..count], true) {
                assert!(self.pages.bytes == self.committed.bytes);
                assert_eq!(attach(&mut self.memory).find_unfinished(None, &mut []), Ok(0));
                break;
            }
        }
        let mut log = attach(&mut self.memory);
        log.find_unfinished(self.tracker.as_mut(), &mut []).unwrap();
        if let Some(open) = was_open {
            assert_eq!(
                kind(log.commit(self.tracker.as_mut(), open.transaction)),
                Some(ErrorKind::State)
            );
        }
    }

    fn write(&mut self, by: usize) {
        let [page, other] = [0; 2].map(|_| self.random.usize(..PAGES));
        let pages =
            if page != other && self.random.u8(..10) == 0 { &[page, other][..] } else { &[page] };
        pages.iter().for_each(|&page| self.settle(page));
        let rivals = self.open.iter().enumerate().filter(|&(at, _)| at != by);
        let is_taken =
            rivals.into_iter().any(|(_, open)| pages.iter().any(|&page| open.owns[page]));
        if is_taken && self.tracker.is_none() {
            return;
        }
        let (mut log, open) = (attach(&mut self.memory), &mut self.open[by]);
        let end = log.end();
        let mut write = |record: NewRecord<'_>| {
            log.write(self.tracker.as_mut(), open.transaction, record).map(drop)
        };
        let result = match pages.len() {
            1 => self.pages.change(page as u64, &mut self.random, write),
            _ => write(NewRecord::host(256, &[page as u64, other as u64], &[3]))
                .map(|()| pages.iter().for_each(|&page| self.pages.bytes[page].rotate_left(3))),
        };
        match kind(result) {
            None if !is_taken => pages.iter().for_each(|&page| open.owns[page] = true),
            refusal => {
                assert_eq!(
                    refusal,
                    Some(if is_taken { ErrorKind::Conflict } else { ErrorKind::Full })
                );
                assert_eq!(log.end(), end);
                self.refusals += usize::from(!is_taken);
            }
        }
    }

    fn roll_back_to_a_savepoint(&mut self, by: usize) {
        let open = &mut self.open[by];
        open.savepoints.truncate(self.random.usize(1..=open.savepoints.len()));
        let (savepoint, then, owned) = open.savepoints.last().unwrap().clone();
        let chain = attach(&mut self.memory).chain(open.transaction, savepoint).unwrap();
        let owns = std::mem::replace(&mut open.owns, owned);
        self.undo(&mut [chain], false);
        for page in (0..PAGES).filter(|&page| owns[page]) {
            let expected = if owned[page] { &then } else { &self.committed };
            assert!(self.pages.bytes[page] == expected.bytes[page]);
        }
    }

    fn act(&mut self, xid: u64) {
        let mut log = attach(&mut self.memory);
        if self.open.len() < 3 {
            match log.begin(self.tracker.as_mut(), xid) {
                Ok(transaction) => {
                    let savepoints = vec![(0, Pages::new(PAGES), [false; PAGES])];
                    self.open.push(Open { transaction, owns: [false; PAGES], savepoints });
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Full);
                    assert!(self.step(|tracker, out| tracker.drain(out)));
                }
            }
            return;
        }
        let (by, tracker) = (self.random.usize(..3), self.tracker.as_mut());
        let Open { transaction, owns, .. } = self.open[by];
        match self.random.u8(..100) {
            0..4 => {
                log.commit(tracker, transaction).unwrap();
                for page in (0..PAGES).filter(|&page| owns[page]) {
                    self.committed.bytes[page] = self.pages.bytes[page];
                }
                self.open.remove(by);
            }
            4..9 => {
                let chain = log.chain(transaction, 0).unwrap();
                log.abort(tracker, transaction).unwrap();
                self.open.remove(by);
                if self.tracker.is_none() {
                    self.undo(&mut [chain], false);
                }
            }
            9..12 => {
                let savepoint = log.savepoint(tracker, transaction).unwrap();
                self.open[by].savepoints.push((savepoint, self.pages.clone(), owns));
            }
            12..15 => self.roll_back_to_a_savepoint(by),
            15..18 => drop(self.step(|tracker, out| tracker.drain(out))),
            18..21 => log.discard(log.end()).unwrap(),
            21 => self.crash(),
            22 => drop(log.append(xid, 0, NewRecord::page_image(&0, 0, &[0xEE; 50]))),
            _ => self.write(by),
        }
    }
}

#[test]
fn only_what_committed_survives_crashes_in_a_log_that_is_often_full() {
    for seed in 0..60 {
        let mut engine = Engine {
            memory: new_log(if seed % 2 == 0 { 100 } else { 400 }),
            tracker: (seed % 3 != 0).then(|| new_tracker(TRANSACTIONS, 30 + 3 * seed as u32)),
            pages: Pages::new(PAGES),
            committed: Pages::new(PAGES),
            open: Vec::new(),
            random: Rng::with_seed(seed),
            refusals: 0,
        };
        (1..4000).for_each(|xid| engine.act(xid));
        engine.crash();
        (0..PAGES).for_each(|page| engine.settle(page));
        assert!(engine.refusals > 0 || seed % 2 == 1);
        assert!(attach(&mut engine.memory).end() > 3 * 64 * engine.memory.len() as u64);
    }
}

#[test]
fn many_chains_are_recovered_together_and_by_several_threads() {
    let (mut memory, mut random) = (vec![Line::ZERO; 200_000], Rng::with_seed(1));
    let (mut log, mut pages) =
        (Log::init_recoverable(Region::new(&mut memory), 300).unwrap(), Pages::new(600));
    let open: Vec<_> = (0..300).map(|xid| log.begin(None, xid).unwrap()).collect();
    for number in 0..20_000 {
        // Some chains are old, and some new.
        let page = random.usize(number / 50..number / 50 + 200);
        let write = |record: NewRecord<'_>| log.write(None, open[page / 2], record).map(drop);
        pages.change(page as u64, &mut random, write).unwrap();
    }
    let mut chains = vec![Chain::default(); 300];
    assert_eq!(kind(log.find_unfinished(None, &mut chains[..9])), Some(ErrorKind::TooSmall));
    let count = log.find_unfinished(None, &mut chains).unwrap();
    let applied = std::thread::scope(|scope| {
        let threads = chains[..count].chunks_mut(100).map(|part| {
            let (log, mut pages) = (&log, pages.clone());
            scope.spawn(move || {
                let progress = log.recover(part, &mut pages, usize::MAX).unwrap();
                for first in part.iter().map(|chain| 2 * chain.xid() as usize) {
                    assert!(pages.bytes[first..first + 2] == [[0; PAGE_BYTES]; 2]);
                }
                progress.applied
            })
        });
        threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).sum::<usize>()
    });
    log.rolled_back(None, &mut chains[..count]).unwrap();
    assert_eq!((applied, log.find_unfinished(None, &mut [])), (20_000, Ok(0)));
}

/// One aborted transaction with a record on each page, of which that on page 1 is settled.
fn with_a_settled_page(before_confirming: impl FnOnce(&[Line])) -> (Vec<Line>, Pages) {
    let (mut memory, mut tracker, mut pages) = (new_log(36), new_tracker(6, 9), Pages::new(3));
    let (mut log, mut positions) = (attach(&mut memory), [0; 4]);
    let transaction = log.begin(Some(&mut tracker), 7).unwrap();
    for (page, offset) in [(0, 0), (1, 0), (1, 1), (2, 0)] {
        let bytes = &mut pages.bytes[page as usize][offset..8];
        log.write(
            Some(&mut tracker),
            transaction,
            NewRecord::page_image(&page, offset as u32, bytes),
        )
        .unwrap();
        bytes.fill(9);
    }
    log.abort(Some(&mut tracker), transaction).unwrap();
    let count = tracker.settle(1, &mut positions).unwrap().unwrap().count;
    log.apply(transaction, &positions[..count], &mut pages).unwrap();
    before_confirming(&memory);
    attach(&mut memory).confirm(&mut tracker, transaction, count).unwrap();
    (memory, pages)
}

fn recover(memory: &mut [Line], mut pages: Pages) -> Result<(usize, Pages), Error> {
    let (mut log, mut chains) = (Log::attach(Region::new(memory))?, [Chain::default(); 6]);
    let count = log.find_unfinished(None, &mut chains)?;
    let progress =
        log.recover(&mut chains[..count], &mut pages, 99).map_err(|stopped| stopped.cause)?;
    Ok((progress.applied, pages))
}

#[test]
fn a_front_that_a_power_cut_tore_recovers() {
    let mut old = Vec::new();
    let (new, pages) = with_a_settled_page(|memory| old = memory.to_vec());
    for (stale_lines, expected) in [(0..0, 2), (0..1, 2), (1..3, 4), (0..3, 4)] {
        let mut memory = new.clone();
        memory[stale_lines.clone()].copy_from_slice(&old[stale_lines]);
        let (applied, pages) = recover(&mut memory, pages.clone()).unwrap();
        assert!(applied == expected && pages.bytes == Pages::new(3).bytes);
    }
}

#[test]
fn a_flipped_bit_is_reported_or_harmless() {
    let (mut memory, pages) = with_a_settled_page(|_| ());
    let (end, mut reported) = (attach(&mut memory).end() as usize, 0);
    for bit in 0..8 * end {
        let mut memory = memory.clone();
        bytes_of(&mut memory)[bit / 8] ^= 1 << (bit % 8);
        match recover(&mut memory, pages.clone()) {
            Ok((applied, pages)) => {
                assert!(applied == 2 && pages.bytes == Pages::new(3).bytes, "{bit}")
            }
            Err(_) => reported += 1,
        }
    }
    assert!(reported > 8 * (end - 64 * FRONT_LINES));
    memory[1] = Line::ZERO;
    let error = recover(&mut memory, pages).err().unwrap();
    assert_eq!((error.kind(), error.offset()), (ErrorKind::Damaged, Some(64)));
}

#[test]
fn a_table_that_damage_has_shortened_is_refused() {
    for entries in 1..TRANSACTIONS as u8 {
        let mut memory = new_log(36);
        bytes_of(&mut memory)[40] = entries;
        assert_eq!(kind(Log::attach(Region::new(&mut memory))), Some(ErrorKind::Damaged));
    }
}

#[test]
fn a_full_log_stops_neither_a_commit_nor_the_settling_of_every_key() {
    for lines in 26..66 {
        let (mut memory, mut tracker) = (new_log(lines), new_tracker(6, 100));
        let (mut log, mut pages) = (attach(&mut memory), Pages::new(100));
        for _ in 0..10 {
            let both = [1, 2].map(|xid| log.begin(Some(&mut tracker), xid).unwrap());
            let fits = |page: &u64| {
                let image = NewRecord::page_image(page, 0, b"old");
                log.write(Some(&mut tracker), both[usize::from(*page == 0)], image).is_ok()
            };
            let count = (0..).take_while(fits).count() as u64;
            while log.append(3, 0, NewRecord::host(256, &[0], &[])).is_ok() {}
            log.commit(Some(&mut tracker), both[1]).unwrap();
            log.abort(Some(&mut tracker), both[0]).unwrap();
            for page in 1..count {
                let mut positions = [0];
                let batch = tracker.settle(page, &mut positions).unwrap().unwrap();
                log.apply(batch.transaction, &positions, &mut pages).unwrap();
                log.confirm(&mut tracker, batch.transaction, 1).unwrap();
                let unfinished = log.find_unfinished(Some(&mut tracker), &mut []);
                assert_eq!(unfinished, Ok(usize::from(page + 1 < count)));
            }
            log.discard(log.end()).unwrap();
        }
    }
}

#[test]
fn misuse_that_would_undo_a_committed_change_is_refused() {
    let (mut memory, mut tracker, mut pages) = (new_log(50), new_tracker(6, 9), Pages::new(3));
    let mut log = attach(&mut memory);
    let [ours, theirs] = [1, 2].map(|xid| log.begin(Some(&mut tracker), xid).unwrap());
    let image = |page| NewRecord::page_image(page, 0, b"old");
    log.write(Some(&mut tracker), ours, image(&0)).unwrap();
    let their_position = log.end();
    log.write(Some(&mut tracker), theirs, image(&1)).unwrap();
    let mut stale = [log.chain(ours, 0).unwrap()];
    log.rollback(&mut stale[0].walk, &mut pages, 9).unwrap();
    log.write(Some(&mut tracker), ours, image(&2)).unwrap();

    let stopped = log.apply(ours, &[their_position], &mut pages).unwrap_err();
    assert_eq!((stopped.cause.kind(), pages.bytes[1][0]), (ErrorKind::Damaged, 0));
    assert_eq!(kind(log.rolled_back(Some(&mut tracker), &mut stale)), Some(ErrorKind::State));
    assert_eq!(kind(log.chain(ours, log.end())), Some(ErrorKind::Argument));
    assert_eq!(kind(log.commit(None, ours)), Some(ErrorKind::Argument));
    assert_eq!(kind(tracker.commit(ours)), Some(ErrorKind::State));
    assert_eq!(kind(tracker.begin(3)), Some(ErrorKind::State));
    log.abort(Some(&mut tracker), ours).unwrap();
    assert_eq!(kind(log.chain(ours, 0)), Some(ErrorKind::State));
    assert_eq!(kind(log.commit(Some(&mut tracker), ours)), Some(ErrorKind::State));

    let mut used = new_tracker(6, 9);
    used.begin(3).unwrap();
    assert_eq!(kind(log.begin(Some(&mut used), 3)), Some(ErrorKind::State));
    assert_eq!(kind(log.split().0.find_unfinished(None, &mut [])), Some(ErrorKind::State));
    assert_eq!(
        kind(log.find_unfinished(Some(&mut new_tracker(6, 2)), &mut [])),
        Some(ErrorKind::Full)
    );
    let mut chains = [Chain::default(); 2];
    assert_eq!(log.find_unfinished(None, &mut chains), Ok(2));
    log.commit(None, chains[1].transaction).unwrap();
    assert_eq!((log.find_unfinished(None, &mut chains), chains[0].xid()), (Ok(1), 1));
}

#[test]
fn a_tracker_leaves_out_repeated_images_until_a_savepoint() {
    let (mut memory, mut tracker) = (new_log(50), new_tracker(6, 9));
    let mut log = attach(&mut memory);
    let transaction = log.begin(Some(&mut tracker), 1).unwrap();
    for (offset, bytes, is_needed) in
        [(0, 3, true), (0, 3, false), (0, 4, true), (1, 4, true), (1, 4, false)]
    {
        let image = NewRecord::page_image(&0, offset, &b"abcd"[..bytes]);
        assert_eq!(log.write(Some(&mut tracker), transaction, image), Ok(is_needed));
    }
    log.savepoint(Some(&mut tracker), transaction).unwrap();
    assert_eq!(
        log.write(Some(&mut tracker), transaction, NewRecord::page_image(&0, 1, b"abcd")),
        Ok(true)
    );
}

/// Release 0.2 wrote the sample over memory full of 0xAB, and it has wrapped.
#[test]
fn a_log_of_release_0_2_rolls_back_and_has_nothing_to_recover() {
    let sample = include_bytes!("../format/0.2/undo_log");
    let (mut memory, mut pages) = (vec![Line::ZERO; Line::count(sample.len())], Pages::new(3));
    bytes_of(&mut memory).copy_from_slice(sample);
    let mut log = attach(&mut memory);
    assert_eq!(log.find_unfinished(Some(&mut new_tracker(6, 9)), &mut []), Ok(0));
    assert_eq!(kind(log.begin(None, 8)), Some(ErrorKind::State));
    let mut walk = Walk::new(7, log.end() - 648, 0);
    assert_eq!(log.rollback(&mut walk, &mut pages, 9).unwrap().applied, 3);
    log.discard(log.end()).unwrap();
    log.append(8, 0, NewRecord::page_image(&0, 0, &[0; 2400])).unwrap();
    for (page, bytes) in pages.bytes.iter().enumerate() {
        assert_eq!(bytes[..600], [page as u8 + 1; 600]);
    }
}

//! The prepared table against a plain map, and the faults that such tables have had.

use std::collections::BTreeMap;

use rescind::prepared::{Checkpoint, Entry, MAX_CAPACITY, Stage, Table};
use rescind::{Error, ErrorKind, Line, Region};

fn memory_for(capacity: usize) -> Vec<Line> {
    vec![Line::ZERO; Line::count(Table::size(capacity).unwrap())]
}

fn table_in(memory: &mut [Line], capacity: usize) -> Table<'_> {
    Table::init(Region::new(memory), capacity, 1).unwrap()
}

fn kind<T>(result: Result<T, Error>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn offer(table: &mut Table<'_>, redo: u64) -> (Checkpoint, Vec<u64>) {
    let mut checkpoint = table.checkpoint_begin(redo).unwrap();
    let mut xids = Vec::new();
    while let Some(entry) = table.checkpoint_next(&mut checkpoint).unwrap() {
        xids.push(entry.xid);
    }
    xids.sort_unstable();
    (checkpoint, xids)
}

fn spill(table: &mut Table<'_>, redo: u64) -> Vec<u64> {
    let (checkpoint, xids) = offer(table, redo);
    assert_eq!(table.checkpoint_confirm(checkpoint), Ok(xids.len()));
    xids
}

const GIDS: [&[u8]; 12] = [
    b"",
    b"a",
    b"b",
    b"a\0",
    b"a\0b",
    b"\xff\xfe",
    b"order-1",
    b"order-2",
    &[b'x'; 17],
    &[b'x'; 199],
    &[b'x'; 200],
    &[b'x'; 201],
];

struct Known {
    entry: Entry<'static>,
    added_at: usize,
    /// Yielded by the running checkpoint.
    yielded: bool,
    /// Due when the running checkpoint began.
    owed: bool,
}

struct Run<'a> {
    table: Table<'a>,
    model: BTreeMap<u64, Known>,
    checkpoint: Option<(Checkpoint, u64)>,
    random: fastrand::Rng,
    xid_stride: u64,
}

impl Run<'_> {
    fn any_xid(&mut self) -> u64 {
        self.random.u64(..24).wrapping_mul(self.xid_stride).wrapping_add((1 << 32) - 5)
    }

    fn add(&mut self, step: usize) {
        let (xid, gid, start) =
            (self.any_xid(), GIDS[self.random.usize(..12)], self.random.u64(..9));
        let shape = match self.random.u8(..6) {
            0 => Entry::reserved(xid, gid),
            1 => Entry::spilled(xid, gid),
            _ => Entry::new(xid, gid, start, start + 1),
        };
        let entry = Entry { host_word: self.random.u64(..), ..shape };
        let in_replay = self.random.bool();
        let result = if in_replay { self.table.replay(entry) } else { self.table.add(entry) };
        let expected = if gid.len() > 200 {
            Some(ErrorKind::GidTooLong)
        } else if let Some(Known { entry: old, .. }) = self.model.get(&xid) {
            let same_place = old.end == 0 || (old.start, old.end) == (entry.start, entry.end);
            let same = in_replay && old.stage == Stage::Spilled && old.gid == gid && same_place;
            (!same).then_some(ErrorKind::DuplicateXid)
        } else if !in_replay && self.model.values().any(|known| known.entry.gid == gid) {
            Some(ErrorKind::DuplicateGid)
        } else if self.model.len() == self.table.capacity() {
            Some(ErrorKind::Full)
        } else {
            self.model.insert(xid, Known { entry, added_at: step, yielded: false, owed: false });
            None
        };
        assert_eq!(kind(result), expected);
    }

    fn remove(&mut self) {
        let xid = self.any_xid();
        let expected = self.model.remove(&xid).map(|known| known.entry).ok_or(ErrorKind::NotFound);
        assert_eq!(self.table.remove(xid).map_err(|error| error.kind()), expected);
    }

    fn change(&mut self) {
        let (xid, value) = (self.any_xid(), self.random.u64(..9));
        let word = kind(self.table.set_host_word(xid, value));
        let positions = kind(self.table.set_positions(xid, value, value + 2));
        let Some(Known { entry, .. }) = self.model.get_mut(&xid) else {
            return assert_eq!([word, positions], [Some(ErrorKind::NotFound); 2]);
        };
        entry.host_word = value;
        if entry.stage == Stage::Reserved {
            (entry.start, entry.end, entry.stage) = (value, value + 2, Stage::Logged);
            assert_eq!([word, positions], [None; 2]);
        } else {
            assert_eq!([word, positions], [None, Some(ErrorKind::State)]);
        }
    }

    fn advance_checkpoint(&mut self) {
        let is_due = |entry: &Entry, redo| {
            matches!(entry.stage, Stage::Logged | Stage::Offered) && entry.end <= redo
        };
        let Some((mut checkpoint, redo)) = self.checkpoint.take() else {
            let redo = self.random.u64(..12);
            for known in self.model.values_mut() {
                (known.yielded, known.owed) = (false, is_due(&known.entry, redo));
            }
            self.checkpoint = Some((self.table.checkpoint_begin(redo).unwrap(), redo));
            return;
        };
        if let Some(entry) = self.table.checkpoint_next(&mut checkpoint).unwrap() {
            let known = self.model.get_mut(&entry.xid).unwrap();
            assert!(is_due(&known.entry, redo) && !known.yielded);
            (known.yielded, known.entry.stage) = (true, Stage::Offered);
            assert_eq!(entry, known.entry);
            self.checkpoint = (self.random.u8(..6) != 0).then_some((checkpoint, redo));
            return;
        }
        assert!(self.model.values().all(|known| known.yielded || !known.owed));
        let yielded = self.model.values_mut().filter(|known| known.yielded);
        let spilled = yielded.map(|known| known.entry.stage = Stage::Spilled).count();
        assert_eq!(self.table.checkpoint_confirm(checkpoint), Ok(spilled));
    }

    fn compare(&mut self) {
        let xid = self.any_xid();
        assert_eq!(self.table.find_xid(xid), Ok(self.model.get(&xid).map(|known| known.entry)));
        for gid in &GIDS[..11] {
            let holders = self.model.values().filter(|known| known.entry.gid == *gid);
            let newest = holders.max_by_key(|known| known.added_at).map(|known| known.entry);
            assert_eq!(self.table.find_gid(gid), Ok(newest));
        }
        let mut entries: Vec<_> = self.model.values().map(|known| known.entry).collect();
        entries.sort_by_key(|entry| (entry.stage == Stage::Reserved, entry.start, entry.xid));
        let in_order: Vec<_> = entries.iter().map(|entry| entry.xid).collect();
        assert_eq!(self.table.list(&mut [0; 24]), Ok(&in_order[..]));

        let at = |stage| entries.iter().filter(move |entry| entry.stage == stage);
        let in_log = at(Stage::Logged).chain(at(Stage::Offered));
        let summary = self.table.summarize().unwrap();
        assert_eq!((summary.count, self.table.count()), (entries.len(), Ok(entries.len())));
        assert_eq!(summary.spilled, at(Stage::Spilled).count());
        assert_eq!(summary.reserved, at(Stage::Reserved).count());
        assert_eq!(summary.oldest_xid, self.model.keys().next().copied());
        assert_eq!(summary.oldest_position, in_log.map(|entry| entry.start).min());
    }
}

#[test]
fn agrees_with_a_map() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let capacity = random.usize(..20);
        let mut memory = memory_for(capacity);
        let table = Table::init(Region::new(&mut memory), capacity, seed).unwrap();
        let xid_stride = [1, 64, 1 << 32, random.u64(..)][seed as usize % 4];
        let mut run = Run { table, model: BTreeMap::new(), checkpoint: None, random, xid_stride };
        for step in 0..600 {
            match run.random.u8(..10) {
                0..4 => run.add(step),
                4..6 => run.remove(),
                6 => run.change(),
                _ => run.advance_checkpoint(),
            }
            run.compare();
        }
    }
}

/// A table that degraded with use, or with one GID shared by all, would not finish.
#[test]
fn a_nearly_full_table_lasts_for_millions_of_changes() {
    const OPEN: u64 = 65_535;
    let mut memory = memory_for(OPEN as usize + 1);
    for (stride, shares_gid) in [(1, false), (1 << 32, false), (1 << 17, true)] {
        let mut table = table_in(&mut memory, OPEN as usize + 1);
        let gid = |n: u64| if shares_gid { [0; 8] } else { n.to_le_bytes() };
        for n in 0..1_000_000 {
            table.replay(Entry::new(n * stride, &gid(n), n, n + 1)).unwrap();
            if let Some(old) = n.checked_sub(OPEN) {
                assert_eq!(table.remove(old * stride).unwrap().start, old);
            }
            assert_eq!(table.find_gid(&gid(n)).unwrap().unwrap().start, n);
        }
        assert_eq!(table.count(), Ok(OPEN as usize));
    }
}

#[test]
fn an_entry_that_outlives_two_checkpoints_is_spilled_once() {
    let mut memory = memory_for(4);
    let mut table = table_in(&mut memory, 4);
    table.add(Entry::new(1, b"a", 10, 20)).unwrap();
    table.add(Entry::new(2, b"b", 20, 30)).unwrap();
    assert_eq!(spill(&mut table, 19), []);
    assert_eq!(spill(&mut table, 20), [1]);
    assert_eq!(spill(&mut table, 99), [2]);
    assert_eq!(spill(&mut table, 99), []);
}

#[test]
fn a_failed_checkpoint_is_offered_again_and_cannot_be_confirmed_later() {
    let mut memory = memory_for(4);
    let mut table = table_in(&mut memory, 4);
    table.add(Entry::new(1, b"a", 10, 20)).unwrap();
    table.add(Entry::new(2, b"b", 20, 30)).unwrap();
    let (failed, _) = offer(&mut table, 50);
    assert_eq!(table.summarize().unwrap().oldest_position, Some(10));
    assert_eq!(spill(&mut table, 20), [1]);
    assert_eq!(kind(table.checkpoint_confirm(failed)), Some(ErrorKind::State));
    let removed = table.remove(2).unwrap();
    assert!(removed.stage == Stage::Offered && removed.stage.has_state_to_delete());
}

#[test]
fn a_gid_is_refused_until_its_transaction_ends() {
    let mut memory = memory_for(4);
    let mut table = table_in(&mut memory, 4);
    table.add(Entry::reserved(1, b"a")).unwrap();
    assert_eq!(kind(table.add(Entry::new(2, b"a", 1, 2))), Some(ErrorKind::DuplicateGid));
    assert_eq!(kind(table.remove(2)), Some(ErrorKind::NotFound));
    table.remove(1).unwrap();
    table.add(Entry::new(2, b"a", 1, 2)).unwrap();
}

#[test]
fn an_entry_that_takes_over_a_slot_inherits_nothing() {
    let mut memory = memory_for(1);
    let mut table = table_in(&mut memory, 1);
    table.add(Entry::new(1, b"a", 10, 20)).unwrap();
    let (checkpoint, _) = offer(&mut table, 50);
    table.remove(1).unwrap();
    table.add(Entry::new(1, b"a", 10, 20)).unwrap();
    assert_eq!(table.checkpoint_confirm(checkpoint), Ok(0));
    assert_eq!(spill(&mut table, 50), [1]);
    assert!(table.remove(1).unwrap().stage.has_state_to_delete());
    table.add(Entry::new(2, b"b", 60, 70)).unwrap();
    assert!(!table.remove(2).unwrap().stage.has_state_to_delete());
}

#[test]
fn a_gid_of_every_length_comes_back() {
    let mut memory = memory_for(1);
    let mut table = table_in(&mut memory, 1);
    for size in 0..=200 {
        let gid: Vec<u8> = (0..size).map(|at| size ^ at).collect();
        table.add(Entry::reserved(1, &gid)).unwrap();
        assert_eq!(table.find_gid(&gid), Ok(Some(Entry::reserved(1, &gid))));
        table.remove(1).unwrap();
    }
}

#[test]
fn lines_for_the_log() {
    let mut memory = memory_for(4);
    let mut table = table_in(&mut memory, 4);
    let summary = |table: &Table| table.summarize().unwrap().to_string();
    assert_eq!(summary(&table), "no prepared transactions");
    let entry = Entry::new(1 << 40, b"a\n\"\xff", 10, 20);
    table.add(entry).unwrap();
    assert_eq!(summary(&table), "1 prepared transaction: 0 spilled, 1 in the log");
    table.add(Entry::spilled(2, b"b")).unwrap();
    table.add(Entry::reserved(3, b"c")).unwrap();
    assert_eq!(summary(&table), "3 prepared transactions: 1 spilled, 1 in the log, 1 reserved");
    assert_eq!(
        entry.to_string(),
        r#"prepared transaction 1099511627776 ("a\n\"\xff"): in the log from 10 to 20"#
    );
}

#[test]
fn memory_is_checked_and_may_move() {
    assert_eq!(kind(Table::size(MAX_CAPACITY + 1)), Some(ErrorKind::Limit));
    assert!(Table::size(65_537).unwrap() <= 304 * 65_537 + 512);
    let mut memory = memory_for(8);
    assert_eq!(kind(Table::attach(Region::new(&mut memory))), Some(ErrorKind::Magic));
    assert_eq!(kind(Table::init(Region::new(&mut memory), 9, 0)), Some(ErrorKind::TooSmall));
    table_in(&mut memory, 8).add(Entry::new(1, b"a", 10, 20)).unwrap();
    let mut moved = memory.clone();
    assert_eq!(kind(Table::attach(Region::new(&mut moved[..3]))), Some(ErrorKind::TooSmall));
    let table = Table::attach(Region::new(&mut moved)).unwrap();
    assert_eq!(table.find_gid(b"a"), Ok(Some(Entry::new(1, b"a", 10, 20))));
    assert_eq!(kind(table.list(&mut [])), Some(ErrorKind::TooSmall));
}

#[test]
fn damaged_memory_never_panics_or_hangs() {
    let mut noticed = 0;
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut memory = memory_for(8);
        let mut table = table_in(&mut memory, 8);
        (0..7).for_each(|xid| table.add(Entry::new(xid << 8, &[xid as u8], 1, 2)).unwrap());
        table.remove(3 << 8).unwrap();
        for _ in 0..20 {
            let value = if random.bool() { random.u32(..12) } else { random.u32(..) };
            let at = random.usize(6..memory.len() * 16);
            // SAFETY: a line is 16 words of plain bytes.
            unsafe { memory.as_mut_ptr().cast::<u32>().add(at).write(value) };
        }
        let Ok(mut table) = Table::attach(Region::new(&mut memory)) else { continue };
        let mut results = vec![kind(table.summarize()), kind(table.list(&mut [0; 16]))];
        if let Ok(mut checkpoint) = table.checkpoint_begin(5) {
            while let Ok(Some(_)) = table.checkpoint_next(&mut checkpoint) {}
            results.push(kind(table.checkpoint_confirm(checkpoint)));
        }
        for xid in 0..10 {
            results.push(kind(table.find_gid(&[xid as u8])));
            results.push(kind(table.remove(xid << 8)));
            results.push(kind(table.add(Entry::new(xid + 1, &[xid as u8], 1, 2))));
        }
        noticed += usize::from(results.contains(&Some(ErrorKind::Damaged)));
    }
    assert!(noticed > 0);
}

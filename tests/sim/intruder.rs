//! Random runs beside another program, which gets in the way between calls and after crashes.
//!
//! Each byte that it writes is a *mark*, a value that occurs nowhere else. Every mark must end up in
//! the root or among what is kept, unless that program or a commit did away with it.

use std::collections::BTreeSet;
use std::path::Path;

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::store::{Durability, Result, Savepoint, Store, Transaction};

use crate::disk::{Crash, Id, ROOT, Sim};
use crate::host::Host;
use crate::model::Root;
use crate::operation::{self, Op, Variety};
use crate::outsider::{self, Deed};
use crate::recovery::{Objection, Setting};

const VARIETY: Variety = Variety { targets: &["nowhere/x"], endings: &[], most_bytes: 700 };
const FIRST_MARK: u8 = 128;
/// Longer than a write that was killed stays in doubt.
const STEP_SECONDS: i64 = 10;

type Marks = BTreeSet<u8>;

/// Those beneath an inode, but not in the store's directory.
fn marks_at(sim: &Sim, id: Id) -> Marks {
    let (machine, mut marks, mut waiting) = (&mut sim.state().machine, Marks::new(), vec![id]);
    while let Some(inode) = waiting.pop().map(|id| machine.inode(id)) {
        marks.extend(inode.contents.bytes().iter().filter(|&&byte| byte >= FIRST_MARK));
        waiting.extend(inode.entries.iter().filter(|it| it.0 != b".rescind").map(|it| *it.1));
    }
    marks
}

/// Those in the files of the store's directory whose names start so.
fn marks_in_store(sim: &Sim, prefix: &[u8]) -> Marks {
    let state = sim.state();
    let home = state.machine.inodes[&ROOT].entries[&b".rescind"[..]];
    let entries = state.machine.inodes[&home].entries.clone();
    drop(state);
    let side_files = |id: &Id| {
        let inside = sim.state().machine.inodes[id].entries.clone();
        let is_held =
            |name: &[u8]| name.iter().all(u8::is_ascii_digit) || name.ends_with(b"undone");
        let held = inside.iter().filter(|(name, _)| prefix != b"hold-" || is_held(name));
        if inside.is_empty() { vec![*id] } else { held.map(|(_, id)| *id).collect() }
    };
    let found = entries.iter().filter(|(name, _)| name.starts_with(prefix));
    found.flat_map(|(_, id)| side_files(id)).flat_map(|id| marks_at(sim, id)).collect()
}

fn without_marks(mut op: Op) -> Op {
    let plain = |data: &mut Vec<u8>| data.iter_mut().for_each(|byte| *byte = *byte & 0x7F | 1);
    match &mut op {
        Op::Create(_, data, _)
        | Op::Replace(_, data)
        | Op::Write(_, _, data)
        | Op::Stream(_, data)
        | Op::SetXattr(_, _, data) => plain(data),
        Op::Stage(_, entries) => entries.iter_mut().flat_map(|entry| &mut entry.1).for_each(plain),
        _ => {}
    }
    op
}

struct Run {
    rng: Rng,
    setting: Setting,
    open: Option<(Transaction, Vec<Savepoint>)>,
    store: Store,
    sim: Sim,
    unused: std::ops::RangeInclusive<u8>,
    owed: Marks,
    crashes: u64,
}

impl Run {
    fn trace(&self, what: std::fmt::Arguments<'_>) {
        if crate::is_tracing() {
            println!("[intruder] {:.300}", what.to_string());
        }
    }

    /// Forgives the marks that a transaction has written over, and that only its undo has.
    fn forgive_overwritten(&mut self) {
        let [held, kept] = [&b"hold-"[..], b"abandoned-"].map(|it| marks_in_store(&self.sim, it));
        self.owed = &self.owed & &(&(&marks_at(&self.sim, ROOT) | &held) | &kept);
    }

    fn intrude(&mut self) {
        let listing = Root::read(&self.sim).listing();
        let (Some((path, _)), Some(mark)) = (self.rng.choice(&listing), self.unused.next()) else {
            return;
        };
        let parent = self.rng.choice(&listing).filter(|(_, is_directory)| *is_directory);
        let name = char::from(self.rng.u8(b'a'..=b'e'));
        let other = parent.map_or(name.to_string(), |(parent, _)| format!("{parent}/{name}"));
        let (path, deed) = match self.rng.u8(..12) {
            0..3 => (path, Deed::Edit(self.rng.u64(..20), mark)),
            3 => (path, Deed::Append(mark)),
            4 => (path, Deed::Replace(mark)),
            5 => (&other, Deed::Replace(mark)),
            6 => (path, Deed::Move(other.as_ref())),
            7 => (path, Deed::Link(other.as_ref())),
            8 => (path, Deed::Truncate(self.rng.u64(..20))),
            9 => (path, Deed::Remove),
            // Each is older than the last, as a backup is older than its file.
            10 => (path, Deed::Restore { mark, seconds: Some(256 - i64::from(mark)) }),
            _ => (path, Deed::Restore { mark, seconds: None }),
        };
        let before = marks_at(&self.sim, ROOT);
        if !matches!(deed, Deed::Edit(..) | Deed::Append(_) | Deed::Link(_)) {
            self.forgive_overwritten();
        }
        let done = outsider::intrude(&self.sim, path.as_ref(), deed);
        self.trace(format_args!("{path}: {deed:?}: {done:?}"));
        let after = marks_at(&self.sim, ROOT);
        self.owed = &(&self.owed - &(&before - &after)) | &(&after - &before);
    }

    fn change_files(&mut self, transaction: &mut Transaction) -> Result<()> {
        let listing = Root::read(&self.sim).listing();
        let mut ops = vec![without_marks(Op::random_first(&mut self.rng, &listing, &VARIETY))];
        match (self.rng.u8(..30), &ops[0]) {
            (0..6, Op::Create(path, _, mode)) => ops[0] = Op::Create(path.clone(), vec![], *mode),
            (0..10, Op::Replace(..)) => ops = vec![ops[0].clone(); 18],
            (0..5, _) => ops.push(without_marks(Op::random(&mut self.rng, &listing, &VARIETY))),
            _ => {}
        }
        // A stage may be filled by moving a file into it.
        let is_stream = matches!(ops[0], Op::Stream(..));
        let source = self.rng.choice(&listing).filter(|_| self.rng.bool());
        let source = source.filter(|it| !it.1 && (is_stream || matches!(ops[0], Op::Stage(..))));
        // A name that a killed `link` has left in its hold would pass for one that lasts.
        let paths = Root::read(&self.sim).paths;
        let source = source.filter(|(source, _)| {
            let names = paths.values().filter(|&&id| id == paths[source]).count();
            self.sim.state().machine.inodes[&paths[source]].links as usize == names
                // This disk may keep the move and lose a staged file's older note, as no journal does.
                && (names == 1 || !is_stream)
        });
        self.trace(format_args!("{}, from {source:?}", operation::brief(&ops)));
        let fill = |path: &Path, data: Option<&[u8]>| {
            let moved = source.filter(|_| data.is_some()).map(|(source, _)| Path::new(source));
            if moved.is_some() && is_stream {
                outsider::intrude(&self.sim, path, Deed::Remove).unwrap();
            }
            if moved.is_none_or(|it| outsider::intrude(&self.sim, it, Deed::Move(path)).is_err()) {
                outsider::make(&self.sim, path, data);
            }
        };
        operation::perform(transaction, &ops, &fill)
    }

    fn call(&mut self) -> Result<()> {
        let roll = self.rng.u8(..40);
        self.trace(format_args!("roll {roll}"));
        let listing = Root::read(&self.sim).listing();
        let path = self.rng.choice(&listing).map_or(".", |(path, _)| path);
        match roll {
            0 => return self.store.drain(),
            1 => return self.store.settle(path),
            2 | 3 => return self.store.set_aside(),
            4 => return self.abandon(path),
            5 => return self.abandon("."),
            _ => {}
        }
        let (mut transaction, mut savepoints) = match self.open.take() {
            Some(open) => open,
            None => (self.store.begin()?, Vec::new()),
        };
        let done = match (roll, savepoints.last()) {
            (6..10, _) => return transaction.rollback(roll == 6),
            (10..12, _) => {
                let kept = marks_in_store(&self.sim, b"abandoned-");
                self.owed = &self.owed & &(&marks_at(&self.sim, ROOT) | &kept);
                return transaction.commit();
            }
            (12..14, _) => transaction.savepoint().map(|savepoint| savepoints.push(savepoint)),
            (14..16, Some(&savepoint)) => transaction.rollback_to(savepoint),
            _ => self.change_files(&mut transaction),
        };
        // After undo has failed, it can only roll back.
        let is_stuck = done.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unrestored);
        self.open = (!is_stuck).then_some((transaction, savepoints));
        done
    }

    fn abandon(&mut self, path: &str) -> Result<()> {
        self.forgive_overwritten();
        self.store.abandon(path).map(drop)
    }

    fn pass_time(&self) {
        self.sim.state().machine.now += STEP_SECONDS;
    }

    fn step(&mut self) -> Result<(), Objection> {
        self.pass_time();
        if self.rng.u8(..4) == 0 {
            self.intrude();
            return Ok(());
        }
        let crashes: &[Crash] = match self.rng.u8(..40) {
            0 if self.setting.is_power() => &[Crash::PowerCut],
            0..4 => &[Crash::Kill],
            _ => &[],
        };
        self.sim.state().plan.crashes = crashes;
        let called = self.call();
        self.trace(format_args!("  {:?}", called.as_ref().map_err(ToString::to_string)));
        use ErrorKind::{Full, Io, NotFound, Unrestored};
        match called {
            Err(error) if !matches!(error.kind(), Io | Unrestored | NotFound | Full) => Err(error)?,
            _ => self.sim.state().plan.crashes = &[],
        }
        let images = std::mem::take(&mut self.sim.state().images);
        let Some(image) = self.rng.choice(images) else { return Ok(()) };
        self.trace(format_args!("{:?} before {:?}", image.crash, image.before));
        // A power cut takes the program's own writes, and the signs of the rest.
        if image.crash == Crash::PowerCut {
            self.owed.clear();
        }
        (self.open, self.sim, self.crashes) = (None, image.sim, self.crashes + 1);
        for _ in 0..self.rng.u8(..4) {
            self.pass_time();
            self.intrude();
        }
        self.store = self.setting.open(&self.sim)?;
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Objection> {
        self.open = None;
        if self.store.set_aside().is_err() {
            self.abandon(".")?;
        }
        self.store.drain()?;
        let mut found = marks_at(&self.sim, ROOT);
        for kept in self.store.kept()? {
            let names = kept.location.iter().map(|name| name.as_encoded_bytes());
            let id =
                names.fold(ROOT, |id, name| self.sim.state().machine.inodes[&id].entries[name]);
            found.extend(marks_at(&self.sim, id));
        }
        match &self.owed - &found {
            lost if lost.is_empty() => Ok(()),
            lost => Err(format!("undo destroyed the marks {lost:?}").into()),
        }
    }
}

/// Gives the crashes that it went through, and the marks that it found again.
pub fn run(seed: u64) -> (u64, usize) {
    let (sim, durability) = (Sim::new(seed), [Durability::Power, Durability::Process]);
    let setting = Setting::small(durability[seed as usize % 2]);
    // Later than the time of any backup.
    sim.state().machine.now += 1000;
    Host::open(&sim, true);
    let (rng, store) = (Rng::with_seed(seed), setting.open(&sim).unwrap());
    let (open, owed, unused) = (None, Marks::new(), FIRST_MARK..=u8::MAX);
    let mut run = Run { rng, setting, open, store, sim, unused, owed, crashes: 0 };
    let done = (0..120).try_for_each(|_| run.step()).and_then(|()| run.finish());
    done.unwrap_or_else(|objection| panic!("intruder's seed {seed}: {objection}"));
    (run.crashes, run.owed.len())
}

#[test]
fn undo_destroys_nothing_that_another_program_wrote() {
    match crate::number_in("RESCIND_SEED") {
        Some(seed) => _ = run(seed),
        None => {
            let seeds = 0..crate::number_in("RESCIND_SEEDS").unwrap_or(300);
            let sum = seeds.map(run).fold((0, 0), |sum, run| (sum.0 + run.0, sum.1 + run.1));
            assert!(sum.0 > 500 && sum.1 > 500, "only {sum:?} crashes and marks");
        }
    }
}

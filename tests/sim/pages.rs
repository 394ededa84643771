//! A paged file beside a model of its bytes, crashed at every call and failed at every call.

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::pages::{GUARD_MARK, Guard, Pages, View};
use rescind::store::Durability::{Power, Process};
use rescind::store::{Geometry, Result, Savepoint, Store, Transaction};

use crate::disk::{Crash, Plan, ROOT, Sim, Synced};
use crate::recovery::{Objection, Setting};

const PATH: &str = "table";
const GUARD_AT: usize = 19;
const SPARE: std::ops::Range<usize> = 72..92;
const MOST_PAGES: usize = 10;

#[derive(Clone, Debug)]
enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

fn changed<'a>(mut bytes: Vec<u8>, changes: impl IntoIterator<Item = &'a Change>) -> Vec<u8> {
    for change in changes {
        match change {
            Change::Resize(size) => bytes.resize(*size, 0),
            Change::Write(offset, new) => {
                bytes.resize(bytes.len().max(offset + new.len()), 0);
                bytes[*offset..][..new.len()].copy_from_slice(new);
            }
        }
    }
    bytes
}

#[derive(Clone, Default)]
struct Model {
    committed: Vec<u8>,
    prepared: Vec<(Vec<u8>, Vec<Change>)>,
}

#[derive(Clone, Copy)]
struct Shape {
    setting: Setting,
    page_bytes: usize,
    is_guarded: bool,
}

fn contents(pages: &Pages, view: View) -> Result<Vec<u8>> {
    let mut bytes = vec![7; pages.size_bytes(view)? as usize + 1];
    let count = pages.read(view, 0, &mut bytes)?;
    assert_eq!(count + 1, bytes.len(), "the size and a read disagree");
    Ok(bytes[..count].to_vec())
}

fn on_disk(sim: &Sim) -> Vec<u8> {
    let machine = &mut sim.state().machine;
    let file = machine.inodes[&ROOT].entries[PATH.as_bytes()];
    machine.inode(file).contents.bytes().to_vec()
}

fn trace(what: std::fmt::Arguments<'_>) {
    if crate::is_tracing() {
        println!("[pages] {what}");
    }
}

fn expect(is_right: bool, what: &str) -> std::result::Result<(), Objection> {
    if is_right { Ok(()) } else { Err(what.into()) }
}

impl Shape {
    fn open(&self, sim: &Sim) -> Result<(Store, Pages)> {
        let store = self.setting.open(sim)?;
        let guard = self.is_guarded.then(|| Guard::new(GUARD_AT, SPARE.start).unwrap());
        store.pages(PATH, self.page_bytes, guard).map(|pages| (store, pages))
    }

    /// Recovers a machine, now and then with crashes of its own, and says which model it fits.
    fn judge(
        &self,
        sim: &Sim,
        allowed: &[Model],
        rng: &mut Rng,
    ) -> std::result::Result<usize, Objection> {
        let raw = on_disk(sim);
        let is_marked = raw.get(GUARD_AT..).is_some_and(|rest| rest.starts_with(&GUARD_MARK));
        let is_whole = allowed.iter().any(|model| model.committed == raw) || raw == [0; SPARE.end];
        expect(!self.is_guarded || is_marked || is_whole, "a half-changed file has no guard")?;

        let crashes_again = rng.u8(..12) == 0;
        sim.state().is_tracking = crashes_again;
        sim.state().plan.crashes = if crashes_again { self.setting.crashes() } else { &[] };
        let (store, pages) = self.open(sim)?;
        let (found, gids) = (contents(&pages, View::Committed), store.prepared()?);
        // A prepared file operation hides what was committed.
        let found = match found {
            Err(error) if error.kind() == ErrorKind::Conflict && !gids.is_empty() => None,
            found => Some(found?),
        };
        let latest = contents(&pages, View::Latest)?;
        let fits = |model: &Model| {
            let prepared = model.prepared.iter().flat_map(|each| &each.1);
            found.as_ref().is_none_or(|found| model.committed == *found)
                && latest == changed(model.committed.clone(), prepared)
                && gids.len() == model.prepared.len()
                && model.prepared.iter().all(|each| gids.contains(&each.0))
        };
        let at = allowed.iter().position(fits).ok_or("recovery fits no model")?;
        store.drain()?;
        sim.state().plan = Plan::default();
        let images = std::mem::take(&mut sim.state().images);
        for image in images.into_iter().step_by(3) {
            self.judge(&image.sim, allowed, &mut Rng::with_seed(1))?;
        }
        let mut expected = allowed[at].committed.clone();
        for (gid, changes) in &allowed[at].prepared {
            if rng.bool() {
                store.commit_prepared(gid)?;
                expected = changed(expected, changes);
            } else {
                store.rollback_prepared(gid, false)?;
            }
        }
        expect(contents(&pages, View::Latest)? == expected, "a read is wrong after recovery")?;
        store.drain()?;
        store.verify()?;
        expect(on_disk(sim) == expected, "the file is wrong after the drain")?;
        expect(store.unfinished()?.is_empty(), "something is left unfinished")?;
        Ok(at)
    }
}

struct Open {
    transaction: Transaction,
    handle: usize,
    changes: Vec<Change>,
    savepoints: Vec<(Savepoint, usize)>,
}

struct Run {
    shape: Shape,
    rng: Rng,
    sim: Sim,
    open: Vec<Open>,
    handles: Vec<(Store, Pages)>,
    model: Model,
    deciding: Option<Model>,
    crashes: usize,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let geometry = Geometry {
            segment_bytes: 4096 << rng.u8(..3),
            checkpoint_bytes: 1024 << rng.u8(..5),
            transactions: 32,
            first_buckets: rng.u32(1..3),
        };
        let setting = Setting { durability: if seed % 4 == 3 { Process } else { Power }, geometry };
        let is_guarded = seed % 3 != 1;
        let page_bytes = if is_guarded { 512 } else { rng.choice([100, 512, 700]).unwrap() };
        let (shape, sim) = (Shape { setting, page_bytes, is_guarded }, Sim::new(seed));
        let handles = vec![shape.open(&sim).unwrap(), shape.open(&sim).unwrap()];
        let (open, model) = Default::default();
        Self { shape, rng, sim, open, handles, model, deciding: None, crashes: 0 }
    }

    fn some_size(&mut self) -> usize {
        let Shape { page_bytes, is_guarded, .. } = self.shape;
        let ragged = if self.rng.u8(..4) == 0 { self.rng.usize(..page_bytes) } else { 0 };
        match self.rng.usize(..MOST_PAGES) {
            0 if is_guarded => 0,
            pages => pages * page_bytes + ragged,
        }
    }

    fn some_change(&mut self) -> Change {
        let offset = self.some_size();
        if self.rng.u8(..5) == 0 {
            return Change::Resize(offset);
        }
        let length = self.shape.page_bytes * self.rng.choice([1, 1, 1, 2]).unwrap();
        let length = if offset != 0 && self.rng.u8(..5) == 0 { length / 3 } else { length };
        let mut bytes = vec![self.rng.u8(..100); length];
        if offset == 0 && self.shape.is_guarded {
            bytes[SPARE].fill(0);
        }
        Change::Write(offset, bytes)
    }

    fn change(&mut self, at: usize) -> Result<()> {
        let change = self.some_change();
        let is_alone = self.open.len() == 1 && self.model.prepared.is_empty();
        let is_file_operation = !self.shape.is_guarded && self.rng.u8(..8) == 0;
        let Open { transaction, handle, changes, .. } = &mut self.open[at];
        let pages = &self.handles[*handle].1;
        let done = match (&change, is_file_operation) {
            (Change::Write(offset, bytes), false) => {
                pages.write(transaction, *offset as u64, bytes)
            }
            (Change::Write(offset, bytes), true) => transaction.write(PATH, *offset as u64, bytes),
            (Change::Resize(size), false) => pages.resize(transaction, *size as u64),
            (Change::Resize(size), true) => transaction.truncate(PATH, *size as u64),
        };
        let (Change::Write(at, _) | Change::Resize(at)) = change;
        let end = changed(Vec::new(), [&change]).len();
        trace(format_args!("  {at}..{end}, as a file operation: {is_file_operation}: {done:?}"));
        match done {
            Err(error) if error.kind() == ErrorKind::Conflict && !is_alone => Ok(()),
            done => done.map(|()| changes.push(change)),
        }
    }

    fn decide(&mut self, change: impl FnOnce(&mut Model)) {
        change(self.deciding.insert(self.model.clone()));
    }

    fn step(&mut self) -> Result<()> {
        let (handle, choice) = (self.rng.usize(..2), self.rng.u8(..24));
        if self.open.is_empty() || (choice == 0 && self.open.len() < 3) {
            // The store has 32 slots, and no worker frees those of aborted transactions.
            if self.handles[handle].0.unfinished()?.len() > 24 {
                self.handles[handle].0.drain()?;
            }
            let (transaction, (changes, savepoints)) =
                (self.handles[handle].0.begin()?, Default::default());
            self.open.push(Open { transaction, handle, changes, savepoints });
            return Ok(());
        }
        let at = self.rng.usize(..self.open.len());
        let open = &mut self.open[at];
        trace(format_args!("step {choice} for {}, or by handle {handle}", open.transaction.xid()));
        match choice {
            1 | 2 => open.savepoints.push((open.transaction.savepoint()?, open.changes.len())),
            3 | 4 if !open.savepoints.is_empty() => {
                open.savepoints.truncate(self.rng.usize(..open.savepoints.len()) + 1);
                let &(savepoint, count) = open.savepoints.last().unwrap();
                open.transaction.rollback_to(savepoint)?;
                open.changes.truncate(count);
            }
            5 | 6 => self.open.swap_remove(at).transaction.rollback(self.rng.u8(..3) == 0)?,
            7..=9 => {
                let Open { transaction, changes, .. } = self.open.swap_remove(at);
                self.decide(|model| model.committed = changed(model.committed.clone(), &changes));
                transaction.commit()?;
            }
            10 => {
                let Open { mut transaction, changes, .. } = self.open.swap_remove(at);
                let gid = transaction.xid().to_string().into_bytes();
                self.decide(|model| model.prepared.push((gid.clone(), changes)));
                transaction.prepare(&gid)?;
            }
            11..=13 if !self.model.prepared.is_empty() => {
                let ((gid, changes), commits) = (self.model.prepared[0].clone(), self.rng.bool());
                self.decide(|model| {
                    let changes = changes.iter().filter(|_| commits);
                    model.committed = changed(model.committed.clone(), changes);
                    model.prepared.remove(0);
                });
                let store = &self.handles[handle].0;
                match commits {
                    true => store.commit_prepared(&gid)?,
                    false => store.rollback_prepared(&gid, self.rng.bool())?,
                }
            }
            14 => self.handles[handle].0.step(self.rng.usize(1..4)).map(drop)?,
            _ => self.change(at)?,
        }
        Ok(())
    }

    fn check_views(&mut self) -> std::result::Result<(), Objection> {
        let views = self
            .open
            .iter()
            .map(|open| (open.handle, View::Of(open.transaction.xid()), &open.changes[..]));
        let is_alone = self.open.is_empty() && self.model.prepared.is_empty();
        for (handle, view, changes) in views.chain([(1, View::Committed, &[][..])]) {
            let expected = changed(self.model.committed.clone(), changes);
            match contents(&self.handles[handle].1, view) {
                Err(error) if error.kind() == ErrorKind::Conflict && !is_alone => {
                    expect(!self.shape.is_guarded, &format!("a read of pages conflicts: {error}"))?;
                }
                found => {
                    let found = found?;
                    let at = found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                    expect(found == expected, &format!("{view:?} is wrong from byte {at}"))?;
                }
            }
        }
        Ok(())
    }

    fn allowed(&self) -> Vec<Model> {
        [&self.model].into_iter().chain(&self.deciding).cloned().collect()
    }

    /// Goes on from a crash, with the model that it left.
    fn crash(&mut self, crash: Crash) -> std::result::Result<(), Objection> {
        trace(format_args!("{crash:?}, with pages of {}", self.shape.page_bytes));
        let (next, mut allowed) = (self.sim.after(crash), self.allowed());
        let at = self.shape.judge(&next.after(Crash::Kill), &allowed, &mut self.rng)?;
        (self.model, self.deciding) = (allowed.swap_remove(at), None);
        let plan = Plan { failing: Vec::new(), ..std::mem::take(&mut self.sim.state().plan) };
        self.open.clear();
        self.handles = vec![self.shape.open(&next)?, self.shape.open(&next)?];
        next.state().plan = plan;
        self.sim = next;
        Ok(())
    }

    fn advance(&mut self) -> std::result::Result<(), Objection> {
        let failures = self.sim.state().failures;
        let stepped = self.step();
        let images = std::mem::take(&mut self.sim.state().images);
        for image in images {
            self.crashes += 1;
            (self.shape.judge(&image.sim, &self.allowed(), &mut self.rng))
                .map_err(|why| format!("{:?} before {:?}: {why}", image.crash, image.before))?;
        }
        if stepped.is_ok() {
            self.model = self.deciding.take().unwrap_or_else(|| self.model.clone());
        }
        let checked = stepped.map_err(Objection::from).and_then(|()| match self.rng.u8(..3) {
            0 => self.check_views(),
            _ => Ok(()),
        });
        let has_failed = self.sim.state().failures != failures;
        match checked {
            Err(error) if has_failed && error.is::<rescind::store::Error>() => {}
            Ok(()) if has_failed || self.rng.u8(..40) == 0 => {}
            checked => return checked,
        }
        let crash = *self.rng.choice(self.shape.setting.crashes()).unwrap();
        self.crash(crash)
    }

    fn go(mut self, steps: u32, plan: Plan) -> std::result::Result<Self, Objection> {
        self.sim.state().plan = plan;
        for step in 0..steps {
            self.advance().map_err(|objection| format!("step {step}: {objection}"))?;
        }
        self.crash(*self.shape.setting.crashes().last().unwrap()).map(|()| self)
    }
}

/// Gives the crashes that it judged.
pub fn run(seed: u64, crashes_everywhere: bool) -> usize {
    let run = Run::new(seed);
    let (crashes, steps) =
        if crashes_everywhere { (run.shape.setting.crashes(), 70) } else { (&[][..], 400) };
    let done = run.go(steps, Plan { crashes, ..Plan::default() });
    let run = done.unwrap_or_else(|objection| panic!("paged seed {seed}: {objection}"));
    crate::trace_end(&run.sim);
    run.crashes
}

#[test]
fn a_paged_file_survives_a_crash_at_every_call() {
    let crashes: usize = (0..12).map(|seed| run(seed, true)).sum();
    assert!(crashes > 2000, "only {crashes} crashes");
}

#[test]
fn a_paged_file_follows_its_model() {
    crate::number_in("RESCIND_SEED")
        .map_or(100..160, |seed| seed..seed + 1)
        .for_each(|seed| _ = run(seed, false));
}

#[test]
fn a_transaction_that_is_prepared_after_only_conflicts_hides_nothing() {
    run(1002, false);
}

#[test]
fn each_call_of_a_paged_file_fails_in_turn() {
    for seed in [0, 1, 3] {
        let first = Run::new(seed).sim.state().calls;
        for call in first + 1..first + 250 {
            let plan = Plan { failing: vec![call], fails_between_sectors: true, ..Plan::default() };
            let done = Run::new(seed).go(60, plan);
            done.unwrap_or_else(|objection| panic!("seed {seed}, call {call}: {objection}"));
        }
    }
}

#[test]
fn the_paged_model_objects_to_a_missing_sync() {
    for ignored in [Synced::Log, Synced::File] {
        let plan = Plan { ignored: Some(ignored), crashes: &[Crash::PowerCut], ..Plan::default() };
        assert!((0..20).any(|seed| Run::new(4 * seed).go(70, plan.clone()).is_err()));
    }
}

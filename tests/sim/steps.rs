//! The steps that a run is made of.

use std::path::Path;
use std::task::{Context, Poll, Waker};

use rescind::ErrorKind;
use rescind::store::{Result, Scope, Store, Task};
use rescind::undo::NewRecord;

use crate::bystander::Bystander;
use crate::host::{KIND_PAGES, PAGE_BYTES, PAGES};
use crate::model::{Change, Root};
use crate::operation::{self, Op, Variety};
use crate::outsider;
use crate::recovery::{DECLARED, Objection};
use crate::world::{Open, Work, World};

/// The model follows no links and knows one spelling of each path.
const VARIETY: Variety = Variety { targets: &["nowhere/x"], endings: &[], most_bytes: 1500 };

type Step = Result<(), Objection>;

fn finish<T>(store: &Store, task: Task<T>) -> Result<T> {
    store.step(0)?;
    match std::pin::pin!(task).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => panic!("a step left a task unfinished"),
    }
}

fn allowing(kind: ErrorKind, result: Result<()>) -> Step {
    Ok(result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })?)
}

fn has_page(changes: &[Change], keys: &[u64]) -> bool {
    changes.iter().any(|change| matches!(change, Change::Page(key, _) if keys.contains(key)))
}

impl World {
    pub fn step(&mut self) -> Step {
        let handle = self.rng.usize(..self.stores.len());
        if self.judge.setting.is_power()
            && self.rng.u8(..if self.bystander.is_some() { 4 } else { 30 }) == 0
        {
            self.trace(format_args!("bystander"));
            self.bystander = match self.bystander.take() {
                Some(bystander) => bystander.resume().then_some(bystander),
                None => self.stores[handle].begin().ok().map(Bystander::start),
            };
            return Ok(());
        }
        if self.open.is_empty() || (self.open.len() < 3 && self.rng.u8(..12) == 0) {
            match self.stores[handle].begin() {
                Ok(mut transaction) => {
                    let has_declared = self.rng.u8(..4) == 0;
                    if has_declared {
                        let xid = transaction.xid().to_string();
                        match transaction.declare_gid(&[DECLARED, xid.as_bytes()].concat()) {
                            Err(error) if error.kind() == ErrorKind::Full => return Ok(()),
                            declared => declared?,
                        }
                    }
                    let (changes, savepoints) = Default::default();
                    self.open.push(Open { transaction, handle, has_declared, changes, savepoints })
                }
                Err(error) if error.kind() == ErrorKind::Full => {
                    return if self.rng.bool() { self.decide(handle) } else { self.drain(handle) };
                }
                Err(error) => return Err(error.into()),
            }
        }
        let (at, roll) = (self.rng.usize(..self.open.len()), self.rng.u8(..100));
        self.trace(format_args!("transaction {:#x}, roll {roll}", self.open[at].transaction.xid()));
        match roll {
            0..55 => match self.script.work {
                Work::Pages => self.change_pages(at),
                Work::Both if self.rng.bool() => self.change_pages(at),
                _ => self.change_files(at),
            },
            55..61 => {
                let open = &mut self.open[at];
                open.savepoints.push((open.transaction.savepoint()?, open.changes.len()));
                Ok(())
            }
            61..67 => self.roll_back_to(at),
            67..77 => self.commit(at),
            77..85 => allowing(
                ErrorKind::UndoPending,
                self.open.swap_remove(at).transaction.rollback(roll == 77),
            ),
            85..89 if self.open[at].has_declared => self.commit(at),
            85..89 => self.prepare(at),
            89..93 => self.decide(handle),
            93..99 => self.drain_a_little(handle),
            _ => self.drain(handle),
        }
    }

    /// Logs a few changes, and makes them after one flush.
    fn change_pages(&mut self, at: usize) -> Step {
        let mut keys: Vec<u64> =
            (0..self.rng.choice([6, PAGES as u64, PAGES as u64]).unwrap()).collect();
        self.rng.shuffle(&mut keys);
        let (handle, mut position, mut changed) = (self.open[at].handle, 0, Vec::new());
        for _ in 0..self.rng.usize(1..6) {
            let keys = keys.split_off(keys.len().saturating_sub(if self.rng.u8(..6) == 0 {
                self.rng.usize(2..4)
            } else {
                1
            }));
            if let Some((end, range)) =
                if keys.is_empty() { None } else { self.log_pages(at, &keys)? }
            {
                position = position.max(end);
                changed.extend(keys.into_iter().map(|key| (key, range.clone())));
            }
        }
        // A change may never leave the host's buffers, and then nothing flushes its record.
        if self.rng.u8(..5) != 0 {
            self.stores[handle].flush(position)?;
            for (key, range) in changed {
                self.host.write(key, range.start as u32, &vec![self.rng.u8(..); range.len()]);
                self.open[at].changes.push(Change::Page(key, self.host.read(key)));
            }
        }
        Ok(())
    }

    /// Returns the position to flush and the bytes that may be changed, unless there is a conflict.
    fn log_pages(
        &mut self,
        at: usize,
        keys: &[u64],
    ) -> Result<Option<(u64, std::ops::Range<usize>)>, Objection> {
        for &key in keys {
            self.host.settle(&self.stores[self.open[at].handle], Scope::Key(key), &mut self.rng)?;
        }
        let before: Vec<u8> = keys.iter().flat_map(|&key| self.host.read(key)).collect();
        let part = self.rng.choice([0..PAGE_BYTES, 0..4, 2..6, 4..5]).unwrap();
        let (record, range) = match (keys, self.rng.u8(..4)) {
            ([key], 0 | 1) => {
                (NewRecord::page_image(key, part.start as u32, &before[part.clone()]), part)
            }
            ([_], 2) => (NewRecord::host(KIND_PAGES, keys, &before).value(), 0..PAGE_BYTES),
            _ => (NewRecord::host(KIND_PAGES, keys, &before), 0..PAGE_BYTES),
        };
        let others = self
            .open
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != at)
            .map(|(_, open)| &open.changes);
        let is_owned =
            others.chain(self.model.prepared.values()).any(|changes| has_page(changes, keys));
        let appended = self.open[at].transaction.append(record);
        self.trace(format_args!(
            "  log {keys:?} {range:?}: {:?}",
            appended.as_ref().map_err(|error| error.kind())
        ));
        let has_failed = self.sim.state().failures != 0;
        let end = match appended {
            Ok(_) if is_owned => return Err(format!("two transactions own one of {keys:?}").into()),
            // A failed append may have taken its keys.
            Err(error) if error.kind() == ErrorKind::Conflict && (is_owned || has_failed) => {
                return Ok(None);
            }
            appended => appended?,
        };
        for &key in keys {
            let own = |change: &Change| {
                if let Change::Page(own, page) = *change {
                    (own == key).then_some(page)
                } else {
                    None
                }
            };
            let expected = self.open[at]
                .changes
                .iter()
                .rev()
                .find_map(own)
                .unwrap_or(self.model.committed.pages[key as usize]);
            if self.host.read(key) != expected {
                return Err(format!("page {key} is wrong after it was settled").into());
            }
            self.open[at].changes.push(Change::Page(key, expected));
        }
        Ok(Some((end, range)))
    }

    pub fn change_files(&mut self, at: usize) -> Step {
        let (count, now) =
            (self.rng.choice([1, 1, 1, 2, 3, 5]).unwrap(), self.sim.state().machine.now);
        let (mut listing, mut ops) = (Root::read(&self.sim).listing(), Vec::new());
        // The program that fills a staged tree cannot fail.
        let capacity_bytes = self.sim.state().plan.capacity_bytes;
        let has_room =
            capacity_bytes.is_none_or(|most| self.sim.state().used_bytes() + 4096 < most);
        for _ in 0..count {
            let draw = if ops.is_empty() && has_room { Op::random_first } else { Op::random };
            ops.push(draw(&mut self.rng, &listing, &VARIETY));
            ops[ops.len() - 1].foresee(&mut listing);
        }
        match self.rng.u8(..80) {
            0 => ops = self.bulk(),
            1 | 2 if !self.script.crashes_everywhere => ops = self.long_way_round(),
            _ => {}
        }
        self.trace(format_args!("  {}", operation::brief(&ops)));
        let failures = self.sim.state().failures;
        let fill = |path: &Path, data: Option<&[u8]>| outsider::make(&self.sim, path, data);
        match operation::perform(&mut self.open[at].transaction, &ops, &fill) {
            Ok(()) => self.record(at, ops, now),
            Err(error)
                if self.sim.state().failures != failures
                    || error.kind() == ErrorKind::ReopenNeeded =>
            {
                // If undoing the failed operation failed too, the transaction can only roll back.
                if self.open[at].transaction.savepoint().is_err() {
                    self.open.swap_remove(at);
                }
                return Err(error.into());
            }
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Conflict) => {
                self.trace(format_args!("  {error}"))
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Leaves out a rename between two names of one file: it did nothing, and so owns neither.
    fn record(&mut self, at: usize, ops: Vec<Op>, now: i64) {
        let (mut view, changes) = (self.model.committed.clone(), &mut self.open[at].changes);
        view.apply(changes);
        for op in ops {
            if !matches!(&op, Op::Rename(old, new) if view.paths.get(new) == Some(&view.paths[old]))
            {
                changes.push(Change::File(op, now));
                view.apply(&changes[changes.len() - 1..]);
            }
        }
    }

    /// A batch so long that it syncs the whole file system.
    fn bulk(&mut self) -> Vec<Op> {
        let replace = |name: char| Op::Replace(name.into(), vec![self.rng.u8(1..); 3]);
        let mut ops: Vec<Op> = ('w'..='z').map(replace).collect();
        let write =
            |name: char| Op::Write(name.into(), self.rng.u64(..600), vec![self.rng.u8(1..); 9]);
        ops.extend(('w'..='z').cycle().take(28).map(write));
        ops
    }

    /// A batch so long that settling one of its paths takes a detour.
    fn long_way_round(&mut self) -> Vec<Op> {
        let (top, mut ops) = (char::from(self.rng.u8(b'a'..=b'd')).to_string(), Vec::new());
        match self.rng.u8(..3) {
            0 => ops.push(Op::Mkdir(top.clone(), 0o755)),
            1 => ops.push(Op::Stage(top.clone(), vec![("a", Some(vec![1]))])),
            _ => {}
        }
        let path = if ops.is_empty() { top } else { format!("{top}/a") };
        ops.extend((0..17).map(|_| Op::Replace(path.clone(), vec![self.rng.u8(1..); 2])));
        ops
    }

    fn roll_back_to(&mut self, at: usize) -> Step {
        if self.open[at].savepoints.is_empty() {
            return Ok(());
        }
        // After an error it is dropped, and so rolled back.
        let mut open = self.open.swap_remove(at);
        open.savepoints.truncate(self.rng.usize(1..=open.savepoints.len()));
        let &(savepoint, kept) = open.savepoints.last().unwrap();
        allowing(ErrorKind::UndoPending, open.transaction.rollback_to(savepoint))?;
        while let Some(batch) = open.transaction.pull(self.rng.usize(1..6))? {
            self.host.apply(batch, &mut self.rng)?;
        }
        open.changes.truncate(kept);
        self.open.push(open);
        Ok(())
    }

    fn commit(&mut self, at: usize) -> Step {
        let Open { transaction, handle, changes, .. } = self.open.swap_remove(at);
        self.host.sync();
        self.deciding.insert(self.model.clone()).committed.apply(&changes);
        Ok(if self.rng.u8(..4) == 0 {
            finish(&self.stores[handle], transaction.commit_async())
        } else {
            transaction.commit()
        }?)
    }

    fn prepare(&mut self, at: usize) -> Step {
        let gid = vec![self.rng.u8(b'a'..b'e')];
        let mut open = self.open.swap_remove(at);
        self.host.sync();
        if self.model.prepared.contains_key(&gid) {
            let refusal = open.transaction.prepare(&gid).err().ok_or("a GID was used twice")?;
            self.open.push(open);
            return allowing(ErrorKind::DuplicateGid, Err(refusal));
        }
        self.deciding.insert(self.model.clone()).prepared.insert(gid.clone(), open.changes);
        Ok(open.transaction.prepare(&gid)?)
    }

    fn decide(&mut self, handle: usize) -> Step {
        let Some(gid) = self.rng.choice(self.model.prepared.keys()).cloned() else { return Ok(()) };
        let after = self.deciding.insert(self.model.clone());
        let changes = after.prepared.remove(&gid).unwrap();
        if self.rng.bool() {
            after.committed.apply(&changes);
            return Ok(self.stores[handle].commit_prepared(&gid)?);
        }
        Ok(self.stores[handle].rollback_prepared(&gid, false)?)
    }

    fn drain_a_little(&mut self, handle: usize) -> Step {
        self.stores[handle].step(self.rng.usize(1..4))?;
        if let Some(batch) = self.stores[handle].pull(Scope::Any, self.rng.usize(1..4))? {
            self.host.apply(batch, &mut self.rng)?;
        }
        Ok(())
    }

    fn drain(&mut self, handle: usize) -> Step {
        self.host.settle(&self.stores[handle], Scope::Any, &mut self.rng)?;
        let failures = self.sim.state().failures;
        self.stores[handle].drain()?;
        let (unfinished, state) = (self.stores[handle].unfinished()?, self.sim.state());
        let is_needed = |xid: &u64| unfinished.iter().any(|found| found.xid == *xid);
        match state.holds().iter().find(|xid| !is_needed(xid) && state.failures == failures) {
            Some(xid) => Err(format!("a drain left the hold of {xid:#x}").into()),
            None => Ok(()),
        }
    }
}

//! Carrying out operations, in rounds.
//!
//! A round syncs the earlier work that it may depend on, logs its records, syncs the log, and only
//! then makes its changes.
//! 1. Within a round, a record that moves a name or changes a directory shares no key, and no
//!    ancestor, with another. Whichever of them a power cut keeps, each can be undone alone.
//! 2. An operation is planned and its keys are taken under one mutex, so what it saw of the files
//!    is still true when it owns them.

use std::boxed::Box;
use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;
use std::vec::Vec;
use std::{mem, vec};

use smallvec::smallvec;

use super::inverse::{Contents, Identity, Inverse, Place, Value};
use super::names::move_error;
use super::resolve::{Found, Stop};
use super::step::{Action, Kept, Planner, Step};
use super::values::stretch_bytes;
use super::{Operation, backward, keys, restore};
use crate::ErrorKind;
use crate::store::Result;
use crate::store::disk::{Change, File, Open};
use crate::store::engine::Engine;
use crate::store::shared::Family;
use crate::store::writer::Writer;
use crate::undo::NewRecord;
use crate::undo::record::FLAG_VALUE;

/// Bounds the memory that waiting steps take.
const ROUND_BYTES: usize = 8 << 20;
/// From this many changes, one sync of the file system beats a sync of each file.
pub(super) const BULK: usize = 32;

struct Batch<'b, 'a> {
    engine: &'b std::sync::Arc<Engine>,
    writer: &'b mut Writer,
    kept: &'b mut Kept,
    is_single: bool,
    round: Vec<Step<'a>>,
    waiting: HashMap<u64, bool>,
    round_bytes: usize,
    /// The log position that must be durable before the round's changes.
    logged: u64,
}

pub(super) fn apply(writer: &mut Writer, operations: &[Operation<'_>]) -> Result<()> {
    writer.check_usable()?;
    let (engine, start, savepoint) = (writer.engine.clone(), writer.engine.end(), writer.savepoint);
    let mut kept: Box<Kept> =
        writer.builtin.take().and_then(|kept| kept.downcast().ok()).unwrap_or_default();
    let is_single = operations.len() == 1;
    // A failure rolls back to `start`. One operation can instead undo a skipped record from memory.
    writer.savepoint = if is_single { savepoint } else { start };
    writer.unsynced.in_bulk = operations.len() >= BULK;
    let (round, waiting) = (Vec::new(), HashMap::new());
    let mut batch = Batch {
        engine: &engine,
        writer,
        kept: &mut kept,
        is_single,
        round,
        waiting,
        round_bytes: 0,
        logged: 0,
    };
    let result = batch.run(operations);
    drop(batch);
    (writer.savepoint, writer.builtin) = (savepoint, Some(kept as _));
    let result = result.map_err(|error| {
        let error = match error.operation().and_then(|index| operations.get(index)) {
            Some(operation) => error.in_file(operation.path().as_os_str().as_bytes()),
            None => error,
        };
        match writer.rollback_to(start) {
            Err(worse) if worse.kind() == ErrorKind::Unrestored => {
                worse.recast(ErrorKind::Unrestored, format_args!("after {error}"))
            }
            _ => error,
        }
    });
    writer.unsynced.in_bulk = false;
    result
}

impl<'a> Planner<'_, 'a> {
    fn plan(&mut self, operation: &Operation<'a>) -> Result<(), Stop> {
        (self.step, self.is_preliminary) = (None, false);
        self.touched.clear();
        match *operation {
            Operation::Create { path, mode, .. } => self.create(path, mode),
            Operation::Replace { path, .. } => self.replace(path),
            Operation::Write { path, offset, data } => self.change_contents(
                path,
                offset,
                offset.saturating_add(data.len() as u64),
                Action::Write(offset, data),
            ),
            Operation::Truncate { path, size_bytes } => {
                self.change_contents(path, size_bytes, u64::MAX, Action::Truncate(size_bytes))
            }
            Operation::Chmod { path, mode } => self.chmod(path, mode),
            Operation::Chown { path, uid, gid } => self.chown(path, uid, gid),
            Operation::Rename { old, new } => self.rename(old, new),
            Operation::Unlink { path } => self.unlink(path),
            Operation::Mkdir { path, mode } => self.mkdir(path, mode),
            Operation::Rmdir { path } => self.rmdir(path),
            Operation::Symlink { target, path } => self.symlink(target, path),
            Operation::Link { existing, path } => self.link(existing, path),
            Operation::Setxattr { path, name, value } => self.change_xattr(path, name, Some(value)),
            Operation::Removexattr { path, name } => self.change_xattr(path, name, None),
        }
    }

    /// An inode's key is known only from its stat, so its owner may have finished in between. No
    /// one can take a key meanwhile, so this ends.
    fn plan_steadily(&mut self, operation: &Operation<'a>) -> Result<(), Stop> {
        let releases = &self.engine.control().releases;
        loop {
            let seen = releases.load(SeqCst);
            match self.plan(operation) {
                Ok(()) | Err(Stop::Failed(_)) if releases.load(SeqCst) != seen => {}
                planned => return planned,
            }
        }
    }
}

impl<'a> Batch<'_, 'a> {
    fn run(&mut self, operations: &[Operation<'a>]) -> Result<()> {
        for (index, operation) in operations.iter().enumerate() {
            self.add(operation, index).map_err(|error| error.in_operation(index))?;
            if self.round_bytes >= ROUND_BYTES {
                self.finish_round()?;
            }
        }
        self.finish_round()
    }

    /// Plans an operation into the round.
    fn add(&mut self, operation: &Operation<'a>, index: usize) -> Result<()> {
        let (engine, mut staged) = (self.engine, None);
        loop {
            if self.round.is_empty() {
                self.sync_names()?;
            }
            let (writer, kept, waiting) = (&mut *self.writer, &mut *self.kept, &self.waiting);
            let mut planner = Planner {
                engine,
                writer,
                kept,
                waiting,
                staged,
                to_stage: None,
                touched: smallvec![],
                step: None,
                is_preliminary: false,
            };
            let held = engine.control().files.lock()?;
            let mut planned = planner.plan_steadily(operation);
            let held = planned.is_ok().then_some(held);
            if matches!(planned, Err(Stop::Stage)) {
                match planner.stage(operation) {
                    Err(error) if error.kind() == ErrorKind::Io => {
                        planned = Err(Stop::Failed(error))
                    }
                    built => built?,
                }
            }
            let Planner { step, touched, is_preliminary, .. } = planner;
            staged = planner.staged;
            match (planned, step) {
                (Ok(()), None) => return Ok(()),
                (Ok(()), Some(step)) if !self.must_wait(&step)? => {
                    touched.iter().try_for_each(|found| self.share(found))?;
                    self.log(Step { operation: index, ..step })?;
                    if !is_preliminary {
                        return Ok(());
                    }
                }
                (Err(Stop::Failed(error)), _) if self.round.is_empty() => return Err(error),
                (Err(Stop::Settle(key)), _) => {
                    backward::settle(engine, key)?;
                    continue;
                }
                (Err(Stop::Stage), _) => continue,
                // The failure may be one that the waiting changes cure, or that one of them precedes.
                (Ok(()) | Err(Stop::Round | Stop::Failed(_)), _) => {}
            }
            drop(held);
            self.finish_round()?;
        }
    }

    /// A record may reach the disk as soon as it is appended, so the names that it speaks of must
    /// be there first.
    fn sync_names(&mut self) -> Result<()> {
        if self.writer.unsynced.has_names { self.writer.unsynced.sync(self.engine) } else { Ok(()) }
    }

    /// Changes in place may share a round: each restores what was there when the round began.
    fn must_wait(&self, step: &Step<'_>) -> Result<bool> {
        let is_write = |step: &Step<'_>| matches!(step.action, Action::Write(..));
        Ok(step.keys.iter().any(|key| self.waiting.contains_key(key))
            && !(is_write(step)
                && self
                    .round
                    .iter()
                    .rev()
                    .find(|other| other.keys == step.keys)
                    .is_some_and(is_write)))
    }

    fn share(&mut self, found: &Found) -> Result<()> {
        for &(directory, length) in &found.ancestors {
            let key = keys::share(directory, self.writer.xid);
            if self.engine.owner(key, Family::Files)?.is_none() {
                let (kind, payload) = Inverse::Share(&found.path[..length]).encode();
                self.append(kind, &[key], &payload)?;
            }
            if !self.is_single {
                self.waiting.entry(directory).or_insert(false);
            }
        }
        Ok(())
    }

    fn append(&mut self, kind: u16, keys: &[u64], payload: &[u8]) -> Result<()> {
        self.logged = self
            .writer
            .append(NewRecord { kind, flags: 0, offset: 0, keys, payload }, |_| false)?
            .end;
        Ok(())
    }

    /// Takes the step's keys and logs its record, unless an older one makes that pointless.
    fn log(&mut self, mut step: Step<'a>) -> Result<()> {
        let inverse = step.inverse()?;
        // Undoing what lies beneath a directory may need the mode that it had just then.
        let only_after = inverse
            .is_about_directory()
            .then(|| self.engine.head(self.writer.xid, Family::Files))
            .transpose()?;
        let flags = if step.is_needed { 0 } else { FLAG_VALUE };
        let record = NewRecord {
            kind: step.kind,
            flags,
            offset: 0,
            keys: &step.keys,
            payload: &step.payload,
        };
        let appended =
            self.writer.append(record, |older| match (inverse, Inverse::decode(older)) {
                (Inverse::Value(value), Ok(covering)) => {
                    only_after.is_none_or(|head| head == older.position())
                        && value.is_covered_by(&covering)
                }
                _ => false,
            })?;
        if !self.is_single {
            self.waiting.extend(step.keys.iter().map(|&key| (key, inverse.needs_order())));
        }
        // Only one descriptor waits with a round, however long it is.
        step.file = step.file.filter(|_| self.round.is_empty());
        (step.is_needed, self.logged) = (!appended.skipped, self.logged.max(appended.end));
        self.round_bytes += size_of::<Step<'_>>() + step.payload.len();
        self.round.push(step);
        Ok(())
    }

    fn finish_round(&mut self) -> Result<()> {
        while !self.round.is_empty() {
            let (mut round, mut needs_order) =
                (mem::take(&mut self.round), self.writer.unsynced.has_names);
            for step in &mut round {
                needs_order |= step.stat.is_none() || step.inverse()?.needs_order();
                self.log_contents(step).map_err(|error| error.in_operation(step.operation))?;
            }
            if needs_order {
                self.writer.unsynced.sync(self.engine)?;
            }
            self.engine.flush(self.logged)?;
            for step in &mut round {
                self.act(step).map_err(|error| error.in_operation(step.operation))?;
            }
            if round.iter().any(|step| step.then.is_some()) {
                self.sync_names()?;
            }
            for step in round.iter().filter(|step| step.then.is_some()) {
                self.follow(step).map_err(|error| error.in_operation(step.operation))?;
            }
        }
        self.waiting.clear();
        self.round_bytes = 0;
        Ok(())
    }

    fn open(&mut self, step: &mut Step<'_>, how: Open) -> Result<File> {
        if let Some(file) = step.file.take() {
            return Ok(file);
        }
        let opened = self.kept.directories.reach(self.engine, &step.inverse()?.places()[0]);
        opened
            .and_then(|(parent, name)| File::open(&self.engine.disk, parent.fd, name, how))
            .map_err(move_error)
    }

    /// Logs a long before-image a stretch at a time, and its holes as holes.
    fn log_contents(&mut self, step: &mut Step<'_>) -> Result<()> {
        let Some((mut offset, end)) = step.unlogged else { return Ok(()) };
        let (file, disk) = (self.open(step, Open::Read)?, &self.engine.disk);
        let Inverse::Value(value @ Value { contents: Some(contents), .. }) = step.inverse()? else {
            return Ok(());
        };
        let mut buffer = vec![0; stretch_bytes(self.engine).min(end - offset) as usize];
        let mut data = (offset, offset);
        while offset < end {
            if offset >= data.1 {
                data = disk.next_data(file.fd, offset).map_err(move_error)?.unwrap_or((end, end));
            }
            let hole_bytes = data.0.min(end).saturating_sub(offset);
            let length = if hole_bytes > 0 {
                0
            } else {
                buffer.len().min((data.1.min(end) - offset) as usize)
            };
            let read = disk.read(file.fd, offset, &mut buffer[..length]).map_err(move_error)?;
            // A truncate's holes count too: a later write into one may have no record of its own.
            let contents =
                Some(Contents { offset, hole_bytes, bytes: &buffer[..read], ..contents });
            let (kind, payload) = Inverse::Value(Value { contents, ..value }).encode();
            self.append(kind, &step.keys, &payload)?;
            offset += hole_bytes + length as u64;
        }
        Ok(())
    }

    fn act(&mut self, step: &mut Step<'_>) -> Result<()> {
        let result = self.change(step);
        if let (Err(_), false, Ok(inverse)) = (&result, step.is_needed, step.inverse()) {
            // No record will undo a part that was done, short of a rollback past an older one.
            if let Err(error) = restore::restore(
                self.engine,
                &mut self.kept.directories,
                &mut self.writer.unsynced,
                &inverse,
            ) {
                self.writer.doom();
                return Err(error
                    .recast(ErrorKind::Unrestored, "a failed operation could not be taken back"));
            }
        }
        result
    }

    fn change(&mut self, step: &mut Step<'_>) -> Result<()> {
        let (engine, disk) = (&**self.engine, &self.engine.disk);
        match step.action {
            Action::Write(offset, data) => {
                disk.write(self.open(step, Open::Write)?.fd, offset, data).map_err(move_error)?
            }
            Action::Truncate(size_bytes) => {
                disk.set_size(self.open(step, Open::Write)?.fd, size_bytes).map_err(move_error)?
            }
            Action::Change(_) | Action::Move => {}
        }
        let (inverse, unsynced) = (step.inverse()?, &mut self.writer.unsynced);
        let (parent, name) =
            self.kept.directories.reach(engine, &inverse.places()[0]).map_err(move_error)?;
        match (step.action, inverse) {
            (Action::Change(change), _) => {
                disk.change(parent.fd, name, change).map_err(move_error)?
            }
            (Action::Move, Inverse::Move([_, to], _) | Inverse::Exchange([_, to], _)) => {
                let (to_parent, to_name) =
                    self.kept.directories.reach(engine, &to).map_err(move_error)?;
                let change = if matches!(inverse, Inverse::Move(..)) {
                    Change::MoveFrom
                } else {
                    Change::ExchangeWith
                };
                disk.change(to_parent.fd, to_name, change(parent.fd, name)).map_err(move_error)?;
                unsynced.add_directory(engine, to_parent.fd)?;
            }
            _ => {}
        }
        unsynced.has_names |= engine.is_power && inverse.needs_order();
        match &step.stat {
            Some(stat) => unsynced.add(engine, parent.fd, name, stat),
            None => unsynced.add_directory(engine, parent.fd),
        }
    }

    /// Logs the move of what a step has left at its first place. The step took that name's key.
    fn follow(&mut self, step: &Step<'_>) -> Result<()> {
        let (engine, inverse, Some(then)) = (&**self.engine, step.inverse()?, &step.then) else {
            return Ok(());
        };
        let from = inverse.places()[0];
        let (parent, name) = self.kept.directories.reach(engine, &from).map_err(move_error)?;
        let stat = engine.disk.stat(parent.fd, name).map_err(move_error)?;
        let mut identity = Identity::of(&*engine.disk, parent.fd, name, &stat);
        identity.is_new = matches!(inverse, Inverse::Scratch(_));
        let (to, key) =
            (Place { parent_inode: then.parent_inode, path: &then.to }, keys::inode(engine, &stat));
        // A new inode may have the number, and so the key, of one that a power cut took.
        backward::settle(self.engine, key)?;
        let next = Step::new(
            then.name_keys.iter().copied().chain([key]).collect(),
            Inverse::Move([from, to], identity),
            Action::Move,
        );
        self.log(Step { operation: step.operation, ..next })
    }
}

//! Gathering operations into rounds, and logging their records.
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

use smallvec::smallvec;

use super::inverse::Inverse;
use super::resolve::{Found, Stop};
use super::step::{Action, Kept, Planner, Step};
use super::{Operation, backward, keys, origin};
use crate::ErrorKind;
use crate::store::Result;
use crate::store::engine::Engine;
use crate::store::shared::Family;
use crate::store::writer::Writer;
use crate::undo::NewRecord;
use crate::undo::record::FLAG_VALUE;

/// Bounds the memory that waiting steps take.
const ROUND_BYTES: usize = 8 << 20;
/// From this many changes, one sync of the file system beats a sync of each file.
pub(super) const BULK: usize = 32;

pub(super) struct Batch<'b, 'a> {
    pub engine: &'b std::sync::Arc<Engine>,
    pub writer: &'b mut Writer,
    pub kept: &'b mut Kept,
    is_single: bool,
    pub round: Vec<Step<'a>>,
    pub waiting: HashMap<u64, bool>,
    pub round_bytes: usize,
    /// The log position that must be durable before the round's changes.
    pub logged: u64,
}

pub(super) fn apply(writer: &mut Writer, operations: &[Operation<'_>]) -> Result<()> {
    writer.check_usable()?;
    origin::load(&writer.engine)?;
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
        let (engine, mut staged, mut has_synced) = (self.engine, None, false);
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
                (Ok(()), Some(step)) if !has_synced && self.exchanges_own_work(&step)? => {
                    drop(held);
                    self.finish_round()?;
                    self.writer.unsynced.sync(engine)?;
                    has_synced = true;
                    continue;
                }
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
    pub fn sync_names(&mut self) -> Result<()> {
        if self.writer.unsynced.has_names { self.writer.unsynced.sync(self.engine) } else { Ok(()) }
    }

    /// An exchange's record describes its two files, so earlier changes to them must be on the disk.
    fn exchanges_own_work(&self, step: &Step<'_>) -> Result<bool> {
        let is_exchange = self.engine.is_power && matches!(step.inverse()?, Inverse::Exchange(..));
        for &key in step.keys.iter().filter(|_| is_exchange) {
            if self.engine.owner(key, Family::Files)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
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

    pub fn append(&mut self, kind: u16, keys: &[u64], payload: &[u8]) -> Result<()> {
        self.logged = self
            .writer
            .append(NewRecord { kind, flags: 0, offset: 0, keys, payload }, |_| false)?
            .end;
        Ok(())
    }

    /// Takes the step's keys and logs its record, unless an older one makes that pointless.
    pub fn log(&mut self, mut step: Step<'a>) -> Result<()> {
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
}

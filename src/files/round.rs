//! Carrying out a round: its last records, the syncs that must come first, and then its changes.

use std::{mem, vec};

use super::forward::Batch;
use super::inverse::{Contents, Identity, Inverse, Place, Value};
use super::names::move_error;
use super::step::{Action, Step};
use super::values::stretch_bytes;
use super::{backward, keys, restore};
use crate::ErrorKind;
use crate::store::Result;
use crate::store::disk::{Change, File, Open};

impl Batch<'_, '_> {
    pub fn finish_round(&mut self) -> Result<()> {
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
            (Action::Move, Inverse::Move([_, to], _) | Inverse::Exchange([_, to], ..)) => {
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

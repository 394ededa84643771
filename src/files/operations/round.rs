//! A round: steps that are logged together, and then carried out.
//!
//! A round syncs the earlier work that it may depend on, logs its records, syncs the log, and only
//! then makes its changes. Within it, a record that moves a name or changes a directory shares no
//! key, and no ancestor, with another. Whichever of them a power cut keeps, each can be undone alone.

use std::collections::HashMap;
use std::mem;
use std::vec::Vec;

use super::session::Session;
use super::step::{Action, Step, move_error, stretch_bytes};
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::evidence::{self, Stamp, rough_size};
use crate::files::hold;
use crate::files::paths::keys;
use crate::files::paths::resolve::Found;
use crate::files::records::inverse::{Contents, Identity, Inverse, Place, Value};
use crate::files::records::payload::{
    self, ANYONES, EVIDENCE, HAS_BALLAST, IN_STAGED_TREE, STAMPED,
};
use crate::files::undo::{restore, undoer};
use crate::os::disk::{Change, Open};
use crate::os::error::Result;
use crate::os::file::File;
use crate::os::{memory, patience};
use crate::store::face::{Appended, Family, Writer};
use crate::undo::record::FLAG_VALUE;
use crate::undo::{NewRecord, Record};

/// Bounds the memory that waiting steps take.
const ROUND_BYTES: usize = 8 << 20;

/// An open transaction, at work in a root.
pub(crate) struct Work<'w> {
    pub site: Site<'w>,
    pub writer: &'w mut Writer,
    pub session: &'w mut Session,
}

pub(super) struct Round<'a> {
    steps: Vec<Step<'a>>,
    /// The keys of the steps and of their ancestors, and whether later steps must wait for them.
    keys: HashMap<u64, bool>,
    size_bytes: usize,
    /// The size when memory was last asked for.
    asked_bytes: usize,
    /// The log position that must be durable before the changes.
    logged: u64,
    /// No other operation will join it.
    is_single: bool,
}

impl<'a> Round<'a> {
    pub fn new(is_single: bool) -> Self {
        Self {
            steps: Vec::new(),
            keys: HashMap::new(),
            size_bytes: 0,
            asked_bytes: 0,
            logged: 0,
            is_single,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn touches(&self, key: u64) -> bool {
        self.keys.contains_key(&key)
    }

    /// Whether what a key stands for is about to be moved, so that a look at it would mislead.
    pub fn must_finish_before(&self, key: u64) -> bool {
        self.keys.get(&key) == Some(&true)
    }

    /// Writes in place may share a round: each restores what was there when the round began.
    pub fn must_finish_for(&self, step: &Step<'_>) -> bool {
        let is_write = |step: &Step<'_>| matches!(step.action, Action::Write(..));
        let earlier = || self.steps.iter().rev().find(|other| other.keys == step.keys);
        step.keys.iter().any(|&key| self.touches(key))
            && !(is_write(step) && earlier().is_some_and(is_write))
    }

    /// Shares the directories above the entries, and logs the step. False if its plan is out of date.
    pub fn take(
        &mut self,
        work: &mut Work<'_>,
        entries: &[Found],
        mut step: Step<'a>,
    ) -> Result<bool> {
        work.writer.introduce(b"")?;
        let is_staged = |found: &Found| {
            let is_the_tree =
                |stat| work.session.published.keys.contains(&keys::inode(work.site.root, &stat));
            work.session.is_in_published_tree(found) || step.stat.is_some_and(is_the_tree)
        };
        if !work.session.published.keys.is_empty() && entries.iter().all(is_staged) {
            step.flags |= IN_STAGED_TREE;
        }
        let replaces_again = step.inverse()?.replaces_again();
        for found in entries {
            if !work.share_ancestors(found)? {
                return Ok(false);
            }
            if !self.is_single {
                memory::grow_map(&mut self.keys, found.ancestors.len() + 1)?;
                self.keys.extend(replaces_again.then(|| (found.name_key(), true)));
                for &(directory, _) in &found.ancestors {
                    self.keys.entry(directory).or_insert(false);
                }
            }
        }
        self.log(work, step, Some(&[]))
    }

    /// Takes the step's keys and logs its record, unless an older one makes that pointless.
    fn log(
        &mut self,
        work: &mut Work<'_>,
        mut step: Step<'a>,
        announced: Option<&[u64]>,
    ) -> Result<bool> {
        self.make_room_for(&step)?;
        let inverse = step.inverse()?;
        // Undoing what lies beneath a directory may need the mode that it had just then.
        let only_after =
            inverse.is_about_directory().then(|| work.writer.head(Family::Files)).transpose()?;
        let stamp = Stamp::of(work.site.root, work.writer.xid());
        let covers = |older: &Record<'_>| match (inverse, payload::decode(older)) {
            (Inverse::Value(value), Ok(covering)) => {
                let time_of = |inverse: Inverse<'_>| inverse.contents().map(|old| old.modified);
                // Undo must find the time that shows whether another program has written.
                let keeps_evidence = match older.offset() & EVIDENCE {
                    _ if value.contents.is_none() => true,
                    0 | ANYONES => true,
                    STAMPED => {
                        step.stat.is_some_and(|stat| stamp.is_on(&stat))
                            || time_of(covering) == time_of(inverse)
                    }
                    _ => false,
                };
                only_after.is_none_or(|head| head == older.position())
                    && keeps_evidence
                    && value.is_covered_by(&covering)
            }
            _ => false,
        };
        let (flags, (offset, freed_bytes)) =
            (if step.is_needed { 0 } else { FLAG_VALUE }, ballast(&step, &inverse));
        let record =
            NewRecord { kind: step.kind, flags, offset, keys: &step.keys, payload: &step.payload };
        let Some(Appended { end, skipped }) =
            work.writer.append_watched(record, announced, covers)?
        else {
            return Ok(false);
        };
        if matches!(step.action, Action::Nothing) {
            return Ok(true);
        }
        if !self.is_single {
            self.keys.extend(step.keys.iter().map(|&key| (key, inverse.needs_order())));
        }
        // Only one descriptor waits with a round, however long it is.
        step.file = step.file.filter(|_| self.is_empty());
        (step.is_needed, step.freed_bytes, self.logged) =
            (!skipped, freed_bytes, self.logged.max(end));
        self.steps.push(step);
        Ok(true)
    }

    fn make_room_for(&mut self, step: &Step<'_>) -> Result<()> {
        self.size_bytes += size_of::<Step<'_>>() + step.payload.len();
        if self.size_bytes > self.asked_bytes + memory::UNASKED_BYTES {
            self.asked_bytes = memory::ask(0).map(|()| self.size_bytes)?;
        }
        memory::grow_map(&mut self.keys, if self.is_single { 0 } else { step.keys.len() })?;
        memory::grow(&mut self.steps, 1)
    }

    pub fn finish_if_full(&mut self, work: &mut Work<'_>) -> Result<()> {
        if self.size_bytes >= ROUND_BYTES { self.finish(work) } else { Ok(()) }
    }

    pub fn finish(&mut self, work: &mut Work<'_>) -> Result<()> {
        while !self.is_empty() {
            let (mut steps, mut needs_order) =
                (mem::take(&mut self.steps), work.session.unsynced.has_names);
            for step in &mut steps {
                needs_order |= step.stat.is_none() || step.inverse()?.needs_order();
                let logged =
                    work.log_contents(step).map_err(|error| error.in_operation(step.operation))?;
                self.logged = self.logged.max(logged);
            }
            if needs_order {
                work.session.unsynced.sync(work.site.root)?;
            }
            work.site.root.store.flush(self.logged)?;
            for step in &mut steps {
                work.act(step).map_err(|error| error.in_operation(step.operation))?;
            }
            if steps.iter().any(|step| step.then.is_some()) {
                work.sync_names()?;
            }
            for step in &steps {
                let next = work.follow(step).transpose();
                let logged = next.map(|next| self.log(work, next?, None)).transpose();
                logged.map_err(|error| error.in_operation(step.operation))?;
            }
        }
        self.keys.clear();
        (self.size_bytes, self.asked_bytes) = (0, 0);
        Ok(())
    }
}

/// A record's `offset`, and the space that the step frees of the bytes in that record.
fn ballast(step: &Step<'_>, inverse: &Inverse<'_>) -> (u32, u64) {
    match (step.action, inverse.contents()) {
        (Action::Truncate(_), Some(cut)) if !cut.bytes.is_empty() => {
            (step.flags | HAS_BALLAST, hold::space_for(cut.bytes.len()))
        }
        _ => (step.flags, 0),
    }
}

impl Work<'_> {
    /// False if the plan is out of date.
    pub fn share_ancestors(&mut self, found: &Found) -> Result<bool> {
        let xid = self.writer.xid();
        for &(directory, length) in &found.ancestors {
            let (key, announced) = (keys::share(directory, xid), [keys::any_share(directory)]);
            if self.site.root.store.owner(key, Some(xid))?.is_none() {
                let (kind, payload) = Inverse::Share(&found.path[..length]).encode();
                let share =
                    NewRecord { kind, flags: 0, offset: 0, keys: &[key], payload: &payload };
                if self.writer.append_watched(share, Some(&announced), |_| false)?.is_none() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// A record may reach the disk as soon as it is appended, so the names that it speaks of must
    /// be there first.
    pub fn sync_names(&mut self) -> Result<()> {
        let unsynced = &mut self.session.unsynced;
        if unsynced.has_names { unsynced.sync(self.site.root) } else { Ok(()) }
    }

    fn open(&mut self, step: &mut Step<'_>, how: Open) -> Result<File> {
        if let Some(file) = step.file.take() {
            return Ok(file);
        }
        let opened = self.session.directories.reach(self.site.root, &step.inverse()?.places()[0]);
        opened
            .and_then(|(parent, name)| File::open(&self.site.root.disk, parent.fd, name, how))
            .map_err(move_error)
    }

    /// Logs a long before-image a stretch at a time, and its holes as holes. Returns the
    /// position that must be durable.
    fn log_contents(&mut self, step: &mut Step<'_>) -> Result<u64> {
        let Some((mut offset, end)) = step.unlogged else { return Ok(0) };
        let (file, disk) = (self.open(step, Open::Read)?, &self.site.root.disk);
        let Inverse::Value(value @ Value { contents: Some(contents), .. }) = step.inverse()? else {
            return Ok(0);
        };
        let mut buffer =
            memory::filled(0, stretch_bytes(self.site.root).min(end - offset) as usize)?;
        let (mut data, mut logged, mut freed_bytes) = ((offset, offset), 0, 0);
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
            let inverse = Inverse::Value(Value { contents, ..value });
            let ((kind, payload), (flag, freed)) = (inverse.encode(), ballast(step, &inverse));
            let record =
                NewRecord { kind, flags: 0, offset: flag, keys: &step.keys, payload: &payload };
            logged = self.writer.append(record, |_| false)?.end;
            patience::working(1 + (read >> 16));
            (offset, freed_bytes) = (offset + hole_bytes + length as u64, freed_bytes + freed);
        }
        step.freed_bytes += freed_bytes;
        Ok(logged)
    }

    fn act(&mut self, step: &mut Step<'_>) -> Result<()> {
        let result = self.change(step);
        if let (Err(_), false, Ok(inverse)) = (&result, step.is_needed, step.inverse()) {
            // No record will undo a part that was done, short of a rollback past an older one.
            if let Err(error) = restore::restore(
                self.site.root,
                &mut self.session.directories,
                &mut self.session.unsynced,
                &inverse,
                self.writer.xid(),
            ) {
                self.writer.doom();
                return Err(error
                    .recast(ErrorKind::Unrestored, "a failed operation could not be taken back"));
            }
        }
        result
    }

    fn change(&mut self, step: &mut Step<'_>) -> Result<()> {
        let (root, disk) = (self.site.root, &self.site.root.disk);
        if let (Action::Write(..) | Action::Truncate(_), Some(stat)) = (step.action, step.stat) {
            let (file, xid) = (self.open(step, Open::Write)?, self.writer.xid());
            let write = || match step.action {
                Action::Write(offset, data) => file.write(offset, data),
                Action::Truncate(size_bytes) => file.set_size(size_bytes).inspect(|()| {
                    if step.freed_bytes != 0 {
                        self.session.hold.add_ballast(root, xid, step.freed_bytes);
                    }
                }),
                _ => Ok(()),
            };
            let stamp = |_| Stamp::of(root, xid).put((file.fd, b""), &stat).map(drop);
            evidence::writing(root, &stat, write, stamp).map_err(move_error)?;
        }
        let (inverse, unsynced) = (step.inverse()?, &mut self.session.unsynced);
        let (parent, name) =
            self.session.directories.reach(root, &inverse.places()[0]).map_err(move_error)?;
        match (step.action, inverse) {
            (Action::Change(change), _) => {
                disk.change(parent.fd, name, change).map_err(move_error)?
            }
            (Action::Move, Inverse::Move([_, to], _) | Inverse::Exchange([_, to], ..)) => {
                let (to_parent, to_name) =
                    self.session.directories.reach(root, &to).map_err(move_error)?;
                let change = if matches!(inverse, Inverse::Move(..)) {
                    Change::MoveFrom
                } else {
                    Change::ExchangeWith
                };
                disk.change(to_parent.fd, to_name, change(parent.fd, name)).map_err(move_error)?;
                unsynced.add_directory(root, &to_parent)?;
            }
            _ => {}
        }
        unsynced.has_names |= root.is_power && inverse.needs_order();
        match &step.stat {
            Some(stat) => unsynced.add(root, &parent, name, stat),
            // A new file's move is durable with the directory that it went to, and leaves nothing.
            None if matches!(inverse, Inverse::Move(..)) && parent.is_own() => Ok(()),
            None => unsynced.add_directory(root, &parent),
        }
    }

    /// The move of what a step has left at its first place. The step took that name's key.
    fn follow<'a>(&mut self, step: &Step<'_>) -> Result<Option<Step<'a>>> {
        let Some(then) = &step.then else { return Ok(None) };
        let (root, inverse) = (self.site.root, step.inverse()?);
        let from = inverse.places()[0];
        let (parent, name) = self.session.directories.reach(root, &from).map_err(move_error)?;
        let stat = root.disk.stat(parent.fd, name).map_err(move_error)?;
        let mut identity = Identity::of(&*root.disk, parent.fd, name, &stat);
        identity.is_new = matches!(inverse, Inverse::Scratch(_));
        let (to, key) =
            (Place { parent_inode: then.parent_inode, path: &then.to }, keys::inode(root, &stat));
        // A new inode may have the number, and so the key, of one that a power cut took.
        undoer::settle(self.site, key)?;
        let next = Step::new(
            then.name_keys.iter().copied().chain([key]).collect(),
            Inverse::Move([from, to], identity),
            Action::Move,
        );
        let size = if identity.is_new { 0 } else { rough_size(stat.size_bytes) };
        Ok(Some(Step { operation: step.operation, flags: step.flags | size, ..next }))
    }
}

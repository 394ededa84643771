//! Staging and publishing, and looking after what undo has kept, as methods of the store's public types.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::vec::Vec;

use super::kept::{self, Kept, to_path};
use super::operations::batch;
use super::operations::operation::Operation;
use super::operations::round::Work;
use super::paths::directories::Directories;
use super::paths::resolve::plain;
use super::stuck::{self, Stuck};
use super::undo::undoer::{self, Policy};
use crate::ErrorKind;
use crate::os::disk::{Change, Errno};
use crate::os::error::{Error, Result};
use crate::store::face::Drain;
use crate::store::{Phase, Store, Transaction};

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// Whole trees and streamed files.
impl Transaction {
    /// Makes an empty directory for any program of this user to fill, and gives its absolute path.
    /// [`publish`](Self::publish) then makes it `path`. No other transaction can use `path` meanwhile.
    ///
    /// It inherits a group and a default ACL as it would at `path`, and takes the mode, owner and
    /// attributes of a directory that is there. If it is never published, it goes when the
    /// transaction ends. A tree that holds a mount gives `EBUSY`.
    pub fn stage(&mut self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let staged = self.work_on_files(false, |work| {
            let scratch = batch::run_one(work, |planner| planner.stage_directory(path))?;
            let found = batch::run_one(work, |planner| planner.for_directory(path))?;
            work.hold_directory(found, scratch.as_bytes()).map(|staging| work.hand_out(staging))
        });
        staged.map_err(|error| error.in_file(bytes(path)))
    }

    /// [`stage`](Self::stage) for one file: a [`replace`](Self::replace) whose contents are written
    /// by any means, and never pass through the log.
    pub fn stage_file(&mut self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let staged = self.work_on_files(false, |work| {
            batch::run_one(work, |planner| planner.lock_to_replace(path))?;
            let found = batch::run_one(work, |planner| planner.for_new_contents(path))?;
            work.hold_file(found).map(|staging| work.hand_out(staging))
        });
        staged.map_err(|error| error.in_file(bytes(path)))
    }

    /// Makes what was staged durable, and gives it its path in one step, in the place of whatever is
    /// there. A rollback always swaps a tree back, and [keeps](Store::kept) what other programs have
    /// made or changed in it since. After a failure, stage again.
    pub fn publish(&mut self, staged: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Publish { staged: staged.as_ref() }])
    }
}

/// Undo that other programs have got in the way of.
impl Store {
    /// [`drain`](Self::drain), but moves other programs' files out of undo's way, and
    /// [keeps](Self::kept) them.
    ///
    /// # Errors
    /// `Unrestored` if an inverse still fails, as when the file to restore is gone.
    pub fn set_aside(&self) -> Result<()> {
        let site = self.pieces().site()?;
        for xid in site.root.store.aborted()? {
            undoer::try_pass(site, xid, &mut Policy::SetAside)?;
        }
        self.drain()
    }

    /// The paths whose undo failed when it was last tried, in any process.
    pub fn stuck(&self) -> Result<Vec<Stuck>> {
        let mut found = Vec::new();
        for transaction in self.unfinished()?.iter().filter(|each| each.phase == Phase::Aborted) {
            found.extend(stuck::read(&self.pieces().root, transaction.xid)?);
        }
        Ok(found)
    }

    /// What undo has set aside or abandoned. It stays until it is [put back](Self::put_back), or
    /// deleted by any means.
    pub fn kept(&self) -> Result<Vec<Kept>> {
        let spell_out = |kept: Kept| Kept { location: self.location_of(&kept), ..kept };
        Ok(self.kept_as_noted()?.into_iter().map(spell_out).collect())
    }

    fn location_of(&self, kept: &Kept) -> PathBuf {
        to_path(&self.pieces().root.store.home().spelled_out(bytes(&kept.location)))
    }

    fn kept_as_noted(&self) -> Result<Vec<Kept>> {
        let files = self.pieces();
        // A tree that has been taken back may not have been sifted yet.
        if files.root.store.check_writable().is_ok() {
            files.sweep()?;
        }
        kept::list(&files.root)
    }

    /// Moves what is kept back to where it was, durably, and gives those paths. `which` is the
    /// location of one, or else a path: all that was at or beneath it. Missing directories are made.
    /// Whatever has the path now changes places with it, and so is kept in turn.
    ///
    /// # Errors
    /// `NotFound`; `Argument` if only part of a file is kept, its path is unknown, or two had one path;
    /// `Conflict`.
    pub fn put_back(&self, which: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let (root, given) = (&self.pieces().root, bytes(which.as_ref()));
        let (which, mut found) = (to_path(&plain(root, given)?), self.kept_as_noted()?);
        let refusal = |kind, cause| Err(Error::new(kind, cause).in_file(given));
        found.retain(|kept| {
            self.location_of(kept) == which
                || kept.path.as_ref().is_some_and(|path| path.starts_with(&which))
        });
        let is_whole = |kept: &&Kept| !kept.is_partial;
        let mut moves: Vec<(&Path, &Path)> = (found.iter().filter(is_whole))
            .filter_map(|kept| Some((kept.path.as_deref()?, &*kept.location)))
            .collect();
        moves.sort_unstable();
        if found.is_empty() {
            return refusal(ErrorKind::NotFound, "nothing is kept of it");
        } else if moves.is_empty() {
            let cause = "only part of a file is kept, or its path is unknown: copy what you need";
            return refusal(ErrorKind::Argument, cause);
        } else if moves.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return refusal(ErrorKind::Argument, "two that are kept had one path: name a location");
        }
        let mut gone = BTreeSet::new();
        let moved = moves.iter().try_for_each(|&(path, location)| {
            self.make_parents(path)?;
            let mut transaction = self.begin()?;
            transaction.work_on_files(false, |work| move_back(work, location, path))?;
            gone.insert(location.to_path_buf());
            transaction.commit()
        });
        moved.and(kept::tidy(root, &gone))?;
        Ok(moves.into_iter().map(|(path, _)| path.to_path_buf()).collect())
    }

    /// They are committed first, since their undo would find the file in its way.
    fn make_parents(&self, path: &Path) -> Result<()> {
        let (mut transaction, mut parent) = (self.begin()?, PathBuf::new());
        for name in path.parent().into_iter().flatten() {
            parent.push(name);
            match transaction.mkdir(&parent, 0o777) {
                Err(error) if !error.is(Errno::EXIST) => return Err(error),
                _ => {}
            }
        }
        transaction.commit()
    }
}

/// One rename that destroys nothing, and so needs no record but a lock.
fn move_back(work: &mut Work<'_>, location: &Path, path: &Path) -> Result<()> {
    let (root, failed) =
        (work.site.root, |errno| Error::io(errno, "putting it back").in_file(bytes(path)));
    batch::run_one(work, |planner| planner.take_whole(path))?;
    let found = batch::run_one(work, |planner| planner.resolve(path, false))?;
    let (above, name) = kept::split(bytes(location));
    let keeping = Directories::default().walk(root, above).map_err(failed)?;
    let change = if found.stat.is_some() { Change::ExchangeWith } else { Change::MoveFrom };
    root.disk.change(found.parent.fd, found.name(), change(keeping.fd, name)).map_err(failed)?;
    root.sync_directory(found.parent.fd)
}

//! File operations, as methods of the store's public types.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::vec::Vec;

use super::operations::batch;
use super::operations::operation::Operation;
use super::operations::round::Work;
use super::piece::{Files, Sessions};
use super::undo::settle;
use crate::ErrorKind;
use crate::os::disk::{Errno, FileType, Open};
use crate::os::error::{Error, Result};
use crate::os::file::File;
use crate::store::face::Writer;
use crate::store::{Store, Task, Transaction};

/// Takes back all of the work if it fails.
fn atomically<T>(
    files: &Files,
    (writer, session): (&mut Writer, &mut Sessions),
    is_one_operation: bool,
    work: impl FnOnce(&mut Work<'_>) -> Result<T>,
) -> Result<T> {
    let (store, site) = (&files.root.store, files.site()?);
    // A failure rolls back to `start`. One operation can instead undo a skipped record from memory.
    let start = store.end();
    let savepoint = (!is_one_operation).then(|| writer.set_savepoint(start));
    let done = work(&mut Work { site, writer, session: session.files.get_or_insert_default() });
    savepoint.map(|savepoint| writer.set_savepoint(savepoint));
    let done = done.map_err(|error| match store.roll_back_to(files, writer, session, start) {
        Err(worse) if worse.kind() == ErrorKind::Unrestored => {
            worse.recast(ErrorKind::Unrestored, format_args!("after {error}"))
        }
        _ => error,
    });
    session.files.iter_mut().for_each(|session| session.unsynced.in_bulk = false);
    done
}

fn read(files: &Files, path: &[u8]) -> Result<Vec<u8>> {
    let (root, failed) = (&files.root, |errno| Error::io(errno, ""));
    let found = settle::settle_entry(files.site()?, path)?.ok_or_else(|| failed(Errno::NOENT))?;
    if found.existing().map_err(failed)?.file_type != FileType::Regular {
        return Err(Error::io(Errno::INVAL, "only a regular file can be read"));
    }
    let file = File::open(&root.disk, found.parent.fd, found.name(), Open::Read).map_err(failed)?;
    file.read_all().map_err(failed)
}

/// File operations. The [module](crate::files) describes their paths and errors.
impl Transaction {
    /// Does the operations in order, sharing their syncs. If one fails, none has happened, and
    /// [`Error::operation`](crate::store::Error::operation) says which it was.
    pub fn apply(&mut self, operations: &[Operation<'_>]) -> Result<()> {
        self.work_on_files(operations.len() == 1, |work| batch::run(work, operations))
    }

    pub(super) fn work_on_files<T>(
        &mut self,
        is_one_operation: bool,
        work: impl FnOnce(&mut Work<'_>) -> Result<T>,
    ) -> Result<T> {
        self.with_pieces(|pieces, writer, session| {
            writer.check_usable()?;
            session.pages.as_mut().map_or(Ok(()), |pages| pages.forget_shares(&pieces.root))?;
            atomically(pieces, (writer, session), is_one_operation, work)
        })
    }

    /// Declares the files that it creates or replaces from now on wholly its own: a rollback deletes
    /// them whoever has written to them, where it would otherwise [keep](Store::kept) them.
    pub fn own_new_files(&mut self) -> Result<()> {
        self.work_on_files(true, |work| Ok(_ = work.session.own_files.get_or_insert_default()))
    }

    /// Makes a file that must not exist, with exactly this mode, or [`DEFAULT_MODE`](super::DEFAULT_MODE).
    pub fn create(&mut self, path: impl AsRef<Path>, data: &[u8], mode: u32) -> Result<()> {
        self.apply(&[Operation::Create { path: path.as_ref(), data, mode }])
    }

    /// Gives a file new contents in one step, as a new inode with the old one's mode, owner and
    /// extended attributes. A missing file is made, with mode 0666 less the umask.
    pub fn replace(&mut self, path: impl AsRef<Path>, data: &[u8]) -> Result<()> {
        self.apply(&[Operation::Replace { path: path.as_ref(), data }])
    }

    /// Writes all of `data` into an existing file.
    pub fn write(&mut self, path: impl AsRef<Path>, offset: u64, data: &[u8]) -> Result<()> {
        self.apply(&[Operation::Write { path: path.as_ref(), offset, data }])
    }

    /// Cuts a file short, or extends it with a hole.
    pub fn truncate(&mut self, path: impl AsRef<Path>, size_bytes: u64) -> Result<()> {
        self.apply(&[Operation::Truncate { path: path.as_ref(), size_bytes }])
    }

    /// Sets the permission bits.
    pub fn chmod(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.apply(&[Operation::Chmod { path: path.as_ref(), mode }])
    }

    /// Sets the user, the group, or both.
    pub fn chown(
        &mut self,
        path: impl AsRef<Path>,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Result<()> {
        self.apply(&[Operation::Chown { path: path.as_ref(), uid, gid }])
    }

    /// Moves a name, and replaces what was at the new one.
    pub fn rename(&mut self, old: impl AsRef<Path>, new: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Rename { old: old.as_ref(), new: new.as_ref() }])
    }

    /// Removes a name that is not a directory's.
    pub fn unlink(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Unlink { path: path.as_ref() }])
    }

    /// Makes a directory, with this mode less the umask.
    pub fn mkdir(&mut self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.apply(&[Operation::Mkdir { path: path.as_ref(), mode }])
    }

    /// Removes an empty directory.
    pub fn rmdir(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Rmdir { path: path.as_ref() }])
    }

    /// Removes a directory and all beneath it, in one move. The commit frees its space. A tree that
    /// holds a mount gives `EBUSY`, and a symbolic link `ENOTDIR`.
    pub fn rmtree(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Rmtree { path: path.as_ref() }])
    }

    /// Makes a symbolic link. It may point anywhere, but is followed only within the root.
    pub fn symlink(&mut self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Symlink { target: target.as_ref(), path: path.as_ref() }])
    }

    /// Gives a file another name. A symbolic link at `existing` is not followed.
    pub fn link(&mut self, existing: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Link { existing: existing.as_ref(), path: path.as_ref() }])
    }

    /// Sets an extended attribute.
    pub fn setxattr(&mut self, path: impl AsRef<Path>, name: &[u8], value: &[u8]) -> Result<()> {
        self.apply(&[Operation::Setxattr { path: path.as_ref(), name, value }])
    }

    /// Removes an extended attribute.
    pub fn removexattr(&mut self, path: impl AsRef<Path>, name: &[u8]) -> Result<()> {
        self.apply(&[Operation::Removexattr { path: path.as_ref(), name }])
    }

    /// Keeps every other transaction from changing a file, or from making it if it is missing, until
    /// this one ends. Any program may then read it.
    pub fn lock(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(&[Operation::Lock { path: path.as_ref() }])
    }

    /// [Locks](Self::lock) a file and reads it, so that it is safe to change it by what was read.
    pub fn read(&mut self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = self.lock(&path).map(|()| path.as_ref().as_os_str().as_bytes())?;
        self.with_pieces(|pieces, _, _| read(pieces, path)).map_err(|error| error.in_file(path))
    }
}

/// File operations: see the [module](crate::files).
impl Store {
    /// Undoes whatever aborted transactions did to a path, so that any program may now read it. For a
    /// directory that includes all beneath it. The path need not exist.
    ///
    /// # Errors
    /// `Unrestored` if an inverse failed; `OutsideRoot`; `Io` if the path cannot be followed.
    pub fn settle(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref().as_os_str().as_bytes();
        let (files, store) = (self.pieces(), &self.pieces().root.store);
        let settled = files.site().and_then(|site| match settle::settle_entry(site, path)? {
            Some(found) if found.path.is_empty() => store.drain(files),
            found => found.map_or(Ok(()), |found| settle::settle_beneath(site, &found)),
        });
        settled.map_err(|error| error.in_file(path))
    }

    /// [`settle`](Self::settle), on the store's worker.
    pub fn settle_async(&self, path: impl AsRef<Path>) -> Task<()> {
        let path = path.as_ref().to_path_buf();
        self.run_async(move |store| store.settle(path))
    }

    /// Gives up on the undo that keeps failing at or beneath a path, as an `Unrestored` error named
    /// it, and leaves what is there now. The files, bytes and attributes that the undo would have
    /// put back are [kept](Self::kept): this returns their locations.
    ///
    /// # Errors
    /// `NotFound` if no inverse fails there; `Io` if there is no room to keep something.
    pub fn abandon(&self, path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let files = self.pieces();
        settle::abandon(files.site()?, path.as_ref().as_os_str().as_bytes())
    }
}

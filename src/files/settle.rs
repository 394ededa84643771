//! Making a path right without changing it, and giving up on undo that cannot succeed.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::vec::Vec;

use super::directories::Directories;
use super::resolve::{Stop, beneath_root, outside, resolve};
use super::{backward, keys, origin};
use crate::ErrorKind;
use crate::store::disk::{Errno, FileType};
use crate::store::shared::Family;
use crate::store::{Error, Result, Store, Task};

/// File operations: see the [module](crate::files).
impl Store {
    /// Undoes whatever aborted transactions did to a path, so that any program may now read it. For a
    /// directory that includes all beneath it. The path need not exist.
    ///
    /// # Errors
    /// `Unrestored` if an inverse failed; `OutsideRoot`; `Io` if the path cannot be followed.
    pub fn settle(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref().as_os_str().as_bytes();
        self.settle_path(path).map_err(|error| error.in_file(path))
    }

    /// [`settle`](Self::settle), on the store's worker.
    pub fn settle_async(&self, path: impl AsRef<Path>) -> Task<()> {
        let path = path.as_ref().to_path_buf();
        self.run_async(move |store| store.settle(path))
    }

    fn settle_path(&self, path: &[u8]) -> Result<()> {
        let (engine, mut directories, mut follow) = (&self.engine, Directories::default(), false);
        origin::load(engine)?;
        let releases = || engine.control().releases.load(std::sync::atomic::Ordering::SeqCst);
        let mut guard = |key| match origin::owner(engine, key)? {
            Some((owner, _)) if owner.is_aborted => Err(Stop::Settle(key)),
            _ => Ok(()),
        };
        let is_missing = |error: &Error| {
            [Errno::NOENT, Errno::NOTDIR]
                .map(|errno| Some(errno.raw_os_error()))
                .contains(&error.errno())
        };
        let mut retries = 0..4;
        let found = loop {
            let seen = releases();
            match resolve(engine, &mut directories, path, follow, &mut guard) {
                Err(Stop::Settle(key)) => backward::settle(engine, key)?,
                Ok(found) if found.stat.is_some_and(|stat| stat.file_type == FileType::Symlink) => {
                    follow = true
                }
                Ok(found) => break found,
                // A drain may have been restoring a directory's mode as the path went through it.
                Err(_) if releases() != seen && retries.next().is_some() => {}
                // Where a link leads beyond the root, there is nothing more to settle.
                Err(Stop::Failed(error))
                    if !is_missing(&error)
                        && (!follow || error.kind() != ErrorKind::OutsideRoot) =>
                {
                    return Err(error);
                }
                Err(_) => return Ok(()),
            }
        };
        match found.stat.filter(|_| found.is_directory()) {
            Some(_) if found.path.is_empty() => engine.drain(),
            Some(stat) => (engine.unfinished()?.into_iter()).try_for_each(|xid| {
                backward::settle(engine, keys::share(keys::inode(engine, &stat), xid))
            }),
            None => Ok(()),
        }
    }

    /// Gives up on the undo that keeps failing at or beneath a path, as an `Unrestored` error named
    /// it, and leaves what is there now. The files that the undo would have put back are kept in
    /// `.rescind`: this returns their paths from the root.
    ///
    /// # Errors
    /// `NotFound` if no inverse fails there.
    pub fn abandon(&self, path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let (engine, given) = (&self.engine, path.as_ref().as_os_str().as_bytes());
        super::resolve::check_text(given)?;
        let names = beneath_root(engine, given)?.split(|&byte| byte == b'/');
        let names: Vec<&[u8]> = names.filter(|name| !matches!(*name, b"" | b".")).collect();
        if names.contains(&&b".."[..]) {
            return Err(outside("name the path as the error did, with no \"..\"").in_file(given));
        }
        let (mut count, mut kept) = (0, Vec::new());
        for xid in engine.aborted(Family::Files, true)? {
            let (records, files) = backward::abandon(engine, xid, &names.join(&b'/'))?;
            count += records;
            kept.extend(files.into_iter().map(|file| PathBuf::from(OsString::from_vec(file))));
        }
        if count == 0 {
            Err(Error::new(ErrorKind::NotFound, "no undo is failing there").in_file(given))
        } else {
            Ok(kept)
        }
    }
}

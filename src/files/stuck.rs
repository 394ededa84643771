//! The paths whose undo has failed, as the last pass found them. They are written down in the hold,
//! so that any process can say what is wrong, even one that only inspects.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::string::String;
use std::vec::Vec;

use super::hold;
use super::kept::to_path;
use super::root::Root;
use super::side_file::SideFile;
use crate::ErrorKind;
use crate::os::disk::{Change, Errno, Io, if_there};
use crate::os::error::{Doing, Error, Result};
use crate::os::file::File;
use crate::os::memory;

const NAME: &[u8] = b"stuck";
/// An error names this many stuck paths beside its own.
const MOST_NAMED: usize = 8;

/// What will let a stuck undo finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// Another program's files are in the way: [`set_aside`](crate::store::Store::set_aside).
    SetAside = 1,
    /// The file to restore is gone: bring it back, or [`abandon`](crate::store::Store::abandon).
    Abandon = 2,
    /// A system call failed: remove the cause, and [`drain`](crate::store::Store::drain).
    Retry = 3,
}

/// A path whose undo has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stuck {
    /// The aborted transaction.
    pub xid: u64,
    /// From the root.
    pub path: PathBuf,
    /// What went wrong, in words.
    pub cause: String,
    /// What to do.
    pub remedy: Remedy,
}

/// The inverses that have failed in one pass.
#[derive(Default)]
pub(crate) struct Failures {
    first: Option<Error>,
    stuck: Vec<Stuck>,
    lacks_space: bool,
}

impl Failures {
    pub fn any(&self) -> bool {
        self.first.is_some()
    }

    pub fn lack_space(&self) -> bool {
        self.lacks_space
    }

    /// The path counts if the error names none.
    pub fn add(&mut self, xid: u64, path: &[u8], error: Error, remedy: Remedy) -> Result<()> {
        let error = error.in_file(path);
        let path = error.path().map_or_else(|| to_path(path), Into::into);
        memory::grow(&mut self.stuck, 1)?;
        self.stuck.push(Stuck { xid, path, cause: error.cause(), remedy });
        self.lacks_space |= error.is_lack_of_space();
        self.first.get_or_insert(error);
        Ok(())
    }

    pub fn outcome(&self) -> Result<()> {
        let Some(first) = self.first.clone() else { return Ok(()) };
        let mut error = match self.stuck.len() - 1 {
            0 => first
                .recast(ErrorKind::Unrestored, "a change could not be undone, and stays pending"),
            more => first.recast(
                ErrorKind::Unrestored,
                format_args!("this change and {more} more could not be undone, and stay pending"),
            ),
        };
        for Stuck { path, cause, .. } in self.stuck.iter().skip(1).take(MOST_NAMED) {
            error = error.followed_by(format_args!("{path:?}: {cause}"));
        }
        if self.stuck.iter().any(|stuck| stuck.remedy == Remedy::SetAside) {
            error = error.followed_by(
                "set_aside, or `rescind recover --set-aside`, keeps what is in the way and finishes the undo",
            );
        }
        Err(error)
    }

    /// Replaces the list in the hold, or adds to it. The caller has the chain's lease.
    pub fn write(&self, root: &Root, xid: u64, adds: bool) -> Io<()> {
        if !self.any() {
            let forget = |hold: File| root.disk.change(hold.fd, NAME, Change::Unlink);
            return if adds { Ok(()) } else { hold::directory(root, xid).and_then(forget) };
        }
        let (hold, mut list) = (hold::make_directory(root, xid)?, Vec::new());
        for Stuck { path, cause, remedy, .. } in &self.stuck {
            let path = path.as_os_str().as_bytes();
            memory::grow(&mut list, path.len() + cause.len() + 3).map_err(|_| Errno::NOMEM)?;
            list.extend([&[*remedy as u8][..], path, b"\0", cause.as_bytes(), b"\0"].concat());
        }
        let file = SideFile::at(root, hold.fd, NAME);
        // With no room for a new list, even an empty file says that the transaction is stuck.
        if adds || file.write(&[&list]).is_err() { file.append(&list) } else { Ok(()) }
    }
}

pub(crate) fn exists(root: &Root, xid: u64) -> bool {
    hold::directory(root, xid).and_then(|hold| root.disk.stat(hold.fd, NAME)).is_ok()
}

/// By path, with the first cause that each met.
pub(crate) fn read(root: &Root, xid: u64) -> Result<Vec<Stuck>> {
    let hold = if_there(hold::directory(root, xid)).doing("opening a hold in", "")?;
    let bytes = hold.map_or(Ok(Vec::new()), |hold| SideFile::at(root, hold.fd, NAME).read())?;
    let mut fields = bytes.split(|&byte| byte == 0);
    let entries = std::iter::from_fn(|| {
        let ((&number, path), cause) = (fields.next()?.split_first()?, fields.next()?);
        let remedies = [Remedy::SetAside, Remedy::Abandon, Remedy::Retry];
        let remedy = remedies.into_iter().find(|&remedy| remedy as u8 == number)?;
        Some(Stuck {
            xid,
            path: to_path(path),
            cause: String::from_utf8_lossy(cause).into(),
            remedy,
        })
    });
    let mut found: Vec<Stuck> = entries.collect();
    found.sort_by(|one, other| one.path.cmp(&other.path));
    found.dedup_by(|later, first| later.path == first.path);
    Ok(found)
}

//! The paths whose undo has failed, as the last pass found them. They are written down in the hold,
//! so that any process can say what is wrong, even one that only inspects.

use std::path::PathBuf;
use std::string::String;
use std::vec::Vec;

use std::os::unix::ffi::OsStrExt;

use super::hold;
use super::kept::to_path;
use super::root::Root;
use crate::os::disk::{Change, Errno, Io, Open};
use crate::os::error::{Error, Result};
use crate::os::file::File;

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

/// Replaces the list, or adds to it. The caller has the chain's lease.
pub(crate) fn write(root: &Root, xid: u64, found: &[Stuck], adds: bool) -> Io<()> {
    if found.is_empty() {
        let forget = |hold: File| root.disk.change(hold.fd, hold::STUCK, Change::Unlink);
        return if adds { Ok(()) } else { hold::directory(root, xid).and_then(forget) };
    }
    let hold = hold::make_directory(root, xid)?;
    let file = File::open(&root.disk, hold.fd, hold::STUCK, Open::Create)?;
    let mut offset = if adds { file.size_bytes()? } else { file.set_size(0).map(|()| 0)? };
    for Stuck { path, cause, remedy, .. } in found {
        let path = path.as_os_str().as_bytes();
        let entry = [&[*remedy as u8][..], path, b"\0", cause.as_bytes(), b"\0"].concat();
        file.write(offset, &entry)?;
        offset += entry.len() as u64;
    }
    Ok(())
}

pub(crate) fn exists(root: &Root, xid: u64) -> bool {
    hold::directory(root, xid).and_then(|hold| root.disk.stat(hold.fd, hold::STUCK)).is_ok()
}

/// By path, with the first cause that each met.
pub(crate) fn read(root: &Root, xid: u64) -> Result<Vec<Stuck>> {
    let read = hold::directory(root, xid).and_then(|hold| root.read_whole(hold.fd, hold::STUCK));
    let bytes = match read {
        Err(Errno::NOENT) => Vec::new(),
        read => read.map_err(|errno| Error::io(errno, "reading the stuck paths"))?,
    };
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

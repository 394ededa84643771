//! Keeping a file that was moved onto a staged one and never published, since it may be the only copy.
//!
//! In the hold it looks like an original, so a note lies beside each staged file until it is
//! published. The note is a symbolic link, whose text arrives with its name and needs no sync.

use std::format;
use std::vec::Vec;

use super::inventory::UNKNOWN_PATH;
use super::kept::{Keeper, failed};
use super::paths::directories::Directories;
use super::paths::resolve::Found;
use super::records::place::is_plain;
use super::root::Root;
use crate::os::disk::{Change, Fd, Io, Stat, if_there};
use crate::os::error::{Error, Result};

/// After the staged file's name.
pub(super) const NOTE: &str = ".staged";
/// XFS has the shortest links, of 1,024 bytes.
const MOST_PATH_BYTES: usize = 960;

fn note_of(staged: &[u8]) -> Vec<u8> {
    [staged, NOTE.as_bytes()].concat()
}

pub(super) fn write_note(
    root: &Root,
    (dir, name): (Fd, &[u8]),
    born: u64,
    target: &Found,
) -> Io<()> {
    let original = target.stat.map_or(0, |old| old.inode);
    let path = if target.path.len() <= MOST_PATH_BYTES { &target.path } else { UNKNOWN_PATH };
    let text = [format!("{born} {original} ").as_bytes(), path].concat();
    root.disk.change(dir, &note_of(name), Change::Symlink(&text))
}

/// Says whether there was one.
pub(super) fn remove_note(root: &Root, dir: Fd, name: &[u8]) -> Result<bool> {
    let removed = if_there(root.disk.change(dir, &note_of(name), Change::Unlink));
    Ok(removed.map_err(|errno| Error::io(errno, ""))?.is_some())
}

/// Keeps the file beside a note, if it was moved there, and removes the note.
pub(super) fn rescue(root: &Root, xid: u64, dir: Fd, note: &[u8]) -> Result<()> {
    let Some(text) = if_there(root.disk.read_link(dir, note)).map_err(failed)? else {
        return Ok(());
    };
    let name = &note[..note.len() - NOTE.len()];
    let stat = if_there(root.disk.stat(dir, name)).map_err(failed)?;
    if let Some(path) = stat.and_then(|stat| path_if_moved_in(root, &text, &stat)) {
        let keeping = Keeper::new(root, xid).keep((dir, name), path, &[Vec::new()])?;
        root.sync_directory(keeping.fd)?;
    }
    root.disk.change(dir, note, Change::Unlink).map_err(failed)
}

fn path_if_moved_in<'t>(root: &Root, note: &'t [u8], stat: &Stat) -> Option<&'t [u8]> {
    let mut fields = note.splitn(3, |&byte| byte == b' ');
    let mut number = || str::from_utf8(fields.next()?).ok()?.parse::<u64>().ok();
    let (born, original) = (number()?, number()?);
    let path = fields.next().filter(|path| is_plain(path)).unwrap_or(UNKNOWN_PATH);
    // A power cut may bring back the note of a file that was published, beside the one that it replaced.
    let was_replaced = stat.inode == original
        && born < root.store.writes().losses().of_anyone
        && Directories::default().stat(root, path).is_ok();
    (stat.born < born && stat.links == 1 && !was_replaced).then_some(path)
}

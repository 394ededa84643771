//! The hold: where a transaction's removed and not yet placed files wait, in `.rescind`.
//!
//! The first few are named `hold-XID.N`, which spares a small transaction the sync of a new
//! directory. The rest, and staged trees, are `hold-XID/N`. Other names there are side files.
//! 1. An original leaves the hold only by being put back, or once no record can need it.
//! 2. If the log may have lost records, an original that is left over is kept as `abandoned-XID-N`.

use std::collections::BTreeSet;
use std::format;
use std::string::String;
use std::sync::Arc;
use std::vec::Vec;

use super::inventory::{self, LIST, TOUCHED, UNDONE};
use super::kept;
use super::moved_in::{self, NOTE};
use super::paths::directories::{Directories, Directory};
use super::records::inverse::Place;
use super::root::Root;
use super::side_file::SideFile;
use super::unsynced::Unsynced;
use super::walk::{self, delete};
use crate::os::disk::{Change, Errno, Fd, Io, Open, if_there};
use crate::os::error::{DIRECTORY, Doing, Result, own_path};
use crate::os::file::File;
use crate::os::home::Home;

const PREFIX: &str = "hold-";
const LOOSE: u64 = 4;
const BALLAST: &str = "ballast";
const DISTRUSTED: &str = "distrusted";
const BLOCK_BYTES: u64 = 4096;
const SECTOR_BYTES: u64 = 512;

fn loose(xid: u64, what: impl std::fmt::Display) -> String {
    format!("{PREFIX}{xid}.{what}")
}

fn directory_name(xid: u64) -> String {
    format!("{PREFIX}{xid}")
}

pub(crate) fn directory(root: &Root, xid: u64) -> Io<File> {
    File::open(&root.disk, root.home.0, directory_name(xid).as_bytes(), Open::Lookup)
}

pub(crate) fn make_directory(root: &Root, xid: u64) -> Io<File> {
    root.own_directory(&directory_name(xid))
}

pub(crate) fn path_in_directory(xid: u64, name: &[u8]) -> Vec<u8> {
    [own_path(&directory_name(xid)).as_bytes(), b"/", name].concat()
}

/// A new name in the hold.
pub(crate) struct Held {
    pub directory: Arc<Directory>,
    pub path: Vec<u8>,
}

impl Held {
    pub fn place(&self) -> Place<'_> {
        Place { parent_inode: self.directory.inode, path: &self.path }
    }

    pub fn name(&self) -> &[u8] {
        self.place().split().1
    }
}

/// A new file or link in the hold that no record speaks of yet. Dropping it removes it.
pub(super) struct Unlogged<'r> {
    root: Option<&'r Root>,
    pub held: Held,
}

impl<'r> Unlogged<'r> {
    pub fn new(root: &'r Root, held: Held) -> Self {
        Self { root: Some(root), held }
    }

    /// Its record may be in the log now.
    pub fn keep(mut self) {
        self.root = None;
    }
}

impl Drop for Unlogged<'_> {
    fn drop(&mut self) {
        // What cannot be removed now goes when the transaction ends.
        self.root
            .map(|root| root.disk.change(self.held.directory.fd, self.held.name(), Change::Unlink));
    }
}

/// An open transaction's hold.
#[derive(Default)]
pub(crate) struct Hold {
    names_used: u64,
    directory: Option<Arc<Directory>>,
    has_ballast: bool,
    /// How many [notes](moved_in) it may have.
    pub notes: u64,
}

impl Hold {
    pub fn new_name(
        &mut self,
        root: &Root,
        xid: u64,
        directories: &mut Directories,
        unsynced: &mut Unsynced,
    ) -> Result<Held> {
        self.names_used += 1;
        let home = directories.walk(root, DIRECTORY.as_bytes()).doing("opening", "")?;
        if self.names_used <= LOOSE {
            return Ok(Held {
                path: home.path_of(loose(xid, self.names_used).as_bytes()),
                directory: home,
            });
        }
        let directory = match &self.directory {
            Some(directory) => directory.clone(),
            None => {
                let name = directory_name(xid);
                match root.disk.change(home.fd, name.as_bytes(), Change::MakeDirectory(0o700)) {
                    Ok(()) | Err(Errno::EXIST) => unsynced.add_directory(root, &home)?,
                    failed => failed.doing("making", &name)?,
                }
                let made = directories
                    .walk(root, &home.path_of(name.as_bytes()))
                    .doing("opening", &name)?;
                self.directory.insert(made).clone()
            }
        };
        Ok(Held { path: directory.path_of(format!("{}", self.names_used).as_bytes()), directory })
    }

    /// The next name is to be in the directory, where a tree's inventory can lie beside it.
    pub fn skip_loose_names(&mut self) {
        self.names_used = self.names_used.max(LOOSE);
    }

    /// Notes that the transaction itself changes a file, after it has published a tree. The note
    /// is not synced: after a power cut, any file may be such a one.
    pub fn note_touched(&self, root: &Root, inode: u64) -> Io<()> {
        let Some(hold) = &self.directory else { return Ok(()) };
        SideFile::at(root, hold.fd, TOUCHED).append(&inode.to_le_bytes())
    }

    /// Takes back at once the space that a truncation has freed, for its undo to use. If another
    /// program was quicker, the undo will wait for space like any other.
    pub fn add_ballast(&mut self, root: &Root, xid: u64, size_bytes: u64) {
        self.has_ballast = true;
        let ballast =
            File::open(&root.disk, root.home.0, loose(xid, BALLAST).as_bytes(), Open::Create);
        let Ok((mut taken, ballast)) = ballast.and_then(|file| Ok((file.size_bytes()?, file)))
        else {
            return;
        };
        // The size is rounded up, so a disk that is nearly full may have only most of it.
        let (end, mut piece) = (taken + size_bytes, size_bytes);
        while taken < end && piece >= SECTOR_BYTES {
            piece = piece.min(end - taken).next_multiple_of(SECTOR_BYTES);
            match ballast.allocate(taken, piece) {
                Ok(()) => taken += piece,
                Err(_) => piece = piece / 2 / SECTOR_BYTES * SECTOR_BYTES,
            }
        }
    }

    /// The transaction has ended. What cannot be removed now is left to a later sweep.
    pub fn remove(self, root: &Root, xid: u64) {
        if self.notes != 0 && rescue_files(root, xid).is_err() {
            return;
        }
        let names = (1..=self.names_used.min(LOOSE)).map(|number| loose(xid, number));
        for name in names.chain(self.has_ballast.then(|| loose(xid, BALLAST))) {
            let _ = delete(root, root.home.0, name.as_bytes());
        }
        if self.names_used > LOOSE {
            let _ = empty_directory(root, xid, true, |dir, name| discard(root, xid, dir, name));
        }
    }
}

fn loose_notes(xid: u64) -> impl Iterator<Item = String> {
    (1..=LOOSE).map(move |number| loose(xid, number) + NOTE)
}

/// It comes before any name is deleted, which could make another the last one of its file.
fn rescue_files(root: &Root, xid: u64) -> Result<()> {
    loose_notes(xid)
        .try_for_each(|note| moved_in::rescue(root, xid, root.home.0, note.as_bytes()))?;
    let Some(hold) = if_there(directory(root, xid)).map_err(kept::failed)? else { return Ok(()) };
    let mut rescued = Ok(());
    let listed = root.disk.list(hold.fd, b"", &mut |name| {
        if name.ends_with(NOTE.as_bytes()) {
            rescued = moved_in::rescue(root, xid, hold.fd, name);
        }
        rescued.is_ok()
    });
    rescued.and(listed.map_err(kept::failed))
}

/// Deletes what is held, but for what was moved into a staged tree.
fn discard(root: &Root, xid: u64, dir: Fd, name: &[u8]) -> Io<()> {
    match root.disk.change(dir, name, Change::Unlink) {
        Err(Errno::ISDIR) => match inventory::rescue(root, xid, (dir, name)) {
            Err(error) if !error.is(Errno::NOENT) => Err(Errno::BUSY),
            _ => delete(root, dir, name),
        },
        removed => if_there(removed).map(drop),
    }
}

/// The space that so many bytes of a file take.
pub(super) fn space_for(size_bytes: usize) -> u64 {
    (size_bytes as u64).next_multiple_of(BLOCK_BYTES)
}

/// Gives up to so much of a transaction's ballast back to the file system.
pub(super) fn drop_ballast(root: &Root, xid: u64, size_bytes: u64) {
    let ballast = File::open(&root.disk, root.home.0, loose(xid, BALLAST).as_bytes(), Open::Write);
    let _ = ballast
        .and_then(|ballast| ballast.set_size(ballast.size_bytes()?.saturating_sub(size_bytes)));
}

/// The transaction of each name in `.rescind` that belongs to a hold. A mark of distrust is
/// recovery's work, and counts only where it is all that is left.
pub(super) fn owners(home: &Home) -> Result<Vec<u64>> {
    let owner = |name: &[u8]| {
        str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.split('.').next()?.parse::<u64>().ok()
    };
    let (mut xids, mut marked) = (Vec::<u64>::new(), BTreeSet::new());
    home.list(|name| match name.ends_with(DISTRUSTED.as_bytes()) {
        true => marked.extend(owner(name)),
        false => xids.extend(owner(name)),
    })?;
    xids.iter().for_each(|xid| _ = marked.remove(xid));
    xids.extend(marked);
    Ok(xids)
}

pub(super) fn distrust(home: &Home, xid: u64) -> Result<()> {
    home.file(&loose(xid, DISTRUSTED), Open::Create).map(drop)
}

/// Removes the hold of a transaction that has ended, whatever is in it. What cannot be removed now is
/// left to a later sweep.
pub(super) fn remove(root: &Root, xid: u64, has_committed: bool) {
    clear(root, xid, has_committed, true);
}

/// The same for an aborted one, when someone is waiting: trees are left to the worker.
pub(super) fn remove_quickly(root: &Root, xid: u64) {
    if !clear(root, xid, false, false) {
        root.store.sweep_later();
    }
}

/// Says whether all is gone.
fn clear(root: &Root, xid: u64, has_committed: bool, with_trees: bool) -> bool {
    let (home, distrusted) = (root.home.0, loose(xid, DISTRUSTED));
    let Ok(mark) = if_there(root.disk.stat(home, distrusted.as_bytes())) else { return false };
    if rescue_files(root, xid).is_err() {
        return false;
    }
    let dispose = |dir, name: &[u8]| match mark.is_some() && !has_committed {
        true => kept::keep_nameless(root, xid, dir, name),
        false if with_trees => discard(root, xid, dir, name),
        false => root.disk.change(dir, name, Change::Unlink),
    };
    let is_gone = |removed| if_there(removed).is_ok();
    let left =
        (1..=LOOSE).filter(|number| !is_gone(dispose(home, loose(xid, number).as_bytes()))).count();
    let _ = delete(root, home, loose(xid, BALLAST).as_bytes());
    let is_empty = is_gone(empty_directory(root, xid, with_trees, dispose)) && left == 0;
    if is_empty && mark.is_some() {
        let _ = delete(root, home, distrusted.as_bytes());
    }
    is_empty
}

fn empty_directory(
    root: &Root,
    xid: u64,
    with_trees: bool,
    dispose: impl Fn(Fd, &[u8]) -> Io<()>,
) -> Io<()> {
    let (hold, mut side_files) = (directory(root, xid)?, Vec::new());
    let mut is_clear = true;
    root.disk.list(hold.fd, b"", &mut |held| {
        crate::os::patience::working(1);
        if !held.iter().all(u8::is_ascii_digit) {
            side_files.push(held.to_vec());
        } else if if_there(dispose(hold.fd, held)).is_err() {
            // It makes the last call fail, and may need its inventory.
            is_clear = false;
        }
        true
    })?;
    let trees: Vec<_> = side_files.extract_if(.., |name| name.ends_with(UNDONE)).collect();
    if trees.is_empty() || (with_trees && inventory::sift_all(root, xid, hold.fd, &trees).is_ok()) {
        side_files.retain(|name| is_clear || !name.ends_with(LIST));
        side_files.iter().for_each(|name| _ = root.disk.change(hold.fd, name, Change::Unlink));
    }
    root.disk.change(root.home.0, directory_name(xid).as_bytes(), Change::RemoveDirectory)
}

/// Gives back the space of the trees that a transaction has taken back so far. It has no detours.
pub(super) fn sift(root: &Root, xid: u64) {
    let Ok(hold) = directory(root, xid) else { return };
    let mut trees = hold.names().unwrap_or_default();
    trees.retain(|name| name.ends_with(UNDONE));
    if !trees.is_empty() {
        let _ = inventory::sift_all(root, xid, hold.fd, &trees);
    }
}

/// The disk that a transaction's hold takes.
pub(super) fn allocated_bytes(root: &Root, xid: u64) -> u64 {
    let names = (1..=LOOSE).map(|number| loose(xid, number));
    let names = names.chain([loose(xid, BALLAST), directory_name(xid)]);
    names.map(|name| walk::allocated_bytes(root, root.home.0, name.as_bytes())).sum()
}

pub(super) fn is_empty(root: &Root, xid: u64) -> bool {
    let names = (1..=LOOSE).map(|number| loose(xid, number)).chain(loose_notes(xid));
    let mut names = names.chain([loose(xid, BALLAST), loose(xid, DISTRUSTED), directory_name(xid)]);
    names.all(|name| root.disk.stat(root.home.0, name.as_bytes()) == Err(Errno::NOENT))
}

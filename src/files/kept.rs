//! What undo has set aside, or could not put back: kept in `.rescind` until someone deletes it.
//!
//! A file lies beneath `abandoned-XID` at the path that it had, and a note in `kept` names it.
//! 1. The note is durable before the file is moved. One whose file is not there means nothing.
//! 2. Nothing kept is overwritten: a second file of one path goes beneath `abandoned-XID.2`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::format;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::vec::Vec;

use super::pages::aside::{self, Aside};
use super::paths::directories::{Directories, Directory};
use super::records::place::{Place, is_plain};
use super::root::Root;
use super::side_file::SideFile;
use crate::os::disk::{Change, Errno, Fd, Io, Open, Stat, if_there};
use crate::os::error::{DIRECTORY, Doing, Error, Result, own_path};
use crate::os::file::File;
use crate::os::{memory, patience};

const PREFIX: &str = "abandoned-";
const NOTES: &str = "kept";
const WHOLE: u8 = b'w';
const PARTIAL: u8 = b'p';

/// A file or a tree that undo has set aside, or an original whose undo was abandoned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kept {
    /// Where it was, from the root. Unknown if the log lost its record, or release 0.1 kept it.
    pub path: Option<PathBuf>,
    /// Where it is, from the root.
    pub location: PathBuf,
    /// It is only part of that file: overwritten bytes at their offsets, an attribute, or pages.
    pub is_partial: bool,
}

pub(crate) fn to_path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

pub(crate) fn failed(errno: Errno) -> Error {
    Error::io(errno, "keeping it in .rescind")
}

pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    Place { parent_inode: 0, path }.split()
}

/// Keeps the files of one transaction.
pub(crate) struct Keeper<'r> {
    root: &'r Root,
    xid: u64,
    directories: Directories,
    /// The locations that it has noted.
    pub noted: BTreeSet<PathBuf>,
}

impl<'r> Keeper<'r> {
    pub fn new(root: &'r Root, xid: u64) -> Self {
        Self { root, xid, directories: Directories::default(), noted: BTreeSet::new() }
    }

    /// Moves an entry to where `path` is kept, and gives the directory, which is not yet synced.
    /// `items` are the parts of it to list, each empty or starting with a slash.
    pub fn keep(
        &mut self,
        (dir, name): (Fd, &[u8]),
        path: &[u8],
        items: &[Vec<u8>],
    ) -> Result<Arc<Directory>> {
        let (root, xid) = (self.root, self.xid);
        for generation in 1.. {
            let suffix = if generation == 1 { "".into() } else { format!(".{generation}") };
            let location = [own_path(&format!("{PREFIX}{xid}{suffix}/")).as_bytes(), path].concat();
            let Some(parent) = self.make_room(&location)? else { continue };
            let pairs = items.iter().map(|item| [path, &location].map(|top| [top, item].concat()));
            self.note(WHOLE, pairs)?;
            let moved = root.disk.change(parent.fd, split(path).1, Change::MoveFrom(dir, name));
            return moved.map(|()| parent).map_err(failed);
        }
        Err(failed(Errno::EXIST))
    }

    /// Keeps a copy of a file, with its holes, durably.
    pub fn keep_copy(&mut self, (dir, name): (Fd, &[u8]), path: &[u8], stat: &Stat) -> Result<()> {
        const NAME: &[u8] = b"copy";
        let (root, disk) = (self.root, &self.root.disk);
        let hold = root.own_directory(&format!("hold-{}", self.xid)).map_err(failed)?;
        let mut buffer = memory::filled(0, 1 << 16)?;
        let mut copy = || -> Io<File> {
            if_there(disk.change(hold.fd, NAME, Change::Unlink))?;
            let from = File::open(disk, dir, name, Open::Read)?;
            let (to, mut offset) = (File::open(disk, hold.fd, NAME, Open::Create)?, 0);
            while let Some((start, end)) = disk.next_data(from.fd, offset)? {
                let length = buffer.len().min((end - start) as usize);
                let count = from.read(start, &mut buffer[..length])?;
                to.write(start, &buffer[..count])?;
                offset = start + length as u64;
                patience::working(1);
            }
            to.set_size(from.size_bytes()?)?;
            disk.change(to.fd, b"", Change::Mode(stat.mode & 0o777))?;
            disk.change(to.fd, b"", Change::Modified(stat.modified)).map(|()| to)
        };
        let copied = copy().inspect_err(|_| _ = disk.change(hold.fd, NAME, Change::Unlink));
        root.sync(copied.map_err(failed)?.fd)?;
        root.sync_directory(self.keep((hold.fd, NAME), path, &[Vec::new()])?.fd)
    }

    /// Notes a file that is about to lie in `.rescind` itself, and gives its name there.
    pub fn name_for(&mut self, what: &str, path: &[u8], is_partial: bool) -> Result<Vec<u8>> {
        let name = flat_name(self.xid, what.as_bytes());
        let location = [own_path("").as_bytes(), &name].concat();
        self.note(if is_partial { PARTIAL } else { WHOLE }, [[path.to_vec(), location]])?;
        Ok(name)
    }

    /// Makes the directories above a location. `None` if something kept earlier is in the way.
    fn make_room(&mut self, location: &[u8]) -> Result<Option<Arc<Directory>>> {
        let (root, (above, name)) = (self.root, split(location));
        let is_in_the_way = |errno| matches!(errno, Errno::NOTDIR | Errno::LOOP | Errno::ACCESS);
        // Nothing earlier lies in a new directory, so another would be no better.
        let (mut parent, mut is_new) = (self.directories.root(root), false);
        for name in above.split(|&byte| byte == b'/') {
            match root.disk.change(parent.fd, name, Change::MakeDirectory(0o700)) {
                Ok(()) => {
                    is_new = true;
                    root.sync_directory(parent.fd)?;
                }
                Err(errno) if errno == Errno::EXIST || is_in_the_way(errno) => {}
                Err(errno) => return Err(failed(errno)),
            }
            let child = (root.disk.stat(parent.fd, name))
                .and_then(|stat| self.directories.child(root, &parent, name, &stat));
            parent = match child {
                Err(errno)
                    if is_in_the_way(errno) && !is_new && parent.path.len() > DIRECTORY.len() =>
                {
                    return Ok(None);
                }
                child => child.map_err(failed)?,
            };
        }
        match root
            .disk
            .check_writable(parent.fd, b"")
            .and_then(|()| root.disk.stat(parent.fd, name))
        {
            Err(Errno::NOENT) => Ok(Some(parent)),
            Ok(_) | Err(Errno::ACCESS) if !is_new => Ok(None),
            other => Err(failed(other.err().unwrap_or(Errno::EXIST))),
        }
    }

    /// What lies within something that is noted needs no note.
    fn note(&mut self, kind: u8, pairs: impl IntoIterator<Item = [Vec<u8>; 2]>) -> Result<()> {
        let (root, mut note, mut new) = (self.root, Vec::new(), Vec::new());
        for [path, location] in pairs {
            if !to_path(&location).ancestors().any(|above| self.noted.contains(above)) {
                memory::grow(&mut note, path.len() + location.len() + 3)?;
                note.extend([&[kind][..], &path, b"\0", &location, b"\0"].concat());
                new.push(to_path(&location));
            }
        }
        if note.is_empty() {
            return Ok(());
        }
        let notes = root.own_directory(NOTES).map_err(failed)?;
        let name = format!("{}-{:016x}", self.xid, root.disk.random().map_err(failed)?);
        SideFile::at(root, notes.fd, name.as_bytes()).write_durably(&[&note])?;
        self.noted.extend(new);
        Ok(())
    }
}

fn flat_name(xid: u64, what: &[u8]) -> Vec<u8> {
    format!("{PREFIX}{xid}-{}", what.escape_ascii()).into_bytes()
}

/// Keeps a held file whose path no one knows.
pub(crate) fn keep_nameless(root: &Root, xid: u64, dir: Fd, held: &[u8]) -> Io<()> {
    let number = held.strip_prefix(format!("hold-{xid}.").as_bytes()).unwrap_or(held);
    root.disk.change(root.home.0, &flat_name(xid, number), Change::MoveFrom(dir, held))
}

fn parse(note: &[u8]) -> impl Iterator<Item = Kept> {
    let mut fields = note.split_inclusive(|&byte| byte == 0).map(|field| field.strip_suffix(b"\0"));
    let entries = std::iter::from_fn(move || {
        let ((&kind, path), location) = (fields.next()??.split_first()?, fields.next()??);
        let is_sound = is_plain(location) && location.starts_with(own_path(PREFIX).as_bytes());
        let (path, location) = (Some(to_path(path)), to_path(location));
        Some(is_sound.then_some(Kept { path, location, is_partial: kind == PARTIAL }))
    });
    entries.flatten()
}

/// Calls `visit` with the name and the entries of each note.
fn for_each_note(
    root: &Root,
    mut visit: impl FnMut(Fd, &[u8], Vec<Kept>) -> Result<()>,
) -> Result<()> {
    let Some(notes) = root.store.home().file_if_there(NOTES, Open::Read)? else { return Ok(()) };
    let names = notes.names().doing("listing", NOTES)?;
    let read = |name| SideFile::at(root, notes.fd, name).read();
    names.iter().try_for_each(|name| visit(notes.fd, name, parse(&read(name)?).collect()))
}

fn is_there(root: &Root, directories: &mut Directories, location: &Path) -> Result<bool> {
    match directories.stat(root, location.as_os_str().as_bytes()) {
        Ok(_) | Err(Errno::ACCESS) => Ok(true),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => Ok(false),
        Err(errno) => Err(Error::io(errno, "").in_file(location.as_os_str().as_bytes())),
    }
}

/// All that is kept, by location.
pub(crate) fn list(root: &Root) -> Result<Vec<Kept>> {
    let (mut directories, mut found) = (Directories::default(), BTreeMap::new());
    for_each_note(root, |_, _, entries| {
        for kept in entries {
            if is_there(root, &mut directories, &kept.location)? {
                found.insert(kept.location.clone(), kept);
            }
        }
        Ok(())
    })?;
    root.store.home().list(|name| {
        let Some(rest) = name.strip_prefix(PREFIX.as_bytes()) else { return };
        let location = Path::new(DIRECTORY).join(to_path(name));
        // `abandoned-XID` only holds what the notes name.
        if rest.contains(&b'-') && !found.contains_key(&location) {
            let is_pages = name.starts_with(aside::PREFIX.as_bytes());
            let path = is_pages.then(|| Aside::open(root, name).and_then(|aside| aside.path()));
            let path = path.and_then(Io::ok).filter(|path| !path.is_empty());
            let is_partial = is_pages || rest.iter().filter(|&&byte| byte == b'-').count() > 1;
            let kept = Kept { path: path.as_deref().map(to_path), location, is_partial };
            found.insert(kept.location.clone(), kept);
        }
    })?;
    let mut outermost: Vec<Kept> = found.into_values().collect();
    outermost.dedup_by(|inner, outer| inner.location.starts_with(&outer.location));
    Ok(outermost)
}

/// Removes the directories that have been emptied above these locations, and the notes that only
/// named them.
pub(crate) fn tidy(root: &Root, gone: &BTreeSet<PathBuf>) -> Result<()> {
    let mut directories = Directories::default();
    for location in gone {
        for above in location.ancestors().skip(1).take_while(|&above| above != DIRECTORY) {
            let (parent, name) = split(above.as_os_str().as_bytes());
            let remove =
                |at: Arc<Directory>| root.disk.change(at.fd, name, Change::RemoveDirectory);
            if directories.walk(root, parent).and_then(remove).is_err() {
                break;
            }
        }
    }
    for_each_note(root, |notes, name, entries| {
        let mut is_needed = !entries.iter().any(|kept| gone.contains(&kept.location));
        for kept in entries {
            is_needed = is_needed || is_there(root, &mut directories, &kept.location)?;
        }
        if !is_needed {
            let _ = root.disk.change(notes, name, Change::Unlink);
        }
        Ok(())
    })
}

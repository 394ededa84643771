//! Copying a file or a tree into what was staged, with modes, times, links and holes.
//!
//! The copy belongs to whoever makes it, and has the group and ACL that its new place gives.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use rescind::ErrorKind;
use rustix::fs::{AtFlags, CWD, FileType, Timespec, Timestamps};
use rustix::io::Errno;

use crate::output::{Failure, Outcome};
use crate::signals;

/// A signal is noticed, and progress shown, this often.
const PIECE_BYTES: u64 = 16 << 20;
const SETUID: u32 = 0o4000;
const SETGID: u32 = 0o2000;

/// What is to be copied.
pub struct Source {
    path: PathBuf,
    /// From `path`, each directory before what it holds. The first is `path` itself.
    entries: Vec<(PathBuf, Metadata)>,
}

impl Source {
    /// A link at `path` itself is followed. The tree must not hold `store`, where the copy is made.
    pub fn survey(path: &Path, store: &Path) -> Outcome<Self> {
        let identity = |found: &Metadata| (found.dev(), found.ino());
        let store = store.metadata().ok().map(|store| identity(&store));
        let top = path.metadata().map_err(|error| Failure::io(path, error))?;
        if !top.is_dir() && !top.is_file() {
            let message = format!("{path:?}: only a regular file or a directory can be put");
            return Err(Failure::new(ErrorKind::Argument, message));
        }
        let (mut entries, mut next) = (vec![(PathBuf::new(), top)], 0);
        while let Some((above, found)) = entries.get(next) {
            next += 1;
            if Some(identity(found)) == store {
                let message =
                    format!("{path:?} holds the store itself, and cannot be copied into it");
                return Err(Failure::new(ErrorKind::Argument, message));
            } else if found.is_dir() {
                signals::check()?;
                let (above, directory) = (above.clone(), path.join(above));
                let failed = |error| Failure::io(&directory, error);
                for entry in directory.read_dir().map_err(failed)? {
                    let entry = entry.map_err(failed)?;
                    entries
                        .push((above.join(entry.file_name()), entry.metadata().map_err(failed)?));
                }
            }
        }
        Ok(Self { path: path.into(), entries })
    }

    pub fn is_tree(&self) -> bool {
        self.entries[0].1.is_dir()
    }

    /// How many of its entries are not directories.
    pub fn files(&self) -> u64 {
        self.entries.iter().filter(|(_, found)| !found.is_dir()).count() as u64
    }

    pub fn size_bytes(&self) -> u64 {
        self.entries.iter().filter(|(_, found)| found.is_file()).map(|(_, found)| found.len()).sum()
    }

    /// `staged` exists, and is empty. Gives the mode that it is to have. It is left one that lets it
    /// be published.
    pub fn copy_to(&self, staged: &Path, bar: &ProgressBar) -> Outcome<u32> {
        let within = |top: &Path, rest: &Path| {
            if rest == Path::new("") { top.into() } else { top.join(rest) }
        };
        let mut first_names = HashMap::new();
        for (rest, found) in &self.entries {
            let (from, to) = (within(&self.path, rest), within(staged, rest));
            let is_linked = !found.is_dir() && found.nlink() > 1;
            let first =
                is_linked.then(|| *first_names.entry((found.dev(), found.ino())).or_insert(rest));
            let copied = match first.filter(|&first| first != rest) {
                Some(first) => {
                    fs::hard_link(staged.join(first), &to).map(|()| bar.inc(found.len()))
                }
                None if found.is_dir() && to == staged => Ok(()),
                None => copy_entry(&from, &to, found, bar),
            };
            signals::check()?;
            copied.map_err(|error| failed(&from, error))?;
        }
        // Last, and from the leaves up: filling a directory changes its time, and needs its mode.
        for (rest, found) in self.entries.iter().rev().filter(|(_, found)| found.is_dir()) {
            let to = within(staged, rest);
            let finished = if to == staged { set_times(&to, found) } else { finish(&to, found) };
            finished.map_err(|error| failed(&self.path.join(rest), error))?;
        }
        let made = staged.metadata().map_err(|error| failed(&self.path, error))?;
        let mode = mode_for(&self.entries[0].1, &made);
        let usable = Permissions::from_mode(mode | if self.is_tree() { 0o700 } else { 0o400 });
        fs::set_permissions(staged, usable).map_err(|error| failed(&self.path, error))?;
        Ok(mode)
    }
}

fn failed(source: &Path, error: io::Error) -> Failure {
    Failure::io(source, error).with(|refusal| refusal.message.insert_str(0, "copying "))
}

fn copy_entry(from: &Path, to: &Path, found: &Metadata, bar: &ProgressBar) -> io::Result<()> {
    match FileType::from_raw_mode(found.mode()) {
        FileType::Directory => fs::DirBuilder::new().mode(0o700).create(to),
        FileType::Symlink => symlink(from.read_link()?, to).and_then(|()| set_times(to, found)),
        FileType::RegularFile => {
            let copy =
                File::options().write(true).create(true).truncate(false).mode(0o600).open(to)?;
            copy_contents(&File::open(from)?, &copy, bar)?;
            let has_setid = found.mode() & (SETUID | SETGID) != 0;
            let mode = if has_setid { mode_for(found, &copy.metadata()?) } else { found.mode() };
            copy.set_permissions(Permissions::from_mode(mode))?;
            Ok(rustix::fs::futimens(&copy, &times_of(found))?)
        }
        special => {
            rustix::fs::mknodat(CWD, to, special, 0o600.into(), found.rdev())?;
            finish(to, found)
        }
    }
}

fn copy_contents(mut from: &File, mut to: &File, bar: &ProgressBar) -> io::Result<()> {
    let (size_bytes, mut offset) = (from.metadata()?.len(), 0);
    while offset < size_bytes && signals::first().is_none() {
        let start = match rustix::fs::seek(from, rustix::fs::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        let end =
            rustix::fs::seek(from, rustix::fs::SeekFrom::Hole(start))?.min(start + PIECE_BYTES);
        from.seek(SeekFrom::Start(start)).and(to.seek(SeekFrom::Start(start)))?;
        if io::copy(&mut from.take(end - start), &mut to)? != end - start {
            return Err(io::Error::other("it became shorter meanwhile"));
        }
        bar.inc(end - offset);
        offset = end;
    }
    bar.inc(size_bytes.saturating_sub(offset));
    if offset < size_bytes { to.set_len(size_bytes) } else { Ok(()) }
}

/// A program must not come to run as another user or group. A directory goes on handing down its group.
fn mode_for(original: &Metadata, copy: &Metadata) -> u32 {
    let mode = original.mode() & 0o7777;
    if original.is_dir() {
        return mode | copy.mode() & SETGID;
    }
    let lost = |is_same: bool, bit: u32| if is_same { 0 } else { bit };
    mode & !lost(original.uid() == copy.uid(), SETUID) & !lost(original.gid() == copy.gid(), SETGID)
}

fn times_of(found: &Metadata) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: found.atime(), tv_nsec: found.atime_nsec() },
        last_modification: Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() },
    }
}

fn set_times(to: &Path, found: &Metadata) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, to, &times_of(found), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn finish(to: &Path, found: &Metadata) -> io::Result<()> {
    set_times(to, found)?;
    fs::set_permissions(to, Permissions::from_mode(mode_for(found, &to.metadata()?)))
}

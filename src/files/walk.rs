//! Going through a tree of any depth, with two descriptors. No link is followed and no mount crossed.

use std::vec::Vec;

use super::root::Root;
use crate::os::disk::{Change, Errno, Fd, FileType, Io, Open, Stat};
use crate::os::file::File;
use crate::os::{memory, patience};

/// An entry that a walk has come to.
pub(crate) struct Visit<'v> {
    pub dir: Fd,
    pub name: &'v [u8],
    /// From the top: empty for that, and otherwise starting with a slash.
    pub path: &'v [u8],
    /// It is a directory whose entries have all been visited.
    pub is_leaving: bool,
}

struct Level {
    /// The names still to visit, each after a zero.
    names: Vec<u8>,
    path_bytes: usize,
    inode: u64,
}

/// Visits `top` and, wherever `visit` gives true, what lies beneath. It goes on after a failure, and
/// returns the first. An entry that has gone meanwhile is no failure.
pub(crate) fn walk(
    root: &Root,
    top: (Fd, &[u8]),
    visit: impl FnMut(&Visit<'_>) -> Io<bool>,
) -> Io<()> {
    walk_some(root, top, false, visit)
}

/// The same, but it need not visit what is no directory.
pub(crate) fn walk_directories(
    root: &Root,
    top: (Fd, &[u8]),
    visit: impl FnMut(&Visit<'_>) -> Io<bool>,
) -> Io<()> {
    walk_some(root, top, true, visit)
}

fn walk_some(
    root: &Root,
    (home, top): (Fd, &[u8]),
    skips_files: bool,
    mut visit: impl FnMut(&Visit<'_>) -> Io<bool>,
) -> Io<()> {
    let (mut levels, mut current, mut path) = (Vec::<Level>::new(), None::<File>, Vec::new());
    let (mut is_leaving, mut outcome) = (false, Ok(()));
    loop {
        patience::working(1);
        let dir = current.as_ref().map_or(home, |directory| directory.fd);
        let name = levels.last().map_or(top, |level| &path[level.path_bytes + 1..]);
        let entered = visit(&Visit { dir, name, path: &path, is_leaving }).and_then(|enters| {
            let enter = || enter(root, (dir, name), path.len(), skips_files);
            (enters && !is_leaving).then(enter).transpose()
        });
        match entered {
            Ok(Some((directory, level))) => {
                memory::grow(&mut levels, 1).map_err(|_| Errno::NOMEM)?;
                levels.push(level);
                current = Some(directory);
            }
            Ok(None) | Err(Errno::NOENT) => {}
            Err(errno) => outcome = outcome.and(Err(errno)),
        }
        let Some(level) = levels.last_mut() else { return outcome };
        path.truncate(level.path_bytes);
        let next = level.names.iter().rposition(|&byte| byte == 0);
        is_leaving = next.is_none();
        if let Some(zero) = next {
            path.push(b'/');
            path.extend(level.names.drain(zero..).skip(1));
        } else {
            levels.pop();
            let above = levels.last().zip(current.take());
            current = above.map(|(level, below)| leave(root, &below, level)).transpose()?;
        }
    }
}

fn enter(
    root: &Root,
    (dir, name): (Fd, &[u8]),
    path_bytes: usize,
    skips_files: bool,
) -> Io<(File, Level)> {
    let directory = File::open(&root.disk, dir, name, Open::Lookup)?;
    let (stat, mut names, mut has_room) = (root.disk.stat(directory.fd, b"")?, Vec::new(), true);
    if stat.mount != root.home.1.mount {
        return Err(Errno::BUSY);
    }
    let mut add = |name: &[u8]| {
        has_room = memory::grow(&mut names, name.len() + 1).is_ok();
        names.extend([0].iter().chain(name).filter(|_| has_room));
        has_room
    };
    match skips_files {
        true => _ = root.disk.subdirectories(directory.fd)?.iter().all(|name| add(name)),
        false => root.disk.list(directory.fd, b"", &mut add)?,
    }
    let level = Level { names, path_bytes, inode: stat.inode };
    has_room.then_some((directory, level)).ok_or(Errno::NOMEM)
}

/// Fails if another program has moved the directory, so that its parent is some other.
fn leave(root: &Root, below: &File, level: &Level) -> Io<File> {
    let above = File::open(&root.disk, below.fd, b"..", Open::Lookup)?;
    (root.disk.stat(above.fd, b"")?.inode == level.inode).then_some(above).ok_or(Errno::STALE)
}

/// Lets this user empty a directory, if it is theirs. If not, the emptying will say what is wrong.
pub(crate) fn open_up(root: &Root, visit: &Visit<'_>, stat: &Stat) {
    if stat.mode & 0o700 != 0o700 && stat.mount == root.home.1.mount {
        let _ = root.disk.change(visit.dir, visit.name, Change::Mode(stat.mode | 0o700));
    }
}

/// The disk that a file or a tree takes, as far as this user can see.
pub(crate) fn allocated_bytes(root: &Root, dir: Fd, name: &[u8]) -> u64 {
    let (mut total, mut linked) = (0, std::collections::HashSet::new());
    let _ = walk(root, (dir, name), |visit| {
        if visit.is_leaving {
            return Ok(false);
        }
        let stat = root.disk.stat(visit.dir, visit.name)?;
        let is_directory = stat.file_type == FileType::Directory;
        if is_directory || stat.links == 1 || linked.insert(stat.inode) {
            total += stat.allocated_bytes;
        }
        Ok(is_directory)
    });
    total
}

/// Deletes a file, or a directory and all beneath it.
pub(crate) fn delete(root: &Root, dir: Fd, name: &[u8]) -> Io<()> {
    walk(root, (dir, name), |visit| {
        let change = if visit.is_leaving { Change::RemoveDirectory } else { Change::Unlink };
        match root.disk.change(visit.dir, visit.name, change) {
            Err(Errno::ISDIR) => open_up(root, visit, &root.disk.stat(visit.dir, visit.name)?),
            removed => return removed.map(|()| false),
        }
        Ok(true)
    })
}

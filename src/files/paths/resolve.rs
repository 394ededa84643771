//! From a caller's path to a directory entry, a component at a time.
//! 1. No path leads outside the root or into `.rescind`, by `..` or by a link.
//! 2. Every name and inode on the way is shown to a guard before it is believed.

use std::borrow::Cow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::vec::Vec;

use smallvec::SmallVec;

use super::directories::{Directories, Directory};
use super::keys;
use crate::ErrorKind;
use crate::files::records::inverse::Place;
use crate::files::root::Root;
use crate::os::disk::{Errno, FileType, Stat, if_there};
use crate::os::error::{DIRECTORY, Error};
use crate::store::face::Blocked;

/// The longest path, as given and also from the root with its links resolved.
pub const MAX_PATH_BYTES: usize = 4095;
const MOST_LINKS: u32 = 40;

/// Why planning cannot go on as it is.
pub(crate) enum Stop {
    /// An aborted transaction has this key.
    Settle(u64),
    /// Earlier operations of the batch must be carried out first.
    Round,
    /// Others have this key, or are waiting for it.
    Wait(Blocked),
    /// A new file must be built first.
    Stage,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(Error::io(errno, ""))
    }
}

/// How a path ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Name,
    Slash,
    Dot,
    DotDot,
}

/// A directory entry, which may not exist.
pub(crate) struct Found {
    pub parent: Arc<Directory>,
    /// Empty for the root.
    pub path: Vec<u8>,
    pub stat: Option<Stat>,
    pub ending: Ending,
    /// Each directory above it but the root: its key, and the length of its path.
    pub ancestors: SmallVec<[(u64, usize); 6]>,
}

impl Found {
    pub fn place(&self) -> Place<'_> {
        Place { parent_inode: self.parent.inode, path: &self.path }
    }

    pub fn name(&self) -> &[u8] {
        self.place().split().1
    }

    pub fn name_key(&self) -> u64 {
        keys::name(self.parent.key, self.name())
    }

    pub fn is_directory(&self) -> bool {
        self.stat.is_some_and(|stat| stat.file_type == FileType::Directory)
    }

    pub fn is_dotted(&self) -> bool {
        matches!(self.ending, Ending::Dot | Ending::DotDot)
    }

    pub fn is_beneath(&self, directory: u64) -> bool {
        self.ancestors.iter().any(|&(key, _)| key == directory)
    }

    /// The stat of an entry that must exist.
    pub fn existing(&self) -> Result<Stat, Errno> {
        match self.stat {
            None => Err(Errno::NOENT),
            Some(_) if self.ending == Ending::Slash && !self.is_directory() => Err(Errno::NOTDIR),
            Some(stat) => Ok(stat),
        }
    }
}

pub(crate) fn outside(cause: &'static str) -> Error {
    Error::new(ErrorKind::OutsideRoot, cause)
}

/// The part of a path that is relative to the root.
pub(crate) fn beneath_root<'p>(root: &Root, path: &'p [u8]) -> Result<&'p [u8], Error> {
    if !path.starts_with(b"/") {
        return Ok(path);
    }
    let as_path = |bytes| Path::new(std::ffi::OsStr::from_bytes(bytes));
    let rest =
        root.paths().into_iter().find_map(|root| as_path(path).strip_prefix(as_path(root)).ok());
    let rest =
        rest.ok_or_else(|| outside("the path leads outside the root"))?.as_os_str().as_bytes();
    // `strip_prefix` drops a trailing slash or dot, which changes what an operation does.
    Ok(if rest.is_empty() { b"." } else { &path[rest.as_ptr().addr() - path.as_ptr().addr()..] })
}

/// A path from the root, with no dots or spare slashes, for comparing with those in records.
pub(crate) fn plain(root: &Root, given: &[u8]) -> Result<Vec<u8>, Error> {
    check_text(given)?;
    let names = beneath_root(root, given)?.split(|&byte| byte == b'/');
    let names: Vec<&[u8]> = names.filter(|name| !matches!(*name, b"" | b".")).collect();
    if names.contains(&&b".."[..]) {
        return Err(outside("name the path as it was shown, with no \"..\"").in_file(given));
    }
    Ok(names.join(&b'/'))
}

/// Why a path is followed.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'p> {
    Look,
    /// With an entry whose directories are known to be as they were found.
    Change(Option<&'p Found>),
}

/// With `follow`, a link at the end is followed too.
pub(crate) fn resolve(
    root: &Root,
    directories: &mut Directories,
    (path, follow): (&[u8], bool),
    purpose: Purpose<'_>,
    guard: &mut dyn FnMut(u64) -> Result<(), Stop>,
) -> Result<Found, Stop> {
    check_text(path)?;
    let (mut rest, mut at, mut links) = (Cow::Borrowed(beneath_root(root, path)?), 0, 0);
    let (mut parent, mut ancestors) =
        (directories.root(root), SmallVec::<[(u64, usize); 6]>::new());
    if let Purpose::Change(Some(known)) = purpose
        && let Some([b'/', ..]) = rest.strip_prefix(&known.parent.path[..])
    {
        (parent, ancestors, at) =
            (known.parent.clone(), known.ancestors.clone(), known.parent.path.len());
    }
    let mut ending = Ending::Dot;
    while let Some((name, end)) = next_component(&rest, at) {
        let is_last = next_component(&rest, end).is_none();
        at = end;
        if let b"." | b".." = name {
            root.disk.stat(parent.fd, b".")?;
            ending = if name == b"." { Ending::Dot } else { Ending::DotDot };
            if name == b".." {
                ancestors.pop().ok_or_else(|| outside("the path leads outside the root"))?;
                parent = directories.walk(
                    root,
                    &parent.path[..ancestors.last().map_or(0, |&(_, length)| length)],
                )?;
            }
            continue;
        }
        let stat = look_up(root, &parent, name, guard)?;
        match stat.map(|stat| (stat.file_type, stat)) {
            Some((FileType::Symlink, _)) if follow || !is_last => {
                links += 1;
                let target = if links > MOST_LINKS {
                    Err(Errno::LOOP)
                } else {
                    root.disk.read_link(parent.fd, name)
                }?;
                if target.starts_with(b"/") {
                    parent = directories.root(root);
                    ancestors.clear();
                }
                (rest, at) = (Cow::Owned([beneath_root(root, &target)?, &rest[end..]].concat()), 0);
            }
            _ if is_last => {
                let ending = if end < rest.len() { Ending::Slash } else { Ending::Name };
                return Ok(Found { path: parent.path_of(name), parent, stat, ending, ancestors });
            }
            Some((FileType::Directory, stat)) => {
                parent = directories.child(root, &parent, name, &stat)?;
                if matches!(purpose, Purpose::Change(_)) && stat.may_have_subdirectories() {
                    parent.refuse_if_root(root)?;
                }
                ancestors.push((parent.key, parent.path.len()));
            }
            Some(_) => Err(Errno::NOTDIR)?,
            None => Err(Errno::NOENT)?,
        }
    }
    // The path ends in a dot or two, and so names the directory that was reached.
    let (path, stat) = (parent.path.clone(), Some(root.disk.stat(parent.fd, b"")?));
    ancestors.pop();
    let parent =
        directories.walk(root, &path[..ancestors.last().map_or(0, |&(_, length)| length)])?;
    Ok(Found { parent, path, stat, ending, ancestors })
}

pub(crate) fn check_text(path: &[u8]) -> Result<(), Error> {
    match path.len() {
        0 => Err(Error::io(Errno::NOENT, "")),
        length if length > MAX_PATH_BYTES => Err(Error::io(Errno::NAMETOOLONG, "")),
        _ if path.contains(&0) => Err(Error::new(ErrorKind::Argument, "a path holds a zero byte")),
        _ => Ok(()),
    }
}

/// The first name at or after `at`, and where it ends.
fn next_component(path: &[u8], at: usize) -> Option<(&[u8], usize)> {
    let start = at + path[at..].iter().position(|&byte| byte != b'/')?;
    let end = path[start..]
        .iter()
        .position(|&byte| byte == b'/')
        .map_or(path.len(), |length| start + length);
    Some((&path[start..end], end))
}

fn look_up(
    root: &Root,
    parent: &Directory,
    name: &[u8],
    guard: &mut dyn FnMut(u64) -> Result<(), Stop>,
) -> Result<Option<Stat>, Stop> {
    const INTO_STORE: &str = "the path leads into the store's own directory";
    if parent.path.is_empty() && name == DIRECTORY.as_bytes() {
        return Err(outside(INTO_STORE).into());
    }
    if parent.path.len() + name.len() + usize::from(!parent.path.is_empty()) > MAX_PATH_BYTES {
        return Err(Errno::NAMETOOLONG.into());
    }
    let name_key = keys::name(parent.key, name);
    guard(name_key)?;
    // Those who wait for a file line up by its name, since its owner may replace it.
    let mut guard = |key| match guard(key) {
        Err(Stop::Wait(blocked)) if !blocked.owners.is_empty() => {
            Err(Stop::Wait(Blocked { key: name_key, ..blocked }))
        }
        guarded => guarded,
    };
    // An inode's key is known only from its stat, so its owner may have finished in between.
    let mut guarded = None;
    loop {
        let releases = root.store.releases();
        let Some(stat) = if_there(root.disk.stat(parent.fd, name))? else { return Ok(None) };
        // A bind mount, or a file system that folds case, has other names for it.
        if root.is_near(&stat) && stat.inode == root.home.1.inode {
            return Err(outside(INTO_STORE).into());
        }
        let key = keys::inode(root, &stat);
        if guarded.replace(key) == Some(key)
            || guard(key).map(|()| root.store.releases() == releases)?
        {
            return Ok(Some(stat));
        }
    }
}

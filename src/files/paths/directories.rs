//! Open directories, and a few kept for the next operation.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};
use std::vec::Vec;

use smallvec::SmallVec;

use super::keys;
use crate::ErrorKind;
use crate::files::records::inverse::Place;
use crate::files::root::Root;
use crate::os::disk::{Errno, Fd, Io, Open, Stat};
use crate::os::error::{DIRECTORY, Error, Result};
use crate::os::file::File;
use crate::os::home;

const KEPT: usize = 4;

pub(crate) struct Directory {
    /// `None` for the root and `.rescind`, which the store holds open.
    _file: Option<File>,
    pub fd: Fd,
    /// From the root, with no links in it.
    pub path: Vec<u8>,
    pub inode: u64,
    pub device: u64,
    pub mount: u64,
    pub key: u64,
    /// It has been seen to hold no other store.
    is_plain: OnceLock<()>,
}

/// Fails if a directory is another store's root. The two stores know nothing of each other's keys.
pub(crate) fn refuse_root(root: &Root, dir: Fd, path: &[u8]) -> Result<()> {
    let home = File::open(&root.disk, dir, DIRECTORY.as_bytes(), Open::Lookup);
    let log = match home {
        Err(Errno::ACCESS) => return Ok(()),
        home => home.and_then(|home| {
            let is_store = |name: &Vec<u8>| name == b"log" || name.starts_with(home::PRIVATE);
            home.names()?.iter().any(is_store).then_some(()).ok_or(Errno::NOENT)
        }),
    };
    match log {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
        Ok(()) | Err(Errno::ACCESS) => {
            let other = OsStr::from_bytes(path);
            let cause = std::format!(
                "{other:?} is the root of another store: use that one, or finish its transactions and delete its {DIRECTORY}"
            );
            Err(Error::new(ErrorKind::OutsideRoot, cause))
        }
        Err(errno) => Err(Error::io(errno, "")),
    }
}

impl Directory {
    pub fn path_of(&self, name: &[u8]) -> Vec<u8> {
        [&self.path[..], if self.path.is_empty() { &b""[..] } else { b"/" }, name].concat()
    }

    /// Whether it is `.rescind`, or in it.
    pub fn is_own(&self) -> bool {
        self.path.split(|&byte| byte == b'/').next() == Some(DIRECTORY.as_bytes())
    }

    pub fn refuse_if_root(&self, root: &Root) -> Result<()> {
        if self.is_plain.get().is_none() {
            refuse_root(root, self.fd, &self.path).map(|()| _ = self.is_plain.set(()))?;
        }
        Ok(())
    }

    fn new(root: &Root, (fd, stat): (Fd, Stat), file: Option<File>, path: Vec<u8>) -> Arc<Self> {
        let Stat { inode, device, mount, .. } = stat;
        Arc::new(Self {
            _file: file,
            fd,
            path,
            inode,
            device,
            mount,
            key: keys::inode(root, &stat),
            is_plain: OnceLock::new(),
        })
    }
}

/// A directory that undo has moved to the hold ahead of the records beneath it.
pub(crate) struct Redirect {
    pub was: Vec<u8>,
    pub now: Vec<u8>,
}

/// A kept descriptor pins its inode number, so an equal number means the same directory.
#[derive(Default)]
pub(crate) struct Directories {
    root: Option<Arc<Directory>>,
    home: Option<Arc<Directory>>,
    kept: SmallVec<[Arc<Directory>; KEPT]>,
    /// For the record in hand. The first that fits counts.
    pub redirects: Vec<Redirect>,
}

impl Directories {
    pub fn root(&mut self, root: &Root) -> Arc<Directory> {
        self.root.get_or_insert_with(|| Directory::new(root, root.top, None, Vec::new())).clone()
    }

    pub fn home(&mut self, root: &Root) -> Arc<Directory> {
        let new = || Directory::new(root, root.home, None, DIRECTORY.into());
        self.home.get_or_insert_with(new).clone()
    }

    /// The directory that `stat` was just taken of.
    pub fn child(
        &mut self,
        root: &Root,
        parent: &Directory,
        name: &[u8],
        stat: &Stat,
    ) -> Io<Arc<Directory>> {
        let path = parent.path_of(name);
        match self
            .find(&path, stat.inode)
            .filter(|kept| (kept.device, kept.mount) == (stat.device, stat.mount))
        {
            Some(kept) => Ok(kept),
            None => self.open(root, parent, name, path),
        }
    }

    /// Follows a path that has no links in it.
    pub fn walk(&mut self, root: &Root, path: &[u8]) -> Io<Arc<Directory>> {
        let mut directory = self.root(root);
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            directory = self.open(root, &directory, name, directory.path_of(name))?;
        }
        Ok(directory)
    }

    /// What such a path leads to.
    pub fn stat(&mut self, root: &Root, path: &[u8]) -> Io<Stat> {
        let (above, name) = Place { parent_inode: 0, path }.split();
        root.disk.stat(self.walk(root, above)?.fd, name)
    }

    /// A place's directory and name. `STALE` if another directory now has that path.
    pub fn reach<'a>(&mut self, root: &Root, place: &Place<'a>) -> Io<(Arc<Directory>, &'a [u8])> {
        let (path, name) = place.split();
        let path = &*self.redirected(path);
        let directory =
            self.find(path, place.parent_inode).map_or_else(|| self.walk(root, path), Ok)?;
        if directory.inode == place.parent_inode {
            Ok((directory, name))
        } else {
            Err(Errno::STALE)
        }
    }

    pub fn redirected<'p>(&self, path: &'p [u8]) -> Cow<'p, [u8]> {
        let rewrite = |Redirect { was, now }: &Redirect| {
            let rest = path.strip_prefix(&was[..])?;
            matches!(rest, [] | [b'/', ..]).then(|| [now, rest].concat())
        };
        self.redirects.iter().find_map(rewrite).map_or(path.into(), Cow::Owned)
    }

    fn find(&mut self, path: &[u8], inode: u64) -> Option<Arc<Directory>> {
        let at = self.kept.iter().position(|kept| kept.inode == inode && kept.path == path)?;
        self.kept[..=at].rotate_right(1);
        Some(self.kept[0].clone())
    }

    fn open(
        &mut self,
        root: &Root,
        parent: &Directory,
        name: &[u8],
        path: Vec<u8>,
    ) -> Io<Arc<Directory>> {
        if path == DIRECTORY.as_bytes() {
            return Ok(self.home(root));
        }
        let file = File::open(&root.disk, parent.fd, name, Open::Lookup)?;
        let directory =
            Directory::new(root, (file.fd, root.disk.stat(file.fd, b"")?), Some(file), path);
        self.kept.retain(|kept| kept.path != directory.path);
        self.kept.truncate(KEPT - 1);
        self.kept.insert(0, directory.clone());
        Ok(directory)
    }
}

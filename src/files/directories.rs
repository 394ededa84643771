//! Open directories, and a few kept for the next operation.

use std::sync::Arc;
use std::vec::Vec;

use smallvec::SmallVec;

use super::inverse::Place;
use super::keys;
use crate::store::disk::{Errno, Fd, File, Io, Open, Stat};
use crate::store::engine::Engine;

const KEPT: usize = 4;

pub(super) struct Directory {
    /// `None` for the root, which the store holds open.
    file: Option<File>,
    pub fd: Fd,
    /// From the root, with no links in it.
    pub path: Vec<u8>,
    pub inode: u64,
    pub device: u64,
    pub mount: u64,
    pub key: u64,
}

impl Directory {
    pub fn path_of(&self, name: &[u8]) -> Vec<u8> {
        [&self.path[..], if self.file.is_some() { &b"/"[..] } else { b"" }, name].concat()
    }

    fn new(engine: &Engine, file: Option<File>, path: Vec<u8>) -> Io<Arc<Self>> {
        let fd = file.as_ref().unwrap_or(&engine.root).fd;
        let stat = engine.disk.stat(fd, b"")?;
        let Stat { inode, device, mount, .. } = stat;
        Ok(Arc::new(Self { file, fd, path, inode, device, mount, key: keys::inode(engine, &stat) }))
    }
}

/// A kept descriptor pins its inode number, so an equal number means the same directory.
#[derive(Default)]
pub(super) struct Directories {
    root: Option<Arc<Directory>>,
    kept: SmallVec<[Arc<Directory>; KEPT]>,
}

impl Directories {
    pub fn root(&mut self, engine: &Engine) -> Io<Arc<Directory>> {
        match &self.root {
            Some(root) => Ok(root.clone()),
            None => Ok(self.root.insert(Directory::new(engine, None, Vec::new())?).clone()),
        }
    }

    /// The directory that `stat` was just taken of.
    pub fn child(
        &mut self,
        engine: &Engine,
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
            None => self.open(engine, parent, name, path),
        }
    }

    /// Follows a path that has no links in it.
    pub fn walk(&mut self, engine: &Engine, path: &[u8]) -> Io<Arc<Directory>> {
        let mut directory = self.root(engine)?;
        for name in path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            directory = self.open(engine, &directory, name, directory.path_of(name))?;
        }
        Ok(directory)
    }

    /// A place's directory and name. `STALE` if another directory now has that path.
    pub fn reach<'a>(
        &mut self,
        engine: &Engine,
        place: &Place<'a>,
    ) -> Io<(Arc<Directory>, &'a [u8])> {
        let (path, name) = place.split();
        let directory =
            self.find(path, place.parent_inode).map_or_else(|| self.walk(engine, path), Ok)?;
        if directory.inode == place.parent_inode {
            Ok((directory, name))
        } else {
            Err(Errno::STALE)
        }
    }

    fn find(&mut self, path: &[u8], inode: u64) -> Option<Arc<Directory>> {
        let at = self.kept.iter().position(|kept| kept.inode == inode && kept.path == path)?;
        self.kept[..=at].rotate_right(1);
        Some(self.kept[0].clone())
    }

    fn open(
        &mut self,
        engine: &Engine,
        parent: &Directory,
        name: &[u8],
        path: Vec<u8>,
    ) -> Io<Arc<Directory>> {
        let file = File::open(&engine.disk, parent.fd, name, Open::Lookup)?;
        let directory = Directory::new(engine, Some(file), path)?;
        self.kept.retain(|kept| kept.path != directory.path);
        self.kept.truncate(KEPT - 1);
        self.kept.insert(0, directory.clone());
        Ok(directory)
    }
}

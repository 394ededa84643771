//! The directory beneath which file operations work, and the store that logs them.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::pages::descriptor::Descriptors;
use super::pages::held::AllHeld;
use crate::os::disk::{Change, Disk, Errno, Fd, Io, Open, Reach, Stat};
use crate::os::error::{Doing, Error, Result};
use crate::os::file::File;
use crate::store::face::Face;

pub(crate) struct Root {
    pub store: Face,
    pub disk: Arc<dyn Disk>,
    pub is_power: bool,
    /// The root itself and `.rescind`, as they were when the store was opened.
    pub top: (Fd, Stat),
    pub home: (Fd, Stat),
    pub born: u64,
    pub descriptors: Descriptors,
    pub held: AllHeld,
    pub is_overlay: bool,
    /// A sync of the whole file system has failed. The lock is held during each.
    pub has_failed_in_bulk: Mutex<bool>,
    /// Absolute, with its links unresolved: callers build paths from this one too.
    path_as_given: Vec<u8>,
}

impl Root {
    pub fn new(store: Face, path: &Path) -> Result<Self> {
        let (home, disk) = (store.home(), store.home().disk.clone());
        Ok(Self {
            is_power: store.is_power(),
            top: (home.root.fd, home.root_stat),
            home: (home.fd, home.stat),
            born: store.born()?,
            descriptors: Descriptors::default(),
            held: AllHeld::default(),
            has_failed_in_bulk: Mutex::new(false),
            is_overlay: disk.is_overlay(home.fd).doing("reading", "")?,
            path_as_given: std::path::absolute(path)
                .unwrap_or_default()
                .into_os_string()
                .into_vec(),
            disk,
            store,
        })
    }

    /// The absolute paths by which it is known.
    pub fn paths(&self) -> [&[u8]; 2] {
        [&self.path_as_given, &self.store.home().root_path]
    }

    pub fn absolute(&self, path: &[u8]) -> PathBuf {
        let (root, path) = (&self.store.home().root_path, &self.store.home().spelled_out(path));
        std::ffi::OsString::from_vec([root.strip_suffix(b"/").unwrap_or(root), b"/", path].concat())
            .into()
    }

    /// Opens a directory in `.rescind`, and makes it if it is missing.
    pub fn own_directory(&self, name: &str) -> Io<File> {
        match self.disk.change(self.home.0, name.as_bytes(), Change::MakeDirectory(0o700)) {
            Ok(()) | Err(Errno::EXIST) => {
                File::open(&self.disk, self.home.0, name.as_bytes(), Open::Read)
            }
            Err(errno) => Err(errno),
        }
    }

    /// Syncs at once, if the store's durability asks for it.
    pub fn sync(&self, fd: Fd) -> Result<()> {
        if self.is_power { self.store.sync(fd, Reach::Inode) } else { Ok(()) }
    }

    /// The same, for a descriptor that only looks names up.
    pub fn sync_directory(&self, dir: Fd) -> Result<()> {
        match self.is_power.then(|| File::open(&self.disk, dir, b"", Open::Read)) {
            Some(Ok(directory)) => self.sync(directory.fd),
            Some(Err(Errno::ACCESS)) => self.store.sync(self.home.0, Reach::FileSystem),
            Some(Err(errno)) => Err(Error::io(errno, "opening a directory to sync it")),
            None => Ok(()),
        }
    }

    /// Whether a file is on the store's own device.
    pub fn is_near(&self, stat: &Stat) -> bool {
        stat.device == self.home.1.device
    }

    /// The stat that a file will keep. On an overlay its first change would copy it up, and so give
    /// it another identity.
    pub fn lasting_stat(&self, dir: Fd, name: &[u8], stat: Stat) -> Io<Stat> {
        if !self.is_overlay {
            return Ok(stat);
        }
        let _ = self.disk.change(dir, name, Change::Modified(stat.modified));
        self.disk.stat(dir, name)
    }
}

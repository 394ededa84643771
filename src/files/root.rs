//! The directory beneath which file operations work, and the store that logs them.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::vec::Vec;

use super::paged::descriptor::Descriptors;
use crate::os::disk::{Change, Disk, Fd, Io, Stat};
use crate::os::error::{Doing, Result};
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
    is_overlay: bool,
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

//! Files and directories that were changed and must be synced before the next step relies on them.

use std::sync::Arc;
use std::vec::Vec;

use smallvec::SmallVec;

use super::pages::descriptor::Descriptor;
use super::paths::directories::Directory;
use super::root::Root;
use crate::os::disk::{Fd, FileType, Open, Reach, Stat};
use crate::os::error::{Error, Result};
use crate::os::file::File;

/// From this many changes, one sync of the file system beats a sync of each file.
pub(super) const BULK: usize = 32;
/// The descriptors kept waiting for a sync.
const MOST_FILES: usize = 8;

struct Changed {
    /// Its device and inode.
    identity: (u64, u64),
    file: File,
    is_hold: bool,
}

#[derive(Default)]
pub(crate) struct Unsynced {
    /// Paged files are synced by their own descriptors, since closing another would drop locks.
    paged: Vec<Arc<Descriptor>>,
    files: SmallVec<[Changed; 3]>,
    /// Too much was changed to sync a file at a time, or a file could not be opened.
    file_system: bool,
    /// Among the changes is one that a later operation's path may depend on.
    pub has_names: bool,
    /// So much is about to change that one sync of the file system is cheaper.
    pub in_bulk: bool,
}

impl Unsynced {
    /// Notes a change to `name` in `dir`, whose stat is `stat`.
    pub fn add(&mut self, root: &Root, dir: Fd, name: &[u8], stat: &Stat) -> Result<()> {
        let can_open = matches!(stat.file_type, FileType::Regular | FileType::Directory);
        self.note(root, (dir, name), (stat.device, stat.inode), can_open, false)
    }

    /// Notes that anything on the store's file system may have changed.
    pub fn add_file_system(&mut self, root: &Root) {
        self.file_system |= root.is_power;
    }

    pub fn add_paged(&mut self, root: &Root, file: &Arc<Descriptor>) {
        if root.is_power && !self.paged.iter().any(|other| Arc::ptr_eq(other, file)) {
            self.paged.push(file.clone());
        }
    }

    /// Notes a change to the entries of a directory.
    pub fn add_directory(&mut self, root: &Root, directory: &Directory) -> Result<()> {
        self.has_names |= root.is_power;
        self.note(
            root,
            (directory.fd, b""),
            (directory.device, directory.inode),
            true,
            directory.is_own(),
        )
    }

    /// The same, for `.rescind`.
    pub fn add_home(&mut self, root: &Root) -> Result<()> {
        self.has_names |= root.is_power;
        self.note(root, (root.home.0, b""), (root.home.1.device, root.home.1.inode), true, true)
    }

    fn note(
        &mut self,
        root: &Root,
        (dir, name): (Fd, &[u8]),
        identity: (u64, u64),
        can_open: bool,
        is_hold: bool,
    ) -> Result<()> {
        if !root.is_power || self.files.iter().any(|changed| changed.identity == identity) {
            return Ok(());
        }
        let is_near = identity.0 == root.home.1.device;
        if is_near && (self.in_bulk || self.file_system) {
            self.file_system = true;
            return Ok(());
        }
        if self.files.len() == MOST_FILES {
            self.sync_files(root)?;
        }
        match can_open.then(|| File::open(&root.disk, dir, name, Open::Read)) {
            Some(Ok(file)) => self.files.push(Changed { identity, file, is_hold }),
            _ if is_near => self.file_system = true,
            _ => {
                let holder = File::open(&root.disk, dir, b"", Open::Read);
                let holder =
                    holder.map_err(|errno| Error::io(errno, "opening a directory to sync it"))?;
                root.store.sync(holder.fd, Reach::FileSystem)?;
            }
        }
        Ok(())
    }

    /// For a commit: a move is durable with either of its directories, and nothing in the hold will
    /// be needed.
    pub fn forget_hold(&mut self) {
        self.files.retain(|changed| !changed.is_hold);
    }

    pub fn sync(&mut self, root: &Root) -> Result<()> {
        if self.file_system {
            root.store.sync(root.home.0, Reach::FileSystem)?;
            self.files.retain(|changed| changed.identity.0 != root.home.1.device);
        }
        (self.file_system, self.has_names) = (false, false);
        self.paged.drain(..).try_for_each(|paged| root.store.sync(paged.fd(), Reach::Data))?;
        self.sync_files(root)
    }

    fn sync_files(&mut self, root: &Root) -> Result<()> {
        self.files.drain(..).try_for_each(|changed| root.store.sync(changed.file.fd, Reach::Inode))
    }
}

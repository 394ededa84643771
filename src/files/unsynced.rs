//! Files and directories that were changed and must be synced before the next step relies on them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::vec::Vec;

use smallvec::SmallVec;

use super::inventory::LIST;
use super::pages::descriptor::Descriptor;
use super::paths::directories::{Directories, Directory};
use super::records::place::Place;
use super::root::Root;
use super::walk::walk;
use crate::os::disk::{Errno, Fd, FileType, Io, Open, Reach, Stat};
use crate::os::error::{Error, Result};
use crate::os::file::File;
use crate::os::{locked, memory};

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
    /// The paths of the files and trees that are left to that.
    in_file_system: BTreeSet<Vec<u8>>,
    /// Among the changes is one that a later operation's path may depend on.
    pub has_names: bool,
    /// So much is about to change that one sync of the file system is cheaper.
    pub in_bulk: bool,
}

impl Unsynced {
    /// Notes a change to `name` in `dir`, whose stat is `stat`.
    pub fn add(&mut self, root: &Root, dir: &Directory, name: &[u8], stat: &Stat) -> Result<()> {
        let can_open = matches!(stat.file_type, FileType::Regular | FileType::Directory);
        self.note(root, (dir.fd, name), (stat.device, stat.inode), can_open, false)?;
        if self.file_system && stat.file_type == FileType::Regular && root.is_near(stat) {
            self.leave_to_file_system(dir.path_of(name))?;
        }
        Ok(())
    }

    /// Notes a staged tree, with all that it holds and its inventory.
    pub fn add_tree(&mut self, root: &Root, path: &[u8]) -> Result<()> {
        self.file_system |= root.is_power;
        let paths = [path.to_vec(), [path, LIST].concat()].into_iter().filter(|_| root.is_power);
        paths.into_iter().try_for_each(|path| self.leave_to_file_system(path))
    }

    fn leave_to_file_system(&mut self, path: Vec<u8>) -> Result<()> {
        if self.in_file_system.len() % 256 == 255 {
            memory::ask(0)?;
        }
        self.in_file_system.insert(path);
        Ok(())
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
            self.sync_file_system(root)?;
        }
        (self.file_system, self.has_names) = (false, false);
        self.paged.drain(..).try_for_each(|paged| root.store.sync(paged.fd(), Reach::Data))?;
        self.sync_files(root)
    }

    /// The call reports any program's failed write, and only to the first of this process's threads
    /// that makes it. On an overlay it reports none. Each file then has to answer for itself.
    fn sync_file_system(&mut self, root: &Root) -> Result<()> {
        let (paths, mut has_failed) =
            (std::mem::take(&mut self.in_file_system), locked(&root.has_failed_in_bulk));
        let fails = root.store.try_to_sync(root.home.0, Reach::FileSystem).is_err();
        *has_failed |= fails;
        if !*has_failed && !root.is_overlay {
            self.files.retain(|changed| changed.identity.0 != root.home.1.device);
            return Ok(());
        }
        let is_suspect = *has_failed;
        drop(has_failed);
        let mut directories = Directories::default();
        for path in paths {
            match sync_each(root, &mut directories, &path) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(Errno::ACCESS) if !is_suspect => {}
                Err(errno) => return Err(root.store.fail_sync(errno).in_file(path)),
            }
        }
        if fails { root.store.sync(root.home.0, Reach::FileSystem) } else { Ok(()) }
    }

    fn sync_files(&mut self, root: &Root) -> Result<()> {
        self.files.drain(..).try_for_each(|changed| root.store.sync(changed.file.fd, Reach::Inode))
    }
}

/// Syncs the file at a path, or each one beneath it.
fn sync_each(root: &Root, directories: &mut Directories, path: &[u8]) -> Io<()> {
    let (above, name) = Place { parent_inode: 0, path }.split();
    let mut synced = Ok(());
    let walked = walk(root, (directories.walk(root, above)?.fd, name), |visit| {
        let file_type = root.disk.stat(visit.dir, visit.name)?.file_type;
        if file_type == FileType::Regular {
            let file = File::open(&root.disk, visit.dir, visit.name, Open::Read)?;
            synced = synced.and_then(|()| root.store.try_to_sync(file.fd, Reach::Data));
        }
        Ok(file_type == FileType::Directory)
    });
    synced.and(walked)
}

//! Files and directories that were changed and must be synced before the next step relies on them.

use smallvec::SmallVec;

use super::disk::{Fd, File, FileType, Open, Reach, Stat};
use super::engine::Engine;
use super::error::{Error, Result};

/// The descriptors kept waiting for a sync.
const MOST_FILES: usize = 8;

#[derive(Default)]
pub(crate) struct Unsynced {
    files: SmallVec<[((u64, u64), File); 2]>,
    /// Too much was changed to sync a file at a time, or a file could not be opened.
    file_system: bool,
    /// Among the changes is one that a later operation's path may depend on.
    pub has_names: bool,
    /// So much is about to change that one sync of the file system is cheaper.
    pub in_bulk: bool,
}

impl Unsynced {
    /// Notes a change to `name` in `dir`, whose stat is `stat`.
    pub fn add(&mut self, engine: &Engine, dir: Fd, name: &[u8], stat: &Stat) -> Result<()> {
        let identity = (stat.device, stat.inode);
        if !engine.is_power || self.files.iter().any(|(held, _)| *held == identity) {
            return Ok(());
        }
        let is_near = stat.device == engine.device;
        if is_near && (self.in_bulk || self.file_system) {
            self.file_system = true;
            return Ok(());
        }
        if self.files.len() == MOST_FILES {
            self.sync_files(engine)?;
        }
        let can_open = matches!(stat.file_type, FileType::Regular | FileType::Directory);
        match can_open.then(|| File::open(&engine.disk, dir, name, Open::Read)) {
            Some(Ok(file)) => self.files.push((identity, file)),
            _ if is_near => self.file_system = true,
            _ => {
                let holder = File::open(&engine.disk, dir, b"", Open::Read);
                let holder =
                    holder.map_err(|errno| Error::io(errno, "opening a directory to sync it"))?;
                engine.sync(holder.fd, Reach::FileSystem)?;
            }
        }
        Ok(())
    }

    /// Notes a change to the entries of a directory.
    pub fn add_directory(&mut self, engine: &Engine, dir: Fd) -> Result<()> {
        if !engine.is_power {
            return Ok(());
        }
        self.has_names = true;
        let stat = engine
            .disk
            .stat(dir, b"")
            .map_err(|errno| Error::io(errno, "reading a directory to sync it"))?;
        self.add(engine, dir, b"", &stat)
    }

    #[inline]
    pub fn sync(&mut self, engine: &Engine) -> Result<()> {
        if self.file_system {
            engine.sync(engine.home.fd, Reach::FileSystem)?;
            self.files.retain(|((device, _), _)| *device != engine.device);
        }
        (self.file_system, self.has_names) = (false, false);
        self.sync_files(engine)
    }

    #[inline]
    fn sync_files(&mut self, engine: &Engine) -> Result<()> {
        self.files.drain(..).try_for_each(|(_, file)| engine.sync(file.fd, Reach::Inode))
    }
}

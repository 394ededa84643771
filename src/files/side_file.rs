//! Side files: the small files in `.rescind` that help undo, such as detours and inventories.
//! 1. One is replaced in a single step, so a reader finds all of the old or all of the new.
//! 2. Once it is durable it gets the sticky bit, which means nothing else on a file.
//! 3. Without that bit its writer may have died before a sync, or met a sync that failed. Whoever
//!    needs it to last then writes it again before believing it.

use std::vec::Vec;

use super::root::Root;
use crate::os::disk::{Change, Errno, Fd, Io, Open, if_there};
use crate::os::error::{Error, Result};
use crate::os::file::File;

const DURABLE: u32 = 0o1000;

/// It has one writer at a time, and lies in `.rescind` or in a directory there.
pub(crate) struct SideFile<'a> {
    root: &'a Root,
    dir: Fd,
    name: &'a [u8],
}

fn failed(errno: Errno) -> Error {
    Error::io(errno, "using a side file in .rescind")
}

impl<'a> SideFile<'a> {
    pub fn at(root: &'a Root, dir: Fd, name: &'a [u8]) -> Self {
        Self { root, dir, name }
    }

    pub fn open(&self, how: Open) -> Io<File> {
        File::open(&self.root.disk, self.dir, self.name, how)
    }

    /// A missing file is empty.
    pub fn read(&self) -> Result<Vec<u8>> {
        let file = if_there(self.open(Open::Read)).map_err(failed)?;
        file.map_or(Ok(Vec::new()), |file| file.read_all().map_err(failed))
    }

    /// Gives only what a power cut cannot take back.
    pub fn read_durably(&self) -> Result<Vec<u8>> {
        let stat = if_there(self.root.disk.stat(self.dir, self.name)).map_err(failed)?;
        let Some(stat) = stat else { return Ok(Vec::new()) };
        let bytes = if stat.size_bytes == 0 { Vec::new() } else { self.read()? };
        if self.root.is_power && stat.mode & DURABLE == 0 {
            match self.write_durably(&[&bytes]) {
                // Undo must go on with a full disk, and the same bytes can go where they are.
                Err(error) if error.is_lack_of_space() => {
                    let file = self.open(Open::Write).map_err(failed)?;
                    file.write(0, &bytes).map_err(failed)?;
                    self.root.sync(file.fd).and_then(|()| self.sync_name(&file))?
                }
                written => written?,
            }
        }
        Ok(bytes)
    }

    /// For a list whose end may be lost. It is not synced.
    pub fn append(&self, bytes: &[u8]) -> Io<()> {
        let file = self.open(Open::Create)?;
        let end = file.size_bytes()?;
        file.write(end, bytes).inspect_err(|_| _ = file.set_size(end))
    }

    /// It is not yet synced.
    pub fn write(&self, parts: &[&[u8]]) -> Result<File> {
        self.replace(parts, |_| Ok(()))
    }

    pub fn write_durably(&self, parts: &[&[u8]]) -> Result<()> {
        self.write_durably_after(parts, None)
    }

    /// Makes a directory durable before the file takes its name. Coming after the sync of the
    /// file's bytes, that costs next to nothing on a file system with a journal.
    pub fn write_durably_after(&self, parts: &[&[u8]], directory: Option<Fd>) -> Result<()> {
        let sync = |file: &File| {
            if parts.iter().any(|part| !part.is_empty()) {
                self.root.sync(file.fd)?;
            }
            directory.map_or(Ok(()), |directory| self.root.sync_directory(directory))
        };
        self.sync_name(&self.replace(parts, sync)?)
    }

    fn replace(&self, parts: &[&[u8]], sync: impl FnOnce(&File) -> Result<()>) -> Result<File> {
        let (&Self { root, dir, name }, new) = (self, [self.name, b".new"].concat());
        // One that is left over may be the last durable version, so it is never written to.
        let discard = || root.disk.change(dir, &new, Change::Unlink);
        if_there(discard()).map_err(failed)?;
        let file = File::open(&root.disk, dir, &new, Open::Create).map_err(failed)?;
        let write = |end, part: &&[u8]| file.write(end, part).map(|()| end + part.len() as u64);
        let placed = parts.iter().try_fold(0, write).map_err(failed).and_then(|_| {
            sync(&file)?;
            match root.disk.change(dir, name, Change::MoveFrom(dir, &new)) {
                Err(Errno::EXIST) => root.disk.change(dir, name, Change::ExchangeWith(dir, &new)),
                moved => moved,
            }
            .map_err(failed)
        });
        let _ = discard();
        placed.map(|()| file)
    }

    fn sync_name(&self, file: &File) -> Result<()> {
        let root = self.root;
        if self.dir != root.home.0 {
            root.sync_directory(self.dir)?;
        }
        root.sync(root.home.0)?;
        // If this fails or is lost, the file is only written once more.
        let _ =
            root.is_power.then(|| root.disk.change(file.fd, b"", Change::Mode(DURABLE | 0o600)));
        Ok(())
    }
}

//! Descriptors and mappings that close themselves.

use std::ptr::NonNull;
use std::sync::Arc;
use std::vec::Vec;

use super::disk::{Disk, Errno, Fd, Io, Open};
use super::memory;

/// An open descriptor.
pub(crate) struct File {
    disk: Arc<dyn Disk>,
    pub fd: Fd,
}

impl File {
    pub fn open(disk: &Arc<dyn Disk>, dir: Fd, name: &[u8], how: Open) -> Io<Self> {
        Ok(Self::own(disk, disk.open(dir, name, how)?))
    }

    pub fn own(disk: &Arc<dyn Disk>, fd: Fd) -> Self {
        Self { disk: disk.clone(), fd }
    }

    pub fn size_bytes(&self) -> Io<u64> {
        Ok(self.disk.stat(self.fd, b"")?.size_bytes)
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> Io<usize> {
        self.disk.read(self.fd, offset, into)
    }

    pub fn read_all(&self) -> Io<Vec<u8>> {
        let mut bytes = memory::filled(0, self.size_bytes()? as usize).map_err(|_| Errno::NOMEM)?;
        let count = self.read(0, &mut bytes)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    /// The names in a directory.
    pub fn names(&self) -> Io<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        self.disk.list(self.fd, b"", &mut |name| {
            names.push(name.to_vec());
            true
        })?;
        Ok(names)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Io<()> {
        self.disk.write(self.fd, offset, bytes)
    }

    /// Puts old bytes back. Zeros that were read from a hole would take space, though the change may
    /// never have, so on a full disk it writes only the sectors that differ.
    pub fn write_back(&self, mut offset: u64, mut bytes: &[u8]) -> Io<()> {
        match self.write(offset, bytes) {
            Err(Errno::NOSPC | Errno::DQUOT) => {}
            written => return written,
        }
        let mut sector = [0; 512];
        while let Some(old @ [_, ..]) =
            bytes.split_off(..bytes.len().min(512 - offset as usize % 512))
        {
            let count = self.read(offset, &mut sector[..old.len()])?;
            if sector[..count] != *old {
                self.write(offset, old)?;
            }
            offset += old.len() as u64;
        }
        Ok(())
    }

    pub fn set_size(&self, size_bytes: u64) -> Io<()> {
        self.disk.set_size(self.fd, size_bytes)
    }

    pub fn allocate(&self, offset: u64, size_bytes: u64) -> Io<()> {
        self.disk.allocate(self.fd, offset, size_bytes)
    }

    /// Grows the file to hold a range, and readies that for writes through a mapping. On a full disk
    /// one to a hole, or to a block that a copy shares, would be a SIGBUS.
    pub fn reserve(&self, offset: u64, size_bytes: u64) -> Io<()> {
        self.disk.unshare(self.fd, offset, size_bytes)?;
        self.allocate(offset, size_bytes)
    }

    /// The same for a range that was reserved before: a copy may have holes there, or share it.
    /// Says whether a later copy could share it again.
    pub fn claim(&self, offset: u64, size_bytes: u64) -> Io<bool> {
        let may_share = size_bytes != 0 && self.disk.unshare(self.fd, offset, size_bytes)?;
        // Allocating needlessly would make the next sync wait for the file system's journal.
        let stat = self.disk.stat(self.fd, b"")?;
        let is_whole = stat.allocated_bytes >= stat.size_bytes.max(offset + size_bytes)
            && stat.size_bytes >= offset + size_bytes;
        if !is_whole && size_bytes != 0 {
            self.allocate(offset, size_bytes)?;
        }
        Ok(may_share)
    }

    /// See [`Disk::write_in_place`].
    pub fn write_in_place(&self) -> Option<bool> {
        self.disk.write_in_place(self.fd)
    }

    /// Cuts the file, if it is longer.
    pub fn shorten(&self, size_bytes: u64) -> Io<()> {
        if self.size_bytes()? > size_bytes { self.set_size(size_bytes) } else { Ok(()) }
    }

    /// Makes a range zeros, and keeps its blocks. It writes only as much as it must.
    pub fn wipe(&self, mut offset: u64, end: u64) -> Io<()> {
        const STEP: usize = 4096;
        let mut buffer = std::vec![0; end.saturating_sub(offset).min(64 << 10) as usize];
        while offset < end {
            let wanted = buffer.len().min((end - offset) as usize);
            let read = self.read(offset, &mut buffer[..wanted])?;
            let last =
                buffer[..read].chunks(STEP).rposition(|part| *part != [0; STEP][..part.len()]);
            if let Some(last) = last {
                let used = &mut buffer[..read.min((last + 1) * STEP)];
                used.fill(0);
                self.write(offset, used)?;
            }
            offset += wanted as u64;
        }
        Ok(())
    }

    pub fn punch(&self, offset: u64, size_bytes: u64) -> Io<()> {
        self.disk.punch(self.fd, offset, size_bytes)
    }

    /// Whether anyone may have a lock on any part, other than through this descriptor.
    pub fn is_locked(&self) -> bool {
        self.disk.is_locked(self.fd, 0, i64::MAX as u64) == Ok(true)
    }

    pub fn map(&self, offset: u64, size_bytes: usize) -> Io<Mapping> {
        let base = self.disk.map(self.fd, offset, size_bytes)?;
        Ok(Mapping { disk: self.disk.clone(), base, size_bytes })
    }

    /// Writes a range over itself. After a failed sync the kernel may hold pages as clean that
    /// never reached the disk; this makes the next sync write them.
    pub fn rewrite(&self, mut offset: u64, end: u64) -> Io<()> {
        let mut buffer = std::vec![0; end.saturating_sub(offset).min(64 << 10) as usize];
        while offset < end {
            let wanted = buffer.len().min((end - offset) as usize);
            let read = self.disk.read(self.fd, offset, &mut buffer[..wanted])?;
            self.disk.write(self.fd, offset, &buffer[..read])?;
            offset += wanted as u64;
        }
        Ok(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.disk.close(self.fd);
    }
}

pub(crate) struct Mapping {
    disk: Arc<dyn Disk>,
    base: NonNull<u8>,
    size_bytes: usize,
}

// SAFETY: a mapping is only an address; whoever dereferences it answers for that.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range came from `map`, and every reference into it borrows this value.
        unsafe { self.disk.unmap(self.base, self.size_bytes) };
    }
}

//! A paged file's bytes as its engine knows them, whether or not its guard is up.
//! 1. The guard is read and written only under the file's latch, and each change is one write.
//! 2. A guarded file of less than a sector is empty.

use std::sync::Arc;

use super::descriptor::Descriptor;
use super::record::{Guard, SECTOR_BYTES, Shape, Token};
use crate::ErrorKind;
use crate::files::evidence::{Doubt, nanoseconds};
use crate::files::paths::keys;
use crate::files::root::Root;
use crate::os::disk::{Errno, Io, Reach};
use crate::os::error::{Error, Result};

pub(crate) fn failed(errno: Errno) -> Error {
    Error::io(errno, "")
}

/// A guarded file's first sector, as it is on the disk.
pub(crate) struct Start {
    guard: Guard,
    bytes: [u8; SECTOR_BYTES],
    length: usize,
}

impl Start {
    pub fn token(&self) -> Option<Token> {
        self.guard.token(&self.bytes)
    }

    /// Whether the file is empty but for a guard, which a power cut may have left as zeros.
    fn is_stub(&self) -> bool {
        self.length == self.guard.end()
            && (self.token().is_some() || self.bytes == [0; SECTOR_BYTES])
    }

    pub fn check_size(&self) -> Result<()> {
        if self.is_stub() { Ok(()) } else { check_guarded_size(self.length as u64) }
    }
}

pub(crate) fn check_guarded_size(size_bytes: u64) -> Result<()> {
    if (1..SECTOR_BYTES as u64).contains(&size_bytes) {
        return Err(Error::new(
            ErrorKind::Argument,
            "a guarded file is empty, or has at least 512 bytes",
        ));
    }
    Ok(())
}

#[derive(Clone)]
pub(crate) struct PagedFile {
    pub descriptor: Arc<Descriptor>,
    /// That of its inode.
    pub key: u64,
    pub shape: Shape,
}

impl PagedFile {
    pub fn new(root: &Root, descriptor: Arc<Descriptor>, shape: Shape) -> Self {
        Self { key: keys::inode(root, &descriptor.stat), descriptor, shape }
    }

    pub fn page_key(&self, number: u64) -> u64 {
        keys::page(self.key, self.shape.page_bytes, number)
    }

    pub fn size_key(&self) -> u64 {
        keys::size(self.key)
    }

    /// `None` if the file has no guard to raise. The caller holds the latch.
    pub fn start(&self) -> Result<Option<Start>> {
        let Some(guard) = self.shape.guard else { return Ok(None) };
        let mut bytes = [0; SECTOR_BYTES];
        let length = self.descriptor.file().read(0, &mut bytes).map_err(failed)?;
        Ok(Some(Start { guard, bytes, length }))
    }

    /// Whether undo with this token is the file's own.
    pub fn answers_to(&self, root: &Root, token: &Token) -> Result<bool> {
        let _latch = self.shape.guard.map(|_| root.store.latch(self.key)).transpose()?;
        Ok(self.start()?.is_none_or(|start| start.token().as_ref() == Some(token)))
    }

    /// Not yet durably. The caller has a share.
    pub fn raise(&self, root: &Root, token: &Token) -> Result<()> {
        let _latch = root.store.latch(self.key)?;
        let Some(mut start) = self.start()? else { return Ok(()) };
        match start.token() {
            Some(raised) if raised == *token => Ok(()),
            Some(_) => {
                Err(Error::new(ErrorKind::Unrestored, "another program has replaced the file"))
            }
            None => {
                start.guard.raise(&mut start.bytes, token)?;
                self.descriptor.file().write(0, &start.bytes[..start.guard.end()]).map_err(failed)
            }
        }
    }

    /// Not yet durably. Leaves another token's guard alone. The caller holds the latch.
    pub fn lift(&self, token: &Token) -> Result<()> {
        let (file, Some(mut start)) = (self.descriptor.file(), self.start()?) else {
            return Ok(());
        };
        match start.token() {
            Some(raised) if raised != *token => Ok(()),
            _ if start.is_stub() => file.set_size(0),
            None => Ok(()),
            Some(_) => {
                start.guard.lift(&mut start.bytes);
                file.write(0, &start.bytes[..start.guard.end()])
            }
        }
        .map_err(failed)
    }

    pub fn size_bytes(&self) -> Result<u64> {
        let size_bytes = self.descriptor.file().size_bytes().map_err(failed)?;
        Ok(if self.shape.guard.is_some() && size_bytes < SECTOR_BYTES as u64 {
            0
        } else {
            size_bytes
        })
    }

    /// Short only at the end of the file.
    pub fn read(&self, root: &Root, offset: u64, into: &mut [u8]) -> Result<usize> {
        let file = self.descriptor.file();
        let Some(guard) = self.shape.guard.filter(|_| offset < SECTOR_BYTES as u64) else {
            return file.read(offset, into).map_err(failed);
        };
        if offset != 0 || into.len() < SECTOR_BYTES {
            let (offset, end) = (offset as usize, offset as usize + into.len());
            let mut whole = std::vec![0; end.max(SECTOR_BYTES)];
            let count = self.read(root, 0, &mut whole)?.min(end).saturating_sub(offset);
            into[..count].copy_from_slice(&whole[offset..][..count]);
            return Ok(count);
        }
        let _latch = root.store.latch(self.key)?;
        match file.read(0, into).map_err(failed)? {
            ..SECTOR_BYTES => Ok(0),
            count => Ok((guard.lift(into), count).1),
        }
    }

    /// The guard is up, with this token.
    pub fn write(&self, root: &Root, token: &Token, offset: u64, bytes: &[u8]) -> Result<()> {
        let file = self.descriptor.file();
        let Some(guard) = self.shape.guard.filter(|guard| offset < guard.end() as u64) else {
            return self.noting(root, || file.write_back(offset, bytes));
        };
        let (offset, end) = (offset as usize, offset as usize + bytes.len());
        let (_latch, mut whole) = (root.store.latch(self.key)?, std::vec![0; end.max(guard.end())]);
        if offset != 0 || end < guard.end() {
            file.read(0, &mut whole[..guard.end()]).map_err(failed)?;
            guard.lift(&mut whole);
        }
        whole[offset..end].copy_from_slice(bytes);
        guard.raise(&mut whole, token)?;
        file.write_back(0, &whole).map_err(failed)
    }

    /// The guard is up, with this token.
    pub fn set_size(&self, root: &Root, token: &Token, size_bytes: u64) -> Result<()> {
        let file = self.descriptor.file();
        match self.shape.guard.filter(|_| size_bytes == 0) {
            None => self.noting(root, || file.set_size(size_bytes)),
            Some(guard) => {
                self.write(root, token, 0, &[0; SECTOR_BYTES][..guard.end()])?;
                file.set_size(guard.end() as u64).map_err(failed)
            }
        }
    }

    /// With no guard, only the time of a write says whose it is.
    fn noting(&self, root: &Root, write: impl FnOnce() -> Io<()>) -> Result<()> {
        if self.shape.guard.is_some() {
            return write().map_err(failed);
        }
        let writes = root.store.writes();
        let (underway, written) = (writes.begin(self.key, root.disk.now()), write());
        writes.note_pages(self.key, &*root.disk);
        underway.end();
        written.map_err(failed)
    }

    /// The token of a new share, if it has no guard: its time, and the earliest that it can come to have.
    pub fn times(&self, root: &Root) -> Result<Token> {
        let now = root.disk.now();
        let stat = root.disk.stat(self.descriptor.fd(), b"").map_err(failed)?;
        root.store.writes().note_pages(self.key, &*root.disk);
        let time = nanoseconds(stat.modified);
        Ok(zerocopy::transmute!([time, time.min(now).max(1)]))
    }

    /// Whether another program has written to a file with no guard, since the store last did.
    pub fn is_overwritten(&self, doubt: Doubt<'_>, token: &Token) -> Result<bool> {
        let (root, [first, earliest]): (_, [u64; 2]) = (doubt.root, zerocopy::transmute!(*token));
        // Release 0.2 noted no times.
        if self.shape.guard.is_some() || earliest == 0 {
            return Ok(false);
        }
        let stat = root.disk.stat(self.descriptor.fd(), b"").map_err(failed)?;
        let (time, latest) = (nanoseconds(stat.modified), root.store.writes().latest(self.key));
        let is_own =
            time == first || doubt.stamp().is_on(&stat) || (earliest..=latest).contains(&time);
        Ok(!(is_own || stat.changed <= latest || time < doubt.copied()))
    }

    pub fn sync(&self, root: &Root) -> Result<()> {
        if root.is_power { root.store.sync(self.descriptor.fd(), Reach::Data) } else { Ok(()) }
    }
}

//! A paged file, as its user sees it.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use super::file::PagedFile;
use super::opening;
use super::reading::{Reading, View};
use super::record::{Guard, SECTOR_BYTES, Shape};
use super::writing::Writing;
use crate::ErrorKind;
use crate::files::operations::operation::DEFAULT_MODE;
use crate::files::operations::round::Work;
use crate::os::disk::Errno;
use crate::os::error::{Error, Result};
use crate::store::{Store, Transaction};

/// The file at one path. Threads may share it, and it keeps the store's files open while it lives.
///
/// Offsets and sizes are in bytes, and need not fall on a page's edge. As with a plain file, keep
/// readers of [`View::Latest`] off a page while it is being written.
#[derive(Clone)]
pub struct Pages(Arc<Inner>);

struct Inner {
    store: Store,
    path: Arc<[u8]>,
    shape: Shape,
    /// What the path led to, and the store's count of releases before that was looked up.
    file: RwLock<(PagedFile, u64)>,
}

/// Paged files: see the [module](crate::pages).
impl Store {
    /// Opens a paged file, and makes an empty one if there is none. All who have a file open at one
    /// time give the same `page_bytes` and `guard`.
    ///
    /// With a guard, the file bears a mark from before its first change until nothing is pending on
    /// it, so that other programs can tell. Undo is then applied only to a file that bears its mark,
    /// and is otherwise set aside.
    ///
    /// # Errors
    /// Those of a file operation. `Unrestored` for a copy that was taken while its guard was up.
    pub fn pages(
        &self,
        path: impl AsRef<Path>,
        page_bytes: usize,
        guard: Option<Guard>,
    ) -> Result<Pages> {
        let (path, shape) = (path.as_ref(), Shape::new(page_bytes, guard)?);
        let (files, bytes) = (self.pieces(), path.as_os_str().as_bytes());
        let open = || {
            let releases = files.root.store.releases();
            Ok::<_, Error>((opening::open(files.site()?, bytes, shape)?, releases))
        };
        let create = || {
            let mut transaction = self.begin()?;
            match transaction.create(path, b"", DEFAULT_MODE) {
                Err(error) if error.is(Errno::EXIST) => Ok(()),
                created => created.and_then(|()| transaction.commit()),
            }
        };
        let file = match open() {
            Err(error) if error.is(Errno::NOENT) => create().and_then(|()| open()),
            file => file,
        };
        let file = file.map_err(|error| error.in_file(bytes))?.into();
        Ok(Pages(Arc::new(Inner { store: self.for_task(), path: bytes.into(), shape, file })))
    }
}

fn check_range(offset: u64, size_bytes: usize) -> Result<()> {
    match offset.checked_add(size_bytes as u64) {
        Some(..0x4000_0000_0000_0000) => Ok(()),
        _ => Err(Error::new(ErrorKind::Limit, "a paged file has fewer than 2^62 bytes")),
    }
}

impl Pages {
    /// The size of a page.
    pub fn page_bytes(&self) -> usize {
        self.0.shape.page_bytes as usize
    }

    /// Returns how many bytes it read, which is short only at the end of the file. It never waits for
    /// the drain.
    ///
    /// # Errors
    /// `Io`; `Unrestored` if a file operation on it could not be undone; `Conflict` if the view leaves
    /// out a transaction that has done a file operation on it.
    pub fn read(&self, view: View, offset: u64, into: &mut [u8]) -> Result<usize> {
        check_range(offset, into.len())?;
        let (page_bytes, mut done) = (self.0.shape.page_bytes, 0);
        while done < into.len() {
            let at = offset + done as u64;
            let length = (into.len() - done).min((page_bytes - at % page_bytes) as usize);
            let part = &mut into[done..][..length];
            let count =
                self.look(view, at < SECTOR_BYTES as u64, |reading| reading.read(at, part))?;
            done += count;
            if count < length {
                break;
            }
        }
        Ok(done)
    }

    /// The size, as [`read`](Self::read) finds it.
    pub fn size_bytes(&self, view: View) -> Result<u64> {
        self.look(view, true, |reading| reading.size_bytes())
    }

    /// Takes the pages and writes to them. Beyond the end of the file it takes the size too.
    ///
    /// # Errors
    /// Those of a file operation. After `Io` from the file itself, the transaction can only roll back.
    pub fn write(&self, transaction: &mut Transaction, offset: u64, bytes: &[u8]) -> Result<()> {
        check_range(offset, bytes.len())?;
        self.change(transaction, |writing| {
            if bytes.is_empty() { Ok(()) } else { writing.write(offset, bytes) }
        })
    }

    /// Takes the size and the pages that are cut off, and shrinks the file or extends it with zeros.
    pub fn resize(&self, transaction: &mut Transaction, size_bytes: u64) -> Result<()> {
        check_range(size_bytes, 0)?;
        self.change(transaction, |writing| writing.resize(size_bytes))
    }

    fn change(
        &self,
        transaction: &mut Transaction,
        change: impl FnOnce(&mut Writing<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        let Inner { store, path, shape, .. } = &*self.0;
        let changed = transaction.with_pieces(|pieces, writer, session| {
            if !std::ptr::eq(pieces, store.pieces()) {
                let cause =
                    "the transaction and the paged file come from different opens of a store";
                return Err(Error::new(ErrorKind::Argument, cause));
            }
            writer.check_usable()?;
            let (site, files) = (pieces.site()?, session.files.get_or_insert_default());
            let work = &mut Work { site, writer, session: files };
            session.pages.get_or_insert_default().change(work, (path, *shape), change)
        });
        changed.map_err(|error| error.in_file(path))
    }

    /// Looks until nothing has changed meanwhile. `is_at_guard` also finds out a copy that has been
    /// written over the file.
    fn look<T>(
        &self,
        view: View,
        is_at_guard: bool,
        mut look: impl FnMut(Reading<'_>) -> Result<T>,
    ) -> Result<T> {
        let Inner { store, path, shape, file } = &*self.0;
        let files = store.pieces();
        let counts = || (files.root.store.releases(), files.root.held.releases());
        let mut attempt = || loop {
            let (site, before) = (files.site()?, counts());
            let (mut current, seen) = file.read().unwrap_or_else(PoisonError::into_inner).clone();
            let owner = site.owner(current.key, None)?.map(|(owner, _)| owner);
            if seen != before.0 || owner.is_some() || (is_at_guard && shape.guard.is_some()) {
                current = opening::open(site, path, *shape)?;
                *file.write().unwrap_or_else(PoisonError::into_inner) = (current.clone(), before.0);
            }
            if let Some(owner) = owner.filter(|owner| !view.shows(owner.xid) && !owner.is_aborted) {
                let cause = std::format!("transaction {} owns the whole file", owner.xid);
                return Err(Error::new(ErrorKind::Conflict, cause).owned_by(owner.xid));
            }
            let found = look(Reading { site, file: &current, view })?;
            if counts() == before {
                return Ok(found);
            }
        };
        attempt().map_err(|error| error.in_file(path))
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pages").field(&format_args!("{}", self.0.path.escape_ascii())).finish()
    }
}

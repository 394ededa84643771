//! All that undoing a chain does to the files: applying inverses, clearing their way, giving up on
//! them, and making that durable. It knows nothing of their order.

use std::format;
use std::sync::Arc;
use std::vec::Vec;

use super::restore::{self, Obstacle};
use crate::files::copies::origin::Site;
use crate::files::kept::Keeper;
use crate::files::pages::undo::PageUndo;
use crate::files::paths::directories::{Directories, Directory, Redirect};
use crate::files::records::inverse::{Identity, Inverse, Place, Value};
use crate::files::records::payload::FINGERPRINT;
use crate::files::unsynced::Unsynced;
use crate::os::disk::{Change, Errno, FileType, Open, Stat};
use crate::os::error::{Error, Result};
use crate::os::file::File;
use crate::undo::Record;

pub(super) struct Restorer<'r> {
    site: Site<'r>,
    directories: Directories,
    unsynced: Unsynced,
    pages: PageUndo,
    keeper: Keeper<'r>,
    /// The places in the hold of the new files that the round has taken back.
    litter: Vec<(u64, Vec<u8>)>,
    /// The round has taken a staged tree back.
    has_tree: bool,
}

impl<'r> Restorer<'r> {
    pub fn new(site: Site<'r>, xid: u64) -> Self {
        let (directories, unsynced, pages, litter, has_tree) = Default::default();
        let keeper = Keeper::new(site.root, xid);
        Self { site, directories, unsynced, pages, keeper, litter, has_tree }
    }

    /// Says where the directories of the next record's paths are now.
    pub fn redirect(&mut self, redirects: Vec<Redirect>) {
        self.directories.redirects = redirects;
    }

    pub fn set_in_bulk(&mut self, in_bulk: bool) {
        self.unsynced.in_bulk = in_bulk;
    }

    /// The file at a place and its directory, if it can be reached.
    pub fn file_at(&mut self, place: &Place<'_>) -> Option<(Stat, Identity, Arc<Directory>)> {
        let (disk, (parent, name)) =
            (&*self.site.root.disk, self.directories.reach(self.site.root, place).ok()?);
        let stat = disk.stat(parent.fd, name).ok()?;
        Some((stat, Identity::of(disk, parent.fd, name, &stat), parent))
    }

    pub fn apply(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        is_aborted: bool,
    ) -> Result<()> {
        let Self { site, directories, unsynced, pages, keeper, .. } = self;
        if let Inverse::Paged(paged) = inverse {
            let paged = (paged, record.links().first() == Some(&0));
            return pages.restore(*site, directories, unsynced, paged, is_aborted);
        }
        if let fingerprint @ 1.. = record.offset() & FINGERPRINT
            && let Some(changed) =
                Obstacle::if_changed(site.root, directories, inverse, fingerprint)?
        {
            changed.set_aside(site.root, keeper, unsynced)?;
        }
        restore::restore(site.root, directories, unsynced, inverse)
    }

    pub fn obstacle<'a>(&mut self, inverse: &Inverse<'a>) -> Option<Obstacle<'a>> {
        Obstacle::of(self.site.root, &mut self.directories, inverse)
    }

    pub fn set_aside(&mut self, obstacle: &Obstacle<'_>) -> Result<()> {
        obstacle.set_aside(self.site.root, &mut self.keeper, &mut self.unsynced)
    }

    /// Keeps what an inverse would have put back, and fails unless it could. `asked` is the path that
    /// a caller has given up on, and that caller's keeper.
    pub fn give_up(
        &mut self,
        asked: Option<(&[u8], &mut Keeper<'r>)>,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
    ) -> Result<()> {
        let Self { site: Site { root, .. }, directories, unsynced, keeper, .. } = self;
        let (top, keeper) = asked.unwrap_or((b"", keeper));
        let path = inverse.path();
        let failed = |errno| Error::io(errno, "keeping the original").in_file(path);
        for place in inverse.places().iter().filter(|place| place.is_in_hold()) {
            let found = directories.reach(root, place).and_then(|(hold, held)| {
                root.disk.stat(hold.fd, held).map(|stat| (hold, held, stat.file_type))
            });
            match found {
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(failed(errno)),
                // Programs written for release 0.1 look for the file that they named in `.rescind`.
                Ok((hold, held, file_type)) if path == top && file_type != FileType::Directory => {
                    let name = keeper.name_for(&format!("{}", record.position()), path, false)?;
                    let moved = Change::MoveFrom(hold.fd, held);
                    root.disk.change(root.home.0, &name, moved).map_err(failed)?;
                }
                Ok((hold, held, _)) => {
                    let keeping = keeper.keep((hold.fd, held), path, &[std::vec![]])?;
                    unsynced.add_directory(root, &keeping)?;
                }
            }
        }
        if let Inverse::Value(Value { identity, contents, xattr, .. }) = inverse {
            // Older records come later, so each offset ends with its original bytes.
            let bytes = contents
                .map(|old| (format!("inode-{}", identity.numbers()[0]), old.offset, old.bytes));
            let value = xattr.and_then(|(_, value)| value);
            let value = value.map(|value| (format!("attribute-{}", record.position()), 0, value));
            for (what, offset, bytes) in
                bytes.into_iter().chain(value).filter(|part| !part.2.is_empty())
            {
                let name = keeper.name_for(&what, path, true)?;
                let file =
                    File::open(&root.disk, root.home.0, &name, Open::Create).map_err(failed)?;
                let stat = file.write(offset, bytes).and_then(|()| root.disk.stat(file.fd, b""));
                unsynced.add(root, root.home.0, &name, &stat.map_err(failed)?)?;
            }
        }
        unsynced.add_home(root)
    }

    /// Notes what a settled record leaves in the hold.
    pub fn note_litter(&mut self, inverse: &Inverse<'_>) {
        self.has_tree |= inverse.placed().is_some_and(|placed| placed.is_staged);
        self.litter.extend(inverse.litter().map(|place| (place.parent_inode, place.path.to_vec())));
    }

    pub fn sync(&mut self) -> Result<()> {
        self.unsynced.sync(self.site.root)
    }

    /// After a mark, removes the round's litter. Says whether a staged tree is among it.
    pub fn tidy(&mut self) -> bool {
        let root = self.site.root;
        for (parent_inode, path) in self.litter.drain(..) {
            // What cannot be removed now goes when the transaction ends.
            let reached = self.directories.reach(root, &Place { parent_inode, path: &path });
            let _ =
                reached.and_then(|(hold, name)| root.disk.change(hold.fd, name, Change::Unlink));
        }
        self.pages = PageUndo::default();
        std::mem::take(&mut self.has_tree)
    }
}

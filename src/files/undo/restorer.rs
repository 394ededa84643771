//! All that undoing a chain does to the files: applying inverses, clearing their way, giving up on
//! them, and making that durable. It knows nothing of their order.

use std::format;
use std::sync::Arc;
use std::vec::Vec;

use super::given_up::GivenUp;
use super::judge::{Author, Judge};
use super::restore::{self, Entry, Obstacle};
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::evidence::{Doubt, OVERWRITTEN, Stamp, overwritten};
use crate::files::kept::{Keeper, to_path};
use crate::files::pages::record::{Paged, Part};
use crate::files::pages::undo::PageUndo;
use crate::files::paths::directories::{Directories, Directory, Redirect};
use crate::files::paths::keys;
use crate::files::records::inverse::{Identity, Inverse, Place, Value};
use crate::files::records::payload::{ANYONES, EVIDENCE, MOVED_IN, STAMPED};
use crate::files::unsynced::Unsynced;
use crate::os::disk::{Change, Errno, FileType, Open, Stat};
use crate::os::error::{Error, Result};
use crate::os::file::File;
use crate::undo::Record;

const HALF_ABANDONED: &str =
    "the undo of a later write to the file, under another name, was abandoned; abandon this too";

/// Another program's work, which can be kept so that an inverse may go on.
pub(super) enum InTheWay<'a> {
    Entry(Obstacle<'a>),
    /// It wrote to the very file that is to be restored, which is paged or not.
    Bytes(Entry<'a>, Stat, bool),
}

fn is_stamped(write: &Record<'_>) -> bool {
    write.offset() & EVIDENCE == STAMPED
}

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
    given_up: GivenUp,
}

impl<'r> Restorer<'r> {
    pub fn new(site: Site<'r>, xid: u64) -> Self {
        let (directories, unsynced, pages, litter, has_tree, given_up) = Default::default();
        let keeper = Keeper::new(site.root, xid);
        Self { site, directories, unsynced, pages, keeper, litter, has_tree, given_up }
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

    /// `is_detoured` is as in [`Judge`].
    pub fn apply(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        (is_aborted, is_detoured): (bool, bool),
    ) -> Result<()> {
        let is_copy = self.site.translation(record.position()).is_some();
        let doubt = Doubt { root: self.site.root, xid: record.xid(), is_copy };
        let is_stamp_void = is_aborted && self.is_stamp_void(record, inverse)?;
        if is_stamp_void && inverse.placed().is_none() {
            return Err(Error::new(ErrorKind::Unrestored, HALF_ABANDONED));
        }
        self.weigh(Judge { doubt, record, is_detoured, is_stamp_void }, inverse)?;
        let Self { site, directories, unsynced, pages, .. } = self;
        let Inverse::Paged(paged) = inverse else {
            return restore::restore(site.root, directories, unsynced, inverse, record.xid());
        };
        let paged = (paged, record.links().first() == Some(&0));
        pages.restore(*site, directories, unsynced, paged, is_aborted.then_some(doubt))
    }

    /// Whether the inverse would trust its file's stamp, and a write that was given up on put that there.
    fn is_stamp_void(&mut self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<bool> {
        let keys = match inverse {
            Inverse::Paged(paged @ Paged { part: Part::Image(_) | Part::Size { .. }, .. })
                if paged.shape.guard.is_none() =>
            {
                std::slice::from_ref(&paged.file_key)
            }
            Inverse::Value(Value { contents: Some(_), .. }) if is_stamped(record) => record.keys(),
            _ if inverse.placed().is_some() => record.keys(),
            _ => return Ok(false),
        };
        self.given_up.follows(self.site.root, record, keys)
    }

    pub fn has_given_up_a_write(&mut self, xid: u64) -> Result<bool> {
        self.given_up.any(self.site.root, xid)
    }

    /// Keeps what the inverse would delete of another program's, and fails if it would overwrite any.
    fn weigh(&mut self, judge: Judge<'_>, inverse: &Inverse<'_>) -> Result<()> {
        let Self { site: Site { root, .. }, directories, unsynced, keeper, .. } = self;
        let (places, files) = (inverse.places(), inverse.identities());
        if judge.evidence() == 0 || inverse.paged_file().is_some() || files.is_empty() {
            return Ok(());
        }
        if let Some(contents) = inverse.contents() {
            let is_odd = |stat: &Stat| !judge.doubt.stamp().is_on(stat);
            let found = Entry::holding(root, directories, (&places[0], &files[0]), is_odd)?;
            let Some((entry, stat)) = found else { return Ok(()) };
            return match judge.author(&stat, contents.modified)? {
                Author::Own => Ok(()),
                Author::Another => Err(overwritten()),
                Author::OwnUnstamped => {
                    (judge.doubt.stamp().put((entry.parent.fd, entry.name), &stat))
                        .map(drop)
                        .map_err(|errno| Error::io(errno, ""))
                }
            };
        }
        let original = match inverse {
            Inverse::Exchange([held, _], [_, file], _) | Inverse::Move([_, held], file) => {
                Some((held, file)).filter(|_| held.is_in_hold())
            }
            _ => return Ok(()),
        };
        if let Some(held) = original
            && Entry::holding(root, directories, held, |stat| judge.is_damaged(inverse, stat))?
                .is_some()
        {
            let cause = format!(
                "its original in {:?} has been cut short; make that whole again, or abandon the undo",
                to_path(held.0.path)
            );
            return Err(Error::new(ErrorKind::Unrestored, cause));
        }
        let is_anothers = |stat: &Stat| judge.is_anothers(inverse, stat);
        if inverse.litter().is_some()
            && judge.evidence() != ANYONES
            && let Some((entry, _)) =
                Entry::holding(root, directories, (&places[1], &files[0]), is_anothers)?
        {
            Obstacle { entry, is_within: false }.set_aside(root, keeper, unsynced)?;
        }
        Ok(())
    }

    /// What is in the way of an inverse that has failed so.
    pub fn obstacle<'a>(&mut self, inverse: &Inverse<'a>, error: &Error) -> Option<InTheWay<'a>> {
        let (root, directories) = (self.site.root, &mut self.directories);
        if error.cause() != OVERWRITTEN {
            return Obstacle::of(root, directories, inverse).map(InTheWay::Entry);
        }
        let file = inverse.places().first().zip(inverse.identities().first())?;
        let (entry, stat) = Entry::holding(root, directories, file, |_| true).ok()??;
        Some(InTheWay::Bytes(entry, stat, inverse.paged_file().is_some()))
    }

    pub fn set_aside(&mut self, obstacle: &InTheWay<'_>, xid: u64) -> Result<()> {
        let root = self.site.root;
        match obstacle {
            InTheWay::Entry(entry) => entry.set_aside(root, &mut self.keeper, &mut self.unsynced),
            InTheWay::Bytes(Entry { parent, name, path, .. }, stat, is_paged) => {
                self.keeper.keep_copy((parent.fd, name), path, stat)?;
                let stamped = Stamp::of(root, xid).put((parent.fd, name), stat);
                if *is_paged {
                    root.store.writes().note_pages(keys::inode(root, stat), &*root.disk);
                }
                stamped.map(drop).map_err(|errno| Error::io(errno, ""))
            }
        }
    }

    /// Keeps what an inverse would have put back, and fails unless it could. `asked` is the path that
    /// a caller has given up on, and that caller's keeper.
    pub fn give_up(
        &mut self,
        asked: Option<(&[u8], &mut Keeper<'r>)>,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
    ) -> Result<()> {
        let Self { site: Site { root, .. }, directories, unsynced, keeper, given_up, .. } = self;
        if inverse.contents().is_some() && is_stamped(record) {
            given_up.add(root, record, directories, unsynced)?;
        }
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
                // The manual puts the one file that the caller named at `.rescind/abandoned-*` itself.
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
        // Older records come later, so each offset ends with its original bytes.
        let (stretch, value) = match *inverse {
            Inverse::Value(Value { contents, xattr, .. }) => {
                (contents.map(|old| (old.offset, old.bytes)), xattr.and_then(|(_, value)| value))
            }
            Inverse::Paged(Paged { part: Part::Image(image), shape, .. }) => {
                (Some((image.number * shape.page_bytes, image.bytes)), None)
            }
            _ => (None, None),
        };
        let inode = || format!("inode-{}", inverse.identities()[0].numbers()[0]);
        let stretch = stretch.map(|(offset, bytes)| (inode(), offset, bytes));
        let value = value.map(|value| (format!("attribute-{}", record.position()), 0, value));
        for (what, offset, bytes) in stretch.into_iter().chain(value).filter(|it| !it.2.is_empty())
        {
            let name = keeper.name_for(&what, path, true)?;
            let file = File::open(&root.disk, root.home.0, &name, Open::Create).map_err(failed)?;
            let stat = file.write(offset, bytes).and_then(|()| root.disk.stat(file.fd, b""));
            unsynced.add(root, &directories.home(root), &name, &stat.map_err(failed)?)?;
        }
        unsynced.add_home(root)
    }

    /// Notes what a settled record leaves in the hold.
    pub fn note_litter(&mut self, record: &Record<'_>, inverse: &Inverse<'_>) {
        self.has_tree |= inverse.placed().is_some_and(|placed| placed.is_staged);
        // If one that was moved in is there, it was never published, and is kept with the hold's removal.
        let litter = inverse.litter().filter(|_| record.offset() & EVIDENCE != MOVED_IN);
        self.litter.extend(litter.map(|place| (place.parent_inode, place.path.to_vec())));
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

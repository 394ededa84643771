//! Planning one operation: looking at the files, and saying what step would do it.
//!
//! It takes no lock. Every key that it relies on is found free and then watched, and the step is
//! logged only if no other transaction has taken one of them since.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::vec::Vec;

use smallvec::{SmallVec, smallvec};

use super::round::Round;
use super::session::Session;
use super::step::Step;
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::hold::{Held, Unlogged};
use crate::files::paths::keys;
use crate::files::paths::resolve::{Found, Purpose, Stop, resolve};
use crate::files::records::inverse::Identity;
use crate::files::root::Root;
use crate::os::disk::{FileType, Privileges, Stat};
use crate::os::error::{Error, Result};
use crate::store::face::{Blocked, Family, Writer};

/// Extended attributes: names and values.
pub(super) type Attributes = Vec<(Vec<u8>, Vec<u8>)>;

/// A new file that waits in the hold, and the entry that it was built for.
pub(super) struct Staged<'r> {
    pub file: Unlogged<'r>,
    pub identity: Identity,
    pub key: u64,
    /// For its record.
    pub evidence: u32,
    /// 0 unless it replaces a file.
    pub contents_hash: u64,
    pub built_for: (u64, Option<Stat>),
    pub attributes: Attributes,
    /// The store's count of releases, before the attributes were read.
    pub releases: u64,
}

/// What comes of planning, and what is kept for planning again.
#[derive(Default)]
pub(super) struct Plan<'r, 'a> {
    pub step: Option<Step<'a>>,
    /// The entries whose ancestors the step shares.
    pub touched: SmallVec<[Found; 2]>,
    /// The step only clears the way: plan the operation again after it.
    pub is_preliminary: bool,
    /// A link that the step moves in.
    pub link: Option<Unlogged<'r>>,
    pub staged: Option<Staged<'r>>,
    /// Where `Stop::Stage` wants a file.
    pub to_stage: Option<Found>,
}

pub(crate) struct Planner<'p, 'r, 'a> {
    pub root: &'r Root,
    pub(super) guard: Guard<'p>,
    pub session: &'p mut Session,
    pub(super) plan: &'p mut Plan<'r, 'a>,
}

/// Stops a plan that meets a key which it cannot have yet.
pub(super) struct Guard<'g> {
    pub site: Site<'g>,
    pub writer: &'g mut Writer,
    pub round: &'g Round<'g>,
}

fn blocked(key: u64, owners: SmallVec<[u64; 2]>) -> Stop {
    Stop::Wait(Blocked { key, family: Family::Files, owners })
}

impl Guard<'_> {
    /// Whether the key is the transaction's own.
    pub fn check(&mut self, key: u64) -> Result<bool, Stop> {
        if self.round.must_finish_before(key) {
            return Err(Stop::Round);
        }
        let xid = self.writer.xid();
        self.writer.watch(key);
        match self.site.owner(key, Some(xid))?.map(|(owner, _)| owner) {
            Some(owner) if owner.is_aborted => Err(Stop::Settle(key)),
            Some(owner) if owner.xid != xid => Err(blocked(key, smallvec![owner.xid])),
            Some(_) => Ok(true),
            // Whoever waits for a directory waits for those that are already at work beneath it.
            None if self.writer.is_behind(key, Family::Files)?
                && self.site.owner(keys::share(key, xid), Some(xid))?.is_none() =>
            {
                Err(blocked(key, smallvec![]))
            }
            None => Ok(false),
        }
    }

    /// Stops unless nothing beneath the directory is waiting, or belongs to another transaction.
    pub fn exclude_others(&mut self, directory: u64) -> Result<(), Stop> {
        if self.round.touches(directory) {
            return Err(Stop::Round);
        }
        self.exclude(directory, |xid| [keys::share(directory, xid)])
    }

    /// Stops if another transaction has one of its `stakes` in a directory or a paged file.
    fn exclude<const N: usize>(
        &mut self,
        whole: u64,
        stakes: impl Fn(u64) -> [u64; N],
    ) -> Result<(), Stop> {
        let store = &self.site.root.store;
        self.writer.watch(keys::any_share(whole));
        if !store.may_be_announced(keys::any_share(whole)) {
            return Ok(());
        }
        let mut owners = smallvec![];
        let others = store.unfinished()?.into_iter().filter(|&xid| xid != self.writer.xid());
        for stake in others.flat_map(stakes) {
            match self.site.owner(stake, None)? {
                Some((owner, _)) if owner.is_aborted => return Err(Stop::Settle(stake)),
                owner => owners.extend(owner.map(|(owner, _)| owner.xid)),
            }
        }
        if owners.is_empty() { Ok(()) } else { Err(blocked(whole, owners)) }
    }
}

pub(super) fn irreversible(cause: &'static str) -> Stop {
    Error::new(ErrorKind::Irreversible, cause).into()
}

impl Planner<'_, '_, '_> {
    pub fn resolve(&mut self, path: &Path, follow: bool) -> Result<Found, Stop> {
        let (path, guard) =
            (path.as_os_str().as_bytes(), &mut |key| self.guard.check(key).map(drop));
        let Session { directories, last_made, .. } = &mut *self.session;
        let purpose = Purpose::Change(last_made.as_ref());
        resolve(self.root, directories, (path, follow), purpose, guard).map_err(|stop| match stop {
            Stop::Failed(error) => Stop::Failed(error.in_file(path)),
            other => other,
        })
    }

    /// The identity and key of an entry that is about to change. It is needed whole, with all
    /// that lies beneath it and all its pages.
    pub fn claim(&mut self, found: &mut Found) -> Result<(Identity, u64), Stop> {
        let (root, stat) = (self.root, found.existing()?);
        let key = keys::inode(root, &stat);
        match stat.file_type {
            FileType::Directory => self.guard.exclude_others(key)?,
            FileType::Regular => self.guard.exclude(key, |xid| keys::stakes(key, xid))?,
            _ => {}
        }
        let stat = *found.stat.insert(root.lasting_stat(found.parent.fd, found.name(), stat)?);
        if keys::inode(root, &stat) != key {
            return Err(Stop::Round);
        }
        // Wherever it is now, it may have come from such a tree.
        if stat.file_type != FileType::Directory && !self.session.published.keys.is_empty() {
            self.session.hold.note_touched(root, stat.inode)?;
        }
        Ok((Identity::of(&*root.disk, found.parent.fd, found.name(), &stat), key))
    }

    pub fn privileges(&self) -> Result<Privileges, Stop> {
        Ok(self.root.disk.privileges()?)
    }

    pub fn new_held(&mut self) -> Result<Held> {
        self.session.new_held(self.root, self.guard.writer.xid())
    }
}

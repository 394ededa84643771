//! A step: one record, and the one change that it undoes. Planning turns operations into steps.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::vec::Vec;

use smallvec::SmallVec;

use super::directories::{Directories, Directory};
use super::inverse::{Identity, Inverse, Place};
use super::resolve::{Found, Stop, resolve};
use super::{hold, keys, origin};
use crate::ErrorKind;
use crate::store::disk::{Change, Disk, Fd, File, FileType, Io, Privileges, Stat};
use crate::store::engine::Engine;
use crate::store::writer::Writer;
use crate::store::{Error, Result};

pub(super) type Keys = SmallVec<[u64; 4]>;

/// Extended attributes: names and values.
pub(super) type Attributes = Vec<(Vec<u8>, Vec<u8>)>;

pub(super) struct Step<'a> {
    /// Those of the record's names and then those of its files, each in the record's order.
    pub keys: Keys,
    pub kind: u16,
    pub payload: Vec<u8>,
    pub action: Action<'a>,
    /// The inode that a value record is about.
    pub stat: Option<Stat>,
    /// A stretch of the file whose before-image is still to be logged, in further records.
    pub unlogged: Option<(u64, u64)>,
    /// The file, if planning had it open.
    pub file: Option<File>,
    /// A step that can be logged only when this one is durable.
    pub then: Option<Then>,
    /// No older record makes this one pointless.
    pub is_needed: bool,
    /// Its operation's place in the batch.
    pub operation: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    /// What the record says: its move or exchange.
    Move,
    /// At the record's place.
    Change(Change<'a>),
    Write(u64, &'a [u8]),
    Truncate(u64),
}

/// The file that a step leaves at its record's first place goes on to `to`.
pub(super) struct Then {
    pub parent_inode: u64,
    pub to: Vec<u8>,
    pub name_keys: Keys,
}

impl<'a> Step<'a> {
    pub fn new(keys: Keys, inverse: Inverse<'_>, action: Action<'a>) -> Self {
        let (kind, payload) = inverse.encode();
        Self {
            keys,
            kind,
            payload,
            action,
            stat: None,
            unlogged: None,
            file: None,
            then: None,
            is_needed: true,
            operation: 0,
        }
    }

    pub fn inverse(&self) -> Result<Inverse<'_>> {
        Inverse::parse(self.kind, &self.payload)
            .ok_or_else(|| Error::new(ErrorKind::Internal, "a step's own record is malformed"))
    }
}

/// What a transaction keeps from one operation to the next.
#[derive(Default)]
pub(super) struct Kept {
    pub directories: Directories,
    hold: Option<Arc<Directory>>,
    names_used: u64,
    is_overlay: Option<bool>,
}

/// A new name in the hold.
pub(super) struct Held {
    pub directory: Arc<Directory>,
    pub path: Vec<u8>,
}

impl Held {
    pub fn place(&self) -> Place<'_> {
        Place { parent_inode: self.directory.inode, path: &self.path }
    }
}

/// A new file that waits in the hold, and the entry that it was built for.
pub(super) struct Staged {
    pub held: Held,
    pub identity: Identity,
    pub key: u64,
    /// 0 unless it replaces a file.
    pub contents_hash: u64,
    pub built_for: (u64, Option<Stat>),
    pub attributes: Attributes,
    /// The store's count of releases, before the attributes were read.
    pub releases: u64,
}

/// The state in which one operation is planned.
pub(super) struct Planner<'p, 'a> {
    pub engine: &'p Engine,
    pub writer: &'p mut Writer,
    pub kept: &'p mut Kept,
    /// The keys of the steps that wait in this round, and whether later steps must wait for them.
    pub waiting: &'p HashMap<u64, bool>,
    pub staged: Option<Staged>,
    /// Where `Stop::Stage` wants a file.
    pub to_stage: Option<Found>,
    /// The entries whose ancestors the step shares.
    pub touched: SmallVec<[Found; 2]>,
    pub step: Option<Step<'a>>,
    /// The step only clears the way: plan the operation again after it.
    pub is_preliminary: bool,
}

fn guard(engine: &Engine, xid: u64, waiting: &HashMap<u64, bool>, key: u64) -> Result<(), Stop> {
    if waiting.get(&key) == Some(&true) {
        return Err(Stop::Round);
    }
    match origin::owner(engine, key)?.map(|(owner, _)| owner) {
        Some(owner) if owner.is_aborted => Err(Stop::Settle(key)),
        Some(owner) if owner.xid != xid => Err(engine.conflict(owner.xid).into()),
        _ => Ok(()),
    }
}

/// On an overlay the first change would copy a file up, and so give it another identity.
pub(super) fn copy_up(disk: &dyn Disk, dir: Fd, name: &[u8], stat: &Stat) -> Io<Stat> {
    let _ = disk.change(dir, name, Change::Modified(stat.modified));
    disk.stat(dir, name)
}

pub(super) fn irreversible(cause: &'static str) -> Stop {
    Error::new(ErrorKind::Irreversible, cause).into()
}

impl Planner<'_, '_> {
    pub fn resolve(&mut self, path: &Path, follow: bool) -> Result<Found, Stop> {
        let (engine, xid, waiting, path) =
            (self.engine, self.writer.xid, self.waiting, path.as_os_str().as_bytes());
        let found = resolve(engine, &mut self.kept.directories, path, follow, &mut |key| {
            guard(engine, xid, waiting, key)
        });
        found.map_err(|stop| match stop {
            Stop::Failed(error) => Stop::Failed(error.in_file(path)),
            other => other,
        })
    }

    /// The identity and key of an entry that is about to change. A directory is needed alone.
    pub fn claim(&mut self, found: &mut Found) -> Result<(Identity, u64), Stop> {
        let (engine, disk, mut stat) = (self.engine, &*self.engine.disk, found.existing()?);
        if stat.file_type == FileType::Directory {
            self.exclude_others(keys::inode(engine, &stat))?;
        }
        if self.is_overlay()? {
            stat = copy_up(disk, found.parent.fd, found.name(), &stat)?;
            found.stat = Some(stat);
        }
        Ok((Identity::of(disk, found.parent.fd, found.name(), &stat), keys::inode(engine, &stat)))
    }

    /// A new inode may have the number, and so the key, of one that a power cut took.
    pub fn guard_new(&self, key: u64) -> Result<(), Stop> {
        guard(self.engine, self.writer.xid, self.waiting, key)
    }

    /// Stops unless nothing beneath the directory is waiting, or belongs to another transaction.
    pub fn exclude_others(&self, directory: u64) -> Result<(), Stop> {
        if self.waiting.contains_key(&directory) {
            return Err(Stop::Round);
        }
        let mut others =
            self.engine.unfinished()?.into_iter().filter(|&xid| xid != self.writer.xid);
        others.try_for_each(|xid| {
            guard(self.engine, self.writer.xid, self.waiting, keys::share(directory, xid))
        })
    }

    fn is_overlay(&mut self) -> Result<bool, Stop> {
        let is_overlay = self
            .kept
            .is_overlay
            .map_or_else(|| self.engine.disk.is_overlay(self.engine.home.fd), Ok)?;
        Ok(*self.kept.is_overlay.insert(is_overlay))
    }

    pub fn privileges(&self) -> Result<Privileges, Stop> {
        Ok(self.engine.disk.privileges()?)
    }

    /// A number that no other made-up name of this transaction has.
    pub fn next_number(&mut self) -> u64 {
        self.kept.names_used += 1;
        self.kept.names_used
    }

    pub fn new_held(&mut self) -> Result<Held> {
        let directory = match &self.kept.hold {
            Some(hold) => hold.clone(),
            None => {
                self.kept.hold.insert(hold::make(self.writer, &mut self.kept.directories)?).clone()
            }
        };
        Ok(Held {
            path: directory.path_of(std::format!("{}", self.next_number()).as_bytes()),
            directory,
        })
    }
}

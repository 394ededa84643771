//! Undoing a chain of file records: all of it, a budget of it, or what one key needs.
//! 1. A record is applied only when it is the newest pending one on each of its keys.
//! 2. Inverses go in rounds, as operations do: one that moves a name or changes a directory is
//!    synced and marked before another that shares a key or a directory with it begins.
//! 3. A failed inverse stays pending, and so does every older record that it depends on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64;

use super::directories::Directories;
use super::forward::BULK;
use super::inverse::Inverse;
use super::origin::{self, Translations};
use super::{keys, restore};
use crate::ErrorKind;
use crate::store::builtin::Progress;
use crate::store::disk::{Change, Errno};
use crate::store::engine::Engine;
use crate::store::lease::{Lease, Leasing};
use crate::store::log::Reader;
use crate::store::shared::Family;
use crate::store::unsynced::Unsynced;
use crate::store::{DIRECTORY, Error, Result};
use crate::undo::Record;

/// How far settling one record may reach through others' keys before the chain is unwound instead.
const MOST_DEPTH: u32 = 8;

pub(super) fn undo(engine: &Arc<Engine>, xid: u64, lowest: u64) -> Result<()> {
    Undoer::wait(engine, xid)?.map_or(Ok(()), |mut undoer| undoer.whole_pass(lowest))
}

pub(super) fn step(engine: &Arc<Engine>, xid: u64, budget_records: usize) -> Result<Progress> {
    let translations = origin::load(engine)?;
    let lease = match Lease::take(engine, xid, Family::Files)? {
        Leasing::Held(lease) if !lease.is_wanted()? => lease,
        Leasing::Gone => return Ok(Progress::Finished),
        _ => return Ok(Progress::Busy),
    };
    let mut undoer = Undoer { gives_way: true, ..Undoer::new(engine, translations, lease) };
    let (head, resume) = (undoer.lease.chain.head, std::mem::take(&mut undoer.lease.resume));
    undoer.forgot_failures = (1..head).contains(&resume);
    let next =
        undoer.unwind(if undoer.forgot_failures { resume } else { head }, 1, budget_records)?;
    let lease = &mut undoer.lease;
    lease.resume = if next == lease.chain.head { 0 } else { next };
    lease.is_stuck = next == 0 && lease.chain.head != 0;
    Ok(if next == 0 { Progress::Finished } else { Progress::More })
}

/// Applies the key's pending records, if an aborted transaction has any.
pub(super) fn settle(engine: &Arc<Engine>, key: u64) -> Result<()> {
    let Some((owner, key)) = origin::owner(engine, key)?.filter(|(owner, _)| owner.is_aborted)
    else {
        return Ok(());
    };
    let Some(mut undoer) = Undoer::wait(engine, owner.xid)? else { return Ok(()) };
    loop {
        let position = undoer.newest(key)?;
        if position == 0 {
            return undoer.mark();
        }
        if !undoer.undo_alone(position, 0)? {
            undoer.mark()?;
            (undoer.failure, undoer.failures) = (None, 0);
            undoer.unwind(undoer.lease.chain.head, position, usize::MAX)?;
            if undoer.newest(key)? >= position {
                return undoer.outcome().and(Err(Error::new(
                    ErrorKind::Damaged,
                    "a pending record is not in its chain",
                )));
            }
        }
    }
}

/// Undoes a transaction, and gives up on each inverse at or beneath `path` that fails. Returns how
/// many it gave up on, and where it kept the files that those would have put back.
pub(super) fn abandon(engine: &Arc<Engine>, xid: u64, path: &[u8]) -> Result<(u64, Vec<Vec<u8>>)> {
    let Some(mut undoer) = Undoer::wait(engine, xid)? else { return Ok((0, Vec::new())) };
    undoer.abandoning = Some(path);
    match undoer.whole_pass(0) {
        Err(error) if error.kind() != ErrorKind::Unrestored => Err(error),
        _ => Ok(undoer.abandoned),
    }
}

struct Undoer<'u> {
    engine: &'u Engine,
    translations: &'u Translations,
    lease: Lease,
    reader: Reader<'u>,
    directories: Directories,
    unsynced: Unsynced,
    /// For each key settled since the last mark, its newest record that is still pending.
    unmarked: HashMap<u64, u64>,
    /// The keys and directories that the round has touched, and whether others must wait for that.
    round: HashMap<u64, bool>,
    round_records: usize,
    /// The directories above records that stay pending.
    needed: HashSet<u64>,
    /// An earlier step of this pass met failures, so any directory may be needed.
    forgot_failures: bool,
    /// This is the drain, which stops for anyone who needs a key.
    gives_way: bool,
    failure: Option<Error>,
    failures: u64,
    abandoning: Option<&'u [u8]>,
    abandoned: (u64, Vec<Vec<u8>>),
}

/// A hash of the path of each directory above a record's places.
fn directories_above(inverse: &Inverse<'_>) -> impl Iterator<Item = u64> {
    inverse.places().iter().filter(|place| !place.is_in_hold()).flat_map(|place| {
        let slashes = place.path.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        slashes.map(|(slash, _)| xxh3_64(&place.path[..slash]))
    })
}

/// A hash of each path at which the record moves, changes or shares a directory.
fn directories_named(inverse: &Inverse<'_>) -> impl Iterator<Item = u64> {
    let shared = if let Inverse::Share(path) = inverse { Some(*path) } else { None };
    let changed = inverse.places().iter().filter(|_| inverse.is_about_directory());
    changed.map(|place| place.path).chain(shared).map(xxh3_64)
}

impl<'u> Undoer<'u> {
    /// `None` if the transaction has ended.
    fn wait(engine: &'u Arc<Engine>, xid: u64) -> Result<Option<Self>> {
        let translations = origin::load(engine)?;
        Ok(Lease::wait(engine, xid)?.map(|lease| Self::new(engine, translations, lease)))
    }

    fn new(engine: &'u Engine, translations: &'u Translations, lease: Lease) -> Self {
        Self {
            engine,
            translations,
            reader: Reader::new(engine, lease.xid),
            lease,
            directories: Directories::default(),
            unsynced: Unsynced::default(),
            unmarked: HashMap::new(),
            round: HashMap::new(),
            round_records: 0,
            needed: HashSet::new(),
            forgot_failures: false,
            gives_way: false,
            failure: None,
            failures: 0,
            abandoning: None,
            abandoned: (0, Vec::new()),
        }
    }

    fn whole_pass(&mut self, lowest: u64) -> Result<()> {
        self.lease.resume = 0;
        self.unwind(self.lease.chain.head, lowest.max(1), usize::MAX)?;
        self.lease.is_stuck = self.failures != 0;
        self.outcome()
    }

    fn outcome(&mut self) -> Result<()> {
        let Some(failure) = self.failure.take() else { return Ok(()) };
        Err(match self.failures - 1 {
            0 => failure
                .recast(ErrorKind::Unrestored, "a change could not be undone, and stays pending"),
            more => failure.recast(
                ErrorKind::Unrestored,
                format_args!("this change and {more} more could not be undone, and stay pending"),
            ),
        })
    }

    fn newest(&self, key: u64) -> Result<u64> {
        self.unmarked.get(&key).map_or_else(|| self.lease.newest(key), |&position| Ok(position))
    }

    /// Goes down the chain from `position` to `lowest`, and returns where it stopped.
    fn unwind(&mut self, mut position: u64, lowest: u64, mut budget_records: usize) -> Result<u64> {
        let mut bytes = Vec::new();
        while position >= lowest && budget_records > 0 {
            bytes.clear();
            let record = match self.reader.read(position, &mut bytes) {
                Ok(record) => record,
                Err(damage) => return self.mark().and(Err(damage)),
            };
            let (inverse, at_head) = (Inverse::decode(&record)?, position == self.lease.chain.head);
            let (mut is_pending, mut is_newest) = (false, true);
            for &key in record.keys() {
                let newest = self.newest(key)?;
                (is_pending, is_newest) =
                    (is_pending || newest >= position, is_newest && newest <= position);
            }
            let is_needed = |directory| self.forgot_failures || self.needed.contains(&directory);
            let may_run = is_newest && (at_head || !directories_named(&inverse).any(is_needed));
            self.unsynced.in_bulk = self.round_records >= BULK;
            if !is_pending && at_head {
                self.lease.chain.head = record.previous();
            } else if is_pending && !(may_run && self.undo_one(&record, &inverse)?) {
                self.needed.extend(directories_above(&inverse).chain(directories_named(&inverse)));
            }
            (position, budget_records) = (record.previous(), budget_records - 1);
            if self.gives_way && budget_records.is_multiple_of(16) && self.lease.is_wanted()? {
                break;
            }
        }
        self.mark()?;
        Ok(position)
    }

    /// Undoes a record after the newer ones on its keys, and no others. False if that cannot be done.
    fn undo_alone(&mut self, position: u64, depth: u32) -> Result<bool> {
        let mut bytes = Vec::new();
        let record = self.reader.read(position, &mut bytes)?;
        let inverse = Inverse::decode(&record)?;
        if depth == MOST_DEPTH || matches!(inverse, Inverse::Share(_)) {
            return Ok(false);
        }
        for &key in record.keys() {
            // What the transaction did beneath a directory is found only along the chain.
            if inverse.is_about_directory() && self.newest(keys::share(key, self.lease.xid))? != 0 {
                return Ok(false);
            }
            while let Some(newer) = Some(self.newest(key)?).filter(|&newest| newest > position) {
                if !self.undo_alone(newer, depth + 1)? {
                    return Ok(false);
                }
            }
        }
        self.undo_one(&record, &inverse)
    }

    /// Applies one inverse, and says whether it succeeded.
    fn undo_one(&mut self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<bool> {
        let needs_order = inverse.needs_order();
        let own = record
            .keys()
            .iter()
            .copied()
            .chain(directories_named(inverse))
            .map(|key| (key, needs_order));
        let touched: smallvec::SmallVec<[(u64, bool); 8]> =
            own.chain(directories_above(inverse).map(|key| (key, false))).collect();
        let clashes = |&(key, orders): &(u64, bool)| {
            self.round.get(&key).is_some_and(|&ordered| ordered || orders)
        };
        if touched.iter().any(clashes) || self.round_records >= self.lease.most_records().min(1024)
        {
            self.mark()?;
        }
        let (inverse, translation) = (&mut { *inverse }, self.translations.of(record.position()));
        let restored = translation.map_or(Ok(()), |here| here.apply(inverse)).and_then(|()| {
            restore::restore(self.engine, &mut self.directories, &mut self.unsynced, inverse)
        });
        match restored {
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return Err(error),
            Err(error) if !self.give_up(inverse)? => {
                self.failure.get_or_insert(error.in_file(inverse.path()));
                self.failures += 1;
                return Ok(false);
            }
            _ => {}
        }
        self.round.extend(touched);
        self.round_records += 1;
        self.unmarked.extend(record.keys().iter().copied().zip(record.links().iter().copied()));
        self.lease.settled(record, record.position() == self.lease.chain.head);
        Ok(true)
    }

    /// If the operator has asked for it, drops a failed inverse, but not the file that it held.
    fn give_up(&mut self, inverse: &Inverse<'_>) -> Result<bool> {
        let is_within = |path: &[u8], top: &[u8]| {
            path.strip_prefix(top)
                .is_some_and(|rest| top.is_empty() || matches!(rest.first(), None | Some(b'/')))
        };
        if !self
            .abandoning
            .is_some_and(|top| inverse.places().iter().any(|place| is_within(place.path, top)))
        {
            return Ok(false);
        }
        let engine = self.engine;
        for place in inverse.places().iter().filter(|place| place.is_in_hold()) {
            let name =
                std::format!("abandoned-{}-{}", self.lease.xid, place.split().1.escape_ascii());
            let moved = self.directories.reach(engine, place).and_then(|(hold, held)| {
                engine.disk.change(engine.home.fd, name.as_bytes(), Change::MoveFrom(hold.fd, held))
            });
            match moved {
                Ok(()) => self.abandoned.1.push(std::format!("{DIRECTORY}/{name}").into_bytes()),
                Err(Errno::NOENT) => {}
                Err(errno) => {
                    return Err(Error::io(errno, "keeping the original").in_file(inverse.path()));
                }
            }
            self.unsynced.add_directory(engine, engine.home.fd)?;
        }
        self.abandoned.0 += 1;
        Ok(true)
    }

    /// Ends the round.
    fn mark(&mut self) -> Result<()> {
        self.unsynced.sync(self.engine)?;
        self.lease.mark()?;
        self.unmarked.clear();
        self.round.clear();
        self.round_records = 0;
        Ok(())
    }
}

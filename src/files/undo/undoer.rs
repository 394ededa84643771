//! Undoing a chain of file records: all of it, a budget of it, or what one key needs.
//! 1. A record is applied only when it is the newest pending one on each of its keys.
//! 2. Inverses go in rounds, as operations do: one that moves a name or changes a directory is
//!    synced and marked before another that shares a key or a directory with it begins.
//! 3. A failed inverse stays pending, and so does every older record that it depends on.
//! 4. Space comes back with each round, and an inverse that finds none is tried again after that.

use std::collections::HashMap;
use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64;

use super::abandon::Abandoning;
use super::pages::PageUndo;
use super::restore;
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::hold;
use crate::files::paths::directories::Directories;
use crate::files::paths::keys;
use crate::files::records::inverse::{Inverse, Place};
use crate::files::records::paged::{Paged, Part};
use crate::files::records::payload::{self, HAS_BALLAST};
use crate::files::unsynced::{BULK, Unsynced};
use crate::os::disk::{Change, Errno};
use crate::os::error::{Error, Result};
use crate::os::{memory, patience};
use crate::store::face::{Lease, Leasing, Need, Progress, Reader, waited_too_long};
use crate::undo::Record;

/// How far settling one record may reach through others' keys before the chain is unwound instead.
const MOST_DEPTH: u32 = 8;

pub(crate) fn undo(site: Site<'_>, xid: u64, lowest: u64) -> Result<()> {
    whole_pass(site, xid, lowest.max(1), None)
}

/// Undoes a chain down to `lowest`. With `abandoning`, gives up on the inverses that fail there.
pub(super) fn whole_pass(
    site: Site<'_>,
    xid: u64,
    lowest: u64,
    mut abandoning: Option<&mut Abandoning<'_>>,
) -> Result<()> {
    loop {
        let Some(mut undoer) = Undoer::wait(site, xid, Need::Drain)? else { return Ok(()) };
        let (records, head) = (undoer.lease.records(), undoer.lease.head());
        let has_given_way =
            undoer.unwind(head, lowest, usize::MAX, abandoning.as_deref_mut())? >= lowest;
        undoer.lease.leave_off(0, undoer.failures != 0);
        let may_have_space = undoer.lacks_space && undoer.lease.records() < records;
        let outcome = undoer.outcome();
        undoer.finish();
        if !has_given_way && !may_have_space {
            return outcome;
        }
    }
}

pub(crate) fn step(site: Site<'_>, xid: u64, budget_records: usize) -> Result<Progress> {
    let mut undoer = match site.root.store.lease(xid, Need::Drain, false)? {
        Leasing::Held(lease) => Undoer::new(site, lease, Need::Drain),
        Leasing::Gone => return Ok(Progress::Finished),
        Leasing::Busy => return Ok(Progress::Busy),
    };
    let (head, resume) = (undoer.lease.head(), undoer.lease.resume());
    undoer.forgot_failures = (1..head).contains(&resume);
    undoer.lease.leave_off(0, false);
    let next = undoer.unwind(
        if undoer.forgot_failures { resume } else { head },
        1,
        budget_records,
        None,
    )?;
    let head = undoer.lease.head();
    undoer.lease.leave_off(if next == head { 0 } else { next }, next == 0 && head != 0);
    undoer.finish();
    Ok(if next == 0 { Progress::Finished } else { Progress::More })
}

/// Applies the key's pending records, if an aborted transaction has any.
pub(crate) fn settle(site: Site<'_>, key: u64) -> Result<()> {
    settle_with(site, key, [])
}

/// Applies the key's records only if no one else is undoing their chain. Says whether it did.
pub(crate) fn settle_if_idle(site: Site<'_>, xid: u64, key: u64) -> Result<bool> {
    let Leasing::Held(lease) = site.root.store.lease(xid, Need::Drain, false)? else {
        return Ok(false);
    };
    let mut undoer = Undoer::new(site, lease, Need::Key);
    let is_settled = undoer.undo_key_alone(key)?;
    undoer.mark().map(|()| undoer.finish()).map(|()| is_settled)
}

/// [`settle`], and lets the same transaction's records on keys that will soon be needed share its syncs.
pub(crate) fn settle_with(
    site: Site<'_>,
    key: u64,
    neighbours: impl IntoIterator<Item = u64>,
) -> Result<()> {
    let Some((owner, key)) = site.owner(key, None)?.filter(|(owner, _)| owner.is_aborted) else {
        return Ok(());
    };
    let Some(mut undoer) = Undoer::wait(site, owner.xid, Need::Key)? else { return Ok(()) };
    while let position @ 1.. = undoer.newest(key)? {
        if undoer.undo_alone(position, 0)? {
            continue;
        }
        undoer.unwind_afresh(position)?;
        // Older records may hold the space that this one needs.
        if undoer.lacks_space {
            undoer.unwind_afresh(1).and_then(|()| undoer.unwind_afresh(position))?;
        }
        if undoer.newest(key)? >= position {
            return undoer
                .outcome()
                .and(Err(Error::damaged("a pending record is not in its chain", "log")));
        }
    }
    for neighbour in neighbours {
        match site.owner(neighbour, None)? {
            Some((other, key)) if other.xid == owner.xid && undoer.undo_key_alone(key)? => {}
            _ => break,
        }
    }
    undoer.mark().map(|()| undoer.finish())
}

struct Undoer<'u> {
    site: Site<'u>,
    lease: Lease,
    need: Need,
    reader: Reader<'u>,
    directories: Directories,
    unsynced: Unsynced,
    pages: PageUndo,
    /// For each key settled since the last mark, its newest record that is still pending.
    unmarked: HashMap<u64, u64>,
    /// The keys and directories that the round has touched, and whether others must wait for that.
    round: HashMap<u64, bool>,
    round_records: usize,
    /// The places in the hold of the new files that the round has taken back.
    litter: Vec<(u64, Vec<u8>)>,
    /// The directories above records that stay pending.
    needed: HashMap<u64, ()>,
    /// An earlier step of this pass met failures, so any directory may be needed.
    forgot_failures: bool,
    failure: Option<Error>,
    failures: u64,
    lacks_space: bool,
}

fn is_lack_of_space(error: &Error) -> bool {
    error.is(Errno::NOSPC) || error.is(Errno::DQUOT)
}

/// A hash of the path of each directory above a record's places. A file is above its pages.
fn directories_above(inverse: &Inverse<'_>) -> impl Iterator<Item = u64> {
    let file = matches!(inverse, Inverse::Paged(_)).then(|| xxh3_64(inverse.path()));
    let above = inverse.places().iter().filter(|place| !place.is_in_hold()).flat_map(|place| {
        let slashes = place.path.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        slashes.map(|(slash, _)| xxh3_64(&place.path[..slash]))
    });
    above.chain(file)
}

/// Whether it stands for the newer records beneath a directory or a paged file.
fn is_share(inverse: &Inverse<'_>) -> bool {
    matches!(
        inverse,
        Inverse::Share(_) | Inverse::Paged(Paged { part: Part::Share | Part::Duty, .. })
    )
}

/// A hash of each path at which the record moves, changes or shares a directory.
fn directories_named(inverse: &Inverse<'_>) -> impl Iterator<Item = u64> {
    let shared = is_share(inverse).then(|| inverse.path());
    let changed = inverse.places().iter().filter(|_| inverse.is_about_directory());
    changed.map(|place| place.path).chain(shared).map(xxh3_64)
}

impl<'u> Undoer<'u> {
    /// `None` if the transaction has ended.
    fn wait(site: Site<'u>, xid: u64, need: Need) -> Result<Option<Self>> {
        match site.root.store.lease(xid, need, true)? {
            Leasing::Held(lease) => Ok(Some(Self::new(site, lease, need))),
            Leasing::Busy => Err(waited_too_long()),
            Leasing::Gone => Ok(None),
        }
    }

    fn new(site: Site<'u>, lease: Lease, need: Need) -> Self {
        Self {
            site,
            reader: site.root.store.reader(lease.xid()),
            lease,
            need,
            directories: Directories::default(),
            unsynced: Unsynced::default(),
            pages: PageUndo::default(),
            unmarked: HashMap::new(),
            round: HashMap::new(),
            round_records: 0,
            litter: Vec::new(),
            needed: HashMap::new(),
            forgot_failures: false,
            failure: None,
            failures: 0,
            lacks_space: false,
        }
    }

    /// Gives up the lease, and removes the hold if that was the last record.
    fn finish(self) {
        let (root, xid, is_finished) = (self.site.root, self.lease.xid(), self.lease.is_finished());
        drop(self);
        if is_finished {
            hold::remove(root, xid, false);
        }
    }

    fn unwind_afresh(&mut self, lowest: u64) -> Result<()> {
        self.mark()?;
        (self.failure, self.failures, self.lacks_space) = (None, 0, false);
        self.needed.clear();
        self.unwind(self.lease.head(), lowest, usize::MAX, None).map(drop)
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
    fn unwind(
        &mut self,
        mut position: u64,
        lowest: u64,
        mut budget_records: usize,
        mut abandoning: Option<&mut Abandoning<'_>>,
    ) -> Result<u64> {
        let mut bytes = Vec::new();
        while position >= lowest && budget_records > 0 {
            bytes.clear();
            let record = match self.reader.read(position, &mut bytes) {
                Ok(record) => record,
                Err(damage) => return self.mark().and(Err(damage)),
            };
            let (inverse, at_head) = (payload::decode(&record)?, position == self.lease.head());
            let (mut is_pending, mut is_newest) = (false, true);
            for &key in record.keys() {
                let newest = if at_head && !self.lease.may_have_gap(key) {
                    position
                } else {
                    self.newest(key)?
                };
                (is_pending, is_newest) =
                    (is_pending || newest >= position, is_newest && newest <= position);
            }
            let is_needed =
                |directory| self.forgot_failures || self.needed.contains_key(&directory);
            let may_run = is_newest
                && (at_head
                    || !(directories_named(&inverse).any(is_needed)
                        || self.waits_on_its_file(&record, &inverse)?));
            self.unsynced.in_bulk = self.round_records >= BULK;
            if !is_pending && at_head {
                self.lease.lower_head(record.previous());
            } else if is_pending
                && !(may_run && self.undo_one(&record, &inverse, abandoning.as_deref_mut())?)
            {
                let directories = || directories_above(&inverse).chain(directories_named(&inverse));
                memory::grow_map(&mut self.needed, directories().count())?;
                self.needed.extend(directories().map(|directory| (directory, ())));
            }
            (position, budget_records) = (record.previous(), budget_records - 1);
            // A pass that has met a failure would meet it again each time that it came back.
            if self.need == Need::Drain && self.failures == 0 && self.lease.is_wanted() {
                break;
            }
        }
        self.mark()?;
        Ok(position)
    }

    /// Whether a newer record is pending on a page's file, or on a page of a record's file.
    fn waits_on_its_file(&self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<bool> {
        if let Inverse::Paged(paged) = inverse {
            return Ok(self.newest(paged.file_key)? > record.position());
        }
        for &key in record.keys().iter().filter(|_| !inverse.is_about_directory()) {
            if self.newest(keys::share(key, self.lease.xid()))? > record.position() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn undo_key_alone(&mut self, key: u64) -> Result<bool> {
        while let position @ 1.. = self.newest(key)? {
            if !self.undo_alone(position, 0)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Undoes a record after the newer ones on its keys, and no others. False if that cannot be done.
    fn undo_alone(&mut self, position: u64, depth: u32) -> Result<bool> {
        let mut bytes = Vec::new();
        let record = self.reader.read(position, &mut bytes)?;
        let inverse = payload::decode(&record)?;
        if depth == MOST_DEPTH || is_share(&inverse) || self.waits_on_its_file(&record, &inverse)? {
            return Ok(false);
        }
        for &key in record.keys() {
            // What the transaction did beneath a directory is found only along the chain.
            if inverse.is_about_directory() && self.newest(keys::share(key, self.lease.xid()))? != 0
            {
                return Ok(false);
            }
            while let Some(newer) = Some(self.newest(key)?).filter(|&newest| newest > position) {
                if !self.undo_alone(newer, depth + 1)? {
                    return Ok(false);
                }
            }
        }
        self.undo_one(&record, &inverse, None)
    }

    /// Applies one inverse, and says whether it succeeded.
    fn undo_one(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        abandoning: Option<&mut Abandoning<'_>>,
    ) -> Result<bool> {
        patience::working(1);
        let needs_order = inverse.needs_order();
        let file_key =
            if let Inverse::Paged(paged) = inverse { Some(paged.file_key) } else { None };
        let own = (record.keys().iter().copied().chain(file_key))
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
        let (root, mut inverse) = (self.site.root, *inverse);
        let translated = self
            .site
            .translation(record.position())
            .map_or(Ok(()), |here| here.apply(&mut inverse));
        match translated.map_or_else(|error| Ok(Err(error)), |()| self.restore(record, &inverse))? {
            Ok(()) => self
                .litter
                .extend(inverse.litter().map(|place| (place.parent_inode, place.path.to_vec()))),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return Err(error),
            Err(error) => match abandoning.filter(|abandoning| abandoning.covers(&inverse)) {
                Some(abandoning) => abandoning.give_up(
                    root,
                    &mut self.directories,
                    &mut self.unsynced,
                    record,
                    &inverse,
                )?,
                None => {
                    self.lacks_space |= is_lack_of_space(&error);
                    self.failure.get_or_insert(error.in_file(inverse.path()));
                    self.failures += 1;
                    return Ok(false);
                }
            },
        }
        self.round.extend(touched);
        self.round_records += 1;
        self.unmarked.extend(record.keys().iter().copied().zip(record.links().iter().copied()));
        self.lease.settled(record, record.position() == self.lease.head());
        Ok(true)
    }

    /// The inner result is the inverse's own, after all the space that could be found for it.
    fn restore(&mut self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<Result<()>> {
        let (root, xid) = (self.site.root, self.lease.xid());
        if let (HAS_BALLAST, Some(contents)) = (record.offset(), inverse.contents()) {
            hold::drop_ballast(root, xid, hold::space_for(contents.bytes.len()));
        }
        let attempt =
            |Self { site, lease, directories, unsynced, pages, .. }: &mut Self| match inverse {
                Inverse::Paged(paged) => {
                    pages.restore(*site, directories, unsynced, paged, lease.is_aborted())
                }
                _ => restore::restore(root, directories, unsynced, inverse),
            };
        let mut restored = attempt(self);
        if restored.as_ref().is_err_and(is_lack_of_space) {
            restored = self.mark().map(|()| attempt(self))?;
        }
        if restored.as_ref().is_err_and(is_lack_of_space) {
            hold::drop_ballast(root, xid, u64::MAX);
            restored = attempt(self);
        }
        Ok(restored)
    }

    /// Ends the round.
    fn mark(&mut self) -> Result<()> {
        let root = self.site.root;
        self.unsynced.sync(root)?;
        self.lease.mark()?;
        for (parent_inode, path) in self.litter.drain(..) {
            // What cannot be removed now goes when the transaction ends.
            let reached = self.directories.reach(root, &Place { parent_inode, path: &path });
            let _ =
                reached.and_then(|(hold, name)| root.disk.change(hold.fd, name, Change::Unlink));
        }
        self.pages = PageUndo::default();
        self.unmarked.clear();
        self.round.clear();
        self.round_records = 0;
        Ok(())
    }
}

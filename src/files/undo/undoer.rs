//! Undoing a chain of file records: all of it, a budget of it, or what one key needs.
//! 1. A record is applied only when it is the newest pending one on each of its keys.
//! 2. Inverses go in rounds, as operations do: one that moves a name or changes a directory is
//!    synced and marked before another that shares a key or a directory with it begins.
//! 3. A failed inverse stays pending, and so does every older record that it depends on.
//! 4. A detour is the one exception to the first rule: see `detours`.
//! 5. Space comes back with each round, and an inverse that finds none is tried again after that.

use std::collections::HashMap;
use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64;

use super::abandon::Abandoning;
use super::detours::Detours;
use super::restore::{self, Obstacle};
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::hold;
use crate::files::kept::to_path;
use crate::files::pages::record::{Paged, Part};
use crate::files::pages::undo::PageUndo;
use crate::files::paths::directories::Directories;
use crate::files::paths::keys;
use crate::files::records::inverse::{Identity, Inverse, Place};
use crate::files::records::payload::{self, FINGERPRINT, HAS_BALLAST, IN_STAGED_TREE};
use crate::files::stuck::{self, Remedy, Stuck};
use crate::files::unsynced::{BULK, Unsynced};
use crate::os::disk::{Change, Errno};
use crate::os::error::{Error, Result};
use crate::os::{memory, patience};
use crate::store::face::{Lease, Leasing, Need, Progress, Reader, waited_too_long};
use crate::undo::Record;

/// How far settling one record may reach through others' keys before the chain is unwound instead.
const MOST_DEPTH: u32 = 8;

/// Up to this many records, unwinding a chain is as quick as a detour.
const FEW_RECORDS: usize = 16;
/// An error names this many stuck paths beside its own.
const MOST_NAMED: usize = 8;

/// What a pass does about an inverse that another program has got in the way of. In a staged tree
/// it always clears the way, and failing that gives up, so that the old tree comes back.
pub(crate) enum Policy<'p, 'a> {
    Report,
    SetAside,
    Abandon(&'p mut Abandoning<'a>),
}

pub(crate) fn undo(site: Site<'_>, xid: u64, lowest: u64) -> Result<()> {
    whole_pass(site, xid, lowest.max(1), &mut Policy::Report)
}

/// Undoes a chain down to `lowest`.
pub(crate) fn whole_pass(
    site: Site<'_>,
    xid: u64,
    lowest: u64,
    policy: &mut Policy<'_, '_>,
) -> Result<()> {
    loop {
        let Some(mut undoer) = Undoer::wait(site, xid, Need::Drain)? else { return Ok(()) };
        let (records, head) = (undoer.lease.records(), undoer.lease.head());
        let has_given_way = undoer.unwind(head, lowest, usize::MAX, policy)? >= lowest;
        undoer.lease.leave_off(0, !undoer.stuck.is_empty());
        undoer.note_stuck(has_given_way);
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
        &mut Policy::Report,
    )?;
    undoer.note_stuck(undoer.forgot_failures);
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
        if undoer.undo_alone(key, position, 0)? {
            continue;
        }
        undoer.unwind_afresh(position)?;
        // Older records may hold the space that this one needs.
        if undoer.lacks_space {
            undoer.unwind_afresh(1).and_then(|()| undoer.unwind_afresh(position))?;
        }
        if undoer.newest(key)? >= position {
            undoer.note_stuck(true);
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
    /// The directories that such records have yet to move or change.
    astray: HashMap<u64, ()>,
    /// An earlier step of this pass met failures, so any directory may be needed.
    forgot_failures: bool,
    failure: Option<Error>,
    stuck: Vec<Stuck>,
    /// Loaded with the first record.
    detours: Option<Detours>,
    has_durable_detours: bool,
    /// Gives up on records in staged trees, and keeps what is set aside.
    keeping: Abandoning<'u>,
    /// A staged tree has been taken back since the last mark.
    has_tree: bool,
    lacks_space: bool,
}

/// Whether a shortcut succeeded. The long way is still open, unless a sync has failed.
fn unless_fatal(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Err(error),
        result => Ok(result.is_ok()),
    }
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
            keeping: Abandoning::beneath(site.root, lease.xid(), b""),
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
            astray: HashMap::new(),
            forgot_failures: false,
            failure: None,
            stuck: Vec::new(),
            detours: None,
            has_durable_detours: !site.root.is_power,
            has_tree: false,
            lacks_space: false,
        }
    }

    /// Gives up the lease, and removes the hold if that was the last record.
    fn finish(self) {
        let (root, xid, is_finished) = (self.site.root, self.lease.xid(), self.lease.is_finished());
        let need = self.need;
        drop(self);
        match need {
            _ if !is_finished => {}
            Need::Key => hold::remove_quickly(root, xid),
            Need::Drain => hold::remove(root, xid, false),
        }
    }

    /// Tells other processes of the failures, as well as it can. With `adds`, earlier ones stand.
    fn note_stuck(&mut self, adds: bool) {
        let (root, xid) = (self.site.root, self.lease.xid());
        // A key that is asked for again and again would make the list grow.
        let is_known = self.need == Need::Key && stuck::exists(root, xid);
        if self.lease.is_aborted() && !self.lease.is_finished() && !is_known {
            let _ = stuck::write(root, xid, &self.stuck, adds);
        }
    }

    fn unwind_afresh(&mut self, lowest: u64) -> Result<()> {
        self.mark()?;
        (self.failure, self.stuck, self.lacks_space) = (None, Vec::new(), false);
        self.needed.clear();
        self.astray.clear();
        self.unwind(self.lease.head(), lowest, usize::MAX, &mut Policy::Report).map(drop)
    }

    fn outcome(&mut self) -> Result<()> {
        let Some(failure) = self.failure.take() else { return Ok(()) };
        let mut error = match self.stuck.len() - 1 {
            0 => failure
                .recast(ErrorKind::Unrestored, "a change could not be undone, and stays pending"),
            more => failure.recast(
                ErrorKind::Unrestored,
                format_args!("this change and {more} more could not be undone, and stay pending"),
            ),
        };
        for Stuck { path, cause, .. } in self.stuck.iter().skip(1).take(MOST_NAMED) {
            error = error.followed_by(format_args!("{path:?}: {cause}"));
        }
        if self.stuck.iter().any(|stuck| stuck.remedy == Remedy::SetAside) {
            error = error.followed_by(
                "set_aside, or `rescind recover --set-aside`, keeps what is in the way and finishes the undo",
            );
        }
        Err(error)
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
        policy: &mut Policy<'_, '_>,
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
                        || self.waits_on_its_file(&record, &inverse)?
                        || self.successor(&record, &inverse)? != 0));
            self.unsynced.in_bulk = self.round_records >= BULK;
            if !is_pending && at_head {
                self.lease.lower_head(record.previous());
            } else if is_pending && !(may_run && self.undo_one(&record, &inverse, Some(policy))?) {
                let directories = || directories_above(&inverse).chain(directories_named(&inverse));
                memory::grow_map(&mut self.needed, directories().count())?;
                self.needed.extend(directories().map(|directory| (directory, ())));
                if !is_share(&inverse) {
                    memory::grow_map(&mut self.astray, inverse.places().len())?;
                    self.astray.extend(directories_named(&inverse).map(|named| (named, ())));
                }
            }
            (position, budget_records) = (record.previous(), budget_records - 1);
            // A pass that has met a failure would meet it again each time that it came back.
            if self.need == Need::Drain && self.stuck.is_empty() && self.lease.is_wanted() {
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
            if !self.undo_alone(key, position, 0)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Undoes a key's record after the newer ones on its keys, and no others. False if that cannot be
    /// done.
    fn undo_alone(&mut self, key: u64, position: u64, depth: u32) -> Result<bool> {
        let mut bytes = Vec::new();
        let record = self.reader.read(position, &mut bytes)?;
        self.reader.expect_key(&record, key)?;
        let inverse = payload::decode(&record)?;
        if depth == MOST_DEPTH || is_share(&inverse) || self.waits_on_its_file(&record, &inverse)? {
            return Ok(false);
        }
        for &key in record.keys() {
            while let Some(newer) = Some(self.newest(key)?).filter(|&newest| newest > position) {
                if !self.undo_alone(key, newer, depth + 1)? {
                    return Ok(false);
                }
            }
        }
        // What the transaction did beneath a directory is found only along the chain.
        let (mut has_work_beneath, new) = (false, keys::of_new(&record, &inverse));
        let goes_to_hold = inverse.places().iter().any(Place::is_in_hold);
        for &key in record.keys().iter().filter(|_| inverse.is_about_directory()) {
            // None of that is newer than the directory's move to the hold.
            has_work_beneath |= (!goes_to_hold || Some(key) == new)
                && self.newest(keys::share(key, self.lease.xid()))? != 0;
        }
        if has_work_beneath {
            return Ok(depth == 0
                && new.is_some()
                && self.undo_with_all_beneath(&record, &inverse)?);
        }
        Ok(self.pass_successors(&record, &inverse, depth)?
            && self.undo_one(&record, &inverse, None)?)
    }

    fn detours(&mut self) -> Result<&Detours> {
        let (root, lease) = (self.site.root, &self.lease);
        let detours = match self.detours.take() {
            None if lease.is_aborted() => Detours::load(root, lease.xid(), lease.head())?,
            loaded => loaded.unwrap_or_default(),
        };
        Ok(self.detours.insert(detours))
    }

    fn may_detour(&mut self) -> Result<bool> {
        let is_long = self.lease.records() > self.lease.most_records().min(FEW_RECORDS) as u64;
        Ok(self.lease.is_aborted() && is_long && !self.detours()?.is_full())
    }

    /// The inverse as it applies here and now, in a copy of the root or after detours.
    fn locate<'r>(&mut self, position: u64, inverse: &Inverse<'r>) -> Result<Result<Inverse<'r>>> {
        let (detours, mut inverse) = (self.detours()?, *inverse);
        let last = detours
            .last_replacement(position)
            .map(|numbers| inverse.identities()[0].with_numbers(numbers));
        self.directories.redirects = detours.redirects(position);
        let translated =
            self.site.translation(position).map_or(Ok(()), |here| here.apply(&mut inverse));
        // A copy that was taken after the detour has translated that file already.
        let place = inverse.places().last().copied();
        let there = last
            .zip(place)
            .and_then(|(_, place)| restore::file_at(self.site.root, &mut self.directories, &place));
        if let Some((last, _)) = last.zip(there).filter(|(last, (_, there))| last.is(there)) {
            inverse.parts_mut().1[0] = last;
        }
        Ok(translated.map(|()| inverse))
    }

    /// Takes a new directory back whole, by a detour. False if that cannot be done.
    fn undo_with_all_beneath(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
    ) -> Result<bool> {
        let (root, xid, position) = (self.site.root, self.lease.xid(), record.position());
        let Ok(here) = self.locate(position, inverse)? else { return Ok(false) };
        let (&[_, place], Some(made)) = (here.places(), here.identities().first()) else {
            return Ok(false);
        };
        let there = restore::file_at(root, &mut self.directories, &place);
        if !(self.may_detour()? && there.is_some_and(|(_, there)| there.is(made))) {
            return Ok(false);
        }
        self.mark()?;
        let detours = self.detours.take().unwrap_or_default();
        let taken = match made.is_staged {
            true => detours.add(root, xid, position, *made),
            false => detours.take_made(root, (xid, position), &mut self.directories, &place),
        };
        let is_undone = unless_fatal(taken)? && self.undo_one(record, inverse, None)?;
        self.detours = None;
        self.mark().map(|()| is_undone)
    }

    /// The position of the pending record that replaced this one's file again, or 0.
    fn successor(&self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<u64> {
        let newest = keys::of_successor(record, inverse).map_or(Ok(0), |key| self.newest(key))?;
        Ok(if newest > record.position() { newest } else { 0 })
    }

    /// Undoes the replacements that came after a record's own, or voids them by a detour. False if
    /// neither can be done.
    fn pass_successors(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        depth: u32,
    ) -> Result<bool> {
        let (root, xid, position) = (self.site.root, self.lease.xid(), record.position());
        let Some(next_key) = keys::of_successor(record, inverse) else { return Ok(true) };
        while let next @ 1.. = self.successor(record, inverse)? {
            if self.detours()?.last_replacement(position).is_some() {
                break;
            }
            // The file that is there now leads straight to the end of the run.
            let here = self.locate(position, inverse)?.ok().filter(|_| !inverse.replaces_again());
            let there = here
                .and_then(|here| restore::file_at(root, &mut self.directories, &here.places()[1]));
            let owner = there
                .map_or(Ok(None), |(stat, _)| self.site.owner(keys::inode(root, &stat), None))?;
            let last_key = owner.filter(|(owner, _)| owner.xid == xid).map(|(_, key)| key);
            let last = last_key.map_or(Ok(0), |key| self.newest(key))?;
            if let (true, Some((_, there))) = (last > next, there)
                && self.may_detour()?
                && self.ends_run(last, inverse, &there)?
            {
                self.mark()?;
                let added = self.detours.take().unwrap_or_default().add(root, xid, position, there);
                self.has_durable_detours |= added.is_ok();
                return unless_fatal(added);
            }
            let key = last_key.filter(|_| last > next).unwrap_or(next_key);
            if !self.undo_alone(key, last.max(next), depth + 1)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the record at a position put this very file in the place of a run's earlier one.
    fn ends_run(&mut self, position: u64, first: &Inverse<'_>, there: &Identity) -> Result<bool> {
        let mut bytes = Vec::new();
        let last = payload::decode(&self.reader.read(position, &mut bytes)?)?;
        let place_of = |inverse: &Inverse<'_>| {
            inverse.places().get(1).map(|place| (place.parent_inode, place.path.to_vec()))
        };
        Ok(last.replaces_again()
            && place_of(&last) == place_of(first)
            && self.locate(position, &last)?.is_ok_and(|last| last.identities()[0].is(there)))
    }

    /// Applies one inverse, and says whether it succeeded. It has a policy only in its turn, when
    /// a failure cannot be for want of another record.
    fn undo_one(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        policy: Option<&mut Policy<'_, '_>>,
    ) -> Result<bool> {
        patience::working(1);
        let is_void = self.detours()?.voids(record.position(), inverse);
        if !self.has_durable_detours
            && (is_void || self.detours()?.last_replacement(record.position()).is_some())
        {
            Detours::make_durable(self.site.root, self.lease.xid())?;
            self.has_durable_detours = true;
        }
        let needs_order = inverse.needs_order() && !is_void;
        let file_key =
            if let Inverse::Paged(paged) = inverse { Some(paged.file_key) } else { None };
        let own = (record.keys().iter().copied().chain(file_key))
            .chain(directories_named(inverse))
            .chain(keys::of_successor(record, inverse))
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
        let here = if is_void { Ok(*inverse) } else { self.locate(record.position(), inverse)? };
        let restored = match &here {
            Ok(_) if is_void => Ok(()),
            Ok(here) => self.restore(record, here)?,
            Err(error) => Err(error.clone()),
        };
        let inverse = here.unwrap_or(*inverse);
        match restored {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return Err(error),
            Err(error) if self.overcome(record, &inverse, error.clone(), policy)? => {}
            Err(_) => return Ok(false),
        }
        self.has_tree |= inverse.placed().is_some_and(|placed| placed.is_staged);
        self.litter.extend(inverse.litter().map(|place| (place.parent_inode, place.path.to_vec())));
        self.round.extend(touched);
        self.round_records += 1;
        self.unmarked.extend(record.keys().iter().copied().zip(record.links().iter().copied()));
        self.lease.settled(record, record.position() == self.lease.head());
        Ok(true)
    }

    /// Does what the policy allows about a failed inverse, and says whether its record is now settled.
    fn overcome(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        mut error: Error,
        policy: Option<&mut Policy<'_, '_>>,
    ) -> Result<bool> {
        let Some(policy) = policy else { return Ok(false) };
        let root = self.site.root;
        // Beneath a directory that is not back yet, a failure is no sign of another program.
        let is_early = self.forgot_failures
            || directories_above(inverse).any(|above| self.astray.contains_key(&above));
        let is_in_staged =
            self.lease.is_aborted() && record.offset() & IN_STAGED_TREE != 0 && !is_early;
        let clears = matches!(policy, Policy::SetAside)
            || is_in_staged
            || inverse.placed().is_some_and(|placed| placed.is_staged);
        let mut obstacle = Obstacle::of(root, &mut self.directories, inverse);
        // Another program may be making the file again as fast as it is moved.
        for _ in 0..if clears { 4 } else { 0 } {
            let Some(found) = obstacle.take() else { break };
            let cleared = found.set_aside(root, &mut self.keeping.keeper, &mut self.unsynced);
            error = match cleared
                .map_or_else(|error| Ok(Err(error)), |()| self.restore(record, inverse))?
            {
                Ok(()) => return Ok(true),
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return Err(error),
                Err(error) => error,
            };
            obstacle = Obstacle::of(root, &mut self.directories, inverse)
                .filter(|_| error.errno().is_none());
        }
        let remedy = match (obstacle, error.errno()) {
            (Some(_), _) => Remedy::SetAside,
            (None, Some(_)) => Remedy::Retry,
            (None, None) => Remedy::Abandon,
        };
        let abandoning = match policy {
            Policy::Abandon(abandoning) if abandoning.covers(inverse) => Some(&mut **abandoning),
            _ => None,
        };
        let (directories, unsynced) = (&mut self.directories, &mut self.unsynced);
        if let Some(abandoning) = abandoning {
            return abandoning.give_up(root, directories, unsynced, record, inverse).map(|()| true);
        } else if is_in_staged && remedy == Remedy::Abandon {
            return self
                .keeping
                .give_up(root, directories, unsynced, record, inverse)
                .map(|()| true);
        }
        let error = error.in_file(inverse.path());
        let path = error.path().map_or_else(|| to_path(inverse.path()), Into::into);
        memory::grow(&mut self.stuck, 1)?;
        self.stuck.push(Stuck { xid: record.xid(), path, cause: error.cause(), remedy });
        self.lacks_space |= is_lack_of_space(&error);
        self.failure.get_or_insert(error);
        Ok(false)
    }

    /// The inner result is the inverse's own, after all the space that could be found for it.
    fn restore(&mut self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<Result<()>> {
        let (root, xid) = (self.site.root, self.lease.xid());
        if let (HAS_BALLAST, Some(contents)) = (record.offset() & HAS_BALLAST, inverse.contents()) {
            hold::drop_ballast(root, xid, hold::space_for(contents.bytes.len()));
        }
        let attempt =
            |Self { site, lease, directories, unsynced, pages, keeping, .. }: &mut Self| {
                match inverse {
                    Inverse::Paged(paged) => {
                        let paged = (paged, record.links().first() == Some(&0));
                        pages.restore(*site, directories, unsynced, paged, lease.is_aborted())
                    }
                    _ => {
                        if let fingerprint @ 1.. = record.offset() & FINGERPRINT
                            && let Some(changed) =
                                Obstacle::if_changed(root, directories, inverse, fingerprint)?
                        {
                            changed.set_aside(root, &mut keeping.keeper, unsynced)?;
                        }
                        restore::restore(root, directories, unsynced, inverse)
                    }
                }
            };
        let mut restored = attempt(self);
        if restored.as_ref().is_err_and(is_lack_of_space) {
            restored = self.mark().map(|()| attempt(self))?;
        }
        if restored.as_ref().is_err_and(is_lack_of_space) {
            hold::drop_ballast(root, xid, u64::MAX);
            if self.detours()?.is_empty() {
                hold::sift(root, xid);
            }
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
        if std::mem::take(&mut self.has_tree) && !self.lease.is_aborted() {
            hold::sift(root, self.lease.xid());
        }
        self.pages = PageUndo::default();
        self.unmarked.clear();
        self.round.clear();
        self.round_records = 0;
        Ok(())
    }
}

//! Undoing a chain of file records: all of it, a budget of it, or what one key needs.
//! 1. A record is applied only after the newer ones that rest on it: see `order`.
//! 2. Inverses go in rounds, as operations do. Each round is synced, and then marked.
//! 3. A failed inverse stays pending, and so does every older record that it rests on.
//! 4. A detour is the one exception to the first rule: see `detours`.
//! 5. Space comes back with each round, and an inverse that finds none is tried again after that.

use std::vec::Vec;

use super::detours::Detours;
use super::order::{self, Tie, Waiting};
use super::restorer::Restorer;
use super::round::Round;
use crate::ErrorKind;
use crate::files::copies::origin::Site;
use crate::files::hold;
use crate::files::kept::Keeper;
use crate::files::paths::keys;
use crate::files::records::inverse::{Identity, Inverse};
use crate::files::records::payload::{self, HAS_BALLAST, IN_STAGED_TREE};
use crate::files::stuck::{self, Failures, Remedy};
use crate::files::unsynced::BULK;
use crate::os::error::{Error, Result};
use crate::os::patience;
use crate::store::face::{Lease, Leasing, Need, Progress, Reader, waited_too_long};
use crate::undo::Record;

/// How far settling one record may reach through others' keys before the chain is unwound instead.
const MOST_DEPTH: u32 = 8;

/// Up to this many records, unwinding a chain is as quick as a detour.
const FEW_RECORDS: usize = 16;

/// What a pass does about an inverse that another program has got in the way of. In a staged tree
/// it always clears the way, and failing that gives up, so that the old tree comes back.
pub(crate) enum Policy<'p> {
    Report,
    SetAside,
    /// Gives up at and beneath a path from the root, and counts the records.
    Abandon {
        top: &'p [u8],
        keeper: Keeper<'p>,
        records: u64,
    },
}

/// Undoes a chain down to `lowest`.
pub(crate) fn whole_pass<'u>(
    site: Site<'u>,
    xid: u64,
    lowest: u64,
    policy: &mut Policy<'u>,
) -> Result<()> {
    loop {
        let Some(mut undoer) = Undoer::wait(site, xid, Need::Drain)? else { return Ok(()) };
        let (records, head) = (undoer.lease.records(), undoer.lease.head());
        let has_given_way = undoer.unwind(head, lowest, usize::MAX, policy)? >= lowest;
        undoer.lease.leave_off(0, undoer.failures.any());
        undoer.note_stuck(has_given_way);
        let may_have_space = undoer.failures.lack_space() && undoer.lease.records() < records;
        let outcome = undoer.failures.outcome();
        undoer.finish();
        if !has_given_way && !may_have_space {
            return outcome;
        }
    }
}

/// A whole pass, after which the chain may still be stuck.
pub(crate) fn try_pass<'u>(site: Site<'u>, xid: u64, policy: &mut Policy<'u>) -> Result<()> {
    match whole_pass(site, xid, 1, policy) {
        Err(error) if error.kind() == ErrorKind::Unrestored => Ok(()),
        outcome => outcome,
    }
}

pub(crate) fn step(site: Site<'_>, xid: u64, budget_records: usize) -> Result<Progress> {
    let mut undoer = match site.root.store.lease(xid, Need::Drain, false)? {
        Leasing::Held(lease) => Undoer::new(site, lease, Need::Drain),
        Leasing::Gone => return Ok(Progress::Finished),
        Leasing::Busy => return Ok(Progress::Busy),
    };
    let (head, resume) = (undoer.lease.head(), undoer.lease.resume());
    let resumes = (1..head).contains(&resume);
    if resumes {
        undoer.waiting = Waiting::unknown();
    }
    undoer.lease.leave_off(0, false);
    let start = if resumes { resume } else { head };
    let next = undoer.unwind(start, 1, budget_records, &mut Policy::Report)?;
    undoer.note_stuck(resumes);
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
        if undoer.failures.lack_space() {
            undoer.unwind_afresh(1).and_then(|()| undoer.unwind_afresh(position))?;
        }
        if undoer.newest(key)? >= position {
            undoer.note_stuck(true);
            return undoer
                .failures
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
    restorer: Restorer<'u>,
    round: Round,
    waiting: Waiting,
    failures: Failures,
    /// Loaded with the first record, and again after each that is added.
    detours: Option<Detours>,
}

/// Whether a shortcut succeeded. The long way is still open, unless a sync has failed.
fn unless_fatal(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Err(error),
        result => Ok(result.is_ok()),
    }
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
        let (round, waiting, failures, detours) = Default::default();
        let (reader, restorer) =
            (site.root.store.reader(lease.xid()), Restorer::new(site, lease.xid()));
        Self { site, lease, need, reader, restorer, round, waiting, failures, detours }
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
            let _ = self.failures.write(root, xid, adds);
        }
    }

    fn unwind_afresh(&mut self, lowest: u64) -> Result<()> {
        self.mark()?;
        (self.failures, self.waiting) = Default::default();
        self.unwind(self.lease.head(), lowest, usize::MAX, &mut Policy::Report).map(drop)
    }

    fn newest(&self, key: u64) -> Result<u64> {
        self.round.newest(&self.lease, key)
    }

    /// The newest pending record on a tie's key, if the record at `position` must wait for it.
    fn awaited(&self, (tie, key): (Tie, u64), position: u64) -> Result<Option<u64>> {
        let after = if tie == Tie::Beneath { 0 } else { position };
        Ok(Some(self.newest(key)?).filter(|&newest| newest > after))
    }

    /// Goes down the chain from `position` to `lowest`, and returns where it stopped.
    fn unwind(
        &mut self,
        mut position: u64,
        lowest: u64,
        mut budget_records: usize,
        policy: &mut Policy<'u>,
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
            let may_run = is_newest && (at_head || !self.is_held_up(&record, &inverse)?);
            self.restorer.set_in_bulk(self.round.records() >= BULK);
            if !is_pending && at_head {
                self.lease.lower_head(record.previous());
            } else if is_pending && !(may_run && self.undo_one(&record, &inverse, Some(policy))?) {
                self.waiting.add(&inverse)?;
            }
            (position, budget_records) = (record.previous(), budget_records - 1);
            // A pass that has met a failure would meet it again each time that it came back.
            if self.need == Need::Drain && !self.failures.any() && self.lease.is_wanted() {
                break;
            }
        }
        self.mark()?;
        Ok(position)
    }

    /// For a walk, which has seen to the record's own keys and knows what is left beneath it.
    fn is_held_up(&self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<bool> {
        let mut ties = order::ties(record, inverse);
        ties.retain(|(tie, _)| !matches!(tie, Tie::Key | Tie::Beneath));
        ties.into_iter().try_fold(self.waiting.holds_up(inverse), |waits, tie| {
            Ok(waits || self.awaited(tie, record.position())?.is_some())
        })
    }

    fn undo_key_alone(&mut self, key: u64) -> Result<bool> {
        while let position @ 1.. = self.newest(key)? {
            if !self.undo_alone(key, position, 0)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Undoes a key's record after those that it waits for, and no others. False if it cannot.
    fn undo_alone(&mut self, key: u64, position: u64, depth: u32) -> Result<bool> {
        let mut bytes = Vec::new();
        let record = self.reader.read(position, &mut bytes)?;
        self.reader.expect_key(&record, key)?;
        let inverse = payload::decode(&record)?;
        if depth == MOST_DEPTH || inverse.is_share() {
            return Ok(false);
        }
        for (tie, key) in order::ties(&record, &inverse) {
            while let Some(newer) = self.awaited((tie, key), position)? {
                let is_passed = match tie {
                    Tie::File => false,
                    Tie::Key => self.undo_alone(key, newer, depth + 1)?,
                    Tie::Beneath => {
                        let is_new = depth == 0 && keys::of_new(&record, &inverse).is_some();
                        return Ok(is_new && self.undo_with_all_beneath(&record, &inverse)?);
                    }
                    Tie::Successor if self.detours()?.last_replacement(position).is_some() => break,
                    Tie::Successor => {
                        self.pass_successor(position, &inverse, (key, newer), depth)?
                    }
                };
                if !is_passed {
                    return Ok(false);
                }
            }
        }
        self.undo_one(&record, &inverse, None)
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
        let redirects = detours.redirects(position);
        self.restorer.redirect(redirects);
        let translated =
            self.site.translation(position).map_or(Ok(()), |here| here.apply(&mut inverse));
        // A copy that was taken after the detour has translated that file already.
        let place = inverse.places().last().copied();
        let there = last.zip(place).and_then(|(_, place)| self.restorer.file_at(&place));
        if let Some((last, _)) = last.zip(there).filter(|(last, (_, there, _))| last.is(there)) {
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
        let there = self.restorer.file_at(&place).filter(|(_, there, _)| there.is(made));
        let (true, Some((.., parent))) = (self.may_detour()?, there) else { return Ok(false) };
        self.mark()?;
        let detours = self.detours.take().unwrap_or_default();
        let taken = match made.is_staged {
            true => detours.add(root, xid, position, None),
            false => detours.take_made(root, (xid, position), parent.fd, &place),
        };
        let is_undone = unless_fatal(taken)? && self.undo_one(record, inverse, None)?;
        self.detours = None;
        self.mark().map(|()| is_undone)
    }

    /// Undoes some of the replacements that came after a record's own, or voids them all by a detour.
    /// False if neither can be done.
    fn pass_successor(
        &mut self,
        position: u64,
        inverse: &Inverse<'_>,
        (next_key, next): (u64, u64),
        depth: u32,
    ) -> Result<bool> {
        let (root, xid) = (self.site.root, self.lease.xid());
        // The file that is there now leads straight to the end of the run.
        let here = self.locate(position, inverse)?.ok().filter(|_| !inverse.replaces_again());
        let there = here.and_then(|here| self.restorer.file_at(&here.places()[1]));
        let owner = there
            .as_ref()
            .map_or(Ok(None), |&(stat, ..)| self.site.owner(keys::inode(root, &stat), None))?;
        let last_key = owner.filter(|(owner, _)| owner.xid == xid).map(|(_, key)| key);
        let last = last_key.map_or(Ok(0), |key| self.newest(key))?;
        if let (true, Some((_, there, parent))) = (last > next, there)
            && self.may_detour()?
            // The detour would trust the last file's stamp.
            && !self.restorer.has_given_up_a_write(xid)?
            && self.ends_run(last, inverse, &there)?
        {
            self.mark()?;
            let detours = self.detours.take().unwrap_or_default();
            return unless_fatal(detours.add(root, xid, position, Some((there, parent.fd))));
        }
        let key = last_key.filter(|_| last > next).unwrap_or(next_key);
        self.undo_alone(key, last.max(next), depth + 1)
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
        policy: Option<&mut Policy<'u>>,
    ) -> Result<bool> {
        patience::working(1);
        let is_void = self.detours()?.voids(record.position(), inverse);
        let footprint = order::footprint(record, inverse, is_void);
        let writes_pages = order::writes_pages(inverse);
        let is_mixed = writes_pages.zip(self.round.writes_pages).is_some_and(|(it, all)| it != all);
        if is_mixed || !self.round.admits(&self.lease, &footprint) {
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
        self.restorer.note_litter(record, &inverse);
        self.round.add(&mut self.lease, record, &footprint);
        self.round.writes_pages = writes_pages.or(self.round.writes_pages);
        Ok(true)
    }

    /// Does what the policy allows about a failed inverse, and says whether its record is now settled.
    fn overcome(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        mut error: Error,
        policy: Option<&mut Policy<'u>>,
    ) -> Result<bool> {
        let Some(policy) = policy else { return Ok(false) };
        let is_in_staged = self.lease.is_aborted()
            && record.offset() & IN_STAGED_TREE != 0
            && !self.waiting.is_early(inverse);
        let clears = matches!(policy, Policy::SetAside)
            || is_in_staged
            || inverse.placed().is_some_and(|placed| placed.is_staged);
        let mut obstacle = self.restorer.obstacle(inverse, &error);
        // Another program may be making the file again as fast as it is moved.
        for _ in 0..if clears { 4 } else { 0 } {
            let Some(found) = obstacle.take() else { break };
            let cleared = self.restorer.set_aside(&found, record.xid());
            error = match cleared
                .map_or_else(|error| Ok(Err(error)), |()| self.restore(record, inverse))?
            {
                Ok(()) => return Ok(true),
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return Err(error),
                Err(error) => error,
            };
            obstacle = self.restorer.obstacle(inverse, &error).filter(|_| error.errno().is_none());
        }
        let remedy = match (obstacle, error.errno()) {
            (Some(_), _) => Remedy::SetAside,
            (None, Some(_)) => Remedy::Retry,
            (None, None) => Remedy::Abandon,
        };
        if let Policy::Abandon { top, keeper, records } = policy
            && inverse.places().iter().any(|place| place.is_at_or_beneath(top))
        {
            *records += 1;
            return self.restorer.give_up(Some((top, keeper)), record, inverse).map(|()| true);
        } else if is_in_staged && remedy == Remedy::Abandon {
            return self.restorer.give_up(None, record, inverse).map(|()| true);
        }
        self.failures.add(record.xid(), inverse.path(), error, remedy).map(|()| false)
    }

    /// The inner result is the inverse's own, after all the space that could be found for it.
    fn restore(&mut self, record: &Record<'_>, inverse: &Inverse<'_>) -> Result<Result<()>> {
        let (root, xid) = (self.site.root, self.lease.xid());
        if let (HAS_BALLAST, Some(contents)) = (record.offset() & HAS_BALLAST, inverse.contents()) {
            hold::drop_ballast(root, xid, hold::space_for(contents.bytes.len()));
        }
        let is_detoured = self.detours()?.last_replacement(record.position()).is_some();
        let how = (self.lease.is_aborted(), is_detoured);
        let attempt = |this: &mut Self| this.restorer.apply(record, inverse, how);
        let mut restored = attempt(self);
        if restored.as_ref().is_err_and(Error::is_lack_of_space) {
            restored = self.mark().map(|()| attempt(self))?;
        }
        if restored.as_ref().is_err_and(Error::is_lack_of_space) {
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
        self.restorer.sync()?;
        self.lease.mark()?;
        // A link whose undo has failed would pass for another program's once it is the last name.
        if self.restorer.tidy() && !self.lease.is_aborted() && !self.failures.any() {
            hold::sift(self.site.root, self.lease.xid());
        }
        self.round.clear();
        Ok(())
    }
}

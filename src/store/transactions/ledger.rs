//! The shared state under the store's mutex, and what each record does to it.
//!
//! Appending, recovery and the repair after a killed appender all come through here.
//! 1. The chains and the index say what the log says, or the index is stale and says nothing.
//! 2. Applying a record twice, or again after a part, gives the same state as applying it once.
//! 3. A mark takes effect only once it is durable, so nothing shows as settled that a recovery
//!    would undo again.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};
use std::vec::Vec;

use static_assertions::assert_eq_size;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::about::{About, LABEL_IS_GID};
use super::chain::{
    self, ChainId, Family, KIND_ABORT, KIND_ABOUT, KIND_COMMIT, KIND_MARK, KIND_PREPARE, Mark,
    slot_of,
};
use super::gids::{GidTable, Gids};
use super::index::{self, Index, Keys, Survey};
use super::rebuild;
use super::stamps::Stamps;
use super::table::{Slots, Stage, Table};
use super::takings::Takings;
use super::waits::{Line, Waits};
use super::writes::Writes;
use crate::ErrorKind;
use crate::os::error::{Error, Result};
use crate::os::home::Home;
use crate::os::lock::{Held, Mutex};
use crate::os::presence::Presence;
use crate::os::shared::{Carver, Memory, Part, shareable};
use crate::store::log::{
    KIND_NEXT_SEGMENT, Log, Placing, Segments, Space, control_record, stride_of,
};
use crate::undo::key_index::{Chain, KeyIndex, Spot};
use crate::undo::{NewRecord, Record, rules};

/// A transaction in a checkpoint.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SavedTransaction {
    xid: u64,
    began: u64,
    /// 0 unless it is prepared.
    prepare: u64,
    chains: [Chain; 2],
    promised_bytes: [u64; 2],
    marks: [u64; 2],
}

assert_eq_size!(SavedTransaction, [u8; 120]);

impl SavedTransaction {
    /// The marks that recovery would still have to read.
    pub fn marks(&self) -> impl Iterator<Item = u64> {
        self.marks.into_iter().filter(|&mark| mark != 0)
    }

    /// Later arithmetic on these numbers relies on this.
    pub fn is_possible(&self, end: u64, transactions: u32) -> bool {
        let [host, files] = self.chains;
        let positions = [self.began, self.prepare, host.first, host.head, files.first, files.head];
        let counts = [host.records, files.records].into_iter().chain(self.promised_bytes);
        slot_of(self.xid) < transactions as usize
            && positions.into_iter().chain(self.marks).all(|position| position < end)
            && counts.into_iter().all(chain::is_possible_count)
    }
}

#[repr(C)]
struct Control {
    mutex: Mutex,
    /// The last holder of the mutex died or failed, perhaps halfway through a record.
    needs_repair: AtomicU32,
    applied: AtomicU64,
    skipped: AtomicU64,
}

/// For each family, counts the times that keys became free.
#[repr(C)]
struct Releases([AtomicU64; 2]);

#[repr(transparent)]
struct Latches([Mutex; LATCHES]);

const LATCHES: usize = 64;

shareable!(atomic Control);
shareable!(atomic Latches);
shareable!(atomic Releases);

/// The log and all that is derived from it, as one process has them open.
pub(crate) struct Books {
    pub log: Log,
    pub presence: Arc<Presence>,
    pub(super) slots: Slots,
    pub(super) line: Line,
    pub(super) takings: Takings,
    pub writes: Writes,
    index: Index,
    gids: GidTable,
    space: Space,
    control: Part<Control>,
    releases: Part<Releases>,
    latches: Part<Latches>,
    pub memory: Arc<Memory>,
    /// When the mapped files were last claimed, if a copy of them could share their blocks.
    claimed: Option<AtomicU64>,
}

/// A backup takes longer than this to fill a disk.
const CLAIM_NANOSECONDS: u64 = 10_000_000;

impl Books {
    /// Takes the last parts of the shared memory.
    pub fn open(
        home: &Home,
        presence: Arc<Presence>,
        log: Log,
        mut carver: Carver,
        is_first: bool,
    ) -> Result<Self> {
        let transactions = log.mode.geometry.transactions as usize;
        let books = Self {
            control: carver.state(),
            releases: carver.state(),
            latches: carver.state(),
            index: Index::open(home, log.mode, &mut carver)?,
            slots: Slots::new(&mut carver, transactions),
            line: Line::new(&mut carver, transactions),
            takings: Takings::new(&mut carver, transactions),
            writes: Writes::new(&mut carver),
            gids: GidTable::new(&mut carver, log.mode)?,
            space: Space::new(&mut carver, transactions),
            memory: carver.memory(),
            claimed: None,
            presence,
            log,
        };
        let may_share = carver.finish(is_first)?;
        // The first process claims the log and the index as it recovers them.
        let claimed = if is_first { u64::MAX } else { 0 };
        Ok(Self { claimed: may_share.then(|| claimed.into()), ..books })
    }

    /// From now on the log and the index are in a state to be claimed again.
    pub fn start_claiming(&self) {
        self.claimed
            .iter()
            .for_each(|claimed| claimed.store(self.presence.gate.disk.now(), Relaxed));
    }

    #[inline(always)]
    pub fn lock(&self) -> Result<Ledger<'_>> {
        self.presence.check_process()?;
        if let Some(claimed) = &self.claimed {
            self.claim_again(claimed)?;
        }
        self.lock_as_is()
    }

    /// A backup with reflinks may be taken at any time.
    #[inline(never)]
    fn claim_again(&self, claimed: &AtomicU64) -> Result<()> {
        let (last, now) = (claimed.load(Relaxed), self.presence.gate.disk.now());
        if last == u64::MAX || now.abs_diff(last) < CLAIM_NANOSECONDS {
            return Ok(());
        }
        self.memory.claim()?;
        if !self.log.mode.is_read_only {
            let mut ledger = self.lock_as_is()?;
            ledger.index.claim().and_then(|()| ledger.segments.claim())?;
        }
        claimed.store(now, Relaxed);
        Ok(())
    }

    #[inline(always)]
    fn lock_as_is(&self) -> Result<Ledger<'_>> {
        let held = self.control.mutex.lock(&*self.presence)?;
        if held.holder_died {
            self.control.needs_repair.store(1, Relaxed);
        }
        // SAFETY: the mutex guards them all, and the ledger holds it for as long as it holds them.
        let mut ledger = unsafe {
            Ledger {
                books: self,
                index: self.index.locked()?,
                segments: self.space.locked(&self.log),
                table: self.slots.locked(&self.presence),
                waits: self.line.locked(),
                gids: self.gids.locked(),
                _held: held,
            }
        };
        if self.control.needs_repair.load(Relaxed) != 0 && !self.log.mode.is_read_only {
            ledger.repair()?;
        }
        Ok(ledger)
    }

    /// A short lock for a piece's own use, which some other keys share. It comes before the mutex.
    pub fn latch(&self, key: u64) -> Result<Held<'_, Presence>> {
        self.presence.check_process()?;
        self.latches.0[key as usize % LATCHES].lock(&*self.presence)
    }

    /// False only if no unfinished transaction has taken or announced the key.
    pub fn may_be_taken(&self, key: u64, family: Family) -> bool {
        self.slots.may_be_taken(key, family)
    }

    /// The slot whose chain holds a key, or `Some(None)` if none does. `None` if that cannot be told
    /// without the mutex.
    #[inline(always)]
    pub(super) fn glance(&self, key: u64, family: Family) -> Option<Option<usize>> {
        if !self.slots.may_be_taken(key, family) {
            return Some(None);
        }
        let found = self.index.glance(key, |hit| {
            Some(self.slots.glance(hit.chain, hit.position)? && family.has(hit.chain))
        });
        found.map(|chain| chain.map(ChainId::slot_of_number))
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, key: u64) {
        self.index.prefetch(key);
    }

    /// Changes before any key of the family is seen to be free again.
    pub fn releases(&self, family: Family) -> u64 {
        self.releases.0[family as usize].load(SeqCst)
    }

    /// The records applied and skipped, by all processes.
    pub fn counts(&self) -> (u64, u64) {
        (self.control.applied.load(Relaxed), self.control.skipped.load(Relaxed))
    }

    pub fn survey_index(&self) -> Result<Survey> {
        self.index.survey()
    }

    /// Makes the log and then the index durable, for a checkpoint at `position`.
    pub fn save(&self, position: u64, durably: bool) -> Result<()> {
        self.log.flush(position)?;
        self.index.save(&self.log, position, durably)
    }
}

/// Adds to a counter that only the mutex's holder changes.
#[inline(always)]
fn count(counter: &AtomicU64, more: u64) {
    counter.store(counter.load(Relaxed) + more, Relaxed);
}

/// Nothing waits for the disk while one of these lives, unless the index must be built again.
pub(crate) struct Ledger<'a> {
    books: &'a Books,
    pub segments: Segments<'a>,
    pub table: Table<'a>,
    /// Outside this file, only for checkpoints and checks: nothing there can reach an entry.
    pub index: Keys<'a>,
    pub(super) waits: Waits<'a>,
    gids: Gids<'a>,
    _held: Held<'a, Presence>,
}

type Buckets<'a> = KeyIndex<'a, Stamps<'a>>;

/// Looking keys up.
impl<'a> Ledger<'a> {
    #[inline(always)]
    pub fn log(&self) -> &'a Log {
        &self.books.log
    }

    /// Asks the index, after building it again if it is or proves to be stale.
    #[inline(always)]
    fn ask<T>(
        &mut self,
        mut question: impl FnMut(&Buckets<'_>) -> Result<T, crate::Error>,
    ) -> Result<T> {
        if !self.index.is_stale()
            && let Ok(answer) = question(&self.index.open(self.table.chains(), 0))
        {
            return Ok(answer);
        }
        self.rebuild_index(false)?;
        Ok(question(&self.index.open(self.table.chains(), 0))?)
    }

    #[cold]
    pub fn rebuild_index(&mut self, is_lenient: bool) -> Result<()> {
        if self.books.log.mode.is_read_only {
            return Err(index::damage(0));
        }
        self.index.discard()?;
        rebuild::index(
            &self.books.log,
            &mut self.segments,
            &mut self.table,
            &mut self.index,
            is_lenient,
        )
    }

    /// The transaction with a pending record on a key.
    pub(super) fn holder(&mut self, key: u64, family: Family) -> Result<Option<u64>> {
        let hit = self.ask(|index| index.find(key, |chain| family.has(chain)))?;
        Ok(hit.and_then(|hit| self.table.xid_in(ChainId::slot_of_number(hit.chain))))
    }

    /// The position of a key's newest pending record in one chain, or 0.
    pub(super) fn newest(&mut self, key: u64, id: ChainId) -> Result<u64> {
        self.ask(|index| index.newest(key, id.number()))
    }

    /// Fills `links` with the chain's newest record on each key, or gives a key that another holds.
    #[inline(always)]
    pub(super) fn link(
        &mut self,
        id: ChainId,
        keys: &[u64],
        links: &mut [u64],
    ) -> Result<Option<u64>> {
        let rivals = |chain| id.family.has(chain);
        Ok(self
            .ask(|index| rules::take_keys(index, keys, id.number(), rivals, links))?
            .map(|held| held.0))
    }

    /// Whether the index knows each chain's newest record. It would not if both its files were old.
    pub fn knows_every_head(&mut self) -> Result<bool> {
        for id in self.table.xids().into_iter().flat_map(ChainId::all_of) {
            let (chain, guard) = (self.table.chain(id), crossbeam_epoch::pin());
            if chain.head != 0 && chain.flags & Chain::HAS_GAPS == 0 {
                // Damage to the record is for whoever needs it to hear of.
                let Ok(&[key, ..]) = self.segments.read(chain.head, &guard).map(|head| head.keys())
                else {
                    continue;
                };
                let index = self.index.open(self.table.chains(), 0);
                if index.has(key, id.number(), chain.head) != Ok(true) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Whose an unfinished transaction is, and its label, as far as that is known.
    pub fn about(&mut self, xid: u64) -> Result<Option<(About, Vec<u8>)>> {
        let (first, guard) = (self.segments.began(slot_of(xid)), crossbeam_epoch::pin());
        let first = (first != 0).then(|| self.segments.read(first, &guard)).transpose()?;
        let logged = first.filter(|first| first.kind() == KIND_ABOUT && first.xid() == xid);
        let logged = logged.and_then(|first| About::parse(first.payload()));
        Ok(logged.or_else(|| Some((self.table.about(xid)?, Vec::new()))))
    }

    /// The GID that a transaction declared, and the end of the record that says so.
    pub(super) fn declared(&mut self, xid: u64) -> Result<Option<(Vec<u8>, u64)>> {
        let (position, guard) = (self.segments.began(slot_of(xid)), crossbeam_epoch::pin());
        let first = (position != 0).then(|| self.segments.read(position, &guard)).transpose()?;
        let declares = |first: &Record<'_>| {
            (first.kind(), first.xid(), first.offset()) == (KIND_ABOUT, xid, LABEL_IS_GID)
        };
        let gid_of = |first: Record<'_>| {
            About::parse(first.payload()).map(|(_, gid)| (gid, position + stride_of(&first)))
        };
        Ok(first.filter(declares).and_then(gid_of))
    }

    /// Whether it counts as prepared only by its declaration, and so may have stopped anywhere.
    pub fn is_presumed(&mut self, xid: u64) -> bool {
        self.table.stage(xid) == Stage::PREPARED
            && self.table.prepared_at(xid) == self.segments.began(slot_of(xid))
    }

    /// The log that cannot be reused until a transaction ends.
    pub fn log_bytes(&mut self, xid: u64) -> u64 {
        self.segments.held_bytes(slot_of(xid))
    }

    pub fn xid_of(&mut self, gid: &[u8]) -> Result<Option<u64>> {
        self.gids.xid_of(gid)
    }

    pub fn gid_of(&mut self, xid: u64) -> Result<Option<Vec<u8>>> {
        self.gids.gid_of(xid)
    }
}

/// Appending.
impl Ledger<'_> {
    /// Appends a record that undoes something. `links` are what [`link`](Self::link) just gave.
    #[inline(always)]
    pub(super) fn append_undo(
        &mut self,
        id: ChainId,
        record: NewRecord<'_>,
        links: &[u64],
    ) -> Result<()> {
        let mut spot = None;
        for (&key, &link) in record.keys.iter().zip(links) {
            spot = Some(self.spot_for(key, id, link != 0, links.len())?);
        }
        self.segments.make_room(record.stride(links.len()), Mark::bytes_for(links.len()))?;
        let placing =
            Placing { xid: id.xid, previous: self.table.chains()[id.number()].head, links };
        self.append(record, placing, spot.filter(|_| links.len() == 1))
    }

    /// Appends a decision or a mark, in the room that was kept for it.
    #[inline]
    pub(super) fn append_control(
        &mut self,
        xid: u64,
        record: NewRecord<'_>,
        previous: u64,
    ) -> Result<()> {
        self.append(record, Placing { xid, previous, links: &[] }, None)
    }

    #[inline(always)]
    fn append(
        &mut self,
        record: NewRecord<'_>,
        placing: Placing<'_>,
        spot: Option<Spot>,
    ) -> Result<()> {
        let guard = crossbeam_epoch::pin();
        let (record, extent) = self.segments.write(record, placing, &guard)?;
        // The record is whole, so it counts: if it cannot take effect now, a repair makes it.
        let published = self.publish(&record, extent, Indexing::At(spot));
        published.inspect_err(|_| self.books.control.needs_repair.store(1, Relaxed))
    }

    /// Logs whose an open transaction is, and says whether it could: only in its first record.
    pub(super) fn introduce(&mut self, xid: u64, label: &[u8], is_gid: bool) -> Result<bool> {
        let is_first = self.segments.began(slot_of(xid)) == 0;
        let Some(about) = self.table.about(xid).filter(|_| is_first) else { return Ok(false) };
        let payload = about.encode(label);
        let record = control_record(KIND_ABOUT, if is_gid { LABEL_IS_GID } else { 0 }, &payload);
        self.segments.make_room(record.stride(0), 0)?;
        self.append_control(xid, record, 0).map(|()| true)
    }

    pub(super) fn prepare(&mut self, xid: u64, gid: &[u8]) -> Result<()> {
        let record = control_record(KIND_PREPARE, 0, gid);
        self.gids.add(xid, gid, self.books.log.end())?;
        let room = self.segments.make_room(record.stride(0), 0);
        let appended = room.and_then(|()| self.append_control(xid, record, 0));
        appended.or_else(|error| self.gids.remove(xid).and(Err(error)))
    }

    /// Writes the decision of a prepared transaction, and gives its xid.
    pub(super) fn decide(&mut self, gid: &[u8], commit: bool) -> Result<u64> {
        let Some(xid) = self.gids.xid_of(gid)? else {
            let cause = std::format!("no transaction is prepared as \"{}\"", gid.escape_ascii());
            return Err(Error::new(ErrorKind::NotFound, cause));
        };
        let kind = if commit { KIND_COMMIT } else { KIND_ABORT };
        self.append_control(xid, control_record(kind, 0, &[]), 0)?;
        self.gids.remove(xid).map(|()| xid)
    }

    pub(super) fn count_applied(&mut self, records: u64) {
        count(&self.books.control.applied, records);
    }

    #[inline]
    pub(super) fn count_skipped(&mut self) {
        count(&self.books.control.skipped, 1);
    }
}

/// What a record is to do to the index.
#[derive(Clone, Copy)]
enum Indexing {
    /// With the entry for its only key, if one has been found.
    At(Option<Spot>),
    /// It is there already.
    Done,
}

/// Taking effect.
impl Ledger<'_> {
    /// Makes the record at the end of the log take effect, and moves the end past it.
    #[inline(always)]
    fn publish(&mut self, record: &Record<'_>, extent: u32, indexing: Indexing) -> Result<()> {
        if record.kind() != KIND_NEXT_SEGMENT {
            self.apply(record, extent, indexing)?;
        }
        self.segments.pass(record, extent)
    }

    #[inline(always)]
    fn apply(&mut self, record: &Record<'_>, extent: u32, indexing: Indexing) -> Result<()> {
        let (log, xid, position) = (&self.books.log, record.xid(), record.position());
        let damaged = |cause| log.damage(crate::Error::damaged(cause, 0), extent, position);
        if self.table.stage(xid) == Stage::FREE {
            if slot_of(xid) >= log.mode.geometry.transactions as usize {
                return Err(damaged("a record names an impossible transaction"));
            }
            self.occupy(xid)?;
        }
        self.segments.begin(slot_of(xid), position);
        self.segments.hold(extent, slot_of(xid));
        let stage = match (record.kind(), Family::of_kind(record.kind())) {
            (_, Some(_)) if record.links().is_empty() => {
                return Err(damaged("a record has no key"));
            }
            (_, Some(family)) => return self.enter(record, ChainId { xid, family }, indexing),
            (KIND_MARK, _) => {
                self.table.undoing_mut(ChainId::marked_by(record)).mark = position;
                return Ok(());
            }
            (KIND_ABOUT, _) => return Ok(()),
            (KIND_PREPARE, _) => Stage::PREPARED,
            (KIND_COMMIT, _) => Stage::COMMITTED,
            (KIND_ABORT, _) => Stage::ABORTED,
            _ => return Err(damaged("a record has an unknown kind")),
        };
        self.table.decide(xid, stage, position, position + stride_of(record));
        Ok(())
    }

    /// In recovery the slot may still hold an aborted transaction that was undone whole, which
    /// leaves no record of its end.
    fn occupy(&mut self, xid: u64) -> Result<()> {
        if let Some(undone) = self.table.xid_in(slot_of(xid)) {
            self.release(undone);
        }
        self.table.occupy(xid, 0)
    }

    #[inline(always)]
    fn enter(&mut self, record: &Record<'_>, id: ChainId, indexing: Indexing) -> Result<()> {
        let (position, promised_bytes) = (record.position(), Mark::bytes_for(record.keys().len()));
        if self.table.push(id, position, record.keys()) {
            self.segments.promise(0, promised_bytes);
        }
        let Indexing::At(spot) = indexing else { return Ok(()) };
        for &key in record.keys() {
            match self
                .is_indexing()
                .then(|| spot.map_or_else(|| self.spot_for(key, id, true, 1), Ok))
            {
                Some(Ok(spot)) => {
                    self.change(position, |index| index.put(spot, key, id.number(), position))?
                }
                // Replay leaves twins, for which a full disk may have no room. A rebuild leaves none.
                Some(Err(_)) => self.index.discard()?,
                None => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn is_indexing(&self) -> bool {
        !self.index.is_stale() && !self.books.log.mode.is_read_only
    }

    #[inline(always)]
    fn change(
        &mut self,
        position: u64,
        change: impl FnOnce(&mut Buckets<'_>) -> Result<(), crate::Error>,
    ) -> Result<()> {
        change(&mut self.index.open(self.table.chains(), position))
            .or_else(|_| self.index.discard())
    }

    /// The entry for a key's next record, with `needed` free if the key has none to reuse.
    #[inline(always)]
    fn spot_for(
        &mut self,
        key: u64,
        id: ChainId,
        may_have_one: bool,
        needed: usize,
    ) -> Result<Spot> {
        loop {
            let index = self.index.open(self.table.chains(), 0);
            let own = may_have_one.then(|| index.own_spot(key, id.number())).flatten();
            match own.or_else(|| index.free_spot(key, id.number(), needed)) {
                Some(spot) => return Ok(spot),
                None => self.index.add_level()?,
            }
        }
    }

    /// Makes a chain's logged mark take effect, if it has one. The mark is durable.
    pub fn finish_mark(&mut self, id: ChainId) -> Result<()> {
        let (position, guard) = (self.table.undoing(id).mark, crossbeam_epoch::pin());
        if position == 0 {
            return Ok(());
        }
        let Some(mark) = Mark::parse(&self.segments.read(position, &guard)?) else {
            let error = crate::Error::damaged("a mark is malformed", 0);
            return Err(self.books.log.damage(error, self.segments.extent_of(position)?, position));
        };
        self.books.releases.0[id.family as usize].fetch_add(1, SeqCst);
        if self.is_indexing() {
            let mut lowered = mark.lowered.iter();
            self.change(position, |index| {
                lowered.try_for_each(|&[key, older]| index.lower(key, id.number(), older))
            })?;
        }
        let (head, promised_bytes) = (self.table.chain(id).head, self.table.settle(id, &mark));
        compiler_fence(SeqCst);
        self.table.undoing_mut(id).mark = 0;
        self.segments.promise(promised_bytes, mark.promised_bytes);
        if self.books.log.split(head).0 > self.books.log.split(mark.head).0 {
            self.release_undone(id.xid);
        }
        Ok(())
    }

    /// Frees the segments above a transaction's heads. Only a chain with gaps needs its marks.
    fn release_undone(&mut self, xid: u64) {
        let mut highest = 0;
        for id in ChainId::all_of(xid) {
            let chain = self.table.chain(id);
            if (chain.flags & Chain::HAS_GAPS != 0 && chain.head != 0)
                || self.table.undoing(id).mark != 0
            {
                return;
            }
            highest = highest.max(chain.head);
        }
        self.segments.release_after(slot_of(xid), highest.max(self.table.prepared_at(xid)));
    }

    /// Forgets a finished transaction, and so frees its keys and segments.
    #[inline]
    pub fn release(&mut self, xid: u64) {
        let had_records =
            ChainId::all_of(xid).map(|id| self.table.chains()[id.number()].first != 0);
        for id in ChainId::all_of(xid).into_iter().filter(|id| had_records[id.family as usize]) {
            count(&self.books.releases.0[id.family as usize], 1);
            fence(Release);
            self.index.open(self.table.chains(), 0).release(id.number(), usize::MAX);
        }
        self.segments.release(slot_of(xid));
        let promised_bytes = self.table.release(xid, had_records);
        self.segments.promise(promised_bytes, 0);
    }

    /// Finishes the record that a killed process was appending, and derives again whatever it may
    /// have left half done.
    #[cold]
    fn repair(&mut self) -> Result<()> {
        let guard = crossbeam_epoch::pin();
        if let Some((record, extent)) = self.segments.unpassed(&guard)? {
            self.publish(&record, extent, Indexing::At(None))?;
        }
        self.derive()?;
        self.books.control.needs_repair.store(0, Relaxed);
        Ok(())
    }

    /// Works out the totals and the GIDs from the table.
    pub fn derive(&mut self) -> Result<()> {
        self.segments.recount(self.table.recount());
        self.index
            .set_depth(self.table.chains().iter().map(|chain| chain.depth).max().unwrap_or(0));
        self.gids.clear();
        for xid in self.table.xids() {
            let (position, guard) = (self.table.prepared_at(xid), crossbeam_epoch::pin());
            if position != 0 {
                let record = self.segments.read(position, &guard)?;
                let start = if record.kind() == KIND_ABOUT { size_of::<About>() } else { 0 };
                self.gids.add(xid, record.payload().get(start..).unwrap_or_default(), position)?;
            }
        }
        Ok(())
    }
}

/// Checkpoints and recovery.
impl Ledger<'_> {
    /// `None` if a recovery has nothing to do for it. A commit that is written is as good as
    /// durable, since the log is synced before a checkpoint is used.
    pub fn save(&mut self, xid: u64) -> Option<SavedTransaction> {
        let (began, ids) = (self.segments.began(slot_of(xid)), ChainId::all_of(xid));
        (began != 0 && self.table.stage(xid) != Stage::COMMITTED).then(|| SavedTransaction {
            xid,
            began,
            prepare: self.table.prepared_at(xid),
            chains: ids.map(|id| self.table.chain(id)),
            promised_bytes: ids.map(|id| self.table.undoing(id).promised_bytes),
            marks: ids.map(|id| self.table.undoing(id).mark),
        })
    }

    pub fn load(&mut self, saved: &SavedTransaction) -> Result<()> {
        self.occupy(saved.xid)?;
        self.segments.begin(slot_of(saved.xid), saved.began);
        for (at, id) in ChainId::all_of(saved.xid).into_iter().enumerate() {
            self.table.load(id, saved.chains[at], saved.promised_bytes[at], saved.marks[at]);
        }
        if saved.prepare != 0 {
            self.table.decide(saved.xid, Stage::PREPARED, saved.prepare, 0);
        }
        Ok(())
    }

    /// After a loss: each undecided transaction that declared a GID may have been prepared, and so
    /// counts as prepared, by its first record. One that reuses another's GID cannot have been.
    pub fn prepare_declared(&mut self) -> Result<()> {
        let mut found = Vec::new();
        for xid in self.table.xids() {
            let has_records = ChainId::all_of(xid).iter().any(|&id| self.table.chain(id).head != 0);
            // Damage to an old record is for whoever needs it, or verifies. Replay has seen the rest.
            if self.table.stage(xid) == Stage::OPEN
                && has_records
                && let Ok(Some(declared)) = self.declared(xid)
            {
                found.push((xid, declared));
            }
        }
        if !found.is_empty() {
            self.derive()?;
        }
        found.sort_unstable();
        for (xid, (gid, end)) in found {
            let position = self.segments.began(slot_of(xid));
            if self.gids.xid_of(&gid)?.is_none() {
                self.gids.add(xid, &gid, position)?;
                self.table.decide(xid, Stage::PREPARED, position, end);
            }
        }
        Ok(())
    }

    /// Makes the record at the end of the log take effect again. `is_indexed` says that the index
    /// has kept it, and saves faulting in a page.
    pub fn replay(&mut self, record: &Record<'_>, extent: u32, is_indexed: bool) -> Result<()> {
        self.publish(record, extent, if is_indexed { Indexing::Done } else { Indexing::At(None) })
    }

    /// Replay may place a key elsewhere than its first insertion did, and leave that one as a twin.
    /// From here on the chain's marks must search every place where a twin could be.
    pub fn widen(&mut self, id: ChainId, after_power_cut: bool) {
        let (levels, chain) = (self.index.levels(), &mut self.table.chains()[id.number()]);
        if chain.first != 0 {
            chain.depth = levels;
            chain.flags |= if after_power_cut { Chain::SCATTERED } else { 0 };
        }
    }

    /// For a log that may have lost any part: cuts each broken chain back to its whole start.
    pub fn salvage_chains(&mut self) -> Result<()> {
        rebuild::salvage(&self.books.log, &mut self.segments, &mut self.table)
    }
}

impl Drop for Ledger<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.books.control.needs_repair.store(1, Relaxed);
        }
    }
}

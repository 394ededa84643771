//! The unfinished transactions: a slot and two chains for each.
//! 1. A slot goes from open to prepared, committed or aborted, and is free once that is durable and
//!    nothing is left to undo. So an abort needs no room, and changes one word.
//! 2. An open transaction whose owner is dead, or 0, is aborted by whoever next looks at it.
//! 3. Each change leaves the table sound if its process is killed halfway.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};

use zerocopy::IntoBytes;

use super::about::About;
use super::chain::{ChainId, Family, Mark, sequence_of, slot_of, xid_of};
use super::taken::Taken;
use crate::os::error::Result;
use crate::os::lock::Peers;
use crate::os::presence::{Presence, Signal};
use crate::os::shared::{Carver, Part, Split, near_count, shareable};
use crate::undo::key_index::Chain;

#[derive(Clone, Copy, Default, PartialEq, Eq, IntoBytes)]
#[repr(transparent)]
pub(crate) struct Stage(u32);

impl Stage {
    /// Also the stage of a transaction that has ended.
    pub const FREE: Self = Self(0);
    pub const OPEN: Self = Self(1);
    pub const PREPARED: Self = Self(2);
    pub const ABORTED: Self = Self(3);
    /// The commit record is written; the keys are free once it is durable.
    pub const COMMITTED: Self = Self(4);
}

#[derive(Clone, Copy, Default, IntoBytes)]
#[repr(C)]
struct Slot {
    xid: u64,
    stage: Stage,
    padding: u32,
    /// When it began, in nanoseconds since 1970.
    began: u64,
    /// The position of its prepare record.
    prepare: u64,
    /// The end of its latest decision, which must be durable before anyone acts on it.
    decided: u64,
    undoing: [Undoing; 2],
}

/// How far the undoing of one chain has come.
#[derive(Clone, Copy, Default, IntoBytes)]
#[repr(C)]
pub(crate) struct Undoing {
    /// The room that the log keeps for its marks.
    pub promised_bytes: u64,
    /// A mark that is in the log and not yet in the key index, or 0.
    pub mark: u64,
    /// Where a pass that has met a failure goes on, or 0.
    pub resume: u64,
    /// A whole pass left records pending, so only an explicit drain tries again.
    pub is_stuck: u32,
    /// How many of the drain's next batches are kept small, since one held up a key.
    pub small_batches: u32,
    pub gaps: Gaps,
}

/// A filter over the keys that were settled out of turn. A walk asks the key index only about
/// those that pass, and so is spared a cache miss for each record.
#[derive(Clone, Copy, Default, IntoBytes)]
#[repr(C)]
pub(crate) struct Gaps([u64; 8]);

impl Gaps {
    #[inline]
    fn place(key: u64) -> (usize, u64) {
        let bit = key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 55;
        (bit as usize / 64, 1 << (bit % 64))
    }

    #[inline]
    pub fn may_hold(&self, key: u64) -> bool {
        let (word, bit) = Self::place(key);
        self.0[word] & bit != 0
    }
}

/// The processes at work on a slot, by id. They can leave without the mutex, which a stopped
/// process may be holding.
#[repr(C)]
pub(super) struct Post {
    /// 0 unless the transaction is open.
    pub owner: AtomicU32,
    pub lessees: [AtomicU32; 2],
    /// A process that needs a key of the chain. The drain gives way to it.
    pub wanted_by: [AtomicU32; 2],
    /// Raised when the transaction may have stopped standing in someone's way.
    pub signal: Signal,
}

#[derive(IntoBytes)]
#[repr(C)]
struct State {
    in_use: usize,
    /// No slot below this one is free.
    lowest_free: usize,
    next_sequence: u64,
    drain_turn: usize,
}

#[repr(C)]
struct Totals {
    /// For each family, at least the number of chains with records.
    chains: [AtomicU32; 2],
    taken: [Taken; 2],
}

shareable!(Slot);
shareable!(Chain);
shareable!(State);
shareable!(atomic Post);
shareable!(atomic Totals);

/// The shared memory of a [`Table`], and what can be learnt from it without the mutex.
pub(super) struct Slots {
    state: Part<State>,
    totals: Part<Totals>,
    slots: Split<Slot>,
    posts: Split<Post>,
    chains: Part<Chain>,
    capacity: usize,
}

impl Slots {
    pub fn new(carver: &mut Carver, capacity: usize) -> Self {
        let (state, totals) = (carver.state(), carver.state());
        let near = near_count(capacity);
        let chains = carver.straddling(2 * near, 2 * capacity);
        let (slots, posts) = (carver.split(near, capacity), carver.split(near, capacity));
        Self { state, totals, slots, posts, chains, capacity }
    }

    /// The slot has been used.
    #[inline(always)]
    pub fn post(&self, slot: usize) -> &Post {
        // SAFETY: it is mapped, aligned, valid for any bytes, and atomic.
        unsafe { &*self.posts.place(slot, 1) }
    }

    #[inline(always)]
    pub fn may_be_taken(&self, key: u64, family: Family) -> bool {
        self.totals.chains[family as usize].load(Acquire) != 0
            && self.totals.taken[family as usize].may_have(key)
    }

    /// Whether a chain holds a position. `None` if that cannot be told without the mutex.
    #[inline]
    pub fn glance(&self, number: usize, position: u64) -> Option<bool> {
        if position == 0 {
            return Some(false);
        }
        // SAFETY: the table's own count and chains lie there, aligned, and are only read.
        let read = |word: *mut u64| unsafe { AtomicU64::from_ptr(word) }.load(Acquire);
        let (in_use, chain) = (self.state.first().cast(), self.chains.first().wrapping_add(number));
        let slot = ChainId::slot_of_number(number);
        (slot < self.capacity).then_some(())?;
        if slot as u64 >= read(in_use) {
            return Some(false);
        }
        // SAFETY: as above; the slot is within the table.
        let (first, head) =
            unsafe { (read(&raw mut (*chain).first), read(&raw mut (*chain).head)) };
        Some(Chain { first, head, ..Chain::default() }.holds(position))
    }

    /// # Safety
    /// The caller holds the store's mutex for as long as the result lives, and has no other.
    #[inline(always)]
    pub unsafe fn locked<'a>(&'a self, presence: &'a Presence) -> Table<'a> {
        // SAFETY: see above.
        Table { memory: self, presence, state: unsafe { &mut *self.state.first() } }
    }
}

pub(crate) struct Table<'a> {
    memory: &'a Slots,
    presence: &'a Presence,
    state: &'a mut State,
}

impl<'a> Table<'a> {
    /// `None` unless it has ever been used.
    #[inline(always)]
    fn slot_at(&mut self, at: usize) -> Option<&mut Slot> {
        // SAFETY: the mutex is held, and `&mut self` allows no second reference.
        (at < self.state.in_use).then(|| unsafe { &mut *self.memory.slots.place(at, 1) })
    }

    /// The chains of those slots, by number.
    #[inline(always)]
    pub(super) fn chains(&mut self) -> &mut [Chain] {
        // SAFETY: as in `slot_at`.
        unsafe { &mut self.memory.chains.locked()[..2 * self.state.in_use] }
    }

    #[inline(always)]
    fn slot(&mut self, xid: u64) -> &mut Slot {
        self.slot_at(slot_of(xid)).expect("a transaction has a slot")
    }

    #[inline(always)]
    pub(super) fn post(&self, xid: u64) -> &'a Post {
        self.memory.post(slot_of(xid))
    }

    #[inline(always)]
    pub(super) fn raise(&self, xid: u64) {
        self.presence.raise(&self.post(xid).signal);
    }

    #[inline(always)]
    pub fn stage(&mut self, xid: u64) -> Stage {
        let slot = self.slot_at(slot_of(xid)).filter(|slot| slot.xid == xid);
        slot.map_or(Stage::FREE, |slot| slot.stage)
    }

    /// The unfinished transaction in a slot.
    #[inline]
    pub fn xid_in(&mut self, slot: usize) -> Option<u64> {
        self.slot_at(slot).filter(|slot| slot.stage != Stage::FREE).map(|slot| slot.xid)
    }

    pub fn xids(&mut self) -> std::vec::Vec<u64> {
        (0..self.state.in_use).filter_map(|slot| self.xid_in(slot)).collect()
    }

    /// Empty once the transaction has ended.
    #[inline]
    pub fn chain(&mut self, id: ChainId) -> Chain {
        if self.stage(id.xid) == Stage::FREE {
            Chain::default()
        } else {
            self.chains()[id.number()]
        }
    }

    /// The records that undoing the transaction would apply.
    pub fn records(&mut self, xid: u64) -> u64 {
        ChainId::all_of(xid)
            .into_iter()
            .fold(0, |sum, id| sum.saturating_add(self.chain(id).records))
    }

    #[inline]
    pub fn undoing(&mut self, id: ChainId) -> &Undoing {
        self.undoing_mut(id)
    }

    #[inline(always)]
    pub(super) fn undoing_mut(&mut self, id: ChainId) -> &mut Undoing {
        &mut self.slot(id.xid).undoing[id.family as usize]
    }

    /// The position of the prepare record, or 0 unless the transaction is prepared.
    pub(super) fn prepared_at(&mut self, xid: u64) -> u64 {
        if self.stage(xid) == Stage::PREPARED { self.slot(xid).prepare } else { 0 }
    }

    #[inline]
    pub(super) fn decided(&mut self, xid: u64) -> u64 {
        self.slot(xid).decided
    }

    /// `None` unless a process is working in the transaction.
    pub(super) fn about(&mut self, xid: u64) -> Option<About> {
        let owner = (self.stage(xid) == Stage::OPEN).then(|| self.post(xid).owner.load(SeqCst))?;
        Some(About { who: self.presence.who(owner)?, began: self.slot(xid).began })
    }

    pub fn next_sequence(&self) -> u64 {
        self.state.next_sequence.max(1)
    }

    /// Makes sure that no later transaction has this sequence number, or a lower one.
    #[inline]
    pub fn retire_sequence(&mut self, sequence: u64) {
        self.state.next_sequence = self.state.next_sequence.max(sequence + 1);
    }

    /// Takes the lowest free slot for this process.
    #[inline]
    pub(super) fn begin(&mut self) -> Result<Option<u64>> {
        let (lowest, in_use) = (self.state.lowest_free, self.state.in_use);
        let at = (lowest..in_use).find(|&at| self.xid_in(at).is_none()).unwrap_or(in_use);
        let xid = xid_of(self.next_sequence(), at);
        if at >= self.memory.capacity {
            return Ok(None);
        }
        self.occupy(xid, self.presence.id())?;
        self.slot(xid).began = self.presence.gate.disk.now();
        self.state.lowest_free = at + 1;
        Ok(Some(xid))
    }

    /// Opens a transaction in its slot, which is free and within the table.
    #[inline]
    pub(super) fn occupy(&mut self, xid: u64, owner: u32) -> Result<()> {
        while self.state.in_use <= slot_of(xid) {
            let new = self.state.in_use;
            self.memory.slots.reserve(new + 1)?;
            // SAFETY: as in `slot_at`. They are cleared before they are counted, in case of a kill.
            unsafe {
                *self.memory.slots.place(new, 1) = Slot::default();
                self.memory.chains.locked()[2 * new..][..2].fill(Chain::default());
            }
            fence(Release);
            self.state.in_use += 1;
        }
        self.retire_sequence(sequence_of(xid));
        let post = self.post(xid);
        post.lessees.iter().chain(&post.wanted_by).for_each(|id| id.store(0, Relaxed));
        post.owner.store(owner, Relaxed);
        *self.slot(xid) = Slot { xid, ..Slot::default() };
        compiler_fence(SeqCst);
        self.slot(xid).stage = Stage::OPEN;
        Ok(())
    }

    /// Takes up a checkpoint's chain.
    pub(super) fn load(&mut self, id: ChainId, chain: Chain, promised_bytes: u64, mark: u64) {
        self.chains()[id.number()] = chain;
        let gaps = Gaps([if chain.flags & Chain::HAS_GAPS == 0 { 0 } else { u64::MAX }; 8]);
        *self.undoing_mut(id) = Undoing { promised_bytes, mark, gaps, ..Undoing::default() };
    }

    /// A record from `position` to `end` has decided the transaction, or prepared it.
    #[inline]
    pub(super) fn decide(&mut self, xid: u64, stage: Stage, position: u64, end: u64) {
        let slot = self.slot(xid);
        slot.prepare = if stage == Stage::PREPARED { position } else { slot.prepare };
        slot.decided = end;
        compiler_fence(SeqCst);
        slot.stage = stage;
        self.post(xid).owner.store(0, Release);
        if stage == Stage::ABORTED {
            self.raise(xid);
        }
    }

    /// Ends an open transaction with no record.
    #[inline]
    pub(super) fn end(&mut self, xid: u64, stage: Stage) {
        self.decide(xid, stage, 0, 0);
    }

    /// Enters keys that no record has into the filter, just before a record is pushed.
    #[inline(always)]
    pub(super) fn announce(&mut self, family: Family, keys: &[u64]) {
        keys.iter().for_each(|&key| self.memory.totals.taken[family as usize].add(key));
    }

    /// Makes a record the head of its chain. False if it already is.
    #[inline(always)]
    pub(super) fn push(&mut self, id: ChainId, position: u64, keys: &[u64]) -> bool {
        let (totals, chain) = (&self.memory.totals, &mut self.chains()[id.number()]);
        keys.iter().for_each(|&key| totals.taken[id.family as usize].add(key));
        if chain.head == position {
            return false;
        }
        if chain.first == 0 {
            let count = &totals.chains[id.family as usize];
            count.store(count.load(Relaxed) + 1, Release);
            chain.first = position;
        }
        chain.records += 1;
        chain.head = position;
        self.undoing_mut(id).promised_bytes += Mark::bytes_for(keys.len());
        true
    }

    /// Makes the chain what its mark says, and returns the room that was promised to it before.
    pub(super) fn settle(&mut self, id: ChainId, mark: &Mark<'_>) -> u64 {
        let gaps = &mut self.undoing_mut(id).gaps;
        for &[key, _] in mark.lowered.iter().filter(|_| mark.has_gaps) {
            let (word, bit) = Gaps::place(key);
            gaps.0[word] |= bit;
        }
        fence(Release);
        let chain = &mut self.chains()[id.number()];
        chain.flags |= if mark.has_gaps { Chain::HAS_GAPS } else { 0 };
        (chain.head, chain.records) = (mark.head, mark.records);
        self.raise(id.xid);
        std::mem::replace(&mut self.undoing_mut(id).promised_bytes, mark.promised_bytes)
    }

    /// Frees a slot whose chains have been emptied, and returns the room that was promised to it.
    #[inline(always)]
    pub(super) fn release(&mut self, xid: u64, had_records: [bool; 2]) -> u64 {
        compiler_fence(SeqCst);
        let slot = self.slot(xid);
        slot.stage = Stage::FREE;
        let promised =
            slot.undoing[0].promised_bytes.saturating_add(slot.undoing[1].promised_bytes);
        let Totals { chains, taken } = &*self.memory.totals;
        for family in (0..2).filter(|&family| had_records[family]) {
            let left = chains[family].load(Relaxed).saturating_sub(1);
            chains[family].store(left, Release);
            if left == 0 {
                taken[family].empty();
            }
        }
        self.state.lowest_free = self.state.lowest_free.min(slot_of(xid));
        self.raise(xid);
        promised
    }

    /// Works out the totals again, and returns the room that was promised to all.
    pub(super) fn recount(&mut self) -> u64 {
        self.state.lowest_free = 0;
        for family in Family::ALL {
            let chains = self.chains().iter().enumerate();
            let count = chains.filter(|&(at, chain)| family.has(at) && chain.first != 0).count();
            if count != 0 {
                self.memory.totals.taken[family as usize].add_every_key();
            }
            self.memory.totals.chains[family as usize].store(count as u32, Release);
        }
        let ids = self.xids().into_iter().flat_map(ChainId::all_of);
        ids.fold(0, |sum, id| sum.saturating_add(self.undoing(id).promised_bytes))
    }

    /// Whether a live process has this place at a post. Takes it back from a dead one.
    pub(super) fn is_manned(&self, place: &AtomicU32) -> Result<bool> {
        let id = place.load(SeqCst);
        let is_alive = id != 0 && self.presence.is_alive(id)?;
        if !is_alive {
            let _ = place.compare_exchange(id, 0, SeqCst, SeqCst);
        }
        Ok(is_alive)
    }

    /// The transaction's stage, once rule 2 has been applied.
    pub fn check_on(&mut self, xid: u64) -> Result<Stage> {
        if self.stage(xid) == Stage::OPEN && !self.is_manned(&self.post(xid).owner)? {
            self.end(xid, Stage::ABORTED);
        }
        Ok(self.stage(xid))
    }

    /// Checks on every transaction and every lessee, and gives the xids.
    pub fn check_on_all(&mut self) -> Result<std::vec::Vec<u64>> {
        let (xids, mut known_alive) = (self.xids(), std::collections::BTreeSet::new());
        for &xid in &xids {
            let post = self.post(xid);
            for place in [&post.owner].into_iter().chain(&post.lessees) {
                let id = place.load(SeqCst);
                if !known_alive.contains(&id) && self.is_manned(place)? {
                    known_alive.insert(id);
                }
            }
            if post.owner.load(SeqCst) == 0 {
                self.check_on(xid)?;
            }
        }
        Ok(xids)
    }

    /// Whether nothing is left of a transaction but to make its end durable and free its slot.
    #[inline]
    pub fn is_over(&mut self, xid: u64) -> bool {
        match self.stage(xid) {
            Stage::COMMITTED => true,
            Stage::ABORTED => ChainId::all_of(xid)
                .into_iter()
                .all(|id| self.chain(id).head == 0 && !self.is_leased(id)),
            _ => false,
        }
    }

    #[inline]
    pub(super) fn is_leased(&self, id: ChainId) -> bool {
        self.post(id.xid).lessees[id.family as usize].load(SeqCst) != 0
    }

    /// Puts first the transaction whose turn it is to be drained.
    pub(super) fn take_turns(&mut self, xids: &mut [u64]) {
        xids.rotate_left(xids.partition_point(|&xid| slot_of(xid) < self.state.drain_turn));
        self.state.drain_turn = xids.first().map_or(0, |&xid| slot_of(xid) + 1);
    }
}

//! How a tracker lies in its region: state, aborted map, chains, nodes, then the key index.
//!
//! A node stands for one key of one record. Node numbers only grow, and a node lies at its number
//! modulo the array's length, so a commit frees all its nodes by forgetting its chain.

use core::mem::offset_of;
use core::slice;

use static_assertions::{assert_eq_size, const_assert};

use super::Tracker;
use crate::region::{Preamble, Signature};
use crate::undo::MAX_KEYS;
use crate::undo::key_index::{Bucket, Chain, Covered, ENTRIES_PER_BUCKET, KeyIndex, Shape};
use crate::undo::pending::{Links, Pending};
use crate::{Error, ErrorKind, Region};

/// Four equal levels with room for twice the keys: the fourth is all but never reached.
const LEVELS: u32 = 4;

#[repr(C, align(64))]
struct State {
    preamble: Preamble,
    transactions: u32,
    keys: u32,
    seed: u64,
    depth: u32,
    counters: Counters,
}

#[repr(C)]
pub(in crate::undo) struct Counters {
    pub free_slot: u32,
    pub slots_in_use: u32,
    pub drain_turn: u32,
    /// Whether a recoverable log begins and ends its transactions.
    pub is_joined: u32,
    pub free_nodes: u64,
    pub last_node: u64,
    pub clock: u64,
}

/// One entry of the aborted map.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(in crate::undo) struct Slot {
    pub xid: u64,
    pub ticket: u64,
    /// 0 if the slot is free.
    pub state: u32,
    pub next_free: u32,
    pub oldest_position: u64,
    /// The newest node at the newest savepoint.
    pub savepoint: u64,
    pub nodes: u64,
    /// Where the batch that is out began. `confirm` retraces it.
    pub batch: Pending,
    /// 0 if no batch is out.
    pub batch_steps: u64,
    pub batch_count: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::undo) struct Node {
    pub id: u64,
    pub position: u64,
    pub previous: u64,
    pub key: u64,
    pub older: u64,
    pub value: u32,
    pub slot: u16,
    /// How many nodes before this one belong to the same record.
    pub more: u16,
}

assert_eq_size!(Node, [u8; 48]);
const_assert!(size_of::<State>() == 128);

pub(in crate::undo) struct Parts<'a> {
    pub state: &'a mut Counters,
    pub slots: &'a mut [Slot],
    pub nodes: &'a mut [Node],
    key_capacity: u64,
    pub index: KeyIndex<'a>,
}

struct Plan {
    shape: Shape,
    node_count: usize,
    chains_at: usize,
    nodes_at: usize,
    buckets_at: usize,
    size_bytes: usize,
}

impl Plan {
    #[inline]
    fn new(transactions: u32, keys: u32, seed: u64) -> Self {
        let (transactions, keys) = (transactions as usize, keys as usize);
        let first_buckets = keys.div_ceil(2 * ENTRIES_PER_BUCKET) + 2;
        let shape = Shape { first_buckets, growth_log2: 0, neighbours_log2: 0, seed };
        // The slack keeps the search for a free node short on average.
        let node_count = keys + keys / 4 + 1;
        let chains_at = size_of::<State>() + transactions * size_of::<Slot>();
        let nodes_at = chains_at + transactions * size_of::<Chain>();
        let buckets_at = (nodes_at + node_count * size_of::<Node>()).next_multiple_of(64);
        let size_bytes = buckets_at + shape.buckets(LEVELS) * size_of::<Bucket>();
        Self { shape, node_count, chains_at, nodes_at, buckets_at, size_bytes }
    }
}

impl<'a> Tracker<'a> {
    pub(crate) const SIGNATURE: Signature = Signature { magic: *b"RSCDutrk", version: 1 };

    /// The most transactions that a tracker can hold, open and undrained together.
    pub const MAX_TRANSACTIONS: u32 = 65_000;

    /// The bytes needed for `transactions` transactions whose records have `keys` keys in all:
    /// about 128 bytes for each transaction, and 104 for each key.
    ///
    /// # Errors
    /// `Argument` for a 0; `Limit` above [`Self::MAX_TRANSACTIONS`].
    #[inline]
    pub fn size(transactions: u32, keys: u32) -> Result<usize, Error> {
        if transactions == 0 || keys == 0 {
            return Err(Error::argument("a tracker's capacity is 0"));
        }
        if transactions > Self::MAX_TRANSACTIONS {
            return Err(Error::new(ErrorKind::Limit, "more than 65,000 transactions"));
        }
        Ok(Plan::new(transactions, keys, 0).size_bytes)
    }

    /// Makes an empty tracker. If clients choose the keys, `seed` should be random.
    ///
    /// # Errors
    /// Those of [`Self::size`], and `TooSmall`.
    pub fn init(
        region: Region<'a>,
        transactions: u32,
        keys: u32,
        seed: u64,
    ) -> Result<Self, Error> {
        let size_bytes = Self::size(transactions, keys)?;
        region.require(size_bytes)?;
        // SAFETY: the region is ours, aligned and large enough, and zeros are a valid state.
        let state = unsafe {
            region.base().write_bytes(0, size_of::<State>());
            &mut *region.base().cast::<State>()
        };
        (state.transactions, state.keys, state.seed) = (transactions, keys, seed);
        let mut tracker = Self { region };
        tracker.clear();
        tracker.region.stamp(Self::SIGNATURE, size_bytes)?;
        Ok(tracker)
    }

    /// Forgets every transaction.
    pub(in crate::undo) fn clear(&mut self) {
        let base = self.region.base();
        // SAFETY: the region is ours and as large as its plan, and zeros are valid for every part.
        unsafe {
            let State { transactions, keys, .. } = *base.cast();
            let kept = offset_of!(State, depth);
            base.add(kept).write_bytes(0, Plan::new(transactions, keys, 0).size_bytes - kept);
        }
        let parts = self.parts();
        parts.state.free_nodes = parts.key_capacity;
        for (slot, next) in parts.slots.iter_mut().zip(1..) {
            slot.next_free = next;
        }
    }

    /// Takes up a tracker that `init` made, here or in another process.
    ///
    /// # Errors
    /// `Magic`, `Version` or `TooSmall` if the region does not hold all of such a tracker.
    #[inline]
    pub fn attach(region: Region<'a>) -> Result<Self, Error> {
        let region = region.recognise(Self::SIGNATURE)?;
        region.require(size_of::<State>())?;
        // SAFETY: the region is aligned and holds a state, and any bytes are one.
        let state = unsafe { &*region.base().cast::<State>() };
        region.require(Self::size(state.transactions, state.keys)?)?;
        Ok(Self { region })
    }

    #[inline]
    pub(in crate::undo) fn parts(&mut self) -> Parts<'_> {
        let base = self.region.base();
        // SAFETY: `init` or `attach` found the region as large as its plan, whose parts are aligned,
        // disjoint and valid for any bytes. `&mut self` excludes other access.
        unsafe {
            let state = &mut *base.cast::<State>();
            let plan = Plan::new(state.transactions, state.keys, state.seed);
            let transactions = state.transactions as usize;
            let buckets = plan.shape.buckets(LEVELS);
            Parts {
                state: &mut state.counters,
                slots: slice::from_raw_parts_mut(base.add(size_of::<State>()).cast(), transactions),
                nodes: slice::from_raw_parts_mut(base.add(plan.nodes_at).cast(), plan.node_count),
                key_capacity: state.keys.into(),
                index: KeyIndex {
                    buckets: slice::from_raw_parts_mut(base.add(plan.buckets_at).cast(), buckets),
                    shape: plan.shape,
                    levels: LEVELS,
                    depth: &mut state.depth,
                    chains: slice::from_raw_parts_mut(
                        base.add(plan.chains_at).cast(),
                        transactions,
                    ),
                    covered: Covered::default(),
                    witness: (),
                },
            }
        }
    }
}

const OVERWRITTEN: Error = Error::new(ErrorKind::Damaged, "the tracker's memory was overwritten");

impl Parts<'_> {
    /// At least as many as there are pending records.
    pub fn keys_in_use(&self) -> u64 {
        self.key_capacity.saturating_sub(self.state.free_nodes)
    }

    pub fn node(&self, id: u64) -> Result<&Node, Error> {
        let node = &self.nodes[(id % self.nodes.len() as u64) as usize];
        if node.id == id && node.previous < id && node.older < id {
            Ok(node)
        } else {
            Err(OVERWRITTEN)
        }
    }

    /// Gathers the record whose last node is `id`.
    pub fn links<'k>(
        &self,
        mut id: u64,
        keys: &'k mut [u64; MAX_KEYS],
        older: &'k mut [u64; MAX_KEYS],
    ) -> Result<Links<'k>, Error> {
        let count = (usize::from(self.node(id)?.more) + 1).min(MAX_KEYS);
        for at in 0..count {
            let node = self.node(id)?;
            (keys[at], older[at], id) = (node.key, node.older, node.previous);
        }
        Ok(Links { previous: id, keys: &keys[..count], older: &older[..count] })
    }

    /// Numbers `node`, and makes it the head of its chain.
    pub fn push(&mut self, node: Node) -> Result<(), Error> {
        for _ in 0..self.nodes.len() {
            self.state.last_node += 1;
            let id = self.state.last_node;
            let at = (id % self.nodes.len() as u64) as usize;
            let held = self.nodes[at];
            let chain = self.index.chains.get(usize::from(held.slot));
            if chain.is_some_and(|chain| chain.first != 0 && chain.first <= held.id) {
                continue;
            }
            self.nodes[at] = Node { id, ..node };
            let chain = &mut self.index.chains[usize::from(node.slot)];
            chain.first = if chain.first == 0 { id } else { chain.first };
            chain.head = id;
            self.slots[usize::from(node.slot)].nodes += 1;
            self.state.free_nodes -= 1;
            return Ok(());
        }
        Err(OVERWRITTEN)
    }

    /// Frees the `count` nodes at the head of a chain, which is about to move below them.
    pub fn free_newest(&mut self, slot: usize, count: usize) -> Result<(), Error> {
        let mut id = self.index.chains[slot].head;
        for _ in 0..count {
            let at = (id % self.nodes.len() as u64) as usize;
            id = self.node(id)?.previous;
            self.nodes[at].id = 0;
        }
        self.slots[slot].nodes -= count as u64;
        self.state.free_nodes += count as u64;
        Ok(())
    }

    pub fn release(&mut self, slot: usize) {
        self.index.release(slot, self.state.slots_in_use as usize);
        self.state.free_nodes += self.slots[slot].nodes;
        self.slots[slot] = Slot { next_free: self.state.free_slot, ..Slot::default() };
        self.state.free_slot = slot as u32;
    }
}

//! Adding, finding and removing entries.
//! 1. Each entry is on one xid chain and one GID chain; each other used slot is on the free list.
//! 2. No two entries share an xid. Only replay lets two share a GID.
//! 3. A removal leaves nothing behind, so chains are as short after any history as when new.
//! 4. Every refusal comes before the first write.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::entry::{check_gid, check_positions};
use super::memory::{DAMAGED, FREE, Parts, Slot, entry_of};
use super::{Entry, Stage, Table};
use crate::{Error, ErrorKind};

/// Where an xid is, or would go.
struct Place {
    bucket: usize,
    /// The slot before it on the chain; 0 at the head.
    before: usize,
    /// 0 if the xid is absent.
    slot: usize,
}

impl Parts<'_> {
    /// Consecutive xids, the usual case, take consecutive buckets: they never collide and they
    /// share cache lines. The high bits pick a seeded rotation, which scatters any other pattern.
    #[inline(always)]
    fn xid_bucket(&self, xid: u64) -> usize {
        let mask = self.xid_heads.len() - 1;
        let rotation = (u128::from(xid & !(mask as u64)) * u128::from(self.header.seed)) >> 64;
        xid.wrapping_add(rotation as u64) as usize & mask
    }

    /// The index in `gid_forward` of a chain's head.
    #[inline(always)]
    fn gid_head(&self, hash: u64) -> usize {
        self.slots.len() + (hash as usize & (self.xid_heads.len() - 1))
    }

    #[inline(always)]
    fn place_of(&self, xid: u64) -> Result<Place, Error> {
        let bucket = self.xid_bucket(xid);
        let first = *self.xid_heads.get(bucket).ok_or(DAMAGED)?;
        let mut place = Place { bucket, before: 0, slot: first as usize };
        for _ in 0..self.slots.len() {
            if place.slot == 0 {
                return Ok(place);
            }
            let slot = self.slots.get(place.slot).ok_or(DAMAGED)?;
            if slot.xid == xid {
                return Ok(place);
            }
            (place.before, place.slot) = (place.slot, slot.next as usize);
        }
        Err(DAMAGED)
    }

    /// The slot most recently added with this GID, or 0.
    #[inline(always)]
    fn slot_of_gid(&self, gid: &[u8], hash: u64) -> Result<usize, Error> {
        let mut number = self.gid_head(hash);
        for _ in 0..self.slots.len() {
            number = *self.gid_forward.get(number).ok_or(DAMAGED)? as usize;
            if number == 0 {
                return Ok(0);
            }
            let slot = self.slots.get(number).ok_or(DAMAGED)?;
            if slot.gid_hash == hash && self.entry(number)?.gid == gid {
                return Ok(number);
            }
        }
        Err(DAMAGED)
    }
}

impl Table<'_> {
    /// How many entries there are.
    ///
    /// # Errors
    /// `Damaged`, as every method here may.
    pub fn count(&self) -> Result<usize, Error> {
        Ok(self.parts()?.header.count as usize)
    }

    /// Adds an entry that is reserved, logged or spilled.
    ///
    /// # Errors
    /// In this order: `GidTooLong`; `Argument` if `start` is past `end` or the stage is `Offered`;
    /// `DuplicateXid`; `DuplicateGid`; `Full`.
    #[inline(always)]
    pub fn add(&mut self, entry: Entry<'_>) -> Result<(), Error> {
        self.admit::<false>(entry)
    }

    /// Adds an entry met in recovery, where the log overlaps what was spilled. Unlike
    /// [`add`](Self::add), it accepts a GID that is in use, and an entry that is already here as
    /// spilled (the same xid and GID, and the same positions or none) stays as it is.
    ///
    /// # Errors
    /// Those of `add`, except `DuplicateGid`.
    #[inline(always)]
    pub fn replay(&mut self, entry: Entry<'_>) -> Result<(), Error> {
        self.admit::<true>(entry)
    }

    #[inline(always)]
    fn admit<const REPLAY: bool>(&mut self, entry: Entry<'_>) -> Result<(), Error> {
        entry.validate()?;
        if entry.stage == Stage::Offered {
            return Err(Error::argument("only a checkpoint can offer an entry"));
        }
        let parts = self.parts()?;
        let place = parts.place_of(entry.xid)?;
        if place.slot != 0 {
            let is_known = REPLAY && is_spilled_copy(&parts.entry(place.slot)?, &entry);
            return if is_known { Ok(()) } else { Err(ErrorKind::DuplicateXid.into()) };
        }
        let hash = xxh3_64_with_seed(entry.gid, parts.header.seed);
        if !REPLAY && parts.slot_of_gid(entry.gid, hash)? != 0 {
            return Err(ErrorKind::DuplicateGid.into());
        }
        let gid_head = parts.gid_head(hash);
        self.insert(&entry, place.bucket, hash, gid_head)
    }

    #[inline(always)]
    fn insert(
        &mut self,
        entry: &Entry,
        bucket: usize,
        hash: u64,
        head: usize,
    ) -> Result<(), Error> {
        let parts = self.parts_mut();
        let header = parts.header;
        let is_fresh = header.first_free == 0;
        let number =
            if is_fresh { header.high_water as usize + 1 } else { header.first_free as usize };
        let full = Error::new(ErrorKind::Full, "the prepared table is full");
        let slot = parts.slots.get_mut(number).ok_or(if is_fresh { full } else { DAMAGED })?;
        let gid = parts.gids.get_mut(number).and_then(|gid| gid.get_mut(..entry.gid.len()));
        let (gid, xid_head) =
            (gid.ok_or(DAMAGED)?, parts.xid_heads.get_mut(bucket).ok_or(DAMAGED)?);

        header.begin_change();
        copy_gid(gid, entry.gid);
        if is_fresh {
            header.high_water = number as u32;
        } else {
            header.first_free = slot.next;
        }
        header.count = header.count.wrapping_add(1);
        *slot = Slot {
            xid: entry.xid,
            start: entry.start,
            end: entry.end,
            host_word: entry.host_word,
            offered_by: 0,
            gid_hash: hash,
            next: core::mem::replace(xid_head, number as u32),
            stage: entry.stage as u32,
            gid_bytes: entry.gid.len() as u64,
        };
        let follower = *parts.gid_forward.get(head).ok_or(DAMAGED)?;
        link(parts.gid_forward, parts.gid_backward, number as u32, follower)?;
        link(parts.gid_forward, parts.gid_backward, head as u32, number as u32)?;
        header.end_change();
        Ok(())
    }

    /// Removes an entry and returns it. Its stage says whether there is state to delete.
    ///
    /// # Errors
    /// `NotFound`.
    #[inline(always)]
    pub fn remove(&mut self, xid: u64) -> Result<Entry<'_>, Error> {
        let place = self.known_place(xid)?;
        let parts = self.parts_mut();
        let slot = parts.slots.get_mut(place.slot).ok_or(DAMAGED)?;
        let entry = entry_of(slot, parts.gids.get(place.slot).ok_or(DAMAGED)?)?;

        parts.header.begin_change();
        let follower = core::mem::replace(&mut slot.next, parts.header.first_free);
        slot.stage = FREE;
        parts.header.first_free = place.slot as u32;
        parts.header.count = parts.header.count.wrapping_sub(1);
        match place.before {
            0 => *parts.xid_heads.get_mut(place.bucket).ok_or(DAMAGED)? = follower,
            before => parts.slots.get_mut(before).ok_or(DAMAGED)?.next = follower,
        }
        let before = *parts.gid_backward.get(place.slot).ok_or(DAMAGED)?;
        let after = *parts.gid_forward.get(place.slot).ok_or(DAMAGED)?;
        link(parts.gid_forward, parts.gid_backward, before, after)?;
        parts.header.end_change();
        Ok(entry)
    }

    /// The entry with this xid, if there is one.
    #[inline]
    pub fn find_xid(&self, xid: u64) -> Result<Option<Entry<'_>>, Error> {
        let parts = self.parts()?;
        let number = parts.place_of(xid)?.slot;
        (number != 0).then(|| parts.entry(number)).transpose()
    }

    /// The entry with this GID, if there is one; the last one added, if replay repeated the GID.
    ///
    /// # Errors
    /// `GidTooLong`.
    #[inline]
    pub fn find_gid(&self, gid: &[u8]) -> Result<Option<Entry<'_>>, Error> {
        check_gid(gid)?;
        let parts = self.parts()?;
        let number = parts.slot_of_gid(gid, xxh3_64_with_seed(gid, parts.header.seed))?;
        (number != 0).then(|| parts.entry(number)).transpose()
    }

    /// Gives a reserved entry its log positions, which makes it logged.
    ///
    /// # Errors
    /// `Argument` if `start` is past `end`; `NotFound`; `State` if the entry is not reserved.
    pub fn set_positions(&mut self, xid: u64, start: u64, end: u64) -> Result<(), Error> {
        check_positions(start, end)?;
        let number = self.known_place(xid)?.slot;
        let parts = self.parts_mut();
        let slot = parts.slots.get_mut(number).ok_or(DAMAGED)?;
        if slot.stage != Stage::Reserved as u32 {
            return Err(Error::new(ErrorKind::State, "the entry is not reserved"));
        }
        parts.header.begin_change();
        (slot.start, slot.end, slot.stage) = (start, end, Stage::Logged as u32);
        parts.header.end_change();
        Ok(())
    }

    /// Changes an entry's host word.
    ///
    /// # Errors
    /// `NotFound`.
    #[inline]
    pub fn set_host_word(&mut self, xid: u64, host_word: u64) -> Result<(), Error> {
        let number = self.known_place(xid)?.slot;
        self.parts_mut().slots.get_mut(number).ok_or(DAMAGED)?.host_word = host_word;
        Ok(())
    }

    #[inline(always)]
    fn known_place(&self, xid: u64) -> Result<Place, Error> {
        let place = self.parts()?.place_of(xid)?;
        if place.slot == 0 { Err(ErrorKind::NotFound.into()) } else { Ok(place) }
    }
}

/// The slices have one length. For most GIDs, two overlapping moves beat a call to `memcpy`.
#[inline(always)]
fn copy_gid(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let tail = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[tail..].copy_from_slice(&from[tail..]);
    }
    match from.len() {
        17..=32 => copy_ends::<16>(to, from),
        8..=16 => copy_ends::<8>(to, from),
        33..=64 => copy_ends::<32>(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// Makes `after` follow `before` on a GID chain. Slot 0 absorbs the write at a chain's end.
#[inline(always)]
fn link(forward: &mut [u32], backward: &mut [u32], before: u32, after: u32) -> Result<(), Error> {
    *forward.get_mut(before as usize).ok_or(DAMAGED)? = after;
    *backward.get_mut(after as usize).ok_or(DAMAGED)? = before;
    Ok(())
}

#[inline(always)]
pub(super) fn is_spilled_copy(known: &Entry<'_>, met: &Entry<'_>) -> bool {
    let positions = (known.start, known.end);
    known.stage == Stage::Spilled
        && known.gid == met.gid
        && (positions == (0, 0) || positions == (met.start, met.end))
}

//! Building the key index again from the log, which alone decides what is pending.
//!
//! A chain's links give its records. Those that were settled out of turn are known from its marks.

use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::chain::{ChainId, Family, KIND_MARK, Mark};
use super::index::Keys;
use super::table::{Stage, Table};
use crate::os::error::Result;
use crate::store::log::{Log, Segments, stride_of};
use crate::undo::Record;
use crate::undo::key_index::{Chain, Hit};

/// Visits the records of the segments that transactions hold, oldest first. With `is_lenient`, a
/// damaged record ends its segment.
fn for_each_held(
    log: &Log,
    segments: &mut Segments<'_>,
    is_lenient: bool,
    mut visit: impl FnMut(&Record<'_>) -> Result<()>,
) -> Result<()> {
    let mut held: Vec<_> = (0..segments.extents()).map(|extent| segments.segment(extent)).collect();
    held.retain(|segment| segment.number != 0 && segments.has_holder(segment.extent));
    held.sort_unstable_by_key(|segment| segment.number);
    for segment in held {
        let (guard, start) = (crossbeam_epoch::pin(), segment.number * log.segment_bytes());
        let mut position = start;
        while position < start + segment.length {
            let record = match segments.read(position, &guard) {
                Ok(record) => record,
                Err(error) => match segments.stride_of_erased(position, &guard)? {
                    Some(stride) => {
                        position += stride;
                        continue;
                    }
                    None if is_lenient => break,
                    None => return Err(error),
                },
            };
            visit(&record)?;
            position += stride_of(&record);
        }
    }
    Ok(())
}

/// Fills a stale index. If this fails, or is killed, the index is still stale.
pub(super) fn index(
    log: &Log,
    segments: &mut Segments<'_>,
    table: &mut Table<'_>,
    keys: &mut Keys<'_>,
    is_lenient: bool,
) -> Result<()> {
    keys.clear(log)?;
    keys.set_depth(0);
    for chain in table.chains() {
        (chain.depth, chain.flags) = (0, chain.flags & Chain::HAS_GAPS);
    }
    let has_gaps = |table: &mut Table<'_>, id| table.chain(id).flags & Chain::HAS_GAPS != 0;
    let mut any_has_gaps = false;
    for id in table.xids().into_iter().flat_map(ChainId::all_of) {
        // A commit's keys stay taken until it is durable, but its records will never be needed.
        let head = table.chain(id).head;
        match for_each_linked(log, segments, id.xid, head, |record| enter(table, keys, id, record))
        {
            Err(_) if table.stage(id.xid) == Stage::COMMITTED => {}
            entered => entered?,
        }
        any_has_gaps |= has_gaps(table, id);
    }
    if any_has_gaps {
        for_each_held(log, segments, is_lenient, |record| {
            let id = ChainId::marked_by(record);
            let mark =
                (record.kind() == KIND_MARK && has_gaps(table, id)).then(|| Mark::parse(record));
            let Some(mark) = mark.flatten().filter(|_| table.undoing(id).mark != record.position())
            else {
                return Ok(());
            };
            let mut index = keys.open(table.chains(), 0);
            for &[key, older] in mark.lowered {
                // An open transaction may have taken the key again since.
                if index.newest(key, id.number())? < record.position() {
                    index.lower(key, id.number(), older)?;
                }
            }
            Ok(())
        })?;
    }
    keys.restore();
    Ok(())
}

fn for_each_linked(
    log: &Log,
    segments: &mut Segments<'_>,
    xid: u64,
    mut position: u64,
    mut visit: impl FnMut(&Record<'_>) -> Result<()>,
) -> Result<()> {
    while position != 0 {
        let guard = crossbeam_epoch::pin();
        let record = segments.read(position, &guard)?;
        if record.xid() != xid {
            let error = crate::Error::damaged("a link leads into another transaction", 0);
            return Err(log.damage(error, segments.extent_of(position)?, position));
        }
        visit(&record)?;
        position = record.previous();
    }
    Ok(())
}

/// Enters the keys that no newer record has entered.
fn enter(
    table: &mut Table<'_>,
    keys: &mut Keys<'_>,
    id: ChainId,
    record: &Record<'_>,
) -> Result<()> {
    for &key in record.keys() {
        if keys.open(table.chains(), 0).newest(key, id.number())? == 0 {
            place(table, keys, key, Hit { chain: id.number(), position: record.position() })?;
        }
    }
    Ok(())
}

/// In another order, the same keys can need another level. If the disk has no room for one, they
/// push each other out until all have found a place, as they did before.
fn place(table: &mut Table<'_>, keys: &mut Keys<'_>, mut key: u64, mut hit: Hit) -> Result<()> {
    const MOST_PUSHES: u64 = 10_000;
    let (mut pushes, mut no_room) = (0, None);
    loop {
        let mut index = keys.open(table.chains(), 0);
        if let Some(spot) = index.free_spot(key, hit.chain, 1) {
            return Ok(index.put(spot, key, hit.chain, hit.position)?);
        }
        let Some(error) = &no_room else {
            no_room = keys.add_level().err();
            continue;
        };
        let choice = xxh3_64_with_seed(&key.to_le_bytes(), pushes) as usize;
        let (spot, pushed) = index
            .any_spot(key, choice)
            .filter(|_| pushes < MOST_PUSHES)
            .ok_or_else(|| error.clone())?;
        index.put(spot, key, hit.chain, hit.position)?;
        let Some(pushed) = pushed else { return Ok(()) };
        ((key, hit), pushes) = (pushed, pushes + 1);
    }
}

/// Cuts each chain that cannot be walked back to as much of its start as is whole.
pub(super) fn salvage(log: &Log, segments: &mut Segments<'_>, table: &mut Table<'_>) -> Result<()> {
    let mut broken = Vec::new();
    for id in table.xids().into_iter().flat_map(ChainId::all_of) {
        if for_each_linked(log, segments, id.xid, table.chain(id).head, |_| Ok(())).is_err() {
            broken.push(id);
            table.load(id, Chain::default(), 0, 0);
        }
    }
    for_each_held(log, segments, true, |record| {
        let family = Family::of_kind(record.kind()).filter(|_| !record.links().is_empty());
        let id = family
            .map_or(ChainId::marked_by(record), |family| ChainId { xid: record.xid(), family });
        if broken.contains(&id) && record.previous() <= table.chain(id).head {
            if family.is_some() {
                table.push(id, record.position(), record.keys());
            } else if let (KIND_MARK, Some(mark)) = (record.kind(), Mark::parse(record)) {
                table.settle(id, &mark);
            }
        }
        Ok(())
    })
}

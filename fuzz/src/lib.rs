//! Damages a small store, and uses it. Checksums are mended on request, so that the damage reaches
//! the code behind them. Any error is fine; a panic, a fault or a hang is a finding.

use std::fs;
use std::path::Path;

use rescind::store::{Access, Durability, Geometry, Options, Scope, Store};
use rescind::undo::NewRecord;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub const SEGMENT_BYTES: usize = 4096;

/// Each four bytes are an edit: a 16-bit place, a way, and a value.
pub fn edit(bytes: &mut [u8], edits: &[u8]) {
    for &[low, high, way, value] in edits.as_chunks().0.iter().take(16) {
        let at = usize::from(u16::from_le_bytes([low, high])) % bytes.len();
        let (word, other) = (at & !7, 8 * usize::from(value) % (bytes.len() & !7));
        match way % 4 {
            0 => bytes[at] = value,
            1 => bytes[at] = bytes[at].wrapping_add(value),
            2 => bytes[word..].iter_mut().take(8).for_each(|byte| *byte = value),
            _ if word + 8 <= bytes.len() => bytes.copy_within(other..other + 8, word),
            _ => {}
        }
    }
}

pub fn number<const N: usize>(bytes: &[u8], at: usize) -> u64 {
    let field = bytes.get(at..at + N).unwrap_or_default();
    field.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

/// Gives each record from `at` on the checksum that it would have at `position`.
pub fn mend_records(bytes: &mut [u8], mut at: usize, mut position: u64, salt: u64) {
    while let Some(covered) = bytes.get(at + 8..at + number::<4>(bytes, at + 8) as usize) {
        let stride = (covered.len() + 8).next_multiple_of(8);
        let checksum = xxh3_64(covered) ^ (position ^ salt).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        bytes[at..at + 8].copy_from_slice(&checksum.to_le_bytes());
        (at, position) = (at + stride, position + stride as u64);
    }
}

#[derive(Clone, Copy)]
pub enum Part {
    Log,
    Checkpoint,
    Index,
}

pub fn options() -> Options {
    let geometry = Geometry {
        segment_bytes: SEGMENT_BYTES as u32,
        checkpoint_bytes: 3000,
        transactions: 8,
        first_buckets: 1,
    };
    Options::default().durability(Durability::Power).worker(false).geometry(geometry)
}

/// Leaves committed, prepared, half undone and open transactions, over a checkpoint and a tail.
fn work(store: &Store) -> rescind::store::Result<rescind::store::Transaction> {
    let mut committed = store.begin()?;
    committed.mkdir("d", 0o755)?;
    committed.create("d/a", b"first", 0o644)?;
    committed.commit()?;
    let mut aborted = store.begin()?;
    for page in (0..30).map(|page| page % 20) {
        aborted.savepoint()?;
        aborted.append(NewRecord::page_image(&page, 0, b"page"))?;
    }
    aborted.append(NewRecord::host(300, &[19, 40], b"tied"))?;
    aborted.write("d/a", 2, b"second")?;
    aborted.rename("d", "e")?;
    aborted.rollback(false)?;
    store.pull(Scope::Key(3), 1)?.map_or(Ok(()), |batch| batch.confirm(1))?;
    let mut prepared = store.begin()?;
    prepared.replace("b", b"third")?;
    prepared.replace("b", b"fourth")?;
    prepared.lock("missing")?;
    prepared.prepare(b"gid")?;
    let mut open = store.begin()?;
    open.symlink("b", "c")?;
    open.append(NewRecord::page_image(&50, 0, b"page"))?;
    Ok(open)
}

fn use_store(root: &Path) {
    if let Ok(store) = rescind::open(root, options().access(Access::Inspect)) {
        let _ = store.verify();
        for found in store.unfinished().unwrap_or_default() {
            let _ = store.dump(found.xid, |_| true);
        }
    }
    let Ok(store) = rescind::open(root, options().accept_unvouched(true)) else { return };
    let _ = (store.counters(), store.settle("d/a"), store.rollback_prepared(b"gid", true));
    for scope in [Scope::Key(5), Scope::Key(40), Scope::Any] {
        for _ in 0..40 {
            let Ok(Some(batch)) = store.pull(scope, 3) else { break };
            let count = batch.records().len();
            let _ = batch.confirm(count);
        }
    }
    let _ = (store.step(2), store.drain(), store.abandon("."));
    let _ = (work(&store).and_then(|open| open.commit()), store.verify(), store.close());
}

pub fn damage_and_use(part: Part, input: &[u8]) {
    let Some((&how, edits)) = input.split_first() else { return };
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let file = |name: &str| root.path().join(".rescind").join(name);
    let store = rescind::open(&root, options()).unwrap();
    let open = work(&store).unwrap();
    // The files as a kill would leave them.
    let names = ["log", "index", "checkpoint.0", "checkpoint.1", "hint", "stamps"];
    let [mut log, mut index, mut checkpoint, _, mut hint, mut stamps] =
        names.map(|name| fs::read(file(name)).unwrap());
    drop((open, store));
    let (salt, mend) = (number::<8>(&checkpoint, 24), how & 1 == 0);
    match part {
        Part::Log => {
            edit(&mut log[..2 * SEGMENT_BYTES], edits);
            for (segment, number) in log.chunks_mut(SEGMENT_BYTES).zip(1..3).filter(|_| mend) {
                mend_records(segment, 0, number * SEGMENT_BYTES as u64, salt);
            }
        }
        Part::Checkpoint => {
            let bytes = if how & 8 == 0 { &mut checkpoint } else { &mut hint };
            edit(bytes, edits);
            if let Some(sum) =
                bytes.get(8..number::<4>(bytes, 20) as usize).map(xxh3_64).filter(|_| mend)
            {
                bytes[..8].copy_from_slice(&sum.to_le_bytes());
            }
        }
        Part::Index if how & 8 != 0 => {
            edit(&mut stamps, edits);
            let sum = xxh3_64_with_seed(&stamps[8..32], salt).to_le_bytes();
            stamps[..8].iter_mut().zip(sum).filter(|_| mend).for_each(|(byte, new)| *byte = new);
        }
        Part::Index => {
            edit(&mut index, edits);
            index.chunks_mut(256).skip(1).filter(|_| mend).for_each(mend_bucket);
        }
    }
    if how & 2 != 0 {
        hint.clear();
    }
    if how & 4 != 0 && !matches!(part, Part::Index) {
        index.clear();
    }
    for (name, bytes) in
        names.into_iter().zip([&log, &index, &checkpoint, &checkpoint, &hint, &stamps])
    {
        fs::write(file(name), bytes).unwrap();
    }
    fs::remove_file(file("shared")).unwrap();
    if how & 16 != 0 {
        pass_off_as_copy(&file(""));
    }
    use_store(root.path());
}

fn pass_off_as_copy(home: &Path) {
    for entry in fs::read_dir(home).unwrap().map(Result::unwrap) {
        if entry.file_name().as_encoded_bytes().starts_with(b"origin-") {
            return fs::rename(entry.path(), home.join("origin-1-1-1")).unwrap();
        }
    }
}

fn mend_bucket(bucket: &mut [u8]) {
    for entry in 0..12 {
        let tag = 192 + 4 * entry;
        let word = number::<8>(bucket, 8 * entry)
            ^ number::<8>(bucket, 96 + 8 * entry)
            ^ number::<2>(bucket, tag);
        let check = (word ^ word >> 16 ^ word >> 32 ^ word >> 48) as u16;
        bucket[tag + 2..tag + 4].copy_from_slice(&check.to_le_bytes());
    }
}

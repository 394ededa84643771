//! Damages one of the small files that help undo: an inventory, the touched files, the detours, the
//! stuck paths, or a note of what is kept. Any error is fine; a panic, a fault or a hang is a finding.

#![no_main]

use std::fs;
use std::path::{Path, PathBuf};

use rescind::store::{Durability, Geometry, Options, Result, Store};
use rescind_fuzz::{edit, number};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Leaves one file kept, and an aborted upgrade that has taken a detour and is stuck.
fn work(store: &Store, root: &Path) -> Result<()> {
    for is_last in [false, true] {
        let mut transaction = store.begin()?;
        let staged = transaction.stage("app")?;
        fs::write(staged.join("file"), "new").unwrap();
        transaction.publish(staged)?;
        transaction.chmod("app/file", 0o600)?;
        transaction.mkdir("made", 0o755)?;
        (0..20).try_for_each(|round| transaction.replace("again", &[round]))?;
        fs::write(root.join(if is_last { "made/theirs" } else { "app/theirs" }), "").unwrap();
        transaction.rollback(!is_last)?;
    }
    store.settle("again")?;
    store.drain().unwrap_err();
    Ok(())
}

fn side_files(root: &Path) -> Vec<PathBuf> {
    let list = |directory: &Path| directory.read_dir().into_iter().flatten().flatten();
    let found = list(&root.join(".rescind")).flat_map(|entry| list(&entry.path()));
    let mut side_files: Vec<_> = found.map(|entry| entry.path()).collect();
    side_files
        .retain(|path| path.metadata().is_ok_and(|found| found.is_file() && found.len() >= 8));
    side_files.sort();
    side_files
}

/// Gives an inventory, or each detour, the checksum that it should have.
fn mend(file: &Path, bytes: &mut [u8]) {
    if file.ends_with("detours") {
        for entry in bytes.chunks_exact_mut(40) {
            let sum = xxh3_64(&entry[..32]);
            entry[32..].copy_from_slice(&sum.to_le_bytes());
        }
    } else if file.extension().is_some_and(|extension| extension == "list")
        && let Some((path, entries)) = bytes[32..].split_at_checked(number::<8>(bytes, 24) as usize)
    {
        let sum = xxh3_64_with_seed(entries, xxh3_64_with_seed(path, xxh3_64(&bytes[8..32])));
        bytes[..8].copy_from_slice(&sum.to_le_bytes());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [which, how, edits @ ..] = input else { return };
    let outside = tempfile::tempdir_in("/dev/shm").unwrap();
    let root = outside.path().join("root");
    fs::create_dir(&root).unwrap();
    let options = Options::default().durability(Durability::Process).worker(false);
    let geometry = Geometry {
        segment_bytes: 32 << 10,
        checkpoint_bytes: 32 << 10,
        transactions: 8,
        first_buckets: 4,
    };
    let store = rescind::open(&root, options.geometry(geometry)).unwrap();
    work(&store, &root).unwrap();
    let side_files = side_files(&root);
    let file = &side_files[usize::from(*which) % side_files.len()];
    let mut bytes = fs::read(file).unwrap();
    edit(&mut bytes, edits);
    if how & 1 == 0 {
        mend(file, &mut bytes);
    }
    bytes.truncate(bytes.len().saturating_sub(usize::from(how >> 1).saturating_sub(64)));
    fs::write(file, bytes).unwrap();
    let _ = (store.stuck(), store.settle("made"), store.set_aside(), store.put_back("."));
    assert_eq!(outside.path().read_dir().unwrap().count(), 1);
});

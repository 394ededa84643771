//! Paths and files that are awkward or wrong.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};

use rescind::ErrorKind;
use rescind::pages::View;
use rescind::store::{Scope, Store};
use rescind::undo::NewRecord;
use xxhash_rust::xxh3::xxh3_64;

use crate::child::killed_after;
use crate::costs::peak_heap_bytes;
use crate::place::{Place, SMALL, kind, quiet};
use crate::scenarios::assert_undone;

#[test]
fn no_path_leads_outside_the_root_or_into_the_store() {
    let place = Place::with(&["dir/", "file"]);
    let victim = place.root.with_file_name("victim");
    fs::write(&victim, "safe").unwrap();
    for (target, name) in [
        ("..", "up"),
        ("../../victim", "dir/out"),
        (victim.to_str().unwrap(), "absolute"),
        (".rescind", "own"),
    ] {
        symlink(target, place.at(name)).unwrap();
    }
    let (before, store) = (place.tree(), place.open());
    let mut transaction = store.begin().unwrap();
    let through = [
        "../victim",
        "dir/../../victim",
        "up/victim",
        victim.to_str().unwrap(),
        ".rescind/log",
        "dir/../.rescind",
        "own/log",
    ];
    for path in through.into_iter().chain(["dir/out", "absolute", "own"]) {
        let results = [
            transaction.write(path, 0, b"x"),
            transaction.chmod(path, 0),
            transaction.replace(path, b"x"),
        ];
        assert_eq!(results.map(kind), [ErrorKind::OutsideRoot; 3], "{path}");
    }
    for path in through {
        let results = [
            transaction.unlink(path),
            transaction.rename("file", path),
            transaction.link(path, "new"),
            store.settle(path),
        ];
        assert_eq!(results.map(kind), [ErrorKind::OutsideRoot; 4], "{path}");
    }
    for path in ["", "a\0b", ".", "dir/.."] {
        assert!(
            transaction.unlink(path).is_err()
                && transaction.rename(path, "new").is_err()
                && transaction.rmdir(path).is_err()
        );
    }
    transaction.commit().unwrap();
    place.tree().assert_is(&before);
    assert_eq!(fs::read(victim).unwrap(), b"safe");
}

#[test]
fn a_rename_across_file_systems_is_refused_with_the_cause() {
    let mut place = Place::with(&["mounted/", "file"]);
    if place.mount(&["-t", "tmpfs", "tmpfs"], "mounted") {
        fs::write(place.at("mounted/far"), "far").unwrap();
        assert_undone(&place, |transaction| {
            for result in [
                transaction.rename("file", "mounted/file"),
                transaction.rename("mounted/far", "file"),
            ] {
                assert_eq!(result.unwrap_err().errno(), Some(libc::EXDEV));
            }
            transaction.write("mounted/far", 0, b"x")
        });
    }
}

#[test]
fn names_are_bytes() {
    let (place, longest) = (Place::new(), [0xFE; 255]);
    let names =
        [&b"with space"[..], b"new\nline", b"\xFF\xC0", &longest, b"-", b"...", b".rescind2"]
            .map(OsStr::from_bytes);
    let mut transaction = place.open().begin().unwrap();
    names.iter().for_each(|name| transaction.create(name, name.as_bytes(), 0o600).unwrap());
    transaction.commit().unwrap();
    assert!(names.iter().all(|name| fs::read(place.at(name)).unwrap() == name.as_bytes()));
    assert_undone(&place, |transaction| {
        names.windows(2).try_for_each(|pair| transaction.rename(pair[0], pair[1]))
    });
}

#[test]
fn every_spelling_of_a_path_is_one_key() {
    let place = Place::with(&["a/", "a/b"]);
    symlink("a", place.at("link"))
        .and_then(|()| symlink(place.at("a"), place.at("absolute")))
        .unwrap();
    let store = place.open();
    for spelling in
        ["./a//b", "link/b", "absolute/b", "a/../link/./b", place.at("a/b").to_str().unwrap()]
    {
        let mut owner = store.begin().unwrap();
        owner.unlink(spelling).unwrap();
        assert_eq!(
            kind(store.begin().unwrap().create("a/b", b"", 0o600)),
            ErrorKind::Conflict,
            "{spelling}"
        );
        owner.rollback(false).and_then(|()| store.settle(spelling)).unwrap();
        assert_eq!(place.read("a/b"), "a/b");
    }
}

#[test]
fn a_sparse_file_of_gigabytes_is_restored_sparse_in_bounded_memory() {
    const SIZE_BYTES: u64 = 5 << 30;
    let (place, stretches) =
        (Place::new(), [(0, 24 << 20), (3 << 30, 5000), (SIZE_BYTES - 10, 10)]);
    let file = File::create_new(place.at("big")).unwrap();
    stretches.iter().for_each(|&(offset, size)| file.write_all_at(&vec![7; size], offset).unwrap());
    let (before, store) = (file.metadata().unwrap(), place.open());
    let peak_bytes = peak_heap_bytes(|| {
        let mut transaction = store.begin().unwrap();
        transaction
            .write("big", 1 << 30, &[1; 500_000])
            .and_then(|()| transaction.truncate("big", 100))
            .unwrap();
        assert_eq!(file.metadata().unwrap().len(), 100);
        transaction.rollback(true).unwrap();
    });
    let after = file.metadata().unwrap();
    assert!(peak_bytes < 10 << 20, "{peak_bytes} bytes of heap");
    assert!(
        after.blocks() <= before.blocks() + 64,
        "{} blocks became {}",
        before.blocks(),
        after.blocks()
    );
    assert_eq!((after.len(), after.modified().unwrap()), (SIZE_BYTES, before.modified().unwrap()));
    for (offset, size, byte) in
        stretches.map(|(offset, size)| (offset, size, 7)).into_iter().chain([(1 << 30, 500_000, 0)])
    {
        let mut found = vec![9; size];
        file.read_exact_at(&mut found, offset).unwrap();
        assert!(found == vec![byte; size], "at {offset}");
    }
}

#[test]
fn another_programs_file_is_never_destroyed() {
    type Work = fn(&mut rescind::store::Transaction) -> rescind::store::Result<()>;
    let works: [(&str, Work); 5] = [
        ("new", |transaction| transaction.create("new", b"ours", 0o600)),
        ("new", |transaction| transaction.rename("file", "new")),
        ("file", |transaction| transaction.write("file", 0, b"ours")),
        ("file", |transaction| transaction.replace("file", b"ours")),
        ("dir/theirs", |transaction| transaction.mkdir("dir", 0o755)),
    ];
    for ((path, work), expected_originals) in
        works.into_iter().zip([&[][..], &[], &["file"], &["file"], &[]])
    {
        let place = Place::with(&["file"]);
        let store = place.open();
        let mut transaction = store.begin().unwrap();
        work(&mut transaction).and_then(|()| transaction.rollback(false)).unwrap();
        let _ = fs::remove_file(place.at(path));
        fs::write(place.at(path), "theirs").unwrap();
        let error = store.drain().unwrap_err();
        assert!(error.kind() == ErrorKind::Unrestored && error.path().is_some(), "{error}");
        assert_eq!(place.read(path), "theirs");
        assert!(store.unfinished().unwrap()[0].is_stuck);

        assert_eq!(kind(store.abandon("elsewhere")), ErrorKind::NotFound);
        let kept = store.abandon(error.path().unwrap()).unwrap();
        store.drain().unwrap();
        assert_eq!((&*place.read(path), store.unfinished().unwrap()), ("theirs", vec![]));
        let originals: Vec<_> =
            kept.iter().map(|kept| fs::read_to_string(place.at(kept)).unwrap()).collect();
        assert_eq!(originals, expected_originals);
    }
}

#[test]
fn special_files_and_impossible_arguments_are_refused() {
    let place = Place::with(&["file"]);
    rustix::fs::mkfifoat(rustix::fs::CWD, place.at("fifo"), 0o600.into()).unwrap();
    symlink("loop", place.at("loop")).unwrap();
    let (before, store) = (place.tree(), place.open());
    let (mut transaction, mut other) = (store.begin().unwrap(), store.begin().unwrap());
    assert_eq!(transaction.chmod("loop", 0).unwrap_err().errno(), Some(libc::ELOOP));
    assert_eq!(kind(transaction.rollback_to(other.savepoint().unwrap())), ErrorKind::Argument);
    assert!(
        transaction.write("fifo", 0, b"x").is_err() && transaction.truncate("fifo", 0).is_err()
    );
    assert!(
        transaction.write("file", u64::MAX, b"x").is_err()
            && transaction.truncate("file", u64::MAX).is_err()
    );
    assert!(
        transaction.write("file", i64::MAX as u64, b"x").is_err()
            && transaction.setxattr("file", b"", b"").is_err()
    );
    assert!(
        transaction.setxattr("file", b"user.big", &vec![0; 2 << 20]).is_err()
            && transaction.unlink("file/").is_err()
    );
    transaction.commit().unwrap();
    place.tree().assert_is(&before);
}

#[test]
fn a_missing_short_or_blank_store_file_gives_the_right_result_or_a_clear_error() {
    let harms: [fn(&File, u64); 3] = [
        |file, size| file.set_len(size / 2).unwrap(),
        |file, _| file.set_len(0).unwrap(),
        |file, size| file.set_len(0).and_then(|()| file.set_len(size)).unwrap(),
    ];
    for name in ["log", "index", "stamps", "hint", "shared", "lock", "checkpoint.0", "checkpoint.1"]
    {
        for (harm, is_killed) in (0..=harms.len()).flat_map(|harm| [(harm, false), (harm, true)]) {
            let (place, options) = (Place::with(&["file"]), quiet().geometry(SMALL));
            let work = |store: &Store| store.begin().unwrap().rename("file", "moved").unwrap();
            if is_killed {
                killed_after(&place, options, work)
            } else {
                work(&rescind::open(&place.root, options).unwrap())
            }
            let path = place.at(".rescind").join(name);
            let file = File::options().write(true).open(&path).unwrap();
            harms.get(harm).map_or_else(
                || fs::remove_file(&path).unwrap(),
                |harm| harm(&file, file.metadata().unwrap().len()),
            );
            match rescind::open(&place.root, quiet()).and_then(|store| store.drain()) {
                Ok(()) => {
                    assert!(place.at("file").exists(), "harm {harm} to {name} went unnoticed")
                }
                Err(error) => {
                    assert_eq!((name, error.kind()), ("log", ErrorKind::Damaged), "{error}")
                }
            }
        }
    }
}

/// Flips bits in one byte of each record that has keys, and gives it the checksum for that.
fn forge_records(place: &Place, byte: usize, bits: u8) {
    let (mut log, mut at) = (fs::read(place.at(".rescind/log")).unwrap(), 0);
    while let size @ 40.. = u32::from_le_bytes(*log[at + 8..].first_chunk().unwrap()) as usize {
        let record = &mut log[at..at + size];
        let seed = u64::from_le_bytes(*record.first_chunk().unwrap()) ^ xxh3_64(&record[8..]);
        if record[14] != 0 {
            record[byte] ^= bits;
        }
        let checksum = seed ^ xxh3_64(&record[8..]);
        record[..8].copy_from_slice(&checksum.to_le_bytes());
        at += size.next_multiple_of(8);
    }
    File::options()
        .write(true)
        .open(place.at(".rescind/log"))
        .unwrap()
        .write_all_at(&log, 0)
        .unwrap();
}

#[test]
fn a_key_whose_record_names_another_is_an_error_and_not_an_endless_undo() {
    refuses_forged_records(40, 1);
}

#[test]
fn a_record_without_its_links_is_an_error() {
    refuses_forged_records(15, 2);
}

fn refuses_forged_records(byte: usize, bits: u8) {
    let place = Place::with(&["file"]);
    fs::write(place.at("table"), [1; 1024]).unwrap();
    let store = rescind::open(&place.root, quiet().geometry(SMALL)).unwrap();
    let pages = store.pages("table", 512, None).unwrap();
    let mut aborted = store.begin().unwrap();
    aborted.append(NewRecord::page_image(&7, 0, b"old")).unwrap();
    aborted.chmod("file", 0o600).unwrap();
    pages.write(&mut aborted, 512, &[2; 512]).unwrap();
    aborted.rollback(false).unwrap();
    forge_records(&place, byte, bits);

    assert_eq!(kind(pages.read(View::Latest, 512, &mut [0; 512])), ErrorKind::Damaged);
    assert_eq!(kind(store.pull(Scope::Key(7), 1)), ErrorKind::Damaged);
    assert_eq!(kind(store.settle("file")), ErrorKind::Damaged);
    assert_eq!(kind(pages.write(&mut store.begin().unwrap(), 512, &[3; 512])), ErrorKind::Damaged);
}

//! Disks that fill up, and memory that runs out.

use std::fs;
use std::process::Command;

use rescind::ErrorKind;
use rescind::store::{Durability, Options, Store, Transaction};
use rescind::undo::NewRecord;

use crate::child::Child;
use crate::costs::{log_pages, with_heap_limit};
use crate::operation::{Op, fill_really, perform};
use crate::place::{Place, SMALL, can, quiet};

const MB: usize = 1 << 20;

/// A root on a disk of 64 MB, with a file of 8.
fn small_disk() -> Option<(Place, Vec<u8>)> {
    let (mut place, contents) =
        (Place::new(), (0..8 * MB + 100).map(|at| (at % 251 + 1) as u8).collect::<Vec<_>>());
    place.mount(&["-t", "tmpfs", "-o", "size=64m", "tmpfs"], "").then_some(())?;
    fs::write(place.at("big"), &contents)
        .and_then(|()| fs::write(place.at("other"), [1; MB]))
        .unwrap();
    Some((place, contents))
}

fn free_bytes(place: &Place) -> usize {
    let found = rustix::fs::statvfs(&place.root).unwrap();
    (found.f_bavail * found.f_frsize) as usize
}

fn until_full(mut work: impl FnMut(usize) -> rescind::store::Result<()>) {
    let error = (0..100_000).find_map(|round| work(round).err()).expect("the disk never filled");
    assert_eq!(error.errno(), Some(libc::ENOSPC), "{error}");
}

#[test]
fn a_transaction_that_fills_the_disk_can_still_roll_back() {
    let fillers: [fn(&mut Transaction); 3] = [
        |t| until_full(|round| t.create(round.to_string(), &vec![7; MB], 0o600)),
        // These writes have no records of their own, so their space comes back last.
        |t| until_full(|round| t.write("early", (round * 4096) as u64, &[7; 4096])),
        // This one fills the disk with log.
        |t| until_full(|_| t.savepoint().and_then(|_| t.write("other", 0, &vec![7; MB]))),
    ];
    let undoers: [fn(&Store); 2] =
        [|store| store.drain().unwrap(), |store| store.settle("big").unwrap()];
    for (fill, undo) in fillers.into_iter().flat_map(|fill| undoers.map(|undo| (fill, undo))) {
        let Some((place, contents)) = small_disk() else { return };
        let (before, store) =
            (place.tree(), rescind::open(&place.root, Options::default().worker(false)).unwrap());
        let mut transaction = store.begin().unwrap();
        transaction
            .create("early", b"", 0o600)
            .and_then(|()| transaction.truncate("big", 0))
            .unwrap();
        fill(&mut transaction);
        transaction.rollback(false).unwrap();
        undo(&store);
        assert!(fs::read(place.at("big")).unwrap() == contents);
        store.drain().unwrap();
        place.tree().assert_is(&before);
        assert_eq!(place.own_names("hold-"), [] as [std::path::PathBuf; 0]);
    }
}

#[test]
fn rolling_back_to_a_savepoint_or_failing_a_batch_gives_the_space_back() {
    let works: [fn(&mut Transaction); 4] = [
        |t| t.create("new", &vec![7; 5 * MB], 0o600).unwrap(),
        |t| t.write("big", 0, &vec![7; 5 * MB]).unwrap(),
        |t| t.truncate("big", 100).unwrap(),
        |t| {
            let ops = [
                Op::Replace("other".into(), vec![7; 5 * MB]),
                Op::Create("big".into(), vec![7; MB], 0o600),
            ];
            assert_eq!(perform(t, &ops, &fill_really).unwrap_err().errno(), Some(libc::EEXIST));
        },
    ];
    for work in works {
        let Some((place, _)) = small_disk() else { return };
        let (before, store) = (place.tree(), place.open());
        let mut transaction = store.begin().unwrap();
        for _ in 0..30 {
            let savepoint = transaction.savepoint().unwrap();
            work(&mut transaction);
            transaction.rollback_to(savepoint).unwrap();
        }
        transaction.commit().unwrap();
        place.tree().assert_is(&before);
    }
}

#[test]
fn work_that_was_rolled_back_leaves_nothing_for_the_abort_to_remove() {
    let place = Place::with(&["file"]);
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    let savepoint = transaction.savepoint().unwrap();
    for number in 0..500 {
        transaction.create(format!("new{number}"), b"x", 0o600).unwrap();
        transaction.link("file", format!("link{number}")).unwrap();
        transaction.replace("file", b"y").unwrap();
    }
    transaction.rollback_to(savepoint).unwrap();
    let count = |held| fs::read_dir(held).map_or(1, Iterator::count);
    assert_eq!(place.own_names("hold-").into_iter().map(count).sum::<usize>(), 0);
}

#[test]
fn abandoning_keeps_the_only_copy_or_does_nothing() {
    let Some((place, contents)) = small_disk() else { return };
    let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
    let mut transaction = store.begin().unwrap();
    transaction.truncate("big", 0).and_then(|()| transaction.rollback(false)).unwrap();
    // Another program takes the file's place, and all of the disk.
    place.own_names("hold-").into_iter().for_each(|ballast| fs::remove_file(ballast).unwrap());
    fs::remove_file(place.at("big")).unwrap();
    fs::write(place.at("big"), vec![9; free_bytes(&place)]).unwrap();
    let error = store.abandon("big").unwrap_err();
    assert_eq!((error.kind(), error.errno()), (ErrorKind::Io, Some(libc::ENOSPC)));

    fs::write(place.at("big"), "theirs").unwrap();
    let [kept] = &store.abandon("big").unwrap()[..] else { panic!("one file is kept") };
    assert!(fs::read(place.at(kept)).unwrap() == contents);
    assert_eq!((place.read("big"), store.unfinished().unwrap()), ("theirs".into(), vec![]));
}

#[test]
fn a_batch_that_runs_out_of_memory_fails_and_changes_nothing() {
    let place = Place::new();
    let paths: Vec<_> =
        (0..8000).map(|number| std::path::PathBuf::from(number.to_string())).collect();
    let create = |path| rescind::files::Operation::Create { path, data: b"", mode: 0o600 };
    let operations: Vec<_> = paths.iter().map(|path| create(path.as_path())).collect();
    let child = Child::start(|| {
        let store = place.open();
        let mut transaction = store.begin().unwrap();
        let refusals =
            (0..).map(|step| (256 << 10) + step * step * (150 << 10)).take_while(|&limit| {
                let Err(error) = with_heap_limit(limit, || transaction.apply(&operations)) else {
                    return false;
                };
                assert_eq!(
                    (error.kind(), error.errno()),
                    (ErrorKind::Io, Some(libc::ENOMEM)),
                    "{error}"
                );
                assert_eq!(fs::read_dir(&place.root).unwrap().count(), 1);
                true
            });
        assert!(refusals.count() > 3);
        transaction.commit().unwrap();
    });
    child.join();
    assert_eq!(fs::read_dir(&place.root).unwrap().count(), 8001);
}

/// A root `disk` on a small file system of that kind.
fn real_disk(kind: &str) -> Option<Place> {
    let (mut place, image) = (Place::with(&["disk/"]), "image");
    fs::File::create(place.at(image)).unwrap().set_len(320 * MB as u64).unwrap();
    let made = Command::new(format!("mkfs.{kind}")).arg("-q").arg(place.at(image)).output();
    let image = place.at(image).display().to_string();
    (can(made.is_ok_and(|run| run.status.success()), &format!("mkfs.{kind}"))
        && place.mount(&["-o", "loop", &image], "disk"))
    .then_some(place)
}

/// Another program takes every block, and all that was written reaches the disk.
fn fill_up(place: &Place) {
    let mut ballast = fs::File::options().create(true).append(true).open(place.at("disk/ballast"));
    let ballast = ballast.as_mut().unwrap();
    for size_bytes in [16 * MB, MB, 64 << 10, 4096, 4096] {
        while rustix::fs::fallocate(
            &*ballast,
            rustix::fs::FallocateFlags::empty(),
            ballast.metadata().unwrap().len(),
            size_bytes as u64,
        )
        .is_ok()
        {}
        rustix::fs::syncfs(&*ballast).unwrap();
    }
}

#[test]
fn a_full_disk_is_an_error_where_blocks_are_copied_on_write() {
    for (kind, is_open) in [("btrfs", true), ("btrfs", false), ("xfs", true), ("xfs", false)] {
        let Some(place) = real_disk(kind) else { continue };
        let root = place.at("disk/root");
        fs::create_dir(&root).unwrap();
        let child = Child::start(|| {
            // Btrfs tries hard to find room at each page fault, so there had better be few.
            // The index has its usual size, since Btrfs keeps a tiny file inside its own tree.
            let geometry = rescind::store::Geometry { first_buckets: 256, ..SMALL };
            let open = || rescind::open(&root, quiet().geometry(geometry));
            let store = open().unwrap();
            log_pages(&store, 0..50).prepare(b"gid").unwrap();
            let store = is_open.then_some(store);
            let backup =
                Command::new("cp").arg("-a").arg(&root).arg(place.at("disk/copy")).status();
            assert!(backup.unwrap().success());
            fill_up(&place);
            std::thread::sleep(std::time::Duration::from_millis(30));
            let work = |store: Store| {
                let mut transaction = store.begin()?;
                (1 << 30..).try_for_each(|key| {
                    transaction.append(NewRecord::page_image(&key, 0, &[7; 500])).map(drop)
                })
            };
            let error = store.map_or_else(open, Ok).and_then(work).unwrap_err();
            assert_eq!(error.errno(), Some(libc::ENOSPC), "{kind}: {error}");
            fs::remove_file(place.at("disk/ballast")).unwrap();
            rustix::fs::syncfs(fs::File::open(&root).unwrap()).unwrap();
            assert_eq!(open().unwrap().prepared().unwrap(), [b"gid"]);
        });
        child.join();
    }
}

#[test]
fn a_copy_with_holes_gets_its_blocks_before_they_are_needed() {
    let Some((place, _)) = small_disk() else { return };
    fs::create_dir(place.at("root")).unwrap();
    log_pages(&rescind::open(place.at("root"), quiet()).unwrap(), 0..3).prepare(b"gid").unwrap();
    let mut copy = Command::new("cp");
    copy.args(["-a", "--sparse=always"]).args([place.at("root"), place.at("copy")]);
    assert!(copy.status().unwrap().success());
    let child = Child::start(|| {
        let store = rescind::open(place.at("copy"), quiet()).unwrap();
        fs::write(place.at("ballast"), vec![9; free_bytes(&place)]).unwrap();
        let mut transaction = store.begin().unwrap();
        until_full(|key| {
            transaction.append(NewRecord::page_image(&(9 + key as u64), 0, b"")).map(drop)
        });
    });
    child.join();
}

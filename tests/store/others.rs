//! Undo never deletes or overwrites what another program wrote, and no store reaches into another.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rescind::ErrorKind;
use rescind::files::Remedy;
use rescind::store::{Result, Store, Transaction};

use crate::child::killed_after;
use crate::place::{Place, kind, quiet};

/// The path and the contents of each file that is kept whole.
fn kept(place: &Place, store: &Store) -> Vec<(String, String)> {
    let whole = store.kept().unwrap().into_iter().filter(|kept| !kept.is_partial);
    let read = |path: &Path| fs::read_to_string(place.at(path)).unwrap();
    whole.map(|kept| (kept.path.unwrap().display().to_string(), read(&kept.location))).collect()
}

fn append(place: &Place, path: &str, text: &str) {
    fs::File::options()
        .append(true)
        .open(place.at(path))
        .unwrap()
        .write_all(text.as_ref())
        .unwrap();
}

fn stream(transaction: &mut Transaction, path: &str) -> Result<()> {
    let staged = transaction.stage_file(path)?;
    fs::write(&staged, "ours").unwrap();
    transaction.publish(staged)
}

/// So that a file which is written next has a later time, whatever the kernel's tick.
fn let_the_clock_tick() {
    std::thread::sleep(Duration::from_millis(30));
}

type Work = fn(&mut Transaction) -> Result<()>;

/// Each leaves four bytes of its own in `file`, with whether that was there before.
const NEW_FILES: [(bool, Work); 6] = [
    (false, |it| it.create("file", b"ours", 0o600)),
    (false, |it| it.create("file", b"", 0o600).and_then(|()| it.write("file", 0, b"ours"))),
    (false, |it| stream(it, "file")),
    (true, |it| it.replace("file", b"ours")),
    (true, |it| stream(it, "file")),
    (true, |it| (0..40).try_for_each(|_| it.replace("file", b"ours"))),
];

#[test]
fn a_new_file_is_kept_only_if_another_program_has_written_to_it() {
    for (number, (was_there, work)) in NEW_FILES.into_iter().enumerate() {
        for (edits, is_copied) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut place = Place::with(if was_there { &["file"] } else { &[] });
            let before = place.tree().without_inodes();
            killed_after(&place, quiet(), |store| {
                let mut transaction = store.begin().unwrap();
                work(&mut transaction).map(|()| transaction).unwrap()
            });
            if is_copied {
                place = place.copy();
                let_the_clock_tick();
            }
            edits.then(|| fs::write(place.at("file"), "mine").unwrap());
            let store = place.open();
            store.settle("file").and_then(|()| store.drain()).unwrap();
            place.tree().without_inodes().assert_is(&before);
            let expected = Vec::from_iter(edits.then(|| ("file".into(), "mine".into())));
            assert_eq!(kept(&place, &store), expected, "{number}, copied: {is_copied}");
        }
    }
}

#[test]
fn a_transaction_may_declare_its_new_files_its_own() {
    for (was_there, work) in NEW_FILES {
        let place = Place::with(if was_there { &["file"] } else { &[] });
        let (before, store) = (place.tree(), place.open());
        let mut transaction = store.begin().unwrap();
        transaction.own_new_files().and_then(|()| work(&mut transaction)).unwrap();
        transaction.savepoint().and_then(|_| transaction.write("file", 1, b"more")).unwrap();
        append(&place, "file", "resized");
        transaction.rollback(true).unwrap();
        place.tree().assert_is(&before);
        assert_eq!(kept(&place, &store), []);
    }
}

#[test]
fn undo_does_not_patch_a_restored_backup() {
    let cases = [false, true].into_iter().flat_map(|it| [(it, false), (it, true)]);
    for ((is_paged, keeps_time), sets_aside) in cases.flat_map(|it| [(it, false), (it, true)]) {
        let (place, backup) = (Place::with(&["file"]), "the backup ".repeat(1000));
        killed_after(&place, quiet(), |store| {
            let (mut transaction, data) = (store.begin().unwrap(), [b'x'; 2048]);
            match is_paged {
                true => store.pages("file", 512, None).unwrap().write(&mut transaction, 0, &data),
                false => transaction.write("file", 0, &data),
            }
            .map(|()| transaction)
            .unwrap()
        });
        let_the_clock_tick();
        fs::write(place.at("file"), &backup).unwrap();
        if keeps_time {
            let yesterday = SystemTime::now() - Duration::from_secs(86_400);
            fs::File::open(place.at("file")).unwrap().set_modified(yesterday).unwrap();
        }
        let store = place.open();
        assert_eq!(kind(store.pages("file", 512, None)), ErrorKind::Unrestored);
        let message = store.drain().unwrap_err().to_string();
        assert!(message.contains("another program has written"), "{message}");
        assert_eq!(store.stuck().unwrap()[0].remedy, Remedy::SetAside);
        assert_eq!(place.read("file"), backup);
        if sets_aside {
            store.set_aside().unwrap();
            assert_eq!(kept(&place, &store), [("file".into(), backup)]);
            assert_eq!(place.read("file"), "file");
        } else {
            let originals = store.abandon("file").unwrap();
            assert_eq!(fs::read(place.at(&originals[0])).unwrap(), b"file");
            assert_eq!((place.read("file"), store.unfinished().unwrap()), (backup, vec![]));
        }
    }
}

#[test]
fn a_write_between_two_of_the_transactions_own_is_not_cut_off() {
    let place = Place::with(&["log"]);
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    transaction.write("log", 0, b"L").unwrap();
    append(&place, "log", " theirs");
    transaction.write("log", 0, b"B").unwrap();
    assert_eq!(kind(transaction.rollback(true)), ErrorKind::Unrestored);
    assert_eq!(place.read("log"), "Log theirs");
}

#[test]
fn pages_of_a_file_that_the_transaction_made_or_wrote_do_not_pass_for_anothers_work() {
    for (was_there, work) in NEW_FILES {
        let place = Place::with(if was_there { &["file"] } else { &[] });
        let (before, store) = (place.tree(), place.open());
        let mut transaction = store.begin().unwrap();
        work(&mut transaction).unwrap();
        for _ in 0..2 {
            store.pages("file", 2, None).unwrap().write(&mut transaction, 1, b"paged").unwrap();
            transaction.write("file", 0, b"plain").unwrap();
        }
        transaction.rollback(true).unwrap();
        place.tree().assert_is(&before);
        assert_eq!(kept(&place, &store), []);
    }
}

#[test]
fn a_link_that_has_become_a_files_last_name_is_kept() {
    let place = Place::with(&["file"]);
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    transaction.link("file", "link").unwrap();
    fs::remove_file(place.at("file")).unwrap();
    transaction.rollback(true).unwrap();
    assert_eq!(kept(&place, &store), [("link".into(), "file".into())]);
}

#[test]
fn what_was_moved_into_a_stage_is_kept_unless_it_is_committed_in_its_place() {
    let endings = ["unpublished", "killed", "committed unpublished", "published"];
    // The hold has a directory from its fifth name on.
    let stages = [("app/moved", 0), ("moved", 0), ("moved", 5)];
    for (ending, (path, earlier)) in endings.iter().flat_map(|&it| stages.map(|stage| (it, stage)))
    {
        let place = Place::with(&["only copy"]);
        let_the_clock_tick();
        let stage = |store: &Store| {
            let mut transaction = store.begin().unwrap();
            (0..earlier).for_each(|_| _ = transaction.stage_file("unused").unwrap());
            let staged = match path {
                "moved" => transaction.stage_file(path).unwrap(),
                _ => transaction.stage("app").unwrap(),
            };
            let file = if staged.is_dir() { staged.join("moved") } else { staged.clone() };
            fs::rename(place.at("only copy"), file).unwrap();
            (ending == "published").then(|| transaction.publish(staged).unwrap());
            transaction
        };
        match ending {
            "killed" => killed_after(&place, quiet(), stage),
            "committed unpublished" => stage(&place.open()).commit().unwrap(),
            _ => stage(&place.open()).rollback(true).unwrap(),
        }
        let store = place.open();
        store.drain().unwrap();
        assert_eq!(kept(&place, &store), [(path.into(), "only copy".into())], "{ending}");
    }
}

#[test]
fn a_file_that_is_moved_in_may_be_declared_the_transactions_own() {
    let place = Place::with(&["upload"]);
    let_the_clock_tick();
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    let staged = transaction.own_new_files().and_then(|()| transaction.stage_file("file")).unwrap();
    fs::rename(place.at("upload"), &staged).unwrap();
    transaction.publish(staged).and_then(|()| transaction.rollback(true)).unwrap();
    assert_eq!((place.at("file").exists(), kept(&place, &store)), (false, vec![]));
}

#[test]
fn an_original_that_was_cut_short_is_reported_and_one_that_grew_goes_back() {
    let ways: [Work; 3] =
        [|it| it.unlink("file"), |it| it.replace("file", b"new"), |it| it.rename("other", "file")];
    for (work, size_bytes) in ways.into_iter().flat_map(|work| [(work, 2), (work, 9)]) {
        let place = Place::with(&["file", "other"]);
        let (store, original) =
            (place.open(), fs::File::options().write(true).open(place.at("file")));
        let mut transaction = store.begin().unwrap();
        work(&mut transaction).unwrap();
        original.unwrap().set_len(size_bytes).unwrap();
        match transaction.rollback(true) {
            Ok(()) => assert_eq!((size_bytes, place.read("file").len()), (9, 9)),
            Err(error) => {
                assert!(size_bytes == 2 && error.to_string().contains("cut short"), "{error}");
                assert_eq!(store.stuck().unwrap()[0].remedy, Remedy::Abandon);
            }
        }
    }
}

#[test]
fn a_store_changes_nothing_in_a_nested_one() {
    let place = Place::with(&["top/", "top/inner/", "top/inner/file", "top/beside"]);
    let inner = rescind::open(place.at("top/inner"), quiet()).unwrap();
    let mut pending = inner.begin().unwrap();
    pending.unlink("file").unwrap();
    let outer = place.open();
    let mut transaction = outer.begin().unwrap();
    let staged = transaction.stage("top").unwrap();
    for refused in [
        transaction.create("top/inner/new", b"", 0o600),
        transaction.rename("top/beside", "top/inner/file"),
        transaction.rmtree("top/inner/.rescind"),
        transaction.rmtree("top/inner"),
        transaction.rmtree("top"),
        transaction.publish(staged),
    ] {
        let error = refused.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutsideRoot, "{error}");
        assert!(error.to_string().contains(r#""top/inner" is the root of another"#), "{error}");
    }
    transaction.unlink("top/beside").and_then(|()| transaction.commit()).unwrap();
    pending.rollback(true).and_then(|()| outer.settle("top/inner/file")).unwrap();
    assert_eq!(place.read("top/inner/file"), "top/inner/file");
}

#[test]
fn a_store_in_a_large_tree_stops_the_commit_that_would_remove_it() {
    let place = Place::with(&["top/", "top/inner/", "top/inner/file"]);
    (0..100).for_each(|at| fs::create_dir(place.at(format!("top/{at}"))).unwrap());
    let inner = rescind::open(place.at("top/inner"), quiet()).unwrap();
    let mut pending = inner.begin().unwrap();
    pending.unlink("file").unwrap();
    let outer = place.open();
    for is_published in [false, true] {
        let mut transaction = outer.begin().unwrap();
        let remove = |transaction: &mut rescind::store::Transaction| match is_published {
            true => transaction.stage("top").and_then(|tree| transaction.publish(tree)),
            false => transaction.rmtree("top"),
        };
        remove(&mut transaction).unwrap();
        for refused in [transaction.prepare(b"g"), transaction.commit()] {
            let error = refused.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutsideRoot, "{error}");
            assert!(error.to_string().contains(r#""top/inner" is the root of another"#), "{error}");
        }
        // A removal that has been taken back stops nothing.
        let mut transaction = outer.begin().unwrap();
        let savepoint = transaction.savepoint().unwrap();
        remove(&mut transaction).and_then(|()| transaction.rollback_to(savepoint)).unwrap();
        transaction.commit().unwrap();
    }
    pending.rollback(true).unwrap();
    assert_eq!(place.read("top/inner/file"), "top/inner/file");
}

//! Other programs' files in undo's way: named, set aside, listed and put back.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use rescind::ErrorKind;
use rescind::files::Remedy;
use rescind::store::{Access, Store};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::child::killed_after;
use crate::place::{Place, Tree, USER, as_user, kind, quiet};
use crate::trees::upgrade;

const OLD: [&str; 4] = ["app/", "app/m.py", "app/lib/", "app/lib/old.py"];

fn write_cache(place: &Place) {
    fs::create_dir(place.at("app/__pycache__")).unwrap();
    fs::write(place.at("app/__pycache__/m.pyc"), "cache").unwrap();
}

fn kept_paths(store: &Store) -> Vec<String> {
    let path = |kept: rescind::files::Kept| kept.path.unwrap_or_default().display().to_string();
    store.kept().unwrap().into_iter().map(path).collect()
}

/// An upgrade without `stage`, whose rollback has met a cache.
fn stuck_upgrade() -> (Place, Tree, rescind::store::Error) {
    let place = Place::with(&OLD);
    let (before, mut transaction) = (place.tree(), place.open().begin().unwrap());
    transaction.rmtree("app").and_then(|()| transaction.mkdir("app", 0o755)).unwrap();
    transaction.create("app/m.py", b"new", 0o644).unwrap();
    write_cache(&place);
    let error = transaction.rollback(true).unwrap_err();
    (place, before, error)
}

#[test]
fn a_file_in_the_way_is_named_with_the_step_that_brings_the_old_tree_back() {
    let (place, before, error) = stuck_upgrade();
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Unrestored);
    assert!(message.contains("app/__pycache__") && message.contains("--set-aside"), "{message}");
    let store = place.open();
    store.set_aside().unwrap();
    place.tree().assert_is(&before);
    assert_eq!(
        (kept_paths(&store), store.stuck().unwrap()),
        (vec!["app/__pycache__".into()], vec![])
    );
    assert_eq!(store.put_back("app").unwrap(), [PathBuf::from("app/__pycache__")]);
    assert_eq!(place.read("app/__pycache__/m.pyc"), "cache");
    assert_eq!((store.kept().unwrap(), place.own_names("abandoned-")), (vec![], vec![]));
    assert_eq!(kind(store.put_back("app")), ErrorKind::NotFound);
}

#[test]
fn an_abandoned_tree_is_kept_whole_and_changes_places_with_what_is_there() {
    let (place, before, _) = stuck_upgrade();
    let store = place.open();
    let locations = store.abandon("app").unwrap();
    assert_eq!((locations.len(), kept_paths(&store)), (1, vec!["app".into()]));
    assert_eq!(fs::read(place.at(&locations[0]).join("lib/old.py")).unwrap(), b"app/lib/old.py");
    store.put_back(&locations[0]).unwrap();
    place.tree().assert_is(&before);
    assert!(place.at(&store.kept().unwrap()[0].location).join("__pycache__/m.pyc").exists());
}

#[test]
fn every_stuck_path_shows_to_a_process_that_only_inspects() {
    let place = Place::with(&["one", "two", "three"]);
    let mut transaction = place.open().begin().unwrap();
    transaction
        .unlink("one")
        .and(transaction.unlink("two"))
        .and(transaction.chmod("three", 0))
        .unwrap();
    fs::write(place.at("one"), "")
        .and(fs::write(place.at("two"), ""))
        .and(fs::remove_file(place.at("three")))
        .unwrap();
    let message = transaction.rollback(true).unwrap_err().to_string();
    assert!(
        ["one", "two", "three"].iter().all(|name| message.contains(&format!("{name:?}"))),
        "{message}"
    );
    let store = rescind::open(&place.root, quiet().access(Access::Inspect)).unwrap();
    let stuck =
        Vec::from_iter(store.stuck().unwrap().into_iter().map(|stuck| (stuck.path, stuck.remedy)));
    assert_eq!(
        stuck,
        [
            ("one".into(), Remedy::SetAside),
            ("three".into(), Remedy::Abandon),
            ("two".into(), Remedy::SetAside)
        ]
    );
    assert!(store.unfinished().unwrap()[0].is_stuck);
}

#[test]
fn a_staged_tree_always_goes_back_and_only_what_others_did_in_it_is_kept() {
    for ending in ["wait", "settle", "savepoint", "prepare", "copy"] {
        as_user(USER, || {
            let mut place = Place::with(&OLD);
            let (before, mut store) = (place.tree().without_inodes(), place.open());
            let mut transaction = store.begin().unwrap();
            let start = transaction.savepoint().unwrap();
            upgrade(
                &mut transaction,
                "app",
                &["m.py", "log", "gone", "ours", "lib/same size"],
                "new",
            );
            transaction
                .write("app/ours", 0, b"NEW")
                .and(transaction.create("app/more", b"", 0o600))
                .unwrap();
            write_cache(&place);
            fs::File::options()
                .append(true)
                .open(place.at("app/log"))
                .unwrap()
                .write_all(b"!")
                .unwrap();
            fs::write(place.at("app/lib/same size"), "NEW")
                .and(fs::remove_file(place.at("app/gone")))
                .unwrap();
            place.chmod("app/lib", 0o500);
            match ending {
                "wait" => transaction.rollback(true),
                "settle" => transaction.rollback(false).and_then(|()| store.settle("app/m.py")),
                "savepoint" => transaction.rollback_to(start).and_then(|()| transaction.commit()),
                "prepare" => {
                    transaction.prepare(b"g").and_then(|()| store.rollback_prepared(b"g", true))
                }
                _ => transaction.rollback(false).and_then(|()| {
                    place = place.copy();
                    store = place.open();
                    store.drain()
                }),
            }
            .unwrap();
            place.tree().without_inodes().assert_is(&before);
            store.drain().unwrap();
            assert_eq!(
                kept_paths(&store),
                ["app/__pycache__", "app/lib/same size", "app/log"],
                "{ending}"
            );
            assert_eq!(fs::read(place.at(&store.kept().unwrap()[2].location)).unwrap(), b"new!");
        });
    }
}

#[test]
fn a_staged_tree_that_another_program_has_replaced_or_removed_still_goes_back() {
    for replaces in [false, true] {
        let place = Place::with(&OLD);
        let (before, store) = (place.tree(), place.open());
        let mut transaction = store.begin().unwrap();
        upgrade(&mut transaction, "app", &["m.py"], "new");
        transaction.chmod("app/m.py", 0o600).unwrap();
        fs::remove_dir_all(place.at("app")).unwrap();
        replaces.then(|| fs::write(place.at("app"), "theirs").unwrap());
        transaction.rollback(true).unwrap();
        place.tree().assert_is(&before);
        assert_eq!(kept_paths(&store), Vec::from_iter(replaces.then_some("app")));
    }
}

#[test]
fn an_inventory_whose_path_is_not_only_names_keeps_its_tree_without_one() {
    for path in [b"a/.", b"../", b"///"] {
        let place = Place::with(&OLD);
        let store = place.open();
        let mut transaction = store.begin().unwrap();
        upgrade(&mut transaction, "app", &["file"], "new");
        write_cache(&place);
        let entries = |directory| fs::read_dir(directory).into_iter().flatten().flatten();
        let mut held = entries(place.at(".rescind")).flat_map(|entry| entries(entry.path()));
        let list = held.find(|entry| entry.path().extension() == Some("list".as_ref())).unwrap();
        let mut bytes = fs::read(list.path()).unwrap();
        bytes[32..35].copy_from_slice(path);
        let seed = xxh3_64_with_seed(path, xxh3_64(&bytes[8..32]));
        let checksum = xxh3_64_with_seed(&bytes[35..], seed);
        bytes[..8].copy_from_slice(&checksum.to_le_bytes());
        fs::write(list.path(), bytes).unwrap();

        transaction.rollback(true).unwrap();
        let [kept] = &store.kept().unwrap()[..] else { panic!("one tree is kept") };
        assert_eq!(kept.path, None);
        assert!(place.root.join(&kept.location).join("__pycache__/m.pyc").exists());
    }
}

#[test]
fn the_transactions_own_change_is_not_kept_even_if_it_had_moved_the_file_out() {
    let place = Place::new();
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    upgrade(&mut transaction, "app", &["lib/file"], "new");
    transaction.rename("app/lib", "lib").and(transaction.truncate("lib/file", 1)).unwrap();
    transaction.rollback(true).unwrap();
    assert_eq!(store.kept().unwrap(), []);
}

#[test]
fn a_file_that_the_transaction_put_into_a_staged_tree_is_kept_only_if_another_wrote_to_it() {
    let place = Place::with(&OLD);
    let (before, store) = (place.tree(), place.open());
    let mut transaction = store.begin().unwrap();
    upgrade(&mut transaction, "app", &["replaced"], "new");
    transaction.create("app/created", b"", 0o600).unwrap();
    transaction.create("app/ours", b"", 0o600).and(transaction.write("app/ours", 0, b"x")).unwrap();
    (0..20).for_each(|round| transaction.replace("app/replaced", &[round]).unwrap());
    let streamed = transaction.stage_file("app/streamed").unwrap();
    transaction.publish(streamed).unwrap();
    let theirs = ["app/created", "app/replaced", "app/streamed"];
    theirs.iter().for_each(|path| fs::write(place.at(path), "theirs").unwrap());
    transaction.rollback(false).and_then(|()| store.settle("app/m.py")).unwrap();
    store.drain().unwrap();
    place.tree().assert_is(&before);
    assert_eq!(kept_paths(&store), theirs);
    store.put_back("app").unwrap();
    assert_eq!(theirs.map(|path| place.read(path)), ["theirs"; 3]);
}

#[test]
fn what_release_0_1_kept_is_listed_but_has_no_path_to_go_back_to() {
    let place = Place::new();
    let store = place.open();
    fs::write(place.at(".rescind/abandoned-65536-4194400"), "old").unwrap();
    let [kept] = &store.kept().unwrap()[..] else { panic!() };
    assert_eq!((&kept.path, kept.is_partial), (&None, false));
    assert_eq!(kind(store.put_back(&kept.location)), ErrorKind::Argument);
}

#[test]
fn a_dead_transaction_still_shows_its_owner_and_the_disk_that_it_holds() {
    let place = Place::new();
    fs::write(place.at("big"), vec![1; 3 << 20]).unwrap();
    killed_after(&place, quiet(), |store| {
        let mut transaction = store.begin().unwrap();
        assert_eq!(kind(transaction.set_label(&[b'x'; 201])), ErrorKind::Limit);
        transaction.set_label(b"deploy 1.4").and_then(|()| transaction.unlink("big")).unwrap();
        assert_eq!(kind(transaction.set_label(b"late")), ErrorKind::State);
        assert_eq!(store.details(transaction.xid()).unwrap().process, Some(std::process::id()));
        transaction
    });
    let store = rescind::open(&place.root, quiet().access(Access::Inspect)).unwrap();
    let xid = store.unfinished().unwrap()[0].xid;
    let (details, mut dumped) = (store.details(xid).unwrap(), Vec::new());
    assert_eq!(details.label.as_deref(), Some(&b"deploy 1.4"[..]));
    assert!(details.program.is_some() && details.process.is_some() && details.began.is_some());
    let visit = |found: &rescind::store::Described<'_>| {
        dumped.push(found.held_bytes);
        true
    };
    store.dump(xid, visit).unwrap();
    assert!(details.held_bytes >= 3 << 20 && dumped == [details.held_bytes]);
    assert!(store.disk_bytes().unwrap() > details.held_bytes);
}

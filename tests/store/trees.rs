//! Removing and staging whole trees.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rescind::ErrorKind;
use rescind::store::{Durability, Store, Transaction};
use rustix::fs::{Mode, OFlags, mkdirat, openat};

use crate::child::killed_after;
use crate::costs::{cost_of, peak_heap_bytes};
use crate::place::{Place, USER, as_user, can, is_root, kind, quiet};

#[test]
fn removing_a_tree_costs_the_same_for_any_size() {
    let costs = [3, 600].map(|count| {
        let place = Place::with(&["app/"]);
        (0..count).for_each(|number| fs::write(place.at(format!("app/{number}")), "").unwrap());
        let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
        let (before, mut transaction) = (place.tree(), store.begin().unwrap());
        let cost = cost_of(&store, || transaction.rmtree("app").unwrap());
        assert!(!place.at("app").exists() && transaction.records().unwrap() == 1);
        transaction.rollback(true).unwrap();
        place.tree().assert_is(&before);
        cost
    });
    assert_eq!(costs[0], costs[1]);
}

#[test]
fn a_rollback_keeps_what_was_moved_into_a_staged_tree_but_not_what_was_linked() {
    let place = Place::with(&["only", "folder/", "folder/inner", "twice", "linked"]);
    fs::hard_link(place.at("twice"), place.at("twice again")).unwrap();
    let store = place.open();
    let born = |path: &std::path::Path| fs::metadata(path).unwrap().created().unwrap();
    let mut transaction = store.begin().unwrap();
    let mut stages = std::iter::repeat_with(|| transaction.stage("app").unwrap());
    let staged = stages.find(|staged| born(staged) > born(&place.at("linked"))).unwrap();
    for name in ["only", "folder", "twice", "twice again"] {
        fs::rename(place.at(name), staged.join(name)).unwrap();
    }
    fs::hard_link(place.at("linked"), staged.join("linked")).unwrap();
    fs::write(staged.join("new"), "").unwrap();
    transaction.publish(staged).and_then(|()| transaction.rollback(true)).unwrap();
    assert!(!place.at("app").exists());
    assert_eq!(store.put_back("app").unwrap().len(), 3);
    let read = |name: &str| fs::read_to_string(place.at("app").join(name));
    assert_eq!([read("only").unwrap(), read("folder/inner").unwrap()], ["only", "folder/inner"]);
    assert_eq!(read("twice").or(read("twice again")).unwrap(), "twice");
}

#[test]
fn a_commit_frees_a_tree_of_any_depth_and_mode_and_follows_no_link() {
    as_user(USER, || {
        let place = Place::with(&["app/", "app/shut/", "app/shut/file", "other/", "other/file"]);
        symlink(place.at("other"), place.at("app/shut/link")).unwrap();
        let mut deepest = rustix::fs::open(place.at("app"), OFlags::PATH, Mode::empty()).unwrap();
        for _ in 0..5000 {
            mkdirat(&deepest, "deep", 0o700.into()).unwrap();
            deepest = openat(&deepest, "deep", OFlags::PATH, Mode::empty()).unwrap();
        }
        drop(deepest);
        place.chmod("app/shut", 0);
        place.chmod("app", 0o555);
        let store = place.open();
        let mut transaction = store.begin().unwrap();
        transaction.rmtree("app").and_then(|()| transaction.commit()).unwrap();
        assert_eq!((place.own_names("hold-"), &*place.read("other/file")), (vec![], "other/file"));
    });
}

#[test]
fn a_tree_that_holds_a_mount_is_refused_and_a_later_mount_is_not_crossed() {
    let mut place = Place::with(&["my app/", "my app/a b/", "my/", "my/in/", "data/", "data/file"]);
    let data = place.at("data").display().to_string();
    if !place.mount(&["--bind", &data], "my app/a b") {
        return;
    }
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    let error = transaction.rmtree("my app").unwrap_err();
    assert!(error.errno() == Some(libc::EBUSY) && error.to_string().contains("\"a b\""), "{error}");
    assert_eq!(transaction.stage("my app").unwrap_err().errno(), Some(libc::EBUSY));
    assert_eq!(transaction.rmtree("my app/a b").unwrap_err().errno(), Some(libc::EBUSY));

    transaction.rmtree("my").unwrap();
    assert!(place.mount(&["--bind", &data], &format!(".rescind/hold-{}.1/in", transaction.xid())));
    transaction.commit().unwrap();
    assert_eq!(place.read("data/file"), "data/file");
}

/// Publishes a tree in which each path is a file that holds `text`.
pub fn upgrade(transaction: &mut Transaction, top: &str, paths: &[impl AsRef<str>], text: &str) {
    let staged = transaction.stage(top).unwrap();
    for path in paths.iter().map(|path| staged.join(path.as_ref())) {
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }
    transaction.publish(staged).unwrap();
}

fn durable(place: &Place) -> Store {
    rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap()
}

#[test]
fn a_reader_meets_no_missing_tree() {
    let (place, is_done) = (Place::with(&["app/", "app/version"]), AtomicBool::new(false));
    let store = place.open();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !is_done.load(SeqCst) {
                assert!(place.at("app").is_dir());
            }
        });
        for round in 0..100 {
            let mut transaction = store.begin().unwrap();
            upgrade(&mut transaction, "app", &["version"], &round.to_string());
            if round % 2 == 0 { transaction.commit() } else { transaction.rollback(true) }.unwrap();
        }
        is_done.store(true, SeqCst);
        reader.join().unwrap();
    });
    assert_eq!((&*place.read("app/version"), store.kept().unwrap()), ("98", vec![]));
}

#[test]
fn a_kill_before_or_after_the_swap_leaves_nothing_behind() {
    for publishes in [false, true] {
        let place = Place::with(&["app/", "app/old"]);
        let before = place.tree();
        killed_after(&place, quiet(), |store| {
            let mut transaction = store.begin().unwrap();
            let staged = transaction.stage("app").unwrap();
            fs::create_dir(staged.join("lib"))
                .and_then(|()| fs::write(staged.join("lib/new"), "new"))
                .unwrap();
            publishes.then(|| transaction.publish(staged).unwrap());
            transaction
        });
        place.open().drain().unwrap();
        place.tree().assert_is(&before);
        assert_eq!([place.own_names("hold-"), place.own_names("abandoned-")].concat().len(), 0);
    }
}

#[test]
fn a_staged_path_is_taken_at_once_and_published_only_once() {
    let place = Place::with(&["app/", "app/old"]);
    let store = place.open();
    let (mut transaction, mut other) = (store.begin().unwrap(), store.begin().unwrap());
    let staged = transaction.stage("app").unwrap();
    assert_eq!([kind(other.stage("app")), kind(other.unlink("app/old"))], [ErrorKind::Conflict; 2]);
    assert_eq!(kind(other.publish(&staged)), ErrorKind::Argument);
    assert_eq!(kind(transaction.stage(".")), ErrorKind::OutsideRoot);
    assert_eq!(transaction.stage_file("app").unwrap_err().errno(), Some(libc::EISDIR));
    transaction.publish(&staged).unwrap();
    assert_eq!(kind(transaction.publish(&staged)), ErrorKind::Argument);
}

#[test]
fn what_is_staged_inherits_the_group_and_default_acl_of_its_final_place() {
    if !can(is_root(), "root") {
        return;
    }
    // Version 2, then the owner, user 1234, the group, the mask and others.
    let entries = [
        (1u16, 7u16, u32::MAX),
        (2, 6, 1234),
        (4, 5, u32::MAX),
        (16, 7, u32::MAX),
        (32, 0, u32::MAX),
    ];
    let entries = entries.map(|(tag, rights, id)| {
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    });
    let (place, acl) = (Place::with(&["srv/"]), [vec![2, 0, 0, 0], entries.concat()].concat());
    std::os::unix::fs::chown(place.at("srv"), None, Some(4321)).unwrap();
    place.chmod("srv", 0o2775);
    let set = rustix::fs::setxattr(
        place.at("srv"),
        "system.posix_acl_default",
        &acl,
        rustix::fs::XattrFlags::empty(),
    );
    if !can(set.is_ok(), "ACLs") {
        return;
    }
    fs::create_dir_all(place.at("srv/plain/lib"))
        .and_then(|()| fs::write(place.at("srv/plain/lib/file"), "x"))
        .unwrap();
    let store = place.open();
    // The second time there is an old tree to take after.
    for _ in 0..2 {
        let mut transaction = store.begin().unwrap();
        upgrade(&mut transaction, "srv/app", &["lib/file"], "x");
        let streamed = transaction.stage_file("srv/streamed").unwrap();
        fs::write(&streamed, "x").unwrap();
        transaction.publish(streamed).and_then(|()| transaction.commit()).unwrap();
        let tree = place.tree().without_history();
        let entry = |path: &str| tree.0[std::path::Path::new(path)].alone();
        for rest in ["", "/lib", "/lib/file"] {
            assert_eq!(entry(&format!("srv/app{rest}")), entry(&format!("srv/plain{rest}")));
        }
        assert_eq!(entry("srv/streamed"), entry("srv/plain/lib/file"));
        assert_eq!(place.at("srv/app/lib/file").metadata().unwrap().gid(), 4321);
    }
}

#[test]
fn an_upgrade_and_the_first_read_after_its_rollback_cost_the_same_for_any_size() {
    let costs = [3, 600].map(|count| {
        let place = Place::with(&["app/", "app/0"]);
        let (store, paths) = (durable(&place), Vec::from_iter((0..count).map(|at| at.to_string())));
        let mut transaction = store.begin().unwrap();
        let forward = cost_of(&store, || upgrade(&mut transaction, "app", &paths, "new"));
        let back = cost_of(&store, || {
            transaction.rollback(false).and_then(|()| store.settle("app/0")).unwrap()
        });
        assert_eq!(place.read("app/0"), "app/0");
        // The rejected tree is still there, for the drain to free.
        assert_eq!(place.own_names("hold-").len(), 1);
        store.drain().unwrap();
        assert_eq!(place.own_names("hold-").len(), 0);
        (forward, back)
    });
    assert_eq!(costs[0], costs[1]);
}

#[test]
fn the_first_read_beneath_a_new_directory_or_of_a_much_replaced_file_costs_the_same() {
    type Work = fn(&mut Transaction, usize);
    let beneath: Work =
        |transaction, at| transaction.create(format!("new/{at}"), b"", 0o600).unwrap();
    let again: Work =
        |transaction, at| transaction.replace("file", at.to_string().as_bytes()).unwrap();
    for (work, path) in [(beneath, "new"), (beneath, "new/7"), (again, "file")] {
        let costs = [40, 800].map(|count| {
            let place = Place::with(&["file"]);
            let (store, before) = (place.open(), place.tree());
            let mut transaction = store.begin().unwrap();
            transaction.mkdir("new", 0o755).unwrap();
            (0..count).for_each(|at| work(&mut transaction, at));
            let cost = cost_of(&store, || {
                transaction.rollback(false).and_then(|()| store.settle(path)).unwrap()
            });
            assert_eq!(fs::read(place.at(path)).ok(), (path == "file").then(|| "file".into()));
            store.drain().unwrap();
            place.tree().assert_is(&before);
            assert_eq!((store.kept().unwrap(), place.own_names("hold-")), (vec![], vec![]));
            cost
        });
        assert_eq!(costs[0], costs[1], "{path}");
    }
}

#[test]
fn a_running_program_is_replaced_by_a_stream_that_stays_out_of_the_log() {
    let place = Place::new();
    assert!(
        Command::new("cp").arg("/bin/sleep").arg(place.at("sleep")).status().unwrap().success()
    );
    let mut running = Command::new(place.at("sleep")).arg("600").spawn().unwrap();
    let (store, before, piece) = (place.open(), place.tree(), vec![7; 1 << 20]);
    let (mut transaction, start) = (store.begin().unwrap(), store.counters().unwrap());
    let heap_bytes = peak_heap_bytes(|| {
        let staged = transaction.stage_file("sleep").unwrap();
        let mut file = fs::File::options().write(true).open(&staged).unwrap();
        (0..20).for_each(|_| file.write_all(&piece).unwrap());
        assert_eq!(
            place.at("sleep").metadata().unwrap().len(),
            fs::metadata("/bin/sleep").unwrap().len()
        );
        transaction.publish(staged).unwrap();
    });
    running.kill().and_then(|()| running.wait()).unwrap();
    assert_eq!(
        (place.at("sleep").metadata().unwrap().len(), place.mode("sleep")),
        (20 << 20, 0o755)
    );
    assert!(
        heap_bytes < 1 << 20
            && store.counters().unwrap().appended_bytes - start.appended_bytes < 1024
    );
    transaction.rollback(true).unwrap();
    place.tree().assert_is(&before);
}

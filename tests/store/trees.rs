//! Removing and staging whole trees.

use std::fs;
use std::os::unix::fs::symlink;

use rescind::store::Durability;
use rustix::fs::{Mode, OFlags, mkdirat, openat};

use crate::costs::cost_of;
use crate::place::{Place, USER, as_user, quiet};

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
    assert_eq!(transaction.rmtree("my app/a b").unwrap_err().errno(), Some(libc::EBUSY));

    transaction.rmtree("my").unwrap();
    assert!(place.mount(&["--bind", &data], &format!(".rescind/hold-{}.1/in", transaction.xid())));
    transaction.commit().unwrap();
    assert_eq!(place.read("data/file"), "data/file");
}

//! A host with a log of its own saves the syncs of a prepare and of its commit.

use rescind::ErrorKind;
use rescind::store::{Options, Store, Transaction};

use crate::child::killed_after;
use crate::place::{Place, kind};

fn power() -> Options {
    Options::default().worker(false)
}

fn open(place: &Place) -> Store {
    rescind::open(place.at(""), power()).unwrap()
}

/// What a power cut leaves if it takes all that is written later. The hint would vouch for the rest.
fn cut(place: &Place) -> Place {
    let copy = place.copy();
    std::fs::remove_file(copy.at(".rescind/hint")).map(|()| copy).unwrap()
}

fn upload(store: &Store, gid: &str, name: &str) -> Transaction {
    let mut transaction = store.begin().unwrap();
    transaction.declare_gid(gid.as_bytes()).unwrap();
    transaction.create(name, b"new", 0o644).map(|()| transaction).unwrap()
}

#[test]
fn an_upload_makes_three_syncs_and_its_slot_is_freed_by_the_next() {
    let place = Place::with(&[]);
    let store = open(&place);
    let (syncs, mut earlier) = (|| store.counters().unwrap().syncs, None);
    for name in ["a", "b", "c"] {
        let before = syncs();
        let mut transaction = upload(&store, name, name);
        transaction.prepare(name.as_bytes()).unwrap();
        store.commit_prepared_lazily(name.as_bytes()).unwrap();
        assert_eq!(syncs() - before, 3);
        store.details(transaction.xid()).unwrap();
        if let Some(xid) = earlier.replace(transaction.xid()) {
            assert_eq!(kind(store.details(xid)), ErrorKind::NotFound);
        }
    }
    let before = syncs();
    store.drain().unwrap();
    assert_eq!(syncs() - before, 1);
}

#[test]
fn a_lazy_commit_syncs_before_it_frees_a_removed_file() {
    let place = Place::with(&["old"]);
    let store = open(&place);
    let mut transaction = store.begin().unwrap();
    transaction.unlink("old").and_then(|()| transaction.prepare(b"gid")).unwrap();
    let before = store.counters().unwrap().syncs;
    store.commit_prepared_lazily(b"gid").unwrap();
    assert_eq!(store.counters().unwrap().syncs - before, 1);
    assert!(!place.at(format!(".rescind/hold-{}.1", transaction.xid())).exists());
}

#[test]
fn a_loss_leaves_a_declared_transaction_prepared_until_it_is_decided() {
    let place = Place::with(&[]);
    let store = open(&place);
    let mut undeclared = store.begin().unwrap();
    undeclared.set_label(b"label").and_then(|()| undeclared.create("lost", b"", 0o644)).unwrap();
    let _open = [upload(&store, "gid", "new"), upload(&store, "gid", "lost too")];
    for commits in [true, false] {
        let copy = cut(&place);
        open(&copy).drain().unwrap();
        let copy = cut(&copy);
        let store = open(&copy);
        assert_eq!(store.prepared().unwrap(), [b"gid"]);
        assert!(!copy.at("lost").exists() && !copy.at("lost too").exists());
        match commits {
            true => store.commit_prepared(b"gid").unwrap(),
            false => store.rollback_prepared(b"gid", true).unwrap(),
        }
        store.verify().unwrap();
        drop(store);
        assert!(open(&cut(&copy)).unfinished().unwrap().is_empty());
        assert_eq!(copy.at("new").exists(), commits);
    }
}

#[test]
fn a_rollback_to_the_start_keeps_the_declaration() {
    let place = Place::with(&["large"]);
    std::fs::write(place.at("large"), vec![1; 9 << 20]).unwrap();
    let store = open(&place);
    let mut transaction = store.begin().unwrap();
    let start = transaction.declare_gid(b"gid").and_then(|()| transaction.savepoint()).unwrap();
    transaction.truncate("large", 0).and_then(|()| transaction.rollback_to(start)).unwrap();
    for _ in 0..2 {
        let mut other = store.begin().unwrap();
        other.truncate("large", 0).and_then(|()| other.rollback(true)).unwrap();
        store.erase().unwrap();
    }
    transaction.create("new", b"", 0o644).unwrap();
    assert_eq!(open(&cut(&place)).prepared().unwrap(), [b"gid"]);
}

#[test]
fn a_kill_beside_a_live_process_loses_nothing_and_so_aborts() {
    let place = Place::with(&[]);
    let store = open(&place);
    killed_after(&place, power(), |store| upload(store, "gid", "new"));
    store.drain().unwrap();
    assert!(store.prepared().unwrap().is_empty() && !place.at("new").exists());
}

#[test]
fn only_the_declared_gid_can_be_prepared() {
    let place = Place::with(&[]);
    let store = open(&place);
    let mut transaction = upload(&store, "gid", "new");
    assert_eq!(kind(transaction.declare_gid(b"other")), ErrorKind::State);
    assert_eq!(kind(transaction.prepare(b"other")), ErrorKind::Argument);
    transaction.prepare(b"gid").unwrap();
}

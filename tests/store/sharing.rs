//! Several transactions and processes on one store.

use std::sync::atomic::Ordering::SeqCst;

use rescind::ErrorKind;
use rescind::store::{Access, Durability, Phase, Scope};
use rescind::undo::NewRecord;

use crate::child::{Child, counters, killed_after, wait_until};
use crate::costs::{log_pages, pull_all};
use crate::operation::{self, Op, fill_really};
use crate::place::{Place, SMALL, kind, quiet};
use crate::twin::VARIETY;

#[test]
fn a_conflict_names_the_owner_and_leaves_the_transaction_usable() {
    let place = Place::with(&["dir/", "dir/file"]);
    let (first, second) = (place.open(), place.open());
    let (mut owner, mut other) = (log_pages(&first, [1]), second.begin().unwrap());
    owner.write("dir/file", 0, b"x").unwrap();
    for is_prepared in [false, true] {
        let page = other.append(NewRecord::page_image(&1, 0, b"")).map(drop);
        for result in [
            page,
            other.unlink("dir/file"),
            other.rename("dir", "moved"),
            other.chmod("dir", 0o700),
        ] {
            let error = result.unwrap_err();
            assert_eq!((error.kind(), error.owner()), (ErrorKind::Conflict, Some(owner.xid())));
            assert_eq!(error.to_string().contains("transfer"), is_prepared, "{error}");
        }
        if !is_prepared {
            owner.prepare(b"transfer").unwrap();
        }
    }
    other.create("dir/sibling", b"", 0o600).unwrap();
    second.commit_prepared(b"transfer").unwrap();
    other.rename("dir", "moved").and_then(|()| other.commit()).unwrap();
    assert_eq!(place.read("moved/file"), "xir/file");
}

#[test]
fn a_pull_finds_each_pending_key_as_the_store_fills_empties_and_reopens() {
    let place = Place::new();
    let mut store = place.open();
    for (round, count) in [1, 31, 32, 5000, 3, 40].into_iter().enumerate() {
        let keys = (0..count).map(|key| key * 7 + round as u64);
        log_pages(&store, keys.clone()).rollback(false).unwrap();
        // Another transaction's end must not make these keys look free.
        log_pages(&store, 1 << 40..(1 << 40) + 64).commit().unwrap();
        if round % 2 == 1 {
            drop(store);
            store = place.open();
        }
        assert_eq!(pull_all(&store, Scope::Key(u64::MAX)), 0);
        keys.for_each(|key| assert_eq!(pull_all(&store, Scope::Key(key)), 1, "key {key}"));
        assert_eq!(pull_all(&store, Scope::Any), 0);
    }
}

#[test]
fn of_two_processes_that_decide_one_does_and_the_other_is_told() {
    const COUNT: usize = 200;
    let (place, wins, ready) = (Place::new(), counters::<COUNT>(), &counters::<1>()[0]);
    let store = place.open();
    for name in (0..COUNT).map(|number| number.to_string()) {
        let mut transaction = store.begin().unwrap();
        transaction
            .create(&name, b"", 0o600)
            .and_then(|()| transaction.prepare(name.as_bytes()))
            .unwrap();
    }
    let decide = |side: u64| {
        let store = place.open();
        ready.fetch_add(1, SeqCst);
        wait_until(|| ready.load(SeqCst) == 2);
        for (number, wins) in wins.iter().enumerate() {
            let gid = number.to_string().into_bytes();
            match if side == 1 {
                store.commit_prepared(&gid)
            } else {
                store.rollback_prepared(&gid, true)
            } {
                Ok(()) => drop(wins.fetch_add(side, SeqCst)),
                Err(error) => assert_eq!(error.kind(), ErrorKind::NotFound),
            }
        }
    };
    [1, 2].map(|side| Child::start(|| decide(side))).into_iter().for_each(Child::join);
    for (number, wins) in wins.iter().enumerate() {
        assert_eq!(wins.load(SeqCst), if place.at(number.to_string()).exists() { 1 } else { 2 });
    }
}

#[test]
fn a_dead_process_gives_up_its_keys_and_its_lease_without_a_restart() {
    let place = Place::with(&["file"]);
    let store = place.open();
    killed_after(&place, quiet(), |store| {
        log_pages(store, 0..10).rollback(false).unwrap();
        let mut transaction = log_pages(store, 10..20);
        transaction.unlink("file").unwrap();
        (transaction, store.pull(Scope::Any, 3).unwrap().unwrap())
    });
    store.begin().unwrap().chmod("file", 0o600).unwrap();
    assert_eq!(pull_all(&store, Scope::Any), 20);
}

#[test]
fn a_live_lessee_makes_others_wait_and_not_hang() {
    let place = Place::new();
    let (first, second) = (place.open(), place.open());
    assert_eq!(kind(log_pages(&first, 0..4).rollback(true)), ErrorKind::UndoPending);
    let batch = first.pull(Scope::Any, 1).unwrap().unwrap();
    assert_eq!(kind(second.pull(Scope::Key(0), 1)), ErrorKind::NotReady);
    assert_eq!(
        kind(second.begin().unwrap().append(NewRecord::page_image(&0, 0, b""))),
        ErrorKind::UndoPending
    );
    assert_eq!(kind(second.drain()), ErrorKind::UndoPending);
    drop(batch);
    assert_eq!(pull_all(&second, Scope::Any), 4);
}

#[test]
fn a_forked_child_leaves_its_parents_transaction_alone() {
    let place = Place::new();
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    transaction.create("file", b"kept", 0o600).unwrap();
    let mut handles = Some((store, transaction));
    let child = Child::start(|| {
        let (store, mut transaction) = handles.take().unwrap();
        assert_eq!([kind(store.begin()), kind(transaction.unlink("file"))], [ErrorKind::Forked; 2]);
        drop((transaction, store));
        assert_eq!(place.open().unfinished().unwrap()[0].phase, Phase::Open);
    });
    child.join();
    handles.unwrap().1.commit().unwrap();
    place.open().drain().unwrap();
    assert_eq!(place.read("file"), "kept");
}

#[test]
fn processes_must_agree_on_durability_and_may_change_it_between_them() {
    let (place, power) = (Place::new(), quiet().durability(Durability::Power));
    let store = place.open();
    log_pages(&store, 0..5).rollback(false).unwrap();
    assert_eq!(kind(rescind::open(&place.root, power.clone())), ErrorKind::State);
    store.close().unwrap();
    assert_eq!(pull_all(&rescind::open(&place.root, power).unwrap(), Scope::Any), 5);
}

#[test]
fn inspecting_changes_nothing() {
    let place = Place::new();
    assert_eq!(
        kind(rescind::open(&place.root, quiet().access(Access::Inspect))),
        ErrorKind::NotFound
    );
    killed_after(&place, quiet(), |store| log_pages(store, 0..5));
    let own_files = || {
        ["log", "index", "stamps", "hint", "shared", "checkpoint.0"]
            .map(|name| std::fs::read(place.at(".rescind").join(name)).unwrap())
    };
    let before = own_files();
    let store = rescind::open(&place.root, quiet().access(Access::Inspect)).unwrap();
    assert_eq!((store.unfinished().unwrap()[0].records, store.verify().unwrap()), (5, 5));
    assert_eq!([kind(store.begin()), kind(store.drain())], [ErrorKind::State; 2]);
    drop(store);
    assert!(own_files() == before);
}

#[test]
fn a_lost_index_is_built_again_from_the_log() {
    let place = Place::new();
    killed_after(&place, quiet(), |store| {
        log_pages(store, 0..3000).rollback(false).unwrap();
        assert_eq!(pull_all(store, Scope::Key(5)), 1);
    });
    std::fs::remove_file(place.at(".rescind/index")).unwrap();
    let store = place.open();
    assert!(store.recovery().rebuilt_index);
    assert_eq!(
        [Scope::Key(5), Scope::Key(6), Scope::Any].map(|scope| pull_all(&store, scope)),
        [0, 1, 2998]
    );
}

/// Threads race over the same few names while the workers drain. Whatever each was allowed to do,
/// all of it rolls back.
#[test]
fn threads_that_race_and_roll_back_leave_nothing() {
    let place = Place::with(&["a/", "a/a", "a/b/", "a/b/c", "b/", "b/a", "c", "d"]);
    let before = place.tree();
    let stores =
        [(); 2].map(|()| rescind::open(&place.root, quiet().geometry(SMALL).worker(true)).unwrap());
    let race = |seed: u64| {
        let (mut rng, store) = (fastrand::Rng::with_seed(seed), &stores[seed as usize % 2]);
        for _ in 0..1500 {
            let (mut transaction, mut listing) = (store.begin().unwrap(), before.listing());
            for _ in 0..rng.usize(1..6) {
                let op = Op::random_first(&mut rng, &listing, &VARIETY);
                match operation::perform(&mut transaction, std::slice::from_ref(&op), &fill_really)
                {
                    Ok(()) => op.foresee(&mut listing),
                    Err(error) => assert!(
                        matches!(
                            error.kind(),
                            ErrorKind::Io
                                | ErrorKind::Conflict
                                | ErrorKind::OutsideRoot
                                | ErrorKind::Irreversible
                        ),
                        "{error}"
                    ),
                }
            }
            transaction.rollback(rng.u8(..4) == 0).unwrap();
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || race(seed)))));
    stores[0].drain().unwrap();
    place.tree().assert_is(&before);
}

//! What has ended leaves nothing: no bytes, no space, and no store of root's in the owner's way.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use rescind::ErrorKind;
use rescind::store::{Access, Durability, Scope, Store, Transaction};
use rescind::undo::NewRecord;

use crate::child::{Child, killed_after};
use crate::costs::{cost_of, log_pages, pull_all};
use crate::place::{Place, SMALL, USER, as_user, can, is_root, kind, quiet};

const SECRET: &[u8] = b"hunter2!";
const LEVELS: [Durability; 2] = [Durability::Power, Durability::Process];

fn has_secret(place: &Place) -> bool {
    let has = |bytes: Vec<u8>| bytes.windows(SECRET.len()).any(|window| window == SECRET);
    place.own_names("").into_iter().any(|path| has(fs::read(path).unwrap()))
}

fn log_secrets(store: &Store, count: u64) -> Transaction {
    let (mut transaction, page) = (store.begin().unwrap(), SECRET.repeat(128));
    for key in (1 << 30..).take(count as usize) {
        transaction.append(NewRecord::page_image(&key, 0, &page)).unwrap();
    }
    transaction
}

#[track_caller]
fn assert_is_small_and_blank(place: &Place) {
    let files = place.own_names("").into_iter().chain([place.at(".rescind")]);
    let sizes = files.map(|path| fs::metadata(path).unwrap());
    let size_bytes: u64 = sizes.map(|found| found.len().max(512 * found.blocks())).sum();
    assert!(size_bytes <= 256_000 && !has_secret(place), "{size_bytes}");
}

#[test]
fn a_closed_store_is_small_and_blank_whatever_it_has_held() {
    let works: [fn(&Store); 6] = [
        |_| {},
        |store| log_secrets(store, 3).commit().unwrap(),
        |store| log_secrets(store, 30_000).commit().unwrap(),
        |store| drop((0..2000).map(|key| log_pages(store, [key])).collect::<Vec<_>>()),
        |store| {
            log_pages(store, [1]).prepare(SECRET).unwrap();
            store.commit_prepared(SECRET).unwrap();
        },
        |store| {
            let mut transaction = store.begin().unwrap();
            transaction.set_label(SECRET).and_then(|()| transaction.truncate("file", 0)).unwrap();
            transaction.rollback(true).unwrap();
        },
    ];
    for durability in LEVELS {
        let (place, options) = (Place::new(), quiet().durability(durability));
        fs::write(place.at("file"), SECRET).unwrap();
        rescind::open(&place.root, options.clone()).unwrap();
        let log = fs::File::open(place.at(".rescind/log")).unwrap();
        for work in works {
            let store = rescind::open(&place.root, options.clone()).unwrap();
            work(&store);
            pull_all(&store, Scope::Any);
            store.close().unwrap();
            assert_is_small_and_blank(&place);
            rescind::open(&place.root, quiet().access(Access::Inspect)).unwrap().verify().unwrap();
        }
        killed_after(&place, options.clone(), |store| log_secrets(store, 100).commit().unwrap());
        assert!(has_secret(&place));
        rescind::open(&place.root, options).unwrap();
        assert_is_small_and_blank(&place);
        assert_eq!(log.metadata().unwrap().nlink(), 1, "the log was made anew");
    }
}

#[test]
fn one_small_commit_neither_grows_the_store_nor_adds_a_sync_to_its_open() {
    let place = Place::with(&["file"]);
    let open = || rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
    let closed_bytes = open().disk_bytes().unwrap();
    for _ in 0..100 {
        let store = open();
        assert!(store.counters().unwrap().syncs <= 1 || store.recovery().after_restart);
        let mut transaction = store.begin().unwrap();
        transaction.write("file", 0, &[7; 4096]).and_then(|()| transaction.commit()).unwrap();
        // On a busy disk the files are scattered, and each may take a block for its extents.
        assert!(store.disk_bytes().unwrap() <= closed_bytes + 4 * 4096);
    }
}

#[test]
fn erasing_takes_what_has_ended_from_among_what_has_not() {
    for seed in 0..12 {
        let (place, mut rng) = (Place::new(), fastrand::Rng::with_seed(seed));
        let options = quiet().geometry(SMALL).durability(LEVELS[seed as usize % 2]);
        let open = || rescind::open(&place.root, options.clone()).unwrap();
        let (store, idle, mut unfinished, mut pending) = (open(), open(), Vec::new(), 0);
        for round in 0..20 {
            let ended = log_secrets(&store, *rng.choice(&[1, 20, 500]).unwrap());
            if rng.u8(..3) == 0 {
                unfinished.push(log_pages(&store, 10 * round..10 * round + 10));
            }
            ended.commit().unwrap();
            if rng.bool() {
                unfinished.pop().map(Transaction::commit).transpose().unwrap();
            }
            assert!(has_secret(&place));
            idle.erase().unwrap();
            assert!(!has_secret(&place), "seed {seed}, round {round}");
            assert_eq!(cost_of(&store, || store.erase().unwrap()), (0, 0));
            store.verify().unwrap();
        }
        // A record that is settled out of turn makes a rebuild walk over the erased ones.
        unfinished.push(log_pages(&store, 1000..1010));
        pending += 10 * unfinished.len() - 1;
        drop(unfinished);
        assert_eq!(pull_all(&store, Scope::Key(1003)), 1);
        log_secrets(&store, 5).commit().unwrap();
        drop((store, idle));
        assert!(!has_secret(&place), "the close left it");
        fs::remove_file(place.at(".rescind/index")).unwrap();
        assert_eq!(pull_all(&open(), Scope::Any), pending);
    }
}

#[test]
fn erasing_gives_a_large_transactions_log_back_and_survives_a_kill() {
    let place = Place::new();
    killed_after(&place, quiet(), |store| {
        log_secrets(store, 40_000).commit().and_then(|()| store.erase()).unwrap();
        assert_eq!(fs::metadata(place.at(".rescind/log")).unwrap().len(), 8 << 20);
        log_pages(store, 0..10)
    });
    assert!(!has_secret(&place));
    assert_eq!(pull_all(&place.open(), Scope::Any), 10);
}

#[test]
fn a_transaction_is_charged_for_the_segments_that_it_pins() {
    let place = Place::new();
    let store = rescind::open(&place.root, quiet().geometry(SMALL)).unwrap();
    let mut slow = store.begin().unwrap();
    for key in 0..20 {
        slow.append(NewRecord::page_image(&key, 0, b"x")).unwrap();
        log_secrets(&store, 100).commit().unwrap();
    }
    let details = store.details(slow.xid()).unwrap();
    assert_eq!((details.held_bytes, details.log_bytes), (0, 20 * u64::from(SMALL.segment_bytes)));
}

fn place_of_the_user() -> Option<Place> {
    can(is_root(), "root").then(|| as_user(USER, || Place::with(&["file"])))
}

fn replace(store: &Store, contents: &str) {
    let mut transaction = store.begin().unwrap();
    transaction.replace("file", contents.as_bytes()).and_then(|()| transaction.commit()).unwrap();
}

#[test]
fn a_run_as_root_does_not_lock_the_owner_out() {
    let Some(place) = place_of_the_user() else { return };
    let mut transaction = place.open().begin().unwrap();
    transaction.create("any", b"", 0o600).unwrap();
    transaction.chown("any", Some(7), Some(7)).and_then(|()| transaction.commit()).unwrap();
    assert!(!place.at(".rescind").exists());
    for _ in 0..2 {
        as_user(USER, || replace(&place.open(), "the user's"));
        replace(&place.open(), "root's");
    }
    let mut files = place.own_names("").into_iter().chain([place.at("file")]);
    assert!(files.all(|path| fs::metadata(path).unwrap().uid() == USER));
    assert!(rustix::process::geteuid().is_root() && chown(place.at("any"), Some(8), None).is_ok());
}

#[test]
fn roots_store_stays_while_it_has_work_and_its_opens_may_race_its_removal() {
    let Some(place) = place_of_the_user() else { return };
    log_pages(&place.open(), [1]).prepare(b"gid").unwrap();
    let refusal = as_user(USER, || rescind::open(&place.root, quiet())).unwrap_err();
    assert!(refusal.to_string().contains("rescind recover"), "{refusal}");
    place.open().commit_prepared(b"gid").unwrap();
    let work = |key| (0..200).for_each(|_| log_pages(&place.open(), [key]).commit().unwrap());
    [1, 2, 3].map(|key| Child::start(|| work(key))).into_iter().for_each(Child::join);
    assert!(!place.at(".rescind").exists());
}

#[test]
fn in_another_users_store_root_undoes_only_what_that_user_could() {
    let Some(place) = place_of_the_user() else { return };
    place.chmod("file", 0o666);
    as_user(USER, || {
        let mut transaction = place.open().begin().unwrap();
        transaction.chmod("file", 0o600).and_then(|()| transaction.rollback(false)).unwrap();
    });
    chown(place.at("file"), Some(0), Some(0)).unwrap();
    let store = place.open();
    assert_eq!((kind(store.drain()), place.mode("file")), (ErrorKind::Unrestored, 0o600));
    chown(place.at("file"), Some(USER), None).unwrap();
    store.drain().unwrap();
    assert_eq!(place.mode("file"), 0o666);
    let refusal = store.begin().unwrap().chown("file", Some(7), None).unwrap_err();
    assert_eq!(refusal.errno(), Some(libc::EPERM));
    drop(store);

    chown(place.at(".rescind"), Some(0), None).unwrap();
    let refusal = rescind::open(&place.root, quiet()).unwrap_err();
    assert!(refusal.to_string().contains("another user's"), "{refusal}");
}

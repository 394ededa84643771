//! Paged files on a real disk: what they cost, whom they exclude, and whose undo is whose.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::pages::{GUARD_MARK, Guard, Pages, View};
use rescind::store::{Durability, Options, Result, Store, Transaction};

use crate::child::{Child, counters, killed_after, wait_until};
use crate::place::{Place, SMALL, kind, quiet};

const PAGE: usize = 512;

/// A page of one byte, but for the guard's spare place.
fn page(byte: u8) -> Vec<u8> {
    (0..PAGE).map(|at| if (72..92).contains(&at) { 0 } else { byte }).collect()
}

fn place_with(count: usize) -> Place {
    let place = Place::new();
    fs::write(place.at("table"), page(1).repeat(count)).unwrap();
    place
}

fn plain(store: &Store) -> Pages {
    store.pages("table", PAGE, None).unwrap()
}

fn guarded(store: &Store, path: &str) -> Result<Pages> {
    store.pages(path, PAGE, Some(Guard::new(19, 72).unwrap()))
}

fn overwrite(store: &Store, pages: &Pages, count: usize) -> Transaction {
    let mut transaction = store.begin().unwrap();
    pages.write(&mut transaction, 0, &page(2).repeat(count)).unwrap();
    transaction
}

fn read(pages: &Pages, view: View, number: usize) -> Vec<u8> {
    let mut bytes = vec![0; PAGE];
    assert_eq!(pages.read(view, (number * PAGE) as u64, &mut bytes).unwrap(), PAGE);
    bytes
}

fn raw(place: &Place, path: &str) -> Vec<u8> {
    fs::read(place.at(path)).unwrap()
}

#[test]
fn rollback_recovery_and_the_first_read_cost_the_same_at_any_size() {
    let cost = |count, durability| {
        let (place, options) = (place_with(count), quiet().durability(durability));
        let store = rescind::open(&place.root, options).unwrap();
        let pages = guarded(&store, "table").unwrap();
        let transaction = overwrite(&store, &pages, count + 5);
        let before = store.counters().unwrap();
        transaction.rollback(false).unwrap();
        assert_eq!(read(&pages, View::Latest, count / 2), page(1));
        assert_eq!(pages.size_bytes(View::Latest).unwrap(), (count * PAGE) as u64);
        let after = store.counters().unwrap();
        store.drain().unwrap();
        assert_eq!(raw(&place, "table"), page(1).repeat(count));
        (after.read_records - before.read_records, after.syncs - before.syncs)
    };
    for durability in [Durability::Process, Durability::Power] {
        let (small, large) = (cost(10_000, durability), cost(40_000, durability));
        assert!(small.0 < 30 && large.0 <= small.0 && large.1 == 0, "{small:?} {large:?}");
    }
}

#[test]
fn one_sync_serves_many_pages() {
    let place = place_with(5000);
    let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
    let (pages, before) = (plain(&store), store.counters().unwrap().syncs);
    let mut transaction = store.begin().unwrap();
    (0..5000).for_each(|at| pages.write(&mut transaction, at * PAGE as u64, &page(2)).unwrap());
    transaction.commit().unwrap();
    assert!(store.counters().unwrap().syncs - before <= 10);
    assert_eq!(raw(&place, "table"), page(2).repeat(5000));
}

#[test]
fn transactions_share_a_file_but_not_a_page_or_its_size() {
    let place = place_with(4);
    let store = place.open();
    let (pages, mut other) = (plain(&store), store.begin().unwrap());
    let mut first = overwrite(&store, &pages, 1);
    pages.write(&mut other, PAGE as u64, &page(3)).unwrap();
    assert_eq!(kind(pages.write(&mut other, 0, b"x")), ErrorKind::Conflict);
    pages.resize(&mut first, 9 * PAGE as u64).unwrap();
    assert_eq!(kind(pages.resize(&mut other, 20 * PAGE as u64)), ErrorKind::Conflict);
    assert_eq!(kind(other.truncate("table", 0)), ErrorKind::Conflict);
    assert_eq!(kind(store.begin().unwrap().unlink("table")), ErrorKind::Conflict);
    assert_eq!(read(&pages, View::Of(other.xid()), 0), page(1));
    other.commit().unwrap();
    first.rollback(true).unwrap();
    assert_eq!(raw(&place, "table"), [page(1), page(3), page(1), page(1)].concat());
}

#[test]
fn a_page_and_a_later_truncation_are_undone_in_order_whichever_is_touched_first() {
    for reads_first in [true, false] {
        let place = place_with(4);
        let store = place.open();
        let pages = plain(&store);
        let mut transaction = overwrite(&store, &pages, 4);
        transaction.truncate("table", 0).unwrap();
        transaction.rollback(false).unwrap();
        if reads_first {
            assert_eq!(read(&pages, View::Latest, 2), page(1));
        }
        store.settle("table").unwrap();
        assert_eq!(raw(&place, "table"), page(1).repeat(4));
    }
}

#[test]
fn bad_arguments_are_refused_by_name() {
    let place = Place::with(&["folder/"]);
    let (store, elsewhere) = (place.open(), Place::new());
    assert_eq!(kind(store.pages("table", 0, None)), ErrorKind::Argument);
    assert_eq!(kind(store.pages("../table", PAGE, None)), ErrorKind::OutsideRoot);
    assert_eq!(kind(store.pages("folder", PAGE, None)), ErrorKind::Io);
    assert_eq!(kind(Guard::new(19, 30)), ErrorKind::Argument);
    let (pages, mut transaction) = (guarded(&store, "table").unwrap(), store.begin().unwrap());
    assert_eq!(kind(pages.write(&mut transaction, u64::MAX, b"x")), ErrorKind::Limit);
    assert_eq!(kind(pages.resize(&mut transaction, 5)), ErrorKind::Argument);
    let other = elsewhere.open();
    assert_eq!(kind(pages.resize(&mut other.begin().unwrap(), 0)), ErrorKind::Argument);
}

#[test]
fn writes_that_never_left_memory_are_not_taken_for_a_replaced_file() {
    let place = place_with(8);
    let (before, store) = (raw(&place, "table"), rescind::open(&place.root, Options::default()));
    let store = store.unwrap();
    let pages = guarded(&store, "table").unwrap();
    let mut transaction = overwrite(&store, &pages, 2);
    transaction.savepoint().unwrap();
    pages.write(&mut transaction, PAGE as u64, &page(3)).unwrap();
    assert_eq!(raw(&place, "table"), before);
    transaction.rollback(true).unwrap();
    assert_eq!((store.kept().unwrap(), raw(&place, "table")), (vec![], before));
}

fn killed_halfway() -> Place {
    let place = place_with(8);
    killed_after(&place, quiet(), |store| overwrite(store, &guarded(store, "table").unwrap(), 12));
    assert!(raw(&place, "table")[19..].starts_with(&GUARD_MARK));
    place
}

#[test]
fn undo_never_reaches_a_file_that_has_taken_a_guarded_files_place() {
    let backup = page(5).repeat(3);
    for keeps_inode in [true, false] {
        let place = killed_halfway();
        if !keeps_inode {
            fs::remove_file(place.at("table")).unwrap();
        }
        fs::write(place.at("table"), &backup).unwrap();
        let store = place.open();
        assert_eq!(read(&guarded(&store, "table").unwrap(), View::Latest, 1), page(5));
        store.drain().unwrap();
        assert_eq!(raw(&place, "table"), backup);
        assert_eq!(place.own_names("abandoned-pages-").len(), 1);
    }
}

#[test]
fn a_guarded_file_is_undone_under_a_new_name_or_when_it_comes_back() {
    let place = killed_halfway();
    fs::rename(place.at("table"), place.at("other")).unwrap();
    place.open().drain().unwrap();
    assert_eq!(raw(&place, "other"), page(1).repeat(8));

    let place = killed_halfway();
    fs::rename(place.at("table"), place.at("../away")).unwrap();
    place.open().drain().unwrap();
    fs::rename(place.at("../away"), place.at("table")).unwrap();
    guarded(&place.open(), "table").unwrap();
    assert_eq!(raw(&place, "table"), page(1).repeat(8));
    assert!(place.own_names("abandoned-pages-").is_empty());
}

#[test]
fn a_copy_of_a_guarded_file_is_refused_unless_its_store_was_copied_too() {
    let place = killed_halfway();
    let copy = place.copy();
    copy.open().drain().unwrap();
    assert_eq!(raw(&copy, "table"), page(1).repeat(8));
    fs::copy(place.at("table"), place.at("copy")).unwrap();
    assert_eq!(kind(guarded(&place.open(), "copy")), ErrorKind::Unrestored);
}

const ACCOUNTS: u64 = 24;

fn balance(pages: &Pages, view: View, account: u64) -> Result<i64> {
    let mut bytes = [0; 8];
    pages.read(view, account * PAGE as u64 + 200, &mut bytes).map(|_| i64::from_le_bytes(bytes))
}

/// Moves money, counts the commit in the teller's own page, and grows or shrinks the file.
fn transfer(store: &Store, pages: &Pages, teller: u64, rng: &mut Rng) -> Result<bool> {
    let (mut transaction, amount) = (store.begin()?, rng.i64(1..100));
    transaction.set_timeout(Duration::from_millis(20))?;
    let credits =
        [(rng.u64(..ACCOUNTS), amount), (ACCOUNTS + teller, 1), (rng.u64(..ACCOUNTS), -amount)];
    for (account, amount) in credits {
        // A write elsewhere in the page takes it.
        pages.write(&mut transaction, account * PAGE as u64 + 300, &[teller as u8])?;
        let after = balance(pages, View::Of(transaction.xid()), account)? + amount;
        pages.write(&mut transaction, account * PAGE as u64 + 200, &after.to_le_bytes())?;
    }
    if rng.u8(..5) == 0 {
        pages.resize(&mut transaction, (ACCOUNTS + rng.u64(6..12)) * PAGE as u64)?;
    }
    match rng.u8(..3) {
        0 => transaction.rollback(rng.bool()).map(|()| false),
        _ => transaction.commit().map(|()| true),
    }
}

#[test]
fn threads_and_processes_that_are_killed_keep_a_paged_file_whole() {
    for durability in [Durability::Process, Durability::Power] {
        let (place, mut rng, acknowledged) = (Place::new(), Rng::with_seed(1), counters::<6>());
        fs::write(place.at("table"), vec![0; (ACCOUNTS as usize + 6) * PAGE]).unwrap();
        let options = Options::default().durability(durability).geometry(SMALL);
        let work = |store: &Store, pages: &Pages, teller: u64, mut rng: Rng| {
            let counted = balance(pages, View::Committed, ACCOUNTS + teller).unwrap() as u64;
            let told = acknowledged[teller as usize].swap(counted, SeqCst);
            assert!([told, told + 1].contains(&counted), "{told} acknowledged, {counted} there");
            loop {
                match transfer(store, pages, teller, &mut rng) {
                    Ok(done) => _ = acknowledged[teller as usize].fetch_add(done.into(), SeqCst),
                    Err(error) => assert!(
                        [ErrorKind::Conflict, ErrorKind::Deadlock, ErrorKind::NotReady]
                            .contains(&error.kind()),
                        "{error}"
                    ),
                }
            }
        };
        let hire = |process: u64, mut rng: Rng| {
            Child::start(|| {
                let store = rescind::open(&place.root, options.clone()).unwrap();
                let (pages, second) = (guarded(&store, "table").unwrap(), rng.fork());
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        let work = || work(&store, &pages, 2 * process + 1, second);
                        _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
                        std::process::abort();
                    });
                    let work = || work(&store, &pages, 2 * process, rng);
                    _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
                    std::process::abort();
                });
            })
        };
        let total = || acknowledged.iter().map(|count| count.load(SeqCst)).sum::<u64>();
        let mut children: Vec<_> = (0..3).map(|process| Some(hire(process, rng.fork()))).collect();
        for _ in 0..60 {
            let (goal, victim) = (total() + rng.u64(1..12), rng.usize(..3));
            wait_until(|| total() >= goal);
            children[victim].take().unwrap().kill();
            children[victim] = Some(hire(victim as u64, rng.fork()));
        }
        children.into_iter().flatten().for_each(Child::kill);
        let store = rescind::open(&place.root, options.clone()).unwrap();
        let pages = guarded(&store, "table").unwrap();
        let balances = (0..ACCOUNTS).map(|account| balance(&pages, View::Latest, account).unwrap());
        assert_eq!(balances.sum::<i64>(), 0);
        store.drain().unwrap();
        store.verify().unwrap();
        assert_eq!(raw(&place, "table")[..200], [0; 200]);
    }
}

#[test]
fn a_guard_may_lie_anywhere_short_of_the_first_sectors_end() {
    for (offset, spare) in [(0, 492), (492, 0), (usize::MAX, 0)] {
        assert_eq!(kind(Guard::new(offset, spare)), ErrorKind::Argument);
    }
    for (offset, spare) in [(0, 20), (0, 491), (491, 0), (471, 491)] {
        let (root, mut first) = (tempfile::tempdir().unwrap(), [7; PAGE]);
        first[spare..][..20].fill(0);
        let store = rescind::open(&root, Options::default()).unwrap();
        let pages = store.pages("table", PAGE, Some(Guard::new(offset, spare).unwrap())).unwrap();
        let mut committed = &[][..];
        for (wanted, commits) in [(&first[..], false), (&first, true), (&[], false), (&[], true)] {
            let mut transaction = store.begin().unwrap();
            pages.resize(&mut transaction, 0).unwrap();
            pages.write(&mut transaction, 0, wanted).unwrap();
            if commits { transaction.commit() } else { transaction.rollback(true) }.unwrap();
            committed = if commits { wanted } else { committed };
            assert_eq!(fs::read(root.path().join("table")).unwrap(), committed);
        }
    }
}

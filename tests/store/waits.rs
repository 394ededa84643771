//! Waiting for owners and for leases. Timeouts here only turn a hang into a failure.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::channel;
use std::thread::{Scope as Threads, ScopedJoinHandle, scope};
use std::time::Duration;

use rescind::ErrorKind;
use rescind::store::{Durability, Result, Scope, Store, Transaction, set_interrupt};
use rescind::undo::NewRecord;

use crate::child::{Child, counters, wait_until};
use crate::costs::{log_pages, pull_all};
use crate::place::{Place, SMALL, kind, quiet};

const PATIENT: Duration = Duration::from_secs(60);

fn patient(store: &Store) -> Transaction {
    let mut transaction = store.begin().unwrap();
    transaction.set_timeout(PATIENT).map(|()| transaction).unwrap()
}

/// Starts work on a thread, and returns once it has begun to wait.
fn waiting<'s, T: Send + 's>(
    threads: &'s Threads<'s, '_>,
    work: impl FnOnce() -> T + Send + 's,
) -> ScopedJoinHandle<'s, T> {
    let (tell, told) = channel();
    let thread = threads.spawn(move || {
        set_interrupt(Some(Rc::new(move |_| {
            let _ = tell.send(());
            false
        })));
        work()
    });
    told.recv_timeout(PATIENT).expect("it did not wait");
    thread
}

fn add_letter(transaction: &mut Transaction, path: &str, letter: u8) -> Result<()> {
    let old = transaction.read(path)?;
    transaction.replace(path, &[&old[..], &[letter]].concat())
}

#[test]
fn waiters_are_served_in_turn_however_the_owner_ends() {
    let endings: [fn(&Store, Transaction); 3] = [
        |_, owner| owner.commit().unwrap(),
        |_, owner| owner.rollback(false).unwrap(),
        |store, mut owner| {
            owner.prepare(b"gid").and_then(|()| store.commit_prepared(b"gid")).unwrap()
        },
    ];
    for (end, expected) in endings.into_iter().zip(["f0abcde", "fabcde", "f0abcde"]) {
        let place = Place::with(&["f"]);
        let store = &place.open();
        let mut owner = store.begin().unwrap();
        add_letter(&mut owner, "f", b'0').unwrap();
        scope(|threads| {
            for letter in b'a'..=b'e' {
                let mut transaction = patient(store);
                waiting(threads, move || {
                    add_letter(&mut transaction, "f", letter)
                        .and_then(|()| transaction.commit())
                        .unwrap()
                });
            }
            end(store, owner);
        });
        assert_eq!(place.read("f"), expected);
    }
}

#[test]
fn a_wait_ends_by_its_timeout_or_an_interrupt_and_the_transaction_goes_on() {
    let place = Place::with(&["f"]);
    let store = place.open();
    let (mut owner, mut other) = (store.begin().unwrap(), store.begin().unwrap());
    owner.lock("f").and_then(|()| owner.lock("missing/deep/er")).unwrap();
    other.set_timeout(Duration::from_millis(30)).unwrap();
    for result in [other.unlink("f"), other.mkdir("missing", 0o755)] {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.owner()), (ErrorKind::Conflict, Some(owner.xid())));
    }
    let asked = Cell::new(0);
    set_interrupt(Some(Rc::new(move |_| asked.replace(asked.get() + 1) == 2)));
    other.set_timeout(Duration::MAX).unwrap();
    assert_eq!(kind(other.unlink("f")), ErrorKind::Interrupted);
    set_interrupt(None);
    owner.rollback(false).unwrap();
    // Neither wait has kept a place in line.
    store.begin().unwrap().lock("f").unwrap();
    other.unlink("f").and_then(|()| other.commit()).unwrap();
}

#[test]
fn a_change_to_a_directory_waits_only_for_those_already_beneath_it() {
    let place = Place::with(&["d/", "d/a", "d/b"]);
    let store = &place.open();
    let mut early = store.begin().unwrap();
    early.replace("d/a", b"early").unwrap();
    scope(|threads| {
        let (mut changer, mut late) = (patient(store), patient(store));
        let xid = changer.xid();
        waiting(threads, move || changer.rename("d", "e").and_then(|()| changer.commit()).unwrap());
        assert_eq!(store.begin().unwrap().unlink("d/b").unwrap_err().owner(), Some(xid));
        let late = waiting(threads, move || late.unlink("d/b"));
        early.create("d/c", b"", 0o600).and_then(|()| early.commit()).unwrap();
        assert_eq!(late.join().unwrap().unwrap_err().errno(), Some(libc::ENOENT));
    });
    assert_eq!([place.read("e/a"), place.read("e/b")], ["early", "d/b"]);
}

#[test]
fn a_deadlock_fails_one_side_and_a_circle_through_the_line_fails_none() {
    let place = Place::with(&["a", "b", "d/", "d/a", "d/b"]);
    let store = &place.open();
    scope(|threads| {
        let (mut first, mut second) = (patient(store), patient(store));
        first.lock("a").and_then(|()| second.lock("b")).unwrap();
        let xid = first.xid();
        waiting(threads, move || first.unlink("b").and_then(|()| first.commit()).unwrap());
        let error = second.lock("a").unwrap_err();
        assert_eq!((error.kind(), error.owner()), (ErrorKind::Deadlock, Some(xid)));
    });
    scope(|threads| {
        let [mut inside, mut changer, mut outside] = [(); 3].map(|()| patient(store));
        inside.lock("d/a").and_then(|()| outside.lock("a")).unwrap();
        waiting(threads, move || {
            changer.chmod("d", 0o700).and_then(|()| changer.commit()).unwrap()
        });
        waiting(threads, move || outside.unlink("d/b").and_then(|()| outside.commit()).unwrap());
        inside.unlink("a").and_then(|()| inside.commit()).unwrap();
    });
    assert_eq!(place.tree().listing(), [("d".into(), true), ("d/a".into(), false)]);
}

#[test]
fn an_owner_that_dies_releases_its_waiters_and_so_does_a_waiter() {
    let (place, [is_owner, is_waiter]) = (Place::with(&["f"]), counters());
    let store = place.open();
    let replacing = |flag: &'static std::sync::atomic::AtomicU64| {
        let child = Child::start(|| {
            set_interrupt(Some(Rc::new(move |_| flag.swap(1, SeqCst) == 2)));
            let mut transaction = patient(&place.open());
            transaction.replace("f", b"dead").unwrap();
            flag.store(1, SeqCst);
            std::thread::sleep(Duration::MAX);
        });
        wait_until(|| flag.load(SeqCst) == 1);
        child
    };
    let (owner, waiter, mut transaction) =
        (replacing(is_owner), replacing(is_waiter), patient(&store));
    scope(|threads| {
        let reader = waiting(threads, move || transaction.read("f").unwrap());
        waiter.kill();
        owner.kill();
        assert_eq!(reader.join().unwrap(), b"f");
    });
}

#[test]
fn a_host_reserves_a_key_before_it_reads_it() {
    let place = Place::new();
    let store = &place.open();
    let (owner, mut next) = (log_pages(store, [7]), patient(store));
    assert_eq!(kind(next.append(NewRecord::page_image(&7, 0, b""))), ErrorKind::Conflict);
    let mut next = scope(|threads| {
        let reserver = waiting(threads, move || next.reserve(7).map(|()| next).unwrap());
        owner.rollback(false).unwrap();
        reserver.join().unwrap()
    });
    assert_eq!(pull_all(store, Scope::Key(7)), 1);
    let error = store.begin().unwrap().append(NewRecord::page_image(&7, 0, b"")).unwrap_err();
    assert_eq!(error.owner(), Some(next.xid()));
    next.append(NewRecord::page_image(&7, 0, b"")).unwrap();
}

#[test]
fn a_pull_waits_for_one_batch_and_the_drain_gives_way_and_slows_down() {
    let place = Place::new();
    let store = &place.open();
    log_pages(store, 0..10_000).rollback(false).unwrap();
    let batch = store.pull(Scope::Any, 1000).unwrap().unwrap();
    assert_eq!(
        kind(store.pull_within(Scope::Key(3), 1, Duration::from_millis(5))),
        ErrorKind::NotReady
    );
    scope(|threads| {
        let reader = waiting(threads, || {
            let batch = store.pull_within(Scope::Key(3), 1, PATIENT).unwrap().unwrap();
            let pending_records = store.counters().unwrap().pending_records;
            batch.confirm(1).map(|()| pending_records).unwrap()
        });
        batch.confirm(1000).unwrap();
        let next = store.pull_within(Scope::Any, 1000, PATIENT).unwrap().unwrap();
        assert_eq!((next.records().len(), reader.join().unwrap()), (128, 9000));
    });
}

#[test]
fn tasks_overtake_one_that_waits_or_is_long() {
    let place = Place::with(&["f"]);
    let store = rescind::open(&place.root, quiet().worker(true)).unwrap();
    let (mut owner, mut waiter, mut impatient) =
        (store.begin().unwrap(), patient(&store), patient(&store));
    add_letter(&mut owner, "f", b'1').unwrap();
    let added = waiter.run_async(|transaction| add_letter(transaction, "f", b'2'));
    let (committed, interrupted) =
        (waiter.commit_async(), impatient.run_async(|transaction| transaction.unlink("f")));
    interrupted.interrupt();
    assert_eq!(kind(pollster::block_on(interrupted)), ErrorKind::Interrupted);
    drop(owner.prepare_async(b"gid"));
    pollster::block_on(async {
        store.commit_prepared_async(b"gid").await.and(added.await).and(committed.await)
    })
    .unwrap();
    assert_eq!(place.read("f"), "f12");

    // Each of these can end only after the commit that was queued behind it.
    let ((release, released), mut long) = (channel(), store.begin().unwrap());
    let creating = long.run_async(move |transaction| {
        (0..100).try_for_each(|number| transaction.create(number.to_string(), b"", 0o600))?;
        Ok((released.recv_timeout(PATIENT).unwrap(), released).1)
    });
    pollster::block_on(log_pages(&store, [1]).commit_async()).unwrap();
    release.send(()).unwrap();
    let released = pollster::block_on(creating).unwrap();
    let draining = long.run_async(move |transaction| {
        let savepoint = transaction.savepoint()?;
        transaction
            .write("f", 0, &vec![1; 2 << 20])
            .and_then(|()| transaction.rollback_to(savepoint))?;
        Ok(released.recv_timeout(PATIENT).is_ok())
    });
    pollster::block_on(log_pages(&store, [2]).commit_async()).unwrap();
    release.send(()).unwrap();
    assert!(pollster::block_on(draining).unwrap());
}

/// Wherever one is stopped, the other goes on, or hears within its timeout that it cannot.
#[test]
fn a_stopped_process_rarely_holds_up_another_and_never_for_good() {
    let (place, [commits]) = (Place::with(&["a/", "a/f", "b/", "b/f"]), counters());
    let options = quiet().geometry(SMALL);
    let write = |store: &Store, path| {
        let mut transaction = store.begin()?;
        transaction.write(path, 0, b"x").and_then(|()| transaction.commit())
    };
    let child = Child::start(|| {
        let store = rescind::open(&place.root, options.clone()).unwrap();
        while write(&store, "a/f").is_ok() {
            commits.fetch_add(1, SeqCst);
        }
    });
    let (store, mut held_up) = (rescind::open(&place.root, options.clone()).unwrap(), 0);
    set_interrupt(Some(Rc::new(|_| true)));
    for _ in 0..200 {
        let before = commits.load(SeqCst);
        wait_until(|| commits.load(SeqCst) > before);
        let written = child.while_stopped(|| write(&store, "b/f"));
        held_up += written
            .map_or_else(|error| (assert_eq!(error.kind(), ErrorKind::Interrupted), 1).1, |()| 0);
    }
    assert!(held_up < 50, "{held_up} of 200");
    set_interrupt(None);
    child.kill();
    write(&store, "b/f").and_then(|()| store.drain()).unwrap();
    assert_eq!(store.unfinished().unwrap(), []);
}

#[test]
fn processes_that_read_and_replace_lose_no_update_when_some_are_killed() {
    for durability in [Durability::Process, Durability::Power] {
        let (place, acknowledged) = (Place::with(&["d/"]), counters::<4>());
        let paths = ["d/x", "d/y"];
        paths.iter().for_each(|path| std::fs::write(place.at(path), "").unwrap());
        let open =
            || rescind::open(&place.root, quiet().durability(durability).worker(true)).unwrap();
        let start = |number: usize| {
            Child::start(|| {
                let (store, order) = (open(), [paths[number % 2], paths[1 - number % 2]]);
                loop {
                    let mut transaction = patient(&store);
                    match order
                        .iter()
                        .try_for_each(|path| add_letter(&mut transaction, path, number as u8))
                    {
                        Err(error) if error.kind() == ErrorKind::Deadlock => continue,
                        added => added.and_then(|()| transaction.commit()).unwrap(),
                    }
                    acknowledged[number].fetch_add(1, SeqCst);
                }
            })
        };
        let mut children: Vec<_> = (0..4).map(start).collect();
        for round in 0..20 {
            let before = acknowledged[round % 4].load(SeqCst);
            wait_until(|| acknowledged[round % 4].load(SeqCst) > before + 1);
            children.remove(0).kill();
            children.push(start(round % 4));
        }
        children.into_iter().for_each(Child::kill);
        open().drain().unwrap();
        let [x, y] = paths.map(|path| std::fs::read(place.at(path)).unwrap());
        assert_eq!(x, y);
        for (number, acknowledged) in acknowledged.iter().enumerate() {
            // Each of its six kills may have come between a commit and its acknowledgement.
            let count = x.iter().filter(|&&letter| usize::from(letter) == number).count() as u64;
            assert!((0..=6).contains(&count.wrapping_sub(acknowledged.load(SeqCst))));
        }
    }
}

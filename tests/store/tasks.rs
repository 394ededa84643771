//! The same asynchronous work under each executor, and with no worker at all.

use std::task::{Context, Poll, Waker};

use rescind::ErrorKind;
use rescind::store::{Options, Result, Scope, Store, Transaction};

use crate::child::wait_until;
use crate::costs::log_pages;
use crate::place::{Place, kind, quiet};

fn creating(store: &Store, name: &'static str) -> Transaction {
    let mut transaction = store.begin().unwrap();
    // The task is dropped, and still runs before any later one.
    drop(
        transaction.run_async(move |transaction| transaction.create(name, name.as_bytes(), 0o600)),
    );
    transaction
}

async fn exercise(place: &Place, store: &Store) -> Result<()> {
    creating(store, "committed").commit_async().await?;
    creating(store, "rolled back").rollback_async(true).await?;
    assert!(!place.at("rolled back").exists());

    let mut transaction = creating(store, "prepared");
    let savepoint = transaction.run_async(Transaction::savepoint).await?;
    transaction.run_async(|transaction| transaction.unlink("committed")).await?;
    assert_eq!(
        kind(transaction.run_async(|transaction| transaction.unlink("missing")).await),
        ErrorKind::Io
    );
    transaction.rollback_to_async(savepoint).await?;
    transaction.prepare_async(b"kept").await?;
    creating(store, "abandoned").prepare_async(b"abandoned").await?;
    store.commit_prepared_async(b"kept").await?;
    store.rollback_prepared_async(b"abandoned", false).await?;
    assert_eq!(kind(store.commit_prepared_async(b"abandoned").await), ErrorKind::NotFound);

    log_pages(store, 0..3).rollback_async(false).await?;
    store.pull_async(Scope::Any, 8).await?.unwrap().confirm_async(3).await?;

    drop(creating(store, "unawaited").commit_async());
    drop(creating(store, "dropped"));
    assert_eq!(
        kind(store.run_async(|_| -> Result<()> { panic!("in a task") }).await),
        ErrorKind::Internal
    );
    store.flush_async(0).await?;
    store.drain_async().await?;
    let names: Vec<_> = place.tree().listing().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["committed", "prepared", "unawaited"]);
    assert_eq!(store.unfinished()?, []);
    Ok(())
}

async fn with_a_worker() {
    let place = Place::new();
    let store = rescind::open_async(&place.root, Options::default()).await.unwrap();
    exercise(&place, &store).await.unwrap();
}

#[test]
fn under_tokio() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    runtime.block_on(runtime.spawn(with_a_worker())).unwrap();
}

#[test]
fn under_smol() {
    smol::block_on(smol::spawn(with_a_worker()));
}

#[test]
fn under_pollster() {
    pollster::block_on(with_a_worker());
}

#[test]
fn with_no_worker() {
    let place = Place::new();
    let store = rescind::open(&place.root, Options::default().worker(false)).unwrap();
    let (mut work, mut steps) = (std::pin::pin!(exercise(&place, &store)), 0);
    while work.as_mut().poll(&mut Context::from_waker(Waker::noop())).map(Result::unwrap)
        == Poll::Pending
    {
        steps += store.step(1).map(|_| 1).unwrap();
    }
    assert!(steps > 10, "tasks ran by themselves");
}

#[test]
fn closing_finishes_the_queued_tasks() {
    for has_worker in [false, true] {
        let place = Place::new();
        let store = rescind::open(&place.root, quiet().worker(has_worker)).unwrap();
        let task = creating(&store, "file").commit_async();
        store.close().and(pollster::block_on(task)).and_then(|()| place.open().drain()).unwrap();
        assert_eq!(place.read("file"), "file");
    }
}

#[test]
fn a_blocking_call_does_not_overtake_a_task() {
    let place = Place::new();
    let store = place.open();
    let mut transaction = creating(&store, "file");
    assert_eq!(kind(transaction.unlink("file")), ErrorKind::NotReady);
    let (descriptor, mut count) = (store.descriptor().unwrap(), [0; 8]);
    rustix::io::read(descriptor, &mut count).unwrap();
    assert_eq!(rustix::io::read(descriptor, &mut count), Err(rustix::io::Errno::AGAIN));
    store.step(0).unwrap();
    assert_eq!(rustix::io::read(descriptor, &mut count), Ok(8));
    transaction.unlink("file").unwrap();
}

#[test]
fn the_worker_drains_without_being_asked() {
    let place = Place::new();
    let store = rescind::open(&place.root, quiet().worker(true)).unwrap();
    let mut transaction = store.begin().unwrap();
    (0..300).for_each(|number| transaction.create(number.to_string(), b"", 0o600).unwrap());
    drop(transaction);
    wait_until(|| store.unfinished().unwrap().is_empty());
    assert!(place.tree().0.is_empty());
}

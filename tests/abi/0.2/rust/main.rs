//! Written against version 0.2, and never edited: it must build and run with every later library.
//! It covers what 0.2 added. Its argument is an empty directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rescind::ErrorKind;
use rescind::files::{DEFAULT_MODE, Kept, Operation, Remedy, Stuck};
use rescind::pages::{GUARD_BYTES, GUARD_MARK, Guard, MAX_PAGE_BYTES, Pages, View};
use rescind::store::{self, Batch, Details, Options, Result, Scope, Store, Task, Transaction};

type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn signatures<'a>(_: &'a ()) {
    fn shared<T: Clone + Send + Sync + std::fmt::Debug>() {}
    let _ = (shared::<Pages>, shared::<View>, shared::<Guard>, shared::<Kept>, shared::<Stuck>);
    let _: fn(&Store, &'a str, usize, Option<Guard>) -> Result<Pages> = Store::pages;
    let _: fn(&Store, Scope, usize, Duration) -> Result<Option<Batch>> = Store::pull_within;
    let _: fn(&Store, Scope, usize) -> Task<Option<Batch>> = Store::pull_async;
    let _: fn(&Store, &'a str) -> Result<Vec<PathBuf>> = Store::put_back;
    let _: fn(&Store) -> Result<u64> = Store::disk_bytes;
    let _: fn(&Task<()>) = Task::interrupt;
    let _: fn(&Pages, View, u64, &mut [u8]) -> Result<usize> = Pages::read;
    let _: fn(&Pages, &mut Transaction, u64, &[u8]) -> Result<()> = Pages::write;
    let _: fn(&Pages) -> usize = Pages::page_bytes;
    let _: fn(Details) -> (Option<Vec<u8>>, Option<SystemTime>, u64) =
        |details| (details.program, details.began, details.held_bytes);
    let _: fn(Stuck) -> (u64, String) = |stuck| (stuck.xid, stuck.cause);
    let path = Path::new("");
    let _ =
        [Operation::Lock { path }, Operation::Rmtree { path }, Operation::Publish { staged: path }];
    let _ = (Remedy::Abandon, Remedy::Retry, ErrorKind::Deadlock);
    assert_eq!((GUARD_BYTES, &GUARD_MARK[..]), (20, &b"rscd"[..]));
    assert!(MAX_PAGE_BYTES >= 1 << 18 && store::MAX_LABEL_BYTES >= 200);
}

fn publish(store: &Store, version: &str) -> Outcome<Transaction> {
    let mut transaction = store.begin()?;
    transaction.set_label(version.as_bytes())?;
    let (tree, file) = (transaction.stage("app")?, transaction.stage_file("image")?);
    fs::write(tree.join("main"), version)?;
    fs::write(&file, version)?;
    transaction.publish(tree)?;
    transaction.publish(file)?;
    Ok(transaction)
}

fn trees(store: &Store, root: &Path) -> Outcome {
    publish(store, "1")?.commit()?;
    let transaction = publish(store, "2")?;
    let Details { label, process, .. } = store.details(transaction.xid())?;
    assert_eq!((label, process), (Some(b"2".to_vec()), Some(std::process::id())));
    fs::write(root.join("app/cache"), "theirs")?;
    transaction.rollback(true)?;
    let Kept { path, location, is_partial, .. } = store.kept()?.remove(0);
    assert_eq!((path, is_partial), (Some("app/cache".into()), false));
    store.put_back(location)?;

    let mut transaction = store.begin()?;
    transaction.rmtree("app")?;
    fs::write(root.join("app"), "in the way")?;
    assert_eq!(transaction.rollback(true).unwrap_err().kind(), ErrorKind::Unrestored);
    let Stuck { path, remedy, .. } = store.stuck()?.remove(0);
    assert_eq!((path, remedy), ("app".into(), Remedy::SetAside));
    store.set_aside()?;
    let texts = ["app/main", "app/cache", "image"].map(|name| fs::read(root.join(name)).unwrap());
    assert_eq!(texts.concat(), b"1theirs1");
    Ok(())
}

fn waits(store: &Store) -> Outcome {
    let (mut owner, mut waiter) = (store.begin()?, store.begin()?);
    assert_eq!(owner.read("image")?, b"1");
    owner.lock("new")?;
    owner.reserve(7)?;
    waiter.set_timeout(Duration::from_millis(1))?;
    assert_eq!(waiter.create("new", b"", DEFAULT_MODE).unwrap_err().owner(), Some(owner.xid()));
    waiter.set_timeout(Duration::from_secs(60))?;
    let earlier = store::set_interrupt(Some(std::rc::Rc::new(|_| true)));
    assert_eq!(waiter.reserve(7).unwrap_err().kind(), ErrorKind::Interrupted);
    store::set_interrupt(earlier);
    owner.commit()?;
    waiter.create("new", b"", DEFAULT_MODE)?;
    Ok(waiter.commit()?)
}

fn paged_file(store: &Store) -> Outcome {
    let pages = store.pages("table", 512, Some(Guard::new(0, 20)?))?;
    let byte = |view| {
        let mut byte = [9];
        pages.read(view, 600, &mut byte).map(|_| byte[0])
    };
    let mut transaction = store.begin()?;
    pages.resize(&mut transaction, 1024)?;
    transaction.commit()?;
    let mut transaction = store.begin()?;
    pages.write(&mut transaction, 600, &[7; 1000])?;
    assert_eq!((byte(View::Of(transaction.xid()))?, byte(View::Committed)?), (7, 0));
    transaction.rollback(false)?;
    assert_eq!((byte(View::Latest)?, pages.size_bytes(View::Latest)?), (0, 1024));
    Ok(())
}

fn main() -> Outcome {
    let root = PathBuf::from(std::env::args_os().nth(1).ok_or("name a directory")?);
    let store = rescind::open(&root, Options::default())?;
    signatures(&());
    trees(&store, &root)?;
    waits(&store)?;
    paged_file(&store)
}

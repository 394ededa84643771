//! The store, with files and with a host's pages. Each function gets an empty root.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::{fs, io, thread};

use rescind::ErrorKind;
use rescind::files::Operation;
use rescind::store::{Access, Durability, Options, Phase, Result, Scope, Task, Transaction};
use rescind::undo::{NewRecord, apply_page};

fn names(root: &Path) -> Vec<String> {
    let entries = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.retain(|name| name != ".rescind");
    names.sort();
    names
}

fn text(root: &Path, path: &str) -> String {
    fs::read_to_string(root.join(path)).unwrap()
}

fn kind<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

fn wait<T>(mut task: Task<T>) -> Result<T> {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match Pin::new(&mut task).poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return result,
            Poll::Pending => thread::park(),
        }
    }
}

fn change_everything(transaction: &mut Transaction) -> Result<()> {
    transaction.mkdir("bin", 0o755)?;
    transaction.create("tool", b"first", 0o700)?;
    transaction.replace("tool", b"second")?;
    transaction.rename("tool", Path::new("bin/tool"))?;
    transaction.symlink("bin/tool", String::from("shortcut"))?;
    transaction.write("data", 2, b"XYZ")?;
    transaction.truncate("data", 4)?;
    transaction.chmod("data", 0o640)?;
    transaction.chown("data", None, None)?;
    transaction.setxattr("data", b"user.a", b"1")?;
    transaction.removexattr("data", b"user.a")?;
    transaction.link("data", "twin")?;
    transaction.unlink("data")?;
    transaction.mkdir("gone", 0o700)?;
    transaction.rmdir("gone")
}

pub fn files(root: &Path) -> Result<()> {
    fs::write(root.join("data"), "0123456789").unwrap();
    let store = rescind::open(root, Options::default())?;
    let mut transaction = store.begin()?;
    let start = transaction.savepoint()?;
    change_everything(&mut transaction)?;
    transaction.rollback_to(start)?;
    assert_eq!((names(root), transaction.records()?), (vec!["data".into()], 0));
    change_everything(&mut transaction)?;
    drop(transaction);
    store.settle("data")?;
    assert_eq!(text(root, "data"), "0123456789");
    store.drain()?;
    assert_eq!(names(root), ["data"]);

    let mut transaction = store.begin()?;
    change_everything(&mut transaction)?;
    transaction.commit()?;
    let counters = store.counters()?;
    assert!(counters.pending_records == 0 && counters.applied_records > 0 && counters.syncs > 0);
    store.verify()?;
    store.close()?;
    assert_eq!(names(root), ["bin", "shortcut", "twin"]);
    assert_eq!([text(root, "shortcut"), text(root, "twin")], ["second", "01XY"]);
    assert_eq!(fs::metadata(root.join("twin")).unwrap().mode() & 0o777, 0o640);
    Ok(())
}

pub fn errors(root: &Path) -> Result<()> {
    assert_eq!(
        kind(rescind::open(root, Options::default().access(Access::Existing))),
        ErrorKind::NotFound
    );
    fs::write(root.join("data"), "ours").unwrap();
    let store = rescind::open(root, Options::default().durability(Durability::Process))?;
    let (mut first, mut second) = (store.begin()?, store.begin()?);
    let create = |path| Operation::Create { path: Path::new(path), data: b"", mode: 0o600 };
    let error = first.apply(&[create("new"), create("data")]).unwrap_err();
    assert_eq!(
        (error.kind(), error.errno(), error.operation()),
        (ErrorKind::Io, Some(17), Some(1))
    );
    assert_eq!((error.path(), names(root)), (Some(Path::new("data")), vec!["data".into()]));
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::AlreadyExists);
    assert_eq!(kind(first.unlink("../x")), ErrorKind::OutsideRoot);
    assert_eq!(kind(first.rollback_to(second.savepoint()?)), ErrorKind::Argument);

    first.unlink("data")?;
    let error = second.create("data", b"", 0o600).unwrap_err();
    assert_eq!((error.kind(), error.owner()), (ErrorKind::Conflict, Some(first.xid())));
    fs::write(root.join("data"), "theirs").unwrap();
    assert_eq!(kind(first.rollback(true)), ErrorKind::Unrestored);
    assert!(store.unfinished()?.iter().any(|found| found.is_stuck));
    let kept = store.abandon("data")?;
    assert_eq!([text(root, "data"), text(root, kept[0].to_str().unwrap())], ["theirs", "ours"]);
    store.drain()
}

pub fn pages(root: &Path) -> Result<()> {
    let store = rescind::open(root, Options::default())?;
    let (mut transaction, mut page) = (store.begin()?, *b"new");
    let xid = transaction.xid();
    transaction.append(NewRecord::page_image(&7, 0, b"old"))?;
    store.flush(transaction.append(NewRecord::host(300, &[8], b"row").value())?)?;
    let savepoint = transaction.savepoint()?;
    transaction.append(NewRecord::host(300, &[9], b"later"))?;
    assert_eq!(kind(transaction.rollback_to(savepoint)), ErrorKind::UndoPending);
    let batch = transaction.pull(8)?.unwrap();
    assert_eq!(batch.records()[0].payload(), b"later");
    batch.confirm(1)?;
    assert!(transaction.pull(8)?.is_none());
    transaction.rollback(false)?;
    store.close()?;

    let store = rescind::open(root, Options::default())?;
    assert_eq!((store.recovery().aborted_transactions, store.recovery().pending_records), (1, 2));
    assert_eq!(kind(store.drain()), ErrorKind::UndoPending);
    let batch = store.pull(Scope::Key(7), 8)?.unwrap();
    let applied = apply_page(batch.records(), &mut page)?;
    batch.confirm(applied)?;
    assert_eq!(&page, b"old");
    drop(store.pull(Scope::Transaction(xid), 8)?.unwrap());
    let batch = wait(store.pull_async(Scope::Any, 8))?.unwrap();
    assert_eq!((batch.records().len(), batch.records()[0].keys()), (1, &[8][..]));
    wait(batch.confirm_async(1))?;
    assert!(store.pull(Scope::Any, 8)?.is_none());
    store.drain()
}

pub fn two_phase(root: &Path) -> Result<()> {
    let store = rescind::open(root, Options::default())?;
    for gid in ["keep", "drop"] {
        let mut transaction = store.begin()?;
        transaction.create(gid, b"", 0o600)?;
        transaction.prepare(gid.as_bytes())?;
    }
    assert_eq!(kind(store.begin()?.prepare(b"keep")), ErrorKind::DuplicateGid);
    store.close()?;

    let store = rescind::open(root, Options::default().access(Access::Inspect))?;
    let (found, mut paths) = (store.unfinished()?.remove(0), Vec::new());
    assert_eq!((found.phase, found.records, found.gid), (Phase::Prepared, 1, Some(b"keep".into())));
    store.dump(found.xid, |described| {
        paths.extend(described.path.clone());
        true
    })?;
    assert!(paths.contains(&b"keep".to_vec()));
    drop(store);

    let store = rescind::open(root, Options::default().access(Access::Existing))?;
    assert_eq!(
        (store.durability(), store.recovery().prepared_transactions),
        (Durability::Power, 2)
    );
    assert_eq!(store.prepared()?, [b"keep", b"drop"]);
    store.commit_prepared(b"keep")?;
    store.rollback_prepared(b"drop", true)?;
    assert_eq!(kind(store.commit_prepared(b"drop")), ErrorKind::NotFound);
    assert_eq!(names(root), ["keep"]);
    Ok(())
}

pub fn tasks(root: &Path) -> Result<()> {
    let store = wait(rescind::open_async(root, Options::default()))?;
    let begin = |name: &'static str| -> Result<Transaction> {
        let mut transaction = store.begin()?;
        drop(transaction.run_async(move |inner| inner.create(name, b"", 0o600)));
        Ok(transaction)
    };
    thread::scope(|scope| scope.spawn(|| wait(begin("a")?.commit_async())).join().unwrap())?;
    wait(begin("b")?.rollback_async(false))?;
    wait(store.settle_async("b"))?;
    wait(begin("c")?.prepare_async(b"c"))?;
    wait(begin("d")?.prepare_async(b"d"))?;
    wait(store.commit_prepared_async(b"c"))?;
    wait(store.rollback_prepared_async(b"d", false))?;
    let mut transaction = store.begin()?;
    let savepoint = transaction.savepoint()?;
    transaction.create("e", b"", 0o600)?;
    wait(transaction.rollback_to_async(savepoint))?;
    wait(store.flush_async(transaction.append(NewRecord::page_image(&1, 0, b"x"))?))?;
    transaction.commit()?;
    wait(store.drain_async())?;
    assert_eq!(wait(store.run_async(|store| store.unfinished()))?, []);
    assert_eq!(names(root), ["a", "c"]);
    Ok(())
}

pub fn stepping(root: &Path) -> Result<()> {
    let store = rescind::open(root, Options::default().worker(false).accept_unvouched(false))?;
    let mut signal = fs::File::from(store.descriptor()?.try_clone_to_owned().unwrap());
    let mut transaction = store.begin()?;
    let task = transaction.run_async(|inner| inner.create("a", b"", 0o600));
    assert_eq!((kind(transaction.savepoint()), names(root).len()), (ErrorKind::NotReady, 0));
    while store.step(16)? {}
    io::Read::read_exact(&mut signal, &mut [0; 8]).unwrap();
    wait(task)?;
    transaction.rollback(false)?;
    assert_eq!(names(root), ["a"]);
    while store.step(16)? {}
    assert!(names(root).is_empty());
    Ok(())
}

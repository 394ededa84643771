//! Written against version 0.3, and never edited: it must build and run with every later library.
//! It covers what 0.3 added. Its argument is an empty directory.

use std::fs;
use std::path::Path;

use rescind::store::Options;
use rescind::undo::{Chain, Host, Log, NewRecord, Progress, Reader, Record, Stopped, Tracker};
use rescind::{Error, Line, Region};

type Outcome = Result<(), Box<dyn std::error::Error>>;

struct Pages([[u8; 1]; 2]);

impl Host for Pages {
    type Error = Error;

    fn locate(&mut self, page: u64) -> *const u8 {
        self.0[page as usize].as_ptr()
    }

    fn lock(&mut self, page: u64) -> Result<&mut [u8], Error> {
        Ok(&mut self.0[page as usize])
    }

    fn unlock(&mut self, _: u64) {}

    fn undo(&mut self, _: &Record<'_>) -> Result<(), Error> {
        Ok(())
    }
}

fn undo() -> Outcome {
    let _: fn(Stopped<Error>) -> (Error, usize, u64) = |at| (at.cause, at.applied, at.position);
    let mut memory = vec![Line::ZERO; Line::count(Log::size_recoverable(2, 8, 8)?)];
    let mut log = Log::init_recoverable(Region::new(&mut memory), 2)?;
    let mut pages = Pages([*b"n"; 2]);

    let transaction = log.begin(None, 7)?;
    log.write(None, transaction, NewRecord::page_image(&0, 0, b"0"))?;
    let savepoint = log.savepoint(None, transaction)?;
    log.write(None, transaction, NewRecord::page_image(&1, 0, b"1"))?;
    let mut chain: Chain = log.chain(transaction, savepoint)?;
    let (_, reader): (Log<'_>, Reader<'_>) = log.split();
    let progress: Progress = reader.rollback(&mut chain.walk, &mut pages, usize::MAX)?;
    assert_eq!((progress.applied, progress.is_done, pages.0), (1, true, [*b"n", *b"1"]));
    log.rolled_back(None, &mut [chain])?;

    let (mut log, mut chains) = (Log::attach(Region::new(&mut memory))?, [chain]);
    assert_eq!((log.find_unfinished(None, &mut chains)?, chains[0].xid()), (1, 7));
    assert_eq!(log.recover(&mut chains, &mut pages, usize::MAX)?.applied, 1);
    log.rolled_back(None, &mut chains)?;

    let mut memory = vec![Line::ZERO; Line::count(Tracker::size(2, 8)?)];
    let mut tracker = Tracker::init(Region::new(&mut memory), 2, 8, 0)?;
    let transaction = log.begin(Some(&mut tracker), 8)?;
    log.commit(Some(&mut tracker), transaction)?;
    let transaction = log.begin(Some(&mut tracker), 9)?;
    log.write(Some(&mut tracker), transaction, NewRecord::page_image(&1, 0, b"2"))?;
    log.abort(Some(&mut tracker), transaction)?;
    let mut positions = [0];
    let batch = tracker.settle(1, &mut positions)?.unwrap();
    let applied = log.apply(batch.transaction, &positions, &mut pages)?.applied;
    log.confirm(&mut tracker, batch.transaction, applied)?;
    assert_eq!(pages.0, [*b"0", *b"2"]);
    Ok(())
}

fn store(root: &Path) -> Outcome {
    let store = rescind::open(root, Options::default())?;
    let mut transaction = store.begin()?;
    transaction.declare_gid(b"gid")?;
    transaction.create("stays", b"1", 0o644)?;
    assert!(store.details(transaction.xid())?.log_bytes > 0);
    transaction.prepare(b"gid")?;
    store.commit_prepared_lazily(b"gid")?;

    let mut transaction = store.begin()?;
    transaction.own_new_files()?;
    transaction.create("goes", b"1", 0o644)?;
    fs::write(root.join("goes"), "by a helper")?;
    transaction.rollback(true)?;
    store.erase()?;
    assert!(root.join("stays").exists() && !root.join("goes").exists() && store.kept()?.is_empty());
    Ok(store.close()?)
}

fn main() -> Outcome {
    undo()?;
    store(Path::new(&std::env::args_os().nth(1).unwrap()))
}

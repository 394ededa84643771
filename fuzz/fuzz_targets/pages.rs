//! Damages what a guarded file of pages leaves after a kill: its records, its guard, or the undo that
//! was set aside while it was away.

#![no_main]

use std::fs;
use std::path::Path;

use rescind::pages::{Guard, Pages, View};
use rescind::store::{Result, Store, Transaction};
use rescind_fuzz::{SEGMENT_BYTES, edit, mend_records, number, options};

const PAGE_BYTES: usize = 512;

fn open(root: &Path) -> Result<(Store, Pages)> {
    let store = rescind::open(root, options().accept_unvouched(true))?;
    store.pages("table", PAGE_BYTES, Some(Guard::new(19, 72)?)).map(|pages| (store, pages))
}

fn write(store: &Store, pages: &Pages, fill: u8) -> Result<Transaction> {
    let (mut transaction, mut page) = (store.begin()?, [0; PAGE_BYTES]);
    page[100..130].fill(fill);
    for number in [0, 2, 1, 2 + u64::from(fill)] {
        transaction.savepoint()?;
        pages.write(&mut transaction, number * PAGE_BYTES as u64, &page)?;
    }
    Ok(transaction)
}

fn change(store: &Store, pages: &Pages, fill: u8) -> Result<Transaction> {
    let mut transaction = write(store, pages, fill)?;
    pages.resize(&mut transaction, 3 * PAGE_BYTES as u64).map(|()| transaction)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&how, edits)) = input.split_first() else { return };
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = |name: &str| root.path().join(name);
    let (store, pages) = open(root.path()).unwrap();
    change(&store, &pages, 1).and_then(Transaction::commit).unwrap();
    change(&store, &pages, 2).and_then(|mut last| last.prepare(b"gid")).unwrap();
    drop(pages);
    let damaged = match how % 3 {
        0 => path(".rescind/log"),
        1 => path("table"),
        _ => {
            fs::create_dir(path("away")).unwrap();
            fs::rename(path("table"), path("away/table")).unwrap();
            let _reports_it = store.rollback_prepared(b"gid", true);
            fs::rename(path("away/table"), path("table")).unwrap();
            let mut home =
                fs::read_dir(path(".rescind")).unwrap().map(|entry| entry.unwrap().path());
            home.find(|path| path.to_string_lossy().contains("abandoned-pages-")).unwrap()
        }
    };
    drop(store);
    let mut bytes = fs::read(&damaged).unwrap();
    let length = bytes.len().min(if how % 3 == 0 { SEGMENT_BYTES } else { usize::MAX });
    edit(&mut bytes[..length], edits);
    if how % 3 == 0 {
        let salt = number::<8>(&fs::read(path(".rescind/checkpoint.0")).unwrap(), 24);
        mend_records(&mut bytes[..length], 0, SEGMENT_BYTES as u64, salt);
    }
    fs::write(&damaged, bytes).unwrap();

    let Ok((store, pages)) = open(root.path()) else { return };
    let read = |view| pages.read(view, 0, &mut [0; 5 * PAGE_BYTES]);
    let _ = (read(View::Committed), store.rollback_prepared(b"gid", how & 64 == 0));
    // A forged record may give the file any size, and shrinking would log each page of that.
    let _ = (read(View::Latest), write(&store, &pages, 3).and_then(Transaction::commit));
    let _ = (store.drain(), store.verify());
});

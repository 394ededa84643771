//! Damages what a guarded file of pages leaves after a kill: its records, its guard, or the undo that
//! was set aside while it was away.
//!
//! With no damage, the rollback must succeed. Damage that can be seen, to a record or to the file,
//! must give the committed pages or leave the file alone. After forgery, a commit must still read back.

#![no_main]

use std::fs;
use std::path::Path;

use rescind::pages::{GUARD_MARK, Guard, Pages, View};
use rescind::store::{Result, Store, Transaction};
use rescind_fuzz::{SEGMENT_BYTES, edit, mend_records, number, options};

const PAGE_BYTES: usize = 512;

fn open(root: &Path, is_forged: bool) -> Result<(Store, Pages)> {
    let store = rescind::open(root, options().accept_unvouched(is_forged))?;
    store.pages("table", PAGE_BYTES, Some(Guard::new(19, 72)?)).map(|pages| (store, pages))
}

fn page_of(fill: u8) -> [u8; PAGE_BYTES] {
    std::array::from_fn(|at| if (100..130).contains(&at) { fill } else { 0 })
}

fn write(store: &Store, pages: &Pages, fill: u8) -> Result<Transaction> {
    let mut transaction = store.begin()?;
    for number in [0, 2, 1, 2 + u64::from(fill)] {
        transaction.savepoint()?;
        pages.write(&mut transaction, number * PAGE_BYTES as u64, &page_of(fill))?;
    }
    Ok(transaction)
}

fn read(pages: &Pages, view: View) -> Result<Vec<u8>> {
    let mut bytes = vec![7; 6 * PAGE_BYTES];
    let count = pages.read(view, 0, &mut bytes)?;
    Ok(bytes[..count].to_vec())
}

fn change(store: &Store, pages: &Pages, fill: u8) -> Result<Transaction> {
    let mut transaction = write(store, pages, fill)?;
    pages.resize(&mut transaction, 3 * PAGE_BYTES as u64).map(|()| transaction)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&how, edits)) = input.split_first() else { return };
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = |name: &str| root.path().join(name);
    let (store, pages) = open(root.path(), false).unwrap();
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
    let intact = fs::read(&damaged).unwrap();
    let mut bytes = intact.clone();
    let length = bytes.len().min(if how % 3 == 0 { SEGMENT_BYTES } else { usize::MAX });
    edit(&mut bytes[..length], edits);
    let is_damaged = bytes != intact;
    // What was set aside has no checksum, so any change to it is as good as a forgery.
    let is_forged = is_damaged && (how % 3 == 2 || (how % 3 == 0 && how & 128 == 0));
    if is_forged && how % 3 == 0 {
        let salt = number::<8>(&fs::read(path(".rescind/checkpoint.0")).unwrap(), 24);
        mend_records(&mut bytes[..length], 0, SEGMENT_BYTES as u64, salt);
    }
    fs::write(&damaged, bytes).unwrap();

    let (committed, found) = (page_of(1).repeat(3), fs::read(path("table")).unwrap());
    let (store, pages) = match open(root.path(), is_forged) {
        Ok(opened) => opened,
        Err(error) => return assert!(is_damaged, "{error}"),
    };
    let before = read(&pages, View::Committed);
    // A rollback that was set aside has been decided already.
    let decided =
        if how % 3 == 2 { Ok(()) } else { store.rollback_prepared(b"gid", how & 64 == 0) };
    let (after, drained) = (read(&pages, View::Latest), store.drain());
    let is_undone = decided.is_ok() && drained.is_ok();
    assert!(is_damaged || (is_undone && before.is_ok() && after.is_ok()));
    if !is_forged {
        // Without its guard the file is another program's, and is neither undone nor read as ours.
        let is_theirs = how % 3 == 1 && found[19..23] != GUARD_MARK;
        let expected = if is_theirs { &found } else { &committed };
        assert!(before.iter().all(|bytes| bytes == expected));
        assert!(decided.is_err() || after.iter().all(|bytes| bytes == expected));
        assert!(!is_undone || fs::read(path("table")).unwrap() == *expected);
    }
    // A forged record may give the file any size, and shrinking would log each page of that.
    match write(&store, &pages, 3).and_then(Transaction::commit) {
        Ok(()) => assert!(read(&pages, View::Committed).iter().all(|bytes| {
            bytes.starts_with(&page_of(3).repeat(3)) && bytes.ends_with(&page_of(3))
        })),
        Err(error) => assert!(is_damaged, "{error}"),
    }
    assert!(store.drain().and_then(|()| store.verify()).is_ok() || is_damaged);
});

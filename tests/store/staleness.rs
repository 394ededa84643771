//! A store whose derived files are out of date, or whose log has lost its end.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rescind::ErrorKind;
use rescind::store::{Access, Durability, Options, Scope};

use crate::child::killed_after;
use crate::costs::{log_pages, pull_all};
use crate::place::{Place, kind, quiet};

fn own(place: &Place, name: &str) -> PathBuf {
    place.at(".rescind").join(name)
}

fn overwrite(place: &Place, name: &str, offset: usize, bytes: &[u8]) {
    let file = File::options().write(true).open(own(place, name)).unwrap();
    file.write_all_at(bytes, offset as u64).unwrap();
}

/// A prepared transaction, with the index and its stamps as they were before it and are after.
fn prepared(options: &Options) -> (Place, [[Vec<u8>; 2]; 2]) {
    let place = Place::with(&["f", "g"]);
    let derived = || ["index", "stamps"].map(|name| fs::read(own(&place, name)).unwrap());
    rescind::open(&place.root, options.clone()).unwrap().close().unwrap();
    let (before, store) = (derived(), rescind::open(&place.root, options.clone()).unwrap());
    let mut transaction = store.begin().unwrap();
    transaction.write("f", 0, b"new").and_then(|()| transaction.unlink("g")).unwrap();
    transaction.prepare(b"gid").unwrap();
    drop((transaction, store));
    let after = derived();
    (place, [before, after])
}

#[test]
fn an_index_that_has_lost_entries_is_noticed_and_built_again() {
    type Harm = fn(&Place, &[[Vec<u8>; 2]; 2]);
    let harms: [Harm; 4] = [
        |place, [_, [index, _]]| overwrite(place, "index", 256, &vec![0; index.len() - 256]),
        |place, [[index, _], _]| overwrite(place, "index", 0, index),
        |place, [[old, _], [new, _]]| {
            let at =
                old.chunks(4096).zip(new.chunks(4096)).position(|(old, new)| old != new).unwrap();
            overwrite(place, "index", 4096 * at, old.chunks(4096).nth(at).unwrap());
        },
        |place, [[index, stamps], _]| {
            overwrite(place, "index", 256, &index[256..]);
            overwrite(place, "stamps", 64, &stamps[64..]);
        },
    ];
    for durability in [Durability::Power, Durability::Process] {
        for (number, harm, waits) in (0..8).map(|at| (at / 2, harms[at / 2], at % 2 == 0)) {
            let options = quiet().durability(durability);
            let (place, versions) = prepared(&options);
            harm(&place, &versions);
            let verified = rescind::open(&place.root, options.clone().access(Access::Inspect))
                .unwrap()
                .verify();
            assert_eq!(kind(verified), ErrorKind::Damaged, "harm {number}");

            let store = rescind::open(&place.root, options).unwrap();
            assert_eq!(kind(store.begin().unwrap().create("g", b"", 0o600)), ErrorKind::Conflict);
            store.rollback_prepared(b"gid", waits).unwrap();
            for name in ["f", "g"] {
                store.settle(name).unwrap();
                assert_eq!(place.read(name), name, "harm {number}");
            }
            store.verify().unwrap();
        }
    }
}

#[test]
fn an_index_that_is_zeroed_while_the_store_is_open_calls_no_key_settled() {
    let place = Place::new();
    let (store, other) = (place.open(), place.open());
    log_pages(&store, 0..5000).rollback(false).unwrap();
    assert_eq!(pull_all(&store, Scope::Key(5)), 1);
    let size_bytes = fs::metadata(own(&place, "index")).unwrap().len() as usize;
    overwrite(&place, "index", 256, &vec![0; size_bytes - 256]);
    assert_eq!([6, 5, 4999].map(|key| pull_all(&other, Scope::Key(key))), [1, 0, 1]);
    assert_eq!(pull_all(&store, Scope::Any), 4997);
}

#[test]
fn a_log_that_has_lost_its_end_is_refused_every_time_and_keeps_its_originals() {
    for durability in [Durability::Power, Durability::Process] {
        let (place, options) = (Place::with(&["file"]), quiet().durability(durability));
        rescind::open(&place.root, options.clone()).unwrap().close().unwrap();
        killed_after(&place, options.clone(), |store| {
            let mut transaction = store.begin().unwrap();
            transaction.unlink("file").map(|()| transaction).unwrap()
        });
        overwrite(&place, "log", 0, &[0; 4096]);
        for _ in 0..2 {
            let refusal = kind(rescind::open(&place.root, options.clone()));
            assert!(matches!(refusal, ErrorKind::Damaged | ErrorKind::Unvouched), "{refusal:?}");
        }
        rescind::open(&place.root, options.accept_unvouched(true)).unwrap().drain().unwrap();
        let kept: Vec<_> =
            place.own_names("abandoned-").into_iter().map(fs::read_to_string).collect();
        assert!(matches!(&kept[..], [Ok(original)] if original == "file"), "{kept:?}");
    }
}

#[test]
fn a_prepared_transaction_whose_records_are_lost_keeps_its_originals_when_rolled_back() {
    let place = Place::new();
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    transaction.prepare(b"gid").unwrap();
    // As an open leaves a hold once it has cut the chain short.
    for (name, data) in [("1", "file"), ("distrusted", "")] {
        fs::write(own(&place, &format!("hold-{}.{name}", transaction.xid())), data).unwrap();
    }
    store.rollback_prepared(b"gid", true).unwrap();
    let kept: Vec<_> = place.own_names("abandoned-").into_iter().map(fs::read_to_string).collect();
    assert!(matches!(&kept[..], [Ok(original)] if original == "file"), "{kept:?}");
}

#[test]
fn a_missing_original_is_named_as_the_cause() {
    type Work = fn(&mut rescind::store::Transaction, &str) -> rescind::store::Result<()>;
    let works: [Work; 2] = [|t, name| t.unlink(name), |t, name| t.replace(name, b"new")];
    let names = ["a", "b", "c", "d", "e", "f"];
    for (work, removes_all) in works.into_iter().flat_map(|work| [(work, false), (work, true)]) {
        let place = Place::with(&names);
        let store = place.open();
        let mut transaction = store.begin().unwrap();
        names.iter().for_each(|name| work(&mut transaction, name).unwrap());
        transaction.rollback(false).unwrap();
        for held in place.own_names("hold-") {
            match fs::read_dir(&held) {
                Ok(_) if removes_all => fs::remove_dir_all(held).unwrap(),
                Ok(entries) => {
                    entries.for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap())
                }
                Err(_) => fs::remove_file(held).unwrap(),
            }
        }
        for name in names {
            let message = store.settle(name).unwrap_err().to_string();
            assert!(message.contains("original is missing from \".rescind/hold-"), "{message}");
            assert!(!message.contains("another program"), "{message}");
        }
    }
}

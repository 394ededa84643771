//! Faults that systems of this kind have had.

use std::fs;

use rescind::ErrorKind;
use rescind::store::{Result, Store, Transaction};

use crate::child::killed_after;
use crate::costs::log_pages;
use crate::place::{Place, SMALL, USER, as_user, can, is_root, kind, quiet};

fn doing(store: &Store, work: impl FnOnce(&mut Transaction) -> Result<()>) -> Transaction {
    let mut transaction = store.begin().unwrap();
    work(&mut transaction).unwrap();
    transaction
}

/// The work leaves no trace: after a waiting rollback, after each path is settled first, and after a kill.
#[track_caller]
pub fn assert_undone(place: &Place, work: impl Fn(&mut Transaction) -> Result<()>) {
    let (before, store) = (place.tree(), place.open());
    doing(&store, &work).rollback(true).unwrap();
    place.tree().assert_is(&before);
    for path in before.0.keys() {
        doing(&store, &work).rollback(false).unwrap();
        store.settle(path).unwrap();
        assert_eq!(
            place.tree().0.get(path).map(|entry| entry.alone()),
            Some(before.0[path].alone()),
            "{path:?}"
        );
        store.drain().unwrap();
        place.tree().assert_is(&before);
    }
    drop(store);
    killed_after(place, quiet(), |store| doing(store, &work));
    place.open().drain().unwrap();
    place.tree().assert_is(&before);
}

/// Enough commits for several checkpoints of a `SMALL` store, and for its segments to be reused.
fn pass_checkpoints(store: &Store) {
    (0..100).for_each(|_| log_pages(store, 0..50).commit().unwrap());
}

#[test]
fn a_waiting_rollback_leaves_nothing_and_keeps_what_was_there() {
    assert_undone(&Place::with(&["bin/", "bin/old"]), |transaction| {
        assert_eq!(transaction.mkdir("bin", 0o755).unwrap_err().errno(), Some(libc::EEXIST));
        assert_eq!(
            transaction.create("bin/old", b"", 0o600).unwrap_err().errno(),
            Some(libc::EEXIST)
        );
        transaction.create("bin/new", b"new", 0o755)?;
        transaction.mkdir("lib", 0o755)?;
        transaction.symlink("../bin/new", "lib/link")
    });
}

#[test]
fn late_undo_spares_newer_work_on_the_same_key() {
    for is_killed in [false, true] {
        let (place, options) = (Place::with(&["file", "other"]), quiet().geometry(SMALL));
        let work = |store: &Store| {
            let mut aborted = doing(store, |transaction| transaction.write("other", 0, b"A"));
            aborted.create("x", b"A", 0o600).and_then(|()| aborted.write("file", 0, b"A")).unwrap();
            drop(aborted);
            store.step(1).unwrap();
            pass_checkpoints(store);
            doing(store, |transaction| {
                transaction.create("x", b"B", 0o600).and(transaction.write("file", 1, b"B"))
            })
            .commit()
            .unwrap();
        };
        if is_killed {
            killed_after(&place, options, work)
        } else {
            work(&rescind::open(&place.root, options).unwrap())
        }
        place.open().drain().unwrap();
        assert_eq!(["x", "file", "other"].map(|path| place.read(path)), ["B", "fBle", "other"]);
    }
}

#[test]
fn undrained_undo_survives_checkpoints_and_repeated_deaths() {
    let place = Place::with(&["a", "b", "c", "d"]);
    let before = place.tree();
    killed_after(&place, quiet().geometry(SMALL), |store| {
        drop(doing(store, |transaction| {
            transaction.rename("a", "b").and(transaction.truncate("b", 0))
        }));
        doing(store, |transaction| transaction.unlink("c").and(transaction.chmod("d", 0)))
            .prepare(b"gid")
            .unwrap();
        pass_checkpoints(store);
        store.rollback_prepared(b"gid", false).unwrap();
        pass_checkpoints(store);
    });
    (0..3).for_each(|_| killed_after(&place, quiet(), |store| store.step(1).unwrap()));
    let store = place.open();
    assert!(store.prepared().unwrap().is_empty() && store.counters().unwrap().pending_records > 0);
    store.drain().unwrap();
    place.tree().assert_is(&before);
}

#[test]
fn rollback_succeeds_on_a_full_disk() {
    let mut place = Place::new();
    if place.mount(&["-t", "tmpfs", "-o", "size=4m", "tmpfs"], "") {
        fs::write(place.at("file"), vec![1; 100_000]).unwrap();
        let (before, store) =
            (place.tree(), rescind::open(&place.root, quiet().geometry(SMALL)).unwrap());
        let mut transaction =
            doing(&store, |transaction| transaction.write("file", 0, &[2; 50_000]));
        let full = (0..)
            .find_map(|number| transaction.create(format!("{number}"), &[3; 3000], 0o600).err())
            .unwrap();
        assert_eq!(full.errno(), Some(libc::ENOSPC));
        drop((transaction, store));
        place.open().drain().unwrap();
        place.tree().assert_is(&before);
    }
}

#[test]
fn a_failed_inverse_is_reported_stays_pending_and_holds_up_no_other() {
    let place = Place::with(&["a", "b", "c"]);
    let (before, store) = (place.tree(), place.open());
    let transaction = doing(&store, |transaction| {
        ["a", "b", "c"].into_iter().try_for_each(|path| transaction.unlink(path))
    });
    fs::write(place.at("b"), "someone's work").unwrap();
    let error = transaction.rollback(true).unwrap_err();
    assert_eq!((error.kind(), error.path()), (ErrorKind::Unrestored, Some("b".as_ref())));
    assert_eq!([kind(store.settle("b")), kind(store.drain())], [ErrorKind::Unrestored; 2]);
    assert_eq!(["a", "b", "c"].map(|path| place.read(path)), ["a", "someone's work", "c"]);
    assert_eq!(store.counters().unwrap().pending_records, 1);
    fs::remove_file(place.at("b")).unwrap();
    store.drain().unwrap();
    place.tree().assert_is(&before);
}

#[test]
fn a_change_through_one_link_is_settled_through_another() {
    let place = Place::with(&["dir/", "dir/one"]);
    fs::hard_link(place.at("dir/one"), place.at("two")).unwrap();
    assert_undone(&place, |transaction| transaction.write("dir/one", 2, b"changed, and longer"));
    assert_undone(&place, |transaction| {
        transaction.chmod("two", 0o400).and(transaction.unlink("two"))
    });
    assert_undone(&place, |transaction| {
        transaction.link("two", "three").and(transaction.truncate("three", 1))
    });
}

#[test]
fn a_write_into_a_hole_that_a_truncate_removed_is_undone() {
    let place = Place::with(&["file"]);
    fs::File::options().write(true).open(place.at("file")).unwrap().set_len(100_000).unwrap();
    assert_undone(&place, |transaction| {
        transaction.truncate("file", 2).and(transaction.write("file", 50_000, b"x"))
    });
}

#[test]
fn a_renamed_directory_whose_old_name_is_reused() {
    assert_undone(&Place::with(&["dir/", "dir/file"]), |transaction| {
        transaction.rename("dir", "moved")?;
        transaction.write("moved/file", 0, b"changed")?;
        transaction.mkdir("dir", 0o700)?;
        transaction.create("dir/file", b"another", 0o600)
    });
}

#[test]
fn a_directory_is_not_renamed_over_pending_undo_beneath_it() {
    let place = Place::with(&["dir/", "dir/file"]);
    let store = place.open();
    drop(doing(&store, |transaction| transaction.write("dir/file", 0, b"x")));
    doing(&store, |transaction| transaction.rename("dir", "moved")).commit().unwrap();
    store.drain().unwrap();
    assert_eq!(place.read("moved/file"), "dir/file");
}

#[test]
fn an_ordinary_user_undoes_what_was_then_made_read_only() {
    as_user(USER, || {
        assert_undone(&Place::with(&["dir/", "dir/file", "dir/gone"]), |transaction| {
            transaction.chmod("dir/file", 0o660)?;
            transaction.write("dir/file", 0, b"changed")?;
            transaction.setxattr("dir/file", b"user.note", b"x")?;
            transaction.chmod("dir/file", 0o400)?;
            transaction.unlink("dir/gone")?;
            transaction.create("dir/new", b"", 0)?;
            transaction.chmod("dir", 0o500)
        });
    });
}

#[test]
fn an_ordinary_user_is_refused_what_they_could_not_undo() {
    if !can(is_root(), "root") {
        return;
    }
    let place = as_user(USER, || Place::with(&["write only", "foreign group", "foreign"]));
    place.chmod("write only", 0o200);
    place.chmod("foreign", 0o666);
    std::os::unix::fs::chown(place.at("foreign"), Some(USER + 1), None).unwrap();
    std::os::unix::fs::chown(place.at("foreign group"), None, Some(USER + 1)).unwrap();
    let before = place.tree();
    as_user(USER, || {
        let mut transaction = place.open().begin().unwrap();
        assert_eq!(kind(transaction.write("write only", 0, b"x")), ErrorKind::Irreversible);
        assert_eq!(kind(transaction.write("foreign", 0, b"x")), ErrorKind::Irreversible);
        assert_eq!(
            kind(transaction.chown("foreign group", Some(USER), Some(USER))),
            ErrorKind::Irreversible
        );
        assert_eq!(transaction.chmod("foreign", 0o600).unwrap_err().errno(), Some(libc::EPERM));
        transaction.commit().unwrap();
    });
    place.tree().assert_is(&before);
}

#[test]
fn a_cleared_setuid_bit_comes_back() {
    as_user(USER, || {
        let (place, uid) = (Place::with(&["tool"]), rustix::process::geteuid().as_raw());
        place.chmod("tool", 0o6755);
        assert_undone(&place, |transaction| {
            transaction.write("tool", 0, b"x").map(|()| assert_eq!(place.mode("tool"), 0o755))
        });
        assert_undone(&place, |transaction| {
            transaction
                .chown("tool", Some(uid), None)
                .map(|()| assert_eq!(place.mode("tool"), 0o755))
        });
    });
}

#[test]
fn replacing_a_file_keeps_its_mode_and_attributes() {
    let (place, mut value) = (Place::with(&["file"]), [0; 4]);
    place.chmod("file", 0o640);
    rustix::fs::setxattr(place.at("file"), "user.note", b"kept", rustix::fs::XattrFlags::empty())
        .unwrap();
    assert_undone(&place, |transaction| transaction.replace("file", b"new"));
    doing(&place.open(), |transaction| transaction.replace("file", b"new")).commit().unwrap();
    rustix::fs::getxattr(place.at("file"), "user.note", &mut value).unwrap();
    assert_eq!((&*place.read("file"), place.mode("file"), &value), ("new", 0o640, b"kept"));
}

#[test]
fn a_bind_mounted_file_cannot_be_held_and_nothing_changes() {
    let mut place = Place::with(&["source", "bound"]);
    if place.mount(&["--bind", place.at("source").to_str().unwrap()], "bound") {
        assert_undone(&place, |transaction| {
            for result in [transaction.unlink("bound"), transaction.replace("bound", b"x")] {
                assert_eq!(result.unwrap_err().errno(), Some(libc::EBUSY));
            }
            Ok(())
        });
    }
}

#[test]
fn an_error_keeps_its_kind_as_an_io_error() {
    let place = Place::new();
    let mut transaction = place.open().begin().unwrap();
    let kinds = ["missing", "../outside"]
        .map(|path| std::io::Error::from(transaction.unlink(path).unwrap_err()).kind());
    assert_eq!(kinds, [std::io::ErrorKind::NotFound, std::io::ErrorKind::Other]);
}

#[test]
fn on_an_overlay_files_roll_back_and_a_lower_directory_is_refused() {
    let (layers, mut place) = (
        Place::with(&["lower/", "upper/", "work/", "lower/dir/", "lower/a", "lower/b"]),
        Place::new(),
    );
    let options = format!(
        "lowerdir={0}/lower,upperdir={0}/upper,workdir={0}/work,redirect_dir=off",
        layers.root.display()
    );
    if place.mount(&["-t", "overlay", "-o", &options, "overlay"], "") {
        let (before, store) = (place.tree().without_history(), place.open());
        let mut transaction = doing(&store, |transaction| {
            transaction.write("a", 0, b"x").and(transaction.unlink("b"))
        });
        assert_eq!(transaction.rmdir("dir").unwrap_err().errno(), Some(libc::EXDEV));
        transaction.rollback(true).unwrap();
        place.tree().without_history().assert_is(&before);
    }
}

#[test]
fn no_record_is_skipped_across_a_savepoint() {
    let place = Place::with(&["file"]);
    assert_undone(&place, |transaction| {
        transaction.chmod("file", 0o601)?;
        let savepoint = transaction.savepoint()?;
        transaction.chmod("file", 0o602)?;
        transaction.rollback_to(savepoint).map(|()| assert_eq!(place.mode("file"), 0o601))
    });
    assert_undone(&place, |transaction| {
        let savepoint = transaction.savepoint()?;
        transaction.chmod("file", 0o601)?;
        transaction.rollback_to(savepoint)?;
        transaction.chmod("file", 0o602)
    });
}

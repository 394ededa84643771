//! A copy of a root, such as a restored backup, undoes what was unfinished when it was taken.

use std::fs;
use std::path::PathBuf;

use rescind::ErrorKind;
use rescind::store::{Result, Transaction};

use crate::child::killed_after;
use crate::place::{Place, Tree, kind, quiet};

fn reorganise(transaction: &mut Transaction) -> Result<()> {
    transaction.write("dir/a", 1, b"written")?;
    transaction.link("dir/a", "twin")?;
    transaction.rename("dir", "moved")?;
    transaction.mkdir("dir", 0o700)?;
    transaction.rename("moved/b", "moved/a")?;
    // As long as the old contents, and perhaps within the same tick of the clock.
    transaction.replace("file", b"FILE")?;
    transaction.unlink("gone")
}

fn place_and_tree() -> (Place, Tree) {
    let place = Place::with(&["dir/", "dir/a", "dir/b", "file", "gone", "other"]);
    let tree = place.tree().without_inodes();
    (place, tree)
}

fn killed() -> (Place, Tree) {
    let (place, before) = place_and_tree();
    killed_after(&place, quiet(), |store| {
        let mut transaction = store.begin().unwrap();
        reorganise(&mut transaction).map(|()| transaction).unwrap()
    });
    (place, before)
}

fn origins(place: &Place) -> Vec<PathBuf> {
    let entries = fs::read_dir(place.at(".rescind")).unwrap().map(|entry| entry.unwrap());
    let is_origin =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"origin-");
    entries.filter(is_origin).map(|entry| entry.path()).collect()
}

#[test]
fn each_path_settles_alone_and_a_copy_can_be_copied_again() {
    let (place, before) = killed();
    let copy = place.copy();
    copy.open().settle("file").unwrap();
    assert_eq!((&*copy.read("file"), copy.at("gone").exists()), ("file", false));
    for place in [copy.copy(), copy, place] {
        place.open().drain().unwrap();
        place.tree().without_inodes().assert_is(&before);
        place.open().settle("file").unwrap();
        let sizes = origins(&place).into_iter().map(|path| fs::metadata(path).unwrap().len());
        assert_eq!(Vec::from_iter(sizes), [0]);
    }
}

#[test]
fn a_prepared_transaction_keeps_its_keys_and_takes_either_decision() {
    let (place, before) = place_and_tree();
    let mut transaction = place.open().begin().unwrap();
    reorganise(&mut transaction).and_then(|()| transaction.prepare(b"gid")).unwrap();
    for (commit, expected) in [(false, before), (true, place.tree().without_inodes())] {
        let copy = place.copy();
        let store = copy.open();
        let mut other = store.begin().unwrap();
        let taken = [other.unlink("file"), other.create("gone", b"", 0), other.chmod("twin", 0)];
        assert_eq!(taken.map(kind), [ErrorKind::Conflict; 3]);
        other.unlink("other").and_then(|()| other.rollback(true)).unwrap();
        if commit { store.commit_prepared(b"gid") } else { store.rollback_prepared(b"gid", true) }
            .unwrap();
        copy.tree().without_inodes().assert_is(&expected);
        store.begin().unwrap().unlink("file").unwrap();
    }
}

#[test]
fn once_it_is_in_use_a_copy_knows_another_programs_file() {
    let copy = killed().0.copy();
    copy.open().settle("other").unwrap();
    fs::remove_file(copy.at("file")).and_then(|()| fs::write(copy.at("file"), "theirs")).unwrap();
    assert_eq!(kind(copy.open().drain()), ErrorKind::Unrestored);
    assert_eq!((&*copy.read("file"), &*copy.read("gone")), ("theirs", "gone"));
}

#[test]
fn a_copy_that_lacks_the_held_files_says_so() {
    let copy = killed().0.copy();
    for held in copy.own_names("hold-") {
        fs::remove_file(&held).or_else(|_| fs::remove_dir_all(&held)).unwrap();
    }
    for path in ["file", "gone"] {
        assert_eq!(kind(copy.open().settle(path)), ErrorKind::Unrestored, "{path}");
    }
}

#[test]
fn damaged_translations_are_made_again() {
    let (place, before) = killed();
    let copy = place.copy();
    copy.open().settle("gone").unwrap();
    let origin = &origins(&copy)[0];
    let mut bytes = fs::read(origin).unwrap();
    bytes[100] ^= 1;
    fs::write(origin, bytes).unwrap();
    copy.open().drain().unwrap();
    copy.tree().without_inodes().assert_is(&before);
}

#[test]
fn a_root_in_an_overlays_lower_layer_is_a_copy() {
    let (image, before) = place_and_tree();
    killed_after(&image, quiet(), |store| {
        let mut transaction = store.begin().unwrap();
        transaction.write("dir/a", 0, b"x").and(transaction.replace("file", b"FILE")).unwrap();
        transaction
    });
    let (layers, mut place) = (Place::with(&["upper/", "work/"]), Place::new());
    let (lower, rest) = (image.root.display(), layers.root.display());
    let options = format!("lowerdir={lower},upperdir={rest}/upper,workdir={rest}/work");
    if place.mount(&["-t", "overlay", "-o", &options, "overlay"], "") {
        place.open().drain().unwrap();
        place.tree().without_inodes().assert_is(&before);
    }
}

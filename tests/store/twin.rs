//! Random operations, beside the same system calls made directly on a twin directory.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::store::{Durability, Store, Transaction};
use rustix::fs::XattrFlags;

use crate::child::killed_after;
use crate::operation::{self, Op, Staged, Variety, fill_really};
use crate::place::{Place, SMALL, Tree, USER, as_user, can, is_root, open_up, quiet};

pub const VARIETY: Variety = Variety {
    targets: &["a", "b", "c/", "b/a", "../a", "./d"],
    endings: &["/", "/", "/.", "/..", "/../a"],
    most_bytes: 100_000,
};

fn copy_xattrs(from: &Path, to: &Path) -> io::Result<()> {
    let (mut names, mut value) = ([0; 64], [0; 64]);
    let size = rustix::fs::listxattr(from, &mut names)?;
    for name in names[..size].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let size = rustix::fs::getxattr(from, name, &mut value)?;
        rustix::fs::setxattr(to, name, &value[..size], XattrFlags::empty())?;
    }
    Ok(())
}

/// What `stage` stands for: a directory is filled beside the old one, which it takes after.
fn stage_directly(twin: &Place, path: &str, entries: &[Staged]) -> io::Result<()> {
    const SETGID: u32 = 0o2000;
    let (at, new) = (twin.at(path), twin.at(path).with_file_name("new"));
    let set_mode = |mode| fs::set_permissions(&new, Permissions::from_mode(mode));
    fs::create_dir(&new)?;
    let (made, old) = (new.metadata()?, at.symlink_metadata().ok());
    let mut mode = made.mode();
    if let Some(old) = old.as_ref().filter(|old| old.is_dir()) {
        let gid = if made.mode() & !old.mode() & SETGID != 0 { made.gid() } else { old.gid() };
        std::os::unix::fs::chown(&new, Some(old.uid()), Some(gid))?;
        // Those that this user may not read are lost.
        let _ = copy_xattrs(&at, &new);
        mode = old.mode() | made.mode() & SETGID;
    }
    set_mode(mode | 0o700)?;
    entries.iter().for_each(|(path, data)| fill_really(&new.join(path), data.as_deref()));
    set_mode(mode)?;
    match old {
        Some(old) if old.is_dir() => remove_tree_directly(twin, path)?,
        Some(_) => fs::remove_file(&at)?,
        None => {}
    }
    fs::rename(&new, at)
}

/// What `replace` stands for: a new file that takes over from the old one, wherever a link leads.
fn replace_directly(twin: &Place, path: &str, data: &[u8]) -> io::Result<()> {
    let mut path = twin.at(path);
    let old = match fs::metadata(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return fs::write(path, data),
        Ok(old) if old.is_file() => old,
        _ => return File::create(path).map(drop),
    };
    path = path.canonicalize()?;
    let new = path.with_file_name("new");
    fs::write(&new, data)?;
    copy_xattrs(&path, &new).inspect_err(|_| fs::remove_file(&new).unwrap())?;
    std::os::unix::fs::chown(&new, Some(old.uid()), Some(old.gid()))?;
    fs::set_permissions(&new, old.permissions())?;
    fs::rename(&new, path)
}

/// What `rmtree` stands for: whoever could remove the directory if it were empty removes all of it.
fn remove_tree_directly(twin: &Place, path: &str) -> io::Result<()> {
    match fs::remove_dir(twin.at(path)) {
        Err(error) if error.raw_os_error() == Some(libc::ENOTEMPTY) && !path.ends_with("..") => {
            let top = twin.at(path).canonicalize()?;
            as_user(0, || open_up(&top));
            as_user(0, || fs::remove_dir_all(top))
        }
        removed => removed,
    }
}

fn directly(twin: &Place, op: &Op) -> io::Result<()> {
    let for_writing = |path| File::options().write(true).open(twin.at(path));
    match op {
        Op::Create(path, data, mode) => {
            let mut file = File::create_new(twin.at(path))?;
            file.write_all(data).and_then(|()| file.set_permissions(Permissions::from_mode(*mode)))
        }
        Op::Stage(path, entries) => stage_directly(twin, path, entries),
        Op::Replace(path, data) | Op::Stream(path, data) => replace_directly(twin, path, data),
        Op::Write(path, offset, data) => for_writing(path)?.write_all_at(data, *offset),
        Op::Truncate(path, size_bytes) => for_writing(path)?.set_len(*size_bytes),
        Op::Chmod(path, mode) => fs::set_permissions(twin.at(path), Permissions::from_mode(*mode)),
        Op::Chown(path, uid, gid) => {
            std::os::unix::fs::chown(twin.at(path), Some(*uid), Some(*gid))
        }
        Op::Rename(old, new) => fs::rename(twin.at(old), twin.at(new)),
        Op::Unlink(path) => fs::remove_file(twin.at(path)),
        Op::Mkdir(path, mode) => DirBuilder::new().mode(*mode).create(twin.at(path)),
        Op::Rmdir(path) => fs::remove_dir(twin.at(path)),
        Op::Rmtree(path) => remove_tree_directly(twin, path),
        Op::Symlink(target, path) => std::os::unix::fs::symlink(target, twin.at(path)),
        Op::Link(existing, path) => fs::hard_link(twin.at(existing), twin.at(path)),
        Op::SetXattr(path, name, value) => {
            Ok(rustix::fs::setxattr(twin.at(path), *name, value, XattrFlags::empty())?)
        }
        Op::RemoveXattr(path, name) => Ok(rustix::fs::removexattr(twin.at(path), *name)?),
    }
}

/// Where two objections apply, kernels differ on which a rename with a trailing slash gives first.
/// A replace is no system call.
fn has_one_errno(op: &Op) -> bool {
    match op {
        Op::Rename(old, new) => !old.ends_with('/') && !new.ends_with('/'),
        _ => !matches!(op, Op::Replace(..) | Op::Rmtree(_) | Op::Stage(..) | Op::Stream(..)),
    }
}

struct Twins {
    rng: Rng,
    real: Place,
    twin: Place,
    /// What succeeded and was not rolled back.
    history: Vec<Op>,
}

impl Twins {
    /// The twin cannot roll back, so it is made again.
    fn forget_after(&mut self, kept: usize) {
        self.history.truncate(kept);
        self.twin = Place::new();
        self.history.iter().for_each(|op| directly(&self.twin, op).unwrap());
    }

    fn operate(&mut self, transaction: &mut Transaction) {
        let (before, kept) = (self.real.tree(), self.history.len());
        let (mut listing, mut ops) = (before.listing(), Vec::new());
        for _ in 0..self.rng.choice([1, 1, 1, 1, 2, 4]).unwrap() {
            let draw = if ops.is_empty() { Op::random_first } else { Op::random };
            ops.push(draw(&mut self.rng, &listing, &VARIETY));
            ops[ops.len() - 1].foresee(&mut listing);
        }
        let result = operation::perform(transaction, &ops, &fill_really);
        println!("{}: {:?}", operation::brief(&ops), result.as_ref().map_err(ToString::to_string));
        let refusal =
            result.as_ref().err().map(|error| error.kind()).filter(|&kind| kind != ErrorKind::Io);
        match refusal {
            Some(ErrorKind::OutsideRoot) => {}
            Some(kind) => {
                assert!(kind == ErrorKind::Irreversible && !rustix::process::geteuid().is_root())
            }
            None => {
                let expected = ops.iter().try_for_each(|op| {
                    directly(&self.twin, op).map(|()| self.history.push(op.clone()))
                });
                let failed = self.history.len() - kept;
                assert_eq!(
                    result.as_ref().err().map(|error| error.operation().unwrap_or(0)),
                    expected.as_ref().err().map(|_| failed)
                );
                if let (Err(error), Err(expected), true) =
                    (&result, expected, ops.get(failed).is_some_and(has_one_errno))
                {
                    // XFS says EEXIST of a directory that is not empty, as POSIX allows.
                    let is_same = matches!(ops[failed], Op::Rename(..))
                        && (error.errno(), expected.raw_os_error())
                            == (Some(libc::ENOTEMPTY), Some(libc::EEXIST));
                    assert!(
                        is_same || error.errno() == expected.raw_os_error(),
                        "{error}; {expected}"
                    );
                }
            }
        }
        if result.is_ok() {
            return self
                .real
                .tree()
                .without_history()
                .assert_is(&self.twin.tree().without_history());
        }
        self.real.tree().assert_is(&before);
        if self.history.len() > kept {
            self.forget_after(kept);
        }
    }

    fn work(&mut self, transaction: &mut Transaction) {
        let mut savepoints = Vec::new();
        for _ in 0..self.rng.usize(1..25) {
            match self.rng.u8(..12) {
                0 => savepoints.push((
                    transaction.savepoint().unwrap(),
                    self.real.tree(),
                    self.history.len(),
                )),
                1 if !savepoints.is_empty() => {
                    savepoints.truncate(self.rng.usize(1..=savepoints.len()));
                    let (savepoint, tree, kept) = savepoints.last().unwrap();
                    println!("back to a savepoint");
                    transaction.rollback_to(*savepoint).unwrap();
                    self.real.tree().assert_is(tree);
                    self.forget_after(*kept);
                }
                _ => self.operate(transaction),
            }
        }
    }

    /// Each path is right as soon as it is settled, and the whole tree after a drain.
    fn check_undone(&mut self, store: &Store, before: &Tree) {
        for path in
            self.rng.choose_multiple(before.0.keys().chain(self.real.tree().0.keys()).cloned(), 3)
        {
            if store.settle(&path).is_ok() {
                assert_eq!(
                    self.real.tree().0.contains_key(&path),
                    before.0.contains_key(&path),
                    "{path:?}"
                );
            }
        }
        store.drain().unwrap();
        self.real.tree().assert_is(before);
    }

    fn run(seed: u64) {
        println!("seed {seed}");
        let mut twins = Self {
            rng: Rng::with_seed(seed),
            real: Place::new(),
            twin: Place::new(),
            history: Vec::new(),
        };
        let options = quiet().geometry(SMALL).durability(if seed.is_multiple_of(8) {
            Durability::Power
        } else {
            Durability::Process
        });
        let open = |place: &Place| rescind::open(&place.root, options.clone()).unwrap();
        let mut store = open(&twins.real);
        for round in 0..8 {
            let (before, kept, mut transaction) =
                (twins.real.tree(), twins.history.len(), store.begin().unwrap());
            twins.work(&mut transaction);
            let ending = if round == 0 { 0 } else { twins.rng.u8(..5) };
            println!("ending {ending}");
            if ending < 2 {
                transaction.commit().unwrap();
                twins.real.tree().without_history().assert_is(&twins.twin.tree().without_history());
                continue;
            }
            transaction.rollback(ending != 2).unwrap();
            if ending == 2 && rustix::process::geteuid().is_root() {
                let copy = twins.real.copy();
                open(&copy).drain().unwrap();
                copy.tree().without_inodes().assert_is(&before.clone().without_inodes());
            }
            if ending != 2 {
                twins.real.tree().assert_is(&before);
            }
            if ending == 4 {
                store.close().unwrap();
                killed_after(&twins.real, options.clone(), |store| {
                    let mut transaction = store.begin().unwrap();
                    twins.history[kept..].chunks(1).for_each(|op| {
                        operation::perform(&mut transaction, op, &fill_really).unwrap()
                    });
                    transaction
                });
                store = open(&twins.real);
            }
            twins.check_undone(&store, &before);
            assert_eq!(store.kept().unwrap(), []);
            twins.forget_after(kept);
        }
    }
}

fn seeds() -> std::ops::Range<u64> {
    std::env::var("RESCIND_SEED")
        .map_or(0..16, |text| text.parse().map(|seed| seed..seed + 500).unwrap())
}

#[test]
fn root_sees_what_the_system_calls_do() {
    if can(is_root(), "root") {
        seeds().for_each(Twins::run);
    }
}

#[test]
fn an_ordinary_user_sees_what_the_system_calls_do() {
    as_user(USER, || seeds().for_each(Twins::run));
}

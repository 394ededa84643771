//! A root to test in, what it holds, and who is looking.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rescind::ErrorKind;
use rescind::store::{Durability, Geometry, Options, Result, Store};
use rustix::process::{Gid, Uid, getuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// The ordinary user, and their group.
pub const USER: u32 = 1000;

pub const SMALL: Geometry = Geometry {
    segment_bytes: 64 << 10,
    checkpoint_bytes: 64 << 10,
    transactions: 64,
    first_buckets: 2,
};

/// With no worker, what is pending stays so until a test asks.
pub fn quiet() -> Options {
    Options::default().durability(Durability::Process).worker(false)
}

#[track_caller]
pub fn kind<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

pub fn is_root() -> bool {
    getuid().is_root()
}

fn act_as(id: u32) {
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT).unwrap();
    set_thread_groups(&[]).unwrap();
    set_thread_res_gid(Gid::ROOT, Gid::from_raw(id), Gid::ROOT).unwrap();
    set_thread_res_uid(Uid::ROOT, Uid::from_raw(id), Uid::ROOT).unwrap();
}

/// Runs `work` on this thread as that user, if the tests run as root.
pub fn as_user<T>(id: u32, work: impl FnOnce() -> T) -> T {
    struct Restore(u32);
    impl Drop for Restore {
        fn drop(&mut self) {
            act_as(self.0);
        }
    }
    let _restore =
        is_root().then(|| Restore(rustix::process::geteuid().as_raw())).inspect(|_| act_as(id));
    work()
}

/// Says whether the test can run. A skip is printed, or with `RESCIND_NO_SKIPS` is a failure.
pub fn can(is_possible: bool, need: &str) -> bool {
    if !is_possible {
        assert!(std::env::var_os("RESCIND_NO_SKIPS").is_none(), "this test needs {need}");
        let thread = std::thread::current();
        // The harness would hide what `eprintln` prints in a test that passes.
        let line = format!("SKIPPED {}: it needs {need}\n", thread.name().unwrap_or("a test"));
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    is_possible
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    mode: u32,
    owner: (u32, u32),
    /// The size and a hash of a file's bytes or a link's target.
    contents: (usize, u64),
    xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The first path with the same inode.
    first_name: PathBuf,
    /// The inode and a file's modification time, which differ between twins.
    history: (u64, i64, i64),
}

impl Entry {
    /// Without what depends on other paths.
    pub fn alone(&self) -> Self {
        Self { first_name: PathBuf::new(), ..self.clone() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tree(pub BTreeMap<PathBuf, Entry>);

fn xattrs_of(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut names = [0; 512];
    let size = rustix::fs::llistxattr(path, &mut names).unwrap();
    let value_of = |name: &[u8]| {
        let mut value = [0; 512];
        let size = rustix::fs::lgetxattr(path, name, &mut value).unwrap_or(0);
        (name.to_vec(), value[..size].to_vec())
    };
    names[..size].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(value_of).collect()
}

impl Tree {
    fn walk(&mut self, root: &Path, dir: &Path) {
        let mut names: Vec<_> = fs::read_dir(root.join(dir))
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().file_name())
            .collect();
        names.sort();
        for path in names
            .into_iter()
            .map(|name| dir.join(name))
            .filter(|path| path != Path::new(".rescind"))
        {
            let full = root.join(&path);
            // Without root, what cannot be read or searched stays hidden.
            let Ok(stat) = fs::symlink_metadata(&full) else { continue };
            let bytes = match fs::read_link(&full) {
                Ok(target) => target.into_os_string().into_encoded_bytes(),
                Err(_) if stat.is_file() => fs::read(&full).unwrap_or_default(),
                Err(_) => Vec::new(),
            };
            let first_name = self
                .0
                .iter()
                .find(|(_, entry)| entry.history.0 == stat.ino())
                .map_or(&path, |(first, _)| first)
                .clone();
            let history = if stat.is_file() {
                (stat.ino(), stat.mtime(), stat.mtime_nsec())
            } else {
                (stat.ino(), 0, 0)
            };
            let (mode, owner, contents) = (
                stat.mode(),
                (stat.uid(), stat.gid()),
                (bytes.len(), xxhash_rust::xxh3::xxh3_64(&bytes)),
            );
            self.0.insert(
                path.clone(),
                Entry { mode, owner, contents, xattrs: xattrs_of(&full), first_name, history },
            );
            if stat.is_dir() {
                self.walk(root, &path);
            }
        }
    }

    pub fn without_history(mut self) -> Self {
        self.0.values_mut().for_each(|entry| entry.history = (0, 0, 0));
        self
    }

    pub fn without_inodes(mut self) -> Self {
        self.0.values_mut().for_each(|entry| entry.history.0 = 0);
        self
    }

    pub fn listing(&self) -> Vec<(String, bool)> {
        self.0
            .iter()
            .map(|(path, entry)| {
                (path.display().to_string(), entry.mode & libc::S_IFMT == libc::S_IFDIR)
            })
            .collect()
    }

    #[track_caller]
    pub fn assert_is(&self, expected: &Self) {
        for path in self.0.keys().chain(expected.0.keys()) {
            assert_eq!(self.0.get(path), expected.0.get(path), "{path:?}");
        }
    }
}

pub struct Place {
    pub root: PathBuf,
    mounts: Vec<PathBuf>,
    /// Holds the root, so that a test has an outside of its own.
    _outside: Option<tempfile::TempDir>,
}

impl Place {
    pub fn new() -> Self {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().canonicalize().unwrap().join("root");
        fs::create_dir(&root).unwrap();
        Self { root, mounts: Vec::new(), _outside: Some(outside) }
    }

    /// One that another process has made.
    pub fn existing(root: PathBuf) -> Self {
        Self { root, mounts: Vec::new(), _outside: None }
    }

    /// Each path is a file that holds its own name, or a directory if it ends in a slash.
    pub fn with(paths: &[&str]) -> Self {
        let place = Self::new();
        for path in paths {
            if path.ends_with('/') {
                fs::create_dir(place.at(path))
            } else {
                fs::write(place.at(path), path)
            }
            .unwrap();
        }
        place
    }

    /// What restoring a backup gives: the same files, with new inodes.
    pub fn copy(&self) -> Self {
        let copy = Self::new();
        let status = Command::new("cp").arg("-aT").args([&self.root, &copy.root]).status();
        assert!(status.unwrap().success());
        copy
    }

    pub fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    pub fn open(&self) -> Store {
        rescind::open(&self.root, quiet()).unwrap()
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.at(path)).unwrap()
    }

    /// What there is in `.rescind` with a name that starts so.
    pub fn own_names(&self, prefix: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.at(".rescind")).unwrap().map(|entry| entry.unwrap());
        let named = entries
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        named.map(|entry| entry.path()).collect()
    }

    pub fn mode(&self, path: &str) -> u32 {
        fs::symlink_metadata(self.at(path)).unwrap().mode() & 0o7777
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.at(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub fn tree(&self) -> Tree {
        let mut tree = Tree::default();
        as_user(0, || tree.walk(&self.root, Path::new("")));
        tree
    }

    /// Mounts something at `path` until the place is dropped, and says whether it could.
    pub fn mount(&mut self, arguments: &[&str], path: &str) -> bool {
        let mounted = is_root()
            && Command::new("mount")
                .args(arguments)
                .arg(self.at(path))
                .output()
                .is_ok_and(|run| run.status.success());
        self.mounts.extend(mounted.then(|| self.at(path)));
        can(mounted, "to mount a file system")
    }
}

/// Lets an ordinary user remove the tree.
pub fn open_up(dir: &Path) {
    let _ = fs::set_permissions(dir, fs::Permissions::from_mode(0o700));
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|found| found.is_dir()))
        .for_each(|entry| open_up(&entry.path()));
}

impl Drop for Place {
    fn drop(&mut self) {
        for path in self.mounts.iter().rev() {
            let _ = Command::new("umount").arg("--lazy").arg(path).status();
        }
        open_up(&self.root);
    }
}

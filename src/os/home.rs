//! A root, and the store's directory in it.

use std::sync::Arc;
use std::vec::Vec;

use super::as_owner::AsOwner;
use super::disk::{Change, Disk, Errno, Fd, Open, Stat};
use super::error::{DIRECTORY, Doing, Error, Result};
use super::file::File;
use crate::ErrorKind;

/// How the name starts of a directory in `.rescind` that holds the whole store. The rest is a secret,
/// so that a web server which serves the root cannot be asked for the store's files.
pub(crate) const PRIVATE: &[u8] = b".private-";

pub(crate) struct Home {
    pub disk: Arc<dyn Disk>,
    pub root: File,
    pub root_stat: Stat,
    /// Absolute, with no links in it.
    pub root_path: Vec<u8>,
    /// `ROOT/.rescind`, or the private directory in it. Records call either `.rescind`.
    pub fd: Fd,
    pub stat: Stat,
    private_name: Option<Vec<u8>>,
    _directory: File,
}

pub(crate) fn no_store() -> Error {
    Error::new(ErrorKind::NotFound, "there is no store here")
}

fn not_ours(disk: &dyn Disk, root: Fd) -> Error {
    let error = Error::io(Errno::ACCESS, "opening").in_file(DIRECTORY);
    match disk.stat(root, DIRECTORY.as_bytes()).map(|found| found.uid) {
        Ok(0) => error.followed_by(
            "it is root's, and goes once root has closed it with nothing unfinished or kept: if no program of root's is using it, run `sudo rescind recover`",
        ),
        Ok(user) if user != disk.user() => error.followed_by(format_args!("only user {user} can use it")),
        _ => error,
    }
}

fn private_name(directory: &File) -> Result<Option<Vec<u8>>> {
    let names = directory.names().doing("listing", "")?;
    Ok(names.into_iter().find(|name| name.starts_with(PRIVATE)))
}

impl Home {
    pub fn open(disk: &Arc<dyn Disk>, path: &[u8], may_create: bool) -> Result<Self> {
        let (root, root_path) = disk.open_root(path).map_err(|errno| Error::io(errno, ""))?;
        let root = File::own(disk, root);
        if root_path.rsplit(|&byte| byte == b'/').next() == Some(DIRECTORY.as_bytes()) {
            let cause = "this is a store's own directory: open the one that holds it";
            return Err(Error::new(ErrorKind::Argument, cause));
        }
        // Mount ids came with Linux 5.8, as did the last of the rest: a `syncfs` that reports errors.
        let root_stat = match disk.stat(root.fd, b"") {
            Ok(Stat { mount: 0, .. }) | Err(Errno::NOSYS) => {
                let cause = "statx gives no mount id: it needs Linux 5.8";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
            stat => stat.doing("reading the root of", "")?,
        };
        let open = || File::open(disk, root.fd, DIRECTORY.as_bytes(), Open::Read);
        let directory = match open() {
            Err(Errno::NOENT) if !may_create => return Err(no_store()),
            Err(Errno::NOENT) => {
                match disk.change(root.fd, DIRECTORY.as_bytes(), Change::MakeDirectory(0o700)) {
                    Ok(()) | Err(Errno::EXIST) => open().doing("opening", "")?,
                    Err(errno) => return Err(errno).doing("making", ""),
                }
            }
            Err(Errno::ACCESS) => return Err(not_ours(&**disk, root.fd)),
            directory => directory.doing("opening", "")?,
        };
        // Only a new store and a private one have no log there, and both have little to list.
        let has_log = disk.stat(directory.fd, b"log").is_ok();
        let private_name = if has_log { None } else { private_name(&directory)? };
        let directory = match &private_name {
            Some(name) => File::open(disk, directory.fd, name, Open::Read).doing("opening", "")?,
            None => directory,
        };
        let (fd, stat) = (directory.fd, disk.stat(directory.fd, b"").doing("reading", "")?);
        let disk = match stat.uid != 0 && disk.user() == 0 {
            true => Arc::new(AsOwner::new(disk.clone(), &stat, &root_stat)),
            false => disk.clone(),
        };
        Ok(Self { disk, root, root_stat, root_path, fd, stat, private_name, _directory: directory })
    }

    /// A path from the root, as other programs must spell it.
    pub fn spelled_out(&self, path: &[u8]) -> Vec<u8> {
        match (&self.private_name, path.strip_prefix(DIRECTORY.as_bytes())) {
            (Some(name), Some(rest @ [b'/', ..])) => {
                [DIRECTORY.as_bytes(), b"/", name, rest].concat()
            }
            _ => path.to_vec(),
        }
    }

    /// Removes the store's directory, which is empty.
    pub fn remove(&self) -> Result<()> {
        let remove = |dir, name| self.disk.change(dir, name, Change::RemoveDirectory);
        if let Some(name) = &self.private_name {
            let outer = File::open(&self.disk, self.root.fd, DIRECTORY.as_bytes(), Open::Lookup);
            outer.and_then(|outer| remove(outer.fd, name)).doing("removing", "")?;
        }
        remove(self.root.fd, DIRECTORY.as_bytes()).doing("removing", "")
    }

    /// Whether the store is root's, in a directory where it would keep other users from theirs.
    pub fn is_in_the_way(&self) -> bool {
        self.stat.uid == 0 && (self.root_stat.uid != 0 || self.root_stat.mode & 0o022 != 0)
    }

    /// Opens one of the store's own files.
    pub fn file(&self, name: &str, how: Open) -> Result<File> {
        File::open(&self.disk, self.fd, name.as_bytes(), how).doing("opening", name)
    }

    pub fn file_if_there(&self, name: &str, how: Open) -> Result<Option<File>> {
        match File::open(&self.disk, self.fd, name.as_bytes(), how) {
            Err(Errno::NOENT) => Ok(None),
            file => file.map(Some).doing("opening", name),
        }
    }

    pub fn list(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let mut visit_all = |name: &[u8]| {
            visit(name);
            true
        };
        self.disk.list(self.fd, b"", &mut visit_all).doing("listing", "")
    }
}

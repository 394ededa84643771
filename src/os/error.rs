//! The error of the store and of file operations.

use std::borrow::Cow;
use std::boxed::Box;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::disk::{Errno, Io};
use crate::ErrorKind;

/// The directory, in the root, that holds the store.
pub(crate) const DIRECTORY: &str = ".rescind";

/// The result of a call on a store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with whatever is known of its place and cause.
#[derive(Clone, Debug)]
pub struct Error(Box<Detail>);

#[derive(Clone, Debug)]
struct Detail {
    kind: ErrorKind,
    cause: Cow<'static, str>,
    sequel: std::string::String,
    path: Option<PathBuf>,
    offset: Option<u64>,
    errno: Option<i32>,
    owner: Option<u64>,
    operation: Option<usize>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, cause: impl Into<Cow<'static, str>>) -> Self {
        let (cause, path, offset, errno, owner, operation) =
            (cause.into(), None, None, None, None, None);
        let sequel = std::string::String::new();
        Self(Box::new(Detail { kind, cause, sequel, path, offset, errno, owner, operation }))
    }

    #[cold]
    pub(crate) fn io(errno: Errno, cause: &'static str) -> Self {
        Self::new(ErrorKind::Io, cause).with_errno(errno)
    }

    #[cold]
    pub(crate) fn damaged(cause: &'static str, file: &str) -> Self {
        Self::new(ErrorKind::Damaged, cause).in_file(own_path(file))
    }

    pub(crate) fn owned_by(mut self, owner: u64) -> Self {
        self.0.owner = Some(owner);
        self
    }

    pub(crate) fn is(&self, errno: Errno) -> bool {
        self.0.errno == Some(errno.raw_os_error())
    }

    /// A write found no room. A sync that fails for the same cause is another matter.
    pub(crate) fn is_lack_of_space(&self) -> bool {
        self.kind() != ErrorKind::OutcomeUnknown && (self.is(Errno::NOSPC) || self.is(Errno::DQUOT))
    }

    pub(crate) fn with_errno(mut self, errno: Errno) -> Self {
        self.0.errno = Some(errno.raw_os_error());
        self
    }

    /// Names the file, unless one is named already.
    pub(crate) fn in_file(mut self, path: impl AsRef<[u8]>) -> Self {
        self.0.path.get_or_insert_with(|| OsStr::from_bytes(path.as_ref()).into());
        self
    }

    pub(crate) fn at(mut self, offset: u64) -> Self {
        self.0.offset = Some(offset);
        self
    }

    pub(crate) fn in_operation(mut self, index: usize) -> Self {
        self.0.operation.get_or_insert(index);
        self
    }

    /// The same failure as another kind, with `context` before its cause.
    pub(crate) fn recast(mut self, kind: ErrorKind, context: impl fmt::Display) -> Self {
        let colon = if self.0.cause.is_empty() { "" } else { ": " };
        (self.0.kind, self.0.cause) =
            (kind, std::format!("{context}{colon}{}", self.0.cause).into());
        self
    }

    /// Adds a sentence's worth at the end of the message.
    pub(crate) fn followed_by(mut self, more: impl fmt::Display) -> Self {
        self.0.sequel = std::format!("{}; {more}", self.0.sequel);
        self
    }

    /// The message without its path.
    pub(crate) fn cause(&self) -> std::string::String {
        std::format!("{}", Self(Box::new(Detail { path: None, ..(*self.0).clone() })))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file concerned: as the caller named it, or else relative to the root.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// For damage, the byte offset in that file.
    pub fn offset(&self) -> Option<u64> {
        self.0.offset
    }

    /// The system's error number.
    pub fn errno(&self) -> Option<i32> {
        self.0.errno
    }

    /// For a conflict or a deadlock, the transaction that owns the key.
    pub fn owner(&self) -> Option<u64> {
        self.0.owner
    }

    /// For a batch of file operations, which one failed.
    pub fn operation(&self) -> Option<usize> {
        self.0.operation
    }
}

impl From<crate::Error> for Error {
    #[cold]
    fn from(error: crate::Error) -> Self {
        let mut converted = Self::new(error.kind(), error.cause());
        converted.0.offset = error.offset();
        converted
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, "")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Detail { kind, cause, path, offset, errno, .. } = &*self.0;
        // Quoted and escaped, so that a name cannot forge a line of someone's log.
        match (path, offset) {
            (Some(path), Some(offset)) => write!(f, "{path:?} at offset {offset}: ")?,
            (Some(path), None) => write!(f, "{path:?}: ")?,
            (None, _) => {}
        }
        match (&**cause, errno.map(io::Error::from_raw_os_error)) {
            ("", None) => kind.fmt(f),
            ("", Some(error)) => error.fmt(f),
            (cause, None) => f.write_str(cause),
            (cause, Some(error)) => write!(f, "{cause}: {error}"),
        }?;
        f.write_str(&self.0.sequel)
    }
}

impl std::error::Error for Error {}

/// So that `?` works beside `std::fs`. A system call's failure keeps its `io::ErrorKind`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let errno = error.errno().filter(|_| error.kind() == ErrorKind::Io);
        Self::new(
            errno.map_or(io::ErrorKind::Other, |errno| Self::from_raw_os_error(errno).kind()),
            error,
        )
    }
}

/// Says what was being done, and to which of the store's own files.
pub(crate) trait Doing<T> {
    fn doing(self, what: &'static str, file: &str) -> Result<T>;
}

impl<T> Doing<T> for Io<T> {
    #[inline]
    fn doing(self, what: &'static str, file: &str) -> Result<T> {
        self.map_err(|errno| {
            let unsupported = matches!(errno, Errno::OPNOTSUPP | Errno::NOSYS | Errno::NODEV);
            let kind = if unsupported { ErrorKind::Unsupported } else { ErrorKind::Io };
            Error::new(kind, what).with_errno(errno).in_file(own_path(file))
        })
    }
}

pub(crate) fn own_path(file: &str) -> std::string::String {
    std::format!("{}/{file}", DIRECTORY)
}

//! File records: what each one undoes, and its payload. docs/format.md gives the bytes.

use std::vec::Vec;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ErrorKind;
use crate::store::builtin::FIRST_BUILTIN_KIND;
use crate::store::disk::{Disk, Fd, FileType, Stat};
use crate::store::{DIRECTORY, Error, Result};
use crate::undo::Record;

const SHARE: u16 = FIRST_BUILTIN_KIND;
const VALUE: u16 = FIRST_BUILTIN_KIND + 1;
const MOVE: u16 = FIRST_BUILTIN_KIND + 2;
const EXCHANGE: u16 = FIRST_BUILTIN_KIND + 3;
const SCRATCH: u16 = FIRST_BUILTIN_KIND + 4;

const HAS_OWNER: u8 = 1;
const HAS_XATTR: u8 = 2;
const HAD_XATTR: u8 = 4;
const HAS_CONTENTS: u8 = 8;

/// Which file this is. The number alone is not enough: file systems reuse them at once.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Identity {
    inode: u64,
    born: u64,
    generation: u64,
    pub is_directory: bool,
    /// The transaction made it.
    pub is_new: bool,
}

impl Identity {
    pub fn of(disk: &dyn Disk, dir: Fd, name: &[u8], stat: &Stat) -> Self {
        let (generation, is_directory) =
            (disk.generation(dir, name), stat.file_type == FileType::Directory);
        Self { inode: stat.inode, born: stat.born, generation, is_directory, is_new: false }
    }

    pub fn is(&self, other: &Self) -> bool {
        let unknown = self.generation == 0 || other.generation == 0;
        (self.inode, self.born) == (other.inode, other.born)
            && (unknown || self.generation == other.generation)
    }

    pub fn may_be(&self, stat: &Stat) -> bool {
        (self.inode, self.born) == (stat.inode, stat.born)
    }
}

/// A directory entry, by its path from the root at the time, with no links in it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place<'a> {
    pub parent_inode: u64,
    pub path: &'a [u8],
}

impl<'a> Place<'a> {
    /// The directory's path, empty for the root, and the name.
    pub fn split(&self) -> (&'a [u8], &'a [u8]) {
        match self.path.iter().rposition(|&byte| byte == b'/') {
            Some(slash) => (&self.path[..slash], &self.path[slash + 1..]),
            None => (b"", self.path),
        }
    }

    pub fn is_in_hold(&self) -> bool {
        self.path.strip_prefix(DIRECTORY.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"))
    }
}

/// What an inode was like. Every such record restores the mode, which most changes can affect.
#[derive(Clone, Copy, Debug)]
pub(super) struct Value<'a> {
    pub place: Place<'a>,
    pub identity: Identity,
    pub mode: u32,
    pub owner: Option<(u32, u32)>,
    /// An attribute's name, and its value if it had one.
    pub xattr: Option<(&'a [u8], Option<&'a [u8]>)>,
    pub contents: Option<Contents<'a>>,
}

/// A file's size and time, and one stretch of it: `bytes`, or else a hole.
#[derive(Clone, Copy, Debug)]
pub(super) struct Contents<'a> {
    pub size_bytes: u64,
    pub modified: (i64, u32),
    pub offset: u64,
    pub hole_bytes: u64,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Inverse<'a> {
    /// Undoes nothing: while it is pending, no other transaction may change this directory.
    Share(&'a [u8]),
    Value(Value<'a>),
    /// The file went from the first place to the second.
    Move([Place<'a>; 2], Identity),
    /// Each place had the file of the same index, before they were swapped.
    Exchange([Place<'a>; 2], [Identity; 2]),
    /// An empty directory or a link may have been made under this made-up name.
    Scratch(Place<'a>),
}

impl Value<'_> {
    /// Whether undoing `older` leaves nothing for this record, which comes straight after it on the
    /// same inode, to do.
    pub fn is_covered_by(&self, older: &Inverse<'_>) -> bool {
        let older = match older {
            Inverse::Value(older) if older.identity.is(&self.identity) => older,
            Inverse::Move(_, made) | Inverse::Exchange(_, [made, _]) => {
                return made.is_new && !made.is_directory && made.is(&self.identity);
            }
            _ => return false,
        };
        let end = |stretch: &Contents<'_>| {
            stretch.offset + stretch.hole_bytes + stretch.bytes.len() as u64
        };
        let spans = |new: Contents<'_>, old: Contents<'_>| {
            let new_end = end(&new).min(old.size_bytes);
            new.offset >= new_end || (old.offset <= new.offset && new_end <= end(&old))
        };
        (self.owner.is_none() || older.owner.is_some())
            && self.xattr.is_none_or(|(name, _)| older.xattr.is_some_and(|(old, _)| old == name))
            && self.contents.is_none_or(|new| older.contents.is_some_and(|old| spans(new, old)))
    }
}

impl<'a> Inverse<'a> {
    pub fn places(&self) -> &[Place<'a>] {
        match self {
            Self::Share(_) => &[],
            Self::Value(Value { place, .. }) | Self::Scratch(place) => std::slice::from_ref(place),
            Self::Move(places, _) | Self::Exchange(places, _) => places,
        }
    }

    /// The path that a person knows it by.
    pub fn path(&self) -> &'a [u8] {
        match *self {
            Self::Share(path) => path,
            Self::Value(Value { place, .. }) | Self::Scratch(place) => place.path,
            Self::Move([from, to], _) | Self::Exchange([from, to], _) => {
                if to.is_in_hold() {
                    from.path
                } else {
                    to.path
                }
            }
        }
    }

    /// Whether it moves or changes a directory, on which the paths of other records depend.
    pub fn is_about_directory(&self) -> bool {
        match self {
            Self::Value(Value { identity, .. })
            | Self::Move(_, identity)
            | Self::Exchange(_, [identity, _]) => identity.is_directory,
            Self::Share(_) | Self::Scratch(_) => false,
        }
    }

    /// Whether another record on the same key, or beneath it, must wait until this one is durable.
    pub fn needs_order(&self) -> bool {
        !matches!(self, Self::Share(_) | Self::Value(_)) || self.is_about_directory()
    }

    pub fn what(&self) -> &'static str {
        match self {
            Self::Share(_) => "share",
            Self::Value(Value { contents: Some(_), .. }) => "contents",
            Self::Value(Value { owner: Some(_), .. }) => "owner",
            Self::Value(Value { xattr: Some(_), .. }) => "attribute",
            Self::Value(_) => "mode",
            Self::Move([from, _], made) if from.is_in_hold() || made.is_new => "create",
            Self::Move([_, to], _) if to.is_in_hold() => "remove",
            Self::Move(..) => "rename",
            Self::Exchange(..) => "replace",
            Self::Scratch(_) => "scratch",
        }
    }

    /// The record's kind and payload.
    pub fn encode(&self) -> (u16, Vec<u8>) {
        let stretch_bytes = if let Self::Value(Value { contents: Some(contents), .. }) = self {
            contents.bytes.len()
        } else {
            0
        };
        let mut out = Encoder(Vec::with_capacity(192 + stretch_bytes));
        for place in self.places() {
            out.put(place.parent_inode).bytes(place.path);
        }
        let (kind, _) = match self {
            Self::Share(path) => (SHARE, out.bytes(path)),
            Self::Value(value) => (VALUE, out.value(value)),
            Self::Move(_, identity) => (MOVE, out.identity(identity)),
            Self::Exchange(_, [first, second]) => (EXCHANGE, out.identity(first).identity(second)),
            Self::Scratch(_) => (SCRATCH, &mut out),
        };
        (kind, out.0)
    }

    pub fn decode(record: &Record<'a>) -> Result<Self> {
        Self::parse(record.kind(), record.payload()).ok_or_else(|| {
            Error::new(ErrorKind::Damaged, "a file record is malformed").in_file(".rescind/log")
        })
    }

    pub fn parse(kind: u16, payload: &'a [u8]) -> Option<Self> {
        let mut from = Decoder(payload);
        let inverse = match kind {
            SHARE => Self::Share(from.bytes()?),
            VALUE => Self::Value(from.value()?),
            MOVE => Self::Move([from.place()?, from.place()?], from.identity()?),
            EXCHANGE => {
                Self::Exchange([from.place()?, from.place()?], [from.identity()?, from.identity()?])
            }
            SCRATCH => Self::Scratch(from.place()?),
            _ => return None,
        };
        from.0.is_empty().then_some(inverse)
    }
}

struct Encoder(Vec<u8>);

impl Encoder {
    fn put(&mut self, number: impl IntoBytes + Immutable) -> &mut Self {
        self.0.extend_from_slice(number.as_bytes());
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.put(bytes.len() as u32).0.extend_from_slice(bytes);
        self
    }

    fn identity(&mut self, identity: &Identity) -> &mut Self {
        let flags = u8::from(identity.is_directory) | u8::from(identity.is_new) << 1;
        self.put([identity.inode, identity.born, identity.generation]).put(flags)
    }

    fn value(&mut self, value: &Value<'_>) -> &mut Self {
        let flags = value.owner.map_or(0, |_| HAS_OWNER)
            | value.xattr.map_or(0, |(_, held)| HAS_XATTR | held.map_or(0, |_| HAD_XATTR))
            | value.contents.map_or(0, |_| HAS_CONTENTS);
        self.identity(&value.identity).put(value.mode as u16).put(flags);
        if let Some((uid, gid)) = value.owner {
            self.put([uid, gid]);
        }
        if let Some((name, held)) = value.xattr {
            self.bytes(name).bytes(held.unwrap_or_default());
        }
        if let Some(Contents { size_bytes, modified, offset, hole_bytes, bytes }) = value.contents {
            self.put(size_bytes)
                .put(modified.0)
                .put(modified.1)
                .put([offset, hole_bytes])
                .bytes(bytes);
        }
        self
    }
}

struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    fn take<T: FromBytes>(&mut self) -> Option<T> {
        let number;
        (number, self.0) = T::read_from_prefix(self.0).ok()?;
        Some(number)
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let count = self.take::<u32>()? as usize;
        self.0.split_off(..count)
    }

    /// A path that could lead outside the root is refused here too.
    fn place(&mut self) -> Option<Place<'a>> {
        let place = Place { parent_inode: self.take()?, path: self.bytes()? };
        place
            .path
            .split(|&byte| byte == b'/')
            .all(|name| !matches!(name, b"" | b"." | b".."))
            .then_some(place)
    }

    fn identity(&mut self) -> Option<Identity> {
        let ([inode, born, generation], flags): ([u64; 3], u8) = (self.take()?, self.take()?);
        Some(Identity {
            inode,
            born,
            generation,
            is_directory: flags & 1 != 0,
            is_new: flags & 2 != 0,
        })
    }

    fn size(&mut self) -> Option<u64> {
        self.take().filter(|&size| i64::try_from(size).is_ok())
    }

    fn value(&mut self) -> Option<Value<'a>> {
        let (place, identity, mode, flags) =
            (self.place()?, self.identity()?, self.take::<u16>()?, self.take::<u8>()?);
        let mut value =
            Value { place, identity, mode: mode.into(), owner: None, xattr: None, contents: None };
        if flags & HAS_OWNER != 0 {
            value.owner = Some((self.take()?, self.take()?));
        }
        if flags & HAS_XATTR != 0 {
            value.xattr =
                Some((self.bytes()?, Some(self.bytes()?).filter(|_| flags & HAD_XATTR != 0)));
        }
        if flags & HAS_CONTENTS != 0 {
            let (size_bytes, modified) = (self.size()?, (self.take()?, self.take()?));
            value.contents = Some(Contents {
                size_bytes,
                modified,
                offset: self.size()?,
                hole_bytes: self.size()?,
                bytes: self.bytes()?,
            });
        }
        Some(value)
    }
}

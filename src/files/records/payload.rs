//! A file record's kind and payload. docs/format.md gives the bytes.

use std::vec::Vec;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::inverse::{Contents, Identity, Inverse, Place, Value};
use super::place::is_plain;
use crate::files::pages::record::{Guard, Image, Paged, Part, Shape};
use crate::os::error::{Error, Result};
use crate::store::face::FIRST_FILE_KIND;
use crate::undo::Record;

const SHARE: u16 = FIRST_FILE_KIND;
const VALUE: u16 = FIRST_FILE_KIND + 1;
const MOVE: u16 = FIRST_FILE_KIND + 2;
const EXCHANGE: u16 = FIRST_FILE_KIND + 3;
const SCRATCH: u16 = FIRST_FILE_KIND + 4;
const LOCK: u16 = FIRST_FILE_KIND + 5;
const PAGED_DUTY: u16 = FIRST_FILE_KIND + 6;
const PAGED_SHARE: u16 = FIRST_FILE_KIND + 7;
const PAGED_SIZE: u16 = FIRST_FILE_KIND + 8;
const PAGED_IMAGE: u16 = FIRST_FILE_KIND + 9;

/// In a record's `offset`: its contents were cut off, so that ballast took their space.
pub(crate) const HAS_BALLAST: u32 = 1;
/// In a record's `offset`: all that it changes lies in a tree that the transaction staged.
pub(crate) const IN_STAGED_TREE: u32 = 2;
/// The rest of it is [evidence](crate::files::evidence): one of the next three, the fingerprint of the
/// file that it places, the rough size of the one that it removes, or else 0.
pub(crate) const EVIDENCE: u32 = !0b11;
/// The transaction's own writes to the file leave its stamp.
pub(crate) const STAMPED: u32 = 4;
/// What it places goes whoever has written to it, or is a tree with an inventory.
pub(crate) const ANYONES: u32 = 8;
/// It places the only name of a file that is older than the transaction's stage.
pub(crate) const MOVED_IN: u32 = 16;

const HAS_OWNER: u8 = 1;
const HAS_XATTR: u8 = 2;
const HAD_XATTR: u8 = 4;
const HAS_CONTENTS: u8 = 8;

pub(crate) fn decode<'a>(record: &Record<'a>) -> Result<Inverse<'a>> {
    Inverse::parse(record.kind(), record.payload())
        .ok_or_else(|| Error::damaged("a file record is malformed", "log"))
}

impl<'a> Inverse<'a> {
    /// The record's kind and payload.
    pub fn encode(&self) -> (u16, Vec<u8>) {
        let stretch_bytes = match self {
            Self::Paged(Paged { part: Part::Image(image), .. }) => image.bytes.len(),
            _ => self.contents().map_or(0, |contents| contents.bytes.len()),
        };
        let mut out = Encoder(Vec::with_capacity(256 + stretch_bytes));
        for place in self.places() {
            out.put(place.parent_inode).bytes(place.path);
        }
        let (kind, _) = match self {
            Self::Share(path) => (SHARE, out.bytes(path)),
            Self::Value(value) => (VALUE, out.value(value)),
            Self::Move(_, identity) => (MOVE, out.identity(identity)),
            Self::Exchange(_, [first, second], likeness) => {
                (EXCHANGE, out.identity(first).identity(second).put(*likeness))
            }
            Self::Scratch(_) => (SCRATCH, &mut out),
            Self::Lock(_, identity) => (LOCK, identity.iter().fold(&mut out, Encoder::identity)),
            Self::Paged(paged) => (out.paged(paged), &mut out),
        };
        (kind, out.0)
    }

    pub fn parse(kind: u16, payload: &'a [u8]) -> Option<Self> {
        let mut from = Decoder(payload);
        let inverse = match kind {
            SHARE => Self::Share(from.bytes()?),
            VALUE => Self::Value(from.value()?),
            MOVE => Self::Move([from.place()?, from.place()?], from.identity()?),
            EXCHANGE => Self::Exchange(
                [from.place()?, from.place()?],
                [from.identity()?, from.identity()?],
                from.take()?,
            ),
            SCRATCH => Self::Scratch(from.place()?),
            LOCK => Self::Lock(
                from.place()?,
                if from.0.is_empty() { None } else { Some(from.identity()?) },
            ),
            PAGED_DUTY..=PAGED_IMAGE => Self::Paged(from.paged(kind)?),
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
        let flags = u8::from(identity.is_directory)
            | u8::from(identity.is_new) << 1
            | u8::from(identity.is_staged) << 2;
        self.put(identity.numbers()).put(flags)
    }

    /// Gives the kind.
    fn paged(&mut self, paged: &Paged<'_>) -> u16 {
        let Paged { identity, file_key, shape, token, part, .. } = paged;
        let guard = shape.guard.map_or([0; 2], |guard| guard.offsets().map(|offset| offset as u16));
        self.identity(identity).put(*file_key).put(shape.page_bytes as u32).put(guard).put(*token);
        match *part {
            Part::Duty => PAGED_DUTY,
            Part::Share => PAGED_SHARE,
            Part::Size { before_bytes, base_bytes } => {
                (PAGED_SIZE, self.put([before_bytes, base_bytes])).0
            }
            Part::Image(Image { number, length, bytes, base_bytes }) => {
                self.put([number, base_bytes.unwrap_or(u64::MAX)]).put(length as u32).bytes(bytes);
                PAGED_IMAGE
            }
        }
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
        is_plain(place.path).then_some(place)
    }

    fn identity(&mut self) -> Option<Identity> {
        let (mut identity, flags) =
            (Identity::default().with_numbers(self.take()?), self.take::<u8>()?);
        (identity.is_directory, identity.is_new) = (flags & 1 != 0, flags & 2 != 0);
        identity.is_staged = flags & 4 != 0;
        Some(identity)
    }

    fn size(&mut self) -> Option<u64> {
        self.take().filter(|&size| i64::try_from(size).is_ok())
    }

    fn paged(&mut self, kind: u16) -> Option<Paged<'a>> {
        let (place, identity, file_key) = (self.place()?, self.identity()?, self.take()?);
        let page_bytes = self.take::<u32>()? as usize;
        let guard = match self.take::<[u16; 2]>()? {
            [0, 0] => None,
            [offset, spare] => Some(Guard::new(offset.into(), spare.into()).ok()?),
        };
        let (shape, token) = (Shape::new(page_bytes, guard).ok()?, self.take()?);
        let part = match kind {
            PAGED_DUTY => Part::Duty,
            PAGED_SHARE => Part::Share,
            PAGED_SIZE => Part::Size { before_bytes: self.size()?, base_bytes: self.size()? },
            _ => {
                let (number, base_bytes) = (self.size()?, self.take::<u64>()?);
                let (length, bytes) = (self.take::<u32>()? as usize, self.bytes()?);
                i64::try_from(number.checked_mul(shape.page_bytes)?).ok()?;
                (length <= page_bytes && [0, length].contains(&bytes.len())).then_some(())?;
                let base_bytes = (base_bytes != u64::MAX).then_some(base_bytes);
                Part::Image(Image { number, length, bytes, base_bytes })
            }
        };
        Some(Paged { place, identity, file_key, shape, token, part })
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

//! File records: what each one undoes.

use std::slice::{from_mut, from_ref};

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use super::place::{Identity, Place};
use crate::files::pages::record::{Paged, Part};
use crate::os::disk::{FileType, Stat};

/// What tells an exchange's two files apart in a copy of the root, where identities are new.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Likeness {
    /// The hash of the first file's contents, or 0.
    pub first_contents: u64,
    /// These are the second file's.
    pub size_bytes: u64,
    seconds: i64,
    nanoseconds: u32,
    mode: u32,
}

impl Likeness {
    pub const EXACT: usize = 3;

    pub fn of(displaced: &Stat, first_contents: u64) -> Self {
        // A directory's size is the file system's own affair.
        let is_directory = displaced.file_type == FileType::Directory;
        let size_bytes = if is_directory { 0 } else { displaced.size_bytes };
        let ((seconds, nanoseconds), mode) = (displaced.modified, displaced.mode);
        Self { first_contents, size_bytes, seconds, nanoseconds, mode }
    }

    /// How far a file agrees with the second. Some archives keep only whole seconds.
    pub fn resemblance(&self, stat: &Stat) -> usize {
        let found = Self::of(stat, 0);
        let agreements: [bool; Self::EXACT] = [
            (found.size_bytes, found.mode) == (self.size_bytes, self.mode),
            found.seconds == self.seconds,
            found.nanoseconds == self.nanoseconds,
        ];
        agreements.into_iter().take_while(|&agrees| agrees).count()
    }
}

/// What an inode was like. Every such record restores the mode, which most changes can affect.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Value<'a> {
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
pub(crate) struct Contents<'a> {
    pub size_bytes: u64,
    pub modified: (i64, u32),
    pub offset: u64,
    pub hole_bytes: u64,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Inverse<'a> {
    /// Undoes nothing: while it is pending, no other transaction may change this directory.
    Share(&'a [u8]),
    Value(Value<'a>),
    /// The file went from the first place to the second.
    Move([Place<'a>; 2], Identity),
    /// Each place had the file of the same index, before they were swapped.
    Exchange([Place<'a>; 2], [Identity; 2], Likeness),
    /// An empty directory or a link may have been made under this made-up name.
    Scratch(Place<'a>),
    /// Undoes nothing: the transaction has the file there, or if there is none the name.
    Lock(Place<'a>, Option<Identity>),
    Paged(Paged<'a>),
}

impl Value<'_> {
    /// Whether undoing `older` leaves nothing for this record, which comes straight after it on the
    /// same inode, to do.
    pub fn is_covered_by(&self, older: &Inverse<'_>) -> bool {
        let older = match older {
            Inverse::Value(older) if older.identity.is(&self.identity) => older,
            // Not after an exchange: its files must stay as its `Likeness` describes them.
            Inverse::Move(_, made) => {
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
            Self::Value(Value { place, .. }) | Self::Scratch(place) | Self::Lock(place, _) => {
                from_ref(place)
            }
            Self::Move(places, _) | Self::Exchange(places, ..) => places,
            Self::Paged(paged) => from_ref(&paged.place),
        }
    }

    pub fn identities(&self) -> &[Identity] {
        match self {
            Self::Share(_) | Self::Scratch(_) => &[],
            Self::Value(Value { identity, .. }) | Self::Move(_, identity) => from_ref(identity),
            Self::Exchange(_, identities, _) => identities,
            Self::Lock(_, identity) => identity.as_slice(),
            Self::Paged(paged) => from_ref(&paged.identity),
        }
    }

    pub fn parts_mut(&mut self) -> (&mut [Place<'a>], &mut [Identity]) {
        match self {
            Self::Share(_) => (&mut [], &mut []),
            Self::Scratch(place) => (from_mut(place), &mut []),
            Self::Value(Value { place, identity, .. }) => (from_mut(place), from_mut(identity)),
            Self::Move(places, identity) => (places, from_mut(identity)),
            Self::Exchange(places, identities, _) => (places, identities),
            Self::Lock(place, identity) => (from_mut(place), identity.as_mut_slice()),
            Self::Paged(Paged { place, identity, .. }) => (from_mut(place), from_mut(identity)),
        }
    }

    /// The path that a person knows it by.
    pub fn path(&self) -> &'a [u8] {
        match *self {
            Self::Share(path) => path,
            Self::Paged(paged) => paged.place.path,
            Self::Value(Value { place, .. }) | Self::Scratch(place) | Self::Lock(place, _) => {
                place.path
            }
            Self::Move([from, to], _) | Self::Exchange([from, to], ..) => {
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
        self.identities().first().is_some_and(|identity| identity.is_directory)
    }

    /// Whether it stands for the newer records beneath a directory, or on the pages of a file.
    pub fn is_share(&self) -> bool {
        matches!(self, Self::Share(_) | Self::Paged(Paged { part: Part::Share | Part::Duty, .. }))
    }

    /// The key of its file, if that is paged.
    pub fn paged_file(&self) -> Option<u64> {
        if let Self::Paged(paged) = self { Some(paged.file_key) } else { None }
    }

    /// Whether another record on the same key, or beneath it, must wait until this one is durable.
    pub fn needs_order(&self) -> bool {
        match self {
            Self::Paged(paged) => matches!(paged.part, Part::Duty),
            Self::Share(_) | Self::Value(_) | Self::Lock(..) => self.is_about_directory(),
            _ => true,
        }
    }

    pub fn contents(&self) -> Option<Contents<'a>> {
        if let Self::Value(value) = self { value.contents } else { None }
    }

    /// Whether its record has the keys of its names, and not only those of its files.
    pub fn takes_names(&self) -> bool {
        !matches!(self, Self::Share(_) | Self::Value(_) | Self::Lock(_, Some(_)) | Self::Paged(_))
    }

    /// Where its undo leaves a file that the transaction had made.
    pub fn litter(&self) -> Option<&Place<'a>> {
        self.places().first().filter(|place| place.is_in_hold())
    }

    /// The file or tree that it moves in from the hold, if the transaction made that.
    pub fn placed(&self) -> Option<&Identity> {
        self.litter().and(self.identities().first()).filter(|placed| placed.is_new)
    }

    /// Whether it replaces a file that the transaction had just placed there. Such a record leaves
    /// the name's key to the first of the run, and takes the old file's successor key in its stead.
    pub fn replaces_again(&self) -> bool {
        matches!(self, Self::Exchange(_, [_, displaced], _) if displaced.is_new)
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
            Self::Lock(..) => "lock",
            Self::Paged(Paged { part: Part::Duty, .. }) => "guard",
            Self::Paged(Paged { part: Part::Share, .. }) => "share",
            Self::Paged(Paged { part: Part::Size { .. }, .. }) => "size",
            Self::Paged(Paged { part: Part::Image(_), .. }) => "page",
        }
    }
}

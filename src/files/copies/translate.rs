//! Finding, in a copy of the root, the files that each pending record speaks of.
//!
//! Each chain is undone in the mind, newest record first, so that every record's paths lead to the
//! files that they led to when it was written. Nothing is changed. Which name exists says whether a
//! move was made. Both names of an exchange exist either way, so its record carries a `Likeness`.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::Arc;
use std::vec::Vec;

use static_assertions::assert_eq_size;
use xxhash_rust::xxh3::Xxh3Default;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::ErrorKind;
use crate::files::pages::record::Paged;
use crate::files::paths::directories::{Directories, Directory};
use crate::files::paths::keys;
use crate::files::records::inverse::{Identity, Inverse, Likeness, Place};
use crate::files::records::payload;
use crate::files::root::Root;
use crate::files::undo::detours::Detours;
use crate::os::disk::{Errno, FileType, Io, Open, Stat};
use crate::os::error::{Error, Result};
use crate::os::file::File;
use crate::os::memory;
use crate::store::face::{Family, Leasing, Need, waited_too_long};
use crate::undo::Record;

/// One record's numbers in this copy. Those of a file that was not found are the record's own.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Translation {
    pub position: u64,
    pub xid: u64,
    /// Each key here, or 0, and the record's own.
    pub keys: [[u64; 2]; 4],
    parent_inodes: [u64; 2],
    identities: [[u64; 3]; 2],
    is_ambiguous: u64,
}

assert_eq_size!(Translation, [u8; 152]);

impl Translation {
    pub fn apply(&self, inverse: &mut Inverse<'_>) -> Result<()> {
        let (places, identities) = inverse.parts_mut();
        for (place, parent_inode) in places.iter_mut().zip(self.parent_inodes) {
            place.parent_inode = parent_inode;
        }
        for (identity, numbers) in identities.iter_mut().zip(self.identities) {
            *identity = identity.with_numbers(numbers);
        }
        let cause = "in this copy of the root, the two files of an exchange cannot be told apart";
        if self.is_ambiguous == 0 { Ok(()) } else { Err(Error::new(ErrorKind::Unrestored, cause)) }
    }
}

pub(super) fn translate(root: &Root) -> Result<Vec<Translation>> {
    let mut translations = Vec::new();
    for xid in root.store.unattended()? {
        let lease = match root.store.lease(xid, Need::Key, true)? {
            Leasing::Held(lease) => Some(lease),
            Leasing::Busy => return Err(waited_too_long()),
            // A prepared transaction gives no lease.
            Leasing::Gone => None,
        };
        let mut tree = Tree { root, directories: Directories::default(), moved: HashMap::new() };
        let mut newer_keys = HashMap::new();
        let (head, mut buffer) = (root.store.head_if_cut_short(xid)?, Vec::new());
        let mut newest = |key| match &lease {
            Some(lease) => lease.newest(key),
            None => (root.store.reader(xid).on_key(key, Family::Files, false, &mut buffer))
                .map(|record| record.map_or(0, |record| record.position())),
        };
        let detours = head.map(|head| Detours::load(root, xid, head));
        let detours = detours.transpose()?.unwrap_or_default();
        root.store.reader(xid).walk(&[Family::Files], |_, record| {
            let mut is_pending = head.is_none();
            for &key in record.keys() {
                is_pending = is_pending || newest(key)? >= record.position();
            }
            let mut inverse = payload::decode(record)?;
            if is_pending && !detours.voids(record.position(), &inverse) {
                tree.directories.redirects = detours.redirects(record.position());
                if let (Inverse::Exchange(.., likeness), Some(_)) =
                    (&mut inverse, detours.last_replacement(record.position()))
                {
                    likeness.first_contents = 0;
                }
                memory::grow(&mut translations, 1)?;
                memory::grow_map(&mut newer_keys, record.keys().len())?;
                memory::grow_map(&mut tree.moved, 2)?;
                if translations.len() % 16 == 0 {
                    memory::ask(0)?;
                }
                // Rounds finish a move before the next record on its keys, and undo it after.
                let mut keys =
                    record.keys().iter().copied().chain(keys::of_successor(record, &inverse));
                let was_made = head.is_none() || keys.any(|key| newer_keys.contains_key(&key));
                let translation = tree.undo(record, &inverse, was_made).map_err(|errno| {
                    Error::io(errno, "looking for it in this copy").in_file(inverse.path())
                });
                translations.push(translation?);
                newer_keys.extend(record.keys().iter().map(|&key| (key, ())));
            }
            Ok(true)
        })?;
    }
    Ok(translations)
}

/// The root as it would be with the newer records undone.
struct Tree<'e> {
    root: &'e Root,
    directories: Directories,
    /// For a name in a directory, both as they really are: the real path of what it would hold.
    moved: HashMap<Vec<u8>, Option<Vec<u8>>>,
}

struct RealFile {
    parent: Arc<Directory>,
    name: Vec<u8>,
    stat: Stat,
    identity: Identity,
}

/// What cannot be reached is left untranslated, for its undo to report.
fn if_reachable<T>(result: Io<T>) -> Io<Option<T>> {
    match result {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => Ok(None),
        result => result.map(Some),
    }
}

impl Tree<'_> {
    fn real_path(&self, path: &[u8]) -> Option<Vec<u8>> {
        let path = self.directories.redirected(path);
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(Vec::new(), |mut slot, name| {
            slot.extend((!slot.is_empty()).then_some(b'/').iter().chain(name));
            self.moved.get(&slot).cloned().unwrap_or(Some(slot))
        })
    }

    fn directory(&mut self, path: &[u8]) -> Io<Option<Arc<Directory>>> {
        let Some(real) = self.real_path(path) else { return Ok(None) };
        if_reachable(self.directories.walk(self.root, &real))
    }

    fn real_file(&mut self, path: &[u8]) -> Io<RealFile> {
        let (disk, (parent, name)) = (&*self.root.disk, Place { parent_inode: 0, path }.split());
        let parent = self.directories.walk(self.root, parent)?;
        let stat = self.root.lasting_stat(parent.fd, name, disk.stat(parent.fd, name)?)?;
        let identity = Identity::of(disk, parent.fd, name, &stat);
        Ok(RealFile { parent, name: name.to_vec(), stat, identity })
    }

    fn file(&mut self, path: &[u8]) -> Io<Option<RealFile>> {
        self.real_path(path).map_or(Ok(None), |real| if_reachable(self.real_file(&real)))
    }

    /// Takes one record back, and says what its files and keys are here.
    fn undo(
        &mut self,
        record: &Record<'_>,
        inverse: &Inverse<'_>,
        was_made: bool,
    ) -> Io<Translation> {
        let mut translation = Translation::new_zeroed();
        (translation.position, translation.xid) = (record.position(), record.xid());
        let moves_names = inverse.takes_names();
        let (mut slots, mut now, mut keys) = ([None, None], [None, None], Vec::new());
        for (at, place) in inverse.places().iter().enumerate() {
            let (path, name) = place.split();
            let parent = self.directory(path)?;
            translation.parent_inodes[at] =
                parent.as_ref().map_or(place.parent_inode, |parent| parent.inode);
            if moves_names && !place.is_in_hold() && !inverse.replaces_again() {
                keys.push(parent.as_ref().map_or(0, |parent| keys::name(parent.key, name)));
            }
            slots[at] = parent.filter(|_| moves_names).map(|parent| parent.path_of(name));
            now[at] = self.file(place.path)?;
        }
        let before = match (inverse, now) {
            (Inverse::Value(_) | Inverse::Lock(..) | Inverse::Paged(_), now) => now,
            (Inverse::Move(..), [Some(moved), None] | [None, Some(moved)]) => [Some(moved), None],
            (Inverse::Exchange(_, were, likeness), [Some(first), Some(second)]) => {
                let verdict = match was_made {
                    true => Ordering::Greater,
                    false => self.compare([&first, &second], were, likeness)?,
                };
                translation.is_ambiguous = verdict.is_eq().into();
                if verdict.is_lt() { [first, second] } else { [second, first] }.map(Some)
            }
            // A power cut can keep the record of a new file, and lose the file.
            (Inverse::Exchange(_, _, likeness), [None, Some(second)]) if !was_made => {
                let resemblance = likeness.resemblance(&second.stat);
                let is_displaced = resemblance == Likeness::EXACT
                    || (resemblance > 0 && !self.holds(&second, likeness.first_contents)?);
                [None, is_displaced.then_some(second)]
            }
            _ => [None, None],
        };
        for (slot, file) in slots.into_iter().zip(&before) {
            let real = file.as_ref().map(|file| file.parent.path_of(&file.name));
            self.moved.extend(slot.map(|slot| (slot, real)));
        }
        for (at, (identity, file)) in inverse.identities().iter().zip(before).enumerate() {
            let file = file.filter(|file| file.identity.is_directory == identity.is_directory);
            keys.push(file.as_ref().map_or(0, |file| keys::inode(self.root, &file.stat)));
            translation.identities[at] = file.map_or(*identity, |file| file.identity).numbers();
        }
        if let Inverse::Share(path) = inverse {
            keys.extend(self.directory(path)?.map(|shared| keys::share(shared.key, record.xid())));
        }
        if let (Inverse::Paged(paged), &[file_key @ 1..=u64::MAX]) = (inverse, &keys[..]) {
            keys = keys::paged(&Paged { file_key, ..*paged }, record.xid()).to_vec();
        }
        if inverse.replaces_again() {
            keys.truncate(1);
        }
        // A record lists the keys of its names and then those of its files, each in order.
        for (pair, (here, &own)) in
            translation.keys.iter_mut().zip(keys.into_iter().zip(record.keys()))
        {
            *pair = [here, own];
        }
        Ok(translation)
    }

    /// `Greater` if the first file is the one that an exchange displaces, so that it was made.
    fn compare(
        &self,
        files: [&RealFile; 2],
        [placed, displaced]: &[Identity; 2],
        likeness: &Likeness,
    ) -> Io<Ordering> {
        let contents = likeness.first_contents;
        let is_placed = [self.holds(files[0], contents)?, self.holds(files[1], contents)?];
        // A snapshot keeps inodes and birth times.
        let is_same = |file: &RealFile| file.stat.born != 0 && displaced.may_be(&file.stat);
        let evidence = |at: usize| {
            (is_same(files[at]), is_placed[1 - at], likeness.resemblance(&files[at].stat))
        };
        // A new file takes after the old one. With the same contents and time, either will do.
        let are_alike = placed.is_new && is_placed[0];
        Ok(evidence(0).cmp(&evidence(1)).then(are_alike.cmp(&false)))
    }

    fn holds(&self, file: &RealFile, contents_hash: u64) -> Io<bool> {
        let disk = &self.root.disk;
        let opened = (file.stat.file_type == FileType::Regular && contents_hash != 0)
            .then(|| File::open(disk, file.parent.fd, &file.name, Open::Read));
        let Some(opened) = opened.map_or(Ok(None), if_reachable)? else { return Ok(false) };
        let (mut hash, mut buffer, mut offset) = (Xxh3Default::new(), std::vec![0; 1 << 16], 0);
        while let count @ 1.. = disk.read(opened.fd, offset, &mut buffer)? {
            hash.update(&buffer[..count]);
            offset += count as u64;
        }
        Ok(hash.digest() == contents_hash)
    }
}

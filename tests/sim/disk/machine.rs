//! The file system's state, and what a crash leaves of it.
//!
//! 1. A name operation is atomic. It survives a power cut only with the earlier ones that it needs.
//! 2. An inode's attributes survive as they were at some moment since their last sync.
//! 3. Syncing a file does not make its name durable, nor does syncing a directory its files.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use rescind::store::disk::{Errno, Fd, FileType, Io};

use super::contents::Contents;

/// An inode's identity, which unlike its number is never reused.
pub type Id = u64;
pub const ROOT: Id = 1;
/// The nanoseconds that a restart or a copy takes.
const PAUSE: u32 = 1_000_001;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: (i64, u32),
    pub changed: u64,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

type Entries = Arc<BTreeMap<Vec<u8>, Id>>;

pub struct Inode {
    pub file_type: FileType,
    pub number: u64,
    pub born: u64,
    /// How many names it has.
    pub links: u32,
    /// Writing it back has failed, and no sync of its own has said so yet.
    pub has_error: bool,
    /// The durable version, then the unsynced ones.
    pub versions: Vec<Attributes>,
    pub contents: Contents,
    pub entries: Entries,
    durable_entries: Entries,
}

impl Inode {
    pub fn attributes(&self) -> &Attributes {
        self.versions.last().unwrap()
    }
}

/// A directory, a name in it, and what the name comes to mean.
pub type Edit = (Id, Vec<u8>, Option<Id>);

#[derive(Clone)]
struct Naming {
    serial: u64,
    edits: Vec<Edit>,
    /// The inodes that gained or lost a name, with their numbers.
    inodes: Vec<(Id, u64)>,
    needs: Vec<u64>,
}

/// What the kernel will not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kernel {
    /// As before Linux 6.8.
    pub reuses_mount_ids: bool,
    pub hides_boot_id: bool,
}

#[derive(Default)]
pub struct Machine {
    pub kernel: Kernel,
    /// How many times the file system has been mounted again.
    pub mounts: u64,
    pub inodes: BTreeMap<Id, Inode>,
    pub descriptors: BTreeMap<Fd, Id>,
    pub locks: Vec<(Fd, u64)>,
    pub boot: u64,
    /// How many times the root has been copied.
    pub copies: u64,
    /// The clock's seconds, which the test moves, and its nanoseconds, which each change does.
    pub now: i64,
    ticks: u32,
    pub boot_time: u64,
    namings: Vec<Naming>,
    serial: u64,
}

fn edit(entries: &mut Entries, name: &[u8], target: Option<Id>) -> Option<Id> {
    let entries = Arc::make_mut(entries);
    match target {
        Some(id) => entries.insert(name.to_vec(), id),
        None => entries.remove(name),
    }
}

impl Machine {
    pub fn new() -> Self {
        let mut machine = Self { boot_time: 1, ticks: PAUSE, ..Self::default() };
        machine.make(FileType::Directory, 0o755, b"");
        machine
    }

    pub fn inode(&mut self, id: Id) -> &mut Inode {
        self.inodes.get_mut(&id).unwrap()
    }

    pub fn time(&self) -> u64 {
        self.now as u64 * 1_000_000_000 + u64::from(self.ticks)
    }

    /// Starts a new version of an inode's attributes. `writes` if its bytes change too.
    pub fn change(&mut self, id: Id, writes: bool) -> &mut Attributes {
        self.ticks += 1002;
        let (changed, now) = (self.time(), (self.now, self.ticks));
        let versions = &mut self.inode(id).versions;
        let last = versions.last().unwrap().clone();
        versions.push(Attributes {
            changed,
            modified: if writes { now } else { last.modified },
            ..last
        });
        versions.last_mut().unwrap()
    }

    pub fn find(&self, dir: Fd, name: &[u8]) -> Io<Id> {
        let id = *self.descriptors.get(&dir).expect("a closed descriptor was used");
        assert!(!name.contains(&b'/'), "a name is one component");
        match (name, &self.inodes[&id]) {
            (b"", _) => Ok(id),
            (_, inode) if inode.file_type != FileType::Directory => Err(Errno::NOTDIR),
            (b".", _) => Ok(id),
            (b"..", _) => self.parent(id).ok_or(Errno::NOENT),
            _ if name.len() > 255 => Err(Errno::NAMETOOLONG),
            (_, inode) => inode.entries.get(name).copied().ok_or(Errno::NOENT),
        }
    }

    pub fn parent(&self, id: Id) -> Option<Id> {
        self.inodes
            .iter()
            .find(|(_, inode)| inode.entries.values().any(|&child| child == id))
            .map(|(&dir, _)| dir)
    }

    pub fn ancestry(&self, id: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(id), |&id| self.parent(id))
    }

    /// Makes an inode with no name, and with the lowest number that is free.
    pub fn make(&mut self, file_type: FileType, mode: u32, bytes: &[u8]) -> Id {
        let named = self.inodes.values().flat_map(|inode| inode.entries.values());
        let mut used: Vec<u64> =
            named.chain(self.descriptors.values()).map(|id| self.inodes[id].number).collect();
        used.extend(self.inodes.get(&ROOT).map(|root| root.number));
        let number = (2..).find(|number| !used.contains(number)).unwrap();
        self.ticks += 1002;
        let (modified, changed) = ((self.now, self.ticks), self.time());
        let versions = vec![Attributes { mode, modified, changed, ..Attributes::default() }];
        // The clock is too coarse to tell apart two files that had one number.
        let (born, links, has_error) = (changed & !0x1FFFF, 0, false);
        let (contents, entries, durable_entries) =
            (Contents::new(bytes.to_vec()), Entries::default(), Entries::default());
        self.serial += 1;
        self.inodes.insert(
            self.serial,
            Inode {
                file_type,
                number,
                born,
                links,
                has_error,
                versions,
                contents,
                entries,
                durable_entries,
            },
        );
        self.serial
    }

    /// Makes the edits as one operation.
    pub fn name(&mut self, edits: Vec<Edit>) {
        // A move needs the directories that it joins to be where it found them.
        let is_move = edits.len() > 1;
        let places: Vec<Id> =
            edits.iter().filter(|_| is_move).flat_map(|edit| self.ancestry(edit.0)).collect();
        let mut inodes = Vec::new();
        for (dir, name, target) in &edits {
            let before = edit(&mut self.inode(*dir).entries, name, *target);
            for (id, gain) in [(before, -1), (*target, 1)] {
                let Some(id) = id else { continue };
                self.inode(id).links = self.inodes[&id].links.wrapping_add_signed(gain);
                self.change(id, false);
            }
            inodes
                .extend(before.into_iter().chain(*target).map(|id| (id, self.inodes[&id].number)));
        }
        let removed = (!is_move && edits[0].2.is_none()).then(|| inodes[0].0);
        let is_needed = |earlier: &&Naming| {
            let same_name = |old: &Edit| edits.iter().any(|new| (new.0, &new.1) == (old.0, &old.1));
            let freed_number =
                |old: &(Id, u64)| inodes.iter().any(|new| new.1 == old.1 && new.0 != old.0);
            earlier.edits.iter().any(|old| same_name(old) || removed == Some(old.0))
                || earlier.inodes.iter().any(|old| freed_number(old) || places.contains(&old.0))
        };
        let needs = self.namings.iter().filter(is_needed).map(|earlier| earlier.serial).collect();
        self.serial += 1;
        self.namings.push(Naming { serial: self.serial, edits, inodes, needs });
    }

    /// Makes durable the operations in one directory, or in all, and those that they need.
    pub fn sync_names(&mut self, dir: Option<Id>) {
        let mut wanted = Vec::new();
        for naming in self.namings.iter().rev() {
            if wanted.contains(&naming.serial)
                || naming.edits.iter().any(|edit| dir.is_none_or(|dir| dir == edit.0))
            {
                wanted.push(naming.serial);
                wanted.extend(&naming.needs);
            }
        }
        for naming in self.namings.extract_if(.., |naming| wanted.contains(&naming.serial)) {
            for (dir, name, target) in naming.edits {
                edit(&mut self.inodes.get_mut(&dir).unwrap().durable_entries, &name, target);
            }
        }
    }

    pub fn sync_attributes(&mut self, id: Id) {
        let versions = &mut self.inode(id).versions;
        versions.drain(..versions.len() - 1);
    }

    /// Every process dies, and the cache stays.
    pub fn after_kill(&mut self) -> Self {
        let mut inodes = BTreeMap::new();
        let mut waiting = vec![ROOT];
        for naming in &self.namings {
            waiting.extend(
                naming
                    .inodes
                    .iter()
                    .map(|inode| inode.0)
                    .chain(naming.edits.iter().map(|edit| edit.0)),
            );
        }
        while let Some(id) = waiting.pop() {
            inodes.entry(id).or_insert_with(|| {
                let old = self.inode(id);
                waiting.extend(old.entries.values().chain(old.durable_entries.values()));
                let (entries, durable_entries) = (old.entries.clone(), old.durable_entries.clone());
                // A write that failed unnoticed is tried again, so that a recovery meets no error.
                let mut contents = old.contents.after_kill();
                if old.has_error {
                    let bytes = contents.bytes().to_vec();
                    contents.write(0, &bytes);
                }
                Inode {
                    versions: old.versions.clone(),
                    has_error: false,
                    contents,
                    entries,
                    durable_entries,
                    ..*old
                }
            });
        }
        Self {
            inodes,
            namings: self.namings.clone(),
            kernel: self.kernel,
            mounts: self.mounts,
            boot: self.boot,
            copies: self.copies,
            now: self.now,
            ticks: self.ticks,
            boot_time: self.boot_time,
            serial: self.serial,
            ..Self::default()
        }
    }

    pub fn on_boot_of(self, other: &Self) -> Self {
        Self { boot: other.boot, boot_time: other.boot_time, ..self }
    }

    /// Every file gets a new identity, and often the number that another had.
    pub fn renumber(&mut self) {
        self.copies += 1;
        self.ticks += PAUSE;
        let now = self.time();
        for inode in self.inodes.values_mut() {
            (inode.number, inode.born) = (inode.number + 1, now);
            inode.versions.iter_mut().for_each(|version| version.changed = now);
        }
    }

    pub fn after_power_cut(&mut self, rng: &mut Rng) -> Self {
        let draw = |rng: &mut Rng| [0.0, 0.2, 0.5, 0.5, 0.9, 1.0][rng.usize(..6)];
        let (chance, mut lost) = (draw(rng), Vec::new());
        let mut edits = Vec::new();
        for naming in &self.namings {
            match rng.f32() < chance && !naming.needs.iter().any(|need| lost.contains(need)) {
                true => edits.extend(&naming.edits),
                false => lost.push(naming.serial),
            }
        }
        let (mut inodes, mut waiting) = (BTreeMap::new(), vec![ROOT]);
        while let Some(id) = waiting.pop() {
            inodes
                .entry(id)
                .or_insert_with(|| {
                    let old = self.inodes.get_mut(&id).unwrap();
                    let mut entries = old.durable_entries.clone();
                    for (_, name, target) in edits.iter().filter(|edit| edit.0 == id) {
                        edit(&mut entries, name, *target);
                    }
                    waiting.extend(entries.values());
                    let (versions, chance) =
                        (vec![old.versions[rng.usize(..old.versions.len())].clone()], draw(rng));
                    let contents = old.contents.after_power_cut(rng, chance);
                    let (durable_entries, links, has_error) = (entries.clone(), 0, false);
                    Inode { versions, contents, durable_entries, entries, links, has_error, ..*old }
                })
                .links += 1;
        }
        Self {
            inodes,
            kernel: self.kernel,
            mounts: self.mounts + 1,
            boot: self.boot + 1,
            copies: self.copies,
            now: self.now,
            ticks: self.ticks + PAUSE,
            boot_time: self.time() + u64::from(PAUSE),
            serial: self.serial,
            ..Self::default()
        }
    }
}

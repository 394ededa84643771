//! Knowing whether the root is a copy, and what its records mean there.
//!
//! Records know files by inode, and a copy has new ones. The file `origin-*` is named after the
//! log's own identity. If that has changed, the pending records are translated once, and the
//! translations are kept in a file of the new name.
//! 1. Nothing beneath the root is changed or settled until [`load`] has returned.
//! 2. The old name goes only when the new one is durable.

use std::string::String;
use std::sync::Arc;
use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::{FromZeros, IntoBytes};

use super::inverse::Identity;
use super::open::Files;
use super::translate::{Translation, translate};
use crate::store::Result;
use crate::store::disk::{Change, Fd, File, Open, Reach};
use crate::store::engine::Engine;
use crate::store::error::Doing;
use crate::store::owners::Owner;
use crate::store::shared::Family;

const PREFIX: &str = "origin-";
const SCRATCH: &str = "origin.new";
/// Seeds the checksum. Change it with `Translation`, and older files are made again.
const LAYOUT: u64 = 1;

/// Empty unless the root was copied with file operations unfinished.
pub(super) struct Translations {
    /// By position.
    records: Vec<Translation>,
    /// A key here, a transaction, and the key that its records name. Sorted.
    keys: Vec<[u64; 3]>,
}

impl Translations {
    fn new(mut records: Vec<Translation>) -> Self {
        records.sort_unstable_by_key(|record| record.position);
        let mut keys: Vec<_> = (records.iter())
            .flat_map(|record| record.keys.map(|[here, former]| [here, record.xid, former]))
            .filter(|&[here, ..]| here != 0)
            .collect();
        keys.sort_unstable();
        keys.dedup();
        Self { records, keys }
    }

    pub fn of(&self, position: u64) -> Option<&Translation> {
        let at = self.records.binary_search_by_key(&position, |record| record.position);
        at.ok().map(|at| &self.records[at])
    }
}

/// The transaction with a pending record on a key, and the key as that record names it.
pub(super) fn owner(engine: &Engine, key: u64) -> Result<Option<(Owner, u64)>> {
    let keys = Files::of(engine).translations.get().map_or(&[][..], |loaded| &loaded.keys);
    let first = keys.partition_point(|&[here, ..]| here < key);
    for &[_, xid, former] in keys[first..].iter().take_while(|&&[here, ..]| here == key) {
        if let Some(owner) = engine.owner(former, Family::Files)?.filter(|owner| owner.xid == xid) {
            return Ok(Some((owner, former)));
        }
    }
    Ok(engine.owner(key, Family::Files)?.map(|owner| (owner, key)))
}

/// The caller holds neither the files' mutex nor a lease.
#[inline]
pub(super) fn load(engine: &Arc<Engine>) -> Result<&Translations> {
    let loaded = &Files::of(engine).translations;
    if let Some(translations) = loaded.get() {
        return Ok(translations);
    }
    engine.check_writable()?;
    let _one_at_a_time = engine.control().files.lock()?;
    let translations = Translations::new(read_or_translate(engine)?);
    Ok(loaded.get_or_init(|| translations))
}

/// Says that the store is where it was made. The caller syncs its directory.
pub(super) fn record(engine: &Engine) -> Result<()> {
    let name = name_of(&identity_of_log(engine)?);
    File::open(&engine.disk, engine.home.fd, name.as_bytes(), Open::Create)
        .doing("making", &name)?;
    Ok(())
}

#[cold]
fn read_or_translate(engine: &Arc<Engine>) -> Result<Vec<Translation>> {
    let (here, mut own, mut former) = (identity_of_log(engine)?, None, Vec::new());
    let mut visit = |name: &[u8]| {
        match identity_in(name) {
            Some(named) if named.is(&here) => own = Some(name_of(&named)),
            named => former.extend(named.as_ref().map(name_of)),
        }
        true
    };
    engine.disk.list(engine.home.fd, b"", &mut visit).doing("listing", "")?;
    let records = match &own {
        Some(name) => match read(engine, name)? {
            Some(records) if former.is_empty() => return Ok(records),
            Some(records) => records,
            None => write(engine, name, Change::ExchangeWith)?,
        },
        // With no sign of a copy, a file that differs may be another program's.
        None if former.is_empty() => record(engine).map(|()| Vec::new())?,
        None => write(engine, &name_of(&here), Change::MoveFrom)?,
    };
    sync(engine, &engine.home)?;
    for name in former {
        let removed = engine.disk.change(engine.home.fd, name.as_bytes(), Change::Unlink);
        removed.doing("removing", &name)?;
    }
    Ok(records)
}

fn identity_of_log(engine: &Engine) -> Result<Identity> {
    let stat = engine.disk.stat(engine.home.fd, b"log").doing("reading", "log")?;
    Ok(Identity::of(&*engine.disk, engine.home.fd, b"log", &stat))
}

fn name_of(identity: &Identity) -> String {
    let [inode, born, generation] = identity.numbers();
    std::format!("{PREFIX}{inode}-{born}-{generation}")
}

fn identity_in(name: &[u8]) -> Option<Identity> {
    let numbers = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.split('-');
    let numbers: Vec<u64> = numbers.map(str::parse).collect::<Result<_, _>>().ok()?;
    let identity = Identity::default().with_numbers(numbers.try_into().ok()?);
    (name_of(&identity).as_bytes() == name).then_some(identity)
}

fn sync(engine: &Engine, file: &File) -> Result<()> {
    if engine.is_power { engine.sync(file.fd, Reach::Inode) } else { Ok(()) }
}

/// `None` if the file is damaged or has another layout. Empties it once its transactions have ended.
fn read(engine: &Engine, name: &str) -> Result<Option<Vec<Translation>>> {
    let (disk, home) = (&engine.disk, engine.home.fd);
    let size_bytes = disk.stat(home, name.as_bytes()).doing("reading", name)?.size_bytes as usize;
    if size_bytes == 0 {
        return Ok(Some(Vec::new()));
    }
    let file = File::open(disk, home, name.as_bytes(), Open::ReadWrite).doing("opening", name)?;
    let mut records = std::vec![Translation::new_zeroed(); size_bytes / size_of::<Translation>()];
    let mut checksum = 0u64;
    disk.read(file.fd, 0, checksum.as_mut_bytes()).doing("reading", name)?;
    disk.read(file.fd, 8, records.as_mut_bytes()).doing("reading", name)?;
    if checksum != xxh3_64_with_seed(records.as_bytes(), LAYOUT) {
        return Ok(None);
    }
    let mut unfinished = engine.unfinished()?;
    unfinished.sort_unstable();
    records.retain(|record| unfinished.binary_search(&record.xid).is_ok());
    if records.is_empty() {
        disk.set_size(file.fd, 0).doing("emptying", name)?;
    }
    Ok(Some(records))
}

/// Translates the records, and has `put` give their file its name.
fn write(
    engine: &Arc<Engine>,
    name: &str,
    put: fn(Fd, &'static [u8]) -> Change<'static>,
) -> Result<Vec<Translation>> {
    let (disk, home, records) = (&engine.disk, engine.home.fd, translate(engine)?);
    let file = File::open(disk, home, SCRATCH.as_bytes(), Open::Create).doing("making", SCRATCH)?;
    disk.set_size(file.fd, 0).doing("emptying", SCRATCH)?;
    if !records.is_empty() {
        let checksum = xxh3_64_with_seed(records.as_bytes(), LAYOUT);
        disk.write(file.fd, 0, checksum.as_bytes()).doing("writing", SCRATCH)?;
        disk.write(file.fd, 8, records.as_bytes()).doing("writing", SCRATCH)?;
    }
    sync(engine, &file)?;
    disk.change(home, name.as_bytes(), put(home, SCRATCH.as_bytes())).doing("making", name)?;
    Ok(records)
}

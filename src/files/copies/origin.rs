//! Knowing whether the root is a copy, and what its records mean there.
//!
//! Records know files by inode, and a copy has new ones. The file `origin-*` is named after the
//! log's own identity. If that has changed, the pending records are translated once, and the
//! translations are kept in a file of the new name.
//! 1. Nothing beneath the root is changed or settled but through a [`Site`].
//! 2. The old name goes only when the new one is durable.

use std::string::String;
use std::sync::{Mutex, OnceLock};
use std::vec::Vec;

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::{FromZeros, IntoBytes};

use super::translate::{Translation, translate};
use crate::files::records::inverse::Identity;
use crate::files::root::Root;
use crate::files::side_file::SideFile;
use crate::os::disk::{Change, Open};
use crate::os::error::{Doing, Result};
use crate::os::{locked, memory};
use crate::store::face::Owner;

const PREFIX: &str = "origin-";
/// Seeds the checksum. Change it with `Translation`, and older files are made again.
const LAYOUT: u64 = 1;

/// Empty unless the root was copied with file operations unfinished.
struct Translations {
    /// By position.
    records: Vec<Translation>,
    /// A key here, a transaction, and the key that its records name. Sorted.
    keys: Vec<[u64; 3]>,
}

impl Translations {
    fn new(mut records: Vec<Translation>) -> Result<Self> {
        records.sort_unstable_by_key(|record| record.position);
        let pairs = records
            .iter()
            .flat_map(|record| record.keys.map(|[here, former]| [here, record.xid, former]));
        let (pairs, mut keys) = (pairs.filter(|&[here, ..]| here != 0), Vec::new());
        memory::grow(&mut keys, pairs.clone().count())?;
        keys.extend(pairs);
        keys.sort_unstable();
        keys.dedup();
        Ok(Self { records, keys })
    }
}

/// A root in which every pending record's files are known.
#[derive(Clone, Copy)]
pub(crate) struct Site<'r> {
    pub root: &'r Root,
    translations: &'r Translations,
}

impl Site<'_> {
    pub fn translation(&self, position: u64) -> Option<&Translation> {
        let records = &self.translations.records;
        records
            .binary_search_by_key(&position, |record| record.position)
            .ok()
            .map(|at| &records[at])
    }

    /// The transaction with a pending record on a key, and the key as that record names it.
    pub fn owner(&self, key: u64, asker: Option<u64>) -> Result<Option<(Owner, u64)>> {
        let (store, keys) = (&self.root.store, &self.translations.keys);
        let first = keys.partition_point(|&[here, ..]| here < key);
        for &[_, xid, former] in keys[first..].iter().take_while(|&&[here, ..]| here == key) {
            if let Some(owner) = store.owner(former, asker)?.filter(|owner| owner.xid == xid) {
                return Ok(Some((owner, former)));
            }
        }
        Ok(store.owner(key, asker)?.map(|owner| (owner, key)))
    }
}

#[derive(Default)]
pub(crate) struct Origin {
    translations: OnceLock<Translations>,
    loading: Mutex<()>,
}

impl Origin {
    /// The caller holds no lease.
    #[inline]
    pub fn load<'r>(&'r self, root: &'r Root) -> Result<Site<'r>> {
        let translations = self.translations.get().map_or_else(|| self.load_first(root), Ok)?;
        Ok(Site { root, translations })
    }

    #[cold]
    fn load_first(&self, root: &Root) -> Result<&Translations> {
        root.store.check_writable()?;
        let _one_thread = locked(&self.loading);
        if let Some(translations) = self.translations.get() {
            return Ok(translations);
        }
        let translations = Translations::new(root.store.exclusively(|| read_or_translate(root))?)?;
        Ok(self.translations.get_or_init(|| translations))
    }
}

fn read_or_translate(root: &Root) -> Result<Vec<Translation>> {
    let (here, mut own, mut former) = (identity_of_log(root)?, None, Vec::new());
    root.store.home().list(|name| match identity_in(name) {
        Some(named) if named.is(&here) => own = Some(name_of(&named)),
        named => former.extend(named.as_ref().map(name_of)),
    })?;
    let (is_named, name) = (own.is_some(), own.unwrap_or_else(|| name_of(&here)));
    let file = SideFile::at(root, root.home.0, name.as_bytes());
    let records = match if is_named { read(root, &file)? } else { None } {
        Some(records) => records,
        // The store is new. Or with no sign of a copy, a file that differs may be another program's.
        None if !is_named && former.is_empty() => write(&file, Vec::new())?,
        None => write(&file, translate(root)?)?,
    };
    for name in former {
        root.disk.change(root.home.0, name.as_bytes(), Change::Unlink).doing("removing", &name)?;
    }
    Ok(records)
}

fn identity_of_log(root: &Root) -> Result<Identity> {
    let stat = root.disk.stat(root.home.0, b"log").doing("reading", "log")?;
    Ok(Identity::of(&*root.disk, root.home.0, b"log", &stat))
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

/// `None` if the file is damaged or has another layout. Empties it once its transactions have ended.
fn read(root: &Root, file: &SideFile<'_>) -> Result<Option<Vec<Translation>>> {
    let bytes = file.read_durably()?;
    let Some((checksum, rest)) = bytes.split_first_chunk() else {
        return Ok(bytes.is_empty().then(Vec::new));
    };
    let mut records =
        memory::filled(Translation::new_zeroed(), rest.len() / size_of::<Translation>())?;
    if *checksum != checksum_of(rest) || rest.write_to(records.as_mut_bytes()).is_err() {
        return Ok(None);
    }
    let mut unfinished = root.store.unfinished()?;
    unfinished.sort_unstable();
    records.retain(|record| unfinished.binary_search(&record.xid).is_ok());
    if records.is_empty() {
        let _ = file.open(Open::Write).and_then(|file| file.set_size(0));
    }
    Ok(Some(records))
}

fn checksum_of(records: &[u8]) -> [u8; 8] {
    xxh3_64_with_seed(records, LAYOUT).to_le_bytes()
}

fn write(file: &SideFile<'_>, records: Vec<Translation>) -> Result<Vec<Translation>> {
    let parts = [&checksum_of(records.as_bytes()), records.as_bytes()];
    file.write_durably(if records.is_empty() { &[] } else { &parts }).map(|()| records)
}

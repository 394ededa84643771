//! The key index, kept in the file `index`: a header, then as many levels as have been needed.

use std::slice;

use super::engine::{Engine, Locked};
use super::error::{Doing, Error, Result, own_path};
use super::shared::Family;
use crate::ErrorKind;
use crate::undo::key_index::{Bucket, Covered, Hit, KeyIndex, Shape};

const FILE: &str = "index";
const HEADER_BYTES: usize = size_of::<Bucket>();
/// Room for some 4,000 million keys, more than the log can hold records.
pub(super) const MAX_LEVELS: u32 = 12;

impl Engine {
    #[inline]
    fn shape(&self) -> Shape {
        Shape {
            first_buckets: self.geometry.first_buckets as usize,
            growth_log2: 2,
            neighbours_log2: 2,
            seed: self.salt,
        }
    }

    pub(super) fn index_bytes(&self, levels: u32) -> u64 {
        (HEADER_BYTES + self.shape().buckets(levels) * size_of::<Bucket>()) as u64
    }

    fn index_header(&self) -> [u8; 16] {
        zerocopy::transmute!([*b"RSCDindx", self.salt.to_le_bytes()])
    }

    /// How many levels the file has; 0 if it is not this store's whole index.
    pub(super) fn sound_levels(&self) -> Result<u32> {
        let mut header = [0; 16];
        self.disk.read(self.index.fd, 0, &mut header).doing("reading", FILE)?;
        let size_bytes = self.index.size_bytes().doing("reading", FILE)?;
        let levels = (1..=MAX_LEVELS).take_while(|&levels| self.index_bytes(levels) <= size_bytes);
        Ok(if header == self.index_header() { levels.count() as u32 } else { 0 })
    }

    /// An index with no header is built again from the log by the next first open.
    pub(super) fn vouch_for_index(&self, sound: bool) -> Result<()> {
        let header = if sound { self.index_header() } else { [0; 16] };
        self.disk.write(self.index.fd, 0, &header).doing("writing", FILE)
    }

    #[cold]
    pub(super) fn index_damage(&self, error: crate::Error) -> Error {
        let offset = HEADER_BYTES as u64 + error.offset().unwrap_or(0);
        let mut cause = "the key index fails its check; delete it while the store is closed";
        if !self.is_inspecting && self.vouch_for_index(false).is_ok() {
            cause = "the key index fails its check; it is rebuilt once every process has closed the store";
        }
        Error::new(ErrorKind::Damaged, cause).in_file(own_path(FILE)).at(offset)
    }
}

impl Locked<'_> {
    #[inline]
    pub fn index(&mut self) -> KeyIndex<'_> {
        let base =
            self.views.index.as_ref().map_or(align_of::<Bucket>() as *mut u8, |index| index.base());
        // SAFETY: `map_index` mapped this many buckets, the chains are as in `Locked::chains`, both
        // are valid for any bytes, and the mutex makes them ours.
        let (buckets, chains) = unsafe {
            (
                slice::from_raw_parts_mut(
                    base.wrapping_add(HEADER_BYTES).cast(),
                    self.views.buckets,
                ),
                slice::from_raw_parts_mut(self.first_chain(), 2 * self.state.slots_in_use as usize),
            )
        };
        KeyIndex {
            buckets,
            chains,
            shape: self.engine.shape(),
            levels: self.views.levels,
            depth: &mut self.state.depth,
            // With no power cut to fear, every entry may be replaced.
            covered: if self.engine.is_power { self.state.covered } else { Covered::default() },
        }
    }

    /// The newest pending record on a key, whoever wrote it.
    #[inline]
    pub fn find(&mut self, key: u64, family: Family) -> Result<Option<Hit>> {
        let engine = self.engine;
        self.index()
            .find(key, |chain| chain % 2 == family as usize)
            .map_err(|error| engine.index_damage(error))
    }

    pub fn map_index(&mut self) -> Result<()> {
        let (engine, levels) = (self.engine, self.state.levels);
        let mapped = self.views.index.as_ref().map_or(0, |index| index.size_bytes as u64);
        if mapped < engine.index_bytes(levels) {
            // With room to grow, since a new mapping faults every page in again.
            let roomy = engine.index_bytes((levels + 4).min(MAX_LEVELS));
            self.views.index = Some(engine.index.map(0, roomy as usize).doing("mapping", FILE)?);
        }
        (self.views.levels, self.views.buckets) = (levels, engine.shape().buckets(levels));
        Ok(())
    }

    #[cold]
    pub fn add_level(&mut self) -> Result<()> {
        let (engine, levels) = (self.engine, self.state.levels);
        if levels == MAX_LEVELS {
            return Err(Error::new(ErrorKind::Full, "the key index is as large as it can be"));
        }
        let (from, to) = (
            if levels == 0 { 0 } else { engine.index_bytes(levels) },
            engine.index_bytes(levels + 1),
        );
        engine.disk.allocate(engine.index.fd, from, to - from).doing("reserving space", FILE)?;
        self.state.levels += 1;
        self.map_index()
    }
}

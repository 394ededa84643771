//! A small host, which keeps its pages in a file on the simulated disk.

use fastrand::Rng;
use rescind::store::disk::{Disk, Fd, Open, Reach};
use rescind::store::{Batch, Result, Scope, Store};
use rescind::undo::Record;

use crate::disk::{ROOT, Sim};

pub const FILE: &[u8] = b"pages";
pub const PAGES: usize = 48;
pub const PAGE_BYTES: usize = 8;
/// Several pages share a sector, and the file has several sectors.
const STRIDE_BYTES: usize = 32;
/// The payload is the whole of each key's page.
pub const KIND_PAGES: u16 = 256;

pub type Page = [u8; PAGE_BYTES];

pub struct Host {
    disk: Sim,
    fd: Fd,
    is_power: bool,
}

pub fn read_all(sim: &Sim) -> Vec<Page> {
    let machine = &mut sim.state().machine;
    let file = machine.inodes[&ROOT].entries[FILE];
    machine
        .inode(file)
        .contents
        .bytes()
        .chunks(STRIDE_BYTES)
        .map(|place| *place.first_chunk().unwrap())
        .collect()
}

impl Host {
    pub fn open(sim: &Sim, is_power: bool) -> Self {
        let disk = sim.reliable();
        let (root, _) = disk.open_root(b"").unwrap();
        let fd = disk.open(root, FILE, Open::Create).unwrap();
        if disk.stat(fd, b"").unwrap().size_bytes == 0 {
            disk.set_size(fd, (PAGES * STRIDE_BYTES) as u64).unwrap();
            disk.sync(fd, Reach::FileSystem).unwrap();
        }
        Self { disk, fd, is_power }
    }

    pub fn read(&self, key: u64) -> Page {
        let mut page = Page::default();
        self.disk.read(self.fd, key * STRIDE_BYTES as u64, &mut page).unwrap();
        page
    }

    pub fn write(&self, key: u64, offset: u32, bytes: &[u8]) {
        self.disk.write(self.fd, key * STRIDE_BYTES as u64 + u64::from(offset), bytes).unwrap();
    }

    pub fn sync(&self) {
        if self.is_power {
            self.disk.sync(self.fd, Reach::Data).unwrap();
        }
    }

    fn undo(&self, record: &Record<'_>) {
        for (&key, bytes) in record.keys().iter().zip(record.payload().chunks(PAGE_BYTES)) {
            self.write(key, record.offset(), bytes);
        }
    }

    /// Applies a batch. Now and then it stops early, or confirms less than it applied.
    pub fn apply(&self, batch: Batch, rng: &mut Rng) -> Result<()> {
        let count = batch.records().len();
        let applied = if rng.u8(..8) == 0 { rng.usize(..=count) } else { count };
        batch.records()[..applied].iter().for_each(|record| self.undo(record));
        if rng.u8(..16) == 0 {
            return Ok(());
        }
        self.sync();
        batch.confirm(if rng.u8(..8) == 0 { rng.usize(..=applied) } else { applied })
    }

    pub fn settle(&self, store: &Store, scope: Scope, rng: &mut Rng) -> Result<()> {
        for _ in 0..3000 {
            let Some(batch) = store.pull(scope, rng.usize(1..6))? else { return Ok(()) };
            self.apply(batch, rng)?;
        }
        panic!("{scope:?} never settles: {:?} in {:?}", store.pull(scope, 5), store.recovery())
    }
}

//! A disk in memory that loses, tears and reorders what was not synced, and fails on demand.
//!
//! A crash does not stop the run. It is a copy of the machine, taken just before a call, that has
//! lost what a kill or a power cut would take. So one run yields a crash at every call.

mod calls;
mod contents;
mod machine;
mod space;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use rescind::store::disk::{Disk, Errno, FileType, Io, Reach};

pub use machine::{Attributes, Id, Kernel, Machine, ROOT};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    Kill,
    PowerCut,
    /// The file system loses what a power cut would take, and is mounted again on the same boot.
    Remount,
}

/// What a sync is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Synced {
    Log,
    Index,
    Stamps,
    Checkpoint,
    Directory,
    File,
    FileSystem,
}

/// Something that the store needs of the kernel or the file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    MountId,
    Exchange,
    Allocation,
    Identity,
}

/// What is to go wrong.
#[derive(Clone, Default)]
pub struct Plan {
    /// The crashes to take before each call that changes anything.
    pub crashes: &'static [Crash],
    /// The calls to fail, counted from the machine's start.
    pub failing: Vec<u64>,
    /// A write that fails stops at a sector's edge, as on Linux, and not at any byte.
    pub fails_between_sectors: bool,
    /// Every call that needs space fails.
    pub is_full: bool,
    /// No call may take the space in use past this many bytes.
    pub capacity_bytes: Option<usize>,
    /// These syncs do nothing, and say that they did.
    pub ignored: Option<Synced>,
}

pub struct Image {
    pub crash: Crash,
    /// The call that was about to be made, and its number.
    pub before: (&'static str, u64),
    pub sim: Sim,
}

pub struct State {
    pub machine: Machine,
    pub plan: Plan,
    pub calls: u64,
    pub failures: u64,
    /// The calls that found the disk at its capacity.
    pub refusals: u64,
    pub images: Vec<Image>,
    /// Without it nothing unsynced is ever lost, which is faster for a machine that will not crash.
    pub is_tracking: bool,
    pub lacks: Option<Feature>,
    /// A sync of its file system reports no failed write.
    pub is_overlay: bool,
    /// Some write has failed since the last such sync.
    has_error: bool,
    rng: Rng,
    mapped: Vec<Id>,
}

#[derive(Clone)]
pub struct Sim {
    state: Arc<Mutex<State>>,
    /// Calls through this handle never fail.
    is_reliable: bool,
}

impl Sim {
    pub fn new(seed: u64) -> Self {
        Self::of(Machine::new(), Rng::with_seed(seed))
    }

    fn of(machine: Machine, rng: Rng) -> Self {
        let (plan, images, mapped) = Default::default();
        let state = State {
            machine,
            plan,
            calls: 0,
            failures: 0,
            refusals: 0,
            images,
            is_tracking: true,
            lacks: None,
            is_overlay: false,
            has_error: false,
            rng,
            mapped,
        };
        Self { state: Arc::new(Mutex::new(state)), is_reliable: false }
    }

    /// The same machine, for the host's own I/O.
    pub fn reliable(&self) -> Self {
        Self { is_reliable: true, ..self.clone() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The machine as it would be after a crash now.
    pub fn after(&self, crash: Crash) -> Self {
        self.state().after(crash)
    }

    /// The machine with no process running, and all that it wrote on the disk.
    pub fn synced(&self) -> Self {
        let copy = self.after(Crash::Kill);
        let disk = copy.reliable();
        let root = disk.open_root(b"").unwrap().0;
        disk.sync(root, Reach::FileSystem).unwrap();
        disk.close(root);
        copy
    }

    /// What copying the root of this machine, on which nothing runs, would make.
    pub fn copied(&self) -> Self {
        let copy = self.synced();
        copy.state().machine.renumber();
        copy
    }

    /// A line that differs if the calls, the chances drawn or any byte of any file have differed.
    pub fn digest(&self) -> String {
        let (state, mut hash) = (&mut *self.state(), xxhash_rust::xxh3::Xxh3::new());
        for (id, inode) in &mut state.machine.inodes {
            hash.update(format!("{id} {:?} {:?}", inode.attributes(), inode.entries).as_bytes());
            hash.update(inode.contents.bytes());
        }
        format!("{} calls, {:016x}, {:016x}", state.calls, state.rng.get_seed(), hash.digest())
    }

    fn lacks(&self, feature: Feature) -> bool {
        self.state().lacks == Some(feature)
    }

    /// Starts a call that only looks.
    fn look(&self) -> Io<MutexGuard<'_, State>> {
        crate::turns::offer();
        self.look_at_once()
    }

    fn look_at_once(&self) -> Io<MutexGuard<'_, State>> {
        let mut state = self.state();
        if !self.is_reliable && state.is_failing() { Err(Errno::IO) } else { Ok(state) }
    }

    /// Starts a call that changes something, and says whether it is to fail.
    fn alter(&self, call: &'static str, needs_space: bool) -> (MutexGuard<'_, State>, Io<()>) {
        crate::turns::offer();
        let mut state = self.state();
        state.crash_point(call);
        let outcome = match self.is_reliable {
            false if needs_space && state.plan.is_full => Err(Errno::NOSPC),
            false if state.is_failing() => {
                Err(if state.rng.bool() { Errno::NOSPC } else { Errno::IO })
            }
            _ => Ok(()),
        };
        (state, outcome)
    }
}

impl State {
    fn is_failing(&mut self) -> bool {
        self.calls += 1;
        let is_failing = self.plan.failing.contains(&self.calls);
        self.failures += u64::from(is_failing);
        is_failing
    }

    fn observe(&mut self) {
        self.mapped.iter().for_each(|&id| self.machine.inode(id).contents.observe());
    }

    fn after(&mut self, crash: Crash) -> Sim {
        self.observe();
        let machine = match crash {
            Crash::Kill => self.machine.after_kill(),
            Crash::PowerCut => self.machine.after_power_cut(&mut self.rng),
            Crash::Remount => self.machine.after_power_cut(&mut self.rng).on_boot_of(&self.machine),
        };
        Sim::of(machine, self.rng.fork())
    }

    /// Lets the kernel see what was written through mappings, and takes the planned crashes.
    pub fn crash_point(&mut self, call: &'static str) {
        if self.is_tracking {
            self.observe();
        }
        for &crash in self.plan.crashes {
            let sim = self.after(crash);
            self.images.push(Image { crash, before: (call, self.calls), sim });
        }
    }

    /// A file that is about to change.
    fn contents(&mut self, id: Id) -> &mut contents::Contents {
        let contents = &mut self.machine.inode(id).contents;
        if self.is_tracking {
            contents.track();
        }
        contents
    }

    /// Writes back each file that holds just these bytes, and fails.
    pub fn lose_writes_of(&mut self, bytes: &[u8]) {
        for inode in self.machine.inodes.values_mut() {
            if inode.contents.bytes() == bytes {
                inode.contents.sync(|| false);
                (inode.has_error, self.has_error) = (true, true);
            }
        }
    }

    /// The identity of a file in `.rescind`.
    pub fn own_file(&self, name: &str) -> Option<Id> {
        let home = self.machine.inodes[&ROOT].entries.get(&b".rescind"[..])?;
        self.machine.inodes[home].entries.get(name.as_bytes()).copied()
    }

    /// The transactions that have a hold.
    pub fn holds(&self) -> Vec<u64> {
        let home = &self.machine.inodes[&self.machine.inodes[&ROOT].entries[&b".rescind"[..]]];
        home.entries
            .keys()
            .filter_map(|name| {
                str::from_utf8(name.strip_prefix(b"hold-")?).ok()?.split('.').next()?.parse().ok()
            })
            .collect()
    }

    fn kind_of_sync(&self, id: Id, reach: Reach) -> Synced {
        let is = |name| self.own_file(name) == Some(id);
        match reach {
            Reach::FileSystem => Synced::FileSystem,
            _ if self.machine.inodes[&id].file_type == FileType::Directory => Synced::Directory,
            _ if is("log") => Synced::Log,
            _ if is("stamps") => Synced::Stamps,
            _ if is("index") => Synced::Index,
            _ if is("checkpoint.0") || is("checkpoint.1") => Synced::Checkpoint,
            _ => Synced::File,
        }
    }
}

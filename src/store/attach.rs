//! Opening and closing: making a store, joining the processes that have it open, and leaving.

use std::boxed::Box;
use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use zerocopy::IntoBytes;

use super::builtin::Builtin;
use super::checkpoint::{CLOSED, COPIES, Snapshot, UNSYNCED};
use super::disk::{Change, Disk, Errno, File, Lock, Open, Reach, Stat};
use super::engine::{Backing, Engine};
use super::error::{Doing, Error, Result, own_path};
use super::options::{Access, Durability, Geometry, Options};
use super::presence::Presence;
use super::recovery::Recovery;
use super::shared::{Control, FREE, LAYOUT, Offsets};
use super::worker::Queue;
use super::{DIRECTORY, MAX_PROCESSES};
use crate::{ErrorKind, Line};

/// What a store is, from whoever knows best.
struct Facts {
    salt: u64,
    geometry: Geometry,
    is_power: bool,
}

enum Found {
    Nothing,
    Checkpoint(Snapshot, bool),
    OtherProcesses,
}

impl Engine {
    pub(super) fn attach(
        path: &[u8],
        options: &Options,
        builtin: Box<dyn Builtin>,
    ) -> Result<(Self, Recovery)> {
        let (disk, may_create) = (&options.disk, options.access == Access::Create);
        let (root, root_path) =
            disk.open_root(path).map_err(|errno| Error::io(errno, "").in_file(path))?;
        let root = File::own(disk, root);
        if root_path.rsplit(|&byte| byte == b'/').next() == Some(DIRECTORY.as_bytes()) {
            let cause = "this is a store's own directory: open the one that holds it";
            return Err(Error::new(ErrorKind::Argument, cause).in_file(path));
        }
        check_kernel(disk, &root)?;
        let home = open_home(disk, &root, may_create).map_err(|error| error.in_file(path))?;
        let is_inspecting = options.access == Access::Inspect;
        let how = if is_inspecting { Open::ReadWrite } else { Open::Create };
        let lacks = |name: &str| disk.stat(home.fd, name.as_bytes()) == Err(Errno::NOENT);
        if !may_create && lacks("lock") && Snapshot::read_checkpoint(disk, home.fd)?.0.is_none() {
            return Err(Error::new(ErrorKind::NotFound, NO_STORE).in_file(path));
        }
        let presence = Presence::at_gate(disk, home.fd, how)?;
        let (found, facts) = survey(disk, &home, &presence, options)?;
        let open = |name: &'static str| {
            File::open(disk, home.fd, name.as_bytes(), how).doing("opening", name)
        };
        let (log, offsets) = (open("log")?, Offsets::new(&facts.geometry)?);
        let backing = match &found {
            Found::Checkpoint(checkpoint, _) if is_inspecting => {
                let in_file = log.size_bytes().doing("reading", "log")?
                    / u64::from(facts.geometry.segment_bytes);
                let extents = checkpoint.head.extents.max(in_file.min(1 << 16) as u32);
                let lines = Line::count(offsets.size_bytes(extents));
                copy_shared(disk, &home, lines)?
            }
            _ => map_shared(disk, open("shared")?, &offsets)?,
        };
        let Stat { mount, device, inode: home_inode, .. } =
            disk.stat(home.fd, b"").doing("reading", "")?;
        let boot = disk.boot().map_err(|errno| {
            Error::new(ErrorKind::Unsupported, "/proc gives no boot id").with_errno(errno)
        })?;
        let mut engine = Self {
            disk: disk.clone(),
            index: open("index")?,
            hint: open("hint")?,
            salt: facts.salt,
            geometry: facts.geometry,
            is_power: facts.is_power,
            machine: [boot, mount],
            mappings: Default::default(),
            views: Default::default(),
            queue: Queue::new(options.worker),
            process: 0,
            failures_seen: 0,
            root,
            root_path,
            home,
            device,
            home_inode,
            log_born: disk.stat(log.fd, b"").doing("reading", "log")?.born,
            builtin,
            is_inspecting,
            log,
            backing,
            offsets,
            presence,
        };
        let recovery = match found {
            Found::Nothing => engine.create().map(|()| Recovery::default())?,
            Found::Checkpoint(checkpoint, agree) => {
                // It may have been copied to another file system. The check swaps the two copies.
                if agree && !is_inspecting && checkpoint.head.machine != engine.machine {
                    engine.check_file_system()?;
                }
                engine.recover(checkpoint, agree, options.accept_unvouched)?
            }
            Found::OtherProcesses => engine.mend_failed_sync().map(|()| Recovery::default())?,
        };
        if matches!(engine.backing, Backing::Shared { .. }) {
            engine.control().layout.store(LAYOUT, SeqCst);
            engine.join()?;
        }
        engine.presence.gate(Lock::Release)?;
        Ok((engine, recovery))
    }

    /// Empties the shared state. The caller is the only process, and holds the gate.
    pub(super) fn reset_shared(&self, failed: bool) -> Result<()> {
        // SAFETY: no one else has the store open, and zeros are a valid `Control`.
        unsafe {
            self.shared_base().write_bytes(0, size_of::<Control>());
            let control = self.control();
            control.failed.store(failed.into(), SeqCst);
            control.salt.store(self.salt, SeqCst);
            control.is_power.store(self.is_power.into(), SeqCst);
            control.geometry.get().write(self.geometry);
            [&control.files, &control.checkpoint, &control.sync, &control.mutex]
                .into_iter()
                .try_for_each(|mutex| mutex.init())
        }
    }

    /// The checkpoint comes last: until it is whole, there is no store.
    fn create(&self) -> Result<()> {
        self.check_file_system()?;
        self.reset_shared(false)?;
        self.disk.set_size(self.index.fd, 0).doing("emptying", "index")?;
        {
            let mut locked = self.lock()?;
            locked.state.next_sequence = 1;
            locked.add_level()?;
            let extent = locked.take_extent(|_, _| false)?;
            locked.start_segment(1, extent)?;
            locked.make_room(0, 0)?;
        }
        self.vouch_for_index(true)?;
        self.builtin.created(self)?;
        if self.is_power {
            let root = File::open(&self.disk, self.root.fd, b"", Open::Read)
                .doing("opening the root of", "")?;
            [&self.home, &root]
                .into_iter()
                .try_for_each(|directory| self.sync(directory.fd, Reach::Inode))?;
        }
        self.checkpoint(0, self.is_power)?;
        self.lock()?.write_hint();
        Ok(())
    }

    fn check_file_system(&self) -> Result<()> {
        let (home, [first, second]) = (self.home.fd, COPIES.map(str::as_bytes));
        for name in COPIES {
            File::open(&self.disk, home, name.as_bytes(), Open::Create).doing("opening", name)?;
        }
        let lacks = |what| Error::new(ErrorKind::Unsupported, what).in_file(DIRECTORY);
        match self.disk.change(home, first, Change::ExchangeWith(home, second)) {
            Err(Errno::INVAL) => return Err(lacks("the file system cannot exchange two names")),
            result => result.doing("exchanging two names in", "")?,
        }
        if self.disk.stat(home, first).doing("reading", COPIES[0])?.born == 0
            && self.disk.generation(home, first) == 0
        {
            return Err(lacks("the file system keeps neither birth times nor inode generations"));
        }
        Ok(())
    }

    /// Joins a store in which a sync may have failed, and makes good what that left unwritten.
    fn mend_failed_sync(&mut self) -> Result<()> {
        self.failures_seen = self.control().failures.load(SeqCst);
        if self.control().failed.load(SeqCst) == 0 || self.is_inspecting {
            return Ok(());
        }
        let _one_at_a_time = self.control().checkpoint.lock()?;
        self.lock()?.rewrite_unsynced()?;
        self.sync(self.log.fd, Reach::Data)?;
        self.checkpoint(0, true)?;
        self.control().failed.store(0, SeqCst);
        Ok(())
    }

    /// Takes a process number, and aborts whatever its last holder left open.
    fn join(&mut self) -> Result<()> {
        let mut locked = self.lock()?;
        let taken = locked.state.processes;
        let numbers = |seen| {
            (1..=MAX_PROCESSES as u32).filter(move |&number| taken[number as usize - 1] == seen)
        };
        for number in numbers(0).chain(numbers(1)) {
            if self.presence.try_take(number)? {
                locked.reap(number);
                locked.state.processes[number as usize - 1] = 1;
                drop(locked);
                self.process = number;
                return Ok(());
            }
        }
        Err(Error::new(
            ErrorKind::Limit,
            std::format!("{MAX_PROCESSES} processes have the store open"),
        ))
    }

    /// Leaves the store. The last process to leave takes a checkpoint, so the next open replays nothing.
    pub(super) fn detach(&mut self) -> Result<()> {
        let process = std::mem::take(&mut self.process);
        if process == 0 || self.presence.is_forked() {
            return Ok(());
        }
        self.presence.gate(Lock::Wait)?;
        self.lock()?.state.processes[process as usize - 1] = 0;
        if self.check_writable().is_err() || !self.presence.is_alone()? {
            return Ok(());
        }
        let mut locked = self.lock()?;
        let is_empty = locked.slots().iter().all(|slot| slot.phase == FREE);
        let shrink = is_empty && (locked.state.extents > 4 || locked.state.levels > 3);
        if shrink {
            // Nothing leads to the new segment, so until the checkpoint the old tail is the truth.
            self.control().layout.store(0, SeqCst);
            locked.start_segment(self.split(self.end()).0 + 1, 0)?;
            (locked.state.extents, locked.state.levels, locked.state.keep_from) =
                (2, 1, self.end());
        } else if self.is_power && locked.state.covered.completed == self.end() {
            return Ok(());
        }
        drop(locked);
        match self.checkpoint(CLOSED, self.is_power) {
            // Without the checkpoint the next open replays the tail, and nothing is lost.
            Err(error) if error.kind() == ErrorKind::Io => return Ok(()),
            result => result?,
        }
        if shrink {
            self.disk.set_size(self.log.fd, 2 * self.segment_bytes()).doing("shrinking", "log")?;
            self.disk.set_size(self.index.fd, self.index_bytes(1)).doing("shrinking", "index")?;
        }
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Everything acknowledged is in the log, so a failure here loses nothing.
        let _ = self.detach();
    }
}

const NO_STORE: &str = "there is no store here";

/// Mount ids came with Linux 5.8, as did the last of the rest: a `syncfs` that reports errors.
fn check_kernel(disk: &Arc<dyn Disk>, root: &File) -> Result<()> {
    match disk.stat(root.fd, b"") {
        Ok(Stat { mount: 0, .. }) | Err(Errno::NOSYS) => {
            Err(Error::new(ErrorKind::Unsupported, "statx gives no mount id: it needs Linux 5.8"))
        }
        result => result.map(drop).doing("reading the root of", ""),
    }
}

fn open_home(disk: &Arc<dyn Disk>, root: &File, may_create: bool) -> Result<File> {
    let open = || File::open(disk, root.fd, DIRECTORY.as_bytes(), Open::Read);
    match open() {
        Err(Errno::NOENT) if !may_create => Err(Error::new(ErrorKind::NotFound, NO_STORE)),
        Err(Errno::NOENT) => {
            match disk.change(root.fd, DIRECTORY.as_bytes(), Change::MakeDirectory(0o700)) {
                Ok(()) | Err(Errno::EXIST) => open().doing("opening", ""),
                Err(errno) => Err(errno).doing("making", ""),
            }
        }
        home => home.doing("opening", ""),
    }
}

fn map_shared(disk: &Arc<dyn Disk>, file: File, offsets: &Offsets) -> Result<Backing> {
    disk.allocate(file.fd, 0, offsets.size_bytes(0) as u64).doing("reserving space", "shared")?;
    let fixed = file.map(0, offsets.size_bytes(256)).doing("mapping", "shared")?;
    Ok(Backing::Shared { file, fixed })
}

/// Private memory that starts as the last processes left theirs, which says how far the log reached.
fn copy_shared(disk: &Arc<dyn Disk>, home: &File, lines: usize) -> Result<Backing> {
    let mut memory: Box<[_]> = (0..lines).map(|_| UnsafeCell::new(Line::ZERO)).collect();
    // SAFETY: the memory is ours and larger than a `Control`, and a line is any 64 bytes.
    let control =
        unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr().cast(), size_of::<Control>()) };
    match File::open(disk, home.fd, b"shared", Open::Read) {
        Err(Errno::NOENT) => 0,
        file => file.and_then(|file| disk.read(file.fd, 0, control)).doing("reading", "shared")?,
    };
    Ok(Backing::Private(memory))
}

fn survey(
    disk: &Arc<dyn Disk>,
    home: &File,
    presence: &Presence,
    options: &Options,
) -> Result<(Found, Facts)> {
    let wanted =
        (options.access == Access::Create).then_some(options.durability == Durability::Power);
    if !presence.is_alone()? {
        let facts = facts_in_use(disk, home)?;
        if wanted.is_some_and(|is_power| is_power != facts.is_power) {
            let in_use = if facts.is_power { "power" } else { "process" };
            return Err(Error::new(
                ErrorKind::State,
                std::format!("the store is open elsewhere at {in_use} durability"),
            ));
        }
        return Ok((Found::OtherProcesses, facts));
    }
    if let (Some(checkpoint), agree) = Snapshot::read_checkpoint(disk, home.fd)? {
        let head = checkpoint.head;
        let is_power = wanted.unwrap_or(head.flags & UNSYNCED == 0);
        return Ok((
            Found::Checkpoint(checkpoint, agree),
            Facts { salt: head.salt, geometry: head.geometry, is_power },
        ));
    }
    // A store whose making was cut short has never written its log.
    let mut first_bytes = [0u64; 5];
    match File::open(disk, home.fd, b"log", Open::Read) {
        Err(Errno::NOENT) => {}
        log => drop(
            disk.read(log.doing("opening", "log")?.fd, 0, first_bytes.as_mut_bytes())
                .doing("reading", "log")?,
        ),
    }
    if first_bytes != [0; 5] {
        let error = Error::new(ErrorKind::Damaged, "neither copy of the checkpoint is whole");
        return Err(error.in_file(own_path(COPIES[0])).at(0));
    }
    let is_power =
        wanted.ok_or_else(|| Error::new(ErrorKind::NotFound, NO_STORE).in_file(DIRECTORY))?;
    let salt = disk.random().map_err(|errno| Error::io(errno, "drawing a random number"))?;
    Ok((Found::Nothing, Facts { salt, geometry: options.geometry, is_power }))
}

fn facts_in_use(disk: &Arc<dyn Disk>, home: &File) -> Result<Facts> {
    let file = File::open(disk, home.fd, b"shared", Open::ReadWrite).doing("opening", "shared")?;
    let other_version =
        || Error::new(ErrorKind::Version, "another version of rescind has the store open");
    if file.size_bytes().doing("reading", "shared")? < size_of::<Control>() as u64 {
        return Err(other_version());
    }
    let mapping = file.map(0, size_of::<Control>()).doing("mapping", "shared")?;
    // SAFETY: the file holds a `Control`, whose geometry is written only under the gate that we hold.
    let (control, geometry) = unsafe {
        let control = &*mapping.base().cast::<Control>();
        (control, control.geometry.get().read())
    };
    if control.layout.load(SeqCst) != LAYOUT || !geometry.is_sound() {
        return Err(other_version());
    }
    Ok(Facts {
        salt: control.salt.load(SeqCst),
        geometry,
        is_power: control.is_power.load(SeqCst) != 0,
    })
}

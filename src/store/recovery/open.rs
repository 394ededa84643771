//! Opening and closing: making a store, joining the processes that have it open, and leaving.

use std::string::String;
use std::sync::Arc;
use std::vec::Vec;

use zerocopy::IntoBytes;

use super::checkpoint::Checkpoints;
use super::erasure::erase;
use super::front::{Front, OwnFront, PROGRESS_OFFSET};
use super::options::{Access, Durability, Options};
use super::recover::{Holdings, Recoverer, Recovery};
use super::replay::check_log_size;
use super::snapshot::{CLOSED, COPIES, Snapshot, UNSYNCED};
use crate::ErrorKind;
use crate::os::disk::{Change, Errno, Open, Reach, Stat, if_there};
use crate::os::error::{DIRECTORY, Doing, Error, Result};
use crate::os::file::File;
use crate::os::home::{Home, no_store};
use crate::os::presence::{self, Gate, Presence};
use crate::os::shared::{self, Carver};
use crate::store::log::{self, Log, Mode};
use crate::store::transactions::{Books, Transactions};

enum Found {
    Nothing,
    /// With whether its two copies agree.
    Checkpoint(Snapshot, bool),
    OtherProcesses,
}

/// One process's hold on a store. Dropping it is [`close`](Self::close).
pub(crate) struct Attachment {
    pub home: Arc<Home>,
    pub transactions: Arc<Transactions>,
    pub recovery: Recovery,
    pub is_new: bool,
    checkpoints: Arc<Checkpoints>,
    /// Otherwise it has closed, or inspects a store that no one had open.
    has_joined: bool,
    /// It was the last, left nothing unfinished, and still holds the gate.
    has_emptied: bool,
}

impl Attachment {
    pub fn open<H: Holdings>(path: &[u8], options: &Options) -> Result<Self> {
        let (may_create, is_read_only) =
            (options.access == Access::Create, options.access == Access::Inspect);
        let how = if is_read_only { Open::ReadWrite } else { Open::Create };
        let (home, gate) = enter(path, options, how)?;
        let old = Front::read(&home)?;
        let (found, mode) = survey(&home, &gate, &old, options)?;
        let (is_first, old) = (!matches!(found, Found::OtherProcesses), old.of_store(mode.salt));
        let joins = !(is_first && is_read_only);

        let memory = joins.then(|| home.file(shared::FILE, how)).transpose()?;
        memory.iter().for_each(|file| _ = file.write_in_place());
        let mut carver = Carver::new(memory, size_of::<Front>(), mode.geometry.transactions as _)?;
        let boot = home.disk.boot();
        let (mut front, presence) =
            (OwnFront::new(&carver), Arc::new(Presence::new(gate, &mut carver)));
        let checkpoints = Checkpoints::open(
            &home,
            how,
            if boot.id == 0 { boot.time } else { boot.id },
            &mut carver,
        )?;
        let log = Log::open(&home, &presence, mode, &mut carver, PROGRESS_OFFSET)?;
        check_log(&home, &log, may_create)?;
        let books = Books::open(&home, presence, log, carver, is_first)?;
        if is_first {
            front.reset(mode, &old);
        }
        if joins {
            books.presence.join()?;
        }
        let (is_new, needs_mending) =
            (matches!(found, Found::Nothing), books.log.take_on_failures());
        let mut recovery = Recovery::default();
        match found {
            Found::Nothing => create(&home, &books, &checkpoints)?,
            Found::Checkpoint(checkpoint, copies_agree) => {
                // It may have been copied to another file system. The check swaps the two copies.
                let machine = checkpoints.machine;
                if copies_agree
                    && !is_read_only
                    && (checkpoint.head.machine != machine || machine[1] == 0)
                {
                    check_file_system(&home)?;
                }
                let (books, checkpoints, front) = (&books, &checkpoints, &mut front);
                recovery =
                    Recoverer { home: &home, books, checkpoints, front, checkpoint, copies_agree }
                        .recover::<H>(&old, boot.time, options.accept_unvouched)?;
            }
            Found::OtherProcesses if needs_mending && !is_read_only => {
                checkpoints.mend_failed_sync(&books)?
            }
            Found::OtherProcesses => {}
        }
        if is_first {
            front.publish(boot.time);
            books.start_claiming();
        }
        books.presence.gate.release()?;
        let checkpoints = Arc::new(checkpoints);
        let transactions = Arc::new(Transactions::new(books, checkpoints.clone()));
        Ok(Self {
            home,
            transactions,
            recovery,
            is_new,
            checkpoints,
            has_joined: joins,
            has_emptied: false,
        })
    }

    /// Whether another process may have changed the store without this one's knowing.
    pub fn may_be_outdated(&self) -> Result<bool> {
        Ok(!self.has_joined && !self.transactions.presence.gate.is_alone()?)
    }

    pub fn verify_checkpoint(&self) -> Result<()> {
        self.checkpoints.verify(&self.transactions)
    }

    pub fn erase(&self) -> Result<()> {
        erase(&self.transactions, &self.checkpoints, 0)
    }

    /// The last process to leave takes a checkpoint, so that the next open replays nothing.
    pub fn close(&mut self) -> Result<()> {
        let (presence, log) = (&self.transactions.presence, &self.transactions.log);
        if !std::mem::take(&mut self.has_joined) || presence.is_forked() {
            return Ok(());
        }
        // On a full disk, memory that a backup has come to share cannot be written.
        if self.transactions.memory.claim().is_err() {
            return Ok(());
        }
        let is_last = log.check_writable().is_ok()
            && presence.gate.take().is_ok()
            && presence.gate.is_alone()?;
        let closed = if is_last { self.close_as_last() } else { Ok(false) };
        presence.leave();
        match closed {
            // Without the checkpoint the next open replays the tail, and nothing is lost.
            Err(error) if error.kind() == ErrorKind::Io => Ok(()),
            closed => closed.map(|has_emptied| self.has_emptied = has_emptied),
        }
    }

    /// Says whether nothing was unfinished, so that the log is now empty.
    fn close_as_last(&self) -> Result<bool> {
        let (books, log) = (&self.transactions, &self.transactions.log);
        books.tidy()?;
        let mut ledger = books.lock()?;
        let is_empty = ledger.table.xids().is_empty();
        let had_grown = log.file().size_bytes().doing("reading", log::FILE)? != log.least_bytes()
            || ledger.index.levels() > 1
            || books.memory.has_grown()?;
        if is_empty {
            ledger.segments.start_afresh()?;
            ledger.index.shrink_to(1)?;
        } else if ledger.segments.has_endings() && ledger.segments.unerased_endings().is_some() {
            drop(ledger);
            // Damage is for whoever needs the record, or verifies.
            return erase(books, &self.checkpoints, CLOSED).map(|()| false).or_else(|error| {
                if error.kind() == ErrorKind::Damaged { Ok(false) } else { Err(error) }
            });
        }
        let is_saved = log.mode.is_power
            && self.checkpoints.machine[1] != 0
            && ledger.index.is_saved_to(log.end())
            && !(is_empty && had_grown);
        drop(ledger);
        if !is_saved {
            self.checkpoints.take(books, CLOSED, log.mode.is_power)?;
        }
        if !is_empty {
            return Ok(false);
        }
        // Files that are not written in place are emptied, so that the next open can ask for that.
        if had_grown || !log.is_in_place {
            self.checkpoints.shrink(books)?;
            let index = &mut books.lock()?.index;
            index.shrink_to(log.is_in_place.into()).and_then(|()| index.trim())?;
            let size_bytes = if log.is_in_place { log.least_bytes() } else { 0 };
            log.file().shorten(size_bytes).doing("shrinking", log::FILE)?;
        }
        log.file().wipe(0, log.least_bytes()).doing("erasing", log::FILE).map(|()| true)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // Everything acknowledged is in the log, so a failure here loses nothing.
        let _ = self.close();
        if self.has_emptied {
            let log = &self.transactions.log;
            let _ = self.transactions.memory.shrink(log.is_in_place);
            let _ = self.home.is_in_the_way().then(|| remove(&self.home, log));
        }
    }
}

/// Opens the store's directory, and waits for its gate.
fn enter(path: &[u8], options: &Options, how: Open) -> Result<(Arc<Home>, Gate)> {
    let may_create = options.access == Access::Create;
    for _ in 0..1000 {
        let home = match Home::open(&options.disk, path, may_create) {
            // It was removed as soon as it had been found.
            Err(error) if error.is(Errno::NOENT) && error.path().is_some() => continue,
            home => home.map_err(|error| error.in_file(path))?,
        };
        let has_lock = || home.disk.stat(home.fd, presence::FILE.as_bytes()) != Err(Errno::NOENT);
        if !may_create && !has_lock() && Snapshot::read_checkpoint(&home)?.0.is_none() {
            return Err(no_store().in_file(path));
        }
        if let Some(gate) = Gate::enter(&home, how)? {
            return Ok((Arc::new(home), gate));
        }
    }
    Err(no_store().in_file(path))
}

/// Removes an empty store, unless something else is in its directory. The caller holds the gate.
/// Whatever a crash leaves of it is an empty store, or none.
fn remove(home: &Home, log: &Log) -> Result<()> {
    let own = [log::FILE, COPIES[0], COPIES[1], "hint", "index", "stamps", shared::FILE];
    let (mut origins, mut has_more) = (Vec::new(), false);
    home.list(|name| match str::from_utf8(name) {
        Ok(name) if name.starts_with("origin-") => origins.push(String::from(name)),
        name => has_more |= !name.is_ok_and(|name| own.contains(&name) || name == presence::FILE),
    })?;
    if has_more {
        return Ok(());
    }
    for name in own.into_iter().chain(origins.iter().map(String::as_str)).chain([presence::FILE]) {
        if_there(home.disk.change(home.fd, name.as_bytes(), Change::Unlink))
            .doing("removing", name)?;
        // A log that a power cut has left with records and no checkpoint would be damage.
        if name == log::FILE && log.mode.is_power {
            log.sync(home.fd, Reach::Inode)?;
        }
    }
    home.remove()
}

fn survey(home: &Home, gate: &Gate, front: &Front, options: &Options) -> Result<(Found, Mode)> {
    let wanted =
        (options.access == Access::Create).then_some(options.durability == Durability::Power);
    let is_read_only = options.access == Access::Inspect;
    if !gate.is_alone()? {
        let mode = front.mode_in_use(is_read_only)?;
        if wanted.is_some_and(|is_power| is_power != mode.is_power) {
            let in_use = if mode.is_power { "power" } else { "process" };
            let cause = std::format!("the store is open elsewhere at {in_use} durability");
            return Err(Error::new(ErrorKind::State, cause));
        }
        return Ok((Found::OtherProcesses, mode));
    }
    if let (Some(checkpoint), agree) = Snapshot::read_checkpoint(home)? {
        let head = checkpoint.head;
        let is_power = wanted.unwrap_or(head.flags & UNSYNCED == 0);
        let mode = Mode { salt: head.salt, geometry: head.geometry, is_power, is_read_only };
        return Ok((Found::Checkpoint(checkpoint, agree), mode));
    }
    // A store whose making was cut short has never written its log.
    let mut first_bytes = [0u64; 5];
    if let Some(file) = home.file_if_there(log::FILE, Open::Read)? {
        file.read(0, first_bytes.as_mut_bytes()).doing("reading", log::FILE)?;
    }
    if first_bytes != [0; 5] {
        return Err(Error::damaged("neither copy of the checkpoint is whole", COPIES[0]).at(0));
    }
    let is_power = wanted.ok_or_else(|| no_store().in_file(DIRECTORY))?;
    let salt = home.disk.random().map_err(|errno| Error::io(errno, "drawing a random number"))?;
    Ok((Found::Nothing, Mode { salt, geometry: options.geometry, is_power, is_read_only }))
}

/// The checkpoint comes last: until it is whole, there is no store.
fn create(home: &Home, books: &Books, checkpoints: &Checkpoints) -> Result<()> {
    check_file_system(home)?;
    let mut ledger = books.lock()?;
    check_log_size(&mut ledger, false)?;
    ledger.segments.start_afresh()?;
    ledger.segments.claim()?;
    ledger.segments.make_room(0, 0)?;
    ledger.rebuild_index(false)?;
    drop(ledger);
    books.writes.recover(books.log.mode.salt, 0, 0, [0; 2], 0);
    if books.log.mode.is_power {
        let root = File::open(&home.disk, home.root.fd, b"", Open::Read)
            .doing("opening the root of", "")?;
        [home.fd, root.fd].into_iter().try_for_each(|fd| books.log.sync(fd, Reach::Inode))?;
    }
    checkpoints.take(books, 0, books.log.mode.is_power)?;
    checkpoints.write_hint(books)
}

fn unsupported(cause: &'static str) -> Error {
    Error::new(ErrorKind::Unsupported, cause).in_file(DIRECTORY)
}

fn check_file_system(home: &Home) -> Result<()> {
    let (disk, [first, second]) = (&home.disk, COPIES.map(str::as_bytes));
    COPIES.into_iter().try_for_each(|name| home.file(name, Open::Create).map(drop))?;
    match disk.change(home.fd, first, Change::ExchangeWith(home.fd, second)) {
        Err(Errno::INVAL) => return Err(unsupported("the file system cannot exchange two names")),
        result => result.doing("exchanging two names in", "")?,
    }
    home.file(COPIES[0], Open::Write)?.allocate(0, 1).doing("reserving space", COPIES[0])?;
    if disk.stat(home.fd, first).doing("reading", COPIES[0])?.born == 0
        && disk.generation(home.fd, first) == 0
    {
        return Err(unsupported("the file system keeps neither birth times nor inode generations"));
    }
    Ok(())
}

fn check_log(home: &Home, log: &Log, may_create: bool) -> Result<()> {
    let Stat { device, uid, .. } =
        home.disk.stat(log.file().fd, b"").doing("reading", log::FILE)?;
    if uid != 0 && home.stat.uid == 0 && home.disk.user() == 0 {
        let cause = "the directory is root's and its log another user's, so root cannot trust it; give both to one user";
        return Err(Error::io(Errno::ACCESS, cause).in_file(DIRECTORY));
    }
    // Such an overlay gives its files their layer's device, and its directories made-up numbers.
    if may_create
        && device != home.stat.device
        && home.disk.is_overlay(home.fd).doing("reading", "")?
    {
        return Err(unsupported(
            "this overlay has layers on two file systems and xino off, so its directories' inode numbers do not last; mount it with xino=on",
        ));
    }
    Ok(())
}

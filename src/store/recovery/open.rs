//! Opening and closing: making a store, joining the processes that have it open, and leaving.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::checkpoint::Checkpoints;
use super::front::{Front, OwnFront, PROGRESS_OFFSET};
use super::options::{Access, Durability, Options};
use super::recover::{Holdings, Recoverer, Recovery};
use super::snapshot::{CLOSED, COPIES, Snapshot, UNSYNCED};
use crate::ErrorKind;
use crate::os::disk::{Change, Errno, Open, Reach};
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
}

impl Attachment {
    pub fn open<H: Holdings>(path: &[u8], options: &Options) -> Result<Self> {
        let (may_create, is_read_only) =
            (options.access == Access::Create, options.access == Access::Inspect);
        let home = Arc::new(
            Home::open(&options.disk, path, may_create).map_err(|error| error.in_file(path))?,
        );
        let has_lock = || home.disk.stat(home.fd, presence::FILE.as_bytes()) != Err(Errno::NOENT);
        if !may_create && !has_lock() && Snapshot::read_checkpoint(&home)?.0.is_none() {
            return Err(no_store().in_file(path));
        }
        let how = if is_read_only { Open::ReadWrite } else { Open::Create };
        let gate = Gate::enter(&home, how)?;
        let old = Front::read(&home)?;
        let (found, mode) = survey(&home, &gate, &old, options)?;
        let (is_first, old) = (!matches!(found, Found::OtherProcesses), old.of_store(mode.salt));
        let joins = !(is_first && is_read_only);

        let memory = joins.then(|| home.file(shared::FILE, how)).transpose()?;
        let (mut carver, boot) = (Carver::new(memory, size_of::<Front>())?, home.disk.boot());
        let (mut front, presence) =
            (OwnFront::new(&carver), Arc::new(Presence::new(gate, &mut carver)));
        let checkpoints = Checkpoints::open(
            &home,
            how,
            if boot.id == 0 { boot.time } else { boot.id },
            &mut carver,
        )?;
        let log = Log::open(&home, &presence, mode, &mut carver, PROGRESS_OFFSET)?;
        if may_create {
            check_overlay(&home, &log)?;
        }
        let books = Books::open(&home, presence, log, &mut carver)?;
        carver.finish(is_first)?;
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
        }
        books.presence.gate.release()?;
        let checkpoints = Arc::new(checkpoints);
        let transactions = Arc::new(Transactions::new(books, checkpoints.clone()));
        Ok(Self { home, transactions, recovery, is_new, checkpoints, has_joined: joins })
    }

    /// Whether another process may have changed the store without this one's knowing.
    pub fn may_be_outdated(&self) -> Result<bool> {
        Ok(!self.has_joined && !self.transactions.presence.gate.is_alone()?)
    }

    pub fn verify_checkpoint(&self) -> Result<()> {
        self.checkpoints.verify(&self.transactions)
    }

    /// The last process to leave takes a checkpoint, so that the next open replays nothing.
    pub fn close(&mut self) -> Result<()> {
        let (presence, log) = (&self.transactions.presence, &self.transactions.log);
        if !std::mem::take(&mut self.has_joined) || presence.is_forked() {
            return Ok(());
        }
        let closed = match log.check_writable().is_ok()
            && presence.gate.take().is_ok()
            && presence.gate.is_alone()?
        {
            true => self.take_last_checkpoint(),
            false => Ok(()),
        };
        presence.leave();
        closed
    }

    fn take_last_checkpoint(&self) -> Result<()> {
        let (books, log) = (&self.transactions, &self.transactions.log);
        let mut ledger = books.lock()?;
        let is_large = ledger.segments.extents() > 4 || ledger.index.levels() > 3;
        let shrinks = is_large && ledger.table.xids().is_empty();
        if shrinks {
            ledger.segments.jump_to(log.split(log.end()).0 + 1)?;
            ledger.segments.shrink_to(2);
            ledger.index.shrink()?;
        } else if log.mode.is_power
            && self.checkpoints.machine[1] != 0
            && ledger.index.is_saved_to(log.end())
        {
            return Ok(());
        }
        drop(ledger);
        match self.checkpoints.take(books, CLOSED, log.mode.is_power) {
            // Without the checkpoint the next open replays the tail, and nothing is lost.
            Err(error) if error.kind() == ErrorKind::Io => Ok(()),
            Ok(()) if shrinks => {
                log.file().set_size(2 * log.segment_bytes()).doing("shrinking", log::FILE)?;
                books.lock()?.index.trim()
            }
            taken => taken,
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // Everything acknowledged is in the log, so a failure here loses nothing.
        let _ = self.close();
    }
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
    ledger.segments.jump_to(1)?;
    ledger.segments.make_room(0, 0)?;
    ledger.rebuild_index(false)?;
    drop(ledger);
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
    if disk.stat(home.fd, first).doing("reading", COPIES[0])?.born == 0
        && disk.generation(home.fd, first) == 0
    {
        return Err(unsupported("the file system keeps neither birth times nor inode generations"));
    }
    Ok(())
}

/// Such an overlay gives its files their layer's device, and its directories made-up numbers.
fn check_overlay(home: &Home, log: &Log) -> Result<()> {
    let device = home.disk.stat(log.file().fd, b"").doing("reading", log::FILE)?.device;
    if device != home.stat.device && home.disk.is_overlay(home.fd).doing("reading", "")? {
        return Err(unsupported(
            "this overlay has layers on two file systems and xino off, so its directories' inode numbers do not last; mount it with xino=on",
        ));
    }
    Ok(())
}

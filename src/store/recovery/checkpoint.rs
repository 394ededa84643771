//! Taking checkpoints and hints.
//!
//! A checkpoint is written twice, after the log and the index are synced. Either copy serves, so
//! one may be torn or damaged. A hint has the same bytes and is written far more often, with no
//! sync; it is trusted only on the boot and mount that wrote it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::snapshot::{COPIES, Head, Snapshot};
use crate::ErrorKind;
use crate::os::disk::{Open, Reach};
use crate::os::error::{Doing, Error, Result};
use crate::os::file::File;
use crate::os::home::Home;
use crate::os::lock::Mutex;
use crate::os::shared::{Carver, Part, shareable};
use crate::store::log::Log;
use crate::store::transactions::{Books, Upkeep};

const HINT: &str = "hint";

#[repr(C)]
struct Schedule {
    /// Held while either is written, and guards the rest.
    turn: Mutex,
    /// Both copies are known to be whole and on the disk.
    copies_agree: AtomicU32,
    /// The log positions of the next of either, and of the next checkpoint.
    next: AtomicU64,
    next_checkpoint: AtomicU64,
}

shareable!(atomic Schedule);

pub(super) struct Checkpoints {
    home: Arc<Home>,
    hint: File,
    /// The boot and the mount that this process sees.
    pub machine: [u64; 2],
    schedule: Part<Schedule>,
}

impl Checkpoints {
    pub fn open(home: &Arc<Home>, how: Open, boot: u64, carver: &mut Carver) -> Result<Self> {
        let mount = if home.stat.is_mount_unique { home.stat.mount } else { 0 };
        let (hint, schedule) = (home.file(HINT, how)?, carver.state());
        Ok(Self { home: home.clone(), hint, machine: [boot, mount], schedule })
    }

    pub fn read_hint(&self, salt: u64) -> Result<Option<Snapshot>> {
        Ok(Snapshot::read(&self.hint, HINT)?.filter(|hint| hint.head.salt == salt))
    }

    pub fn erase_hint(&self) -> Result<()> {
        self.hint.write(0, &[0; 16]).doing("writing", HINT)
    }

    /// Counts towards the next checkpoint from the one at `position`, and says whether it is due.
    pub fn count_from(&self, log: &Log, position: u64) -> bool {
        let next = position + u64::from(log.mode.geometry.checkpoint_bytes);
        self.schedule.next_checkpoint.store(next, Relaxed);
        self.schedule.next.store(next, Relaxed);
        log.end() >= next
    }

    /// Without a hint an open replays more, so a failure to write it is no error.
    pub fn write_hint(&self, books: &Books) -> Result<()> {
        let hint = Snapshot::take(&mut books.lock()?, self.machine, 0);
        let interval = (books.log.mode.geometry.checkpoint_bytes as usize / 256)
            .max(32 * (hint.bytes.len() - size_of::<Head>()));
        let next =
            self.schedule.next_checkpoint.load(Relaxed).min(hint.head.position + interval as u64);
        self.schedule.next.store(next, Relaxed);
        let _ = self.hint.write(0, &hint.bytes);
        Ok(())
    }

    pub fn write_copy(
        &self,
        log: &Log,
        name: &'static str,
        bytes: &[u8],
        durably: bool,
    ) -> Result<()> {
        let copy = self.home.file(name, Open::Create)?;
        copy.write(0, bytes).doing("writing", name)?;
        if durably { log.sync(copy.fd, Reach::Data) } else { Ok(()) }
    }

    /// Waits until no one else is writing a checkpoint or a hint.
    pub fn turn<'c>(&'c self, books: &'c Books) -> Result<impl Sized + 'c> {
        self.schedule.turn.lock(&*books.presence)
    }

    /// Both copies are whole, and need not be on the disk.
    pub fn note_copies_agree(&self) {
        self.schedule.copies_agree.store(1, Relaxed);
    }

    /// After a checkpoint with no transaction: gives back what larger ones have left.
    pub fn shrink(&self, books: &Books) -> Result<()> {
        const BLOCK_BYTES: u64 = 4096;
        // Only a whole hint shows the next open that it is on the same mount.
        self.write_hint(books)?;
        self.hint.shorten(BLOCK_BYTES).doing("shrinking", HINT)?;
        COPIES.into_iter().try_for_each(|name| {
            self.home.file(name, Open::Write)?.shorten(BLOCK_BYTES).doing("shrinking", name)
        })
    }

    /// The caller has the turn, or is the only process.
    pub fn take(&self, books: &Books, flags: u32, durably: bool) -> Result<Head> {
        books.log.check_writable()?;
        let mut ledger = books.lock()?;
        let (Snapshot { head, bytes, .. }, epoch) =
            (Snapshot::take(&mut ledger, self.machine, flags), ledger.index.epoch());
        ledger.index.begin_checkpoint(head.position);
        drop(ledger);
        self.count_from(&books.log, head.position);
        let copies_agree = self.schedule.copies_agree.swap(0, Relaxed) != 0;
        books.save(head.position, durably)?;
        // One whole copy must be on the disk while the other is overwritten.
        let mut order = COPIES;
        if !copies_agree && let (Some(kept), _) = Snapshot::read_checkpoint(&self.home)? {
            self.write_copy(&books.log, kept.file, &kept.bytes, durably)?;
            order.sort_by_key(|&name| name == kept.file);
        }
        order
            .into_iter()
            .try_for_each(|name| self.write_copy(&books.log, name, &bytes, durably))?;
        self.schedule.copies_agree.store(1, Relaxed);
        let mut ledger = books.lock()?;
        ledger.segments.keep_from(head.keep_from);
        ledger.index.finish_checkpoint(head.position, epoch).map(|()| head)
    }

    /// Marks as unwritten everything that a failed sync may have lost.
    pub fn rewrite_unsynced(&self, books: &Books) -> Result<()> {
        self.schedule.copies_agree.store(0, Relaxed);
        let mut ledger = books.lock()?;
        ledger.segments.rewrite_tail().and_then(|()| ledger.index.rewrite())
    }

    /// Makes good what a failed sync left unwritten, while other processes have the store open.
    pub fn mend_failed_sync(&self, books: &Books) -> Result<()> {
        let _turn = self.turn(books)?;
        self.rewrite_unsynced(books)?;
        books.log.sync(books.log.file().fd, Reach::Data)?;
        self.take(books, 0, true)?;
        books.log.declare_sound(0);
        self.write_hint(books)
    }

    pub fn verify(&self, books: &Books) -> Result<()> {
        books.presence.check_process()?;
        let _none_being_written = self.turn(books)?;
        for name in COPIES {
            if Snapshot::read(&self.home.file(name, Open::Read)?, name)?.is_none() {
                let cause = "this copy of the checkpoint is not whole; recovery writes it again from the other";
                return Err(Error::damaged(cause, name).at(0));
            }
        }
        Ok(())
    }

    #[cold]
    fn take_what_is_due(&self, books: &Books) -> Result<()> {
        let Some(_turn) = self.schedule.turn.lock_within(&*books.presence, 0)? else {
            return Ok(());
        };
        let mut ledger = books.lock()?;
        let was_rebuilt = !ledger.index.has_header() && !ledger.index.is_stale();
        let is_due = was_rebuilt || books.log.end() >= self.schedule.next_checkpoint.load(Relaxed);
        if is_due {
            ledger.segments.trim();
        }
        drop(ledger);
        let taken = is_due.then(|| self.take(books, 0, books.log.mode.is_power));
        taken.transpose().and(self.write_hint(books))
    }
}

impl Upkeep for Checkpoints {
    /// What finds no space, or no time, is tried again later.
    fn keep_up(&self, books: &Books) -> Result<()> {
        if books.log.end() < self.schedule.next.load(Relaxed) {
            return Ok(());
        }
        self.take_what_is_due(books).or_else(|error| match error.kind() {
            ErrorKind::Io | ErrorKind::NotReady | ErrorKind::Interrupted => Ok(()),
            _ => Err(error),
        })
    }
}

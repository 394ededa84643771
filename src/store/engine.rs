//! All that the public handles share: an open store, its piece and its queue.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use super::face::{Face, Holdings, LaterQueue, Piece};
use super::recovery::{Attachment, Options};
use super::tasks::{self, Progress, Queue, Task};
use super::transactions::Transactions;
use crate::os::error::Result;
use crate::{ErrorKind, Pieces};

pub(super) type Session = <Pieces as Piece>::Session;

pub(super) struct Engine {
    pub pieces: Pieces,
    pub queue: Arc<Queue>,
    pub attachment: Attachment,
}

impl Engine {
    pub fn open(root: &Path, options: &Options) -> Result<Arc<Self>> {
        let attachment = Attachment::open::<Pieces>(root.as_os_str().as_bytes(), options)?;
        let mode = attachment.transactions.log.mode;
        let later = LaterQueue::default();
        let face = Face::new(
            attachment.home.clone(),
            attachment.transactions.clone(),
            Some(later.clone()),
        );
        let drains = options.worker
            && !mode.is_read_only
            && (attachment.transactions.has_files_to_drain()?
                || !Pieces::owners(&attachment.home)?.is_empty());
        let pieces = Pieces::attach(face, root, attachment.is_new)?;
        // Small enough that closing never waits long.
        let budget_records = if mode.is_power { 256 } else { 64 };
        let engine = Arc::new_cyclic(|engine: &Weak<Self>| {
            let engine = engine.clone();
            let drain_step = move || {
                engine
                    .upgrade()
                    .map_or(Ok(Progress::Finished), |engine| engine.drain_step(budget_records))
            };
            Self { pieces, queue: Queue::new(options.worker, drain_step), attachment }
        });
        later.get_or_init(|| Arc::downgrade(&engine.queue));
        if drains {
            engine.queue.drain_later();
        }
        Ok(engine)
    }

    #[inline(always)]
    pub fn transactions(&self) -> &Arc<Transactions> {
        &self.attachment.transactions
    }

    pub fn face(&self) -> Face {
        Face::new(self.attachment.home.clone(), self.transactions().clone(), None)
    }

    pub fn drain_step(&self, budget_records: usize) -> Result<Progress> {
        tasks::drain_step(self.transactions(), &self.pieces, budget_records)
    }

    /// Waits until an aborted transaction is undone, and leaves the rest to the background if the
    /// caller stops waiting.
    pub fn undo_or_defer(&self, xid: u64) -> Result<()> {
        tasks::undo(self.transactions(), &self.pieces, xid, 0).inspect_err(|error| {
            if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::NotReady) {
                self.queue.drain_later();
            }
        })
    }

    /// Writes a prepared transaction's commit. Gives what [`finish_commit`](Self::finish_commit) needs.
    pub fn decide_to_commit(&self, gid: &[u8]) -> Result<(u64, u64, Option<Session>)> {
        let session = self.pieces.adopt(gid)?;
        self.transactions().decide(gid, true).map(|(xid, decided)| (xid, decided, session))
    }

    /// Makes a written commit durable, if `decided` says that it is not, and clears up after it.
    #[inline]
    pub fn finish_commit(
        &self,
        xid: u64,
        decided: Option<u64>,
        session: Option<Session>,
    ) -> Result<()> {
        decided.map_or(Ok(()), |decided| self.transactions().finish(xid, decided))?;
        self.pieces.ended(xid, session, true);
        Ok(())
    }

    /// A forked child has none of the queue's threads, and may find its lock held.
    pub fn queued<T: Send + 'static>(
        &self,
        submit: impl FnOnce(&Arc<Queue>) -> Task<T>,
    ) -> Task<T> {
        match self.transactions().presence.check_process() {
            Ok(()) => submit(&self.queue),
            Err(error) => Task::finished(Err(error)),
        }
    }
}

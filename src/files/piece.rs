//! What the store asks of file operations.

use std::boxed::Box;
use std::path::Path;
use std::vec::Vec;

use super::copies::origin::{Origin, Site};
use super::operations::session::Session;
use super::paths::directories::Directories;
use super::records::payload;
use super::root::Root;
use super::undo::undoer;
use super::{hold, stuck, walk};
use crate::os::error::{DIRECTORY, Result};
use crate::os::home::Home;
use crate::store::face::{Decision, Drain, Face, Holder, Holdings, Piece, Progress, Writer};
use crate::undo::Record;

pub(crate) struct Files {
    pub root: Root,
    origin: Origin,
}

impl Files {
    /// The caller holds no lease.
    #[inline]
    pub fn site(&self) -> Result<Site<'_>> {
        self.origin.load(&self.root)
    }
}

/// The piece that a store carries, of which file operations are one part.
pub(crate) trait WithFiles: Piece {
    fn files(&self) -> &Files;

    /// Finishes whatever the transaction must have done before its next file operation.
    fn make_way<'s>(&self, session: &'s mut Self::Session) -> Result<&'s mut LazySession>;
}

/// Made by a transaction's first file operation.
#[derive(Default)]
pub(crate) struct LazySession(pub Option<Box<Session>>);

impl Piece for Files {
    type Session = LazySession;

    fn attach(store: Face, path: &Path, is_new: bool) -> Result<Self> {
        let files = Self { root: Root::new(store, path)?, origin: Origin::default() };
        if is_new {
            files.site()?;
        }
        Ok(files)
    }

    #[inline]
    fn sync(
        &self,
        _: &mut Writer,
        session: &mut LazySession,
        decision: Option<Decision>,
    ) -> Result<()> {
        let Some(session) = &mut session.0 else { return Ok(()) };
        if decision == Some(Decision::Commit) {
            session.unsynced.forget_hold();
        }
        session.unsynced.sync(&self.root)
    }

    fn forget_from(&self, session: &mut LazySession, position: u64) {
        if let Some(session) = &mut session.0 {
            session.published.forget_from(position);
        }
    }

    #[inline]
    fn ended(&self, xid: u64, session: Option<LazySession>, has_committed: bool) {
        match session {
            Some(LazySession(None)) => {}
            Some(LazySession(Some(session))) => session.hold.remove(&self.root, xid),
            None => hold::remove(&self.root, xid, has_committed),
        }
    }

    fn describe(&self, record: &Record<'_>) -> Result<(&'static str, Vec<u8>)> {
        payload::decode(record).map(|inverse| (inverse.what(), inverse.path().to_vec()))
    }

    fn held_bytes(&self, of: Holder<'_>) -> Result<u64> {
        let root = &self.root;
        Ok(match of {
            Holder::Store => walk::allocated_bytes(root, root.top.0, DIRECTORY.as_bytes()),
            Holder::Transaction(xid) => hold::allocated_bytes(root, xid),
            Holder::Record(record) => {
                let inverse = payload::decode(record)?;
                let held = inverse.places().iter().find(|place| place.is_in_hold());
                held.map(|place| place.split()).map_or(0, |(above, name)| {
                    let hold = Directories::default().walk(root, above);
                    hold.map_or(0, |hold| walk::allocated_bytes(root, hold.fd, name))
                })
            }
        })
    }

    fn is_stuck(&self, xid: u64) -> bool {
        stuck::exists(&self.root, xid)
    }
}

impl Drain for Files {
    fn undo(&self, xid: u64, lowest: u64) -> Result<()> {
        undoer::undo(self.site()?, xid, lowest)
    }

    fn step(&self, xid: u64, budget_records: usize) -> Result<Progress> {
        undoer::step(self.site()?, xid, budget_records)
    }

    fn sweep(&self) -> Result<()> {
        // Listed first: a transaction that begins meanwhile is then not taken for one that has ended.
        let (mut owners, mut unfinished) =
            (Self::owners(self.root.store.home())?, self.root.store.unfinished()?);
        unfinished.sort_unstable();
        owners.retain(|xid| unfinished.binary_search(xid).is_err());
        owners.sort_unstable();
        owners.dedup();
        owners.into_iter().for_each(|xid| hold::remove(&self.root, xid, false));
        Ok(())
    }
}

impl Holdings for Files {
    fn owners(home: &Home) -> Result<Vec<u64>> {
        hold::owners(home)
    }

    fn distrust(home: &Home, xid: u64) -> Result<()> {
        hold::distrust(home, xid)
    }
}

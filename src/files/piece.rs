//! What the store asks of file operations and paged files.

use std::boxed::Box;
use std::path::Path;
use std::vec::Vec;

use super::copies::origin::{Origin, Site};
use super::operations::session::Session;
use super::pages::duty::{Duties, Lingering};
use super::pages::session::PageSession;
use super::paths::directories::Directories;
use super::records::payload;
use super::root::Root;
use super::undo::undoer::{self, Policy};
use super::{hold, stuck, walk};
use crate::os::error::{DIRECTORY, Result};
use crate::os::home::Home;
use crate::store::face::{Decision, Drain, Face, Holder, Holdings, Piece, Progress, Writer};
use crate::undo::Record;

pub(crate) struct Files {
    pub root: Root,
    origin: Origin,
    lingering: Lingering,
}

impl Files {
    /// The caller holds no lease.
    #[inline]
    pub fn site(&self) -> Result<Site<'_>> {
        self.origin.load(&self.root)
    }
}

/// What an open transaction keeps. Each part is made when it is first needed.
#[derive(Default)]
pub(crate) struct Sessions {
    pub(super) files: Option<Box<Session>>,
    pub(super) pages: Option<Box<PageSession>>,
    duties: Option<Box<Duties>>,
    /// The transaction was prepared, so nothing here knows what its hold has.
    is_adopted: bool,
}

impl Piece for Files {
    type Session = Sessions;

    fn attach(store: Face, path: &Path, is_new: bool) -> Result<Self> {
        let (origin, lingering) = Default::default();
        let files = Self { root: Root::new(store, path)?, origin, lingering };
        if is_new {
            files.site()?;
        }
        Ok(files)
    }

    #[inline]
    fn sync(
        &self,
        writer: &mut Writer,
        of: &mut Sessions,
        decision: Option<Decision>,
    ) -> Result<()> {
        if let (Some(files), Some(_)) = (&mut of.files, decision) {
            files.unsearched.search_all(&self.root, &mut files.directories)?;
        }
        match (&mut of.pages, decision) {
            (None, _) => {}
            (Some(pages), None) => pages.forget_shares(&self.root)?,
            (Some(pages), Some(how)) => {
                pages.decide((self.site()?, writer), how, &mut of.duties)?
            }
        }
        let Some(files) = &mut of.files else { return Ok(()) };
        if decision == Some(Decision::Commit) {
            files.unsynced.forget_hold();
        }
        files.unsynced.sync(&self.root)
    }

    fn forget_from(&self, session: &mut Sessions, position: u64) {
        session.files.iter_mut().for_each(|files| files.published.forget_from(position));
    }

    fn adopt(&self, gid: &[u8]) -> Result<Option<Sessions>> {
        let Some(xid) = self.root.store.prepared_as(gid)? else { return Ok(None) };
        let duties = Duties::of_prepared(&self.root, &self.origin, xid)?;
        Ok(Some(Sessions { duties, is_adopted: true, ..Sessions::default() }))
    }

    fn leaves_nothing(&self, xid: u64, session: &Sessions) -> bool {
        session.duties.is_none() && hold::is_empty(&self.root, xid)
    }

    #[inline]
    fn ended(&self, xid: u64, session: Option<Sessions>, has_committed: bool) {
        let Some(session) = session else { return hold::remove(&self.root, xid, has_committed) };
        // The commit stands. A guard that stays up is left to the drain.
        let _ = session.duties.map(|duties| duties.discharge(self.site()?, &self.lingering));
        match session.files {
            Some(files) => files.hold.remove(&self.root, xid),
            None if session.is_adopted => hold::remove(&self.root, xid, has_committed),
            None => {}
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
        undoer::whole_pass(self.site()?, xid, lowest.max(1), &mut Policy::Report)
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

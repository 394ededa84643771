//! What the store asks of paged files. The rest it asks of file operations, through here.

use std::boxed::Box;
use std::path::Path;
use std::sync::Arc;
use std::vec::Vec;

use super::changes::Changes;
use super::duty::{Duties, Lingering, log_unwatched};
use super::held::AllHeld;
use super::writing::{self, Writing};
use crate::ErrorKind;
use crate::files::operations::round::Work;
use crate::files::paths::directories::Directories;
use crate::files::paths::keys;
use crate::files::piece::{Files, LazySession, WithFiles};
use crate::files::records::paged::{Part, Shape};
use crate::files::root::Root;
use crate::os::error::{Error, Result};
use crate::os::home::Home;
use crate::store::face::{Decision, Drain, Face, Holder, Holdings, Piece, Progress, Writer};
use crate::undo::Record;

pub(crate) struct FilesAndPages {
    files: Files,
    pub(super) held: AllHeld,
    lingering: Lingering,
}

#[derive(Default)]
pub(crate) struct Session {
    files: LazySession,
    /// Made by the transaction's first write of a page.
    pages: Option<Box<PageSession>>,
}

#[derive(Default)]
struct PageSession {
    changed: Vec<Changes>,
    page: Vec<u8>,
    duties: Option<Duties>,
    /// The transaction was prepared, and this is all of its session that there is.
    is_adopted: bool,
}

impl FilesAndPages {
    /// Gives the transaction a share in the file at a path, and lets it work there.
    pub(super) fn change(
        &self,
        writer: &mut Writer,
        session: &mut Session,
        (given, shape): (&Arc<[u8]>, Shape),
        change: impl FnOnce(&mut Writing<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        writer.check_usable()?;
        let (site, held) = (self.files.site()?, &self.held);
        let work = &mut Work { site, writer, session: session.files.0.get_or_insert_default() };
        let PageSession { changed, page, .. } = &mut **session.pages.get_or_insert_default();
        let is_current = |changes: &Changes| {
            changes.is_shared && changes.given == *given && changes.file.shape == shape
        };
        let at = match changed.iter().rposition(is_current) {
            Some(at) => at,
            None => {
                let new = writing::share(work, held, given, shape)?;
                // It may have been changed before, or under another name.
                if let Some(at) = changed.iter().position(|old| old.file.key == new.file.key) {
                    changed[at]
                        .make_durable(site.root, held)
                        .inspect_err(|_| work.writer.doom())?;
                    changed.swap_remove(at);
                }
                changed.push(new);
                changed.len() - 1
            }
        };
        change(&mut Writing { work, held, changes: &mut changed[at], page })
    }

    /// What the session knows of its files holds only until something else changes them.
    fn forget_shares(&self, pages: &mut PageSession) -> Result<()> {
        for changes in &mut pages.changed {
            changes.make_durable(&self.files.root, &self.held)?;
            changes.is_shared = false;
        }
        Ok(())
    }

    fn pass_on_duties(
        &self,
        writer: &mut Writer,
        pages: &mut PageSession,
        decision: Decision,
    ) -> Result<()> {
        let root = &self.files.root;
        for changes in pages.changed.iter_mut().filter(|each| each.file.shape.guard.is_some()) {
            // A prepared share in a file without its guard would be taken for a replaced file's.
            if matches!(decision, Decision::Prepare) && !changes.is_raised {
                let share = keys::share(changes.file.key, writer.xid());
                if self.files.site()?.owner(share, None)?.is_some_and(|held| !held.0.is_aborted) {
                    changes.open_the_way(root)?;
                }
            }
            if !changes.is_shared && changes.file.answers_to(root, &changes.token)? {
                check_in_place(root, changes)?;
            }
            let duty = changes.record(Part::Duty);
            match decision {
                Decision::Commit => Duties::take_on(&mut pages.duties, root, &changes.file, duty)?,
                Decision::Prepare => log_unwatched(writer, duty)?,
            }
        }
        Ok(())
    }
}

/// After a crash, only the path in its duty would lead to the file.
fn check_in_place(root: &Root, changes: &Changes) -> Result<()> {
    let duty = changes.record(Part::Duty);
    let reached = Directories::default().walk(root, duty.place.split().0);
    match reached.and_then(|parent| root.disk.stat(parent.fd, duty.place.split().1)) {
        Ok(stat) if duty.identity.may_be(&stat) => Ok(()),
        _ => {
            let cause =
                "a transaction cannot move or remove a guarded file after changing its pages";
            Err(Error::new(ErrorKind::State, cause).in_file(&changes.path))
        }
    }
}

impl WithFiles for FilesAndPages {
    #[inline]
    fn files(&self) -> &Files {
        &self.files
    }

    #[inline]
    fn make_way<'s>(&self, session: &'s mut Session) -> Result<&'s mut LazySession> {
        session.pages.as_mut().map_or(Ok(()), |pages| self.forget_shares(pages))?;
        Ok(&mut session.files)
    }
}

impl Piece for FilesAndPages {
    type Session = Session;

    fn attach(store: Face, root: &Path, is_new: bool) -> Result<Self> {
        let files = Files::attach(store, root, is_new)?;
        Ok(Self { files, held: AllHeld::default(), lingering: Lingering::default() })
    }

    #[inline]
    fn sync(
        &self,
        writer: &mut Writer,
        session: &mut Session,
        decision: Option<Decision>,
    ) -> Result<()> {
        match (&mut session.pages, decision) {
            (None, _) => {}
            (Some(pages), None) => self.forget_shares(pages)?,
            (Some(pages), Some(decision)) => {
                for changes in &mut pages.changed {
                    changes.make_durable(&self.files.root, &self.held)?;
                }
                self.pass_on_duties(writer, pages, decision)?;
            }
        }
        self.files.sync(writer, &mut session.files, decision)
    }

    fn forget_from(&self, session: &mut Session, position: u64) {
        self.files.forget_from(&mut session.files, position);
    }

    fn adopt(&self, gid: &[u8]) -> Result<Option<Session>> {
        let Some(xid) = self.files.root.store.prepared_as(gid)? else { return Ok(None) };
        Ok(Duties::of_prepared(&self.files, xid)?.map(|duties| {
            let pages =
                PageSession { duties: Some(duties), is_adopted: true, ..PageSession::default() };
            Session { files: LazySession::default(), pages: Some(Box::new(pages)) }
        }))
    }

    #[inline]
    fn ended(&self, xid: u64, session: Option<Session>, has_committed: bool) {
        let (mut files, pages) =
            session.map_or((None, None), |session| (Some(session.files), session.pages));
        if let Some(pages) = pages {
            files = files.filter(|_| !pages.is_adopted);
            // The commit stands. A guard that stays up is left to the drain.
            let _ =
                pages.duties.map(|duties| duties.discharge(self.files.site()?, &self.lingering));
        }
        self.files.ended(xid, files, has_committed);
    }

    fn describe(&self, record: &Record<'_>) -> Result<(&'static str, Vec<u8>)> {
        self.files.describe(record)
    }

    fn held_bytes(&self, of: Holder<'_>) -> Result<u64> {
        self.files.held_bytes(of)
    }

    fn is_stuck(&self, xid: u64) -> bool {
        self.files.is_stuck(xid)
    }
}

impl Drain for FilesAndPages {
    fn undo(&self, xid: u64, lowest: u64) -> Result<()> {
        self.files.undo(xid, lowest)
    }

    fn step(&self, xid: u64, budget_records: usize) -> Result<Progress> {
        self.files.step(xid, budget_records)
    }

    fn sweep(&self) -> Result<()> {
        self.files.sweep()
    }
}

impl Holdings for FilesAndPages {
    fn owners(home: &Home) -> Result<Vec<u64>> {
        Files::owners(home)
    }

    fn distrust(home: &Home, xid: u64) -> Result<()> {
        Files::distrust(home, xid)
    }
}

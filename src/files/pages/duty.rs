//! Lifting guards after a commit.
//!
//! A commit forgets its records, and a guard that no record answers for is taken for a copy's. So
//! just before, a second transaction logs the same duties. It commits once the guards are durably
//! down. If its process dies first, its undo lifts them.

use std::boxed::Box;
use std::sync::Mutex;
use std::vec::Vec;

use super::changes::append;
use super::file::{PagedFile, failed};
use super::record::{Paged, Part, Token};
use super::stakes;
use super::undo::locate;
use crate::files::copies::origin::{Origin, Site};
use crate::files::paths::directories::Directories;
use crate::files::records::inverse::Inverse;
use crate::files::records::payload;
use crate::files::root::Root;
use crate::os::error::Result;
use crate::os::locked;
use crate::store::face::{Family, Writer};

/// Dropping it leaves the guards to the drain.
pub(crate) struct Duties {
    writer: Writer,
    guards: Vec<(PagedFile, Token)>,
}

/// The last such transaction, and the end of its commit record. That needs no sync of its own, so
/// the next one frees its slot.
#[derive(Default)]
pub(crate) struct Lingering(Mutex<Option<(u64, u64)>>);

pub(super) fn log_unwatched(writer: &mut Writer, duty: Paged<'_>) -> Result<()> {
    writer.start_watch();
    append(writer, duty).map(drop)
}

impl Duties {
    pub(super) fn take_on(
        duties: &mut Option<Box<Self>>,
        root: &Root,
        file: &PagedFile,
        duty: Paged<'_>,
    ) -> Result<()> {
        let duties = match duties {
            Some(duties) => duties,
            None => duties.insert(Self { writer: root.store.begin()?, guards: Vec::new() }.into()),
        };
        duties.guards.push((file.clone(), duty.token));
        let (identity, file_key) = (file.descriptor.identity, file.key);
        log_unwatched(&mut duties.writer, Paged { identity, file_key, ..duty })
    }

    /// A prepared transaction's duties are its newest records.
    pub fn of_prepared(root: &Root, origin: &Origin, xid: u64) -> Result<Option<Box<Self>>> {
        let mut duties = None;
        root.store.reader(xid).walk(&[Family::Files], |_, record| {
            let mut inverse = payload::decode(record)?;
            if !matches!(inverse, Inverse::Paged(_)) {
                return Ok(false);
            }
            let site = origin.load(root)?;
            site.translation(record.position()).map_or(Ok(()), |here| here.apply(&mut inverse))?;
            let Inverse::Paged(duty @ Paged { part: Part::Duty, .. }) = inverse else {
                return Ok(false);
            };
            if let Some(file) = locate(root, &mut Directories::default(), &duty).map_err(failed)? {
                Self::take_on(&mut duties, root, &file, duty)?;
            }
            Ok(true)
        })?;
        Ok(duties)
    }

    pub fn discharge(mut self, site: Site<'_>, lingering: &Lingering) -> Result<()> {
        for (file, token) in &self.guards {
            if stakes::lift_if_last(site, file, token)? {
                file.sync(site.root)?;
            }
        }
        let own = self.writer.commit()?.map(|decided| (self.writer.xid(), decided));
        let last = std::mem::replace(&mut *locked(&lingering.0), own);
        last.map_or(Ok(()), |(xid, decided)| site.root.store.finish(xid, decided))
    }
}

impl Drop for Duties {
    fn drop(&mut self) {
        if self.writer.is_open() && !self.writer.is_forked() {
            self.writer.abort();
        }
    }
}

//! Weighing the [evidence](crate::files::evidence) before one record is undone.

use std::vec::Vec;

use crate::files::evidence::{Doubt, Time, nanoseconds, rough_size};
use crate::files::records::inverse::Inverse;
use crate::files::records::payload::{self, ANYONES, EVIDENCE, MOVED_IN, STAMPED};
use crate::os::disk::{FileType, Stat};
use crate::os::error::Result;
use crate::undo::Record;

/// Who wrote last to a file that a record changed in place.
#[derive(PartialEq, Eq)]
pub(super) enum Author {
    Own,
    /// The transaction, but the sign of that is one which undo would wipe out.
    OwnUnstamped,
    Another,
}

#[derive(Clone, Copy)]
pub(super) struct Judge<'j> {
    pub doubt: Doubt<'j>,
    pub record: &'j Record<'j>,
    /// A detour has put the last of its file's replacements in the place of the record's own.
    pub is_detoured: bool,
    /// See [`given_up`](super::given_up).
    pub is_stamp_void: bool,
}

impl Judge<'_> {
    /// 0 in most records of releases 0.1 and 0.2, which are undone without any.
    pub fn evidence(&self) -> u32 {
        self.record.offset() & EVIDENCE
    }

    /// Whether deleting the file or the link that the record placed would lose another's work.
    pub fn is_anothers(&self, inverse: &Inverse<'_>, stat: &Stat) -> bool {
        let (stamp, doubt) = (self.doubt.stamp(), self.doubt);
        match self.evidence() {
            0 | ANYONES => false,
            // The transaction gave it a further name, and that is now the last.
            _ if inverse.placed().is_none() => stat.links == 1,
            _ if self.is_stamp_void => true,
            STAMPED => {
                let born = if doubt.is_copy { 0 } else { stat.born };
                !stamp.is_on(stat) && !doubt.may_lack_stamp(stat, born)
            }
            MOVED_IN => true,
            _ if self.is_detoured && (stamp.is_on(stat) || !stamp.fits(stat)) => false,
            fingerprint => !doubt.has_fingerprint(stat, fingerprint),
        }
    }

    /// Whether the original that the record moved to the hold has been cut short there.
    pub fn is_damaged(&self, inverse: &Inverse<'_>, original: &Stat) -> bool {
        let size = match inverse {
            _ if self.evidence() == 0 || original.file_type != FileType::Regular => return false,
            Inverse::Exchange(.., likeness) => rough_size(likeness.size_bytes),
            _ => self.evidence(),
        };
        self.doubt.was_cut(original, size)
    }

    /// For a record that is [`STAMPED`]. `before` is the time that it restores.
    pub fn author(&self, stat: &Stat, before: Time) -> Result<Author> {
        if self.doubt.stamp().is_on(stat) || self.doubt.has_time(stat, before) {
            return Ok(Author::Own);
        }
        // A crash may have left the file as an older record has it, or as its undo left it.
        let (mut earliest, mut buffer) = (before, Vec::new());
        let mut reader = self.doubt.root.store.reader(self.record.xid());
        let (key, mut position) = (self.record.keys()[0], self.record.links()[0]);
        while position != 0 {
            buffer.clear();
            let older = reader.read(position, &mut buffer)?;
            if let Some(contents) = payload::decode(&older)?.contents() {
                if self.doubt.has_time(stat, contents.modified) {
                    return Ok(Author::OwnUnstamped);
                }
                earliest = earliest.min(contents.modified);
            }
            let link = older.keys().iter().zip(older.links()).find(|(own, _)| **own == key);
            position = link.map(|(_, &link)| link).filter(|&link| link < position).unwrap_or(0);
        }
        let is_own = self.doubt.may_lack_stamp(stat, nanoseconds(earliest));
        Ok(if is_own { Author::OwnUnstamped } else { Author::Another })
    }
}

//! The undo of a guarded file that is no longer there, kept in `.rescind` under the guard's token.
//! 1. Once the file exists, all undo with that token goes into it, and nothing else lifts the guard.
//! 2. Each page has its own slot, so the oldest image ends up there however often undo is repeated.

use std::string::String;
use std::vec::Vec;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::file::{PagedFile, failed};
use super::record::{Paged, Part, Token};
use crate::files::root::Root;
use crate::os::disk::{Change, Io, Open, if_there};
use crate::os::error::{Doing, Result};
use crate::os::file::File;

pub(crate) const PREFIX: &str = "abandoned-pages-";
/// The size to go back to, plus one, or 0.
const SIZE_OFFSET: u64 = 0;
/// Not 0 if the file was overwritten in place. Pages that matched were then left out.
const PARTIAL_OFFSET: u64 = 8;
const HEAD_OFFSET: u64 = 16;
/// Each slot is an image's length plus one, or 0, and then the image.
const SLOTS_OFFSET: u64 = 8192;

/// The file's path follows it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    identity: [u64; 3],
    page_bytes: u64,
    path_bytes: u64,
}

pub(crate) fn name_for(token: &Token) -> String {
    std::format!("{PREFIX}{:032x}", u128::from_be_bytes(*token))
}

pub(crate) fn exists(root: &Root, token: &Token) -> Result<bool> {
    let name = name_for(token);
    Ok(if_there(root.disk.stat(root.home.0, name.as_bytes())).doing("reading", &name)?.is_some())
}

pub(crate) struct Aside(pub File);

impl Aside {
    pub fn begin(root: &Root, paged: &Paged<'_>, is_partial: bool) -> Io<Self> {
        let name = name_for(&paged.token);
        let (file, path) =
            (File::open(&root.disk, root.home.0, name.as_bytes(), Open::Create)?, paged.place.path);
        let (identity, page_bytes) = (paged.identity.numbers(), paged.shape.page_bytes);
        let head = Head { identity, page_bytes, path_bytes: path.len() as u64 };
        if is_partial {
            file.write(PARTIAL_OFFSET, 1u64.as_bytes())?;
        }
        file.write(HEAD_OFFSET, &[head.as_bytes(), path].concat()).map(|()| Self(file))
    }

    pub fn keep(&self, paged: &Paged<'_>) -> Io<()> {
        match paged.part {
            Part::Size { base_bytes, .. } => self.0.write(SIZE_OFFSET, (base_bytes + 1).as_bytes()),
            Part::Image(image) => {
                let slot = image.number.saturating_mul(paged.shape.page_bytes + 8);
                let bytes = [(image.length as u64 + 1).as_bytes(), &image.contents()].concat();
                self.0.write(slot.saturating_add(SLOTS_OFFSET), &bytes)
            }
            Part::Duty | Part::Share => Ok(()),
        }
    }

    pub fn open(root: &Root, name: &[u8]) -> Io<Self> {
        File::open(&root.disk, root.home.0, name, Open::Read).map(Self)
    }

    fn read<T: FromBytes + IntoBytes>(&self, offset: u64) -> Io<T> {
        let mut value = T::new_zeroed();
        self.0.read(offset, value.as_mut_bytes()).map(|_| value)
    }

    /// Where the file was.
    pub fn path(&self) -> Io<Vec<u8>> {
        let mut path = std::vec![0; self.read::<Head>(HEAD_OFFSET)?.path_bytes.min(4096) as usize];
        self.0.read(HEAD_OFFSET + size_of::<Head>() as u64, &mut path).map(|_| path)
    }

    /// Undoes the very file that has come back, and says whether it could. No record with the token is
    /// pending, and no other caller is replaying it.
    pub fn replay(root: &Root, file: &PagedFile, token: &Token) -> Result<bool> {
        let (name, page_bytes) = (name_for(token), file.shape.page_bytes);
        let aside = Self::open(root, name.as_bytes()).doing("opening", &name)?;
        let ([size, partial], head): ([u64; 2], Head) =
            (aside.read(SIZE_OFFSET).map_err(failed)?, aside.read(HEAD_OFFSET).map_err(failed)?);
        let identity = file.descriptor.identity;
        if partial != 0
            || head.page_bytes != page_bytes
            || !identity.is(&identity.with_numbers(head.identity))
        {
            return Ok(false);
        }
        let (stride, mut number) = (page_bytes + 8, 0);
        let mut image = std::vec![0; page_bytes as usize];
        while let Some((data, _)) =
            root.disk.next_data(aside.0.fd, SLOTS_OFFSET + number * stride).map_err(failed)?
        {
            number = number.max(data.saturating_sub(SLOTS_OFFSET) / stride);
            let slot = SLOTS_OFFSET + number * stride;
            if let Some(length) = aside.read::<u64>(slot).map_err(failed)?.checked_sub(1) {
                let image = &mut image[..length.min(page_bytes) as usize];
                aside.0.read(slot + 8, image).map_err(failed)?;
                file.write(root, token, number * page_bytes, image)?;
            }
            number += 1;
        }
        size.checked_sub(1).map_or(Ok(()), |size_bytes| file.set_size(root, token, size_bytes))?;
        file.sync(root)?;
        root.store.latch(file.key).and_then(|_latch| file.lift(token))?;
        file.sync(root)?;
        root.disk.change(root.home.0, name.as_bytes(), Change::Unlink).doing("removing", &name)?;
        Ok(true)
    }
}

//! Putting page images back, a page at a time.

use core::cmp::Reverse;

use super::record::{KIND_PAGE_IMAGE, Record};
use crate::{Error, ErrorKind};

/// Reorders one step of a walk so that the images of each page lie together, still newest first.
///
/// A record of another kind may depend on any page, so it keeps its place and no image crosses it.
pub fn group_by_page(records: &mut [Record<'_>]) {
    for images in records.split_mut(|record| record.kind != KIND_PAGE_IMAGE) {
        images.sort_unstable_by_key(|image| (page_of(image), Reverse(image.position)));
    }
}

/// Applies the images at the front of `records` that belong to one page, and returns how many.
/// `page` is the page that the first record's key names.
///
/// # Errors
/// `Argument` if the first record is no page image. `TooSmall`, with the record's position, if an
/// image reaches beyond `page`. The page is then unchanged.
#[inline]
pub fn apply_page(records: &[Record<'_>], page: &mut [u8]) -> Result<usize, Error> {
    let key = records.first().and_then(page_of).ok_or(Error::argument("not a page image"))?;
    let mut count = 0;
    for image in records.iter().take_while(|record| page_of(record) == Some(key)) {
        if u64::from(image.offset) + u64::from(image.payload_bytes) > page.len() as u64 {
            let error = Error::new(ErrorKind::TooSmall, "an image reaches beyond its page");
            return Err(error.at(image.position));
        }
        count += 1;
    }
    for image in &records[..count] {
        page[image.offset as usize..][..image.payload().len()].copy_from_slice(image.payload());
    }
    Ok(count)
}

#[inline(always)]
fn page_of(record: &Record<'_>) -> Option<u64> {
    record.keys().first().copied().filter(|_| record.kind == KIND_PAGE_IMAGE)
}

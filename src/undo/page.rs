//! Putting page images back, a page at a time.

use core::cmp::Reverse;

use super::record::{KIND_PAGE_IMAGE, Record};
use crate::{Error, ErrorKind};

pub(super) const BEYOND: Error =
    Error::new(ErrorKind::TooSmall, "an image reaches beyond its page");

/// Reorders one step of a walk so that the images of each page lie together, still newest first.
///
/// A record of another kind may depend on any page, so it keeps its place and no image crosses it.
pub fn group_by_page(records: &mut [Record<'_>]) {
    for images in records.split_mut(|record| record.kind != KIND_PAGE_IMAGE) {
        if images.len() > MOST_HASHED || !group_by_hash(images) {
            images.sort_unstable_by_key(|image| (image.page(), Reverse(image.position)));
        }
    }
}

/// Sorting costs more than applying small images, so a step of up to this many is hashed.
const MOST_HASHED: usize = 256;
const SLOTS: usize = 4 * MOST_HASHED;

/// Groups in linear time, keeping the order within each page. Gives up, with nothing moved, on
/// pages that collide far more than chance would have them.
fn group_by_hash(images: &mut [Record<'_>]) -> bool {
    // A page's leader is its first image; a slot holds a leader's index plus 1.
    let mut slots = [0u16; SLOTS];
    let (mut leaders, mut sizes) = ([0u8; MOST_HASHED], [0u16; MOST_HASHED]);
    let (mut previous, mut grouped, mut collisions) = (0, true, 0);
    for (at, image) in images.iter().enumerate() {
        let page = image.page();
        let hash = page.unwrap_or(0).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut slot = (hash >> (64 - SLOTS.ilog2())) as usize;
        let leader = loop {
            let Some(leader) = usize::from(slots[slot]).checked_sub(1) else {
                slots[slot] = at as u16 + 1;
                break at;
            };
            if images[leader].page() == page {
                break leader;
            }
            (slot, collisions) = ((slot + 1) % SLOTS, collisions + 1);
            if collisions > SLOTS {
                return false;
            }
        };
        grouped &= leader == at || leader == previous;
        (leaders[at], previous) = (leader as u8, leader);
        sizes[leader] += 1;
    }
    if !grouped {
        gather(images, &mut leaders, &mut sizes);
    }
    true
}

/// A counting sort by leader, in place. `sizes` counts the images of each leader.
fn gather(images: &mut [Record<'_>], leaders: &mut [u8], sizes: &mut [u16]) {
    let (next_free, mut start) = (&mut sizes[..images.len()], 0);
    for size in next_free.iter_mut() {
        start += core::mem::replace(size, start);
    }
    let destinations = &mut leaders[..images.len()];
    for destination in destinations.iter_mut() {
        let free = &mut next_free[usize::from(*destination)];
        (*destination, *free) = (*free as u8, *free + 1);
    }
    for at in 0..images.len() {
        while usize::from(destinations[at]) != at {
            let to = destinations[at].into();
            images.swap(at, to);
            destinations.swap(at, to);
        }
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
    let key = records.first().and_then(Record::page).ok_or(Error::argument("not a page image"))?;
    let mut count = 0;
    for image in records.iter().take_while(|record| record.page() == Some(key)) {
        image.place_in(page).ok_or(BEYOND.at(image.position))?;
        count += 1;
    }
    for image in &records[..count] {
        page[image.offset as usize..][..image.payload().len()].copy_from_slice(image.payload());
    }
    Ok(count)
}

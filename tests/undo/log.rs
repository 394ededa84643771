//! The log, walks and page images, against copies of the pages; and every kind of damage.

use fastrand::Rng;
use rescind::undo::{self, FIRST_HOST_KIND, Log, NewRecord, Record, Walk};
use rescind::{Error, ErrorKind, Line, Region};

use crate::host::bytes_of;

type Pages = [[u8; 64]; 6];

/// The host's own record says that a page was rotated, which no image may cross.
fn roll_back(
    log: &Log<'_>,
    mut walk: Walk,
    budget: usize,
    pages: &mut Pages,
) -> Result<u64, Error> {
    let mut step = vec![Record::default(); budget];
    while let count @ 1.. = walk.next(log, &mut step)? {
        undo::group_by_page(&mut step[..count]);
        let (mut rest, mut locked) = (&step[..count], Vec::new());
        while let Some(record) = rest.first() {
            let page = record.keys()[0] as usize;
            if record.kind() == FIRST_HOST_KIND {
                pages[page].rotate_right(record.payload()[0].into());
                locked.clear();
                rest = &rest[1..];
            } else {
                assert!(!locked.contains(&page), "a page is locked once a batch");
                locked.push(page);
                rest = &rest[undo::apply_page(rest, &mut pages[page])?..];
            }
        }
    }
    Ok(walk.head())
}

#[test]
fn interleaved_chains_roll_back_to_any_savepoint_as_the_ring_wraps() {
    for seed in 0..100 {
        let (mut random, mut memory) = (Rng::with_seed(seed), vec![Line::ZERO; 500]);
        let mut log = Log::init(Region::new(&mut memory)).unwrap();
        for _ in 0..10 {
            let mut chains = [(); 4].map(|()| (0, [[0u8; 64]; 6], Vec::new()));
            for _ in 0..200 {
                let xid = random.u64(..4);
                let (head, pages, savepoints) = &mut chains[xid as usize];
                let (key, start) = (random.u64(..6), random.usize(..64));
                match random.u8(..20) {
                    0..2 => savepoints.push((log.end(), *pages)),
                    2 if !savepoints.is_empty() => {
                        savepoints.truncate(random.usize(1..=savepoints.len()));
                        let (savepoint, then) = *savepoints.last().unwrap();
                        let walk = Walk::new(xid, *head, savepoint);
                        *head = roll_back(&log, walk, random.usize(1..20), pages).unwrap();
                        assert_eq!(*pages, then);
                    }
                    3 => {
                        let (keys, by) = ([key], [start as u8]);
                        *head = log.append(xid, *head, NewRecord::host(256, &keys, &by)).unwrap();
                        pages[key as usize].rotate_left(start);
                    }
                    _ => {
                        let bytes = &mut pages[key as usize][start..random.usize(start..=64)];
                        let image = NewRecord::page_image(&key, start as u32, bytes);
                        *head = log.append(xid, *head, image).unwrap();
                        random.fill(bytes);
                    }
                }
            }
            for (xid, (head, pages, _)) in (0..).zip(&mut chains) {
                assert_eq!(roll_back(&log, Walk::new(xid, *head, 0), 32, pages), Ok(0));
                assert_eq!(*pages, [[0; 64]; 6]);
            }
            log.discard(log.end()).unwrap();
        }
        assert!(log.end() > 2 * 500 * 64);
    }
}

/// Transaction 1 wrote the 56-byte records at 64, 176 and 232, and transaction 2 the one at 120.
fn walk_after(damage: impl FnOnce(&mut [u8])) -> Result<u64, Error> {
    let mut memory = vec![Line::ZERO; 8];
    let mut log = Log::init(Region::new(&mut memory)).unwrap();
    for (xid, previous, position) in [(1, 0, 64), (2, 0, 120), (1, 64, 176), (1, 176, 232)] {
        assert_eq!(log.append(xid, previous, NewRecord::page_image(&0, 0, &[7; 8])), Ok(position));
    }
    damage(bytes_of(&mut memory));
    roll_back(&Log::attach(Region::new(&mut memory))?, Walk::new(1, 232, 0), 2, &mut [[0; 64]; 6])
}

fn failure(result: Result<u64, Error>) -> Option<(ErrorKind, Option<u64>)> {
    result.err().map(|error| (error.kind(), error.offset()))
}

#[test]
fn any_flipped_bit_is_reported_at_its_record() {
    for position in [64, 176, 232] {
        for bit in 0..56 * 8 {
            let result = walk_after(|bytes| bytes[position + bit / 8] ^= 1 << (bit % 8));
            assert_eq!(failure(result), Some((ErrorKind::Damaged, Some(position as u64))));
        }
    }
    for bit in 0..64 * 8 {
        let result = walk_after(|bytes| bytes[bit / 8] ^= 1 << (bit % 8));
        assert!(result.is_err() || bit >= 12 * 8, "the magic and version are checked");
    }
}

#[test]
fn a_bad_link_under_a_good_checksum_is_reported() {
    let relinked = |previous: u64| {
        walk_after(|bytes| {
            let record = &mut bytes[176..232];
            record[24..32].copy_from_slice(&previous.to_le_bytes());
            let checksum = xxhash_rust::xxh3::xxh3_64(&record[8..])
                ^ 176u64.wrapping_mul(0x9E37_79B9_7F4A_7C15);
            record[..8].copy_from_slice(&checksum.to_le_bytes());
        })
    };
    assert_eq!(relinked(64), Ok(0));
    // To itself, round a cycle, past the end, before the start, misaligned, into another chain.
    for previous in [176, 232, u64::MAX, 8, 65, 120] {
        assert_eq!(
            failure(relinked(previous)),
            Some((ErrorKind::Damaged, Some(176))),
            "{previous}"
        );
    }
    assert_eq!(failure(relinked(72)), Some((ErrorKind::Damaged, Some(72))));
}

#[test]
fn a_refused_append_changes_nothing() {
    let mut memory = vec![Line::ZERO; Line::count(Log::size(1, 8).unwrap())];
    let mut log = Log::init(Region::new(&mut memory)).unwrap();
    let head = log.append(1, 0, NewRecord::host(256, &[1], b"8 bytes.")).unwrap();
    let end = log.end();
    for (previous, record, kind) in [
        (head, NewRecord::host(256, &[1], &[0; 300]), ErrorKind::Full),
        (end, NewRecord::host(256, &[1], &[]), ErrorKind::Argument),
        (head, NewRecord::host(255, &[1], &[]), ErrorKind::Argument),
        (head, NewRecord::host(256, &[], &[]), ErrorKind::Argument),
        (head, NewRecord::host(256, &[1, 1], &[]), ErrorKind::Argument),
        (head, NewRecord::host(256, &[1, 2, 3, 4, 5, 6, 7, 8, 9], &[]), ErrorKind::Limit),
    ] {
        assert_eq!(log.append(1, previous, record).unwrap_err().kind(), kind);
    }
    assert_eq!((log.end(), log.read(head).unwrap().payload()), (end, &b"8 bytes."[..]));
    log.discard(end).unwrap();
    assert_eq!(log.read(head).unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn steps_of_any_length_are_grouped_by_page() {
    // Multiples of the inverse of the grouping hash's multiplier all collide.
    for (length, spacing) in [(255, 1), (256, 1), (257, 1), (256, 0xF1DE_83E1_9937_733D_u64)] {
        let (mut random, mut memory) = (Rng::with_seed(1), vec![Line::ZERO; 300]);
        let (mut log, mut head) = (Log::init(Region::new(&mut memory)).unwrap(), 0);
        for _ in 0..length {
            let page = random.u64(..100).wrapping_mul(spacing);
            head = log.append(1, head, NewRecord::page_image(&page, 0, &[])).unwrap();
        }
        let mut step = vec![Record::default(); length];
        assert_eq!(Walk::new(1, head, 0).next(&log, &mut step), Ok(length));
        let walked = step.clone();
        undo::group_by_page(&mut step);
        for images in step.chunk_by(|a, b| a.keys() == b.keys()) {
            let expected = walked.iter().filter(|image| image.keys() == images[0].keys());
            assert!(images.iter().map(Record::position).eq(expected.map(Record::position)));
        }
    }
}

//! Bad arguments and damaged memory get errors.

use fastrand::Rng;
use rescind::pool::{Cursor, Index, Layout, Pool, Query};
use rescind::{ErrorKind, Line, Region};

use crate::model::*;

fn kind<T>(result: Result<T, rescind::Error>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn bytes(lines: &mut [Line]) -> &mut [u8] {
    // SAFETY: a line is 64 plain bytes.
    unsafe { std::slice::from_raw_parts_mut(lines.as_mut_ptr().cast(), size_of_val(lines)) }
}

#[test]
fn bad_layouts_and_arrays_are_refused() {
    let (mut lines, good) = (memory(256), Layout::POSTGRES);
    let bytes = bytes(&mut lines);
    for layout in [
        Layout { stride: 0, ..good },
        Layout { stride: 16, ..good },
        Layout { stride: 62, ..good },
        Layout { fork: Some(13), ..good },
        Layout { database: Some(64), ..good },
    ] {
        assert_eq!(kind(Pool::new(bytes, &layout)), Some(ErrorKind::Argument));
    }
    assert_eq!(kind(Pool::new(&bytes[1..65], &good)), Some(ErrorKind::Misaligned));
    assert_eq!(kind(Pool::new(&bytes[..64 + 16], &good)), Some(ErrorKind::Argument));
    assert_eq!(Pool::new(&bytes[..64 + 20], &good).unwrap().buffer_count(), 2);
    let strides =
        [1 << 20, (1 << 20) + 4].map(|stride| kind(Pool::new(bytes, &Layout { stride, ..good })));
    assert_eq!(strides, [None, Some(ErrorKind::Limit)]);
    assert_eq!(kind(Query::size(Query::MAX_TARGETS + 1)), Some(ErrorKind::Limit));
    assert_eq!(kind(Index::size(Index::MAX_BUFFERS + 1)), Some(ErrorKind::Limit));
}

#[test]
fn parts_that_do_not_belong_together_are_refused() {
    let host = Host::postgres([[1, 5, 7, 0, 0]; 10]);
    let forkless = Host::new(Layout { fork: None, ..Layout::POSTGRES }, host.tags.clone());
    let (index, mut scratch, out) = (host.index(), Vec::new(), &mut [0; 4]);
    let query = host.query(&mut scratch, &[drop_relation(1, 5, 7)]);
    let argument = Some(ErrorKind::Argument);
    assert_eq!(kind(forkless.pool().scan(&query, &mut Cursor::new(..), out)), argument);
    assert_eq!(kind(host.pool().scan(&query, &mut Cursor::new(..), &mut [])), argument);
    assert_eq!(kind(index.update(&forkless.pool(), 0)), argument);
    assert_eq!(kind(index.update(&Host::postgres([EMPTY; 11]).pool(), 0)), argument);
    assert_eq!(kind(index.update(&host.pool(), 10)), argument);

    let mut cursor = Cursor::new(..);
    index.scan(&host.pool(), &query, &mut cursor, out).unwrap();
    assert_eq!(kind(host.pool().scan(&query, &mut cursor, out)), Some(ErrorKind::State));
    assert_eq!(kind(Index::attach(Region::new(&mut scratch))), Some(ErrorKind::Magic));
    assert_eq!(
        kind(Index::init(Region::new(&mut scratch), &host.pool())),
        Some(ErrorKind::TooSmall)
    );
}

#[test]
fn damaged_memory_neither_panics_nor_hangs() {
    let mut mismatches = 0;
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let host = Host::postgres((0..1000).map(|_| random_tag(random, 3)));
        let (mut index_memory, mut scratch) = (memory(Index::size(1000).unwrap()), Vec::new());
        let pool = host.pool();
        Index::init(Region::new(&mut index_memory), &pool).unwrap();
        host.query(&mut scratch, &random_targets(random, 3));
        for bytes in [bytes(&mut index_memory), bytes(&mut scratch)] {
            for _ in 0..bytes.len() / 100 {
                bytes[random.usize(..bytes.len())] = random.u8(..);
            }
        }
        let Ok(index) = Index::attach(Region::new(&mut index_memory)) else { continue };
        mismatches += u32::from(kind(index.verify(&pool)) == Some(ErrorKind::Mismatch));
        for buffer in 0..1000 {
            host.write(buffer, random_tag(random, 3));
            let _ = index.update(&pool, buffer);
        }
        let Ok(query) = Query::attach(Region::new(&mut scratch)) else { continue };
        let cursor = &mut Cursor::new(..);
        let found = collect(64, |out| index.scan(&pool, &query, cursor, out).unwrap_or(0));
        assert!(found.iter().all(|&buffer| buffer < 1000));
    }
    assert!(mismatches > 100);
}

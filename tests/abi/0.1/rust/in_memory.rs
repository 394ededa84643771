//! The pieces that live in the caller's memory.

use std::sync::atomic::{AtomicU32, Ordering};

use rescind::pool::{Cursor, EMPTY_BLOCK, Index, Layout, Pool, Query, Target};
use rescind::prepared::spill::{Reader, Writer};
use rescind::prepared::{Entry, Stage, Table};
use rescind::undo::{Abort, Log, NewRecord, Record, Tracker, Walk, apply_page, group_by_page};
use rescind::{Error, ErrorKind, Line, Region};

fn memory(size_bytes: usize) -> Vec<Line> {
    vec![Line::ZERO; Line::count(size_bytes)]
}

pub fn pool() -> Result<(), Error> {
    let words = [7, 0, 9, 0, 7, 5, 7, EMPTY_BLOCK].map(AtomicU32::new);
    let layout =
        Layout { stride: 8, tablespace: None, database: None, relation: 0, fork: None, block: 4 };
    let pool = Pool::from_words(&words, &layout)?;
    let (mut for_query, mut for_index) = (memory(Query::size(1)?), memory(Index::size(4)?));
    let target =
        Target::Truncate { tablespace: 0, database: 0, relation: 7, fork: 0, first_block: 1 };
    Query::init(Region::new(&mut for_query), &layout, &[target])?;
    let (query, mut found) = (Query::attach(Region::new(&mut for_query))?, [0; 4]);
    assert_eq!((pool.scan(&query, &mut Cursor::new(..), &mut found)?, found[0]), (1, 2));
    assert_eq!(pool.scan(&query, &mut Cursor::new(0..2), &mut found)?, 0);

    let index = Index::init(Region::new(&mut for_index), &pool)?;
    words[7].store(3, Ordering::Relaxed);
    assert_eq!(index.verify(&pool).unwrap_err().kind(), ErrorKind::Mismatch);
    index.update(&pool, 3)?;
    index.verify(&pool)?;
    assert_eq!(index.scan(&pool, &query, &mut Cursor::new(..), &mut found)?, 2);
    assert_eq!(found[0] + found[1], 5);
    Ok(())
}

pub fn log() -> Result<(), Error> {
    let mut lines = memory(Log::size(8, 256)?);
    assert_eq!(Log::attach(Region::new(&mut lines)).unwrap_err().kind(), ErrorKind::Magic);
    let mut log = Log::init(Region::new(&mut lines))?;
    let first = log.append(7, 0, NewRecord::page_image(&1, 0, b"old"))?;
    let other = log.append(8, 0, NewRecord::host(300, &[4, 5], b"theirs"))?;
    let head = log.append(7, first, NewRecord::page_image(&1, 1, b"ew!"))?;
    let record = log.read(other)?;
    assert_eq!((record.xid(), record.kind(), record.position()), (8, 300, other));
    assert_eq!((record.keys(), record.payload()), (&[4, 5][..], &b"theirs"[..]));

    let (mut walk, mut records, mut page) =
        (Walk::new(7, head, 0), [Record::default(); 4], *b"????");
    assert_eq!((walk.next(&log, &mut records)?, walk.head()), (2, 0));
    assert_eq!((records[0].previous(), records[0].offset()), (first, 1));
    group_by_page(&mut records[..2]);
    assert_eq!((apply_page(&records[..2], &mut page)?, &page), (2, b"old!"));
    log.discard(log.end())?;
    assert!(log.read(first).is_err());
    Ok(())
}

pub fn tracker() -> Result<(), Error> {
    let mut lines = memory(Tracker::size(4, 16)?);
    let (mut tracker, mut positions) = (Tracker::init(Region::new(&mut lines), 4, 16, 1)?, [0; 4]);
    let (first, second) = (tracker.begin(7)?, tracker.begin(8)?);
    assert!(tracker.track(first, 10, &[1], 1)? && !tracker.track(first, 15, &[1], 1)?);
    tracker.track(first, 20, &[2], 0)?;
    let savepoint = tracker.savepoint(first)?;
    tracker.track(first, 30, &[3], 0)?;
    let batch = tracker.unwind(first, Some(savepoint), &mut positions)?.unwrap();
    assert_eq!(positions[..batch.count], [30]);
    tracker.confirm(batch.transaction, 1)?;
    assert_eq!(tracker.track(second, 40, &[1], 0).unwrap_err().kind(), ErrorKind::Conflict);

    assert_eq!((tracker.abort(first, 0)?, tracker.owner(1)?), (Abort::Deferred, Some(7)));
    assert_eq!(tracker.summarize().pending_records, 2);
    let batch = tracker.settle(1, &mut positions)?.unwrap();
    assert_eq!(positions[..batch.count], [10]);
    tracker.confirm(first, 1)?;
    let batch = tracker.drain(&mut positions)?.unwrap();
    assert_eq!(positions[..batch.count], [20]);
    tracker.confirm(first, 1)?;
    tracker.commit(second)?;
    assert_eq!(tracker.summarize(), Default::default());
    Ok(())
}

pub fn prepared() -> Result<(), Error> {
    let (mut lines, mut file) = (memory(Table::size(4)?), [0; 512]);
    let mut table = Table::init(Region::new(&mut lines), 4, 1)?;
    table.add(Entry::reserved(7, b"a"))?;
    table.set_positions(7, 100, 200)?;
    table.replay(Entry::new(8, b"b", 300, 400))?;
    table.set_host_word(8, 42)?;
    assert_eq!(table.add(Entry::spilled(9, b"a")).unwrap_err().kind(), ErrorKind::DuplicateGid);
    assert_eq!(table.find_gid(b"b")?.map(|entry| (entry.xid, entry.host_word)), Some((8, 42)));
    assert_eq!(table.list(&mut [0; 4])?, [7, 8]);

    let mut writer = Writer::begin(&mut file, 250, &table, None)?;
    let mut checkpoint = table.checkpoint_begin(250)?;
    while let Some(entry) = table.checkpoint_next(&mut checkpoint)? {
        writer.append(entry, b"state")?;
    }
    let size_bytes = writer.finish();
    assert_eq!(table.checkpoint_confirm(checkpoint)?, 1);
    assert_eq!(table.summarize()?.to_string(), "2 prepared transactions: 1 spilled, 1 in the log");
    assert!(table.remove(7)?.stage.has_state_to_delete());

    let reader = Reader::new(&file[..size_bytes])?;
    let record = reader.records().next().unwrap()?;
    assert_eq!((reader.redo(), record.entry.gid, record.state), (250, &b"a"[..], &b"state"[..]));
    let mut table = Table::init(Region::new(&mut lines), 4, 2)?;
    table.load(reader)?;
    assert_eq!((table.count()?, table.find_xid(7)?.unwrap().stage), (1, Stage::Spilled));
    Ok(())
}

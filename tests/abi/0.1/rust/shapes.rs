//! Every public field, variant and constant. Literals and matches are exhaustive where they may be.
#![allow(dead_code)]

use std::path::Path;

use rescind::files::{self, Operation};
use rescind::pool::{self, Layout, Target};
use rescind::prepared::{self, Entry, Stage, spill};
use rescind::store::{self, Access, Durability, Phase, Scope};
use rescind::undo::{self, Abort};
use rescind::{ErrorKind, Line, Region};

fn fields<'a>(_: &'a ()) {
    let _: fn(undo::Batch) -> undo::Transaction = |it| it.transaction;
    let _: fn(undo::Batch) -> usize = |it| it.count;
    let _: fn(undo::Summary) -> u64 = |it| it.open_transactions;
    let _: fn(undo::Summary) -> u64 = |it| it.aborted_transactions;
    let _: fn(undo::Summary) -> u64 = |it| it.pending_records;
    let _: fn(undo::Summary) -> Option<u64> = |it| it.oldest_position;
    let _: fn(prepared::Summary) -> usize = |it| it.count;
    let _: fn(prepared::Summary) -> usize = |it| it.spilled;
    let _: fn(prepared::Summary) -> usize = |it| it.reserved;
    let _: fn(prepared::Summary) -> Option<u64> = |it| it.oldest_xid;
    let _: fn(prepared::Summary) -> Option<u64> = |it| it.oldest_position;
    let _: fn(spill::Record<'a>) -> Entry<'a> = |it| it.entry;
    let _: fn(spill::Record<'a>) -> &'a [u8] = |it| it.state;
    let _: fn(spill::Record<'a>) -> usize = |it| it.offset;
    let _: fn(spill::Record<'a>) -> usize = |it| it.next_offset;
    let _: fn(store::Recovery) -> u64 = |it| it.replayed_records;
    let _: fn(store::Recovery) -> u64 = |it| it.aborted_transactions;
    let _: fn(store::Recovery) -> u64 = |it| it.pending_records;
    let _: fn(store::Recovery) -> u64 = |it| it.prepared_transactions;
    let _: fn(store::Recovery) -> bool = |it| it.after_restart;
    let _: fn(store::Recovery) -> bool = |it| it.rebuilt_index;
    let _: fn(store::Counters) -> u64 = |it| it.pending_records;
    let _: fn(store::Counters) -> u64 = |it| it.applied_records;
    let _: fn(store::Counters) -> u64 = |it| it.skipped_records;
    let _: fn(store::Counters) -> u64 = |it| it.read_records;
    let _: fn(store::Counters) -> u64 = |it| it.appended_bytes;
    let _: fn(store::Counters) -> u64 = |it| it.log_bytes;
    let _: fn(store::Counters) -> u64 = |it| it.syncs;
    let _: fn(store::Unfinished) -> u64 = |it| it.xid;
    let _: fn(store::Unfinished) -> Phase = |it| it.phase;
    let _: fn(store::Unfinished) -> u64 = |it| it.records;
    let _: fn(store::Unfinished) -> Option<Vec<u8>> = |it| it.gid;
    let _: fn(store::Unfinished) -> bool = |it| it.is_stuck;
    let _: fn(store::Described<'a>) -> undo::Record<'a> = |it| it.record;
    let _: fn(store::Described<'a>) -> &'static str = |it| it.what;
    let _: fn(store::Described<'a>) -> Option<Vec<u8>> = |it| it.path;
}

fn lifetimes_shorten<'a>(_: &'a ()) {
    let _: fn(Region<'static>) -> Region<'a> = |it| it;
    let _: fn(pool::Pool<'static>) -> pool::Pool<'a> = |it| it;
    let _: fn(pool::Query<'static>) -> pool::Query<'a> = |it| it;
    let _: fn(pool::Index<'static>) -> pool::Index<'a> = |it| it;
    let _: fn(undo::Log<'static>) -> undo::Log<'a> = |it| it;
    let _: fn(undo::Tracker<'static>) -> undo::Tracker<'a> = |it| it;
    let _: fn(undo::Record<'static>) -> undo::Record<'a> = |it| it;
    let _: fn(undo::NewRecord<'static>) -> undo::NewRecord<'a> = |it| it;
    let _: fn(prepared::Table<'static>) -> prepared::Table<'a> = |it| it;
    let _: fn(Entry<'static>) -> Entry<'a> = |it| it;
    let _: fn(spill::Reader<'static>) -> spill::Reader<'a> = |it| it;
    let _: fn(spill::Writer<'static>) -> spill::Writer<'a> = |it| it;
    let _: fn(spill::Record<'static>) -> spill::Record<'a> = |it| it;
    let _: fn(store::Described<'static>) -> store::Described<'a> = |it| it;
    let _: fn(Operation<'static>) -> Operation<'a> = |it| it;
}

fn exhaustive(word: u32, number: u64, gid: &[u8], stage: Stage, abort: Abort) {
    let (stride, relation, block, absent) = (word, word, word, Some(word));
    let _ = Layout { stride, tablespace: absent, database: absent, relation, fork: absent, block };
    let _ = Entry { xid: number, gid, start: number, end: number, host_word: number, stage };
    match stage {
        Stage::Reserved | Stage::Logged | Stage::Offered | Stage::Spilled => {}
    }
    match abort {
        Abort::Inline | Abort::Deferred => {}
    }
}

fn variants(word: u32, number: u64, path: &Path, data: &[u8]) {
    let (tablespace, database, relation, mode) = (word, word, word, word);
    let _ = [
        Target::Truncate { tablespace, database, relation, fork: word, first_block: word },
        Target::DropRelation { tablespace, database, relation },
        Target::DropDatabase { database },
    ];
    let _ = [Scope::Key(number), Scope::Transaction(number), Scope::Any];
    let _ = [Phase::Open, Phase::Prepared, Phase::Aborted];
    let _ = [Access::Create, Access::Existing, Access::Inspect];
    let _ = [Durability::Power, Durability::Process];
    let _ = [
        Operation::Create { path, data, mode },
        Operation::Replace { path, data },
        Operation::Write { path, offset: number, data },
        Operation::Truncate { path, size_bytes: number },
        Operation::Chmod { path, mode },
        Operation::Chown { path, uid: Some(word), gid: Some(word) },
        Operation::Rename { old: path, new: path },
        Operation::Unlink { path },
        Operation::Mkdir { path, mode },
        Operation::Rmdir { path },
        Operation::Symlink { target: path, path },
        Operation::Link { existing: path, path },
        Operation::Setxattr { path, name: data, value: data },
        Operation::Removexattr { path, name: data },
    ];
}

/// Limits may grow. Numbers that are stored or exchanged may not change.
pub fn constants() {
    let kinds = [
        ErrorKind::Argument,
        ErrorKind::Misaligned,
        ErrorKind::TooSmall,
        ErrorKind::Limit,
        ErrorKind::Full,
        ErrorKind::Magic,
        ErrorKind::Version,
        ErrorKind::Damaged,
        ErrorKind::Mismatch,
        ErrorKind::NotFound,
        ErrorKind::DuplicateXid,
        ErrorKind::DuplicateGid,
        ErrorKind::GidTooLong,
        ErrorKind::State,
        ErrorKind::Conflict,
        ErrorKind::UndoPending,
        ErrorKind::NotReady,
        ErrorKind::Io,
        ErrorKind::OutcomeUnknown,
        ErrorKind::ReopenNeeded,
        ErrorKind::Unvouched,
        ErrorKind::Unrestored,
        ErrorKind::OutsideRoot,
        ErrorKind::Irreversible,
        ErrorKind::Unsupported,
        ErrorKind::Forked,
        ErrorKind::Internal,
    ];
    assert!(kinds.into_iter().map(|kind| kind as i32).eq(1..=27));
    let stages = [Stage::Reserved, Stage::Logged, Stage::Offered, Stage::Spilled];
    assert_eq!(stages.map(|stage| stage as u8), [1, 2, 3, 4]);
    assert_eq!((size_of_val(&Line::ZERO), align_of::<Line>(), Line::count(65)), (64, 64, 2));
    assert_eq!((Access::default(), Durability::default()), (Access::Create, Durability::Power));
    assert_eq!((undo::KIND_PAGE_IMAGE, undo::FIRST_HOST_KIND), (1u16, 256u16));
    assert_eq!((spill::HEADER_BYTES, spill::RECORD_BYTES), (48usize, 40usize));
    assert_eq!(pool::EMPTY_BLOCK, u32::MAX);
    let Layout { stride, tablespace, database, relation, fork, block } = Layout::POSTGRES;
    assert_eq!((stride, relation, block), (64, 8, 16));
    assert_eq!([tablespace, database, fork], [Some(0), Some(4), Some(12)]);
    assert!(pool::Index::MAX_BUFFERS >= 1u32 << 30 && undo::Tracker::MAX_TRANSACTIONS >= 65_000u32);
    const LIMITS: [(usize, usize); 10] = [
        (pool::Query::MAX_TARGETS, 1 << 24),
        (pool::Query::SMALL_TARGETS, 16),
        (pool::Query::SMALL_SIZE_BYTES, 2048),
        (undo::MAX_KEYS, 8),
        (undo::MAX_PAYLOAD_BYTES, 1 << 20),
        (prepared::MAX_GID_BYTES, 200),
        (prepared::MAX_CAPACITY, 1 << 28),
        (store::MAX_TRANSACTIONS, 4096),
        (store::MAX_PROCESSES, 1024),
        (files::MAX_PATH_BYTES, 4095),
    ];
    assert!(LIMITS.iter().all(|(limit, promised)| limit >= promised), "{LIMITS:?}");
}

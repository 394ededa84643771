//! Every public function, with its exact signature. This only has to compile.
#![allow(dead_code)]

use std::ops::{Range, RangeFull};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;

use rescind::files::Operation;
use rescind::pool::{Cursor, Index, Layout, Pool, Query, Target};
use rescind::prepared::spill::{self, Reader, Writer};
use rescind::prepared::{self, Checkpoint, Entry, Stage, Table};
use rescind::store::{
    self, Access, Batch, Counters, Described, Durability, Options, Recovery, Result, Savepoint,
    Scope, Store, Task, Transaction, Unfinished,
};
use rescind::undo::{self, Abort, Log, NewRecord, Record, Tracker, Walk};
use rescind::{Error, ErrorKind, Line, Region};

fn in_memory<'a>(_: &'a ()) {
    let _: fn(usize) -> usize = Line::count;

    let _: fn(&'a mut [Line]) -> Region<'a> = Region::new;
    let _: unsafe fn(*mut u8, usize) -> Result<Region<'a>, Error> = Region::from_raw;

    let _: fn(&Error) -> ErrorKind = Error::kind;
    let _: fn(&Error) -> Option<u64> = Error::offset;

    let _: fn(Range<u32>) -> Cursor = Cursor::new;
    let _: fn(RangeFull) -> Cursor = Cursor::new;
    let _: fn(&Cursor) -> u64 = Cursor::lines_read;

    let _: fn(&'a [u8], &Layout) -> Result<Pool<'a>, Error> = Pool::new;
    let _: fn(&'a [AtomicU32], &Layout) -> Result<Pool<'a>, Error> = Pool::from_words;
    let _: unsafe fn(*const u8, u32, &Layout) -> Result<Pool<'a>, Error> = Pool::from_raw;
    let _: fn(&Pool<'a>) -> u32 = Pool::buffer_count;
    let _: fn(&Pool<'a>, &Query<'_>, &mut Cursor, &mut [u32]) -> Result<usize, Error> = Pool::scan;

    let _: fn(usize) -> Result<usize, Error> = Query::size;
    let _: fn(Region<'a>, &Layout, &[Target]) -> Result<Query<'a>, Error> = Query::init;
    let _: fn(Region<'a>) -> Result<Query<'a>, Error> = Query::attach;

    let _: fn(u32) -> Result<usize, Error> = Index::size;
    let _: fn(Region<'a>, &Pool<'_>) -> Result<Index<'a>, Error> = Index::init;
    let _: fn(Region<'a>) -> Result<Index<'a>, Error> = Index::attach;
    let _: fn(&Index<'a>, &Pool<'_>, u32) -> Result<(), Error> = Index::update;
    let _: fn(&Index<'a>, &Pool<'_>, &Query<'_>, &mut Cursor, &mut [u32]) -> Result<usize, Error> =
        Index::scan;
    let _: fn(&Index<'a>, &Pool<'_>) -> Result<(), Error> = Index::verify;

    let _: fn(&'a u64, u32, &'a [u8]) -> NewRecord<'a> = NewRecord::page_image;
    let _: fn(u16, &'a [u64], &'a [u8]) -> NewRecord<'a> = NewRecord::host;
    let _: fn(NewRecord<'a>) -> NewRecord<'a> = NewRecord::value;

    let _: fn(&Record<'a>) -> u64 = Record::position;
    let _: fn(&Record<'a>) -> u64 = Record::xid;
    let _: fn(&Record<'a>) -> u64 = Record::previous;
    let _: fn(&Record<'a>) -> u16 = Record::kind;
    let _: fn(&Record<'a>) -> u32 = Record::offset;
    let _: fn(&Record<'a>) -> &'a [u64] = Record::keys;
    let _: fn(&Record<'a>) -> &'a [u8] = Record::payload;

    let _: fn(usize, usize) -> Result<usize, Error> = Log::size;
    let _: fn(Region<'a>) -> Result<Log<'a>, Error> = Log::init;
    let _: fn(Region<'a>) -> Result<Log<'a>, Error> = Log::attach;
    let _: fn(&mut Log<'a>, u64, u64, NewRecord<'_>) -> Result<u64, Error> = Log::append;
    let _: fn(&Log<'a>) -> u64 = Log::end;
    let _: fn(&mut Log<'a>, u64) -> Result<(), Error> = Log::discard;
    let _: for<'l> fn(&'l Log<'a>, u64) -> Result<Record<'l>, Error> = Log::read;

    let _: fn(u64, u64, u64) -> Walk = Walk::new;
    let _: fn(&Walk) -> u64 = Walk::head;
    let _: for<'l> fn(&mut Walk, &'l Log<'a>, &mut [Record<'l>]) -> Result<usize, Error> =
        Walk::next;

    let _: fn(&mut [Record<'_>]) = undo::group_by_page;
    let _: fn(&[Record<'_>], &mut [u8]) -> Result<usize, Error> = undo::apply_page;

    let _: fn(u32, u32) -> Result<usize, Error> = Tracker::size;
    let _: fn(Region<'a>, u32, u32, u64) -> Result<Tracker<'a>, Error> = Tracker::init;
    let _: fn(Region<'a>) -> Result<Tracker<'a>, Error> = Tracker::attach;
    let _: fn(&mut Tracker<'a>, u64) -> Result<undo::Transaction, Error> = Tracker::begin;
    let _: fn(&mut Tracker<'a>, undo::Transaction, u64, &[u64], u32) -> Result<bool, Error> =
        Tracker::track;
    let _: fn(&mut Tracker<'a>, u64) -> Result<Option<u64>, Error> = Tracker::owner;
    let _: fn(&mut Tracker<'a>, undo::Transaction) -> Result<undo::Savepoint, Error> =
        Tracker::savepoint;
    let _: fn(&mut Tracker<'a>, undo::Transaction) -> Result<(), Error> = Tracker::commit;
    let _: fn(&mut Tracker<'a>, undo::Transaction, u64) -> Result<Abort, Error> = Tracker::abort;
    let _: fn(&mut Tracker<'a>, u64, &mut [u64]) -> Result<Option<undo::Batch>, Error> =
        Tracker::settle;
    let _: fn(
        &mut Tracker<'a>,
        undo::Transaction,
        Option<undo::Savepoint>,
        &mut [u64],
    ) -> Result<Option<undo::Batch>, Error> = Tracker::unwind;
    let _: fn(&mut Tracker<'a>, &mut [u64]) -> Result<Option<undo::Batch>, Error> = Tracker::drain;
    let _: fn(&mut Tracker<'a>, undo::Transaction, usize) -> Result<(), Error> = Tracker::confirm;
    let _: fn(&mut Tracker<'a>) -> undo::Summary = Tracker::summarize;

    let _: fn(Stage) -> bool = Stage::has_state_to_delete;

    let _: fn(u64, &'a [u8], u64, u64) -> Entry<'a> = Entry::new;
    let _: fn(u64, &'a [u8]) -> Entry<'a> = Entry::reserved;
    let _: fn(u64, &'a [u8]) -> Entry<'a> = Entry::spilled;

    let _: fn(usize) -> Result<usize, Error> = Table::size;
    let _: fn(Region<'a>, usize, u64) -> Result<Table<'a>, Error> = Table::init;
    let _: fn(Region<'a>) -> Result<Table<'a>, Error> = Table::attach;
    let _: fn(&Table<'a>) -> usize = Table::capacity;
    let _: fn(&Table<'a>) -> Result<usize, Error> = Table::count;
    let _: fn(&mut Table<'a>, Entry<'_>) -> Result<(), Error> = Table::add;
    let _: fn(&mut Table<'a>, Entry<'_>) -> Result<(), Error> = Table::replay;
    let _: for<'l> fn(&'l mut Table<'a>, u64) -> Result<Entry<'l>, Error> = Table::remove;
    let _: for<'l> fn(&'l Table<'a>, u64) -> Result<Option<Entry<'l>>, Error> = Table::find_xid;
    let _: for<'l> fn(&'l Table<'a>, &[u8]) -> Result<Option<Entry<'l>>, Error> = Table::find_gid;
    let _: fn(&mut Table<'a>, u64, u64, u64) -> Result<(), Error> = Table::set_positions;
    let _: fn(&mut Table<'a>, u64, u64) -> Result<(), Error> = Table::set_host_word;
    let _: fn(&mut Table<'a>, u64) -> Result<Checkpoint, Error> = Table::checkpoint_begin;
    let _: for<'l> fn(&'l mut Table<'a>, &mut Checkpoint) -> Result<Option<Entry<'l>>, Error> =
        Table::checkpoint_next;
    let _: fn(&mut Table<'a>, Checkpoint) -> Result<usize, Error> = Table::checkpoint_confirm;
    let _: fn(&Table<'a>) -> Result<prepared::Summary, Error> = Table::summarize;
    let _: for<'l> fn(&Table<'a>, &'l mut [u64]) -> Result<&'l [u64], Error> = Table::list;
    let _: fn(&mut Table<'a>, Reader<'_>) -> Result<(), Error> = Table::load;

    let _: fn(&'a mut [u8], u64, &Table<'_>, Option<Reader<'_>>) -> Result<Writer<'a>, Error> =
        Writer::begin;
    let _: fn(&'a mut [u8]) -> Result<Writer<'a>, Error> = Writer::resume;
    let _: fn(&mut Writer<'a>, Entry<'_>, &[u8]) -> Result<(), Error> = Writer::append;
    let _: fn(Writer<'a>) -> usize = Writer::finish;

    let _: fn(&'a [u8]) -> Result<Reader<'a>, Error> = Reader::new;
    let _: fn(&Reader<'a>) -> u64 = Reader::redo;
    let _: fn(&Reader<'a>, usize) -> Result<spill::Record<'a>, Error> = Reader::record_at;
}

fn records_outlive_their_reader<'a>(
    reader: Reader<'a>,
) -> impl Iterator<Item = Result<spill::Record<'a>, Error>> + Send + Sync {
    reader.records()
}

fn on_disk<P: AsRef<Path>, Q: AsRef<Path>>() {
    let _: fn(P, Options) -> Result<Store> = rescind::open;
    let _: fn(P, Options) -> Task<Store> = rescind::open_async;

    let _: fn(Options, Durability) -> Options = Options::durability;
    let _: fn(Options, Access) -> Options = Options::access;
    let _: fn(Options, bool) -> Options = Options::worker;
    let _: fn(Options, bool) -> Options = Options::accept_unvouched;

    let _: fn(&store::Error) -> ErrorKind = store::Error::kind;
    let _: for<'l> fn(&'l store::Error) -> Option<&'l Path> = store::Error::path;
    let _: fn(&store::Error) -> Option<u64> = store::Error::offset;
    let _: fn(&store::Error) -> Option<i32> = store::Error::errno;
    let _: fn(&store::Error) -> Option<u64> = store::Error::owner;
    let _: fn(&store::Error) -> Option<usize> = store::Error::operation;

    let _: fn(&Store) -> Recovery = Store::recovery;
    let _: fn(&Store) -> Durability = Store::durability;
    let _: fn(&Store) -> Result<Transaction> = Store::begin;
    let _: fn(&Store, u64) -> Result<()> = Store::flush;
    let _: fn(&Store, Scope, usize) -> Result<Option<Batch>> = Store::pull;
    let _: fn(&Store) -> Result<()> = Store::drain;
    let _: fn(&Store, usize) -> Result<bool> = Store::step;
    let _: fn(&Store) -> Result<Vec<Vec<u8>>> = Store::prepared;
    let _: fn(&Store, &[u8]) -> Result<()> = Store::commit_prepared;
    let _: fn(&Store, &[u8], bool) -> Result<()> = Store::rollback_prepared;
    let _: fn(&Store, fn(&Store) -> Result<u8>) -> Task<u8> = Store::run_async;
    let _: fn(&Store, u64) -> Task<()> = Store::flush_async;
    let _: fn(&Store, Scope, usize) -> Task<Option<Batch>> = Store::pull_async;
    let _: fn(&Store) -> Task<()> = Store::drain_async;
    let _: fn(&Store, &[u8]) -> Task<()> = Store::commit_prepared_async;
    let _: fn(&Store, &[u8], bool) -> Task<()> = Store::rollback_prepared_async;
    let _: for<'l> fn(&'l Store) -> Result<BorrowedFd<'l>> = Store::descriptor;
    let _: fn(Store) -> Result<()> = Store::close;
    let _: fn(&Store) -> Result<Counters> = Store::counters;
    let _: fn(&Store) -> Result<Vec<Unfinished>> = Store::unfinished;
    let _: fn(&Store, u64, fn(&Described<'_>) -> bool) -> Result<()> = Store::dump;
    let _: fn(&Store) -> Result<u64> = Store::verify;
    let _: fn(&Store, P) -> Result<()> = Store::settle;
    let _: fn(&Store, P) -> Task<()> = Store::settle_async;
    let _: fn(&Store, P) -> Result<Vec<PathBuf>> = Store::abandon;

    let _: for<'l> fn(&'l Batch) -> &'l [Record<'l>] = Batch::records;
    let _: fn(Batch, usize) -> Result<()> = Batch::confirm;
    let _: fn(Batch, usize) -> Task<()> = Batch::confirm_async;

    let _: fn(&Transaction) -> u64 = Transaction::xid;
    let _: fn(&Transaction) -> Result<u64> = Transaction::records;
    let _: fn(&mut Transaction, NewRecord<'_>) -> Result<u64> = Transaction::append;
    let _: fn(&mut Transaction) -> Result<Savepoint> = Transaction::savepoint;
    let _: fn(&mut Transaction, Savepoint) -> Result<()> = Transaction::rollback_to;
    let _: fn(&mut Transaction, usize) -> Result<Option<Batch>> = Transaction::pull;
    let _: fn(Transaction) -> Result<()> = Transaction::commit;
    let _: fn(Transaction, bool) -> Result<()> = Transaction::rollback;
    let _: fn(&mut Transaction, &[u8]) -> Result<()> = Transaction::prepare;
    let _: fn(&mut Transaction, fn(&mut Transaction) -> Result<u8>) -> Task<u8> =
        Transaction::run_async;
    let _: fn(Transaction) -> Task<()> = Transaction::commit_async;
    let _: fn(Transaction, bool) -> Task<()> = Transaction::rollback_async;
    let _: fn(&mut Transaction, Savepoint) -> Task<()> = Transaction::rollback_to_async;
    let _: fn(&mut Transaction, &[u8]) -> Task<()> = Transaction::prepare_async;
    let _: fn(&mut Transaction, &[Operation<'_>]) -> Result<()> = Transaction::apply;
    let _: fn(&mut Transaction, P, &[u8], u32) -> Result<()> = Transaction::create;
    let _: fn(&mut Transaction, P, &[u8]) -> Result<()> = Transaction::replace;
    let _: fn(&mut Transaction, P, u64, &[u8]) -> Result<()> = Transaction::write;
    let _: fn(&mut Transaction, P, u64) -> Result<()> = Transaction::truncate;
    let _: fn(&mut Transaction, P, u32) -> Result<()> = Transaction::chmod;
    let _: fn(&mut Transaction, P, Option<u32>, Option<u32>) -> Result<()> = Transaction::chown;
    let _: fn(&mut Transaction, P, Q) -> Result<()> = Transaction::rename;
    let _: fn(&mut Transaction, P) -> Result<()> = Transaction::unlink;
    let _: fn(&mut Transaction, P, u32) -> Result<()> = Transaction::mkdir;
    let _: fn(&mut Transaction, P) -> Result<()> = Transaction::rmdir;
    let _: fn(&mut Transaction, P, Q) -> Result<()> = Transaction::symlink;
    let _: fn(&mut Transaction, P, Q) -> Result<()> = Transaction::link;
    let _: fn(&mut Transaction, P, &[u8], &[u8]) -> Result<()> = Transaction::setxattr;
    let _: fn(&mut Transaction, P, &[u8]) -> Result<()> = Transaction::removexattr;
}

/// Closures and results need be no more than this.
fn closures<T: Send + 'static>(
    store: &Store,
    transaction: &mut Transaction,
    on_store: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    on_transaction: impl FnOnce(&mut Transaction) -> Result<T> + Send + 'static,
    visit: impl FnMut(&Described<'_>) -> bool,
) -> [Task<T>; 2] {
    let _: std::result::Result<(), store::Error> = store.dump(0, visit);
    [store.run_async(on_store), transaction.run_async(on_transaction)]
}

fn future<T: Send>(task: Task<T>) -> impl Future<Output = Result<T>> + Send + Sync + Unpin {
    task
}

const fn in_constants(error: &Error) {
    let _ = (Line::count(1), error.kind(), error.offset(), Query::size(1), Index::size(1));
    let _ = (Entry::new(1, b"", 0, 0), Entry::reserved(1, b""), Entry::spilled(1, b""));
}

//! What the store's work grows with, in counts and never in time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rescind::store::{Durability, Scope, Store, Transaction};
use rescind::undo::NewRecord;

use crate::child::killed_after;
use crate::place::{Place, SMALL, quiet};

struct Counting;

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
    static LIMIT: Cell<isize> = const { Cell::new(isize::MAX) };
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (held, most) = HEAP.get();
        if held + layout.size() as isize > LIMIT.get() {
            return std::ptr::null_mut();
        }
        HEAP.set((held + layout.size() as isize, most.max(held + layout.size() as isize)));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, base: *mut u8, layout: Layout) {
        HEAP.set((HEAP.get().0 - layout.size() as isize, HEAP.get().1));
        // SAFETY: as above.
        unsafe { System.dealloc(base, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn peak_heap_bytes(work: impl FnOnce()) -> isize {
    HEAP.set((0, 0));
    work();
    HEAP.get().1
}

/// Lets this thread allocate only so much more.
pub fn with_heap_limit<T>(limit_bytes: isize, work: impl FnOnce() -> T) -> T {
    LIMIT.set(HEAP.get().0 + limit_bytes);
    let result = work();
    LIMIT.set(isize::MAX);
    result
}

pub fn log_pages(store: &Store, keys: impl IntoIterator<Item = u64>) -> Transaction {
    let mut transaction = store.begin().unwrap();
    for key in keys {
        transaction.append(NewRecord::page_image(&key, 0, &key.to_le_bytes())).unwrap();
    }
    transaction
}

/// Confirms records from `log_pages`, and returns how many.
pub fn pull_all(store: &Store, scope: Scope) -> usize {
    let mut total = 0;
    while let Some(batch) = store.pull(scope, 256).unwrap() {
        assert!(
            batch.records().iter().all(|record| record.payload() == record.keys()[0].to_le_bytes())
        );
        let count = batch.records().len();
        total += batch.confirm(count).map(|()| count).unwrap();
    }
    total
}

/// The records read and the syncs.
pub fn cost_of(store: &Store, work: impl FnOnce()) -> (u64, u64) {
    let before = store.counters().unwrap();
    work();
    let after = store.counters().unwrap();
    (after.read_records - before.read_records, after.syncs - before.syncs)
}

#[test]
fn rollback_and_the_first_read_cost_the_same_for_any_size() {
    let costs = [200, 5_000, 60_000].map(|count| {
        let place = Place::new();
        let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
        let transaction = log_pages(&store, 0..count);
        assert_eq!(cost_of(&store, || transaction.rollback(false).unwrap()), (0, 0));
        let cost = cost_of(&store, || assert_eq!(pull_all(&store, Scope::Key(count / 2)), 1));
        assert_eq!(store.counters().unwrap().pending_records, count - 1);
        cost
    });
    assert!(costs.iter().all(|&cost| cost == costs[0] && cost.0 <= 3 && cost.1 <= 2), "{costs:?}");
}

#[test]
fn opening_after_a_kill_reads_a_bounded_tail() {
    for count in [2_000, 200_000] {
        let place = Place::new();
        killed_after(&place, quiet(), |store| log_pages(store, 0..count));
        let store = place.open();
        assert_eq!(
            (store.recovery().aborted_transactions, store.recovery().pending_records),
            (1, count)
        );
        assert_eq!(pull_all(&store, Scope::Key(7)), 1);
        let counters = store.counters().unwrap();
        assert!(counters.read_records < 1000 && counters.syncs == 0, "{counters:?}");
        assert_eq!(pull_all(&store, Scope::Any) as u64, count - 1);
    }
}

#[test]
fn settling_one_file_costs_the_same_for_any_number_of_files() {
    let costs = [20, 2000].map(|count| {
        let place = Place::new();
        (0..count).for_each(|number| std::fs::write(place.at(number.to_string()), "").unwrap());
        let (store, mode) = (place.open(), place.mode("7"));
        let mut transaction = store.begin().unwrap();
        (0..3 * count).for_each(|number| {
            transaction.chmod((number % count).to_string(), 0o700 + number % 8).unwrap()
        });
        let cost = cost_of(&store, || {
            transaction.rollback(false).and_then(|()| store.settle("7")).unwrap()
        });
        assert_eq!((place.mode("7"), place.mode("8")), (mode, 0o700));
        assert_eq!(store.counters().unwrap().skipped_records, 2 * u64::from(count));
        cost
    });
    assert_eq!(costs[0], costs[1]);
}

#[test]
fn the_log_stays_bounded_beside_a_long_and_a_prepared_transaction() {
    let place = Place::new();
    let store = rescind::open(&place.root, quiet().geometry(SMALL)).unwrap();
    let long = log_pages(&store, [1 << 40]);
    log_pages(&store, [1 << 41]).prepare(b"old").unwrap();
    for round in 0..5000 {
        let transaction = log_pages(&store, 20 * round..20 * round + 20);
        if round % 2 == 0 { transaction.commit() } else { transaction.rollback(false) }.unwrap();
        pull_all(&store, Scope::Any);
    }
    let size_of = |name| std::fs::metadata(place.at(".rescind").join(name)).unwrap().len();
    assert!(store.counters().unwrap().appended_bytes > 100 * u64::from(SMALL.segment_bytes));
    assert!(size_of("log") <= 6 * u64::from(SMALL.segment_bytes) && size_of("index") < 32 << 10);
    drop(long);
    store.rollback_prepared(b"old", false).unwrap();
    assert_eq!(pull_all(&store, Scope::Any), 2);
}

#[test]
fn the_heap_does_not_grow_with_the_transaction() {
    let peaks = [1, 8].map(|scale| {
        let place = Place::new();
        peak_heap_bytes(|| {
            let store = place.open();
            let mut transaction = log_pages(&store, 0..20_000 * scale);
            (0..1200 * scale)
                .for_each(|number| transaction.create(number.to_string(), b"", 0o600).unwrap());
            transaction.rollback(false).unwrap();
            pull_all(&store, Scope::Any);
            store.drain().unwrap();
        })
    });
    assert!(peaks[1] < peaks[0] + (64 << 10), "{peaks:?}");
}

#[test]
fn commits_that_wait_together_share_one_sync() {
    let place = Place::new();
    let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
    let (_, syncs) = cost_of(&store, || {
        let tasks: Vec<_> = (0..8).map(|key| log_pages(&store, [key]).commit_async()).collect();
        store.step(0).unwrap();
        tasks.into_iter().for_each(|task| pollster::block_on(task).unwrap());
    });
    assert_eq!(syncs, 1);
}

#[test]
fn threads_that_flush_together_share_one_sync() {
    let (place, appended) = (Place::new(), std::sync::Barrier::new(8));
    let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
    let write = |key: u64| {
        let mut transaction = store.begin().unwrap();
        let position = transaction.append(NewRecord::page_image(&key, 0, b"")).unwrap();
        appended.wait();
        store.flush(position).unwrap();
    };
    let (_, syncs) = cost_of(&store, || {
        std::thread::scope(|scope| (0..8).for_each(|key| drop(scope.spawn(move || write(key)))))
    });
    assert_eq!(syncs, 1);
}

#[test]
fn replacing_one_file_takes_four_syncs() {
    let place = Place::with(&["dir/", "dir/file"]);
    let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
    let mut transaction = store.begin().unwrap();
    let (_, syncs) = cost_of(&store, || {
        transaction.replace("dir/file", b"new").and_then(|()| transaction.commit()).unwrap()
    });
    assert_eq!((syncs, place.own_names("hold-")), (4, vec![]));
}

#[test]
fn a_batch_shares_its_syncs() {
    let syncs = [50, 500].map(|count| {
        let place = Place::new();
        let store = rescind::open(&place.root, quiet().durability(Durability::Power)).unwrap();
        let ops: Vec<_> = (0..count)
            .map(|number| crate::operation::Op::Replace(format!("{number}"), vec![1]))
            .collect();
        let mut transaction = store.begin().unwrap();
        cost_of(&store, || {
            crate::operation::perform(&mut transaction, &ops, &crate::operation::fill_really)
                .and_then(|()| transaction.commit())
                .unwrap()
        })
        .1
    });
    assert!(syncs[0] <= 8 && syncs[1] <= 16, "{syncs:?}");
}

//! A kill between any two instructions. The simulator crashes only at calls, and random kills take
//! thousands of tries to land between two writes to mapped memory. So a child is stepped through its
//! work, and each state that it leaves the store's files in is put back and recovered.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;

use rescind::store::{Geometry, Options, Scope, Store};
use rescind::undo::NewRecord;

use crate::child::{Child, counters};
use crate::place::{Place, SMALL, can, quiet};

const FILES: [&str; 7] =
    ["log", "index", "stamps", "shared", "hint", "checkpoint.0", "checkpoint.1"];

/// The key of each record, whose payload is its number here.
const KEYS: [u64; 8] = [0, 1, 0, 1, 0, 1, 2, 2];

/// The records that are pending before each step of the work, and after the last, by key and newest first.
const PENDING: [&[u8]; 6] = [
    &[4, 2, 0, 5, 3, 1],
    &[2, 0, 5, 3, 1],
    &[2, 0, 3, 1],
    &[2, 0, 3, 1, 6],
    &[2, 0, 3, 1, 7, 6],
    &[2, 0, 3, 1],
];

fn options() -> Options {
    quiet().geometry(Geometry { segment_bytes: 4 << 10, ..SMALL })
}

fn work(place: &Place, step_done: impl Fn()) {
    let store = rescind::open(&place.root, options()).unwrap();
    let append = |transaction: &mut rescind::store::Transaction, number: u8| {
        transaction.append(NewRecord::host(256, &[KEYS[usize::from(number)]], &[number])).unwrap();
    };
    let mut aborted = store.begin().unwrap();
    (0..6).for_each(|number| append(&mut aborted, number));
    aborted.rollback(false).unwrap();

    // SAFETY: neither takes a pointer.
    unsafe {
        assert_eq!(libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize), 0);
        libc::raise(libc::SIGSTOP);
    }
    for scope in [Scope::Key(0), Scope::Any] {
        store.pull(scope, 1).unwrap().unwrap().confirm(1).unwrap();
        step_done();
    }
    let mut transaction = store.begin().unwrap();
    for number in 6..8 {
        append(&mut transaction, number);
        step_done();
    }
    transaction.commit().unwrap();
    std::mem::forget(store);
}

fn settle_each_key(store: &Store) -> Vec<u8> {
    let mut numbers = Vec::new();
    for key in 0..3 {
        while let Some(batch) = store.pull(Scope::Key(key), 1).unwrap() {
            numbers.push(batch.records()[0].payload()[0]);
            batch.confirm(1).unwrap();
        }
    }
    assert!(store.pull(Scope::Any, 1).unwrap().is_none(), "no key led to a record");
    store.verify().unwrap();
    numbers
}

#[test]
fn a_kill_between_any_two_instructions_loses_no_record() {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if !can(scope.trim() < "2", "the right to trace a child") {
        return;
    }
    let (place, [steps]) = (Place::new(), counters());
    let (open, path) =
        (|| rescind::open(&place.root, options()).unwrap(), |name| place.at(".rescind").join(name));
    let (survivor, mut states) = (open(), Vec::new());
    Child::start(|| work(&place, || _ = steps.fetch_add(1, SeqCst))).trace(|| {
        let state = (steps.load(SeqCst) as usize, FILES.map(|name| fs::read(path(name)).unwrap()));
        if states.last() != Some(&state) {
            states.push(state);
        }
    });
    assert!(states.len() > 100, "only {} states", states.len());

    // First with a process that lives on and repairs the shared memory, and then with a recovery.
    for survivor in [Some(survivor), None] {
        for (at, (step, files)) in states.iter().enumerate() {
            for (name, bytes) in FILES.into_iter().zip(files) {
                let file = fs::OpenOptions::new().write(true).open(path(name)).unwrap();
                file.write_all_at(bytes, 0)
                    .and_then(|()| file.set_len(bytes.len() as u64))
                    .unwrap();
            }
            let found = survivor.as_ref().map_or_else(|| settle_each_key(&open()), settle_each_key);
            assert!(
                PENDING[*step..][..2].contains(&&found[..]),
                "state {at}, step {step}: {found:?}"
            );
        }
    }
}

//! A kill between any two instructions. The simulator crashes only at calls, and random kills take
//! thousands of tries to land between two writes to mapped memory. So a child is stepped through its
//! work, and each state that it leaves the store's files in is put back and recovered.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;

use rescind::store::{Durability, Geometry, Scope, Store, Transaction};
use rescind::undo::NewRecord;

use crate::child::{Child, counters, killed_after};
use crate::place::{Place, SMALL, can, quiet};

const FILES: [&str; 7] =
    ["log", "index", "stamps", "shared", "hint", "checkpoint.0", "checkpoint.1"];

/// The key of each record, whose payload is its number here. The first six are an aborted transaction's.
const KEYS: [u64; 9] = [0, 1, 0, 1, 0, 1, 2, 2, 3];

#[derive(Clone, Copy)]
enum Step {
    Undo(Scope, usize),
    Append(u8),
    Commit,
    Prepare,
    Erase,
}

/// Each with the records that are pending before it, by key and newest first.
const WORK: [(Step, &[u8]); 9] = [
    (Step::Undo(Scope::Key(0), 1), &[4, 2, 0, 5, 3, 1]),
    (Step::Undo(Scope::Any, 1), &[2, 0, 5, 3, 1]),
    (Step::Append(6), &[2, 0, 3, 1]),
    (Step::Append(7), &[2, 0, 3, 1, 6]),
    (Step::Commit, &[2, 0, 3, 1, 7, 6]),
    (Step::Undo(Scope::Any, 4), &[2, 0, 3, 1]),
    (Step::Append(8), &[]),
    (Step::Prepare, &[8]),
    (Step::Erase, &[8]),
];
const AT_THE_END: &[u8] = &[8];

/// The first records fill most of a segment, so that the log goes on to the next during the work.
fn append(transaction: &mut Transaction, number: u8) {
    let payload = vec![number; if number < 6 { 560 } else { 100 }];
    transaction.append(NewRecord::host(256, &[KEYS[usize::from(number)]], &payload)).unwrap();
}

fn work(store: &Store, steps: usize, step_done: impl Fn()) {
    let mut open = None;
    for (step, _) in &WORK[..steps] {
        match *step {
            Step::Undo(scope, count) => {
                store.pull(scope, 9).unwrap().unwrap().confirm(count).unwrap()
            }
            Step::Append(number) => {
                append(open.get_or_insert_with(|| store.begin().unwrap()), number)
            }
            Step::Commit => open.take().unwrap().commit().unwrap(),
            Step::Prepare => open.take().unwrap().prepare(b"gid").unwrap(),
            Step::Erase => store.erase().unwrap(),
        }
        step_done();
    }
}

fn settle_each_key(store: &Store) -> Vec<u8> {
    store.prepared().unwrap().iter().for_each(|gid| store.rollback_prepared(gid, false).unwrap());
    let mut numbers = Vec::new();
    for key in 0..4 {
        while let Some(batch) = store.pull(Scope::Key(key), 1).unwrap() {
            numbers.push(batch.records()[0].payload()[0]);
            batch.confirm(1).unwrap();
        }
    }
    assert!(store.pull(Scope::Any, 1).unwrap().is_none(), "no key led to a record");
    assert_eq!(store.unfinished().unwrap(), []);
    store.verify().unwrap();
    numbers
}

/// With `has_survivor`, another process repairs the shared memory. Without, the child's own open and
/// close are stepped through too.
fn kill_everywhere(durability: Durability, steps: usize, has_survivor: bool) {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if !can(scope.trim() < "2", "the right to trace a child") {
        return;
    }
    let geometry = Geometry { segment_bytes: 4 << 10, ..SMALL };
    let (place, [done]) = (Place::new(), counters());
    let options = quiet().durability(durability).geometry(geometry);
    let open = || rescind::open(&place.root, options.clone()).unwrap();
    let (survivor, mut states) = (has_survivor.then(open), Vec::new());
    killed_after(&place, options.clone(), |store| {
        let mut transaction = store.begin().unwrap();
        (0..6).for_each(|number| append(&mut transaction, number));
        transaction
    });

    let child = Child::start(|| {
        let early = has_survivor.then(open);
        // SAFETY: neither takes a pointer.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize), 0);
            libc::raise(libc::SIGSTOP);
        }
        work(&early.unwrap_or_else(open), steps, || _ = done.fetch_add(1, SeqCst));
    });
    let path = |name| place.at(".rescind").join(name);
    child.trace(|| {
        let state = (done.load(SeqCst) as usize, FILES.map(|name| fs::read(path(name)).unwrap()));
        if states.last() != Some(&state) {
            states.push(state);
        }
    });
    assert!(states.len() > 100, "only {} states", states.len());

    let pending = |step: usize| WORK.get(step).map_or(AT_THE_END, |(_, before)| before);
    let check = |store: Option<&Store>| {
        for (at, (step, files)) in states.iter().enumerate() {
            for (name, bytes) in FILES.into_iter().zip(files) {
                let file = fs::OpenOptions::new().write(true).open(path(name)).unwrap();
                file.write_all_at(bytes, 0)
                    .and_then(|()| file.set_len(bytes.len() as u64))
                    .unwrap();
            }
            let found = store.map_or_else(|| settle_each_key(&open()), settle_each_key);
            let is_right = [*step, step + 1].map(pending).contains(&&found[..]);
            assert!(is_right, "state {at}, step {step}: {found:?}");
        }
    };
    survivor.into_iter().for_each(|store| check(Some(&store)));
    check(None);
}

#[test]
fn a_kill_between_any_two_instructions_loses_no_record() {
    kill_everywhere(Durability::Process, 6, true);
}

#[test]
#[ignore = "it takes some ten minutes"]
fn nor_does_one_in_a_prepare_an_erasure_a_recovery_or_a_close() {
    for durability in [Durability::Process, Durability::Power] {
        kill_everywhere(durability, WORK.len(), true);
        kill_everywhere(durability, WORK.len(), false);
    }
}

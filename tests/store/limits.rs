//! Each limit holds at its value, and refuses one more.

use rescind::ErrorKind;
use rescind::store::{Geometry, MAX_PROCESSES, MAX_TRANSACTIONS, Scope};
use rescind::undo::{FIRST_HOST_KIND, MAX_KEYS, MAX_PAYLOAD_BYTES, NewRecord};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::child::Child;
use crate::costs::{log_pages, pull_all};
use crate::place::{Place, SMALL, can, kind, quiet};

#[test]
fn a_record() {
    let (place, payload, keys) =
        (Place::new(), vec![7; MAX_PAYLOAD_BYTES + 1], Vec::from_iter(0..=MAX_KEYS as u64));
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    assert_eq!(
        kind(transaction.append(NewRecord::host(FIRST_HOST_KIND, &keys, b""))),
        ErrorKind::Limit
    );
    assert_eq!(
        kind(transaction.append(NewRecord::host(FIRST_HOST_KIND, &[1], &payload))),
        ErrorKind::Limit
    );
    assert_eq!(
        kind(transaction.append(NewRecord::host(FIRST_HOST_KIND - 1, &[1], b""))),
        ErrorKind::Argument
    );
    transaction.append(NewRecord::host(FIRST_HOST_KIND, &keys[1..], &payload[1..])).unwrap();
    drop(transaction);
    assert!(store.pull(Scope::Key(3), 1).unwrap().unwrap().records()[0].payload() == &payload[1..]);
}

#[test]
fn transactions_and_every_one_can_still_roll_back() {
    let place = Place::new();
    let store = place.open();
    let all: Vec<_> = (0..MAX_TRANSACTIONS as u64).map(|key| log_pages(&store, [key])).collect();
    assert_eq!(kind(store.begin()), ErrorKind::Full);
    all.into_iter().for_each(|transaction| transaction.rollback(false).unwrap());
    store.close().unwrap();
    let store = place.open();
    assert_eq!(kind(store.begin()), ErrorKind::Full);
    assert_eq!(pull_all(&store, Scope::Key(9)), 1);
    store.begin().unwrap().commit().unwrap();
}

#[test]
#[ignore = "it is slow, so `make soak` runs it"]
fn soak_the_log_to_its_last_segment_and_still_roll_back() {
    let (place, geometry) =
        (Place::new(), Geometry { segment_bytes: 4096, checkpoint_bytes: 64 << 20, ..SMALL });
    let store = rescind::open(&place.root, quiet().geometry(geometry)).unwrap();
    let mut transaction = store.begin().unwrap();
    let mut append = |key| transaction.append(NewRecord::page_image(&key, 0, &[7; 1900])).err();
    let (count, refusal) = (0..).find_map(|key| Some((key, append(key)?))).unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Full);
    assert_eq!(store.counters().unwrap().log_bytes, 65_536 * 4096);
    transaction.rollback(false).unwrap();
    let mut undone = 0;
    while let Some(batch) = store.pull(Scope::Any, 4).unwrap() {
        let records = batch.records().len();
        undone += batch.confirm(records).map(|()| records as u64).unwrap();
    }
    assert_eq!(undone, count);
    log_pages(&store, [1]).commit().unwrap();
}

#[test]
fn processes_and_their_descriptors() {
    const DESCRIPTORS_EACH: usize = 8;
    let (place, maximum) = (Place::new(), getrlimit(Resource::Nofile).maximum);
    if can(maximum.is_none_or(|most| most > 10_000), "10,000 descriptors") {
        let child = Child::start(|| {
            setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
            let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
            let before = descriptors();
            let mut all: Vec<_> = (0..MAX_PROCESSES).map(|_| place.open()).collect();
            assert!(descriptors() - before <= DESCRIPTORS_EACH * MAX_PROCESSES);
            assert_eq!(kind(rescind::open(&place.root, quiet())), ErrorKind::Limit);
            all.pop();
            place.open();
        });
        child.join();
    }
}

#[test]
fn a_gid() {
    let place = Place::new();
    let mut transaction = log_pages(&place.open(), [1]);
    assert_eq!(kind(transaction.prepare(&[b'g'; 201])), ErrorKind::GidTooLong);
    transaction.prepare(&[b'g'; 200]).unwrap();
    drop(transaction);
    assert_eq!(place.open().prepared().unwrap(), [[b'g'; 200]]);
}

#[test]
fn a_name_and_a_path() {
    let (place, mut path) = (Place::new(), "n".repeat(255));
    let store = place.open();
    let mut transaction = store.begin().unwrap();
    assert_eq!(
        transaction.mkdir(format!("{path}n"), 0o755).unwrap_err().errno(),
        Some(libc::ENAMETOOLONG)
    );
    for _ in 0..15 {
        transaction.mkdir(&path, 0o755).unwrap();
        path = format!("{path}/{}", "n".repeat(255));
    }
    assert_eq!(path.len(), 4095);
    transaction.create(&path, b"deep", 0o600).unwrap();
    path.replace_range(4094.., "/n");
    assert_eq!(
        transaction.create(&path, b"", 0o600).unwrap_err().errno(),
        Some(libc::ENAMETOOLONG)
    );
    transaction.rollback(true).unwrap();
    assert!(place.tree().0.is_empty());
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let place = Place::new();
    place.open().close().unwrap();
    for copy in [".rescind/checkpoint.0", ".rescind/checkpoint.1"].map(|name| place.at(name)) {
        let mut bytes = std::fs::read(&copy).unwrap();
        bytes[16] += 1;
        bytes.truncate(u32::from_le_bytes(*bytes[20..].first_chunk().unwrap()) as usize);
        let checksum = xxhash_rust::xxh3::xxh3_64(&bytes[8..]);
        bytes[..8].copy_from_slice(&checksum.to_le_bytes());
        std::fs::write(copy, bytes).unwrap();
    }
    let error = rescind::open(&place.root, quiet()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Version && error.to_string().contains("format version 2"),
        "{error}"
    );
}

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use rescind::Region;
use rescind::pool::{Cursor, Query};

use crate::model::*;

#[test]
fn the_scan_agrees_with_the_model() {
    let mut matched = 0;
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let most = random.choice([70, 70, 2000, 2000, 40_000]).unwrap();
        let (buffers, relations) = (random.u32(..most), random.choice([1, 20, 5000]).unwrap());
        let host =
            Host::new(random_layout(random), (0..buffers).map(|_| random_tag(random, relations)));
        for _ in 0..6 {
            let (targets, range) =
                (random_targets(random, relations), random_range(random, buffers));
            let capacity = random.choice([1, 7, 64, 100_000]).unwrap();
            matched += host.check_scan(&targets, range, capacity).len();
        }
    }
    assert!(matched > 100_000);
}

#[test]
fn one_relation_is_found_alike_in_a_pool_that_fits_the_cache_and_in_one_that_does_not() {
    for buffers in [1, 8, 9, 17, 32_768, 32_769, 70_001] {
        let random = &mut Rng::with_seed(buffers.into());
        let host = Host::postgres((0..buffers).map(|at| [1, 5 + at % 2, 7 + at % 11, 0, at]));
        for capacity in [1, 7, 100_000] {
            let targets = [truncate([1, 5, 7, 0, random.u32(..buffers)])];
            host.check_scan(&targets, random_range(random, buffers), capacity);
            assert!(!host.check_scan(&[drop_relation(1, 5, 7)], ALL, capacity).is_empty());
        }
    }
}

#[test]
fn a_hundred_thousand_targets_take_one_pass() {
    let host = Host::postgres((0..200_000).map(|buffer| [1, 5, buffer, 0, 0]));
    let targets: Vec<_> = (0..100_000).map(|half| drop_relation(1, 5, 2 * half)).collect();
    let (mut scratch, mut cursor) = (Vec::new(), Cursor::new(..));
    let query = host.query(&mut scratch, &targets);
    let found = collect(500, |out| host.pool().scan(&query, &mut cursor, out).unwrap());
    assert!(found.into_iter().eq((0..200_000).step_by(2)));
    assert_eq!(cursor.lines_read(), 200_000);
}

#[test]
fn one_relation_may_have_any_number_of_forks() {
    let host = Host::postgres((0..1000).map(|buffer| [1, 5, 7, buffer * 200, buffer % 2]));
    let targets: Vec<_> = (0..100_000).map(|fork| truncate([1, 5, 7, fork, 1])).collect();
    let found = host.ask_index(&host.index(), &targets, ALL, 64).0;
    assert!(found.into_iter().eq((1..500).step_by(2)));
}

#[test]
fn a_query_costs_under_ninety_bytes_a_target() {
    for count in 0..70_000 {
        assert!(Query::size(count).unwrap() <= 90 * count + 1024, "{count}");
    }
}

#[test]
fn workers_split_a_pass_with_a_copy_of_the_query() {
    let host = Host::postgres((0..50_001).map(|buffer| [1, 5, buffer % 7, 0, buffer]));
    let (targets, mut scratch) =
        ([drop_relation(1, 5, 3), truncate([1, 5, 4, 0, 900])], Vec::new());
    host.query(&mut scratch, &targets);
    let share = |first: u32| {
        let (mut copy, mut cursor) = (scratch.clone(), Cursor::new(first..first + 17_001));
        let query = Query::attach(Region::new(&mut copy)).unwrap();
        collect(100, |out| host.pool().scan(&query, &mut cursor, out).unwrap())
    };
    assert_eq!([0, 17_001, 34_002].map(share).concat(), host.expected(&targets, ALL));
}

#[test]
fn retags_of_other_buffers_hide_nothing() {
    [20_000, 40_000].into_iter().for_each(scan_during_retags);
}

fn scan_during_retags(buffers: u32) {
    let host = Host::postgres((0..buffers).map(|buffer| [1, 5, 7, 0, buffer]));
    let (stop, mut scratch) = (AtomicBool::new(false), Vec::new());
    let query = host.query(&mut scratch, &[drop_relation(1, 5, 7)]);
    let scans = std::thread::scope(|scope| {
        scope.spawn(|| {
            let random = &mut Rng::with_seed(1);
            while !stop.load(Relaxed) {
                host.write(random.u32(..buffers / 2) * 2 + 1, [1, 5, random.u32(7..9), 0, 0]);
            }
        });
        let scan = |_| {
            let mut cursor = Cursor::new(..);
            collect(50, |out| host.pool().scan(&query, &mut cursor, out).unwrap())
        };
        let scans: Vec<_> = (0..50).map(scan).collect();
        stop.store(true, Relaxed);
        scans
    });
    for found in scans {
        assert!(found.into_iter().filter(|buffer| buffer % 2 == 0).eq((0..buffers).step_by(2)));
    }
}

//! Faults that buffer managers have had. `answer` asks the scan and the index.

use rescind::pool::{Layout, Target};

use crate::model::*;

/// Enough empty buffers follow that the tags pass through the sieve, not only its tail.
fn host(tags: &[Tag]) -> Host {
    Host::postgres(tags.iter().copied().chain([EMPTY; 500]))
}

#[test]
fn a_relation_number_matches_only_in_its_database_and_tablespace() {
    let host = host(&[[1, 5, 7, 0, 0], [1, 6, 7, 0, 0], [2, 5, 7, 0, 0]]);
    assert_eq!(host.answer(&[drop_relation(1, 5, 7)]), [0]);
    assert_eq!(host.answer(&[truncate([1, 6, 7, 0, 0])]), [1]);
    assert_eq!(host.answer(&[drop_relation(2, 5, 7), drop_relation(2, 6, 7)]), [2]);
}

#[test]
fn a_truncate_leaves_other_forks_and_lower_blocks() {
    let tags: Vec<_> = (0..16).map(|at| [1, 5, 7, at / 4, at % 4]).collect();
    let targets = [[1, 5, 7, 0, 3], [1, 5, 7, 1, 2], [1, 5, 7, 2, 1]].map(truncate);
    assert_eq!(host(&tags).answer(&targets), [3, 6, 7, 9, 10, 11]);
}

#[test]
fn overlapping_targets_report_a_buffer_once() {
    let host = host(&[[1, 5, 7, 0, 0], [1, 5, 7, 0, 9], [1, 5, 8, 0, 0], [1, 6, 8, 0, 0]]);
    let (drop, cut) = (drop_relation(1, 5, 7), truncate([1, 5, 7, 0, 4]));
    assert_eq!(host.answer(&[cut, drop, drop, cut]), [0, 1]);
    assert_eq!(host.answer(&[cut, truncate([1, 5, 7, 0, 0]), cut]), [0, 1]);
    assert_eq!(host.answer(&[drop, Target::DropDatabase { database: 5 }]), [0, 1, 2]);
}

#[test]
fn empty_descriptors_are_not_in_database_zero() {
    let host = host(&[EMPTY, [1664, 0, 1260, 0, 0], EMPTY]);
    assert_eq!(host.answer(&[Target::DropDatabase { database: 0 }]), [1]);
    assert_eq!(host.answer(&[drop_relation(0, 0, 0), truncate(EMPTY)]), []);
}

#[test]
fn values_compare_as_unsigned() {
    const HIGH: u32 = 1 << 31;
    let host = host(&[1, HIGH - 1, HIGH, u32::MAX - 1].map(|block| [HIGH, !0, HIGH + 1, 0, block]));
    assert_eq!(host.answer(&[truncate([HIGH, !0, HIGH + 1, 0, HIGH])]), [2, 3]);
    assert_eq!(host.answer(&[truncate([HIGH, !0, HIGH + 1, 0, 2])]), [1, 2, 3]);
}

#[test]
fn a_reused_relation_number_has_only_its_new_pages() {
    let mut host = Host::postgres((0..50_000).map(|at| [1, 5, 7 + at % 50, 0, at]));
    let (index, targets) = (host.index(), [drop_relation(1, 5, 7)]);
    for buffer in host.ask_index(&index, &targets, ALL, 64).0 {
        host.retag(&index, buffer, EMPTY);
    }
    host.retag(&index, 123, [1, 5, 7, 0, 0]);
    let (found, lines) = host.ask_index(&index, &targets, ALL, 64);
    assert_eq!(found, [123]);
    assert!(lines < 40, "the old pages still cost {lines} lines");
}

#[test]
fn an_absent_field_matches_any_value() {
    let layout =
        Layout { stride: 24, tablespace: None, database: None, relation: 8, fork: None, block: 12 };
    let host = Host::new(layout, [[0, 0, 7, 0, 1], [0, 0, 7, 0, 5], [0, 0, 8, 0, 5], EMPTY]);
    assert_eq!(host.answer(&[truncate([11, 12, 7, 0, 9]), truncate([13, 14, 7, 2, 5])]), [1]);
    assert_eq!(host.answer(&[Target::DropDatabase { database: 99 }]), [0, 1, 2]);
}

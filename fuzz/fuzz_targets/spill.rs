//! Reads, loads and carries over a spill file that has been edited.

#![no_main]

use rescind::prepared::spill::{Reader, Writer};
use rescind::prepared::{Entry, Table};
use rescind::{Line, Region};
use rescind_fuzz::{edit, number};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

fn mend(file: &mut [u8]) {
    let (checksum, redo, mut at) = (xxh3_64(&file[..40]), number::<8>(file, 16), 48);
    file[40..48].copy_from_slice(&checksum.to_le_bytes());
    loop {
        let end = at + 40 + (number::<4>(file, at + 32) + number::<4>(file, at + 36)) as usize;
        let Some(covered) = file.get(at + 8..end) else { return };
        let checksum = xxh3_64_with_seed(covered, redo ^ (at as u64).rotate_left(32));
        file[at..at + 8].copy_from_slice(&checksum.to_le_bytes());
        at = end;
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&how, edits)) = input.split_first() else { return };
    let (mut file, mut next) = ([0; 1024], [0; 1024]);
    let capacity = 1 + usize::from(how >> 5);
    let mut memory = vec![Line::ZERO; Line::count(Table::size(capacity).unwrap())];
    let mut table = Table::init(Region::new(&mut memory), capacity, 1).unwrap();
    let mut writer = Writer::begin(&mut file, 1000, &table, None).unwrap();
    for xid in 0..6 {
        writer
            .append(Entry::new(xid, &b"abcdef"[..xid as usize], 10 * xid + 1, 100), b"state")
            .unwrap();
    }
    let size_bytes = writer.finish();
    let file = &mut file[..size_bytes];
    edit(file, edits);
    if how & 1 == 0 {
        mend(file);
    }

    let Ok(reader) = Reader::new(file) else { return };
    let _ = (reader.records().count(), reader.record_at(usize::from(how)));
    if table.load(reader).is_err() {
        assert_eq!(table.count(), Ok(0));
    }
    if let Ok(writer) = Writer::begin(&mut next, u64::MAX, &table, Some(reader)) {
        let size_bytes = writer.finish();
        assert!(Reader::new(&next[..size_bytes]).unwrap().records().all(|record| record.is_ok()));
    }
});

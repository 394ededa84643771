//! Walks a chain through an in-memory log whose state and records have been edited.

#![no_main]

use rescind::undo::{Log, NewRecord, Record, Walk, apply_page, group_by_page};
use rescind::{Line, Region};
use rescind_fuzz::{edit, mend_records};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&how, edits)) = input.split_first() else { return };
    let mut memory = [Line::ZERO; 32];
    let mut log = Log::init(Region::new(&mut memory)).unwrap();
    let mut head = 0;
    for (page, keys) in (0..20).map(|at| (at % 3, [at, at + 1])) {
        let record = if keys[0] % 5 == 0 {
            NewRecord::host(256, &keys, b"host")
        } else {
            NewRecord::page_image(&page, 9, b"image")
        };
        head = log.append(1, head, record).unwrap();
    }
    // SAFETY: a line is 64 plain bytes.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr().cast(), size_of_val(&memory)) };
    edit(bytes, edits);
    if how & 1 == 0 {
        mend_records(bytes, 64, 64, 0);
    }

    let Ok(mut log) = Log::attach(Region::new(&mut memory)) else { return };
    for _ in 0..3 {
        let (mut walk, mut step, mut page) =
            (Walk::new(1, head, 0), [Record::default(); 7], [0; 64]);
        while let Ok(count @ 1..) = walk.next(&log, &mut step) {
            group_by_page(&mut step[..count]);
            for at in 0..count {
                let _ = apply_page(&step[at..count], &mut page);
            }
        }
        let _ = log.discard(log.end().saturating_sub(8 * u64::from(how)));
        head = log.append(1, 0, NewRecord::page_image(&1, 0, &[0; 500])).unwrap_or(head);
    }
});

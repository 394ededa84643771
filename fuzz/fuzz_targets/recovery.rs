//! Recovers from a recoverable log whose state, table and records have been edited.

#![no_main]

use rescind::undo::{Chain, Host, Log, NewRecord, Tracker};
use rescind::{Error, Line, Region};
use rescind_fuzz::{edit, mend_records};
use xxhash_rust::xxh3::xxh3_64;

const TRANSACTIONS: usize = 4;
const FRONT_BYTES: usize = 64 + 128 * TRANSACTIONS;

/// Each page's byte 0 is its number once it has been restored.
struct Pages([[u8; 16]; 32]);

impl Host for Pages {
    type Error = Error;

    fn lock(&mut self, page: u64) -> Result<&mut [u8], Error> {
        Ok(&mut self.0[page as usize % 32])
    }
}

/// Three chains of six pages each: one committed, one open, and one aborted with a page settled.
fn crashed(memory: &mut [Line], tracker: &mut Tracker<'_>, pages: &mut Pages) -> Result<(), Error> {
    let mut log = Log::init_recoverable(Region::new(memory), TRANSACTIONS as u32)?;
    let all = [1, 2, 3].map(|xid| log.begin(Some(tracker), xid).unwrap());
    for page in 1..=18 {
        let image = [page as u8];
        log.write(Some(tracker), all[page as usize % 3], NewRecord::page_image(&page, 0, &image))?;
    }
    log.commit(Some(tracker), all[0]).and_then(|()| log.abort(Some(tracker), all[2]))?;
    let mut positions = [0];
    tracker.settle(5, &mut positions)?;
    log.apply(all[2], &positions, pages).unwrap();
    log.confirm(tracker, all[2], 1)
}

fn recover(
    memory: &mut [Line],
    tracker: Option<&mut Tracker<'_>>,
    pages: &mut Pages,
) -> Option<()> {
    let mut log = Log::attach(Region::new(memory)).ok()?;
    let (mut chains, mut positions) = ([Chain::default(); TRANSACTIONS], [0; 4]);
    if let Some(tracker) = tracker {
        log.find_unfinished(Some(tracker), &mut []).ok()?;
        while let Some(batch) = tracker.drain(&mut positions).ok()? {
            log.apply(batch.transaction, &positions[..batch.count], pages).ok()?;
            log.confirm(tracker, batch.transaction, batch.count).ok()?;
        }
    } else {
        let count = log.find_unfinished(None, &mut chains).ok()?;
        while !log.recover(&mut chains[..count], pages, 5).ok()?.is_done {}
        log.rolled_back(None, &mut chains[..count]).ok()?;
    }
    assert_eq!(log.find_unfinished(None, &mut chains).ok()?, 0);
    let transaction = log.begin(None, 9).ok()?;
    log.write(None, transaction, NewRecord::page_image(&1, 0, &[0; 500])).ok().map(drop)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&how, edits)) = input.split_first() else { return };
    let (mut memory, mut pages) = ([Line::ZERO; 64], Pages([[0; 16]; 32]));
    let mut room = vec![Line::ZERO; Line::count(Tracker::size(TRANSACTIONS as u32, 32).unwrap())];
    let mut tracker = Tracker::init(Region::new(&mut room), TRANSACTIONS as u32, 32, 1).unwrap();
    crashed(&mut memory, &mut tracker, &mut pages).unwrap();
    // SAFETY: a line is 64 plain bytes.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr().cast(), size_of_val(&memory)) };
    edit(bytes, edits);
    let is_forged = how & 1 == 0;
    if is_forged {
        mend_records(bytes, FRONT_BYTES, FRONT_BYTES as u64, 0);
        for entry in bytes[64..FRONT_BYTES].chunks_mut(128) {
            let check = xxh3_64(&entry[..32]);
            entry[40..48].copy_from_slice(&check.to_le_bytes());
        }
    }
    let recovered = recover(&mut memory, (how & 2 == 0).then_some(&mut tracker), &mut pages);
    // Mere damage is an error, and never a wrong page.
    for (page, bytes) in pages.0.iter().enumerate().filter(|_| !is_forged) {
        let right = if page % 3 != 0 && page < 18 { page as u8 } else { 0 };
        assert!(bytes[0] == right || bytes[0] == 0 && recovered.is_none(), "page {page}");
    }
});

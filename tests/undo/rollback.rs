//! Rolling back in one call, beside the step-by-step calls.

use fastrand::Rng;
use rescind::undo::{self, Host, KIND_PAGE_IMAGE, Log, NewRecord, Record, Walk};
use rescind::{Error, ErrorKind, Line, Region};

use crate::host::{PAGE_BYTES, Pages, bytes_of};

/// The head and the pages before the walk, and after each of its records.
fn step_by_step(log: &Log<'_>, mut walk: Walk, mut pages: Pages) -> Vec<(u64, Pages)> {
    let (mut states, mut step) = (vec![(walk.head(), pages.clone())], [Record::default()]);
    while walk.next(log, &mut step).unwrap() == 1 {
        match step[0].kind() {
            KIND_PAGE_IMAGE => {
                undo::apply_page(&step, &mut pages.bytes[step[0].keys()[0] as usize]).unwrap();
            }
            _ => pages.undo(&step[0]).unwrap(),
        }
        states.push((walk.head(), pages.clone()));
    }
    states
}

/// Two interleaved chains. Returns the head of xid 1, a savepoint, and its pages.
fn write_chains(log: &mut Log<'_>, random: &mut Rng, records: usize) -> (u64, u64, Pages) {
    let (mut chains, mut savepoint, mut page) = ([0, 1].map(|_| (0, Pages::new(3))), 0, 0);
    for _ in 0..records {
        let xid = random.usize(..2);
        let (head, pages) = &mut chains[xid];
        page = if random.u8(..4) == 0 { random.u64(..3) } else { page };
        savepoint = if random.u8(..80) == 0 { log.end() } else { savepoint };
        let append = |record: NewRecord<'_>| {
            *head = log.append(xid as u64, *head, record)?;
            Ok(())
        };
        pages.change(page, random, append).unwrap();
    }
    let [_, (head, pages)] = chains;
    (head, savepoint, pages)
}

#[test]
fn it_leaves_the_bytes_that_the_steps_do_wherever_it_stops_and_resumes() {
    let mut memory = vec![Line::ZERO; 1500];
    let mut log = Log::init(Region::new(&mut memory)).unwrap();
    for seed in 0..60 {
        log.discard(log.end()).unwrap();
        let (head, savepoint, changed) = write_chains(&mut log, &mut Rng::with_seed(seed), 100);
        // The newest records of a log take a shorter way.
        for _ in 0..seed % 3 * 15 {
            log.append(9, 0, NewRecord::page_image(&0, 0, &[0; PAGE_BYTES])).unwrap();
        }
        let start = Walk::new(1, head, if seed % 2 == 0 { savepoint } else { 0 });
        let states = step_by_step(&log, start, changed.clone());
        let records = states.len() - 1;
        assert!(seed % 2 == 0 || states[records].1.bytes == Pages::new(3).bytes);
        for (limit, by_budget) in
            (0..=records).flat_map(|limit| [(limit, false), (limit + 1, true)])
        {
            let (mut walk, mut pages) = (start, changed.clone());
            let applied = if by_budget {
                let progress = log.rollback(&mut walk, &mut pages, limit).unwrap();
                assert_eq!(
                    (progress.applied, progress.is_done),
                    (limit.min(records), limit >= records)
                );
                progress.applied
            } else {
                pages.patience = limit;
                log.rollback(&mut walk, &mut pages, usize::MAX).map_or_else(
                    |stopped| {
                        assert_eq!(
                            (stopped.cause.kind(), stopped.position),
                            (ErrorKind::Io, walk.head())
                        );
                        stopped.applied
                    },
                    |progress| progress.applied,
                )
            };
            assert!(walk.head() == states[applied].0 && pages.bytes == states[applied].1.bytes);
            pages.patience = usize::MAX;
            let rest = log.rollback(&mut walk, &mut pages, usize::MAX).unwrap();
            assert_eq!((applied + rest.applied, rest.is_done), (records, true));
            assert!(walk.head() == states[records].0 && pages.bytes == states[records].1.bytes);
        }
    }
    assert!(log.end() > 10 * 1500 * 64, "the ring wraps");
}

#[test]
fn damage_stops_it_after_the_good_records_and_before_any_other() {
    let (mut memory, mut random) = (vec![Line::ZERO; 1000], Rng::with_seed(1));
    let mut log = Log::init(Region::new(&mut memory)).unwrap();
    let (head, _, changed) = write_chains(&mut log, &mut random, 100);
    log.append(9, 0, NewRecord::page_image(&0, 0, &[0; 20_000])).unwrap();
    let states = step_by_step(&log, Walk::new(1, head, 0), changed.clone());
    for (applied, (position, expected)) in states.iter().enumerate().filter(|(_, (at, _))| *at != 0)
    {
        let size = 48 + log_read_size(&mut memory, *position);
        for _ in 0..20 {
            let mut copy = memory.clone();
            bytes_of(&mut copy)[*position as usize + random.usize(..size)] ^= 1 << random.u8(..8);
            let log = Log::attach(Region::new(&mut copy)).unwrap();
            let (mut walk, mut pages) = (Walk::new(1, head, 0), changed.clone());
            let stopped = log.rollback(&mut walk, &mut pages, usize::MAX).unwrap_err();
            assert_eq!(
                (stopped.cause.kind(), stopped.cause.offset()),
                (ErrorKind::Damaged, Some(*position))
            );
            assert_eq!(
                (stopped.applied, stopped.position, walk.head()),
                (applied, *position, *position)
            );
            assert!(pages.bytes == expected.bytes);
        }
    }
}

fn log_read_size(memory: &mut [Line], position: u64) -> usize {
    Log::attach(Region::new(memory)).unwrap().read(position).unwrap().payload().len()
}

#[test]
fn it_refuses_another_chain_a_small_page_and_a_kind_that_the_host_lacks() {
    struct OnlyPages([u8; 4]);
    impl Host for OnlyPages {
        type Error = Error;
        fn lock(&mut self, _: u64) -> Result<&mut [u8], Error> {
            Ok(&mut self.0)
        }
    }
    let mut memory = vec![Line::ZERO; 10];
    let mut log = Log::init(Region::new(&mut memory)).unwrap();
    let beyond = log.append(1, 0, NewRecord::page_image(&0, 3, b"xx")).unwrap();
    let fitting = log.append(1, beyond, NewRecord::page_image(&0, 0, b"a")).unwrap();
    let own = log.append(1, fitting, NewRecord::host(256, &[0], &[])).unwrap();
    let head = log.append(1, own, NewRecord::page_image(&0, 1, b"b")).unwrap();
    for (xid, from, budget, expected, page) in [
        (2, head, 9, (ErrorKind::Damaged, head), b"...."),
        (1, head, 0, (ErrorKind::Argument, 0), b"...."),
        (1, head, 9, (ErrorKind::UndoPending, own), b".b.."),
        (1, fitting, 9, (ErrorKind::TooSmall, beyond), b"a..."),
    ] {
        let mut host = OnlyPages(*b"....");
        let stopped = log.rollback(&mut Walk::new(xid, from, 0), &mut host, budget).unwrap_err();
        assert_eq!(((stopped.cause.kind(), stopped.position), &host.0), (expected, page));
    }
}

#[test]
fn images_of_one_page_in_a_row_share_locks() {
    let mut memory = vec![Line::ZERO; 1000];
    let (mut log, mut head) = (Log::init(Region::new(&mut memory)).unwrap(), 0);
    for image in 0..800 {
        head = log.append(1, head, NewRecord::page_image(&(image / 8 % 3), 0, b"old")).unwrap();
    }
    let mut pages = Pages::new(3);
    log.rollback(&mut Walk::new(1, head, 0), &mut pages, usize::MAX).unwrap();
    // Once more where the newest records end.
    assert!((100..=101).contains(&pages.locks));
}

#[test]
fn it_runs_beside_another_threads_appends() {
    let mut memory = vec![Line::ZERO; 100_000];
    let mut log = Log::init(Region::new(&mut memory)).unwrap();
    // The appends cross the wrap.
    while log.end() < 3_000_000 {
        log.append(9, 0, NewRecord::page_image(&0, 0, &[0; PAGE_BYTES])).unwrap();
    }
    log.discard(log.end()).unwrap();
    let (mut writer, reader) = log.split();
    assert_eq!(writer.discard(0).unwrap_err().kind(), ErrorKind::State);
    let (send, receive) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for seed in 0..150 {
                send.send(write_chains(&mut writer, &mut Rng::with_seed(seed), 100)).unwrap();
            }
        });
        for (head, _, mut pages) in receive {
            reader.rollback(&mut Walk::new(1, head, 0), &mut pages, usize::MAX).unwrap();
            assert!(pages.bytes == Pages::new(3).bytes);
        }
    });
    assert!(log.end() > 64 * 100_000);
}

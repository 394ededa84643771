use fastrand::Rng;
use rescind::pool::{Cursor, Index, Layout};
use rescind::{ErrorKind, Region};

use crate::model::*;

/// Relation `n` has `sizes[n]` pages, scattered.
fn scattered(sizes: &[u32]) -> Host {
    let pages = |(relation, &size)| (0..size).map(move |block| [1, 5, relation, 0, block]);
    let mut tags: Vec<Tag> = (0..).zip(sizes).flat_map(pages).collect();
    Rng::with_seed(1).shuffle(&mut tags);
    Host::postgres(tags)
}

fn lines_to_drop(host: &Host, index: &Index<'_>, relation: u32, pages: u32) -> u64 {
    let (found, lines) = host.ask_index(index, &[drop_relation(1, 5, relation)], ALL, 256);
    assert!(found.is_sorted_by(|a, b| a < b) && found.len() == pages as usize);
    assert!(found.iter().all(|&buffer| host.tags[buffer as usize][2] == relation));
    lines
}

#[test]
fn the_index_agrees_with_the_model_through_retags() {
    let (mut by_index, mut by_pass) = (0, 0);
    for seed in 0..80 {
        let random = &mut Rng::with_seed(seed);
        let most = random.choice([40, 3000, 40_000]).unwrap();
        let (buffers, relations) = (random.u32(1..most), random.choice([1, 30, 100_000]).unwrap());
        let mut host =
            Host::new(random_layout(random), (0..buffers).map(|_| random_tag(random, relations)));
        let index = host.index();
        for _ in 0..10 {
            for _ in 0..buffers / 3 + 1 {
                host.retag(&index, random.u32(..buffers), random_tag(random, relations));
            }
            index.verify(&host.pool()).unwrap();
            let (targets, range) =
                (random_targets(random, relations), random_range(random, buffers));
            let capacity = random.choice([1, 7, 1000]).unwrap();
            let (found, lines) = host.ask_index(&index, &targets, range.clone(), capacity);
            assert_eq!(found, host.expected(&targets, range), "seed {seed}");
            let pass = u64::from(buffers * host.layout.stride.min(64) / 64);
            *(if lines < pass { &mut by_index } else { &mut by_pass }) += 1;
        }
    }
    assert!(by_index > 100 && by_pass > 100);
}

#[test]
fn the_cost_follows_the_relation_and_not_the_pool() {
    for buffers in [16_384, 1 << 20] {
        // A skewed pool: the relation of rank r has about 1/r of the pages of the largest.
        let mut sizes: Vec<u32> = [8, 100].repeat(20);
        sizes.extend((1..=buffers / 12).map(|rank| buffers / 12 / rank));
        let mut host = scattered(&sizes);
        let (index, random) = (host.index(), &mut Rng::with_seed(2));
        for _ in 0..buffers / 2 {
            let [a, b] = [(); 2].map(|()| random.u32(..host.tags.len() as u32));
            let (tag_a, tag_b) = (host.tags[a as usize], host.tags[b as usize]);
            host.retag(&index, a, tag_b);
            host.retag(&index, b, tag_a);
        }
        let (mut unlucky, mut asked) = (0, 0);
        for (relation, &pages) in (0..).zip(&sizes).take(4000) {
            let lines = lines_to_drop(&host, &index, relation, pages);
            if pages <= buffers / 400 {
                // A relation that shares its home with a larger one pays for that one's spread.
                unlucky += u32::from(lines > u64::from(2 * pages + 18));
                asked += 1;
            } else if pages <= buffers / 16 {
                assert!(lines <= u64::from(pages + buffers / 25), "{lines} for {pages} pages");
            }
        }
        assert!(unlucky <= asked / 25, "{unlucky} of {asked}");
    }
}

#[test]
fn pools_of_equal_relations_stay_cheap() {
    for pages in [1, 3, 8, 25, 100, 700] {
        let relations = 200_000 / pages;
        let mut host = scattered(&vec![pages; relations as usize]);
        let (index, random) = (host.index(), &mut Rng::with_seed(3));
        // Levels never fall, so any creep shows after every buffer has moved a few times.
        for _ in 0..400_000 {
            let [a, b] = [(); 2].map(|()| random.u32(..host.tags.len() as u32));
            let (tag_a, tag_b) = (host.tags[a as usize], host.tags[b as usize]);
            host.retag(&index, a, tag_b);
            host.retag(&index, b, tag_a);
        }
        let asked = relations.min(2000);
        let lines: u64 =
            (0..asked).map(|relation| lines_to_drop(&host, &index, relation, pages)).sum();
        let each = lines / u64::from(asked);
        assert!(each <= u64::from(2 * pages + 4), "{each} lines for {pages} pages");
    }
}

#[test]
fn a_relation_loaded_in_order_needs_no_fingerprints() {
    let host = Host::postgres((0..100_000).map(|at| [1, 5, at / 100, 0, at % 100]));
    let index = host.index();
    let lines: u64 = (0..1000).map(|relation| lines_to_drop(&host, &index, relation, 100)).sum();
    assert!(lines / 1000 <= 160, "{lines}");
}

#[test]
fn one_huge_relation_costs_a_pass_and_no_more() {
    const BUFFERS: u32 = 300_000;
    let layout = Layout { stride: 20, ..Layout::POSTGRES };
    let mut host = Host::new(layout, (0..BUFFERS).map(|block| [1, 5, 7, 0, block]));
    let index = host.index();
    index.verify(&host.pool()).unwrap();
    let (found, lines) = host.ask_index(&index, &[truncate([1, 5, 7, 0, BUFFERS - 1])], ALL, 8);
    assert_eq!(found, [BUFFERS - 1]);
    assert!(lines < u64::from(BUFFERS) * 20 / 64 + 200);

    (0..BUFFERS).for_each(|buffer| host.retag(&index, buffer, EMPTY));
    index.verify(&host.pool()).unwrap();
    assert_eq!(lines_to_drop(&host, &index, 7, 0), 2);
}

#[test]
fn the_host_may_evict_its_hits_between_calls() {
    let mut host = scattered(&[5, 150, 3000, 100_000]);
    let (index, mut scratch) = (host.index(), Vec::new());
    for relations in [&[0][..], &[1, 2], &[3]] {
        let targets: Vec<_> = relations.iter().map(|&number| drop_relation(1, 5, number)).collect();
        let (expected, query) = (host.expected(&targets, ALL), host.query(&mut scratch, &targets));
        let mut cursor = Cursor::new(..);
        let mut found = collect(3, |out| {
            let count = index.scan(&host.pool(), &query, &mut cursor, out).unwrap();
            out[..count]
                .iter()
                .for_each(|&buffer| host.retag(&index, buffer, [1, 5, 9, 0, buffer]));
            count
        });
        found.sort_unstable();
        assert_eq!(found, expected);
    }
    index.verify(&host.pool()).unwrap();
}

#[test]
fn the_memory_may_move_and_stays_within_sixteen_bytes_a_buffer() {
    for buffers in (0..5000).chain([3_145_728, Index::MAX_BUFFERS]) {
        assert!(Index::size(buffers).unwrap() <= 16 * buffers as usize + 4096);
    }
    let host = scattered(&[5, 300, 9000]);
    let mut first = memory(Index::size(9305).unwrap());
    Index::init(Region::new(&mut first), &host.pool()).unwrap();
    let mut moved = first.clone();
    drop(first);
    lines_to_drop(&host, &Index::attach(Region::new(&mut moved)).unwrap(), 1, 300);
}

#[test]
fn verify_names_the_buffer_whose_update_is_missing() {
    let host = Host::postgres((0..5000).map(|at| if at < 4999 { [1, 5, 7, 0, at] } else { EMPTY }));
    let index = host.index();
    for (buffer, tag) in [(0, EMPTY), (1, [1, 5, 8, 0, 0]), (4000, [1, 6, 7, 0, 0]), (4999, [1; 5])]
    {
        host.write(buffer, tag);
        let error = index.verify(&host.pool()).unwrap_err();
        assert_eq!((error.kind(), error.offset()), (ErrorKind::Mismatch, Some(buffer.into())));
        index.update(&host.pool(), buffer).unwrap();
        index.verify(&host.pool()).unwrap();
    }
}

//! Descriptors copied from running servers, against each server's own listing.

use std::collections::BTreeSet;
use std::fs;

use rescind::Region;
use rescind::pool::{Cursor, Index, Layout, Pool, Query, Target};

use crate::model::*;

fn listing(server: &str) -> Host {
    let mut tags = vec![EMPTY; 4096];
    let csv = fs::read_to_string(format!("tests/data/{server}.buffercache.csv")).unwrap();
    for row in csv.lines().skip(1) {
        let fields: Vec<u32> = row.split(',').map_while(|field| field.parse().ok()).collect();
        if let Ok(tag) = fields[1..].try_into() {
            tags[fields[0] as usize] = tag;
        }
    }
    Host::postgres(tags)
}

#[test]
fn every_relation_and_database_is_found_as_the_server_lists_it() {
    for server in ["postgres15", "postgres18"] {
        let descriptors = fs::read(format!("tests/data/{server}.descriptors")).unwrap();
        let (pool, listing) =
            (Pool::new(&descriptors, &Layout::POSTGRES).unwrap(), listing(server));
        let mut index_memory = memory(Index::size(pool.buffer_count()).unwrap());
        let index = Index::init(Region::new(&mut index_memory), &pool).unwrap();
        index.verify(&pool).unwrap();

        let relations: BTreeSet<_> =
            listing.tags.iter().map(|tag| (tag[0], tag[1], tag[2])).collect();
        assert!(relations.len() > 100);
        let mut scratch = memory(Query::SMALL_SIZE_BYTES);
        for (tablespace, database, relation) in relations {
            let cut = |(fork, block)| truncate([tablespace, database, relation, fork, block]);
            for targets in [
                &[drop_relation(tablespace, database, relation)][..],
                &[(0, 3), (1, 2), (2, 0)].map(cut),
                &[Target::DropDatabase { database }],
            ] {
                let query =
                    Query::init(Region::new(&mut scratch), &Layout::POSTGRES, targets).unwrap();
                let expected = listing.expected(targets, ALL);
                let cursor = &mut Cursor::new(..);
                assert_eq!(collect(99, |out| pool.scan(&query, cursor, out).unwrap()), expected);
                let cursor = &mut Cursor::new(..);
                let mut found = collect(99, |out| index.scan(&pool, &query, cursor, out).unwrap());
                found.sort_unstable();
                assert_eq!(found, expected);
            }
        }
    }
}

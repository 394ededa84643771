//! A host whose answers come from a plain list of tags.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use fastrand::Rng;
use rescind::pool::{Cursor, EMPTY_BLOCK, Index, Layout, Pool, Query, Target};
use rescind::{Line, Region};

/// Tablespace, database, relation, fork, block.
pub type Tag = [u32; 5];

pub const EMPTY: Tag = [0, 0, 0, u32::MAX, EMPTY_BLOCK];
pub const ALL: Range<u32> = 0..u32::MAX;

pub fn truncate([tablespace, database, relation, fork, first_block]: Tag) -> Target {
    Target::Truncate { tablespace, database, relation, fork, first_block }
}

pub fn drop_relation(tablespace: u32, database: u32, relation: u32) -> Target {
    Target::DropRelation { tablespace, database, relation }
}

pub fn memory(size_bytes: usize) -> Vec<Line> {
    vec![Line::ZERO; Line::count(size_bytes)]
}

pub struct Host {
    pub layout: Layout,
    pub tags: Vec<Tag>,
    words: Vec<AtomicU32>,
}

impl Host {
    pub fn new(layout: Layout, tags: impl IntoIterator<Item = Tag>) -> Self {
        let tags: Vec<Tag> = tags.into_iter().collect();
        // The host's other fields hold values that targets name too.
        let words = (0..tags.len() * layout.stride as usize / 4).map(|at| (at as u32 % 3).into());
        let host = Self { layout, words: words.collect(), tags };
        (0..).zip(&host.tags).for_each(|(buffer, &tag)| host.write(buffer, tag));
        host
    }

    pub fn postgres(tags: impl IntoIterator<Item = Tag>) -> Self {
        Self::new(Layout::POSTGRES, tags)
    }

    fn offsets(&self) -> [Option<u32>; 5] {
        let Layout { tablespace, database, relation, fork, block, .. } = self.layout;
        [tablespace, database, Some(relation), fork, Some(block)]
    }

    /// Changes the descriptor, and not the model.
    pub fn write(&self, buffer: u32, tag: Tag) {
        for (offset, value) in self.offsets().into_iter().zip(tag) {
            if let Some(offset) = offset {
                self.words[(buffer * self.layout.stride + offset) as usize / 4]
                    .store(value, Relaxed);
            }
        }
    }

    pub fn retag(&mut self, index: &Index<'_>, buffer: u32, tag: Tag) {
        self.tags[buffer as usize] = tag;
        self.write(buffer, tag);
        index.update(&self.pool(), buffer).unwrap();
    }

    pub fn pool(&self) -> Pool<'_> {
        Pool::from_words(&self.words, &self.layout).unwrap()
    }

    pub fn index(&self) -> Index<'static> {
        let memory = memory(Index::size(self.tags.len() as u32).unwrap()).leak();
        Index::init(Region::new(memory), &self.pool()).unwrap()
    }

    pub fn query<'a>(&self, scratch: &'a mut Vec<Line>, targets: &[Target]) -> Query<'a> {
        scratch.resize(Line::count(Query::size(targets.len()).unwrap()), Line::ZERO);
        Query::init(Region::new(scratch), &self.layout, targets).unwrap()
    }

    pub fn expected(&self, targets: &[Target], range: Range<u32>) -> Vec<u32> {
        let offsets = self.offsets();
        let matches = |tag: &Tag, target: &Target| {
            let same = |field: usize, value| offsets[field].is_none() || tag[field] == value;
            match *target {
                Target::Truncate { tablespace, database, relation, fork, first_block } => {
                    (0..).zip([tablespace, database, relation, fork]).all(|(at, id)| same(at, id))
                        && tag[4] >= first_block
                }
                Target::DropRelation { tablespace, database, relation } => {
                    same(2, relation) && same(1, database) && same(0, tablespace)
                }
                Target::DropDatabase { database } => same(1, database),
                _ => unreachable!(),
            }
        };
        ((0..).zip(&self.tags))
            .filter(|(buffer, tag)| range.contains(buffer) && tag[4] != EMPTY_BLOCK)
            .filter(|(_, tag)| targets.iter().any(|target| matches(tag, target)))
            .map(|(buffer, _)| buffer)
            .collect()
    }

    /// The buffers in ascending order, and the lines read.
    pub fn ask_index(
        &self,
        index: &Index<'_>,
        targets: &[Target],
        range: Range<u32>,
        capacity: usize,
    ) -> (Vec<u32>, u64) {
        let (mut scratch, mut cursor) = (Vec::new(), Cursor::new(range));
        let query = self.query(&mut scratch, targets);
        let mut found =
            collect(capacity, |out| index.scan(&self.pool(), &query, &mut cursor, out).unwrap());
        found.sort_unstable();
        (found, cursor.lines_read())
    }

    pub fn check_scan(&self, targets: &[Target], range: Range<u32>, capacity: usize) -> Vec<u32> {
        let (expected, mut scratch) = (self.expected(targets, range.clone()), Vec::new());
        let (pool, query) = (self.pool(), self.query(&mut scratch, targets));
        let mut cursor = Cursor::new(range);
        let found = collect(capacity, |out| pool.scan(&query, &mut cursor, out).unwrap());
        assert_eq!(found, expected, "{:?} {targets:?}", self.layout);
        expected
    }

    /// The answer on which the model, the scan and the index agree.
    pub fn answer(&self, targets: &[Target]) -> Vec<u32> {
        let expected = self.check_scan(targets, ALL, 3);
        assert_eq!(self.ask_index(&self.index(), targets, ALL, 3).0, expected);
        expected
    }
}

pub fn collect(capacity: usize, mut next: impl FnMut(&mut [u32]) -> usize) -> Vec<u32> {
    let (mut found, mut out) = (Vec::new(), vec![0; capacity]);
    loop {
        let count = next(&mut out);
        found.extend(&out[..count]);
        if count < capacity {
            assert_eq!(next(&mut out), 0, "a scan that has ended stays ended");
            return found;
        }
    }
}

pub fn random_layout(random: &mut Rng) -> Layout {
    let mut offsets: Vec<u32> = (0..random.u32(2..=24)).map(|word| word * 4).collect();
    let stride = offsets.len() as u32 * 4;
    random.shuffle(&mut offsets);
    let (relation, block) = (offsets.pop().unwrap(), offsets.pop().unwrap());
    let mut optional = || offsets.pop().filter(|_| random.u8(..4) > 0);
    Layout {
        stride,
        relation,
        block,
        tablespace: optional(),
        database: optional(),
        fork: optional(),
    }
}

/// Small values, mirrored at the top of the range, with the smallest the most frequent.
fn skewed(random: &mut Rng, values: u32) -> u32 {
    let value = f64::from(values + 1).powf(random.f64()) as u32 - 1;
    if random.u8(..8) == 0 { !value } else { value }
}

pub fn random_tag(random: &mut Rng, relations: u32) -> Tag {
    match random.u8(..10) {
        0 => EMPTY,
        _ => [2, 3, relations, 10, 50].map(|values| skewed(random, values)),
    }
}

pub fn random_targets(random: &mut Rng, relations: u32) -> Vec<Target> {
    let most = random.choice([1, 4, 12, 150]).unwrap();
    let (one_relation, kinds) = (random.bool(), random.choice([0..6, 0..9, 0..10, 9..10]).unwrap());
    let first = random_tag(random, relations);
    let mut targets = Vec::new();
    for _ in 0..random.usize(..=most) {
        let mut tag = random_tag(random, relations);
        if one_relation {
            tag[..3].copy_from_slice(&first[..3]);
        }
        targets.push(match random.u8(kinds.clone()) {
            0..6 => truncate(tag),
            6..9 => drop_relation(tag[0], tag[1], tag[2]),
            _ => Target::DropDatabase { database: tag[1] },
        });
    }
    targets
}

pub fn random_range(random: &mut Rng, buffers: u32) -> Range<u32> {
    let first = random.u32(..buffers + 5);
    if random.bool() { ALL } else { first..first + random.u32(..=buffers) }
}

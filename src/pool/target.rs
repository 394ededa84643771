//! What a descriptor names, and what a query looks for.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::descriptors::Presence;

/// The block of an empty descriptor. As a first doomed block, it dooms nothing.
pub const EMPTY_BLOCK: u32 = u32::MAX;

/// Buffers to find. To truncate several forks, give a target for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Target {
    /// The blocks of one fork, from `first_block` on.
    Truncate { tablespace: u32, database: u32, relation: u32, fork: u32, first_block: u32 },
    /// Every block of every fork of a relation.
    DropRelation { tablespace: u32, database: u32, relation: u32 },
    /// Every block of a database, in any tablespace.
    DropDatabase { database: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct RelationId {
    pub tablespace: u32,
    pub database: u32,
    pub relation: u32,
}

impl RelationId {
    #[inline]
    pub fn masked(tablespace: u32, database: u32, relation: u32, presence: Presence) -> Self {
        let (tablespace, database) =
            (tablespace & presence.tablespace, database & presence.database);
        Self { tablespace, database, relation }
    }

    /// Stands for a whole database.
    #[inline]
    pub fn of_database(database: u32) -> Self {
        Self { tablespace: 0, database, relation: 0 }
    }

    /// The same in every process. It is part of the layouts of the query and of the index.
    #[inline(always)]
    pub fn hash(&self, seed: u64) -> u64 {
        // Whole words stay in registers. Hashing the fields' bytes would store them and load them
        // back at another width, which stalls.
        let words =
            [u64::from(self.tablespace) << 32 | u64::from(self.database), self.relation.into()];
        xxhash_rust::xxh3::xxh3_64_with_seed(words.as_bytes(), seed)
    }
}

/// The tag of a descriptor that is not empty, with absent fields read as 0.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tag {
    pub id: RelationId,
    pub fork: u32,
    pub block: u32,
}

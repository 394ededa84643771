//! Finding the buffers of truncated or dropped relations.
//!
//! A [`Pool`] describes the host's own descriptor array, a [`Query`] holds any mix of
//! [`Target`]s, and a [`Cursor`] remembers how far a scan has come. [`Pool::scan`] makes one pass;
//! the optional [`Index`] gives the same answers without one.
//!
//! ```
//! use rescind::pool::{Cursor, Layout, Pool, Query, Target};
//! use rescind::{Line, Region};
//!
//! // Four descriptors of two words each: a relation and a block.
//! let descriptors = [7, 0, 9, 0, 7, 1, 7, u32::MAX].map(std::sync::atomic::AtomicU32::new);
//! let layout =
//!     Layout { stride: 8, tablespace: None, database: None, relation: 0, fork: None, block: 4 };
//! let pool = Pool::from_words(&descriptors, &layout)?;
//!
//! let mut scratch = [Line::ZERO; Line::count(Query::SMALL_SIZE_BYTES)];
//! let targets = [Target::DropRelation { tablespace: 0, database: 0, relation: 7 }];
//! let query = Query::init(Region::new(&mut scratch), &layout, &targets)?;
//!
//! let mut buffers = [0; 16];
//! let count = pool.scan(&query, &mut Cursor::new(..), &mut buffers)?;
//! assert_eq!(buffers[..count], [0, 2]);
//! # Ok::<(), rescind::Error>(())
//! ```

mod cursor;
mod descriptors;
mod index;
mod query;
mod scan;
mod target;

pub use cursor::Cursor;
pub use descriptors::{Layout, Pool};
pub use index::Index;
pub use query::Query;
pub use target::{EMPTY_BLOCK, Target};

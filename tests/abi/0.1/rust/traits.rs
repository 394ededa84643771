//! Every public type, with each trait that it implements. This only has to compile.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};

use rescind::{Error, ErrorKind, Line, Region, files, pool, prepared, store, undo};

macro_rules! implements {
    ($type:ty: $($bound:path),+) => {
        const _: fn() = || {
            fn check<T: $($bound +)+>() {}
            check::<$type>()
        };
    };
}

implements!(Error: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Display, PartialEq, Eq, std::error::Error, From<ErrorKind>);
implements!(ErrorKind: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Display, PartialEq, Eq, Hash);
implements!(Line: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(Region<'static>: Send, Sync, Unpin, RefUnwindSafe, Debug);
implements!(pool::Cursor: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug);
implements!(pool::Index<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(pool::Layout: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(pool::Pool<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(pool::Query<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(pool::Target: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, Hash);
implements!(undo::Abort: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(undo::Batch: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(undo::Log<'static>: Send, Sync, Unpin, RefUnwindSafe, Debug);
implements!(undo::NewRecord<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(undo::Record<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default);
implements!(undo::Savepoint: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(undo::Summary: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq);
implements!(undo::Tracker<'static>: Send, Sync, Unpin, RefUnwindSafe, Debug);
implements!(undo::Transaction: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(undo::Walk: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(prepared::Checkpoint: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Debug);
implements!(prepared::Entry<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Display, PartialEq, Eq);
implements!(prepared::Stage: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash);
implements!(prepared::Summary: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Display, Default, PartialEq, Eq);
implements!(prepared::Table<'static>: Send, Sync, Unpin, RefUnwindSafe, Debug);
implements!(prepared::spill::Reader<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(prepared::spill::Record<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(prepared::spill::Writer<'static>: Send, Sync, Unpin, RefUnwindSafe, Debug);
implements!(files::Operation<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug);
implements!(store::Access: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq);
implements!(store::Batch: Send, Sync, Unpin, Debug);
implements!(store::Counters: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq);
implements!(store::Described<'static>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug);
implements!(store::Durability: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq);
implements!(store::Error: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, Display, std::error::Error, From<ErrorKind>, From<Error>, Into<io::Error>);
implements!(store::Options: Send, Sync, Unpin, Clone, Debug, Default);
implements!(store::Phase: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(store::Recovery: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq);
implements!(store::Savepoint: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(store::Scope: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, PartialEq, Eq);
implements!(store::Store: Send, Sync, Unpin, Debug);
implements!(store::Task<()>: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Debug);
implements!(store::Transaction: Send, Sync, Unpin, Debug);
implements!(store::Unfinished: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug, PartialEq, Eq);

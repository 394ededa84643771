//! The spill file, for hosts with no format of their own. docs/format.md gives its bytes.
//!
//! Each checkpoint packs one file, which the host writes and syncs once.
//! 1. A file stands alone: it holds the checkpoint's entries, and a copy of each record of the
//!    previous file whose entry is still open. So a finished transaction never comes back.
//! 2. A record's checksum is seeded by the redo point and its own offset, so it is valid nowhere
//!    else. The header's checksum is written last, and covers the count and the size.

use static_assertions::assert_eq_size;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::table::is_spilled_copy;
use super::{Entry, MAX_GID_BYTES, Stage, Table};
use crate::{Error, ErrorKind};

/// The size of a file with no records.
pub const HEADER_BYTES: usize = 48;
/// What a record takes besides its GID and its state.
pub const RECORD_BYTES: usize = 40;

const MAGIC: [u8; 8] = *b"rscdSPIL";
const VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = 8;

const TOO_SMALL: Error = Error::new(ErrorKind::TooSmall, "the buffer cannot hold the spill file");

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    reserved: U32,
    redo: U64,
    count: U64,
    size_bytes: U64,
    checksum: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RecordHead {
    checksum: U64,
    xid: U64,
    start: U64,
    end: U64,
    gid_bytes: U32,
    state_bytes: U32,
}

assert_eq_size!(Header, [u8; HEADER_BYTES]);
assert_eq_size!(RecordHead, [u8; RECORD_BYTES]);

impl Header {
    fn expected_checksum(&self) -> u64 {
        xxh3_64_with_seed(&self.as_bytes()[..HEADER_BYTES - CHECKSUM_BYTES], 0)
    }

    fn record_checksum(&self, record: &[u8], offset: usize) -> u64 {
        let seed = self.redo.get() ^ (offset as u64).rotate_left(32);
        xxh3_64_with_seed(record.get(CHECKSUM_BYTES..).unwrap_or_default(), seed)
    }
}

/// Packs a spill file into a buffer.
#[derive(Debug)]
pub struct Writer<'b> {
    header: &'b mut Header,
    records: &'b mut [u8],
}

impl<'b> Writer<'b> {
    /// Starts the file of the checkpoint at `redo` with the entries of `table` that are already
    /// spilled, whose state it copies from `previous`. These take no more room than they did there.
    ///
    /// # Errors
    /// `TooSmall`; `Damaged` if `previous` is; `NotFound` if it lacks a spilled entry.
    pub fn begin(
        buffer: &'b mut [u8],
        redo: u64,
        table: &Table<'_>,
        previous: Option<Reader<'_>>,
    ) -> Result<Self, Error> {
        let (header, records) = Header::mut_from_prefix(buffer).map_err(|_| TOO_SMALL)?;
        *header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            reserved: 0.into(),
            redo: redo.into(),
            count: 0.into(),
            size_bytes: (HEADER_BYTES as u64).into(),
            checksum: 0.into(),
        };
        let mut writer = Self { header, records };
        for record in previous.iter().flat_map(Reader::records) {
            let Record { entry, state, .. } = record?;
            if table.find_xid(entry.xid)?.is_some_and(|open| is_spilled_copy(&open, &entry)) {
                writer.append(entry, state)?;
            }
        }
        if writer.header.count.get() != table.summarize()?.spilled as u64 {
            let cause = "a spilled entry is missing from the previous spill file";
            return Err(Error::new(ErrorKind::NotFound, cause));
        }
        Ok(writer)
    }

    /// Goes on with an unfinished file, whose bytes may have moved to a larger buffer.
    ///
    /// # Errors
    /// `State` if the buffer does not start with an unfinished file.
    pub fn resume(buffer: &'b mut [u8]) -> Result<Self, Error> {
        let sizes = HEADER_BYTES as u64..=buffer.len() as u64;
        match Header::mut_from_prefix(buffer) {
            Ok((header, records))
                if header.magic == MAGIC
                    && header.checksum == 0
                    && sizes.contains(&header.size_bytes.get()) =>
            {
                Ok(Self { header, records })
            }
            _ => Err(Error::new(ErrorKind::State, "the buffer holds no unfinished spill file")),
        }
    }

    /// Adds an entry that the checkpoint yielded, with its state. The host word is not kept.
    ///
    /// # Errors
    /// `TooSmall`, `GidTooLong`, `Argument` if `start` is past `end`, or `Limit` if the state
    /// takes 4 GiB or more. The file is unchanged.
    pub fn append(&mut self, entry: Entry<'_>, state: &[u8]) -> Result<(), Error> {
        entry.validate()?;
        let state_bytes = u32::try_from(state.len())
            .map_err(|_| Error::new(ErrorKind::Limit, "a state takes 4 GiB or more"))?;
        let offset = self.header.size_bytes.get() as usize;
        let size_bytes = RECORD_BYTES + entry.gid.len() + state.len();
        let rest = self.records.get_mut(offset - HEADER_BYTES..);
        let record = rest.and_then(|rest| rest.get_mut(..size_bytes)).ok_or(TOO_SMALL)?;
        let head = RecordHead {
            checksum: 0.into(),
            xid: entry.xid.into(),
            start: entry.start.into(),
            end: entry.end.into(),
            gid_bytes: (entry.gid.len() as u32).into(),
            state_bytes: state_bytes.into(),
        };
        record[..RECORD_BYTES].copy_from_slice(head.as_bytes());
        record[RECORD_BYTES..][..entry.gid.len()].copy_from_slice(entry.gid);
        record[RECORD_BYTES + entry.gid.len()..].copy_from_slice(state);
        let checksum = self.header.record_checksum(record, offset);
        record[..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
        self.header.count.set(self.header.count.get().wrapping_add(1));
        self.header.size_bytes.set((offset + size_bytes) as u64);
        Ok(())
    }

    /// Seals the file, and returns how many bytes at the front of the buffer it takes.
    pub fn finish(self) -> usize {
        self.header.checksum.set(self.header.expected_checksum());
        self.header.size_bytes.get() as usize
    }
}

/// One entry of a spill file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record<'f> {
    /// The entry, as spilled. Its host word is 0.
    pub entry: Entry<'f>,
    /// The state that the host gave for it.
    pub state: &'f [u8],
    /// Where the record starts in the file.
    pub offset: usize,
    /// Where the next record starts, or the file ends.
    pub next_offset: usize,
}

/// Reads a spill file. Its errors give the offset of the header or record at fault.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'f> {
    header: &'f Header,
    file: &'f [u8],
}

impl<'f> Reader<'f> {
    /// Checks the header and the file's size. Each record is checked when it is read.
    ///
    /// # Errors
    /// `Magic`, `Version` or `Damaged`.
    pub fn new(file: &'f [u8]) -> Result<Self, Error> {
        let cut_short = Error::damaged("the spill file ends early", file.len() as u64);
        let (header, _) = Header::ref_from_prefix(file).map_err(|_| cut_short)?;
        if header.magic != MAGIC {
            return Err(Error::new(ErrorKind::Magic, "there is no spill file's header").at(0));
        }
        if header.version != VERSION {
            return Err(Error::new(ErrorKind::Version, "the spill file has another version").at(0));
        }
        if header.checksum != header.expected_checksum() {
            return Err(Error::damaged("the spill file's header has a bad checksum", 0));
        }
        match header.size_bytes.get() {
            size if size > file.len() as u64 => Err(cut_short),
            size if size < file.len() as u64 => {
                Err(Error::damaged("the spill file goes on past its end", size))
            }
            _ => Ok(Self { header, file }),
        }
    }

    /// The redo point of the checkpoint that packed the file.
    pub fn redo(&self) -> u64 {
        self.header.redo.get()
    }

    /// The record that starts at `offset`.
    ///
    /// # Errors
    /// `Damaged` if no sound record starts there.
    pub fn record_at(&self, offset: usize) -> Result<Record<'f>, Error> {
        let damaged = |cause| Error::damaged(cause, offset as u64);
        let overruns = damaged("a spill record runs past the end of the file");
        let rest = self.file.get(offset..).ok_or(overruns)?;
        let (head, body) = RecordHead::ref_from_prefix(rest).map_err(|_| overruns)?;
        let (gid, body) = body.split_at_checked(head.gid_bytes.get() as usize).ok_or(overruns)?;
        let state = body.get(..head.state_bytes.get() as usize).ok_or(overruns)?;
        let record = rest.get(..RECORD_BYTES + gid.len() + state.len()).ok_or(overruns)?;
        if head.checksum != self.header.record_checksum(record, offset) {
            return Err(damaged("a spill record has a bad checksum"));
        }
        let (start, end) = (head.start.get(), head.end.get());
        if gid.len() > MAX_GID_BYTES || start > end {
            return Err(damaged("a spill record has an impossible field"));
        }
        let entry = Entry { stage: Stage::Spilled, ..Entry::new(head.xid.get(), gid, start, end) };
        Ok(Record { entry, state, offset, next_offset: offset + record.len() })
    }

    /// Every record in turn. An error is the last item.
    pub fn records(&self) -> impl Iterator<Item = Result<Record<'f>, Error>> + use<'f> {
        let reader = *self;
        let mut cursor = Some((HEADER_BYTES, self.header.count.get()));
        core::iter::from_fn(move || {
            let (offset, left) = cursor.take()?;
            if left == 0 {
                let cause = "the spill file has more records than its header says";
                let is_at_end = offset == reader.file.len();
                return (!is_at_end).then_some(Err(Error::damaged(cause, offset as u64)));
            }
            let record = reader.record_at(offset);
            cursor = record.ok().map(|record| (record.next_offset, left - 1));
            Some(record)
        })
    }
}

impl Table<'_> {
    /// Fills an empty table from a spill file, at start-up. Then [`replay`](Self::replay) the log.
    ///
    /// # Errors
    /// `State` if the table is not empty; `Full`; `Damaged`, or `DuplicateXid` if two records
    /// disagree about an xid, with the record's offset. The table is left as it was.
    pub fn load(&mut self, file: Reader<'_>) -> Result<(), Error> {
        if self.count()? != 0 {
            return Err(Error::new(ErrorKind::State, "only an empty table can load a spill file"));
        }
        let loaded = file.records().try_for_each(|record| {
            let Record { entry, offset, .. } = record?;
            self.replay(entry).map_err(|error| error.at(offset as u64))
        });
        loaded.inspect_err(|_| self.clear())
    }
}

//! One record: its bytes, and the views that go in and come out.
//!
//! The same frame serves the in-memory log and the store; docs/format.md gives it byte by byte.
//! 1. The checksum covers the record's position, so old bytes are never taken for a new record.
//! 2. Every link points to a lower position, so a walk always ends.

use core::marker::PhantomData;
use core::{fmt, slice};

use static_assertions::{assert_eq_size, const_assert};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::hash::{Ahead, hash};
use crate::{Error, ErrorKind};

/// The kind of a record that holds the earlier bytes of part or all of one page.
pub const KIND_PAGE_IMAGE: u16 = 1;
/// In a recoverable log: its key is the position of a record that was settled out of turn.
pub(crate) const KIND_MARK: u16 = 5;
/// Kinds from this one up are the host's own. Those below are reserved.
pub const FIRST_HOST_KIND: u16 = 256;
/// The most keys that one record may touch.
pub const MAX_KEYS: usize = 8;
/// The largest payload of one record.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// The record restores a value outright.
pub(crate) const FLAG_VALUE: u8 = 1;
/// The keys are followed by the position of each one's previous record in the chain.
pub(crate) const FLAG_LINKED: u8 = 2;

pub(crate) const HEADER_BYTES: usize = 40;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub checksum: u64,
    /// Without the padding to a multiple of 8.
    pub size_bytes: u32,
    pub kind: u16,
    pub key_count: u8,
    pub flags: u8,
    pub xid: u64,
    pub previous: u64,
    pub offset: u32,
    /// In the store, how far this record lay beyond the synced log; `u32::MAX` if unknown.
    /// In memory, how far back lies the record that a walk should prefetch.
    pub distance: u32,
}

assert_eq_size!(Header, [u8; HEADER_BYTES]);
const_assert!(cfg!(target_endian = "little"));

/// The start of a page image in the in-memory log. Its payload follows.
#[repr(C)]
pub(crate) struct Image {
    pub header: Header,
    pub page: u64,
}

impl Image {
    /// Copies the payload into `page`, unless it reaches beyond.
    ///
    /// # Safety
    /// `image` points to a whole image that has been checked.
    #[inline(always)]
    pub unsafe fn restore(image: *const Self, page: &mut [u8]) -> bool {
        // SAFETY: a checked image is followed by the rest of its size.
        let (offset, payload) = unsafe {
            let header = &(*image).header;
            let length = header.size_bytes as usize - size_of::<Self>();
            (header.offset as usize, slice::from_raw_parts(image.add(1).cast::<u8>(), length))
        };
        page.get_mut(offset..offset + payload.len()).map(|to| to.copy_from_slice(payload)).is_some()
    }
}

impl Header {
    /// Whether the record starts with an [`Image`], as every image that a `Log` takes does.
    #[inline(always)]
    pub fn is_plain_image(&self) -> bool {
        let shape: [u8; 4] = self.as_bytes()[12..16].try_into().unwrap_or_default();
        shape == [KIND_PAGE_IMAGE as u8, 0, 1, FLAG_VALUE]
    }
}

/// A record to append.
#[derive(Clone, Copy, Debug)]
pub struct NewRecord<'a> {
    pub(crate) kind: u16,
    pub(crate) flags: u8,
    pub(crate) offset: u32,
    pub(crate) keys: &'a [u64],
    pub(crate) payload: &'a [u8],
}

impl<'a> NewRecord<'a> {
    /// The bytes that lay at `offset` in `page` before a change.
    pub fn page_image(page: &'a u64, offset: u32, bytes: &'a [u8]) -> Self {
        let keys = slice::from_ref(page);
        Self { kind: KIND_PAGE_IMAGE, flags: FLAG_VALUE, offset, keys, payload: bytes }
    }

    /// A record that the host will apply itself. `kind` is at least [`FIRST_HOST_KIND`].
    pub fn host(kind: u16, keys: &'a [u64], payload: &'a [u8]) -> Self {
        Self { kind, flags: 0, offset: 0, keys, payload }
    }

    /// Says that this record restores a value outright, whatever came after it. A store then
    /// leaves out a later value record of the same kind on the same key.
    pub fn value(self) -> Self {
        Self { flags: self.flags | FLAG_VALUE, ..self }
    }

    /// Refuses what a host may not append.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        check_keys(self.keys)?;
        if self.payload.len() > MAX_PAYLOAD_BYTES {
            return Err(Error::new(ErrorKind::Limit, "the payload is larger than 1 MiB"));
        }
        match self.kind {
            KIND_PAGE_IMAGE if self.keys.len() == 1 => Ok(()),
            KIND_PAGE_IMAGE => Err(Error::argument("a page image has exactly one key")),
            FIRST_HOST_KIND.. => Ok(()),
            _ => Err(Error::argument("kinds below 256 are reserved")),
        }
    }

    /// Names the value that the record restores on its key, for a tracker; 0 if there is none.
    #[inline]
    pub(crate) fn value_number(&self) -> u32 {
        const IMAGE: u32 = 1 << 31;
        match (self.kind, self.offset, self.payload.len()) {
            _ if self.flags & FLAG_VALUE == 0 => 0,
            (KIND_PAGE_IMAGE, 0, length) => 1 << 30 | length as u32,
            (KIND_PAGE_IMAGE, offset @ ..0x1_0000, length @ ..0x8000) => {
                IMAGE | (length as u32) << 16 | offset
            }
            (KIND_PAGE_IMAGE, ..) => 0,
            (kind, ..) => kind.into(),
        }
    }

    /// The room that the record takes in a log, with `link_count` links.
    #[inline]
    pub(crate) fn stride(&self, link_count: usize) -> usize {
        (HEADER_BYTES + 8 * (self.keys.len() + link_count) + self.payload.len()).next_multiple_of(8)
    }

    /// Fills `into`, which is `stride(links.len())` long. `header` brings the transaction's fields.
    #[inline]
    pub(crate) fn encode(&self, header: Header, links: &[u64], seed: u64, into: &mut [u8]) {
        let mut size_bytes = HEADER_BYTES;
        for word in self.keys.iter().chain(links) {
            into[size_bytes..][..8].copy_from_slice(word.as_bytes());
            size_bytes += 8;
        }
        into[size_bytes..][..self.payload.len()].copy_from_slice(self.payload);
        size_bytes += self.payload.len();
        let header = Header {
            size_bytes: size_bytes as u32,
            kind: self.kind,
            key_count: self.keys.len() as u8,
            flags: self.flags | if links.is_empty() { 0 } else { FLAG_LINKED },
            offset: self.offset,
            ..header
        };
        into[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        let checksum = hash(&into[8..size_bytes], Ahead::NOTHING) ^ mask(seed);
        into[..8].copy_from_slice(checksum.as_bytes());
    }
}

/// A record touches from one to eight different keys.
#[inline]
pub(crate) fn check_keys(keys: &[u64]) -> Result<(), Error> {
    match keys.len() {
        1 => Ok(()),
        0 => Err(Error::argument("a record has at least one key")),
        count if count > MAX_KEYS => Err(Error::new(ErrorKind::Limit, "more than 8 keys")),
        count if (1..count).any(|at| keys[..at].contains(&keys[at])) => {
            Err(Error::argument("a record names one key twice"))
        }
        _ => Ok(()),
    }
}

/// What turns a record's hash into its checksum. `seed` is its position, XOR any salt.
#[inline(always)]
pub(crate) fn mask(seed: u64) -> u64 {
    seed.wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// A record whose checksum and links have been checked. It borrows the bytes that it was read from.
// C sees this layout as `rescind_undo_record`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record<'a> {
    pub(crate) position: u64,
    pub(crate) xid: u64,
    pub(crate) previous: u64,
    pub(crate) keys: *const u64,
    pub(crate) payload: *const u8,
    pub(crate) payload_bytes: u32,
    pub(crate) offset: u32,
    pub(crate) kind: u16,
    pub(crate) key_count: u8,
    pub(crate) flags: u8,
    bytes: PhantomData<&'a [u8]>,
}

// SAFETY: the pointers stand for shared slices.
unsafe impl Send for Record<'_> {}
// SAFETY: as above.
unsafe impl Sync for Record<'_> {}

impl<'a> Record<'a> {
    /// Checks the record at the start of `bytes`, which is aligned to 8.
    #[inline(always)]
    pub(crate) fn decode(bytes: &'a [u8], position: u64, salt: u64) -> Result<Self, Error> {
        Self::decode_fetching(bytes, position, salt, Ahead::NOTHING)
    }

    /// `decode`, which fetches other memory while it checks a large record.
    #[inline(always)]
    pub(crate) fn decode_fetching(
        bytes: &'a [u8],
        position: u64,
        salt: u64,
        ahead: Ahead,
    ) -> Result<Self, Error> {
        let damaged = |cause| Error::damaged(cause, position);
        let (header, _) =
            Header::ref_from_prefix(bytes).map_err(|_| damaged("a record lies outside the log"))?;
        let size_bytes = header.size_bytes as usize;
        let covered = bytes.get(8..size_bytes).ok_or(damaged("a record has an impossible size"))?;
        if usize::from(header.key_count) > MAX_KEYS || size_bytes < header.payload_start() {
            return Err(damaged("a record has an impossible size"));
        }
        if hash(covered, ahead) ^ mask(position ^ salt) != header.checksum {
            return Err(damaged("a record fails its checksum"));
        }
        // SAFETY: the header is aligned, and its sizes were just found to lie within `bytes`.
        let record = unsafe { Self::decode_checked(bytes, position) };
        if record.previous >= position || record.links().iter().any(|&link| link >= position) {
            return Err(damaged("a record's link does not point backward"));
        }
        if record.kind == KIND_PAGE_IMAGE && record.key_count != 1 {
            return Err(damaged("a page image has no single page"));
        }
        Ok(record)
    }

    /// # Safety
    /// `bytes` starts with a record that `decode` accepts, or that `encode` wrote, aligned to 8.
    #[inline(always)]
    pub(crate) unsafe fn decode_checked(bytes: &'a [u8], position: u64) -> Self {
        // SAFETY: the caller vouches for the record.
        unsafe { Self::at(bytes.as_ptr(), position) }
    }

    /// # Safety
    /// As `decode_checked`, for the bytes at `first`, which stay as they are during `'a`.
    #[inline(always)]
    pub(crate) unsafe fn at(first: *const u8, position: u64) -> Self {
        // SAFETY: the caller vouches for a whole header.
        let header: &Header = unsafe { &*first.cast() };
        let payload_start = header.payload_start();
        Self {
            position,
            xid: header.xid,
            previous: header.previous,
            keys: first.wrapping_add(HEADER_BYTES).cast(),
            payload: first.wrapping_add(payload_start),
            payload_bytes: header.size_bytes - payload_start as u32,
            offset: header.offset,
            kind: header.kind,
            key_count: header.key_count,
            flags: header.flags,
            bytes: PhantomData,
        }
    }

    /// Where the record lies in its log. Never 0.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The transaction that wrote it.
    pub fn xid(&self) -> u64 {
        self.xid
    }

    /// The position of the chain's previous record, or 0 at the chain's start.
    pub fn previous(&self) -> u64 {
        self.previous
    }

    /// [`KIND_PAGE_IMAGE`], or a kind of the host's.
    pub fn kind(&self) -> u16 {
        self.kind
    }

    /// Where a page image belongs within its page.
    pub fn offset(&self) -> u32 {
        self.offset
    }

    /// The keys that it touches. A page image has one: its page.
    #[inline]
    pub fn keys(&self) -> &'a [u64] {
        // SAFETY: `decode` found this many aligned keys in bytes that live for `'a`.
        unsafe { slice::from_raw_parts(self.keys, self.key_count.into()) }
    }

    /// The before-image, or whatever the host stored.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        // SAFETY: `decode` found the payload in bytes that live for `'a`.
        unsafe { slice::from_raw_parts(self.payload, self.payload_bytes as usize) }
    }

    /// The page, if this is a page image.
    #[inline(always)]
    pub(crate) fn page(&self) -> Option<u64> {
        self.keys().first().copied().filter(|_| self.kind == KIND_PAGE_IMAGE)
    }

    /// The part of `page` that this image restores, unless it reaches beyond.
    #[inline(always)]
    pub(crate) fn place_in<'p>(&self, page: &'p mut [u8]) -> Option<&'p mut [u8]> {
        page.get_mut(self.offset as usize..)?.get_mut(..self.payload_bytes as usize)
    }

    /// The room that it takes in its log.
    pub(crate) fn stride(&self) -> u64 {
        let before_payload = HEADER_BYTES + self.payload.addr() - self.keys.addr();
        (before_payload as u64 + u64::from(self.payload_bytes)).next_multiple_of(8)
    }

    /// For each key, the position of its previous record in this chain. Empty outside a store.
    #[inline]
    pub(crate) fn links(&self) -> &'a [u64] {
        let count = if self.flags & FLAG_LINKED == 0 { 0 } else { self.key_count.into() };
        // SAFETY: `decode` found the links straight after the keys.
        unsafe { slice::from_raw_parts(self.keys.add(self.key_count.into()), count) }
    }
}

impl Header {
    #[inline(always)]
    fn payload_start(&self) -> usize {
        let words_per_key = if self.flags & FLAG_LINKED == 0 { 1 } else { 2 };
        HEADER_BYTES + 8 * words_per_key * usize::from(self.key_count)
    }
}

/// An empty record, to fill the array that a [`Walk`](super::Walk) writes to.
impl Default for Record<'_> {
    fn default() -> Self {
        const EMPTY: &[u64; 5] = &[0, HEADER_BYTES as u64, 0, 0, 0];
        // SAFETY: an aligned header whose size is its own.
        unsafe { Self::decode_checked(EMPTY.as_bytes(), 0) }
    }
}

impl fmt::Debug for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Record").field("position", &self.position).field("xid", &self.xid))
            .field("kind", &self.kind)
            .field("keys", &self.keys())
            .finish_non_exhaustive()
    }
}

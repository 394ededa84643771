"""Undo records and chains, as C and as Python see them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from ctypes import c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass

from rescind._native import View, u32, u64, unsigned
from rescind._structure import U64, key_array

KIND_PAGE_IMAGE = 1
FIRST_HOST_KIND = 256


class NewRecord(ctypes.Structure):
    _fields_ = (
        ("keys", U64),
        ("key_count", c_size_t),
        ("payload", c_void_p),
        ("payload_bytes", c_size_t),
        ("offset", c_uint32),
        ("kind", c_uint16),
        ("flags", c_uint8),
    )


class RawRecord(ctypes.Structure):
    _fields_ = (
        ("position", c_uint64),
        ("xid", c_uint64),
        ("previous", c_uint64),
        ("keys", U64),
        ("payload", c_void_p),
        ("payload_bytes", c_uint32),
        ("offset", c_uint32),
        ("kind", c_uint16),
        ("key_count", c_uint8),
        ("reserved", c_uint8),
    )


@dataclass(frozen=True)
class Record:
    """A copy of a record. `offset` is where a page image belongs within its page."""

    position: int
    xid: int
    previous: int
    kind: int
    keys: tuple[int, ...]
    offset: int
    payload: bytes


def copy_record(raw: RawRecord) -> Record:
    keys, payload = raw.keys[: raw.key_count], ctypes.string_at(raw.payload, raw.payload_bytes)
    return Record(raw.position, raw.xid, raw.previous, raw.kind, tuple(keys), raw.offset, payload)


def new_image(page: int, offset: int, image: View) -> NewRecord:
    place = u32(offset, "offset"), KIND_PAGE_IMAGE
    return NewRecord(key_array([page]), 1, image.address, image.size_bytes, *place)


def new_host_record(kind: int, keys: Iterable[int], payload: View) -> NewRecord:
    if unsigned(kind, 16, "kind") < FIRST_HOST_KIND:
        raise ValueError(f"kinds below {FIRST_HOST_KIND} are reserved")
    array = key_array(keys)
    return NewRecord(array, len(array), payload.address, payload.size_bytes, 0, kind)


class RawChain(ctypes.Structure):
    _fields_ = (("transaction", c_uint64), ("walk", c_uint64 * 4), ("reserved", c_uint64))


class Chain:
    """The records of `xid` from `head` down to `savepoint`, and how far their undo has got."""

    def __init__(self, xid: int, head: int, savepoint: int = 0) -> None:
        self._raw = RawChain(0, (u64(xid, "xid"), u64(head, "head"), u64(savepoint, "savepoint")))

    @property
    def xid(self) -> int:
        return int(self._raw.walk[0])

    @property
    def head(self) -> int:
        """The newest record that has not been undone, or 0."""
        return int(self._raw.walk[1])

    @property
    def transaction(self) -> int:
        """Its number in a recoverable log, or 0."""
        return int(self._raw.transaction)


def chain_from(raw: RawChain) -> Chain:
    chain = Chain(0, 0)
    chain._raw = raw
    return chain

"""Finding the buffers of truncated or dropped relations in a descriptor array.

>>> from array import array
>>> descriptors = array("I", [7, 0, 9, 0, 7, 1])  # a relation and a block for each buffer
>>> scan(descriptors, Layout(stride=8, relation=0, block=4), [DropRelation(0, 0, 7)])
[0, 2]
"""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Iterable, Mapping
from ctypes import POINTER, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from rescind._native import (
    Error,
    Status,
    Uncopyable,
    View,
    aligned_memory,
    check,
    function,
    u32,
)

if TYPE_CHECKING:
    from typing_extensions import Buffer

__all__ = ["DropDatabase", "DropRelation", "Index", "Layout", "Target", "Truncate", "scan"]

_NONE = 0xFFFFFFFF  # an absent field, the end of any pool, or no buffer
_TRUNCATE, _DROP_RELATION, _DROP_DATABASE = 1, 2, 3
_TARGET_WORDS = 6
_MAX_STRIDE = 1 << 20
_BATCH_BUFFERS = 4096
_SMALL_QUERY_TARGETS, _SMALL_QUERY_BYTES = 16, 2048

_Layout = c_uint32 * 6
_Cursor = c_uint64 * 264


class _Pool(ctypes.Structure):
    _fields_ = (("descriptors", c_void_p), ("buffer_count", c_uint32), ("layout", _Layout))


_LAYOUT_AT = _Pool.layout.offset
_POOL, _SIZE, _HANDLE = POINTER(_Pool), POINTER(c_size_t), POINTER(c_void_p)
_SCAN = (c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
_query_size = function("pool_query_size", c_size_t, _SIZE)
_query_init = function(
    "pool_query_init", c_void_p, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p
)
_cursor_init = function("pool_cursor_init", c_void_p, c_uint32, c_uint32)
_scan = function("pool_scan", *_SCAN)
_index_size = function("pool_index_size", c_uint32, _SIZE)
_index_init = function("pool_index_init", c_void_p, c_size_t, _POOL, _HANDLE)
_index_update = function("pool_index_update", c_void_p, _POOL, c_uint32)
_index_scan = function("pool_index_scan", c_void_p, *_SCAN)
_index_verify = function("pool_index_verify", c_void_p, _POOL, POINTER(c_uint32))


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the 32-bit fields of a tag lie in a descriptor, in bytes; all are multiples of 4.

    An absent field matches any value. A descriptor whose block is 0xFFFFFFFF is empty.
    """

    POSTGRES: ClassVar[Layout]

    stride: int
    tablespace: int | None = None
    database: int | None = None
    relation: int
    fork: int | None = None
    block: int

    def __post_init__(self) -> None:
        self._words()

    def _words(self) -> list[int]:
        stride = u32(self.stride, "stride")
        if stride % 4 or not 0 < stride <= _MAX_STRIDE:
            raise ValueError(f"stride must be a multiple of 4, from 4 to {_MAX_STRIDE}")
        words = [stride]
        for name in ("tablespace", "database", "relation", "fork", "block"):
            if getattr(self, name) is None and name not in ("relation", "block"):
                words.append(_NONE)
                continue
            offset = u32(getattr(self, name), name)
            if offset % 4 or offset >= stride:
                raise ValueError(f"{name} must be a multiple of 4 below the stride, {stride}")
            if offset in words:
                raise ValueError(f"{name} has the same offset as another field")
            words.append(offset)
        return words


Layout.POSTGRES = Layout(stride=64, tablespace=0, database=4, relation=8, fork=12, block=16)


@dataclass(frozen=True)
class Truncate:
    """The end of some forks of a relation. `first_blocks` is {fork: first doomed block}."""

    tablespace: int
    database: int
    relation: int
    first_blocks: Mapping[int, int] = field(hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.first_blocks, Mapping):
            raise TypeError("first_blocks must map each fork to its first doomed block")
        _check_relation(self)
        for fork, block in self.first_blocks.items():
            u32(fork, "fork")
            u32(block, "block")

    def _words(self) -> list[int]:
        words = []
        for fork, block in self.first_blocks.items():
            words += [_TRUNCATE, self.tablespace, self.database, self.relation, fork, block]
        return words


@dataclass(frozen=True)
class DropRelation:
    """Every block of every fork of a relation."""

    tablespace: int
    database: int
    relation: int

    def __post_init__(self) -> None:
        _check_relation(self)

    def _words(self) -> list[int]:
        return [_DROP_RELATION, self.tablespace, self.database, self.relation, 0, 0]


@dataclass(frozen=True)
class DropDatabase:
    """Every block of a database, in any tablespace."""

    database: int

    def __post_init__(self) -> None:
        u32(self.database, "database")

    def _words(self) -> list[int]:
        return [_DROP_DATABASE, 0, self.database, 0, 0, 0]


Target = Truncate | DropRelation | DropDatabase


def _check_relation(target: Truncate | DropRelation) -> None:
    u32(target.tablespace, "tablespace")
    u32(target.database, "database")
    u32(target.relation, "relation")


def _describe(descriptors: View, layout: Layout) -> _Pool:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__}")
    stride, *offsets = words = Layout._words(layout)
    count, rest = divmod(descriptors.size_bytes, stride)
    if 0 < rest < max(offset for offset in offsets if offset != _NONE) + 4:
        raise ValueError(f"the last descriptor is cut short: it has {rest} of {stride} bytes")
    if descriptors.size_bytes and descriptors.address % 4:
        raise ValueError("descriptors must be aligned to 4 bytes")
    count = u32(count + (rest > 0), "the number of descriptors")
    return _Pool(descriptors.address, count, _Layout(*words))


def _target_words(targets: Iterable[Target]) -> array[int]:
    words = array("I")
    for target in targets:
        if not isinstance(target, Target):
            kind = type(target).__name__
            raise TypeError(
                f"a target must be a Truncate, DropRelation or DropDatabase, not {kind}"
            )
        try:
            words.fromlist(target._words())
        except (OverflowError, TypeError):
            target.__post_init__()  # Its mapping has changed: this names the cause.
            raise
    return words


class _Scratch:
    """The memory of one scan. Making it costs more than a small scan does."""

    def __init__(self, query_bytes: int) -> None:
        self.query = aligned_memory(query_bytes)
        self.cursor, self.handle, self.count = _Cursor(), c_void_p(), c_size_t()
        self.batch = array("I", bytes(4 * _BATCH_BUFFERS))
        outputs = (self.cursor, self.handle, self.count)
        self.addresses = (*map(ctypes.addressof, outputs), self.batch.buffer_info()[0])


# A scan takes one off the list while it runs, so threads and signal handlers never share one.
_spare_scratch: list[_Scratch] = []


def _scratch_for(target_count: int) -> _Scratch:
    if target_count > _SMALL_QUERY_TARGETS:
        size = c_size_t()
        check(_query_size(target_count, size), f"{target_count} targets")
        return _Scratch(size.value)
    try:
        return _spare_scratch.pop()
    except IndexError:
        return _Scratch(_SMALL_QUERY_BYTES)


def _find(
    index: c_void_p | None, pool: _Pool, targets: Iterable[Target], start: int, stop: int | None
) -> list[int]:
    words = _target_words(targets)
    first, target_count = words.buffer_info()[0], len(words) // _TARGET_WORDS
    scratch = _scratch_for(target_count)
    query, query_bytes = scratch.query.address, scratch.query.size_bytes
    cursor, handle, count, batch = scratch.addresses
    described = ctypes.addressof(pool)
    end = _NONE if stop is None else u32(stop, "stop")
    check(_cursor_init(cursor, u32(start, "start"), end), "start is after stop")
    check(_query_init(query, query_bytes, described + _LAYOUT_AT, first, target_count, handle))

    found: list[int] = []
    arguments = (described, scratch.handle, cursor, batch, _BATCH_BUFFERS, count)
    while True:
        check(_scan(*arguments) if index is None else _index_scan(index, *arguments))
        found += scratch.batch[: scratch.count.value]
        if scratch.count.value < _BATCH_BUFFERS:
            break
    if target_count <= _SMALL_QUERY_TARGETS:
        _spare_scratch.append(scratch)
    return found


def scan(
    descriptors: Buffer,
    layout: Layout,
    targets: Iterable[Target],
    *,
    start: int = 0,
    stop: int | None = None,
) -> list[int]:
    """The buffers that match any target, ascending, found in one pass.

    `descriptors` is any contiguous buffer object, and is not copied. `start` and `stop` limit the
    pass to a range of buffers, so that threads can split it.
    """
    with View(descriptors, "descriptors") as view:
        return _find(None, _describe(view, layout), targets, start, stop)


class Index(Uncopyable):
    """Gives the answers of `scan` without a pass, if `update` is told of every change.

    It keeps `descriptors`, which cannot be resized or closed while the index lives.
    """

    __slots__ = ("_descriptors", "_handle", "_memory", "_pool", "_updating")

    _descriptors: View
    _handle: c_void_p
    _memory: View
    _pool: _Pool
    _updating: threading.RLock

    # Built here, since a second call of __init__ would free memory that a scan may be reading.
    def __new__(cls, descriptors: Buffer, layout: Layout) -> Index:
        self = super().__new__(cls)
        self._descriptors = View(descriptors, "descriptors")
        self._pool = _describe(self._descriptors, layout)
        size, self._handle = c_size_t(), c_void_p()
        check(_index_size(self._pool.buffer_count, size), "too many descriptors")
        self._memory = aligned_memory(size.value)
        check(_index_init(self._memory.address, size, self._pool, self._handle))
        # The library wants one updater per buffer, and its calls release the GIL.
        self._updating = threading.RLock()
        return self

    def update(self, buffer: int) -> None:
        """Takes note that the descriptor of `buffer` has changed."""
        number = u32(buffer, "buffer")
        if number >= self._pool.buffer_count:
            raise ValueError(f"buffer {number} is not in a pool of {self._pool.buffer_count}")
        with self._updating:
            check(_index_update(self._handle, self._pool, number))

    def scan(
        self, targets: Iterable[Target], *, start: int = 0, stop: int | None = None
    ) -> list[int]:
        """The buffers that match any target, ascending."""
        return sorted(set(_find(self._handle, self._pool, targets, start, stop)))

    def verify(self) -> None:
        """Raises `rescind.Error` if the index does not agree with the descriptors."""
        buffer = c_uint32(_NONE)
        with self._updating:
            status = _index_verify(self._handle, self._pool, buffer)
        if status == Status.MISMATCH and buffer.value != _NONE:
            raise Error(f"buffer {buffer.value} changed with no update", Status.MISMATCH)
        check(status)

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
from collections.abc import Callable, Iterable, Mapping
from ctypes import POINTER, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import partial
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

_Layout = c_uint32 * 6
_Cursor = c_uint64 * 264


class _Pool(ctypes.Structure):
    _fields_ = (("descriptors", c_void_p), ("buffer_count", c_uint32), ("layout", _Layout))


_POOL, _SIZE, _HANDLE = POINTER(_Pool), POINTER(c_size_t), POINTER(c_void_p)
_SCAN = (_POOL, c_void_p, c_void_p, c_void_p, c_size_t, _SIZE)
_query_size = function("pool_query_size", c_size_t, _SIZE)
_query_init = function("pool_query_init", c_void_p, c_size_t, c_void_p, c_void_p, c_size_t, _HANDLE)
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
        self._words()

    def _words(self) -> list[int]:
        if not isinstance(self.first_blocks, Mapping):
            raise TypeError("first_blocks must map each fork to its first doomed block")
        relation, words = _relation_words(self), []
        for fork, block in self.first_blocks.items():
            words += [_TRUNCATE, *relation, u32(fork, "fork"), u32(block, "block")]
        return words


@dataclass(frozen=True)
class DropRelation:
    """Every block of every fork of a relation."""

    tablespace: int
    database: int
    relation: int

    def __post_init__(self) -> None:
        self._words()

    def _words(self) -> list[int]:
        return [_DROP_RELATION, *_relation_words(self), 0, 0]


@dataclass(frozen=True)
class DropDatabase:
    """Every block of a database, in any tablespace."""

    database: int

    def __post_init__(self) -> None:
        self._words()

    def _words(self) -> list[int]:
        return [_DROP_DATABASE, 0, u32(self.database, "database"), 0, 0, 0]


Target = Truncate | DropRelation | DropDatabase


def _relation_words(target: Truncate | DropRelation) -> tuple[int, int, int]:
    return (
        u32(target.tablespace, "tablespace"),
        u32(target.database, "database"),
        u32(target.relation, "relation"),
    )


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


def _find(
    scanner: Callable[..., int],
    pool: _Pool,
    targets: Iterable[Target],
    start: int,
    stop: int | None,
) -> list[int]:
    words = array("I")
    for target in targets:
        if not isinstance(target, Target):
            kind = type(target).__name__
            raise TypeError(
                f"a target must be a Truncate, DropRelation or DropDatabase, not {kind}"
            )
        words.extend(target._words())
    target_count = len(words) // _TARGET_WORDS
    size, query, cursor = c_size_t(), c_void_p(), _Cursor()
    check(_query_size(target_count, size), f"{target_count} targets")
    end = _NONE if stop is None else u32(stop, "stop")
    check(_cursor_init(cursor, u32(start, "start"), end), "start is after stop")

    found, batch, count = array("I"), array("I", bytes(4 * _BATCH_BUFFERS)), c_size_t()
    with aligned_memory(size.value) as memory:
        first = words.buffer_info()[0]
        check(_query_init(memory.address, size, pool.layout, first, target_count, query))
        while True:
            check(scanner(pool, query, cursor, batch.buffer_info()[0], len(batch), count))
            found += batch[: count.value]
            if count.value < len(batch):
                return found.tolist()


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
        return _find(_scan, _describe(view, layout), targets, start, stop)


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
        found = _find(partial(_index_scan, self._handle), self._pool, targets, start, stop)
        return sorted(set(found))

    def verify(self) -> None:
        """Raises `rescind.Error` if the index does not agree with the descriptors."""
        buffer = c_uint32(_NONE)
        with self._updating:
            status = _index_verify(self._handle, self._pool, buffer)
        if status == Status.MISMATCH and buffer.value != _NONE:
            raise Error(f"buffer {buffer.value} changed with no update", Status.MISMATCH)
        check(status)

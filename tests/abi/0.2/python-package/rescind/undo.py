"""Undo chains over pages in memory, and constant-time abort over any log.

>>> log, pages = Log(4096), {1: bytearray(b"balance: 100")}
>>> head = log.append_page_image(7, 0, page=1, offset=9, image=pages[1][9:])
>>> pages[1][9:] = b"999"
>>> log.rollback(7, head, pages.__getitem__)
0
>>> pages[1].decode()
'balance: 100'
"""

from __future__ import annotations

import contextlib
import ctypes
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, c_bool, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rescind._native import (
    Error,
    Status,
    Uncopyable,
    View,
    aligned_memory,
    check,
    function,
    u32,
    u64,
    unsigned,
)

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

__all__ = ["FIRST_HOST_KIND", "KIND_PAGE_IMAGE", "Batch", "Log", "Record", "Summary", "Tracker"]

KIND_PAGE_IMAGE = 1
FIRST_HOST_KIND = 256

_STEP_RECORDS = 256
_MAX_BUDGET_RECORDS = 1 << 16
_U64, _SIZE, _BOOL = POINTER(c_uint64), POINTER(c_size_t), POINTER(c_bool)


class _NewRecord(ctypes.Structure):
    _fields_ = (
        ("keys", _U64),
        ("key_count", c_size_t),
        ("payload", c_void_p),
        ("payload_bytes", c_size_t),
        ("offset", c_uint32),
        ("kind", c_uint16),
        ("flags", c_uint8),
    )


class _Record(ctypes.Structure):
    _fields_ = (
        ("position", c_uint64),
        ("xid", c_uint64),
        ("previous", c_uint64),
        ("keys", _U64),
        ("payload", c_void_p),
        ("payload_bytes", c_uint32),
        ("offset", c_uint32),
        ("kind", c_uint16),
        ("key_count", c_uint8),
        ("reserved", c_uint8),
    )


_RECORDS, _PULL = POINTER(_Record), (_U64, c_size_t, _U64)
_log_init = function("undo_log_init", c_void_p, c_size_t, POINTER(c_void_p))
_append = function("undo_log_append", c_void_p, c_uint64, POINTER(_NewRecord), _U64)
_end = function("undo_log_end", c_void_p, _U64)
_discard = function("undo_log_discard", c_void_p, c_uint64)
_read = function("undo_log_read", c_void_p, c_uint64, _RECORDS)
_walk_next = function("undo_walk_next", c_void_p, _U64, _RECORDS, c_size_t, _SIZE, _U64)
_group_by_page = function("undo_group_by_page", _RECORDS, c_size_t)
_apply_page = function("undo_apply_page", _RECORDS, c_size_t, c_void_p, c_size_t, _SIZE)
_tracker_size = function("tracker_size", c_uint32, c_uint32, _SIZE)
_tracker_init = function(
    "tracker_init", c_void_p, c_size_t, c_uint32, c_uint32, c_uint64, POINTER(c_void_p)
)
_begin = function("tracker_begin", c_void_p, c_uint64, _U64)
_track = function("tracker_track", c_void_p, c_uint64, c_uint64, _U64, c_size_t, c_uint32, _BOOL)
_owner = function("tracker_owner", c_void_p, c_uint64, _U64)
_savepoint = function("tracker_savepoint", c_void_p, c_uint64, _U64)
_commit = function("tracker_commit", c_void_p, c_uint64)
_abort = function("tracker_abort", c_void_p, c_uint64, c_uint64, _BOOL)
_settle = function("tracker_settle", c_void_p, c_uint64, *_PULL)
_unwind = function("tracker_unwind", c_void_p, c_uint64, c_uint64, *_PULL)
_drain = function("tracker_drain", c_void_p, *_PULL)
_confirm = function("tracker_confirm", c_void_p, c_uint64, c_size_t)
_summarize = function("tracker_summarize", c_void_p, _U64)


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


def _copy(raw: _Record) -> Record:
    keys, payload = raw.keys[: raw.key_count], ctypes.string_at(raw.payload, raw.payload_bytes)
    return Record(raw.position, raw.xid, raw.previous, raw.kind, tuple(keys), raw.offset, payload)


def _key_array(keys: Iterable[int]) -> ctypes.Array[c_uint64]:
    numbers = [u64(key, "key") for key in keys]
    return (c_uint64 * len(numbers))(*numbers)


def _start_walk(xid: int, head: int, savepoint: int) -> ctypes.Array[c_uint64]:
    return (c_uint64 * 4)(u64(xid, "xid"), u64(head, "head"), u64(savepoint, "savepoint"))


class _Structure(Uncopyable):
    """Owns a structure's memory. Calls release the GIL, so a lock keeps them apart."""

    _memory: View
    _handle: c_void_p
    _lock: threading.RLock

    # Subclasses build in __new__: a second call of __init__ would free memory that is in use.
    @classmethod
    def _over(cls, size_bytes: int) -> Self:
        self = object.__new__(cls)
        self._memory, self._handle = aligned_memory(size_bytes), c_void_p()
        self._lock = threading.RLock()
        return self

    def _call(self, call: Callable[..., int], *arguments: Any, context: str = "") -> None:
        with self._lock:
            check(call(self._handle, *arguments), context)

    def _ask(self, call: Callable[..., int], *arguments: Any) -> int:
        answer = c_uint64()
        self._call(call, *arguments, answer)
        return answer.value


class Log(_Structure):
    """A ring of `size_bytes` that holds the records of many transactions, interleaved.

    A chain is named by its `xid` and its `head`: the position of its newest record, or 0.
    """

    _readers = 0

    def __new__(cls, size_bytes: int) -> Self:
        size = u64(size_bytes, "size_bytes")
        self = cls._over(size)
        check(_log_init(self._memory.address, size, self._handle), "size_bytes")
        return self

    @property
    def end(self) -> int:
        """The position after the newest record. Saved, it is a savepoint for every chain."""
        return self._ask(_end)

    def append_page_image(self, xid: int, head: int, page: int, offset: int, image: Buffer) -> int:
        """Records the bytes at `offset` in `page` before a change. Returns the new head."""
        return self._append(xid, head, KIND_PAGE_IMAGE, [page], u32(offset, "offset"), image)

    def append(self, xid: int, head: int, kind: int, keys: Iterable[int], payload: Buffer) -> int:
        """Appends a record of the caller's own kind, on 1 to 8 keys. Returns the new head."""
        if unsigned(kind, 16, "kind") < FIRST_HOST_KIND:
            raise ValueError(f"kinds below {FIRST_HOST_KIND} are reserved")
        return self._append(xid, head, kind, keys, 0, payload)

    def _append(
        self, xid: int, head: int, kind: int, keys: Iterable[int], offset: int, payload: Buffer
    ) -> int:
        array, position = _key_array(keys), c_uint64(u64(head, "head"))
        with View(payload, "payload") as view:
            record = _NewRecord(array, len(array), view.address, view.size_bytes, offset, kind)
            context = f"a record of {len(array)} keys and {view.size_bytes} bytes after {head}"
            self._call(_append, u64(xid, "xid"), record, position, context=context)
        return position.value

    def discard(self, position: int) -> None:
        """Frees the space of every record before `position`."""
        with self._lock:
            if self._readers:
                raise Error("cannot discard records during a rollback or a read", Status.STATE)
            self._call(_discard, u64(position, "position"), context="position")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Keeps records in place. The lock alone lets in callbacks and signal handlers."""
        with self._lock:
            self._readers += 1
            try:
                yield
            finally:
                self._readers -= 1

    def read(self, position: int) -> Record:
        """Reads and checks one record."""
        raw = _Record()
        with self._reading():
            self._call(_read, u64(position, "position"), raw, context=f"offset {position}")
            return _copy(raw)

    def _step(self, walk: ctypes.Array[c_uint64], step: ctypes.Array[_Record]) -> int:
        count, damaged_at = c_size_t(), c_uint64()
        status = _walk_next(self._handle, walk, step, len(step), count, damaged_at)
        check(status, f"offset {damaged_at.value}")
        return count.value

    def walk(self, xid: int, head: int, savepoint: int = 0) -> Iterator[Record]:
        """The chain's records, newest first, down to `savepoint` or to its start."""
        walk, step = _start_walk(xid, head, savepoint), (_Record * _STEP_RECORDS)()
        while True:
            with self._reading():
                records = [_copy(step[at]) for at in range(self._step(walk, step))]
            if not records:
                return
            yield from records

    def rollback(
        self,
        xid: int,
        head: int,
        page: Callable[[int], Buffer],
        *,
        savepoint: int = 0,
        undo: Callable[[Record], object] | None = None,
    ) -> int:
        """Undoes the chain down to `savepoint` or to its start, and returns its new head.

        `page` gives the writable bytes of a page, once for each batch of its images. `undo` gets
        each record of another kind. The log is unchanged, so the call can be made again.
        """
        walk, step = _start_walk(xid, head, savepoint), (_Record * _STEP_RECORDS)()
        applied = c_size_t()
        with self._reading():
            while count := self._step(walk, step):
                check(_group_by_page(step, count))
                at = 0
                while at < count:
                    first, applied.value = step[at], 1
                    if first.kind == KIND_PAGE_IMAGE:
                        with View(page(first.keys[0]), "a page", writable=True) as view:
                            into = view.address, view.size_bytes
                            status = _apply_page(first, count - at, *into, applied)
                        check(status, f"page {first.keys[0]}")
                    elif undo is None:
                        raise ValueError(f"a record of kind {first.kind} needs `undo`")
                    else:
                        undo(_copy(first))
                    at += applied.value
        return int(walk[1])


@dataclass(frozen=True)
class Batch:
    """Records to apply in order, and then to confirm. There may be none."""

    transaction: int
    positions: list[int]


@dataclass(frozen=True)
class Summary:
    """What a tracker holds. The log before `oldest_position` is free."""

    open_transactions: int
    aborted_transactions: int
    pending_records: int
    oldest_position: int | None


class Tracker(_Structure):
    """Remembers which records are pending on each key, so that abort takes constant time.

    It has room for `transactions` transactions, whose records have `keys` keys in all.
    """

    def __new__(cls, transactions: int, keys: int) -> Self:
        capacity, size = (u32(transactions, "transactions"), u32(keys, "keys")), c_size_t()
        check(_tracker_size(*capacity, size), "transactions or keys")
        self = cls._over(size.value)
        seed = secrets.randbits(64)
        check(_tracker_init(self._memory.address, size, *capacity, seed, self._handle))
        return self

    def begin(self, xid: int) -> int:
        """Begins a transaction, and returns the number that names it in the other calls."""
        return self._ask(_begin, u64(xid, "xid"))

    def track(self, transaction: int, position: int, keys: Iterable[int], value: int = 0) -> bool:
        """Enters a record that is about to be written, and takes its keys, which must be settled.

        A non-zero `value` names what the record restores outright. The result is False if an
        older record makes this one pointless. Raises `Conflict` if another transaction owns a key.
        """
        array, needed = _key_array(keys), c_bool()
        record = u64(position, "position"), array, len(array), u32(value, "value")
        self._call(_track, u64(transaction, "transaction"), *record, needed)
        return needed.value

    def owner(self, key: int) -> int | None:
        """The xid of the transaction, open or aborted, that has a pending record on `key`."""
        try:
            return self._ask(_owner, u64(key, "key"))
        except Error as error:
            if error.status != Status.NOT_FOUND:
                raise
            return None

    def savepoint(self, transaction: int) -> int:
        """Marks a point to unwind to."""
        return self._ask(_savepoint, u64(transaction, "transaction"))

    def commit(self, transaction: int) -> None:
        """Ends the transaction and frees its keys."""
        self._call(_commit, u64(transaction, "transaction"))

    def abort(self, transaction: int, threshold_records: int = 0) -> bool:
        """Aborts. True if the chain is past the threshold, and so deferred; else unwind it."""
        deferred, threshold = c_bool(), u64(threshold_records, "threshold_records")
        self._call(_abort, u64(transaction, "transaction"), threshold, deferred)
        return deferred.value

    def settle(self, key: int, budget_records: int = 64) -> Batch | None:
        """The next records to apply before `key` is read or changed."""
        return self._pull(_settle, budget_records, u64(key, "key"))

    def unwind(
        self, transaction: int, savepoint: int = 0, budget_records: int = 64
    ) -> Batch | None:
        """The next records of one transaction, back to `savepoint` or to its start."""
        arguments = u64(transaction, "transaction"), u64(savepoint, "savepoint")
        return self._pull(_unwind, budget_records, *arguments)

    def drain(self, budget_records: int = 64) -> Batch | None:
        """The next records of any aborted transaction."""
        return self._pull(_drain, budget_records)

    def _pull(self, call: Callable[..., int], budget_records: int, *arguments: int) -> Batch | None:
        budget = min(u64(budget_records, "budget_records"), _MAX_BUDGET_RECORDS)
        positions, batch = (c_uint64 * budget)(), (c_uint64 * 2)()
        self._call(call, *arguments, positions, budget, batch)
        return Batch(batch[0], positions[: batch[1]]) if batch[0] else None

    def confirm(self, transaction: int, applied: int) -> None:
        """Closes the transaction's batch. Records after the first `applied` stay pending."""
        self._call(_confirm, u64(transaction, "transaction"), u64(applied, "applied"))

    def summarize(self) -> Summary:
        """Counts what the tracker holds."""
        words = (c_uint64 * 4)()
        self._call(_summarize, words)
        return Summary(words[0], words[1], words[2], None if words[3] == 2**64 - 1 else words[3])

"""A log of undo records, whose caller keeps the head of each chain."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from rescind._host import HOST, PROGRESS, Progress, with_pages
from rescind._native import Error, Status, View, aligned_memory, check, function, u64
from rescind._records import (
    Chain,
    NewRecord,
    RawRecord,
    Record,
    copy_record,
    new_host_record,
    new_image,
)
from rescind._structure import HANDLE, SIZE, U64, Structure

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

_STEP_RECORDS = 256
_NO_LIMIT = 2**64 - 1
_RECORDS = POINTER(RawRecord)
_log_init = function("undo_log_init", c_void_p, c_size_t, HANDLE)
_append = function("undo_log_append", c_void_p, c_uint64, POINTER(NewRecord), U64)
_end = function("undo_log_end", c_void_p, U64)
_discard = function("undo_log_discard", c_void_p, c_uint64)
_read = function("undo_log_read", c_void_p, c_uint64, _RECORDS)
_walk_next = function("undo_walk_next", c_void_p, U64, _RECORDS, c_size_t, SIZE, U64)
_rollback = function("undo_rollback", c_void_p, U64, HOST, c_size_t, PROGRESS)


class Log(Structure):
    """A ring of `size_bytes` that holds the records of many transactions, interleaved.

    A chain is named by its `xid` and its `head`: the position of its newest record, or 0.
    """

    _readers: list[int]
    _reader_left: threading.Condition

    def __new__(cls, size_bytes: int) -> Self:
        size = u64(size_bytes, "size_bytes")
        self = cls._over(aligned_memory(size))
        check(_log_init(self._memory.address, size, self._handle), "size_bytes")
        return self

    @classmethod
    def _over(cls, memory: View) -> Self:
        self = super()._over(memory)
        self._readers, self._reader_left = [], threading.Condition(self._lock)
        return self

    @property
    def end(self) -> int:
        """The position after the newest record. Saved, it is a savepoint for every chain."""
        return self._ask(_end)

    def append_page_image(self, xid: int, head: int, page: int, offset: int, image: Buffer) -> int:
        """Records the bytes at `offset` in `page` before a change. Returns the new head."""
        with View(image, "payload") as view:
            return self._append(xid, head, new_image(page, offset, view))

    def append(self, xid: int, head: int, kind: int, keys: Iterable[int], payload: Buffer) -> int:
        """Appends a record of the caller's own kind, on 1 to 8 keys. Returns the new head."""
        with View(payload, "payload") as view:
            return self._append(xid, head, new_host_record(kind, keys, view))

    def _append(self, xid: int, head: int, record: NewRecord) -> int:
        position = c_uint64(u64(head, "head"))
        size = f"{record.key_count} keys and {record.payload_bytes} bytes"
        context = f"a record of {size} after {head}"
        self._call(_append, u64(xid, "xid"), record, position, context=context)
        return position.value

    def discard(self, position: int) -> None:
        """Frees the space of every record before `position`, once other threads' reads end."""
        with self._alone():
            self._call(_discard, u64(position, "position"), context="position")

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            if threading.get_ident() in self._readers:
                raise Error("cannot free records during a rollback or a read", Status.STATE)
            self._reader_left.wait_for(lambda: not self._readers)
            yield

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Keeps records in place, while other threads append."""
        with self._lock:
            self._readers.append(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._readers.remove(threading.get_ident())
                self._reader_left.notify_all()

    def read(self, position: int) -> Record:
        """Reads and checks one record."""
        raw = RawRecord()
        with self._reading():
            self._call(_read, u64(position, "position"), raw, context=f"offset {position}")
            return copy_record(raw)

    def _step(self, walk: Any, budget_records: int) -> list[Record]:
        step, count, damaged_at = (RawRecord * budget_records)(), c_size_t(), c_uint64()
        with self._reading():
            status = _walk_next(self._handle, walk, step, len(step), count, damaged_at)
            check(status, f"offset {damaged_at.value}")
            return [copy_record(step[at]) for at in range(count.value)]

    def walk(self, xid: int, head: int, savepoint: int = 0) -> Iterator[Record]:
        """The chain's records, newest first, down to `savepoint` or to its start."""
        walk = Chain(xid, head, savepoint)._raw.walk
        while records := self._step(walk, _STEP_RECORDS):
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

        This is `recover` for one chain, with no budget.
        """
        chain = Chain(xid, head, savepoint)
        self.recover([chain], page, undo=undo)
        return chain.head

    def recover(
        self,
        chains: Iterable[Chain],
        page: Callable[[int], Buffer],
        *,
        unlock: Callable[[int], object] | None = None,
        undo: Callable[[Record], object] | None = None,
        budget_records: int | None = None,
    ) -> bool:
        """Undoes the chains, and returns False if the budget ran out first.

        `page` locks a page and gives its writable bytes; `unlock` follows. `undo` gets each record
        of another kind. Each chain stays at the first record that was not applied, also after an
        exception, so the same call goes on from there. The log is unchanged.
        """
        progress = Progress()
        budget = _NO_LIMIT if budget_records is None else u64(budget_records, "budget_records")
        if budget == 0:
            raise ValueError("budget_records must be at least 1")
        with self._reading():
            for walk in (chain._raw.walk for chain in chains):
                while walk[1] >= max(walk[2], 1):
                    if budget == 0:
                        return False
                    call = functools.partial(self._rollback, walk, budget, progress)
                    if with_pages(call, progress, page, unlock):
                        self._undo_own(progress.stopped_at, undo)
                        self._step(walk, 1)
                        budget -= 1
                    budget -= progress.applied
        return True

    def _rollback(self, walk: Any, budget_records: int, progress: Progress, host: Any) -> int:
        return int(_rollback(self._handle, walk, host, budget_records, progress))

    def _undo_own(self, position: int, undo: Callable[[Record], object] | None) -> None:
        record = self.read(position)
        if undo is None:
            raise ValueError(f"a record of kind {record.kind} needs `undo`")
        undo(record)

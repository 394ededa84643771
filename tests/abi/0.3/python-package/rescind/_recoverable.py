"""A log that knows which of its transactions are unfinished."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from ctypes import POINTER, c_size_t, c_uint32, c_uint64, c_void_p, string_at
from typing import TYPE_CHECKING, Any

from rescind._host import HOST, PROGRESS, Progress, with_pages
from rescind._log import Log
from rescind._native import View, check, function, u32, u64
from rescind._records import (
    Chain,
    NewRecord,
    RawChain,
    Record,
    chain_from,
    new_host_record,
    new_image,
)
from rescind._structure import HANDLE, SIZE, U64
from rescind._tracker import Batch, Tracker

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

_MAX_TRANSACTIONS = 65_000
_BOTH, _CHAINS = (c_void_p, c_void_p), POINTER(RawChain)
_init = function("undo_log_init_recoverable", c_void_p, c_size_t, c_uint32, HANDLE)
_attach = function("undo_log_attach", c_void_p, c_size_t, HANDLE)
_begin = function("undo_begin", *_BOTH, c_uint64, U64)
_write = function("undo_write", *_BOTH, c_uint64, POINTER(NewRecord))
_savepoint = function("undo_savepoint", *_BOTH, c_uint64, U64)
_commit = function("undo_commit", *_BOTH, c_uint64)
_abort = function("undo_abort", *_BOTH, c_uint64)
_chain_of = function("undo_chain_of", c_void_p, c_uint64, c_uint64, _CHAINS)
_rolled_back = function("undo_rolled_back", *_BOTH, _CHAINS, c_size_t)
_apply = function("undo_apply", c_void_p, c_uint64, U64, c_size_t, HOST, PROGRESS)
_confirm = function("undo_confirm", *_BOTH, c_uint64, c_size_t)
_find = function("undo_find_unfinished", *_BOTH, _CHAINS, c_size_t, SIZE, U64)


class RecoverableLog(Log):
    """The log in `memory`, such as a mapped file. In new memory a log is made, with room for
    `transactions` unfinished ones. Otherwise call `find_unfinished` first.

    With a `tracker`, which then serves this log alone, `write` takes each record's keys and `abort`
    leaves the undo for later.
    """

    _tracker: Tracker | None
    _tracker_handle: c_void_p

    def __new__(cls, memory: Buffer, transactions: int, tracker: Tracker | None = None) -> Self:
        self = cls._over(View(memory, "memory", writable=True))
        place = self._memory.address, self._memory.size_bytes
        if not any(string_at(place[0], min(place[1], 8))):
            check(_init(*place, u32(transactions, "transactions"), self._handle), "memory")
        check(_attach(*place, self._handle), "memory")
        self._tracker, self._tracker_handle = tracker, tracker._handle if tracker else c_void_p()
        return self

    def _both(self, call: Callable[..., int], *arguments: Any) -> int:
        with self._lock, (self._tracker or self)._lock:
            return call(self._handle, self._tracker_handle, *arguments)

    def begin(self, xid: int) -> int:
        """Begins a transaction, and returns the number that names it in the other calls."""
        transaction = c_uint64()
        check(self._both(_begin, u64(xid, "xid"), transaction))
        return transaction.value

    def write_page_image(self, transaction: int, page: int, offset: int, image: Buffer) -> None:
        """Records the bytes at `offset` in `page` before a change."""
        with View(image, "image") as view:
            record = new_image(page, offset, view)
            check(self._both(_write, u64(transaction, "transaction"), record), f"page {page}")

    def write(self, transaction: int, kind: int, keys: Iterable[int], payload: Buffer) -> None:
        """Writes a record of the caller's own kind, on 1 to 8 keys."""
        with View(payload, "payload") as view:
            record = new_host_record(kind, keys, view)
            check(self._both(_write, u64(transaction, "transaction"), record), "the record")

    def savepoint(self, transaction: int) -> int:
        """Marks a point to roll back to, for `chain`."""
        savepoint = c_uint64()
        check(self._both(_savepoint, u64(transaction, "transaction"), savepoint))
        return savepoint.value

    def commit(self, transaction: int) -> None:
        """Records the commit. The transaction's changes must be durable by now."""
        check(self._both(_commit, u64(transaction, "transaction")))

    def abort(self, transaction: int) -> None:
        """Aborts. The transaction ends once the undo of all its records is recorded."""
        check(self._both(_abort, u64(transaction, "transaction")))

    def chain(self, transaction: int, savepoint: int = 0) -> Chain:
        """The transaction's records since `savepoint`, or all of them, for `recover`."""
        raw = RawChain()
        self._call(_chain_of, u64(transaction, "transaction"), u64(savepoint, "savepoint"), raw)
        return chain_from(raw)

    def rolled_back(self, chains: Iterable[Chain]) -> None:
        """Records how far the undo of each chain has got. Its pages must be durable by now."""
        for chain in chains:
            check(self._both(_rolled_back, chain._raw, 1), f"xid {chain.xid}")

    def apply(
        self,
        batch: Batch,
        page: Callable[[int], Buffer],
        *,
        unlock: Callable[[int], object] | None = None,
        undo: Callable[[Record], object] | None = None,
        sync: Callable[[], object] | None = None,
    ) -> None:
        """Applies a tracker's batch, calls `sync` to make its pages durable, and confirms it.

        After an exception, the records that were not applied and synced stay pending.
        """
        transaction, progress = u64(batch.transaction, "transaction"), Progress()
        positions = (c_uint64 * len(batch.positions))(
            *(u64(p, "position") for p in batch.positions)
        )
        applied = confirmed = 0

        def call(host: Any) -> int:
            nonlocal applied
            left = len(positions) - applied
            rest = (c_uint64 * left).from_buffer(positions, 8 * applied)
            try:
                progress.applied = 0
                return int(_apply(self._handle, transaction, rest, left, host, progress))
            finally:
                applied += progress.applied

        try:
            with self._reading():
                while with_pages(call, progress, page, unlock):
                    self._undo_own(progress.stopped_at, undo)
                    applied += 1
        finally:
            try:
                if sync:
                    sync()
                confirmed = applied
            finally:
                check(self._both(_confirm, transaction, confirmed))

    def find_unfinished(self) -> list[Chain]:
        """After a crash, the chains to `recover`. If there is a tracker, it takes them all."""
        capacity = 0 if self._tracker else min(_MAX_TRANSACTIONS, self._memory.size_bytes // 128)
        array, count, damaged_at = (RawChain * capacity)(), c_size_t(), c_uint64()
        with self._alone():
            status = self._both(_find, array, capacity, count, damaged_at)
        check(status, f"offset {damaged_at.value}" if damaged_at.value else "")
        return [chain_from(raw) for raw in array[: count.value]]

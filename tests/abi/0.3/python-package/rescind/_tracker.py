"""Constant-time abort over any log."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_bool, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rescind._native import Error, Status, aligned_memory, check, function, u32, u64
from rescind._structure import HANDLE, SIZE, U64, Structure, key_array

if TYPE_CHECKING:
    from typing_extensions import Self

_MAX_BUDGET_RECORDS = 1 << 16
_BOOL, _PULL = POINTER(c_bool), (U64, c_size_t, U64)
_tracker_size = function("tracker_size", c_uint32, c_uint32, SIZE)
_tracker_init = function("tracker_init", c_void_p, c_size_t, c_uint32, c_uint32, c_uint64, HANDLE)
_begin = function("tracker_begin", c_void_p, c_uint64, U64)
_track = function("tracker_track", c_void_p, c_uint64, c_uint64, U64, c_size_t, c_uint32, _BOOL)
_owner = function("tracker_owner", c_void_p, c_uint64, U64)
_savepoint = function("tracker_savepoint", c_void_p, c_uint64, U64)
_commit = function("tracker_commit", c_void_p, c_uint64)
_abort = function("tracker_abort", c_void_p, c_uint64, c_uint64, _BOOL)
_settle = function("tracker_settle", c_void_p, c_uint64, *_PULL)
_unwind = function("tracker_unwind", c_void_p, c_uint64, c_uint64, *_PULL)
_drain = function("tracker_drain", c_void_p, *_PULL)
_confirm = function("tracker_confirm", c_void_p, c_uint64, c_size_t)
_summarize = function("tracker_summarize", c_void_p, U64)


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


class Tracker(Structure):
    """Remembers which records are pending on each key, so that abort takes constant time.

    It has room for `transactions` transactions, whose records have `keys` keys in all.
    """

    def __new__(cls, transactions: int, keys: int) -> Self:
        capacity, size = (u32(transactions, "transactions"), u32(keys, "keys")), c_size_t()
        check(_tracker_size(*capacity, size), "transactions or keys")
        self = cls._over(aligned_memory(size.value))
        seed = secrets.randbits(64)
        check(_tracker_init(self._memory.address, size, *capacity, seed, self._handle))
        return self

    def begin(self, xid: int) -> int:
        """Begins a transaction, and returns the number that names it in the other calls."""
        return self._ask(_begin, u64(xid, "xid"))

    def track(self, transaction: int, position: int, keys: Iterable[int], value: int = 0) -> bool:
        """Enters a record that is sure to be written, and takes its keys, which must be settled.

        A non-zero `value` names what the record restores outright. The result is False if an
        older record makes this one pointless. Raises `Conflict` if another transaction owns a key.
        """
        array, needed = key_array(keys), c_bool()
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

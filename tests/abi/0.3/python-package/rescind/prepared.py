"""Prepared transactions, replayed from memory."""

from __future__ import annotations

import ctypes
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from rescind import _native
from rescind._native import MAX_GID_BYTES, Status, View, check, function, gid_bytes, gid_text, u64

if TYPE_CHECKING:
    from typing_extensions import Buffer

__all__ = ["Entry", "PreparedTable", "Stage", "Summary", "read_spill"]

_NONE = (1 << 64) - 1
_LINE_BYTES = 1024
_SPILL_HEADER_BYTES = 48
_SPILL_RECORD_BYTES = 40


class _Entry(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("xid", "start", "end", "host_word")),
        ("stage", c_uint32),
        ("gid_bytes", c_uint32),
        ("gid", ctypes.c_ubyte * 208),
    )


_Checkpoint = c_uint64 * 3
_Summary = c_uint64 * 5
_Record = c_size_t * 3

_ADD = (c_void_p, c_uint64, c_char_p, c_size_t, c_uint64, c_uint64, c_uint64, c_uint32)
_size = function("prepared_size", c_size_t, c_void_p)
_init = function("prepared_init", c_void_p, c_size_t, c_size_t, c_uint64, c_void_p)
_add = function("prepared_add", *_ADD)
_replay = function("prepared_replay", *_ADD)
_remove = function("prepared_remove", c_void_p, c_uint64, c_void_p)
_find_xid = function("prepared_find_xid", c_void_p, c_uint64, c_void_p)
_find_gid = function("prepared_find_gid", c_void_p, c_char_p, c_size_t, c_void_p)
_set_positions = function("prepared_set_positions", c_void_p, c_uint64, c_uint64, c_uint64)
_set_host_word = function("prepared_set_host_word", c_void_p, c_uint64, c_uint64)
_begin = function("prepared_checkpoint_begin", c_void_p, c_uint64, c_void_p)
_next = function("prepared_checkpoint_next", c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
_confirm = function("prepared_checkpoint_confirm", c_void_p, c_void_p, c_void_p)
_list = function("prepared_list", c_void_p, c_void_p, c_size_t, c_void_p)
_summarize = function("prepared_summarize", c_void_p, c_void_p)
_format_summary = function("prepared_format_summary", c_void_p, c_void_p, c_size_t)
_format_entry = function("prepared_format_entry", c_void_p, c_void_p, c_size_t)
_load = function("prepared_load", c_void_p, c_void_p, c_size_t, c_void_p, c_void_p)
_spill_begin = function(
    "spill_begin", c_void_p, c_size_t, c_uint64, c_void_p, c_void_p, c_size_t, c_void_p
)
_spill_append = function("spill_append", c_void_p, c_size_t, c_void_p, c_void_p, c_size_t)
_spill_finish = function("spill_finish", c_void_p, c_size_t, c_void_p)
_spill_read = function("spill_read", c_void_p, c_size_t, c_size_t, c_void_p, c_void_p, c_void_p)


class Stage(IntEnum):
    """Where a prepared transaction's state is kept."""

    RESERVED = 1
    """Nowhere yet: the entry only claims its xid and GID."""
    LOGGED = 2
    """In the host's log only."""
    OFFERED = 3
    """In the log, and perhaps in an unsynced copy: its checkpoint was not confirmed."""
    SPILLED = 4
    """Durably outside the log."""


@dataclass(frozen=True)
class Entry:
    """A copy of one entry. `str` gives a line for a debug log."""

    xid: int
    gid: str
    start: int
    end: int
    host_word: int = 0
    stage: Stage = Stage.LOGGED

    @property
    def spilled(self) -> bool:
        return self.stage == Stage.SPILLED

    def __str__(self) -> str:
        return _line(_format_entry, _to_c(self))


@dataclass(frozen=True)
class Summary:
    """The counts of a table, and what it holds back. `str` gives a line for the host's log."""

    count: int
    spilled: int
    reserved: int
    oldest_xid: int | None = None
    oldest_position: int | None = None

    def __str__(self) -> str:
        return _line(_format_summary, _Summary(self.count, self.spilled, self.reserved))


def _line(format_line: Callable[..., int], value: Any) -> str:
    line = ctypes.create_string_buffer(_LINE_BYTES)
    check(format_line(byref(value), line, _LINE_BYTES))
    return line.value.decode()


def _from_c(entry: _Entry) -> Entry:
    gid = gid_text(bytes(entry.gid)[: entry.gid_bytes])
    return Entry(entry.xid, gid, entry.start, entry.end, entry.host_word, Stage(entry.stage))


def _to_c(entry: Entry) -> _Entry:
    if not isinstance(entry, Entry):
        raise TypeError(f"expected an Entry, not {type(entry).__name__}")
    gid = gid_bytes(entry.gid)
    numbers = (u64(getattr(entry, name), name) for name in ("xid", "start", "end", "host_word"))
    return _Entry(*numbers, Stage(entry.stage), len(gid), tuple(gid[:MAX_GID_BYTES]))


def _check_file(status: int, error_offset: c_uint64) -> None:
    place = "" if error_offset.value == _NONE else f" at offset {error_offset.value}"
    check(status, f"spill file{place}")


def read_spill(file: Buffer) -> list[tuple[Entry, bytes]]:
    """Each entry of a spill file, with its state. Damage raises an Error that gives the offset."""
    records: list[tuple[Entry, bytes]] = []
    entry, record, error_offset = _Entry(), _Record(), c_uint64()
    offset = _SPILL_HEADER_BYTES
    with View(file, "file") as view:
        while True:
            status = _spill_read(
                view.address, view.size_bytes, offset, byref(entry), record, byref(error_offset)
            )
            if status == Status.NOT_FOUND:
                return records
            _check_file(status, error_offset)
            state_offset, state_bytes, offset = record
            state = bytes((ctypes.c_char * state_bytes).from_address(view.address + state_offset))
            records.append((_from_c(entry), state))


class PreparedTable(_native.Uncopyable):
    """Up to `capacity` open prepared transactions, found by xid or GID in constant time.

    Threads may share a table. Iterating gives the entries in log order, for promotion.

    >>> table = PreparedTable(100)
    >>> table.add(7, "order-17", 4096, 4300)
    >>> with table.checkpoint(redo=5000) as entries:
    ...     [entry.gid for entry in entries]
    ['order-17']
    >>> table.remove(7).spilled
    True
    """

    def __init__(self, capacity: int, *, seed: int | None = None) -> None:
        capacity = u64(capacity, "capacity")
        seed = secrets.randbits(64) if seed is None else u64(seed, "seed")
        size_bytes = c_size_t()
        check(_size(capacity, byref(size_bytes)), f"a capacity of {capacity}")
        memory = _native.aligned_memory(size_bytes.value)
        check(_init(memory.address, size_bytes, capacity, seed, byref(c_void_p())))
        self._state = (threading.RLock(), memory)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The handle. Calls release the GIL, and the table has no lock of its own."""
        lock, memory = self._state
        with lock:
            yield memory.address

    def _call(self, call: Callable[..., int], *arguments: Any) -> int:
        lock, memory = self._state
        with lock:
            return call(memory.address, *arguments)

    def _admit(self, call: Callable[..., int], entry: Entry) -> None:
        xid, gid = u64(entry.xid, "xid"), gid_bytes(entry.gid)
        start, end = u64(entry.start, "start"), u64(entry.end, "end")
        if start > end:
            raise ValueError(f"start ({start}) is past end ({end})")
        host_word = u64(entry.host_word, "host_word")
        if status := self._call(call, xid, gid, len(gid), start, end, host_word, entry.stage):
            check(status, f"cannot add transaction {xid} ({entry.gid[:MAX_GID_BYTES]!r})")

    def add(
        self, xid: int, gid: str, start: int, end: int, *, host_word: int = 0, spilled: bool = False
    ) -> None:
        """Adds an entry. `spilled` is for state found at start-up; unknown positions are 0.

        Raises Error, with the status DUPLICATE_XID, DUPLICATE_GID or FULL, and ValueError if the
        GID takes more than 200 bytes in UTF-8.
        """
        stage = Stage.SPILLED if spilled else Stage.LOGGED
        self._admit(_add, Entry(xid, gid, start, end, host_word, stage))

    def replay(
        self, xid: int, gid: str, start: int, end: int, *, host_word: int = 0, spilled: bool = False
    ) -> None:
        """As `add`, in recovery: a GID may repeat, and an entry already here as spilled stays."""
        stage = Stage.SPILLED if spilled else Stage.LOGGED
        self._admit(_replay, Entry(xid, gid, start, end, host_word, stage))

    def reserve(self, xid: int, gid: str, *, host_word: int = 0) -> None:
        """As `add`, before the log positions are known. Follow it with `set_positions`."""
        self._admit(_add, Entry(xid, gid, 0, 0, host_word, Stage.RESERVED))

    def _call_on_entry(self, call: Callable[..., int], xid: int, *arguments: Any) -> None:
        xid = u64(xid, "xid")
        status = self._call(call, xid, *arguments)
        if status == Status.NOT_FOUND:
            raise KeyError(xid)
        if status:
            check(status, f"transaction {xid}")

    def set_positions(self, xid: int, start: int, end: int) -> None:
        """Gives a reserved entry its log positions. Raises KeyError if the xid is unknown."""
        start, end = u64(start, "start"), u64(end, "end")
        if start > end:
            raise ValueError(f"start ({start}) is past end ({end})")
        self._call_on_entry(_set_positions, xid, start, end)

    def set_host_word(self, xid: int, host_word: int) -> None:
        """Changes an entry's host word. Raises KeyError if the xid is unknown."""
        self._call_on_entry(_set_host_word, xid, u64(host_word, "host_word"))

    def remove(self, xid: int) -> Entry:
        """Removes an entry and returns it. Raises KeyError if the xid is unknown."""
        entry = _Entry()
        xid = u64(xid, "xid")
        with self._locked():
            self._call_on_entry(_find_xid, xid, byref(entry))
            self._call_on_entry(_remove, xid, None)
        return _from_c(entry)

    def find(self, xid: int | None = None, gid: str | None = None) -> Entry | None:
        """The entry with this xid, or with this GID, if there is one."""
        entry = _Entry()
        if xid is not None and gid is None:
            status = self._call(_find_xid, u64(xid, "xid"), byref(entry))
        elif gid is not None and xid is None:
            encoded = gid_bytes(gid)
            status = self._call(_find_gid, encoded, len(encoded), byref(entry))
        else:
            raise TypeError("find takes either xid or gid")
        if status in (Status.NOT_FOUND, Status.GID_TOO_LONG):
            return None
        check(status)
        return _from_c(entry)

    @contextmanager
    def checkpoint(self, redo: int) -> Iterator[list[Entry]]:
        """Gives the unspilled entries with `end <= redo`, in log order.

        Write and sync their state in the block: they are spilled if it succeeds, and offered again
        if it raises. Entries may be added and removed meanwhile. A checkpoint that begins
        meanwhile ends this one, which then raises Error.
        """
        redo = u64(redo, "redo")
        checkpoint, batch, count = _Checkpoint(), (_Entry * 64)(), c_size_t(1)
        entries: list[Entry] = []
        with self._locked() as table:
            check(_begin(table, redo, checkpoint))
            while count.value:
                check(_next(table, checkpoint, batch, len(batch), byref(count)))
                entries.extend(map(_from_c, batch[: count.value]))
        yield sorted(entries, key=lambda entry: (entry.start, entry.xid))
        check(self._call(_confirm, checkpoint, None), "cannot confirm the checkpoint")

    def pack(
        self, redo: int, states: Iterable[tuple[Entry, Buffer]], previous: Buffer | None = None
    ) -> bytes:
        """The spill file of a checkpoint, from its entries and their states.

        The state of each entry that is already spilled is copied from `previous`, the last file.
        """
        redo = u64(redo, "redo")
        records = [(_to_c(entry), View(state, "state")) for entry, state in states]
        error_offset, size_bytes = c_uint64(), c_size_t()
        with View(b"" if previous is None else previous, "previous") as old:
            room = max(old.size_bytes, _SPILL_HEADER_BYTES) + sum(
                _SPILL_RECORD_BYTES + entry.gid_bytes + state.size_bytes for entry, state in records
            )
            file = ctypes.create_string_buffer(room)
            with self._locked() as table:
                status = _spill_begin(
                    file, room, redo, table, old.address, old.size_bytes, byref(error_offset)
                )
        if status == Status.NOT_FOUND:
            message = "a spilled entry is missing from the previous spill file"
            raise _native.exception(status, message)
        _check_file(status, error_offset)
        for entry, state in records:
            status = _spill_append(file, room, byref(entry), state.address, state.size_bytes)
            check(status, f"cannot pack transaction {entry.xid}")
        check(_spill_finish(file, room, byref(size_bytes)))
        return bytes(memoryview(file)[: size_bytes.value])

    def load(self, file: Buffer) -> int:
        """Fills an empty table from a spill file, and returns the file's redo point."""
        redo, error_offset = c_uint64(), c_uint64()
        with View(file, "file") as view:
            outputs = byref(redo), byref(error_offset)
            status = self._call(_load, view.address, view.size_bytes, *outputs)
        if status == Status.STATE:
            raise _native.exception(status, "only an empty table can load a spill file")
        _check_file(status, error_offset)
        return redo.value

    def summarize(self) -> Summary:
        """The counts, and the oldest xid and log position that are still needed."""
        found = _Summary()
        check(self._call(_summarize, found))
        count, spilled, reserved, oldest_xid, oldest_position = found
        in_log = count - spilled - reserved
        oldest = (oldest_xid if count else None, oldest_position if in_log else None)
        return Summary(count, spilled, reserved, *oldest)

    def __len__(self) -> int:
        count = c_size_t()
        status = self._call(_list, None, 0, byref(count))
        if status != Status.TOO_SMALL:
            check(status)
        return count.value

    def __iter__(self) -> Iterator[Entry]:
        with self._locked() as table:
            xids = (c_uint64 * len(self))()
            check(_list(table, xids, len(xids), byref(c_size_t())))
            return iter([entry for xid in xids if (entry := self.find(xid))])

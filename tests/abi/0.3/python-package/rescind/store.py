"""A store: file operations beneath a root directory, that roll back."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Literal

from rescind._handle import Handle, Path, c_string, check
from rescind._home import STORE_DIRECTORY, make_private
from rescind._inspecting import Details, Kept, Stuck, details_of, kept_in, stuck_in
from rescind._native import Status, Uncopyable, function, gid_bytes, gid_text
from rescind._root import Root
from rescind._waiting import interruptibly
from rescind.pages import Pages
from rescind.transaction import Transaction

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    "Counters",
    "Details",
    "Durability",
    "Kept",
    "Phase",
    "Recovery",
    "Store",
    "Stuck",
    "Unfinished",
    "open",
]

Durability = Literal["power", "process"]
Phase = Literal["open", "prepared", "aborted"]

_DURABILITIES = ("power", "process")
_ACCEPT_UNVOUCHED = 8
_PHASES: dict[int, Phase] = {1: "open", 2: "prepared", 3: "aborted"}


class _Options(ctypes.Structure):
    _fields_ = (("size_bytes", c_size_t), ("durability", c_uint32), ("flags", c_uint32))


class _Unfinished(ctypes.Structure):
    _fields_ = (
        ("xid", c_uint64),
        ("records", c_uint64),
        ("phase", c_uint32),
        ("gid_bytes", c_uint32),
        ("gid", c_uint8 * 208),
        ("is_stuck", c_bool),
    )


_open = function("store_open", c_char_p, POINTER(_Options), POINTER(c_void_p))
_close = function("store_close", c_void_p)
_recovery = function("store_recovery", c_void_p, POINTER(c_uint64))
_counters = function("store_counters", c_void_p, POINTER(c_uint64))
_unfinished = function(
    "store_unfinished", c_void_p, POINTER(_Unfinished), c_size_t, POINTER(c_size_t)
)
_verify = function("store_verify", c_void_p)
_drain = function("store_drain", c_void_p)
_set_aside = function("store_set_aside", c_void_p)
_put_back = function("store_put_back", c_void_p, c_char_p)
_disk_bytes = function("store_disk_bytes", c_void_p, POINTER(c_uint64))
_erase = function("store_erase", c_void_p)
_abandon = function("store_abandon", c_void_p, c_char_p)
_commit_prepared = function("store_commit_prepared", c_void_p, c_char_p, c_size_t)
_commit_lazily = function("store_commit_prepared_lazily", c_void_p, c_char_p, c_size_t)
_rollback_prepared = function("store_rollback_prepared", c_void_p, c_char_p, c_size_t, c_bool)


@dataclass(frozen=True)
class Recovery:
    """What an open found. All zeros if the store was new, or already open elsewhere."""

    replayed_records: int
    aborted_transactions: int
    pending_records: int
    prepared_transactions: int
    after_restart: bool
    rebuilt_index: bool


@dataclass(frozen=True)
class Counters:
    """Counts for all of a store's processes, since the first of them opened it."""

    pending_records: int
    applied_records: int
    skipped_records: int
    read_records: int
    appended_bytes: int
    log_bytes: int
    syncs: int


@dataclass(frozen=True)
class Unfinished:
    """A transaction that has not committed, or is not yet undone.

    `records` is how many undoing it would apply. It is stuck if an inverse has failed.
    """

    xid: int
    phase: Phase
    records: int
    gid: str | None
    is_stuck: bool


def _from_c(raw: _Unfinished) -> Unfinished:
    phase = _PHASES[raw.phase]
    gid = gid_text(bytes(raw.gid)[: raw.gid_bytes]) if phase == "prepared" else None
    return Unfinished(raw.xid, phase, raw.records, gid, raw.is_stuck)


class Store(Uncopyable):
    """From `rescind.open`. Threads may share it; a forked child opens its own."""

    def __init__(self, root: Path, durability: Durability, accept_unvouched: bool) -> None:
        if durability not in _DURABILITIES:
            raise ValueError(f'durability must be "power" or "process", not {durability!r}')
        flags = _ACCEPT_UNVOUCHED if accept_unvouched else 0
        options = _Options(ctypes.sizeof(_Options), _DURABILITIES.index(durability), flags)
        self._durability = durability
        self._handle = Handle("the store is closed", is_shared=True)
        self._transactions: weakref.WeakValueDictionary[int, Transaction] = (
            weakref.WeakValueDictionary()
        )
        self._pages: weakref.WeakValueDictionary[object, Pages] = weakref.WeakValueDictionary()
        weakref.finalize(self, self._handle.close, _close)
        check(interruptibly(lambda: _open(c_string(root, "root"), options, self._handle.pointer)))
        self._root = Root(self._handle, c_string(root))

    def __repr__(self) -> str:
        state = "open" if self._handle.is_open else "closed"
        return f"<rescind.Store {os.fsdecode(self._root.path)!r}, {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Rolls back the transactions that are still open. It does not wait for a drain."""
        with contextlib.ExitStack() as last_first:
            last_first.callback(lambda: check(self._handle.close(_close)))
            for opened in self._pages.valuerefs():
                if pages := opened():
                    last_first.callback(pages.close)
            for reference in self._transactions.valuerefs():
                if transaction := reference():
                    last_first.callback(transaction._abort)

    def begin(self, *, timeout: float = 0, label: str | None = None) -> Transaction:
        """Each of its calls waits up to `timeout` seconds for an owner, then raises Conflict.

        `label` says what it is for, in `details` and in `rescind status`.
        """
        transaction = Transaction(self._root, self, timeout, label)
        self._transactions[transaction.xid] = transaction
        return transaction

    def pages(self, path: Path, page_bytes: int, guard: tuple[int, int] | None = None) -> Pages:
        """Opens a file of pages, and makes an empty one if there is none.

        `guard` is where in the first 511 bytes the file bears a 20-byte mark while undo is pending,
        and where it has 20 zeros that can hold what the mark covers.
        """
        pages = self._pages[object()] = Pages(self._root, self, path, page_bytes, guard)
        return pages

    def settle(self, path: Path) -> None:
        """Undoes whatever aborted transactions did to a path, or beneath a directory."""
        self._root.settle(path)

    def drain(self, *, set_aside: bool = False) -> None:
        """Undoes everything that is pending, and tries again what failed before.

        With `set_aside`, other programs' files are moved out of its way, and `kept` lists them.
        """
        status = self._handle.call(_set_aside if set_aside else _drain)
        # Records that a C or Rust program wrote are that program's to undo.
        if status != Status.UNDO_PENDING:
            check(status)

    def abandon(self, path: Path) -> None:
        """Gives up on undo that keeps failing at or beneath `path`, and leaves what is there.

        `kept` lists the files that it would have put back.
        """
        check(self._handle.call(_abandon, c_string(path)))

    def stuck(self) -> list[Stuck]:
        """The paths whose undo failed when it was last tried, in any process."""
        return stuck_in(self._root)

    def kept(self) -> list[Kept]:
        """What undo has set aside or abandoned. Each stays until it is put back or deleted."""
        return kept_in(self._root)

    def put_back(self, which: Kept | Path) -> None:
        """Moves what is kept back to where it was: one, or all that was at or beneath a path.

        Whatever has the path now changes places with it, and so is kept in turn.
        """
        which = which.location if isinstance(which, Kept) else which
        check(self._handle.call(_put_back, c_string(which)))

    def details(self, xid: int) -> Details:
        """Whose an unfinished transaction is, and what it holds."""
        return details_of(self._root, xid)

    def erase(self) -> None:
        """Removes from `.rescind` the bytes of every transaction that has ended."""
        check(self._handle.call(_erase))

    def disk_bytes(self) -> int:
        """The disk that all of `.rescind` takes: the log, what is held, and what is kept."""
        size_bytes = c_uint64()
        check(self._handle.call(_disk_bytes, size_bytes))
        return size_bytes.value

    def unfinished(self) -> list[Unfinished]:
        """The unfinished transactions of all processes, oldest first."""
        count, found = c_size_t(1), (_Unfinished * 0)()
        while count.value > len(found):
            found = (_Unfinished * (count.value + 16))()
            check(self._handle.call(_unfinished, found, len(found), count))
        return [_from_c(each) for each in found[: count.value]]

    def prepared(self) -> list[str]:
        """The GIDs of the prepared transactions, oldest first."""
        return [each.gid for each in self.unfinished() if each.gid is not None]

    def commit_prepared(self, gid: str, *, lazily: bool = False) -> None:
        """`lazily` is for a decision that is already durable in another log.

        The commit then shares the store's next sync, and a power cut before that leaves the
        transaction prepared. So keep the decision until a later `drain` has returned.
        """
        name = gid_bytes(gid)
        check(self._handle.call(_commit_lazily if lazily else _commit_prepared, name, len(name)))

    def rollback_prepared(self, gid: str, wait: bool = True) -> None:
        name = gid_bytes(gid)
        check(self._handle.call(_rollback_prepared, name, len(name), bool(wait)))

    def recovery(self) -> Recovery:
        replayed, aborted, pending, prepared, *flags = self._numbers(
            _recovery, len(fields(Recovery))
        )
        return Recovery(replayed, aborted, pending, prepared, *map(bool, flags))

    def counters(self) -> Counters:
        return Counters(*self._numbers(_counters, len(fields(Counters))))

    def _numbers(self, call: Callable[..., int], count: int) -> list[int]:
        words = (c_uint64 * (count + 1))(8 * (count + 1))
        check(self._handle.call(call, words))
        return words[1:]

    def verify(self) -> None:
        """Checks all that the store holds. Damage raises an Error with its `path` and `offset`."""
        check(self._handle.call(_verify))

    def read_bytes(self, path: Path) -> bytes:
        """This read, like those below, settles its path first."""
        with self._root.reading(path) as real, builtins.open(real, "rb") as file:
            return file.read()

    def read_text(self, path: Path, encoding: str = "utf-8") -> str:
        with self._root.reading(path) as real, builtins.open(real, encoding=encoding) as file:
            return file.read()

    def stat(self, path: Path, *, follow_symlinks: bool = True) -> os.stat_result:
        with self._root.reading(path, follow=follow_symlinks) as real:
            return os.stat(real, follow_symlinks=follow_symlinks)

    def exists(self, path: Path) -> bool:
        return os.path.exists(self._root.settled(path))

    def listdir(self, path: Path = ".") -> list[str]:
        """The names in a directory, sorted, without the store's own."""
        with self._root.reading(path) as real:
            hidden = STORE_DIRECTORY if os.path.samefile(real, self._root.path) else None
            return sorted(os.fsdecode(name) for name in os.listdir(real) if name != hidden)


def open(
    root: Path,
    durability: Durability = "power",
    wait: bool = True,
    *,
    accept_unvouched: bool = False,
    private: bool = False,
) -> Store:
    """Opens the store in `ROOT/.rescind`, and recovers it. The root must exist.

    A commit survives a power cut at "power" durability, and the death of the process at "process",
    which never syncs. With `wait`, this returns when the files are right for everyone. Without,
    it returns in constant time, and a path is right once it is settled. To deal with undo that
    keeps failing, by `drain(set_aside=True)` or `abandon`, open without waiting.

    `private` is for a root that a web server serves. The store is made in a directory within
    `.rescind` whose name cannot be guessed, and one that was made otherwise is refused.
    """
    if private:
        make_private(c_string(root, "root"))
    store = Store(root, durability, accept_unvouched)
    with contextlib.ExitStack() as on_failure:
        on_failure.push(store)
        if wait:
            store.drain()
        on_failure.pop_all()
    return store

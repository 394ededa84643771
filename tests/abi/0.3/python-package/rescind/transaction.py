"""File operations that commit or roll back together."""

from __future__ import annotations

import contextlib
import ctypes
import io
import math
import os
import pathlib
import time
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, BinaryIO, Literal

from rescind._file import Direct, RawFile
from rescind._handle import Handle, Path, c_string, check
from rescind._native import Error, Status, function, gid_bytes, u64
from rescind._operations import (
    DEFAULT_MODE,
    Batch,
    Operation,
    Operations,
    RawOperation,
    locking,
    publishing,
)
from rescind._root import Root
from rescind._waiting import until

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Batch", "Outcome", "Savepoint", "Transaction"]

Outcome = Literal["committed", "rolled back", "prepared", "unknown"]

_begin = function("store_begin", c_void_p, POINTER(c_void_p), POINTER(c_uint64))
_set_timeout = function("transaction_set_timeout", c_void_p, c_uint64)
_set_label = function("transaction_set_label", c_void_p, c_char_p)
_stage = function("transaction_stage", c_void_p, c_char_p, c_char_p, c_size_t)
_stage_file = function("transaction_stage_file", c_void_p, c_char_p, c_char_p, c_size_t)
_own_new_files = function("transaction_own_new_files", c_void_p)
_apply = function("transaction_apply", c_void_p, POINTER(RawOperation), c_size_t)
_savepoint = function("transaction_savepoint", c_void_p, POINTER(c_uint64))
_rollback_to = function("transaction_rollback_to", c_void_p, c_uint64)
_commit = function("transaction_commit", c_void_p)
_rollback = function("transaction_rollback", c_void_p, c_bool)
_prepare = function("transaction_prepare", c_void_p, c_char_p, c_size_t)


@dataclass(frozen=True)
class Savepoint:
    """A point that its transaction can be rolled back to, any number of times."""

    _xid: int
    _position: int


def _milliseconds(timeout: float) -> int:
    if not isinstance(timeout, (int, float)):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError("timeout must be 0 or more seconds")
    return math.ceil(min(timeout * 1000, 2**63))


def _is_dotted(path: bytes) -> bool:
    return os.path.basename(path.rstrip(b"/")) in (b".", b"..")


class Transaction(Operations[None]):
    """From `Store.begin`. A `with` block commits it, or rolls it back on an exception.

    One that is collected, or still open when the store closes or the program ends, is rolled back.
    A failed operation changes nothing, and the transaction goes on. A block ends quietly only if
    the transaction committed, prepared, or was rolled back by a call of `rollback`.
    """

    def __init__(
        self, root: Root, store: object, timeout: float = 0, label: str | None = None
    ) -> None:
        if not isinstance(label, (str, type(None))):
            raise TypeError(f"label must be a str, not {type(label).__name__}")
        encoded_label = c_string(label or "", "label")
        self._timeout_ms = _milliseconds(timeout)
        self._root, self._store = root, store
        self._handle = Handle("the transaction has ended", is_shared=False)
        self._files: list[tuple[IO[Any], RawFile]] = []
        self._is_given_up = False
        weakref.finalize(self, self._handle.close, _rollback, True)
        xid = c_uint64()
        deadline = time.monotonic() + timeout

        def is_overdue() -> bool:
            return timeout > 0 and time.monotonic() > deadline

        with until(is_overdue):
            status = root.handle.call(_begin, self._handle.pointer, xid)
        if status == Status.INTERRUPTED and is_overdue():
            raise Error(
                "another process holds the store's lock, and may be stopped", Status.NOT_READY
            )
        check(status)
        self.xid = xid.value
        if self._timeout_ms:
            check(self._handle.call(_set_timeout, self._timeout_ms))
        if encoded_label:
            try:
                check(self._handle.call(_set_label, encoded_label))
            except BaseException:
                self._abort()
                raise

    def __repr__(self) -> str:
        return f"<rescind.Transaction {self.xid}, {'open' if self._handle.is_open else 'ended'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and self.outcome is None and not self._is_given_up:
                self.commit()
        finally:
            self._abort()
        if kind is None:
            self._check_known()
            if self.outcome == "rolled back" and not self._is_given_up:
                cause = "its store was closed, or its commit failed"
                raise Error(f"the transaction was rolled back: {cause}", Status.STATE)

    @property
    def outcome(self) -> Outcome | None:
        """How the transaction ended; None while it is open. "unknown" follows a failed sync."""
        endings = self._handle.endings.copy()
        commit, prepare = endings.get("commit"), endings.get("prepare")
        if Status.OUTCOME_UNKNOWN in (commit, prepare):
            return "unknown"
        if commit == Status.OK:
            return "committed"
        if prepare == Status.OK:
            return "prepared"
        return "rolled back" if commit is not None or "close" in endings else None

    def _do(self, operation: Operation) -> None:
        self._run([operation])

    def _run(self, operations: list[Operation]) -> None:
        self._flush()
        self._apply(operations)

    def _apply(self, operations: list[Operation]) -> None:
        raw = (RawOperation * len(operations))(*(operation.raw for operation in operations))
        status = self._handle.call(_apply, raw, len(raw))
        for operation in operations:
            operation.release()
        check(status, lambda at: operations[at].paths if at < len(operations) else ())

    @contextlib.contextmanager
    def batch(self) -> Iterator[Batch]:
        """Gathers operations, and runs them when the block ends: all or none, sharing syncs."""
        batch = Batch()
        yield batch
        self._run(batch._take())

    @contextlib.contextmanager
    def stage(self, path: Path) -> Iterator[pathlib.Path]:
        """Gives an empty directory that any program may fill. It becomes `path` as the block ends.

        That is one step, so no reader meets a missing or mixed tree. A rollback always swaps the
        old tree back, and `Store.kept` lists what other programs had made or changed in the new.
        After an exception in the block, `path` is as it was.
        """
        staged = self._stage(_stage, path)
        yield staged
        self._do(publishing(staged, path))

    @contextlib.contextmanager
    def replacing(self, path: Path) -> Iterator[BinaryIO]:
        """`replace`, streamed: gives a real, empty file, which becomes `path` as the block ends."""
        staged = self._stage(_stage_file, path)
        try:
            with open(staged, "r+b") as file:
                yield file
        except Exception:
            # Only to give the space back early: what is left goes when the transaction ends.
            with contextlib.suppress(OSError):
                staged.unlink()
            raise
        self._do(publishing(staged, path))

    def _stage(self, call: Callable[..., int], path: Path) -> pathlib.Path:
        self._flush()
        staged = ctypes.create_string_buffer(len(self._root.path) + 128)
        check(self._handle.call(call, c_string(path), staged, len(staged)), lambda _: (path,))
        return pathlib.Path(os.fsdecode(staged.value))

    def own_new_files(self) -> None:
        """From now on, a rollback deletes new and replaced files whoever has written to them."""
        check(self._handle.call(_own_new_files))

    def read_bytes(self, path: Path) -> bytes:
        """Reads a file, which no other transaction can then change, or make, until this ends."""
        self._do(locking(path))
        with self._root.reading(path) as real, open(real, "rb") as file:
            return file.read()

    def read_text(self, path: Path, encoding: str = "utf-8") -> str:
        return io.TextIOWrapper(io.BytesIO(self.read_bytes(path)), encoding).read()

    def makedirs(self, path: Path, mode: int = 0o755, exist_ok: bool = False) -> None:
        """Like `os.makedirs`: `mode` is for the last directory."""
        with self._all_or_nothing():
            levels = [os.fsencode(path)]
            while (parent := os.path.dirname(levels[-1].rstrip(b"/"))).strip(b"/"):
                levels.append(parent)

            def make(target: Operations[None], level: int) -> None:
                target.mkdir(levels[level] if level else path, 0o777 if level else mode)

            # The levels below `missing` lack a parent, and those from `there` up exist.
            missing, there, level = 0, len(levels), 0
            while missing < there:
                try:
                    make(self, level)
                except FileNotFoundError:
                    if level + 1 == there:
                        raise
                    missing = level + 1
                except FileExistsError:
                    if not level and not (exist_ok and os.path.isdir(self._root.settled(path))):
                        raise
                    # Another transaction may have made it since its child was tried.
                    missing, there = (0 if missing == level else missing), level
                else:
                    missing, there = 0, level
                    # One batch follows the path once. A dot names a directory that is there.
                    with self.batch() as batch:
                        while there and not _is_dotted(levels[there - 1]):
                            there -= 1
                            make(batch, there)
                level = (missing + there) // 2

    def open(
        self,
        path: Path,
        mode: str = "w",
        *,
        encoding: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """A file object for writing, in mode "w", "x" or "a", with "b" for bytes.

        Text is UTF-8 unless `encoding` says otherwise. What it has buffered is written before the
        transaction's next operation, and it is closed when the transaction ends.
        """
        how = mode.replace("b" if "b" in mode else "t", "", 1)
        if how not in ("w", "x", "a"):
            raise ValueError(f'mode must be "w", "x" or "a", with "b" or "t", not {mode!r}')
        if "b" in mode and (encoding or newline):
            raise ValueError("a binary file takes no encoding or newline")
        with self._all_or_nothing():
            # Whether the file exists may change during a wait.
            if self._timeout_ms and how != "x":
                self._do(locking(path))
            absolute = self._root.settled(path, follow=how != "x")
            if how == "x":
                self.create(path, mode=DEFAULT_MODE)
            elif not os.path.exists(absolute):
                self.replace(path, b"")
            elif how == "w":
                self.truncate(path, 0)
            else:
                self.write(path, 0, b"")
            raw = RawFile(Direct(self._apply), os.path.realpath(absolute), appends=how == "a")
            buffered = io.BufferedWriter(raw, 1 << 16)
            file: IO[Any] = (
                buffered
                if "b" in mode
                else io.TextIOWrapper(buffered, encoding or "utf-8", newline=newline)
            )
        self._files.append((file, raw))
        return file

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        start = self.savepoint()
        try:
            yield
        except BaseException:
            self.rollback_to(start)
            raise

    def _flush(self) -> None:
        self._files = [(file, raw) for file, raw in self._files if not raw.closed]
        for file, _ in self._files:
            file.flush()

    def _drop_files(self) -> None:
        """Closes the files, without writing what they have buffered."""
        files, self._files = self._files, []
        for _, raw in files:
            raw.close()

    def savepoint(self) -> Savepoint:
        self._flush()
        position = c_uint64()
        check(self._handle.call(_savepoint, position))
        return Savepoint(self.xid, position.value)

    def rollback_to(self, savepoint: Savepoint) -> None:
        """Undoes everything since the savepoint."""
        if not isinstance(savepoint, Savepoint):
            raise TypeError(f"savepoint must be a Savepoint, not {type(savepoint).__name__}")
        if savepoint._xid != self.xid:
            raise ValueError("the savepoint is another transaction's")
        for file, raw in self._files:
            # All that is buffered came after the savepoint: it is written and undone, or dropped.
            try:
                file.flush()
            except (OSError, Error, ValueError):
                raw.close()
        check(self._handle.call(_rollback_to, u64(savepoint._position, "savepoint")))

    def commit(self) -> None:
        """After any error but that of an unknown outcome, the transaction is rolled back."""
        try:
            self._flush()
            check(self._handle.end("commit", _commit))
        except (OSError, Error):
            self._abort()
            raise
        self._drop_files()

    def rollback(self, wait: bool = True) -> None:
        """Aborts. Without `wait` it returns in constant time, and paths are right once settled.

        Rolling back a second time does nothing.
        """
        if self._handle.is_open:
            self._handle.check_process()
        self._is_given_up = True
        self._abort(bool(wait))
        self._check_known()
        if self.outcome in ("committed", "prepared"):
            raise Error(f"the transaction has ended: it is {self.outcome}", Status.STATE)

    def prepare(self, gid: str) -> None:
        """Ends this object's part, and leaves the decision to whoever names `gid`.

        After any error but that of an unknown outcome, the transaction goes on.
        """
        self._flush()
        name = gid_bytes(gid)
        try:
            check(self._handle.end("prepare", _prepare, name, len(name), only_if_ok=True))
        finally:
            if self.outcome:
                self._abort()

    def _check_known(self) -> None:
        if self.outcome == "unknown":
            message = "a sync failed, so the transaction's outcome is unknown; reopen the store"
            raise Error(message, Status.OUTCOME_UNKNOWN)

    def _abort(self, wait: bool = True) -> None:
        """Frees the handle, and so rolls back, unless the transaction has already ended."""
        try:
            status = self._handle.close(_rollback, wait)
            # A prepare that may have succeeded leaves a handle with nothing to roll back.
            if self.outcome != "unknown":
                check(status)
        finally:
            # Last, or another thread could commit without what the files had buffered.
            self._drop_files()

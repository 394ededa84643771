"""A C handle of the store that is freed exactly once, and the errors of calls on it."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from itertools import starmap
from typing import Any, TypeAlias

from rescind._native import Conflict, Error, Status, exception, function

Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"


class _Failure(ctypes.Structure):
    _fields_ = (
        ("status", c_int32),
        ("system_error", c_int32),
        ("message", c_char_p),
        ("path", c_char_p),
        ("offset", c_uint64),
        ("owner", c_uint64),
        ("operation", c_size_t),
    )


_last_error = function("last_error", returns=ctypes.POINTER(_Failure))
# OSError shows the path and the number by itself.
_PATH_AND_NUMBER = re.compile(r'^"(?:[^"\\]|\\.)*": | \(os error \d+\)$')


def c_string(text: Path, name: str = "path") -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{name} holds a zero byte")
    return encoded


def check(status: int, paths_of: Callable[[int], tuple[Path, ...]] = lambda _: ()) -> None:
    """Raises this thread's last failure. `paths_of` gives an operation's paths as passed."""
    if not status:
        return
    failure = _last_error().contents
    message = failure.message.decode()
    path = None if failure.path is None else os.fsdecode(failure.path)
    if status == Status.UNRESTORED:
        message += "; remove the cause and drain, or keep what is there with Store.abandon"
    if status == Status.IO:
        given: list[str | bytes | None] = [os.fspath(each) for each in paths_of(failure.operation)]
        first, second = [*(given or [path]), None][:2]
        raise OSError(failure.system_error, _PATH_AND_NUMBER.sub("", message), first, None, second)
    error = exception(status, message)
    if isinstance(error, Error):
        error.path, error.offset = path, None if failure.offset == 2**64 - 1 else failure.offset
    if isinstance(error, Conflict):
        error.owner = failure.owner
    raise error


class Handle:
    """Safe under threads, `fork` and KeyboardInterrupt, which may come between two bytecodes."""

    def __init__(self, ended: str, *, is_shared: bool) -> None:
        self.pointer = c_void_p()
        self._ended = ended
        self._process = os.getpid()
        # Calls on a shared handle run together, each under its own thread's lock.
        self._key: Callable[[], int] = threading.get_ident if is_shared else int
        self._locks: dict[int, threading.RLock] = {}
        self._is_closing = False
        self._freed_by: list[int] = []
        self._freed_if_ok: list[int] = []

    @property
    def is_forked(self) -> bool:
        return self._process != os.getpid()

    @property
    def is_open(self) -> bool:
        return bool(self.pointer) and not self._freed_by and Status.OK not in self._freed_if_ok

    def _lock(self) -> threading.RLock:
        if self.is_forked:
            raise Error("the store was opened before a fork; open it again", Status.FORKED)
        return self._locks.setdefault(self._key(), threading.RLock())

    def _check_open(self) -> None:
        if self._is_closing or not self.is_open:
            raise Error(self._ended, Status.STATE)

    def call(self, call: Callable[..., int], *arguments: Any) -> int:
        with self._lock():
            self._check_open()
            return call(self.pointer, *arguments)

    def end(self, call: Callable[..., int], *arguments: Any, only_if_ok: bool = False) -> int:
        """Makes a call that frees the handle."""
        with self._lock():
            self._check_open()
            return self._free(call, arguments, self._freed_if_ok if only_if_ok else self._freed_by)

    def close(self, call: Callable[..., int], *arguments: Any) -> int:
        """Frees the handle if it is still this process's to free, once other threads' calls end."""
        if self.is_forked:
            return Status.OK
        self._is_closing = True
        for lock in list(self._locks.values()):
            with lock:
                pass
        with self._locks.setdefault(0, threading.RLock()):
            return self._free(call, arguments, self._freed_by) if self.is_open else Status.OK

    def _free(self, call: Callable[..., int], arguments: tuple[Any, ...], note: list[int]) -> int:
        # No bytecode runs between the call and the note of it, so no interrupt can part them.
        note.extend(starmap(call, [(self.pointer, *arguments)]))
        return note[-1]

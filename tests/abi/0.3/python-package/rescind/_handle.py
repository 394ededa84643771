"""A C handle of the store that is freed exactly once, and the errors of calls on it."""

from __future__ import annotations

import ctypes
import operator
import os
import re
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from itertools import chain, compress, starmap
from typing import Any, TypeAlias

from rescind._native import Conflict, Error, Status, exception, function
from rescind._waiting import interruptibly, is_in_a_wait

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
        remedy = "remove the cause and drain"
        if "--set-aside" in message:
            remedy = "in Python call rescind.open(root, wait=False).drain(set_aside=True)"
        message += f"; {remedy}, or keep what is there with Store.abandon"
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
    """Safe under threads, `fork`, signal handlers and finalisers.

    1. A lock keeps other threads from freeing the handle during a call.
    2. A signal handler gets past that lock, but runs only between two bytecodes. So the last check,
       the call and the note of its status are one step, which has none.
    3. A finaliser may run even within that step, wherever ctypes allocates. It cannot free the
       handle there: its `close` is put off until the step is over. So may a signal handler, while
       the call waits.
    """

    def __init__(self, ended: str, *, is_shared: bool) -> None:
        self.pointer = c_void_p()
        # The last status of each call that may free the handle, by name.
        self.endings: dict[str, int] = {}
        self._ended, self._is_shared = ended, is_shared
        self._process = os.getpid()
        # Calls on a shared handle run together, each under its own thread's lock.
        self._key: Callable[[], int] = threading.get_ident if is_shared else int
        self._locks: dict[int, threading.RLock] = {}
        self._is_closing = False
        self._free_only_if_ok: set[str] = set()
        # For each step that is under way: its thread, and the name of its ending if it is one.
        self._steps: set[tuple[int, str | None, object]] = set()
        self._put_off: dict[int, tuple[Any, ...]] = {}

    @property
    def is_forked(self) -> bool:
        return self._process != os.getpid()

    @property
    def is_open(self) -> bool:
        return bool(self.pointer) and all(
            status != Status.OK and name in self._free_only_if_ok
            for name, status in self.endings.copy().items()
        )

    def check_process(self) -> None:
        if self.is_forked:
            raise Error("the store was opened before a fork; open it again", Status.FORKED)

    def call(self, call: Callable[..., int], *arguments: Any) -> int:
        return self._use(None, call, arguments)

    def end(
        self, name: str, call: Callable[..., int], *arguments: Any, only_if_ok: bool = False
    ) -> int:
        """Makes a call that frees the handle, and notes its status in `endings`."""
        if only_if_ok:
            self._free_only_if_ok.add(name)
        return self._use(name, call, arguments)

    def close(self, call: Callable[..., int], *arguments: Any) -> int:
        """Frees the handle if it is still this process's to free, once other threads' calls end."""
        if self.is_forked:
            return Status.OK
        self._is_closing = True
        if self._interrupted_steps():
            self._put_off[threading.get_ident()] = (call, *arguments)
            return Status.OK
        for lock in list(self._locks.values()):
            with lock:
                pass
        with self._locks.setdefault(0, threading.RLock()):
            status = self._step_if_open("close", call, arguments)
        return Status.OK if status is None else status

    def _interrupted_steps(self) -> list[str | None]:
        """The steps that this thread is in the middle of: none, unless this is a finaliser."""
        thread = threading.get_ident()
        return [ending for owner, ending, _ in self._steps.copy() if owner == thread]

    def _use(self, ending: str | None, call: Callable[..., int], arguments: tuple[Any, ...]) -> int:
        self.check_process()
        interrupted = self._interrupted_steps() if self._steps else []
        if interrupted and (ending or any(interrupted) or (is_in_a_wait() and not self._is_shared)):
            cause = "a finaliser or a signal handler cannot do this in the middle of another call"
            raise Error(cause, Status.STATE)
        try:
            with self._locks.setdefault(self._key(), threading.RLock()):
                status = None if self._is_closing else self._step_if_open(ending, call, arguments)
        finally:
            if self._put_off and (closing := self._put_off.pop(threading.get_ident(), None)):
                self.close(*closing)
        if status is None or (status == Status.INTERRUPTED and self._is_closing):
            raise Error(self._ended, Status.STATE)
        return status

    def _step_if_open(
        self, ending: str | None, call: Callable[..., int], arguments: tuple[Any, ...]
    ) -> int | None:
        # A close waits for the transaction's call, which may be waiting for ever.
        gives_way = not (ending or self._is_shared)
        return interruptibly(
            lambda: self._step(ending, call, arguments), lambda: gives_way and self._is_closing
        )

    def _step(
        self, ending: str | None, call: Callable[..., int], arguments: tuple[Any, ...]
    ) -> int | None:
        step = (threading.get_ident(), ending, object())
        statuses: list[int] = []
        while not statuses:
            seen = self.endings.copy()
            if not self.pointer or (seen and not self.is_open):
                return None
            # These iterators are lazy and written in C: `list` runs them all with no bytecode.
            is_as_seen = map(operator.eq, [self.endings], [seen])
            made = starmap(call, compress([(self.pointer, *arguments)], is_as_seen))
            parts = chain(
                map(self._steps.add, [step]),
                map(statuses.append, made),
                map(self.endings.__setitem__, [ending], statuses) if ending else (),
                map(self._steps.discard, [step]),
            )
            try:
                list(parts)
            finally:
                self._steps.discard(step)
        return statuses[0]

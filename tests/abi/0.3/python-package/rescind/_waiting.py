"""Ending the library's waits: on an exception from a signal handler, a cancel, or a close."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from ctypes import c_bool, c_void_p
from typing import TypeVar

from rescind._native import function

_Result = TypeVar("_Result")

# The library also passes the transaction in the way, which is of no use here.
_Interrupt = ctypes.CFUNCTYPE(c_bool, c_void_p)
_set_interrupt = function("set_interrupt", c_void_p, c_void_p, returns=None)


class _Waiter:
    """One thread's answers to the library, which asks every few milliseconds while it waits."""

    def __init__(self) -> None:
        self.reasons: list[Callable[[], bool]] = []
        self.installed: object = None
        self.start()

    def install(self, interrupt: object) -> None:
        self.installed = interrupt
        _set_interrupt(interrupt, None)

    def start(self) -> None:
        self.raised: BaseException | None = None
        # Signal handlers run as soon as any Python code does. A function would meet their
        # exception before it reached its `try`; a generator is resumed inside one.
        self.answers = self._answer()
        next(self.answers)
        self.interrupt = _Interrupt(self.answers.send)

    def _answer(self) -> Generator[bool, object, None]:
        while True:
            try:
                while True:
                    yield self.raised is not None or any(reason() for reason in self.reasons)
            except GeneratorExit:
                return
            except BaseException as error:
                self.raised = error


class _Thread(threading.local):
    @functools.cached_property
    def waiter(self) -> _Waiter:
        return _Waiter()


_thread = _Thread()


def is_in_a_wait() -> bool:
    """Whether this is a signal handler or a finaliser that has interrupted one."""
    return bool(getattr(_thread.waiter.answers, "gi_running"))  # noqa: B009


@contextlib.contextmanager
def until(reason: Callable[[], bool]) -> Iterator[None]:
    """Has this thread's waits end once `reason` gives true."""
    reasons = _thread.waiter.reasons
    depth = len(reasons)
    try:
        reasons.append(reason)
        yield
    finally:
        del reasons[depth:]


def interruptibly(call: Callable[[], _Result], reason: Callable[[], bool] = bool) -> _Result:
    """Makes a call of the library, and raises whatever a signal handler raised while it waited."""
    waiter, is_nested = _thread.waiter, is_in_a_wait()
    depth, outer = len(waiter.reasons), waiter.installed
    try:
        waiter.reasons.append(reason)
        waiter.install(None if is_nested else waiter.interrupt)
        return call()
    finally:
        waiter.install(outer)
        del waiter.reasons[depth:]
        if outer is None and not is_nested and (error := waiter.raised) is not None:
            # Its traceback holds the generator, and whoever clears that would close it.
            waiter.start()
            raise error

"""Lends Python's pages to the calls that apply undo records."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from rescind._native import Status, View, check
from rescind._structure import SIZE

if TYPE_CHECKING:
    from typing_extensions import Buffer

_Lock = CFUNCTYPE(c_void_p, c_void_p, c_uint64, SIZE)
_Unlock = CFUNCTYPE(None, c_void_p, c_uint64)


class _Callbacks(ctypes.Structure):
    # There is no `undo`. A signal's exception can strike a callback before its first line, and
    # ctypes then returns garbage, which could pass for success. For `lock`, the size stays 0.
    _fields_ = (
        ("context", c_void_p),
        ("locate", c_void_p),
        ("lock", _Lock),
        ("unlock", _Unlock),
        ("undo", c_void_p),
    )


class Progress(ctypes.Structure):
    _fields_ = (("applied", c_size_t), ("stopped_at", c_uint64), ("done", c_bool))


HOST, PROGRESS = POINTER(_Callbacks), POINTER(Progress)


def with_pages(
    call: Callable[[Any], int],
    progress: Progress,
    page: Callable[[int], Buffer],
    unlock: Callable[[int], object] | None,
) -> bool:
    """Runs `call` with a host. True if it stopped at a record of the caller's own kind."""
    failures: list[BaseException] = []
    views: list[View] = []

    def lock_page(_: int, number: int, size: Any) -> int | None:
        if failures:
            return None
        try:
            source = page(number)
            try:
                view = View(source, "a page", writable=True)
            except BaseException:
                unlock_page(0, number)
                raise
            views.append(view)
            size[0] = view.size_bytes
            return view.address
        except BaseException as error:
            failures.append(error)
            return None

    def unlock_page(_: int, number: int) -> None:
        try:
            while views:
                views.pop().__exit__()
            if unlock:
                unlock(number)
        except BaseException as error:
            failures.append(error)

    status = call(_Callbacks(lock=_Lock(lock_page), unlock=_Unlock(unlock_page)))
    if failures:
        raise failures[0]
    if status == Status.UNDO_PENDING:
        return True
    check(status, f"offset {progress.stopped_at}" if progress.stopped_at else "")
    return False

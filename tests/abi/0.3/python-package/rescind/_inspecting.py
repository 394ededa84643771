"""What an operator asks of a store: whose a transaction is, what is stuck, and what is kept."""

from __future__ import annotations

import ctypes
import os
import pathlib
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from rescind._handle import check
from rescind._native import function, u64
from rescind._root import Root

Remedy = Literal["set aside", "abandon", "retry"]

_Item = TypeVar("_Item")
_REMEDIES: dict[int, Remedy] = {1: "set aside", 2: "abandon", 3: "retry"}


class _Details(ctypes.Structure):
    _fields_ = (
        ("size_bytes", c_size_t),
        ("began_ns", c_uint64),
        ("held_bytes", c_uint64),
        ("process", c_uint64),
        ("program", c_char * 16),
        ("label", c_char * 208),
        ("log_bytes", c_uint64),
    )


class _Stuck(ctypes.Structure):
    _fields_ = (("xid", c_uint64), ("path", c_char_p), ("cause", c_char_p), ("remedy", c_uint32))


class _Kept(ctypes.Structure):
    _fields_ = (("path", c_char_p), ("location", c_char_p), ("is_partial", c_bool))


_details = function("store_details", c_void_p, c_uint64, POINTER(_Details))
_stuck = function("store_stuck", c_void_p, POINTER(POINTER(_Stuck)), POINTER(c_size_t))
_kept = function("store_kept", c_void_p, POINTER(POINTER(_Kept)), POINTER(c_size_t))
_placed = function(
    "store_placed", c_void_p, c_uint64, POINTER(POINTER(c_char_p)), POINTER(c_size_t)
)
_free = function("list_free", c_void_p, returns=None)


@dataclass(frozen=True)
class Details:
    """Whose an unfinished transaction is, and the disk that its files take. None is unknown.

    `began` is as `time.time` gives it, and `process` is in that program's own PID namespace.
    `log_bytes` is the log that cannot be reused until it ends.
    """

    program: str | None
    process: int | None
    label: str | None
    began: float | None
    held_bytes: int
    log_bytes: int = 0


@dataclass(frozen=True)
class Stuck:
    """A path, from the root, whose undo has failed.

    The remedy is `drain(set_aside=True)`, `abandon(path)`, or removing the cause and `drain()`.
    """

    xid: int
    path: str
    cause: str
    remedy: Remedy


@dataclass(frozen=True)
class Kept:
    """A file or a tree that undo has set aside, or an original whose undo was abandoned.

    `path` is where it was, from the root, if that is known. `location` is where it is, and is
    absolute. One that `is_partial` holds only overwritten bytes, an attribute, or pages.
    """

    path: str | None
    location: pathlib.Path
    is_partial: bool


def _listed(
    root: Root, call: Callable[..., int], items: Any, convert: Callable[[Any], _Item], *which: int
) -> list[_Item]:
    count = c_size_t()
    try:
        check(root.handle.call(call, *which, items, count))
        return [convert(items[at]) for at in range(count.value)]
    finally:
        _free(items)


def details_of(root: Root, xid: int) -> Details:
    raw = _Details(ctypes.sizeof(_Details))
    check(root.handle.call(_details, u64(xid, "xid"), raw))
    program, label = os.fsdecode(raw.program) or None, os.fsdecode(raw.label) or None
    began = raw.began_ns / 1e9 or None
    return Details(program, raw.process or None, label, began, raw.held_bytes, raw.log_bytes)


def stuck_in(root: Root) -> list[Stuck]:
    def convert(raw: _Stuck) -> Stuck:
        return Stuck(raw.xid, os.fsdecode(raw.path), raw.cause.decode(), _REMEDIES[raw.remedy])

    return _listed(root, _stuck, POINTER(_Stuck)(), convert)


def kept_in(root: Root) -> list[Kept]:
    def convert(raw: _Kept) -> Kept:
        location = pathlib.Path(os.fsdecode(os.path.join(root.path, raw.location)))
        return Kept(os.fsdecode(raw.path) or None, location, raw.is_partial)

    return _listed(root, _kept, POINTER(_Kept)(), convert)


def placed_by(root: Root, xid: int) -> list[bytes]:
    """The paths at which an unfinished transaction has put something."""
    return _listed(root, _placed, POINTER(c_char_p)(), bytes, xid)

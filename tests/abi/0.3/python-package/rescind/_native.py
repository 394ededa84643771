"""The C library, and the conversions that keep a Python mistake from reaching it."""

from __future__ import annotations

import ctypes
import mmap
import operator
import os
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Status(IntEnum):
    """The RESCIND_ERR_* values of the C header."""

    OK = 0
    ARGUMENT = 1
    MISALIGNED = 2
    TOO_SMALL = 3
    LIMIT = 4
    FULL = 5
    MAGIC = 6
    VERSION = 7
    DAMAGED = 8
    MISMATCH = 9
    NOT_FOUND = 10
    DUPLICATE_XID = 11
    DUPLICATE_GID = 12
    GID_TOO_LONG = 13
    STATE = 14
    CONFLICT = 15
    UNDO_PENDING = 16
    NOT_READY = 17
    IO = 18
    OUTCOME_UNKNOWN = 19
    REOPEN_NEEDED = 20
    UNVOUCHED = 21
    UNRESTORED = 22
    OUTSIDE_ROOT = 23
    IRREVERSIBLE = 24
    UNSUPPORTED = 25
    FORKED = 26
    INTERNAL = 27
    DEADLOCK = 28
    INTERRUPTED = 29
    HOST = 30


class Error(Exception):
    """A failure that is neither a bad argument nor a system call's.

    `status` says which. `path` and `offset` give its place, where it has one.
    """

    __module__ = "rescind"
    path: str | None = None
    offset: int | None = None

    def __init__(self, message: str, status: Status = Status.INTERNAL) -> None:
        super().__init__(message)
        self.status = status


class Conflict(Error):
    """Another transaction owns the key. In a store, `owner` is its xid.

    Its status is DEADLOCK if the owner waits for this transaction, which should then roll back.
    """

    __module__ = "rescind"
    owner: int | None = None

    def __init__(self, message: str, status: Status = Status.CONFLICT) -> None:
        super().__init__(message, status)


class OutsideRoot(Error, ValueError):
    """The path leads outside the store's root, or into `.rescind`."""

    __module__ = "rescind"

    def __init__(self, message: str, status: Status = Status.OUTSIDE_ROOT) -> None:
        super().__init__(message, status)


def _load() -> ctypes.CDLL:
    path = os.environ.get("RESCIND_LIBRARY") or str(Path(__file__).with_name("librescind.so.0"))
    try:
        return ctypes.CDLL(path, use_errno=True)
    except OSError as error:
        advice = "install the package with pip, or set RESCIND_LIBRARY to the library's path"
        raise ImportError(f"cannot load the rescind library ({error}): {advice}") from error


library = _load()


def function(name: str, *arguments: Any, returns: Any = ctypes.c_int32) -> Callable[..., Any]:
    """Declares `rescind_NAME`, which by default returns a status. A call releases the GIL."""
    declared = library[f"rescind_{name}"]
    declared.argtypes = arguments
    declared.restype = returns
    return declared


_strerror = function("strerror", ctypes.c_int32, returns=ctypes.c_char_p)
version: str = function("version", returns=ctypes.c_char_p)().decode()

_BAD_ARGUMENTS = {
    Status.ARGUMENT,
    Status.MISALIGNED,
    Status.TOO_SMALL,
    Status.LIMIT,
    Status.GID_TOO_LONG,
}
_SUBCLASSES: dict[int, type[Error]] = {
    Status.CONFLICT: Conflict,
    Status.DEADLOCK: Conflict,
    Status.OUTSIDE_ROOT: OutsideRoot,
}


def describe(status: int) -> str:
    """The library's words for a status."""
    return str(_strerror(status).decode())


def exception(status: int, message: str) -> Exception:
    """ValueError where the caller's arguments are at fault, and otherwise an Error."""
    if status in _BAD_ARGUMENTS:
        return ValueError(message)
    return _SUBCLASSES.get(status, Error)(message, Status(status))


def check(status: int, context: str = "") -> None:
    """Raises unless `status` is OK. `context` opens the message."""
    if status:
        raise exception(status, f"{context}: {describe(status)}" if context else describe(status))


def unsigned(value: SupportsIndex, bits: int, name: str) -> int:
    """`value`, refused unless it fits: ctypes would drop its high bits without a word."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} must be between 0 and {(1 << bits) - 1}")
    return number


def u32(value: SupportsIndex, name: str) -> int:
    return unsigned(value, 32, name)


def u64(value: SupportsIndex, name: str) -> int:
    return unsigned(value, 64, name)


MAX_GID_BYTES = 200


def gid_bytes(gid: str) -> bytes:
    if not isinstance(gid, str):
        raise TypeError(f"gid must be a str, not {type(gid).__name__}")
    # One character too many is enough to be refused, however long the rest is.
    return str.encode(gid[: MAX_GID_BYTES + 1], "utf-8", "surrogateescape")


def gid_text(gid: bytes) -> str:
    return gid.decode("utf-8", "surrogateescape")


class Uncopyable:
    """For objects that hold an address: a copy would outlive the memory behind it."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot copy or pickle a {type(self).__name__}")


class _PyBuffer(ctypes.Structure):
    """Py_buffer, which is part of CPython's stable ABI."""

    _fields_ = (
        ("buf", ctypes.c_void_p),
        ("obj", ctypes.c_void_p),
        ("len", ctypes.c_ssize_t),
        ("itemsize", ctypes.c_ssize_t),
        ("readonly", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("format", ctypes.c_void_p),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("suboffsets", ctypes.c_void_p),
        ("internal", ctypes.c_void_p),
    )


_get_buffer = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.py_object, ctypes.POINTER(_PyBuffer), ctypes.c_int
)(("PyObject_GetBuffer", ctypes.pythonapi))
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_PyBuffer))(
    ("PyBuffer_Release", ctypes.pythonapi)
)


class View(Uncopyable):
    """The `address` and `size_bytes` of any contiguous buffer object, which is not copied.

    The object cannot be resized, closed or freed while the view lives. A `with` block ends the
    view at once; otherwise it ends when it is collected.
    """

    def __init__(self, source: Buffer, name: str, *, writable: bool = False) -> None:
        try:
            memory = memoryview(source)
        except TypeError:
            kind = type(source).__name__
            raise TypeError(f"{name} must be a bytes-like object, not {kind}") from None
        if not memory.c_contiguous:
            memory.release()
            raise ValueError(f"{name} must be contiguous")
        if writable and memory.readonly:
            memory.release()
            raise TypeError(f"{name} must be writable")
        # ctypes' own from_buffer refuses read-only objects. The memoryview keeps the address valid.
        buffer = _PyBuffer()
        _get_buffer(memory, buffer, 0)
        self.address: int = buffer.buf or 0
        self.size_bytes: int = buffer.len
        _release_buffer(buffer)
        self._memory = memory

    def to_bytes(self) -> bytes:
        return self._memory.tobytes()

    def __enter__(self) -> View:
        return self

    def __exit__(self, *_: object) -> None:
        self.address = self.size_bytes = 0
        self._memory.release()


def aligned_memory(size_bytes: int) -> View:
    """Zeroed private memory, aligned to RESCIND_ALIGNMENT, that lives as long as the view."""
    try:
        pages = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size_bytes} bytes") from error
    return View(pages, "memory", writable=True)

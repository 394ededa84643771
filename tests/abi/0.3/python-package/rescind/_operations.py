"""The file operations, written once for transactions, batches and their asyncio forms."""

from __future__ import annotations

import ctypes
import operator
from abc import ABC, abstractmethod
from ctypes import c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import TYPE_CHECKING, Generic, TypeVar

from rescind._handle import Path, c_string
from rescind._native import Uncopyable, View, u32, unsigned

if TYPE_CHECKING:
    from typing_extensions import Buffer

Result = TypeVar("Result")

Kind = IntEnum(
    "Kind",
    "CREATE REPLACE WRITE TRUNCATE CHMOD CHOWN RENAME UNLINK MKDIR RMDIR "
    "SYMLINK LINK SETXATTR REMOVEXATTR LOCK RMTREE PUBLISH",
)
# What the built-in `open` would give a new file.
DEFAULT_MODE = 2**32 - 1


class RawOperation(ctypes.Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("mode", c_uint32),
        ("path", c_char_p),
        ("other", c_char_p),
        ("data", c_void_p),
        ("data_bytes", c_size_t),
        ("offset", c_uint64),
        ("uid", c_uint32),
        ("gid", c_uint32),
    )


class Operation:
    """An operation with checked arguments, and all that its C form points to."""

    def __init__(
        self, kind: Kind, path: Path, other: Path = b"", data: Buffer = b"", **numbers: int
    ) -> None:
        names_two = kind in (Kind.RENAME, Kind.SYMLINK, Kind.LINK)
        self.paths: tuple[Path, ...] = (other, path) if names_two else (path,)
        self.raw = RawOperation(kind=kind, path=c_string(path), **numbers)
        self.raw.other = c_string(other, "path" if names_two else "name")
        self._point_at(data)

    def _point_at(self, data: Buffer) -> None:
        self._data = View(data, "data")
        self.raw.data, self.raw.data_bytes = self._data.address, self._data.size_bytes

    def copy_data(self) -> None:
        """For an operation that runs later, when the caller may have reused its buffer."""
        with self._data as data:
            self._point_at(data.to_bytes())

    def release(self) -> None:
        """Lets the caller resize its buffer, even while a traceback refers to this."""
        self._data.__exit__()


def locking(path: Path) -> Operation:
    return Operation(Kind.LOCK, path)


def publishing(staged: Path, path: Path) -> Operation:
    operation = Operation(Kind.PUBLISH, staged)
    operation.paths = (path,)
    return operation


def _id(value: int, name: str) -> int:
    return 2**32 - 1 if operator.index(value) == -1 else u32(value, name)


class Operations(Uncopyable, ABC, Generic[Result]):
    """Each behaves like its namesake in `os`, and raises the same errors."""

    @abstractmethod
    def _do(self, operation: Operation) -> Result: ...

    def create(self, path: Path, data: Buffer = b"", mode: int = 0o644) -> Result:
        """Makes a file that must not exist, with exactly this mode."""
        return self._do(Operation(Kind.CREATE, path, data=data, mode=u32(mode, "mode")))

    def replace(self, path: Path, data: Buffer) -> Result:
        """Gives a file new contents in one step, keeping its mode, owner and attributes.

        A missing file is made. Other hard links to the old file keep the old contents.
        """
        return self._do(Operation(Kind.REPLACE, path, data=data))

    def write(self, path: Path, offset: int, data: Buffer) -> Result:
        """Writes all of `data` into an existing file."""
        return self._do(
            Operation(Kind.WRITE, path, data=data, offset=unsigned(offset, 63, "offset"))
        )

    def truncate(self, path: Path, size: int) -> Result:
        return self._do(Operation(Kind.TRUNCATE, path, offset=unsigned(size, 63, "size")))

    def chmod(self, path: Path, mode: int) -> Result:
        return self._do(Operation(Kind.CHMOD, path, mode=u32(mode, "mode")))

    def chown(self, path: Path, uid: int, gid: int) -> Result:
        """-1 leaves the user or the group as it is."""
        return self._do(Operation(Kind.CHOWN, path, uid=_id(uid, "uid"), gid=_id(gid, "gid")))

    def rename(self, old: Path, new: Path) -> Result:
        """Like `os.replace`."""
        return self._do(Operation(Kind.RENAME, new, old))

    def unlink(self, path: Path) -> Result:
        return self._do(Operation(Kind.UNLINK, path))

    def mkdir(self, path: Path, mode: int = 0o755) -> Result:
        return self._do(Operation(Kind.MKDIR, path, mode=u32(mode, "mode")))

    def rmdir(self, path: Path) -> Result:
        return self._do(Operation(Kind.RMDIR, path))

    def rmtree(self, path: Path) -> Result:
        """Removes a directory and all beneath it, in one move. Links are never followed."""
        return self._do(Operation(Kind.RMTREE, path))

    def symlink(self, target: Path, path: Path) -> Result:
        return self._do(Operation(Kind.SYMLINK, path, target))

    def link(self, existing: Path, path: Path) -> Result:
        return self._do(Operation(Kind.LINK, path, existing))

    def setxattr(self, path: Path, name: str | bytes, value: Buffer) -> Result:
        return self._do(Operation(Kind.SETXATTR, path, name, value))

    def removexattr(self, path: Path, name: str | bytes) -> Result:
        return self._do(Operation(Kind.REMOVEXATTR, path, name))


class Batch(Operations[None]):
    """Operations that are gathered, to run together and share their syncs."""

    def __init__(self) -> None:
        self._gathered: list[Operation] | None = []

    def _do(self, operation: Operation) -> None:
        if self._gathered is None:
            raise ValueError("the batch has already run")
        operation.copy_data()
        self._gathered.append(operation)

    def _take(self) -> list[Operation]:
        gathered, self._gathered = self._gathered, None
        return gathered or []

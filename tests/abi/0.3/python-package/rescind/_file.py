"""A writable file object whose writes are a transaction's."""

from __future__ import annotations

import errno
import io
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from rescind._native import Error, Status
from rescind._operations import Operation, Operations

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Direct(Operations[None]):
    """Reaches a transaction without keeping it alive, and without flushing its files first."""

    def __init__(self, apply: Callable[[list[Operation]], None]) -> None:
        self._apply = weakref.WeakMethod(apply)

    def _do(self, operation: Operation) -> None:
        apply = self._apply()
        if apply is None:
            raise Error("the transaction has ended", Status.STATE)
        apply([operation])


class RawFile(io.RawIOBase):
    """`name` is an absolute path with no links in it."""

    def __init__(self, direct: Direct, name: bytes, *, appends: bool) -> None:
        self._direct, self.name, self._appends = direct, name, appends
        self._opened = os.stat(name)
        self._offset = self._opened.st_size

    def _stat(self) -> os.stat_result:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        now = os.stat(self.name)
        if not os.path.samestat(now, self._opened):
            raise OSError(errno.ESTALE, "the file was replaced while it was open", self.name)
        return now

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Buffer, /) -> int:
        size_bytes, count = self._stat().st_size, memoryview(data).nbytes
        offset = size_bytes if self._appends else self._offset
        self._direct.write(self.name, offset, data)
        self._offset = offset + count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_END:
            offset += self._stat().st_size
        elif whence == os.SEEK_CUR:
            offset += self._offset
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._offset = offset
        return offset

    def truncate(self, size: int | None = None, /) -> int:
        self._stat()
        size = self._offset if size is None else size
        self._direct.truncate(self.name, size)
        return size

"""System calls that `os` lacks, and making directories durably."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_STATX_BASIC_STATS_AND_BTIME = 0xFFF
# Of `struct statx`: links, mode, inode, size, and the times of birth and of modification.
_STATX = struct.Struct("=16xI8xH2xQQ32xqI4x16xqI4x128x")


class Facts(NamedTuple):
    """`born_ns` is 0 on a file system that does not keep it."""

    links: int
    mode: int
    inode: int
    size_bytes: int
    born_ns: int
    modified_ns: int


def _check(result: int, path: bytes) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), os.fsdecode(path))


def facts_of(path: bytes) -> Facts:
    """Opens nothing, and follows no link at the end of the path."""
    raw = ctypes.create_string_buffer(_STATX.size)
    _check(
        _libc.statx(_AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, _STATX_BASIC_STATS_AND_BTIME, raw), path
    )
    *plain, born, born_ns, modified, modified_ns = _STATX.unpack(raw)
    return Facts._make([*plain, born * 10**9 + born_ns, modified * 10**9 + modified_ns])


@contextlib.contextmanager
def opened(path: str | bytes) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: str | bytes) -> None:
    with opened(path) as descriptor:
        os.fsync(descriptor)


def sync_file_system(path: bytes) -> None:
    with opened(path) as descriptor:
        _check(_libc.syncfs(descriptor), path)


def make_directories(path: str, mode: int | None = None) -> None:
    """Makes and syncs those that are missing. Each gets exactly `mode`, if there is one."""
    if os.path.isdir(path):
        return
    above = os.path.dirname(path)
    make_directories(above, mode)
    try:
        os.makedirs(path, 0o777 if mode is None else mode, exist_ok=True)
    except FileExistsError:
        raise FileExistsError(f"{path} exists and is not a directory.") from None
    if mode is not None:
        os.chmod(path, mode | os.stat(path).st_mode & stat.S_ISGID)
    sync(above)


@contextlib.contextmanager
def acting_as(owner: os.stat_result | None) -> Iterator[None]:
    """Has this thread, if it is root's, use files as their owner would."""
    if owner is None or os.geteuid() != 0 or owner.st_uid == 0:
        yield
        return
    group, user = _libc.setfsgid(owner.st_gid), _libc.setfsuid(owner.st_uid)
    try:
        yield
    finally:
        _libc.setfsuid(user)
        _libc.setfsgid(group)


def real_path(path: bytes) -> bytes:
    """As `os.path.realpath`, but the kernel does the walking, which is several times faster."""
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return os.path.realpath(path)
    try:
        return os.readlink(b"/proc/self/fd/%d" % descriptor)
    finally:
        os.close(descriptor)

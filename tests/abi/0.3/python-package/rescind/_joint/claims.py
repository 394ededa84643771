"""A claim is an empty file in the store, which the owner of a joint transaction keeps locked.

One that is not locked has work left, so a single listing says whether there is anything to recover.
Its name is `rows:XID:TOKEN`, until the commit makes that the GID, `rows:XID:TOKEN:STORE:PLACE`.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import weakref
from typing import NamedTuple

from rescind._system import facts_of

PREFIX = "rows:"


class Gid(NamedTuple):
    """`store` and `place` say which store and which database it belongs to, and no copy of them."""

    xid: int
    token: str
    store: str
    place: str

    def __str__(self) -> str:
        return PREFIX + ":".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Gid | None:
        parts = text.split(":")
        if not text.startswith(PREFIX) or len(parts) != 5 or not parts[1].isdecimal():
            return None
        return cls(int(parts[1]), *parts[2:])


def _path(home: bytes, name: str) -> bytes:
    return b"%b/%b" % (home, os.fsencode(name))


def names_in(home: bytes) -> list[str]:
    return [name for name in os.listdir(os.fsdecode(home)) if name.startswith(PREFIX)]


def _create(path: bytes) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o644)
    # The store's user must be able to take over from root, whatever root's umask.
    os.fchmod(descriptor, 0o644)
    return descriptor


def restore(home: bytes, gid: str) -> None:
    """Makes again a claim that a power cut, or a copy, may have lost."""
    with contextlib.suppress(FileExistsError):
        os.close(_create(_path(home, gid)))


class Claim:
    def __init__(self, home: bytes, name: str, descriptor: int) -> None:
        self.home, self.name, self._descriptor = home, name, descriptor
        self.xid = int(name.split(":")[1])
        self.release = weakref.finalize(self, os.close, descriptor)
        _held.add(self)

    @classmethod
    def new(cls, home: bytes, xid: int) -> Claim:
        while True:
            name = f"{PREFIX}{xid}:{secrets.token_hex(12)}"
            claim = cls(home, name, _create(_path(home, name)))
            # Someone may have taken it for a dead owner's.
            if claim._lock():
                return claim

    @classmethod
    def take_over(cls, home: bytes, name: str) -> Claim | None:
        """None if its owner lives, or it is finished."""
        try:
            claim = cls(home, name, os.open(_path(home, name), os.O_RDONLY | os.O_NOFOLLOW))
        except FileNotFoundError:
            return None
        return claim if claim._lock() else None

    def _lock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.lstat(_path(self.home, self.name))
        except (BlockingIOError, FileNotFoundError):
            self.release()
            return False
        return True

    @property
    def gid(self) -> Gid | None:
        return Gid.parse(self.name)

    def gid_for(self, place: str) -> Gid:
        home = facts_of(self.home)
        return Gid(self.xid, self.name.split(":")[2], f"{home.inode:x}-{home.born_ns:x}", place)

    def rename(self, gid: Gid) -> None:
        os.rename(_path(self.home, self.name), _path(self.home, str(gid)))
        self.name = str(gid)

    def finish(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_path(self.home, self.name))
        self.release()


_held: weakref.WeakSet[Claim] = weakref.WeakSet()


def _release_in_child() -> None:
    """A child's copy of the descriptor would keep a dead parent's claim locked."""
    for claim in list(_held):
        claim.release()


os.register_at_fork(after_in_child=_release_in_child)

"""Looking at a running site's files as of one moment."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from django.core.management.base import CommandError
from django.db import connections

from rescind._home import STORE_DIRECTORY
from rescind._inspecting import placed_by
from rescind._joint import barrier, claims, recovery
from rescind._native import Status
from rescind.django import stores
from rescind.django.storage import Storage
from rescind.store import Store

_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 120


class TryAgain(Exception):
    """The work needs something that a paused writer holds."""


def entries(storage: Storage) -> Iterator[os.DirEntry[str]]:
    """All beneath the storage's directory, but for stores and databases. No link is followed."""
    hidden = os.fsdecode(STORE_DIRECTORY)
    # Reading a SQLite database as a file would drop this process's locks on it.
    databases = {
        os.path.realpath(each.settings_dict["NAME"]) + suffix
        for each in connections.all()
        if each.vendor == "sqlite"
        for suffix in ("", "-wal", "-shm", "-journal")
    }
    waiting = [os.path.realpath(storage.location)]
    while waiting:
        try:
            listing = list(os.scandir(waiting.pop()))
        except FileNotFoundError:
            continue
        for entry in listing:
            if entry.name != hidden and entry.path not in databases:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)


def _uncommitted(store: Store) -> set[str]:
    paths: set[str] = set()
    for each in store.unfinished():
        # The files of a transaction in doubt may be committed.
        if each.phase != "prepared":
            with recovery.ignoring(Status.NOT_FOUND):
                placed = placed_by(store._root, each.xid)
                paths.update(os.fsdecode(os.path.join(store._root.path, path)) for path in placed)
    return paths


def while_paused(storage: Storage, work: Callable[[set[str]], _Result]) -> _Result:
    """Calls `work` while no file is placed or committed, with the paths of the uncommitted ones."""
    store, deadline = stores.store_at(storage.location), time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        stores.recover(storage.location, storage.using)
        with barrier.closing(store._root.home) as is_closed:
            deciding = set(filter(claims.Gid.parse, claims.names_in(store._root.home)))
            if is_closed and deciding <= recovery.doubts(store, stores.contact(storage.using)):
                recovery.drain(store)
                try:
                    return work(_uncommitted(store))
                except TryAgain:
                    pass
        time.sleep(random.uniform(0.05, 0.5))
    raise CommandError(
        f"For {_PATIENCE_SECONDS} seconds some commit in {storage.location!r} was always "
        "unfinished. Is the database up, and is there room on the disk?"
    )

"""Uploads that were taken back for want of a row are kept for a week.

A database that was restored in place also lacks the row, and cannot be told from one that aborted.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time

from rescind._inspecting import placed_by
from rescind._system import acting_as, make_directories, sync
from rescind.store import Store

PREFIX = "until-"
_KEPT_SECONDS = 7 * 24 * 3600


def new_name(what: str) -> bytes:
    """For a directory in the store that `remove_if_due` will remove."""
    return f"{PREFIX}{int(time.time()) + _KEPT_SECONDS}-{what}".encode()


def remove_if_due(home: bytes, name: str) -> None:
    if int(name.split("-")[1]) < time.time():
        with acting_as(os.stat(home)):
            shutil.rmtree(os.path.join(os.fsdecode(home), name), ignore_errors=True)


def keep(store: Store, xid: int) -> None:
    """Gives each file that the transaction has placed a second name, durably."""
    root, home = store._root.path, store._root.home
    folder = os.path.join(home, new_name(f"taken-back-{xid}"))
    paths, changed = set(placed_by(store._root, xid)), set()
    with acting_as(os.stat(home)):
        for path in paths:
            placed, kept = os.path.join(root, path), os.path.join(folder, path)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, FileExistsError):
                if stat.S_ISREG(os.lstat(placed).st_mode):
                    make_directories(os.fsdecode(os.path.dirname(kept)), 0o700)
                    changed.add(os.path.dirname(kept))
                    os.link(placed, kept, follow_symlinks=False)
        for directory in changed:
            sync(directory)


def copies_of(store: Store, path: bytes) -> list[bytes]:
    home = store._root.home
    folders = sorted(name for name in os.listdir(home) if b"-taken-back-" in name)
    return list(filter(os.path.isfile, (os.path.join(home, name, path) for name in folders)))

"""Removing files after the commit. A removal names the file's identity, so that it spares a newer
file of that name and is harmless twice."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import stat
from collections.abc import Callable

from rescind._native import Conflict, Error, Status
from rescind._operations import Kind, Operation, locking
from rescind._system import facts_of
from rescind.store import Store

# The identity of each file, by its path from the root.
Removals = dict[bytes, str]

_WAIT_SECONDS = 1.0
_LASTING_ERRORS = (errno.EACCES, errno.EPERM, errno.EXDEV, errno.EBUSY)
_LASTING_STATUSES = (Status.IRREVERSIBLE, Status.OUTSIDE_ROOT)


def identity_of(root: bytes, path: bytes) -> str | None:
    """Starts with the type, as `ls` shows it.

    A file that is written again is another file, unless that may have been under another name.
    """
    try:
        facts = facts_of(os.path.join(root, path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_alone = facts.links == 1 and not stat.S_ISDIR(facts.mode)
    contents = (facts.size_bytes, facts.modified_ns) if is_alone else ()
    numbers = (facts.inode, facts.born_ns, *contents)
    return stat.filemode(facts.mode)[0] + ".".join(f"{number:x}" for number in numbers)


def is_still(root: bytes, path: bytes, identity: str) -> bool:
    """The file may have gained or lost a name since, so only what both identities have counts."""
    now = identity_of(root, path)
    pairs = zip((now or "").split("."), identity.split("."), strict=False)
    return all(first == second for first, second in pairs)


def is_directory(identity: str) -> bool:
    return identity.startswith("d")


def encode(removals: Removals) -> str:
    # Latin-1 gives each byte a character, whatever the locale of the process that reads it.
    return json.dumps({path.decode("latin-1"): identity for path, identity in removals.items()})


def decode(text: str | bytes) -> Removals:
    return {path.encode("latin-1"): identity for path, identity in json.loads(text).items()}


def remove_within(run: Callable[[list[Operation]], None], root: bytes, removals: Removals) -> None:
    """Removes them in an open transaction, which `run` gives batches to."""

    def unchanged(paths: list[bytes]) -> list[bytes]:
        return [path for path in paths if is_still(root, path, removals[path])]

    # A remover that was killed has yet to put its files back. Taking a path waits for that.
    for path in removals:
        if identity_of(root, path) is None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                run([locking(path)])
    # What is in a directory comes before it.
    paths = unchanged(sorted(removals, reverse=True))
    run([locking(path) for path in paths if removals[path].startswith("-")])
    files = unchanged([path for path in paths if not is_directory(removals[path])])
    run([Operation(Kind.UNLINK, path) for path in files])
    for path in paths:
        if is_directory(removals[path]):
            try:
                run([Operation(Kind.RMDIR, path)])
            except Conflict:
                pass  # Someone is putting a file in it.
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                    raise


def remove(store: Store, removals: Removals) -> None:
    """Raises if it is worth trying again. A file that can never be removed is logged, and stays."""
    if not removals:
        return
    try:
        with store.begin(timeout=_WAIT_SECONDS) as transaction:
            remove_within(transaction._run, store._root.path, removals)
    except (OSError, Error) as error:
        if isinstance(error, OSError) and error.errno not in _LASTING_ERRORS:
            raise
        if isinstance(error, Error) and error.status not in _LASTING_STATUSES:
            raise
        if len(removals) == 1:
            logging.getLogger("rescind").error("a deleted file stays on the disk: %s", error)
            return
        for path in sorted(removals, reverse=True):
            remove(store, {path: removals[path]})

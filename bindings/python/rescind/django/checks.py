"""System checks, which say what would go wrong before the first upload does."""

from __future__ import annotations

import os
import pathlib
import re
from collections.abc import Iterator

from django.core.checks import CheckMessage, Error, Warning
from django.db import connections

from rescind._home import has_plain_store, not_private
from rescind.django.storage import Storage, in_use

_MOUNTS = pathlib.Path("/proc/self/mountinfo")
_REMOTE = re.compile(r"nfs\d?|cifs|smb3|9p|afs|ceph|lustre|virtiofs|vboxsf|fuse\.(?!fuse-over).*")


def _file_system(path: str) -> str:
    """The type of the one that holds the path, or would."""
    real, found = pathlib.Path(os.path.realpath(path)), (-1, "")
    for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), mount.split(" ")[4])
        # Of two on one directory, the later covers the earlier.
        if real.is_relative_to(point) and len(point) >= found[0]:
            found = len(point), source.split(" ")[0]
    return found[1]


def _check(storage: Storage) -> Iterator[CheckMessage]:
    location, alias = storage.location, storage.using
    if alias not in connections or connections[alias].vendor not in ("sqlite", "postgresql"):
        yield Error(
            f"The storage in {location!r} follows {alias!r}, "
            "which is not a SQLite or PostgreSQL database in DATABASES.",
            hint="Name one in the storage's option 'using'.",
            id="rescind.E001",
        )
    if _REMOTE.fullmatch(kind := _file_system(location)):
        yield Error(
            f"{location!r} is on {kind}, and rescind needs a local file system.",
            hint="Move it to a local disk, or use FileSystemStorage for it.",
            id="rescind.E002",
        )
    if has_plain_store(os.fsencode(location)):
        message = not_private(os.fsencode(location))
        yield Error(f"{message[0].upper()}{message[1:]}.", id="rescind.E003")
    for above in pathlib.Path(os.path.realpath(location)).parents:
        if has_plain_store(bytes(above)):
            yield Warning(
                f"There is another store in {str(above)!r}, whose undo could change {location!r}.",
                hint="If it is left from a database with vfs=rescind, stop the site, run "
                "`rescind recover` there, and remove its `.rescind`.",
                id="rescind.W001",
            )


def check_storages(**_: object) -> list[CheckMessage]:
    return [message for storage in in_use() for message in _check(storage)]

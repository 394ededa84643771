"""Copies the database and the files as of one moment, while the site runs.

The files are first copied with no pause. Writers then pause while those that have changed since are
given a second name, and the database's snapshot is taken. The rest is copied from those.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from typing import Any

from django.core.files.storage import storages
from django.core.management.base import BaseCommand, CommandError, CommandParser

from rescind._joint import taken_back
from rescind._system import acting_as, make_directories, sync, sync_file_system
from rescind.django import fields, pause, stores
from rescind.django.snapshots import Snapshot
from rescind.django.storage import Storage

_Version = tuple[int, ...]


def _version(found: os.stat_result) -> _Version:
    return found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _take_after(source: str, copy: str) -> None:
    if os.geteuid() == 0:
        found = os.lstat(source)
        os.lchown(copy, found.st_uid, found.st_gid)
    shutil.copystat(source, copy, follow_symlinks=False)


class _Media:
    """The copy of a storage's directory. Paths are those of the originals."""

    def __init__(self, storage: Storage, copy: str, links: str) -> None:
        self._storage, self._directory = storage, fields.directory_of(storage)
        self._copy, self._links = copy, links
        self._copied: dict[str, _Version] = {}
        # What was there in the pause: each file, with its second name if it is yet to be copied.
        self._files: dict[str, str | None] = {}
        self._directories: list[str] = []

    def _in_copy(self, path: str) -> str:
        return os.path.join(self._copy, path.removeprefix(self._directory))

    def _versions(self) -> dict[str, _Version]:
        versions, self._directories = {}, [self._directory]
        for entry in pause.entries(self._storage):
            with contextlib.suppress(FileNotFoundError):
                found = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(found.st_mode):
                    self._directories.append(entry.path)
                elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                    versions[entry.path] = _version(found)
        return versions

    def _copy_file(self, source: str, path: str) -> None:
        copy = self._in_copy(path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        shutil.copyfile(source, copy, follow_symlinks=False)
        _take_after(source, copy)

    def copy_ahead(self) -> None:
        for path, version in self._versions().items():
            self._copied[path] = ()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                self._copy_file(path, path)
                self._copied[path] = version

    def pin(self, uncommitted: set[str]) -> None:
        with acting_as(os.stat(self._links)):
            self._files, links = {}, tempfile.mkdtemp(dir=self._links)
        for number, (path, version) in enumerate(self._versions().items()):
            if path in uncommitted:
                continue
            if self._copied.get(path) == version:
                self._files[path] = None
                continue
            link = os.path.join(links, str(number))
            with contextlib.suppress(FileNotFoundError):
                try:
                    os.link(path, link, follow_symlinks=False)
                except OSError:
                    # It is another user's, or on another file system.
                    shutil.copy2(path, link, follow_symlinks=False)
                self._files[path] = link

    def finish(self) -> int:
        for path in self._copied:
            if self._files.get(path, "gone") is not None:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._in_copy(path))
        wanted = {os.path.normpath(self._in_copy(path)) for path in self._directories}
        for directory, _, _ in os.walk(self._copy, topdown=False):
            if directory not in wanted:
                os.rmdir(directory)
        for path, link in self._files.items():
            if link:
                self._copy_file(link, path)
        for path in reversed(self._directories):
            os.makedirs(self._in_copy(path), exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                _take_after(path, self._in_copy(path))
        return len(self._files)


def _back_up(storage: Storage, folder: str) -> int:
    home = stores.store_at(storage.location)._root.home
    # If this process is killed, the links go when their time is up.
    links = os.fsdecode(os.path.join(home, taken_back.new_name("backup-" + os.urandom(8).hex())))
    with contextlib.ExitStack() as finally_:
        with acting_as(os.stat(home)):
            os.mkdir(links, 0o700)
        finally_.callback(shutil.rmtree, links)
        media = _Media(storage, os.path.join(folder, "media"), links)
        media.copy_ahead()
        snapshot = finally_.enter_context(contextlib.closing(Snapshot(storage.using)))

        def pin(uncommitted: set[str]) -> None:
            media.pin(uncommitted)
            snapshot.take()

        pause.while_paused(storage, pin)
        snapshot.write(os.path.join(folder, "database"))
        return media.finish()


class Command(BaseCommand):
    help = "Copies the database and the files as of one moment, to DEST/database and DEST/media."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("destination", metavar="DEST", help="a new or empty directory")
        parser.add_argument("--storage", default="default", help="which of STORAGES to copy")

    def handle(self, *_: object, **options: Any) -> None:
        name, destination = options["storage"], os.path.realpath(options["destination"])
        storage = storages[name] if name in storages.backends else None
        if not isinstance(storage, Storage):
            raise CommandError(f"STORAGES[{name!r}] is not a rescind.django.Storage.")
        if os.path.join(destination, "").startswith(fields.directory_of(storage)):
            raise CommandError(f"{destination!r} is among the files to copy.")
        try:
            make_directories(os.path.dirname(destination))
            make_directories(destination, 0o700)
            if set(os.listdir(destination)) - {"lost+found"}:
                raise CommandError(f"{destination!r} is not empty.")
            storage._make_directories(storage.location)
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=destination) as folder:
                count = _back_up(storage, folder)
                sync_file_system(os.fsencode(folder))
                # The database comes last, so a backup that has one is whole.
                for part in ("media", "database"):
                    os.rename(os.path.join(folder, part), os.path.join(destination, part))
                    sync(os.fsencode(destination))
        except OSError as error:
            raise CommandError(f"The backup failed: {error}") from error
        if options["verbosity"]:
            self.stdout.write(f"Copied the database and {count} files to {destination!r}.")

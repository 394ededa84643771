"""A `FileSystemStorage` whose saves and deletes are part of the database's transaction."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import locale
import os
import pathlib
import weakref
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.conf import settings
from django.core.exceptions import SuspiciousFileOperation
from django.core.files.base import ContentFile
from django.core.files.move import file_move_safe
from django.core.files.storage import FileSystemStorage
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.deconstruct import deconstructible
from django.utils.module_loading import import_string

from rescind._home import STORE_DIRECTORY, first_owner
from rescind._joint.commit import alone
from rescind._joint.transaction import JointTransaction, NameTaken, open_staged
from rescind._system import acting_as, make_directories
from rescind.django import hooks, rows, stores

_STORE = os.fsdecode(STORE_DIRECTORY)
_MOST_NAMES_TRIED = 100

# Of the save that is under way.
_max_length = contextvars.ContextVar[int | None]("max_length", default=None)
_taken = contextvars.ContextVar[tuple[str, ...]]("taken", default=())

_instances: list[weakref.ref[Storage]] = []


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@deconstructible(path="rescind.django.Storage")
class Storage(FileSystemStorage):
    """`using` is the alias of the database whose transactions it follows.

    With `delete_with_rows`, a file goes when its row is deleted or its field replaced.
    """

    location: str

    def __init__(
        self,
        *arguments: Any,
        using: str = DEFAULT_DB_ALIAS,
        delete_with_rows: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.using, self.delete_with_rows = using, delete_with_rows
        _instances.append(weakref.ref(self, _instances.remove))
        if delete_with_rows:
            rows.watch()

    def _final_path(self, name: str) -> str:
        path = super().path(name)
        if _STORE in path and _STORE in os.path.relpath(path, self.location).split("/"):
            raise SuspiciousFileOperation(f"The path {name!r} leads into {_STORE}.")
        return path

    def _from_root(self, name: str) -> str:
        return self._final_path(name).removeprefix(self.location).lstrip("/")

    def _seen_at(self, name: str) -> str | None:
        """Where the file is for this thread's transaction; None if that has deleted it."""
        final = self._final_path(name)
        joint = hooks.Follower.open_joint(connections[self.using])
        for transaction in joint.transactions.values() if joint else ():
            if (seen := transaction._seen_at(final)) != final:
                return seen
        return final

    def _present(self, name: str) -> str:
        if (path := self._seen_at(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self._final_path(name))
        return path

    def path(self, name: str) -> str:
        return self._seen_at(name) or self._final_path(name)

    def exists(self, name: str) -> bool:
        path = self._seen_at(name)
        return path is not None and os.path.lexists(path)

    def listdir(self, path: str) -> tuple[list[str], list[str]]:
        def shown(names: list[str]) -> list[str]:
            names = [name for name in names if name != _STORE]
            if not hooks.Follower.open_joint(connections[self.using]):
                return names
            return [name for name in names if self._seen_at(os.path.join(path, name))]

        self._present(path)
        directories, files = super().listdir(path)
        return shown(directories), shown(files)

    def size(self, name: str) -> int:
        self._present(name)
        return super().size(name)

    def get_accessed_time(self, name: str) -> datetime:
        self._present(name)
        return super().get_accessed_time(name)

    def get_created_time(self, name: str) -> datetime:
        self._present(name)
        return super().get_created_time(name)

    def get_modified_time(self, name: str) -> datetime:
        self._present(name)
        return super().get_modified_time(name)

    def _open(self, name: str, mode: str = "rb") -> Any:
        # The deleted file is still there, and a rollback will want it as it was.
        if "r" not in mode and self._seen_at(name) is None:
            self._save(name, ContentFile(b""))
            mode = mode.replace("x", "w")
        self._present(name)
        return super()._open(name, mode)  # type: ignore[misc]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[JointTransaction]:
        connection = connections[self.using]
        if hooks.is_in_transaction(connection):
            yield stores.with_working_store(
                self.location, hooks.Follower.of(connection).joint().join
            )
        else:
            stores.recover(self.location, self.using)
            with alone(stores.with_working_store(self.location, JointTransaction)) as transaction:
                yield transaction

    def save(self, name: str | None, content: Any, max_length: int | None = None) -> str:
        with _setting(_max_length, max_length):
            return super().save(name, content, max_length)

    def is_name_available(self, name: str, max_length: int | None = None) -> bool:
        return name not in _taken.get() and super().is_name_available(name, max_length)

    def _save(self, name: str, content: Any) -> str:
        wanted, taken = name, list[str]()
        path = self._from_root(name)
        self._make_directories(os.path.dirname(os.path.join(self.location, path)))
        with self._transaction() as transaction:
            # A rollback must remove an image that was resized in place, too.
            transaction.own_new_files()
            while len(taken) < _MOST_NAMES_TRIED:
                # A subclass that insists on a name means to overwrite it.
                may_replace = self._allow_overwrite or name in taken  # type: ignore[attr-defined]
                try:
                    with transaction._saving(path, may_replace=may_replace) as staged:
                        self._fill(staged, content)
                    return path.replace("\\", "/")
                except NameTaken:
                    taken.append(name)
                with _setting(_taken, tuple(taken)):
                    name = self.get_available_name(wanted, _max_length.get())
                path = self._from_root(name)
            raise FileExistsError(f"Other transactions hold every name tried for {wanted!r}.")

    def _make_directories(self, directory: str) -> None:
        """They are no part of the transaction, or uploads into a new one would conflict."""
        if os.path.isdir(directory):
            return
        if not os.path.isdir(self.location):
            above = next(filter(os.path.exists, pathlib.Path(self.location).parents))
            with acting_as(first_owner(str(above))):
                make_directories(self.location, self.directory_permissions_mode)
        with acting_as(os.stat(stores.store_at(self.location)._root.home)):
            make_directories(directory, self.directory_permissions_mode)

    def _fill(self, staged: pathlib.Path, content: Any) -> None:
        # Root in another user's store must leave the file that user's.
        is_moved = hasattr(content, "temporary_file_path") and staged.stat().st_uid == os.geteuid()
        if is_moved:
            file_move_safe(content.temporary_file_path(), str(staged), allow_overwrite=True)
        with open_staged(staged, os.O_RDONLY if is_moved else os.O_WRONLY) as descriptor:
            if not is_moved:
                with open(descriptor, "wb", closefd=False) as file:
                    for chunk in content.chunks():
                        is_text = isinstance(chunk, str)
                        file.write(
                            chunk.encode(locale.getpreferredencoding()) if is_text else chunk
                        )
            group = os.stat(self.location).st_gid
            if os.fstat(descriptor).st_gid != group:
                with contextlib.suppress(PermissionError):
                    os.fchown(descriptor, -1, group)
            if self.file_permissions_mode is not None:
                os.fchmod(descriptor, self.file_permissions_mode)

    def delete(self, name: str) -> None:
        if not name:
            raise ValueError("The name must be given to delete().")
        final = self._final_path(name)
        if not self.exists(name):
            return
        with contextlib.suppress(FileNotFoundError), self._transaction() as transaction:
            is_directory = os.path.isdir(final) and not os.path.islink(final)
            (transaction.rmdir if is_directory else transaction.unlink)(self._from_root(name))


def configured() -> dict[str, Storage]:
    """By their names in STORAGES."""
    found = {}
    for alias, entry in settings.STORAGES.items():
        # Another backend that cannot be imported is an error only for those who use it.
        with contextlib.suppress(ImportError, KeyError):
            backend = import_string(entry["BACKEND"])
            if isinstance(backend, type) and issubclass(backend, Storage):
                found[alias] = backend(**entry.get("OPTIONS", {}))
    return found


def in_use() -> list[Storage]:
    """One for each directory and database, of those in STORAGES and those that fields have."""
    alive = filter(None, (reference() for reference in _instances.copy()))
    # A storage for static files has no directory unless STATIC_ROOT is set.
    return list({(each.location, each.using): each for each in alive if each.location}.values())

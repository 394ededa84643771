"""This process's open stores, one for each storage's directory."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from django.db import connections

import rescind
from rescind._home import STORE_DIRECTORY
from rescind._joint import recovery
from rescind._joint.database import Contact
from rescind._native import Status

_Result = TypeVar("_Result")

_open: dict[str, tuple[rescind.Store, os.stat_result]] = {}
_opening = threading.Lock()


def _forget_in_child() -> None:
    global _opening
    _open.clear()
    _opening = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)


def _log_of(store: rescind.Store) -> os.stat_result:
    return os.stat(store._root.home + b"/log")


def _current(location: str) -> rescind.Store | None:
    """Tests remove their MEDIA_ROOT, and the store with it. One that is forgotten closes itself."""
    try:
        store, log = _open[location]
        if os.path.samestat(log, _log_of(store)):
            return store
    except KeyError:
        return None
    except (FileNotFoundError, NotADirectoryError):
        pass
    _open.pop(location, None)
    return None


def store_at(location: str) -> rescind.Store:
    """The directory must exist. Two paths to it give the same store."""
    if store := _current(location):
        return store
    with _opening:
        others = filter(None, map(_current, list(_open)))
        real = os.path.realpath(os.fsencode(location))
        store = next((other for other in others if other._root.path == real), None)
        store = store or rescind.open(location, wait=False, private=True)
        _open[location] = store, _log_of(store)
        return store


def existing_store(location: str) -> rescind.Store | None:
    if store := _current(location):
        return store
    has_one = os.path.isdir(os.path.join(os.fsencode(location), STORE_DIRECTORY))
    return store_at(location) if has_one else None


def with_working_store(location: str, begin: Callable[[rescind.Store], _Result]) -> _Result:
    """After a failed sync a store refuses to begin anything, until it has been opened again."""
    store = store_at(location)
    with recovery.ignoring(Status.REOPEN_NEEDED):
        return begin(store)
    for other, (opened, _) in list(_open.items()):
        if opened is store:
            _open.pop(other, None)
    return begin(store_at(location))


def contact(alias: str) -> Contact:
    """A connection outside Django's, which may be in a transaction, or come from a pool."""
    wrapper: Any = connections[alias]
    settings = wrapper.settings_dict

    def connect() -> Any:
        connection = wrapper.Database.connect(**wrapper.get_connection_params())
        if role := settings["OPTIONS"].get("assume_role"):
            connection.cursor().execute("SELECT set_config('role', %s, false)", [role])
            connection.commit()
        return connection

    return Contact(repr([alias, *map(settings.get, ("NAME", "HOST", "PORT"))]), connect)


def _if_working(store: rescind.Store) -> rescind.Store:
    store.begin().rollback()
    return store


def recover(location: str, alias: str) -> None:
    """Finishes what dead processes left. Usually there is nothing, and then it issues no SQL."""
    with recovery.logged(f"opening the store in {location!r} failed"):
        store = existing_store(location)
        if store and not recovery.recover(store, lambda: contact(alias)):
            reopened = with_working_store(location, _if_working)
            if reopened is not store:
                recovery.recover(reopened, lambda: contact(alias))

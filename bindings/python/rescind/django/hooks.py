"""All that relies on Django's private names: it has no hook before a commit, at a rollback or a
savepoint, or between a model's uploads and its UPDATE."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from django.db import Error, models

from rescind._joint.commit import Joint, Savepoints
from rescind._joint.drivers import database_of
from rescind.django import stores

_ATTRIBUTE = "rescind_follower"


def is_in_transaction(connection: Any) -> bool:
    if connection.connection is None:
        return bool(connection.in_atomic_block or not connection.settings_dict["AUTOCOMMIT"])
    return bool(connection.in_atomic_block or not connection.autocommit)


class Follower:
    """Follows the transactions of one of Django's connections."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._forget()
        for name in ("_commit", "_rollback", "_close", "_savepoint", "_savepoint_rollback"):
            own = self._rollback if name == "_close" else getattr(self, name)
            setattr(connection, name, functools.partial(own, getattr(connection, name)))

    @classmethod
    def of(cls, connection: Any) -> Follower:
        if not hasattr(connection, _ATTRIBUTE):
            setattr(connection, _ATTRIBUTE, cls(connection))
        follower: Follower = getattr(connection, _ATTRIBUTE)
        return follower

    @staticmethod
    def open_joint(connection: Any) -> Joint | None:
        follower: Follower | None = getattr(connection, _ATTRIBUTE, None)
        return follower._joint if follower else None

    def _forget(self) -> None:
        self._joint: Joint | None = None
        self._last_work: list[tuple[Callable[[list[Any]], None], Any]] = []
        self._savepoints: dict[str, tuple[Savepoints, int]] = {}

    def joint(self) -> Joint:
        if self._joint is None:
            self._connection.ensure_connection()
            database, alias = database_of(self._connection.connection), self._connection.alias
            self._joint = Joint(database, lambda: stores.contact(alias))
        return self._joint

    def before_commit(self, work: Callable[[list[Any]], None], item: object) -> None:
        """`work` is called once, with those of its items that no rollback has dropped."""
        self._last_work.append((work, item))

    def _commit(self, original: Callable[[], None]) -> None:
        if not (self._joint or self._last_work):
            self._forget()
            original()
            return
        try:
            for work in dict.fromkeys(work for work, _ in self._last_work):
                work([item for other, item in self._last_work if other is work])
            joint = self._joint
            self._forget()
            with self._connection.wrap_database_errors:
                (joint.commit if joint else original)()
        except BaseException:
            # Django does this only after its own errors, and else would keep the `on_commit` hooks.
            self._connection.run_on_commit = []
            with contextlib.suppress(Error):
                self._connection.rollback()
            raise

    def _rollback(self, original: Callable[[], None]) -> None:
        joint = self._joint
        self._forget()
        if joint:
            joint.rollback()
        original()

    def _savepoint(self, original: Callable[[str], None], name: str) -> None:
        original(name)
        files = self._joint.savepoint() if self._joint else {}
        self._savepoints[name] = files, len(self._last_work)

    def _savepoint_rollback(self, original: Callable[[str], None], name: str) -> None:
        original(name)
        # One that is not known came before all work on files.
        files, count = self._savepoints.get(name, ({}, 0))
        del self._last_work[count:]
        if self._joint:
            self._joint.rollback_to(files)


def around_updates(wrap: Callable[[Any, list[Any], Callable[[], Any]], Any]) -> None:
    """`wrap` gets a query for the row, its new (field, value) pairs, and the UPDATE to call."""
    model: Any = models.Model
    original = model._do_update

    @functools.wraps(original)
    def do_update(self: Any, rows: Any, using: str, key: Any, values: Any, *more: Any) -> Any:
        def update() -> Any:
            return original(self, rows, using, key, values, *more)

        pairs = [(field, value) for field, _, value in values]
        return wrap(lambda: rows.filter(pk=key), pairs, update)

    model._do_update = do_update

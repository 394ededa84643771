"""Rows and files in one commit, on a SQLAlchemy `Session`."""

from __future__ import annotations

import sqlite3
import weakref
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from rescind._joint.commit import Joint, Savepoints
from rescind._joint.database import Contact
from rescind._joint.drivers import database_of
from rescind.store import Store
from rescind.transaction import Transaction

__all__ = ["join"]

_JOINED_BINDS = "rescind.binds"


class _Follower:
    """Follows one connection's transactions. Each event comes just before its statement."""

    def __init__(self, connection: Connection) -> None:
        self.joint: Joint | None = None
        self._savepoints: list[Savepoints] = []
        for name in ("commit", "rollback", "savepoint", "rollback_savepoint", "release_savepoint"):
            event.listen(connection, name, getattr(self, f"_{name}"))

    def _take(self) -> Joint | None:
        joint, self.joint, self._savepoints = self.joint, None, []
        return joint

    def _commit(self, connection: Connection) -> None:
        # No event follows a COMMIT that fails, so it is sent from here, and SQLAlchemy's is empty.
        if joint := self._take():
            dialect = connection.dialect
            failure: Any = dialect.loaded_dbapi.Error
            try:
                joint.commit()
            except failure as error:
                is_lost = dialect.is_disconnect(error, connection.connection, None)
                if is_lost:
                    connection.invalidate(error)
                raise DBAPIError.instance(
                    None, None, error, failure, connection_invalidated=is_lost, dialect=dialect
                ) from error

    def _rollback(self, _: Connection) -> None:
        if joint := self._take():
            joint.rollback()

    def _savepoint(self, *_: object) -> None:
        if self.joint:
            self._savepoints.append(self.joint.savepoint())

    def _rollback_savepoint(self, *_: object) -> None:
        if self.joint:
            self.joint.rollback_to(self._savepoints.pop() if self._savepoints else {})

    def _release_savepoint(self, *_: object) -> None:
        del self._savepoints[-1:]


_followers: weakref.WeakKeyDictionary[Connection, _Follower] = weakref.WeakKeyDictionary()


def _contact(engine: Engine) -> Contact:
    # From the pool's recipe and not from the pool, whose last connection this thread may hold.
    def connect() -> Any:
        borrowed = engine.pool.recreate().connect()
        connection = borrowed.dbapi_connection
        borrowed.detach()
        return connection

    return Contact(str(engine.url), connect)


@event.listens_for(Engine, "savepoint")
def _begin_first(connection: Connection, _: object) -> None:
    """`sqlite3` begins no transaction for a savepoint, whose release would then commit the rows."""
    raw = connection.connection.dbapi_connection
    if isinstance(raw, sqlite3.Connection) and not (database := database_of(raw)).is_autocommit:
        database.begin()


def _send_savepoint(session: Session, transaction: SessionTransaction) -> None:
    """A session sends SAVEPOINT only before its next statement, which may be after a file's."""
    if transaction.nested:
        for bind in session.info[_JOINED_BINDS]:
            session.connection({"bind": bind})
    elif transaction.parent is None:
        session.info[_JOINED_BINDS].clear()


def join(
    store: Store,
    session: Session | scoped_session[Any],
    *,
    timeout: float = 0,
    label: str | None = None,
    bind: Engine | None = None,
) -> Transaction:
    """Gives a file transaction that ends as the session's does, and follows its nested ones.

    Until then each call gives the same one. `bind` picks among a session's several databases.
    """
    if isinstance(session, scoped_session):
        session = session()
    if not isinstance(session, Session):
        raise TypeError(f"session must be a blocking Session, not {type(session).__name__}")
    if session.twophase:
        raise ValueError("a session with twophase=True cannot be joined")
    connection = session.connection({"bind": bind})
    database = database_of(connection.connection.dbapi_connection)
    if database.is_autocommit and not database.in_transaction:
        raise ValueError("the connection is in autocommit mode, so there is no transaction to join")
    if connection not in _followers:
        _followers[connection] = _Follower(connection)
    follower, engine = _followers[connection], connection.engine
    follower.joint = follower.joint or Joint(database, lambda: _contact(engine))
    if _JOINED_BINDS not in session.info:
        event.listen(session, "after_transaction_create", _send_savepoint)
    session.info.setdefault(_JOINED_BINDS, set()).add(bind)
    return follower.joint.join(store, timeout, label)

"""Rows and files in one commit, on a connection of `sqlite3` or psycopg."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rescind._joint import taken_back
from rescind._joint.commit import Joint
from rescind._joint.database import Contact
from rescind._joint.drivers import database_of
from rescind._joint.transaction import JointTransaction
from rescind._native import Error, Status
from rescind.store import Store
from rescind.transaction import Transaction

__all__ = ["begin"]

_connections_in_a_block: set[int] = set()


@contextlib.contextmanager
def begin(
    store: Store,
    connection: Any,
    *,
    timeout: float = 0,
    label: str | None = None,
    connect: Callable[[], Any] | None = None,
) -> Iterator[Transaction]:
    """Gives a file transaction, which commits with the connection's as the block ends.

    An exception rolls both back, as does the transaction's `rollback`. Work that the connection has
    not yet committed is part of the block. What a crash left undecided is finished too, on a new
    connection with the same parameters, or on one from `connect`.
    """
    database = database_of(connection)
    if id(connection) in _connections_in_a_block:
        raise Error("the connection is already in such a block: use a savepoint", Status.STATE)
    joint = Joint(database, connect and (lambda: Contact(database.contact().address, connect)))
    transaction = joint.join(store, timeout, label)
    try:
        database.begin()
        database.watch()
    except BaseException:
        joint.rollback()
        raise
    _connections_in_a_block.add(id(connection))
    try:
        yield transaction
        is_open = not transaction._is_given_up and database.is_watched_open()
    except BaseException:
        _give_up(joint, store, transaction)
        raise
    finally:
        _connections_in_a_block.discard(id(connection))
    if is_open:
        joint.commit()
    elif _give_up(joint, store, transaction):
        cause = "the connection committed inside the block; the new files stay, and none is deleted"
        raise Error(cause, Status.STATE)
    elif not transaction._is_given_up:
        cause = "the connection's transaction failed or was rolled back, so the files are too"
        raise Error(cause, Status.STATE)


def _give_up(joint: Joint, store: Store, transaction: JointTransaction) -> bool:
    """Says whether rows were committed behind the block's back. Their files must not go."""
    try:
        joint.database.rollback()
        has_committed = joint.database.has_watched_committed()
    except Exception:
        # The connection is closed, and may have committed first.
        has_committed = False
        with contextlib.suppress(OSError, Error):
            taken_back.keep(store, transaction.xid)
    if has_committed and not transaction.outcome:
        transaction._commit_alone(with_removals=False)
    else:
        joint.rollback()
    return has_committed

"""A stock SQLite, in any journal mode, through `sqlite3`.

Nothing here reads in the caller's transaction before it has written. A read that later becomes a
write fails at once, if another writer came between.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import sqlite3
import urllib.parse
from collections.abc import Callable
from typing import Any

from rescind._joint.claims import Gid
from rescind._joint.database import COLUMNS, TABLE, Contact, Database, InDoubt
from rescind._system import facts_of, real_path, sync

# Such a database ends with its process, and all its transactions with it.
IN_MEMORY = "memory"

_FULL, _EXTRA = 2, 3
_CREATE = f"CREATE TABLE IF NOT EXISTS main.{TABLE} {COLUMNS} WITHOUT ROWID"


class Sqlite(Database):
    def query(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        """Text comes as bytes, since a path need not be UTF-8."""
        cursor, text_factory = sqlite3.Cursor(self.connection), self.connection.text_factory
        self.connection.text_factory = bytes
        try:
            return cursor.execute(statement, values).fetchall()
        finally:
            self.connection.text_factory = text_factory
            cursor.close()

    @functools.cached_property
    def path(self) -> bytes:
        return bytes(self.query("PRAGMA database_list")[0][2])

    @property
    def in_transaction(self) -> bool:
        return bool(self.connection.in_transaction)

    @property
    def is_autocommit(self) -> bool:
        is_chosen = getattr(self.connection, "autocommit", None) is True
        return is_chosen or self.connection.isolation_level is None

    @property
    def may_block_others(self) -> bool:
        return self.in_transaction

    def contact(self) -> Contact:
        uri = f"file:{urllib.parse.quote(self.path)}?mode=rw"
        return Contact(uri, lambda: sqlite3.connect(uri, uri=True))

    def begin(self) -> None:
        if not self.in_transaction:
            self.query(f"BEGIN {self.connection.isolation_level or ''}")

    def watch(self) -> None:
        # The temporary database follows the transaction, and takes no lock on the main one.
        self._mark = secrets.randbits(30) + 1
        self.query(f"PRAGMA temp.user_version = {self._mark}")
        self.query("SAVEPOINT rescind_block")

    def is_watched_open(self) -> bool:
        try:
            self.query("RELEASE rescind_block")
        except sqlite3.OperationalError as error:
            if "no such savepoint" not in str(error):
                raise
            return False
        return True

    def has_watched_committed(self) -> bool:
        return self.query("PRAGMA temp.user_version") == [(self._mark,)]

    @functools.cached_property
    def _place(self) -> str:
        if not self.path:
            return IN_MEMORY
        facts = facts_of(real_path(self.path))
        return f"sqlite-{facts.inode:x}-{facts.born_ns:x}"

    def early_place(self) -> str:
        return self._place

    def start_commit(self) -> str:
        self.begin()
        return self._place

    def record(self, gid: Gid, removals: str) -> None:
        insert = f"INSERT INTO main.{TABLE} VALUES (?, ?)"
        try:
            self.query(insert, str(gid), removals)
        except sqlite3.OperationalError as error:
            if "no such table" not in str(error):
                raise
            self.query(_CREATE)
            self.query(insert, str(gid), removals)
        self._unsynced = self._left_unsynced()

    def _left_unsynced(self) -> bytes | None:
        """The file or directory whose last change is the commit, unless SQLite syncs it."""
        [(mode,)], [(level,)] = map(self.query, ("PRAGMA main.journal_mode", "PRAGMA synchronous"))
        if not self.path:
            return None
        if mode == b"delete":
            return os.path.dirname(self.path) if level < _EXTRA else None
        suffix = {b"wal": b"-wal", b"truncate": b"-journal", b"persist": b"-journal"}.get(mode)
        return self.path + suffix if suffix and level < _FULL else None

    def is_refusal(self, error: BaseException) -> bool:
        return isinstance(error, sqlite3.Error) and (
            self.in_transaction or not self.path or "disk is full" in str(error)
        )

    def make_durable(self) -> None:
        # Never the database itself: closing a descriptor of it would drop this process's locks.
        if self._unsynced:
            sync(self._unsynced)

    def sweep_before_commit(self, store: str, finished: Callable[[list[str]], list[str]]) -> None:
        rows = self.query(f"SELECT gid FROM main.{TABLE} WHERE instr(gid, ?)", f":{store}:")
        for gid in finished([gid.decode() for (gid,) in rows]):
            self.query(f"DELETE FROM main.{TABLE} WHERE gid = ?", gid)

    def sweep_after_commit(self, store: str, finished: Callable[[list[str]], list[str]]) -> None:
        """That would cost a commit of its own."""

    def ask(self, gid: Gid, *, is_trusted: bool) -> str | None:
        if not is_trusted and gid.place != self._place:
            raise InDoubt
        self.query("BEGIN IMMEDIATE")
        self.query(_CREATE)
        self.query(f"INSERT OR IGNORE INTO main.{TABLE} VALUES (?, NULL)", str(gid))
        [(removals,)] = self.query(f"SELECT removals FROM main.{TABLE} WHERE gid = ?", str(gid))
        self.query("COMMIT")
        # The owner may have died before its syncs, and with other settings than these.
        for path in (self.path + b"-wal", self.path + b"-journal", os.path.dirname(self.path)):
            with contextlib.suppress(FileNotFoundError):
                sync(path)
        return None if removals is None else str(removals.decode())

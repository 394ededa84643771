"""A stock PostgreSQL, through psycopg 3 or 2."""

from __future__ import annotations

import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any

from rescind._joint.claims import Gid
from rescind._joint.database import COLUMNS, TABLE, Contact, Database, InDoubt

_IDLE, _IN_ERROR = 0, 3
# Bad data, a constraint, a serialization failure, and a trigger's exception.
_REFUSALS = ("22", "23", "40", "P0")
# An advisory lock: two CREATE TABLE IF NOT EXISTS at once can fail.
_MAKING_THE_TABLE = int.from_bytes(b"rescind", "big")

# A copy has the same rows, and a promoted standby may lack the last ones.
_PLACE = """concat_ws('-', 'postgres',
    (SELECT system_identifier FROM pg_control_system()),
    (SELECT oid FROM pg_database WHERE datname = current_database()),
    left(pg_walfile_name(pg_current_wal_lsn()), 8))"""
_SCHEMA = f"""coalesce(
    (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('{TABLE}')),
    (SELECT oid FROM pg_namespace WHERE nspname = current_schema()))"""
_LOOK = f"""SELECT {_PLACE}, oid::text, quote_ident(nspname),
    to_regclass(quote_ident(nspname) || '.{TABLE}') IS NOT NULL
    FROM pg_namespace WHERE oid = coalesce(%s::oid, {_SCHEMA})"""
_WAIT_FOR_THE_DISK = """CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'local', true) END"""

# The place and the table of each connection that has found its table. Looking takes a millisecond.
_known: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


class Postgres(Database):
    def __init__(self, connection: Any, driver: str) -> None:
        super().__init__(connection)
        self._driver = sys.modules[driver]
        self._is_psycopg2 = driver == "psycopg2"
        # That driver says nothing about a connection once it is lost.
        self._contact = self._read_contact() if self._is_psycopg2 else None

    def query(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        # The connection's own kind of cursor may take other placeholders, or give other rows.
        if self._is_psycopg2:
            cursor = self._driver.extensions.cursor(self.connection)
        else:
            cursor = self._driver.Cursor(self.connection, row_factory=self._driver.rows.tuple_row)
        with cursor:
            cursor.execute(statement, values)
            rows = cursor.fetchall() if cursor.description else []
        # Text comes as bytes from a database whose encoding is SQL_ASCII.
        return [tuple(v.decode() if isinstance(v, bytes) else v for v in row) for row in rows]

    @property
    def in_transaction(self) -> bool:
        return bool(self.connection.info.transaction_status != _IDLE)

    @property
    def is_autocommit(self) -> bool:
        return bool(self.connection.autocommit)

    @property
    def may_block_others(self) -> bool:
        return False

    def contact(self) -> Contact:
        return self._contact or self._read_contact()

    def _read_contact(self) -> Contact:
        info = self.connection.info
        settings = info.dsn_parameters if self._is_psycopg2 else info.get_parameters()
        secret = {"password": info.password} if info.password else {}
        return Contact(repr(settings), lambda: self._driver.connect(**settings, **secret))

    def begin(self) -> None:
        if self.is_autocommit and not self.in_transaction:
            level = getattr(self.connection.isolation_level, "name", "").replace("_", " ")
            self.query(f"BEGIN ISOLATION LEVEL {level}" if level else "BEGIN")

    def watch(self) -> None:
        # The first value outlasts a commit and the second does not. A rollback takes both.
        self._mark = secrets.token_hex(8)
        self.query(f"SET rescind_rows.block = '{self._mark}'")
        self.query(f"SET LOCAL rescind_rows.block = '{self._mark} open'")

    def _shows(self, mark: str) -> bool:
        return self.query("SELECT current_setting('rescind_rows.block', true)") == [(mark,)]

    def is_watched_open(self) -> bool:
        has_failed = self.connection.info.transaction_status == _IN_ERROR
        return not has_failed and self._shows(f"{self._mark} open")

    def has_watched_committed(self) -> bool:
        try:
            return self._shows(self._mark)
        finally:
            self.rollback()

    def _look(self, schema: str | None) -> str | None:
        """Finds the table, and gives the place."""
        for server, schema_id, name, has_table in self.query(_LOOK, schema):
            self._table, self._has_table = f"{name.replace('%', '%%')}.{TABLE}", has_table
            # Connections may differ in their search path, so the place includes the schema.
            return f"{server}-{schema_id}"
        return None

    def _make_table(self) -> None:
        if not self._has_table:
            self.query("SELECT pg_advisory_xact_lock(%s)", _MAKING_THE_TABLE)
            self.query(f"CREATE TABLE IF NOT EXISTS {self._table} {COLUMNS}")

    def early_place(self) -> None:
        """A query would fix the transaction's snapshot and its isolation level."""

    def start_commit(self) -> str:
        self.begin()
        if self.connection in _known:
            known, self._table = _known[self.connection]
            return known
        place = self._look(None)
        if place is None:
            raise self._driver.ProgrammingError(f"the search path has no schema for {TABLE}")
        if self._has_table:
            _known[self.connection] = place, self._table
        self._make_table()
        return place

    def record(self, gid: Gid, removals: str) -> None:
        insert = f"INSERT INTO {self._table} VALUES (%s, %s) RETURNING {_WAIT_FOR_THE_DISK}"
        try:
            self.query(insert, str(gid), removals)
        except BaseException:
            _known.pop(self.connection, None)
            raise

    def is_refusal(self, error: BaseException) -> bool:
        state = getattr(error, "pgcode" if self._is_psycopg2 else "sqlstate", None)
        return isinstance(state, str) and state.startswith(_REFUSALS)

    def make_durable(self) -> None:
        """`record` has seen to it."""

    def sweep_before_commit(self, store: str, finished: Callable[[list[str]], list[str]]) -> None:
        """Reading the table there would make serializable transactions fail each other."""

    def sweep_after_commit(self, store: str, finished: Callable[[list[str]], list[str]]) -> None:
        try:
            self._begin_own()
            self.query("SET LOCAL synchronous_commit = off")
            select = f"SELECT gid FROM {self._table} WHERE strpos(gid, %s) > 0"
            rows = self.query(f"{select} FOR UPDATE SKIP LOCKED", f":{store}:")
            gids = finished([gid for (gid,) in rows])
            self.query(f"DELETE FROM {self._table} WHERE gid = ANY(%s::text[])", gids)
            self.commit()
        finally:
            self.rollback()

    def _begin_own(self) -> None:
        self.begin()
        self.query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.query("SET LOCAL lock_timeout = '10s'")

    def ask(self, gid: Gid, *, is_trusted: bool) -> str | None:
        self._begin_own()
        schema = gid.place.rpartition("-")[2]
        is_ours = gid.place.startswith("postgres-") and self._look(schema) == gid.place
        if not is_ours and not (is_trusted and self._look(None)):
            raise InDoubt
        self._make_table()
        self.query(f"SELECT {_WAIT_FOR_THE_DISK}")
        # This waits for the owner's transaction, whose COMMIT may still be on its way.
        self.query(f"INSERT INTO {self._table} VALUES (%s, NULL) ON CONFLICT DO NOTHING", str(gid))
        [(removals,)] = self.query(f"SELECT removals FROM {self._table} WHERE gid = %s", str(gid))
        self.commit()
        return None if removals is None else str(removals)

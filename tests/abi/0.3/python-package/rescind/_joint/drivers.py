"""Telling which database a connection is to, without importing any driver that is not in use."""

from __future__ import annotations

import sqlite3
import sys

from rescind._joint.database import Database
from rescind._joint.postgres import Postgres
from rescind._joint.sqlite import Sqlite


def database_of(connection: object) -> Database:
    if isinstance(connection, sqlite3.Connection):
        return Sqlite(connection)
    for module, name in (("psycopg", "Connection"), ("psycopg2.extensions", "connection")):
        if isinstance(connection, getattr(sys.modules.get(module), name, ())):
            return Postgres(connection, module.partition(".")[0])
    kind = f"{type(connection).__module__}.{type(connection).__qualname__}"
    raise TypeError(f"the connection must be a blocking one of sqlite3 or psycopg, not {kind}")

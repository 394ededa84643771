"""Rolls back one large UPDATE in the machine's own SQLite: with a journal, WAL and rescind."""

import contextlib
import importlib.util
import os
import sys
import tempfile
import time

if importlib.util.find_spec("_sqlite3") is None:
    print("sqlite: left out, since this Python has no sqlite3 module")
    sys.exit()

import sqlite3

import rescind.sqlite

ROWS = 1_000_000


def roll_back(name: str, db: sqlite3.Connection, setting: str) -> None:
    db.executescript(f"""
        PRAGMA synchronous = OFF;
        CREATE TABLE t (id INTEGER PRIMARY KEY, n, pad);
        WITH RECURSIVE s(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM s WHERE id < {ROWS})
        INSERT INTO t SELECT id, 1000, printf('%100d', id) FROM s;
        PRAGMA journal_mode = {setting};
    """)
    began = time.perf_counter()
    db.execute("UPDATE t SET n = n + 1")
    updated = time.perf_counter()
    db.rollback()
    first = db.execute("SELECT n FROM t WHERE id = 777").fetchall()
    read = time.perf_counter()
    if first != [(1000,)] or db.execute("SELECT max(n) FROM t").fetchall() != [(1000,)]:
        sys.exit(f"{name} did not roll back")
    print(f"{name:<40} {(updated - began) * 1e3:>9.0f} ms {(read - updated) * 1e3:>21.2f} ms")


title = f"SQLite {sqlite3.sqlite_version}, {ROWS:,} rows, no syncs"
print(f"\n{title:<40} {'UPDATE':>12} {'ROLLBACK and first read':>24}")
for name, setting in (("rollback journal", "DELETE"), ("WAL", "WAL"), ("rescind", "DELETE")):
    with tempfile.TemporaryDirectory() as root:
        path = os.path.join(root, "demo.db")
        db = rescind.sqlite.connect(path, "process") if name == "rescind" else sqlite3.connect(path)
        with contextlib.closing(db):
            roll_back(name, db, setting)

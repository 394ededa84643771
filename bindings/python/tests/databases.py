"""What the tests of SQLite share."""

import contextlib
import itertools
import os
import pathlib
import random
import signal
import sqlite3
import tempfile
import time
import traceback
import unittest

import rescind.sqlite

ROWS = 20_000
# More than a transaction keeps in memory, so that it goes through the store.
LARGE = "zeroblob(9000000)"
MODES = {
    "journal_mode": ("delete", "truncate", "persist", "memory", "off"),
    "locking_mode": ("normal", "exclusive"),
    "nolock": (0, 1),
    "secure_delete": (0, 1),
    "auto_vacuum": (0, 1, 2),
}
# How long each test that draws `seeds` goes on.
SOAK_SECONDS = float(os.environ.get("RESCIND_SOAK", "0"))


def seeds(count):
    """The first so many, or in a soak as many as there is time for. RESCIND_SEED is the first."""
    first = int(os.environ.get("RESCIND_SEED", random.randrange(1 << 30) if SOAK_SECONDS else 0))
    if not SOAK_SECONDS:
        yield from range(first, first + count)
        return
    deadline = time.monotonic() + SOAK_SECONDS
    for seed in itertools.count(first):
        yield seed
        if time.monotonic() > deadline:
            print(f"seeds {first} to {seed}", flush=True)
            return


def combinations():
    """Enough of them to have every pair of settings, or in a soak all."""
    left = [dict(zip(MODES, each, strict=True)) for each in itertools.product(*MODES.values())]
    if SOAK_SECONDS:
        return left
    chosen, covered = [], set()

    def new_pairs(modes):
        return set(itertools.combinations(modes.items(), 2)) - covered

    while new_pairs(best := max(left, key=lambda modes: len(new_pairs(modes)))):
        covered |= new_pairs(best)
        chosen.append(best)
    return chosen


def fill(db, rows=ROWS):
    db.executescript(f"""
        CREATE TABLE t (id INTEGER PRIMARY KEY, n, pad);
        WITH RECURSIVE each(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM each WHERE id < {rows})
        INSERT INTO t SELECT id, 0, printf('%100d', id) FROM each;
    """)


def one(db, sql, *values):
    return db.execute(sql, values).fetchall()[0][0]


def total(db, schema="main"):
    assert one(db, f"PRAGMA {schema}.integrity_check") == "ok"
    return one(db, f"SELECT sum(n) FROM {schema}.t")


def spill(db, schema="main"):
    """Changes every row, so that most of them reach the file before any commit."""
    db.execute(f"PRAGMA {schema}.cache_size = 10")
    if not db.in_transaction:
        db.execute("BEGIN")
    db.execute(f"UPDATE {schema}.t SET n = n + 1")


def outgrow(db, schema="main"):
    spill(db, schema)
    db.execute(f"INSERT INTO {schema}.t VALUES (NULL, 0, {LARGE})")


def start(work):
    """Forks. The child is killed when `work` returns, while it still holds the result."""
    if pid := os.fork():
        return pid
    try:
        _held = work()
        os.kill(os.getpid(), signal.SIGKILL)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def is_running(pid):
    return not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def join(pid):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL, "the child failed"


def killed_after(work):
    join(start(work))


class DatabaseTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = pathlib.Path(folder.name).resolve()
        self.path = self.root / "app.db"

    def closing(self, db):
        self.addCleanup(db.close)
        return db

    def connect(self, name="app.db", **options):
        options = {"isolation_level": None, **options}
        return self.closing(rescind.sqlite.connect(self.root / name, **options))

    def connect_in(self, modes, name="app.db", **options):
        uri = f"file:{self.root / name}?nolock={modes.get('nolock', 0)}"
        db = self.closing(rescind.sqlite.connect(uri, uri=True, isolation_level=None, **options))
        for pragma in modes.keys() - {"nolock", "auto_vacuum"}:
            db.execute(f"PRAGMA {pragma} = {modes[pragma]}").fetchall()
        return db

    def stock(self, name="app.db", **options):
        return self.closing(sqlite3.connect(self.root / name, isolation_level=None, **options))

    def make(self, name="app.db", rows=ROWS):
        with contextlib.closing(self.stock(name)) as db:
            fill(db, rows)

    def is_guarded(self, name="app.db"):
        """Closing a descriptor would drop this process's locks, so a child looks."""
        if pid := os.fork():
            return os.waitpid(pid, 0)[1] != 0
        os._exit((self.root / name).read_bytes()[19:23] == b"rscd")

    def crash(self, name="app.db", **options):
        def work():
            outgrow(db := self.connect(name, **options))
            return db

        killed_after(work)
        self.assertTrue(self.is_guarded(name))

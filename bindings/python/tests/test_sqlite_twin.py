"""Random SQL through the VFS, beside a stock twin whose `rescind_files` is an ordinary table."""

import hashlib
import itertools
import mmap
import os
import random
import signal
import sqlite3
import time

from databases import DatabaseTest, combinations, is_running, join, one, seeds, start

COMBINATIONS = combinations()
SEEDS = max(len(COMBINATIONS), int(os.environ.get("RESCIND_SEEDS", "0")))
SCHEMA = """
    CREATE TABLE main.t (id INTEGER PRIMARY KEY, n CHECK (n < 40), pad);
    CREATE INDEX main.by_n ON t (n);
    CREATE TABLE other.t (id INTEGER PRIMARY KEY, n CHECK (n < 40), pad);
"""


def some_change(rng):
    table, first = rng.choice(["main.t", "other.t"]), rng.randrange(3000)
    last = first + rng.choice([0, 5, 300, 3000])
    series = (
        f"WITH RECURSIVE s(i) AS (SELECT {first} UNION ALL SELECT i + 1 FROM s WHERE i < {last})"
    )
    verb = rng.choice(["INSERT", "REPLACE", "INSERT OR IGNORE", "INSERT OR FAIL"])
    path = f"'d{rng.randrange(3)}/f' || "
    return rng.choice(
        [
            f"{series} {verb} INTO {table} "
            f"SELECT i, i % 9, printf('%{rng.randrange(600)}d', i) FROM s",
            f"{series} REPLACE INTO {table} SELECT i, 1, printf('%300d', i) FROM s",
            f"UPDATE {table} SET n = n + {rng.choice([1, 1, 35])} "
            f"WHERE id BETWEEN {first} AND {last}",
            f"DELETE FROM {table} WHERE id BETWEEN {first} AND {last}",
            f"{series} {verb} INTO rescind_files "
            f"SELECT {path} (i % 7), CAST(i AS BLOB) FROM s LIMIT 3",
            f"UPDATE rescind_files SET path = {path} {first % 7} WHERE path = 'd1/f{last % 7}'",
            f"UPDATE rescind_files SET data = zeroblob({first}) WHERE path LIKE '%{first % 7}'",
            f"DELETE FROM rescind_files WHERE path LIKE '%{first % 7}'",
        ]
    )


def some_transaction(rng):
    if rng.random() < 0.1:
        schema = rng.choice(["main", "other"])
        return [f"PRAGMA {schema}.page_size = {512 << rng.randrange(8)}", f"VACUUM {schema}"]
    if rng.random() < 0.2:
        return [some_change(rng)]
    on_savepoint = ("SAVEPOINT", "SAVEPOINT", "ROLLBACK TO", "ROLLBACK TO", "RELEASE")
    body = [
        some_change(rng)
        if rng.random() < 0.6
        else f"{rng.choice(on_savepoint)} s{rng.randrange(2)}"
        for _ in range(rng.randrange(12))
    ]
    return ["BEGIN", *body, rng.choice(["COMMIT", "COMMIT", "ROLLBACK"])]


def outcome(db, sql, modes):
    """With journal_mode=OFF, SQLite can undo only a whole transaction."""
    is_off = modes["journal_mode"] == "off"
    try:
        return None if is_off and sql.startswith("ROLLBACK TO") else db.execute(sql).fetchall()
    except sqlite3.IntegrityError:
        if is_off and db.in_transaction:
            db.execute("ROLLBACK")
            db.execute("BEGIN")
        return "constraint"
    except sqlite3.OperationalError as error:
        if "no such savepoint" in str(error):
            return "no savepoint"
        raise


def digest(db):
    tables = ("main.t", "other.t", "rescind_files")
    rows = [db.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall() for table in tables]
    return hashlib.sha256(repr(rows).encode()).hexdigest()


class Twin(DatabaseTest):
    def pair(self, seed):
        self.setUp()
        rng = random.Random(seed)
        self.modes = COMBINATIONS[seed % len(COMBINATIONS)]
        modes = self.modes["locking_mode"], self.modes["journal_mode"]
        self.has_files = modes != ("exclusive", "persist")
        self.durability = rng.choice(["power", "process"])
        self.pragmas = f"""
            PRAGMA main.cache_size = {rng.choice([2, 30, 2000])};
            PRAGMA other.cache_size = {rng.choice([2, 30])};
            PRAGMA synchronous = {rng.choice(["full", "off"])};
            PRAGMA other.journal_mode = {self.modes["journal_mode"]};
        """
        twin = self.closing(sqlite3.connect(":memory:", isolation_level=None))
        twin.executescript(f"""
            ATTACH ':memory:' AS other; {SCHEMA}
            CREATE TABLE rescind_files (path TEXT PRIMARY KEY, data NOT NULL);
        """)
        db = self.reopen()
        db.executescript(f"PRAGMA auto_vacuum = {self.modes['auto_vacuum']}; VACUUM; {SCHEMA}")
        return db, twin

    def reopen(self):
        db = self.connect_in(self.modes, durability=self.durability, files="media")
        other = f"file:{self.root}/other.db?nolock={self.modes['nolock']}"
        db.execute("ATTACH ? AS other", (other,))
        db.executescript(self.pragmas)
        return db

    def outcome(self, db, sql):
        is_refused = "rescind_files" in sql and not self.has_files
        return None if is_refused else outcome(db, sql, self.modes)

    def assert_whole(self, db, twin):
        self.assertEqual((one(db, "PRAGMA integrity_check"), digest(db)), ("ok", digest(twin)))
        db.close()
        media = self.root / "media"
        files = {str(path.relative_to(media)): path.read_bytes() for path in media.glob("*/*")}
        self.assertEqual(files, dict(twin.execute("SELECT * FROM rescind_files")))
        for name, schema in (("app.db", "main"), ("other.db", "other")):
            rows = (stock := self.stock(name)).execute("SELECT * FROM t").fetchall()
            self.assertEqual(rows, twin.execute(f"SELECT * FROM {schema}.t").fetchall())
            stock.close()

    def test_every_statement_does_what_it_does_in_the_twin(self):
        for seed in seeds(SEEDS):
            with self.subTest(seed=seed):
                (db, twin), rng = self.pair(seed), random.Random(seed)
                for sql in (sql for _ in range(40) for sql in some_transaction(rng)):
                    self.assertEqual(self.outcome(db, sql), self.outcome(twin, sql), sql)
                    if rng.random() < 0.1:
                        self.assertEqual(digest(db), digest(twin), sql)
                self.assert_whole(db, twin)

    def test_a_kill_loses_no_commit_and_leaves_no_part_of_another(self):
        progress = memoryview(mmap.mmap(-1, 16)).cast("q")

        def work(seed):
            db = self.reopen()
            for number in itertools.count(progress[0]):
                for sql in some_transaction(random.Random(f"{seed} {number}")):
                    progress[1] += 1
                    self.outcome(db, sql)
                progress[0] = number + 1

        for seed in seeds(SEEDS):
            with self.subTest(seed=seed):
                (db, twin), rng = self.pair(seed), random.Random(seed)
                db.close()
                replayed = progress[0] = 0
                for _ in range(8):
                    goal = progress[1] + rng.randrange(1, 40)
                    pid, deadline = start(lambda seed=seed: work(seed)), time.monotonic() + 60
                    while progress[1] < goal and is_running(pid) and time.monotonic() < deadline:
                        time.sleep(0.0005)
                    time.sleep(rng.random() / 300)
                    os.kill(pid, signal.SIGKILL)
                    join(pid)
                    found = digest(db := self.reopen())
                    # The transaction that was under way may have committed.
                    while replayed < progress[0] + (found != digest(twin)):
                        for sql in some_transaction(random.Random(f"{seed} {replayed}")):
                            self.outcome(twin, sql)
                        replayed += 1
                    progress[0] = replayed
                    self.assert_whole(db, twin)

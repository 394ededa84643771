"""A full disk, a failed call or a kill at each system call that changes the disk, with a stock
reader beside it. strace brings the fault. RESCIND_POINTS says how many points to try in each
combination of modes."""

import collections
import contextlib
import ctypes
import mmap
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import time
import unittest

from databases import SOAK_SECONDS, DatabaseTest, combinations, one, seeds, start

CALLS = (
    "/^(pwrite64|pwritev|fsync|fdatasync|ftruncate|fallocate"
    "|(mkdir|rename|unlink)(at2?)?|rmdir|openat)$"
)
FAULTS = {
    "full": "error=ENOSPC:when={0}..{1}",
    "failed": "error=EIO:when={0}",
    "killed": "signal=KILL:when={0}",
}
# The first commits under a journal, and the second through the store.
SMALL, LARGE = 3, 1200
POINTS = int(os.environ.get("RESCIND_POINTS", "4"))
PR_SET_PTRACER = 0x59616D61


def version(db):
    """Each transaction sets every row to one version, which also says how many rows there are."""
    low, high, odd = db.execute("SELECT min(n), max(n), count(*) % 2 FROM t").fetchall()[0]
    assert low == high and odd == low % 2, (low, high, odd)
    return low


def change(db, before, rows, files):
    db.execute("BEGIN")
    if files:
        assert one(db, "SELECT data FROM rescind_files") == b"%d" % before
        db.execute("UPDATE rescind_files SET data = ?", (before + 1,))
    db.execute("UPDATE t SET n = n + 1")
    db.execute(f"DELETE FROM t WHERE id > {rows}")
    if before % 2 == rows % 2:
        db.execute("INSERT INTO t VALUES (NULL, ?, zeroblob(9000))", (before + 1,))


@unittest.skipUnless(shutil.which("strace"), "it needs strace")
class Faults(DatabaseTest):
    files = None

    def prepare(self, modes, rows):
        self.setUp()
        with contextlib.closing(self.stock()) as db:
            db.executescript(f"""
                PRAGMA synchronous = off;
                PRAGMA auto_vacuum = {modes.get("auto_vacuum", 0)};
                CREATE TABLE t (id INTEGER PRIMARY KEY, n, pad);
                WITH RECURSIVE s(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM s WHERE id < {rows})
                INSERT INTO t SELECT id, {rows % 2 + 2}, randomblob(3900) FROM s;
            """)
        if self.files:
            (self.root / self.files).mkdir()
            (self.root / self.files / "version").write_text(str(rows % 2 + 2))
        return rows % 2 + 2

    def write(self, modes, rows, durability, state):
        """Keeps in `state` the oldest and the newest version that the database may have."""
        db = self.connect_in(modes, durability=durability, files=self.files, timeout=60)
        if self.files:
            # An idle connection that keeps the store open must not keep a failure alive.
            db.execute("REPLACE INTO rescind_files VALUES ('version', ?)", (state[0],))
            self.connect(durability=durability, files=self.files)
        db.execute("PRAGMA cache_size = 2")
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_long(-1))
        state[2] = 1
        status = os.open("/proc/self/status", os.O_RDONLY)
        while not re.search(rb"TracerPid:\s*[1-9]", os.pread(status, 4096, 0)):
            time.sleep(0.001)
        state[2] = 2
        for ending in ("COMMIT", "ROLLBACK", "COMMIT"):
            try:
                found = version(db)
                assert state[0] <= found <= state[1], (found, list(state))
                state[0] = state[1] = found
                change(db, found, rows, self.files)
                state[1] += ending == "COMMIT"
                db.execute(ending)
                state[0] = state[1]
            except sqlite3.OperationalError:
                state[3] += 1
                db.rollback()
        # The connection must recover with the disk. A range of faults may have a few left.
        for tries_left in reversed(range(5)):
            try:
                found = version(db)
                assert state[0] <= found <= state[1], (found, list(state))
                state[1] = found + 1
                change(db, found, rows, self.files)
                db.commit()
                break
            except sqlite3.OperationalError:
                db.rollback()
                if not tries_left:
                    raise
        state[0] = state[1]
        db.close()
        state[2] = 3

    def read(self, state, may_fail):
        db = self.stock(timeout=60)
        while not state[4]:
            oldest = state[0]
            try:
                assert oldest <= version(db) <= state[1]
            except sqlite3.OperationalError as error:
                if not may_fail or str(error) != "disk I/O error":
                    raise
            time.sleep(0.01)

    def run_with(self, modes, rows, durability, fault=None):
        """Gives how often each system call was made."""
        state = memoryview(mmap.mmap(-1, 40)).cast("q")
        state[0] = state[1] = self.prepare(modes, rows)
        writer = start(lambda: self.write(modes, rows, durability, state))
        reader = start(lambda: self.read(state, may_fail=fault is not None))
        try:
            deadline = time.monotonic() + 60
            while not state[2] and time.monotonic() < deadline:
                time.sleep(0.001)
            command = ["strace", "-qq", "-s0", "-p", str(writer), "-e", f"trace={CALLS}"]
            command += ["-e", f"inject={fault}"] if fault else []
            trace = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
        finally:
            os.kill(writer, signal.SIGKILL)
            state[4] = 1
            statuses = [os.waitpid(pid, 0)[1] for pid in (writer, reader)]
        self.assertEqual(statuses, [signal.SIGKILL] * 2, trace[-1500:])
        self.assertTrue(state[2] == 3 or "KILL" in str(fault), trace[-1500:])
        self.assertTrue(fault or state[3] == 0)
        for connect in (self.connect, self.stock):
            with contextlib.closing(connect()) as db:
                self.assertEqual(one(db, "PRAGMA integrity_check"), "ok")
                self.assertTrue(state[0] <= (found := version(db)) <= state[1])
        if self.files:
            self.connect(files=self.files).close()
            self.assertEqual((self.root / self.files / "version").read_text(), str(found))
        self.doCleanups()
        return collections.Counter(re.findall(r"^(\w+)\(", trace, re.MULTILINE))

    def try_points(self, modes, rows, durability, most, rng):
        calls = self.run_with(modes, rows, durability)
        self.assertIn("pwrite64", calls)
        points = [
            (call, when, kind)
            for call, count in calls.items()
            for when in (range(1, count + 1) if count < 40 else rng.sample(range(1, count), 40))
            for kind in FAULTS
        ]
        for call, when, kind in rng.sample(points, min(most, len(points))):
            fault = f"{call}:{FAULTS[kind].format(when, when + 2)}"
            with self.subTest(fault=fault, rows=rows, durability=durability, **modes):
                self.run_with(modes, rows, durability, fault)

    def test_every_point_of_a_small_commit(self):
        self.try_points({}, SMALL, "power", 1000, random.Random(0))

    def test_some_points_in_each_combination_of_modes(self):
        every = combinations()
        for seed in seeds(len(every)):
            modes, rng = every[seed % len(every)], random.Random(seed)
            self.try_points(modes, SMALL, rng.choice(["power", "process"]), POINTS, rng)

    def test_some_points_of_a_transaction_that_outgrows_memory(self):
        every = combinations() if SOAK_SECONDS else [{}]
        for seed in seeds(1):
            self.try_points(every[seed % len(every)], LARGE, "power", POINTS, random.Random(seed))

    def test_some_points_of_a_commit_with_files(self):
        self.files = "media"
        for seed in seeds(1):
            self.try_points({}, SMALL, "power", 8 * POINTS, random.Random(seed))

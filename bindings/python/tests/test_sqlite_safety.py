"""Ordinary situations in which the VFS must do as well as a rollback journal."""

import ctypes
import itertools
import os
import pathlib
import random
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

from databases import (
    LARGE,
    ROWS,
    DatabaseTest,
    combinations,
    join,
    killed_after,
    one,
    outgrow,
    spill,
    start,
    total,
)

SAMPLES = pathlib.Path(__file__).parents[2] / "sqlite/samples"
CLONE_NEWNS = 0x20000
CACHE_MISS = 8
OWNER = 1000


class Safety(DatabaseTest):
    def setUp(self):
        super().setUp()
        self.make()

    def names(self):
        return sorted(os.listdir(self.root))

    def test_a_rollback_is_whole_in_every_mode(self):
        for modes in combinations():
            with self.subTest(**modes):
                db = self.connect_in(modes, durability="process")
                before = total(db)
                for change in (spill, outgrow):
                    change(db)
                    db.execute("ROLLBACK")
                    db.execute("UPDATE t SET n = n + 1 WHERE id = 1")
                db.close()
                self.assertEqual(total(self.stock()), before + 2)

    def test_a_rollback_that_the_vfs_did_not_see_stops_no_other_database(self):
        self.make("other.db", 5)
        db = self.connect()
        db.execute("ATTACH ? AS other", (str(self.root / "other.db"),))
        db.executescript("PRAGMA locking_mode = exclusive; PRAGMA journal_mode = off")
        outgrow(db)
        db.execute("ROLLBACK")
        if sqlite3.sqlite_version_info < (3, 39):
            self.assertRaises(sqlite3.Error, db.execute, "UPDATE other.t SET n = 1")
            db.executescript("BEGIN; UPDATE main.t SET n = 1; UPDATE other.t SET n = 2")
            self.assertRaisesRegex(sqlite3.Error, "before SQLite 3.39", db.commit)
        db.execute("UPDATE other.t SET n = 1")
        self.assertEqual((total(db), total(db, "other")), (0, 5))

    def mount(self, *arguments):
        """Over the root, for this process alone."""
        self.assertEqual(ctypes.CDLL(None).unshare(CLONE_NEWNS), 0)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", *arguments, self.root], check=True)

    def need_to_mount(self, *arguments):
        private = ["unshare", "--mount", "mount", *arguments, self.root]
        if not shutil.which("unshare") or subprocess.run(private, capture_output=True).returncode:
            self.skipTest("it mounts a file system")

    def test_a_full_btrfs_is_an_error_and_loses_nothing(self):
        with open(image := self.root / "image", "wb") as file:
            file.truncate(128 << 20)
        if not shutil.which("mkfs.btrfs"):
            self.skipTest("it needs mkfs.btrfs")
        subprocess.run(["mkfs.btrfs", "-q", image], check=True, capture_output=True)
        self.need_to_mount("-o", "loop", image)

        def work():
            self.mount("-o", "loop", image)
            self.make()
            (ballast := self.root / "ballast").write_bytes(os.urandom(24 << 20))
            outgrow(db := self.connect())
            db.commit()
            sql = "UPDATE t SET n = n + 1, pad = randomblob(9000)"
            self.assertRaisesRegex(sqlite3.OperationalError, "full", db.execute, sql)
            ballast.unlink()
            subprocess.run(["sync", "--file-system", self.root], check=True)
            db.execute("INSERT INTO t VALUES (NULL, 1, '')")
            db.close()
            self.assertEqual(total(self.stock()), ROWS + 1)

        killed_after(work)

    def test_a_real_full_disk_takes_only_the_statement_that_met_it(self):
        self.need_to_mount("-t", "tmpfs", "none")

        def work(modes):
            self.mount("-t", "tmpfs", "-o", "size=40m", "none")
            self.make()
            db = self.connect_in(modes)
            for round, (room, width) in enumerate(
                ((20 << 20, 1000), (15 << 20, 3000), (1 << 18, 100))
            ):
                free = shutil.disk_usage(self.root).free
                (ballast := self.root / "ballast").write_bytes(bytes(max(0, free - room)))
                sql = f"UPDATE t SET n = n + 1, pad = printf('%{width}d', -id)"
                self.assertRaisesRegex(sqlite3.OperationalError, "full", db.execute, sql)
                ballast.unlink()
                db.execute("INSERT INTO t VALUES (NULL, 1, '')")
                self.assertEqual(total(db), round + 1)
                db.close()
                db = self.connect_in(modes)
            db.close()
            self.assertEqual(total(self.stock()), 3)

        for modes in combinations():
            with self.subTest(**modes):
                killed_after(lambda modes=modes: work(modes))

    def test_a_stock_reader_waits_for_a_writer_and_its_drain(self):
        db = self.connect()
        for ending, expected in (("ROLLBACK", 0), ("ROLLBACK", 0), ("COMMIT", ROWS)):
            outgrow(db)
            self.assertRaisesRegex(sqlite3.Error, "locked", total, self.stock(timeout=0))
            reader = start(lambda n=expected: self.assertEqual(total(self.stock(timeout=60)), n))
            db.execute(ending)
            self.assertEqual(total(self.stock(timeout=60)), expected)
            join(reader)
        self.assertEqual(self.names(), [".rescind", "app.db"])

    def test_writers_drains_and_closes_take_turns_with_stock_connections(self):
        def write(seed):
            rng = random.Random(seed)
            for _ in range(8):
                db = self.connect(durability="process", timeout=60)
                for ending in ("ROLLBACK", "COMMIT", "ROLLBACK"):
                    db.execute("BEGIN IMMEDIATE")
                    (outgrow if ending == "ROLLBACK" and rng.random() < 0.7 else spill)(db)
                    db.execute(ending)
                db.close()

        def use_stock():
            db = self.stock(timeout=60)
            for _ in range(100):
                self.assertEqual(one(db, "SELECT max(n) - min(n) FROM t"), 0)
                db.execute("PRAGMA user_version = 1")
                time.sleep(0.005)

        jobs = [lambda: write(1), lambda: write(2), use_stock]
        list(map(join, list(map(start, jobs))))
        self.assertEqual((total(self.stock()), self.names()), (16 * ROWS, [".rescind", "app.db"]))

    def test_closing_another_descriptor_drops_no_lock(self):
        db = self.connect()
        db.executescript("BEGIN; UPDATE t SET n = 1 WHERE id = 1")
        self.path.read_bytes()

        def insert():
            for other in (self.stock(timeout=0), self.connect(timeout=0)):
                with self.assertRaisesRegex(sqlite3.Error, "locked"):
                    other.execute("INSERT INTO t VALUES (NULL, 1, '')")

        killed_after(insert)
        db.commit()
        self.assertEqual(total(db), 1)

    def test_a_child_keeps_none_of_its_dead_parents_locks(self):
        ends = os.pipe()

        def work():
            outgrow(db := self.connect())
            child = start(lambda: (os.close(ends[1]), os.read(ends[0], 1)))
            return db, child

        killed_after(work)
        try:
            (db := self.connect()).execute("UPDATE t SET n = 1 WHERE id = 1")
            db.close()
            self.assertEqual(total(self.stock()), 1)
        finally:
            list(map(os.close, ends))

    def test_a_child_may_use_an_idle_connection_but_not_a_busy_one(self):
        db = self.connect()
        killed_after(lambda: db.execute("UPDATE t SET n = 1 WHERE id = 1"))
        outgrow(db)
        killed_after(lambda: (self.assertRaisesRegex(sqlite3.Error, "fork", db.commit), db.close()))
        db.commit()
        self.assertEqual(total(db), ROWS + 1)

    def test_a_small_commit_leaves_no_store_and_no_deleted_bytes(self):
        db, other = self.connect(), self.connect()
        db.executescript("PRAGMA secure_delete = on; INSERT INTO t VALUES (0, 0, 'hunter2')")
        self.assertEqual(one(other, "SELECT pad FROM t WHERE id = 0"), "hunter2")
        db.execute("DELETE FROM t WHERE id = 0")
        self.assertEqual(self.names(), ["app.db"])
        self.assertNotIn(b"hunter2", self.path.read_bytes())

    def has_secret(self):
        """Closing a descriptor of the database would drop a stock connection's locks."""
        return subprocess.run(["grep", "-rq", "hunter2", self.root]).returncode == 0

    def test_deleted_bytes_leave_the_store_with_the_commit(self):
        self.make("other.db")
        for durability, is_beside_another in itertools.product(("power", "process"), (False, True)):
            db, other = (
                self.connect(name, durability=durability) for name in ("app.db", "other.db")
            )
            db.execute("PRAGMA secure_delete = on")
            if is_beside_another:
                outgrow(other)
            for ending in ("COMMIT", "ROLLBACK"):
                db.execute("INSERT INTO t VALUES (0, 0, 'hunter2')")
                outgrow(db)
                db.execute("DELETE FROM t WHERE id = 0")
                self.assertTrue(self.has_secret())
                db.execute(ending)
                one(self.stock(timeout=60), "SELECT count(*) FROM t")
                db.execute("DELETE FROM t WHERE id = 0")
                self.assertFalse(self.has_secret(), (durability, is_beside_another, ending))
            other.commit()
            db.close()
            other.close()

    def test_a_closed_database_has_a_small_store(self):
        db = self.connect(durability="process")
        db.executescript("UPDATE t SET pad = randomblob(1500); UPDATE t SET pad = randomblob(1500)")
        sizes = [path.stat().st_size for path in self.root.glob(".rescind/*")]
        self.assertLess(sum(sizes), 20 << 20)
        db.close()
        sizes = [path.stat().st_size for path in self.root.glob(".rescind/*")]
        self.assertTrue(0 < sum(sizes) <= 256_000, sizes)

    def test_a_run_as_root_does_not_lock_the_owner_out(self):
        if os.geteuid() != 0:
            self.skipTest("it needs root")

        def as_owner(expected):
            os.setgid(OWNER)
            os.setuid(OWNER)
            outgrow(db := self.connect())
            db.commit()
            self.assertEqual(total(db), expected)

        self.connect().close()
        for path in (self.root, self.path):
            os.chown(path, OWNER, OWNER)
        self.crash()
        killed_after(lambda: as_owner(ROWS))
        shutil.rmtree(self.root / ".rescind")
        db = self.connect(files="media")
        db.execute("INSERT INTO rescind_files VALUES ('a', '')")
        killed_after(lambda: as_owner(2 * ROWS + 1))
        db.close()
        self.assertEqual({path.stat().st_uid for path in self.root.rglob("*")}, {OWNER})

    def test_a_large_blob_is_read_past_the_cache(self):
        sqlite = ctypes.CDLL(self.loaded_sqlite())
        db, now, most = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        self.connect().execute("INSERT INTO t VALUES (0, 0, randomblob(1000000))")
        misses = []
        for vfs in (b"unix", b"rescind"):
            self.assertEqual(sqlite.sqlite3_open_v2(bytes(self.path), ctypes.byref(db), 1, vfs), 0)
            sqlite.sqlite3_exec(db, b"SELECT hex(pad) FROM t WHERE id = 0", None, None, None)
            sqlite.sqlite3_db_status(db, CACHE_MISS, ctypes.byref(now), ctypes.byref(most), 0)
            sqlite.sqlite3_close(db)
            misses.append(now.value)
        self.assertTrue(0 < misses[1] <= misses[0], misses)

    def test_salvage_uses_the_undo_if_it_is_there(self):
        self.crash()
        self.assertEqual(total(self.connect(salvage=True)), 0)

    def test_salvage_reads_what_has_lost_its_undo(self):
        for name in ("copy.db", "app.db"):
            self.setUp()
            self.stock().executescript("CREATE TABLE kept AS SELECT 'whole' AS word")
            self.crash()
            shutil.copy(self.path, self.root / "copy.db")
            if name == "app.db":
                shutil.rmtree(self.root / ".rescind")
            with self.assertRaisesRegex(sqlite3.Error, "salvage=1.*half a transaction"):
                total(self.connect(name))
            before = (self.root / name).read_bytes()
            db = self.connect(name, salvage=True)
            self.assertRaisesRegex(sqlite3.Error, "readonly", db.execute, "DELETE FROM kept")
            db.backup(saved := self.stock(f"saved-{name}"))
            for each in (db, saved):
                self.assertEqual(one(each, "SELECT word FROM kept"), "whole")
            db.close()
            self.assertEqual((self.root / name).read_bytes(), before)

    def test_a_write_notices_that_the_store_was_removed(self):
        def work():
            db = self.connect(files="media")
            db.execute("INSERT INTO rescind_files VALUES ('a', '')")
            shutil.rmtree(self.root / ".rescind")
            outgrow(db)
            return db

        killed_after(work)
        self.assertEqual(total(self.connect()), 0)

    def test_a_close_does_not_wait_for_a_stopped_process(self):
        def work():
            db = self.connect(durability="process")
            db.executescript("BEGIN; UPDATE t SET n = 1, pad = randomblob(3000)")
            written = self.path.stat().st_mtime_ns
            time.sleep(0.02)
            db.execute("ROLLBACK")
            while self.path.stat().st_mtime_ns == written:
                time.sleep(0.0002)
            os.kill(os.getpid(), signal.SIGSTOP)
            db.close()

        def close():
            signal.alarm(30)
            self.connect(durability="process").close()

        self.stock().executescript("PRAGMA synchronous = off; UPDATE t SET pad = zeroblob(3000)")
        stopped = start(work)
        os.waitid(os.P_PID, stopped, os.WSTOPPED)
        try:
            killed_after(close)
        finally:
            os.kill(stopped, signal.SIGCONT)
            join(stopped)
        self.assertEqual(total(self.stock()), 0)

    def test_vacuum_into_makes_only_its_file(self):
        (far := self.root / "far").mkdir()
        db = self.connect()
        for name in ("small.db", "large.db"):
            db.execute("/* nightly */ vacuum INTO ?", (str(far / name),))
            db.execute(f"INSERT INTO t VALUES (NULL, 1, {LARGE})")
        self.assertEqual(sorted(os.listdir(far)), ["large.db", "small.db"])
        self.assertEqual(
            [total(self.stock(far / name)) for name in ("small.db", "large.db")], [0, 1]
        )

    def test_a_write_that_stops_short_is_undone_by_whoever_comes_next(self):
        def work(dies):
            db = self.connect()
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if dies else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100_000, size + 100_000))
            db.executescript("BEGIN; UPDATE t SET n = 1 WHERE id % 5000 < 900")
            db.execute("INSERT INTO t VALUES (NULL, 1, zeroblob(300000))")
            self.assertRaisesRegex(sqlite3.Error, "app.db: File too large", db.commit)
            self.assertEqual(total(db), 0)

        before = self.path.read_bytes()
        size = len(before)
        killed_after(lambda: work(dies=False))
        self.assertEqual((self.names(), self.path.read_bytes() == before), (["app.db"], True))
        for db in (self.stock(), self.connect(), self.connect_in({"journal_mode": "off"})):
            os.waitpid(start(lambda: work(dies=True)), 0)
            self.assertGreater(self.path.stat().st_size, size)
            self.assertEqual(total(db), 0)
            self.assertEqual((self.names(), self.path.read_bytes() == before), (["app.db"], True))

    def test_a_small_commit_syncs_as_often_as_a_journals_and_in_a_safe_order(self):
        if not shutil.which("strace"):
            self.skipTest("it needs strace")
        program = "import rescind.sqlite as s; s.connect('app.db', '{}').executescript('{}')"
        for durability, expected in (
            ("process", "pwrite64 pwritev unlink"),
            ("power", "pwrite64 fdatasync rename fdatasync pwritev fdatasync unlink fdatasync"),
        ):
            script = program.format(durability, "UPDATE t SET n = n + 1 WHERE id = 999")
            command = ["strace", "-qq", "-e", "/^(pwrite|f.*sync|rename|unlink)"]
            command += [sys.executable, "-Bc", script]
            trace = subprocess.run(command, cwd=self.root, capture_output=True, text=True).stderr
            calls = re.findall(r"^(\w+?)(?:at2?)?\(", trace, re.MULTILINE)
            self.assertEqual(" ".join(call for call, _ in itertools.groupby(calls)), expected)

    def test_a_hot_journal_is_never_read_past(self):
        db = self.connect_in({"journal_mode": "off"})
        killed_after(lambda: (stock := self.stock(), spill(stock)))
        self.assertRaisesRegex(sqlite3.Error, "open the database again", total, db)
        self.assertEqual((total(self.connect()), total(db)), (0, 0))

    def test_the_cause_needs_no_schema_and_may_hold_any_bytes(self):
        name = os.fsdecode(b"\xff.db")
        self.crash()
        shutil.copy(self.path, self.root / name)
        with self.assertRaisesRegex(sqlite3.Error, f"{name} is half changed"):
            total(self.connect(name))
        shutil.copy(self.root / name, self.root / "copy.db")
        db = self.closing(sqlite3.connect(f"file:{self.root}/copy.db?vfs=rescind", uri=True))
        self.assertRaises(sqlite3.Error, total, db)
        self.assertIn("half changed", one(db, "PRAGMA rescind_error"))
        self.assertEqual(db.execute("PRAGMA rescind_error").fetchall(), [])

    def loaded_sqlite(self):
        loaded = pathlib.Path("/proc/self/maps").read_text().split()
        if not (paths := [path for path in loaded if "/libsqlite3.so" in path]):
            self.skipTest("this Python has its SQLite built in")
        return paths[0]

    def test_a_second_sqlite_in_the_process_is_told_why(self):
        second = shutil.copy(self.loaded_sqlite(), self.root / "second.so")
        sqlite = ctypes.CDLL(second, os.RTLD_DEEPBIND)
        loaded = pathlib.Path("/proc/self/maps").read_text().split()
        db, error = ctypes.c_void_p(), ctypes.c_char_p()
        sqlite.sqlite3_open(b":memory:", ctypes.byref(db))
        sqlite.sqlite3_enable_load_extension(db, 1)
        extension = next(path for path in loaded if path.endswith("/rescind_sqlite.so"))
        sqlite.sqlite3_load_extension(db, os.fsencode(extension), None, ctypes.byref(error))
        sqlite.sqlite3_close(db)
        self.assertIn(b"another copy of SQLite", error.value)


class Releases(DatabaseTest):
    def test_a_database_that_0_2_left_guarded_recovers(self):
        sample = SAMPLES / "0.2-killed.tar.gz"
        subprocess.run(["tar", "--no-same-owner", "-xf", sample, "-C", self.root], check=True)
        self.assertTrue(self.is_guarded())
        self.assertEqual(total(db := self.connect()), 0)
        self.assertEqual(total(self.stock(timeout=60)), 0)
        self.assertEqual(one(db, "SELECT count(*) FROM t"), ROWS)

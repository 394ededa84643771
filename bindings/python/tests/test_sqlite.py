"""The VFS under Python's own SQLite, beside stock connections, other processes and `cp`."""

import contextlib
import itertools
import os
import shlex
import shutil
import sqlite3
import subprocess
import threading
import unittest

from databases import LARGE, ROWS, DatabaseTest, fill, killed_after, one, outgrow, spill, total

import rescind
import rescind.sqlite


def thread_reads():
    with open("/proc/thread-self/io") as file:
        return int(dict(line.split(": ") for line in file)["syscr"])


class Rollback(DatabaseTest):
    @unittest.skipUnless(os.path.exists("/proc/thread-self/io"), "it counts system calls")
    def test_rollback_and_recovery_read_no_more_for_more_rows(self):
        for rows in (10_000, 100_000):
            self.make(name := f"{rows}.db", rows)
            self.crash(name)
            before = thread_reads()
            db = self.connect(name)
            self.assertEqual(one(db, "SELECT n FROM t WHERE id = 500"), 0)
            self.assertLess(thread_reads() - before, 150)
            outgrow(db)
            before = thread_reads()
            db.execute("ROLLBACK")
            self.assertEqual(one(db, "SELECT n FROM t WHERE id = 500"), 0)
            self.assertLess(thread_reads() - before, 60)
            self.assertEqual(total(db), 0)
            db.close()

    @unittest.skipUnless(os.path.exists("/proc/thread-self/io"), "it counts system calls")
    def test_an_rtrees_blob_handle_is_no_reader_but_the_users_is(self):
        self.make()
        db = self.connect(durability="process")
        db.executescript("CREATE VIRTUAL TABLE r USING rtree(id, low, high); BEGIN")
        db.execute("INSERT INTO r VALUES (1, 2, 3)")
        outgrow(db)
        before = thread_reads()
        db.execute("ROLLBACK")
        self.assertLess(thread_reads() - before, 60)
        db.execute("INSERT INTO r VALUES (2, 2, 3)")
        for tree in ("SELECT 1", "INSERT INTO r VALUES (3, 2, 3)") * hasattr(db, "blobopen"):
            db.executescript(f"BEGIN; {tree}")
            outgrow(db)
            with db.blobopen("t", "pad", 7, readonly=True) as blob:
                db.execute("ROLLBACK")
                self.assertEqual((int(blob.read()), total(db)), (7, 0))
        self.assertEqual(db.execute("SELECT id FROM r").fetchall(), [(2,)])

    def test_every_mode_and_page_size_rolls_back_and_leaves_no_journal(self):
        pragmas = [f"journal_mode = {mode}" for mode in ("truncate", "persist", "memory", "off")]
        pragmas += [f"page_size = {512 << shift}" for shift in range(8)]
        for at, pragma in enumerate([*pragmas, "auto_vacuum = full", "locking_mode = exclusive"]):
            with self.subTest(pragma):
                db = self.connect(f"{at}.db", durability="process")
                db.execute(f"PRAGMA {pragma}")
                fill(db)
                for ending, change in itertools.product(("ROLLBACK", "COMMIT"), (outgrow, spill)):
                    change(db)
                    db.execute("DELETE FROM t WHERE id > 5000")
                    db.execute(ending)
                self.assertEqual(total(db), 10000)
                db.executescript("PRAGMA page_size = 2048; VACUUM")
                db.close()
                self.assertEqual(total(self.stock(f"{at}.db")), 10000)
        self.assertEqual(list(self.root.glob("*-journal")), [])

    def test_a_statement_that_is_still_reading_outlives_a_large_rollback(self):
        self.make()
        spill(db := self.connect())
        rows = db.execute("SELECT n FROM t")
        rows.fetchone()
        db.execute("ROLLBACK")
        self.assertEqual(rows.fetchall()[1:], [(0,)] * (ROWS - 2))

    def test_the_backup_api_works_both_ways_and_from_wal(self):
        source = self.stock("source.db")
        source.executescript("PRAGMA page_size = 1024; PRAGMA journal_mode = WAL")
        fill(source, 3000)
        source.execute("UPDATE t SET n = 1")
        self.make()
        source.backup(db := self.connect())
        self.assertEqual(total(db), 3000)
        db.backup(copy := self.stock("copy.db"))
        db.execute("VACUUM INTO ?", (str(self.root / "into.db"),))
        self.assertEqual([total(copy), total(self.stock("into.db"))], [3000, 3000])

    def test_threads_wait_for_each_other(self):
        self.make(rows=6000)

        def work():
            db = self.connect(timeout=60, durability="process", check_same_thread=False)
            for ending in ("COMMIT", "ROLLBACK") * 5:
                db.execute("BEGIN IMMEDIATE")
                spill(db)
                db.execute(ending)

        threads = [threading.Thread(target=work) for _ in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        self.assertEqual(total(self.connect(durability="process")), 6000 * 20)

    def test_a_forked_child_opens_its_own_connection(self):
        fill(db := self.connect(), 10)
        killed_after(lambda: self.connect().execute("UPDATE t SET n = 1"))
        db.execute("UPDATE t SET n = n + 1")
        self.assertEqual(total(db), 20)


class Attached(DatabaseTest):
    def both(self, other="other.db"):
        db = self.connect()
        db.execute("ATTACH ? AS other", (other if ":" in other else str(self.root / other),))
        return db

    def test_databases_in_one_directory_commit_and_crash_as_one(self):
        self.make()
        self.make("other.db")

        def change(pragma, *ending):
            (db := self.both()).execute(f"PRAGMA {pragma}")
            spill(db)
            spill(db, "other")
            list(map(db.execute, ending))
            return db

        for pragma in ("synchronous = full", "synchronous = off"):
            change(pragma, "COMMIT").close()
            change(pragma, "ROLLBACK").close()
            killed_after(lambda pragma=pragma: change(pragma))
        self.assertEqual([total(self.both(), each) for each in ("main", "other")], [2 * ROWS] * 2)

    def test_a_commit_that_could_not_be_atomic_is_refused_and_undone(self):
        (self.root / "far").mkdir()
        for name in ("app.db", "far/other.db", "stock.db"):
            self.make(name, 10)
        stock = f"file:{self.root}/stock.db?vfs=unix"
        others = [("far/other.db", "two directories"), (stock, "one that does not")]
        if sqlite3.sqlite_version_info >= (3, 39):
            self.make("wal.db", 10)
            one(self.stock("wal.db"), "PRAGMA journal_mode = WAL")
            others.append((f"file:{self.root}/wal.db?vfs=unix", "one that does not"))
        for other, cause in others:
            db = self.both(other)
            db.executescript("BEGIN; UPDATE main.t SET n = 1; UPDATE other.t SET n = 1")
            self.assertRaisesRegex(sqlite3.OperationalError, cause, db.commit)
            self.assertEqual((total(db), total(db, "other")), (0, 0))
            db.executescript("BEGIN; UPDATE other.t SET n = 0 * n; COMMIT")


class OrdinaryFile(DatabaseTest):
    def setUp(self):
        super().setUp()
        self.make()

    def assert_refuses(self, db, words):
        for sql in ("SELECT sum(n) FROM t", "UPDATE t SET n = 7", "PRAGMA user_version = 3"):
            self.assertRaisesRegex(sqlite3.DatabaseError, words, db.execute, sql)

    def recover(self):
        done = subprocess.run(["rescind", "recover", self.root], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout + done.stderr

    def test_the_guard_is_down_after_a_commit_a_small_rollback_and_the_last_close(self):
        db = self.connect(durability="process")
        db.executescript("UPDATE t SET n = 1 WHERE id = 1")
        self.assertFalse(self.is_guarded())
        db.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE t SET n = 2 WHERE id < 2000")
        db.rollback()
        self.assertFalse(self.is_guarded())
        outgrow(db)
        self.assertTrue(self.is_guarded())
        db.close()
        self.assertEqual(total(self.stock()), 1)
        self.assertEqual(total(idle := self.connect()), 1)
        self.crash()
        idle.close()
        self.assertEqual(total(self.stock()), 1)

    def test_stock_sqlite_keeps_off_a_half_undone_file_and_its_copy(self):
        self.assertEqual(total(cached := self.stock()), 0)
        self.crash()
        shutil.copy(self.path, self.root / "copy.db")
        for db in (cached, self.stock()):
            self.assert_refuses(db, "disk I/O error")
        self.assert_refuses(self.stock("copy.db"), "not a database")
        self.assertIn("rescind recover", (self.root / "app.db-journal/README.rescind").read_text())
        self.connect().close()
        self.assertEqual((total(cached), total(self.stock())), (0, 0))
        self.assertRaisesRegex(sqlite3.Error, "copy", total, self.connect("copy.db"))

    def test_the_command_gives_a_crashed_database_back_to_stock_sqlite(self):
        self.crash()
        self.recover()
        self.assertEqual(total(self.stock()), 0)

    def test_the_command_takes_down_only_signs_that_nothing_needs(self):
        for name in ("busy.db", "lost.db", "backup"):
            self.make(name, 7)
        self.crash()
        self.crash("lost.db")
        shutil.rmtree(self.root / ".rescind")
        shutil.copy(self.root / "backup", self.path)
        (self.root / "diary-journal").mkdir()
        self.recover()
        self.assertEqual(total(self.stock()), 0)
        outgrow(self.connect("busy.db"))
        self.recover()
        left = sorted(path.name for path in self.root.glob("*-journal"))
        self.assertEqual(left, ["busy.db-journal", "diary-journal", "lost.db-journal"])

    def test_undo_never_reaches_what_has_taken_the_files_place(self):
        for command in ("cp backup app.db", "mv backup app.db", "rm app.db", "mv app.db moved.db"):
            with self.subTest(command):
                self.setUp()
                self.make("backup", 7)
                self.make("neighbour.db")
                self.crash("neighbour.db")
                self.crash()
                subprocess.run(command.split(), cwd=self.root, check=True)
                db = self.connect()
                if "backup" not in command:
                    fill(db, 7)
                db.execute("UPDATE t SET n = n + 1")
                self.assertEqual((total(db), total(self.connect("neighbour.db"))), (7, 0))
                self.recover()
                self.assertEqual(total(db), 7)
                is_moved = "moved" in command
                kept = list(self.root.glob(".rescind/abandoned-pages-*"))
                self.assertEqual(len(kept), 0 if is_moved else 1)
                if is_moved:
                    self.assertEqual(total(self.stock("moved.db")), 0)

    def test_a_stock_hot_journal_is_played_back(self):
        for pragma in ("locking_mode = normal", "locking_mode = exclusive"):
            killed_after(lambda: (db := self.stock(), spill(db)))
            self.assertTrue((self.root / "app.db-journal").stat().st_size > 0)
            (db := self.connect()).execute(f"PRAGMA {pragma}")
            self.assertEqual(total(db), 0)
            spill(db)
            db.rollback()
            self.assertEqual(total(db), 0)
            db.close()

    def test_reading_needs_no_store_and_creates_nothing(self):
        uri = f"file:{self.path}?mode=ro"
        db = self.closing(rescind.sqlite.connect(uri, uri=True, files="media"))
        self.assertEqual((total(db), one(db, "SELECT count(*) FROM rescind_files")), (0, 0))
        self.assertRaisesRegex(sqlite3.Error, "readonly", db.execute, "DELETE FROM t")
        self.assertEqual(os.listdir(self.root), ["app.db"])
        self.crash()
        self.assertEqual(total(db), 0)

    @unittest.skipUnless(os.geteuid() == 0, "it changes user")
    def test_a_second_user_is_refused_only_what_needs_the_store(self):
        self.connect().execute(f"UPDATE t SET pad = {LARGE} WHERE id = 1").connection.close()
        self.root.chmod(0o777)
        self.path.chmod(0o666)

        def visit(refused):
            os.setuid(1000)
            db = self.connect()
            self.assertRaisesRegex(sqlite3.Error, "only the owner", db.execute, refused)
            if "SELECT" not in refused:
                db.execute("UPDATE t SET n = 1 WHERE id = 2")
                self.assertEqual(total(db), 1)

        killed_after(lambda: visit(f"INSERT INTO t VALUES (NULL, 1, {LARGE})"))
        self.crash()
        killed_after(lambda: visit("SELECT * FROM t"))

    def test_a_store_that_cannot_vouch_for_itself_stops_no_whole_database(self):
        def commit():
            db = self.connect(durability="process", files="media")
            return db.execute(f"UPDATE t SET n = 1, pad = {LARGE} WHERE id = 1")

        killed_after(commit)
        # To a store, being copied is like a restart: nothing that was unsynced can be trusted.
        shutil.copytree(self.root, copy := self.root / "copy")
        db = self.closing(rescind.sqlite.connect(copy / "app.db", "process"))
        db.executescript(f"UPDATE t SET n = 1, pad = {LARGE} WHERE id = 2")
        self.assertEqual(total(db), 2)

    def test_a_file_that_is_replaced_while_open_is_not_written(self):
        db = self.connect()
        db.executescript("PRAGMA journal_mode = memory; UPDATE t SET n = 1 WHERE id = 1")
        self.make("new.db", 5)
        os.replace(self.root / "new.db", self.path)
        self.assertRaisesRegex(sqlite3.Error, "replaced", db.execute, "UPDATE t SET n = 2")
        self.assertEqual(total(self.stock()), 0)


class Refusals(DatabaseTest):
    def test_wal_is_refused_with_the_command_that_converts_it(self):
        name = "it's.db"
        killed_after(lambda: (db := self.stock(name), one(db, "PRAGMA journal_mode=WAL"), fill(db)))
        with self.assertRaisesRegex(sqlite3.OperationalError, "WAL mode") as caught:
            self.connect(name)
        db = self.connect()
        with self.assertRaisesRegex(sqlite3.OperationalError, "WAL mode"):
            db.execute("ATTACH ? AS other", (str(self.root / name),))
        program, path, sql = shlex.split(str(caught.exception).partition("with: ")[2])
        self.assertEqual(program, "sqlite3")
        with contextlib.closing(sqlite3.connect(path)) as stock:
            stock.execute(sql)
        self.assertEqual(total(db := self.connect(name)), 0)
        self.assertRaisesRegex(sqlite3.Error, "WAL mode", db.execute, "PRAGMA journal_mode = Wal")
        (self.root / f"{name}-wal").write_bytes(b"commits")
        self.assertRaisesRegex(sqlite3.Error, "WAL mode", total, db)
        self.assertEqual((self.root / f"{name}-wal").read_bytes(), b"commits")

    def test_bad_parameters_are_named(self):
        self.assertRaisesRegex(ValueError, "durability", self.connect, durability="full")
        self.assertRaisesRegex(ValueError, "a file", rescind.sqlite.connect, ":memory:")
        with self.assertRaisesRegex(sqlite3.Error, "power or process"):
            sqlite3.connect(f"file:{self.path}?vfs=rescind&durability=", uri=True)
        for files in ("", ".", "..", "a/../..", "/etc", ".rescind"):
            self.assertRaisesRegex(sqlite3.Error, "beneath", self.connect, files=files)
        fill(db := self.connect(), 1)
        outgrow(db)
        fill(other := self.connect("other.db", durability="process"), 1)
        self.assertRaisesRegex(sqlite3.Error, "other durability", outgrow, other)

    def test_any_name_is_a_name(self):
        for name in ("a b?c#d%41&vfs=unix.db", "file:x", os.fsdecode(b"\xff.db")):
            fill(self.connect(name), 1)
            self.assertTrue((self.root / name).exists())
        self.assertEqual(len(os.listdir(self.root)), 3)

"""Rows and files in one commit, on the standard library's SQLite."""

import os
import pathlib
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

from joint_cases import JointCases, files_in, sql

import rescind
from rescind.dbapi import begin


class SqliteCases(JointCases):
    syncs_of_an_upload = 3

    def make_database(self):
        self.path = self.folder / os.fsdecode(b"app \xff?.db")

    def new_connection(self, autocommit=False, path=None, timeout=120):
        level = None if autocommit else ""
        db = sqlite3.connect(path or self.path, timeout=timeout, isolation_level=level)
        db.executescript(f"PRAGMA foreign_keys = on; {self.pragmas}")
        return db

    def copy_database(self):
        copy = self.connect(path=self.folder / "copy.db")
        self.db.backup(copy)
        return copy

    def test_a_power_cut_that_takes_the_stores_prepare_and_commit(self):
        synced = self.folder / "synced"
        for name, commits in (("lost", False), ("new", True)):
            with begin(self.store, self.db) as txn:
                self.add(txn, name)
                subprocess.run(["cp", "-a", self.root, synced], check=True)
                if not commits:
                    txn.rollback()
            self.store.close()
            shutil.rmtree(self.root)
            synced.rename(self.root)
            # It would show that the file system has stayed mounted.
            (self.root / ".rescind/hint").unlink()
            self.store = rescind.open(self.root)
            self.addCleanup(self.store.close)
            self.assertEqual(len(self.store.prepared()), 1)
            self.next_block()
            self.assert_agree()
        self.assert_agree("old", "new")

    def test_a_block_that_cannot_begin_leaves_no_claim(self):
        full = mock.patch("rescind._joint.transaction._declare_gid", side_effect=OSError("full"))
        with full, self.assertRaises(OSError):
            self.next_block()
        self.assert_agree("old")

    def test_a_block_that_changes_no_file_makes_no_sync(self):
        self.store.drain()
        before = self.store.counters().syncs
        with begin(self.store, self.db) as txn:
            sql(self.db, "INSERT INTO albums VALUES (1)")
        self.assertEqual((txn.outcome, self.store.counters().syncs), ("committed", before))

    def test_the_commit_is_durable_before_the_files_follow(self):
        synced, fsync = [], os.fsync

        def note(descriptor):
            synced.append((os.readlink(f"/proc/self/fd/{descriptor}"), len(self.store.prepared())))
            self.assertIn("new", self.rows())
            fsync(descriptor)

        with mock.patch("os.fsync", note), begin(self.store, self.db) as txn:
            self.add(txn, "new")
        self.assertEqual(synced, [(os.path.realpath(self.left_unsynced()), 1)])


class Wal(SqliteCases, unittest.TestCase):
    pragmas = "PRAGMA journal_mode = wal; PRAGMA synchronous = normal"

    def left_unsynced(self):
        return f"{self.path}-wal"

    def test_a_block_takes_no_lock_and_no_snapshot_before_its_first_statement(self):
        other = self.connect(timeout=0)
        with begin(self.store, self.db) as txn:
            txn.create("new", b"data")
            with other:
                sql(other, "INSERT INTO albums VALUES (1)")
            sql(self.db, "INSERT INTO photos VALUES ('new', 'data', 1)")
        self.assert_agree("old", "new")

    if sys.version_info >= (3, 12):

        def test_either_value_of_the_attribute_autocommit(self):
            for self.db.autocommit in (False, True):
                with self.assertRaises(KeyError), begin(self.store, self.db) as txn:
                    self.add(txn, "lost")
                    raise KeyError
                with begin(self.store, self.db) as txn:
                    self.add(txn, str(self.db.autocommit))
            self.assert_agree("old", "False", "True")

    def test_the_connections_factories_are_left_alone(self):
        self.db.row_factory, self.db.text_factory = lambda *_: "row", str.upper
        with begin(self.store, self.db) as txn:
            self.add(txn, "new")
        self.assertIs(self.db.text_factory, str.upper)
        self.assert_agree("old", "new")


class RollbackJournal(SqliteCases, unittest.TestCase):
    pragmas = ""

    def left_unsynced(self):
        return self.folder

    def test_a_reader_that_blocks_the_commit_rolls_both_back(self):
        db, reader = self.connect(timeout=0), self.connect()
        reader.executescript("BEGIN; SELECT * FROM photos")
        with self.assertRaisesRegex(db.OperationalError, "locked"), begin(self.store, db) as txn:
            self.add(txn, "new", db=db)
        self.assert_agree("old")


class Operations(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = pathlib.Path(folder.name)
        self.db = sqlite3.connect(":memory:")
        self.addCleanup(self.db.close)

    def open(self, name, **options):
        root = self.folder / name
        (root / "d").mkdir(parents=True)
        for path in ("a", "b", "d/a", "d/b"):
            (root / path).write_text(path)
        store = rescind.open(root, "process", **options)
        self.addCleanup(store.close)
        return root, store

    def test_nothing_that_was_there_goes_before_the_commit(self):
        root, store = self.open("root")
        before = files_in(root)
        with begin(store, self.db) as txn:
            txn.rmtree("d")
            txn.rename("a", os.fsdecode(b"\xff"))
            with txn.batch() as batch:
                batch.unlink("b")
                batch.create("c", b"c")
            with txn.replacing("b") as file:
                file.write(b"again")
            self.assertLessEqual(before.items(), files_in(root).items())
        self.assertEqual(files_in(root), {os.fsdecode(b"\xff"): "a", "b": "again", "c": "c"})
        self.assertFalse((root / "d").exists())

    def test_a_renamed_file_loses_its_old_name_even_if_it_is_then_written(self):
        root, store = self.open("root")
        with begin(store, self.db) as txn:
            txn.rename("a", "c")
            txn.write("c", 1, b"+")
        self.assertEqual((store.listdir(), (root / "c").read_text()), (["b", "c", "d"], "a+"))

    def test_a_removed_file_that_another_program_writes_again_is_spared(self):
        root, store = self.open("root")
        with begin(store, self.db) as txn:
            txn.unlink("a")
            (root / "a").write_text("again")
        self.assertEqual((root / "a").read_text(), "again")

    def test_random_operations_end_as_in_a_plain_transaction(self):
        def append(txn, path):
            with txn.open(path, "a") as file:
                file.write("+")

        def stream(txn, path):
            with txn.replacing(path) as file:
                file.write(b"streamed")

        def attempt(operation, txn):
            try:
                return operation(txn)
            except OSError:
                return "failed"

        paths = ["a", "b", "c", "d", "d/a", "d/b", "d/c", "e", "e/a"]
        operations = [
            *[lambda txn: txn.unlink(path)] * 3,
            lambda txn: txn.create(path, b"%d" % step),
            lambda txn: txn.replace(path, b"%d" % step),
            lambda txn: txn.rename(path, other),
            lambda txn: txn.rmtree(path),
            lambda txn: txn.rmdir(path),
            lambda txn: txn.mkdir(path),
            lambda txn: txn.read_bytes(path),
            lambda txn: append(txn, path),
            lambda txn: stream(txn, path),
        ]
        for seed in range(int(os.environ.get("RESCIND_SEEDS", "60"))):
            draw = random.Random(seed)
            (root, store), (twin_root, twin) = self.open(f"{seed}"), self.open(f"{seed} twin")
            with self.subTest(seed), store, twin:
                with begin(store, self.db) as txn, twin.begin() as plain:
                    marks = [(txn.savepoint(), plain.savepoint())]
                    for step in range(25):
                        path, other = draw.choices(paths, k=2)
                        operation = draw.choice(operations)
                        results = attempt(operation, txn), attempt(operation, plain)
                        self.assertEqual(*results, (step, operations.index(operation), path, other))
                        if draw.random() < 0.15:
                            marks.append((txn.savepoint(), plain.savepoint()))
                        if draw.random() < 0.08:
                            txn.rollback_to(marks[-1][0])
                            plain.rollback_to(marks[-1][1])
                self.assertEqual(files_in(root), files_in(twin_root))
                self.assertEqual(store.listdir(), twin.listdir())

    def test_another_kind_of_connection_is_refused(self):
        _, store = self.open("root")
        with self.assertRaisesRegex(TypeError, "builtins.str"), begin(store, "app.db"):
            pass

    def test_a_private_store_has_no_file_under_a_name_that_can_be_guessed(self):
        root, store = self.open("root", private=True)
        [home] = (root / ".rescind").iterdir()
        self.assertRegex(home.name, r"^\.private-[0-9a-f]{32}$")
        txn = store.begin()
        with txn.stage("d") as folder:
            self.assertIn(home, folder.parents)
        self.assertRaises(rescind.OutsideRoot, txn.unlink, home / "log")
        (root / "d/another's").write_text("kept")
        txn.rollback()
        [kept] = store.kept()
        self.assertEqual(kept.location.read_text(), "kept")
        store.put_back(kept)
        self.assertEqual((root / "d/another's").read_text(), "kept")
        txn = store.begin()
        txn.unlink("a")
        txn.prepare("gid")
        store.close()
        subprocess.run(["rescind", "rollback", root, "gid"], check=True, capture_output=True)
        self.assertEqual(os.listdir(root / ".rescind"), [home.name])
        self.assertEqual((root / "a").read_text(), "a")

    def test_a_store_that_is_not_private_is_refused_as_one(self):
        root, _ = self.open("root")
        with self.assertRaisesRegex(rescind.Error, "not private"):
            rescind.open(root, "process", private=True)
        self.assertEqual(sorted(os.listdir(root)), [".rescind", "a", "b", "d"])

    def test_the_package_imports_no_framework(self):
        loaded = "{'django', 'sqlalchemy', 'psycopg'} & set(sys.modules)"
        check = f"import sys, rescind.dbapi; sys.exit(bool({loaded}))"
        subprocess.run([sys.executable, "-c", check], check=True)

"""Written against version 0.2, and never edited: it must run with every later package and library.

It covers what 0.2 added.
"""

import asyncio
import contextlib
import os
import sqlite3
import tempfile
import unittest
from pathlib import Path

import rescind
import rescind.aio
import rescind.sqlite


class Additions(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.root = Path(directory.name)
        (self.root / "app").mkdir()
        (self.root / "app/main").write_text("1")
        self.store = rescind.open(self.root)
        self.addCleanup(self.store.close)

    def test_staging(self):
        txn = self.store.begin(timeout=0, label="two")
        with txn.stage(path="app") as folder, txn.replacing(path="image") as file:
            (folder / "main").write_text("2")
            file.write(b"2")
        details = self.store.details(xid=txn.xid)
        self.assertEqual((details.label, details.process), ("two", os.getpid()))
        self.assertLess(details.held_bytes, self.store.disk_bytes())
        (self.root / "app/cache").write_text("theirs")
        self.assertIsNone(txn.outcome)
        txn.rollback()
        self.assertEqual((txn.outcome, self.store.listdir()), ("rolled back", ["app"]))
        (kept,) = self.store.kept()
        self.assertEqual((kept.path, kept.is_partial), ("app/cache", False))
        self.assertEqual(Path(kept.location).read_text(), "theirs")
        self.store.put_back(which=kept)
        self.assertEqual(self.store.listdir("app"), ["cache", "main"])

    def test_setting_aside(self):
        txn = self.store.begin()
        txn.rmtree("app")
        (self.root / "app").write_text("in the way")
        self.assertRaises(rescind.Error, txn.rollback)
        self.assertEqual([(each.xid, each.path) for each in self.store.stuck()], [(txn.xid, "app")])
        self.store.drain(set_aside=True)
        self.assertEqual(self.store.read_text("app/main"), "1")

    def test_waiting(self):
        with self.store.begin() as owner, self.store.begin(timeout=0.001) as waiter:
            self.assertEqual(owner.read_bytes(path="app/main"), b"1")
            with self.assertRaises(rescind.Conflict) as caught:
                waiter.read_text(path="app/main", encoding="ascii")
            self.assertEqual(caught.exception.owner, owner.xid)
        self.assertEqual((rescind.Status.DEADLOCK, rescind.Status.INTERRUPTED), (28, 29))

    def test_pages(self):
        pages = self.store.pages(path="table", page_bytes=512, guard=(0, 20))
        with self.store.begin() as txn:
            pages.resize(transaction=txn, count=2)
        txn = self.store.begin()
        pages.write(transaction=txn, number=2, data=b"a" * 512)
        self.assertEqual(pages.read(number=2, view=txn), b"a" * 512)
        self.assertEqual((pages.count(view="committed"), pages.count(view="latest")), (2, 3))
        txn.rollback(wait=False)
        self.assertEqual(len(pages), 2)
        pages.close()

    def test_asyncio(self):
        async def work():
            async with rescind.aio.open(self.root) as store:
                pages = await store.pages("table", 512)
                async with store.begin(timeout=1, label="async") as txn:
                    await pages.write(txn, 0, b"a" * 512)
                    async with txn.stage("app") as folder:
                        (folder / "main").write_text("2")
                    text = await txn.read_text("app/main")
                return text, txn.outcome, await pages.count(), await store.kept()

        self.assertEqual(asyncio.run(work()), ("2", "committed", 1, []))

    def test_sqlite(self):
        db = rescind.sqlite.connect(path=self.root / "a.db", durability="power", files="app")
        with contextlib.closing(db):
            with db:
                db.execute("INSERT INTO rescind_files (path, data) VALUES ('b/c', 'new')")
            db.execute("DELETE FROM rescind_files")
            db.rollback()
            rows = db.execute("SELECT path, data, size FROM rescind_files ORDER BY path").fetchall()
            self.assertEqual(rows, [("b/c", b"new", 3), ("main", b"1", 1)])
            db.execute("SELECT rescind_error()")
        uri = f"file:{self.root}/a.db?vfs=rescind&durability=power&files=app"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            self.assertEqual(db.execute("SELECT count(*) FROM rescind_files").fetchone(), (2,))


unittest.main()

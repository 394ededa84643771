"""Written against version 0.1, and never edited: it must run with every later package."""

import asyncio
import errno
import os
import tempfile
import unittest
from array import array
from pathlib import Path

import rescind
import rescind.aio
from rescind import Status, pool, undo
from rescind.prepared import Entry, Stage, Summary, read_spill
from rescind.store import Counters, Recovery, Unfinished
from rescind.transaction import Batch


def change_everything(target):
    """The calls, made one by one, so that they can be awaited."""
    yield target.mkdir(path="bin", mode=0o755)
    yield target.create(path="tool", data=b"first", mode=0o700)
    yield target.replace(path=b"tool", data=bytearray(b"second"))
    yield target.rename(old="tool", new=Path("bin/tool"))
    yield target.symlink(target="bin/tool", path="shortcut")
    yield target.write(path="data", offset=2, data=memoryview(b"XYZ"))
    yield target.truncate(path="data", size=4)
    yield target.chmod(path="data", mode=0o640)
    yield target.chown(path="data", uid=-1, gid=os.getegid())
    yield target.setxattr(path="data", name="user.a", value=b"1")
    yield target.removexattr(path="data", name=b"user.a")
    yield target.link(existing="data", path="twin")
    yield target.unlink(path="data")
    yield target.mkdir("gone")
    yield target.rmdir(path="gone")


class Files(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.root = Path(directory.name)
        (self.root / "data").write_bytes(b"0123456789")
        self.store = rescind.open(self.root, durability="power", wait=True, accept_unvouched=False)
        self.addCleanup(self.store.close)

    def assert_changed(self):
        self.assertEqual(self.store.listdir(), ["bin", "shortcut", "twin"])
        self.assertEqual(self.store.read_text("shortcut", encoding="ascii"), "second")
        self.assertEqual(self.store.read_bytes("twin"), b"01XY")
        self.assertEqual(self.store.stat("twin", follow_symlinks=False).st_mode, 0o100640)

    def assert_unchanged(self):
        self.assertEqual(self.store.listdir("."), ["data"])
        self.assertEqual((self.root / "data").read_bytes(), b"0123456789")

    def fails(self, status, call, *arguments):
        with self.assertRaises(rescind.Error) as caught:
            call(*arguments)
        self.assertIs(caught.exception.status, status)
        return caught.exception

    def test_rollback_then_commit(self):
        with self.assertRaises(KeyError), self.store.begin() as txn:
            list(change_everything(txn))
            raise KeyError
        self.assert_unchanged()
        with self.store.begin() as txn:
            list(change_everything(txn))
            txn.rollback(wait=False)
            txn.rollback()
        self.store.settle("bin")
        self.assertFalse(self.store.exists("bin"))
        self.store.drain()
        with self.store.begin() as txn:
            start = txn.savepoint()
            list(change_everything(txn))
            txn.rollback_to(savepoint=start)
            self.assert_unchanged()
            with txn.batch() as batch:
                list(change_everything(batch))
        self.assert_changed()
        self.fails(Status.STATE, txn.rollback)
        self.store.verify()
        counters = self.store.counters()
        self.assertEqual(counters.pending_records, 0)
        self.assertIsInstance(counters.skipped_records, int)
        for name in ("applied_records", "read_records", "appended_bytes", "log_bytes", "syncs"):
            self.assertGreater(getattr(counters, name), 0)
        kinds = rescind.Store, rescind.Transaction, rescind.Savepoint, Batch, Counters
        for value, kind in zip((self.store, txn, start, batch, counters), kinds, strict=True):
            self.assertIsInstance(value, kind)

    def test_trees_and_file_objects(self):
        with self.store.begin() as txn:
            txn.makedirs("a/b", mode=0o700, exist_ok=True)
            with txn.open("a/b/text", mode="x", encoding="latin-1", newline="\r\n") as file:
                file.write("é\n")
            txn.open("data", "ab").write(b"!")
            txn.commit()
        self.assertEqual(self.store.read_bytes("a/b/text"), b"\xe9\r\n")
        with self.store.begin() as txn:
            txn.rmtree("a")
            txn.open("data").write("0123456789")
        self.assert_unchanged()

    def test_errors(self):
        first, second = self.store.begin(), self.store.begin()
        with self.assertRaises(FileExistsError) as caught:
            first.create("data")
        self.assertEqual(
            (caught.exception.errno, caught.exception.filename), (errno.EEXIST, "data")
        )
        self.assertRaises(ValueError, first.create, "a\0")
        self.assertRaises(TypeError, first.create, "a", "text")
        outside = self.fails(Status.OUTSIDE_ROOT, first.unlink, "../x")
        self.assertTrue(
            isinstance(outside, rescind.OutsideRoot) and isinstance(outside, ValueError)
        )
        first.unlink("data")
        conflict = self.fails(Status.CONFLICT, second.create, "data")
        self.assertIsInstance(conflict, rescind.Conflict)
        self.assertEqual(conflict.owner, first.xid)
        (self.root / "data").write_bytes(b"theirs")
        stuck = self.fails(Status.UNRESTORED, first.rollback)
        self.assertEqual((stuck.path, stuck.offset), ("data", None))
        self.store.abandon("data")
        (kept,) = self.root.glob(".rescind/abandoned-*")
        self.assertEqual(kept.read_bytes(), b"0123456789")
        self.store.close()
        self.fails(Status.STATE, second.commit)

    def test_two_phase_commit(self):
        for gid in ("keep", "drop"):
            with self.store.begin() as txn:
                txn.create(gid)
                txn.prepare(gid=gid)
        self.fails(Status.DUPLICATE_GID, self.store.begin().prepare, "keep")
        self.store.close()
        with rescind.open(self.root) as store:
            self.assertIsInstance(store.recovery(), Recovery)
            self.assertEqual(store.recovery().prepared_transactions, 2)
            self.assertEqual(store.prepared(), ["keep", "drop"])
            last = store.unfinished()[1]
            self.assertIsInstance(last, Unfinished)
            found = last.xid, last.phase, last.records, last.gid, last.is_stuck
            self.assertEqual(found, (txn.xid, "prepared", 1, "drop", False))
            store.commit_prepared(gid="keep")
            store.rollback_prepared(gid="drop", wait=True)
            self.fails(Status.NOT_FOUND, store.commit_prepared, "drop")
            self.assertEqual(store.listdir(), ["data", "keep"])

    def test_asyncio(self):
        async def main():
            async with rescind.aio.open(self.root) as store:
                async with store.begin() as txn:
                    start = await txn.savepoint()
                    await txn.makedirs("a/b")
                    await txn.rollback_to(start)
                    for call in change_everything(txn):
                        await call
                txn = store.begin()
                await txn.rmtree("bin")
                async with txn.batch() as batch:
                    batch.unlink("twin")
                await txn.prepare("g")
                self.assertEqual(await store.prepared(), ["g"])
                await store.rollback_prepared("g", wait=False)
                self.assertEqual(await store.read_text("bin/tool"), "second")
                await store.drain()
                self.assertEqual(await store.unfinished(), [])
                self.assertIsInstance(store.blocking, rescind.Store)
            await (await rescind.aio.open(self.root)).close()

        asyncio.run(main())
        self.assert_changed()


class InMemory(unittest.TestCase):
    def test_pool(self):
        descriptors = array("I", [7, 0, 9, 0, 7, 5])
        layout, tail = pool.Layout(stride=8, relation=0, block=4), pool.Truncate(0, 0, 7, {0: 1})
        self.assertEqual(pool.scan(descriptors, layout, [tail, pool.DropRelation(0, 0, 9)]), [1, 2])
        self.assertEqual(
            pool.scan(descriptors, layout, [pool.DropDatabase(1)], start=1, stop=2), [1]
        )
        index = pool.Index(descriptors, layout)
        descriptors[2:4] = array("I", [7, 3])
        self.assertRaises(rescind.Error, index.verify)
        index.update(1)
        self.assertEqual(index.scan([tail]), [1, 2])
        self.assertEqual(pool.Layout.POSTGRES.stride, 64)

    def test_log(self):
        log, pages, undone = undo.Log(4096), {1: bytearray(b"new")}, []
        first = log.append_page_image(7, 0, page=1, offset=0, image=b"old")
        head = log.append(7, first, kind=undo.FIRST_HOST_KIND, keys=[2], payload=b"row")
        self.assertEqual(log.read(head), undo.Record(head, 7, first, 256, (2,), 0, b"row"))
        self.assertEqual([each.kind for each in log.walk(7, head)], [256, undo.KIND_PAGE_IMAGE])
        self.assertEqual(log.rollback(7, head, pages.get, savepoint=0, undo=undone.append), 0)
        self.assertEqual((pages[1], undone), (b"old", [log.read(head)]))
        log.discard(log.end)

    def test_tracker(self):
        tracker = undo.Tracker(transactions=4, keys=16)
        first, second = tracker.begin(7), tracker.begin(8)
        self.assertTrue(tracker.track(first, 10, [1], value=1) and tracker.track(first, 20, [2]))
        savepoint = tracker.savepoint(first)
        tracker.track(first, 30, [3])
        self.assertEqual(tracker.unwind(first, savepoint), undo.Batch(first, [30]))
        tracker.confirm(first, 1)
        self.assertRaises(rescind.Conflict, tracker.track, second, 40, [1])
        self.assertTrue(tracker.abort(first, threshold_records=0))
        self.assertEqual((tracker.owner(1), tracker.settle(1).positions), (7, [10]))
        tracker.confirm(first, 1)
        self.assertEqual(tracker.drain(budget_records=4).positions, [20])
        tracker.confirm(first, 1)
        tracker.commit(second)
        self.assertEqual(tracker.summarize(), undo.Summary(0, 0, 0, None))

    def test_prepared(self):
        table = rescind.PreparedTable(4, seed=1)
        table.reserve(7, "a")
        table.set_positions(7, 100, 200)
        table.replay(8, "b", 300, 400)
        table.set_host_word(8, 42)
        self.assertRaises(rescind.Error, table.add, 9, "a", 0, 0)
        self.assertEqual(table.find(gid="b"), Entry(8, "b", 300, 400, 42, Stage.LOGGED))
        with table.checkpoint(redo=250) as entries:
            file = table.pack(250, [(entry, b"state") for entry in entries])
        self.assertEqual(table.summarize(), Summary(2, 1, 0, 7, 300))
        self.assertEqual([(entry.xid, state) for entry, state in read_spill(file)], [(7, b"state")])
        self.assertTrue(table.remove(7).spilled)
        loaded = rescind.PreparedTable(4)
        self.assertEqual((loaded.load(file), len(loaded), next(iter(loaded)).gid), (250, 1, "a"))

    def test_statuses_and_version(self):
        self.assertEqual([int(status) for status in Status][:28], list(range(28)))
        self.assertRegex(rescind.__version__, r"^\d+\.\d+\.\d+")


unittest.main()

"""Paged files, as a Python engine would use them."""

import asyncio
import gc
import pathlib
import tempfile
import unittest

import rescind
import rescind.aio


def page(byte):
    return bytes([byte]) * 512


class PagesTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = pathlib.Path(folder.name)
        self.store = rescind.open(self.root)
        self.addCleanup(self.store.close)
        self.pages = self.store.pages("table.db", page_bytes=512)
        with self.store.begin() as txn:
            self.pages.write(txn, 1, page(1))

    def test_growth_shrinking_and_savepoints_roll_back(self):
        pages, txn = self.pages, self.store.begin()
        pages.write(txn, 7, bytearray(page(7)))
        savepoint = txn.savepoint()
        pages.resize(txn, 1)
        self.assertEqual((len(pages), pages.count("committed")), (1, 2))
        txn.rollback_to(savepoint)
        self.assertEqual((len(pages), pages.read(7, txn), pages.read(5)), (8, page(7), page(0)))
        txn.rollback(wait=False)
        self.assertEqual((len(pages), pages.read(1)), (2, page(1)))
        self.store.drain()
        self.assertEqual((self.root / "table.db").read_bytes(), page(0) + page(1))

    def test_a_prepared_write_outlives_its_store(self):
        txn = self.store.begin()
        self.pages.write(txn, 0, page(9))
        txn.prepare("pay")
        self.store.close()
        with self.assertRaisesRegex(rescind.Error, "closed"):
            self.pages.read(0)
        with rescind.open(self.root) as store:
            pages = store.pages("table.db", 512)
            self.assertEqual(pages.read(0, "committed"), page(0))
            store.commit_prepared("pay")
            self.assertEqual(pages.read(0, "committed"), page(9))

    def test_it_keeps_its_store_open(self):
        pages = rescind.open(self.root).pages("table.db", 512)
        gc.collect()
        self.assertEqual(pages.read(1), page(1))

    def test_mistakes_are_named_and_change_nothing(self):
        with self.store.begin() as txn, self.store.begin() as other:
            for number in (-1, 2, 2**70):
                self.assertRaises(IndexError, self.pages.read, number)
            self.assertRaisesRegex(ValueError, "512 bytes", self.pages.write, txn, 0, b"short")
            self.assertRaises(ValueError, self.pages.write, txn, 2**60, page(0))
            self.assertRaises(ValueError, self.pages.resize, txn, -1)
            self.assertRaises(TypeError, self.pages.resize, None, 1)
            self.assertRaises(ValueError, self.pages.read, 0, "newest")
            self.assertRaises(FileNotFoundError, self.store.pages, "no/table.db", 512)
            self.pages.write(txn, 1, page(1))
            self.assertRaises(rescind.Conflict, self.pages.write, other, 1, page(2))
        self.assertRaisesRegex(rescind.Error, "ended", self.pages.resize, txn, 0)
        self.assertEqual((self.root / "table.db").read_bytes(), page(0) + page(1))

    def test_a_guard_is_up_only_while_undo_is_pending(self):
        pages, txn = self.store.pages("table.db", 512, guard=(8, 100)), self.store.begin()
        pages.resize(txn, 1)
        self.assertEqual((self.root / "table.db").read_bytes()[8:12], b"rscd")
        self.assertEqual(pages.read(0), page(0))
        txn.commit()
        self.assertEqual((self.root / "table.db").read_bytes(), page(0))

    def test_asyncio(self):
        async def main():
            async with rescind.aio.open(self.root) as store:
                pages = await store.pages("table.db", page_bytes=512)
                async with store.begin() as txn:
                    await pages.write(txn, 2, page(2))
                    await pages.resize(txn, 4)
                    self.assertEqual(await pages.read(2, txn), page(2))
                return await pages.count()

        self.assertEqual(asyncio.run(main()), 4)

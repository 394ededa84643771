import copy
import doctest
import threading
import unittest

import rescind
from rescind import PreparedTable, Status
from rescind.prepared import Entry, Stage, read_spill


def load_tests(loader, tests, pattern):
    tests.addTests(doctest.DocTestSuite(rescind.prepared))
    return tests


def spill(table, redo, previous=None):
    with table.checkpoint(redo) as entries:
        return table.pack(redo, [(entry, b"state %d" % entry.xid) for entry in entries], previous)


class PreparedTableTest(unittest.TestCase):
    def setUp(self):
        self.table = PreparedTable(3)
        self.table.add(7, "a", 10, 20)

    def assert_fails(self, status, call, *arguments):
        with self.assertRaises(rescind.Error) as caught:
            call(*arguments)
        self.assertEqual(caught.exception.status, status)
        return str(caught.exception)

    def test_find_and_remove(self):
        entry = Entry(7, "a", 10, 20)
        self.assertEqual([self.table.find(xid=7), self.table.find(gid="a")], [entry, entry])
        self.assertEqual(self.table.remove(7), entry)
        self.assertEqual([self.table.find(xid=7), self.table.find(gid="a")], [None, None])
        self.assertIsNone(self.table.find(gid="x" * 201))
        self.assertRaises(KeyError, self.table.remove, 7)

    def test_any_gid_of_up_to_200_bytes_comes_back(self):
        for gid in ["", "a\0b", "é" * 100, "\udcff", "x" * 200]:
            self.table.add(2**64 - 1, gid, 0, 0)
            self.assertEqual(self.table.find(gid=gid).xid, 2**64 - 1)
            self.assertEqual(self.table.remove(2**64 - 1).gid, gid)

    def test_refusals_change_nothing(self):
        self.assert_fails(Status.DUPLICATE_XID, self.table.add, 7, "b", 1, 2)
        self.assert_fails(Status.DUPLICATE_GID, self.table.add, 8, "a", 1, 2)
        too_long = [(8, "é" * 101, 1, 2), (8, "x" * 201, 1, 2)]
        for arguments in [*too_long, (-1, "b", 1, 2), (2**64 + 8, "b", 1, 2), (8, "b", 2, 1)]:
            self.assertRaises(ValueError, self.table.add, *arguments)
        for arguments in [("8", "b", 1, 2), (8, b"b", 1, 2), (8, None, 1, 2), (8, "b", 1.0, 2)]:
            self.assertRaises(TypeError, self.table.add, *arguments)
        self.assertRaises(TypeError, self.table.find)
        self.assertRaises(TypeError, self.table.find, 7, "a")
        self.assertRaises(TypeError, copy.copy, self.table)
        self.assertEqual(list(self.table), [Entry(7, "a", 10, 20)])
        self.assert_fails(Status.FULL, PreparedTable(0).add, 1, "a", 1, 2)
        self.assertRaises(ValueError, PreparedTable, 2**40)

    def test_reserving_replaying_and_log_order(self):
        self.table.reserve(1, "r", host_word=5)
        self.table.replay(9, "a", 1, 2)
        self.assertEqual([entry.xid for entry in self.table], [9, 7, 1])
        self.table.set_positions(1, 3, 4)
        self.table.set_host_word(1, 6)
        self.assertEqual(list(self.table)[1], Entry(1, "r", 3, 4, 6, Stage.LOGGED))
        self.assert_fails(Status.STATE, self.table.set_positions, 1, 3, 4)
        self.assertRaises(KeyError, self.table.set_host_word, 2, 0)

    def test_a_checkpoint_spills_only_if_its_block_succeeds(self):
        self.table.add(8, "b", 20, 30)
        with self.assertRaises(OSError), self.table.checkpoint(20):
            raise OSError
        self.assertFalse(self.table.find(7).spilled)
        with self.table.checkpoint(20) as entries:
            self.table.add(9, "c", 1, 2)
        self.assertEqual([entry.xid for entry in entries], [7])
        self.assertEqual([entry.spilled for entry in self.table], [False, True, False])
        removed = self.table.remove(7)
        self.table.add(10, "d", 40, 50)
        self.assertTrue(removed.spilled)

    def test_an_overtaken_checkpoint_marks_nothing(self):
        with self.assertRaises(rescind.Error), self.table.checkpoint(20), self.table.checkpoint(0):
            pass
        self.assertFalse(self.table.find(7).spilled)

    def test_summary(self):
        summary = self.table.summarize()
        self.assertEqual((summary.oldest_xid, summary.oldest_position), (7, 10))
        self.assertEqual(str(summary), "1 prepared transaction: 0 spilled, 1 in the log")
        detail = 'prepared transaction 7 ("a"): in the log from 10 to 20'
        self.assertEqual(str(self.table.remove(7)), detail)
        summary = self.table.summarize()
        self.assertEqual((summary.oldest_xid, summary.oldest_position), (None, None))

    def test_spill_files(self):
        first = spill(self.table, 20)
        self.table.add(8, "b", 20, 30)
        self.assert_fails(Status.NOT_FOUND, spill, self.table, 30)
        second = spill(self.table, 30, first)
        self.assertEqual([state for _, state in read_spill(second)], [b"state 7", b"state 8"])
        loaded = PreparedTable(3)
        message = self.assert_fails(Status.DAMAGED, loaded.load, second[:-1] + b"!")
        self.assertIn(f"offset {len(first)}", message)
        self.assert_fails(Status.FULL, PreparedTable(1).load, second)
        self.assert_fails(Status.DAMAGED, read_spill, b"")
        self.assertEqual(loaded.load(second), 30)
        loaded.replay(8, "b", 20, 30)
        self.assertEqual(list(loaded), list(self.table))

    def test_threads_share_a_table(self):
        table = PreparedTable(4000)

        def work(first):
            for xid in range(first, first + 1000):
                table.add(xid, str(xid), xid, xid + 1)
                if xid % 2:
                    table.remove(xid)

        threads = [threading.Thread(target=work, args=(n * 1000,)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        with table.checkpoint(4000) as entries:
            self.assertEqual([entry.xid for entry in entries], list(range(0, 4000, 2)))

import copy
import random
import unittest

import rescind
from rescind.undo import Batch, Log, Summary, Tracker


class Chains(unittest.TestCase):
    def test_interleaved_chains_roll_back_to_a_savepoint_and_to_their_start(self):
        rng, log, heads = random.Random(1), Log(1 << 20), [0, 0]
        pages = [bytearray(64) for _ in range(8)]

        def change(times):
            for _ in range(times):
                page, at = rng.randrange(8), rng.randrange(56)
                xid, image = page % 2, pages[page][at : at + 8]
                heads[xid] = log.append_page_image(xid, heads[xid], page, at, image)
                pages[page][at : at + 8] = rng.randbytes(8)

        change(1000)
        savepoint, then = log.end, copy.deepcopy(pages)
        change(1000)
        for target, expected in ((savepoint, then), (0, [bytes(64)] * 8)):
            for xid in (0, 1):
                heads[xid] = log.rollback(xid, heads[xid], pages.__getitem__, savepoint=target)
            self.assertEqual(pages, expected)

    def test_other_kinds_go_to_the_caller_newest_first(self):
        log, head, undone = Log(1 << 16), 0, []
        for number in range(300):
            head = log.append(7, head, 300, [number, 999], b"%d" % number)
        log.rollback(7, head, None, undo=undone.append)
        self.assertEqual(undone, list(log.walk(7, head)))
        self.assertEqual([int(record.payload) for record in undone], list(range(299, -1, -1)))
        self.assertEqual((log.read(head).kind, log.read(head).keys), (300, (299, 999)))

    def test_misuse_raises(self):
        log = Log(256)
        head = log.append_page_image(7, 0, 1, 60, b"8 bytes.")
        for error, call in (
            (ValueError, lambda: Log(8)),
            (ValueError, lambda: log.append(7, head, 1, [1], b"")),
            (ValueError, lambda: log.append(7, head, 256, range(9), b"")),
            (ValueError, lambda: log.append(7, head, 256, [], b"")),
            (ValueError, lambda: log.rollback(7, head, lambda _: bytearray(64))),
            (TypeError, lambda: log.rollback(7, head, lambda _: bytes(99))),
            (TypeError, lambda: log.append(7, head, 256, [1], "text")),
            (TypeError, lambda: copy.copy(log)),
            (rescind.Error, lambda: log.append(7, head, 256, [1], bytes(999))),
            (rescind.Error, lambda: log.read(head + 8)),
            (rescind.Error, lambda: log.rollback(7, head, lambda _: log.discard(log.end))),
        ):
            self.assertRaises(error, call)
        with self.assertRaisesRegex(rescind.Error, f"offset {head}"):
            list(log.walk(8, head))


class Abort(unittest.TestCase):
    def test_a_key_is_settled_alone_and_the_drain_does_the_rest(self):
        tracker = Tracker(2, 200)
        a, b = tracker.begin(10), tracker.begin(11)
        for key in range(100):
            self.assertTrue(tracker.track(a, 1000 + key, [key], value=1))
        self.assertFalse(tracker.track(a, 2000, [5], value=1))
        self.assertRaises(rescind.Conflict, tracker.track, b, 2000, [5])
        self.assertTrue(tracker.abort(a, threshold_records=99))
        self.assertEqual((tracker.owner(5), tracker.summarize()), (10, Summary(1, 1, 100, 1000)))

        self.assertEqual(tracker.settle(5), Batch(a, [1005]))
        tracker.confirm(a, 1)
        self.assertEqual((tracker.settle(5), tracker.owner(5)), (None, None))
        savepoint = tracker.savepoint(b)
        tracker.track(b, 2000, [5])
        self.assertEqual(tracker.unwind(b, savepoint), Batch(b, [2000]))
        tracker.confirm(b, 1)
        tracker.commit(b)

        drained = []
        while batch := tracker.drain(7):
            drained += batch.positions
            tracker.confirm(batch.transaction, len(batch.positions))
        self.assertEqual(drained, [at for at in range(1099, 999, -1) if at != 1005])
        self.assertEqual(tracker.summarize(), Summary(0, 0, 0, None))
        self.assertRaises(rescind.Error, tracker.commit, a)
        self.assertRaises(ValueError, tracker.drain, 0)
        self.assertRaises(ValueError, Tracker, 0, 1)

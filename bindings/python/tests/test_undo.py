import copy
import mmap
import os
import random
import signal
import threading
import unittest

import rescind
from rescind.undo import Batch, Chain, Log, RecoverableLog, Summary, Tracker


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

    def test_a_rollback_resumes_after_its_budget_and_after_each_callbacks_exception(self):
        log, head, pages = Log(1 << 16), 0, [bytearray(b"%d" % page * 9) for page in range(3)]
        before = copy.deepcopy(pages)
        for number in range(60):
            page = pages[number % 3]
            if number % 7 == 0:
                head = log.append(7, head, 256, [number % 3], b"")
                page.reverse()
            else:
                head = log.append_page_image(
                    7, head, number % 3, number % 5, page[number % 5 :][:2]
                )
                page[number % 5] = number
        rng, chain, locked, stops = random.Random(1), Chain(7, head), [], set()

        def sometimes_fail(where):
            if rng.random() < 0.2:
                raise OSError(where)

        def lock(page):
            sometimes_fail("lock")
            locked.append(page)
            return pages[page]

        def unlock(page):
            locked.remove(page)
            sometimes_fail("unlock")

        def undo(record):
            sometimes_fail("undo")
            pages[record.keys[0]].reverse()

        while True not in stops:
            try:
                stops.add(log.recover([chain], lock, unlock=unlock, undo=undo, budget_records=3))
            except OSError as error:
                stops.add(str(error))
            self.assertEqual(locked, [])
        self.assertEqual((pages, chain.head), (before, 0))
        self.assertEqual(stops, {True, False, "lock", "unlock", "undo"})

    def test_another_thread_appends_during_a_rollback_and_its_discard_waits(self):
        log, page, appended = Log(4096), bytearray(3), threading.Event()
        head = log.append_page_image(7, 0, 0, 0, b"old")

        def append_and_discard():
            log.append_page_image(8, 0, 1, 0, b"new")
            appended.set()
            log.discard(log.end)

        def lock(_):
            other.start()
            self.assertTrue(appended.wait(60))
            other.join(0.05)
            self.assertEqual(log.read(head).payload, b"old")
            return page

        other = threading.Thread(target=append_and_discard)
        log.rollback(7, head, lock)
        other.join()
        self.assertEqual(page, b"old")
        self.assertRaises(rescind.Error, log.read, head)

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


class Recovery(unittest.TestCase):
    def setUp(self):
        self.memory, self.cells = mmap.mmap(-1, 1 << 16), mmap.mmap(-1, 8)
        self.page = lambda cell: memoryview(self.cells)[cell : cell + 1]
        child = os.fork()
        if child == 0:
            try:
                self.work()
                os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        self.assertEqual(os.waitpid(child, 0)[1], signal.SIGKILL)
        self.assertEqual(self.cells[:], bytes([1, 2, 2, 1, 3, 0, 0, 0]))

    def work(self):
        """1 aborts, and 2 commits cells 1 and 2, of which 1 had changed the first. 3 is open."""
        tracker = Tracker(4, 99)
        log = RecoverableLog(self.memory, 4, tracker)

        def change(transaction, cell, value):
            while batch := tracker.settle(cell):
                log.apply(batch, self.page)
            log.write_page_image(transaction, cell, 0, self.page(cell))
            self.cells[cell] = value

        first, second, third = (log.begin(xid) for xid in (1, 2, 3))
        for cell in (0, 1, 3):
            change(first, cell, 1)
        self.assertRaises(rescind.Conflict, log.write_page_image, second, 1, 0, b"x")
        log.abort(first)
        change(second, 1, 2)
        change(second, 2, 2)
        savepoint = log.savepoint(second)
        change(second, 2, 9)
        chain = log.chain(second, savepoint)
        log.recover([chain], self.page)
        log.rolled_back([chain])
        log.commit(second)
        log.write(third, 256, [4], b"")
        self.cells[4] += 3

    def undo(self, record):
        self.cells[record.keys[0]] -= 3

    def test_at_once(self):
        log = RecoverableLog(self.memory, 4)
        chains = log.find_unfinished()
        self.assertEqual([chain.xid for chain in chains], [1, 3])
        self.assertTrue(log.recover(chains, self.page, undo=self.undo))
        log.rolled_back(chains)
        self.assertEqual(self.cells[:], bytes([0, 2, 2, 0, 0, 0, 0, 0]))
        self.assertEqual(log.find_unfinished(), [])

    def test_through_a_tracker_which_keeps_what_was_not_synced(self):
        tracker = Tracker(4, 99)
        log = RecoverableLog(self.memory, 4, tracker)
        self.assertEqual(log.find_unfinished(), [])
        with self.assertRaises(ZeroDivisionError):
            log.apply(tracker.settle(0), self.page, sync=lambda: 1 / 0)
        self.assertEqual(tracker.summarize().pending_records, 3)
        while batch := tracker.drain():
            log.apply(batch, self.page, undo=self.undo)
        self.assertEqual(self.cells[:], bytes([0, 2, 2, 0, 0, 0, 0, 0]))

    def test_memory_that_holds_something_else_is_left_alone(self):
        self.memory[:5] = b"other"
        before = self.memory[:]
        self.assertRaises(rescind.Error, RecoverableLog, self.memory, 4)
        self.assertRaises(ValueError, RecoverableLog, bytearray(), 4)
        self.assertEqual(self.memory[:], before)

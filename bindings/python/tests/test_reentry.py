"""Signal handlers and finalisers, run at every point of a call, never reach a freed handle."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import unittest

from trees import RootTest

import rescind
from rescind.pool import DropRelation, Index, Layout
from rescind.undo import Log


def between_bytecodes(point, intrude, work):
    """Runs `intrude` before the bytecode numbered `point`, as a signal handler would."""
    count = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == point:
            intrude()
        return trace

    # Python 3.12 traces opcodes only if some frame has asked beforehand.
    sys._getframe().f_trace_opcodes = True
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)


def in_a_collection(point, intrude, work):
    """Runs `intrude` in the collection numbered `point`. Before 3.12, C code starts them too."""
    count, thresholds, kept = itertools.count(), gc.get_threshold(), []

    def collected(phase, _):
        if phase == "stop":
            if next(count) == point:
                intrude()
            # So that the very next allocation starts another.
            kept.extend((set(), set()))

    gc.callbacks.append(collected)
    gc.set_threshold(1, 1 << 30, 1 << 30)
    try:
        work()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(collected)


def at_every_point(interleave, arrange):
    """`arrange` is a context that gives an intruder and the work. Returns how many points."""
    for point in itertools.count():
        intruded = []
        with arrange() as (intruder, work):

            def intrude(intruder=intruder, intruded=intruded):
                intruded.append(True)
                with contextlib.suppress(rescind.Error):
                    intruder()

            interleave(point, intrude, work)
        if not intruded:
            return point


class Handles(RootTest):
    """Run by `Poisoned`, in a process where a use after free is a crash."""

    def interleave(self, arrange):
        self.assertGreater(at_every_point(between_bytecodes, arrange), 20)
        at_every_point(in_a_collection, arrange)

    def end_a_transaction(self, end, call):
        @contextlib.contextmanager
        def arrange():
            txn = store.begin()
            txn.create("new")

            def work():
                try:
                    call(txn)
                except rescind.Error as error:
                    self.assertEqual(error.status, rescind.Status.STATE)

            yield lambda: end(txn), work
            if txn.outcome is None:
                txn.rollback()
            self.assertEqual(store.exists("new"), txn.outcome != "rolled back")
            self.assertEqual(store.prepared(), ["g"] * (txn.outcome == "prepared"))
            if txn.outcome == "prepared":
                store.rollback_prepared("g")
            self.assertEqual(store.unfinished(), [])
            (self.root / "new").unlink(missing_ok=True)

        with rescind.open(self.root, "process") as store:
            self.interleave(arrange)

    def test_a_transaction_ends_during_each_of_its_calls(self):
        ends = [lambda txn: txn.rollback(), lambda txn: txn.commit(), lambda txn: txn.prepare("g")]
        calls = [lambda txn: txn.chmod("new", 0o600), lambda txn: txn.savepoint(), *ends]
        for end, call in itertools.product(ends, calls):
            self.end_a_transaction(end, call)

    def test_a_store_closes_during_each_kind_of_call(self):
        def block(store):
            with store.begin() as txn:
                pass
            self.assertEqual(txn.outcome, "committed")

        for call in (block, rescind.Store.counters, rescind.Store.drain, rescind.Store.close):

            @contextlib.contextmanager
            def arrange(call=call):
                def work():
                    try:
                        call(store)
                    except rescind.Error as error:
                        self.assertEqual(error.status, rescind.Status.STATE)

                with rescind.open(self.root, "process") as store:
                    yield store.close, work
                self.assertIn("closed", repr(store))

            with rescind.open(self.root, "process"):
                self.interleave(arrange)


class Poisoned(unittest.TestCase):
    def test_handles(self):
        poison = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        result = subprocess.run(
            [sys.executable, __file__, "Handles"],
            env=os.environ | poison,
            capture_output=True,
            text=True,
            timeout=600,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(result.stderr, r"Ran [1-9].*\s+OK\n")


class Structures(unittest.TestCase):
    def test_a_record_is_not_overwritten_while_it_is_copied(self):
        for read in (lambda log, head: log.read(head), lambda log, head: next(log.walk(7, head))):

            @contextlib.contextmanager
            def arrange(read=read):
                log = Log(4096)
                head = log.append(7, 0, 256, [1], b"a" * 1000)

                def overwrite():
                    for _ in range(8):
                        log.discard(log.end)
                        log.append(8, 0, 256, [2], b"b" * 1000)

                def work():
                    with contextlib.suppress(rescind.Error, ValueError):
                        self.assertEqual(read(log, head).payload, b"a" * 1000)

                yield overwrite, work

            self.assertGreater(at_every_point(between_bytecodes, arrange), 20)

    def test_an_index_is_updated_during_an_update(self):
        @contextlib.contextmanager
        def arrange():
            descriptors = memoryview(bytearray(16)).cast("I")
            index = Index(descriptors, Layout(stride=8, relation=0, block=4))
            descriptors[0] = 7
            yield lambda: index.update(0), lambda: index.update(0)
            self.assertEqual(index.scan([DropRelation(0, 0, 7)]), [0])

        self.assertGreater(at_every_point(between_bytecodes, arrange), 20)


def load_tests(loader, *_):
    return unittest.TestSuite(map(loader.loadTestsFromTestCase, (Poisoned, Structures)))


if __name__ == "__main__":
    unittest.main()

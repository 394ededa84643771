"""Transactions that wait for each other. Long timeouts only turn a hang into a failure."""

import asyncio
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import rescind
import rescind.aio

PATIENT = 60


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = folder.name
        self.store = rescind.open(self.root, "process")
        self.addCleanup(self.store.close)
        with self.store.begin() as txn:
            txn.create("count", b"0")

    def wait_until_one_waits_for(self, path):
        """A newcomer then stands behind it, where the path's directory is what it waits for."""
        deadline = time.monotonic() + PATIENT
        while time.monotonic() < deadline:
            with self.store.begin() as probe:
                try:
                    probe.read_bytes(path)
                except rescind.Conflict:
                    return
            time.sleep(0.001)
        self.fail("no one waited")

    def blocked_directory(self):
        with self.store.begin() as txn:
            txn.mkdir("d")
            txn.create("d/probe")
        owner = self.store.begin()
        owner.create("d/owned")
        return owner


class Waiting(Case):
    def test_threads_that_read_and_replace_lose_no_update(self):
        def add(_):
            with self.store.begin(timeout=PATIENT) as txn:
                txn.replace("count", b"%d" % (int(txn.read_text("count")) + 1))

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(add, range(300)))
        self.assertEqual(self.store.read_text("count"), "300")

    def test_uploads_into_new_directories_need_no_retry(self):
        def upload(number):
            folder = f"{number // 40}/{number // 8}"
            with self.store.begin(timeout=PATIENT) as txn:
                txn.makedirs(folder, exist_ok=True)
                with txn.open(f"{folder}/{number}") as file:
                    file.write("x")
                if number % 3 == 0:
                    txn.rollback(wait=False)
            return f"{folder}/{number}"

        with ThreadPoolExecutor(4) as pool:
            paths = list(pool.map(upload, range(400)))
        self.assertEqual(
            [self.store.exists(each) for each in paths], [n % 3 != 0 for n in range(400)]
        )

    def test_a_read_keeps_others_off_even_a_missing_file(self):
        reader, other = self.store.begin(), self.store.begin(timeout=0.01)
        reader.write("count", 1, b"1")
        self.assertEqual(reader.read_bytes("count"), b"01")
        with self.assertRaises(FileNotFoundError):
            reader.read_bytes("missing")
        for change in (lambda: other.unlink("count"), lambda: other.create("missing")):
            with self.assertRaises(rescind.Conflict) as caught:
                change()
            self.assertEqual(caught.exception.owner, reader.xid)

    def test_a_deadlock_is_a_conflict_for_one_side(self):
        both = threading.Barrier(2)

        def cross(names):
            try:
                with self.store.begin(timeout=math.inf) as txn:
                    txn.replace(names[0], b"")
                    both.wait(PATIENT)
                    txn.replace(names[1], b"")
            except rescind.Conflict as error:
                return error.status
            return rescind.Status.OK

        with ThreadPoolExecutor(2) as pool:
            statuses = set(pool.map(cross, ["ab", "ba"]))
        self.assertEqual(statuses, {rescind.Status.OK, rescind.Status.DEADLOCK})

    def test_bad_timeouts_are_refused(self):
        for timeout, error in ((-1, ValueError), (math.nan, ValueError), ("5", TypeError)):
            with self.assertRaisesRegex(error, "timeout"):
                self.store.begin(timeout=timeout)
        self.assertEqual(self.store.unfinished(), [])

    def test_closing_ends_another_threads_wait(self):
        _owner, other = self.blocked_directory(), rescind.open(self.root, "process")
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(other.begin(timeout=math.inf).chmod, "d", 0o700)
            self.wait_until_one_waits_for("d/probe")
            other.close()
            with self.assertRaisesRegex(rescind.Error, "has ended"):
                waiting.result(PATIENT)

    def test_ctrl_c_ends_a_wait(self):
        _owner = self.blocked_directory()
        program = """if True:
            import math, signal, sys, rescind
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with rescind.open(sys.argv[1], "process") as s, s.begin(timeout=math.inf) as txn:
                try:
                    txn.chmod("d", 0o700)
                except KeyboardInterrupt:
                    txn.replace("count", b"went on")
        """
        with subprocess.Popen([sys.executable, "-c", program, self.root]) as child:
            self.addCleanup(child.kill)
            self.wait_until_one_waits_for("d/probe")
            child.send_signal(signal.SIGINT)
            self.assertEqual(child.wait(PATIENT), 0)
        self.assertEqual(self.store.read_text("count"), "went on")

    def test_a_signal_handler_may_end_either_side_of_a_wait(self):
        owner, waiter = self.blocked_directory(), self.store.begin(timeout=PATIENT)
        self.addCleanup(signal.signal, signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))

        def change_and_then(handle):
            signal.signal(signal.SIGUSR1, lambda *_: handle())
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.wait_until_one_waits_for, "d/probe").add_done_callback(
                    lambda _: os.kill(os.getpid(), signal.SIGUSR1)
                )
                waiter.chmod("d", 0o700)

        with self.assertRaisesRegex(rescind.Error, "in the middle of another call"):
            change_and_then(lambda: waiter.unlink("count"))
        with self.assertRaisesRegex(rescind.Error, "has ended"):
            change_and_then(waiter.rollback)
        waiter = self.store.begin(timeout=PATIENT)
        change_and_then(owner.commit)
        waiter.commit()
        self.assertEqual(self.store.stat("d").st_mode & 0o777, 0o700)


class Asyncio(Case):
    def test_more_waiters_than_the_loop_has_threads(self):
        async def add(store):
            async with store.begin(timeout=PATIENT) as txn:
                count = int(await txn.read_text("count"))
                await txn.replace("count", b"%d" % (count + 1))

        async def main():
            async with rescind.aio.open(self.root, "process") as store:
                await asyncio.gather(*(add(store) for _ in range(60)))

        asyncio.run(main())
        self.assertEqual(self.store.read_text("count"), "60")

    def test_a_cancel_ends_a_wait(self):
        _owner = self.blocked_directory()

        async def change(txn):
            async with txn:
                await txn.chmod("d", 0o700)

        async def main():
            async with rescind.aio.open(self.root, "process") as store:
                txn = store.begin(timeout=math.inf)
                task = asyncio.create_task(change(txn))
                await asyncio.to_thread(self.wait_until_one_waits_for, "d/probe")
                task.cancel()
                await asyncio.wait([task], timeout=PATIENT)
                self.assertEqual((task.cancelled(), txn.outcome), (True, "rolled back"))

        asyncio.run(main())


class StoppedProcessTest(Case):
    def test_a_timeout_bounds_the_wait_to_begin(self):
        program = (
            "import sys, rescind\n"
            "store = rescind.open(sys.argv[1], 'process')\n"
            "print(flush=True)\n"
            "while True: store.unfinished()"
        )
        crowd = [self.store.begin() for _ in range(500)]
        with subprocess.Popen(
            [sys.executable, "-c", program, self.root], stdout=subprocess.PIPE
        ) as child:
            try:
                child.stdout.readline()
                with self.assertRaisesRegex(rescind.Error, "may be stopped"):
                    for _ in range(100_000):
                        child.send_signal(signal.SIGSTOP)
                        os.waitpid(child.pid, os.WUNTRACED)
                        crowd.append(self.store.begin(timeout=0.05))
                        crowd.pop().rollback()
                        child.send_signal(signal.SIGCONT)
                        time.sleep(0.001)
            finally:
                child.kill()
        with self.store.begin(timeout=PATIENT) as txn:
            txn.create("after")

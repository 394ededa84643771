"""A block that ends with no exception has done what it was asked, and `outcome` says what."""

import asyncio
import contextlib
import os
import threading

from trees import RootTest

import rescind
import rescind.aio
from rescind import Status


def break_log(root):
    """Puts a pipe, which cannot be synced, behind each descriptor of the store's log.

    The library makes its system calls itself, so no preloaded function could fail them.
    """
    reader, writer = os.pipe()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}").startswith(f"{root.resolve()}/.rescind/log"):
                os.dup2(writer, int(name))
    os.close(reader)
    os.close(writer)


def in_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


class EndingTest(RootTest):
    def setUp(self):
        super().setUp()
        self.store = rescind.open(self.root)
        self.addCleanup(self.close)

    def close(self):
        with contextlib.suppress(rescind.Error):
            self.store.close()

    @contextlib.contextmanager
    def raises(self, status, message=""):
        with self.assertRaisesRegex(rescind.Error, message) as caught:
            yield
        self.assertEqual(caught.exception.status, status)


class Blocking(EndingTest):
    def test_each_outcome(self):
        for end, outcome in [
            (lambda txn: None, "committed"),
            (lambda txn: txn.commit(), "committed"),
            (lambda txn: txn.rollback(), "rolled back"),
            (lambda txn: txn.prepare("g"), "prepared"),
            (lambda txn: self.assertRaises(rescind.Error, txn.prepare, "g"), "committed"),
        ]:
            with self.store.begin() as txn:
                self.assertIsNone(txn.outcome)
                end(txn)
            self.assertEqual(txn.outcome, outcome)
        with self.assertRaises(KeyError), self.store.begin() as txn:
            raise KeyError
        self.assertEqual(txn.outcome, "rolled back")

    def test_a_block_raises_if_its_store_was_closed(self):
        with self.raises(Status.STATE, "store was closed"), self.store.begin() as txn:
            txn.unlink("data")
            in_another_thread(self.store.close)
        self.assertEqual(txn.outcome, "rolled back")
        self.assert_unchanged()

    def test_a_close_never_lets_a_commit_through_without_its_buffered_writes(self):
        txn = self.store.begin()
        file = txn.open("data", "wb")
        file.write(b"buffered")
        close_file = file.raw.close

        def close_and_commit():
            close_file()
            with contextlib.suppress(rescind.Error):
                txn.commit()

        file.raw.close = close_and_commit
        self.store.close()
        self.assert_unchanged()

    def test_a_block_raises_if_its_commit_failed_inside_it(self):
        def fail_to_commit(txn):
            file = txn.open("data", "wb")
            txn.rename("data", "moved")
            file.write(b"lost")
            self.assertRaises(FileNotFoundError, txn.commit)

        with self.raises(Status.STATE, "commit failed"), self.store.begin() as txn:
            fail_to_commit(txn)
        with self.store.begin() as txn:
            fail_to_commit(txn)
            txn.rollback()
        self.assert_unchanged()

    def test_a_block_whose_flush_is_interrupted_rolls_back(self):
        def interrupt():
            raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt), self.store.begin() as txn:
            txn.open("data", "wb").flush = interrupt
        self.assert_unchanged()

    def test_a_failed_sync_in_prepare_is_an_unknown_outcome(self):
        with self.raises(Status.OUTCOME_UNKNOWN, "sync failed"), self.store.begin() as txn:
            txn.create("new")
            break_log(self.root)
            txn.prepare("g")
        self.assertEqual(txn.outcome, "unknown")
        with self.raises(Status.OUTCOME_UNKNOWN):
            txn.rollback()
        self.close()
        with rescind.open(self.root) as store:
            self.assertEqual(store.prepared(), ["g"])

    def test_an_unknown_outcome_that_was_caught_still_ends_the_block(self):
        with self.raises(Status.OUTCOME_UNKNOWN), self.store.begin() as txn:
            txn.create("new")
            break_log(self.root)
            self.assertRaises(rescind.Error, txn.commit)
        self.assertEqual(txn.outcome, "unknown")


class Asyncio(EndingTest):
    def begin(self):
        return rescind.aio.Store(self.store).begin()

    def test_a_block_raises_if_its_store_was_closed(self):
        async def main():
            async with self.begin() as txn:
                await txn.unlink("data")
                await asyncio.to_thread(self.store.close)

        with self.raises(Status.STATE, "store was closed"):
            asyncio.run(main())
        self.assert_unchanged()

    def test_a_failed_sync_in_prepare_is_an_unknown_outcome(self):
        async def main():
            async with self.begin() as txn:
                await txn.create("new")
                break_log(self.root)
                await txn.prepare("g")

        with self.raises(Status.OUTCOME_UNKNOWN, "sync failed"):
            asyncio.run(main())

    def cancel_during(self, end):
        """The outcome, as the task sees it when it is cancelled while `end` is at work."""

        async def main():
            txn, task, loop = self.begin(), asyncio.current_task(), asyncio.get_running_loop()
            await txn.replace("data", b"new")
            cancelled = threading.Event()

            def cancel_and_stall():
                loop.call_soon_threadsafe(task.cancel)
                loop.call_soon_threadsafe(loop.call_later, 0.02, cancelled.set)
                cancelled.wait()

            txn.blocking.open("etc/config", "ab").flush = cancel_and_stall
            with self.assertRaises(asyncio.CancelledError):
                await end(txn)
            outcome = txn.outcome
            cancelled.set()
            return outcome

        return asyncio.run(main())

    def test_a_cancelled_task_learns_the_outcome(self):
        async def block(txn):
            async with txn:
                pass

        self.assertEqual(self.cancel_during(block), "committed")
        self.assertEqual(self.cancel_during(lambda txn: txn.commit()), "committed")
        self.assertEqual(self.cancel_during(lambda txn: txn.prepare("g")), "prepared")
        self.assertEqual(self.store.prepared(), ["g"])

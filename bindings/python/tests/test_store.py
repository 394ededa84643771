import asyncio
import errno
import gc
import os
import pickle
import signal
import sys
import threading

from trees import RootTest, picture

import rescind
import rescind.aio
from rescind.store import Recovery, Unfinished


class StoreTest(RootTest):
    def setUp(self):
        super().setUp()
        self.store = rescind.open(self.root, "process")
        self.addCleanup(self.store.close)


def do_everything(txn):
    txn.create("new", b"abc", 0o600)
    txn.write("data", 8, bytearray(b"XYZ"))
    txn.truncate("etc/config", 3)
    txn.chmod("data", 0o640)
    txn.chown("data", -1, os.getegid())
    txn.mkdir("bin")
    txn.mkdir("gone")
    txn.rmdir("gone")
    txn.rename("new", "bin/tool")
    txn.symlink("bin/tool", "shortcut")
    txn.link("data", "twin")
    txn.setxattr("data", "user.a", b"1")
    txn.setxattr("data", b"user.b", b"2")
    txn.removexattr("data", "user.a")
    txn.unlink("data")
    txn.replace("etc/config", b"new settings")


class Operations(StoreTest):
    def assert_everything_done(self):
        self.assertEqual(self.store.listdir(), ["bin", "etc", "shortcut", "twin"])
        self.assertEqual(self.store.read_bytes("shortcut"), b"abc")
        self.assertEqual(self.store.read_text("etc/config"), "new settings")
        self.assertEqual(self.store.read_bytes("twin"), b"01234567XYZ")
        self.assertEqual(self.store.stat("twin").st_mode & 0o777, 0o640)
        self.assertEqual(os.listxattr(self.root / "twin"), ["user.b"])

    def test_a_block_commits(self):
        with self.store.begin() as txn:
            do_everything(txn)
        self.assert_everything_done()

    def test_a_batch_gives_the_same(self):
        with self.store.begin() as txn, txn.batch() as batch:
            do_everything(batch)
        self.assert_everything_done()

    def test_an_exception_rolls_back(self):
        with self.assertRaises(ZeroDivisionError), self.store.begin() as txn:
            do_everything(txn)
            raise ZeroDivisionError
        self.assert_unchanged()

    def test_reads_settle_first(self):
        txn = self.store.begin()
        do_everything(txn)
        txn.rollback(wait=False)
        self.assertEqual(self.store.read_bytes("data"), b"0123456789")
        self.assertFalse(self.store.exists("bin/tool"))
        self.assertEqual(self.store.listdir(), ["data", "etc"])
        self.assert_unchanged()
        self.assertEqual(self.store.counters().pending_records, 0)

    def test_unfinished_transactions_are_listed(self):
        with self.store.begin() as working, self.store.begin() as waiting:
            working.chmod("data", 0o600)
            waiting.prepare("")
            expected = [
                Unfinished(working.xid, "open", 1, None, False),
                Unfinished(waiting.xid, "prepared", 0, "", False),
            ]
            self.assertEqual((self.store.unfinished(), self.store.prepared()), (expected, [""]))
        self.assertEqual(self.store.recovery(), Recovery(0, 0, 0, 0, False, False))

    def test_errors_name_a_path_as_it_was_given(self):
        store, txn = self.store, self.store.begin()
        for call in (store.read_bytes, store.read_text, store.stat, store.listdir, txn.rmtree):
            with self.assertRaises(FileNotFoundError) as caught:
                call("etc/missing")
            self.assertEqual(caught.exception.filename, "etc/missing")
        with self.assertRaisesRegex(ValueError, "the one that holds it"):
            rescind.open(self.root / ".rescind")
        self.assertRegex(f"{store} {txn}", f"{self.root.name}', open> .* {txn.xid}, open>")

    def test_an_async_open_is_a_coroutine_and_a_context(self):
        async def listing():
            async with rescind.aio.open(self.root, "process") as store:
                return store, await store.listdir()

        store, names = asyncio.run(listing())
        self.assertEqual(names, ["data", "etc"])
        self.assertRaises(rescind.Error, store.begin)
        asyncio.run(rescind.aio.open(self.root, "process")).blocking.close()

    def test_savepoints(self):
        with self.store.begin() as txn, self.store.begin() as other:
            mark = txn.savepoint()
            for _ in range(2):
                do_everything(txn)
                txn.rollback_to(mark)
                self.assert_unchanged()
            self.assertRaises(ValueError, other.rollback_to, mark)
            self.assertRaises(TypeError, other.rollback_to, 1)

    def test_errors_are_those_of_os(self):
        with self.store.begin() as txn:
            with self.assertRaises(FileNotFoundError) as caught:
                txn.rename(b"missing", "there")
            self.assertEqual(
                (caught.exception.filename, caught.exception.filename2), (b"missing", "there")
            )
            self.assertEqual(caught.exception.strerror, os.strerror(errno.ENOENT))
            self.assertRaises(FileExistsError, txn.create, self.root / "data")
            self.assertRaises(IsADirectoryError, txn.unlink, "etc")
            self.assertRaises(NotADirectoryError, txn.mkdir, "data/x")
            self.assertRaises(FileNotFoundError, txn.chmod, "", 0o600)
        self.assert_unchanged()

    def test_a_failed_batch_does_nothing(self):
        with self.store.begin() as txn:
            with self.assertRaises(FileExistsError) as caught, txn.batch() as batch:
                do_everything(batch)
                batch.create("twin")
            self.assertEqual(caught.exception.filename, "twin")
        self.assert_unchanged()

    def test_a_batch_copies_its_data(self):
        buffer = bytearray(b"first")
        with self.store.begin() as txn, txn.batch() as batch:
            batch.create("a", buffer)
            buffer[:] = b"the second"
            batch.create("b", buffer)
        self.assertEqual([self.store.read_bytes(name) for name in "ab"], [b"first", b"the second"])

    def test_bad_arguments(self):
        with self.store.begin() as txn:
            for error, call, *arguments in [
                (TypeError, txn.create, None),
                (TypeError, txn.create, "x", "text"),
                (TypeError, txn.rename, None, "x"),
                (TypeError, txn.chmod, "data", "644"),
                (TypeError, txn.prepare, 7),
                (ValueError, txn.create, "a\0b"),
                (ValueError, txn.chmod, "data", 1 << 20),
                (ValueError, txn.write, "data", -1, b"x"),
                (ValueError, txn.truncate, "data", 1 << 64),
                (ValueError, txn.prepare, "g" * 201),
                (ValueError, txn.open, "x", "r"),
                (ValueError, rescind.open, self.root, "disk"),
                (FileNotFoundError, rescind.open, self.root / "missing"),
                (TypeError, pickle.dumps, txn),
            ]:
                self.assertRaises(error, call, *arguments)
        self.assert_unchanged()

    def test_nothing_leads_outside_the_root(self):
        os.symlink(sys.executable, self.root / "out")
        with self.store.begin() as txn:
            for path in ["../x", "out", ".rescind/log", "etc/../../x", sys.executable]:
                self.assertRaises(rescind.OutsideRoot, txn.setxattr, path, "user.a", b"")
                self.assertRaises(rescind.OutsideRoot, self.store.read_bytes, path)

    def test_conflicts_name_the_owner(self):
        with self.store.begin() as first, self.store.begin() as second:
            first.chmod("etc/config", 0o600)
            with self.assertRaises(rescind.Conflict) as caught:
                second.unlink("./etc//config")
            self.assertEqual(caught.exception.owner, first.xid)

    def test_trees(self):
        txn = self.store.begin()
        txn.makedirs("a/b/../b/c/")
        txn.makedirs(self.root / "a/b", exist_ok=True)
        self.assertRaises(FileExistsError, txn.makedirs, "a/b")
        self.assertRaises(FileExistsError, txn.makedirs, "data", exist_ok=True)
        self.assertRaises(OSError, txn.makedirs, "p/q/" + "x" * 256)
        txn.symlink("../../etc", "a/b/link")
        self.assertRaises(NotADirectoryError, txn.rmtree, "a/b/link")
        txn.rmtree("a")
        self.assert_unchanged()
        txn.rmtree("etc")
        self.assertEqual(self.store.listdir(), ["data"])
        txn.rollback()
        self.assert_unchanged()

    def test_file_objects(self):
        with self.store.begin() as txn:
            with txn.open("etc/config") as file:
                print("né", file=file)
            txn.open("data", "ab").write(b"!")
            file = txn.open("draft", "xb")
            file.write(b"abcdef")
            file.seek(2)
            file.write(b"X")
            txn.rename("draft", "final")
            self.assertRaises(FileExistsError, txn.open, "final", "x")
        self.assertTrue(file.closed)
        found = [self.store.read_bytes(name) for name in ("etc/config", "data", "final")]
        self.assertEqual(found, ["né\n".encode(), b"0123456789!", b"abXdef"])

    def test_a_write_that_fails_at_commit_rolls_back(self):
        with self.assertRaises(FileNotFoundError), self.store.begin() as txn:
            file = txn.open("data", "wb")
            txn.rename("data", "moved")
            file.write(b"lost")
        self.assert_unchanged()

    def test_two_phase_commit(self):
        for gid in ("keep \udcff", "drop"):
            with self.store.begin() as txn:
                txn.create(gid)
                txn.prepare(gid)
        with self.store.begin() as txn:
            self.assertRaises(rescind.Error, txn.prepare, "drop")
            txn.create("still usable")
        self.store.close()
        with rescind.open(self.root, "process") as store:
            self.assertEqual(store.prepared(), ["keep \udcff", "drop"])
            store.commit_prepared("keep \udcff")
            store.rollback_prepared("drop")
            self.assertRaises(rescind.Error, store.commit_prepared, "drop")
            self.assertEqual(store.listdir(), ["data", "etc", "keep \udcff", "still usable"])

    def test_another_programs_file_is_reported_and_kept(self):
        txn = self.store.begin()
        txn.unlink("data")
        (self.root / "data").write_bytes(b"theirs")
        for call in (txn.rollback, self.store.drain):
            with self.assertRaises(rescind.Error) as caught:
                call()
            self.assertEqual(caught.exception.path, "data")
        self.store.abandon("data")
        self.assertEqual(self.store.read_bytes("data"), b"theirs")
        (original,) = (self.root / ".rescind").glob("abandoned-*")
        self.assertEqual(original.read_bytes(), b"0123456789")


class Lifetimes(StoreTest):
    def test_ended_objects_raise(self):
        done, left_open = self.store.begin(), self.store.begin()
        done.commit()
        do_everything(left_open)
        for call in (done.commit, done.rollback, done.savepoint, lambda: done.create("x")):
            self.assertRaises(rescind.Error, call)
        self.store.close()
        self.assert_unchanged()
        for call in (left_open.commit, self.store.begin, self.store.drain):
            self.assertRaises(rescind.Error, call)

    def test_a_collected_transaction_rolls_back(self):
        txn = self.store.begin()
        do_everything(txn)
        txn.open("etc/config").write("buffered")
        del txn
        gc.collect()
        self.assert_unchanged()

    def test_a_forgotten_close_and_a_kill_lose_nothing(self):
        for ending, status in (("", 0), ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL)):
            result = self.run_python(f"""
                with store.begin() as txn:
                    txn.replace("kept", b"{status}")
                txn = store.begin()
                txn.unlink("data")
                {ending}
            """)
            self.assertEqual((result.returncode, result.stderr), (status, ""))
            self.assertEqual(self.store.read_text("kept"), str(status))
            self.assertEqual(self.store.read_bytes("data"), b"0123456789")

    def test_a_forked_child_leaves_its_parent_alone(self):
        result = self.run_python("""
            with store.begin() as txn:
                txn.create("parent's")
                if os.fork() == 0:
                    try:
                        txn.create("refused")
                    except rescind.Error as error:
                        print(error.status.name)
                    with rescind.open(sys.argv[1], "process") as own, own.begin() as other:
                        other.create("child's")
                    sys.exit()
                os.wait()
        """)
        self.assertEqual((result.stdout, result.stderr), ("FORKED\n", ""))
        self.assertEqual(self.store.listdir(), ["child's", "data", "etc", "parent's"])

    def test_interrupts_leave_each_transaction_whole(self):
        result = self.run_python("""
            import random
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            sys.unraisablehook = lambda _: None
            random.seed(1)
            interrupts = 0
            for number in range(400):
                try:
                    try:
                        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                        with store.begin() as txn:
                            txn.create(f"{number}a")
                            txn.create(f"{number}b")
                    finally:
                        signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    interrupts += 1
            print(interrupts)
        """)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertGreater(int(result.stdout), 0)
        names = set(self.store.listdir())
        self.assertEqual([n for n in range(400) if (f"{n}a" in names) != (f"{n}b" in names)], [])

    def test_threads_share_a_store_until_it_closes(self):
        committed, statuses, working = [], [], threading.Semaphore(0)

        def work(name):
            try:
                for number in range(10**6):
                    with self.store.begin() as txn:
                        txn.create(f"{name}-{number}")
                        txn.commit()
                    committed.append(f"{name}-{number}")
                    working.release()
            except rescind.Error as error:
                statuses.append(error.status)

        threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
        for thread in threads:
            thread.start()
        for _ in range(200):
            self.assertTrue(working.acquire(timeout=60))
        self.store.close()
        for thread in threads:
            thread.join()
        self.assertEqual(statuses, [rescind.Status.STATE] * 4)
        rescind.open(self.root, "process").close()
        self.assertEqual(set(picture(self.root)), {*self.before, *committed})


class Asyncio(RootTest):
    def test_commit_and_cancellation(self):
        async def commit(store, name):
            async with store.begin() as txn:
                await txn.makedirs(f"{name}/in")
                async with txn.batch() as batch:
                    batch.create(f"{name}/in/file", name.encode())

        async def hang(store, started):
            async with store.begin() as txn:
                await txn.unlink("data")
                started.set()
                await txn.create("large", bytes(1 << 20))
                await asyncio.Event().wait()

        async def main():
            async with await rescind.aio.open(self.root) as store:
                started = asyncio.Event()
                task = asyncio.create_task(hang(store, started))
                await started.wait()
                task.cancel()
                with self.assertRaises(asyncio.CancelledError):
                    await task
                self.assert_unchanged()
                await asyncio.gather(*(commit(store, name) for name in "abc"))
                return [await store.read_text(f"{name}/in/file") for name in "abc"]

        self.assertEqual(asyncio.run(main()), ["a", "b", "c"])

"""Staging, streaming, and what undo keeps, with and without asyncio."""

import asyncio
import os
import subprocess
import sys
import time

from trees import RootTest

import rescind
import rescind.aio


class Trees(RootTest):
    def setUp(self):
        super().setUp()
        self.store = rescind.open(self.root, "process")
        self.addCleanup(self.store.close)

    def health_check(self):
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}
        command = [sys.executable, "-c", "import m"]
        subprocess.run(command, cwd=self.root / "etc", env=environment, check=True)

    def test_a_staged_tree_goes_back_after_a_health_check(self):
        txn = self.store.begin()
        with txn.stage("etc") as folder:
            subprocess.run(["touch", folder / "m.py"], check=True)
            self.assert_unchanged()
        self.health_check()
        txn.rollback()
        self.assert_unchanged()
        (kept,) = self.store.kept()
        self.assertEqual((kept.path, len(os.listdir(kept.location))), ("etc/__pycache__", 1))
        self.store.put_back(kept)
        self.assertEqual(sorted(self.store.listdir("etc")), ["__pycache__", "config"])

    def test_elsewhere_the_file_is_named_and_one_step_sets_it_aside(self):
        txn = self.store.begin()
        txn.rmtree("etc")
        txn.mkdir("etc")
        txn.create("etc/m.py")
        self.health_check()
        for attempt in (txn.rollback, lambda: rescind.open(self.root, "process")):
            with self.assertRaisesRegex(rescind.Error, r"etc/__pycache__.*drain\(set_aside=True\)"):
                attempt()
        (stuck,) = self.store.stuck()
        self.assertEqual((stuck.xid, stuck.path, stuck.remedy), (txn.xid, "etc", "set aside"))
        self.store.drain(set_aside=True)
        self.assert_unchanged()
        self.assertEqual([each.path for each in self.store.kept()], ["etc/__pycache__"])

    def test_replacing_gives_a_real_file(self):
        (self.root / "data").chmod(0o640)
        with self.store.begin() as txn, txn.replacing("data") as file:
            subprocess.run(["printf", "from a pipe"], stdout=file, check=True)
            self.assertEqual((self.root / "data").read_bytes(), b"0123456789")
        self.assertEqual(self.store.read_text("data"), "from a pipe")
        self.assertEqual(self.store.stat("data").st_mode & 0o777, 0o640)

    def test_an_exception_in_the_block_leaves_the_path_as_it_was(self):
        with self.store.begin() as txn:
            with self.assertRaises(KeyError), txn.stage("etc") as folder:
                (folder / "half").touch()
                raise KeyError
            with self.assertRaises(KeyError), txn.replacing("data") as file:
                file.write(b"half")
                raise KeyError
            with self.assertRaises(FileNotFoundError) as caught, txn.stage("no/such"):
                pass
            self.assertEqual(caught.exception.filename, "no/such")
        self.assert_unchanged()
        self.assertEqual(list(self.root.glob(".rescind/hold-*")), [])

    def test_a_label_says_whose_a_transaction_is(self):
        with self.store.begin(label="déploiement") as txn:
            txn.unlink("data")
            details = self.store.details(txn.xid)
            self.assertEqual((details.label, details.process), ("déploiement", os.getpid()))
            self.assertLessEqual(details.began, time.time())
            self.assertGreater(self.store.disk_bytes(), details.held_bytes)
        self.assertRaises(TypeError, self.store.begin, label=7)
        self.assertRaisesRegex(
            (ValueError, rescind.Error), "label", self.store.begin, label="x" * 201
        )
        self.assertEqual(self.store.unfinished(), [])

    def test_asyncio_has_the_same(self):
        async def upgrade():
            async with rescind.aio.open(self.root, "process") as store:
                txn = store.begin(label="async")
                async with txn.stage("etc") as folder:
                    (folder / "m.py").touch()
                async with txn.replacing("data") as file:
                    file.write(b"streamed")
                with self.assertRaises(KeyError):
                    async with txn.stage("other"):
                        raise KeyError
                self.assertEqual(await txn.read_bytes("data"), b"streamed")
                self.assertEqual((await store.details(txn.xid)).label, "async")
                self.health_check()
                await txn.rollback(wait=False)
                await store.drain(set_aside=True)
                return [each.path for each in await store.kept()]

        self.assertEqual(asyncio.run(upgrade()), ["etc/__pycache__"])
        self.assert_unchanged()

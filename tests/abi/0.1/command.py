"""Written against version 0.1, and never edited: it must run with every later `rescind` command.

A script relies on arguments, exit statuses and JSON. Objects may gain fields, and text may change.
"""

import json
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CRASH = r"""
import os, signal, sys, rescind
store = rescind.open(sys.argv[1])
for gid in ("keep", "drop \udcff"):
    with store.begin() as txn:
        txn.create(gid)
        txn.prepare(gid)
txn = store.begin()
txn.unlink("data")
os.kill(os.getpid(), signal.SIGKILL)
"""
DROP_HEX = b"drop \xff".hex()


class Command(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.root = Path(directory.name)
        (self.root / "data").write_text("ours")
        crash = subprocess.run([sys.executable, "-c", CRASH, self.root])
        self.assertEqual(crash.returncode, -signal.SIGKILL)

    def text(self, *arguments, status=0):
        result = subprocess.run(["rescind", *arguments], capture_output=True, text=True)
        self.assertEqual(result.returncode, status, result.stderr)
        self.assertEqual(bool(result.stderr), status != 0)
        return result.stdout

    def objects(self, name, *arguments, status=0):
        lines = self.text("--json", name, self.root, *arguments, status=status).splitlines()
        return [json.loads(line) for line in lines]

    def assert_has(self, found, **fields):
        """Each field is given by its value, or by its type."""
        for name, wanted in fields.items():
            self.assertEqual(
                type(found[name]) if type(wanted) is type else found[name], wanted, name
            )

    def test_looking(self):
        (status,) = self.objects("status")
        self.assert_has(status, durability="power", pending_records=1, applied_records=int)
        self.assert_has(status, skipped_records=int, appended_bytes=int, log_bytes=int, syncs=int)
        keep, drop, aborted = status["transactions"]
        self.assert_has(keep, xid=int, phase="prepared", records=1, gid="keep", is_stuck=False)
        self.assert_has(drop, gid="drop \ufffd", gid_hex=DROP_HEX)
        self.assert_has(aborted, phase="aborted", gid=None, gid_hex=None)
        self.assertEqual(
            [each["xid"] for each in self.objects("prepared")], [keep["xid"], drop["xid"]]
        )
        record = self.objects("dump", str(aborted["xid"]))[0]
        self.assert_has(record, what="remove", path="data", path_hex=b"data".hex())
        self.assert_has(record, position=int, kind=int, keys=list, payload_bytes=int)
        self.assertGreaterEqual(self.objects("verify")[0]["verified_records"], 3)
        self.assertIn("keep", self.text("status", self.root / ".rescind"))
        self.assertFalse((self.root / "data").exists())

    def test_recovering_and_deciding(self):
        (found,) = self.objects("recover", "--no-wait", "--accept-unvouched")
        self.assert_has(found, aborted_transactions=1, prepared_transactions=2, pending_records=1)
        self.assert_has(found, replayed_records=int, after_restart=bool, rebuilt_index=bool)
        self.assert_has(self.objects("recover")[0], applied_records=1, pending_records=0)
        self.assert_has(self.objects("commit", "keep")[0], outcome="committed", gid="keep")
        (dropped,) = self.objects("rollback", "--hex", DROP_HEX, "--no-wait")
        self.assert_has(dropped, outcome="rolled back", gid_hex=DROP_HEX)
        self.text("recover", self.root)
        self.assertEqual({path.name for path in self.root.iterdir()}, {".rescind", "data", "keep"})
        self.assertEqual((self.root / "data").read_text(), "ours")

    def test_abandoning(self):
        (self.root / "data").write_text("theirs")
        failure = self.objects("recover", status=1)[0]
        self.assert_has(failure, error=str, status=22, path="data", offset=None)
        (abandoned,) = self.objects("abandon", "data")
        self.assert_has(abandoned, path="data")
        self.assertEqual([(self.root / kept).read_text() for kept in abandoned["kept"]], ["ours"])
        self.assertEqual((self.root / "data").read_text(), "theirs")
        self.text("recover", self.root)

    def test_mistakes(self):
        self.assert_has(self.objects("commit", "unknown", status=1)[0], status=10, errno=None)
        self.text("commit", self.root, "--hex", "xyz", status=2)
        self.text("status", "--no-such-option", status=2)
        self.assertRegex(self.text("--version"), r"^rescind \d+\.\d+\.\d+")


unittest.main()

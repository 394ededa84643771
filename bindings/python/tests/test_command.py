"""The `rescind` command, on a store whose process was killed."""

import json
import os
import pty
import subprocess

from trees import RootTest, picture

import rescind


class Command(RootTest):
    def setUp(self):
        super().setUp()
        self.run_python(r"""
            for gid in ("first", "line\nbreak \udcff"):
                with store.begin() as txn:
                    txn.create(gid)
                    txn.prepare(gid)
            txn = store.begin()
            txn.chmod("etc/config", 0o600)
            txn.unlink("data")
            os.kill(os.getpid(), signal.SIGKILL)
        """)

    def run_command(self, name, *arguments, status=0):
        result = subprocess.run(
            ["rescind", name, self.root, *arguments], capture_output=True, text=True
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return result.stderr if status else result.stdout

    def objects(self, name, *arguments):
        return [
            json.loads(line) for line in self.run_command(name, *arguments, "--json").splitlines()
        ]

    def test_reading_changes_nothing(self):
        before = picture(self.root, with_store=True)
        (status,) = self.objects("status")
        self.assertEqual(
            [each["phase"] for each in status["transactions"]], ["prepared", "prepared", "aborted"]
        )
        self.assertIn("3 unfinished transactions, 3 pending records", self.run_command("status"))
        chain = self.objects("dump", str(status["transactions"][2]["xid"]))
        self.assertEqual(
            [(each["what"], each["path"]) for each in chain],
            [("remove", "data"), ("mode", "etc/config"), ("share", "etc")],
        )
        self.assertEqual(len(self.run_command("prepared").splitlines()), 2)
        self.assertEqual(self.objects("verify"), [{"verified_records": 7}])
        self.assertEqual(picture(self.root, with_store=True), before)

    def test_a_live_transaction_shows_as_open(self):
        with rescind.open(self.root, "process") as store, store.begin() as txn:
            txn.create("x")
            self.assertIn(f"transaction {txn.xid}: open, 1 record\n", self.run_command("status"))

    def test_recover_and_decide(self):
        self.assertEqual(self.objects("recover", "--no-wait")[0]["pending_records"], 3)
        self.assertIn("undid 3 records", self.run_command("recover"))
        self.run_command("rollback", "--hex", self.objects("prepared")[1]["gid_hex"])
        self.run_command("commit", "first")
        self.assertIn(
            'no transaction is prepared as "first"', self.run_command("rollback", "first", status=1)
        )
        (self.root / "first").unlink()
        self.assert_unchanged()

    def test_a_terminal_gets_a_progress_bar(self):
        ours, theirs = pty.openpty()
        command, environment = (
            ["rescind", "recover", self.root / ".rescind"],
            {**os.environ, "TERM": "xterm"},
        )
        subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, check=True)
        self.assertIn(b"/3 records", os.read(ours, 1 << 16))
        os.close(ours)
        os.close(theirs)

    def test_a_replaced_file_is_left_to_the_operator(self):
        (self.root / "data").write_bytes(b"theirs")
        self.assertRegex(
            self.run_command("recover", status=1), r'(?s)"data".*another program.*rescind abandon'
        )
        (kept,) = self.objects("abandon", "data")[0]["kept"]
        self.assertEqual((self.root / kept).read_bytes(), b"0123456789")
        self.assertEqual(self.objects("recover")[0]["pending_records"], 0)

    def test_damage_is_located(self):
        with open(self.root / ".rescind/log", "r+b") as log:
            log.seek(50)
            log.write(b"\xff\x00\xff")
        self.assertIn('".rescind/log" at offset 0', self.run_command("verify", status=1))

    def test_no_store_is_made(self):
        self.root /= "etc"
        for name in ("status", "recover"):
            self.assertIn("there is no store here", self.run_command(name, status=1))
        self.assertEqual(os.listdir(self.root), ["config"])

"""The `rescind` command, on a store whose process was killed."""

import json
import os
import pty
import shutil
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
        return self.run_in(None, name, self.root, *arguments, status=status)

    def run_in(self, directory, *arguments, status=0):
        command = ["rescind", *arguments]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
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
        self.assertEqual(self.objects("verify"), [{"verified_records": 10}])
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

    def test_a_transaction_shows_its_owner_and_what_it_holds(self):
        (self.root / "big").write_bytes(b"x" * (9 << 20))
        with rescind.open(self.root, "process") as store, store.begin(label="deploy 1.4") as txn:
            txn.unlink("big")
            (status,) = self.objects("status")
            (found,) = (each for each in status["transactions"] if each["xid"] == txn.xid)
            self.assertEqual((found["label"], found["process"]), ("deploy 1.4", os.getpid()))
            self.assertGreaterEqual(found["age_seconds"], 0)
            self.assertGreaterEqual(status["disk_bytes"], found["held_bytes"])
            self.assertRegex(
                self.run_command("status"),
                rf'"deploy 1.4", program "pyt.*", process {os.getpid()}, begun .* ago, holds 9.0',
            )
            self.assertRegex(self.run_command("dump", str(txn.xid)), 'remove "big".*holds 9.0')
            self.assertIn("it is open", self.run_command("commit", str(txn.xid), status=1))

    def test_a_transaction_goes_by_its_xid_or_its_gid(self):
        first, second = (str(each["xid"]) for each in self.objects("prepared"))
        self.assertEqual(self.objects("dump", "first"), self.objects("dump", first))
        self.assertEqual(self.objects("commit", first)[0]["gid"], "first")
        self.assertEqual(self.objects("rollback", second)[0]["outcome"], "rolled back")
        self.assertIn("no transaction is prepared", self.run_command("dump", "first", status=1))

    def test_the_root_is_found_from_a_subdirectory(self):
        for arguments in ([], ["."], ["../.rescind"], [self.root / "etc"]):
            self.assertIn("3 unfinished", self.run_in(self.root / "etc", "status", *arguments))
        self.assertIn('committed "first"', self.run_in(self.root / "etc", "commit", "first"))

    def test_a_path_is_taken_as_it_is_typed(self):
        self.run_command("recover")
        name, config = self.root.name, self.root / "etc/config"
        for directory, *arguments in (
            (self.root.parent, name, f"{name}/etc/config"),
            (self.root.parent, f"{name}/", f"./{name}//etc/"),
            (self.root.parent, name, "etc/config"),
            (self.root / "etc", "config"),
            (self.root / "etc", "..", "config"),
            (self.root / "etc", "etc/config"),
            (self.root / "etc", ".", "../etc/config"),
            ("/", self.root, config),
        ):
            with self.subTest(arguments), rescind.open(self.root, "process") as store:
                txn = store.begin()
                txn.unlink(config)
                config.write_text("theirs")
                self.assertRaises(rescind.Error, txn.rollback)
                self.assertIn("abandoned", self.run_in(directory, "abandon", *arguments))
        self.assertIn("outside the root", self.run_command("abandon", "/etc", status=1))

    def test_every_stuck_path_is_shown_and_then_set_aside_and_put_back(self):
        (self.root / "data").write_bytes(b"theirs")
        with rescind.open(self.root, "process", wait=False) as store:
            txn = store.begin()
            txn.mkdir("new")
            (self.root / "new/cache").write_text("cache")
            self.assertRaises(rescind.Error, txn.rollback)
        complaint = self.run_command("recover", status=1)
        for text in (complaint, self.run_command("status")):
            self.assertRegex(text, r'(?s)"data" is stuck.*"new" is stuck.*"new/cache".*--set-aside')
        (status,) = self.objects("status")
        self.assertEqual([each["is_stuck"] for each in status["transactions"]][2:], [True, True])
        self.assertEqual([each["remedy"] for each in status["stuck"]], ["set aside"] * 2)

        self.assertIn('"new/cache" is kept as', self.run_command("recover", "--set-aside"))
        kept = self.objects("kept")
        self.assertEqual([each["path"] for each in kept], ["data", "new/cache"])
        self.assertEqual(self.objects("status")[0]["kept"], kept)
        self.assertEqual((self.root / "data").read_bytes(), b"0123456789")
        self.run_command("put-back", "new")
        self.run_command("put-back", kept[0]["location"])
        self.assertEqual((self.root / "new/cache").read_text(), "cache")
        self.assertEqual((self.root / "data").read_bytes(), b"theirs")
        (displaced,) = self.objects("kept")
        self.assertEqual((self.root / displaced["location"]).read_bytes(), b"0123456789")

    def test_damage_is_located(self):
        with open(self.root / ".rescind/log", "r+b") as log:
            log.seek(50)
            log.write(b"\xff\x00\xff")
        self.assertIn('".rescind/log" at offset 0', self.run_command("verify", status=1))

    def test_no_store_is_made(self):
        shutil.rmtree(self.root / ".rescind")
        self.root /= "etc"
        for name in ("status", "recover"):
            self.assertIn("there is no store here", self.run_command(name, status=1))
        self.assertEqual(os.listdir(self.root), ["config"])

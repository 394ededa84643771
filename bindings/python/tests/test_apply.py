"""`rescind apply`, as an installer's script uses it."""

import json
import os
import pty
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

from trees import RootTest, picture

import rescind


def likeness(top):
    """All that a copy keeps."""
    found, first_names = {}, {}
    for path in [top, *sorted(top.rglob("*"))]:
        info, name = path.lstat(), path.relative_to(top)
        detail = path.read_bytes() if stat.S_ISREG(info.st_mode) else None
        detail = os.readlink(path) if path.is_symlink() else detail
        first_name = first_names.setdefault(info.st_ino, name)
        found[name] = info.st_mode, info.st_mtime_ns, detail, first_name
    return found


class Apply(RootTest):
    def setUp(self):
        super().setUp()
        outside = tempfile.TemporaryDirectory()
        self.addCleanup(outside.cleanup)
        self.new = Path(outside.name) / "new"
        (self.new / "lib").mkdir(parents=True)
        (self.new / "config").write_text("new settings")

    def command(self, *arguments):
        return ["rescind", "apply", self.root, *arguments]

    def apply(self, *arguments, status=0, cwd=None):
        result = subprocess.run(self.command(*arguments), capture_output=True, text=True, cwd=cwd)
        self.assertEqual(result.returncode, status, result.stderr)
        return result.stderr if status and "--json" not in arguments else result.stdout

    def assert_nothing_is_left(self):
        self.assert_unchanged()
        self.assertEqual(list(self.root.glob(".rescind/hold-*")), [])

    def start_with_a_slow_check(self, script="echo ready; sleep 600"):
        command = self.command("--put", self.new, "etc", "--remove", "data", "--", "sh", "-c")
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

        def heed_signals():
            for number in (signal.SIGINT, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)

        running = subprocess.Popen(
            [*command, script], start_new_session=True, preexec_fn=heed_signals, **options
        )
        self.addCleanup(running.kill)
        self.assertEqual(running.stdout.readline(), "ready\n")
        return running

    def test_put_keeps_modes_times_links_and_holes(self):
        with open(self.new / "lib/sparse", "wb") as file:
            file.seek(5 << 20)
            file.write(b"middle")
            file.truncate(20 << 20)
        (self.new / "lib/same").hardlink_to(self.new / "config")
        (self.new / "dangling").symlink_to("../nowhere")
        (self.new / os.fsdecode(b"odd \xff\n")).touch(0o751)
        os.mkfifo(self.new / "pipe")
        for path in (self.new / "config", self.new / "lib", self.new / "dangling", self.new):
            os.utime(path, ns=(1, 1_234_567_891), follow_symlinks=False)
        for path in (self.new / "lib", self.new):
            path.chmod(0o555)
        self.assertEqual(self.apply("--put", self.new, "etc"), "committed 1 step\n")
        self.assertEqual(likeness(self.root / "etc"), likeness(self.new))
        self.assertLess((self.root / "etc/lib/sparse").stat().st_blocks, 1000)

        (self.root / "data").chmod(0o444)
        self.apply("--put", self.new / "config", "data")
        self.assertEqual(likeness(self.root / "data"), likeness(self.new / "config"))

    def test_steps_run_in_order_and_the_check_sees_them(self):
        steps = ("--move", "etc", "old/etc", "--put", self.new, "etc", "--remove", "etc/lib/")
        steps += ("--put", self.new / "config", "old/", "--move", "data", "etc/")
        printed = self.apply("--json", *steps, "--", "cat", self.root / "etc/config")
        self.assertEqual(json.loads(printed)["outcome"], "committed")
        self.assertEqual(
            list(picture(self.root)),
            ["etc", "etc/config", "etc/data", "old", "old/config", "old/etc", "old/etc/config"],
        )

    def test_a_failed_check_rolls_back_and_its_files_are_kept(self):
        script = "mkdir etc/cache; echo x > etc/cache/a; echo y > data; echo z > made/log; exit 3"
        steps = ("--put", self.new, "etc", "--remove", "data", "--put", self.new, "made/app")
        complaint = self.apply(*steps, "--", "sh", "-c", script, status=1, cwd=self.root)
        self.assertRegex(complaint, r'rolled back: the check "sh" failed \(exit status: 3\)')
        self.assertIn('"etc/cache" is kept as', complaint)
        self.assert_nothing_is_left()
        with rescind.open(self.root) as store:
            kept = sorted(each.path for each in store.kept())
        self.assertEqual(kept, ["data", "etc/cache", "made/log"])

        found = json.loads(self.apply("--json", "--remove", "etc", "--", "false", status=1))
        self.assertEqual(
            [found[name] for name in ("outcome", "reason", "check_status", "kept")],
            ["rolled back", "check", 1, []],
        )
        self.assertIn("could not be run", self.apply("--remove", "etc", "--", "/", status=1))
        self.assert_nothing_is_left()

    def test_a_long_list_of_kept_files_is_cut_short(self):
        check = ("touch", *(self.root / f"etc/{name}" for name in [*range(30), "no/such"]))
        complaint = self.apply("--put", self.new, "etc", "--", *check, status=1).splitlines()
        self.assertEqual(complaint[12:], ["rescind: 20 more are kept: `rescind kept` lists them"])

    def test_a_signal_rolls_back_and_stops_the_check(self):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            running = self.start_with_a_slow_check()
            running.send_signal(number)
            complaint = running.communicate(timeout=60)[1]
            self.assertIn(f"rolled back: interrupted by signal {number.name}", complaint)
            self.assertEqual(running.returncode, -number)
            self.assert_nothing_is_left()

    def test_the_next_run_undoes_one_that_was_killed(self):
        running = self.start_with_a_slow_check("echo ready; exec sleep 600")
        running.kill()
        running.communicate(timeout=60)
        self.apply("--remove", "data", "--", "false", status=1)
        self.assert_nothing_is_left()

    def test_prepare_leaves_the_decision(self):
        self.assertIn('as "v2"', self.apply("--put", self.new, "etc", "--prepare", "v2"))
        self.assertIn("already", self.apply("--remove", "data", "--prepare", "v2", status=1))
        complaint = self.apply("--remove", "data", "--remove", "etc", "--timeout", ".05", status=1)
        self.assertIn("rolled back: step 2 failed", complaint)
        (self.root / "etc/log").touch()
        printed = subprocess.check_output(["rescind", "rollback", self.root, "v2"], text=True)
        self.assertIn('"etc/log" is kept as', printed)
        self.apply("--remove", "data", "--prepare", "v3")
        (self.root / "data").touch()
        subprocess.check_output(["rescind", "rollback", self.root, "v3", "--set-aside"])
        self.assert_nothing_is_left()

    def test_a_dry_run_changes_and_runs_nothing(self):
        steps = ("--put", self.new, "etc", "--remove", "etc/lib", "--move", "data", "moved")
        printed = self.apply("--dry-run", *steps, "--", "touch", self.root / "ran")
        self.assertRegex(printed, r"put .*1 file, 12 B.*in the place.*\n.*remove.*\n.*move.*\n")
        self.assertIn("No such", self.apply("--dry-run", *steps, "--remove", "data", status=1))
        self.assertEqual(picture(self.root, with_store=True), self.before)

    def test_a_tree_never_replaces_a_path_that_ends_in_a_slash(self):
        old = set(os.listdir(self.root / "etc"))
        for ending in ("etc/", "etc/."):
            self.apply("--put", self.new, ending)
            self.assertEqual(set(os.listdir(self.root / "etc")), old | {"new"})
        self.assertEqual(likeness(self.root / "etc/new").keys(), likeness(self.new).keys())
        self.apply("--put", self.new, "new/")
        self.assertEqual(likeness(self.root / "new").keys(), likeness(self.new).keys())
        before = picture(self.root)
        self.assertIn("ends in a slash", self.apply("--put", self.new, "new/", status=1))
        self.assertIn("ends in a slash", self.apply("--put", ".", "etc/", status=1, cwd=self.new))
        self.assertEqual(picture(self.root), before)

    def test_what_a_failed_check_leaves_beside_a_path_is_named(self):
        steps = ("--put", self.new / "config", "etc/config", "--remove", "data")
        check = ("--", "sh", "-c", 'touch "$0"; exit 1')
        complaint = self.apply(*steps, *check, self.root / "etc/config-wal", status=1)
        self.assertIn('"etc/config-wal" appeared', complaint)
        printed = self.apply("--json", *steps, *check, self.root / "data-wal", status=1)
        appeared = json.loads(printed.splitlines()[-1])["appeared"]
        self.assertEqual([each["path"] for each in appeared], ["data-wal"])

    def test_mistakes_are_named_and_change_nothing(self):
        for *steps, words in (
            ("--put", self.new / "missing", "etc", "No such file"),
            ("--put", self.new / "config", "etc", "end the path with a slash"),
            ("--put", self.new, ".", "the root itself"),
            ("--remove", "data", "--remove", "missing", "No such file"),
            ("--remove", "../x", "outside the root"),
            ("--remove", ".rescind/log", "own directory"),
        ):
            self.assertIn(words, self.apply(*steps, status=1))
        self.apply(status=2)
        self.assertEqual(picture(self.root, with_store=True), self.before)
        self.assertIn("holds the store itself", self.apply("--put", self.root, "copy", status=1))
        self.assert_nothing_is_left()

    def test_paths_are_taken_as_they_are_typed(self):
        name, link = self.root.name, self.new.with_name("link")
        link.symlink_to(self.root)
        for directory, path in (
            (self.root.parent, f"{name}/etc/config"),
            (self.root.parent, "./etc//config"),
            (self.root / "etc", "./config"),
            (self.root / "etc", "etc/config"),
            (self.root / "etc", "../etc/config"),
            ("/", link / "etc/config"),
        ):
            printed = self.apply("--json", "--dry-run", "--remove", path, cwd=directory)
            self.assertEqual(json.loads(printed.splitlines()[0])["path"], "etc/config", path)
        (self.root / name).mkdir()
        self.assertIn(
            "may mean", self.apply("--remove", f"{name}/data", cwd=self.root.parent, status=1)
        )

    def test_a_subdirectory_uses_the_store_above_it(self):
        rescind.open(self.root).close()
        subprocess.check_output(
            ["rescind", "apply", ".", "--remove", "config"], cwd=self.root / "etc"
        )
        self.assertEqual(os.listdir(self.root / "etc"), [])

    def test_a_terminal_gets_progress(self):
        ours, theirs = pty.openpty()
        command = self.command("--put", self.new, "etc")
        environment = {**os.environ, "TERM": "xterm"}
        subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, check=True)
        self.assertIn(b'copying "etc"', os.read(ours, 1 << 16))
        os.close(ours)
        os.close(theirs)

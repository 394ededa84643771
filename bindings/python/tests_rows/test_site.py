"""A site under gunicorn: failing requests, kills of workers and of the server, and a full disk."""

import collections
import contextlib
import hashlib
import os
import pathlib
import random
import signal
import subprocess
import tempfile
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import servers
from servers import Site
from web import Gunicorn

from cluster import wait_until

ROUNDS = int(os.environ.get("RESCIND_ROUNDS", "2"))
CLIENTS = 4


def digests(media):
    files = (path for path in media.glob("photos/**/*") if path.is_file())
    return {str(f.relative_to(media)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


class Cases:
    def setUp(self):
        self.disk = pathlib.Path(tempfile.mkdtemp())
        self.addCleanup(self.disk.rmdir)
        mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", self.disk]
        if subprocess.run(mount, capture_output=True).returncode:
            self.assertNotIn("RESCIND_NO_SKIPS", os.environ)
            self.skipTest("it needs the right to mount")
        self.addCleanup(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        self.site = Site(self, self.kind, self.disk / "media", delete_with_rows=True)
        if self.kind != "postgresql":
            self.site.database["NAME"] = str(self.disk / "app.db")
        self.web = Gunicorn(self.site.migrate(), "--workers=3", "--threads=2")
        self.addCleanup(self.web.close)
        self.statuses, self.unexpected = collections.Counter(), 0
        self.is_stopping = threading.Event()

    def one_request(self, draw, failures):
        view = draw.choice(["upload", "upload", "replace", "overwrite", "delete"])
        fail = draw.choice(failures).replace("die", str(draw.randrange(90)))
        data = draw.randbytes(draw.choice([10, 3_000, 100_000]))
        status, _ = self.web.request(f"{view}?fail={fail}", f"{draw.randrange(3)}.jpg", [data])
        self.statuses[status] += 1
        self.unexpected += status != (500 if fail else 200)

    @contextlib.contextmanager
    def traffic(self, *failures):
        def client(seed):
            draw = random.Random(seed)
            while not self.is_stopping.is_set():
                self.one_request(draw, failures)

        self.is_stopping.clear()
        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(client, os.urandom(8)) for _ in range(CLIENTS)]
            try:
                yield
            finally:
                self.is_stopping.set()
            for each in clients:
                each.result()

    def await_more(self, status, count):
        wanted = self.statuses[status] + count
        wait_until(lambda: self.statuses[status] >= wanted, f"{count} give {status}", 300)

    def assert_agree_after_one_request(self):
        # A worker that has dropped its connections may still be dying, with its locks.
        wait_until(self.is_quiet, "the workers are back", 300)
        self.assertEqual(self.web.request("nothing")[0], 200)
        self.assertEqual(digests(self.site.media), self.site.rows())
        claims = list(self.site.media.glob(".rescind/*/rows:*"))
        self.assertEqual(claims, [], self.web.log.read_text()[-3000:])

    def is_quiet(self):
        with contextlib.suppress(OSError):
            status = [pathlib.Path(f"/proc/{pid}/status").read_text() for pid in self.web.workers()]
            alive = "\nState:\tS", "\nShdPnd:\t0000000000000000"
            return sum(all(mark in each for mark in alive) for each in status) == 3
        return False

    def kill_a_worker(self):
        with contextlib.suppress(IndexError, ProcessLookupError):
            os.kill(random.choice(self.web.workers()), signal.SIGKILL)

    def crash_the_database(self):
        """SQLite has no server."""

    def fill_the_disk(self):
        with contextlib.suppress(OSError), open(self.disk / "filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 16))

    def test_rows_and_files_stay_in_step(self):
        with self.traffic("", "", "raise", "refuse"):
            self.await_more(200, 40)
        self.assertEqual(self.unexpected, 0, self.statuses)
        self.assert_agree_after_one_request()

        backups = [self.site.folder / f"backup{number}" for number in range(ROUNDS)]
        for backup in backups:
            with self.traffic(*[""] * 6, "raise", "refuse", "die"):
                self.site.manage("rescind_backup", backup)
                for _ in range(3):
                    self.await_more(200, 5)
                    self.kill_a_worker()
                self.await_more(None, 5)
                self.crash_the_database()
                self.await_more(200, 5)
            self.assert_agree_after_one_request()

            with self.traffic(""):
                wanted = self.statuses[500] + 15
                wait_until(lambda: self.fill_the_disk() or self.statuses[500] > wanted, "full", 300)  # noqa: B023
                self.kill_a_worker()
            (self.disk / "filler").unlink()
            self.assertLessEqual(self.site.rows().keys(), digests(self.site.media).keys())
            self.assert_agree_after_one_request()

        self.site.manage("rescind_check")
        for backup in backups:
            restored = self.site.restored(self, backup)
            self.assertEqual(digests(restored.media), restored.rows())
            self.assertTrue(restored.rows())


class SqliteWal(Cases, unittest.TestCase):
    kind = "wal"


class SqliteRollbackJournal(Cases, unittest.TestCase):
    kind = "delete"


class Postgres(Cases, unittest.TestCase):
    kind = "postgresql"

    def crash_the_database(self):
        server = servers.postgres()
        server.stop("immediate")
        server.start()

"""Uploads through the Django storage, under gunicorn, beside FileSystemStorage.

One side is the plain class. The other syncs its file and its directory, which it must for an
acknowledged upload to survive a power cut. Each database makes its own commits durable.
"""

import contextlib
import os
import pathlib
import re
import signal
import statistics
import sys
import time
from typing import Any

from servers import Site
from web import Gunicorn

IS_SMOKE = bool(os.environ.get("RESCIND_BENCH_SMOKE"))
ROUNDS, REQUESTS, LARGE_MB = (1, 5, 8) if IS_SMOKE else (9, 100, 1024)
DATABASES = {"wal": "SQLite, WAL", "delete": "SQLite, journal", "postgresql": "PostgreSQL"}
BACKENDS = {
    "plain": "django.core.files.storage.FileSystemStorage",
    "syncing": "shop.syncing.Storage",
    "rescind": "rescind.django.Storage",
}
SMALL, MEGABYTE = os.urandom(100_000), os.urandom(1 << 20)


class Side:
    """A site with one storage."""

    def __init__(self, stack: contextlib.ExitStack, kind: str, name: str) -> None:
        self.addCleanup = stack.callback
        self.site = Site(self, kind)
        self.site.storage["BACKEND"] = BACKENDS[name]
        self.site.more["INSTALLED_APPS"] = ["shop", *["rescind.django"] * (name == "rescind")]
        self.site.database["CONN_MAX_AGE"] = None
        if kind == "postgresql":
            self.site.database["OPTIONS"] = {"options": "-c synchronous_commit=on"}
        else:
            pragmas = f"PRAGMA journal_mode = {kind}; PRAGMA synchronous = extra"
            self.site.database["OPTIONS"] = {"init_command": pragmas}
        self.web = Gunicorn(self.site.migrate())
        stack.callback(self.web.close)
        self.uploads = 0

    def upload(self, *chunks: bytes) -> None:
        self.uploads += 1
        status, name = self.web.request("store", f"{self.uploads}.jpg", chunks or [SMALL])
        path = self.site.media / name.decode()
        assert status == 200 and path.stat().st_size == sum(map(len, chunks or [SMALL]))
        if chunks:
            path.unlink()

    def touch_no_file(self) -> None:
        assert self.web.request("nothing")[0] == 200

    def count_syncs(self) -> float:
        """Of the worker, for each upload. SQLite's are among them, and PostgreSQL's are not."""
        trace = self.site.folder / "trace"
        strace = ["strace", "-fo", str(trace), "-e", "fsync,fdatasync,syncfs,sync_file_range"]
        traced = Gunicorn(self.site, before=strace, name="traced")
        with contextlib.closing(traced):
            counts = []
            for number in range(REQUESTS + 3):
                assert traced.request("store", f"traced{number}.jpg", [SMALL])[0] == 200
                counts.append(len(re.findall(r"sync\w*\(", trace.read_text())))
        return (counts[-1] - counts[2]) / REQUESTS

    def peak_megabytes(self) -> float:
        [worker] = self.web.workers()
        status = pathlib.Path(f"/proc/{worker}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def milliseconds(sides: dict[str, Side], work: Any) -> dict[str, float]:
    rounds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, side in sides.items():
            work(side)
            start = time.perf_counter()
            for _ in range(REQUESTS):
                work(side)
            rounds[name].append((time.perf_counter() - start) * 1000 / REQUESTS)
    return {name: statistics.median(times) for name, times in rounds.items()}


def report(work: str, figures: dict[str, float], verdict: str) -> None:
    print(
        f"  {work:<34}", *(f"{figures[name]:9.2f}" for name in BACKENDS), f" {verdict}", flush=True
    )


def measure(kind: str) -> None:
    print(f"\n{DATABASES[kind]:<36}", *(f"{name:>9}" for name in BACKENDS))
    with contextlib.ExitStack() as stack:
        sides = {name: Side(stack, kind, name) for name in BACKENDS}
        times = milliseconds(sides, Side.upload)
        ratios = [times["rescind"] / times[name] for name in ("syncing", "plain")]
        verdict = "{:.2f}x the time of syncing (target 1.5), {:.2f}x of plain".format(*ratios)
        report("a 100 KB upload, ms", times, verdict)
        times = milliseconds(sides, Side.touch_no_file)
        report("a request with no file, ms", times, f"{times['rescind'] / times['plain']:.2f}x")
        syncs = {name: side.count_syncs() for name, side in sides.items()}
        more = syncs["rescind"] - syncs["plain"]
        report("syncs for an upload", syncs, f"{more:.2f} beside the database's (target 4)")
        if kind == "wal":
            for side in sides.values():
                side.upload(*[MEGABYTE] * LARGE_MB)
            peaks = {name: side.peak_megabytes() for name, side in sides.items()}
            verdict = f"{peaks['rescind'] - peaks['plain']:+.1f} (target 20)"
            report(f"peak memory for {LARGE_MB} MB, MB", peaks, verdict)


if __name__ == "__main__":
    # So that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for each in sys.argv[1:] or (["wal"] if IS_SMOKE else DATABASES):
        measure(each)

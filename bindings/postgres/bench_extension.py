"""The extension's ROLLBACK, and restart to first query, against the transaction's size.

A transaction changes a mode N times, on one file or on N. Each time after the forward work counts
from the ROLLBACK or the start of the server, so that deferring hides nothing.
"""

from __future__ import annotations

import time
from itertools import product
from pathlib import Path
from statistics import median

from cluster import Sandbox, Server, Session

COLUMNS = ("forward", "returned", "first read", "drained")
ENDINGS = ("ROLLBACK", "restart")


def expect_mode(session: Session, mode: str) -> None:
    """The first file changed is the last that a drain reaches."""
    if (found := session.sql("SELECT mode FROM rescind.stat('0')")) != mode:
        raise SystemExit(f"the mode is {found}, and should be {mode}")


def change_modes(session: Session, size: int, files: int) -> float:
    session.sql("CHECKPOINT; BEGIN")
    start = time.perf_counter()
    session.sql(
        f"SELECT count(rescind.chmod((n % {files})::text, (640 + n % 2 * 4)::text))"
        f" FROM generate_series(0, {size - 1}) n"
    )
    seconds = time.perf_counter() - start
    expect_mode(session, "644" if files == 1 and size % 2 == 0 else "640")
    return seconds


def times_since(start: float, session: Session) -> list[float]:
    returned = time.perf_counter()
    expect_mode(session, "600")
    read = time.perf_counter()
    session.wait_for("NOT EXISTS (TABLE rescind.pending)")
    return [moment - start for moment in (returned, read, time.perf_counter())]


def one_round(server: Server, ending: str, size: int, files: int) -> list[float]:
    with Session(server) as session:
        forward = change_modes(session, size, files)
        if ending == "ROLLBACK":
            start = time.perf_counter()
            session.sql("ROLLBACK")
            return [forward, *times_since(start, session)]
        server.stop("immediate")
    start = time.perf_counter()
    server.start_promptly()
    with Session(server) as session:
        return [forward, *times_since(start, session)]


def measure(server: Server, root: Path, ending: str, size: int, files: int) -> list[float]:
    times = one_round(server, ending, size, files)
    if any((root / str(n)).stat().st_mode & 0o7777 != 0o600 for n in range(files)):
        raise SystemExit(f"{ending} of {size} changes left a mode unrestored")
    return times


def report_flatness(smallest: list[float], largest: list[float]) -> None:
    for column in (1, 2):
        growth = largest[column] / smallest[column]
        is_flat = growth <= 3 or largest[column] < largest[0] / 1000
        print(f"  {COLUMNS[column]}: grew {growth:.2f}x  target flat{' MISSED' * (not is_flat)}")


def undo_by_size(sizes: list[int], rounds: int, durability: str) -> None:
    sizes = sorted(sizes)
    with Sandbox() as sandbox:
        root = sandbox.root()
        for n in range(sizes[-1]):
            (root / str(n)).touch(0o600)
        sandbox.give(root)
        settings = {
            "shared_preload_libraries": "rescind_files",
            "rescind_files.root": root,
            "rescind_files.durability": durability,
            "fsync": "on" if durability == "power" else "off",
            "autovacuum": "off",
        }
        server = sandbox.server(sandbox.build("extension-15"), settings)
        server.sql("CREATE EXTENSION rescind_files")
        title = f"The extension, at {durability} durability"
        print(f"{title:<46}", *(f"{column:>15}" for column in COLUMNS))
        for ending, form in product(ENDINGS, ("one file", "N files")):
            medians = []
            for size in sizes:
                files = 1 if form == "one file" else size
                times = [measure(server, root, ending, size, files) for _ in range(rounds)]
                medians.append([median(column) for column in zip(*times, strict=True)])
                cells = (f"{seconds * 1e3:12.3f} ms" for seconds in medians[-1])
                print(f"{f'{ending}, {form}, N = {size:,}':<46}", *cells, flush=True)
            report_flatness(medians[0], medians[-1])

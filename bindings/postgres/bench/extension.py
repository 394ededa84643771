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
PEAK_MB = r"SELECT substring(pg_read_file('/proc/self/status'), 'VmHWM:\s*(\d+)')::int / 1024"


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
    session.wait_for("NOT EXISTS (TABLE rescind.unfinished)")
    return [moment - start for moment in (returned, read, time.perf_counter())]


def time_rollback(session: Session) -> list[float]:
    start = time.perf_counter()
    session.sql("ROLLBACK")
    return times_since(start, session)


def expect_restored(root: Path, files: int) -> None:
    if any((root / str(n)).stat().st_mode & 0o7777 != 0o600 for n in range(files)):
        raise SystemExit(f"the mode of one of {files} files was not restored")


def one_round(server: Server, ending: str, size: int, files: int) -> list[float]:
    with Session(server) as session:
        forward = change_modes(session, size, files)
        if ending == "ROLLBACK":
            return [forward, *time_rollback(session)]
        server.stop("immediate")
    start = time.perf_counter()
    server.start_promptly()
    with Session(server) as session:
        return [forward, *times_since(start, session)]


def measure(server: Server, root: Path, ending: str, size: int, files: int) -> list[float]:
    times = one_round(server, ending, size, files)
    expect_restored(root, files)
    return times


def report_flatness(smallest: list[float], largest: list[float]) -> None:
    for column in (1, 2):
        growth = largest[column] / smallest[column]
        is_flat = growth <= 3 or largest[column] < largest[0] / 1000
        print(f"  {COLUMNS[column]}: grew {growth:.2f}x  target flat{' MISSED' * (not is_flat)}")


def server_with_files(sandbox: Sandbox, files: int, durability: str) -> tuple[Server, Path]:
    root = sandbox.root()
    for n in range(files):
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
    return server, root


def rollback_once(size: int, durability: str) -> tuple[list[float], str]:
    """The times of `COLUMNS` for as many files as changes, and the backend's peak in MB."""
    with Sandbox() as sandbox:
        server, root = server_with_files(sandbox, size, durability)
        with Session(server) as session:
            times = [change_modes(session, size, size), *time_rollback(session)]
            expect_restored(root, size)
            return times, session.sql(PEAK_MB)


def undo_by_size(sizes: list[int], rounds: int, durability: str) -> None:
    sizes = sorted(sizes)
    with Sandbox() as sandbox:
        server, root = server_with_files(sandbox, sizes[-1], durability)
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

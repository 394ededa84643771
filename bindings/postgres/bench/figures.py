"""What the benchmark's rows share: the servers' settings, the clock, the checks and the report."""

from __future__ import annotations

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from cluster import EVERYTHING_ON, Server, Session, Settings

Options = argparse.Namespace
BUILDS = ("stock", "linked")
QUIET: Settings = {
    **EVERYTHING_ON,
    "fsync": "off",
    "autovacuum": "off",
    "checkpoint_timeout": "1d",
    "max_wal_size": "20GB",
}
WITH_STANDBYS: Settings = {**QUIET, "wal_keep_size": "20GB"}


class Figures:
    """Each round's figure, by the work and the contender."""

    def __init__(self) -> None:
        self._rounds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, work: str, contender: str, seconds: float) -> None:
        self._rounds[work, contender].append(seconds)

    def __getitem__(self, key: tuple[str, str]) -> float:
        return median(self._rounds[key])

    def beside_stock(self, work: str, target: float | None) -> None:
        report(work, self[work, "stock"], self[work, "linked"], target)
        for build in BUILDS:
            rounds = " ".join(f"{seconds * 1e3:.3f}" for seconds in self._rounds[work, build])
            print(f"    {build}, each round in ms: {rounds}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def report(work: str, baseline: float, linked: float, target: float | None) -> None:
    """`target` is the least speed-up wanted; below 1 it allows a slow-down."""
    verdict = f"  target {target:.2f}x{' MISSED' * (baseline / linked < target)}" if target else ""
    times = f"{baseline * 1e3:12.3f} ms {linked * 1e3:12.3f} ms"
    print(f"{work:<62} {times} {baseline / linked:9.3f}x{verdict}", flush=True)


def in_turn(rounds: int, contenders: Sequence[str] = BUILDS) -> Iterator[str]:
    """Every other round runs backwards, so that a drift in the machine's speed favours nobody."""
    for number in range(rounds):
        yield from reversed(contenders) if number % 2 else contenders


def settle() -> None:
    """Writes out what the set-up left dirty, which the kernel would do during the timed work."""
    if "RESCIND_BENCH_SMOKE" not in os.environ:
        os.sync()


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def expect(server: Server, query: str, answer: object) -> None:
    if (found := server.sql(query)) != str(answer):
        raise SystemExit(f"{query} gave {found}, and should give {answer}")


def hold_back(primary: Server, standbys: dict[str, Server], script: str) -> str:
    """Runs a script whose WAL the standbys receive but do not replay. Returns where it ends."""
    for standby in standbys.values():
        standby.catch_up_with(primary)
    for standby in standbys.values():
        standby.sql("SELECT pg_wal_replay_pause()")
    primary.sql(script)
    end = primary.flushed_position()
    for standby in standbys.values():
        with Session(standby) as session:
            session.wait_for(f"pg_last_wal_receive_lsn() >= '{end}'")
    return end


def time_replay(standby: Server, end: str, *, then_promote: bool) -> float:
    # Replay waits for old snapshots in the database that it changes, so watch from another.
    with Session(standby, "template1") as session:
        # A new snapshot for each look would copy every open xid, under a lock that replay needs.
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_last_wal_replay_lsn()")
        settle()
        start = time.perf_counter()
        session.sql("SELECT pg_wal_replay_resume()")
        session.wait_for(f"pg_last_wal_replay_lsn() >= '{end}'")
        if then_promote:
            session.promote()
        return time.perf_counter() - start

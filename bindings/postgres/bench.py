"""The linked server beside the same source built without rescind, and the extension.

The contenders run in turn, every answer is checked, and the median of the rounds counts.
With RESCIND_BENCH_SMOKE set, the sizes are tiny and the times mean nothing.
"""

from __future__ import annotations

import argparse
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median

from bench_extension import COLUMNS, PEAK_MB, rollback_once, undo_by_size
from cluster import EVERYTHING_ON, Sandbox, Server, Session, Settings

Options = argparse.Namespace
BUILDS = ("stock", "linked")
QUIET: Settings = {
    **EVERYTHING_ON,
    "fsync": "off",
    "autovacuum": "off",
    "checkpoint_timeout": "1d",
    "max_wal_size": "20GB",
    "wal_keep_size": "20GB",
}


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


def report(work: str, baseline: float, linked: float, target: float | None) -> None:
    """`target` is the least speed-up wanted; below 1 it allows a slow-down."""
    verdict = f"  target {target:.2f}x{' MISSED' * (baseline / linked < target)}" if target else ""
    times = f"{baseline * 1e3:12.3f} ms {linked * 1e3:12.3f} ms"
    print(f"{work:<62} {times} {baseline / linked:9.2f}x{verdict}", flush=True)


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def expect(server: Server, query: str, answer: object) -> None:
    if (found := server.sql(query)) != str(answer):
        raise SystemExit(f"{query} gave {found}, and should give {answer}")


def for_each_table(options: Options, statement: str) -> str:
    return "".join(f"{statement.format(f't{n}')};\n" for n in range(options.tables))


def create_tables(server: Server, options: Options) -> None:
    statement = "CREATE TABLE {} AS SELECT 1 AS n"
    server.sql(f"SET synchronous_commit = off; {for_each_table(options, statement)}")


def table_steps(primary: Server, options: Options) -> Iterator[tuple[str, str, str, int]]:
    """Sets up each step on one-row tables; gives its name, its SQL, a query and its answer."""
    tables = r"FROM pg_class WHERE relname ~ '^t\d+$'"
    emptied = f"SELECT count(*) {tables} AND pg_relation_size(oid) = 0"

    def set_up(statement: str) -> None:
        primary.sql(
            f"SET synchronous_commit = off; {for_each_table(options, statement)} CHECKPOINT"
        )

    create_tables(primary, options)
    set_up("DELETE FROM {}")
    names = ",".join(f"t{n}" for n in range(options.tables))
    yield "VACUUM", f"VACUUM {names}", emptied, options.tables
    set_up("INSERT INTO {} VALUES (1)")
    yield "TRUNCATE", for_each_table(options, "TRUNCATE {}"), emptied, options.tables
    set_up("INSERT INTO {} VALUES (1)")
    yield "DROP", for_each_table(options, "DROP TABLE {}"), f"SELECT count(*) {tables}", 0


def on_the_primary(options: Options, fsync: str) -> None:
    figures = Figures()
    contenders = {build: (build, options.pool) for build in BUILDS} | {"small": ("linked", "128MB")}
    for _ in range(options.rounds):
        for contender, (build, pool) in contenders.items():
            with Sandbox() as sandbox:
                settings = {**QUIET, "shared_buffers": pool, "fsync": fsync}
                server = sandbox.server(sandbox.build(build), settings)
                for step, script, query, answer in table_steps(server, options):
                    work = f"{step} on the primary, fsync={fsync}"
                    figures.add(work, contender, timed(server.sql, script))
                    expect(server, query, answer)
    for step in ("TRUNCATE", "DROP", "VACUUM"):
        work, has_target = f"{step} on the primary, fsync={fsync}", fsync == "off"
        figures.beside_stock(work, 8 if has_target else None)
        small, large = figures[work, "small"], figures[work, "linked"]
        report(
            "  beside the linked server at 128 MB", small, large, 1 / 1.3 if has_target else None
        )


def standbys_of(primary: Server, settings: Settings) -> dict[str, Server]:
    return {build: primary.standby(primary.sandbox.build(build), settings) for build in BUILDS}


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
        start = time.perf_counter()
        session.sql("SELECT pg_wal_replay_resume()")
        session.wait_for(f"pg_last_wal_replay_lsn() >= '{end}'")
        if then_promote:
            session.promote()
        return time.perf_counter() - start


def in_replay(options: Options) -> None:
    figures = Figures()
    for _ in range(options.rounds):
        with Sandbox() as sandbox:
            primary = sandbox.server(sandbox.build("linked"), QUIET)
            for step, script, query, answer in table_steps(primary, options):
                # A new standby knows no relation's size, as after a restart.
                standbys = standbys_of(primary, {"shared_buffers": options.pool})
                end = hold_back(primary, standbys, script)
                for build, standby in standbys.items():
                    seconds = time_replay(standby, end, then_promote=True)
                    figures.add(f"{step} replayed, then promotion", build, seconds)
                    expect(standby, query, answer)
                    standby.remove()
    for step, target in [("TRUNCATE", 15), ("DROP", 15), ("VACUUM", 1)]:
        figures.beside_stock(f"{step} replayed, then promotion", target)


def under_eviction(options: Options) -> None:
    figures, work = Figures(), "1,000 read-only pgbench transactions, 16 MB pool"
    with Sandbox() as sandbox:
        settings = {**QUIET, "shared_buffers": "16MB"}
        servers = {build: sandbox.server(sandbox.build(build), settings) for build in BUILDS}
        for server in servers.values():
            server.run("pgbench", "--initialize", f"--scale={options.scale}")
            expect(
                server, "CHECKPOINT; SELECT count(*) / 100000 FROM pgbench_accounts", options.scale
            )
        for _ in range(options.rounds):
            for build, server in servers.items():
                output = server.run("pgbench", "-Sn", "-Mprepared", "-c2", f"-T{options.seconds}")
                rate = re.search(r"failed transactions: 0 .*tps = ([\d.]+)", output, re.DOTALL)
                if not rate:
                    raise SystemExit(output)
                figures.add(work, build, 1000 / float(rate[1]))
    figures.beside_stock(work, 0.98)


def prepare(gid: str) -> str:
    return f"BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION '{gid}';\n"


def caught_up_copy(backup: Server, primary: Server, build: str, options: Options) -> Server:
    standby = backup.copy(backup.sandbox.build(build)).start({"shared_buffers": options.pool})
    standby.catch_up_with(primary)
    return standby


def with_prepared(options: Options) -> None:
    figures, many, fewer = Figures(), options.open, options.open // 5
    settings = {"max_prepared_transactions": many + 1, "max_locks_per_transaction": 10}
    pairs = "".join(f"{prepare(f'p{n}')} COMMIT PREPARED 'p{n}';\n" for n in range(options.pairs))
    replays = {n: f"{options.pairs:,} pairs replayed with {n:,} open" for n in (0, fewer, many)}
    promotions = {n: f"promotion with {n:,} open" for n in replays}
    for count in replays:
        with Sandbox() as sandbox:
            primary = sandbox.server(sandbox.build("linked"), {**QUIET, **settings})
            primary.sql("CREATE TABLE t (n int)")
            # Taken first, so that every standby meets the transactions in the log, not spilled.
            backup = primary.backup(primary.programs)
            primary.sql("".join(prepare(f"open-{n}") for n in range(count)))
            for build in BUILDS * options.rounds:
                standby = caught_up_copy(backup, primary, build, options)
                with Session(standby) as session:
                    figures.add(promotions[count], build, timed(session.promote))
                expect(standby, "SELECT count(*) FROM pg_prepared_xacts", count)
                standby.remove()
            standbys = {build: caught_up_copy(backup, primary, build, options) for build in BUILDS}
            for done in range(1, options.rounds + 1):
                end = hold_back(primary, standbys, pairs)
                for build, standby in standbys.items():
                    seconds = time_replay(standby, end, then_promote=False)
                    figures.add(replays[count], build, seconds)
                    expect(standby, "SELECT count(*) FROM t", done * options.pairs)
    for works, target, few, factor in [(replays, None, 0, 2), (promotions, 3, fewer, 6)]:
        figures.beside_stock(works[few], None)
        figures.beside_stock(works[many], target)
        times = (figures[works[count], "linked"] for count in (few, many))
        report(
            f"  beside the linked server with {few:,} open", next(times), next(times), 1 / factor
        )


def at_ten_times(options: Options) -> None:
    """Once each, with no baseline. The peak counts the shared memory that the backend touched."""
    for times in (1, 10):
        scaled = Options(tables=options.tables * times)
        with Sandbox() as sandbox:
            settings = {**QUIET, "shared_buffers": options.pool}
            server = sandbox.server(sandbox.build("linked"), settings)
            for step, script, query, answer in table_steps(server, scaled):
                start = time.perf_counter()
                peak = server.sql(f"{script}; {PEAK_MB}")
                seconds = time.perf_counter() - start
                expect(server, query, answer)
                print(f"{step} of {scaled.tables:,} tables: {seconds:.2f} s, peak {peak} MB")
        size = max(options.sizes) * times
        moments, peak = rollback_once(size, options.durability)
        cells = (f"{name} {at * 1e3:.3f} ms" for name, at in zip(COLUMNS, moments, strict=True))
        print(f"ROLLBACK of {size:,} files: {', '.join(cells)}, peak {peak} MB", flush=True)


ROWS: dict[str, Callable[[Options], None]] = {
    "primary": lambda options: on_the_primary(options, "off"),
    "primary-fsync": lambda options: on_the_primary(options, "on"),
    "replay": in_replay,
    "pgbench": under_eviction,
    "prepared": with_prepared,
    "extension": lambda options: undo_by_size(options.sizes, options.rounds, options.durability),
    "scale": at_ten_times,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    is_smoke = "RESCIND_BENCH_SMOKE" in os.environ
    parser = argparse.ArgumentParser("make bench-postgres PG_BENCH=", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--pool", default="32MB" if is_smoke else "8GB", help="shared_buffers")
    for name, full, smoke, meaning in [
        ("rounds", 5, 1, "rounds of each row"),
        ("tables", 10_000, 10, "one-row tables"),
        ("open", 50_000, 50, "prepared transactions left open"),
        ("pairs", 10_000, 20, "prepare and commit pairs"),
        ("scale", 20, 1, "pgbench's scale"),
        ("seconds", 10, 1, "length of a pgbench run"),
    ]:
        default = smoke if is_smoke else full
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning}: {full}")
    sizes = [20, 200] if is_smoke else [200, 2_000, 8_000, 32_000, 128_000]
    parser.add_argument(
        "--sizes", nargs="+", type=positive, default=sizes, help="the extension's values of N"
    )
    parser.add_argument("--durability", choices=["process", "power"], default="process")
    options = parser.parse_args()
    title = f"PostgreSQL: {options.pool} pool, {options.tables:,} tables"
    print(f"{title:<62} {'baseline':>15} {'linked':>15} {'speed-up':>10}")
    for row in options.rows:
        print(f"({row}: {timed(ROWS[row], options):.0f} s with set-up)", flush=True)


if __name__ == "__main__":
    main()

"""What it costs to carry the extension's files to a standby, on a stock server with syncs on.

Every answer is checked, and the median of the rounds counts. With RESCIND_BENCH_SMOKE set, the
sizes are tiny and the times mean nothing.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import time
from bisect import bisect_right
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median

from bench.figures import Figures, Options, expect, in_turn, positive, report, settle, timed
from bench.one_table import script_file
from cluster import Sandbox, Server, Session, Settings

CHECKSUM = (
    "SELECT md5(string_agg(path || checksum::text, '/' ORDER BY path)) FROM rescind.checksums()"
)
ROW = "WITH new AS (INSERT INTO files DEFAULT VALUES RETURNING id)"
DURABLE: Settings = {"fsync": "on", "rescind_files.durability": "power"}
# As on a server that has run for a while, WAL goes into old segments, which need no zeroing.
RECYCLING: Settings = {**DURABLE, "wal_keep_size": 0, "min_wal_size": "1GB"}
SAMPLE_SECONDS = 0.05


def with_a_row(call: str, kilobytes: int) -> str:
    data = f"convert_to(repeat('x', {kilobytes * 1024}), 'UTF8')"
    return f"{ROW} SELECT rescind.{call.format(data)} FROM new;\n"


def new_file(kilobytes: int) -> str:
    return with_a_row("create('file' || id, {})", kilobytes)


def move(old: str, new: str) -> str:
    return f"{ROW} SELECT rescind.rename('{old}' || :client_id, '{new}' || :client_id) FROM new;\n"


# In the last three, each of a client's transactions depends on its last.
LAG_SCRIPTS = {
    "8 clients make files of 1 KB": new_file(1),
    "8 clients make files of 100 KB": new_file(100),
    "8 clients each replace one file of 1 KB": with_a_row("replace('of' || :client_id, {})", 1),
    "8 clients each add 1 KB to one file": with_a_row(
        "write('of' || :client_id, id * 1024, {})", 1
    ),
    "8 clients each move one file to and fro": move("of", "to") + move("to", "of"),
}


def primary_in(sandbox: Sandbox, major: int, settings: Settings) -> Server:
    basics = {
        "shared_preload_libraries": "rescind_files",
        "rescind_files.root": sandbox.root(),
        "rescind_files.replicate": "on",
        "autovacuum": "off",
        "wal_keep_size": "4GB",
    }
    server = sandbox.server(sandbox.build(f"extension-{major}"), {**basics, **settings})
    server.sql("CREATE EXTENSION rescind_files; CREATE TABLE files (id serial)")
    server.sql("SELECT rescind.drain()")
    return server


def standby_of(primary: Server) -> Server:
    return primary.standby(primary.programs, {"rescind_files.root": primary.sandbox.root()})


def start_clients(server: Server, script: str, clients: int, seconds: int) -> subprocess.Popen[str]:
    file = script_file(server, "script", script)
    settle()
    return server.spawn("pgbench", "-n", "-Mprepared", "-f", file, "-c", clients, "-T", seconds)


def commits_and_rate(pgbench: subprocess.Popen[str]) -> tuple[int, float]:
    output, _ = pgbench.communicate()
    done = re.search(r"processed: (\d+).*transactions: 0 .*tps = ([\d.]+)", output, re.DOTALL)
    if pgbench.returncode or not done:
        raise SystemExit(output)
    return int(done[1]), float(done[2])


def commits(options: Options) -> None:
    print(f"{'':<62} {'off':>15} {'on':>15} {'speed-up':>10}")
    for kilobytes, clients in product((1, 100), (1, 8)):
        work, figures = f"1,000 commits of {kilobytes} KB by {clients}", Figures()
        with Sandbox() as sandbox:
            done = {"off": 0, "on": 0}
            servers = {
                setting: primary_in(
                    sandbox, options.major, {**RECYCLING, "rescind_files.replicate": setting}
                )
                for setting in done
            }
            for setting in in_turn(options.rounds, list(servers)):
                server = servers[setting]
                pgbench = start_clients(server, new_file(kilobytes), clients, options.seconds)
                count, rate = commits_and_rate(pgbench)
                done[setting] += count
                figures.add(work, setting, 1000 / rate)
                # A checkpoint that is under way would slow the other server.
                server.sql("CHECKPOINT")
            stored = "SELECT sum(length(rescind.read('file' || id))) FROM files"
            for setting, server in servers.items():
                expect(server, stored, done[setting] * kilobytes * 1024)
        report(work, figures[work, "off"], figures[work, "on"], 1 / 1.3)


def lags_during(pgbench: subprocess.Popen[str], primary: Server, standby: Server) -> list[float]:
    """At each look, how long ago the primary's files were first seen beyond the standby's."""
    position = "SELECT lsn - '0/0' FROM rescind.replication"
    positions, times, lags = [], [], []
    with Session(primary) as leader, Session(standby) as follower:
        while pgbench.poll() is None:
            positions.append(int(leader.sql(position)))
            times.append(time.perf_counter())
            beyond = bisect_right(positions, int(follower.sql(position)))
            lags.append(time.perf_counter() - times[beyond] if beyond < len(times) else 0)
            time.sleep(SAMPLE_SECONDS)
    return lags


def wait_for_files(standby: Server, primary: Server) -> None:
    end = primary.flushed_position()
    with Session(standby) as session:
        session.wait_for(f"lsn >= '{end}' FROM rescind.replication")


def lag(options: Options) -> None:
    seconds = options.seconds * options.rounds
    columns = ("scripts/s", "first third", "last third", "worst", "caught up in")
    print(f"{f'The lag of the files, over {seconds} s':<46}", *(f"{x:>15}" for x in columns))
    for work, script in LAG_SCRIPTS.items():
        with Sandbox() as sandbox:
            primary = primary_in(sandbox, options.major, DURABLE)
            standby = standby_of(primary)
            primary.sql("SELECT rescind.create('of' || n) FROM generate_series(0, 7) n")
            pgbench = start_clients(primary, script, 8, seconds)
            lags = lags_during(pgbench, primary, standby)
            catching_up = timed(wait_for_files, standby, primary)
            _, rate = commits_and_rate(pgbench)
            expect(standby, CHECKSUM, primary.sql(CHECKSUM))
        third = len(lags) // 3
        early, late = median(lags[:third]), median(lags[-third:])
        cells = (f"{each * 1e3:12.0f} ms" for each in (early, late, max(lags), catching_up))
        has_grown = late > 1.5 * early + 2 * SAMPLE_SECONDS
        print(f"{work:<46} {rate:15.0f}", *cells, f" target level{' MISSED' * has_grown}")


def copy_tree(source: Path, sandbox: Sandbox) -> Path:
    copy = sandbox.root()
    subprocess.run(["cp", "-aT", source, copy], check=True)
    return copy


def promote_a_copy(backup: Server, seed: Path, primary: Server) -> list[float]:
    """The times until it is promoted, has read a file, and has changed one."""
    standby = backup.copy(backup.programs)
    standby.start({**DURABLE, "rescind_files.root": copy_tree(seed, backup.sandbox)})
    wait_for_files(standby, primary)
    with Session(standby) as session:
        settle()
        start = time.perf_counter()
        session.promote()
        moments = [time.perf_counter()]
        if (found := session.sql("SELECT convert_from(rescind.read('0'), 'UTF8')")) != "committed":
            raise SystemExit(f"the promoted server read {found}")
        moments.append(time.perf_counter())
        session.sql("SELECT rescind.create('1')")
        moments.append(time.perf_counter())
    expect(standby, "SELECT rescind.listdir() ORDER BY 1", "0\n1")
    standby.remove()
    return [moment - start for moment in moments]


def promotion_with(size: int, options: Options) -> list[float]:
    with Sandbox() as sandbox:
        # Only the standby is timed, so only it syncs.
        hasty = {"fsync": "off", "rescind_files.durability": "process"}
        primary = primary_in(sandbox, options.major, hasty)
        primary.sql("SELECT rescind.create('0', 'committed')")
        backup = primary.backup(primary.programs)
        with Session(primary) as session:
            session.sql("BEGIN; SELECT rescind.pause_changes()")
            seed = copy_tree(Path(session.sql("SHOW rescind_files.root")), sandbox)
            session.sql("COMMIT; BEGIN; SELECT rescind.replace('0', 'uncommitted')")
            # With this much data, even the smallest transaction has reached the standby.
            session.sql(
                "SELECT count(rescind.create(n::text, convert_to(repeat('x', 2048), 'UTF8')))"
                f" FROM generate_series(1, {size - 1}) n"
            )
            rounds = [promote_a_copy(backup, seed, primary) for _ in range(options.rounds)]
            primary.remove()
    return [median(column) for column in zip(*rounds, strict=True)]


def promotion(options: Options) -> None:
    columns = ("promoted", "first read", "first change")
    print(f"{'Promotion with N uncommitted files of 2 KB':<46}", *(f"{x:>15}" for x in columns))
    reads = []
    for size in sorted(options.sizes):
        medians = promotion_with(size, options)
        reads.append(medians[1])
        print(f"{f'N = {size:,}':<46}", *(f"{x * 1e3:12.3f} ms" for x in medians), flush=True)
    growth = reads[-1] / reads[0]
    print(f"  first read: grew {growth:.2f}x  target flat{' MISSED' * (growth > 3)}")


def peak_mb(server: Server, backend_type: str) -> int:
    status = Path(f"/proc/{server.process(backend_type)}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) >> 10


def large(options: Options) -> None:
    columns = ("commit", "then on standby", "replay's peak", "follower's peak")
    print(f"{'One file, from one call':<46}", *(f"{x:>15}" for x in columns))
    peaks = []
    for megabytes in sorted(options.megabytes):
        with Sandbox() as sandbox:
            primary = primary_in(sandbox, options.major, DURABLE)
            standby = standby_of(primary)
            data = (
                f"convert_to(repeat(repeat('0123456789abcdef', 65536), {megabytes}), 'SQL_ASCII')"
            )
            times = [timed(primary.sql, f"SELECT rescind.create('large', {data})")]
            times.append(timed(wait_for_files, standby, primary))
            expect(standby, "SELECT size_bytes FROM rescind.stat('large')", megabytes << 20)
            expect(standby, CHECKSUM, primary.sql(CHECKSUM))
            peaks.append([peak_mb(standby, name) for name in ("startup", "rescind_files follower")])
        cells = [*(f"{x * 1e3:12.0f} ms" for x in times), *(f"{x:12} MB" for x in peaks[-1])]
        print(f"{f'{megabytes:,} MB':<46}", *cells, flush=True)
    growth = sum(peaks[-1]) / sum(peaks[0])
    print(f"  memory: grew {growth:.2f}x  target bounded{' MISSED' * (growth > 1.5)}")


ROWS: dict[str, Callable[[Options], None]] = {
    row.__name__: row for row in (commits, lag, promotion, large)
}


def main() -> None:
    is_smoke = "RESCIND_BENCH_SMOKE" in os.environ
    parser = argparse.ArgumentParser("make bench-postgres-replication PG_BENCH=", None, __doc__)
    parser.add_argument("--major", type=int, choices=range(15, 19), default=15)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    for name, full, smoke, meaning in [
        ("rounds", 5, 1, "rounds of each row"),
        ("seconds", 10, 1, "length of a pgbench run; the lag row runs all its rounds as one"),
        ("sizes", [200, 2_000, 8_000, 32_000, 128_000], [200, 400], "uncommitted changes"),
        ("megabytes", [64, 1023], [17, 34], "sizes of the large file; a bytea holds up to 1023"),
    ]:
        parser.add_argument(
            f"--{name}",
            nargs="+" if isinstance(full, list) else None,
            type=positive,
            default=smoke if is_smoke else full,
            help=f"{meaning}: {full}",
        )
    options = parser.parse_args()
    print(f"Replication of files on PostgreSQL {options.major}")
    for row in options.rows:
        print(f"({row}: {timed(ROWS[row], options):.0f} s with set-up)", flush=True)


if __name__ == "__main__":
    main()

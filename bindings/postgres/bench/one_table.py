"""The rows that truncate one table again and again: a reader's wait, and the pool's size."""

from __future__ import annotations

import csv
import os
import re
from pathlib import Path
from statistics import median, quantiles

from bench.figures import BUILDS, QUIET, Figures, Options, expect, in_turn, settle
from cluster import CACHE, Sandbox, Server, Session, wait_until

# TRUNCATE drops its buffers after it has released its lock, and VACUUM while it holds it.
LOOPS = {
    "TRUNCATE": "INSERT INTO t VALUES (1);\nTRUNCATE t;\n",
    "VACUUM": "INSERT INTO t VALUES (1);\nDELETE FROM t;\nVACUUM t;\n",
}
TALLY = "SELECT nextval('truncations') WHERE pg_relation_size('t') = 0;\n"
# A wrong answer divides by zero, which fails the run.
READ = "SELECT 1 / (count(*) <= 1)::int FROM t;\n"
READS_PER_SECOND = 1000
TRUNCATES_PER_ROUND = 21


def script_file(server: Server, name: str, text: str) -> Path:
    (path := server.folder / name).write_text(text)
    server.sandbox.give(path)
    return path


def waits_of_a_reader(server: Server, loop: str, seconds: int) -> tuple[list[float], int]:
    """Each read's seconds from when it was due, and how often the table was truncated meanwhile.

    Reads come at a set rate. Back to back, a long wait would also stop the reads that measure it.
    """
    server.sql("CREATE TABLE t (n int); CREATE SEQUENCE truncations; CHECKPOINT")
    settle()
    writes, reads = script_file(server, "loop", loop + TALLY), script_file(server, "read", READ)
    count = "SELECT coalesce(pg_sequence_last_value('truncations'), 0)"
    with server.spawn("pgbench", "-n", "-f", writes, "-T", seconds + 3600) as writer:
        try:
            wait_until(lambda: server.sql(count) != "0", "the loop truncates the table", 60)
            before = int(server.sql(count))
            log = ("--log", f"--log-prefix={server.folder}/waits")
            server.run("pgbench", "-n", "-f", reads, "-T", seconds, "-R", READS_PER_SECOND, *log)
            truncations = int(server.sql(count)) - before
            has_stopped = writer.poll() is not None
        finally:
            writer.terminate()
        output, _ = writer.communicate()
    if has_stopped or not truncations:
        raise SystemExit(f"the loop did not keep truncating the table: {output}")
    (waits,) = server.folder.glob("waits.*")
    return [int(line.split()[2]) / 1e6 for line in waits.read_text().splitlines()], truncations


def beside_a_reader(options: Options) -> None:
    with Sandbox() as sandbox:
        template = sandbox.server(sandbox.build("stock"), QUIET)
        template.stop()
        for verb, loop in LOOPS.items():
            figures, work = Figures(), f"99th percentile of a reader's wait, {verb} in a loop"
            for build in in_turn(options.rounds):
                server = template.copy(sandbox.build(build)).start({"shared_buffers": options.pool})
                waits, truncations = waits_of_a_reader(server, loop, options.seconds)
                figures.add(work, build, quantiles(waits, n=100)[-1])
                figures.add("truncation", build, options.seconds / truncations)
                server.remove()
            figures.beside_stock(work, 5)
            rates = (f"{build} {1 / figures['truncation', build]:.0f}" for build in BUILDS)
            print(f"    truncations a second: {', '.join(rates)}", flush=True)


def pools_that_fit() -> list[int]:
    """In MB, doubling up to three quarters of the machine's memory."""
    memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    return [128 << n for n in range(20) if 128 << n <= memory_mb * 3 // 4]


def time_one_truncate(server: Server) -> float:
    times = []
    with Session(server) as session:
        for _ in range(TRUNCATES_PER_ROUND):
            session.sql("INSERT INTO t VALUES (1)")
            output = session.sql("\\timing on\nTRUNCATE t;\n\\timing off\n")
            if not (milliseconds := re.fullmatch(r"Time: ([\d.]+) ms.*", output)):
                raise SystemExit(f"psql did not time the TRUNCATE: {output}")
            times.append(float(milliseconds[1]) / 1e3)
    expect(server, "SELECT pg_relation_size('t')", 0)
    return median(times)


def against_the_pool_size(options: Options) -> None:
    """Also writes the curve for plot_truncate.py."""
    figures, rows = Figures(), []
    with Sandbox() as sandbox:
        server = sandbox.server(sandbox.build("stock"), QUIET)
        server.sql("CREATE TABLE t (n int)")
        version = server.sql("SHOW server_version")
        server.stop()
        settle()
        for pool_mb in options.pools_mb:
            work = f"one TRUNCATE with a pool of {pool_mb:,} MB"
            for build in in_turn(options.rounds):
                server.programs = sandbox.build(build)
                server.start({"shared_buffers": f"{pool_mb}MB"})
                figures.add(work, build, time_one_truncate(server))
                server.stop()
            figures.beside_stock(work, None)
            rows.append([version, pool_mb, *(figures[work, build] for build in BUILDS)])
    with (CACHE / "truncate.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["version", "pool_mb", *BUILDS], *rows])

"""The rows that show what the index costs: work that retags buffers, and drops none."""

from __future__ import annotations

import re

from bench.figures import BUILDS, QUIET, Figures, Options, expect, in_turn, settle, timed
from cluster import Sandbox

WITHIN_TWO_PERCENT = 1 / 1.02


def under_eviction(options: Options) -> None:
    figures, work = Figures(), "1,000 read-only pgbench transactions, 16 MB pool"
    with Sandbox() as sandbox:
        # One cluster serves both, so that they read the same pages of the kernel's cache.
        server = sandbox.server(sandbox.build("stock"), {**QUIET, "shared_buffers": "16MB"})
        server.run("pgbench", "--initialize", f"--scale={options.scale}")
        server.stop()
        settle()
        for build in in_turn(options.rounds):
            server.programs = sandbox.build(build)
            server.start()
            expect(server, "SELECT count(*) / 100000 FROM pgbench_accounts", options.scale)
            output = server.run("pgbench", "-Sn", "-Mprepared", "-c2", f"-T{options.seconds}")
            rate = re.search(r"failed transactions: 0 .*tps = ([\d.]+)", output, re.DOTALL)
            if not rate:
                raise SystemExit(output)
            figures.add(work, build, 1000 / float(rate[1]))
            server.stop()
    figures.beside_stock(work, WITHIN_TWO_PERCENT)


def bulk_copy(options: Options) -> None:
    rows = options.copy_rows
    figures, work = Figures(), f"COPY of {rows:,} rows"
    with Sandbox() as sandbox:
        settings = {**QUIET, "shared_buffers": options.pool, "min_wal_size": "4GB"}
        servers = {build: sandbox.server(sandbox.build(build), settings) for build in BUILDS}
        source = sandbox.folder / "rows"
        made = f"SELECT n, n % 100, md5(n::text) FROM generate_series(1, {rows}) n"
        servers["stock"].sql(f"COPY ({made}) TO '{source}'")

        def load(build: str) -> float:
            server = servers[build]
            server.sql("CREATE TABLE t (n int, kind int, body text)")
            settle()
            seconds = timed(server.sql, f"COPY t FROM '{source}'")
            expect(server, "SELECT count(*), sum(n) FROM t", f"{rows}|{rows * (rows + 1) // 2}")
            server.sql("DROP TABLE t; CHECKPOINT")
            return seconds

        # The first load also makes the WAL's files, which later ones reuse.
        for build in BUILDS:
            load(build)
        for build in in_turn(options.rounds):
            figures.add(work, build, load(build))
    figures.beside_stock(work, WITHIN_TWO_PERCENT)

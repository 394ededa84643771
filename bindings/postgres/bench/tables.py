"""The rows that truncate, drop and vacuum many one-row tables, on a primary and in replay."""

from __future__ import annotations

import time
from dataclasses import dataclass

from bench.extension import COLUMNS, PEAK_MB, rollback_once
from bench.figures import (
    BUILDS,
    QUIET,
    WITH_STANDBYS,
    Figures,
    Options,
    expect,
    hold_back,
    in_turn,
    report,
    settle,
    time_replay,
    timed,
)
from cluster import Sandbox, Server, Settings

STEPS = ("TRUNCATE", "DROP", "VACUUM")
TABLES = r"FROM pg_class WHERE relname ~ '^t\d+$'"
EMPTY = f"SELECT count(*) {TABLES} AND pg_relation_size(oid) = 0"


@dataclass
class Step:
    name: str
    tables: int

    def for_each_table(self, statement: str) -> str:
        return "".join(f"{statement.format(f't{n}')};\n" for n in range(self.tables))

    def set_up(self, server: Server) -> None:
        """Gives each empty table a row, in a page that stays cached."""
        script = self.for_each_table("INSERT INTO {} VALUES (1)")
        if self.name == "VACUUM":
            script += self.for_each_table("DELETE FROM {}")
        server.sql(f"SET synchronous_commit = off; {script} CHECKPOINT")
        expect(server, f"SELECT count(*) {TABLES} AND pg_relation_size(oid) > 0", self.tables)

    def script(self) -> str:
        if self.name == "VACUUM":
            return f"VACUUM {','.join(f't{n}' for n in range(self.tables))}"
        return self.for_each_table(f"{self.name} TABLE {{}}")

    def check(self, server: Server) -> None:
        left = 0 if self.name == "DROP" else self.tables
        expect(server, f"SELECT count(*) {TABLES}", left)
        expect(server, EMPTY, left)


class Template:
    """A stopped cluster of empty tables, which each round copies.

    The copies stay until the sandbox closes: ext4 is slow to create files where many have just
    been removed.
    """

    def __init__(self, sandbox: Sandbox, tables: int) -> None:
        self._server = sandbox.server(sandbox.build("stock"), {**QUIET, "max_wal_size": "64MB"})
        self._server.sql(Step("CREATE", tables).for_each_table("CREATE TABLE {} (n int)"))
        self._server.stop()

    def start(self, build: str, settings: Settings) -> Server:
        return self._server.copy(self._server.sandbox.build(build)).start(settings)


def on_the_primary(options: Options, fsync: str) -> None:
    figures, has_target = Figures(), fsync == "off"
    contenders = {build: (build, options.pool) for build in BUILDS} | {"small": ("linked", "128MB")}
    with Sandbox() as sandbox:
        template = Template(sandbox, options.tables)
        for step in (Step(name, options.tables) for name in options.steps):
            work = f"{step.name} on the primary, fsync={fsync}"
            for contender in in_turn(options.rounds, list(contenders)):
                build, pool = contenders[contender]
                server = template.start(build, {**QUIET, "shared_buffers": pool, "fsync": fsync})
                step.set_up(server)
                settle()
                figures.add(work, contender, timed(server.sql, step.script()))
                step.check(server)
                server.stop("immediate")
            figures.beside_stock(work, 10 if has_target else None)
            times = figures[work, "small"], figures[work, "linked"]
            report("  beside the linked server at 128 MB", *times, 1 / 1.3 if has_target else None)


def in_replay(options: Options) -> None:
    figures = Figures()
    with Sandbox() as sandbox:
        template = Template(sandbox, options.tables)
        for step in (Step(name, options.tables) for name in options.steps):
            work, turns = f"{step.name} replayed, then promotion", in_turn(options.rounds)
            for _ in range(options.rounds):
                primary = template.start("linked", WITH_STANDBYS)
                step.set_up(primary)
                # A new standby knows no relation's size, as after a restart.
                standbys = {
                    build: primary.standby(sandbox.build(build), {"shared_buffers": options.pool})
                    for build in BUILDS
                }
                end = hold_back(primary, standbys, step.script())
                for build in (next(turns), next(turns)):
                    figures.add(work, build, time_replay(standbys[build], end, then_promote=True))
                    step.check(standbys[build])
                    standbys[build].stop("immediate")
                primary.stop("immediate")
            figures.beside_stock(work, 1 if step.name == "VACUUM" else 20)


def at_ten_times(options: Options) -> None:
    """Once each, with no baseline. The peak counts the shared memory that the backend touched."""
    for times in (1, 10):
        tables = options.tables * times
        with Sandbox() as sandbox:
            settings = {**QUIET, "shared_buffers": options.pool}
            server = Template(sandbox, tables).start("linked", settings)
            for step in (Step(name, tables) for name in ("VACUUM", "TRUNCATE", "DROP")):
                step.set_up(server)
                start = time.perf_counter()
                peak = server.sql(f"{step.script()}; {PEAK_MB}")
                seconds = time.perf_counter() - start
                step.check(server)
                print(f"{step.name} of {tables:,} tables: {seconds:.2f} s, peak {peak} MB")
        size = max(options.sizes) * times
        moments, peak = rollback_once(size, options.durability)
        cells = (f"{name} {at * 1e3:.3f} ms" for name, at in zip(COLUMNS, moments, strict=True))
        print(f"ROLLBACK of {size:,} files: {', '.join(cells)}, peak {peak} MB", flush=True)

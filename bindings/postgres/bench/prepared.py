"""The row that replays prepared transactions, and promotes with many of them open."""

from __future__ import annotations

from bench.figures import (
    BUILDS,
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
from cluster import Sandbox, Server, Session


def prepare(gid: str) -> str:
    return f"BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION '{gid}';\n"


class Cluster:
    """A primary with `count` prepared transactions, whose standbys meet them all in the log."""

    def __init__(self, sandbox: Sandbox, count: int, options: Options) -> None:
        self.count, self.options = count, options
        room = {"max_prepared_transactions": options.open + 1, "max_locks_per_transaction": 10}
        self.primary = sandbox.server(sandbox.build("linked"), {**WITH_STANDBYS, **room})
        self.primary.sql("CREATE TABLE t (n int)")
        self.backup = self.primary.backup(self.primary.programs)
        self.primary.sql("".join(prepare(f"open-{n}") for n in range(count)))

    def standby(self, build: str) -> Server:
        standby = self.backup.copy(self.backup.sandbox.build(build))
        standby.start({"shared_buffers": self.options.pool}).catch_up_with(self.primary)
        return standby

    def time_promotions(self, figures: Figures, work: str) -> None:
        for build in in_turn(self.options.rounds):
            standby = self.standby(build)
            settle()
            with Session(standby) as session:
                figures.add(work, build, timed(session.promote))
            expect(standby, "SELECT count(*) FROM pg_prepared_xacts", self.count)
            standby.remove()

    def time_replays(self, figures: Figures, work: str) -> None:
        pairs, turns = self.options.pairs, in_turn(self.options.rounds)
        script = "".join(f"{prepare(f'p{n}')} COMMIT PREPARED 'p{n}';\n" for n in range(pairs))
        standbys = {build: self.standby(build) for build in BUILDS}
        for done in range(1, self.options.rounds + 1):
            end = hold_back(self.primary, standbys, script)
            for build in (next(turns), next(turns)):
                figures.add(work, build, time_replay(standbys[build], end, then_promote=False))
                expect(standbys[build], "SELECT count(*) FROM t", done * pairs)


def with_prepared(options: Options) -> None:
    figures, many, fewer = Figures(), options.open, options.open // 5
    replays = {n: f"{options.pairs:,} pairs replayed with {n:,} open" for n in (0, many)}
    promotions = {n: f"promotion with {n:,} open" for n in (fewer, many)}
    for count in sorted({0, fewer, many}):
        with Sandbox() as sandbox:
            cluster = Cluster(sandbox, count, options)
            if count in promotions:
                cluster.time_promotions(figures, promotions[count])
                figures.beside_stock(promotions[count], 6 if count == many else None)
            if count in replays:
                cluster.time_replays(figures, replays[count])
                figures.beside_stock(replays[count], None)
    for name, works, few, factor in [
        ("replay", replays, 0, 1.5),
        ("promotion", promotions, fewer, 6),
    ]:
        times = figures[works[few], "linked"], figures[works[many], "linked"]
        report(f"linked {name}: {few:,} open, and {many:,} open", *times, 1 / factor)

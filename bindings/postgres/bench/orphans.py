"""What rescind_orphans costs: the same stock server, with and without it."""

from __future__ import annotations

import argparse
import os
import re

from bench.figures import Figures, expect, in_turn, positive, report, settle, timed
from bench.one_table import script_file
from cluster import Sandbox, Server, Session, wait_until

LIBRARIES = {"stock": "", "loaded": "rescind_orphans"}
CREATE_AND_DROP = "CREATE TABLE t (i int PRIMARY KEY, v text);\nDROP TABLE t;\n"


def seconds_each(server: Server, *arguments: object) -> float:
    settle()
    output = server.run("pgbench", "-n", *arguments)
    if not (done := re.search(r"failed transactions: 0 .*tps = ([\d.]+)", output, re.DOTALL)):
        raise SystemExit(output)
    return 1 / float(done[1])


def time_to_accept(server: Server, orphans: int, is_loaded: bool) -> tuple[float, float]:
    """Crashes a transaction that made the tables. Also gives the time until they are removed."""
    removals = server.log().count(f"removed {orphans} orphaned")
    with Session(server) as session:
        session.sql(f"""BEGIN; DO $$ BEGIN FOR i IN 1..{orphans} LOOP
                        EXECUTE format('CREATE TABLE t%s (i int)', i); END LOOP; END $$""")
        server.sql("CHECKPOINT")
        server.stop("immediate")
    (server.data / "postmaster.pid").unlink(missing_ok=True)
    settle()
    accepting = timed(server.start_promptly)

    def is_clean() -> bool:
        return not is_loaded or server.log().count(f"removed {orphans} orphaned") > removals

    cleaning = timed(wait_until, is_clean, "the orphans are removed", 600)
    expect(server, "SELECT count(*) FROM pg_class WHERE relname = 't1'", 0)
    return accepting, accepting + cleaning


def main() -> None:
    is_smoke = "RESCIND_BENCH_SMOKE" in os.environ
    parser = argparse.ArgumentParser("make bench-postgres-orphans PG_BENCH=", None, __doc__)
    parser.add_argument("--major", type=int, default=15)
    for name, full, smoke in [("rounds", 15, 1), ("seconds", 2, 1), ("orphans", 10_000, 10)]:
        parser.add_argument(f"--{name}", type=positive, default=smoke if is_smoke else full)
    options, figures = parser.parse_args(), Figures()
    print(f"{f'PostgreSQL {options.major}':<62} {'stock':>15} {'loaded':>15} {'speed-up':>10}")
    with Sandbox() as sandbox:
        # With no syncs to wait for, the extension's share is as large as it can be.
        settings = {"fsync": "off", "max_locks_per_transaction": 400, "autovacuum": "off"}
        programs = sandbox.build(f"extension-{options.major}")
        servers = {
            name: sandbox.server(programs, settings | {"shared_preload_libraries": library})
            for name, library in LIBRARIES.items()
        }
        for server in servers.values():
            server.run("pgbench", "-iq", "-s", 1 if is_smoke else 10)
        for work, target in [("pgbench", 1 / 1.02), ("CREATE and DROP TABLE", 1 / 1.1)]:
            for name in in_turn(options.rounds, list(servers)):
                server = servers[name]
                server.sql("VACUUM; CHECKPOINT")
                ddl = ["-f", script_file(server, "ddl", CREATE_AND_DROP)] * (work != "pgbench")
                figures.add(work, name, seconds_each(server, "-T", options.seconds, *ddl))
            report(work, figures[work, "stock"], figures[work, "loaded"], target)

        work = f"accepting connections after a crash, with {options.orphans:,} orphans"
        for name in in_turn(min(options.rounds, 5), list(servers)):
            # A copy, or the stock server's orphans would pile up.
            servers[name].stop(check=False)
            copy = servers[name].copy(programs).start()
            accepting, cleaned = time_to_accept(copy, options.orphans, name == "loaded")
            figures.add(work, name, accepting)
            figures.add("cleaned", name, cleaned)
            copy.remove()
        report(work, figures[work, "stock"], figures[work, "loaded"], None)
        print(f"    they are removed {figures['cleaned', 'loaded'] * 1e3:.0f} ms after the start")


if __name__ == "__main__":
    main()

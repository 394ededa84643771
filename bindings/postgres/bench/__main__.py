"""The linked server beside the same source built without rescind, and the extension.

The contenders run in turn, every answer is checked, and the median of the rounds counts.
With RESCIND_BENCH_SMOKE set, the sizes are tiny and the times mean nothing.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

from bench.commits import commits_of_a_file
from bench.eviction import bulk_copy, under_eviction
from bench.extension import undo_by_size
from bench.figures import Options, positive, timed
from bench.one_table import against_the_pool_size, beside_a_reader, pools_that_fit
from bench.prepared import with_prepared
from bench.tables import STEPS, at_ten_times, in_replay, on_the_primary

ROWS: dict[str, Callable[[Options], None]] = {
    "primary": lambda options: on_the_primary(options, "off"),
    "primary-fsync": lambda options: on_the_primary(options, "on"),
    "replay": in_replay,
    "reader": beside_a_reader,
    "pgbench": under_eviction,
    "copy": bulk_copy,
    "curve": against_the_pool_size,
    "prepared": with_prepared,
    "extension": lambda options: undo_by_size(options.sizes, options.rounds, options.durability),
    "commits": commits_of_a_file,
    "scale": at_ten_times,
}


def main() -> None:
    is_smoke = "RESCIND_BENCH_SMOKE" in os.environ
    parser = argparse.ArgumentParser("make bench-postgres PG_BENCH=", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--steps", nargs="+", choices=STEPS, default=STEPS, help="of the primary and replay rows"
    )
    parser.add_argument(
        "--pools-mb",
        nargs="+",
        type=positive,
        default=[16, 32] if is_smoke else pools_that_fit(),
        help="the curve's values of shared_buffers",
    )
    parser.add_argument("--pool", default="32MB" if is_smoke else "8GB", help="shared_buffers")
    for name, full, smoke, meaning in [
        ("rounds", 5, 1, "rounds of each row"),
        ("tables", 10_000, 10, "one-row tables"),
        ("open", 50_000, 50, "prepared transactions left open"),
        ("pairs", 10_000, 20, "prepare and commit pairs"),
        ("scale", 20, 1, "pgbench's scale"),
        ("copy-rows", 5_000_000, 1000, "rows of the bulk COPY"),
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

"""plot_truncate.py CSV PICTURE: draws the curve that the benchmark's `curve` row writes."""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def draw(rows: list[dict[str, str]], picture: Path) -> None:
    figure, panel = plt.subplots(figsize=(6, 4), layout="constrained")
    pools = [int(row["pool_mb"]) for row in rows]
    for build, style, label in [("stock", "C1-s", "stock"), ("linked", "C0-o", "with rescind")]:
        panel.loglog(pools, [1e3 * float(row[build]) for row in rows], style, label=label, ms=4)
    panel.set_xticks(pools, [f"{mb / 1024:g} GB" if mb >= 1024 else f"{mb} MB" for mb in pools])
    panel.set_xticks([], minor=True)
    title = f"One TRUNCATE of a one-row table, PostgreSQL {rows[0]['version']}"
    panel.set(title=title, xlabel="shared_buffers", ylabel="milliseconds")
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(picture, dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    if not (data := Path(sys.argv[1])).is_file():
        sys.exit(f"{data} is missing: run make bench-postgres PG_BENCH='--rows curve'")
    with data.open(newline="") as file:
        draw(list(csv.DictReader(file)), Path(sys.argv[2]))

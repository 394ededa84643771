"""Draws the curves that benches/store.c and benches/files.c write: plot.py CSV DIRECTORY."""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path

import matplotlib.pyplot as plt

Rows = dict[tuple[str, ...], dict[int, list[float]]]
FIGURES = ("forward", "returned", "first_read", "drained")


def read(path: Path) -> Rows:
    rows: Rows = {}
    with path.open(newline="") as file:
        for row in csv.reader(file):
            rows.setdefault(tuple(row[:4]), {})[int(row[4])] = [float(each) for each in row[5:]]
    return rows


def draw(rows: Rows, engines: Iterable[str], unit: str, path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    titles = {"rollback": "Rollback", "kill": "Open after a kill"}
    ours, *peers = engines
    lines = [(ours, "process", "first_read", "C0-o", "rescind")]
    lines += [(ours, "power", "first_read", "C9-o", "rescind, power durability")]
    lines += [(ours, "process", "drained", "C0:", "rescind, to the end of the drain")]
    lines += [(peer, "process", "first_read", f"C{n}-s", peer) for n, peer in enumerate(peers, 1)]
    for panel, (ending, title) in zip(panels, titles.items(), strict=True):
        for engine, durability, what, style, label in lines:
            points = sorted(rows.get((engine, ending, "N keys", durability), {}).items())
            if points:
                times = [1e3 * figures[FIGURES.index(what)] for _, figures in points]
                panel.loglog([count for count, _ in points], times, style, label=label, ms=4)
        panel.set(title=f"{title}, then the first correct read", xlabel=f"{unit} changed")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("milliseconds")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    measured, directory = read(Path(sys.argv[1])), Path(sys.argv[2])
    directory.mkdir(exist_ok=True)
    peers = ["Berkeley DB", "SQLite journal", "SQLite WAL"]
    draw(measured, ["rescind", *peers], "keys", directory / "store.png")
    draw(measured, ["rescind files", "inline undo"], "files", directory / "files.png")

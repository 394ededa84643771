"""One small `Index.scan` from Python, with its targets made afresh and made beforehand."""

import os
import statistics
import time
from array import array
from collections.abc import Callable

from rescind.pool import DropRelation, Index, Layout, Target, Truncate

BUFFERS, PAGES, ROUNDS = 131072, 8, 9
RELATIONS = BUFFERS // PAGES
CALLS = 100 if os.environ.get("RESCIND_BENCH_SMOKE") else 5000


def time_scans(work: str, index: Index, target_of: Callable[[int], Target]) -> None:
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        found = [index.scan([target_of(relation)]) for relation in range(CALLS)]
        seconds.append((time.perf_counter() - start) / CALLS)
        assert found == [list(range(first, BUFFERS, RELATIONS)) for first in range(CALLS)]
    print(f"{work:<66}{statistics.median(seconds) * 1e6:6.1f} us (target 10)")


def main() -> None:
    descriptors = array("I")
    for buffer in range(BUFFERS):
        descriptors.extend([1, 5, buffer % RELATIONS, 0, buffer // RELATIONS] + [0] * 11)
    index = Index(descriptors, Layout.POSTGRES)
    cuts = [Truncate(1, 5, relation, {0: 0, 1: 0, 2: 0}) for relation in range(CALLS)]
    print(f"\nPython: Index.scan for a relation of {PAGES} pages")
    time_scans("drop, with making the target", index, lambda number: DropRelation(1, 5, number))
    time_scans("truncate three forks", index, cuts.__getitem__)


if __name__ == "__main__":
    main()

"""Times SQLite's speedtest1 with a journal, with WAL and through the VFS: speed.py PROGRAM."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time

PROGRAM = os.path.abspath(sys.argv[1])


def run(uri_parameters: str, *options: str) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as root:
        os.sync()
        command = [PROGRAM, "--verify", *options, f"file:{root}/test.db?{uri_parameters}"]
        began = time.perf_counter()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return time.perf_counter() - began, re.findall("Verification Hash: (.*)", output)[0]


for durability, syncs in (("process", ["--nosync"]), ("power", [])):
    rounds = [
        (
            run("vfs=unix", *syncs),
            run("vfs=unix", "--journal", "wal", *syncs),
            run(f"vfs=rescind&durability={durability}", *syncs),
        )
        for _ in range(5)
    ]
    if len({answer for each in rounds for _, answer in each}) != 1:
        sys.exit("the answers differ")
    journal, wal, ours = (statistics.median(each[at][0] for each in rounds) for at in range(3))
    print(
        f"speedtest1, {durability}: journal {journal:.2f} s, WAL {wal:.2f} s, rescind {ours:.2f} s"
    )

"""Runs SQLite's own tests through each build of the VFS: run.py SOURCE PROGRAMS BUILD..."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

SOURCE, PROGRAMS, *BUILDS = (Path(argument).resolve() for argument in sys.argv[1:])
TCL_FILES = ("trans*.test", "savepoint*.test", "*vacuum*.test", "attach*.test", "rollback*.test")
# Together they take nine tenths of the time.
LONG_FILES = ("savepoint4", "savepoint6", "savepointfault", "trans2", "vacuum3", "vacuum6")
TCL_DRIVER = Path(__file__).resolve().with_name("without_wal.tcl")
# Some tests need a file that they cannot read.
AS_ANY_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
# config01 does nothing unless the VFS is "unix".
MPTEST_SCRIPTS = ("multiwrite01", "crash01", "config02")
EXCLUSIONS = [
    pattern
    for line in Path(__file__).with_name("exclusions.txt").read_text().splitlines()
    for pattern in line.partition("#")[0].split()
]


class Failure(Exception):
    pass


def is_excluded(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in EXCLUSIONS)


def run(build: Path, *command: str | Path, has_store: bool | None = True) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            command,
            cwd=scratch,
            env={**os.environ, "LD_LIBRARY_PATH": str(build)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=1200,
        )
        output = done.stdout.decode(errors="replace")
        if done.returncode < 0 or has_store not in (None, any(Path(scratch).rglob(".rescind"))):
            raise Failure(f"it crashed, or used the wrong VFS:\n{output[-3000:]}")
    return output


def needs_store(build: Path) -> bool | None:
    """In the usual build, only a large transaction makes one."""
    return build.name == "eager" or None


def summary(output: str, pattern: str) -> re.Match[str]:
    if found := re.search(pattern, output):
        return found
    raise Failure(output[-3000:])


def mptest(build: Path, script: str) -> str:
    path = SOURCE / "mptest" / f"{script}.test"
    options = ("--vfs", "rescind", "--timeout", "60000")
    output = run(
        build, PROGRAMS / "mptest", "test.db", *options, path, has_store=needs_store(build)
    )
    return summary(output, r"Summary: (0 errors out of [1-9]\d* tests)")[1]


def speedtest1(build: Path) -> str:
    command: list[str | Path] = [PROGRAMS / "speedtest1", "--verify", "--size", "20", "test.db"]
    answers = summary(run(build, *command, has_store=False), r"Verification Hash: \w+ \w+")[0]
    return summary(run(build, *command, "--vfs", "rescind", has_store=needs_store(build)), answers)[
        0
    ]


def tcl(build: Path, path: Path) -> str:
    options = ("--maxerror=100000", "--verbose=0")
    output = run(
        build,
        *AS_ANY_USER,
        PROGRAMS / "tcl/testfixture",
        TCL_DRIVER,
        path,
        *options,
        has_store=None,
    )
    counts = summary(output, r"(\d+) errors out of (\d+) tests")
    failed = re.findall(r"^!Failures on these tests: (.*)", output, re.MULTILINE)
    names = failed[0].split() if failed else []
    if unexpected := [name for name in names if not is_excluded(name)]:
        raise Failure(f"{' '.join(unexpected[:40])}\n{output[:3000]}")
    return f"{int(counts[2]) - len(names)} passed, {len(names)} excluded"


def jobs() -> Iterator[tuple[str, Callable[[], str]]]:
    files = sorted({path for pattern in TCL_FILES for path in SOURCE.glob(f"test/{pattern}")})
    for build in BUILDS:
        yield f"{build.name}: speedtest1", partial(speedtest1, build)
        for script in MPTEST_SCRIPTS:
            yield f"{build.name}: mptest {script}", partial(mptest, build, script)
        # The longest of all takes minutes where every transaction goes through the store.
        long_files = LONG_FILES if build != BUILDS[-1] else ("savepoint6",)
        left_out = long_files if "RESCIND_QUICK" in os.environ else ()
        for path in files:
            if not is_excluded(path.name) and path.stem not in left_out:
                yield f"{build.name}: {path.name}", partial(tcl, build, path)


def passes(job: tuple[str, Callable[[], str]]) -> bool:
    name, work = job
    try:
        print(f"{name}: {work()}", flush=True)
    except (Failure, subprocess.TimeoutExpired) as failure:
        print(f"{name}: FAILED: {failure}", flush=True)
        return False
    return True


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        sys.exit(not all(list(threads.map(passes, jobs()))))

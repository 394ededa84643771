"""python3 -m tests.suites regression|isolation|recovery [TEST...]

Runs one of PostgreSQL's own suites, or the named tests of it, on the linked server with
everything on. With PG_BUILD, it runs on that build with rescind_orphans loaded.
"""

import os
import shutil
import subprocess
import sys

from cluster import CACHE, EVERYTHING_ON, Sandbox, configuration

ORPHANS_ON = {"shared_preload_libraries": "rescind_orphans"}
FOLDERS = {"regression": "regress", "isolation": "isolation", "recovery": "recovery"}


def run(sandbox: Sandbox, suite: str, chosen: list[str]) -> int:
    build = os.environ.get("PG_BUILD")
    programs = sandbox.build(build or "linked")
    tests = sandbox.copy_in(CACHE / "stock/src/test", "src/test")
    folder, pg_regress = tests / FOLDERS[suite], tests / "regress/pg_regress"
    settings = sandbox.folder / "rescind.conf"
    settings.write_text(configuration(ORPHANS_ON if build else EVERYTHING_ON))
    sandbox.give(settings)

    instance = [f"--bindir={programs}", "--temp-instance=tmp_check", f"--temp-config={settings}"]
    if suite == "regression":
        schedule = chosen or ["--schedule=parallel_schedule"]
        command = [str(pg_regress), *instance, "--dlpath=.", *schedule]
    elif suite == "isolation":
        schedule = chosen or ["--schedule=isolation_schedule"]
        command = [str(folder / "pg_isolation_regress"), *instance, *schedule]
        # Otherwise it skips the tests of prepared transactions.
        command += [] if chosen else ["prepared-transactions", "prepared-transactions-cic"]
    else:
        names = chosen or sorted(script.stem for script in folder.glob("t/*.pl"))
        command = ["prove", "-I../perl", "-I.", *(f"t/{name}.pl" for name in names)]

    options = sandbox.process_options(
        PATH=f"{programs}:{os.environ['PATH']}",
        LD_LIBRARY_PATH=programs.resolve().parent / "lib",
        TESTDIR=folder,
        TESTDATADIR=folder / "tmp_check",
        TESTLOGDIR=folder / "log",
        enable_injection_points="no",
        TEMP_CONFIG=settings,
        PG_REGRESS=pg_regress,
        REGRESS_SHLIB=tests / "regress/regress.so",
    )
    status = subprocess.run(command, **options | {"cwd": folder}, check=False).returncode
    if status:
        kept = CACHE / f"failed-{suite}"
        shutil.rmtree(kept, ignore_errors=True)
        skipped = shutil.ignore_patterns("data", "*_data")
        shutil.copytree(folder, kept, symlinks=True, ignore=skipped)
        print(f"The {suite} suite failed. Its logs are in {kept}", file=sys.stderr)
    return status


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in FOLDERS:
        sys.exit(__doc__)
    with Sandbox() as sandbox:
        sys.exit(run(sandbox, sys.argv[1], sys.argv[2:]))

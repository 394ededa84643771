"""Throw-away PostgreSQL servers, on Unix sockets only, for the tests and the benchmark."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("PG_CACHE", Path(__file__).parents[2] / "build/postgres"))

Settings = Mapping[str, object]

EVERYTHING_ON: Settings = {"rescind.buffer_drop": "index", "rescind.prepared_table": "on"}


def configuration(settings: Settings) -> str:
    quoted = {name: str(value).replace("'", "''") for name, value in settings.items()}
    return "".join(f"{name} = '{value}'\n" for name, value in quoted.items())


def wait_until(condition: Callable[[], bool], what: str, timeout_seconds: float = 1800) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.001)


def relocate(programs: Path) -> None:
    """Points a server that stage_extension.sh copied at the copy's own folders.

    Most builds find them unaided. Conda's holds absolute paths, padded so as to be rewritten.
    """
    copy, prefix = bytes(programs.parent), bytes("/" / programs.readlink().parent)
    padded = re.compile(
        rb"(?<=\0)(%b/(?:lib|share)[^\0]*)\0{%d}(?=\0)" % (re.escape(prefix), len(copy))
    )
    for program in (programs / "postgres", programs / "initdb"):
        original = program.read_bytes()
        if (moved := padded.sub(lambda path: copy + path[1], original)) != original:
            program.write_bytes(moved)


class Sandbox:
    """A private folder and the servers in it. Closing it stops them and removes it.

    PostgreSQL refuses to run as root, so root runs everything here as `nobody`.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="rescind-pg-"))
        self.servers: list[Server] = []
        self.user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self.give(self.folder)

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for server in reversed(self.servers):
            server.remove()
        shutil.rmtree(self.folder)

    def give(self, path: Path) -> None:
        """Makes the servers' user the owner of `path` and of all beneath it."""
        if self.user:
            for each in (path, *path.rglob("*")):
                os.chown(each, self.user.pw_uid, self.user.pw_gid, follow_symlinks=False)

    def copy_in(self, source: Path, name: str) -> Path:
        """A copy that the servers' user can reach, wherever the original lies."""
        copy = self.folder / name
        if not copy.exists():
            shutil.copytree(source, copy, symlinks=True, ignore=shutil.ignore_patterns("*.[oa]"))
            self.give(copy)
        return copy

    def build(self, name: str) -> Path:
        """The folder of programs of a cached build, such as `stock` or `extension-18`."""
        programs = self.copy_in(CACHE / "install" / name, f"pgsql-{name}") / "bin"
        if programs.is_symlink():
            relocate(programs)
        return programs

    def process_options(self, **environment: object) -> dict[str, Any]:
        """Options for `subprocess`. No PG* variable is inherited: one could name another server."""
        variables = {"PATH": os.environ["PATH"], "HOME": self.folder, "LC_ALL": "C"}
        variables |= {"TMPDIR": self.folder, **environment}
        options = {"env": {name: str(value) for name, value in variables.items()}, "text": True}
        if self.user:
            options |= {"user": self.user.pw_uid, "group": self.user.pw_gid, "extra_groups": []}
        return {"cwd": self.folder, **options}

    def server(self, programs: Path, settings: Settings) -> Server:
        """A new primary, running."""
        server = Server(self, programs)
        server.run("initdb", "--no-sync", "--auth=trust", "--username=postgres")
        return server.start(settings)

    def root(self) -> Path:
        """A new directory for the extension's files."""
        root = Path(tempfile.mkdtemp(prefix="root-", dir=self.folder))
        self.give(root)
        return root


class Failed(Exception):
    """A program or a statement failed. The message holds what it printed."""


class Server:
    def __init__(self, sandbox: Sandbox, programs: Path) -> None:
        self.sandbox, self.programs = sandbox, programs
        self.folder = sandbox.folder / f"server-{len(sandbox.servers)}"
        self.data, self.log_file = self.folder / "data", self.folder / "log"
        self.folder.mkdir()
        sandbox.give(self.folder)
        sandbox.servers.append(self)

    def spawn(self, program: str, *arguments: object, **options: Any) -> subprocess.Popen[str]:
        """Starts one of the build's programs, aimed at this server."""
        aim = {"PGHOST": self.folder, "PGUSER": "postgres", "PGDATA": self.data}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [str(self.programs / program), *map(str, arguments)]
        options = self.sandbox.process_options(**aim) | pipes | options
        return subprocess.Popen(command, **options)

    def run(self, program: str, *arguments: object, text: str = "", check: bool = True) -> str:
        with self.spawn(program, *arguments) as process:
            output, _ = process.communicate(text)
        if check and process.returncode:
            raise Failed(f"{program}: {output}\nThe server's log ends:\n{self.log()[-2000:]}")
        return output.strip()

    def start(self, settings: Settings | None = None) -> Server:
        """Settings add to those of earlier starts."""
        local = {"listen_addresses": "", "unix_socket_directories": self.folder}
        with (self.data / "postgresql.conf").open("a") as file:
            file.write(configuration({**(settings or {}), **local}))
        self.run("pg_ctl", "start", "--timeout=600", "--log", self.log_file)
        return self

    def start_promptly(self) -> None:
        """Starts with the same settings, and returns sooner than pg_ctl, which looks seldom."""
        self.run("pg_ctl", "start", "--no-wait", "--log", self.log_file)
        status = self.data / "postmaster.pid"
        wait_until(lambda: status.exists() and "\nready" in status.read_text(), "it is ready", 600)

    def stop(self, mode: str = "fast", *, check: bool = True) -> None:
        self.run("pg_ctl", "stop", "--timeout=600", "--mode", mode, check=check)

    def remove(self) -> None:
        """Stops the server dead, and frees its disk."""
        if (self.data / "postmaster.pid").exists():
            self.stop("immediate", check=False)
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def processes(self) -> list[int]:
        """The postmaster's id, and then its children's."""
        postmaster = int((self.data / "postmaster.pid").read_text().split()[0])
        children = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text()
        return [postmaster, *map(int, children.split())]

    def process(self, title: str) -> int | None:
        """The id of the child with this in its title."""
        for child in self.processes()[1:]:
            with contextlib.suppress(OSError):
                if title.encode() in Path(f"/proc/{child}/cmdline").read_bytes():
                    return child
        return None

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def sql(self, statements: str, database: str = "postgres") -> str:
        """Runs a script in one session, and stops at its first error."""
        return self.run("psql", "-XAtq", "-vON_ERROR_STOP=1", "-d", database, text=statements)

    def backup(self, programs: Path) -> Server:
        """A new streaming standby of this server, not yet started."""
        standby = Server(self.sandbox, programs)
        self.run("pg_basebackup", "--no-sync", "-cfast", "-R", "-D", standby.data)
        return standby

    def standby(self, programs: Path, settings: Settings) -> Server:
        """A new streaming standby of this server, running."""
        return self.backup(programs).start(settings)

    def copy(self, programs: Path) -> Server:
        """A copy of this stopped server, not yet started."""
        copy = Server(self.sandbox, programs)
        shutil.copytree(self.data, copy.data)
        self.sandbox.give(copy.data)
        return copy

    def flushed_position(self) -> str:
        """Flushes all the WAL written so far, and returns where it ends."""
        self.sql("SELECT pg_logical_emit_message(true, 'flush', '')")
        return self.sql("SELECT pg_current_wal_flush_lsn()")

    def catch_up_with(self, primary: Server) -> None:
        with Session(self) as session:
            session.wait_for(f"pg_last_wal_replay_lsn() >= '{primary.flushed_position()}'")

    def promote(self) -> None:
        with Session(self) as session:
            session.promote()


class Session:
    """One connection that stays open, for short statements."""

    def __init__(self, server: Server, database: str = "postgres") -> None:
        self._psql = server.spawn("psql", "-XAtq", "-vON_ERROR_STOP=1", "-d", database)
        self.sql("SELECT")

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._psql.communicate()

    def sql(self, statement: str) -> str:
        self.send(statement)
        return self.receive()

    def send(self, statement: str) -> None:
        """Starts a statement; `receive` waits for its output."""
        assert self._psql.stdin
        print(f"{statement};\n\\echo -- end --", file=self._psql.stdin, flush=True)

    def receive(self) -> str:
        assert self._psql.stdout
        output = ""
        while (line := self._psql.stdout.readline()) != "-- end --\n":
            if not line:
                raise Failed(output)
            output += line
        return output.strip()

    def wait_for(self, condition: str) -> None:
        wait_until(lambda: self.sql(f"SELECT {condition}") == "t", condition)

    def promote(self) -> None:
        self.sql("SELECT pg_promote(wait => false)")
        self.wait_for("NOT pg_is_in_recovery()")

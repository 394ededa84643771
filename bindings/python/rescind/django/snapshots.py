"""A database as of one moment: taken in an instant, and written out afterwards."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import subprocess
from typing import Any

from django.core.management.base import CommandError
from django.db import connections

from rescind._joint.drivers import database_of
from rescind.django import stores
from rescind.django.pause import TryAgain


class Snapshot:
    def __init__(self, alias: str) -> None:
        self._wrapper: Any = connections[alias]
        self._database = database_of(stores.contact(alias).connect())

    def close(self) -> None:
        self._database.connection.close()

    def take(self) -> None:
        query = self._database.query
        if self._wrapper.vendor == "postgresql":
            query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            query("SET LOCAL idle_in_transaction_session_timeout = 0")
            [(self._name,)] = query("SELECT pg_export_snapshot()")
            return
        query("PRAGMA busy_timeout = 200")
        query("BEGIN")
        try:
            query("SELECT count(*) FROM sqlite_master")
        except sqlite3.OperationalError as error:
            self._database.rollback()
            if "locked" in str(error):
                raise TryAgain from error
            raise

    def write(self, path: str) -> None:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        if self._wrapper.vendor == "postgresql":
            self._dump(path)
        else:
            with contextlib.closing(sqlite3.connect(path)) as copy:
                self._database.connection.backup(copy)
        self._database.rollback()

    def _dump(self, path: str) -> None:
        settings = self._wrapper.settings_dict
        options = ["--format=custom", f"--snapshot={self._name}", f"--file={path}", "--no-password"]
        if role := settings["OPTIONS"].get("assume_role"):
            options.append(f"--role={role}")
        # What `dbshell` passes to psql, pg_dump takes too.
        (_, *arguments), more = self._wrapper.client.settings_to_cmd_args_env(settings, options)
        environment = {**os.environ, **(more or {})}
        try:
            dump = subprocess.run(["pg_dump", *arguments], env=environment, capture_output=True)
        except FileNotFoundError:
            raise CommandError("pg_dump is not on PATH: install PostgreSQL's client.") from None
        if dump.returncode:
            raise CommandError(f"pg_dump failed: {dump.stderr.decode(errors='replace').strip()}")

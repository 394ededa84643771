"""A throw-away PostgreSQL, and a Django site on it or on SQLite."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import pathlib
import shutil
import sqlite3
import subprocess
import sys
import tempfile

import psycopg
from joint_cases import sql

from cluster import Sandbox

_numbers = itertools.count()


@functools.cache
def postgres():
    sandbox = Sandbox()
    atexit.register(sandbox.close)
    programs = pathlib.Path(shutil.which("initdb")).parent
    return sandbox.server(programs, {"synchronous_commit": "off"})


def connect(name, driver=psycopg, **options):
    return driver.connect(host=str(postgres().folder), user="postgres", dbname=name, **options)


def new_database(template="template0"):
    name = f"database{next(_numbers)}"
    with connect("postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template} ENCODING utf8")
    return name


class Site:
    """The app `shop`, with a database and a MEDIA_ROOT. `kind` is postgresql, or a journal mode."""

    def __init__(self, test, kind, media=None, **storage):
        folder = tempfile.TemporaryDirectory()
        test.addCleanup(folder.cleanup)
        self.kind, self.folder = kind, pathlib.Path(folder.name)
        self.media = media or self.folder / "media"
        if kind == "postgresql":
            place = {"NAME": new_database(), "HOST": str(postgres().folder), "USER": "postgres"}
            self.database = {"ENGINE": "django.db.backends.postgresql", **place}
        else:
            level = "normal" if kind == "wal" else "full"
            pragmas = f"PRAGMA journal_mode = {kind}; PRAGMA synchronous = {level}"
            self.database = {
                "ENGINE": "django.db.backends.sqlite3",
                "NAME": str(self.folder / "app.db"),
                "OPTIONS": {"init_command": pragmas, "timeout": 60},
            }
        self.storage = {"BACKEND": "rescind.django.Storage", "OPTIONS": storage}
        self.more = {}

    @property
    def environment(self):
        settings = {
            "DATABASES": {"default": self.database},
            "STORAGES": {"default": self.storage},
            "MEDIA_ROOT": str(self.media),
            **self.more,
        }
        site = {"DJANGO_SETTINGS_MODULE": "shop.settings", "SHOP_SETTINGS": json.dumps(settings)}
        return {**os.environ, **site}

    def python(self, *arguments, status=0, before=()):
        command = [*before, sys.executable, *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, env=self.environment, cwd=self.folder, **options)
        assert done.returncode == status, f"status {done.returncode}:\n{done.stdout}"
        return done.stdout

    def manage(self, *arguments, **options):
        return self.python("-m", "django", *arguments, **options)

    def migrate(self):
        self.manage("migrate", "--run-syncdb")
        return self

    def script(self, code, **options):
        return self.python("-c", f"from shop.script import *\n{code}", **options)

    def connect(self):
        name = self.database["NAME"]
        return connect(name) if self.kind == "postgresql" else sqlite3.connect(name, timeout=60)

    def rows(self):
        """Each file's name, with what its row says of its contents."""
        with contextlib.closing(self.connect()) as connection:
            return dict(sql(connection, "SELECT image, note FROM shop_photo WHERE image != ''"))

    def restored(self, test, backup):
        site = Site(test, self.kind, backup / "media")
        if self.kind == "postgresql":
            aim = ["-h", postgres().folder, "-U", "postgres", "-d", site.database["NAME"]]
            subprocess.run(["pg_restore", "--exit-on-error", *aim, backup / "database"], check=True)
        else:
            shutil.copy(backup / "database", site.database["NAME"])
        return site

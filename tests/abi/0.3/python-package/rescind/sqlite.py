"""Stock SQLite with constant-time rollback and recovery.

Importing this registers the VFS, so any `sqlite3` connection may also ask for `vfs=rescind`.
"""

from __future__ import annotations

import _sqlite3
import contextlib
import ctypes
import functools
import os
import sqlite3
from collections.abc import Callable
from typing import Any, TypeVar, cast
from urllib.parse import quote

from rescind._handle import Path, c_string
from rescind._native import library
from rescind.store import Durability

__all__ = ["connect"]

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _register() -> None:
    path = os.path.join(os.path.dirname(library._name), "rescind_sqlite.so")
    if hasattr(sqlite3.Connection, "enable_load_extension"):
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.enable_load_extension(True)
            connection.load_extension(path)
        return
    # This Python cannot ask its SQLite to load an extension, but can be made to call one.
    sqlite = ctypes.CDLL(getattr(_sqlite3, "__file__", None))
    entry = ctypes.CDLL(path).sqlite3_extension_init
    sqlite.sqlite3_auto_extension(entry)
    try:
        sqlite3.connect(":memory:").close()
    finally:
        sqlite.sqlite3_cancel_auto_extension(entry)


try:
    _register()
except (OSError, AttributeError, sqlite3.Error) as error:
    raise ImportError(f"cannot load rescind into this Python's SQLite: {error}") from error


def _add_cause(error: sqlite3.Error, connection: sqlite3.Connection) -> None:
    """Unlike the function, the pragma needs no schema, which may be what cannot be read."""
    try:
        # Its one column is named by its value, which spares the connection's `text_factory`.
        cursor = sqlite3.Cursor(connection)
        causes = [column[0] for column in cursor.execute("PRAGMA rescind_error").description or ()]
        cursor.close()
    except UnicodeDecodeError as undecoded:
        causes = [os.fsdecode(undecoded.object)]
    except sqlite3.Error:
        return
    if causes:
        error.args = (f"{error}: {causes[0]}",)


def _explained(method: _Method) -> _Method:
    """A VFS can give SQLite only a number, which reads "disk I/O error". This adds the words."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **named: Any) -> Any:
        try:
            return method(self, *arguments, **named)
        except sqlite3.OperationalError as error:
            _add_cause(error, getattr(self, "connection", self))
            raise

    return cast(_Method, call)


class _Cursor(sqlite3.Cursor):
    execute = _explained(sqlite3.Cursor.execute)
    executemany = _explained(sqlite3.Cursor.executemany)
    executescript = _explained(sqlite3.Cursor.executescript)


class _Connection(sqlite3.Connection):
    execute = _explained(sqlite3.Connection.execute)
    executemany = _explained(sqlite3.Connection.executemany)
    executescript = _explained(sqlite3.Connection.executescript)
    commit = _explained(sqlite3.Connection.commit)
    backup = _explained(sqlite3.Connection.backup)
    __exit__ = _explained(sqlite3.Connection.__exit__)

    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


def connect(
    path: Path,
    durability: Durability = "power",
    files: Path | None = None,
    *,
    salvage: bool = False,
    **options: Any,
) -> sqlite3.Connection:
    """Opens a database, whose directory is the root of the store.

    `files` names a directory beneath that for the table `rescind_files`. `salvage` opens it
    read-only, even if a crash left it half changed and its undo is lost. The options are those of
    `sqlite3.connect`. With `uri=True`, `path` may be a URI with parameters such as `mode=ro`.
    """
    if durability not in ("power", "process"):
        raise ValueError(f'durability must be "power" or "process", not {durability!r}')
    name = c_string(path)
    if name in (b"", b":memory:"):
        raise ValueError("a database that uses rescind is a file, and needs a path")
    if options.pop("uri", False) and name.startswith(b"file:"):
        uri = quote(name.partition(b"#")[0], safe="/:?&=%")
    else:
        uri = "file://" + quote(os.path.join(os.getcwdb() if name[:1] != b"/" else b"", name))
    uri += f"{'&' if '?' in uri else '?'}vfs=rescind&durability={durability}"
    if files is not None:
        uri += f"&files={quote(c_string(files, 'files'))}"
    if salvage:
        uri += "&salvage=1"
    options.setdefault("factory", _Connection)
    connection: sqlite3.Connection = sqlite3.connect(uri, uri=True, **options)
    return connection

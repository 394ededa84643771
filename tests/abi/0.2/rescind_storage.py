"""A Django storage whose files commit and roll back with the rows that name them.

import rescind.sqlite  # registers the VFS
DATABASES = {"default": {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": "file:/srv/site/app.db?vfs=rescind&files=media",
    "ATOMIC_REQUESTS": True,
}}
STORAGES = {"default": {"BACKEND": "rescind_storage.RescindStorage"}}
MEDIA_ROOT = "/srv/site/media"
"""

from typing import Any

from django.conf import settings
from django.core.files.base import ContentFile
from django.core.files.storage import Storage
from django.db import connection
from django.utils.encoding import filepath_to_uri


def _query(sql: str, *values: object) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return list(cursor.fetchall())


def _column(column: str, name: str) -> Any:
    for (value,) in _query(f"SELECT {column} FROM rescind_files WHERE path = %s", name):
        return value
    raise FileNotFoundError(name)


def _beneath(directory: str) -> list[str]:
    # "0" is the character after "/".
    between = "SELECT path FROM rescind_files WHERE path > %s AND path < %s"
    bounds = (f"{directory}/", f"{directory}0") if directory else ("", chr(0x10FFFF))
    return [path.removeprefix(bounds[0]) for (path,) in _query(between, *bounds)]


class RescindStorage(Storage):  # type: ignore[misc]
    def _open(self, name: str, mode: str = "rb") -> Any:
        if set(mode) & set("wax+"):
            raise ValueError("files are opened only to read: use save")
        data = _column("data", name)
        return ContentFile(data if "b" in mode else data.decode(), name)

    def _save(self, name: str, content: Any) -> str:
        parts = (part.encode() if isinstance(part, str) else part for part in content.chunks())
        _query("INSERT INTO rescind_files (path, data) VALUES (%s, %s)", name, b"".join(parts))
        return name

    def delete(self, name: str) -> None:
        _query("DELETE FROM rescind_files WHERE path = %s", name)

    def exists(self, name: str) -> bool:
        return bool(_query("SELECT 1 FROM rescind_files WHERE path = %s", name))

    def size(self, name: str) -> int:
        return int(_column("size", name))

    def listdir(self, path: str) -> tuple[list[str], list[str]]:
        names = [name.partition("/") for name in _beneath(path.strip("/"))]
        directories = sorted({first for first, slash, _ in names if slash})
        return directories, [first for first, slash, _ in names if not slash]

    def url(self, name: str) -> str:
        return f"{settings.MEDIA_URL}{filepath_to_uri(name)}"

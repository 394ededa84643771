"""Which rows name which files."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from typing import Any

from django.apps import apps
from django.core.files.storage import FileSystemStorage
from django.db import connections, models, router

_NAMES_PER_QUERY = 500


def file_fields(model: Any) -> list[Any]:
    """Those in the model's own table."""
    own = model._meta.concrete_model._meta.local_concrete_fields
    return [field for field in own if isinstance(field, models.FileField)]


def all_file_fields() -> list[Any]:
    found = (model for model in apps.get_models() if not model._meta.proxy)
    return [field for model in found for field in file_fields(model)]


def directory_of(storage: Any) -> str:
    """With no link in it, and a slash at its end."""
    return os.path.join(os.path.realpath(storage.location), "")


class Holder:
    """A field whose files may lie in some directory. Paths here are absolute."""

    def __init__(self, field: Any, alias: str) -> None:
        self.field, self._directory = field, directory_of(field.storage)
        self._rows = field.model._base_manager.using(alias).order_by()

    def _path(self, name: object) -> str:
        return os.path.normpath(os.path.join(self._directory, str(name)))

    def defaults(self) -> set[str]:
        in_database = getattr(self.field.db_default, "value", self.field.db_default)
        names = [in_database] if isinstance(in_database, str) else []
        names += [self.field.get_default()] if self.field.has_default() else []
        return {self._path(name) for name in names if name}

    def rows(self, among: Collection[str] | None = None) -> Iterator[tuple[Any, str]]:
        """The key and the file of each row that has one, or has one of these."""
        column = self.field.attname
        queries = [self._rows]
        if among is not None:
            inside = [path for path in among if path.startswith(self._directory)]
            names = [path.removeprefix(self._directory) for path in inside]
            starts = range(0, len(names), _NAMES_PER_QUERY)
            groups = (names[start : start + _NAMES_PER_QUERY] for start in starts)
            queries = [self._rows.filter(**{f"{column}__in": group}) for group in groups]
        for query in queries:
            for key, name in list(query.values_list("pk", column)):
                if name:
                    yield key, self._path(name)


def holders(storage: Any) -> list[Holder]:
    """The fields that share the storage's directory, whichever storage they use for it."""
    directory, found = directory_of(storage), []
    tables: dict[str, list[str]] = {}
    for field in all_file_fields():
        if not isinstance(field.storage, FileSystemStorage):
            continue
        other = directory_of(field.storage)
        if not (other.startswith(directory) or directory.startswith(other)):
            continue
        # A storage that names a database holds files for that one's rows, whatever the routers say.
        for alias in {router.db_for_write(field.model), getattr(field.storage, "using", None)}:
            if alias and alias not in tables:
                tables[alias] = connections[alias].introspection.table_names(include_views=True)
            table = field.model._meta.db_table
            # A listing does not show a table in another schema, whose name comes quoted.
            if alias and (table in tables[alias] or '"' in table):
                found.append(Holder(field, alias))
    return found

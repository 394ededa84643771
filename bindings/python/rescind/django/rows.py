"""`delete_with_rows`: a file goes when no row names it any more."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from django.apps import apps
from django.db import connections, models, transaction
from django.db.models.signals import class_prepared, pre_delete

from rescind.django import fields, hooks


@functools.cache
def watch() -> None:
    """Called only if some storage asks for it, since it costs every model its fast deletes."""
    hooks.around_updates(_update)
    class_prepared.connect(_watch_model)
    for of_an_app in list(apps.all_models.values()):
        for model in list(of_an_app.values()):
            _watch_model(model)


def _watch_model(sender: Any, **_: object) -> None:
    if _is_current(sender) and fields.file_fields(sender):
        pre_delete.connect(_before_delete, sender)


def _is_current(model: Any) -> bool:
    """A migration's models are not: it may move names to a table that today's models lack."""
    return bool(model._meta.apps is apps)


def _deletes(field: Any) -> bool:
    return isinstance(field, models.FileField) and getattr(field.storage, "delete_with_rows", False)


def _before_delete(sender: Any, instance: Any, using: str, **_: object) -> None:
    if dropped := dict.fromkeys(filter(_deletes, fields.file_fields(sender))):
        rows = sender._meta.concrete_model._base_manager.using(using)
        _release(rows.filter(pk=instance.pk), dropped)


def _update(row: Callable[[], Any], values: list[Any], update: Callable[[], Any]) -> Any:
    new = {field: value for field, value in values if _deletes(field) and _is_current(field.model)}
    if not new:
        return update()
    query = row()
    with transaction.atomic(query.db, savepoint=False):
        _release(query, new)
        return update()


def _release(row: Any, new: dict[Any, Any]) -> None:
    """Notes the names that the row is about to give up. The instance's own may be out of date."""
    connection = connections[row.db]
    ours = [field for field in new if field.storage.using == row.db]
    if not ours:
        return
    if connection.vendor == "sqlite":
        # The write lock first: a read that later becomes a write fails if a writer came between.
        table, column = map(connection.ops.quote_name, (row.model._meta.db_table, ours[0].column))
        with connection.cursor() as cursor:
            cursor.execute(f"UPDATE {table} SET {column} = {column} WHERE 0")
    else:
        row = row.select_for_update(no_key=True)
    for names in row.order_by().values_list(*(field.attname for field in ours)):
        for field, name in zip(ours, names, strict=True):
            if name and name != getattr(new[field], "name", new[field]):
                hooks.Follower.of(connection).before_commit(_delete_unheld, (field.storage, name))


def _delete_unheld(released: list[tuple[Any, str]]) -> None:
    """Only at the commit is it known whether some row has taken the name."""
    for storage in dict.fromkeys(storage for storage, _ in released):
        directory = fields.directory_of(storage)
        names = (name for other, name in released if other is storage)
        paths = {os.path.normpath(os.path.join(directory, name)) for name in names}
        for holder in fields.holders(storage):
            paths -= holder.defaults() | {path for _, path in holder.rows(paths)}
        for path in sorted(paths):
            if path.startswith(directory) and not os.path.isdir(path):
                storage.delete(path.removeprefix(directory))

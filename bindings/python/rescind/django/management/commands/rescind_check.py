"""Lists rows with no file, files with no row, and transactions in doubt."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from rescind._joint import recovery, taken_back
from rescind.django import fields, pause, stores
from rescind.django.storage import Storage, in_use


def _mismatches(storage: Storage) -> Iterator[str]:
    directory, holders = fields.directory_of(storage), fields.holders(storage)
    named = {path for each in holders for _, path in each.rows() if path.startswith(directory)}
    files = {entry.path for entry in pause.entries(storage) if not entry.is_dir()}
    spared = {path for each in holders for path in each.defaults()}
    suspects = (files - named - spared) | {path for path in named if not os.path.exists(path)}

    # The site has gone on meanwhile, so each suspect is looked at again.
    def confirm(uncommitted: set[str]) -> list[tuple[str, str | None]]:
        rows = [
            (path, f"{each.field.model._meta.label}.{each.field.name}, key {key!r}")
            for each in holders
            for key, path in each.rows(suspects)
        ]
        unnamed = suspects - uncommitted - spared - {path for path, _ in rows}
        lacking = [(path, row) for path, row in rows if not os.path.exists(path)]
        return [
            *sorted(lacking),
            *((path, None) for path in sorted(unnamed) if os.path.lexists(path)),
        ]

    if not suspects:
        return
    store = stores.existing_store(storage.location)
    for path, row in pause.while_paused(storage, confirm) if store else confirm(set()):
        if row is None:
            yield f"file with no row: {path!r}"
            continue
        name = os.fsencode(path.removeprefix(directory))
        copies = taken_back.copies_of(store, name) if store else []
        remedy = f"; a copy is kept as {os.fsdecode(copies[-1])!r}" if copies else ""
        yield f"row with no file: {path!r} ({row}){remedy}"


def _unfinished(sharing: list[Storage], *, is_trusted: bool) -> Iterator[str]:
    """`sharing` has the storages of one directory, each with another database."""
    store = stores.existing_store(sharing[0].location)
    if store is None:
        return
    contacts = [stores.contact(storage.using) for storage in sharing]
    for contact in contacts:
        if not recovery.recover(store, lambda: contact):  # noqa: B023
            yield f"unfinished: recovery in {sharing[0].location!r} failed, as the log says"
    if is_trusted:
        if len(contacts) > 1:
            raise CommandError(f"{sharing[0].location!r} serves several databases: trust which?")
        recovery.recover(store, lambda: contacts[0], is_trusted=True)
    for gid in sorted(set.intersection(*(recovery.doubts(store, each) for each in contacts))):
        yield (
            f"in doubt: {gid} belongs to another database, or to another copy of this one; "
            "if this one has replaced it, run this again with --trust-database"
        )
    for stuck in store.stuck():
        yield f"stuck: {stuck.path!r} cannot be rolled back: {stuck.cause}"


class Command(BaseCommand):
    help = "Lists rows with no file and files with no row, and exits with 1 if there are any."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--trust-database",
            action="store_true",
            help="decide the transactions in doubt by this database's rows, as after a failover",
        )

    def handle(self, *_: object, **options: Any) -> None:
        directories: dict[str, list[Storage]] = {}
        for storage in in_use():
            directories.setdefault(fields.directory_of(storage), []).append(storage)
        if not directories:
            raise CommandError("No storage is a rescind.django.Storage.")
        found: dict[str, None] = {}
        for sharing in directories.values():
            found |= dict.fromkeys(_unfinished(sharing, is_trusted=options["trust_database"]))
            found |= dict.fromkeys(_mismatches(sharing[0]))
        for line in found:
            self.stdout.write(line)
        if found:
            raise CommandError(f"Rows and files disagree: {len(found)} found.")
        if options["verbosity"]:
            self.stdout.write("Rows and files agree.")

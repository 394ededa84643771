"""Written against version 0.3, and never edited: it must run with every later package.

It covers the modules for Django and SQLAlchemy, and works in the current directory.
"""

import contextlib
import io
from pathlib import Path

import django
from django.conf import settings
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.core.management import call_command
from django.db import transaction
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

import rescind.sqlalchemy

home = Path("release-0.3").absolute()
(home / "files").mkdir(parents=True)

with (
    rescind.open(home / "files") as store,
    Session(create_engine(f"sqlite:///{home}/a")) as session,
):
    session.execute(text("CREATE TABLE photos (path)"))
    for name, end in (("stays", session.commit), ("goes", session.rollback)):
        txn = rescind.sqlalchemy.join(store, session=session, timeout=1, label=name, bind=None)
        session.execute(text("INSERT INTO photos VALUES (:name)"), {"name": name})
        txn.create(name, b"...")
        end()
    assert store.listdir() == ["stays"]

options = {"using": "default", "delete_with_rows": True}
settings.configure(
    INSTALLED_APPS=["rescind.django"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": home / "b"}},
    MEDIA_ROOT=home / "media",
    STORAGES={"default": {"BACKEND": "rescind.django.Storage", "OPTIONS": options}},
)
django.setup()
with transaction.atomic():
    default_storage.save("stays", ContentFile(b"1"))
    with contextlib.suppress(LookupError), transaction.atomic():
        default_storage.delete("stays")
        default_storage.save("goes", ContentFile(b"2"))
        raise LookupError
assert default_storage.listdir("") == ([], ["stays"])

call_command("rescind_backup", home / "backup", "--storage", "default", stdout=io.StringIO())
assert (home / "backup/media/stays").read_bytes() == b"1" and (home / "backup/database").exists()
default_storage.delete("stays")
call_command("rescind_check", "--trust-database", stdout=io.StringIO())

"""The example storage, under a real Django."""

import pathlib
import tempfile
import unittest

import django
from django.conf import settings
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import IntegrityError, connection, models, transaction

import rescind.sqlite  # noqa: F401  # registers the VFS

SITE = tempfile.TemporaryDirectory()
MEDIA = pathlib.Path(SITE.name, "media")
settings.configure(
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": f"file:{SITE.name}/app.db?vfs=rescind&files=media",
        }
    },
    STORAGES={"default": {"BACKEND": "rescind_storage.RescindStorage"}},
    MEDIA_URL="/media/",
)
django.setup()


class Photo(models.Model):
    title = models.TextField(unique=True)
    image = models.FileField(upload_to="photos")

    class Meta:
        app_label = "album"


def add(title, data):
    return Photo.objects.create(title=title, image=ContentFile(data, f"{title}.jpg"))


class StorageTest(unittest.TestCase):
    def test_files_follow_their_rows(self):
        self.addCleanup(SITE.cleanup)
        self.addCleanup(connection.close)
        with connection.schema_editor() as editor:
            editor.create_model(Photo)
        with transaction.atomic():
            kept = add("sea", b"blue")
            with self.assertRaises(IntegrityError), transaction.atomic():
                add("sea", b"green")
        with self.assertRaises(ZeroDivisionError), transaction.atomic():
            kept.image.delete()
            add("hill", b"brown").pk / 0

        image = Photo.objects.get().image
        self.assertEqual((image.read(), image.size), (b"blue", 4))
        self.assertEqual(image.url, "/media/photos/sea.jpg")
        self.assertEqual(default_storage.listdir(""), (["photos"], []))
        self.assertEqual(default_storage.listdir("photos/"), ([], ["sea.jpg"]))
        self.assertEqual([path.read_bytes() for path in MEDIA.rglob("*.jpg")], [b"blue"])
        self.assertRaises(FileNotFoundError, default_storage.open, "photos/hill.jpg")

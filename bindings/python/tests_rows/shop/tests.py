"""The storage under Django's own test runner. test_django.py runs this on each database."""

import contextlib
import os
import pathlib
import shutil
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from django.conf import settings
from django.core import checks
from django.core.exceptions import SuspiciousFileOperation
from django.core.files.base import ContentFile, File
from django.core.files.storage import default_storage
from django.core.files.uploadedfile import TemporaryUploadedFile
from django.db import IntegrityError, connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase, override_settings, tag
from joint_cases import files_in

import rescind
from rescind.django import Storage
from shop.models import Album, Photo, Portrait, Snap


@contextlib.contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def save(name, text="data", storage=default_storage):
    return storage.save(name, ContentFile(text.encode()))


def add(name, text="data", **fields):
    return Photo.objects.create(image=save(name, text), note=text, **fields)


class InOwnMedia:
    def setUp(self):
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.media = self.folder / "not/yet/there"
        self.enterContext(override_settings(MEDIA_ROOT=self.media))

    def enterContext(self, context):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        return stack.enter_context(context)

    def assert_files(self, *names):
        self.assertEqual(sorted(files_in(self.media)), sorted(names))
        self.assertEqual(list(self.media.glob(".rescind/*/rows:*")), [])


class Transactions(InOwnMedia, TransactionTestCase):
    def test_saves_and_deletes_follow_atomic(self):
        save("old")
        with rolled_back():
            save("a/b/new")
            default_storage.delete("old")
        self.assert_files("old")
        with transaction.atomic():
            path = default_storage.path(save("a/b/new"))
            self.assertEqual(pathlib.Path(path).read_text(), "data")
            default_storage.delete("old")
            transaction.on_commit(lambda: self.assert_files("a/b/new"))
        self.assertEqual(path, str(self.media / "a/b/new"))

    def test_savepoints(self):
        save("old")
        with transaction.atomic():
            with rolled_back():
                save("before any other")
            save("kept")
            with rolled_back():
                with transaction.atomic():
                    save("inner")
                default_storage.delete("old")
                default_storage.delete("kept")
            mark = transaction.savepoint()
            for _ in range(2):
                save("twice")
                transaction.savepoint_rollback(mark)
        self.assert_files("old", "kept")

    def test_a_refused_commit(self):
        save("old")
        with self.assertRaises(IntegrityError), transaction.atomic():
            add("new", album_id=-1)
            default_storage.delete("old")
        self.assert_files("old")

    def test_autocommit_turned_off(self):
        transaction.set_autocommit(False)
        self.addCleanup(transaction.set_autocommit, True)
        add("lost")
        transaction.rollback()
        add("kept")
        transaction.commit()
        self.assert_files(Photo.objects.get().image.name)
        transaction.rollback()

    def test_a_deleted_file_is_gone_only_for_its_transaction(self):
        save("d/old")
        with transaction.atomic():
            default_storage.delete("d/old")
            default_storage.delete("d/old")
            self.assertFalse(default_storage.exists("d/old"))
            self.assertEqual(default_storage.listdir("d"), ([], []))
            for read in (default_storage.open, default_storage.size):
                self.assertRaises(FileNotFoundError, read, "d/old")
            with ThreadPoolExecutor() as other:
                self.assertEqual(other.submit(default_storage.size, "d/old").result(), 4)
            default_storage.delete("d")
        self.assertEqual(default_storage.listdir(""), ([], []))

    def test_deleting_and_saving_one_name_replaces_at_the_commit(self):
        save("name", "first")
        for block, expected in ((rolled_back, "first"), (transaction.atomic, "second")):
            with block():
                default_storage.delete("name")
                self.assertEqual(save("name", "second"), "name")
                with default_storage.open("name") as file:
                    self.assertEqual(file.read(), b"second")
                self.assertEqual(files_in(self.media), {"name": "first"})
            self.assertEqual(files_in(self.media), {"name": expected})

    def test_writing_to_a_deleted_name_spares_the_old_file(self):
        save("name", "first")
        with rolled_back():
            default_storage.delete("name")
            with default_storage.open("name", "w") as file:
                file.write("second")
        self.assertEqual(files_in(self.media), {"name": "first"})

    def test_overwriting(self):
        storage = Storage(allow_overwrite=True)
        save("name", "first", storage)
        with rolled_back():
            save("name", "second", storage)
        self.assertEqual(files_in(self.media), {"name": "first"})
        with transaction.atomic():
            for name in ("name", "name", "new", "new"):
                save(name, "third", storage)
        self.assertEqual(files_in(self.media), {"name": "third", "new": "third"})

    def test_a_new_file_that_is_changed_in_place_goes_with_a_rollback(self):
        with rolled_back():
            pathlib.Path(default_storage.path(save("image"))).write_text("resized")
        self.assertEqual(files_in(self.media), {})
        self.assertEqual(rescind.open(self.media).kept(), [])

    def test_a_directory_that_another_program_removes_leaves_nothing_stuck(self):
        with self.assertRaisesRegex(rescind.Error, "could not be undone"), transaction.atomic():
            add("first")
            transaction.on_commit(self.fail)
            with rolled_back():
                save("directory/name")
                shutil.rmtree(self.media / "directory")
        with transaction.atomic():
            Album.objects.create()
        self.assert_files()
        self.assertEqual(Photo.objects.count(), 0)

    def test_two_storages_commit_together(self):
        other = Storage(self.folder / "other")
        for block, expected in ((rolled_back, {}), (transaction.atomic, {"name": "data"})):
            with block():
                save("name"), save("name", storage=other)
            self.assertEqual(files_in(self.media), expected)
            self.assertEqual(files_in(self.folder / "other"), expected)

    def test_a_failed_save_leaves_nothing_and_the_transaction_goes_on(self):
        broken = ContentFile(b"")
        broken.chunks = lambda: (b"x" * (1 // n) for n in (1, 0))
        with transaction.atomic():
            self.assertRaises(ZeroDivisionError, default_storage.save, "broken", broken)
            save("kept")
        self.assert_files("kept")

    def test_uploads_stream_and_temporary_ones_are_moved(self):
        with open(self.folder / "large", "w+b") as source, transaction.atomic():
            source.truncate(32 << 20)
            tracemalloc.start()
            default_storage.save("large", File(source))
            _, peak_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        self.assertLess(peak_bytes, 2 << 20)
        self.assertEqual(default_storage.size("large"), 32 << 20)
        with TemporaryUploadedFile("moved", "text/plain", 0, None) as upload, transaction.atomic():
            inode = os.stat(upload.temporary_file_path()).st_ino
            self.assertEqual(
                os.stat(default_storage.path(default_storage.save(None, upload))).st_ino, inode
            )

    def test_reads_and_other_requests_issue_no_sql(self):
        with transaction.atomic():
            add("name")
        connection.close()
        with mock.patch.object(connection.Database, "connect") as connect, self.assertNoLogs():
            self.assertEqual(b"".join(self.client.get("/media/name").streaming_content), b"data")
            self.assertEqual(default_storage.listdir(""), ([], ["name"]))
            self.assertEqual(default_storage.size("name"), 4)
            self.client.get("/nothing")
        connect.assert_not_called()

    async def test_an_async_view(self):
        self.assertEqual((await self.async_client.get("/save_async")).content, b"8 8")

    def test_no_url_that_can_be_guessed_reaches_the_store(self):
        save("name")
        [home] = self.media.glob(".rescind/*")
        for name in os.listdir(home):
            self.assertEqual(self.client.get(f"/media/.rescind/{name}").status_code, 404)
        self.assertNotContains(self.client.get("/media/.rescind/"), home.name)
        for use in (default_storage.open, default_storage.delete, default_storage.listdir, save):
            self.assertRaises(SuspiciousFileOperation, use, f".rescind/{home.name}/log")


class DeletingWithRows(InOwnMedia, TransactionTestCase):
    def test_it_is_off_by_default(self):
        with override_settings(STORAGES={"default": {"BACKEND": "rescind.django.Storage"}}):
            add("name").delete()
        self.assert_files("name")

    def test_a_file_goes_with_its_row_and_returns_on_a_rollback(self):
        album = Album.objects.create()
        add("cascaded", album=album), add("by a proxy"), add("by a query")
        Portrait.objects.create(image=save("parent's"), thumbnail=save("child's"))
        with rolled_back():
            Photo.objects.all().delete()
        with transaction.atomic(), rolled_back():
            Photo.objects.all().delete()
        self.assertEqual(len(files_in(self.media)), 5)
        album.delete()
        Snap.objects.get(image="by a proxy").delete()
        Portrait.objects.get().delete()
        self.assert_files("by a query")
        Photo.objects.defer("image").delete()
        self.assert_files()

    def test_a_file_goes_when_its_field_is_replaced(self):
        photo = add("first")
        stale = Photo.objects.get()
        with rolled_back():
            Photo.objects.get().image.save("lost", ContentFile(b""))
        photo.image = save("second")
        photo.save(update_fields=["note"])
        self.assert_files("first", "second")
        photo.save()
        photo.save()
        self.assert_files("second")
        stale.image = ""
        stale.save()
        self.assert_files()

    def test_a_default_and_a_name_that_another_row_holds_are_spared(self):
        save("blank.png")
        Album.objects.create().delete()
        first, second = add("first"), add("second")
        album = Album.objects.create(cover="first")
        with transaction.atomic():
            first.image, second.image = "second", "first"
            first.save(), second.save()
        self.assert_files("blank.png", "first", "second")
        Photo.objects.all().delete()
        self.assert_files("blank.png", "first")
        album.delete()
        self.assert_files("blank.png")

    def test_a_row_that_names_a_path_outside_deletes_nothing(self):
        save("name")
        (self.media.parent / "outside").write_text("")
        Photo.objects.create(image="../outside").delete()
        self.assertTrue((self.media.parent / "outside").exists())


@tag("threads")
class Concurrency(InOwnMedia, TransactionTestCase):
    def elsewhere(self, work):
        def run():
            with contextlib.closing(connection), transaction.atomic():
                return work()

        with ThreadPoolExecutor() as thread:
            return thread.submit(run).result()

    def test_two_uploads_into_a_new_directory(self):
        with rolled_back():
            save("2026/12/first")
            self.elsewhere(lambda: add("2026/12/second"))
        self.assert_files("2026/12/second")

    def test_others_write_while_an_upload_streams_and_get_another_name(self):
        photo, name, names = add("old"), "n" * 24, []

        def chunks():
            other = Photo(image=ContentFile(b"second", name))
            self.elsewhere(other.save)
            names.append(other.image.name)
            yield b"first"

        with transaction.atomic():
            photo.image = ContentFile(b"", name)
            photo.image.file.chunks = chunks
            photo.save()
        self.assertEqual(files_in(self.media), {photo.image.name: "first", names[0]: "second"})
        self.assertLessEqual(len(names[0]), 40)

    def test_opposite_orders_of_rows_and_files_do_not_deadlock(self):
        save("shared")
        has_written, has_deleted = threading.Event(), threading.Event()

        def row_first():
            Album.objects.create()
            has_written.set()
            has_deleted.wait()
            default_storage.delete("shared")

        with ThreadPoolExecutor() as thread:
            other = thread.submit(self.elsewhere, row_first)
            with transaction.atomic():
                has_written.wait()
                default_storage.delete("shared")
                has_deleted.set()
                Album.objects.create()
            other.result()
        self.assertEqual((Album.objects.count(), files_in(self.media)), (2, {}))

    def test_closing_the_connection_rolls_back(self):
        with transaction.atomic():
            add("lost")
            connection.close()
        self.assert_files()


class NeverCommitting(TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.shared = add("for the class")

    def check(self):
        self.assertEqual(self.shared.image.size, 4)
        self.assertEqual(save("for one test"), "for one test")
        path = self.shared.image.path
        self.shared.image.delete()
        self.assertFalse(os.path.exists(path))

    test_first = test_second = check


class CleaningByHand(TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.shared = add("for cleaners")

    def check(self):
        self.assertEqual(self.shared.image.size, 4)
        with self.assertNoLogs("rescind"), tempfile.TemporaryDirectory() as folder:
            with override_settings(MEDIA_ROOT=folder), rolled_back():
                os.remove(default_storage.path(save("name")))
                shutil.rmtree(folder)
                self.assertEqual(save("name"), "name")
            self.assertEqual(files_in(pathlib.Path(folder)), {})
        save("directory/name")
        shutil.rmtree(os.path.join(settings.MEDIA_ROOT, "directory"))

    test_first = test_second = check


class Checks(InOwnMedia, SimpleTestCase):
    def found(self):
        return [each.id for each in checks.run_checks() if str(self.media) in each.msg]

    def test_each(self):
        save("name")
        self.assertEqual(self.found(), [])
        storage = Storage(using="missing")
        self.assertEqual(self.found(), ["rescind.E001"])
        storage.using = "default"
        mounts = self.folder / "mounts"
        mounts.write_text(f"1 1 0:1 / / rw - ext4 a rw\n2 1 0:2 / {self.folder} rw - nfs4 b rw\n")
        with mock.patch("rescind.django.checks._MOUNTS", mounts):
            self.assertEqual(self.found(), ["rescind.E002"])
        shutil.rmtree(self.media / ".rescind")
        rescind.open(self.media).close()
        rescind.open(self.folder).close()
        self.assertEqual(self.found(), ["rescind.E003", "rescind.W001"])
        self.assertRaisesRegex(rescind.Error, "not private", save, "name")

    def test_a_migration_names_the_storage_as_the_settings_do(self):
        self.assertEqual(
            Storage(using="default").deconstruct(),
            ("rescind.django.Storage", (), {"using": "default"}),
        )

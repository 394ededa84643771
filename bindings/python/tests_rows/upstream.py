"""Runs Django's own tests of FileSystemStorage, with rescind's storage in that class's place."""

import os
import sys
import tempfile
import unittest

import django
from django.conf import settings
from django.core.files import storage
from django.test.runner import DiscoverRunner
from django.test.utils import iter_test_cases

# Each must still fail, or it no longer belongs here.
CANNOT_PASS = {
    "FileSystemStorageTests.test_deconstruction": "it expects that class's own import path",
    "test_os_open_flags_deprecation_warning": "it expects no subclass between it and the warning",
    "test_race_condition": "it expects `os.listdir` to show no `.rescind`",
    "test_remove_race_handling": "it replaces `os.remove`, and the store does the removing",
}


class Runner(DiscoverRunner):
    def build_suite(self, *arguments, **options):
        suite = super().build_suite(*arguments, **options)
        for test in iter_test_cases(suite):
            if test.id().endswith(tuple(CANNOT_PASS)):
                method = getattr(test, name := test._testMethodName)
                setattr(test, name, unittest.expectedFailure(lambda method=method: method()))
        return suite


def main(media):
    sys.path.insert(0, os.path.join(os.environ["DJANGO_SOURCE"], "tests"))
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}},
        INSTALLED_APPS=["file_storage", "rescind.django"],
        ROOT_URLCONF="file_storage.urls",
        STATIC_URL="static/",
        MEDIA_ROOT=media,
        SECRET_KEY="only for tests",
        USE_TZ=False,
    )
    from rescind.django import Storage

    storage.FileSystemStorage = Storage
    django.setup()
    return Runner().run_tests(["file_storage.tests", "file_storage.test_generate_filename"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(bool(main(folder)))

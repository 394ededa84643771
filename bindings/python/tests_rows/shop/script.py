"""What a test's short program starts with."""

import sys

import django
from joint_cases import die

django.setup()

from django.core.files.base import ContentFile  # noqa: E402
from django.db import transaction  # noqa: E402

from shop.models import Photo  # noqa: E402


def add(name, text="data"):
    return Photo.objects.create(image=ContentFile(text.encode(), name), note=text)


def swap_and_die(*, after_commit):
    """Deletes every photo and adds one."""

    def watch(frame, event, _):
        if frame.f_code.co_name == "_end" and event == ("return" if after_commit else "call"):
            die()

    with transaction.atomic():
        Photo.objects.all().delete()
        add("new")
        sys.setprofile(watch)

"""Each view that writes takes `fail`: to raise, have its COMMIT refused, or a point to die at."""

import functools
import hashlib
import sys

from django.conf import settings
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path
from django.views.static import serve
from joint_cases import die_at_call

from shop.models import Photo


class OnPurpose(Exception):
    pass


def digest(file):
    total = hashlib.sha256()
    for chunk in file.chunks():
        total.update(chunk)
    return total.hexdigest()


def writing(view):
    @functools.wraps(view)
    def wrapped(request):
        fail = request.GET.get("fail", "")
        if fail.isdigit():
            die_at_call(int(fail))
        try:
            with transaction.atomic():
                name = view(request)
                if fail == "raise":
                    raise OnPurpose
                if fail == "refuse":
                    Photo.objects.create(album_id=-1)
        finally:
            sys.setprofile(None)
        return HttpResponse(name)

    return wrapped


def some_photo():
    if connection.vendor == "sqlite":
        Photo.objects.filter(pk=0).update(note="")
    return Photo.objects.select_for_update(skip_locked=True).order_by("?").first()


@writing
def upload(request):
    file = request.FILES["file"]
    photo = Photo.objects.create(image=file, note=digest(file))
    try:
        with transaction.atomic():
            Photo.objects.create(image=ContentFile(b"second thoughts", file.name))
            raise OnPurpose
    except OnPurpose:
        return photo.image.name


@transaction.atomic
def store(request):
    return HttpResponse(Photo.objects.create(image=request.FILES["file"]).image.name)


@writing
def replace(request):
    if photo := some_photo():
        photo.image, photo.note = request.FILES["file"], digest(request.FILES["file"])
        photo.save()


@writing
def overwrite(request):
    if photo := some_photo():
        note, file = digest(request.FILES["file"]), request.FILES["file"]
        default_storage.delete(photo.image.name)
        photo.image, photo.note = default_storage.save(photo.image.name, file), note
        photo.save()


@writing
def delete(request):
    if photo := some_photo():
        photo.delete()


async def save_async(request):
    photo = await Photo.objects.acreate(image=ContentFile(b"by a row", "row.txt"))
    name = default_storage.save("direct.txt", ContentFile(b"directly"))
    return HttpResponse(f"{photo.image.size} {default_storage.size(name)}")


def media(request, name):
    return serve(request, name, settings.MEDIA_ROOT, show_indexes=True)


urlpatterns = [
    *(path(view.__name__, view) for view in (upload, store, replace, overwrite, delete)),
    path("save_async", save_async),
    path("nothing", lambda request: HttpResponse()),
    path("media/<path:name>", media),
]

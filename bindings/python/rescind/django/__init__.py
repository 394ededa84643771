"""A Django app whose storage commits and rolls back with the rows."""

from rescind.django.storage import Storage

__all__ = ["Storage"]

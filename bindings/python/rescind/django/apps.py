"""Connects the app to Django's signals and system checks."""

from __future__ import annotations

from django.apps import AppConfig
from django.core.checks import Tags, register
from django.core.signals import request_started, setting_changed

from rescind.django import checks, storage, stores


class RescindConfig(AppConfig):
    name = "rescind.django"
    label = "rescind"

    def ready(self) -> None:
        register(checks.check_storages, Tags.files)
        request_started.connect(self._recover)
        setting_changed.connect(self._follow_settings)
        self._follow_settings("STORAGES")

    def _follow_settings(self, setting: str, **_: object) -> None:
        # Django makes a storage at its first use, but recovery and `delete_with_rows` cannot wait.
        if setting == "STORAGES":
            self._storages = storage.configured()

    def _recover(self, **_: object) -> None:
        for each in storage.in_use():
            stores.recover(each.location, each.using)

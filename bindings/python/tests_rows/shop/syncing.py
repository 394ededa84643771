"""The benchmark's peer: the least that lets an upload survive a power cut."""

import os

from django.core.files.storage import FileSystemStorage


class Storage(FileSystemStorage):
    def _save(self, name, content):
        name = super()._save(name, content)
        for path in (self.path(name), os.path.dirname(self.path(name))):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return name

"""A site under gunicorn, on a Unix socket, and requests to it."""

import contextlib
import http.client
import os
import pathlib
import signal
import socket
import subprocess
import sys

from cluster import wait_until


class Gunicorn:
    def __init__(self, site, *options, before=(), name="gunicorn"):
        self.socket, self.log = str(site.folder / f"{name}.socket"), site.folder / f"{name}.log"
        application = "django.core.wsgi:get_wsgi_application()"
        command = [sys.executable, "-m", "gunicorn", f"--bind=unix:{self.socket}", "--timeout=300"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*before, *command, "--preload", *options, application],
                env={**site.environment, "HOME": str(site.folder)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._is_up, "gunicorn answers", 300)

    def _is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.request("nothing")[0] == 200

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def workers(self):
        children = pathlib.Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        return list(map(int, children.read_text().split()))

    def request(self, path, name=None, chunks=()):
        """Posts the chunks as a file, if it has a name. The status is None if the worker died."""
        head = f'--edge\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'
        body = [head.encode(), *chunks, b"\r\n--edge--\r\n"] if name else []
        headers = {"Content-Type": "multipart/form-data; boundary=edge"}
        headers["Content-Length"] = str(sum(map(len, body)))
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            try:
                connection.sock.connect(self.socket)
                connection.request("POST" if name else "GET", f"/{path}", body, headers)
                response = connection.getresponse()
                return response.status, response.read()
            except (OSError, http.client.HTTPException):
                return None, b""

"""Where a store's files lie: in `.rescind`, or in a private directory within it."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets

from rescind._native import Error, Status
from rescind._system import acting_as, sync

STORE_DIRECTORY = b".rescind"

# With the dot, a web server's listing of `.rescind` does not show it.
_PRIVATE = b".private-"


def find_home(root: bytes) -> bytes:
    outer = os.path.join(root, STORE_DIRECTORY)
    names = os.listdir(outer)
    private = [name for name in names if name.startswith(_PRIVATE)]
    return os.path.join(outer, private[0]) if private and b"log" not in names else outer


def has_plain_store(root: bytes) -> bool:
    return os.path.exists(os.path.join(root, STORE_DIRECTORY, b"log"))


def not_private(root: bytes) -> str:
    return (
        f"the store in {os.fsdecode(root)!r} is not private, so a web server could give out its "
        "files: stop its programs, run `rescind recover` there, save what `rescind kept` lists, "
        "and remove `.rescind`"
    )


def _is_private(root: bytes) -> bool:
    try:
        return os.path.basename(find_home(root)) != STORE_DIRECTORY
    except FileNotFoundError:
        return False
    except PermissionError:
        # It is another user's, and the open will say whose.
        return True


def first_owner(directory: str | bytes) -> os.stat_result | None:
    """Whom root leaves its first work in a directory to: the owner, unless root works there."""
    if os.geteuid() != 0:
        return None
    owner = os.stat(directory)
    with os.scandir(os.fsencode(directory)) as entries:
        for entry in entries:
            is_ours = entry.name.startswith(STORE_DIRECTORY)
            if not is_ours and entry.is_dir(follow_symlinks=False) and entry.stat().st_uid == 0:
                return None
    with contextlib.suppress(PermissionError), acting_as(owner):
        return os.stat(directory)
    return None


def make_private(root: bytes) -> None:
    """Of several processes that do this at once, all get the first one's directory."""
    if _is_private(root):
        return
    home = os.path.join(root, STORE_DIRECTORY)
    outer = b"%b-%b" % (home, secrets.token_hex(8).encode())
    inner = os.path.join(outer, _PRIVATE + secrets.token_hex(16).encode())
    with acting_as(first_owner(root)):
        try:
            os.mkdir(outer, 0o700)
            os.mkdir(inner, 0o700)
            sync(outer)
            os.rename(outer, home)
        except OSError as error:
            for made in (inner, outer):
                with contextlib.suppress(OSError):
                    os.rmdir(made)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                error.filename = os.fsdecode(home)
                raise
    if not _is_private(root):
        raise Error(not_private(root), Status.STATE)

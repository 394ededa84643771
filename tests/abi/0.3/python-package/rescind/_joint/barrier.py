"""The barrier that a backup closes, to see rows and files as of one moment.

Writers share a lock on the store's directory while they place a file or commit. They first pass
a second lock, the turnstile, or a steady stream of them would never let the barrier close.
"""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterator

from rescind._system import opened

# A writer inside may be waiting, in the database, for one that the turnstile keeps out.
_CLOSING_SECONDS = 1.0


@contextlib.contextmanager
def _lock_on(path: bytes) -> Iterator[int]:
    with opened(path) as descriptor:
        try:
            yield descriptor
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def passing(home: bytes) -> Iterator[None]:
    with _lock_on(home) as barrier:
        with _lock_on(home + b"/lock") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_SH)
            fcntl.flock(barrier, fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def closing(home: bytes) -> Iterator[bool]:
    """Says whether the barrier is closed. If the writers inside are slow to leave, it is not."""
    with _lock_on(home + b"/lock") as turnstile, _lock_on(home) as barrier:
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not (is_closed := _has_locked(barrier)) and time.monotonic() < deadline:
            time.sleep(0.001)
        yield is_closed


def _has_locked(barrier: int) -> bool:
    try:
        fcntl.flock(barrier, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

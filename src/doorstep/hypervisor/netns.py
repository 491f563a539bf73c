"""Enter a network namespace from one thread."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DIRECTORY = Path("/var/run/netns")
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _enter(descriptor: int) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot enter a network namespace: {os.strerror(code)}")


def move_thread(name: str) -> None:
    """Move the calling thread for good."""
    with open(DIRECTORY / name, "rb") as target:
        _enter(target.fileno())


@contextmanager
def inside(name: str) -> Iterator[None]:
    """Sockets and processes made in this block belong to the namespace, and stay in it."""
    with open("/proc/thread-self/ns/net", "rb") as home:
        move_thread(name)
        try:
            yield
        finally:
            _enter(home.fileno())

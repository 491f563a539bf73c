"""Notice when a file that an operator edits has changed and is whole again."""

import fcntl
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from doorstep.common.errors import InputError

# A writer that closes the file between pieces gets this long for the next one.
QUIET_SECONDS = 0.3

_Stamp = tuple[int, int, int, int] | None


class FileWatch:
    def __init__(self) -> None:
        self._accepted: dict[Path, _Stamp] | None = None
        self._seen: dict[Path, _Stamp] = {}
        self._seen_at = 0.0
        self._is_retry = False

    def has_changed(self, paths: Iterable[Path]) -> bool:
        """Return True once for each change, when the files have come to rest. A new list is a change at once."""
        stamps = {path: _stamp(path) for path in paths}
        if stamps == self._accepted and not self._is_retry:
            return False
        if stamps != self._seen:
            # A file says for itself how long it has been at rest, unless it has gone.
            changed = [stamp for path, stamp in stamps.items() if stamp != self._seen.get(path)]
            ages = [time.time() - stamp[3] / 1e9 if stamp else 0 for stamp in changed]
            self._seen, self._seen_at = stamps, time.monotonic() - max(0, min(ages, default=0))
        edited = [path for path, stamp in stamps.items() if stamp != (self._accepted or {}).get(path, stamp)]
        if edited and time.monotonic() - self._seen_at < QUIET_SECONDS:
            return False
        if any(map(is_being_written, edited)):
            return False
        self._accepted, self._is_retry = stamps, False
        return True

    def retry(self) -> None:
        """Report a change again, as soon as the files are at rest."""
        self._is_retry = True

    def forget(self) -> None:
        """Make the next call report a change."""
        self._accepted = None


def read(path: Path, limit: int) -> bytes:
    """Read at most limit + 1 bytes, so that the caller can tell a file that is too large."""
    try:
        # A FIFO must not block the agent.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(limit + 1) or b""
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def is_being_written(path: Path) -> bool:
    """The kernel refuses a read lease while anyone has the file open for writing."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # A writer who comes during the lease raises this signal, which by default is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _stamp(path: Path) -> _Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

"""Resolves backends' DNS names in the background, so that a slow name delays nothing else."""

import contextlib
import ipaddress
import json
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from doorstep.common.contracts import paths
from doorstep.common.errors import HostError
from doorstep.common.system.state import StateDirectory

Addresses = Mapping[str, tuple[str, ...]]

REFRESH_SECONDS = 30.0
RETRY_SECONDS = 2.0
MAX_ADDRESSES = 8
# A name that answers within this is in the first configuration that uses it, which saves a reload.
_PATIENCE_SECONDS = 0.1
_MOST_THREADS = 32


class Names:
    """A name keeps its last addresses while DNS is unreachable, across a restart too."""

    def __init__(self, directory: StateDirectory, wake: Callable[[], None]) -> None:
        self._directory, self._wake = directory, wake
        self._known = self._load()
        self._published: Addresses = {}
        self._due: dict[str, float] = {}
        self._threads: dict[str, threading.Thread] = {}

    def resolve(self, names: Iterable[str]) -> Addresses:
        """Return the same object until an address changes. A name that has none is absent."""
        now = time.monotonic()
        self._due = {name: self._due.get(name, 0.0) for name in names}
        self._threads = {name: thread for name, thread in self._threads.items() if thread.is_alive()}
        for name, due in list(self._due.items()):
            if due <= now and name not in self._threads and len(self._threads) < _MOST_THREADS:
                self._due[name] = now + (REFRESH_SECONDS if self._known.get(name) else RETRY_SECONDS)
                self._threads[name] = thread = threading.Thread(target=self._look_up, args=(name,), daemon=True)
                thread.start()
                if not due:
                    thread.join(max(0.0, now + _PATIENCE_SECONDS - time.monotonic()))
        current = {name: self._known[name] for name in self._due if self._known.get(name)}
        if current != self._published:
            self._published = current
            with contextlib.suppress(HostError):
                self._directory.write(paths.RESOLVED_NAMES, json.dumps(current).encode())
        return self._published

    def first_address(self, name: str) -> str | None:
        return next(iter(self._published.get(name, ())), None)

    def _look_up(self, name: str) -> None:
        try:
            answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except OSError as error:
            if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
                return
            answers = []
        found = _usable(str(answer[4][0]) for answer in answers)
        if found != self._known.get(name, ()):
            self._known[name] = found
            self._wake()

    def _load(self) -> dict[str, tuple[str, ...]]:
        try:
            stored = json.loads(self._directory.read(paths.RESOLVED_NAMES) or "{}")
            return {name: _usable(addresses) for name, addresses in stored.items()}
        except (ValueError, TypeError, AttributeError, OSError):
            return {}


def _usable(addresses: Iterable[str]) -> tuple[str, ...]:
    """Sort the addresses, so that a server that rotates its answers causes no reload."""
    parsed = {ipaddress.ip_address(address) for address in addresses if "%" not in address}
    ordered = sorted((each for each in parsed if not each.is_unspecified), key=lambda each: (each.version, each))
    return tuple(map(str, ordered[:MAX_ADDRESSES]))

"""Resolve backends' DNS names in the background, so that a slow name delays nothing else."""

import contextlib
import ipaddress
import json
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from doorstep.common.contracts import paths
from doorstep.common.errors import HostError
from doorstep.hypervisor.state import StateDirectory

Addresses = Mapping[str, tuple[str, ...]]

REFRESH_SECONDS = 30.0
RETRY_SECONDS = 2.0
# A name loses its addresses only when DNS has denied it for this long.
DENIAL_SECONDS = 120.0
MAX_ADDRESSES = 8
MOST_THREADS, THREADS_PER_GROUP = 32, 4
# A name that answers within this is in the first configuration that uses it, which saves a reload.
_PATIENCE_SECONDS = 0.1
# While more answers are on their way, those that have come wait this long to share a reload with them.
_GATHER_SECONDS = 2.0
_SLOW_SECONDS = 1.0


@dataclass(slots=True)
class _Name:
    addresses: tuple[str, ...] = ()
    due: float = 0.0
    # Its last look-up failed, or was slow.
    is_ailing: bool = False
    denied_since: float | None = None


class Names:
    """A name keeps its last addresses through a fault of DNS, and across a restart."""

    def __init__(self, directory: StateDirectory, wake: Callable[[], None]) -> None:
        # This many times, a name that was due had to wait for a thread.
        self.waits = 0
        self._directory, self._wake = directory, wake
        self._stored = self._load()
        self._published: Addresses = {}
        self._publish_at: float | None = None
        self._changed = threading.Condition()
        self._names: dict[str, _Name] = {}
        # These are due, each with the groups that want it.
        self._waiting: dict[str, list[int]] = {}
        # These are being looked up, each for one group and since some time.
        self._running: dict[str, tuple[int, float]] = {}

    def resolve(self, own: Sequence[str], channels: Sequence[Sequence[str]] = ()) -> Addresses:
        """Return the same object until an address changes. A name that has none is absent.

        `own` has the names of Nova and the databases, which never wait for a channel's.
        """
        with self._changed:
            before = self._names
            self._queue([own, *channels])
            if self._names.keys() - before.keys():
                self._changed.wait_for(lambda: not self._expects_answers(), _PATIENCE_SECONDS)
            current = {name: each.addresses for name, each in self._names.items() if each.addresses}
            now = time.monotonic()
            self._publish_at = None if current == self._published else self._publish_at or now + _GATHER_SECONDS
            # Other names mean a new configuration in any case.
            is_urgent = self._names.keys() != before.keys() or not self._expects_answers()
            if self._publish_at is None or not (is_urgent or now >= self._publish_at):
                return self._published
        self._published, self._publish_at = current, None
        with contextlib.suppress(HostError):
            self._directory.write(paths.RESOLVED_NAMES, json.dumps(current).encode())
        return current

    def first_address(self, name: str) -> str | None:
        return next(iter(self._published.get(name, ())), None)

    def _queue(self, groups: Sequence[Sequence[str]]) -> None:
        now, known, waited = time.monotonic(), self._names, self._waiting
        self._names, self._waiting = {}, {}
        for number, group in enumerate(groups):
            for name in group:
                entry = self._names.setdefault(name, known.get(name) or _Name(self._stored.pop(name, ())))
                if entry.due <= now and name not in self._running:
                    self._waiting.setdefault(name, []).append(number)
        # The name that has been due for longest goes first.
        self._waiting = dict(sorted(self._waiting.items(), key=lambda pair: self._names[pair[0]].due))
        while taken := self._take():
            threading.Thread(target=self._work, args=(taken,), daemon=True).start()
        self.waits += len(self._waiting.keys() - waited.keys())

    def _take(self) -> str | None:
        """Return a waiting name that may have a thread. Ailing names may have only half of them."""
        busy = Counter(group for group, _ in self._running.values())
        for name, groups in self._waiting.items():
            most = MOST_THREADS // 2 if self._names[name].is_ailing else MOST_THREADS
            for group in groups:
                if group == 0 or (busy[group] < THREADS_PER_GROUP and len(self._running) - busy[0] < most):
                    del self._waiting[name]
                    self._running[name] = group, time.monotonic()
                    return name
        return None

    def _expects_answers(self) -> bool:
        """Say whether a name that has no address yet is likely to get one in a moment."""
        recent = time.monotonic() - _SLOW_SECONDS
        return any(
            since > recent and name in self._names and not self._names[name].addresses
            for name, (_, since) in self._running.items()
        )

    def _work(self, name: str | None) -> None:
        while name:
            found = _look_up(name)
            with self._changed:
                _, since = self._running.pop(name)
                is_news = name in self._names and _record(self._names[name], found, since)
                name = self._take()
                self._changed.notify()
            if is_news:
                self._wake()

    def _load(self) -> dict[str, tuple[str, ...]]:
        try:
            stored = json.loads(self._directory.read(paths.RESOLVED_NAMES) or "{}")
            return {name: _usable(addresses) for name, addresses in stored.items()}
        except (ValueError, TypeError, AttributeError, OSError):
            return {}


def _look_up(name: str) -> tuple[str, ...] | None:
    """Return no addresses if DNS denies the name, and None if it gives no answer."""
    try:
        return _usable(str(answer[4][0]) for answer in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))
    except OSError as error:
        return () if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else None
    except UnicodeError:
        return ()


def _record(entry: _Name, found: tuple[str, ...] | None, asked_at: float) -> bool:
    """Return True if the addresses have changed."""
    now, before = time.monotonic(), entry.addresses
    entry.is_ailing = not found or now - asked_at > _SLOW_SECONDS
    # A name that still has addresses is in no hurry, and DNS that is in trouble should get no more questions.
    entry.due = now + (REFRESH_SECONDS if found or before else RETRY_SECONDS)
    if found:
        entry.addresses, entry.denied_since = found, None
    elif found is not None:
        entry.denied_since = entry.denied_since or now
        if now - entry.denied_since >= DENIAL_SECONDS:
            entry.addresses, entry.due = (), now + RETRY_SECONDS
    return entry.addresses != before


def _usable(addresses: Iterable[str]) -> tuple[str, ...]:
    """Sort the addresses, so that a server that rotates its answers causes no reload."""
    parsed = {ipaddress.ip_address(address) for address in addresses if "%" not in address}
    ordered = sorted((each for each in parsed if not each.is_unspecified), key=lambda each: (each.version, each))
    return tuple(map(str, ordered[:MAX_ADDRESSES]))

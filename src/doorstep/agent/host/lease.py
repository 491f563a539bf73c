"""Renew the lease for as long as every guest that is served keeps its plug and its identity.

A thread does this, over its own connection to the local database, so that a long reconcile makes no guest wait.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Hashable, Set

from doorstep.agent.host.old_workers import OldWorkers
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import lease, paths
from doorstep.common.contracts.lease import BEAT_SECONDS
from doorstep.common.contracts.table import Update
from doorstep.common.errors import HostError
from doorstep.hypervisor.ovsdb.plugs import PlugWatch
from doorstep.hypervisor.state import StateDirectory

# The loop alone follows policies and channels, so one that is stuck for this long ends the lease.
_STUCK_SECONDS = 60.0
# In this time the local database can neither restart, take a plug and stop again, nor fall behind with its updates.
_RECENT_SECONDS = 1.0


class Lease:
    def __init__(self, settings: Settings, directory: StateDirectory, old_workers: OldWorkers) -> None:
        # HAProxy has identities only for guests with these plugs. It is None until the agent knows that much.
        self.plugs: Set[str] | None = None
        # They are served as these identities.
        self.identities: Set[Hashable] = frozenset()
        # The responder has the current table.
        self.is_for_responder = False
        self._directory, self._old_workers = directory, old_workers
        self._watch = PlugWatch(settings.ovsdb, settings.ovs_rundir)
        self._looked_at = self._renewed_at = self._end = 0.0
        self._due, self._is_late = threading.Event(), True
        self._kept: dict[str, socket.socket] = {}
        self._unanswered: dict[int, socket.socket] = {}

    def start(self, present: Callable[[], Set[Hashable]], wake: Callable[[], None]) -> None:
        """`present` returns the identities that the driver's source has now. `wake` is told if a process has gone."""
        self._wake = wake
        threading.Thread(target=self._renew_forever, args=(present,), name="lease", daemon=True).start()

    def caught_up(self, looked_at: float) -> None:
        """The loop has acted on all that it knew at this time."""
        self._looked_at = looked_at
        if self.plugs is not None and self._is_late:
            self.renew_now()

    def renew_now(self) -> None:
        self._due.set()

    def _renew_forever(self, present: Callable[[], Set[Hashable]]) -> None:
        while True:
            began, beat = lease.now(), lease.beat()
            next_beat = began + min((beat + 1) * BEAT_SECONDS - time.time(), BEAT_SECONDS)
            self._is_late = True
            with contextlib.suppress(HostError):
                plugged = self._watch.plugged(began - self._renewed_at < _RECENT_SECONDS)
                is_as_served = self.plugs is not None and self.plugs <= plugged and self.identities <= present()
                if is_as_served and began - self._looked_at < _STUCK_SECONDS:
                    self._renewed_at, self._end, self._is_late = began, next_beat + BEAT_SECONDS, False
                    self._announce(beat)
            self._due.wait(next_beat - lease.now())
            self._due.clear()

    def _announce(self, beat: int) -> None:
        """Nothing is waited for, so a frozen process holds up no other."""
        command = f"set table {lease.TABLE} key {beat} data.gpc0 1\n"
        self._send(paths.HAPROXY_SOCKET, f"@1 {command}".encode(), greeting=b"prompt\n")
        if self.is_for_responder:
            self._send(paths.RESPONDER_SOCKET, Update(lease=self._end).encode())
        # An old worker may get one more request on each kept connection. The master takes few connections at once.
        pids = self._old_workers.pids
        for pid in [pid for pid, each in self._unanswered.items() if pid not in pids or _has_closed(each)]:
            self._unanswered.pop(pid).close()
        for pid in set(pids) - self._unanswered.keys():
            with contextlib.suppress(OSError):
                connection = self._unanswered[pid] = self._directory.connect(paths.HAPROXY_SOCKET, 0)
                connection.sendall(f"@!{pid} {command}".encode())
                connection.shutdown(socket.SHUT_WR)

    def _send(self, name: str, message: bytes, greeting: bytes = b"") -> None:
        """Keep the connection, since making one for each renewal would keep an idle host busy."""
        if name in self._kept and _has_closed(self._kept[name]):
            self._kept.pop(name).close()
            self._wake()
        try:
            if name not in self._kept:
                self._kept[name], message = self._directory.connect(name, 0), greeting + message
            self._kept[name].sendall(message)
        except OSError:
            if name in self._kept:
                self._kept.pop(name).close()


def _has_closed(connection: socket.socket) -> bool:
    try:
        while connection.recv(65536):
            pass
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True

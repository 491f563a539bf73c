"""Renew the lease for as long as every guest that is served keeps its plug and its identity.

A thread does this, over its own connection to the local database, so that a long reconcile makes no guest wait.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Set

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
        self._unanswered: dict[str, socket.socket] = {}

    def start(self, present: Callable[[], Set[Hashable]]) -> None:
        """`present` returns the identities that the driver's source has now."""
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
        # An old worker still has the requests that waited in it, and may get one more on each kept connection.
        workers = ["@1", *(f"@!{pid}" for pid in self._old_workers.pids)]
        command = f"set table {lease.TABLE} key {beat} data.gpc0 1\n"
        messages = {each: (paths.HAPROXY_SOCKET, f"{each} {command}".encode()) for each in workers}
        if self.is_for_responder:
            messages["responder"] = paths.RESPONDER_SOCKET, Update(lease=self._end).encode()
        self._forget(name for name, each in self._unanswered.items() if name not in messages or _has_closed(each))
        # Nothing is waited for, so a frozen process holds up no other. It is sent no more until it has answered.
        for name in messages.keys() - self._unanswered.keys():
            with contextlib.suppress(OSError):
                connection = self._unanswered[name] = self._directory.connect(messages[name][0], 0)
                connection.sendall(messages[name][1])
                connection.shutdown(socket.SHUT_WR)

    def _forget(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._unanswered.pop(name).close()


def _has_closed(connection: socket.socket) -> bool:
    try:
        while connection.recv(65536):
            pass
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True

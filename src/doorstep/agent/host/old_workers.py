"""HAProxy's old workers, each of which lives on after a reload for as long as it has a connection.

Their connections still count against each VM, and their number has a bound.
"""

import contextlib
import logging
import re
import threading
from collections import Counter

from doorstep.agent.plan.retirement import workers_to_end
from doorstep.common.contracts import paths
from doorstep.common.contracts.proxy import CHANNELS_TABLE, METADATA_TABLE
from doorstep.common.errors import HostError
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
_ROUND_SECONDS, _IDLE_SECONDS = 1.0, 10.0


class OldWorkers:
    def __init__(self, directory: StateDirectory) -> None:
        self.pids: tuple[int, ...] = ()
        self.ended = 0
        # Setting this starts a round at once, so that workers do not pile up while reloads follow each other.
        self.reloaded = threading.Event()
        self._master = Master(directory, timeout=1.0)
        # These are the connections of each worker, by share and table, when it was last asked.
        self._held: dict[int, Counter[str]] = {}
        self._ending: set[int] = set()
        # The last agent may have left counts in the current worker.
        self._has_told = True

    def start(self) -> None:
        """Follow them from a thread, since a question to a frozen worker takes a second."""

        def follow_forever() -> None:
            while True:
                with contextlib.suppress(HostError):
                    self._follow()
                self.reloaded.wait(_ROUND_SECONDS if self.pids or self._has_told else _IDLE_SECONDS)
                self.reloaded.clear()

        threading.Thread(target=follow_forever, name="old workers", daemon=True).start()

    def held_after_reload(self) -> dict[str, str]:
        """Return the map for a new worker, to which the current one will be old too."""
        processes = self._master.processes()
        held = {worker: each for worker, each in self._held.items() if worker in processes.old}
        if processes.current:
            held[processes.current] = self._connections(processes.current)
        self._held = held
        return _as_map(held)

    def _follow(self) -> None:
        processes = self._master.processes()
        self.pids = processes.old
        if not (processes.old or self._held or self._has_told) or processes.current is None:
            return
        held = {}
        for worker in processes.old:
            with contextlib.suppress(HostError):
                held[worker] = self._connections(worker)
        # In the middle of a reload, the current worker's count is kept for the next.
        self._held = {worker: each for worker, each in self._held.items() if worker == processes.current} | held
        self._ending.intersection_update(processes.old)
        # The master lists the newest first.
        shares = {worker: {re.split("[./]", key)[0] for key in each} for worker, each in reversed(held.items())}
        for worker in workers_to_end({worker: each for worker, each in shares.items() if worker not in self._ending}):
            LOG.warning("cutting the connections of HAProxy worker %d: too many old workers are kept alive", worker)
            self._ending.add(worker)
            self.ended += 1
        for worker in self._ending:
            self._end(worker)
        self._master.replace_map(processes.current, paths.HELD_MAP, _as_map(held))
        self._has_told = bool(held)

    def _connections(self, worker: int) -> Counter[str]:
        found: Counter[str] = Counter()
        for table in (METADATA_TABLE, CHANNELS_TABLE):
            listing = self._master.ask(f"show table {table} data.conn_cur gt 0", worker)
            for share, count in re.findall(r" key=([0-9a-f.]+) .*conn_cur=(\d+)", listing):
                found[f"{share}/{table}"] = int(count)
        return found

    def _end(self, worker: int) -> None:
        """A signal would not do, since HAProxy may run in another container."""
        for session in re.findall(r"^(0x[0-9a-f]+): proto=tcp", self._master.ask("show sess", worker), re.MULTILINE):
            self._master.ask(f"shutdown session {session}", worker)


def _as_map(held: dict[int, Counter[str]]) -> dict[str, str]:
    return {key: str(count) for key, count in sum(held.values(), Counter[str]()).items()}

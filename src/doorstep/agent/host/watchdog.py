"""End a process of HAProxy's, or the responder, that has stopped answering. The agent then starts another."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from doorstep.common.errors import HostError
from doorstep.hypervisor import responder_control
from doorstep.hypervisor.daemons import HAPROXY, RESPONDER, Mark, Program
from doorstep.hypervisor.haproxy_master import Master
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
_ROUND_SECONDS = 2.0
# A process that does not run at all is replaced before cloud-init's time-out of 10 s.
_STILL_SECONDS = 3
# This is long enough for a reload of the largest configuration on a busy host.
_BUSY_SECONDS = 20


def start(directory: StateDirectory) -> None:
    """Watch from a thread, since each question to a frozen process takes seconds."""

    def watch_forever() -> None:
        master = Master(directory, timeout=1.0)
        while True:
            time.sleep(_ROUND_SECONDS)
            try:
                _check(directory, RESPONDER, None, partial(responder_control.counters, directory))
                _check(directory, HAPROXY, None, master.processes)
                processes = master.processes()
                for worker in processes.workers:
                    _check(directory, HAPROXY, worker, partial(_ask_worker, master, worker, processes.reloads))
            except (HostError, OSError) as error:
                LOG.debug("the watchdog skips a round: %s", error)

    threading.Thread(target=watch_forever, name="watchdog", daemon=True).start()


def _ask_worker(master: Master, worker: int, reloads: int) -> None:
    """The question goes through the master, so a worker is not to blame while that is silent or reloads."""
    try:
        master.ask("show version", worker)
    except HostError:
        is_steady = False
        with contextlib.suppress(HostError):
            is_steady = master.processes().reloads == reloads
        if is_steady:
            raise


def _check(directory: StateDirectory, program: Program, worker: int | None, ask: Callable[[], object]) -> None:
    """Only processes that ran at the first failure are ended, so a new one that is starting is spared."""
    mark, suspects = Mark(program.name, directory), None
    activity: list[int | None] = []
    # Attempts are counted, not seconds, since the agent itself may have been frozen meanwhile.
    while len(activity) < _BUSY_SECONDS and not _is_still(activity):
        started = time.monotonic()
        try:
            ask()
            return
        except HostError:
            present = {pid for pid in mark.processes() if worker in (None, pid)}
            suspects = suspects or present
            if not suspects or not directory.is_running(program.name):
                return
            activity.append(_ticks(present))
        time.sleep(max(0.0, started + 1 - time.monotonic()))
    name = f"HAProxy worker {worker}" if worker else program.name
    LOG.warning("ending %s, which has not answered for %d s", name, len(activity))
    mark.end_processes(suspects)


def _ticks(pids: Iterable[int]) -> int | None:
    """Return the CPU time that the processes have used, or None if one is running or waits only for a CPU."""
    stats = [Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split() for pid in pids]
    return None if any(each[0] == b"R" for each in stats) else sum(int(each[11]) + int(each[12]) for each in stats)


def _is_still(activity: Sequence[int | None]) -> bool:
    recent = activity[-_STILL_SECONDS:]
    return len(recent) == _STILL_SECONDS and None not in recent and len(set(recent)) == 1

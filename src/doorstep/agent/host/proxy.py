"""Keep HAProxy's files and all its workers in line with the plan.

A runtime edit is lost at a reload, and an old worker keeps its old maps. So the file is written
first, the edit goes to every worker, and a worker that this process has not seen gets whole maps.
"""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from doorstep.agent.host.handover import handing_over
from doorstep.agent.host.old_workers import OldWorkers
from doorstep.agent.plan.haproxy.config import ProxyConfig
from doorstep.common.contracts import paths
from doorstep.common.errors import HostError
from doorstep.common.model.addresses import slot_of
from doorstep.common.model.difference import difference
from doorstep.hypervisor import commands
from doorstep.hypervisor.daemons import HAPROXY, Daemon, runs_replaced_code, without_quotations
from doorstep.hypervisor.haproxy_master import Master, Processes, UnknownMapError, map_lines
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
_START_SECONDS = 10.0
# Each edit of an existing entry walks the whole map, so past this many it is quicker to replace it.
_MOST_EDITS = 100
_LONGEST_PAUSE_SECONDS = 60.0
_MAPS = (paths.SLOTS_MAP, paths.GRANTS_MAP)


class _Refusal(NamedTuple):
    """HAProxy did not take this configuration. The cause may pass, so it is offered again, ever less often."""

    config: ProxyConfig
    message: str
    pause: float
    retry_at: float


class Proxy:
    def __init__(self, directory: StateDirectory, manage: bool) -> None:
        self.daemon = Daemon(HAPROXY, directory)
        self.master = Master(directory)
        self.old_workers = OldWorkers(directory)
        self.reloads = 0
        self._directory, self._manage = directory, manage
        self._maps: dict[str, Mapping[str, str]] = {name: {} for name in _MAPS}
        # These files, and these workers, hold what `_maps` does.
        self._written: set[str] = set()
        self._synced: set[int] = set()
        self._loaded: ProxyConfig | None = None
        self._silent: set[int] = set()
        self._refused: _Refusal | None = None

    @property
    def files_are_current(self) -> bool:
        return len(self._written) == len(_MAPS)

    @property
    def has_maps(self) -> bool:
        """The current worker has confirmed the last maps."""
        return bool(self._synced)

    @property
    def loaded(self) -> ProxyConfig | None:
        """HAProxy is known to run this, and to have it on disk."""
        return self._loaded if self.daemon.is_running() else None

    def recheck(self) -> None:
        """Notice files that have gone, so that the next restart finds them, and an HAProxy that was updated."""
        self._silent.clear()
        self._written = {name for name in self._written if (self._directory.path / name).exists()}
        needed = paths.HAPROXY_CONFIG, *(self._loaded.files if self._loaded else ())
        if not all((self._directory.path / name).exists() for name in needed) or self._is_outdated():
            self._loaded = None

    def set_maps(self, maps: Mapping[str, Mapping[str, str]]) -> None:
        """With HAProxy stopped, only the files change. With the disk full, only the workers do."""
        edits = {name: difference(self._maps[name], entries) for name, entries in maps.items()}
        self._maps = dict(maps)
        for name, (old, new) in edits.items():
            self._write_map(name, old, new)
        synced, self._synced = self._synced, set()
        if not self.daemon.is_running():
            return
        if synced and not self._silent and not any(old or new for old, new in edits.values()):
            self._synced = synced
            return
        processes = self._processes()
        self._silent.intersection_update(processes.old)
        unsynced: set[int] = set()
        for worker in (each for each in processes.workers if each not in self._silent):
            try:
                for name, (old, new) in edits.items():
                    if worker in synced and len(old) <= _MOST_EDITS:
                        self.master.edit_map(worker, name, old, new)
                    else:
                        self.master.replace_map(worker, name, self._maps[name])
            except UnknownMapError:
                # It runs a configuration with other maps, and keeps those until a reload and its last request.
                unsynced.add(worker)
            except HostError:
                if worker == processes.current:
                    raise
                # An old worker may leave at any moment. It takes no new connection, so it need hold up no port.
                self._silent.update({worker}.intersection(self._processes().old))
        if processes.current not in unsynced:
            self._synced = set(processes.workers) - self._silent - unsynced
        if self._silent:
            raise HostError(f"HAProxy's old worker {min(self._silent)} does not answer")

    def set_config(self, config: ProxyConfig) -> None:
        running = self.daemon.is_running()
        if running and (config is self._loaded or config == self._loaded):
            self._loaded = config
            return
        refused = self._refused if self._refused and self._refused.config == config else None
        if refused and time.monotonic() < refused.retry_at:
            self._restart_as_it_was(running)
            raise HostError(refused.message)
        if running and self._loaded is None and self._runs(config):
            self._loaded = config
            return
        try:
            self._write_config(config)
            if running:
                with handing_over(self.master, self.old_workers, self._directory, config):
                    self._reload()
                self.old_workers.reloaded.set()
        except HostError as error:
            pause = min(2 * refused.pause, _LONGEST_PAUSE_SECONDS) if refused else 1.0
            self._refused = _Refusal(config, str(error), pause, time.monotonic() + pause)
            self._restart_as_it_was(running)
            raise
        if not running:
            self._start()
        self._refused = None
        self._loaded = config
        for path in (self._directory.path / paths.CERTIFICATES).iterdir():
            if f"{paths.CERTIFICATES}/{path.name}" not in config.files:
                path.unlink()

    def revive(self) -> None:
        """Start HAProxy from the files as they are."""
        if self._manage and (self._directory.path / paths.HAPROXY_CONFIG).exists():
            self.daemon.start()

    def forget(self, slots: Set[int]) -> None:
        """Take these slots' identities from every worker, where there is no plan to make whole maps from."""
        for worker in self._processes().workers if self.daemon.is_running() else ():
            gone = [key for key in self.master.keys(worker, paths.SLOTS_MAP) if slot_of(key) in slots]
            self.master.edit_map(worker, paths.SLOTS_MAP, dict.fromkeys(gone, ""), {})

    def listeners_in_use(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for worker in set(self._processes().workers) - self._silent if self.daemon.is_running() else ():
            found |= self.master.listeners_in_use(worker)
        return found

    def end_sessions(self, peers: Sequence[tuple[str, int]]) -> None:
        for worker in set(self._processes().workers) - self._silent:
            self.master.end_sessions(worker, peers)

    def _write_map(self, name: str, old: Mapping[str, str], new: Mapping[str, str]) -> None:
        only_adds = name in self._written and not old
        if only_adds and (not new or self._directory.append(name, "".join(map_lines(new)).encode())):
            return
        self._written.discard(name)
        with contextlib.suppress(HostError):
            self._directory.write(name, "".join(map_lines(self._maps[name])).encode())
            self._written.add(name)

    def _runs(self, config: ProxyConfig) -> bool:
        """Say whether the HAProxy that was found running has this configuration, on disk and loaded."""
        on_disk = {paths.HAPROXY_CONFIG: config.text.encode(), **config.files}
        if any(self._directory.read(name) != content for name, content in on_disk.items()):
            return False
        self._processes()
        return f"description: {config.fingerprint}" in self.master.ask("@1 show info") and not self._is_outdated()

    def _is_outdated(self) -> bool:
        """A reload starts the program that is on disk now. One in another container is that container's affair."""
        with contextlib.suppress(HostError):
            processes = self.master.processes()
            return self.daemon.pid() == processes.master and runs_replaced_code(processes.current)
        return False

    def _write_config(self, config: ProxyConfig) -> None:
        if not self.files_are_current:
            raise HostError(f"cannot write HAProxy's maps in {self._directory.path}; is the disk full?")
        for name, content in config.files.items():
            if self._directory.read(name) != content:
                self._directory.write(name, content)
        if self._directory.read(paths.HAPROXY_CONFIG) == config.text.encode() and not self._is_outdated():
            return
        candidate = f"{paths.HAPROXY_CONFIG}.candidate"
        self._directory.write(candidate, config.text.encode())
        try:
            commands.run(["haproxy", "-c", "-f", candidate], directory=self._directory.path)
        except HostError as error:
            # What HAProxy quotes from a line may be a secret.
            complaint = without_quotations(str(error))
            if "+LUA" not in commands.run(["haproxy", "-vv"]):
                complaint = "it was built without Lua"
            raise HostError(f"HAProxy refuses {self._directory.path / candidate}: {complaint}") from None
        (self._directory.path / candidate).replace(self._directory.path / paths.HAPROXY_CONFIG)

    def _restart_as_it_was(self, running: bool) -> None:
        """The last good configuration is better than none. Its maps are replaced as soon as it is up."""
        if not running and self._manage and (self._directory.path / paths.HAPROXY_CONFIG).exists():
            self._start()

    def _start(self) -> None:
        if not self._manage:
            raise HostError("HAProxy is not running; start `doorstep proxy`, or read its log")
        self.daemon.start()
        self._synced = set()
        workers = self._processes().workers
        self.daemon.confirm()
        if self.files_are_current:
            self._synced = set(workers)
        else:
            self.set_maps(self._maps)

    def _reload(self) -> None:
        before = self._processes()
        with contextlib.suppress(HostError):
            self.master.ask("reload")
        after = self._processes(newer_than=before)
        if after.current == before.current:
            raise HostError(f"HAProxy kept its old configuration: {self.daemon.last_words()}")
        self.reloads += 1
        self.old_workers.pids = after.old
        self._synced.update(filter(None, [after.current]))
        LOG.info("reloaded HAProxy")

    def _processes(self, newer_than: Processes | None = None) -> Processes:
        """Wait out a start or a reload, during which the master does not answer."""
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                processes = self.master.processes()
                if processes.current and (newer_than is None or processes.reloads > newer_than.reloads):
                    return processes
                problem = "HAProxy has no worker"
            except HostError as error:
                problem = str(error)
            if not self.daemon.is_running():
                raise HostError(self.daemon.failure() or "HAProxy has stopped")
            if time.monotonic() > deadline:
                raise HostError(problem)
            time.sleep(0.005)

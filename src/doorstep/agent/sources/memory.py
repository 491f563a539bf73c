"""Keep what the guards need across restarts of the agent: when each VM booted, and the host's own key for tokens."""

import contextlib
import logging
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from doorstep.agent.snapshot import Remembered, Snapshot
from doorstep.agent.sources import boots
from doorstep.agent.sources.boots import Boot
from doorstep.common.config.settings import Settings
from doorstep.common.contracts import lease, paths, records
from doorstep.common.contracts.guards import LONG_AGO
from doorstep.common.errors import HostError
from doorstep.common.model.cache import PortCache
from doorstep.common.model.policy import uses_boot_window
from doorstep.common.model.switch import Switch
from doorstep.hypervisor import qemu
from doorstep.hypervisor.ovsdb import bridge
from doorstep.hypervisor.ovsdb.database import Database
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
_HOST_BOOT = Path("/proc/sys/kernel/random/boot_id")
# libvirt starts QEMU within this many seconds of the last change to its interfaces.
_START_SECONDS = 10


class _Saved(Struct, frozen=True):
    # Interfaces' rows outlast a restart of the host, but their VMs do not.
    host_boot: str
    token_secret: str
    # These have Unix times, and are only read. The ports' rows have them from then on.
    boots: dict[str, Boot]


class Memory:
    def __init__(self, directory: StateDirectory, local: Database) -> None:
        self._directory, self._local, self._host_boot = directory, local, _HOST_BOOT.read_text().strip()
        saved = self._read()
        self._secret = saved.token_secret if saved else secrets.token_hex(32)
        stored = saved.boots if saved and saved.host_boot == self._host_boot else {}
        self._boots = {key: replace(each, at=_uptime_at(each.at)) for key, each in stored.items()}
        self._seen: tuple[Snapshot, Switch, Settings] | None = None
        self._carried: Mapping[str, int] = {}
        self._processes: Mapping[str, qemu.Process] = {}
        self._look_at = self._look_until = 0.0
        self._records = PortCache()
        self._remembered = Remembered(token_secret=self._secret)
        self._is_saved = saved is not None

    def has_news(self) -> bool:
        """Say whether a QEMU process has come or gone since `follow`."""
        if not self._look_at <= time.monotonic() < self._look_until:
            return False
        before = self._processes
        self._look()
        return self._processes != before

    def follow(self, snapshot: Snapshot, switch: Switch, settings: Settings) -> Remembered:
        last, self._seen = self._seen, (snapshot, switch, settings)
        if last is None:
            stored = (bridge.port_record(self._local, each, records.BOOT_KEY) for each in switch.interfaces.values())
            self._boots |= dict(filter(None, (boots.read_boot(each, self._host_boot) for each in stored)))
        nics = [nic for port in snapshot.ports.values() if (nic := port.nic)]
        found = boots.after_plugs(self._boots, nics, switch, int(lease.now()) + 1)
        # Going over all processes is dear, so only a host where the window matters does it.
        layers = {keys for nic in nics for keys in (nic.layers.network, nic.layers.port)}
        if settings.audit or any(map(uses_boot_window, (settings.policy, *layers))):
            if last != self._seen:
                self._look_until = time.monotonic() + _START_SECONDS
            if found != self._boots or not self._look_at:
                self._look()
        else:
            self._processes, self._look_at, self._look_until = {}, 0.0, 0.0
        news = {key: _uptime_at(at) for key, at in snapshot.carried.items() if self._carried.get(key) != at}
        plugged = {nic.port_id for nic in nics if nic.port_id in found} if snapshot.carried else ()
        self._carried = {key: at for key, at in snapshot.carried.items() if key in plugged}
        for nic in (each for each in nics if each.port_id in found) if self._processes or news else ():
            process = self._processes.get(nic.instance_id)
            found[nic.port_id] = boots.corrected(found[nic.port_id], process, news.get(nic.port_id))
        if found != self._boots or last is None:
            self._boots = found
            rows = {
                each.interface: self._records.get(key, boots.boot_record, key, each, self._host_boot)
                for key, each in found.items()
            }
            self._records.end_pass()
            self._remembered = Remembered(boots.by_vm(found.values(), switch), rows, self._secret)
        return self._remembered

    def boot_times(self, port_ids: frozenset[str]) -> dict[str, int]:
        """Return when these ports' VMs booted, by the host's uptime."""
        return {key: self._remembered.boots[self._boots[key].vm] for key in port_ids & self._boots.keys()}

    def save_secret(self) -> None:
        """After a failure, the next call writes."""
        if not (self._is_saved and self._directory.locate(paths.GUARDS_MEMORY).exists()):
            with contextlib.suppress(HostError):
                saved = _Saved(self._host_boot, self._secret, {})
                self._directory.write(paths.GUARDS_MEMORY, msgspec.json.encode(saved), durable=True)
                self._is_saved = True

    def _look(self) -> None:
        self._processes, self._look_at = qemu.processes(), time.monotonic() + 0.5

    def _read(self) -> _Saved | None:
        try:
            data = self._directory.read(paths.GUARDS_MEMORY)
            return None if data is None else msgspec.json.decode(data, type=_Saved)
        except (OSError, ValueError, msgspec.DecodeError):
            LOG.warning("%s is damaged, so the host has a new key for session tokens", paths.GUARDS_MEMORY)
            return None


def _uptime_at(unix_time: int) -> int:
    """Another clock may be ahead of this one, but no boot lies in the future."""
    return max(LONG_AGO, int(lease.now() - max(0.0, time.time() - unix_time)))

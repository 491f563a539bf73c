"""Keep what the guards need across restarts of the agent: when each VM booted, and the host's own key for tokens."""

import contextlib
import logging
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from doorstep.agent.snapshot import Port, Remembered, Skipped
from doorstep.agent.sources.boots import Boot, boot_record, new_boots, read_boot, still_plugged
from doorstep.common.contracts import paths, records
from doorstep.common.errors import HostError
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.ovsdb import bridge
from doorstep.hypervisor.ovsdb.database import Database
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)
_HOST_BOOT = Path("/proc/sys/kernel/random/boot_id")


class _Saved(Struct, frozen=True):
    # Interfaces' rows outlast a restart of the host, but their VMs do not.
    host_boot: str
    token_secret: str
    # These are only read. The ports' rows have them from then on.
    boots: dict[str, Boot]


class Memory:
    def __init__(self, directory: StateDirectory, local: Database) -> None:
        self._directory, self._local, self._host_boot = directory, local, _HOST_BOOT.read_text().strip()
        saved = self._read()
        self._secret = saved.token_secret if saved else secrets.token_hex(32)
        self._boots = saved.boots if saved and saved.host_boot == self._host_boot else {}
        self._ports: Mapping[str, Port | Skipped] | None = None
        self._remembered = Remembered(token_secret=self._secret)
        self._is_saved = saved is not None

    def follow(self, ports: Mapping[str, Port | Skipped], switch: Switch) -> Remembered:
        """Look only at the ports that have changed. A port that is plugged again has changed."""
        if ports is self._ports:
            return self._remembered
        last, self._ports = self._ports, ports
        if last is None:
            stored = (bridge.port_record(self._local, each, records.BOOT_KEY) for each in switch.interfaces.values())
            self._boots |= dict(filter(None, (read_boot(each, self._host_boot) for each in stored)))
        known = (last or {}).get
        changed = [each for key, each in ports.items() if each is not known(key) and isinstance(each, Port)]
        if (found := new_boots(self._boots, changed, switch, int(time.time()) + 1)) or last is None:
            self._boots = still_plugged(self._boots, switch) | found
            times = {port_id: each.at for port_id, each in self._boots.items()}
            rows = {each.interface: boot_record(key, each, self._host_boot) for key, each in self._boots.items()}
            self._remembered = Remembered(times, rows, self._secret)
        return self._remembered

    def save_secret(self) -> None:
        """After a failure, the next call writes."""
        if not (self._is_saved and self._directory.locate(paths.GUARDS_MEMORY).exists()):
            with contextlib.suppress(HostError):
                saved = _Saved(self._host_boot, self._secret, {})
                self._directory.write(paths.GUARDS_MEMORY, msgspec.json.encode(saved), durable=True)
                self._is_saved = True

    def _read(self) -> _Saved | None:
        try:
            data = self._directory.read(paths.GUARDS_MEMORY)
            return None if data is None else msgspec.json.decode(data, type=_Saved)
        except (OSError, ValueError, msgspec.DecodeError):
            LOG.warning("%s is damaged, so the host has a new key for session tokens", paths.GUARDS_MEMORY)
            return None

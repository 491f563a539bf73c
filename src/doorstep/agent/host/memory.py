"""Keep what the guards need across restarts of the agent: when each VM booted, and the host's own key for tokens."""

import contextlib
import logging
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from doorstep.agent.plan.boots import Boot, new_boots, still_plugged
from doorstep.agent.snapshot import Port, Remembered, Skipped
from doorstep.common.contracts import paths
from doorstep.common.errors import HostError
from doorstep.common.model.switch import Switch
from doorstep.common.system.state import StateDirectory

LOG = logging.getLogger(__name__)
_HOST_BOOT = Path("/proc/sys/kernel/random/boot_id")


class _Saved(Struct, frozen=True):
    # Interfaces' rows outlast a restart of the host, but their VMs do not.
    host_boot: str
    token_secret: str
    boots: dict[str, Boot]


class Memory:
    def __init__(self, directory: StateDirectory) -> None:
        self._directory, self._host_boot = directory, _HOST_BOOT.read_text().strip()
        self._file, saved = directory.path / paths.GUARDS_MEMORY, self._read()
        self._secret = saved.token_secret if saved else secrets.token_hex(32)
        self._boots = saved.boots if saved and saved.host_boot == self._host_boot else {}
        self._times = {port_id: each.at for port_id, each in self._boots.items()}
        self._ports: Mapping[str, Port | Skipped] = {}
        self._switch: Switch | None = None
        self._is_saved = saved is not None

    def follow(self, ports: Mapping[str, Port | Skipped], switch: Switch) -> Remembered:
        """Look only at the ports that have changed. A port that is plugged again has changed."""
        last, fresh = self._ports.get, {} if ports is self._ports else ports
        self._ports, self._switch = ports, switch
        changed = [each for key, each in fresh.items() if each is not last(key) and isinstance(each, Port)]
        if found := new_boots(self._boots, changed, switch, int(time.time()) + 1):
            self._boots |= found
            # The last plan's inputs still hold the old one.
            self._times = self._times | {port_id: each.at for port_id, each in found.items()}
            self._is_saved = False
        return Remembered(self._times, self._secret)

    def save(self) -> None:
        """This is apart from `follow`, so that no guest waits for the disk. After a failure, the next call writes."""
        if self._switch is None or (self._is_saved and self._file.exists()):
            return
        self._boots = still_plugged(self._boots, self._switch)
        self._times = {port_id: each.at for port_id, each in self._boots.items()}
        with contextlib.suppress(HostError):
            saved = _Saved(self._host_boot, self._secret, self._boots)
            self._directory.write(paths.GUARDS_MEMORY, msgspec.json.encode(saved))
            self._is_saved = True

    def _read(self) -> _Saved | None:
        try:
            data = self._directory.read(paths.GUARDS_MEMORY)
            return None if data is None else msgspec.json.decode(data, type=_Saved)
        except (OSError, ValueError, msgspec.DecodeError):
            LOG.warning("%s is damaged, so every VM's boot window opens again", paths.GUARDS_MEMORY)
            return None

"""On the ovs driver, leave the host's record where Neutron's OVS agent finds it."""

import contextlib
import socket

from doorstep.common.contracts.devices import BRIDGE
from doorstep.common.contracts.host_record import AGENT_ADDRESS, HOST_KEY
from doorstep.common.model.switch import Switch
from doorstep.hypervisor.ovsdb.database import Database, edit_map, is_row


class BridgeRecord:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._written: tuple[int, str] | None = None
        self._sign_of_life = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        # Any local user can take the name first, which must not keep guests from being served.
        with contextlib.suppress(OSError):
            self._sign_of_life.bind(AGENT_ADDRESS)
            self._sign_of_life.shutdown(socket.SHUT_RD)

    def write(self, record: str, switch: Switch) -> None:
        bridge = switch.bridges.get(BRIDGE)
        if bridge and self._written != (bridge.uuid, record):
            self._written = bridge.uuid, record
            edit = edit_map("Bridge", is_row(bridge.uuid), "external_ids", {HOST_KEY: record})
            self._database.submit([edit], self._answered)

    def _answered(self, results: object) -> None:
        if results is None:
            self._written = None

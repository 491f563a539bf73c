"""Read and write the local OVSDB over the OVS agent's own connection."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from doorstep.common.contracts import records
from doorstep.common.contracts.devices import BRIDGE
from doorstep.common.contracts.host_record import HOST_KEY
from doorstep.neutron import ovsdb

# Neutron joins a trunk's bridge to br-int with patch ports, whose names say what they are.
_PARENT_ON_TRUNK_BRIDGE = "tpt-"
_SUBPORT_ON_TRUNK_BRIDGE = "spt-"


@dataclass(frozen=True, slots=True)
class PortRow:
    """This is a port of the integration bridge that names a Neutron port."""

    key: uuid.UUID
    port_id: str
    facts: str | None
    acknowledgement: str | None
    # This is false until the tap or other device exists and Open vSwitch has opened it.
    has_device: bool


@dataclass(frozen=True, slots=True)
class TrunkBridge:
    """This is a trunk's own bridge, with the ID and VLAN of each subport on it."""

    key: uuid.UUID
    subports: frozenset[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True, slots=True)
class Contents:
    ports: list[PortRow]
    # The keys are the IDs of the trunks' parent ports.
    trunks: dict[str, TrunkBridge]
    channels: str | None


class LocalOvsdb:
    def __init__(self, integration_bridge: Any) -> None:
        self._name = integration_bridge.br_name
        self._api = integration_bridge.ovsdb

    def watch(self, changed: Callable[[], None]) -> None:
        keys = {
            "Port": (records.FACTS_KEY, records.READY_KEY),
            "Interface": ("iface-id",),
            "Open_vSwitch": (records.CHANNELS_KEY,),
        }
        self._api.idl_monitor.notify_handler.watch_events(
            ovsdb.Watch(table, ovsdb.keys_changed("external_ids", *names), lambda _: changed())
            for table, names in keys.items()
        )

    def read(self) -> Contents:
        contents: Contents = ovsdb.transact(self._api, self._contents)
        return contents

    def host_record(self) -> str | None:
        """Read it without a transaction, which would hold the agent's report while the database is away."""
        with self._api.ovsdb_connection.lock:
            found = (row.external_ids.get(HOST_KEY) for row in self._rows("Bridge") if row.name == BRIDGE)
            return next(found, None)

    def write(self, facts: Mapping[uuid.UUID, str | None], host_keys: Mapping[str, str]) -> None:
        """Set or remove these rows' facts, and set these keys of the whole host, in one transaction."""

        def edit() -> None:
            for row_id, encoded in facts.items():
                if row := self._api.tables["Port"].rows.get(row_id):
                    ovsdb.put_key(row, "external_ids", records.FACTS_KEY, encoded)
                    if encoded is None:
                        ovsdb.put_key(row, "external_ids", records.READY_KEY, None)
            for key, value in host_keys.items():
                for row in self._rows("Open_vSwitch"):
                    ovsdb.put_key(row, "external_ids", key, value)

        ovsdb.transact(self._api, edit)

    def _rows(self, table: str) -> list[Any]:
        return list(self._api.tables[table].rows.values())

    def _contents(self) -> Contents:
        rows: list[PortRow] = []
        trunks = {}
        for bridge in self._rows("Bridge"):
            ports = [(port, port_id) for port in bridge.ports if (port_id := _neutron_id(port))]
            if bridge.name == self._name:
                rows = [_port_row(port, port_id) for port, port_id in ports]
                continue
            subports = frozenset(
                (port_id, tuple(port.tag)) for port, port_id in ports if port.name.startswith(_SUBPORT_ON_TRUNK_BRIDGE)
            )
            for port, port_id in ports:
                if port.name.startswith(_PARENT_ON_TRUNK_BRIDGE):
                    trunks[port_id] = TrunkBridge(bridge.uuid, subports)
        ids: Mapping[str, str] = next((root.external_ids for root in self._rows("Open_vSwitch")), {})
        return Contents(rows, trunks, ids.get(records.CHANNELS_KEY))


def _port_row(port: Any, port_id: str) -> PortRow:
    ids = port.external_ids
    has_device = any(number > 0 for number in port.interfaces[0].ofport)
    return PortRow(port.uuid, port_id, ids.get(records.FACTS_KEY), ids.get(records.READY_KEY), has_device)


def _neutron_id(port: Any) -> str | None:
    interfaces = port.interfaces
    return interfaces[0].external_ids.get("iface-id") if len(interfaces) == 1 else None
